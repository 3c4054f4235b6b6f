"""Padding and its transpose, each in one launch.

Along an axis, padding is made of up to three straight pieces: the input itself and two edges. The
forward reads each piece from output to input, and the transpose reads the same pieces backwards.
"""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import widened
from pullback.kernels.common.mapping import (
    SHORT_ROW,
    TASK_ELEMENTS,
    Position,
    RowTasks,
    gpu_lanes,
    launch_map,
)
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.resampling.axes import Row, Views, in_order, result_order
from pullback.lang import Builder, Value
from pullback.ops.resampling import Pad, PadBackward
from pullback.planning.arguments import Scalar, TensorRef, launch_dtype, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, has_wide_access
from pullback.rounding import ceil_div

_VECTORS = 4
"""That a CPU copies at once in the interior."""
_ROW_COST = 16  # What finding a row costs a CPU, in elements.


class Piece(NamedTuple):
    """Positions from `start` to `stop` read from `source` on, in steps of `slope`: 1, 0 or -1.

    The first three are integers in a planner, and values in a kernel.
    """

    start: Any
    stop: Any
    source: Any
    slope: int = 1

    def covers(self, position: Value) -> Value:
        return lang.all_of([position >= self.start, position < self.stop])

    def read(self, position: Any) -> Any:
        return self.source + (position - self.start) * self.slope

    def readers(self, source: Value) -> tuple[Value, Value]:
        """The first position that reads `source`, and how many do."""
        if self.slope == 0:
            return self.start, lang.where(source == self.source, self.stop - self.start, 0)
        position = self.start + (source - self.source) * self.slope
        return position, self.covers(position).to(source.dtype)


class Axis(NamedTuple):
    pieces: tuple[Piece, ...]
    """The input's own, and then the edges that are copied from it."""
    plain: Piece
    """The stretch of the kernel's result that is a mere copy along this axis."""


Axes = Sequence[Axis | None]
Reader = Callable[..., Value]


def _pieces(mode: str, size: int, before: int, after: int) -> list[Piece]:
    end, length = before + size, before + size + after
    period = size + min(before, 0) + min(after, 0)
    edges = {
        "constant": [],
        "replicate": [Piece(0, before, 0, 0), Piece(end, length, size - 1, 0)],
        "reflect": [Piece(0, before, before, -1), Piece(end, length, size - 2, -1)],
        "circular": [Piece(0, before, period - before), Piece(end, length, size - period)],
    }[mode]
    clipped = []
    for piece in [Piece(before, end, 0), *edges]:
        start = min(max(piece.start, 0), length)
        stop = max(min(piece.stop, length), start)
        clipped.append(Piece(start, stop, piece.read(start) if start < stop else 0, piece.slope))
    return clipped


def _read_once(middle: Piece, *edges: Piece) -> Piece:
    """The longest stretch of the input that only `middle` reads, as a piece of the transpose."""
    gaps = [(middle.source, middle.read(middle.stop))]
    for edge in edges:
        if edge.start < edge.stop:
            low, high = sorted((edge.source, edge.read(edge.stop - 1)))
            gaps = [gap for a, b in gaps for gap in ((a, min(b, low)), (max(a, high + 1), b))]
    start, stop = max(gaps, key=lambda gap: gap[1] - gap[0])
    if stop <= start:
        return Piece(0, 0, 0)
    return Piece(start, stop, middle.start + start - middle.source)


def plan_padding(p: PlanBuilder, op: Pad | PadBackward, x: Operand) -> Operand:
    amounts = enumerate(zip(op.before, op.after, strict=True), x.rank - len(op.before))
    padded = {axis: pair for axis, pair in amounts if pair != (0, 0)}
    if not padded:
        return x
    order = result_order(x)
    out = p.empty(*op.infer(x), order)
    unpadded, value = (x, op.value) if isinstance(op, Pad) else (out, 0)
    if x.size == 0:
        fill(p, out, value)
        return out

    def at_launch(piece: Piece) -> Piece:
        return Piece._make((*scalars(piece[:3]), piece.slope))

    axes = {}
    for axis, pair in padded.items():
        pieces = _pieces(op.mode, unpadded.shape[axis], *pair)
        plain = pieces[0] if isinstance(op, Pad) else _read_once(*pieces)
        axes[axis] = Axis(tuple(map(at_launch, pieces)), at_launch(plain))
    outside = Scalar(value, launch_dtype(x.dtype))
    reader = (_read_source, outside) if isinstance(op, Pad) else (_sum_copies,)
    name = "pad" if isinstance(op, Pad) else "pad_backward"
    _launch(p, in_order(x, out, order, axes), reader, name)
    return out


def _launch(p: PlanBuilder, views: Views[Axis], reader: tuple[object, ...], name: str) -> None:
    if p.target.is_gpu:
        lanes = gpu_lanes(p.target, views.x.dtype)
        if views.maps[-1] is not None or not has_wide_access(lanes, views.x, views.out):
            lanes = 1
        launch_map(p, _pad_run, views.out.shape, *views, *reader, lanes=lanes, name=name)
        return
    views, channels = _interleave(views)
    rows, width = prod(views.out.shape[:-1]), views.out.shape[-1]
    lanes = p.target.register_lanes(views.x.dtype)
    if views.maps[-1] is None and width < lanes:
        lanes = SHORT_ROW
    pieces = ceil_div(width, TASK_ELEMENTS)
    piece = ceil_div(width, pieces)
    cut = RowTasks(rows, ceil_div(TASK_ELEMENTS, piece + _ROW_COST), pieces, piece)
    p.launch(_pad_rows, cut.tasks, cut.for_launch(), lanes, channels, *views, *reader, name=name)


def _interleave(views: Views[Axis]) -> tuple[Views[Axis], int]:
    """Makes pixels of a few packed channels part of their row. Also returns how many there are."""
    channels = views.out.shape[-1]
    if views.maps[-1] or channels >= SHORT_ROW or views.x.strides[-2:] != (channels, 1):
        return views, 1
    x, out = (view.with_axes([*view.axes()[:-2], (prod(view.shape[-2:]), 1)]) for view in views[:2])
    return Views(x, out, views.maps[:-1]), channels


def _read_source(
    k: Builder, x: TensorRef, axes: Axes, at: Sequence[Value], lanes: int, value: Value
) -> Value:
    """The padded tensor at `at`. With several lanes, the last axis must pass through."""
    source, inside = list(at), []
    for number, (axis, position) in enumerate(zip(axes, at, strict=True)):
        if axis is not None:
            middle, *edges = axis.pieces
            source[number] = middle.read(position)
            for edge in edges:
                source[number] = lang.where(
                    edge.covers(position), edge.read(position), source[number]
                )
            if not edges:
                inside.append(middle.covers(position))
    mask = lang.all_of(inside)
    loaded = x.load(source, lanes, mask, aligned=k.target.is_gpu)
    return lang.where(mask, loaded, value.to(loaded.dtype))


def _sum_copies(k: Builder, x: TensorRef, axes: Axes, at: Sequence[Value], lanes: int) -> Value:
    """The sum of the elements of `x` that padding copies from `at`."""
    total = k.variable(0, widened(x.dtype), lanes)
    for copy in _copies(k, axes, at):
        total.value += x.load(copy, lanes, aligned=k.target.is_gpu)
    return total.value


def _copies(k: Builder, axes: Axes, at: Sequence[Value]) -> Iterator[tuple[Value, ...]]:
    """Loops over the positions that read `at`, with one loop for all the pieces of an axis."""
    if not axes:
        yield ()
    elif axes[0] is None:
        yield from ((at[0], *rest) for rest in _copies(k, axes[1:], at[1:]))
    else:
        (first, count), *edges = (piece.readers(at[0]) for piece in axes[0].pieces)
        for number in k.range(sum((more for _, more in edges), count)):
            position, passed = first + number, count
            for start, more in edges:
                position = lang.where(number >= passed, start + number - passed, position)
                passed += more
            yield from ((position, *rest) for rest in _copies(k, axes[1:], at[1:]))


def _plain_source(axes: Axes, at: Sequence[Value]) -> tuple[Value, list[Value]]:
    """Whether the element at `at` is a mere copy, and of which."""
    pairs = list(zip(axes, at, strict=True))
    is_plain = lang.all_of(axis.plain.covers(position) for axis, position in pairs if axis)
    return is_plain, [axis.plain.read(position) if axis else position for axis, position in pairs]


def _pad_run(
    k: Builder, at: Position, x: TensorRef, out: TensorRef, axes: Axes, read: Reader, *args: Value
) -> None:
    """A GPU thread copies its run if it lies in the interior, and otherwise follows the pieces."""
    is_plain, source = _plain_source(axes, at.coordinates)
    with k.when(is_plain):
        at.store(out, x.load(source, at.lanes, aligned=True), aligned=True)
    with k.otherwise():
        at.store(out, read(k, x, axes, at.coordinates, at.lanes, *args), aligned=True)


def _pad_rows(
    k: Builder,
    cut: RowTasks,
    lanes: int,
    channels: int,
    x: TensorRef,
    out: TensorRef,
    axes: Axes,
    read: Reader,
    *args: Value,
) -> None:
    """A CPU task takes a piece of a few rows: the interior in vectors, and the ends one by one.

    The last vector of the interior overlaps the one before it, so that none needs a mask.
    """
    left, right = cut.own_columns(k, out.shape[-1])
    plain = axes[-1].plain if axes[-1] else Piece(left, right, left)
    start, stop = (lang.clamp(bound * channels, left, right) for bound in plain[:2])
    stop = lang.where(stop - start < lanes, start, stop)
    shift = plain.read(0) * channels
    wide = _VECTORS * lanes
    wide_stop = start + (stop - start) // wide * wide
    step = x.strides[-1]
    pixels = TensorRef(x.buffer, (*x.shape, step), (*x.strides[:-1], step * channels, step))

    def vectors(first: Value) -> Iterator[Value]:
        return (lang.minimum(column, stop - lanes) for column in k.range(first, stop, lanes))

    def write_ends(result: Row, outer_axes: Axes, outer: Sequence[Value]) -> None:
        for end in k.range(left, right - (stop - start)):
            column = lang.where(end < start, end, end + (stop - start))
            at = (*outer, *divmod(column, channels))
            result.store(column, read(k, pixels, (*outer_axes, axes[-1], None), at, 1, *args))

    for row in cut.own_rows(k):
        outer = lang.unravel(row, out.shape[:-1])
        result = Row(out, out.offset(outer))
        is_plain, source = _plain_source(axes[:-1], outer)
        with k.when(is_plain):
            original = Row(x, x.offset((*source, shift)))
            for column in k.range(start, wide_stop, wide):
                result.store(column, original.load(column, wide))
            for column in vectors(wide_stop):
                result.store(column, original.load(column, lanes))
            write_ends(result, [None] * len(source), source)
        with k.otherwise():
            for column in vectors(start):
                at = (*outer, column + shift)
                result.store(column, read(k, x, (*axes[:-1], None), at, lanes, *args))
            write_ends(result, axes[:-1], outer)
