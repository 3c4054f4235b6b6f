"""Planning the ops that work row by row."""

from collections.abc import Sequence
from math import prod
from typing import cast

from pullback.backends.array import dense_strides
from pullback.dtypes import DType, Number, widened
from pullback.graph import Op, Shape
from pullback.kernels.reduction import sum_into
from pullback.kernels.reduction.planners import choose_axes, needs_guard, sum_dtype, sum_for
from pullback.kernels.reduction.reducers import SquareSums
from pullback.kernels.rows import programs
from pullback.kernels.rows.cpu import CpuRows
from pullback.kernels.rows.gpu import GpuRows
from pullback.ops.creation import Full
from pullback.ops.normalization import Norm, NormGradient, Projections
from pullback.ops.reduction import Sum
from pullback.ops.rules import Composite
from pullback.ops.softmax import Softmax, SoftmaxGradient
from pullback.planning.arguments import Scalar
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, collapse

Results = Operand | Sequence[Operand]

_SHORT_ROW = 4
"""On a CPU, shorter rows take a lane each."""
_FEW_TERMS = 2048
"""Each lane of a CPU adds so few of these that float32 does as well as a GPU's tree."""


def plan_softmax(p: PlanBuilder, op: Softmax, x: Operand) -> Results:
    if not _fits(p, op.axes, [x]):
        return _in_parts(p, op, x)
    out = p.empty(x.shape, x.dtype, x.order)
    options = _sums(p, x, _count(op.axes, x)), op.log, op.safe
    _schedule(p, op.axes, [x, out]).launch(programs.softmax, *options, name="softmax")
    return out


def plan_softmax_gradient(p: PlanBuilder, op: SoftmaxGradient, *inputs: Operand) -> Results:
    if not _fits(p, op.axes, inputs):
        return _in_parts(p, op, *inputs)
    out = p.empty(*op.infer(*inputs), inputs[0].order)
    rows, sums = _schedule(p, op.axes, [*inputs, out]), _sums(p, out, _count(op.axes, out))
    rows.launch(programs.softmax_gradient, sums, op.log, name="softmax_gradient")
    return out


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
    share, dtype, name = Scalar(1 / count, widened(x.dtype)), _sums(p, x, count), "norm_gradient"
    is_weighted = any(weight.strides[axis] and x.shape[axis] > 1 for axis in op.axes)
    rows = _schedule(p, op.axes, [*inputs, out, *sums])
    if not sums or (not is_weighted and sums[0].shape == _kept_shape(op.axes, x)):
        rows.launch(programs.norm_gradient, dtype, share, is_weighted, name=name)
    elif isinstance(rows, CpuRows) and _sums_change(rows) == ({True}, (True, False)):
        dtype = _sums(p, x, x.size // sums[0].size)
        rows.launch(programs.norm_gradient_by_runs, dtype, share, name=name)
    elif isinstance(rows, CpuRows) and _sums_change(rows) == ({False}, (True,)):
        _sum_down_columns(p, rows, dtype, share, name=name)
    else:
        rows = _schedule(p, op.axes, [*inputs, out])
        rows.launch(programs.norm_gradient, dtype, share, is_weighted, name=name)
        return out, *p.outputs(Projections(op.summed), *inputs[:4])
    return out, *sums


def _sums_change(rows: CpuRows) -> tuple[set[bool], tuple[bool, ...]] | None:
    """Whether the last view changes from row to row, and along each axis of a row."""
    kept, reduced = rows.axes.split([stride != 0 for stride in rows.views[-1].strides])
    return (set(kept), reduced) if rows.axes.along_rows else None


def _sum_down_columns(p: PlanBuilder, rows: CpuRows, *options: object, name: str) -> None:
    """The last two views are sums over all the rows, to which each task brings a share."""
    rows.views, sums = (
        rows.views[:-2],
        [x.with_axes([(1, 0), x.axes()[-1]]) for x in rows.views[-2:]],
    )
    if rows.tasks == 1:
        rows.launch(programs.norm_gradient_down_columns, *options, sums, name=name)
        return
    shares = [p.empty((rows.tasks, x.size), x.dtype) for x in sums]
    rows.launch(programs.norm_gradient_down_columns, *options, shares, name=name)
    for parts, total in zip(shares, sums, strict=True):
        sum_into(p, parts, total)


def _sums(p: PlanBuilder, x: Operand, count: int) -> DType:
    return widened(x.dtype) if count <= _FEW_TERMS else sum_dtype(p, x.dtype)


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
