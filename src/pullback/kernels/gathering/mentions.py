"""For each place, the last of some positions that names it."""

from pullback.dtypes import int32
from pullback.kernels.common.mapping import Position, launch_map
from pullback.kernels.gathering.indices import is_good
from pullback.kernels.pointwise.elementwise import fill
from pullback.lang import Builder
from pullback.ops.assignment import LastMention
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand


def plan_last_mention(p: PlanBuilder, op: LastMention, positions: Operand) -> Operand:
    out = p.empty((op.size,), int32)
    fill(p, out, -1)
    launch_map(p, _last_mention, positions.shape, positions, out, lanes=1, cost=8)
    return out


def _last_mention(k: Builder, at: Position, positions: TensorRef, out: TensorRef) -> None:
    """Each position raises its place to its own number. A maximum does not depend on the order."""
    place = at.load(positions)
    with k.when(is_good(place, out.shape[0])):
        out.buffer.atomic("max", place.to(k.index), at.coordinates[0].to(int32))
