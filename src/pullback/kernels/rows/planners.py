"""Planning the ops that work row by row."""

from collections.abc import Sequence
from math import prod
from typing import cast

from pullback.backends.array import dense_strides
from pullback.dtypes import DType, Number, widened
from pullback.graph import Op, Shape
from pullback.kernels.common.mapping import TASK_ELEMENTS
from pullback.kernels.reduction import sum_into
from pullback.kernels.reduction.planners import choose_axes, needs_guard, sum_dtype, sum_for
from pullback.kernels.reduction.reducers import SquareSums
from pullback.kernels.rows import programs
from pullback.kernels.rows.cpu import CpuRows
from pullback.kernels.rows.gpu import GpuRows
from pullback.ops.creation import Full
from pullback.ops.gathering import Gather, ScatterAdd
from pullback.ops.logic import Cast
from pullback.ops.normalization import Norm, NormGradient, Projections
from pullback.ops.reduction import Sum
from pullback.ops.rules import Composite
from pullback.ops.softmax import PickLogShare, PickLogShareGradient, Softmax, SoftmaxGradient
from pullback.planning.arguments import Scalar
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, collapse

Results = Operand | Sequence[Operand]

_SHORT_ROW = 4
"""On a CPU, shorter rows take a lane each."""
_FEW_CHANNELS, _FEW_CLASSES = 8, 56
"""See `_in_planes`. A row of cross entropy waits longer for its own logarithm."""
_FEW_TERMS = 128
"""A lane of a CPU that adds no more than these does so in float32, as a GPU's thread would."""


def plan_softmax(p: PlanBuilder, op: Softmax, x: Operand) -> Results:
    if not _fits(p, op.axes, [x]):
        return _in_parts(p, op, x)
    if _are_few_channels(p, op.axes, x):
        return _in_planes(p, op, x)
    out = p.empty(x.shape, x.dtype, x.order)
    rows = _schedule(p, op.axes, [x, out])
    rows.launch(programs.softmax, _sums(p, rows), op.log, op.safe, name="softmax")
    return out


def plan_softmax_gradient(p: PlanBuilder, op: SoftmaxGradient, *inputs: Operand) -> Results:
    if not _fits(p, op.axes, inputs):
        return _in_parts(p, op, *inputs)
    if _are_few_channels(p, op.axes, inputs[0]):
        return _in_planes(p, op, *inputs)
    out = p.empty(*op.infer(*inputs), inputs[0].order)
    rows = _schedule(p, op.axes, [*inputs, out])
    rows.launch(programs.softmax_gradient, _sums(p, rows), op.log, name="softmax_gradient")
    return out


def _are_few_channels(p: PlanBuilder, axes: Shape, x: Operand, few: int = _FEW_CHANNELS) -> bool:
    """Whether the fastest axis is short, and is either a row or lies across long ones."""
    if p.target.is_gpu or x.size < TASK_ELEMENTS or x.rank < 2 or not x.is_dense(x.order):
        return False
    before, last = x.order[-2:]
    if axes == (before,) and x.shape[before] >= _FEW_CLASSES:
        return 1 < x.shape[last] < _SHORT_ROW
    return axes == (last,) and 1 < x.shape[last] < few


def _in_planes(p: PlanBuilder, op: Op, *inputs: Operand) -> Operand:
    """A CPU copies very short rows to planes and back sooner than it works through them."""
    order = inputs[0].order
    planes = (p.packed(x, (order[-1], *order[:-1])) for x in inputs)
    return p.packed(p.apply(op, *planes), order)


def plan_pick(p: PlanBuilder, op: PickLogShare, x: Operand, index: Operand) -> Operand:
    if not _fits(p, (op.axis,), [x, index]):
        return p.apply(Gather(op.axis, False, op.caller), _log_shares(p, op.axis, x), index)
    if _are_few_channels(p, (op.axis,), x, _FEW_CLASSES):
        return _in_planes(p, op, x, index)
    out = p.empty(*op.infer(x, index), x.order)
    rows, count = _schedule(p, (op.axis,), [x, index, out]), Scalar(x.shape[op.axis])
    rows.launch(programs.pick, _sums(p, rows), count, op.caller, name="cross_entropy")
    return out


def plan_pick_gradient(p: PlanBuilder, op: PickLogShareGradient, *inputs: Operand) -> Operand:
    x, index, grad = inputs
    if not _fits(p, (op.axis,), inputs):
        zeros = p.apply(Full((), 0.0, grad.dtype)).expand(x.shape)
        spread = p.apply(ScatterAdd(op.axis, op.caller), zeros, index, grad)
        out = p.apply(SoftmaxGradient((op.axis,), log=True), _log_shares(p, op.axis, x), spread)
        return out if out.dtype is op.dtype else p.apply(Cast(op.dtype), out)
    if _are_few_channels(p, (op.axis,), x, _FEW_CLASSES):
        return _in_planes(p, op, *inputs)
    out = p.empty(*op.infer(*inputs), x.order)
    rows, count = _schedule(p, (op.axis,), [*inputs, out]), Scalar(x.shape[op.axis])
    options = _sums(p, rows), count, op.caller
    rows.launch(programs.pick_gradient, *options, name="cross_entropy_gradient")
    return out


def _log_shares(p: PlanBuilder, axis: int, x: Operand) -> Operand:
    wide = x if x.dtype is widened(x.dtype) else p.apply(Cast(widened(x.dtype)), x)
    return p.apply(Softmax((axis,), log=True), wide)


def plan_norm(p: PlanBuilder, op: Norm, *inputs: Operand) -> Results:
    if not _fits(p, op.axes, inputs):
        return _in_parts(p, op, *inputs)
    x = inputs[0]
    outputs, dtype = [p.empty(*out, x.order) for out in op.infer(*inputs)], sum_dtype(p, x.dtype)
    reducers = sum_for(p, x.dtype), SquareSums(dtype, needs_guard(p, x.dtype), centred=True)
    numbers = Scalar(float(_count(op.axes, x)), dtype), Scalar(op.eps, dtype)
    rows = _schedule(p, op.axes, [*inputs, *outputs])
    rows.launch(programs.norm, *reducers, *numbers, name="norm")
    return outputs


def plan_norm_gradient(p: PlanBuilder, op: NormGradient, *inputs: Operand) -> Results:
    """The sums for the weights come from the same launch if they can, and else take a pass."""
    if not _fits(p, op.axes, inputs):
        return _in_parts(p, op, *inputs)
    x, weight, count = inputs[0], inputs[4].expand(inputs[0].shape), _count(op.axes, inputs[0])
    out, *sums = (p.empty(*output, x.order) for output in op.infer(*inputs))
    share, name = Scalar(1 / count, widened(x.dtype)), "norm_gradient"
    is_weighted = any(weight.strides[axis] and x.shape[axis] > 1 for axis in op.axes)
    rows = _schedule(p, op.axes, [*inputs, out, *sums])
    if not sums or (not is_weighted and sums[0].shape == _kept_shape(op.axes, x)):
        rows.launch(programs.norm_gradient, _sums(p, rows), share, is_weighted, name=name)
    elif isinstance(rows, CpuRows) and _sums_change(rows) == ({True}, (True, False)):
        dtype = _sums(p, rows, runs=rows.views[0].shape[-2])
        rows.launch(programs.norm_gradient_by_runs, dtype, share, name=name)
    elif isinstance(rows, CpuRows) and _sums_change(rows) == ({False}, (True,)):
        _sum_down_columns(p, rows, _sums(p, rows), share, name=name)
    else:
        rows = _schedule(p, op.axes, [*inputs, out])
        rows.launch(programs.norm_gradient, _sums(p, rows), share, is_weighted, name=name)
        return out, *p.outputs(Projections(op.summed), *inputs[:4])
    return out, *sums


def _sums_change(rows: CpuRows) -> tuple[set[bool], tuple[bool, ...]] | None:
    """Whether the last view changes from row to row, and along each axis of a row."""
    kept, reduced = rows.axes.split([stride != 0 for stride in rows.views[-1].strides])
    return (set(kept), reduced) if rows.axes.along_rows else None


def _sum_down_columns(p: PlanBuilder, rows: CpuRows, *options: object, name: str) -> None:
    """The last two views are sums over all the rows, to which each task brings a share."""
    sums = [x.with_axes([(1, 0), x.axes()[-1]]) for x in rows.views[-2:]]
    rows.views = rows.views[:-2]
    if rows.tasks == 1:
        rows.launch(programs.norm_gradient_down_columns, *options, sums, name=name)
        return
    shares = [p.empty((rows.tasks, x.size), x.dtype) for x in sums]
    rows.launch(programs.norm_gradient_down_columns, *options, shares, name=name)
    for parts, total in zip(shares, sums, strict=True):
        sum_into(p, parts, total)


def _sums(p: PlanBuilder, rows: CpuRows | GpuRows, runs: int = 1) -> DType:
    """The dtype in which to sum a row, or each of its `runs`."""
    dtype = rows.views[0].dtype
    is_short = isinstance(rows, CpuRows) and rows.steps <= _FEW_TERMS * runs
    return widened(dtype) if is_short else sum_dtype(p, dtype)


def _count(axes: Shape, x: Operand) -> int:
    return prod(x.shape[axis] for axis in axes)


def _kept_shape(axes: Shape, x: Operand) -> Shape:
    return Sum(axes).kept_shape(x)


def _fits(p: PlanBuilder, axes: Shape, inputs: Sequence[Operand]) -> bool:
    return inputs[0].size > 0 and _schedule(p, axes, inputs).fits


def _schedule(p: PlanBuilder, axes: Shape, tensors: Sequence[Operand]) -> CpuRows | GpuRows:
    """For tensors that broadcast to the first, with all their axes merged that can be."""
    x, kept = tensors[0], _kept_shape(axes, tensors[0])
    # Its strides say which axes are reduced, and keep them from merging with the others.
    marker = x.with_axes(list(zip(kept, dense_strides(kept, x.order), strict=True)))
    views = collapse([y.expand(x.shape).permute(x.order) for y in (*tensors, marker)])
    *views, marker = (view.unsqueeze(0) for view in views)
    chosen, order = choose_axes(p, marker, _SHORT_ROW)
    return (GpuRows if p.target.is_gpu else CpuRows)(p, chosen, [y.permute(order) for y in views])


class _Parts:
    """The emitter through which a decomposition is planned."""

    def __init__(self, p: PlanBuilder) -> None:
        self._p, self.outputs = p, p.outputs

    def __call__(self, op: Op, *inputs: Operand | Number) -> Operand:
        dtype = widened([x for x in inputs if isinstance(x, Operand)][-1].dtype)
        apply = self._p.apply
        return apply(
            op, *(x if isinstance(x, Operand) else apply(Full((), x, dtype)) for x in inputs)
        )


def _in_parts(p: PlanBuilder, op: Composite, *inputs: Operand) -> Results:
    return cast(Results, op.decompose(_Parts(p), *inputs))
