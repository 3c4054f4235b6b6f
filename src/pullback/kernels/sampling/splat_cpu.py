"""Splatting on a CPU: each task owns a tile of the image, and sums it in float64."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pullback import lang
from pullback.dtypes import float64, int32, widened
from pullback.kernels.arguments import Scalar, TensorRef, scalars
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
    has_channel_vectors,
    load_footprint,
)
from pullback.kernels.sampling.tiles import (
    Tiles,
    Tiling,
    choose_tiling,
    is_within,
    source_bucket,
    sources,
    taps_in_tile,
)
from pullback.lang import Buffer, Builder, Value
from pullback.rounding import ceil_div, next_power_of_two, round_up

_TILE_SUMS = 1 << 15
_ROW_PADDING = 2
_SPARE_PIXELS = 8
"""Taps that a tile does not own land here. They are several, so as not to wait for each other."""
_TASKS = 48
"""Enough to keep many cores busy. It is fixed, since the order of the sums follows from it."""
_LEAST_SEGMENT = 1 << 12
_FEW_POINTS = 256
_PREFETCH_PIECES = 6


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
    pixels = range(_TILE_SUMS // 8 // group, _TILE_SUMS // group + 1)
    tiling = choose_tiling(tuple(sizes), pixels, ceil_div(_TASKS, samples * groups), stretch=4)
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
    arguments = (points, dout, out, tiling.argument, _pitches(tiling, sizes), lists, tasks, shape)
    p.launch(_splat_tile, parts * owners, *arguments, name="splat")
    if parts > 1:
        sum_into(p, out, whole)


def _pitches(tiling: Tiling, sizes: Sequence[int]) -> tuple[Scalar, ...]:
    """A tile's size and strides, in pixels. Padding keeps its rows apart in the cache's sets."""
    pitches = [1]
    for side in map(min, tiling.sides[::-1], sizes[::-1]):
        pitches.insert(0, side * pitches[0] + (_ROW_PADDING if side * pitches[0] >= 32 else 0))
    return scalars(pitches[:-1])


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
    spare, strides = pitches[0], (*pitches[1:], lang.constant(1, k.index))
    sums = k.local(float64, _TILE_SUMS * 5 // 4)
    step = max(group, k.target.lanes(float64))
    for index in k.range(0, (spare + _SPARE_PIXELS) * group, step):
        sums.store(index, lang.constant(0, float64, step))
    firsts = zip(tile, tiles.shifts, strides, strict=True)
    origin = lang.lift(
        sum([(at << shift) * pitch for at, shift, pitch in firsts]), points.rule.index
    )
    if lists is None:
        spans = _whole_rows(k, dout, sample)
    else:
        spans = _own_pieces(
            k, points, dout, tiles, lists, (part, tasks[0]), (sample, channel), tile, shape
        )

    def add(at: Position, first: Value, end: Value) -> None:
        footprint, spill = load_footprint(k, points, at), Spill(k)
        weights = [spill.park(weight.to(float64)) for weight in footprint.weights()]
        lanes, lane = _Lanes(at, first, end, spill, weights), lang.iota(at.lanes)
        others = (lane < first.to(int32)) | (lane >= end.to(int32))
        with k.when(lang.all_lanes(is_within(footprint, tiles, tile) | others)):
            corner = spill.park((footprint.corner(strides) - origin) * group)
            cells = [(corner, step * group) for step in footprint.steps(strides)]
            _add_lanes(k, sums, dout, channel, lanes, cells, shape)
        with k.otherwise():
            own = (
                lang.where(owned, i, (spare + tap % _SPARE_PIXELS).to(i.dtype)) * group
                for tap, (i, owned) in enumerate(taps_in_tile(footprint, tiles, tile, strides))
            )
            _add_lanes(k, sums, dout, channel, lanes, [(spill.park(i), 0) for i in own], shape)

    for row, start, end in spans:
        with k.when(end - start == 1):  # As on a random grid, where vectors would be wasted.
            add(Position((*row, start), 1, None), *(lang.constant(i, k.index) for i in (0, 1)))
        with k.otherwise():
            for vector in whole_vectors(k, points, row, start, end, shape.lanes):
                add(*vector)
    _write_tile(k, sums, out, (part, sample, channel), tiles, tile, strides, shape)


class _Lanes(NamedTuple):
    """A vector of points, with the range of lanes to add and each tap's weight."""

    at: Position
    first: Value
    end: Value
    spill: Spill
    weights: Sequence[Value]


def _add_lanes(
    k: Builder,
    sums: Buffer,
    dout: TensorRef,
    channel: Value,
    lanes: _Lanes,
    cells: Sequence[tuple[Value, lang.Term]],
    shape: _Shape,
) -> None:
    """A tap's cell is the sum of a parked vector's lane and a scalar."""
    # Channels past the last hold anything, and their sums are never written.
    count, mask = dout.shape[0], _channel_mask(dout.shape[0], channel, shape)
    channels = [lang.minimum(channel + j, count - 1) for j in range(shape.group)]
    bases = [dout.offset((c, *lanes.at.coordinates)) for c in channels]
    for lane in k.range(lanes.first, lanes.end):
        step = lane * dout.strides[-1]
        if shape.channel_vectors:
            values = dout.buffer.load(bases[0] + step, shape.group, mask).to(float64)
        else:
            values = lang.pack([dout.buffer[base + step] for base in bases]).to(float64)
        starts = {cell: lanes.spill.lane(cell, lane).to(k.index) for cell in dict(cells)}
        for (cell, offset), weight in zip(cells, lanes.weights, strict=True):
            index, factor = starts[cell] + offset, lanes.spill.lane(weight, lane)
            sums.store(index, lang.fma(factor, values, sums.load(index, shape.group)))


Span = tuple[Sequence[Value], Value, Value]
"""The coordinates of a row of points, and a range of columns."""


def _whole_rows(k: Builder, dout: TensorRef, sample: Value) -> Iterator[Span]:
    *outer, width = dout.shape[2:]
    for row in k.range(math.prod(outer)):
        yield (sample, *lang.unravel(row, outer)), lang.constant(0, k.index), width


def _own_pieces(
    k: Builder,
    points: KernelPoints,
    dout: TensorRef,
    tiles: Tiles[Value],
    lists: Lists[TensorRef, Value],
    part: tuple[Value, Value],
    plane: tuple[Value, Value],
    tile: Sequence[Value],
    shape: _Shape,
) -> Iterator[Span]:
    (sample, channel), grid, axes = plane, points.grid.tensor, dout.shape[2:]
    buckets, count = k.local(k.index, sources(points.rule, len(tile))), k.variable(0, k.index)
    for number in k.range(buckets.memory.size):
        buckets[count.value], exists = source_bucket(points.rule, tiles, tile, number)
        count.value += exists.to(k.index)
    for segment in k.range(part[0], lists.ends.shape[1], part[1]):
        for number in k.range(count.value):
            low, high = (lists.ends.load((sample, segment, buckets[number] + i)) for i in (0, 1))
            for place in k.range(low, high):
                ahead, _ = read_piece(
                    lists, axes, sample, segment, lang.minimum(place + _PREFETCH_PIECES, high - 1)
                )
                grid.buffer.prefetch(grid.offset((0, *ahead)))
                for j in range(0, shape.group, 16 if shape.channel_vectors else 1):
                    dout.buffer.prefetch(dout.offset((channel + j, *ahead)))
                (*row, start), length = read_piece(lists, axes, sample, segment, place)
                yield row, start, start + length


def _channel_mask(count: Value, channel: Value, shape: _Shape) -> Value | None:
    left = lang.minimum(count - channel, shape.group).to(int32)
    return lang.iota(shape.group) < left if shape.has_tail else None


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
        whole = width // lanes * lanes
        for x in k.range(0, whole, lanes):
            write_vectors(row, cell, x, None)
        with k.when(whole < width):
            write_vectors(row, cell, whole, lang.iota(lanes) < (width - whole).to(int32))
