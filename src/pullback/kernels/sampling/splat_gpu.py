"""Splatting on a GPU: a workgroup sums a tile in fixed point, in shared memory, and writes it once.

It visits the tile's points twice: to choose a scale for each channel, and to add. A tile that draws
a crowd, as under a strong zoom, is shared out beforehand among workgroups that agree on one scale
and add into global memory. Integer sums are exact, so how it was shared leaves no trace.
"""

import math
from collections.abc import Iterator
from typing import Generic, NamedTuple

from pullback import lang
from pullback.dtypes import int32, uint32
from pullback.errors import ShapeError
from pullback.kernels.arguments import Scalar, TensorRef, scalars
from pullback.kernels.elementwise import fill
from pullback.kernels.mapping import GROUP_THREADS, Position, launch_map
from pullback.kernels.operand import Operand
from pullback.kernels.planning import NARROW_INDEX_LIMIT, PlanBuilder
from pullback.kernels.sampling.bins_gpu import Lists, Visitors, read_bin, sort_points, source_bins
from pullback.kernels.sampling.fixed_point import word_count
from pullback.kernels.sampling.points import (
    N,
    PlannedPoints,
    Points,
    T,
    has_channel_vectors,
    merge_point_axes,
)
from pullback.kernels.sampling.tile_sums import SumLayout, TileSums
from pullback.kernels.sampling.tiles import LEAST_SIDE, Tiles, Tiling, choose_tiling
from pullback.lang import Builder, Value
from pullback.rounding import ceil_div, next_power_of_two

_SUM_BYTES = 32 << 10
_RUN = 8
_FEW_POINTS = 512
_CROWD = 32
"""Visitors for each pixel beyond which a tile is shared out. It bounds the memory for totals."""
_SHARE = 4
"""Visitors for each pixel in one share."""
_MOST_CROWDS = 256
_SHARE_WORKGROUPS = 2048
_SLOTS_TAKEN, _SHARES_TAKEN, _TILE_SLOTS = 0, 1, 2


class _Job(NamedTuple, Generic[T, N]):
    points: Points[T, N]
    dout: T
    tiles: Tiles[N]
    lists: Lists[T] | None
    """None if every tile visits every point."""
    layout: SumLayout
    groups: N
    """Of channels."""


class _Crowds(NamedTuple, Generic[T, N]):
    table: T
    """Two counters; each tile's slot; from `shares_start`, each share's tile and number."""
    totals: T
    """(slot, group of channels, word of a `SumLayout`)"""
    shares_start: N
    threshold: N
    share: N


def splat(p: PlanBuilder, points: PlannedPoints, dout: Operand, dinput: Operand) -> None:
    (samples, channels, *sizes), count = dinput.shape, math.prod(dout.shape[2:])
    if count > NARROW_INDEX_LIMIT:
        raise ShapeError(
            f"GridSampleBackward: a GPU splats at most {NARROW_INDEX_LIMIT:,} points on one image; "
            f"got {count:,}"
        )
    layout = _layout(p, points, dout, dinput)
    groups, run = ceil_div(channels, layout.group), _RUN if layout.team == 1 else 1
    wanted = ceil_div(4 * p.target.multiprocessors, samples * groups)
    pixels = range(min(2 * GROUP_THREADS // layout.team, layout.pixels), layout.pixels + 1)
    tiling = choose_tiling(tuple(sizes), pixels, wanted, stretch=4 if run > 1 else 1)
    if count <= _FEW_POINTS:
        tiling = choose_tiling(tuple(sizes), pixels, 1, stretch=4)
    # Where points far outnumber pixels, totals for every tile are small beside dout.
    threshold = (2 * _SHARE if count >= _CROWD * math.prod(sizes) else _CROWD) * max(
        tiling.pixels, pixels.start
    )
    lists = crowds = None
    if count > (threshold if tiling.tiles == 1 else _FEW_POINTS):
        lists = sort_points(p, points, tiling, run)
    job = _Job(points, dout, tiling.argument, lists, layout, Scalar(groups))
    if count > threshold:
        crowds = _sum_crowds(p, job, tiling, threshold)
    tasks = samples * tiling.tiles * groups
    p.launch(_splat_tile, tasks, job, crowds, dinput, threads=GROUP_THREADS, name="splat")


def _layout(p: PlanBuilder, points: PlannedPoints, dout: Operand, dinput: Operand) -> SumLayout:
    channels, words = dinput.shape[1], word_count(points.rule.dtype)
    sums = min(_SUM_BYTES, p.target.shared_bytes * 3 // 4) // (4 * words)
    team, lanes, wide = 1, ceil_div(channels, ceil_div(channels, 4)), False
    if has_channel_vectors(dinput):
        most = min(next_power_of_two(sums // LEAST_SIDE**3 + 1) // 2, 32)
        team, lanes = min(next_power_of_two(channels), most) // 4, 4
        views = (dout.move_axis(0, -1), dinput.move_axis(1, -1))
        wide = channels % 4 == 0 and all(x.has_aligned_vectors(4) for x in views)
    pixels = next_power_of_two(sums // (team * lanes) + 1) // 2
    (flat,) = merge_point_axes([dout])
    dense = flat.rank == 3 and flat.shape[2] % 4 == 0 and flat.has_aligned_vectors(4)
    return SumLayout(team, lanes, pixels, words, wide, dense and points.directions is None)


def _sum_crowds(
    p: PlanBuilder, job: _Job[Operand, Scalar], tiling: Tiling, threshold: int
) -> _Crowds[Operand, Scalar]:
    """Has room for the worst grid. Most grids have no crowd, and the workgroups leave at once."""
    _, samples, *axes = job.dout.shape
    tiles, groups = samples * tiling.tiles, int(job.groups.value)
    share = _SHARE * max(tiling.pixels, GROUP_THREADS // job.layout.team)
    reach = 3 if job.points.rule.padding == "circular" else 2
    visits = samples * (math.prod(axes) + _RUN) * math.prod(min(n, reach) for n in tiling.counts)
    # Once there are more crowds than this, they fill the GPU without being shared out.
    slots = min(tiles, visits // threshold, ceil_div(_MOST_CROWDS, groups))
    shares = visits // share + slots
    table = p.empty((_TILE_SLOTS + tiles + 2 * shares,), int32)
    totals = p.empty((slots, groups, job.layout.size), uint32)
    crowds = _Crowds(table, totals, *scalars((_TILE_SLOTS + tiles, threshold, share)))
    fill(p, table.narrow(0, 0, _TILE_SLOTS), 0)
    launch_map(p, _find_crowds, (tiles,), job, crowds, lanes=1)
    workgroups = min(shares * groups, _SHARE_WORKGROUPS)
    for kernel in (_measure_shares, _add_shares):
        p.launch(kernel, workgroups, job, crowds, Scalar(workgroups), threads=GROUP_THREADS)
    return crowds


def _find_crowds(
    k: Builder, at: Position, job: _Job[TensorRef, Value], crowds: _Crowds[TensorRef, Value]
) -> None:
    """A thread counts a tile's visitors. For a crowd it takes a slot, and lists the shares."""
    assert job.lists is not None
    (number,), rule, table = at.coordinates, job.points.rule, crowds.table.buffer
    sample, *tile = lang.unravel(number, (0, *job.tiles.counts))
    count = k.variable(0, int32)
    for source in k.range(source_bins(rule, len(tile), job.lists.run), unroll=3):
        count.value += read_bin(rule, job.lists, job.tiles, sample, tile, source)[1]
    taken = k.variable(crowds.totals.shape[0].to(int32))
    with k.when(count.value > crowds.threshold):
        taken.value = table.atomic("add", _SLOTS_TAKEN, 1)
    table[_TILE_SLOTS + number] = slot = taken.value
    with k.when(slot < crowds.totals.shape[0]):
        shares = lang.ceil_div(count.value, crowds.share)
        first = table.atomic("add", _SHARES_TAKEN, shares)
        for share in k.range(shares):
            table.store(crowds.shares_start + 2 * (first + share), lang.pack([number, share]))
        for channel in k.range(job.groups * job.layout.group):
            group, place = divmod(channel, job.layout.group)
            word = crowds.totals.offset((slot, group, job.layout.exponents_start + place))
            crowds.totals.buffer[word] = 0


class _Workgroup:
    """The sums for one tile and group of channels, and the points that visit them."""

    def __init__(
        self, k: Builder, job: _Job[TensorRef, Value], number: Value, group: Value
    ) -> None:
        self._k, self._layout, self.number, self.group = k, job.layout, number, group
        sample, *tile = lang.unravel(number, (0, *job.tiles.counts))
        self.sums = TileSums(k, job.layout, job.points, job.dout, job.tiles, sample, tile, group)
        self._visitors = None
        if job.lists is None:
            self.count = lang.lift(math.prod(job.dout.shape[2:]), int32)
            k.barrier()
        else:
            self._visitors = Visitors(k, job.points.rule, job.lists, job.tiles, sample, tile)
            self.count = self._visitors.count

    def _points(self, first: Value, end: Value, stride: int = 1) -> Iterator[Value]:
        """This thread's points, among every `stride`-th of a span of visitors."""
        k, team = self._k, self._layout.team
        first, step = first + (k.thread // team * stride).to(int32), k.threads // team * stride
        if self._visitors is None:
            return k.range(first, end, step)
        return self._visitors.points(first, end, step)

    def measure(self, first: Value, end: Value) -> None:
        """Sets the exponents from a span of visitors, and waits for the whole workgroup."""
        if self._layout.dense and self._layout.team == 1 and self._visitors is not None:
            middle = lang.clamp(self._visitors.in_runs, first, end)
            self.sums.measure(self._points(middle, end), self._points(first, middle, 4))
        else:
            self.sums.measure(self._points(first, end))
        self._k.barrier()

    def add(self, first: Value, end: Value) -> None:
        self.sums.add(self._points(first, end), self.count)
        self._k.barrier()

    def totals_start(self, crowds: _Crowds[TensorRef, Value]) -> Value:
        return crowds.totals.offset((crowds.table.buffer[_TILE_SLOTS + self.number], self.group))


def _own_shares(
    k: Builder, job: _Job[TensorRef, Value], crowds: _Crowds[TensorRef, Value], workgroups: Value
) -> Iterator[tuple[_Workgroup, Value, Value]]:
    """Each share that falls to this workgroup, with its span of visitors."""
    table, size = crowds.table.buffer, crowds.share.to(int32)
    for task in k.range(k.group, table[_SHARES_TAKEN] * job.groups, workgroups):
        share, group = divmod(task, job.groups)
        listed = table.load(crowds.shares_start + 2 * share, 2)
        own, first = _Workgroup(k, job, listed[0].to(k.index), group), listed[1] * size
        yield own, first, first + lang.minimum(size, own.count - first)
        k.barrier()


def _measure_shares(
    k: Builder, job: _Job[TensorRef, Value], crowds: _Crowds[TensorRef, Value], workgroups: Value
) -> None:
    """Raises a tile's exponents to those of each share. The first share also clears the totals."""
    layout, totals = job.layout, crowds.totals.buffer
    for own, first, end in _own_shares(k, job, crowds, workgroups):
        own.measure(first, end)
        start = own.totals_start(crowds)
        with k.when(k.thread < layout.group):
            word = layout.exponents_start + k.thread
            totals.atomic("max", start + word, own.sums.array[word])
        with k.when(first == 0):
            for word in k.range(k.thread, layout.exponents_start, k.threads):
                totals[start + word] = 0


def _add_shares(
    k: Builder, job: _Job[TensorRef, Value], crowds: _Crowds[TensorRef, Value], workgroups: Value
) -> None:
    layout, totals = job.layout, crowds.totals.buffer
    for own, first, end in _own_shares(k, job, crowds, workgroups):
        start = own.totals_start(crowds)
        with k.when(k.thread < layout.group):
            word = layout.exponents_start + k.thread
            own.sums.array[word] = totals[start + word]
        k.barrier()
        own.add(first, end)
        own.sums.add_to(totals, start)


def _splat_tile(
    k: Builder,
    job: _Job[TensorRef, Value],
    crowds: _Crowds[TensorRef, Value] | None,
    out: TensorRef,
) -> None:
    own = _Workgroup(k, job, *divmod(k.group, job.groups))
    end = own.count
    if crowds is not None:
        is_summed = crowds.table.buffer[_TILE_SLOTS + own.number] < crowds.totals.shape[0]
        end = lang.where(is_summed, 0, own.count)
        with k.when(is_summed):
            start = own.totals_start(crowds)
            for word in k.range(k.thread, job.layout.size, k.threads):
                own.sums.array[word] = crowds.totals.buffer[start + word]
    own.measure(lang.constant(0, int32), end)
    own.add(lang.constant(0, int32), end)
    own.sums.write(out, own.count)
