"""Finding the element of one rank. Its key is narrowed down digit by digit, with no sort."""

from collections.abc import Iterator

from pullback import lang
from pullback.dtypes import int32, int64, integer_range
from pullback.kernels.common.keys import key_dtype, key_of
from pullback.kernels.common.mapping import Position, launch_map
from pullback.kernels.ordering.selecting_gpu import select_on_gpu
from pullback.lang import Builder, Value
from pullback.ops.gathering import Gather
from pullback.ops.ordering import Argsort, Select
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand

_LEAST_SIZE, _MOST_RANKS = 512, 4
"""With more ranks, or shorter lines on a CPU, sorting is quicker."""
_LONG_LINE = 1 << 14
_WIDE_DIGIT, _NARROW_DIGIT = 11, 8
"""Bits, for a long line and for one that would take less time than going through so many counts."""


def plan_select(p: PlanBuilder, op: Select, x: Operand, ranks: Operand) -> Operand:
    size, count = x.shape[-1], ranks.shape[-1]
    if (size < _LEAST_SIZE and not p.target.is_gpu) or count > _MOST_RANKS:
        order = p.apply(Argsort(x.rank - 1, size), x)
        return p.apply(Gather(x.rank - 1), order, ranks)
    out, rows = p.empty(ranks.shape, int64), x.size // size
    lines = p.packed(p.reshape(x, (rows, size)))
    views = [p.reshape(y, (rows, count)) for y in (ranks, out)]
    if p.target.is_gpu:
        select_on_gpu(p, lines, *views)
        return out
    digit = Scalar(_WIDE_DIGIT if size >= _LONG_LINE else _NARROW_DIGIT)
    launch_map(p, _select, (rows, count), lines, *views, digit, lanes=1, cost=size)
    return out


def _select(
    k: Builder, at: Position, lines: TensorRef, ranks: TensorRef, out: TensorRef, digit: Value
) -> None:
    """Each pass counts the next digit of the keys that are still in range, and takes one of those.

    Soon few are in range, and most vectors are passed over whole.
    """
    size, dtype, lanes = lines.shape[1], key_dtype(lines.dtype), k.target.lanes(int32)
    counts, slots = k.local(int32, (1 << _WIDE_DIGIT) + lanes), k.local(int32, lanes)
    wanted = at.load(ranks).to(int64)
    is_good = lang.is_inside(wanted, size)
    rank = k.variable(lang.where(is_good, wanted, 0).to(int32))
    low, left = k.variable(integer_range(dtype)[0], dtype), k.variable(8 * dtype.itemsize, k.index)

    def vectors(span: Value) -> Iterator[tuple[Value, Value, Value]]:
        """Those with keys from `low` to `low + span`: their start, keys less `low`, and mask."""
        first = low.value
        for start in k.range(0, size, lanes):
            is_real = lang.first_lanes(lanes, size - start)
            key = key_of(lines.load((at.coordinates[0], start), lanes, is_real))
            is_in_range = is_real & (key >= first) & (key <= first + span)
            with k.when(lang.any_lane(is_in_range)):
                yield start, key - first, is_in_range

    span = k.variable(-1, dtype)
    with k.loop():
        k.break_if(left.value == 0)
        bins = 1 << lang.minimum(digit, left.value)
        left.value = lang.maximum(left.value - digit, 0)
        shift = left.value.to(dtype)
        for number in k.range(0, bins, lanes):
            counts.store(number, lang.constant(0, int32, lanes))
        for _, offset, is_in_range in vectors(span.value):
            own = (offset >> shift).to(int32) & (bins - 1).to(int32)
            slots.store(0, lang.where(is_in_range, own, (1 << _WIDE_DIGIT) + lang.iota(lanes)))
            for lane in range(lanes):
                counts[slots[lane]] += 1
        chosen = k.variable(0, k.index)
        with k.loop():
            k.break_if(counts[chosen.value] > rank.value)
            rank.value -= counts[chosen.value]
            chosen.value += 1
        low.value += chosen.value.to(dtype) << shift
        span.value = (1 << shift) - 1
    place = k.variable(0, k.index)
    for start, _, is_equal in vectors(lang.constant(0, dtype)):
        for lane in range(lanes):
            place.value = lang.where(is_equal[lane] & (rank.value == 0), start + lane, place.value)
            rank.value -= is_equal[lane].to(int32)
    at.store(out, lang.where(is_good, place.value, 0))
