"""Plans a scatter on views of three axes: those before the indexed one, it, and those after."""

from math import prod

from pullback import lang
from pullback.dtypes import arithmetic_dtype, int32, int64
from pullback.graph import Shape
from pullback.kernels.common.mapping import TASK_ELEMENTS
from pullback.kernels.gathering.indices import named_part, spread
from pullback.kernels.gathering.scatter_cpu import scatter_in_tiles
from pullback.kernels.gathering.scatter_gpu import scatter_in_fixed_point
from pullback.kernels.gathering.scatter_sorted import scatter_sorted_rows, suits_sorting
from pullback.kernels.pointwise.elementwise import launch_formula
from pullback.kernels.pointwise.movement import copy, fresh_copy
from pullback.lang import Value
from pullback.ops.checks import CheckIndex
from pullback.ops.creation import Ramp
from pullback.ops.gathering import ScatterAdd
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, shared_order

_SHORT_LINES = 32


def plan_scatter(
    p: PlanBuilder, op: ScatterAdd, x: Operand, index: Operand, source: Operand
) -> Operand:
    if source.size == 0:
        return x
    index = spread(index, op.axis, source.shape)
    part = named_part(x, op.axis, source.shape)
    order = shared_order([source, index], source.shape) if x.is_broadcast else x.order
    if source.shape[op.axis] == 1 and part.shape == x.shape and x.size:
        return _add_one_to_each_line(p, op, x, index, source, order)
    if _has_short_lines(p, op, x, index, order) and part.shape == x.shape:
        rows = (op.axis, *(axis for axis in order if axis != op.axis))
        return p.packed(p.apply(op, p.packed(x, rows), index, p.packed(source, rows)), order)
    place = order.index(op.axis)

    def folded(view: Operand) -> Operand:
        view = view.permute(order)
        sizes = view.shape
        return p.reshape(view, (prod(sizes[:place]), sizes[place], prod(sizes[place + 1 :])))

    sums = p.empty(part.shape, x.dtype, order)
    views = [*map(folded, (part, index, source, sums))]
    if not p.target.is_gpu:
        scatter_in_tiles(p, op.caller, *views)
    elif suits_sorting(p, *views[:3]):
        scatter_sorted_rows(p, op.caller, *views)
    else:
        scatter_in_fixed_point(p, op.caller, *views)
    if part.shape == x.shape:
        return sums
    out = fresh_copy(p, x, order)
    copy(p, sums, named_part(out, op.axis, source.shape))
    return out


def _has_short_lines(
    p: PlanBuilder, op: ScatterAdd, x: Operand, index: Operand, order: Shape
) -> bool:
    """Whether a CPU had better turn many short lines with one index into a few long rows."""
    is_shared = all(stride == 0 for axis, stride in enumerate(index.strides) if axis != op.axis)
    is_short = order[-1] == op.axis and 1 < x.shape[op.axis] <= _SHORT_LINES - index.shape[op.axis]
    return is_shared and is_short and not p.target.is_gpu and x.size >= TASK_ELEMENTS


def _add_one_to_each_line(
    p: PlanBuilder, op: ScatterAdd, x: Operand, index: Operand, source: Operand, order: Shape
) -> Operand:
    """No two terms meet, so each element need only look whether its line's is for itself."""
    size, out = x.shape[op.axis], p.empty(x.shape, x.dtype, order)
    if op.caller is not None:
        p.apply(CheckIndex(size, op.caller), index)
    places = spread(
        p.apply(Ramp(size, 0, size - 1, int32 if size < 2**31 else int64)), op.axis, x.shape
    )
    launch_formula(
        p, _added, arithmetic_dtype(x.dtype), [x, index, source, places], [out], "scatter"
    )
    return out


def _added(x: Value, index: Value, term: Value, place: Value) -> list[Value]:
    x, term = (y.to(arithmetic_dtype(x.dtype)) for y in (x, term))
    return [lang.where(index == place, x + term, x)]
