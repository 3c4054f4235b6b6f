"""The cross product."""

from pullback.dtypes import arithmetic_dtype
from pullback.kernels.common.mapping import Position, launch_map
from pullback.lang import Builder, Term
from pullback.ops.linalg import Cross
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, collapse, shared_order


def plan_cross(p: PlanBuilder, op: Cross, a: Operand, b: Operand) -> Operand:
    shape, dtype = op.infer(a, b)
    out = p.empty(shape, dtype, shared_order([a, b], shape))
    whole = [x.expand(shape) for x in (a, b, out)]
    points = collapse([x.narrow(op.axis, 0, 1).permute(out.order) for x in whole])
    views = [
        y.with_axes([x.axes()[op.axis], *y.axes()]) for x, y in zip(whole, points, strict=True)
    ]
    is_planar = not p.target.is_gpu and all(x.strides[-1] in (0, 1) for x in points)
    lanes = p.target.register_lanes(dtype) if is_planar else 1
    launch_map(p, _cross, points[0].shape, *views, lanes=lanes, cost=6)
    return out


def _cross(k: Builder, at: Position, a: TensorRef, b: TensorRef, out: TensorRef) -> None:
    """A lane or a thread takes one pair of vectors, whose components lie along the first axis."""
    places: list[tuple[Term, ...]] = [(i, *at.coordinates) for i in range(3)]
    dtype = arithmetic_dtype(out.dtype)
    u, v = ([x.load(place, at.lanes, at.mask).to(dtype) for place in places] for x in (a, b))
    for i, place in enumerate(places):
        out.store(place, u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2], at.mask)
