"""Direct correlation, for depthwise and thin layers. One body serves CPUs and GPUs."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from math import prod
from typing import Any

from pullback import lang
from pullback.dtypes import widened
from pullback.kernels.arguments import Scalar, TensorRef
from pullback.kernels.convolution.geometry import SPATIAL, Correlation, Window
from pullback.kernels.convolution.stencil import (
    GROUP_AXIS,
    Tile,
    arranged,
    choose_tile,
    is_interior,
    lane_offsets,
    lanes_inside,
    launch_windows,
    runs_across_groups,
    source_coordinate,
    source_line,
)
from pullback.kernels.mapping import Position, ceil_div, launch_map
from pullback.kernels.operand import Operand
from pullback.kernels.planning import PlanBuilder
from pullback.lang import Builder, Term, Value, Variable

_CHANNEL_AXIS = 2
_GPU_REGISTERS = 32


def with_dense_lanes(p: PlanBuilder, c: Correlation, x: Operand) -> Operand:
    """The source or the output of `c`, copied if a CPU would have to gather its lanes."""
    lane = GROUP_AXIS if runs_across_groups(c) else arranged_lane(c)
    if p.target.is_gpu or x.strides[lane] == 1 or x.shape[lane] == 1:
        return x
    return p.packed(x, (*(axis for axis in range(x.rank) if axis != lane), lane))


def arranged_lane(c: Correlation) -> int:
    return max(range(SPATIAL, c.out.rank), key=lambda axis: (c.out.shape[axis] > 1, axis))


def correlate_directly(p: PlanBuilder, phases: Sequence[Correlation]) -> None:
    """Plans correlations that have one source."""
    source = with_dense_lanes(p, phases[0], phases[0].source)
    for phase in phases:
        _launch(p, arranged(phase._replace(source=source)))


def _launch(p: PlanBuilder, c: Correlation) -> None:
    registers = _GPU_REGISTERS if p.target.is_gpu else p.target.vector_registers
    channels = max(count for count in (1, 2, 3, 4) if c.out_channels % count == 0)
    length = min(registers * 3 // 4 // channels, 8)
    if p.target.is_gpu and c.out.size < 2048 * length * channels * p.target.multiprocessors:
        length = 2  # Too small to fill the GPU, so latency counts for more than reuse.
    tile = choose_tile(p.target, c, length, max((registers - 1) // channels - length, 1))
    if tile.length == 1 and not tile.across_groups and not p.target.is_gpu:
        tile = tile._replace(lanes=tile.lanes * (4 if channels == 1 else 2))
    weight, bias = c.weight.move_axis(0, -1), c.bias and c.bias.move_axis(0, -1)
    if tile.across_groups and not p.target.is_gpu:
        weight = p.packed(weight)
    counts = tile.counts(c.out)
    counts[_CHANNEL_AXIS] //= channels
    if tile.across_groups:
        counts.append(counts.pop(GROUP_AXIS))
    depth = 1 if c.in_channels == 1 else Scalar(c.in_channels)
    arguments = (tile, channels, depth, *launch_windows(tile, c), c.source, weight, bias, c.out)
    work = channels * tile.length * tile.lanes * (c.in_channels * prod(c.taps) + 8)
    launch_map(p, _correlate, tuple(counts), *arguments, lanes=1, cost=ceil_div(work, 32))


def _repeat(k: Builder, count: Term, body: Callable[[Term], None]) -> None:
    if isinstance(count, int) and count <= 1:
        for index in range(count):
            body(index)
    else:
        for counter in k.range(count):
            body(counter)


def _correlate(
    k: Builder,
    at: Position,
    tile: Tile,
    channels: int,
    depth: Term,
    windows: Sequence[Window],
    taps: Sequence[Any],
    source: TensorRef,
    weight: TensorRef,
    bias: TensorRef | None,
    out: TensorRef,
) -> None:
    """Keeps a tile of a few output channels in registers, and sweeps the taps over it.

    A CPU has a second copy of the sweep, without masks, for tiles that touch no edge. The weight
    is (out channel, in channel, taps, group), and the bias (out channel, group).
    """
    numbers = list(at.coordinates)
    if tile.across_groups:
        numbers.insert(GROUP_AXIS, numbers.pop())
    numbers[_CHANNEL_AXIS] *= channels
    corner = tile.corner(numbers)

    def compute(*, at_edge: bool) -> None:
        sweep = _Sweep(k, tile, corner, windows, taps, source, weight, out, at_edge)
        sweep.start(channels, bias)
        _repeat(k, depth, lambda channel: sweep.add_outer_taps(channel, []))
        sweep.store()

    if k.target.is_gpu:
        compute(at_edge=True)
        return
    last_taps = [count - 1 for count in taps]
    with k.when(is_interior(tile, source, out, windows, corner, [0] * len(taps), last_taps)):
        compute(at_edge=False)
    with k.otherwise():
        compute(at_edge=True)


class _Sweep:
    """The sums of one tile, and the loops over taps that build them."""

    def __init__(
        self,
        k: Builder,
        tile: Tile,
        corner: Sequence[Value],
        windows: Sequence[Window],
        taps: Sequence[Any],
        source: TensorRef,
        weight: TensorRef,
        out: TensorRef,
        at_edge: bool,
    ) -> None:
        self.k, self.tile, self.corner, self.windows, self.taps = k, tile, corner, windows, taps
        self.source, self.weight, self.out, self.at_edge = source, weight, out, at_edge
        self.lanes_left = out.shape[tile.lane_axis] - corner[tile.lane_axis]
        self.sums: list[list[Variable]] = []

    def parameter(self, x: TensorRef, channel: int, *others: Term) -> Value:
        """A weight or bias for one of the tile's channels: a vector if lanes cross groups."""
        where = (self.corner[_CHANNEL_AXIS] + channel, *others, self.corner[GROUP_AXIS])
        if not self.tile.across_groups:
            return x.load(where)
        mask = lanes_inside(self.tile, self.out, self.corner) if self.at_edge else None
        return x.load(where, self.tile.lanes, mask)

    def start(self, channels: int, bias: TensorRef | None) -> None:
        dtype, tile = widened(self.out.dtype), self.tile
        for channel in range(channels):
            first = 0.0 if bias is None else self.parameter(bias, channel)
            self.sums.append(
                [self.k.variable(first, dtype, tile.lanes) for _ in range(tile.length)]
            )

    def add_outer_taps(self, channel: Term, chosen: list[Term]) -> None:
        """Loops over the axes before the slide axis, and skips the taps that fall outside."""
        axis = len(chosen)
        if axis == len(self.taps) + self.tile.slide_axis:
            self.add_slide_taps(channel, chosen)
            return

        def visit(tap: Term) -> None:
            at = source_coordinate(self.windows[axis], self.corner[SPATIAL + axis], tap)
            with self.k.when((at >= 0) & (at < self.source.shape[SPATIAL + axis])):
                self.add_outer_taps(channel, [*chosen, tap])

        _repeat(self.k, self.taps[axis], visit)

    def add_slide_taps(self, channel: Term, outer: list[Term]) -> None:
        def add(first: Term, count: int) -> None:
            if self.tile.across_groups:
                self.add_chunk(channel, [*outer, first], count)
            else:
                lane_taps = self.taps[-1]
                _repeat(
                    self.k, lane_taps, lambda t: self.add_chunk(channel, [*outer, first, t], count)
                )

        chunk = self.tile.chunk
        whole, rest = divmod(self.taps[self.tile.slide_axis], chunk)
        _repeat(self.k, whole, lambda number: add(number * chunk, chunk))
        if rest:
            add(whole * chunk, rest)

    def add_chunk(self, channel: Term, first_taps: list[Term], count: int) -> None:
        """Holds `count` weights, and streams past them each input that they meet."""
        tile, slide = self.tile, self.tile.slide_axis
        weights = []
        for tap in range(count):
            taps = first_taps.copy()
            taps[slide] += tap
            weights.append(
                [self.parameter(self.weight, m, channel, *taps) for m in range(len(self.sums))]
            )
        first = [
            *self.corner[:_CHANNEL_AXIS],
            lang.lift(channel, self.k.index),
            *map(source_coordinate, self.windows, self.corner[SPATIAL:], first_taps),
        ]
        lane_stride = 1 if tile.across_groups else self.windows[-1].stride
        lanes_left = self.lanes_left if self.at_edge else None
        read = source_line(tile, self.source, first, lane_stride, lanes_left)
        meetings = defaultdict(list)
        for output in range(tile.length):
            for tap in range(count):
                distance = output * self.windows[slide].stride + tap * self.windows[slide].dilation
                meetings[distance].append((output, tap))
        for distance in sorted(meetings):
            value = read(distance)
            for output, tap in meetings[distance]:
                for line, factor in zip(self.sums, weights[tap], strict=True):
                    line[output].value = lang.fma(value, factor, line[output].value)

    def store(self) -> None:
        k, tile, out, slide = self.k, self.tile, self.out, self.tile.slide_axis
        base, mask = out.offset(self.corner), lanes_inside(tile, out, self.corner)

        def store_output(output: int, mask: Value | None) -> None:
            for channel, line in enumerate(self.sums):
                offset = base + out.strides[slide] * output + out.strides[_CHANNEL_AXIS] * channel
                if tile.out_is_dense:
                    out.buffer.store(offset, line[output].value, mask)
                else:
                    offsets = lane_offsets(tile, out.strides[tile.lane_axis])
                    out.buffer.scatter(offset, offsets, line[output].value, mask)

        def store_inside(mask: Value | None) -> None:
            for output in range(tile.length):
                with k.when(self.corner[slide] + output < out.shape[slide]):
                    store_output(output, mask)

        if not self.at_edge:
            for output in range(tile.length):
                store_output(output, None)
        elif mask is None or not tile.out_is_dense:
            store_inside(mask)
        else:
            # Some CPUs take many times longer over a masked store, whatever its mask.
            with k.when(self.lanes_left >= tile.lanes):
                store_inside(None)
            with k.otherwise():
                store_inside(mask)
