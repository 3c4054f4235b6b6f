"""The mathematics of each op on one row. `views` are its inputs and then its outputs."""

import math
from collections.abc import Callable, Sequence
from typing import cast

from pullback import lang
from pullback.dtypes import DType, int32, int64, widened
from pullback.kernels.reduction import reducers
from pullback.kernels.reduction.reducers import Reducer, State
from pullback.kernels.reduction.sweep import assign
from pullback.kernels.rows.cpu import CpuRow
from pullback.kernels.rows.row import Elements, Row, View, each
from pullback.lang import Value
from pullback.ops.normalization import Normalize, NormBackward, Projections
from pullback.ops.softmax import SoftmaxBackward
from pullback.planning.arguments import TensorRef


def softmax(row: Row, views: Sequence[View], sums: DType, log: bool, safe: bool) -> None:
    x, out = row.load(views[0]), views[1]
    peak, powers, total = _powers(row, x, widened(out.view.dtype), sums, not log, safe)
    if log:
        row.store(out, each(lambda x, offset: x - peak - offset, x, lang.log(total)))
    else:
        row.store(out, each(lambda power, share: power * share, powers, 1.0 / total))


def _powers(
    row: Row, x: Elements, dtype: DType, sums: DType, keep: bool, safe: bool = False
) -> tuple[Value, Elements, Value]:
    """The row's peak, the exponentials of its distances from that, and their sum."""
    (peak,) = row.reduce(reducers.Peak(dtype), x)
    if safe:
        peak = lang.where(peak == -math.inf, 0.0, peak)
    powers = each(lambda x: lang.exp_of_negative(x - peak), x)
    powers = row.keep(powers) if keep else powers
    total = row.reduce(Reducer(sums), powers)[0].to(dtype)
    return peak, powers, lang.where(total == 0.0, 1.0, total) if safe else total


def pick(row: Row, views: Sequence[View], sums: DType, count: Value, caller: str) -> None:
    x, dtype = row.load(views[0]), views[2].view.dtype
    is_good, is_picked = _picked(row, views[1], count, caller)
    peak, _, total = _powers(row, x, dtype, sums, keep=False)
    (own,) = row.reduce(Reducer(dtype), each(lambda x, at: lang.where(at, x, 0.0), x, is_picked))
    row.store_statistic(views[2], lang.where(is_good, own - peak - lang.log(total), 0.0))


def pick_gradient(row: Row, views: Sequence[View], sums: DType, count: Value, caller: str) -> None:
    """The row is normalised again, with the roundings of the ops that this stands for."""
    is_good, is_picked = _picked(row, views[1], count, caller)
    grad = lang.where(is_good, row.statistic(views[2]), 0.0)
    x = row.load(views[0])
    peak, _, total = _powers(row, x, grad.dtype, sums, keep=False)

    def slope(x: Value, is_picked: Value, offset: Value) -> Value:
        own = lang.where(is_picked, grad, 0.0)
        return cast(Value, SoftmaxBackward(log=True).formula(x - peak - offset, own, grad))

    row.store(views[3], each(slope, x, is_picked, lang.log(total)))


def _picked(row: Row, index: View, count: Value, caller: str) -> tuple[Value, Elements]:
    """Whether the row's index is good, and for each element whether the index names it."""
    position = row.statistic(index).to(int64)
    row.k.require(is_good := (position >= 0) & (position < count.to(int64)), caller)
    return is_good, lambda place: row.column(place).to(int32) == position.to(int32)


def softmax_gradient(row: Row, views: Sequence[View], sums: DType, log: bool) -> None:
    result, grad, out = row.load(views[0]), row.load(views[1]), views[2]
    terms = grad if log else each(lambda a, b: a * b, result, grad)
    total = row.reduce(Reducer(sums), terms)[0].to(widened(out.view.dtype))
    row.store(out, each(SoftmaxBackward(log).formula, result, grad, total))


def norm(
    row: Row,
    views: Sequence[View],
    summing: Reducer,
    squaring: reducers.SquareSums,
    count: Value,
    eps: Value,
) -> None:
    """Distances are measured from a rough mean, whose error their own sum then mends."""
    x, (weight, bias, out, *moments) = row.load(views[0]), views[1:]
    dtype, share = widened(out.view.dtype), 1.0 / count
    if squaring.dtype is dtype:
        (rough,) = summing.finish(row.reduce(summing, x), share)
    else:  # A wider sum has digits to spare, so the first element is near enough.
        rough = row.statistic(views[0]).to(squaring.dtype)
    state = row.reduce(squaring, x, rough)
    squares, scale = squaring.scaled(state, count)
    exact = rough + squaring.distances(state) * share
    found = exact, *reducers.variance_and_inverse_std(squares * share, scale, eps)
    mean, _, inverse_std = statistics = [value.to(dtype) for value in found]
    row.store(out, each(Normalize().formula, x, mean, inverse_std, *map(row.read, (weight, bias))))
    for view, value in zip(moments, statistics, strict=True):
        row.store_statistic(view, value)


def norm_gradient(
    row: Row, views: Sequence[View], sums: DType, share: Value, is_weighted: bool
) -> None:
    """It also stores its two sums, if there are views for them."""
    inputs, weights = _gradient_inputs(row, views, row.load), [row.read(views[4])] * is_weighted
    state = row.reduce(reducers.ProjectionSums(sums), *inputs, *weights)
    _store_gradient(row, views, inputs, state, share, is_weighted)
    _store_sums(row, views[6:], state)


def norm_gradient_down_columns(
    row: CpuRow, views: Sequence[View], sums: DType, share: Value, partial: Sequence[TensorRef]
) -> None:
    """As in layer norm, a column has a weight. Each task leaves its share of the weights' sums."""
    norm_gradient(row, views, sums, share, is_weighted=True)
    row.accumulate(partial, each(Projections.terms, *_gradient_inputs(row, views, row.read)))


def norm_gradient_by_runs(row: CpuRow, views: Sequence[View], sums: DType, share: Value) -> None:
    """As in group norm, a run has a weight. Its sums are stored, and then weighted for the row."""
    inputs = _gradient_inputs(row, views, row.read)
    totals = [row.k.variable(0, sums) for _ in range(2)]
    for run in row.runs():
        state = run.reduce(reducers.ProjectionSums(sums), *inputs)
        _store_sums(run, views[6:], state)
        weight = run.statistic(views[4]).to(sums)
        assign(totals, [x.value + y * weight for x, y in zip(totals, state, strict=True)])
    _store_gradient(row, views, inputs, [total.value for total in totals], share, True)


def _gradient_inputs(
    row: Row, views: Sequence[View], fetch: Callable[[View], Elements]
) -> list[Elements | Value]:
    x, grad, mean, inverse_std = views[:4]
    return [fetch(x), fetch(grad), row.statistic(mean), row.statistic(inverse_std)]


def _store_gradient(
    row: Row,
    views: Sequence[View],
    inputs: Sequence[Elements | Value],
    state: State,
    share: Value,
    is_weighted: bool,
) -> None:
    totals, formula = [total.to(share.dtype) for total in state], NormBackward(is_weighted).formula
    row.store(views[5], each(formula, *inputs, row.read(views[4]), *totals, share))


def _store_sums(row: Row, views: Sequence[View], state: State) -> None:
    for view, total in zip(views, state, strict=False):
        row.store_statistic(view, total)
