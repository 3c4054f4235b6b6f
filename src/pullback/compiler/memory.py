"""Where a sequence of launches keeps its temporary values. Those that never meet share memory."""

import bisect
import collections
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from pullback.backends import Binding
from pullback.rounding import round_up

_ALIGNMENT = 256
_PAGE = 4096


class Lifetime(NamedTuple):
    nbytes: int
    first: int
    last: int
    """The first and last launches that touch it."""


class MemoryPlan(NamedTuple):
    sizes: list[int]
    """Of the allocations that a run needs."""
    places: list[Binding]
    """For each value, its allocation and its offset there."""


def plan_arena(values: Sequence[Lifetime]) -> MemoryPlan:
    """One allocation. From the largest down, a value takes the lowest gap among those it meets."""
    if not values:
        return MemoryPlan([], [])
    _, firsts, lasts = np.array(values, np.int64).T
    starts, ends = np.zeros(len(values), np.int64), np.zeros(len(values), np.int64)
    for i in sorted(range(len(values)), key=lambda i: -values[i].nbytes):
        size = _spaced(values[i].nbytes)
        met = np.flatnonzero((ends > 0) & (firsts <= lasts[i]) & (lasts >= firsts[i]))
        met = met[np.argsort(starts[met], kind="stable")]
        gap_starts = np.maximum.accumulate(np.concatenate([[0], ends[met]]))
        fits = np.append(starts[met] - gap_starts[:-1] >= size, True)
        starts[i] = gap_starts[fits.argmax()]
        ends[i] = starts[i] + size
    return MemoryPlan([int(ends.max())], [Binding(0, start) for start in starts.tolist()])


def _spaced(nbytes: int) -> int:
    """Large values start at different places in a page, or a CPU's streams share cache sets."""
    if nbytes < 16 * _PAGE:
        return round_up(max(nbytes, 1), _ALIGNMENT)
    return round_up(nbytes, _PAGE) + 3 * _ALIGNMENT


def plan_buffers(values: Sequence[Lifetime]) -> MemoryPlan:
    """Several allocations, each with one value at a time: the smallest free one that is enough."""
    sizes: list[int] = []
    places = [Binding(0, 0)] * len(values)
    free: list[tuple[int, int]] = []
    dying = collections.deque(sorted(range(len(values)), key=lambda i: values[i].last))
    for i in sorted(range(len(values)), key=lambda i: values[i].first):
        while values[dying[0]].last < values[i].first:
            number = places[dying.popleft()].slot
            bisect.insort(free, (sizes[number], number))
        at = bisect.bisect_left(free, (values[i].nbytes, 0))
        if at < len(free) and free[at][0] <= max(4 * values[i].nbytes, _PAGE):
            places[i] = Binding(free.pop(at)[1], 0)
        else:
            places[i] = Binding(len(sizes), 0)
            sizes.append(values[i].nbytes)
    return MemoryPlan(sizes, places)
