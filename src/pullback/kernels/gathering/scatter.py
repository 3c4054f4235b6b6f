"""Plans a scatter on views of three axes: those before the indexed one, it, and those after."""

from math import prod

from pullback.kernels.gathering.indices import named_part, spread
from pullback.kernels.gathering.scatter_cpu import scatter_in_tiles
from pullback.kernels.gathering.scatter_gpu import scatter_in_fixed_point
from pullback.kernels.pointwise.movement import copy, fresh_copy
from pullback.ops.gathering import ScatterAdd
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, shared_order


def plan_scatter(
    p: PlanBuilder, op: ScatterAdd, x: Operand, index: Operand, source: Operand
) -> Operand:
    if source.size == 0:
        return x
    index = spread(index, op.axis, source.shape)
    part = named_part(x, op.axis, source.shape)
    order = shared_order([source, index], source.shape) if x.is_broadcast else x.order
    place = order.index(op.axis)

    def folded(view: Operand) -> Operand:
        view = view.permute(order)
        sizes = view.shape
        return p.reshape(view, (prod(sizes[:place]), sizes[place], prod(sizes[place + 1 :])))

    sums = p.empty(part.shape, x.dtype, order)
    scatter = scatter_in_fixed_point if p.target.is_gpu else scatter_in_tiles
    scatter(p, op.caller, *map(folded, (part, index, source, sums)))
    if part.shape == x.shape:
        return sums
    out = fresh_copy(p, x, order)
    copy(p, sums, named_part(out, op.axis, source.shape))
    return out
