"""The CPU's schedule for contractions: blocks for the caches, and a tile in registers."""

import itertools
from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from pullback import lang
from pullback.backends.array import CACHE_LINE
from pullback.dtypes import DType, widened
from pullback.kernels.matmul.contraction import (
    Axes,
    Axis,
    Contraction,
    count,
    locate,
    locate_flat,
    sizes,
    split_depth,
)
from pullback.lang import Buffer, Builder, Target, Term, Value, Variable
from pullback.planning.arguments import Scalar, scalars
from pullback.planning.builder import PlanBuilder
from pullback.rounding import ceil_div, even_share, next_power_of_two, round_up

_PANEL_BYTES = 16 << 10
"""Of `b`: half of a small first-level cache."""
_BLOCK_BYTES = 192 << 10
"""Of a task's sums, and of its rows of `a`, which stay in the second-level cache."""
_SMALL_BLOCK_BYTES = 16 << 10
"""A task touches each page of its stack as it starts, which can take as long as a small product."""
_BLOCK_ROWS = 600
"""The length of a task's tables of rows."""
_BLOCK_COLUMNS = 256
"""Of a task, in float32."""
_MOST_ADDRESSES = 8
"""Of a tile's rows, since each takes a scalar register."""
_SHARED_STEPS = 512
"""The depth of a task whose lines the next task reads too, so that they are still cached."""
_TASKS = 32
"""Enough to share among many cores. It is not their number, which the bits must not follow."""
_TASK_PRODUCTS = 1 << 20
"""The fewest multiply-adds that are worth another task."""


class Tile(NamedTuple):
    """The sums that stay in registers: `rows` by `vectors` of `lanes` columns."""

    rows: int
    vectors: int
    lanes: int
    depth: int
    """Steps in a panel of `b`."""
    neighbours: int = 1
    """Rows come in runs of this many, which are adjacent in `a` and share an address."""
    fetches_rows: bool = False
    """Whether it asks for the next tile's rows of `a`. Only a wide tile has the time."""
    block_bytes: int = _BLOCK_BYTES
    """Room for a task's sums."""

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def _choose_tile(target: Target, dtype: DType, c: Contraction) -> Tile:
    columns, last = count(c.columns), c.rows[-1]
    lanes = min(target.lanes(dtype), max(next_power_of_two(columns), 4))
    needed = ceil_div(columns, lanes)
    # The first that wastes least. One vector alone spends a load on each product, and is slower.
    widths = (4, 3, 2, 1) if target.vector_registers > 16 else (2, 3, 1)
    costs = [round_up(needed, v) * (1.3 if v == 1 else 1 + 0.03 * i) for i, v in enumerate(widths)]
    vectors = widths[costs.index(min(costs))]
    rows = (target.vector_registers - vectors - 1) // vectors
    depth = min(max(_PANEL_BYTES // (vectors * lanes * dtype.itemsize), 128), 256)
    tile = Tile(min(rows, _MOST_ADDRESSES), vectors, lanes, depth)
    # Loads bound a tile of one vector, so it takes more rows to share those of `b`.
    if vectors == 1 and last.size % 2 == 0 and last.a == 1 and count(c.rows) > 4 * rows:
        return tile._replace(rows=min(rows // 4 * 4, 2 * _MOST_ADDRESSES), neighbours=2)
    return tile._replace(fetches_rows=vectors == 4 and c.depth[-1].a == 1)


def _oriented(c: Contraction) -> Contraction:
    """`c` with one axis of columns, along which vectors lie: the output's fastest if it is long."""
    last, columns = c.rows[-1], count(c.columns)
    is_run = last.a == 1 and (last.size >= 128 or len(c.rows) == 1)
    are_rows_better = last.size > columns if columns < 4 else last.out == 1
    if is_run and are_rows_better:
        c = c.transposed()
    return c._replace(batch=(*c.batch, *c.columns[:-1]), columns=c.columns[-1:])


def _with_whole_lines(c: Contraction) -> Contraction:
    """Orders rows that run differently in `a` and the output, so a block has lines of both."""
    *outer, last = c.rows
    line = CACHE_LINE // c.a.data.dtype.itemsize
    if last.a != 1 or last.size % line or not any(0 < axis.out < last.out for axis in outer):
        return c
    lines = last.map_strides(line.__mul__)._replace(size=last.size // line)
    return c._replace(rows=(lines, *outer, last._replace(size=line)))


def contract_on_cpu(p: PlanBuilder, c: Contraction, room: int) -> None:
    """Neither operand may have bounds."""
    c = _with_whole_lines(_oriented(c))
    batch, rows, columns, depth = map(count, c.axes)
    dtype = widened(c.out.dtype)
    tile = _choose_tile(p.target, dtype, c)
    tasks = min(_TASKS, ceil_div(batch * rows * columns * depth, _TASK_PRODUCTS))
    most_splits = max(min(depth // (2 * tile.depth), room // (batch * rows * columns * 4)), 1)
    height, width = _choose_block(tile, c, ceil_div(tasks, batch * most_splits))
    blocks = (ceil_div(rows, height), ceil_div(columns, width), batch)
    if batch > _TASKS and height * width * dtype.itemsize <= _SMALL_BLOCK_BYTES:
        tile = tile._replace(block_bytes=_SMALL_BLOCK_BYTES)

    def launch(c: Contraction, splits: int, stretch: int) -> None:
        chunk = even_share(stretch, tile.depth)
        dense = (c.columns[0].b == 1, c.columns[0].out == 1)
        arguments = (scalars((splits, *blocks)), scalars((height, width, stretch, chunk)))
        split_stride = Scalar(batch * rows * columns)
        groups = splits * blocks[0] * blocks[1] * batch
        p.launch(_contract, groups, tile, dense, c.for_launch(), *arguments, split_stride)

    wanted = ceil_div(tasks, blocks[0] * blocks[1] * batch)
    if 0 < c.batch[-1].a < c.depth[-1].a:  # As for the groups of a channels-last layer.
        wanted = max(wanted, depth // _SHARED_STEPS)
    split_depth(p, c, min(wanted, most_splits), 1, room, launch)


def _choose_block(tile: Tile, c: Contraction, tasks: int) -> tuple[int, int]:
    """The rows and columns of a task: the most that fit its cache and still make `tasks`."""

    def evened(size: int, most: int, multiple: int) -> int:
        return round_up(even_share(size, most // multiple * multiple), multiple)

    rows, columns, depth = map(count, (c.rows, c.columns, c.depth))
    itemsize = widened(c.out.dtype).itemsize
    width = evened(columns, _BLOCK_COLUMNS * 4 // itemsize, tile.columns)
    most_rows = min(_BLOCK_BYTES // (width * itemsize), _BLOCK_ROWS)
    if 2 * c.a.data.size > count(c.batch) * rows * depth:  # Its rows hardly overlap.
        most_rows = min(most_rows, _BLOCK_BYTES // (min(depth, tile.depth) * itemsize))
    height = evened(rows, most_rows, tile.rows)
    while ceil_div(rows, height) * ceil_div(columns, width) < tasks:
        if width > tile.columns and 2 * width >= height:
            width = round_up(width // 2, tile.columns)
        elif height > 16 * tile.rows:
            height = round_up(height // 2, tile.rows)
        else:
            break
    return height, width


def _contract(
    k: Builder,
    tile: Tile,
    dense: tuple[bool, bool],
    c: Contraction,
    tasks: Sequence[Value],
    extents: Sequence[Value],
    split_stride: Value,
) -> None:
    """A task owns a block of the output, and takes its stretch of the depth a chunk at a time.

    For each chunk it copies one narrow panel of `b` after another into the first cache, and runs
    all its rows of `a` past that. `a` is read where it lies, one broadcast element at a time:
    tables give the offset of each row and each step of depth, so any number of axes costs nothing.
    `dense` says whether columns are consecutive in `b`, and in the output.
    """
    split, row_block, column_block, batch = lang.unravel(k.group, tasks)
    height, width, stretch, chunk = extents
    left, origin = column_block * width, locate_flat(c.batch, batch)
    origin = origin._replace(out=origin.out + split * split_stride)
    block = _Block(k, tile, c, origin, row_block * height, height, adds_bias=split == 0)
    right = lang.minimum(left + width, count(c.columns))
    start, end = split * stretch, lang.minimum((split + 1) * stretch, count(c.depth))
    for first in k.range(start, end, chunk):
        steps, is_last = lang.minimum(chunk, end - first), first + chunk >= end
        block.list_steps(first, steps)
        for column in k.range(left, right, tile.columns):
            is_whole = column + tile.columns <= right
            with k.when(is_whole):
                block.pack_panel(column, None, steps, is_dense=dense[0])
            with k.otherwise():
                block.pack_panel(column, right - column, steps, is_dense=dense[0])
            kept = block.sums.at((column - left) * height)
            stores_vectors = is_last & is_whole if dense[1] else None
            following = column + tile.columns
            following = lang.where(following < right, following, left + steps * c.depth[-1].b)
            ahead = following if dense[0] else None
            block.multiply(kept, column, steps, first > start, stores_vectors, ahead)
            with k.when(is_last & ~is_whole if dense[1] else is_last):
                store = block.store_masked if dense[1] else block.store_elements
                store(kept, column, lang.minimum(tile.columns, right - column))


def _walk(k: Builder, axes: Axes, first: Value, length: Value) -> Iterator[tuple[Value, Axis]]:
    """Loops over `length` places from the flat index `first`, dividing only once for each row."""
    done = k.variable(0, k.index)
    with k.loop():
        before = done.value
        k.break_if(before >= length)
        coordinates = lang.unravel(first + before, sizes(axes))
        start, last = locate(axes, coordinates), axes[-1]
        run = lang.minimum(last.size - coordinates[-1], length - before)
        for step in k.range(run):
            offsets = (at + step * by for at, by in zip(start.strides, last.strides, strict=True))
            yield before + step, Axis(1, *offsets)
        done.value = before + run


class _Block:
    """A task's rows, and its scratch."""

    def __init__(
        self,
        k: Builder,
        tile: Tile,
        c: Contraction,
        origin: Axis,
        top: Value,
        height: Value,
        adds_bias: Value,
    ) -> None:
        self.k, self.tile, self.c, self.origin, self.adds_bias = k, tile, c, origin, adds_bias
        self.rows, dtype = lang.minimum(height, count(c.rows) - top), widened(c.out.dtype)
        self.a_rows, self.out_rows, self.bias_rows = (
            k.local(k.index, _BLOCK_ROWS) for _ in range(3)
        )
        self.a_steps, self.b_steps = k.local(k.index, tile.depth), k.local(k.index, tile.depth)
        self.panel = k.local(dtype, tile.depth * tile.columns)
        self.sums = k.local(dtype, tile.block_bytes // dtype.itemsize)
        """Of the chunks so far, as (panel, row, column)."""
        tables = [self.a_rows, self.out_rows] + ([] if c.bias is None else [self.bias_rows])
        for row, at in _walk(k, c.rows, top, self.rows):
            for table, offset in zip(tables, (at.a, at.out, at.bias), strict=False):
                table[row] = offset
        # Rows past the end repeat the last one or the last pair, so that every tile is whole.
        for row in k.range(self.rows, lang.minimum(self.rows + tile.rows, height)):
            for table in tables:
                table[row] = table[row - tile.neighbours]

    def list_steps(self, first: Value, steps: Value) -> None:
        for step, at in _walk(self.k, self.c.depth, first, steps):
            self.a_steps[step], self.b_steps[step] = at.a, at.b

    def pack_panel(self, left: Value, width: Value | None, steps: Value, *, is_dense: bool) -> None:
        """Copies `width` columns of `b`, or else a panel's worth."""
        tile, b, stride = self.tile, self.c.b, self.c.columns[0].b
        source = b.data.buffer.at(self.origin.b + b.shift + left * stride)
        for step in self.k.range(steps):
            offset = self.b_steps[step]
            for column in range(0, tile.columns, tile.lanes):
                mask = None if width is None else lang.first_lanes(tile.lanes, width - column)
                if is_dense:
                    vector = source.load(offset + column, tile.lanes, mask)
                else:
                    offsets = (lang.iota(tile.lanes, self.k.index) + column) * stride
                    vector = source.gather(offset, offsets, mask)
                self.panel.store(step * tile.columns + column, vector)

    def multiply(
        self,
        kept: Buffer,
        left: Value,
        steps: Value,
        resumes: Value,
        stores: Value | None,
        ahead: Value | None,
    ) -> None:
        """Adds the panel's products to the sums in `kept`; if `stores`, writes the totals out.

        Meanwhile it asks for the next panel, which lies `ahead` in `b`, a part with each tile.
        """
        k, tile = self.k, self.tile
        share, asked = lang.ceil_div(steps * tile.rows, self.rows), k.variable(0, k.index)
        columns = range(0, tile.columns, tile.lanes)
        a = self.c.a.data.buffer.at(self.origin.a + self.c.a.shift)
        for top in k.range(0, self.rows, tile.rows):
            if ahead is not None:
                first, asked.value = asked.value, lang.minimum(asked.value + share, steps)
                self._fetch_panel(ahead, first, asked.value)
            sums = self._products(a, top, steps)
            held = kept.at(top * tile.columns)
            places = list(itertools.product(range(tile.rows), columns))
            with k.when(resumes):
                for (row, column), total in zip(places, sums, strict=True):
                    total.value += held.load(row * tile.columns + column, tile.lanes)
            if stores is not None:
                with k.when(stores):
                    for (row, column), total in zip(places, sums, strict=True):
                        self._store(top + row, left + column, total.value, 1)
            with nullcontext() if stores is None else k.otherwise():
                for (row, column), total in zip(places, sums, strict=True):
                    held.store(row * tile.columns + column, total.value)

    def _fetch_panel(self, left: Value, first: Value, end: Value) -> None:
        b = self.c.b
        source = b.data.buffer.at(self.origin.b + b.shift + left)
        for step in self.k.range(first, end):
            for column in range(0, self.tile.columns, CACHE_LINE // b.data.dtype.itemsize):
                source.prefetch(self.b_steps[step] + column)

    def _steps(self, a: Buffer, top: Value, steps: Value) -> Iterator[Value]:
        """The inner loop. A chunk of a row is too short for a CPU to foresee."""
        k, tile, line = self.k, self.tile, CACHE_LINE // a.dtype.itemsize
        if not tile.fetches_rows:
            yield from k.range(steps, unroll=2)
            return
        following = self.a_rows.at(lang.where(top + tile.rows < self.rows, top + tile.rows, 0))
        for first in k.range(0, steps, line):
            for row in range(tile.rows):
                a.prefetch(following[row] + self.a_steps[first])
            yield from k.range(first, lang.minimum(first + line, steps), unroll=2)

    def _products(self, a: Buffer, top: Value, steps: Value) -> list[Variable]:
        """Starting each chunk from zero also keeps long sums accurate."""
        k, tile = self.k, self.tile
        columns = range(0, tile.columns, tile.lanes)
        starts = [a.at(self.a_rows[top + row]) for row in range(0, tile.rows, tile.neighbours)]
        rows = [start.at(shift) for start in starts for shift in range(tile.neighbours)]
        sums = [[k.variable(0.0, self.panel.dtype, tile.lanes) for _ in columns] for _ in rows]
        for step in self._steps(a, top, steps):
            offset = self.a_steps[step]
            vectors = [self.panel.load(step * tile.columns + x, tile.lanes) for x in columns]
            for row, line in zip(rows, sums, strict=True):
                element = row[offset]
                for vector, total in zip(vectors, line, strict=True):
                    total.value = lang.fma(element, vector, total.value)
        return [total for line in sums for total in line]

    def store_masked(self, kept: Buffer, left: Value, width: Value) -> None:
        """Writes the totals of a last, narrow panel, whose columns are consecutive."""
        tile = self.tile
        for row in self.k.range(self.rows):
            for column in range(0, tile.columns, tile.lanes):
                totals = kept.load(row * tile.columns + column, tile.lanes)
                self._store(
                    row, left + column, totals, 1, lang.first_lanes(tile.lanes, width - column)
                )

    def store_elements(self, kept: Buffer, left: Value, width: Value) -> None:
        """Writes a panel's totals one at a time, down each column."""
        for column in self.k.range(width):
            totals = kept.at(column)
            for row in self.k.range(self.rows, unroll=4):
                total = totals[row * self.tile.columns]
                self._store(row, left + column, total, self.c.columns[0].out)

    def _store(
        self, row: Value, column: Value, total: Value, stride: Term, mask: Value | None = None
    ) -> None:
        c, (axis,) = self.c, self.c.columns
        if c.bias is not None:
            lanes = 1 if isinstance(axis.bias, int) else total.lanes
            offset = self.origin.bias + column * axis.bias + self.bias_rows[row]
            total += lang.where(
                self.adds_bias, c.bias.buffer.load(offset, lanes, mask if lanes > 1 else None), 0.0
            )
        c.out.buffer.store(self.origin.out + column * stride + self.out_rows[row], total, mask)
