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
    if p.target.is_gpu:
        launch_map(p, _raise_to_mention, positions.shape, positions, out, lanes=1)
    elif positions.size:
        p.launch(_note_mentions, 1, positions, out)
    return out


def _note_mentions(k: Builder, positions: TensorRef, out: TensorRef) -> None:
    """One CPU task goes through the positions in order."""
    for number in k.range(positions.shape[0]):
        place = positions.load((number,))
        with k.when(is_good(place, out.shape[0])):
            out.store((place.to(k.index),), number.to(int32))


def _raise_to_mention(k: Builder, at: Position, positions: TensorRef, out: TensorRef) -> None:
    """A GPU thread raises its place to its own number. A maximum does not depend on the order."""
    place = at.load(positions)
    with k.when(is_good(place, out.shape[0])):
        out.buffer.atomic("max", place.to(k.index), at.coordinates[0].to(int32))
