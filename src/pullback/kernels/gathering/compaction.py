"""Listing where a mask holds. Its elements become bits, so the running sum is over a few words."""

import operator

from pullback import lang
from pullback.dtypes import int32, uint32
from pullback.kernels.common.mapping import Position, cpu_lanes, launch_map
from pullback.lang import Builder
from pullback.ops.assignment import TruePlaces
from pullback.ops.scans import CumulativeSum
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

_WORD = 32


def plan_true_places(p: PlanBuilder, op: TruePlaces, mask: Operand) -> Operand:
    shape, out = (ceil_div(mask.size, _WORD),), p.empty(*op.infer(mask))
    words, counts = p.empty(shape, uint32), p.empty(shape, int32)
    launch_map(p, _pack_bits, shape, mask, words, counts, lanes=1, cost=4)
    ends, lanes = p.apply(CumulativeSum(0), counts), cpu_lanes(p.target, int32)
    launch_map(p, _place_true, mask.shape, words, ends, out, lanes=lanes, is_light=True)
    return out


def _pack_bits(
    k: Builder, at: Position, mask: TensorRef, words: TensorRef, counts: TensorRef
) -> None:
    """A thread makes one word, and counts its bits."""
    first = at.last * _WORD
    truths = mask.load((first,), _WORD, lang.first_lanes(_WORD, mask.shape[0] - first))
    word = lang.fold_lanes(truths.to(uint32) << lang.iota(_WORD, uint32), operator.or_)
    at.store(words, word)
    at.store(counts, lang.count_bits(word).to(int32))


def _place_true(
    k: Builder, at: Position, words: TensorRef, ends: TensorRef, out: TensorRef
) -> None:
    """An element that holds writes its position at its rank. A run lies within one word."""
    number, position, count = (at.coordinates[0] // _WORD,), at.last.to(int32), out.shape[0]
    onwards = words.load(number) >> (position & (_WORD - 1)).to(uint32)
    rank = ends.load(number).to(int32) - lang.count_bits(onwards).to(int32)
    out.buffer.scatter(0, rank, position, ((onwards & 1) != 0) & (rank < count.to(int32)))
    total = ends.load((ends.shape[0] - 1,)).to(k.index)
    with k.when(total < count):
        missing = lang.constant(-1, int32, at.lanes)
        out.store(at.coordinates, missing, (at.last >= total) & (at.last < count))
