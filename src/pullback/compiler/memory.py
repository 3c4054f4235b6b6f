"""Where a sequence of launches keeps its temporary values. Those that never meet share memory."""

import bisect
import collections
import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from pullback.backends import Binding
from pullback.rounding import round_up

NEVER = 2**62

_ALIGNMENT = 256
_PAGE = 4096
_LARGE_BYTES = 64 << 20
_STASH_PIECES = 8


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


def plan_stash(sizes: Sequence[int], room: int = 0) -> MemoryPlan:
    """Values that one program leaves for another, end to end in a few allocations.

    With just one, a small tensor that took part of its freed block would make a caching allocator
    reserve all of it again. All but the last could hold a temporary value of `room` bytes.
    """
    spaced = [*map(_spaced, sizes)]
    enough = max(sum(spaced) // _STASH_PIECES, _LARGE_BYTES, _spaced(room))
    plan = MemoryPlan([], [])
    for size in spaced:
        if not plan.sizes or plan.sizes[-1] >= enough:
            plan.sizes.append(0)
        plan.places.append(Binding(len(plan.sizes) - 1, plan.sizes[-1]))
        plan.sizes[-1] += size
    return plan


def plan_arena(
    values: Sequence[Lifetime],
    hosts: Sequence[Lifetime] = (),
    stashed: Sequence[Lifetime] = (),
    room: int = 0,
) -> MemoryPlan:
    """The allocations of `plan_stash`, one for each host, and then one for all else.

    A host is a result, whose memory is free to use until it is written. A stashed value's is free
    outside its lifetime. No one order of placing suits every graph, so a large plan takes the
    better of two.
    """
    sizes, places = plan_stash([x.nbytes for x in stashed], room)
    places += [Binding(number, 0) for number in range(len(sizes), len(sizes) + len(hosts))]
    fixed = MemoryPlan(sizes + [host.nbytes for host in hosts], places)
    tenants = [*stashed, *(host._replace(last=NEVER) for host in hosts)]
    plans = [_pack(values, tenants, fixed, lambda x: -x.nbytes)]
    if sum(plans[0].sizes) > _LARGE_BYTES:
        plans.append(_pack(values, tenants, fixed, lambda x: -x.nbytes * (x.last - x.first + 1)))
    return min(plans, key=lambda plan: sum(plan.sizes))


def _pack(
    values: Sequence[Lifetime],
    tenants: Sequence[Lifetime],
    fixed: MemoryPlan,
    rank: Callable[[Lifetime], int],
) -> MemoryPlan:
    """In the order of `rank`, each value takes the lowest gap among those that it meets.

    `fixed` has the places of the `tenants`.
    """
    ends_of = {
        at: offset + _spaced(x.nbytes)
        for x, (at, offset) in zip(tenants, fixed.places, strict=True)
    }
    bases = [0, *itertools.accumulate(ends_of.values())]
    # The allocations lie end to end. A wall of no size, always there, keeps a value within one.
    spans = [(0, 0, x.first, x.last) for x in values] + [(at, at, 0, NEVER) for at in bases[1:]]
    for x, (number, offset) in zip(tenants, fixed.places, strict=True):
        start = bases[number] + offset
        spans.append((start, start + _spaced(x.nbytes), x.first, x.last))
    starts, ends, firsts, lasts = np.array(spans, np.int64).reshape(-1, 4).T.copy()
    for i in sorted(range(len(values)), key=lambda i: rank(values[i])):
        size = _spaced(values[i].nbytes)
        met = np.flatnonzero((ends > 0) & (firsts <= lasts[i]) & (lasts >= firsts[i]))
        met = met[np.argsort(starts[met], kind="stable")]
        gap_starts = np.maximum.accumulate(np.concatenate([[0], ends[met]]))
        fits = np.append(starts[met] - gap_starts[:-1] >= size, True)
        starts[i] = gap_starts[fits.argmax()]
        ends[i] = starts[i] + size
    found = [(bisect.bisect(bases, at) - 1, at) for at in starts[: len(values)].tolist()]
    places = [Binding(number, at - bases[number]) for number, at in found]
    # Spacing at an allocation's end would only push it into a larger size class.
    sizes = dict(enumerate(fixed.sizes))
    for value, (number, offset) in zip(values, places, strict=True):
        sizes[number] = max(sizes.get(number, 0), offset + value.nbytes)
    return MemoryPlan(list(sizes.values()), places)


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
