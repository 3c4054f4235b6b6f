"""Changing a tensor's dtype, device, layout or history, but not its values."""

from __future__ import annotations

from collections.abc import Callable
from enum import Enum
from typing import TYPE_CHECKING

from pullback.autodiff import dispatch
from pullback.backends import get_device
from pullback.dtypes import DType, check_dtype
from pullback.errors import OptionError, ShapeError
from pullback.graph import Shape
from pullback.kernels import operand
from pullback.ops.logic import Cast
from pullback.ops.movement import Copy, Detach, Transfer
from pullback.tensors import core

if TYPE_CHECKING:
    from pullback.tensors.core import Tensor


class MemoryFormat(Enum):
    """The order of a tensor's axes in memory. Its shape is (N, C, spatial) in either."""

    contiguous_format = "row-major"
    channels_last = "channels fastest, for any number of spatial axes"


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
    return dispatch.apply(Copy(_order(input, memory_format)), input)


def is_contiguous(input: Tensor, memory_format: MemoryFormat = contiguous_format) -> bool:
    view = operand.Operand(0, input.dtype, input.shape, input.stride())
    return view.is_dense(_order(input, memory_format))


def read_targets(
    targets: tuple[str | DType | Tensor, ...], device: str | None, dtype: DType | None
) -> tuple[str | None, DType | None]:
    """The device and the dtype that the arguments of `to` ask for."""
    for target in targets:
        if isinstance(target, core.Tensor):
            device, dtype = target.device, target.dtype
        elif isinstance(target, str):
            device = target
        else:
            dtype = check_dtype(target)
    return device, dtype


def to(
    input: Tensor,
    *targets: str | DType | Tensor,
    device: str | None = None,
    dtype: DType | None = None,
    memory_format: MemoryFormat | None = None,
) -> Tensor:
    """Converts to a dtype, a device, both, or those of another tensor. Gradients flow back."""
    device, dtype = read_targets(targets, device, dtype)
    dtype = input.dtype if dtype is None else check_dtype(dtype)
    if device is not None and (destination := get_device(device)).name != input.device:
        if input.dtype not in destination.dtypes:
            input = to(input, dtype)
        input = dispatch.apply(Transfer(input.device, destination.name), input)
    if dtype is not input.dtype:
        input = dispatch.apply(Cast(dtype), input)
    return input if memory_format is None else contiguous(input, memory_format)


def shortcut(target: str | DType) -> Callable[[Tensor], Tensor]:
    """A method such as `float` or `cpu`."""
    return lambda input: to(input, target)


def detach(input: Tensor) -> Tensor:
    """The same values as a constant, in both modes of differentiation."""
    return dispatch.apply(Detach(), input)


def clone(input: Tensor) -> Tensor:
    """A copy in memory of its own. Gradients flow back through it."""
    dispatch.check_tensor("clone", input)
    return dispatch.apply(Cast(input.dtype), input)
