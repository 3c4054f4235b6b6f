"""Splatting a warp that moves no point by more than a pixel, as in most steps of an integration.

Each pixel then hears only from the points of its neighbours, so the splat is a stencil whose
weights come from the displacement: no sort, no atomics, and float sums in a fixed order. A GPU's
thread, or a CPU's task, takes a few rows and walks along the first axis. Each layer of points adds
to three layers of pixels, of which it finishes one.

A flag says whether any point went further, or any sum is not finite. The general splat runs only
then, and writes everything again. A first look at a few points spares most such fields the attempt.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import bool_, int32
from pullback.kernels.common.mapping import GROUP_THREADS, Position, cpu_lanes
from pullback.kernels.sampling.pixels import Gradients, write_pixels
from pullback.kernels.sampling.points import KernelPoints, PlannedPoints
from pullback.lang import Builder, Value, warp
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import KernelFunction, PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, even_share

_FEW_POINTS = 1 << 16
"""So few do not repay two more launches."""
_PROBES = 1024
"""Points in the first look."""
_ROWS = 2
"""Of a volume, in a piece. They share the points between them."""
_DEPTH = 16
"""Layers of pixels in one walk, which also reads the layers of points on both sides."""
_THREADS, _RESIDENT = 128, 5
"""Of a GPU's workgroup; and the workgroups on a multiprocessor, which leaves each its registers."""
_CPU_PIECES = 48
"""In a task. They make runs in memory that are long enough for a CPU to foresee."""


class _Piece(NamedTuple):
    """The pixels of one layer whose sums are in registers. It specialises the kernel."""

    channels: int
    rows: int
    lanes: int


class _Cut(NamedTuple):
    """How the pieces fall to workgroups or tasks. In a kernel these are values."""

    counts: Any
    """Of the groups: over the batch, in depth, down and across."""
    layers: Any
    down: Any
    across: Any
    """A group's pieces."""


class _Source(NamedTuple):
    """Points in a row, one for each lane of a piece."""

    column: Value
    gap: int | Value
    """How far the pixels lie after them."""
    mask: Value | None = None

    @property
    def may_be_own(self) -> bool:
        """Whether they may be the points of those very pixels."""
        return isinstance(self.gap, Value) or self.gap == 0


def may_be_near(p: PlanBuilder, points: PlannedPoints, dout: Operand) -> bool:
    """For linear points, one for each pixel, with few channels."""
    rule, (_, _, *sizes) = points.rule, dout.shape
    is_warp = rule.coordinates == "displacement" and not rule.is_periodic and len(sizes) > 1
    is_wide = sizes[-1] >= max(cpu_lanes(p.target, rule.dtype), warp.THREADS // 2)
    return is_warp and rule.propagate_nan and is_wide and math.prod(dout.shape[1:]) >= _FEW_POINTS


@contextmanager
def unless_near(
    p: PlanBuilder, points: PlannedPoints, dout: Operand, out: Gradients[Operand, Scalar]
) -> Iterator[None]:
    """Plans this splat. What is planned inside then runs only if the points were not all near."""
    flag = p.empty((1,), int32)
    threads = GROUP_THREADS if p.target.is_gpu else 1
    count = math.prod(dout.shape[1:])
    # An odd step, so that the points do not line up in a column.
    step = count // _PROBES | 1
    p.launch(_probe, 1, points, flag, Scalar(step), threads=threads, name="probe_warp")
    _launch_stencil(p, points, dout, out, flag)
    first = len(p.launches)
    yield
    general = p.launches[first:]
    del p.launches[first:]
    for x in general:
        p.launch(_if_set, x.groups, flag, x.function, x.args, threads=x.threads, name=x.name)


def _if_set(k: Builder, flag: TensorRef, function: KernelFunction, args: Sequence[object]) -> None:
    with k.when(flag.buffer[0] != 0):
        function(k, *args)


def _launch_stencil(
    p: PlanBuilder,
    points: PlannedPoints,
    dout: Operand,
    out: Gradients[Operand, Scalar],
    flag: Operand,
) -> None:
    channels, samples, depth, *heights, width = dout.shape
    piece = _Piece(channels, _ROWS if heights else 1, cpu_lanes(p.target, points.rule.dtype))
    bands, runs = ceil_div(math.prod(heights), piece.rows), ceil_div(width, piece.lanes)
    if p.target.is_gpu:
        across = warp.THREADS if heights else _THREADS
        threads, down = _THREADS, _THREADS // across
    else:
        across = even_share(runs, _CPU_PIECES)
        threads, down = 1, even_share(bands, _CPU_PIECES // across)
    groups = samples * ceil_div(bands, down) * ceil_div(runs, across)
    slabs = ceil_div(2 * _RESIDENT * p.target.multiprocessors, groups)  # Enough to fill the device.
    layers = even_share(depth, min(max(depth // slabs, 2), _DEPTH))
    counts = (samples, *map(ceil_div, (depth, bands, runs), (layers, down, across)))
    cut = _Cut(scalars(counts), *scalars((layers, down, across)))
    p.launch(_splat_nearby, math.prod(counts), points, dout, out, flag, piece, cut, threads=threads)


def _moves(
    points: KernelPoints, place: Sequence[Value], lanes: int, mask: Value | None
) -> list[Value]:
    """How far the points at `place` move on each axis. A border holds them inside the image."""
    grid, rank = points.grid.tensor, len(points.sizes)
    moves = [grid.load((c, *place), lanes, mask) for c in reversed(range(rank))]
    if points.rule.padding != "border":
        return moves
    pixel = (*place[1:-1], place[-1].to(int32) + lang.iota(lanes))
    return [
        lang.clamp(move, (-at).to(move.dtype), (size.to(at.dtype) - 1 - at).to(move.dtype))
        for move, at, size in zip(moves, pixel, points.sizes, strict=True)
    ]


def _is_far(moves: Sequence[Value]) -> Value:
    return lang.any_lane(~lang.all_of(abs(move) <= 1.0 for move in moves))


def _probe(k: Builder, points: KernelPoints, flag: TensorRef, step: Value) -> None:
    """One workgroup or task starts the flag, from points that are spread over the batch."""
    found = k.shared(int32, 1) if k.target.is_gpu else flag.buffer
    found.store(0, 0, k.thread == 0)
    is_far, shape = k.variable(False, bool_), points.grid.tensor.shape[1:]
    if k.target.is_gpu:
        k.barrier()
    for first in range(0, _PROBES, k.threads) if k.target.is_gpu else k.range(_PROBES):
        place = lang.unravel((first + k.thread) * step % math.prod(shape), shape)
        is_far.value |= _is_far(_moves(points, place, 1, None))
    _raise(k, found, is_far.value)
    if k.target.is_gpu:
        k.barrier()
        flag.buffer.store(0, found[0], k.thread == 0)


def _raise(k: Builder, flag: lang.Buffer, condition: Value) -> None:
    with k.when(condition):
        if k.target.is_gpu:
            flag.atomic("max", 0, 1)
        else:
            flag[0] = 1


def _splat_nearby(
    k: Builder,
    points: KernelPoints,
    dout: TensorRef,
    out: Gradients[TensorRef, Value],
    flag: TensorRef,
    piece: _Piece,
    cut: _Cut,
) -> None:
    """In each layer, a GPU's thread takes one piece, and a CPU's task each in turn."""
    k.keep_resident(_RESIDENT)
    (depth, *heights, _), walk = points.sizes, _Walk(k, points, dout, piece)
    sample, slab, *block = lang.unravel(k.group, cut.counts)
    front = slab * cut.layers
    with k.when(flag.buffer[0] == 0):
        for layer in k.range(front - 1, lang.minimum(front + cut.layers, depth) + 1):
            for number, top, column in _own_pieces(k, points, piece, cut, block):
                for row, sums in enumerate(walk.add_layer((sample, layer, *top, column), number)):
                    line = [at + row for at in top]
                    with k.when((layer > front) & lang.all_of(map(operator.lt, line, heights))):
                        walk.check(sums)
                        at = Position((sample, layer - 1, *line, column), piece.lanes, None)
                        write_pixels(k, out, at, 0, sums)
        walk.report(flag.buffer)


def _own_pieces(
    k: Builder, points: KernelPoints, piece: _Piece, cut: _Cut, block: Sequence[Value]
) -> Iterator[tuple[Value, list[Value], Value]]:
    """The number of each, its first row if there are rows, and its first column."""
    (_, *heights, width), (band, strip) = points.sizes, block
    for number in [k.thread] if k.target.is_gpu else k.range(cut.down * cut.across):
        line, run = divmod(number, cut.across)
        top = [(band * cut.down + line) * piece.rows for _ in heights]
        left = (strip * cut.across + run) * piece.lanes
        with k.when(lang.all_of(map(operator.lt, (*top, left), (*heights, width)))):
            # A row's last vector overlaps the one before it, and writes the same values.
            yield number, top, lang.minimum(left, width - piece.lanes) if piece.lanes > 1 else left


@dataclass
class _Walk:
    """The sums of pieces, in the layers that points have begun to reach."""

    k: Builder
    points: KernelPoints
    dout: TensorRef
    piece: _Piece

    def __post_init__(self) -> None:
        k, (channels, rows, lanes), dtype = self.k, self.piece, self.points.rule.dtype
        self._furthest = k.variable(0, dtype, lanes)
        # For the layer before the points', their own and the next; each row; and each channel.
        self._sums = [
            [[k.variable(0, dtype, lanes) for _ in range(channels)] for _ in range(rows)]
            for _ in range(3)
        ]
        # It is not cleared: what it holds at first reaches only layers that are not written.
        pieces = 1 if k.target.is_gpu else _CPU_PIECES
        self._unfinished = k.local(dtype, pieces * 2 * rows * channels * lanes)

    def add_layer(self, corner: Sequence[Value], number: Value) -> list[list[Value]]:
        """Adds the points around a piece. Gives the sums of the layer before, for each row."""
        k, lanes, (depth, *_, width) = self.k, self.piece.lanes, self.points.sizes
        before, own, after = ([x for row in rows for x in row] for rows in self._sums)
        first = 0 if k.target.is_gpu else number * 2 * len(own)
        starts = [(first + at) * lanes for at in range(2 * len(own))]
        for total, start in zip(before + own, starts, strict=True):
            total.value = self._unfinished.load(start, lanes)
        for total in after:
            total.value = 0
        with k.when(lang.is_inside(corner[1], depth)):
            for sources in _sources(k, corner[-1], lanes, width):
                self._add_points(corner, sources)
        for total, start in zip(own + after, starts, strict=True):
            self._unfinished.store(start, total.value)
        return [[total.value for total in row] for row in self._sums[0]]

    def check(self, sums: Sequence[Value]) -> None:
        """A term that is not finite has spoilt pixels on which it has no weight, too."""
        is_finite = lang.isfinite(sum(sums[1:], sums[0]))
        self._furthest.value = lang.where(is_finite, self._furthest.value, 2.0)

    def report(self, flag: lang.Buffer) -> None:
        _raise(self.k, flag, lang.any_lane(self._furthest.value > 1.0))

    def _add_points(self, corner: Sequence[Value], sources: Sequence[_Source]) -> None:
        (sample, layer, *top, _), (channels, rows, lanes) = corner, self.piece
        heights = self.points.sizes[1:-1]
        for row, source in itertools.product(range(-1, rows + 1) if top else [0], sources):
            lines = [lang.clamp(at + row, 0, n - 1) for at, n in zip(top, heights, strict=True)]
            place = (sample, layer, *lines, source.column)
            moves = _moves(self.points, place, lanes, source.mask)
            if 0 <= row < rows and source.may_be_own:
                self._furthest.value = functools.reduce(_larger, moves, self._furthest.value)
            weight = _hat(moves[-1], source.gap)
            if top and row:  # A row outside the image was read from one inside.
                weight = lang.where(lines[0] == top[0] + row, weight, 0.0)
            values = (self.dout.load((c, *place), lanes, source.mask) for c in range(channels))
            self._spread([weight * value for value in values], moves[:-1], row)

    def _spread(self, terms: Sequence[Value], moves: Sequence[Value], row: int) -> None:
        """Shares out each channel's term over three layers, and the piece's rows beside `row`."""
        for target in range(max(row - 1, 0), min(row + 2, self.piece.rows)):
            for gap, sums in enumerate(self._sums, -1):
                share = functools.reduce(operator.mul, map(_hat, moves, (gap, target - row)))
                for total, term in zip(sums[target], terms, strict=True):
                    total.value = lang.fma(share, term, total.value)


def _larger(furthest: Value, move: Value) -> Value:
    return lang.maximum(abs(move), furthest)


def _sources(k: Builder, column: Value, lanes: int, width: Value) -> Iterator[list[_Source]]:
    """The three runs of points that may reach the pixels from `column` on, in each branch."""
    if k.target.is_gpu:
        # At a row's end the three move inwards. That is cheaper than masks, and one weighs nothing.
        middle = lang.clamp(column, 1, width - 2)
        yield [_Source(middle + step, column - middle - step) for step in (-1, 0, 1)]
        return
    with k.when((column > 0) & (column + lanes < width)):
        yield [_Source(column + step, -step) for step in (-1, 0, 1)]
    with k.otherwise():
        own = column.to(int32) + lang.iota(lanes)
        masks = [
            lang.is_inside(own + step, width.to(int32)) if step else None for step in (-1, 0, 1)
        ]
        yield [_Source(column + step, -step, mask) for step, mask in enumerate(masks, -1)]


def _hat(move: Value, gap: int | Value) -> Value:
    """The linear weight of the pixel `gap` after a point's own, for a move of at most 1."""
    if isinstance(gap, Value):
        return lang.maximum(1.0 - abs(move - gap.to(move.dtype)), 0.0)
    return lang.maximum(move if gap > 0 else -move, 0.0) if gap else 1.0 - abs(move)
