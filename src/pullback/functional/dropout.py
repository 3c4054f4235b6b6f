"""Dropout. It draws from the seeded stream, so its masks repeat, on any device."""

import functools
from collections.abc import Callable

from pullback.autodiff import dispatch
from pullback.autodiff.fusing import fused
from pullback.autodiff.mode import is_watched
from pullback.backends import Layout
from pullback.dtypes import float32, widened
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional.arguments import named, read_flag
from pullback.functional.inplace import result
from pullback.functional.random import next_key
from pullback.graph import Shape
from pullback.ops.creation import Random
from pullback.ops.movement import Copy
from pullback.planning.operand import Operand
from pullback.tensors.core import Tensor

__all__ = ["dropout", "dropout1d", "dropout2d", "dropout3d"]


def read_probability(where: str, p: object) -> float:
    if not 0 <= (number := dispatch.as_number(f"{where}: p", p)) <= 1:
        raise OptionError(f"{where}: p must be between 0 and 1; got {p}")
    return number


def _drop(where: str, input: Tensor, p: float, training: bool, whole_axes: int) -> Tensor:
    """One draw decides for all of the last `whole_axes`."""
    if read_probability(where, p) == 0 or not read_flag(where, "training", training):
        return input
    if not input.dtype.is_floating_point:
        raise DTypeError(f"{where}: takes floats; got {input.dtype}")
    shape = input.shape[: input.ndim - whole_axes] + (1,) * whole_axes
    device, factor = input._array.layout.device, 1 / (1 - p) if p < 1 else 0.0
    kept = _draw_mask(shape, next_key(device), dispatch.scalar(float(p), float32, device))
    if not (whole_axes or is_watched()):  # Then both passes read all their tensors in one order.
        kept = dispatch.apply(_laid_out_as(input._array.layout), kept)
    return _masked(input, kept, dispatch.scalar(factor, widened(input.dtype), device))


@functools.lru_cache(1024)
def _laid_out_as(layout: Layout) -> Copy:
    return Copy(Operand.of(layout).order)


@fused
def _draw_mask(shape: Shape, key: Tensor, p: Tensor) -> Tensor:
    return dispatch.apply(Random(shape, "uniform", float32), key) >= p


@fused
def _masked(input: Tensor, kept: Tensor, factor: Tensor) -> Tensor:
    return (input * kept * factor).to(input.dtype)


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """In `training`, zeroes each element with probability `p`, and scales the others to match."""
    dispatch.check_tensor("dropout", input)
    return result("dropout", input, _drop("dropout", input, p, training, 0), inplace)


def _channel_dropout(rank: int) -> Callable[..., Tensor]:
    where = f"dropout{rank}d"

    @named(where)
    def drop(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
        """`dropout` of whole channels of (N, C, spatial), or of (C, spatial)."""
        dispatch.check_tensor(where, input)
        if input.ndim - rank not in (1, 2):
            raise ShapeError(
                f"{where}: the input must have {rank + 2} axes, or {rank + 1} without a batch; "
                f"got shape {input.shape}"
            )
        # PyTorch reads three axes as (N, C, L), even in `dropout2d`.
        out = _drop(where, input, p, training, 1 if input.ndim == 3 else rank)
        return result(where, input, out, inplace)

    return drop


dropout1d, dropout2d, dropout3d = map(_channel_dropout, (1, 2, 3))
