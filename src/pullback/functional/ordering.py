"""Sorting, ranks and searching. NaN is above every number, and equal elements keep their order."""

from __future__ import annotations

import math
from typing import Any

from pullback.autodiff import dispatch, views
from pullback.autodiff.fusing import fused
from pullback.dtypes import Number, default_dtype, int32, int64, promote, widened
from pullback.errors import DTypeError, IndexingError, OptionError, ShapeError
from pullback.functional import arithmetic, logic
from pullback.functional.arguments import read_axis, read_choice, read_flag, read_float, read_int
from pullback.functional.checking import required
from pullback.functional.reduction import ValuesAndIndices
from pullback.functional.shaping import cat, rank_of
from pullback.graph import Op
from pullback.ops.gathering import Gather
from pullback.ops.ordering import Argsort, SearchSorted, Select
from pullback.ops.unary import Ceil, Floor, Round
from pullback.tensors.core import Tensor

__all__ = ["argsort", "bucketize", "median", "quantile", "searchsorted", "sort", "topk"]

_ROUNDINGS: dict[str, list[Op]] = {
    "linear": [Floor(), Ceil()],
    "lower": [Floor()],
    "higher": [Ceil()],
    "midpoint": [Floor(), Ceil()],
    "nearest": [Round()],
}
"""For each interpolation of a quantile, the whole ranks that it reads."""


def _order(where: str, input: Tensor, dim: int, descending: bool, count: int | None = None) -> Any:
    """The axis, and the positions that sort it."""
    axis = read_axis(where, dim, rank_of(where, input))
    lines = input if input.shape else input.reshape(1)
    op = Argsort(axis, lines.shape[axis] if count is None else count, descending)
    order = dispatch.apply(op, lines)
    return axis, order if input.shape or count == 0 else order.reshape(())


def _with_values(input: Tensor, axis: int, order: Tensor) -> ValuesAndIndices:
    if not input.shape:
        return ValuesAndIndices(input.expand(order.shape).clone(), order)
    return ValuesAndIndices(dispatch.apply(Gather(axis, True), input, order), order)


def argsort(input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False) -> Tensor:
    """The positions that sort each line along an axis. It is always stable."""
    read_flag("argsort", "stable", stable)
    order: Tensor = _order("argsort", input, dim, read_flag("argsort", "descending", descending))[1]
    return order


def sort(
    input: Tensor, dim: int = -1, descending: bool = False, stable: bool = False
) -> ValuesAndIndices:
    """Each line along an axis in order, and where its elements came from. It is always stable."""
    read_flag("sort", "stable", stable)
    descending = read_flag("sort", "descending", descending)
    return _with_values(input, *_order("sort", input, dim, descending))


def topk(
    input: Tensor, k: int, dim: int = -1, largest: bool = True, sorted: bool = True
) -> ValuesAndIndices:
    """The `k` largest or smallest of each line along an axis, always in order, and their places."""
    read_flag("topk", "sorted", sorted)
    count, descending = read_int("topk", "k", k), read_flag("topk", "largest", largest)
    return _with_values(input, *_order("topk", input, dim, descending, count))


def median(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Any:
    """The middle value, or the lower of two, or NaN if there is one; with `dim`, its place too."""
    rank, keepdim = rank_of("median", input), read_flag("median", "keepdim", keepdim)
    if dim is None:
        return _median_of_all(input.flatten())
    axis = read_axis("median", dim, rank)
    if not rank:
        return sort(input)
    if input.shape[axis] == 0:
        raise IndexingError(f"median: axis {axis} of shape {input.shape} is empty")
    rows = input.movedim(axis, -1)
    place = _middle(rows.detach())
    found = (x.movedim(-1, axis) for x in _with_values(rows, rank - 1, place))
    return ValuesAndIndices(*(views.arranged(x if keepdim else x.squeeze(axis)) for x in found))


@fused
def _middle(rows: Tensor) -> Tensor:
    ranks = rows.new_full((), (rows.shape[-1] - 1) // 2, dtype=int64).expand(*rows.shape[:-1], 1)
    largest, first = rows.max(-1, keepdim=True)
    return logic.where(largest.isnan(), first, dispatch.apply(Select(), rows, ranks))


def _median_of_all(x: Tensor) -> Any:
    if not x.is_floating_point():
        return median(x, 0).values
    if x.numel() == 0:
        return x.mean()
    return _largest_up_to(x, median(x.detach(), 0).values)


@fused
def _largest_up_to(x: Tensor, bound: Tensor) -> Tensor:
    """As in PyTorch, the elements that equal the median share its gradient."""
    return logic.where(x > bound, -math.inf, x).amax()


def quantile(
    input: Tensor,
    q: Tensor | float,
    dim: int | None = None,
    keepdim: bool = False,
    *,
    interpolation: str = "linear",
) -> Tensor:
    """The value that a share `q` of the elements lie below. A vector `q` gives a first axis."""
    rank, keepdim = rank_of("quantile", input), read_flag("quantile", "keepdim", keepdim)
    how = read_choice("quantile", "interpolation", interpolation, [*_ROUNDINGS])
    axis = None if dim is None else read_axis("quantile", dim, rank)
    if not input.is_floating_point():
        raise DTypeError(f"quantile: takes floats; got {input.dtype}")
    if input.numel() == 0:
        raise ShapeError(f"quantile: needs at least one element; got shape {input.shape}")
    x = input.flatten() if axis is None or not rank else input.movedim(axis, -1)
    shares = _shares(q, x := x.to(widened(x.dtype)))
    found = _interpolated(x, shares.flatten(), how).movedim(-1, 0)
    kept = [1 if axis in (None, at) else size for at, size in enumerate(input.shape)]
    return found.reshape((*shares.shape, *(kept if keepdim else x.shape[:-1]))).to(input.dtype)


def _shares(q: Tensor | float, like: Tensor) -> Tensor:
    if not isinstance(q, Tensor):
        if not 0 <= read_float("quantile", "q", q) <= 1:
            raise OptionError(f"quantile: q must lie between 0 and 1; got {q}")
        return like.new_full((), q)
    if q.ndim > 1:
        raise ShapeError(f"quantile: q must be a number or a vector; got shape {q.shape}")
    return q.to(like)


@fused
def _neighbours(x: Tensor, shares: Tensor, how: str) -> tuple[Tensor, Tensor]:
    """The places of the one or two elements for each quantile of each row, and its rank."""
    last = x.shape[-1] - 1
    ranks = logic.where(x.amax(-1, True).isnan(), last, shares * last)
    whole = [dispatch.apply(op, ranks.detach()) for op in _ROUNDINGS[how]]
    is_good = (shares >= 0) & (shares <= 1)
    checked = [required("quantile", y.to(int64).clamp(0, last), is_good) for y in whole]
    return dispatch.apply(Select(), x, cat(checked, -1)), ranks


def _interpolated(x: Tensor, shares: Tensor, how: str) -> Tensor:
    """The quantiles of each row."""
    places, ranks = _neighbours(x.detach(), shares, how)
    values, count = x.gather(-1, places), len(shares)
    if how not in ("linear", "midpoint"):
        return values
    weight = ranks - ranks.floor() if how == "linear" else 0.5
    return arithmetic.lerp(values[..., :count], values[..., count:], weight)


def searchsorted(
    sorted_sequence: Tensor,
    input: Tensor | Number,
    *,
    out_int32: bool = False,
    right: bool = False,
    side: str | None = None,
    sorter: Tensor | None = None,
) -> Tensor:
    """Where each value would go in a rising row: before its equals, or if `right`, after them."""
    dispatch.check_tensor("searchsorted", sorted_sequence)
    is_right = read_flag("searchsorted", "right", right)
    if side is not None and read_choice("searchsorted", "side", side, ("left", "right")) == "right":
        is_right = True
    elif side == "left" and is_right:
        raise OptionError("searchsorted: side is 'left', but right is True")
    bounds = sorted_sequence if sorter is None else sorted_sequence.gather(-1, sorter)
    if not isinstance(input, Tensor):
        natural = default_dtype(number := dispatch.as_number("searchsorted", input))
        input = bounds.new_full((), number, dtype=None if bounds.is_floating_point() else natural)
    dtype = promote(bounds.dtype, input.dtype)
    places = dispatch.apply(SearchSorted(is_right), bounds.to(dtype), input.to(dtype))
    return places.to(int32) if read_flag("searchsorted", "out_int32", out_int32) else places


def bucketize(
    input: Tensor | Number, boundaries: Tensor, *, out_int32: bool = False, right: bool = False
) -> Tensor:
    """`searchsorted` in one row of `boundaries`."""
    if rank_of("bucketize", boundaries) != 1:
        raise ShapeError(f"bucketize: boundaries must be a vector; got shape {boundaries.shape}")
    return searchsorted(boundaries, input, out_int32=out_int32, right=right)
