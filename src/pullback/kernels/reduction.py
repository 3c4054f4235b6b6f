"""Sums, means, maxima and minima.

Each pass reduces one axis, perhaps only to several partial results that the next pass takes up.
How an axis is split follows from the shape and the target alone, so the order of a sum is fixed.
"""

import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

from pullback import lang
from pullback.dtypes import (
    DType,
    Number,
    bool_,
    float32,
    float64,
    int32,
    int64,
    integer_range,
    widened,
)
from pullback.kernels.arguments import Scalar, TensorRef
from pullback.kernels.elementwise import fill
from pullback.kernels.mapping import GROUP_THREADS, TASK_ELEMENTS, Position, launch_map
from pullback.kernels.operand import Operand, collapse
from pullback.kernels.planning import PlanBuilder, planner
from pullback.lang import Builder, Value
from pullback.ops.arithmetic import Maximum, Minimum
from pullback.ops.reduction import Max, Mean, Min, Reduction, Sum
from pullback.rounding import ceil_div, next_power_of_two, round_up

_GPU_THREAD_ELEMENTS = 64
_UNROLL = 4


class Reducer(NamedTuple):
    combine: Callable[[Value, Value], Value]
    identity: Number
    dtype: DType
    """Of the accumulator, and of partial results."""


def _maximum(a: Value, b: Value) -> Value:
    return Maximum().formula(a, b)


def _minimum(a: Value, b: Value) -> Value:
    return Minimum().formula(a, b)


def _reducer(p: PlanBuilder, op: Reduction, dtype: DType) -> Reducer:
    is_float = dtype.is_floating_point
    if isinstance(op, Sum | Mean):
        # A CPU adds long runs in sequence, so it needs the range that a GPU's trees do not.
        floats = widened(dtype) if p.target.is_gpu else float64
        return Reducer(operator.add, 0, floats if is_float else int64)
    held = int32 if dtype is bool_ else widened(dtype)
    low, high = (-math.inf, math.inf) if is_float else integer_range(held)
    return Reducer(_maximum, low, held) if isinstance(op, Max) else Reducer(_minimum, high, held)


@planner(Sum, Mean, Max, Min)
def plan_reduction(p: PlanBuilder, op: Reduction, x: Operand) -> Operand:
    shape, dtype = op.infer(x)
    factor = op.factor(x) if isinstance(op, Mean) else None
    out = p.empty(op.kept_shape(x), dtype, x.order)
    if x.size == 0:
        fill(p, out, 0 if factor is None else math.nan)
    else:
        _reduce(p, _reducer(p, op, x.dtype), x, out, factor)
    return p.reshape(out, shape)


def sum_into(p: PlanBuilder, x: Operand, out: Operand) -> None:
    """Writes to `out` the sum of a non-empty `x` over the axes on which `out` has size 1."""
    _reduce(p, _reducer(p, Sum(()), x.dtype), x, out, None)


def _reduce(
    p: PlanBuilder, reducer: Reducer, x: Operand, out: Operand, factor: float | None
) -> None:
    """Reduces the longest axis that `out` lacks, and then whatever that leaves."""
    order = x.order
    x, spread = collapse([x.permute(order), out.expand(x.shape).permute(order)])
    reduced = [axis for axis in range(x.rank) if spread.strides[axis] == 0]
    if not reduced:
        x, spread = (view.with_axes([(1, 0), *view.axes()]) for view in (x, spread))
    axis = max(reduced, key=x.shape.__getitem__, default=0)
    out = spread.with_axes([(size if stride else 1, stride) for size, stride in spread.axes()])
    along_rows = axis == x.rank - 1 and (x.rank == 1 or x.shape[axis] >= 8)
    chunk = _chunk(p, x, axis, along_rows)
    shape = (*x.shape[:axis], ceil_div(x.shape[axis], chunk), *x.shape[axis + 1 :])
    is_last = shape == out.shape
    partial = out if is_last else p.empty(shape, reducer.dtype)
    scale = Scalar(factor, reducer.dtype) if is_last and factor is not None else None
    if along_rows:
        _launch_rows(p, reducer, x, partial, chunk, scale)
    else:
        _launch_columns(p, reducer, x.move_axis(axis, 0), partial.move_axis(axis, 0), chunk, scale)
    if not is_last:
        _reduce(p, reducer, partial, out, factor)


def _chunk(p: PlanBuilder, x: Operand, axis: int, along_rows: bool) -> int:
    """How many elements of `axis` go into one result of a pass."""
    length = x.shape[axis]
    if p.target.is_gpu:
        most = _GPU_THREAD_ELEMENTS * (GROUP_THREADS if along_rows else 1)
        if length > most and along_rows and x.size < most * 4 * p.target.multiprocessors:
            most //= 4  # More, shorter workgroups, or most of the GPU would stand idle.
    else:
        most = TASK_ELEMENTS if along_rows else max(TASK_ELEMENTS // x.shape[-1], 64)
    return round_up(ceil_div(length, ceil_div(length, most)), 32)


def _finish(value: Value, scale: Value | None) -> Value:
    return value if scale is None else value * scale


def _launch_columns(
    p: PlanBuilder, reducer: Reducer, x: Operand, out: Operand, chunk: int, scale: Scalar | None
) -> None:
    lanes = 1 if p.target.is_gpu else 2 * p.target.lanes(float32)
    arguments = (reducer, x, out, Scalar(chunk), scale)
    cost = min(chunk, x.shape[0])
    launch_map(p, _reduce_columns, out.shape, *arguments, lanes=lanes, cost=cost)


def _reduce_columns(
    k: Builder,
    at: Position,
    reducer: Reducer,
    x: TensorRef,
    out: TensorRef,
    chunk: Value,
    scale: Value | None,
) -> None:
    """Lanes lie along the last axis, and each walks down its chunk of the first."""
    split, *others = at.coordinates
    total = k.variable(reducer.identity, reducer.dtype, at.lanes)
    end = lang.minimum((split + 1) * chunk, x.shape[0])
    for row in k.range(split * chunk, end, unroll=_UNROLL if k.target.is_gpu else 1):
        values = x.load((row, *others), at.lanes, at.mask)
        total.value = reducer.combine(total.value, values.to(reducer.dtype))
    at.store(out, _finish(total.value, scale))


def _launch_rows(
    p: PlanBuilder, reducer: Reducer, x: Operand, out: Operand, chunk: int, scale: Scalar | None
) -> None:
    arguments = (reducer, x, out, Scalar(chunk), scale)
    length = min(chunk, x.shape[-1])
    if not p.target.is_gpu:
        launch_map(p, _reduce_rows, out.shape, *arguments, lanes=1, cost=length)
        return
    lanes = 4 if length >= 1024 else 1
    team = min(max(next_power_of_two(length) // 8, 4), GROUP_THREADS)
    aligned = lanes > 1 and x.has_aligned_vectors(lanes)
    p.launch(
        _reduce_rows_in_teams,
        ceil_div(out.size, GROUP_THREADS // team),
        *(*arguments, Scalar(out.size), team, lanes, aligned),
        threads=GROUP_THREADS,
    )


def _fold_chunk(
    k: Builder,
    reducer: Reducer,
    x: TensorRef,
    row: Sequence[Value],
    span: tuple[Value, Value, int],
    lanes: int,
    aligned: bool = False,
) -> Value:
    """Combines the vectors of a row that start at `range(*span)`; the last may be cut short."""
    first, end, step = span
    total = k.variable(reducer.identity, reducer.dtype, lanes)
    whole_steps = lang.maximum(end - first + (step - lanes), 0) // step
    rest = first + whole_steps * step
    for column in k.range(first, rest, step, unroll=_UNROLL if k.target.is_gpu else 1):
        values = x.load((*row, column), lanes, aligned=aligned)
        total.value = reducer.combine(total.value, values.to(reducer.dtype))
    if lanes > 1:
        inside = lang.iota(lanes) < lang.maximum(end - rest, 0).to(int32)
        values = x.load((*row, rest), lanes, inside).to(reducer.dtype)
        total.value = reducer.combine(total.value, lang.where(inside, values, reducer.identity))
    return lang.fold_lanes(total.value, reducer.combine)


def _reduce_rows(
    k: Builder,
    at: Position,
    reducer: Reducer,
    x: TensorRef,
    out: TensorRef,
    chunk: Value,
    scale: Value | None,
) -> None:
    """A CPU sweeps a chunk of a row with four vector accumulators, and then folds their lanes."""
    *row, split = at.coordinates
    lanes = 4 * k.target.lanes(reducer.dtype)
    span = (split * chunk, lang.minimum((split + 1) * chunk, x.shape[-1]), lanes)
    at.store(out, _finish(_fold_chunk(k, reducer, x, row, span, lanes), scale))


def _reduce_rows_in_teams(
    k: Builder,
    reducer: Reducer,
    x: TensorRef,
    out: TensorRef,
    chunk: Value,
    scale: Value | None,
    count: Value,
    team: int,
    lanes: int,
    aligned: bool,
) -> None:
    """A team of GPU threads strides through a chunk of a row, and then combines in a tree."""
    place, member = divmod(k.thread, team)
    result = k.group * (k.threads // team) + place
    *row, split = coordinates = lang.unravel(lang.minimum(result, count - 1), out.shape)
    end = lang.minimum((split + 1) * chunk, x.shape[-1])
    span = (split * chunk + member * lanes, end, team * lanes)
    own = _fold_chunk(k, reducer, x, row, span, lanes, aligned)
    total = fold_team(k, own, team, reducer.combine)
    out.store(coordinates, _finish(total, scale), (member == 0) & (result < count))


def fold_team(
    k: Builder, value: Value, team: int, combine: Callable[[Value, Value], Value] = operator.add
) -> Value:
    """Combines `value` over each run of `team` GPU threads, a power of two, in a fixed order.

    The first thread of each run gets the result. All threads of the workgroup must get here.
    """
    member, distance = k.thread % team, team // 2
    if distance >= max(k.target.subgroup_size, 1):
        shared = k.shared(value.dtype, k.threads)
    while distance >= max(k.target.subgroup_size, 1):
        with k.when((member >= distance) & (member < 2 * distance)):
            shared[k.thread] = value
        k.barrier()
        value = combine(value, shared.load(k.thread + distance, mask=member < distance))
        distance //= 2
    while distance >= 1:
        value = combine(value, k.subgroup_read(value, k.thread ^ distance))
        distance //= 2
    return value
