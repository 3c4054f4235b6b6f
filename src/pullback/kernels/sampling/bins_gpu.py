"""Sorting a GPU's points into the buckets of the tiles: count, reserve, place.

A run of neighbouring points that fits one bucket is listed as a whole; the points of any other run
are listed singly. So the list never has more entries than there are points. The order within a
bucket follows the timing of atomics, which the fixed-point sums do not feel.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Generic, Literal, NamedTuple

from pullback import lang
from pullback.dtypes import int32, uint32
from pullback.kernels.common.mapping import GROUP_THREADS, Position
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.sampling.points import (
    N,
    PlannedPoints,
    Points,
    T,
    footprint_of,
    load_field,
    load_point,
)
from pullback.kernels.sampling.taps import Rule
from pullback.kernels.sampling.tiles import (
    Tiles,
    Tiling,
    axis_buckets,
    flat_bucket,
    source_bucket,
    sources,
)
from pullback.lang import Builder, Term, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, next_power_of_two

RUN = 8
"""Neighbouring points that one thread sorts."""

_OUTSIDE, _SCATTERED = -1, -2
"""In place of a run's bin: it misses the image, or its points are listed singly."""
_COUNT, _END = 0, 1
_LINE = 32
"""Words in a line of a GPU's caches."""
_THREADS = 512
"""For many points. A larger workgroup takes fewer global atomics for them."""
_SLOTS = 8
"""The most that a `_Tally` has for each thread."""
_RESERVED_TOGETHER = 4
"""Bins for each thread of `_reserve_bins`."""

_Storage = Literal["planar", "interleaved", "strided"]


class Lists(NamedTuple, Generic[T]):
    entries: T
    """(sample, entry): the number of a point, or of a run's first point."""
    bins: T
    """(_COUNT or _END, sample, bin). A bucket has a bin for runs and one for single points.

    A last, spare bin counts the entries that have been reserved.
    """
    run: int
    """The points in a listed run, or 1 if all are listed singly."""


class _Runs(NamedTuple, Generic[T, N]):
    """The points, as the kernels that sort them see them. A thread takes one run."""

    points: Points[T, N]
    tiles: Tiles[N]
    total: N
    """Points in a sample."""
    groups: N
    """Workgroups for each sample."""
    storage: _Storage
    keys: T | None
    """(sample, run): its bin, if runs are listed."""


def sort_points(
    p: PlanBuilder, points: PlannedPoints, tiling: Tiling, *, lists_runs: bool
) -> Lists[Operand]:
    grid, run = points.grid.tensor, RUN if lists_runs else 1
    samples, count, bins = grid.shape[1], math.prod(grid.shape[2:]), tiling.buckets * _kinds(run)
    # Atomics on one cache line queue up, so bins lie as far apart as little memory allows.
    spacing = min(max(count // (32 * bins), 2), _LINE)
    cells = p.empty((samples, bins + 1, spacing), int32)
    lists = Lists(p.empty((samples, count), int32), cells.narrow(2, 0, 2).move_axis(2, 0), run)
    keys = p.empty((samples, ceil_div(count, RUN)), int32) if lists_runs else None
    is_large = samples * count >= _THREADS * RUN * p.target.multiprocessors * 2
    threads = min(_THREADS, p.target.max_threads) if is_large else GROUP_THREADS // 2
    groups = ceil_div(count, RUN * threads)
    plain = points._replace(directions=None)
    runs = _Runs(plain, tiling.argument, Scalar(count), Scalar(groups), _storage(grid), keys)
    fill(p, cells, 0)
    p.launch(_count_points, samples * groups, runs, lists.bins, threads=threads)
    parts = ceil_div(bins, _RESERVED_TOGETHER * GROUP_THREADS)
    p.launch(_reserve_bins, samples * parts, lists.bins, Scalar(parts), threads=GROUP_THREADS)
    p.launch(_place_points, samples * groups, runs, lists, threads=threads)
    return lists


def _kinds(run: int) -> int:
    return 1 if run == 1 else 2


def _storage(grid: Operand) -> _Storage:
    """How the components of a run lie. Unless "strided", they are aligned vectors."""
    (components, step), *outer, (width, stride) = grid.axes()
    rows = grid.with_axes([*outer, (width * components, 1)])
    if width % RUN == 0 and grid.has_aligned_vectors(RUN):
        return "planar"
    if width % RUN == 0 and (step, stride) == (1, components) and rows.has_aligned_vectors(RUN):
        return "interleaved"
    return "strided"


def _buckets(k: Builder, runs: _Runs[TensorRef, Value], sample: Value, first: Value) -> list[Value]:
    """The bucket of each point of a run, on each axis; -1 if it misses the image."""
    points = runs.points
    grid, rank = points.grid.tensor, points.grid.components

    def position(point: Value, lanes: int) -> Position:
        return Position((sample, *lang.unravel(point, grid.shape[2:])), lanes, None)

    def located(at: Position, components: Sequence[Value], exists: Value | None) -> list[Value]:
        footprint = footprint_of(k, points, load_point(points, at, components))
        touches, buckets = axis_buckets(footprint, runs.tiles)
        return [lang.where(lang.all_of([touches, exists]), x.to(int32), -1) for x in buckets]

    if runs.storage == "strided":
        each = []
        for point in (first + step for step in range(RUN)):
            at = position(lang.minimum(point, runs.total - 1), 1)
            each.append(located(at, load_field(points.grid, at), point < runs.total))
        return list(map(lang.pack, zip(*each, strict=True)))
    at = position(first, RUN)
    if runs.storage == "planar":
        components = [grid.load((c, *at.coordinates), RUN, aligned=True) for c in range(rank)]
    else:
        start = grid.offset((0, *at.coordinates))
        vectors = (grid.buffer.load(start + c * RUN, RUN, aligned=True) for c in range(rank))
        numbers = lang.lanes_of(*vectors)
        components = [lang.pack(numbers[c::rank]) for c in range(rank)]
    return located(at, components, None)


def _run_key(buckets: Sequence[Value], tiles: Tiles[Value]) -> Value:
    """The bin of a run that spans at most two tiles on each axis."""
    # No maximum picks the -1 of a point outside, and no unsigned minimum.
    lows = [lang.fold_lanes(bucket.to(uint32), lang.minimum).to(int32) for bucket in buckets]
    highs = [lang.fold_lanes(bucket, lang.maximum) for bucket in buckets]
    spans = [(low >> 1, (high + 1) >> 1) for low, high in zip(lows, highs, strict=True)]
    whole = flat_bucket([first + last for first, last in spans], tiles) * 2
    key = lang.where(lang.all_of(last - first <= 1 for first, last in spans), whole, _SCATTERED)
    return lang.where(highs[0] < 0, _OUTSIDE, key)


class _Tally:
    """Takes places in bins for a workgroup's entries, with one global atomic for each bin.

    Bins compete for the slots of a table in shared memory. The entries of one that loses its slot
    go to global memory themselves.
    """

    def __init__(
        self, k: Builder, runs: _Runs[TensorRef, Value], bins: TensorRef, row: int
    ) -> None:
        self._k, self._runs, self._bins, self._row = k, runs, bins, row
        slots = min(_SLOTS * k.threads, next_power_of_two(k.target.shared_bytes + 1) // 16)
        self._owners, self._counts = k.shared(int32, slots), k.shared(int32, slots)
        self._own_slots = [start + k.thread for start in range(0, slots, k.threads)]
        self.sample, group = divmod(k.group, runs.groups)
        self.number = group * k.threads + k.thread
        self.first = self.number * RUN
        self.key = k.variable(_OUTSIDE, int32)
        self._singles = k.variable(_OUTSIDE, int32, RUN)

    def scatter(self, buckets: Sequence[Value]) -> None:
        """Lists the points of the thread's run singly."""
        flat = flat_bucket(buckets, self._runs.tiles)
        bins = flat if self._runs.keys is None else flat * 2 + 1
        self.key.value, self._singles.value = _SCATTERED, lang.where(buckets[0] < 0, _OUTSIDE, bins)

    def count(self) -> None:
        """All threads must get here."""
        k = self._k
        for slot in self._own_slots:
            self._counts[slot] = 0
        for _, own, slot in self._entries():
            self._owners.atomic("exchange", slot, own)
        k.barrier()
        self._places = [k.variable(0, int32) for _ in range(RUN)]
        for lane, own, slot in self._entries():
            with k.when(self._owners[slot] == own):
                self._places[lane].value = self._counts.atomic("add", slot, 1)
            with k.otherwise():
                self._places[lane].value = self._take(own, 1)
        k.barrier()
        self._starts = [k.variable(0, int32) for _ in self._own_slots]
        for slot, start in zip(self._own_slots, self._starts, strict=True):
            with k.when(self._counts[slot] > 0):
                start.value = self._take(self._owners[slot], self._counts[slot])

    def places(self) -> Iterator[tuple[Value, Value]]:
        """After `count`, the point and place of each of the thread's entries."""
        for slot, start in zip(self._own_slots, self._starts, strict=True):
            self._counts[slot] = start.value
        self._k.barrier()
        for lane, own, slot in self._entries():
            shift = lang.where(self._owners[slot] == own, self._counts[slot], 0)
            yield self.first + lane, shift + self._places[lane].value

    def _take(self, own: Value, count: Term) -> Value:
        return self._bins.buffer.atomic(
            "add", self._bins.offset((self._row, self.sample, own)), count
        )

    def _entries(self) -> Iterator[tuple[int, Value, Value]]:
        """The lane, bin and slot of the thread's run, or else of each of its points."""
        k, key, lists_runs = self._k, self.key.value, self._runs.keys is not None

        def entry(lane: int, own: Value) -> Iterator[tuple[int, Value, Value]]:
            with k.when(own >= 0):
                yield lane, own, (own >> int(lists_runs)) & (self._counts.memory.size - 1)

        if lists_runs:
            yield from entry(0, key)
        with k.when(key == _SCATTERED):
            for lane, own in enumerate(lang.lanes_of(self._singles.value)):
                yield from entry(lane, own)


def _count_points(k: Builder, runs: _Runs[TensorRef, Value], bins: TensorRef) -> None:
    """A thread locates one run and keeps its key. The workgroup then adds to the bins' counts."""
    tally = _Tally(k, runs, bins, _COUNT)
    with k.when(tally.first < runs.total):
        buckets = _buckets(k, runs, tally.sample, tally.first)
        if runs.keys is None:
            tally.scatter(buckets)
        else:
            tally.key.value = key = _run_key(buckets, runs.tiles)
            runs.keys.store((tally.sample, tally.number), key)
            with k.when(key == _SCATTERED):
                tally.scatter(buckets)
    tally.count()


def _reserve_bins(k: Builder, bins: TensorRef, parts: Value) -> None:
    """Bins may lie in the list in any order, so atomics stand in for a prefix sum.

    Each bin starts with its end at its start.
    """
    (sample, part), spare = divmod(k.group, parts), bins.shape[2] - 1
    first = part * (k.threads * _RESERVED_TOGETHER) + k.thread
    own = [first + step * k.threads for step in range(_RESERVED_TOGETHER)]
    counts = [bins.load((_COUNT, sample, each), mask=each < spare) for each in own]
    total = k.shared(int32, 1)
    total.store(0, 0, k.thread == 0)
    k.barrier()
    start = total.atomic("add", 0, sum(counts[1:], counts[0]))
    k.barrier()
    with k.when(k.thread == 0):
        total[0] = bins.buffer.atomic("add", bins.offset((_COUNT, sample, spare)), total[0])
    k.barrier()
    start += total[0]
    for each, count in zip(own, counts, strict=True):
        bins.store((_END, sample, each), start, each < spare)
        start += count


def _place_points(k: Builder, runs: _Runs[TensorRef, Value], lists: Lists[TensorRef]) -> None:
    """Only the points of scattered runs are located a second time."""
    tally = _Tally(k, runs, lists.bins, _END)
    with k.when(tally.first < runs.total):
        keys = runs.keys
        tally.key.value = _SCATTERED if keys is None else keys.load((tally.sample, tally.number))
        with k.when(tally.key.value == _SCATTERED):
            tally.scatter(_buckets(k, runs, tally.sample, tally.first))
    tally.count()
    for point, place in tally.places():
        lists.entries.store((tally.sample, place), point)


def source_bins(rule: Rule, rank: int, run: int) -> int:
    """How many bins a tile may read. Those of runs come first."""
    return sources(rule, rank) * _kinds(run)


def read_bin(
    rule: Rule,
    lists: Lists[TensorRef],
    tiles: Tiles[Value],
    sample: Value,
    tile: Sequence[Value],
    number: Value,
) -> tuple[Value, Value]:
    """The first entry of one of a tile's bins, and how many it has."""
    kind, source = divmod(number, sources(rule, len(tile)))
    bucket, exists = source_bucket(rule, tiles, tile, source)
    own = bucket * _kinds(lists.run) + kind
    count, end = (lists.bins.load((row, sample, own), mask=exists) for row in (_COUNT, _END))
    return end - count, count
