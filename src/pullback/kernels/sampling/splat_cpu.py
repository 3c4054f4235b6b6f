"""Splatting on a CPU: each task owns a tile of the image, and sums it in float64."""

import math
from collections.abc import Iterator, Sequence

from pullback import lang
from pullback.dtypes import float64, widened
from pullback.graph import Shape
from pullback.kernels.common.counting_sort import span
from pullback.kernels.common.mapping import Position
from pullback.kernels.reduction import sum_into
from pullback.kernels.sampling.adding_cpu import Form, OwnTile, Singles, channel_mask
from pullback.kernels.sampling.bins_cpu import (
    LONGEST_SEGMENT,
    Lists,
    read_piece,
    sort_points,
)
from pullback.kernels.sampling.pixels import Gradients, gradients, write_pixels
from pullback.kernels.sampling.points import (
    Field,
    KernelPoints,
    PlannedPoints,
    has_channel_vectors,
)
from pullback.kernels.sampling.taps import Rule
from pullback.kernels.sampling.tiles import (
    Tiles,
    Tiling,
    choose_tiling,
    source_bucket,
    sources,
)
from pullback.lang import Buffer, Builder, Value
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, next_power_of_two, round_up

_TILE_SUMS = 1 << 15
"""256 KiB of float64, which stay in a core's own cache."""
_MOST_SUMS = _TILE_SUMS * 3 // 2
"""With the margins, in which the taps land that a tile does not own."""
_FEW_SUMS = 1 << 13
"""A task touches each page of its stack as it starts, which can take as long as a small tile."""
_MOST_OVERRUN = 128
"""A vector of pixels may be read past the last one."""
_ROW_PADDING = 2
"""Pixels."""
_TASKS = 48
"""Enough to keep many cores busy. It is fixed, since the order of the sums follows from it."""
_LEAST_SEGMENT = 1 << 12
"""Points that are worth a task of the sort."""
_FEW_POINTS = 256
"""So few are not sorted: every tile looks at them all."""
_PREFETCH_PIECES = 10
"""How far ahead in a bin."""


def splat(
    p: PlanBuilder, points: PlannedPoints, dout: Operand, out: Gradients[Operand, Scalar]
) -> None:
    dinput = out.dinput.move_axis(0, 1)
    (samples, channels, *sizes), count = dinput.shape, math.prod(dout.shape[2:])
    vectors = has_channel_vectors(dinput) and dout.strides[0] == 1
    group = min(next_power_of_two(channels), 32 if vectors else 8)
    lanes = p.target.lanes(points.rule.dtype)
    form = Form(lanes if dout.shape[-1] >= lanes else 1, group, vectors, channels % group != 0)
    groups = ceil_div(channels, group)
    tiling, pitches = _tiles(points.rule, tuple(sizes), group, ceil_div(_TASKS, samples * groups))
    segments = min(ceil_div(_TASKS, samples), ceil_div(count, _LEAST_SEGMENT))
    segment = min(round_up(ceil_div(count, segments), lanes), LONGEST_SEGMENT)
    # Many points on few tiles are summed in parts, which take less memory than dout does.
    owners = samples * groups * tiling.tiles
    parts = max(min(_TASKS // owners, segments, count // (8 * math.prod(sizes))), 1)
    lists = None
    if parts > 1 or (tiling.tiles > 1 and count > _FEW_POINTS):
        lists = sort_points(p, points, tiling, segment, form.lanes)
    if parts > 1:
        partial = p.empty((parts * samples, *dinput.shape[1:]), float64, dinput.order)
        out = gradients(partial, None)
    tasks = scalars((parts, samples, groups, *tiling.counts))
    room = _FEW_SUMS if samples > _TASKS and pitches[0] * group <= _FEW_SUMS else _MOST_SUMS
    arguments = (points, dout, out, tiling.argument, scalars(pitches), lists, tasks, form, room)
    p.launch(_splat_tile, parts * owners, *arguments, name="splat")
    if parts > 1:
        sum_into(p, partial.split(0, parts), dinput.expand((1, *dinput.shape)))


def _tiles(rule: Rule, sizes: Shape, group: int, wanted: int) -> tuple[Tiling, Shape]:
    """The tiling; and the size of a tile's sums and then their strides, in pixels.

    Neighbouring rows share the margin between them. Padding keeps them apart in the cache's sets.
    """
    most = _TILE_SUMS // group
    while True:
        tiling = choose_tiling(sizes, range(most // 8, most + 1), wanted, stretch=16)
        pitches = [1]
        for side in map(min, tiling.sides[::-1], sizes[::-1]):
            length = (side + rule.margin) * pitches[0]
            pitches.insert(0, length + _ROW_PADDING * (length * group % 64 == 0))
        pitches[0] += rule.margin * sum(pitches[1:])
        if pitches[0] * group <= _MOST_SUMS:
            return tiling, tuple(pitches[:-1])
        most //= 2


def _splat_tile(
    k: Builder,
    points: KernelPoints,
    dout: TensorRef,
    out: Gradients[TensorRef, Value],
    tiles: Tiles[Value],
    pitches: Sequence[Value],
    lists: Lists[TensorRef, Value] | None,
    tasks: Sequence[Value],
    form: Form,
    room: int,
) -> None:
    """A task clears one tile's sums for a group of channels, adds its points, and writes it out."""
    part, sample, group_number, *tile = lang.unravel(k.group, tasks)
    group, channel = form.group, group_number * form.group
    size, strides = pitches[0], (*pitches[1:], lang.constant(1, k.index))
    step = max(group, k.target.lanes(float64))
    whole = k.local(float64, room + _MOST_OVERRUN)
    for index in k.range(0, size * group, step):
        whole.store(index, lang.constant(0, float64, step))
    sums = whole.at(sum(strides) * (points.rule.margin * group))
    own = OwnTile(k, points, dout, channel, form, sums, tiles, tile, strides, lists is not None)
    if lists is None:
        *outer, width = dout.shape[2:]
        for row in k.range(math.prod(outer)):
            own.add_span((sample, *lang.unravel(row, outer)), lang.constant(0, k.index), width)
    else:
        bins = _own_bins(k, points, tiles, lists, (part, tasks[0]), sample, tile)
        _add_listed(own, lists, sample, bins)
    _write_tile(k, sums, out, (part * tasks[1] + sample, channel), tiles, tile, strides, form)


def _add_listed(
    own: OwnTile,
    lists: Lists[TensorRef, Value],
    sample: Value,
    bins: Iterator[tuple[Value, Value, Value]],
) -> None:
    """Adds the pieces in these bins, and meanwhile asks for the points of later ones."""
    k, axes = own.k, own.dout.shape[2:]
    singles = Singles(k, own.points, own.dout, own.form.lanes, own.add)
    for segment, low, high in bins:
        for place in k.range(low, high):
            ahead = lang.minimum(place + _PREFETCH_PIECES, high - 1)
            coming, _ = read_piece(lists, axes, sample, segment, ahead)
            _prefetch(own.points.grid, own.dout, coming, own.channel, own.form)
            point, length = read_piece(lists, axes, sample, segment, place)
            with k.when(length == 1):
                singles.push(Position(tuple(point), 1, None))
            with k.otherwise():
                own.add_span(point[:-1], point[-1], point[-1] + length)
            singles.flush(is_last=place == high - 1)


def _prefetch(
    grid: Field[TensorRef], dout: TensorRef, point: Sequence[Value], channel: Value, form: Form
) -> None:
    for c in range(1 if grid.interleaved else grid.components):
        grid.tensor.buffer.prefetch(grid.tensor.offset((c, *point)))
    for j in range(0, form.group, 16 if form.channel_vectors else 1):
        dout.buffer.prefetch(dout.offset((channel + j, *point)))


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


def _write_tile(
    k: Builder,
    sums: Buffer,
    out: Gradients[TensorRef, Value],
    plane: tuple[Value, Value],
    tiles: Tiles[Value],
    tile: Sequence[Value],
    strides: Sequence[lang.Term],
    form: Form,
) -> None:
    (sample, channel), group, dinput = plane, form.group, out.dinput
    dtype = widened(dinput.dtype)
    origin = [at << shift for at, shift in zip(tile, tiles.shifts, strict=True)]
    *heights, width = (
        lang.minimum(1 << shift, size - start)
        for shift, size, start in zip(tiles.shifts, dinput.shape[2:], origin, strict=True)
    )
    lanes = k.target.lanes(dtype)

    def write_vectors(row: Sequence[Value], cell: Value, x: Value, mask: Value | None) -> None:
        block = sums.load((cell + x) * group, lanes * group).to(dtype)
        lines = [lang.shuffle(block, block, range(j, block.lanes, group)) for j in range(group)]
        write_pixels(k, out, Position((sample, *row, origin[-1] + x), lanes, mask), channel, lines)

    for number in k.range(math.prod(heights)):
        local = lang.unravel(number, heights)
        row = [start + i for start, i in zip(origin, local, strict=False)]
        cell = lang.lift(sum(i * pitch for i, pitch in zip(local, strides, strict=False)), k.index)
        if form.channel_vectors:
            for x in k.range(width):
                values = sums.load((cell + x) * group, group)
                mask = channel_mask(dinput.shape[0], channel, form)
                start = dinput.offset((channel, sample, *row, origin[-1] + x))
                dinput.buffer.store(start, values, mask)
            continue
        # The last vector overlaps the one before it, since some CPUs are slow at masked stores.
        with k.when(width >= lanes):
            for x in k.range(0, width, lanes):
                write_vectors(row, cell, lang.minimum(x, width - lanes), None)
        with k.otherwise():
            write_vectors(row, cell, lang.constant(0, k.index), lang.first_lanes(lanes, width))
