"""What the passes of a stencil share: its arguments, and a group's place, arrays and weights."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from math import prod
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import DType
from pullback.graph import Shape
from pullback.kernels.stencil.tiles import Room, thread_grid
from pullback.lang import Builder, Term, Value
from pullback.ops.resampling import PadMode
from pullback.ops.stencil import Factor
from pullback.planning.arguments import TensorRef

Place = tuple[Value, Value, Value]
Weight = Term | None
"""A value, the number 1, or None where a filter has no tap."""


class Field(NamedTuple):
    """One filter, within the window that they all share."""

    factors: Sequence[tuple[Factor, int | None]]
    """Each with the number of its table of weights."""
    skips: Shape
    """The window's taps that come before its own."""
    gain: Any


class Tensors(NamedTuple):
    """Each has five axes, or none if it is one number."""

    items: Sequence[Any]
    twins: Sequence[int]
    """For each, the first that has its strides."""

    def open(self) -> list[TensorRef]:
        """Twins share their strides, and so the arithmetic of their indices."""
        pairs = zip(self.items, self.twins, strict=True)
        return [replace(x, strides=self.items[twin].strides) for x, twin in pairs]


class Walk(NamedTuple):
    """Where the tiles lie. Sizes go by z, y and x."""

    counts: Sequence[Any]
    """Of images, channels, and tiles."""
    tile: Sequence[Any]
    before: Sequence[Any]
    input_sizes: Sequence[Any]
    sizes: Sequence[Any]
    modes: Sequence[PadMode]


class Cell(NamedTuple):
    """A piece of a pass's work, by its place in the tile."""

    row: Value
    column: Value
    number: Term
    """Among those of its thread."""
    is_live: Value


def accumulated(total: Any, weight: Weight, x: Any) -> Any:
    """`total + weight * x`, where None is nothing."""
    if weight is None:
        return total
    if total is None:
        return x * weight
    return lang.fma(x, weight, total) if isinstance(weight, Value) else total + x


class Group:
    """A GPU's workgroup, or a CPU's task. By convention it is called `g`."""

    def __init__(
        self,
        k: Builder,
        room: Room,
        dtype: DType,
        walk: Walk,
        fields: Sequence[Field],
        tables: Sequence[TensorRef],
    ) -> None:
        self.k, self.room, self.dtype, self.walk, self.fields = k, room, dtype, walk, fields
        self._tables = tables
        self.is_gpu, self.is_sliding = k.target.is_gpu, room.taps[0] > 1
        self.lanes = 1 if self.is_gpu else room.lanes
        """Of the first and the last pass."""
        image, channel, *places = lang.unravel(k.group, walk.counts)
        self.image = image, channel
        self.corner = [place * size for place, size in zip(places, walk.tile, strict=True)]
        ends = zip(self.corner, walk.tile, walk.sizes, strict=True)
        self.extent = [lang.minimum(size - start, most) for start, most, size in ends]
        array = k.shared if self.is_gpu else k.local
        self.staged = array(room.dtype, room.staged_size)
        self.filtered = array(room.dtype, room.filtered_size)

    def meet(self) -> None:
        if self.is_gpu:
            self.k.barrier()

    def only_if(self, condition: Value) -> AbstractContextManager[None]:
        return nullcontext() if condition.constant else self.k.when(condition)

    def cells(
        self, high: int, wide: int, halo: Shape = (0, 0), *, is_turned: bool = False
    ) -> Iterator[Cell]:
        """This thread's share of the tile and its halo, in cells of that size.

        Neighbouring threads lie along a row, or down a column if it `is_turned`.
        """
        k, tile = self.k, self.room.tile
        rows, columns = -(-(tile.rows + halo[0]) // high), -(-(tile.columns + halo[1]) // wide)
        if self.is_gpu:
            grid = _shared_out(k, columns, rows) if is_turned else _shared_out(k, rows, columns)
            for number, (a, b, is_live) in enumerate(grid):
                row, column = (b, a) if is_turned else (a, b)
                yield Cell(row * high, column * wide, number, is_live)
            return
        # The second pass reads whole runs, and stale numbers there might be slow subnormals.
        run = tile.along * self.lanes if halo[1] else 1
        width = lang.ceil_div(self.extent[2], run) * run + halo[1]
        for row in k.range(lang.ceil_div(self.extent[1] + halo[0], high)):
            for column in k.range(lang.ceil_div(width, wide)):
                yield Cell(row * high, column * wide, row * columns + column, lang.all_of([]))

    def staged_at(self, field: int, row: Value, column: Value, below: int = 0) -> Value:
        pitch = self.room.staged_pitch
        return row * pitch + column + (field * self.room.staged_rows + below) * pitch

    def filtered_at(self, field: int, plane: int, cell: Cell) -> Value:
        room, pitch = self.room, self.room.filtered_pitch
        first_row = (field * room.planes + plane) * room.tile.rows
        return cell.row * pitch + cell.column + first_row * pitch

    def weight(self, factor: Factor, table: int | None, tap: Term) -> Term:
        if table is None:
            return 1
        at = tap if factor.weights == "given" else prod(factor.taps) - 1 - tap
        return self._tables[table].load((self.image[1] + factor.first_row, at))

    def lines(self, axis: int) -> list[list[Weight]]:
        """For each field, its weights along one axis of the window. Each is loaded once."""
        weight, lines = functools.cache(self.weight), []
        for field in self.fields:
            own = [pair for pair in field.factors if pair[0].taps[axis] > 1]
            line: list[Weight] = [None] * field.skips[axis]
            line += [weight(*pair, tap) for pair in own for tap in range(pair[0].taps[axis])] or [1]
            lines.append(line + [None] * (self.room.taps[axis] - len(line)))
        return lines

    def prefetch(self, tensors: Sequence[TensorRef], place: Place) -> None:
        """What a CPU needs for its next plane or task. Its rows are too short to foresee that."""
        (z, y, x), tile = place, self.room.tile
        below = (z, y + tile.rows, x) if tile.rows > 1 else (z, y, x + tile.columns)
        soon = (z + 1, y, x) if self.is_sliding else below
        for tensor in () if self.is_gpu else tensors:
            if tensor.shape:
                tensor.buffer.prefetch(tensor.offset((*self.image, *soon)))


def _shared_out(k: Builder, rows: int, columns: int) -> Iterator[tuple[Value, Value, Value]]:
    """The row and column of each of a GPU thread's cells, and whether the grid has that one."""
    down, across = thread_grid(k.threads, rows, columns)
    own_row, own_column = divmod(k.thread, across)
    has_work = k.thread < down * across if down * across < k.threads else None
    for top in range(0, rows, down):
        for left in range(0, columns, across):
            row, column = own_row + top, own_column + left
            tests = [has_work, row < rows if top + down > rows else None]
            tests.append(column < columns if left + across > columns else None)
            yield row, column, lang.all_of(tests)
