"""What the direct kernels share: their tile, and how they read the source.

A tile is a line of outputs along the *slide* axis, each a vector along the *lane* axis. Planar
data has its lanes along the width and slides down the height. Channels-last data has its lanes
across the groups and slides along the width. Neighbours on the line share most of their inputs,
so each input is loaded once for several taps.

Offsets are carried from loop to loop by hand, because the CPU's compiler hoists very little.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import int32, widened
from pullback.kernels.convolution.geometry import CHANNEL, GROUP, SPATIAL, Correlation, Window
from pullback.lang import Builder, Target, Term, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import even_share, next_power_of_two

LONGEST_TILE = 8
"""Outputs along the slide axis."""


class Tile(NamedTuple):
    """All that specialises a direct kernel."""

    across_groups: bool
    lanes: int
    length: int
    """Outputs along the slide axis."""
    chunk: int
    """Taps along the slide axis that are in registers at once."""
    source_step: int | None
    """Elements between the source's lanes, if few enough for plain loads; else it is gathered."""
    out_is_dense: bool
    has_whole_vectors: bool
    """Whether the lanes never need a mask."""
    source_pitch: int | None
    """The source's stride along the slide axis, if that is just its number of channels."""
    mixed: int = 1
    """Neighbouring lanes that are really the channels of one of `narrow_groups`."""

    @property
    def slide_axis(self) -> int:
        return -1 if self.across_groups else -2

    @property
    def lane_axis(self) -> int:
        return GROUP if self.across_groups else -1

    def mask(self, lanes_left: Value) -> Value | None:
        """The lanes that have an output."""
        if self.lanes == 1 or self.has_whole_vectors:
            return None
        return lang.first_lanes(self.lanes, lang.minimum(lanes_left, self.lanes))

    def member(self, vector: Value, number: int) -> Value:
        """In each lane, channel `number` of that lane's group."""
        if self.mixed == 1:
            return vector
        picks = (lane - lane % self.mixed + number for lane in range(self.lanes))
        return lang.shuffle(vector, vector, picks)

    def offsets(self, step: Value) -> Value:
        return lang.iota(self.lanes, step.dtype) * step


def runs_across_groups(c: Correlation) -> bool:
    """Whether the groups are enough to fill vectors, and lie side by side in memory.

    Unlike `is_channels_last` it counts a stride of 0, which groups have that add to one output.
    """
    strides = [abs(stride) for size, stride in c.out.axes()[SPATIAL:] if size > 1]
    return c.groups >= 4 and abs(c.out.strides[GROUP]) < min(strides, default=c.out.size + 1)


def mixed_lanes(c: Correlation) -> int:
    """1, unless `narrow_groups` has left the weight an axis of channels that the tensors lack."""
    return c.in_channels * c.out_channels // (c.source.shape[CHANNEL] * c.out.shape[CHANNEL])


def _spatial_order(c: Correlation) -> list[int]:
    return sorted(range(SPATIAL, c.out.rank), key=lambda axis: c.out.shape[axis] > 1)


def lane_axis(c: Correlation) -> int:
    return GROUP if runs_across_groups(c) else _spatial_order(c)[-1]


def with_dense_axis(p: PlanBuilder, x: Operand, lane: int) -> Operand:
    """`x`, copied if along `lane` a CPU would gather, or a GPU's threads read far apart."""
    is_near = abs(x.strides[lane]) < 8 if p.target.is_gpu else x.strides[lane] == 1
    if is_near or x.shape[lane] == 1:
        return x
    return p.packed(x, (*(axis for axis in range(x.rank) if axis != lane), lane))


def arranged(c: Correlation) -> Correlation:
    """`c` with at least two spatial axes, and with those that have one output first."""
    axes = _spatial_order(c)
    windows = tuple(c.windows[axis - SPATIAL] for axis in axes)
    source, weight, out = (x.permute([*range(SPATIAL), *axes]) for x in (c.source, c.weight, c.out))
    if len(windows) == 1:
        windows = (Window(0, 1, 1), *windows)
        source, weight, out = (x.unsqueeze(SPATIAL) for x in (source, weight, out))
    return Correlation(source, weight, c.bias, out, windows)


def choose_tile(target: Target, c: Correlation, length: int, most_taps: int) -> Tile:
    """The tile of about `length` vectors, with at most `most_taps` in a chunk."""
    across_groups = runs_across_groups(c)
    slide, lane = (-1, GROUP) if across_groups else (-2, -1)
    length = 1 if c.out.shape[slide] == 1 else length
    chunk = even_share(c.taps[slide], most_taps)
    if target.is_gpu:
        return Tile(across_groups, 1, length, chunk, 1, True, across_groups, None)
    lanes, step, pitch = target.lanes(widened(c.out.dtype)), c.windows[-1].stride, None
    if across_groups:
        lanes, step = min(lanes, next_power_of_two(c.groups)), 1
        pitch = c.groups * c.source.shape[CHANNEL]
    return Tile(
        across_groups,
        lanes,
        length,
        chunk,
        source_step=step if c.source.strides[lane] == 1 and step <= 2 else None,
        out_is_dense=c.out.strides[lane] == 1,
        has_whole_vectors=across_groups and c.groups % lanes == 0,
        source_pitch=pitch if c.source.strides[slide] == pitch else None,
        mixed=mixed_lanes(c),
    )


def launch_windows(tile: Tile, c: Correlation) -> tuple[list[Any], list[Any]]:
    """The windows and tap counts as a kernel takes them: known while building only if need be."""
    windows = [Window(*map(Scalar, window)) for window in c.windows]
    taps: list[Any] = [1 if count == 1 else Scalar(count) for count in c.taps]
    slide = tile.slide_axis
    windows[slide] = c.windows[slide]._replace(start=windows[slide].start)
    taps[slide] = c.taps[slide]
    return windows, taps


def source_coordinate(window: Window, output: Term, tap: Term) -> Value:
    coordinate: Value = window.start + output * window.stride + tap * window.dilation
    return coordinate


class Place(NamedTuple):
    """An element of the source: its offset, and its coordinates on the slide and lane axes."""

    offset: Value
    row: Value
    column: Value


class Source:
    """Reads vectors from the source."""

    def __init__(self, k: Builder, tile: Tile, x: TensorRef, windows: Sequence[Window]) -> None:
        self.k, self.tile, self.buffer = k, tile, x.buffer
        self.rows, self.columns = x.shape[tile.slide_axis], x.shape[tile.lane_axis]
        self.pitch = tile.source_pitch or x.strides[tile.slide_axis]
        self.stride = 1 if tile.across_groups else windows[-1].stride
        """Columns from one lane to the next."""
        self.lane_step = x.strides[tile.lane_axis] * self.stride

    def holds(self, at: Place, rows: Term, columns: Term) -> Value:
        """Whether all vectors are inside that start up to `rows` and `columns` on from `at`."""
        inside = (at.row >= 0) & (at.row < self.rows - rows)
        if self.tile.across_groups:
            return inside
        # A load of every other element runs on by one.
        span = self.stride * (self.tile.lanes - 1) + (self.tile.source_step or 1) - 1
        return inside & (at.column >= 0) & (at.column < self.columns - columns - span)

    def line(self, at: Place, lanes_left: Value | None) -> Callable[[int], Value]:
        """Reads the vectors that lie some number of rows on from `at`.

        With `lanes_left`, the number of lanes that have an output, it reads zeros for the others
        and outside the source. Without, all must be inside.
        """
        if lanes_left is None:
            return lambda row: self._load(at.offset + self.pitch * row, None)
        word = self._lanes_word(at.column, lanes_left)

        def read(row: int) -> Value:
            offset, inside = at.offset + self.pitch * row, lang.is_inside(at.row + row, self.rows)
            if self.tile.lanes == 1:
                in_row = None if word is None else word < 0
                return self._load(offset, lang.all_of([inside, in_row]))
            value = self.k.variable(0.0, widened(self.buffer.dtype), self.tile.lanes)
            with self.k.when(inside):
                value.value = self._load(offset, None if word is None else word < 0)
            return value.value

        return read

    def _load(self, offset: Value, mask: Value | None) -> Value:
        lanes, step = self.tile.lanes, self.tile.source_step
        if step is None:
            return self.buffer.gather(offset, self.tile.offsets(self.lane_step), mask)
        loaded = self.buffer.load(offset, lanes * step, mask)
        return loaded if step == 1 else lang.shuffle(loaded, loaded, range(0, lanes * step, step))

    def _lanes_word(self, column: Value, lanes_left: Value) -> Value | None:
        """Integers that are negative for the elements to be loaded.

        A mask is held in this form because AVX2 has no registers for vectors of bool.
        """
        lanes, step = self.tile.lanes, self.tile.source_step
        if self.tile.has_whole_vectors:
            return None
        if lanes == 1:
            return (column - self.columns) & ~column
        end = lang.minimum(self.columns - column, lanes_left * self.stride)
        if step is None:
            at = lang.iota(lanes, column.dtype) * self.stride
            return (at - end) & ~(at + column)
        low, high = (lang.clamp(bound, 0, lanes * step).to(int32) for bound in (-column, end))
        return (lang.iota(lanes * step) - high) & ~(lang.iota(lanes * step) - low)
