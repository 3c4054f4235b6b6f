"""Sorting a GPU's points into the buckets of the tiles: count, reserve, place.

A run of neighbouring points that fits one bucket is listed as a whole; the points of any other run
are listed singly. So the list never has more entries than there are points. The order within a
bucket follows the timing of atomics, which the fixed-point sums do not feel.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

from pullback import lang
from pullback.dtypes import int32, uint32
from pullback.kernels.arguments import Scalar, TensorRef
from pullback.kernels.elementwise import fill
from pullback.kernels.mapping import Position, launch_map
from pullback.kernels.operand import Operand
from pullback.kernels.planning import PlanBuilder
from pullback.kernels.sampling.points import KernelPoints, PlannedPoints, T, load_footprint
from pullback.kernels.sampling.taps import Rule
from pullback.kernels.sampling.tiles import (
    Tiles,
    Tiling,
    axis_buckets,
    flat_bucket,
    source_bucket,
    sources,
)
from pullback.lang import Builder, Value
from pullback.rounding import ceil_div

_OUTSIDE, _SCATTERED = -1, -2
_COUNT, _END = 0, 1
_BIN, _RANK = 0, 1
_LINE = 32
_RESERVED_TOGETHER = 4


class Lists(NamedTuple, Generic[T]):
    entries: T
    """(sample, entry): the number of a point, or of a run's first point."""
    bins: T
    """(_COUNT or _END, sample, bin). A bucket has a bin for runs and one for single points.

    A last, spare bin counts the entries that have been reserved.
    """
    run: int


def sort_points(p: PlanBuilder, points: PlannedPoints, tiling: Tiling, run: int) -> Lists[Operand]:
    _, samples, *axes = points.grid.tensor.shape
    count, bins = math.prod(axes), tiling.buckets * _kinds(run)
    # Atomics on one cache line queue up, so bins lie as far apart as little memory allows.
    spacing = min(max(count // (8 * bins), 2), _LINE)
    table = p.empty((samples, bins + 1, spacing), int32).narrow(2, 0, 2).move_axis(2, 0)
    lists = Lists(p.empty((samples, count), int32), table, run)
    runs = (samples, ceil_div(count, run))
    keys = p.empty((2, *runs), int32)
    arguments = (points._replace(directions=None), tiling.argument, Scalar(count), keys)
    fill(p, table.narrow(0, _COUNT, 1), 0)
    launch_map(p, _count_points, runs, *arguments, table, run, lanes=1)
    launch_map(p, _reserve_bins, (samples, ceil_div(bins, _RESERVED_TOGETHER)), table, run, lanes=1)
    launch_map(p, _place_points, runs, *arguments, lists, lanes=1)
    return lists


def _kinds(run: int) -> int:
    return 1 if run == 1 else 2


def _buckets(
    k: Builder, points: KernelPoints, tiles: Tiles[Value], sample: Value, point: Value
) -> tuple[Value, list[Value]]:
    at = Position((sample, *lang.unravel(point, points.grid.tensor.shape[2:])), 1, None)
    touches, buckets = axis_buckets(load_footprint(k, points, at), tiles)
    return touches, [bucket.to(int32) for bucket in buckets]


def _singles(
    k: Builder, points: KernelPoints, tiles: Tiles[Value], count: Value, at: Position, run: int
) -> Iterator[tuple[Value, Value]]:
    """Each point of a scattered run that touches the image, with its bin."""
    sample, number = at.coordinates
    for point in k.range(number * run, lang.minimum((number + 1) * run, count)):
        touches, buckets = _buckets(k, points, tiles, sample, point)
        with k.when(touches):
            yield point, flat_bucket(buckets, tiles) * 2 + 1


def _count_points(
    k: Builder,
    at: Position,
    points: KernelPoints,
    tiles: Tiles[Value],
    count: Value,
    keys: TensorRef,
    bins: TensorRef,
    run: int,
) -> None:
    """A thread takes a run, and finds the tiles that its points span on each axis."""
    sample, number = at.coordinates
    # A point outside counts as -1, which no maximum picks, and no unsigned minimum.
    lows = [k.variable(-1, uint32) for _ in points.sizes]
    highs = [k.variable(-1, int32) for _ in points.sizes]
    for step in k.range(run, unroll=run):
        point = lang.minimum(number * run + step, count - 1)
        touches, buckets = _buckets(k, points, tiles, sample, point)
        for low, high, bucket in zip(lows, highs, buckets, strict=True):
            low.value = lang.minimum(low.value, lang.where(touches, bucket, -1).to(uint32))
            high.value = lang.maximum(high.value, lang.where(touches, bucket, -1))
    pairs = zip(lows, highs, strict=True)
    spans = [(low.value.to(int32) >> 1, (high.value + 1) >> 1) for low, high in pairs]
    whole = flat_bucket([first + last for first, last in spans], tiles) * _kinds(run)
    key = lang.where(lang.all_of(last - first <= 1 for first, last in spans), whole, _SCATTERED)
    key = lang.where(highs[0].value < 0, _OUTSIDE, key)
    keys.store((_BIN, sample, number), key)
    with k.when(key >= 0):
        rank = bins.buffer.atomic("add", bins.offset((_COUNT, sample, key)), 1)
        keys.store((_RANK, sample, number), rank)
    if run > 1:
        with k.when(key == _SCATTERED):
            for _, own in _singles(k, points, tiles, count, at, run):
                bins.buffer.atomic("add", bins.offset((_COUNT, sample, own)), 1)


def _reserve_bins(k: Builder, at: Position, bins: TensorRef, run: int) -> None:
    """Bins may lie in the list in any order, so one atomic stands in for a prefix sum."""
    (sample, number), spare = at.coordinates, bins.shape[2] - 1
    own = [number * _RESERVED_TOGETHER + step for step in range(_RESERVED_TOGETHER)]
    counts = [bins.load((_COUNT, sample, each), mask=each < spare) for each in own]
    total, end = sum(counts[1:], counts[0]), k.variable(0, int32)
    with k.when(total > 0):
        end.value = bins.buffer.atomic("add", bins.offset((_COUNT, sample, spare)), total)
    for step, (each, count) in enumerate(zip(own, counts, strict=True)):
        start = end.value
        end.value = start + count
        # The points of scattered runs have no rank yet, and move the end as they are placed.
        bins.store((_END, sample, each), start if step % _kinds(run) else end.value, each < spare)


def _place_points(
    k: Builder,
    at: Position,
    points: KernelPoints,
    tiles: Tiles[Value],
    count: Value,
    keys: TensorRef,
    lists: Lists[TensorRef],
) -> None:
    (sample, number), bins = at.coordinates, lists.bins
    key = keys.load((_BIN, sample, number))
    with k.when(key >= 0):
        entry = bins.load((_END, sample, key)) - bins.load((_COUNT, sample, key))
        lists.entries.store(
            (sample, entry + keys.load((_RANK, sample, number))), number * lists.run
        )
    if lists.run > 1:
        with k.when(key == _SCATTERED):
            for point, own in _singles(k, points, tiles, count, at, lists.run):
                entry = bins.buffer.atomic("add", bins.offset((_END, sample, own)), 1)
                lists.entries.store((sample, entry), point)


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
    """The first entry of one of a tile's bins, and how many points it stands for."""
    kind, source = divmod(number, sources(rule, len(tile)))
    bucket, exists = source_bucket(rule, tiles, tile, source)
    own = bucket * _kinds(lists.run) + kind
    count, end = (lists.bins.load((row, sample, own), mask=exists) for row in (_COUNT, _END))
    return end - count, lang.where(kind == 0, count * lists.run, count)


class Visitors:
    """The points that may touch a workgroup's tile, numbered from 0 to `count`."""

    def __init__(
        self,
        k: Builder,
        rule: Rule,
        lists: Lists[TensorRef],
        tiles: Tiles[Value],
        sample: Value,
        tile: Sequence[Value],
    ) -> None:
        """All threads must get here. They lay the tile's bins end to end in shared memory."""
        self._k, self._lists, self._sample = k, lists, sample
        self._run_bins, bins = sources(rule, len(tile)), source_bins(rule, len(tile), lists.run)
        self._entries, sizes = k.shared(int32, bins), k.shared(int32, bins)
        self._starts = k.shared(int32, bins + 1)
        with k.when(k.thread < bins):
            found = read_bin(rule, lists, tiles, sample, tile, k.thread)
            self._entries[k.thread], sizes[k.thread] = found
        k.barrier()
        with k.when(k.thread <= bins):
            total = k.variable(0, int32)
            for earlier in k.range(k.thread, unroll=4):
                total.value += sizes[earlier]
            self._starts[k.thread] = total.value
        k.barrier()
        self.count = self._starts[bins]
        self.in_runs = self._starts[self._run_bins]
        """How many of the first visitors come in runs."""

    def points(self, first: Value, end: Value, step: int) -> Iterator[Value]:
        """The point of each visitor in a range. A run's last points may lie past the sample's."""
        k, lists = self._k, self._lists

        def listed(visitor: Value) -> Value:
            with k.loop():
                k.break_if(visitor < self._starts[current.value + 1])
                current.value += 1
            rank, first_entry = visitor - self._starts[current.value], self._entries[current.value]
            if lists.run == 1:
                return lists.entries.load((self._sample, first_entry + rank))
            bits = lang.constant(lists.run.bit_length() - 1, int32)
            shift = lang.where(visitor < self.in_runs, bits, 0)
            start = lists.entries.load((self._sample, first_entry + (rank >> shift)))
            return start + (rank & ((1 << shift) - 1))

        with k.when(first < end):
            current = k.variable(0, int32)
            following = k.variable(listed(first))
            for visitor in k.range(first, end, step):
                point = following.value  # It was fetched a round ahead, to hide the wait.
                with k.when(visitor + step < end):
                    following.value = listed(visitor + step)
                yield point
