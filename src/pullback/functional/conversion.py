"""Changing a tensor's dtype, device, layout or history, but not its values."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum

from pullback.autodiff import dispatch, views
from pullback.backends import get_device
from pullback.dtypes import DType, check_dtype
from pullback.errors import OptionError, ShapeError
from pullback.functional.arguments import named
from pullback.graph import Shape
from pullback.ops.logic import Cast
from pullback.ops.movement import Copy, Transfer
from pullback.planning import operand
from pullback.tensors.core import Tensor

Target = str | DType | Tensor | None

__all__ = ["channels_last", "clone", "contiguous_format"]


class MemoryFormat(Enum):
    """The order of a tensor's axes in memory. Its shape is (N, C, spatial) in either."""

    contiguous_format = "row-major"
    channels_last = "channels fastest, for any number of spatial axes"

    def __dir__(self) -> list[str]:
        return []  # That it is an enum is not part of the API.

    def __repr__(self) -> str:
        return f"pullback.{self.name}"

    __str__ = __repr__


contiguous_format = MemoryFormat.contiguous_format
channels_last = MemoryFormat.channels_last


def _order(x: Tensor, memory_format: MemoryFormat) -> Shape:
    if memory_format is contiguous_format:
        return tuple(range(x.ndim))
    if memory_format is not channels_last:
        raise OptionError(
            f"memory_format must be pb.contiguous_format or pb.channels_last; got {memory_format!r}"
        )
    if x.ndim < 3:
        raise ShapeError(f"channels_last needs the shape (N, C, spatial); got {x.shape}")
    return operand.channels_last(x.ndim)


def contiguous(input: Tensor, memory_format: MemoryFormat = contiguous_format) -> Tensor:
    """The same values with no gaps in memory, copied only if need be."""
    return views.take(Copy(_order(input, memory_format)), input)


def is_contiguous(input: Tensor, memory_format: MemoryFormat = contiguous_format) -> bool:
    """Whether it lies in memory in this format, with no gaps."""
    view = operand.Operand(0, input.dtype, input.shape, input.stride())
    return view.is_dense(_order(input, memory_format))


def ordered_like(value: Tensor, like: Tensor) -> Tensor:
    """`value`, with its axes in memory in the order of those of `like`."""
    order = operand.Operand(0, like.dtype, like.shape, like.stride()).order
    return dispatch.apply(Copy(order), value)


def read_targets(
    targets: tuple[Target, ...], device: str | None, dtype: DType | None
) -> tuple[str | None, DType | None]:
    """The device and the dtype that the arguments of `to` ask for."""
    for target in targets:
        if isinstance(target, Tensor):
            device, dtype = target.device, target.dtype
        elif isinstance(target, str):
            device = target
        elif target is not None:
            dtype = check_dtype(target)
    return device, dtype


def to(
    input: Tensor,
    *targets: Target,
    device: str | None = None,
    dtype: DType | None = None,
    non_blocking: bool = False,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """Converts to a dtype, a device, both, or those of another tensor. Gradients flow back.

    `non_blocking` changes nothing.
    """
    device, dtype = read_targets(targets, device, dtype)
    dtype = input.dtype if dtype is None else check_dtype(dtype)
    if device is not None and (destination := get_device(device)).name != input.device:
        if input.dtype not in destination.dtypes:  # It could not be converted over there.
            input = to(input, dtype)
        input = dispatch.apply(Transfer(input.device, destination.name), input)
    if dtype is not input.dtype:
        input = dispatch.apply(Cast(dtype), input)
    return input if memory_format is None else contiguous(input, memory_format)


def shortcut(name: str, target: str | DType) -> Callable[[Tensor], Tensor]:
    """A method such as `float` or `cpu`."""

    @named(name)
    def convert(input: Tensor) -> Tensor:
        return to(input, target)

    convert.__doc__ = f"The same as `to({target!r})`."
    return convert


def cuda_device(device: int | str | None) -> str:
    """The device that the argument of a `cuda` method names."""
    if isinstance(device, int):
        return f"cuda:{device}"
    if not (device is None or str(device).startswith("cuda")):
        raise OptionError(f"cuda: takes an index or a name such as 'cuda:1'; got {device!r}")
    return device or "cuda"


def cuda(input: Tensor, device: int | str | None = None, non_blocking: bool = False) -> Tensor:
    """Moves to the first CUDA device, or to the one with this index or name."""
    return to(input, cuda_device(device))


def detach(input: Tensor) -> Tensor:
    """The same values as a constant, in both modes of differentiation.

    It is a snapshot: later writes to `input` do not show in it. A write to it reaches `input`, or
    raises if that has changed since.
    """
    return views.detach(input)


def clone(input: Tensor, *, memory_format: MemoryFormat | None = None) -> Tensor:
    """A copy in memory of its own. Gradients flow back through it."""
    dispatch.check_tensor("clone", input)
    return to(dispatch.apply(Cast(input.dtype), input), memory_format=memory_format)
