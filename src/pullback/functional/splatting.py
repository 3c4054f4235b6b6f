"""Forward warping: each pixel is carried along its displacement."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from typing import NamedTuple

from pullback.autodiff import dispatch
from pullback.autodiff.fusing import fused
from pullback.dtypes import widened
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional import creation, logic, shaping, unary
from pullback.functional.arguments import read_choice
from pullback.functional.autocast import raised
from pullback.ops.sampling import GridSampleBackward
from pullback.ops.weighted import TableSplat
from pullback.tensors.core import Tensor

__all__ = ["splat"]

_TRANSPOSED_WARP = GridSampleBackward(coordinates="displacement", grid_grad=False)
_VECTOR = 4
"""Channels that a kernel takes at once. If lanes are to spare, they sum the weights for nothing."""
_STEEPEST = 40.0
"""The largest exponent of a tap with no share. It adds nothing, but its slope must be finite."""


def splat(
    x: Tensor, displacement: Tensor, weights: Tensor | None = None, *, mode: str = "sum"
) -> Tensor:
    """Adds each x[p] to the pixels around p + displacement[p]: the transpose of a linear `warp`.

    `x` is (N, C, *spatial), and `weights`, which scale its pixels, are (N, 1, *spatial). "average"
    divides each sum by that of its weights, and "softmax" does so with their exponentials. A pixel
    that nothing reaches is 0. A displacement that is not finite adds nothing.
    """
    read_choice("splat", "mode", mode, ("sum", "average", "softmax"))
    if weights is None and mode == "softmax":
        raise OptionError("splat: mode 'softmax' needs weights")
    displacement = raised(displacement)
    if mode != "sum":
        sums, totals = sums_and_totals(x, displacement, weights, is_softmax=mode == "softmax")
        return (sums / logic.where(totals == 0, 1.0, totals)).to(x.dtype)
    _check(x, displacement, weights)
    if weights is None:
        return _scattered(x, displacement)
    values, displacement, weights = (y.to(widened(x.dtype)) for y in (x, displacement, weights))
    return _scattered_by_taps(values, *_tap_weights(displacement, weights, False)).to(x.dtype)


def sums_and_totals(
    x: Tensor, displacement: Tensor, weights: Tensor | None, *, is_softmax: bool = False
) -> tuple[Tensor, Tensor]:
    """The splats of `x` and of ones, widened."""
    _check(x, displacement, weights)
    (batch, channels, *sizes), wide = x.shape, widened(x.dtype)
    x, displacement, spare = x.to(wide), displacement.to(wide), -channels % _VECTOR
    ones = _filled(x, 1, (batch, 1, *sizes))
    if weights is None:
        return _scattered(x, displacement), _scattered(ones, displacement)
    taps = _tap_weights(displacement, weights.to(wide), is_softmax)
    if not spare:
        return _scattered_by_taps(x, *taps), _scattered_by_taps(ones, *taps)
    both = _scattered_by_taps(shaping.cat([x, *[ones] * spare], 1), *taps)
    sums, totals, *_ = both.split([channels, *[1] * spare], 1)
    return sums, totals


def _scattered(x: Tensor, displacement: Tensor) -> Tensor:
    return dispatch.apply_all(_TRANSPOSED_WARP, (x, _filled(x, 0, x.shape), displacement))[0]


def _filled(like: Tensor, value: float, shape: tuple[int, ...]) -> Tensor:
    return dispatch.scalar(value, like.dtype, like._array.layout.device).expand(shape)


class _Side(NamedTuple):
    """One of the two pixels that a point lies between on an axis."""

    share: Tensor
    offset: Tensor
    """In the flat image."""


@fused
def _tap_weights(displacement: Tensor, weights: Tensor, is_softmax: bool) -> tuple[Tensor, Tensor]:
    """As channels: each pixel's cell, and its weight at each corner, with x slowest.

    Each corner's share is a tensor of its own, so its gradient needs no sum over a short axis.
    """
    cells, sides = zip(*itertools.starmap(_sides, enumerate(displacement.split(1, 1))), strict=True)
    corners = [*itertools.product(*sides)]
    shares = [functools.reduce(operator.mul, (x.share for x in own)) for own in corners]
    if not is_softmax:
        return shaping.cat(cells, 1), shaping.cat([share * weights for share in shares], 1)
    rows = [functools.reduce(operator.add, (x.offset for x in own)) for own in corners]
    share = shaping.cat(shares, 1)
    factors = _exponentials(weights, shaping.cat(rows, 1), share.detach() > 0)
    return shaping.cat(cells, 1), share * factors


def _sides(axis: int, step: Tensor) -> tuple[Tensor, list[_Side]]:
    """On the axis of one component of the displacement: the cell, and its two ends."""
    size, pitch = step.shape[-1 - axis], math.prod(step.shape[step.ndim - axis :])
    step = logic.where(logic.isfinite(step), step, -2.0 - size)
    whole = step.detach().floor()
    own = creation.arange(size, device=step.device).reshape(size, *[1] * axis)
    cell, fraction = (whole + own).clamp(-2, size), step - whole
    return cell, [
        _Side(logic.where((at >= 0) & (at < size), share, 0.0), at.clamp(0, size - 1) * pitch)
        for at, share in ((cell.long(), 1 - fraction), (cell.long() + 1, fraction))
    ]


def _exponentials(weights: Tensor, rows: Tensor, is_used: Tensor) -> Tensor:
    """Relative to the largest weight that reaches each tap's pixel, so no range is too wide."""
    offered = logic.where(is_used & logic.isfinite(weights), weights.detach(), -math.inf).flatten(1)
    index, least = rows.flatten(1), _filled(weights, -math.inf, weights.flatten(1).shape)
    peaks = least.scatter_reduce(1, index, offered, "amax").gather(1, index).reshape(rows.shape)
    excess = weights - logic.where(logic.isfinite(peaks), peaks, 0.0)
    return unary.exp(logic.where(is_used, excess, excess.clamp(max=_STEEPEST)))


def _scattered_by_taps(x: Tensor, cells: Tensor, shares: Tensor) -> Tensor:
    """It sums in floats. A tile's fixed point would lose the pixels with only small weights."""
    op = TableSplat((x.shape[2:],), (1,), "pixels", window=2)
    values, weights, grid = (y.flatten(2).mT.unsqueeze(2) for y in (x, shares, cells.detach()))
    table = dispatch.apply(op, values, weights, grid.unsqueeze(2))
    return shaping.reshape(table.squeeze(2).mT, x.shape).contiguous()


def _check(x: Tensor, displacement: Tensor, weights: Tensor | None) -> None:
    dispatch.check_tensor("splat", x)
    if not x.dtype.is_floating_point:
        raise DTypeError(f"splat: x must be floats; got {x.dtype}")
    if not 3 <= x.ndim <= 5 or 0 in x.shape[2:]:
        raise ShapeError(
            f"splat: x must be (N, C, *spatial) with 1 to 3 spatial axes, none empty; got {x.shape}"
        )
    for name, given, count in (("displacement", displacement, x.ndim - 2), ("weights", weights, 1)):
        if given is None and name == "weights":
            continue
        dispatch.check_tensor("splat", given)
        assert given is not None
        if given.shape != (expected := (x.shape[0], count, *x.shape[2:])):
            raise ShapeError(f"splat: {name} must be {expected} for x {x.shape}; got {given.shape}")
        if given.dtype not in (x.dtype, widened(x.dtype)):
            raise DTypeError(
                f"splat: {name} must have x's dtype, or float32 beside a half type; "
                f"got {x.dtype} and {given.dtype}"
            )
