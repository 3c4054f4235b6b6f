"""A CPU's stable counting sort. Each task sorts one segment of a list, in the segment's own room.

A bucket's reader takes its `span` from each segment in turn, which keeps the list's order.
"""

from collections.abc import Iterator, Sequence

from pullback.dtypes import int32
from pullback.lang import Builder, Value
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand

_GAP = 16
"""Keeps the counts of two tasks off each other's cache lines."""


def plan_ends(p: PlanBuilder, lists: int, segments: int, buckets: int) -> Operand:
    """(list, segment, bucket + 1): where each bucket ends in its segment. The first starts at 0."""
    return p.empty((lists, segments, buckets + 1 + _GAP), int32).narrow(2, 0, buckets + 1)


def span(ends: TensorRef, segment: Sequence[Value], bucket: Value) -> tuple[Value, Value]:
    return ends.load((*segment, bucket)), ends.load((*segment, bucket + 1))


class SegmentSort:
    def __init__(self, k: Builder, ends: TensorRef, segment: Sequence[Value]) -> None:
        self._k, self._ends, self._size = k, ends.buffer.at(ends.offset(segment)), ends.shape[2]
        for bucket in k.range(self._size):
            self._ends[bucket] = 0

    def passes(self) -> Iterator[Value]:
        """A pass that counts and one that places, and which it is. Each must `take` every entry."""
        k, ends = self._k, self._ends
        for number in k.range(2):
            yield number == 1
            k.break_if(number == 1)
            total = k.variable(0, int32)
            for bucket in k.range(self._size):
                ends[bucket], total.value = total.value, total.value + ends[bucket]

    def take(self, bucket: Value) -> Value:
        """The next place in a bucket. It means nothing in the pass that counts."""
        place = self._ends[bucket + 1]
        self._ends[bucket + 1] = place + 1
        return place
