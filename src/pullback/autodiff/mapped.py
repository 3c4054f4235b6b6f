"""The value of a tensor that differs between the examples of a `vmap`; see `mapping`."""

from __future__ import annotations

from typing import NoReturn

from pullback.backends import Array, Layout
from pullback.backends.array import Block, dense_strides
from pullback.errors import AutodiffError
from pullback.tensors.core import Tensor

_NO_MEMORY = Block(0, 0)


class Mapped(Array):
    """It has the type of one slice of `whole` along its first axis, and counts as row-major."""

    __slots__ = ("level", "whole")

    def __init__(self, level: object, whole: Tensor) -> None:
        like, shape = whole._array.layout, whole.shape[1:]
        self.layout = Layout.of(like.device, like.dtype, shape, dense_strides(shape), True)
        self.block, self.owner, self.level, self.whole = _NO_MEMORY, None, level, whole

    def __getattr__(self, name: str) -> NoReturn:
        if name != "address":
            raise AttributeError(name)
        raise AutodiffError(
            "vmap: this tensor was made inside a mapped function, and stands for one example. "
            "Return it from that function"
        )


def check_storable(where: str, x: Tensor, value: Tensor) -> None:
    """Raises if `value` differs between examples that share `x`."""
    if type(value._array) is Mapped and not _levels(value) <= _levels(x):
        raise AutodiffError(
            f"{where}: inside vmap, a tensor that all examples share cannot take a value that "
            "differs between them. Make a new tensor, and for a gradient use pb.func.grad"
        )


def _levels(x: Tensor) -> set[object]:
    return {x._array.level, *_levels(x._array.whole)} if type(x._array) is Mapped else set()


def needs_gradient(x: Tensor) -> bool:
    """Whether some tape, inside or outside a `vmap`, leads back from `x`."""
    return x._edge is not None or (type(x._array) is Mapped and needs_gradient(x._array.whole))
