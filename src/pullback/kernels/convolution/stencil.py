"""What the direct kernels share: their tile, and how they read the source.

A tile is a line of outputs along the *slide* axis, each a vector along the *lane* axis. Planar
data has its lanes along the width and slides down the height. Channels-last data has its lanes
across the groups and slides along the width. Neighbours on the line share most of their inputs,
so each input is loaded once for several taps.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import int32, widened
from pullback.kernels.arguments import Scalar, TensorRef
from pullback.kernels.convolution.geometry import SPATIAL, Correlation, Window
from pullback.kernels.mapping import ceil_div, next_power_of_two
from pullback.kernels.operand import Operand
from pullback.lang import Target, Term, Value

GROUP_AXIS = 1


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

    @property
    def slide_axis(self) -> int:
        return -1 if self.across_groups else -2

    @property
    def lane_axis(self) -> int:
        return GROUP_AXIS if self.across_groups else -1

    def counts(self, out: Operand) -> list[int]:
        """How many tiles lie along each axis of `out`."""
        counts = list(out.shape)
        counts[self.slide_axis] = ceil_div(counts[self.slide_axis], self.length)
        counts[self.lane_axis] = ceil_div(counts[self.lane_axis], self.lanes)
        return counts

    def corner(self, numbers: Sequence[Value]) -> list[Value]:
        """The first output of the tile with these numbers."""
        corner = list(numbers)
        corner[self.slide_axis] *= self.length
        corner[self.lane_axis] *= self.lanes
        return corner


def runs_across_groups(c: Correlation) -> bool:
    """Whether the groups lie side by side in memory, and are enough to fill vectors."""
    strides = [abs(stride) for size, stride in c.out.axes()[SPATIAL:] if size > 1]
    is_fastest = 0 < c.out.strides[GROUP_AXIS] < min(strides, default=c.out.size + 1)
    return c.groups >= 4 and is_fastest


def arranged(c: Correlation) -> Correlation:
    """`c` with at least two spatial axes, and with those that have one output first."""
    source, weight, _, out, windows = c
    if len(windows) == 1:
        windows = (Window(0, 1, 1), *windows)
        source, weight, out = (
            x.with_axes([*x.axes()[:SPATIAL], (1, 0), x.axes()[-1]]) for x in (source, weight, out)
        )
    axes = sorted(range(SPATIAL, out.rank), key=lambda axis: out.shape[axis] > 1)
    source, weight, out = (x.permute([*range(SPATIAL), *axes]) for x in (source, weight, out))
    return Correlation(source, weight, c.bias, out, tuple(windows[a - SPATIAL] for a in axes))


def choose_tile(target: Target, c: Correlation, length: int, most_taps: int) -> Tile:
    """The tile of about `length` vectors, with at most `most_taps` in a chunk."""
    across_groups = runs_across_groups(c)
    slide, lane = (-1, GROUP_AXIS) if across_groups else (-2, -1)
    lanes = 1 if target.is_gpu else target.lanes(widened(c.out.dtype))
    if across_groups:
        lanes = min(lanes, next_power_of_two(c.groups))
    if c.out.shape[slide] == 1:
        length = 1
    taps = c.taps[slide]
    step = c.source.strides[lane] * (1 if across_groups else c.windows[-1].stride)
    is_plain = target.is_gpu or (c.source.strides[lane] == 1 and step <= 2)
    return Tile(
        across_groups,
        lanes,
        length,
        chunk=ceil_div(taps, ceil_div(taps, most_taps)),
        source_step=(1 if target.is_gpu else step) if is_plain else None,
        out_is_dense=target.is_gpu or c.out.strides[lane] == 1,
    )


def launch_windows(tile: Tile, c: Correlation) -> tuple[list[Any], list[Any]]:
    """The windows and tap counts as a kernel takes them: known while building only if need be."""
    windows: list[Any] = [Window._make(map(Scalar, window)) for window in c.windows]  # type: ignore[arg-type]
    taps: list[Any] = [1 if count == 1 else Scalar(count) for count in c.taps]
    slide = tile.slide_axis
    windows[slide] = c.windows[slide]._replace(start=windows[slide].start)
    taps[slide] = c.taps[slide]
    return windows, taps


def source_coordinate(window: Window, output: Value, tap: Term) -> Value:
    return output * window.stride + window.start + tap * window.dilation


def is_interior(
    tile: Tile,
    source: TensorRef,
    out: TensorRef,
    windows: Sequence[Window],
    corner: Sequence[Value],
    first_taps: Sequence[Term],
    last_taps: Sequence[Term],
) -> Value:
    """Whether a tile and all that these taps read lie inside, along the slide and lane axes."""
    sizes = {tile.slide_axis: tile.length, tile.lane_axis: tile.lanes}
    conditions = []
    for axis, size in sizes.items():
        conditions.append(corner[axis] + size <= out.shape[axis])
        if axis != GROUP_AXIS:
            low = source_coordinate(windows[axis], corner[axis], first_taps[axis])
            high = source_coordinate(windows[axis], corner[axis] + (size - 1), last_taps[axis])
            # A load of every other element runs on by one.
            spare = (tile.source_step or 1) - 1 if axis == tile.lane_axis else 0
            conditions += [low >= 0, high + spare < source.shape[axis]]
    return lang.all_of(conditions)


def lanes_inside(tile: Tile, out: TensorRef, corner: Sequence[Value]) -> Value | None:
    """The mask of a tile's lanes that have an output."""
    if tile.lanes == 1:
        return None
    left = lang.minimum(out.shape[tile.lane_axis] - corner[tile.lane_axis], tile.lanes)
    return lang.iota(tile.lanes) < left.to(int32)


def lane_offsets(tile: Tile, step: Value) -> Value:
    return lang.iota(tile.lanes, step.dtype) * step


def source_line(
    tile: Tile,
    source: TensorRef,
    first: Sequence[Value],
    lane_stride: Term,
    lanes_left: Value | None,
) -> Callable[[int], Value]:
    """Reads the vectors that lie some way along the slide axis from the coordinates `first`.

    With `lanes_left`, the number of lanes that have an output, it reads zeros for the others and
    outside the source. Without, all must be inside.
    """
    slide, lane, step = tile.slide_axis, tile.lane_axis, tile.source_step
    base, span = source.offset(first), tile.lanes * (step or 1)
    if lanes_left is not None and tile.lanes > 1:
        lanes_word = _lanes_word(tile, first[lane], source.shape[lane], lane_stride, lanes_left)

    def mask(distance: int) -> Value | None:
        if lanes_left is None:
            return None
        row, rows = first[slide] + distance, source.shape[slide]
        if tile.lanes == 1:
            in_lane = (first[lane] >= 0) & (first[lane] < source.shape[lane]) & (lanes_left > 0)
            return in_lane & (row >= 0) & (row < rows)
        return (lanes_word & _sign((row - rows) & ~row)) < 0

    def read(distance: int) -> Value:
        offset = base + source.strides[slide] * distance
        if step is None:
            offsets = lane_offsets(tile, source.strides[lane] * lane_stride)
            return source.buffer.gather(offset, offsets, mask(distance))
        loaded = source.buffer.load(offset, span, mask(distance))
        return loaded if step == 1 else lang.shuffle(loaded, loaded, range(0, span, step))

    return read


def _sign(word: Value) -> Value:
    return (word >> (8 * word.dtype.itemsize - 1)).to(int32)


def _lanes_word(tile: Tile, first: Value, size: Value, stride: Term, lanes_left: Value) -> Value:
    """Integers that are negative for the elements to be loaded.

    Masks are combined in this form because AVX2 has no registers for vectors of bool.
    """
    if tile.source_step is None:
        at = first + lang.iota(tile.lanes, first.dtype) * stride
        return _sign((at - lang.minimum(size, first + lanes_left * stride)) & ~at)
    span = tile.lanes * tile.source_step
    end = lang.minimum(size - first, lanes_left * tile.source_step)
    low, high = (lang.clamp(bound, 0, span).to(int32) for bound in (-first, end))
    return (lang.iota(span) - high) & ~(lang.iota(span) - low)
