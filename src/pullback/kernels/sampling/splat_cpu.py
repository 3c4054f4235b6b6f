"""Splatting on a CPU: each task owns a tile of the image, and sums it in float64."""

import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from pullback import lang
from pullback.dtypes import float64, int32, widened
from pullback.graph import Shape
from pullback.kernels.arguments import TensorRef, scalars
from pullback.kernels.counting_sort import span
from pullback.kernels.mapping import Position
from pullback.kernels.operand import Operand
from pullback.kernels.planning import PlanBuilder
from pullback.kernels.reduction import sum_into
from pullback.kernels.sampling.bins_cpu import (
    LONGEST_SEGMENT,
    Lists,
    read_piece,
    sort_points,
    whole_vectors,
)
from pullback.kernels.sampling.points import (
    KernelPoints,
    PlannedPoints,
    Spill,
    footprint_of,
    has_channel_vectors,
    load_point,
)
from pullback.kernels.sampling.taps import Footprint, Rule
from pullback.kernels.sampling.tiles import (
    Tiles,
    Tiling,
    choose_tiling,
    source_bucket,
    sources,
    tap_places,
)
from pullback.lang import Buffer, Builder, Value
from pullback.rounding import ceil_div, next_power_of_two, round_up

_TILE_SUMS = 1 << 15
_MOST_SUMS = _TILE_SUMS * 3 // 2
"""With the margins, in which the taps land that a tile does not own."""
_MOST_OVERRUN = 128
"""A vector of pixels may be read past the last one."""
_ROW_PADDING = 2
_TASKS = 48
"""Enough to keep many cores busy. It is fixed, since the order of the sums follows from it."""
_LEAST_SEGMENT = 1 << 12
_FEW_POINTS = 256
_PREFETCH_PIECES = 10
_MOST_HELD = 8
"""Registers for the sums of points that share their taps."""


class _Shape(NamedTuple):
    lanes: int
    """Points located at once."""
    group: int
    """Channels in a task. Their sums for a pixel form one vector."""
    channel_vectors: bool
    has_tail: bool


def splat(p: PlanBuilder, points: PlannedPoints, dout: Operand, dinput: Operand) -> None:
    (samples, channels, *sizes), count = dinput.shape, math.prod(dout.shape[2:])
    vectors = has_channel_vectors(dinput) and dout.strides[0] == 1
    group = min(next_power_of_two(channels), 32 if vectors else 8)
    lanes = p.target.lanes(points.rule.dtype)
    shape = _Shape(lanes if dout.shape[-1] >= lanes else 1, group, vectors, channels % group != 0)
    groups = ceil_div(channels, group)
    tiling, pitches = _tiles(points.rule, tuple(sizes), group, ceil_div(_TASKS, samples * groups))
    segments = min(ceil_div(_TASKS, samples), ceil_div(count, _LEAST_SEGMENT))
    segment = min(round_up(ceil_div(count, segments), lanes), LONGEST_SEGMENT)
    # Many points on few tiles are summed in parts, which take less memory than dout does.
    owners = samples * groups * tiling.tiles
    parts = max(min(_TASKS // owners, segments, count // (8 * math.prod(sizes))), 1)
    lists = None
    if parts > 1 or (tiling.tiles > 1 and count > _FEW_POINTS):
        lists = sort_points(p, points, tiling, segment, shape.lanes)
    out = whole = dinput.expand((1, *dinput.shape))
    if parts > 1:
        out = p.empty((parts, *dinput.shape), float64, (0, *(axis + 1 for axis in dinput.order)))
    tasks = scalars((parts, samples, groups, *tiling.counts))
    arguments = (points, dout, out, tiling.argument, scalars(pitches), lists, tasks, shape)
    p.launch(_splat_tile, parts * owners, *arguments, name="splat")
    if parts > 1:
        sum_into(p, out, whole)


def _tiles(rule: Rule, sizes: Shape, group: int, wanted: int) -> tuple[Tiling, Shape]:
    """The tiling; and the size of a tile's sums and then their strides, in pixels.

    Neighbouring rows share the margin between them. Padding keeps them apart in the cache's sets.
    """
    most = _TILE_SUMS // group
    while True:
        tiling = choose_tiling(sizes, range(most // 8, most + 1), wanted, stretch=4)
        pitches = [1]
        for side in map(min, tiling.sides[::-1], sizes[::-1]):
            length = (side + _margin(rule)) * pitches[0]
            pitches.insert(0, length + _ROW_PADDING * (length * group % 64 == 0))
        pitches[0] += _margin(rule) * sum(pitches[1:])
        if pitches[0] * group <= _MOST_SUMS:
            return tiling, tuple(pitches[:-1])
        most //= 2


def _margin(rule: Rule) -> int:
    return max(rule.width - 1, 1)


def _splat_tile(
    k: Builder,
    points: KernelPoints,
    dout: TensorRef,
    out: TensorRef,
    tiles: Tiles[Value],
    pitches: Sequence[Value],
    lists: Lists[TensorRef, Value] | None,
    tasks: Sequence[Value],
    shape: _Shape,
) -> None:
    """Locates a vector of points, and then adds their taps lane by lane, all channels at once."""
    part, sample, group_number, *tile = lang.unravel(k.group, tasks)
    group, channel = shape.group, group_number * shape.group
    size, strides = pitches[0], (*pitches[1:], lang.constant(1, k.index))
    step = max(group, k.target.lanes(float64))
    whole = k.local(float64, _MOST_SUMS + _MOST_OVERRUN)
    for index in k.range(0, size * group, step):
        whole.store(index, lang.constant(0, float64, step))
    sums = whole.at(sum(strides) * (_margin(points.rule) * group))

    def add(point: Sequence[Sequence[Value]], lanes: _Lanes) -> None:
        footprint, spill = footprint_of(k, points, point), Spill(k)
        weights = [spill.park(weight.to(float64)) for weight in footprint.weights()]
        places, touches = _cells(footprint, tiles, tile, strides, is_listed=lists is not None)
        cells = [(spill.park(place * group), step * group) for place, step in places]
        adder = _Adder(k, sums, dout, channel, shape, spill, weights, cells)
        adder.add(lanes, None if touches is None else spill.park(touches.to(int32)))

    def add_span(row: Sequence[Value], start: Value, end: Value) -> None:
        for at, first, last in whole_vectors(k, points, row, start, end, shape.lanes):
            origin = dout.offset((0, *at.coordinates))
            add(load_point(points, at), _Lanes(first, last, origin, None))

    if lists is None:
        *outer, width = dout.shape[2:]
        for row in k.range(math.prod(outer)):
            add_span((sample, *lang.unravel(row, outer)), lang.constant(0, k.index), width)
    else:
        singles = _Singles(k, points, dout, shape.lanes, add)
        bins = _own_bins(k, points, tiles, lists, (part, tasks[0]), sample, tile)
        for segment, low, high in bins:
            for place in k.range(low, high):
                ahead = lang.minimum(place + _PREFETCH_PIECES, high - 1)
                coming, _ = read_piece(lists, dout.shape[2:], sample, segment, ahead)
                _prefetch(points.grid.tensor, dout, coming, channel, shape)
                point, length = read_piece(lists, dout.shape[2:], sample, segment, place)
                with k.when(length == 1):
                    singles.push(Position(tuple(point), 1, None))
                with k.otherwise():
                    add_span(point[:-1], point[-1], point[-1] + length)
                singles.flush(is_last=place == high - 1)
    _write_tile(k, sums, out, (part, sample, channel), tiles, tile, strides, shape)


def _prefetch(
    grid: TensorRef, dout: TensorRef, point: Sequence[Value], channel: Value, shape: _Shape
) -> None:
    grid.buffer.prefetch(grid.offset((0, *point)))
    for j in range(0, shape.group, 16 if shape.channel_vectors else 1):
        dout.buffer.prefetch(dout.offset((channel + j, *point)))


def _cells(
    footprint: Footprint,
    tiles: Tiles[Value],
    tile: Sequence[Value],
    strides: Sequence[Value],
    *,
    is_listed: bool,
) -> tuple[list[tuple[Value, lang.Term]], Value | None]:
    """Each tap's pixel among the sums, as a vector plus a scalar; and which points to add.

    A point that is listed for the tile touches it, so its taps stop within the margins.
    """
    rule, axes, touches = footprint.rule, [], [~footprint.lost]
    for axis, shift, at, stride in zip(footprint.axes, tiles.shifts, tile, strides, strict=True):
        start = (at << shift).to(rule.index)
        places = tap_places(axis, start)
        side = lang.minimum((1 << shift).to(rule.index), axis.size - start)
        if rule.drops_taps:
            touches.append(lang.is_inside(places[-1], side + (rule.width - 1)))
        else:
            places = [lang.where(lang.is_inside(place, side), place, -1) for place in places]
        axes.append([place * stride.to(rule.index) for place in places])
    taps = [sum(tap[1:], tap[0]) for tap in itertools.product(*axes)]
    cells: list[tuple[Value, lang.Term]] = [(tap, 0) for tap in taps]
    if rule.drops_taps:
        cells = [(taps[0], step) for step in footprint.steps(strides)]
    return cells, None if is_listed else lang.all_of(touches)


class _Lanes(NamedTuple):
    """The lanes to add of a vector of points, and where their dout lies."""

    first: Value
    end: Value
    origin: Value
    offsets: Buffer | None
    """From `origin`, unless the points are neighbours in a row."""


class _Singles:
    """Collects points that come one at a time, as on a random grid, to locate them as a vector."""

    def __init__(
        self,
        k: Builder,
        points: KernelPoints,
        dout: TensorRef,
        lanes: int,
        add: Callable[[Sequence[Sequence[Value]], _Lanes], None],
    ) -> None:
        self._k, self._points, self._dout, self._lanes, self._add = k, points, dout, lanes, add
        self._count, self._offsets = k.variable(0, k.index), k.local(k.index, lanes)
        rule, rank = points.rule, len(points.sizes)
        vectors = 1 + (0 if points.directions is None else points.directions.components // rank)
        dtypes = [rule.index, *[rule.dtype] * vectors]
        self._arrays = [[k.local(dtype, lanes) for _ in range(rank)] for dtype in dtypes]
        for array in itertools.chain(*self._arrays):
            array.store(0, lang.constant(0, array.dtype, lanes))

    def push(self, at: Position) -> None:
        lane, values = self._count.value, itertools.chain(*load_point(self._points, at))
        for array, value in zip(itertools.chain(*self._arrays), values, strict=True):
            array[lane] = value
        self._offsets[lane], self._count.value = self._dout.offset((0, *at.coordinates)), lane + 1

    def flush(self, *, is_last: Value) -> None:
        """Adds them, if they fill a vector or no more are coming."""
        k, count = self._k, self._count.value
        with k.when((count == self._lanes) | (is_last & (count > 0))):
            point = [[array.load(0, self._lanes) for array in arrays] for arrays in self._arrays]
            zero = self._count.value = lang.constant(0, k.index)
            self._add(point, _Lanes(zero, count, zero, self._offsets))


class _Adder(NamedTuple):
    """Adds the taps of a vector of points. A tap's cell is a parked vector's lane plus a scalar."""

    k: Builder
    sums: Buffer
    dout: TensorRef
    channel: Value
    shape: _Shape
    spill: Spill
    weights: Sequence[Value]
    cells: Sequence[tuple[Value, lang.Term]]

    def add(self, lanes: _Lanes, touches: Value | None) -> None:
        k, (cell, *others) = self.k, dict(self.cells)
        registers = len(self.cells) * ceil_div(self.shape.group, k.target.lanes(float64))
        if others or touches is not None or lanes.offsets or registers > _MOST_HELD:
            self._add_each(lanes, touches)
            return
        with k.when(lang.all_lanes(cell == cell[0])):
            self._add_together(lanes)
        with k.otherwise():
            self._add_each(lanes, None)

    def _add_each(self, lanes: _Lanes, touches: Value | None) -> None:
        k, sums, group = self.k, self.sums, self.shape.group
        for lane, values in self._douts(lanes):
            with nullcontext() if touches is None else k.when(self.spill.lane(touches, lane) != 0):
                for index, weight in zip(self._indices(lane), self.weights, strict=True):
                    factor = self.spill.lane(weight, lane)
                    sums.store(index, lang.fma(factor, values, sums.load(index, group)))

    def _add_together(self, lanes: _Lanes) -> None:
        """Points that share their taps, as under a zoom, would wait for each other's stores."""
        group = self.shape.group
        totals = [self.k.variable(0, float64, group) for _ in self.weights]
        for lane, values in self._douts(lanes):
            for total, weight in zip(totals, self.weights, strict=True):
                total.value = lang.fma(self.spill.lane(weight, lane), values, total.value)
        for index, total in zip(self._indices(0), totals, strict=True):
            self.sums.store(index, self.sums.load(index, group) + total.value)

    def _indices(self, lane: lang.Term) -> list[Value]:
        starts = {x: self.spill.lane(x, lane).to(self.k.index) for x in dict(self.cells)}
        return [starts[cell] + offset for cell, offset in self.cells]

    def _douts(self, lanes: _Lanes) -> Iterator[tuple[Value, Value]]:
        """Each lane, with its dout. Channels past the last hold anything, and are never written."""
        dout, shape = self.dout, self.shape
        mask = _channel_mask(dout.shape[0], self.channel, shape)
        channels = (lang.minimum(self.channel + j, dout.shape[0] - 1) for j in range(shape.group))
        bases = [dout.offset((c,)) + lanes.origin for c in channels]
        for lane in self.k.range(lanes.first, lanes.end):
            step = lane * dout.strides[-1] if lanes.offsets is None else lanes.offsets[lane]
            if shape.channel_vectors:
                yield lane, dout.buffer.load(bases[0] + step, shape.group, mask).to(float64)
            else:
                yield lane, lang.pack([dout.buffer[base + step] for base in bases]).to(float64)


def _own_bins(
    k: Builder,
    points: KernelPoints,
    tiles: Tiles[Value],
    lists: Lists[TensorRef, Value],
    part: tuple[Value, Value],
    sample: Value,
    tile: Sequence[Value],
) -> Iterator[tuple[Value, Value, Value]]:
    """Each segment of one of several parts, with the span of each of the tile's buckets in it."""
    buckets, count = k.local(k.index, sources(points.rule, len(tile))), k.variable(0, k.index)
    for number in k.range(buckets.memory.size):
        buckets[count.value], exists = source_bucket(points.rule, tiles, tile, number)
        count.value += exists.to(k.index)
    for segment in k.range(part[0], lists.ends.shape[1], part[1]):
        for number in k.range(count.value):
            yield segment, *span(lists.ends, (sample, segment), buckets[number])


def _channel_mask(count: Value, channel: Value, shape: _Shape) -> Value | None:
    left = lang.minimum(count - channel, shape.group)
    return lang.first_lanes(shape.group, left) if shape.has_tail else None


def _write_tile(
    k: Builder,
    sums: Buffer,
    out: TensorRef,
    plane: tuple[Value, Value, Value],
    tiles: Tiles[Value],
    tile: Sequence[Value],
    strides: Sequence[lang.Term],
    shape: _Shape,
) -> None:
    (*outer, channel), group, dtype = plane, shape.group, widened(out.dtype)
    origin = [at << shift for at, shift in zip(tile, tiles.shifts, strict=True)]
    *heights, width = (
        lang.minimum(1 << shift, size - start)
        for shift, size, start in zip(tiles.shifts, out.shape[3:], origin, strict=True)
    )
    lanes = k.target.lanes(dtype)

    def write_vectors(row: Sequence[Value], cell: Value, x: Value, mask: Value | None) -> None:
        block = sums.load((cell + x) * group, lanes * group).to(dtype)
        for j in range(group):
            with k.when(channel + j < out.shape[2]):
                line = lang.shuffle(block, block, range(j, block.lanes, group))
                out.store((*outer, channel + j, *row, origin[-1] + x), line, mask)

    for number in k.range(math.prod(heights)):
        local = lang.unravel(number, heights)
        row = [start + i for start, i in zip(origin, local, strict=False)]
        cell = lang.lift(sum(i * pitch for i, pitch in zip(local, strides, strict=False)), k.index)
        if shape.channel_vectors:
            for x in k.range(width):
                values = sums.load((cell + x) * group, group)
                mask = _channel_mask(out.shape[2], channel, shape)
                out.buffer.store(out.offset((*plane, *row, origin[-1] + x)), values, mask)
            continue
        # The last vector overlaps the one before it, since some CPUs are slow at masked stores.
        with k.when(width >= lanes):
            for x in k.range(0, width, lanes):
                write_vectors(row, cell, lang.minimum(x, width - lanes), None)
        with k.otherwise():
            write_vectors(row, cell, lang.constant(0, k.index), lang.first_lanes(lanes, width))
