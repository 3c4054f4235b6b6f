"""Planning reductions.

A pass reduces all the axes at once, perhaps only to several states that the next pass takes up.
How they are split follows from the shapes and the target alone, so the order of a sum is fixed.
"""

import math
from collections.abc import Sequence

from pullback.dtypes import DType, arithmetic_dtype, float16, float64, int64, widened
from pullback.graph import Op, Shape
from pullback.kernels.common.keys import key_dtype
from pullback.kernels.common.mapping import TASK_ELEMENTS
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.reduction import reducers
from pullback.kernels.reduction.cpu import CpuPass
from pullback.kernels.reduction.gpu import GpuPass
from pullback.kernels.reduction.reducers import Reducer
from pullback.kernels.reduction.sweep import Axes, Sink
from pullback.ops.arithmetic import Maximum, Minimum
from pullback.ops.normalization import Moments
from pullback.ops.reduction import ArgExtreme, Max, Mean, Reduction, Sum
from pullback.ops.scans import Prod
from pullback.ops.softmax import SumExp
from pullback.ops.squares import SumSquares
from pullback.planning.arguments import Scalar
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, collapse

_SHORT_ROW = 4
"""A reduced last axis that is shorter than this is not worth a CPU's vectors."""
_NARROW_ROW, _WIDE_ROW = 16, 512
_SHORT_RUN_BYTES, _MANY_RUNS = 256, 16
"""See `_has_short_rows`."""


def sum_dtype(p: PlanBuilder, dtype: DType) -> DType:
    if not dtype.is_floating_point:
        return int64
    # A CPU adds long runs in sequence, so it needs the range that a GPU's trees do not.
    return widened(dtype) if p.target.is_gpu else float64


def needs_guard(p: PlanBuilder, dtype: DType) -> bool:
    """Whether sums of such values, or of their squares, can leave the range of `sum_dtype`."""
    is_narrow = not dtype.is_floating_point or dtype is float16
    return not is_narrow and sum_dtype(p, dtype) is widened(dtype)


def sum_for(p: PlanBuilder, dtype: DType) -> Reducer:
    """A sum that overflows only if its result does."""
    return (reducers.GuardedSum if needs_guard(p, dtype) else Reducer)(sum_dtype(p, dtype))


def product_for(p: PlanBuilder, dtype: DType) -> Reducer:
    kind = reducers.Product if dtype.is_floating_point else reducers.PlainProduct
    return kind(sum_dtype(p, dtype))


def product_for_lines(p: PlanBuilder, dtype: DType) -> Reducer:
    """`product_for`, where only the whole product is wanted."""
    is_roomy = dtype.is_floating_point and sum_dtype(p, dtype) is not widened(dtype)
    return reducers.RoomyProduct(float64) if is_roomy else product_for(p, dtype)


def plan_reduction(p: PlanBuilder, op: Reduction, x: Operand) -> Operand:
    shape, dtype = op.infer(x)
    out, inputs = p.empty(op.kept_shape(x), dtype, x.order), [x]
    if x.size == 0:
        fill(p, out, _of_nothing(op))
        return p.reshape(out, shape)
    if isinstance(op, SumSquares) and op.centred:
        inputs.append(p.apply(Mean(op.axes, keepdim=True), x))
    reducer, numbers = _reducer(p, op, x)
    reduce_into(p, reducer, inputs, [out], numbers, op.name.lower())
    return p.reshape(out, shape)


def _of_nothing(op: Reduction) -> float:
    is_undefined = isinstance(op, Mean) or (isinstance(op, SumSquares) and op.centred)
    return math.nan if is_undefined else int(isinstance(op, Prod))


def _reducer(p: PlanBuilder, op: Reduction, x: Operand) -> tuple[Reducer, list[float]]:
    """With the numbers that it finishes with."""
    dtype = sum_dtype(p, x.dtype)
    if isinstance(op, Sum):
        return Reducer(dtype), []
    if isinstance(op, Mean):
        return sum_for(p, x.dtype), [op.factor(x)]
    if isinstance(op, Prod):
        return product_for_lines(p, x.dtype), []
    if isinstance(op, SumSquares):
        squares = reducers.SquareSums(dtype, needs_guard(p, x.dtype), op.centred, op.root)
        return squares, [float(op.count(x)), op.divisor]
    pick = Maximum() if isinstance(op, Max) else Minimum()
    return reducers.Extreme(arithmetic_dtype(x.dtype), pick), []


def sum_into(p: PlanBuilder, x: Operand, out: Operand) -> None:
    """Writes to `out` the sum of a non-empty `x` over the axes on which `out` has size 1."""
    reduce_into(p, Reducer(sum_dtype(p, x.dtype)), [x], [out], [], "sum")


def sum_products(p: PlanBuilder, factors: Sequence[Operand], out: Operand) -> None:
    """`sum_into` for the product of two floats of one shape. It walks in the order of the first."""
    reduce_into(p, reducers.ProductSum(sum_dtype(p, out.dtype)), factors, [out], [], "dot")


def plan_arg_extreme(p: PlanBuilder, op: ArgExtreme, x: Operand) -> Operand:
    out, size = p.empty(*op.infer(x), x.order), x.shape[op.axis]
    dtype = key_dtype(x.dtype) if size < 2**31 else int64
    reduce_into(p, reducers.FirstExtreme(dtype, op.largest), [x], [out], [], "arg_extreme")
    return out


def plan_statistics(p: PlanBuilder, op: Op, x: Operand, *others: Operand) -> list[Operand]:
    outputs = [p.empty(*output, x.order) for output in op.output_types(x, *others)]
    if x.size == 0:
        for out in outputs:
            fill(p, out, math.nan if isinstance(op, Moments) else 0)
        return outputs
    dtype, numbers = sum_dtype(p, x.dtype), []
    if isinstance(op, Moments):
        reducer: Reducer = reducers.MomentSums(dtype, needs_guard(p, x.dtype))
        numbers = [op.eps]
    else:
        kind = reducers.ExponentialSum if isinstance(op, SumExp) else reducers.ProjectionSums
        reducer = kind(dtype)
    reduce_into(p, reducer, [x, *others], outputs, numbers, op.name.lower())
    return outputs


def reduce_into(
    p: PlanBuilder,
    reducer: Reducer,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    numbers: Sequence[float] | None,
    name: str,
) -> None:
    """Reduces the axes that the outputs lack. All broadcast to the shape of the first input.

    Without `numbers` to finish with, the outputs get states.
    """
    shape, order = inputs[0].shape, inputs[0].order
    views = collapse([x.expand(shape).permute(order) for x in (*inputs, *outputs)])
    inputs = views[: len(inputs)]
    outputs = [x.with_axes([(n if s else 1, s) for n, s in x.axes()]) for x in views[len(inputs) :]]
    side_by_side = 1 if reducer.takes_positions else _rows_side_by_side(p, inputs, outputs[0])
    if side_by_side > 1:
        # As wide rows they fill vectors, and a second pass adds up the few that are left.
        (x,), axis = inputs, inputs[0].rank - 2
        inputs = [x.split(axis, x.shape[axis] // side_by_side)]
        outputs = [out.unsqueeze(axis) for out in outputs]
        shape = (*outputs[0].shape[:-2], *inputs[0].shape[-2:])
        states = [p.empty(shape, reducer.dtype) for _ in reducer.empty_state]
        reduce_into(p, reducer, inputs, states, None, name)
    elif _has_short_rows(inputs[0], outputs[0]):
        shape = (*outputs[0].shape[:-1], inputs[0].shape[-1])
        states = [p.empty(shape, reducer.dtype) for _ in reducer.empty_state]
        reduce_into(p, reducer, inputs, states, None, name)
    else:
        axes, inputs, outputs = _arrange(p, inputs, outputs)
        schedule = (GpuPass if p.target.is_gpu else CpuPass)(p, reducer, axes, inputs)
        if schedule.splits == 1:
            given = None if numbers is None else [Scalar(x, reducer.dtype) for x in numbers]
            schedule.launch(Sink(outputs, given), name)
            return
        shape = (schedule.splits, *outputs[0].shape[1:])
        stored = (*range(1, len(shape)), 0) if schedule.splits_go_last else None
        states = [p.empty(shape, reducer.dtype, stored) for _ in reducer.empty_state]
        schedule.launch(Sink(states, None), name)
    if not isinstance(reducer, reducers.Merger):
        reducer, name = reducers.Merger(reducer.dtype, reducer), f"{name}_merge"
    reduce_into(p, reducer, states, outputs, numbers, name)


def _rows_side_by_side(p: PlanBuilder, inputs: Sequence[Operand], out: Operand) -> int:
    """For a CPU's sums down a few dense columns, as of channels: how many rows to take as one."""
    x, width = inputs[0], out.shape[-1]
    is_narrow = len(inputs) == 1 and 1 < width < _NARROW_ROW and x.size >= TASK_ELEMENTS
    if p.target.is_gpu or not is_narrow or x.strides[-2:] != (width, 1) or out.shape[-2] > 1:
        return 1
    rows = x.shape[-2]
    most = min(_WIDE_ROW // width, rows // _MANY_RUNS)  # So that the second pass is far smaller.
    return next((n for n in range(most, 1, -1) if rows % n == 0), 1)


def _has_short_rows(x: Operand, out: Operand) -> bool:
    """Whether a result has many short runs of memory, as a channels-last group of channels has.

    They are better summed as columns first.
    """
    width = x.shape[-1]
    is_short = out.shape[-1] < width < _SHORT_RUN_BYTES // x.dtype.itemsize
    return is_short and x.size // out.size // width >= _MANY_RUNS and x.size >= TASK_ELEMENTS


def _arrange(
    p: PlanBuilder, inputs: Sequence[Operand], outputs: Sequence[Operand]
) -> tuple[Axes, list[Operand], list[Operand]]:
    """The inputs with their axes sorted, and the outputs as one split of the kept axes."""
    inputs, outputs = ([x.unsqueeze(0) for x in xs] for xs in (inputs, outputs))
    axes, order = choose_axes(p, outputs[0].expand(inputs[0].shape), _SHORT_ROW)
    split = (0, *axes.split(order)[0])
    return axes, [x.permute(order) for x in inputs], [x.permute(split) for x in outputs]


def choose_axes(p: PlanBuilder, result: Operand, short_row: int) -> tuple[Axes, Shape]:
    """The order in which a pass takes the axes of a result that is broadcast over those reduced.

    Its first axis has size 1, and stands in if none is kept or none is reduced.
    """
    strides, last = result.strides, result.rank - 1
    kept = [axis for axis in range(1, last + 1) if strides[axis]] or [0]
    reduced = [axis for axis in range(1, last + 1) if not strides[axis]] or [0]
    is_short = result.shape[last] < short_row and kept != [0] and not p.target.is_gpu
    axes = Axes(len(kept), last in reduced and not is_short)
    return axes, axes.join(kept, reduced)
