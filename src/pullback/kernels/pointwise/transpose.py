"""Copies whose source and destination are contiguous along different axes."""

from collections.abc import Sequence
from math import prod

from pullback import lang
from pullback.dtypes import DType, int32, widened
from pullback.kernels.common.mapping import (
    GROUP_THREADS,
    SHORT_ROW,
    TASK_ELEMENTS,
    Position,
    launch_map,
)
from pullback.lang import Builder, Target, Value
from pullback.planning.arguments import TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, collapse
from pullback.rounding import ceil_div, next_power_of_two

_LEAST_AREA = 256
"""Of a matrix that is worth cutting into tiles."""
_TILE_ELEMENTS = 2048
"""Of a GPU's tile, which gives each thread eight loads in flight."""
_NARROW_SIDE = 32
"""The most that a GPU's tile has on its shorter side: one element for each thread of a warp."""
_MANY_PLANES = 8
"""With fewer, a CPU shuffles whole pixels, since squares would be mostly empty."""
_TASK_SIDE = 128
"""A CPU task's rows and columns are multiples of this."""


def try_transpose(p: PlanBuilder, source: Operand, out: Operand) -> bool:
    """Plans the copy, if it is a transposition that is large enough to gain from tiles.

    The kernels see the destination as (batch..., rows, columns), and the source as (batch...,
    columns, rows), so that each is contiguous along its last axis.
    """
    x, y = collapse([source.permute(out.order), out.permute(out.order)])
    if y.strides[-1] != 1 or 1 not in x.strides[:-1] or x.strides[-1] in (0, 1):
        return False
    x, y = (view.move_axis(x.strides.index(1), -2) for view in (x, y))
    rows, columns = y.shape[-2:]
    if not p.target.is_gpu and rows * columns >= _LEAST_AREA and _try_weaving(p, x, y):
        return True
    if min(rows, columns) < (2 if p.target.is_gpu else SHORT_ROW) or rows * columns < _LEAST_AREA:
        return False
    (_launch_tiles if p.target.is_gpu else _launch_vectors)(p, x.move_axis(-2, -1), y)
    return True


def _try_weaving(p: PlanBuilder, x: Operand, out: Operand) -> bool:
    """Plans a CPU's copy between a few planes and dense pixels of that many channels."""
    rows, columns = out.shape[-2:]
    if columns < _MANY_PLANES and out.strides[-2] == columns:
        body, planes, pixels = _interleave, x.move_axis(-2, -1), out
    elif rows < _MANY_PLANES and x.strides[-1] == rows:
        body, planes, pixels = _take_apart, out, x.move_axis(-2, -1)
    else:
        return False
    *batch, count, length = planes.shape
    woven = pixels.with_axes([*pixels.axes()[:-2], (length * count, 1)])
    lanes = p.target.register_lanes(x.dtype)
    launch_map(
        p, body, (*batch, length), count, planes, woven, lanes=lanes, cost=count, name="transpose"
    )
    return True


def _woven_run(at: Position, count: int) -> list[tuple[tuple[Value, ...], Value | None]]:
    """Where each vector of the pixels of a run lies, and its mask."""
    *batch, first = at.coordinates
    picks = [
        [(part * at.lanes + lane) // count for lane in range(at.lanes)] for part in range(count)
    ]
    masks = [None if at.mask is None else lang.shuffle(at.mask, at.mask, x) for x in picks]
    return [((*batch, first * count + part * at.lanes), mask) for part, mask in enumerate(masks)]


def _picked(vectors: Sequence[Value], picks: Sequence[int]) -> Value:
    """`lang.shuffle` of any number of vectors."""
    lanes, result = vectors[0].lanes, vectors[0]
    for number, vector in enumerate(vectors):
        own = [lanes + at % lanes if at // lanes == number else i for i, at in enumerate(picks)]
        result = lang.shuffle(result, vector, own)
    return result


def _interleave(k: Builder, at: Position, count: int, planes: TensorRef, woven: TensorRef) -> None:
    *batch, first = at.coordinates
    loaded = [planes.load((*batch, plane, first), at.lanes, at.mask) for plane in range(count)]
    for part, (place, mask) in enumerate(_woven_run(at, count)):
        flat = range(part * at.lanes, (part + 1) * at.lanes)
        woven.store(place, _picked(loaded, [i % count * at.lanes + i // count for i in flat]), mask)


def _take_apart(k: Builder, at: Position, count: int, planes: TensorRef, woven: TensorRef) -> None:
    *batch, first = at.coordinates
    loaded = [woven.load(place, at.lanes, mask) for place, mask in _woven_run(at, count)]
    for plane in range(count):
        picked = _picked(loaded, range(plane, count * at.lanes, count))
        planes.store((*batch, plane, first), picked, at.mask)


def _launch_tiles(p: PlanBuilder, x: Operand, out: Operand) -> None:
    *batch, rows, columns = out.shape
    narrow = min(next_power_of_two(min(rows, columns)), _NARROW_SIDE)
    elements = min(_TILE_ELEMENTS, p.target.shared_bytes // (2 * max(x.dtype.itemsize, 4)))
    tile = (narrow, elements // narrow) if rows < columns else (elements // narrow, narrow)
    counts = (*batch, ceil_div(rows, tile[0]), ceil_div(columns, tile[1]))
    arguments = (x, out, scalars(counts), tile)
    p.launch(_transpose_tiles, prod(counts), *arguments, threads=GROUP_THREADS, name="transpose")


def _launch_vectors(p: PlanBuilder, x: Operand, out: Operand) -> None:
    *batch, rows, columns = out.shape
    task = [_TASK_SIDE * max(TASK_ELEMENTS // (_TASK_SIDE * other), 1) for other in (columns, rows)]
    counts = (*batch, ceil_div(rows, task[0]), ceil_div(columns, task[1]))
    arguments = (x, out, scalars(counts), scalars(task), square_side(p.target, x.dtype))
    p.launch(_transpose_vectors, prod(counts), *arguments, name="transpose")


def square_side(target: Target, dtype: DType) -> int:
    """Of the blocks that a CPU turns over. A round of `transposed` holds two in registers."""
    return min(target.register_lanes(dtype), 8)


def _transpose_tiles(
    k: Builder, x: TensorRef, out: TensorRef, counts: Sequence[Value], tile: tuple[int, int]
) -> None:
    """A workgroup reads a tile along rows into shared memory, and writes it along columns.

    The tile's lines are padded by one element, so that neither pass has bank conflicts.
    """
    *batch, tile_row, tile_column = lang.unravel(k.group, counts)
    height, width = tile
    top, left = tile_row * height, tile_column * width
    rows, columns = out.shape[-2:]
    held = widened(x.dtype)
    shared = k.shared(held if held.itemsize >= 4 else int32, height * (width + 1))
    for start in range(0, height * width, k.threads):
        column, row = divmod(k.thread + start, height)
        inside = (top + row < rows) & (left + column < columns)
        shared[row * (width + 1) + column] = x.load((*batch, left + column, top + row), mask=inside)
    k.barrier()
    for start in range(0, height * width, k.threads):
        row, column = divmod(k.thread + start, width)
        inside = (top + row < rows) & (left + column < columns)
        out.store((*batch, top + row, left + column), shared[row * (width + 1) + column], inside)


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """A square block of vectors, turned over by rounds of interleaving."""
    side, half = len(vectors), len(vectors) // 2
    low = [lane // 2 + lane % 2 * side for lane in range(side)]
    high = [lane + half for lane in low]
    for _ in range(side.bit_length() - 1):
        pairs = zip(vectors[:half], vectors[half:], strict=True)
        vectors = [lang.shuffle(a, b, picks) for a, b in pairs for picks in (low, high)]
    return list(vectors)


def _transpose_vectors(
    k: Builder,
    x: TensorRef,
    out: TensorRef,
    counts: Sequence[Value],
    task: tuple[Value, Value],
    side: int,
) -> None:
    """A task covers a block that fits its cache, and turns squares of it over in registers."""
    *batch, task_row, task_column = lang.unravel(k.group, counts)
    top, left = task_row * task[0], task_column * task[1]
    bottom = lang.minimum(top + task[0], out.shape[-2])
    right = lang.minimum(left + task[1], out.shape[-1])

    def square(row: Value, column: Value, *, whole: bool) -> None:
        def mask(line_inside: Value, lanes_left: Value) -> Value | None:
            return None if whole else line_inside & lang.first_lanes(side, lanes_left)

        loaded = [
            x.load((*batch, column + i, row), side, mask(column + i < right, bottom - row))
            for i in range(side)
        ]
        for i, line in enumerate(transposed(loaded)):
            out.store((*batch, row + i, column), line, mask(row + i < bottom, right - column))

    # A last square overlaps the one before it, since masked accesses are several times slower.
    has_room = (top + side <= bottom) & (left + side <= right)
    for row in k.range(top, bottom, side):
        for column in k.range(left, right, side):
            with k.when(has_room):
                square(
                    lang.minimum(row, bottom - side), lang.minimum(column, right - side), whole=True
                )
            with k.otherwise():
                square(row, column, whole=False)
