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
from pullback.kernels.common.mapping import GROUP_THREADS
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.reduction import fold_team
from pullback.kernels.sampling.bins_gpu import RUN, Lists, read_bin, sort_points, source_bins
from pullback.kernels.sampling.pixels import Gradients
from pullback.kernels.sampling.points import N, PlannedPoints, Points, T
from pullback.kernels.sampling.sum_layout import SumLayout, choose_layout, tile_image
from pullback.kernels.sampling.tile_sums import TileSums
from pullback.kernels.sampling.tiles import Tiles, Tiling, sources
from pullback.kernels.sampling.visitors import Everyone, Visitors
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import NARROW_INDEX_LIMIT, PlanBuilder
from pullback.planning.operand import Operand, size_in_bytes
from pullback.rounding import ceil_div, round_up

_FEW_POINTS = 512
"""So few are not sorted: every tile visits them all."""
_CROWD = 32
"""Visitors for each pixel beyond which a tile is shared out. It bounds the memory for totals."""
_SHARE = 4
"""Visitors for each pixel in one share."""
_MOST_CROWDS = 256
"""For all groups of channels. Any more fill the GPU without being shared out."""
_FINDERS = 16
"""Threads that count the visitors of one tile."""
_SLOTS_TAKEN, _SHARES_TAKEN, _TILE_SLOTS = 0, 1, 2
"""Places in `_Crowds.table`."""


class _Job(NamedTuple, Generic[T, N]):
    points: Points[T, N]
    dout: T
    tiles: Tiles[N]
    pitches: tuple[N, ...]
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


def splat(
    p: PlanBuilder,
    points: PlannedPoints,
    dout: Operand,
    out: Gradients[Operand, Scalar],
    ceiling: int,
) -> None:
    """What it allocates for crowds does not take the plan's memory past `ceiling` bytes."""
    dinput = out.dinput.move_axis(0, 1)
    (samples, channels, *sizes), count = dinput.shape, math.prod(dout.shape[2:])
    if count > NARROW_INDEX_LIMIT:
        raise ShapeError(
            f"GridSampleBackward: a GPU splats at most {NARROW_INDEX_LIMIT:,} points on one image; "
            f"got {count:,}"
        )
    layout = choose_layout(p.target, points, dout, dinput)
    if out.gather:  # Neighbouring threads must then take neighbouring points.
        layout = layout._replace(stored=1)
    groups = ceil_div(channels, layout.group)
    wanted = ceil_div(4 * p.target.multiprocessors, samples * groups)
    tiling = tile_image(layout, tuple(sizes), wanted if count > _FEW_POINTS else 1)
    pixels = max(math.prod(map(min, tiling.sides, sizes)), 2 * GROUP_THREADS // layout.team)
    # Where points far outnumber pixels, totals for every tile are small beside dout.
    threshold = (2 * _SHARE if count >= _CROWD * math.prod(sizes) else _CROWD) * pixels
    lists = crowds = None
    if count > (threshold if tiling.tiles == 1 else _FEW_POINTS):
        lists = sort_points(p, points, tiling, lists_runs=layout.team == 1)
    pitches = scalars(layout.pitches(tiling.sides))
    job = _Job(points, dout, tiling.argument, pitches, lists, layout, Scalar(groups))
    if count > threshold:
        crowds = _sum_crowds(p, job, tiling, threshold, round_up(_SHARE * pixels, RUN), ceiling)
    tasks = samples * tiling.tiles * groups
    p.launch(_splat_tile, tasks, job, crowds, out, threads=GROUP_THREADS, name="splat")


def _sum_crowds(
    p: PlanBuilder,
    job: _Job[Operand, Scalar],
    tiling: Tiling,
    threshold: int,
    share: int,
    ceiling: int,
) -> _Crowds[Operand, Scalar] | None:
    """Has room for the worst grid. Most grids have no crowd, and the workgroups leave at once."""
    _, samples, *axes = job.dout.shape
    tiles, groups, layout = samples * tiling.tiles, int(job.groups.value), job.layout
    reach = 3 if job.points.rule.padding == "circular" else 2
    visits = samples * (math.prod(axes) + RUN) * math.prod(min(n, reach) for n in tiling.counts)
    slots = min(tiles, visits // threshold, ceil_div(_MOST_CROWDS, groups))
    table_size = _TILE_SLOTS + tiles + 2 * (visits // share + slots)
    spare_words = (ceiling - size_in_bytes(*p.slots)) // 4 - table_size
    slots = min(slots, spare_words * 3 // 4 // (groups * layout.size))
    if slots <= 0:
        return None
    shares = visits // share + slots
    table = p.empty((table_size,), int32)
    totals = p.empty((slots, groups, layout.size), uint32)
    crowds = _Crowds(table, totals, *scalars((_TILE_SLOTS + tiles, threshold, share)))
    fill(p, table.narrow(0, 0, _TILE_SLOTS), 0)
    finders = ceil_div(tiles * _FINDERS, GROUP_THREADS)
    p.launch(_find_crowds, finders, job, crowds, threads=GROUP_THREADS)
    workgroups = min(shares * groups, layout.resident * p.target.multiprocessors)
    for kernel in (_measure_shares, _add_shares):
        p.launch(kernel, workgroups, job, crowds, Scalar(workgroups), threads=GROUP_THREADS)
    return crowds


def _find_crowds(
    k: Builder, job: _Job[TensorRef, Value], crowds: _Crowds[TensorRef, Value]
) -> None:
    """A team counts a tile's visitors. For a crowd it takes a slot, and lists the shares."""
    assert job.lists is not None
    number, member = divmod(k.group * k.threads + k.thread, _FINDERS)
    rule, table, tiles = job.points.rule, crowds.table.buffer, crowds.shares_start - _TILE_SLOTS
    sample, *tile = lang.unravel(lang.minimum(number, tiles - 1), (0, *job.tiles.counts))
    count, bins = lang.constant(0, int32), source_bins(rule, len(tile), job.lists.run)
    for first in range(0, bins, _FINDERS):
        source = first + member
        clamped = lang.minimum(source, bins - 1)
        _, entries = read_bin(rule, job.lists, job.tiles, sample, tile, clamped)
        points = lang.where(source < sources(rule, len(tile)), entries * job.lists.run, entries)
        count += lang.where(source < bins, points, 0)
    count = fold_team(k, count, _FINDERS)
    with k.when((member == 0) & (number < tiles)):
        taken = k.variable(crowds.totals.shape[0].to(int32))
        with k.when(count > crowds.threshold):
            taken.value = table.atomic("add", _SLOTS_TAKEN, 1)
        table[_TILE_SLOTS + number] = slot = taken.value
        with k.when(slot < crowds.totals.shape[0]):
            _list_shares(k, job, crowds, number, slot, lang.ceil_div(count, crowds.share))


def _list_shares(
    k: Builder,
    job: _Job[TensorRef, Value],
    crowds: _Crowds[TensorRef, Value],
    number: Value,
    slot: Value,
    shares: Value,
) -> None:
    """It also clears the exponents, which the shares then raise."""
    table = crowds.table.buffer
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
        self._k, self.number, self.group = k, number, group
        points, dout, tiles, pitches, lists, layout, _ = job
        k.keep_resident(layout.resident)
        sample, *tile = lang.unravel(number, (0, *tiles.counts))
        self.sums = TileSums(k, layout, points, dout, tiles, pitches, sample, tile, group)
        self._visitors: Everyone | Visitors
        if lists is None:
            self._visitors = Everyone(lang.lift(math.prod(dout.shape[2:]), int32))
            k.barrier()
        else:
            self._visitors = Visitors(k, points.rule, lists, tiles, sample, tile, layout.batch)
        self.count, self.is_smooth = self._visitors.size, self._visitors.is_smooth

    def measure(self, first: Value, end: Value) -> None:
        """Sets the exponents from a span of visitors, and waits for the whole workgroup."""
        self.sums.measure(self._visitors.batches(first, end, backwards=True))
        self._k.barrier()

    def add(self, first: Value, end: Value) -> None:
        self.sums.add(self._visitors.batches(first, end), self.count)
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
    """A workgroup sums each of its shares at the tile's agreed scale, and adds to the totals."""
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
    out: Gradients[TensorRef, Value],
) -> None:
    """A workgroup writes one tile and group of channels: from a crowd's totals, or its own sums."""
    number, group = divmod(k.group, job.groups)
    slot = None if crowds is None else crowds.table.buffer[_TILE_SLOTS + number]
    own = _Workgroup(k, job, number, group)
    end = own.count
    if crowds is not None and slot is not None:
        is_summed = slot < crowds.totals.shape[0]
        end = lang.where(is_summed, 0, own.count)
        with k.when(is_summed):
            start = own.totals_start(crowds)
            for word in k.range(k.thread, job.layout.size, k.threads):
                own.sums.array[word] = crowds.totals.buffer[start + word]
    own.measure(lang.constant(0, int32), end)
    if out.gather:
        with k.when(own.is_smooth):
            own.sums.prefetch(out.gather.image, out.dinput)
    own.add(lang.constant(0, int32), end)
    own.sums.write(out, own.count)
