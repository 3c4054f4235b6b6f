"""Rerouting an unchanged model, by kernels in PyTorch's dispatcher.

Every way of calling a function ends there: by any name, from any thread, from TorchScript, and
while `torch.compile` traces. Calls of other operators cost nothing more.
"""

import collections
import contextlib
import threading
import warnings
from collections.abc import Callable, Sequence
from typing import Any, Self

import torch
from torch import DispatchKey, Tensor
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode

import pullback
from pullback.backends.forking import delaying_forks
from pullback.errors import MissingExtraError, PullbackError
from pullback.torch import determinism, layers, private, routes
from pullback.torch.routes import Route
from pullback.torch.tracing import opaque, untraced

_COMPOSITE = DispatchKey.CompositeImplicitAutograd
_AUTOGRAD_KEYS = ("AutogradCPU", "AutogradCUDA")
# Inference mode skips autograd's keys, and vmap would take a composite apart before them.
_COMPOSITE_KEYS = (*_AUTOGRAD_KEYS, "CPU", "CUDA", "FuncTorchBatched")
_USUAL = frozenset((Tensor, torch.nn.Parameter, int, bool, list, type(None)))
_READABLE = [kind.__torch_dispatch__ for kind in (Tensor, *private.TRACING_TENSORS)]

_lock = threading.Lock()
_active: tuple["Patch", ...] = ()
_undoing = contextlib.ExitStack()
_retired: collections.deque[object] = collections.deque(maxlen=1024)
"""Kernels that have left the dispatcher, kept because another thread may be about to run one."""


class Patch:
    """What `patch` returns. It is in force until `undo`, or until the end of its `with` block."""

    taken: collections.Counter[str]
    """For each function, the calls that went to pullback."""
    declined: collections.Counter[tuple[str, str]]
    """For each function and reason, the calls that went to PyTorch."""

    @untraced
    def __init__(self) -> None:
        global _active
        self.taken, self.declined = collections.Counter(), collections.Counter()
        with delaying_forks(), _lock:
            if not _active:
                with contextlib.ExitStack() as undoing:
                    _install(undoing)
                    _undoing.push(undoing.pop_all())
            _active += (self,)

    @untraced
    def undo(self) -> None:
        """Ends this patch. PyTorch is as it was once no other is in force."""
        global _active
        with delaying_forks(), _lock:
            _active = tuple(other for other in _active if other is not self)
            if not _active:
                _undoing.close()

    def report(self) -> str:
        """What went where, a line for each function and reason. It names what may not repeat."""
        taken, declined = dict(self.taken), dict(self.declined)  # Other threads may be counting.
        lines = [(name, "pullback", count) for name, count in taken.items()]
        lines += [(name, f"PyTorch ({why})", count) for (name, why), count in declined.items()]
        return "\n".join(f"{name}: {count} to {place}" for name, place, count in sorted(lines))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.undo()


def patch() -> Patch:
    """Sends PyTorch's sampling, and the convolutions at which we are ahead, to pullback.

    It holds for the whole process from this call on. What pullback cannot take goes to PyTorch.
    Compiled functions compile again after the first patch begins, and after the last one ends.
    """
    return Patch()


def _decline(name: str, reason: str) -> None:
    for each in _active:
        each.declined[name, reason] += 1


def _kernel(route: Route, original: Callable[..., Tensor]) -> Callable[..., Tensor]:
    name, _, take, screen = route

    def kernel(*arguments: Any) -> Tensor:
        try:
            result = (screen and screen(*arguments)) or _objection(arguments) or take(*arguments)
        except PullbackError as error:
            if isinstance(error, MissingExtraError):
                warnings.warn(f"pullback leaves {name} to PyTorch: {error}", stacklevel=1)
            result = str(error).split("; got")[0]
        except GuardOnDataDependentSymNode:
            result = "a size depends on a tensor's values"
        if type(result) is str:
            _decline(name, result)
            return original(*arguments)
        for each in _active:
            each.taken[name] += 1
        return result

    return untraced(kernel)


def _objection(arguments: Sequence[Any]) -> str | None:
    if torch.compiler.is_exporting() or torch.jit.is_tracing():
        return "an exported model should not need pullback"
    for x in arguments:
        if (
            type(x) not in _USUAL
            and isinstance(x, Tensor)
            and type(x).__torch_dispatch__ not in _READABLE
        ):
            return f"{type(x).__name__} has its own dispatch"
    return None


def _install(undoing: contextlib.ExitStack) -> None:
    private.check_patchable()
    _separate_compiled_code(undoing)
    for route in (*routes.composite_routes(), determinism.loss_route()):
        _override(undoing, route, _COMPOSITE, _COMPOSITE_KEYS)
        _override_traced(undoing, route)
    _replace(undoing, torch.nn.modules.conv, "F", layers.stand_in(_decline))
    vision = routes.torchvision_routes()
    for route in (routes.BLOCKS, *vision, *determinism.pool_routes()):
        _override(undoing, route, DispatchKey.Autograd, _AUTOGRAD_KEYS)
    for detour in routes.detours(vision):
        _close_detour(undoing, *detour)
    for watched in determinism.watched_operators():
        _watch(undoing, *watched)


def _close_detour(undoing: contextlib.ExitStack, module: Any, name: str, route: Route) -> None:
    kernel = _kernel(route, getattr(module, name))
    # Dynamo meets these in Python code, where a kernel that it may not trace would end the graph.
    _replace(undoing, module, name, opaque(lambda *given: kernel(*given)))


def _override(
    undoing: contextlib.ExitStack, route: Route, alias: DispatchKey, keys: Sequence[str]
) -> None:
    """PyTorch's kernel stands at `alias`. Ours take exact keys, which outrank an alias."""
    _register(
        undoing, route.operator, _kernel(route, private.kernel_at(route.operator, alias)), keys
    )


def _watch(undoing: contextlib.ExitStack, name: str, operator: Any) -> None:
    original = private.kernel_at(operator, DispatchKey.Autograd)

    def kernel(*arguments: Any, **keywords: Any) -> Any:
        if determinism.may_differ(arguments):
            _decline(name, "may differ between runs")
        return original(*arguments, **keywords)

    _register(undoing, operator, untraced(kernel), [determinism.WATCHED_KEY])


def _register(
    undoing: contextlib.ExitStack, operator: Any, kernel: Callable[..., Any], keys: Sequence[str]
) -> None:
    library = torch.library.Library(operator.namespace, "IMPL")
    undoing.callback(private.forget_dispatch, operator)
    undoing.callback(private.destroy, library)
    for key in keys:
        library.impl(operator, kernel, key)
        undoing.callback(_retired.append, torch.library.get_kernel(operator, key))
    private.forget_dispatch(operator)


def _override_traced(undoing: contextlib.ExitStack, route: Route) -> None:
    """`torch.compile` prefers kernels in Python, which are the ones that take symbolic sizes."""
    operator, known = route.operator, route.operator.py_kernels
    kernel = _kernel(route, known.get(_COMPOSITE) or private.kernel_at(operator, _COMPOSITE))
    keys = (_COMPOSITE, *(getattr(DispatchKey, key) for key in _AUTOGRAD_KEYS))
    _replace(undoing, operator, "py_kernels", known | dict.fromkeys(keys, kernel))


def _separate_compiled_code(undoing: contextlib.ExitStack) -> None:
    """Dynamo's guards and the keys of its caches on disk know nothing of the dispatcher."""
    config, tag = torch.compiler.config, f"+pullback-{pullback.__version__}"
    undoing.callback(private.reset_code_caches)
    _replace(undoing, *private.forced_cache_tag(), config.cache_key_tag + tag)
    private.reset_code_caches()


def _replace(undoing: contextlib.ExitStack, owner: object, attribute: str, value: object) -> None:
    undoing.callback(setattr, owner, attribute, getattr(owner, attribute))
    setattr(owner, attribute, value)
