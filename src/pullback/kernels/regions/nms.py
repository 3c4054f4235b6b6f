"""Non-maximum suppression, a chunk of ranked boxes at a time.

Only the choice within a chunk is serial, and that works on bits. The boxes that a chunk keeps then
strike out later ones in parallel. So the workspace is linear in the number of boxes, and a box
that has been struck out costs nothing more.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import int32, uint32, widened
from pullback.kernels.common.mapping import Position, cpu_lanes, launch_map
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.regions.boxes import WORD
from pullback.lang import Builder, Term, Value
from pullback.ops.ordering import Argsort
from pullback.ops.regions import Nms
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

_CHUNK = 256
"""Boxes that are settled at once: one for each thread of a workgroup."""
_WORDS = _CHUNK // WORD


class _State(NamedTuple):
    """Operands in the planner, and tensors in a kernel. Boxes are numbered by their rank."""

    order: Any
    corners: Any
    """(4, whole chunks): boxes past the last repeat it."""
    standing: Any
    """0 for a box that an earlier chunk has struck out, and for those past the last."""
    rivals: Any
    """For each box, the bits of those before it in its chunk that overlap it too much."""
    winners: Any
    """The corners of the boxes that the latest chunk kept."""
    counts: Any
    """How many boxes were kept before each chunk, and in all."""
    indices: Any


def plan_nms(p: PlanBuilder, op: Nms, boxes: Operand, scores: Operand) -> list[Operand]:
    indices, count = (p.empty(*result) for result in op.infer(boxes, scores))
    if scores.size == 0:
        fill(p, count, 0)
        return [indices, count]
    dtype, chunks = widened(boxes.dtype), ceil_div(scores.size, _CHUNK)
    size, threshold = chunks * _CHUNK, Scalar(float(op.iou_threshold), dtype)
    state = _State(
        p.apply(Argsort(0, scores.size, descending=True), scores),
        corners=p.empty((4, size), dtype),
        standing=p.empty((size,), int32),
        rivals=p.empty((size, _WORDS), int32),
        winners=p.empty((4, _CHUNK), dtype),
        counts=p.empty((chunks + 1,), int32),
        indices=indices,
    )
    launch_map(p, _arrange_boxes, (size,), boxes, state, lanes=1, cost=8)
    launch_map(p, _find_rivals, (size, _WORDS), state, threshold, lanes=1, cost=WORD)
    for chunk in range(chunks):
        p.launch(_settle_chunk, 1, state, Scalar(chunk), threads=_CHUNK if p.target.is_gpu else 1)
        later = (max(scores.size - (chunk + 1) * _CHUNK, 0),)
        launch_map(p, _strike_out, later, state, Scalar(chunk), threshold, lanes=1, cost=WORD)
    return [indices, state.counts.narrow(0, chunks, 1).with_axes([])]


def _load(corners: TensorRef, first: Term, lanes: int = 1) -> list[Value]:
    return [corners.load((corner, first), lanes) for corner in range(4)]


def _overlaps(a: Sequence[Value], b: Sequence[Value], threshold: Value) -> Value:
    """Whether intersection over union exceeds the threshold. It does not where it is NaN."""
    width, height = (
        lang.maximum(lang.minimum(a[at + 2], b[at + 2]) - lang.maximum(a[at], b[at]), 0.0)
        for at in range(2)
    )
    area_a, area_b = ((x2 - x1) * (y2 - y1) for x1, y1, x2, y2 in (a, b))
    ratio = width * height / (area_a + area_b - width * height)
    return ~lang.isnan(ratio) & (ratio > threshold)


def _arrange_boxes(k: Builder, at: Position, boxes: TensorRef, state: _State) -> None:
    """A thread copies the box of one rank, and sets its part of the state up."""
    (rank,), count = at.coordinates, boxes.shape[0]
    index = state.order.load((lang.minimum(rank, count - 1),)).to(k.index)
    for corner in range(4):
        state.corners.store((corner, rank), boxes.load((index, corner)))
    at.store(state.standing, (rank < count).to(int32))
    state.indices.store((rank,), lang.constant(-1, int32), rank < count)
    state.counts.store((0,), lang.constant(0, int32), rank == 0)


def _find_rivals(k: Builder, at: Position, state: _State, threshold: Value) -> None:
    """A thread fills one word of one box's `rivals`."""
    (rank, word), lanes = at.coordinates, cpu_lanes(k.target, state.corners.dtype)
    box, first = _load(state.corners, rank), rank // _CHUNK * _CHUNK + word * WORD
    bits, before = k.variable(0, uint32, lanes), (rank - first).to(int32)
    for start in k.range(lang.constant(0, int32), lang.minimum(before, WORD), lanes):
        bit = start + lang.iota(lanes)
        overlaps = _overlaps(_load(state.corners, first + start, lanes), box, threshold)
        bits.value |= (overlaps & (bit < before)).to(uint32) << bit.to(uint32)
    at.store(state.rivals, lang.fold_lanes(bits.value).bitcast(int32))


def _settle_chunk(k: Builder, state: _State, chunk: Value) -> None:
    """One group stages the chunk's bits, one thread walks them, and all write out the winners."""
    stage = k.shared if k.target.is_gpu else k.local
    rivals, places = stage(int32, _CHUNK * _WORDS), stage(int32, _CHUNK)
    thread, first = k.thread if k.target.is_gpu else lang.constant(0, k.index), chunk * _CHUNK
    before = state.counts.load((chunk,))
    for at in k.range(thread, _CHUNK, k.threads):
        rivals.store(at * _WORDS, state.rivals.load((first + at, 0), _WORDS))
        places[at] = state.standing.load((first + at,))
    if k.target.is_gpu:
        k.barrier()
    with k.when(thread == 0):
        state.counts.store((chunk + 1,), before + _place_winners(k, rivals, places))
    if k.target.is_gpu:
        k.barrier()
    for at in k.range(thread, _CHUNK, k.threads):
        place = places[at]
        with k.when(place >= 0):
            state.indices.store((before + place,), state.order.load((first + at,)))
            for corner, value in enumerate(_load(state.corners, first + at)):
                state.winners.store((corner, place), value)


def _place_winners(k: Builder, rivals: lang.Buffer, places: lang.Buffer) -> Value:
    """Turns whether each box stands into its place among those kept, or -1. Returns how many."""
    kept, count = k.variable(0, int32, _WORDS), k.variable(0, int32)
    for at in k.range(lang.constant(0, int32), _CHUNK):
        is_beaten = lang.any_lane((rivals.load(at * _WORDS, _WORDS) & kept.value) != 0)
        wins = (places[at] != 0) & ~is_beaten
        places[at] = lang.where(wins, count.value, -1)
        count.value += wins.to(int32)
        kept.value |= lang.where(lang.iota(_WORDS) == at // WORD, wins.to(int32) << at % WORD, 0)
    return count.value


def _strike_out(k: Builder, at: Position, state: _State, chunk: Value, threshold: Value) -> None:
    """A thread tests one later box, if that still stands, against the winners of the chunk."""
    rank, lanes = (chunk + 1) * _CHUNK + at.coordinates[0], cpu_lanes(k.target, state.corners.dtype)
    with k.when(state.standing.load((rank,)) != 0):
        box, is_beaten = _load(state.corners, rank), k.variable(0, int32, lanes)
        count = state.counts.load((chunk + 1,)) - state.counts.load((chunk,))
        for first in k.range(lang.constant(0, int32), count, lanes):
            overlaps = _overlaps(_load(state.winners, first, lanes), box, threshold)
            is_beaten.value |= (overlaps & (first + lang.iota(lanes) < count)).to(int32)
        state.standing.store((rank,), (~lang.any_lane(is_beaten.value != 0)).to(int32))
