"""The mathematics of each op on one row. `views` are its inputs and then its outputs."""

import math
from collections.abc import Callable, Sequence

from pullback import lang
from pullback.dtypes import DType, widened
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
    dtype = widened(out.view.dtype)
    (peak,) = row.reduce(reducers.Peak(dtype), x)
    if safe:
        peak = lang.where(peak == -math.inf, 0.0, peak)
    powers = each(lambda x: lang.exp_of_negative(x - peak), x)
    powers = powers if log else row.keep(powers)
    total = row.reduce(Reducer(sums), powers)[0].to(dtype)
    if safe:
        total = lang.where(total == 0.0, 1.0, total)
    if log:
        row.store(out, each(lambda x, offset: x - peak - offset, x, lang.log(total)))
    else:
        row.store(out, each(lambda power, share: power * share, powers, 1.0 / total))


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
