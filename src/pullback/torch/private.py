"""All that the bridge takes from PyTorch beyond its public interface.

A name that has gone makes the import fail, or `patch()` if only that needs it, and says so.
"""

import contextlib
import functools
import pkgutil
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch.autograd import forward_ad

from pullback.errors import MissingExtraError

_TESTED = "2.11, 2.13 or 2.16"


def _find(name: str, user: str = "pullback.torch") -> Any:
    try:
        return pkgutil.resolve_name(name)
    except (ImportError, AttributeError):
        raise MissingExtraError(
            f"{user} needs {name.replace(':', '.')}, which PyTorch {torch.__version__} lacks. "
            f"Upgrade pullback, or use a PyTorch that it was tested with: {_TESTED}"
        ) from None


# A Function's public `apply` cannot be an operator's autograd kernel under `torch.func`.
SingleLevelFunction = _find("torch.autograd.function:_SingleLevelFunction")
single_level = _find("torch._functorch.utils:enable_single_level_autograd_function")
set_forward_grad = _find("torch.autograd.forward_ad:_set_fwd_grad_enabled")
_is_forward_grad_enabled = _find("torch._C:_is_fwd_grad_enabled")
_skip_autograd = _find("torch._C:_AutoDispatchBelowAutograd")
_find("torch.autograd.forward_ad:_current_level")

# What lies between a call and its kernel. If nothing does, the call skips the dispatcher.
keys_of = _find("torch._C:_dispatch_keys")
keys_of_thread = _find("torch._C:_dispatch_tls_local_include_set")
dispatch_modes = _find("torch._C:_len_torch_dispatch_stack")
TensorGuards = _find("torch._C:_dynamo.guards.TensorGuards")

# As Inductor's code uses them. They skip the dispatcher, and deterministic mode's fill of memory.
empty_on_cpu = _find("torch._C:_dynamo.guards._empty_strided_cpu")
empty_on_cuda = _find("torch._C:_dynamo.guards._empty_strided_cuda")
current_stream = torch.version.cuda and _find("torch._C:_cuda_getCurrentRawStream")

is_graph_kept = _find("torch._C._autograd:_get_current_graph_task_keep_graph")
suggest_memory_format = _find("torch._prims_common:suggest_memory_format")
TRACING_TENSORS = (
    _find("torch._subclasses.fake_tensor:FakeTensor"),
    _find("torch._subclasses.functional_tensor:FunctionalTensor"),
)
version_of = _find("torch:Tensor._version").__get__
inner_pad = _find("torch._C._nn:pad")
copy_each = _find("torch:_foreach_copy_")


def is_in_forward_mode() -> bool:
    """Whether any tensor may have a tangent."""
    return bool(forward_ad._current_level >= 0)


def below_autograd() -> contextlib.AbstractContextManager[None]:
    """A Function's forward runs with both modes off. This gives outer transforms today's back."""
    reverse, forward = torch.is_grad_enabled(), _is_forward_grad_enabled()

    @contextlib.contextmanager
    def restored() -> Iterator[None]:
        with torch.set_grad_enabled(reverse), set_forward_grad(forward), _skip_autograd():
            yield

    return restored()


def example_of(node: torch.fx.Node) -> Any:
    """What Dynamo found that a node gives, with fake tensors and symbols."""
    return node.meta.get("example_value")


def set_example(node: torch.fx.Node, example: Any) -> None:
    node.meta["example_value"] = example


def hint_of(symbol: Any) -> Any:
    """Its value in the call that is being compiled, which `int` would fix for good; or None."""
    return symbol.node.hint


def checkpoint_options(body: torch.fx.GraphModule) -> dict[str, Any]:
    """Dynamo leaves the policy of a selective checkpoint on its body."""
    found = body.meta.get("_checkpoint_context_fn")
    return {"context_fn": found} if found else {}


# The rest serves only `patch`.


def check_patchable() -> None:
    for name in (
        "torch:ops.aten.pad.default._op_dk",
        "torch:ops.aten.pad.default._dispatch_cache",
        "torch:ops.aten.pad.default.py_kernels",
        "torch.library:Library._destroy",
        "torch.compiler.config:_config",
        "torch.utils._config_module:_ConfigEntry.env_value_force",
        "torch._dynamo:reset_code_caches",
        "torch._decomp:decompositions",
        "torch.jit._builtins:_register_builtin",
        "torch.nn.modules.conv:F",
    ):
        _find(name, "pullback.torch.patch")


def kernel_at(operator: Any, key: torch.DispatchKey) -> Callable[..., Any]:
    return functools.partial(operator._op_dk, key)


def forget_dispatch(operator: Any) -> None:
    """Python's dispatcher, which `torch.compile` uses, remembers the kernels that it has found."""
    operator._dispatch_cache.clear()


def destroy(library: torch.library.Library) -> None:
    library._destroy()


def forced_cache_tag() -> tuple[object, str]:
    """The owner and the name of `cache_key_tag`. Assigning the option holds in only one thread."""
    return torch.compiler.config._config["cache_key_tag"], "env_value_force"


def reset_code_caches() -> None:
    """Unlike `torch.compiler.reset`, it leaves the back ends and their CUDA graphs alone."""
    torch._dynamo.reset_code_caches()


def register_script_builtin(function: Callable[..., Any], operator: str) -> None:
    """TorchScript then takes a call of it for one of the operator. It must live for ever."""
    torch.jit._builtins._register_builtin(function, operator)


def decompositions() -> Any:
    return torch._decomp.decompositions
