"""Reductions and running sums. `dim` is an axis, several, or None for all of them."""

from __future__ import annotations

import builtins
import math
import sys
from typing import Any, NamedTuple

from pullback.autodiff import dispatch
from pullback.autodiff.fusing import fused
from pullback.dtypes import DType, bool_, float32, float64, int64, widened
from pullback.errors import DTypeError
from pullback.functional import arithmetic, logic, shaping
from pullback.functional.arguments import Ints, read_axes, read_axis, read_flag, read_float
from pullback.functional.autocast import raised
from pullback.graph import Shape
from pullback.ops.gathering import Gather
from pullback.ops.movement import Reshape
from pullback.ops.reduction import ArgExtreme, Max, Mean, Min, Reduction, Sum
from pullback.ops.scans import CumulativeProduct, CumulativeSum, Prod, Scan
from pullback.ops.squares import SumSquares
from pullback.tensors.core import Tensor

__all__ = [
    "all", "amax", "amin", "any", "argmax", "argmin", "cumprod", "cumsum", "logsumexp", "max",
    "mean", "min", "nanmean", "nansum", "norm", "prod", "std", "sum", "var",
]  # fmt: skip

_LARGEST_FLOAT32 = (2 - 2.0**-23) * 2.0**127


class ValuesAndIndices(NamedTuple):
    """What `max`, `sort` and their kin give along an axis."""

    values: Tensor
    indices: Tensor


def _axes(where: str, input: Tensor, dim: Ints | None) -> Shape:
    """As in PyTorch, no axes at all also means all of them."""
    rank = shaping.rank_of(where, input)
    return read_axes(where, dim, rank) or tuple(range(rank))


def _reduce(op: type[Reduction], input: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    where = op.__name__.lower()
    return dispatch.apply(op(_axes(where, input, dim), read_flag(where, "keepdim", keepdim)), input)


def _as(input: Tensor, dtype: DType | None) -> Tensor:
    return input if dtype is None else input.to(dtype=dtype)


def sum(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum. Integers and bool sum to int64 unless `dtype` is given."""
    return _as(_reduce(Sum, _as(raised(input), dtype), dim, keepdim), dtype)


def mean(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The mean of floats; NaN where there are none."""
    return _reduce(Mean, _as(input, dtype), dim, keepdim)


@fused
def nansum(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The sum of the elements that are not NaN."""
    return sum(logic.masked_fill(input, logic.isnan(input), 0), dim, keepdim, dtype=dtype)


@fused
def nanmean(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The mean of the elements that are not NaN; NaN where there are none."""
    dispatch.check_tensor("nanmean", input)
    x = _widened_floats("nanmean", input := _as(input, dtype))
    counts = sum(logic.eq(x, x), dim, keepdim)
    return (nansum(x, dim, keepdim) / counts).to(input.dtype)


def _accumulating(where: str, input: Tensor, dtype: DType | None) -> tuple[Tensor, DType]:
    """The input of a product or a running sum, and the dtype of the result."""
    dispatch.check_tensor(where, input)
    x = _as(raised(input), dtype)
    return x, dtype or (x.dtype if x.dtype.is_floating_point else int64)


def _factors(x: Tensor) -> Tensor:
    """A product's derivatives read partial products, which a half type would round."""
    return x.to(widened(x.dtype))


def prod(
    input: Tensor, dim: Ints | None = None, keepdim: bool = False, *, dtype: DType | None = None
) -> Tensor:
    """The product. It overflows only if the result does, and its derivatives are right at zeros."""
    x, result = _accumulating("prod", input, dtype)
    return _reduce(Prod, _factors(x), dim, keepdim).to(result)


def _scan(where: str, op: type[Scan], x: Tensor, dim: int) -> Tensor:
    scan = op(read_axis(where, dim, x.ndim))
    return dispatch.apply(scan, x) if x.ndim else dispatch.apply(scan, x.reshape(1)).reshape(())


def cumsum(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running sums along an axis. A term that is not negative never lowers them."""
    x, result = _accumulating("cumsum", input, dtype)
    return _scan("cumsum", CumulativeSum, x, dim).to(result)


def cumprod(input: Tensor, dim: int, *, dtype: DType | None = None) -> Tensor:
    """The running products along an axis. Their derivatives are right at zeros too."""
    x, result = _accumulating("cumprod", input, dtype)
    return _scan("cumprod", CumulativeProduct, _factors(x), dim).to(result)


def amax(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """The largest value, or NaN if there is one. Ties share the gradient."""
    return _reduce(Max, input, dim, keepdim)


def amin(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """The smallest value, or NaN if there is one. Ties share the gradient."""
    return _reduce(Min, input, dim, keepdim)


def _first_extreme(op: type[Reduction], input: Tensor, dim: int | None, keepdim: bool) -> Tensor:
    where = f"arg{op.__name__.lower()}"
    rank, keepdim = shaping.rank_of(where, input), read_flag(where, "keepdim", keepdim)
    axis = None if dim is None else read_axis(where, dim, rank)
    if axis is None or rank == 0:
        found = dispatch.apply(ArgExtreme(0, op is Max), _reshaped(input, (input.numel(),)))
        return _reshaped(found, (1,) * rank * keepdim)
    found = dispatch.apply(ArgExtreme(axis, op is Max), input)
    return found if keepdim else _without(found, axis)


def _reshaped(x: Tensor, shape: Shape) -> Tensor:
    """A new result is no one's view, which spares it the link."""
    return dispatch.apply(Reshape(shape), x)


def _without(x: Tensor, axis: int) -> Tensor:
    return _reshaped(x, x.shape[:axis] + x.shape[axis + 1 :])


def argmax(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first largest value; without `dim`, in the flattened tensor."""
    return _first_extreme(Max, input, dim, keepdim)


def argmin(input: Tensor, dim: int | None = None, keepdim: bool = False) -> Tensor:
    """The index of the first smallest value; without `dim`, in the flattened tensor."""
    return _first_extreme(Min, input, dim, keepdim)


def _extreme(op: type[Reduction], input: Tensor, dim: int | None, keepdim: bool) -> Any:
    if dim is None:
        return _reduce(op, input, None, keepdim)
    keepdim = read_flag(op.__name__.lower(), "keepdim", keepdim)
    indices = _first_extreme(op, input, dim, True)
    axis = read_axis(op.__name__.lower(), dim, input.ndim)
    if input.ndim == 0:
        return ValuesAndIndices(input, indices)
    found = dispatch.apply(Gather(axis, True), input, indices), indices
    return ValuesAndIndices(*(x if keepdim else _without(x, axis) for x in found))


def max(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The largest value; with `dim`, (values, indices); with a tensor, `maximum`."""
    if isinstance(dim, Tensor):
        return arithmetic.maximum(input, dim)
    return _extreme(Max, input, dim, keepdim)


def min(input: Tensor, dim: int | Tensor | None = None, keepdim: bool = False) -> Any:
    """The smallest value; with `dim`, (values, indices); with a tensor, `minimum`."""
    if isinstance(dim, Tensor):
        return arithmetic.minimum(input, dim)
    return _extreme(Min, input, dim, keepdim)


def any(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """Whether some element is not zero."""
    return _truths("any", input, dim, keepdim)


def all(input: Tensor, dim: Ints | None = None, keepdim: bool = False) -> Tensor:
    """Whether no element is zero."""
    return _truths("all", input, dim, keepdim)


def _truths(where: str, input: Tensor, dim: Ints | None, keepdim: bool) -> Tensor:
    axes = read_axes(where, dim, shaping.rank_of(where, input))
    keepdim = read_flag(where, "keepdim", keepdim)
    if input.dtype is bool_ and axes and 0 not in input.shape:
        return dispatch.apply((Max if where == "any" else Min)(axes, keepdim), input)
    return _counted_truths(input, axes, keepdim, where == "all")


@fused
def _counted_truths(input: Tensor, axes: Shape, keepdim: bool, is_all: bool) -> Tensor:
    found = logic.logical_not(input) if is_all else input.to(bool_)
    found = sum(found, axes, keepdim).to(bool_) if axes else found
    return logic.logical_not(found) if is_all else found


def _widened_floats(where: str, input: Tensor) -> Tensor:
    """Squares and exponentials of half types overflow, so the steps in between are float32."""
    dispatch.check_tensor(where, input)
    if not input.dtype.is_floating_point:
        raise DTypeError(f"{where}: takes floats; got {input.dtype}")
    return input.to(widened(input.dtype))


def var(
    input: Tensor,
    dim: Ints | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The variance, over the count less `correction`: 1, or 0 if not `unbiased`."""
    return _spread("var", input, dim, unbiased, keepdim, correction)


def std(
    input: Tensor,
    dim: Ints | None = None,
    unbiased: bool = True,
    keepdim: bool = False,
    *,
    correction: float | None = None,
) -> Tensor:
    """The square root of `var`."""
    return _spread("std", input, dim, unbiased, keepdim, correction)


def _spread(
    where: str,
    input: Tensor,
    dim: Ints | None,
    unbiased: bool,
    keepdim: bool,
    correction: float | None,
) -> Tensor:
    if dim is True or dim is False:  # PyTorch's var(unbiased).
        dim, unbiased = None, bool(dim)
    x, axes = _widened_floats(where, input), _axes(where, input, dim)
    count = math.prod(x.shape[axis] for axis in axes)
    unbiased, keepdim = read_flag(where, "unbiased", unbiased), read_flag(where, "keepdim", keepdim)
    lost = unbiased if correction is None else read_float(where, "correction", correction)
    freedom = float(builtins.max(count - lost, 0))
    op = SumSquares(axes, keepdim, freedom, centred=True, root=where == "std")
    return dispatch.apply(op, x).to(input.dtype)


def _power(x: Tensor, exponent: float) -> Tensor:
    """As in PyTorch's norms, the gradient at 0 is 0."""
    is_zero = x == 0
    at_zero = 0.0 if exponent > 0 else math.inf
    return logic.where(is_zero, at_zero, x.masked_fill(is_zero, 1.0) ** exponent)


def norm(
    input: Tensor,
    p: float | str | None = "fro",
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The vector p-norm over `dim`."""
    dispatch.check_tensor("norm", input)
    input = _as(raised(input), dtype)
    x, order = (
        _widened_floats("norm", input),
        2 if p in ("fro", None) else read_float("norm", "p", p),
    )
    axes, keepdim = _axes("norm", x, dim), read_flag("norm", "keepdim", keepdim)
    if math.isinf(order):
        result = _reduce(Max if order > 0 else Min, x.abs(), axes, keepdim)
    elif order in (0, 1):
        result = sum(x.abs() if order else x != 0, axes, keepdim)
    elif order == 2:
        result = dispatch.apply(SumSquares(axes, keepdim, root=True), x)
    else:
        result = _power_norm(x.abs(), order, axes)
        result = result if keepdim else result.squeeze(axes)
    return result.to(input.dtype)


@fused
def _power_norm(sizes: Tensor, order: float, axes: Shape) -> Tensor:
    """Large powers are taken in units of the element that counts most, so they stay in range."""
    if abs(order) < 1 or sizes.numel() == 0:
        return _power(sum(_power(sizes, order), axes, True), 1 / order)
    unit = _reduce(Max if order > 0 else Min, sizes.detach(), axes, True)
    unit = logic.where(unit.isfinite() & (unit > 0), unit, 1.0)
    return _power(sum(_power(sizes / unit, order), axes, True), 1 / order) * unit


@fused
def logsumexp(input: Tensor, dim: Ints | None, keepdim: bool = False) -> Tensor:
    """log(sum(exp(x))), without overflow. An element of -inf has a gradient of 0."""
    input, axes = raised(input), _axes("logsumexp", input, dim)
    dtype = input.dtype if input.dtype.is_floating_point else float32
    keepdim = read_flag("logsumexp", "keepdim", keepdim)
    x = input.to(widened(dtype))
    peak = amax(x.detach(), axes, True) if x.numel() else sum(x.detach(), axes, True) - math.inf
    largest = sys.float_info.max if x.dtype is float64 else _LARGEST_FLOAT32
    total = sum((x - peak.clamp(-largest, largest)).exp(), axes, True)
    result = total.masked_fill(total == 0, 1.0).log() + peak
    return (result if keepdim else result.squeeze(axes)).to(dtype)
