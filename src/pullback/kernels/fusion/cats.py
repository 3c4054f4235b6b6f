"""Plans a map or a stencil whose results are joined, with no copy."""

from pullback.kernels.fusion.maps import result_order, run_map
from pullback.kernels.pointwise.movement import plan_split
from pullback.kernels.stencil.planners import run_stencil
from pullback.ops.fusion import Map, WithCat
from pullback.ops.movement import Split
from pullback.ops.stencil import Stencil
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand


def plan_with_cat(p: PlanBuilder, op: WithCat, *inputs: Operand) -> list[Operand]:
    core, axis = op.core, op.cat.axis
    assert isinstance(core, Map | Stencil)
    order = result_order(core, inputs) if isinstance(core, Map) else None
    types = core.output_types() if isinstance(core, Map) else core.stored_types()
    whole = p.empty(*op.output_types(*inputs)[0], order)
    cut = Split(axis, tuple(types[at].shape[axis] for at in op.parts))
    places = dict(zip(op.parts, plan_split(p, cut, whole), strict=True))
    outputs = [places.get(at) or p.empty(*x, order) for at, x in enumerate(types)]
    if isinstance(core, Map):
        run_map(p, core, inputs, outputs)
    else:
        outputs += run_stencil(p, core, inputs, outputs)
    return [whole, *op.others(outputs)]
