"""Planning reductions.

A pass reduces all the axes at once, perhaps only to several states that the next pass takes up.
How they are split follows from the shapes and the target alone, so the order of a sum is fixed.
"""

import math
from collections.abc import Sequence

from pullback.dtypes import DType, arithmetic_dtype, float64, int64, widened
from pullback.graph import Op
from pullback.kernels.common.mapping import TASK_ELEMENTS
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.reduction import reducers
from pullback.kernels.reduction.cpu import CpuPass
from pullback.kernels.reduction.gpu import GpuPass
from pullback.kernels.reduction.reducers import Reducer
from pullback.kernels.reduction.sweep import Axes, Sink
from pullback.ops.arithmetic import Maximum, Minimum
from pullback.ops.normalization import Moments, Projections
from pullback.ops.reduction import Max, Mean, Reduction, Sum
from pullback.ops.softmax import SumExp
from pullback.planning.arguments import Scalar
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, collapse

_SHORT_ROW = 8
"""A reduced last axis that is shorter than this is not worth a CPU's vectors."""
_SHORT_RUN_BYTES, _MANY_RUNS = 256, 16
"""See `_has_short_rows`."""


def _sum_dtype(p: PlanBuilder, dtype: DType) -> DType:
    if not dtype.is_floating_point:
        return int64
    # A CPU adds long runs in sequence, so it needs the range that a GPU's trees do not.
    return widened(dtype) if p.target.is_gpu else float64


def plan_reduction(p: PlanBuilder, op: Reduction, x: Operand) -> Operand:
    shape, dtype = op.infer(x)
    out = p.empty(op.kept_shape(x), dtype, x.order)
    if x.size == 0:
        fill(p, out, math.nan if isinstance(op, Mean) else 0)
    elif isinstance(op, Sum | Mean):
        factor = [op.factor(x)] if isinstance(op, Mean) else []
        _reduce(p, Reducer(_sum_dtype(p, x.dtype)), [x], [out], factor, op.name.lower())
    else:
        held = arithmetic_dtype(x.dtype)
        reducer = reducers.Extreme(held, Maximum() if isinstance(op, Max) else Minimum())
        _reduce(p, reducer, [x], [out], [], op.name.lower())
    return p.reshape(out, shape)


def sum_into(p: PlanBuilder, x: Operand, out: Operand) -> None:
    """Writes to `out` the sum of a non-empty `x` over the axes on which `out` has size 1."""
    _reduce(p, Reducer(_sum_dtype(p, x.dtype)), [x], [out], [], "sum")


_STATISTICS: dict[type[Op], type[Reducer]] = {
    Moments: reducers.MomentSums,
    Projections: reducers.ProjectionSums,
    SumExp: reducers.ExponentialSum,
}


def plan_statistics(p: PlanBuilder, op: Op, x: Operand, *others: Operand) -> list[Operand]:
    outputs = [p.empty(*output, x.order) for output in op.output_types(x, *others)]
    if x.size == 0:
        for out in outputs:
            fill(p, out, math.nan if isinstance(op, Moments) else 0)
    else:
        reducer = _STATISTICS[type(op)](_sum_dtype(p, x.dtype))
        numbers = [op.eps] if isinstance(op, Moments) else []
        _reduce(p, reducer, [x, *others], outputs, numbers, op.name.lower())
    return outputs


def _reduce(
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
    if _has_short_rows(inputs[0], outputs[0]):
        shape = (*outputs[0].shape[:-1], inputs[0].shape[-1])
        states = [p.empty(shape, reducer.dtype) for _ in reducer.empty_state]
        _reduce(p, reducer, inputs, states, None, name)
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
    _reduce(p, reducer, states, outputs, numbers, name)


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
    # A leading axis of size 1 stands in if none is kept, or none is reduced.
    inputs, outputs = ([x.unsqueeze(0) for x in xs] for xs in (inputs, outputs))
    strides, last = outputs[0].strides, outputs[0].rank - 1
    kept = [axis for axis in range(1, last + 1) if strides[axis]] or [0]
    reduced = [axis for axis in range(1, last + 1) if not strides[axis]] or [0]
    is_short = inputs[0].shape[last] < _SHORT_ROW and kept != [0] and not p.target.is_gpu
    axes = Axes(len(kept), last in reduced and not is_short)
    arranged = [x.permute(axes.join(kept, reduced)) for x in inputs]
    return axes, arranged, [x.permute((0, *kept)) for x in outputs]
