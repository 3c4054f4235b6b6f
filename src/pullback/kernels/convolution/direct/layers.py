"""Direct correlation, for depthwise and thin layers. One body serves CPUs and GPUs."""

import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import gcd, prod
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import float32, int32, widened
from pullback.kernels.common.mapping import Position, launch_map
from pullback.kernels.convolution.direct.tiles import (
    LONGEST_TILE,
    Place,
    Source,
    Tile,
    arranged,
    choose_tile,
    lane_axis,
    launch_windows,
    source_coordinate,
    with_dense_axis,
)
from pullback.kernels.convolution.geometry import CHANNEL, GROUP, SPATIAL, Correlation, Window
from pullback.lang import Builder, Term, Value, Variable
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.rounding import ceil_div, even_share

_GPU_REGISTERS = 32
"""What a GPU thread spends on sums, weights and inputs."""
_RESIDENT_THREADS = 2048
"""What a multiprocessor can hold."""
_RUN_TILES = 128
"""The most that a CPU computes from one corner, whose offsets it then finds only once."""
_LONG_SUM, _STRETCH = 1024, 256
"""A chain of more additions loses too many digits. It is cut into stretches of about so many."""
_FEW_USES = 18
"""Of each element of the source."""
_WORTH_A_COPY = 32
"""With this many channels, and uses of each, it pays to make the channels adjacent."""
_QUAD = 4
"""The float32 in 128 bits, within which any CPU shifts a pair of vectors in one instruction."""


class _Block(NamedTuple):
    """What a thread computes beyond one tile."""

    channels: int
    folds: bool
    """Whether the lanes hold parts of one output."""
    weight_pitch: int | None
    """The stride of the weight's last taps, if it is known while building."""
    shifts: bool
    """Whether taps along the lanes get their inputs by shifting vectors."""
    stretch: Any = None
    """How many input channels are summed apart from the rest, if the sum is long."""


def correlate_directly(p: PlanBuilder, phases: Sequence[Correlation]) -> None:
    """Plans correlations that have one source.

    With many input channels and few output ones, a CPU puts its lanes across the former.
    """
    first = phases[0]
    lanes = gcd(first.in_channels, p.target.lanes(widened(first.out.dtype)))
    uses = sum(prod(phase.taps) for phase in phases) * first.out_channels
    is_deep = first.source.strides[CHANNEL] == 1 or min(first.in_channels, uses) >= _WORTH_A_COPY
    # Short vectors save a copy, but are slower for each use.
    is_rare = uses <= _FEW_USES * prod(window.stride for window in first.windows)
    least = 4 if is_rare else min(8, p.target.register_lanes(float32))
    folds = is_deep and lanes >= least and first.groups == 1 and not p.target.is_gpu
    source = with_dense_axis(p, first.source, CHANNEL if folds else lane_axis(first))
    for phase in phases:
        c = arranged(phase._replace(source=source))
        launch_correlation(p, _with_channels_as_groups(c, lanes) if folds else c, folds=folds)


def _with_channels_as_groups(c: Correlation, lanes: int) -> Correlation:
    """Deals the input channels out to `lanes` groups, all of which add to the same output."""
    source, weight, out = c.source.axes(), c.weight.axes(), c.out.axes()
    deep, step = c.in_channels // lanes, c.weight.strides[CHANNEL]
    source[GROUP], source[CHANNEL] = (lanes, 1), (deep, lanes)
    weight[0], weight[CHANNEL] = (lanes, step), (deep, lanes * step)
    out[GROUP] = (lanes, 0)
    return c._replace(
        source=c.source.with_axes(source),
        weight=c.weight.with_axes(weight),
        out=c.out.with_axes(out),
    )


def _choose_tile(p: PlanBuilder, c: Correlation, channels: int) -> Tile:
    target = p.target
    registers = _GPU_REGISTERS if target.is_gpu else target.vector_registers
    length = min(registers * 3 // 4 // channels, LONGEST_TILE)
    if (
        target.is_gpu
        and c.out.size < _RESIDENT_THREADS * length * channels * target.multiprocessors
    ):
        length = 2  # Too small to fill the GPU, so latency counts for more than reuse.
    tile = choose_tile(target, c, length, max((registers - 3) // channels - length, 1))
    if tile.length == 1 and not tile.across_groups and not target.is_gpu:
        return tile._replace(lanes=tile.lanes * (4 if channels == 1 else 2))
    return tile


def launch_correlation(p: PlanBuilder, c: Correlation, *, folds: bool = False) -> None:
    """`c` has been `arranged`."""
    channels = max(count for count in (1, 2, 3, 4) if c.out_channels % count == 0)
    if c.out_channels in (5, 7) and not p.target.is_gpu and p.target.vector_registers > 16:
        channels = c.out_channels  # One at a time, each would load the source again.
    tile = _choose_tile(p, c, channels)
    weight, bias = c.weight.move_axis(0, -1), c.bias and c.bias.move_axis(0, -1)
    is_row = tile.chunk == channels == 1 and c.taps[-1] > _QUAD and c.windows[-1][1:] == (1, 1)
    has_quads = widened(c.out.dtype) is float32 and tile.source_step == 1 and tile.lanes >= _QUAD
    block = _Block(channels, folds, None, is_row and has_quads and not tile.across_groups)
    if tile.across_groups and not p.target.is_gpu:
        weight, block = p.packed(weight), block._replace(weight_pitch=c.groups)
    if c.source.shape[CHANNEL] > 1 and c.in_channels * prod(c.taps) > _LONG_SUM:
        each = tile.chunk * (1 if tile.across_groups else c.taps[-1])
        block = block._replace(stretch=Scalar(ceil_div(_STRETCH, each)))
    counts = list(c.out.shape)
    counts[CHANNEL] //= channels
    counts[tile.slide_axis] = ceil_div(counts[tile.slide_axis], tile.length)
    tiles = ceil_div(counts.pop(tile.lane_axis), tile.lanes)
    run = 1 if p.target.is_gpu else even_share(tiles, _RUN_TILES)
    depth = 1 if c.source.shape[CHANNEL] == 1 else Scalar(c.in_channels)
    work = run * channels * tile.length * tile.lanes * (c.in_channels * prod(c.taps) + 8)
    form = (tile, block, Scalar(run * tile.lanes), depth, *launch_windows(tile, c))
    shape, cost = (*counts, ceil_div(tiles, run)), ceil_div(work, 16)
    launch_map(p, _correlate, shape, *form, c.source, weight, bias, c.out, lanes=1, cost=cost)


def _correlate(
    k: Builder,
    at: Position,
    tile: Tile,
    block: _Block,
    run: Value,
    depth: Term,
    windows: Sequence[Window],
    taps: Sequence[Any],
    x: TensorRef,
    weight: TensorRef,
    bias: TensorRef | None,
    out: TensorRef,
) -> None:
    """Keeps a tile of a few output channels in registers, and sweeps the taps over it.

    A GPU thread has one tile. A CPU has a run of them along the lanes, and a second copy of the
    sweep, without masks, for those that touch no edge. The weight is (out channel, in channel,
    taps, group), and the bias (out channel, group).
    """
    corner: list[Any] = list(at.coordinates[:-1])
    corner.insert(GROUP if tile.across_groups else len(corner), 0)
    corner[CHANNEL] *= block.channels
    corner[tile.slide_axis] *= tile.length
    sweep = _Sweep(k, tile, block, depth, windows, taps, (x, weight, out), bias, corner)
    if k.target.is_gpu:
        sweep.compute(at.coordinates[-1], at_edge=True)
        return
    first = at.coordinates[-1] * run
    for column in k.range(first, lang.minimum(first + run, out.shape[tile.lane_axis]), tile.lanes):
        with k.when(sweep.is_interior(column)):
            sweep.compute(column, at_edge=False)
        with k.otherwise():
            sweep.compute(column, at_edge=True)


class _Sweep:
    """The loops over taps for the tiles along the lane axis from `corner`."""

    def __init__(
        self,
        k: Builder,
        tile: Tile,
        block: _Block,
        depth: Term,
        windows: Sequence[Window],
        taps: Sequence[Any],
        tensors: tuple[TensorRef, TensorRef, TensorRef],
        bias: TensorRef | None,
        corner: Sequence[Any],
    ) -> None:
        self.k, self.tile, self.block, self.depth = k, tile, block, depth
        self.windows, self.taps, self.bias, self.corner = windows, taps, bias, corner
        self.x, self.weight, self.out = x, weight, out = tensors
        self.source = Source(k, tile, x, windows)
        spatial = [source_coordinate(*at, 0) for at in zip(windows, corner[SPATIAL:], strict=True)]
        self.first: list[Any] = [corner[0], corner[GROUP], 0, *spatial]
        self.source_start, self.out_start = x.offset(self.first), out.offset(corner)
        self.weight_start = weight.offset([corner[CHANNEL], *[0] * (len(taps) + 1), corner[GROUP]])
        self.source_steps = [
            w.dilation * s for w, s in zip(windows, x.strides[SPATIAL:], strict=True)
        ]
        self.weight_steps = [*weight.strides[2:-2], block.weight_pitch or weight.strides[-2]]
        self.last_tap = sum((n - 1) * step for n, step in zip(taps, self.source_steps, strict=True))
        self.rows_left: Value = out.shape[tile.slide_axis] - corner[tile.slide_axis]
        self.lane_reach = (taps[-1] - 1) * windows[-1].dilation

    def place(self, column: Value) -> Place:
        """What the first tap meets for the first output of the tile at `column`."""
        return Place(
            self.source_start + column * self.source.lane_step,
            self.first[self.tile.slide_axis],
            self.first[self.tile.lane_axis] + column * self.source.stride,
        )

    def is_interior(self, column: Value) -> Value:
        tile, window = self.tile, self.windows[self.tile.slide_axis]
        rows = window.reach(tile.length, self.taps[tile.slide_axis])
        is_whole: Value = column + tile.lanes <= self.out.shape[tile.lane_axis]
        is_whole &= self.rows_left >= tile.length
        return is_whole & self.source.holds(self.place(column), rows, self.lane_reach)

    def compute(self, column: Value, *, at_edge: bool) -> None:
        k, tile, dtype = self.k, self.tile, widened(self.out.dtype)
        self.lanes_left = self.out.shape[tile.lane_axis] - column if at_edge else None
        self.mask = None if self.lanes_left is None else tile.mask(self.lanes_left)
        self.sums: list[list[Variable]] = [
            [k.variable(0.0, dtype, tile.lanes) for _ in range(tile.length)]
            for _ in range(self.block.channels)
        ]
        at, weights = self.place(column), self.weight_start
        if tile.across_groups:
            weights += column * self.weight.strides[-1]
            if not self.block.folds:
                self.prefetch(at, column)
        self.add_outer_taps(0, at, weights)
        self.store(column)

    def prefetch(self, at: Place, column: Value) -> None:
        """Asks for what is new to the next tile; no CPU foresees a walk across groups."""
        length, stride = self.tile.length, self.windows[-1].stride
        for output in range(length, 2 * length):
            last = at.offset + self.last_tap
            self.x.buffer.prefetch(last + self.source.pitch * (output * stride))
            self.out.buffer.prefetch(self.out_start + column + self.out.strides[-1] * output)

    def add_outer_taps(self, axis: int, at: Place, weights: Value) -> None:
        """Loops over the axes before the slide axis, and skips the taps that fall outside."""
        if axis == len(self.taps) + self.tile.slide_axis:
            self.add_slide_taps(at, weights)
            return
        for tap in self.k.repeat(self.taps[axis]):
            coordinate = self.first[SPATIAL + axis] + tap * self.windows[axis].dilation
            with self.k.when(lang.is_inside(coordinate, self.x.shape[SPATIAL + axis])):
                moved = at._replace(offset=at.offset + tap * self.source_steps[axis])
                self.add_outer_taps(axis + 1, moved, weights + tap * self.weight_steps[axis])

    def add_slide_taps(self, at: Place, weights: Value) -> None:
        slide, chunk = self.tile.slide_axis, self.tile.chunk

        def visit(tap: Any, count: int) -> None:
            rows = tap * self.windows[slide].dilation
            moved = Place(at.offset + rows * self.source.pitch, at.row + rows, at.column)
            self.add_channels(moved, weights + tap * self.weight_steps[slide], count)

        whole, rest = divmod(self.taps[slide], chunk)
        for number in self.k.repeat(whole):
            visit(number * chunk, chunk)
        if rest:
            visit(whole * chunk, rest)

    def add_channels(self, at: Place, weights: Value, count: int) -> None:
        for channel in self.channels():
            moved = at._replace(offset=at.offset + channel * self.x.strides[CHANNEL])
            add = self.add_chunk if self.tile.across_groups else self.add_lane_taps
            add(moved, weights + channel * self.weight.strides[1], count)

    def channels(self) -> Iterator[Any]:
        """The loop over input channels. Each stretch starts from 0, and then joins the rest."""
        k, stretch = self.k, self.block.stretch
        if stretch is None:
            yield from k.repeat(self.depth)
            return
        for first in k.range(0, self.depth, stretch):
            earlier = [(total, total.value) for line in self.sums for total in line]
            for total, _ in earlier:
                total.value = 0.0
            yield from k.range(first, lang.minimum(first + stretch, self.depth))
            for total, value in earlier:
                total.value += value

    def add_lane_taps(self, at: Place, weights: Value, count: int) -> None:
        def visit(tap: Any) -> None:
            column = at.column + tap * self.windows[-1].dilation
            moved = Place(at.offset + tap * self.source_steps[-1], at.row, column)
            self.add_chunk(moved, weights + tap * self.weight_steps[-1], count)

        if not self.block.shifts or self.lanes_left is not None:
            for tap in self.k.repeat(self.taps[-1]):
                visit(tap)
            return
        in_quads = (self.taps[-1] - 1) // _QUAD * _QUAD
        for tap in self.k.range(0, in_quads, _QUAD):
            self.add_quad(at.offset + tap, weights + tap * self.weight_steps[-1])
        for tap in self.k.range(in_quads, self.taps[-1]):
            visit(tap)

    def add_quad(self, start: Value, weights: Value) -> None:
        """Four taps along the lanes from two loads: unaligned loads are slower than shifts."""
        lanes, rows = self.tile.lanes, self.windows[-2].stride
        held = [self.weight.buffer[weights + self.weight_steps[-1] * tap] for tap in range(_QUAD)]
        for output, total in enumerate(self.sums[0]):
            offset = start + self.source.pitch * (output * rows)
            # Only integers have an instruction that shifts by any amount.
            near, far = (
                self.x.buffer.load(offset + shift, lanes).bitcast(int32) for shift in (0, _QUAD)
            )
            for tap, factor in enumerate(held):
                shifted = lang.shuffle(near, far, _shift_picks(lanes, tap)).bitcast(float32)
                total.value = lang.fma(shifted, factor, total.value)

    def add_chunk(self, at: Place, weights: Value, count: int) -> None:
        """Narrow groups load a line of inputs once, and take each of their channels from it."""
        read = functools.cache(self.source.line(at, self.lanes_left))
        self.add_line(read, 0, weights, count)
        for member in range(1, self.tile.mixed):
            self.add_line(read, member, weights + self.weight.strides[1] * member, count)

    def add_line(
        self, read: Callable[[int], Value], member: int, weights: Value, count: int
    ) -> None:
        """Holds `count` weights for each channel, and streams past them each input they meet."""
        tile, window = self.tile, self.windows[self.tile.slide_axis]
        step = self.weight_steps[tile.slide_axis]
        lanes, mask = (tile.lanes, self.mask) if tile.across_groups else (1, None)
        starts = [weights + self.weight.strides[0] * m for m in range(self.block.channels)]
        held = [
            [self.weight.buffer.load(start + step * tap, lanes, mask) for start in starts]
            for tap in range(count)
        ]
        meetings = defaultdict(list)
        for output in range(tile.length):
            for tap in range(count):
                meetings[output * window.stride + tap * window.dilation].append((output, tap))
        for row in sorted(meetings):
            value = tile.member(read(row), member)
            for output, tap in meetings[row]:
                for line, factor in zip(self.sums, held[tap], strict=True):
                    line[output].value = lang.fma(value, factor, line[output].value)

    def results(self, column: Value) -> list[list[Value]]:
        """For each channel, each output with its bias."""
        has_vectors = self.tile.across_groups and not self.block.folds
        results = []
        for channel, line in enumerate(self.sums):
            values = [lang.fold_lanes(x.value) if self.block.folds else x.value for x in line]
            if self.bias is not None:
                group = column if has_vectors else self.corner[GROUP]
                where = self.corner[CHANNEL] + channel, group
                lanes, mask = (self.tile.lanes, self.mask) if has_vectors else (1, None)
                bias = self.bias.load(where, lanes, mask)
                values = [value + bias for value in values]
            results.append(values)
        return results

    def store(self, column: Value) -> None:
        k, tile, out, results = self.k, self.tile, self.out, self.results(column)
        start = self.out_start + column * out.strides[tile.lane_axis]

        def store_output(output: int, mask: Value | None) -> None:
            for channel, values in enumerate(results):
                offset = start + out.strides[tile.slide_axis] * output
                offset += out.strides[CHANNEL] * channel
                if tile.out_is_dense or self.block.folds:
                    out.buffer.store(offset, values[output], mask)
                else:
                    offsets = tile.offsets(out.strides[tile.lane_axis])
                    out.buffer.scatter(offset, offsets, values[output], mask)

        def store_inside(mask: Value | None) -> None:
            for output in range(tile.length):
                with k.when(self.rows_left > output):
                    store_output(output, mask)

        if self.lanes_left is None:
            for output in range(tile.length):
                store_output(output, None)
        elif self.mask is None or not tile.out_is_dense:
            store_inside(self.mask)
        else:
            # Some CPUs take many times longer over a masked store, whatever its mask.
            with k.when(self.lanes_left >= tile.lanes):
                store_inside(None)
            with k.otherwise():
                store_inside(self.mask)


def _shift_picks(lanes: int, by: int) -> list[int]:
    """Shifts each quad of a vector, with the lanes that it lacks from the same quad of another."""
    return [i + by + (i % _QUAD + by) // _QUAD * (lanes - _QUAD) for i in range(lanes)]
