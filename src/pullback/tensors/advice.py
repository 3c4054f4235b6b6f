"""What to write in place of the parts of PyTorch's API that pullback lacks."""

from collections.abc import Mapping
from typing import NoReturn

from pullback.errors import UnsupportedError

_NO_HOOKS = "there are no hooks, so take the gradient with pb.grad(loss, x)"
_DTYPES = {"half": "float16", "float": "float32", "double": "float64", "int": "int32",
           "long": "int64"}  # fmt: skip
_RESHAPING = ("squeeze", "t", "transpose", "unsqueeze")

PACKAGE = {
    **{name: f"use pb.{dtype}" for name, dtype in _DTYPES.items()},
    "channels_last_3d": "pb.channels_last serves every rank",
    "compile": "use pb.jit",
    "cuda": "test for a GPU with 'cuda' in pb.devices(), and wait for it with pb.synchronize()",
    "device": "a device is a string, such as 'cpu' or 'cuda:1'",
    "inference_mode": "use pb.no_grad",
    "set_grad_enabled": "use pb.enable_grad() if mode else pb.no_grad()",
}
NN = {"functional": "its functions are in pb itself, so use import pullback as F"}
_MODULE = {
    "register_forward_hook": "there are no hooks, so return the value from forward",
    "register_forward_pre_hook": "there are no hooks, so wrap the module in another",
    "register_full_backward_hook": _NO_HOOKS,
}
_TENSOR = {
    **{f"{name}_": f"a tensor keeps its shape, so use x = x.{name}(...)" for name in _RESHAPING},
    "grad_fn": "x.is_leaf says whether it has a history, and pb.trace shows the ops",
    "is_cuda": "use x.device.startswith('cuda')",
    "register_hook": _NO_HOOKS,
    "retain_grad": "only leaves collect gradients, so take this one with pb.grad(loss, x)",
}


def missing(owner: str, name: str, advice: Mapping[str, str]) -> AttributeError:
    """The error for a name that `owner` lacks."""
    if name in advice:
        return UnsupportedError(f"{owner} has no {name}: {advice[name]}")
    return AttributeError(f"{owner} has no attribute {name!r}")


class _Missing:
    """An attribute that raises. `__getattr__` would do, but slows every lookup on Python 3.11."""

    def __init__(self, owner: str, name: str, advice: Mapping[str, str]) -> None:
        self._facts = owner, name, advice

    def __get__(self, *_: object) -> NoReturn:
        raise missing(*self._facts)

    __set__ = __get__


def _advise(cls: type, owner: str, advice: Mapping[str, str]) -> None:
    for name in advice:
        setattr(cls, name, _Missing(owner, name, advice))


class TensorAdvice:
    """The base of `Tensor`, which keeps these names out of its own."""

    __slots__ = ()

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in _TENSOR]


class ModuleAdvice:
    """The same for `Module`."""

    def __dir__(self) -> list[str]:
        return [name for name in super().__dir__() if name not in _MODULE]


_advise(TensorAdvice, "a pullback tensor", _TENSOR)
_advise(ModuleAdvice, "a pullback module", _MODULE)
