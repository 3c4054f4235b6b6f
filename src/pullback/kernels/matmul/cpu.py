"""The CPU's schedule for contractions: blocks for the caches, and a tile in registers."""

from collections.abc import Sequence
from typing import NamedTuple

from pullback import lang
from pullback.dtypes import DType, int32, widened
from pullback.kernels.arguments import Scalar, TensorRef, scalars
from pullback.kernels.mapping import ceil_div, next_power_of_two, round_up
from pullback.kernels.matmul.contraction import (
    Axes,
    Contraction,
    count,
    locate,
    locate_flat,
    sizes,
    split_depth,
)
from pullback.kernels.odometer import Odometer
from pullback.kernels.planning import PlanBuilder
from pullback.lang import Buffer, Builder, Target, Value

_PANEL_BYTES = 16 << 10
_BLOCK_BYTES = 128 << 10
_BLOCK_ROWS = 600
_BLOCK_COLUMNS = 256
_TASKS = 32
"""Enough to share among many cores. It is not their number, which the bits must not follow."""
_TASK_PRODUCTS = 1 << 20


class Tile(NamedTuple):
    """The sums that stay in registers: `rows` by `vectors` of `lanes` columns."""

    rows: int
    vectors: int
    lanes: int
    depth: int
    """Steps in a panel of `b`."""

    @property
    def columns(self) -> int:
        return self.vectors * self.lanes


def _choose_tile(target: Target, dtype: DType, columns: int) -> Tile:
    lanes = min(target.lanes(dtype), max(next_power_of_two(columns), 4))
    needed = ceil_div(columns, lanes)
    # The widest that wastes little, since each row costs a load and a register for its address.
    widths = range(target.vector_registers // 8, 0, -1)
    vectors = next(v for v in widths if round_up(needed, v) <= needed * (1.2 if v > 2 else 1.35))
    rows = min((target.vector_registers - vectors - 1) // vectors, 6 if vectors > 2 else 8)
    depth = min(max(_PANEL_BYTES // (vectors * lanes * dtype.itemsize), 128), 256)
    return Tile(rows, vectors, lanes, depth)


def _oriented(c: Contraction) -> Contraction:
    """`c` with one axis of columns, along which vectors lie: the output's fastest if it is long."""
    last, columns = c.rows[-1], count(c.columns)
    is_run = last.a == 1 and (last.size >= 128 or len(c.rows) == 1)
    if is_run and last.size > columns if columns < 4 else is_run and last.out == 1:
        c = c.transposed()
    return c._replace(batch=(*c.batch, *c.columns[:-1]), columns=c.columns[-1:])


def contract_on_cpu(p: PlanBuilder, c: Contraction, room: int) -> None:
    """Neither operand may have bounds."""
    c = _oriented(c)
    batch, rows, columns, depth = map(count, (c.batch, c.rows, c.columns, c.depth))
    dtype = widened(c.out.dtype)
    tile = _choose_tile(p.target, dtype, columns)
    tasks = min(_TASKS, ceil_div(batch * rows * columns * depth, _TASK_PRODUCTS))
    most_splits = max(min(depth // (2 * tile.depth), room // (batch * rows * columns * 4)), 1)
    height, width = _choose_block(tile, dtype, rows, columns, ceil_div(tasks, batch * most_splits))
    blocks = (ceil_div(rows, height), ceil_div(columns, width), batch)

    def launch(c: Contraction, splits: int, stretch: int) -> None:
        chunk = ceil_div(stretch, ceil_div(stretch, tile.depth))
        dense = (c.columns[0].b == 1, c.columns[0].out == 1)
        arguments = (scalars((splits, *blocks)), scalars((height, width, stretch, chunk)))
        split_stride = Scalar(batch * rows * columns)
        groups = splits * blocks[0] * blocks[1] * batch
        p.launch(_contract, groups, tile, *dense, c.for_launch(), *arguments, split_stride)

    wanted = min(ceil_div(tasks, blocks[0] * blocks[1] * batch), most_splits)
    split_depth(p, c, wanted, 1, room, launch)


def _choose_block(tile: Tile, dtype: DType, rows: int, columns: int, count: int) -> tuple[int, int]:
    """The rows and columns of a task: the most that fit its cache and still make `count` tasks."""

    def evened(size: int, most: int, multiple: int) -> int:
        return round_up(ceil_div(size, ceil_div(size, most // multiple * multiple)), multiple)

    width = evened(columns, _BLOCK_COLUMNS // 2, tile.columns)
    height = evened(rows, min(_BLOCK_BYTES // (width * dtype.itemsize), _BLOCK_ROWS), tile.rows)
    while ceil_div(rows, height) * ceil_div(columns, width) < count:
        if width > tile.columns and 2 * width >= height:
            width = round_up(width // 2, tile.columns)
        elif height > 16 * tile.rows:
            height = round_up(height // 2, tile.rows)
        else:
            break
    return height, width


class _Block(NamedTuple):
    """A task's part of the output, and its scratch."""

    rows: Value
    columns: Value
    pitch: Value
    """Rows in `sums` for each panel."""
    a_rows: Buffer
    out_rows: Buffer
    bias_rows: Buffer
    sums: Buffer
    """(panel, row, column in the panel)"""


def _contract(
    k: Builder,
    tile: Tile,
    b_is_dense: bool,
    out_is_dense: bool,
    c: Contraction,
    tasks: Sequence[Value],
    extents: Sequence[Value],
    split_stride: Value,
) -> None:
    """A task owns a block of the output, and takes its stretch of the depth a chunk at a time.

    For each chunk it copies one narrow panel of `b` after another into the first cache, and runs
    all its rows of `a` past that. `a` is read where it lies, one broadcast element at a time:
    tables give the offset of each row and each step of depth, so any number of axes costs nothing.
    """
    split, row_block, column_block, batch = lang.unravel(k.group, tasks)
    height, width, stretch, chunk = extents
    dtype, (column_axis,) = widened(c.out.dtype), c.columns
    top, left = row_block * height, column_block * width
    origin = locate_flat(c.batch, batch)
    block = _Block(
        lang.minimum(height, count(c.rows) - top),
        lang.minimum(width, column_axis.size - left),
        height,
        *(k.local(k.index, _BLOCK_ROWS) for _ in range(3)),
        k.local(dtype, _BLOCK_BYTES // dtype.itemsize),
    )
    _list_rows(k, c, block, top, origin.a + c.a.shift)
    for index in k.range(0, height * width, tile.lanes):
        block.sums.store(index, lang.constant(0.0, dtype, tile.lanes))

    a_steps, b_steps = k.local(k.index, tile.depth), k.local(k.index, tile.depth)
    panel = k.local(dtype, tile.depth * tile.columns)
    end = lang.minimum((split + 1) * stretch, count(c.depth))
    for first in k.range(split * stretch, end, chunk):
        steps = lang.minimum(chunk, end - first)
        _list_steps(k, c.depth, first, steps, a_steps, b_steps)
        for column in k.range(0, block.columns, tile.columns):
            start = origin.b + c.b.shift + (left + column) * column_axis.b
            line = _Line(c.b.data, None if b_is_dense else column_axis.b, tile.lanes)
            _pack_panel(k, tile, line, start, block.columns - column, b_steps, steps, panel)
            for row in k.range(0, block.rows, tile.rows):
                _multiply(k, tile, c.a.data, block, row, column, a_steps, panel, steps)

    out_start = origin.out + split * split_stride + left * column_axis.out
    bias_start = origin.bias + left * column_axis.bias
    store = _store_rows if out_is_dense else _store_columns
    store(k, tile, c, block, out_start, bias_start, split == 0)


def _list_rows(k: Builder, c: Contraction, block: _Block, top: Value, a_start: Value) -> None:
    """Rows past the end repeat the last one, so that whole tiles can be read."""
    odometer = Odometer(k, sizes(c.rows), top)
    for row in k.range(block.rows):
        at = locate(c.rows, odometer.coordinates)
        block.a_rows[row], block.out_rows[row] = at.a + a_start, at.out
        if c.bias is not None:
            block.bias_rows[row] = at.bias
        odometer.advance()
    for row in k.range(block.rows, block.pitch):
        block.a_rows[row] = block.a_rows[block.rows - 1]


def _list_steps(k: Builder, axes: Axes, first: Value, steps: Value, a: Buffer, b: Buffer) -> None:
    odometer = Odometer(k, sizes(axes), first)
    for step in k.range(steps):
        at = locate(axes, odometer.coordinates)
        a[step], b[step] = at.a, at.b
        odometer.advance()


class _Line(NamedTuple):
    """Reads vectors of columns from `b`."""

    data: TensorRef
    stride: Value | int | None
    """None if they are consecutive."""
    lanes: int

    def load(self, start: Value, column: int, columns: Value | None) -> Value:
        mask = None if columns is None else lang.iota(self.lanes) < (columns - column).to(int32)
        if self.stride is None:
            return self.data.buffer.load(start + column, self.lanes, mask)
        offsets = (lang.iota(self.lanes, start.dtype) + column) * self.stride
        return self.data.buffer.gather(start, offsets, mask)


def _pack_panel(
    k: Builder,
    tile: Tile,
    line: _Line,
    start: Value,
    columns: Value,
    b_steps: Buffer,
    steps: Value,
    panel: Buffer,
) -> None:
    def pack(columns: Value | None) -> None:
        for step in k.range(steps):
            offset = start + b_steps[step]
            for column in range(0, tile.columns, tile.lanes):
                panel.store(step * tile.columns + column, line.load(offset, column, columns))

    with k.when(columns >= tile.columns):
        pack(None)
    with k.otherwise():
        pack(columns)


def _multiply(
    k: Builder,
    tile: Tile,
    a: TensorRef,
    block: _Block,
    top: Value,
    left: Value,
    a_steps: Buffer,
    panel: Buffer,
    steps: Value,
) -> None:
    """Adds one chunk to one tile. Starting each chunk from zero also keeps long sums accurate."""
    starts = [block.a_rows[top + row] for row in range(tile.rows)]
    columns = range(0, tile.columns, tile.lanes)
    sums = [[k.variable(0.0, panel.dtype, tile.lanes) for _ in columns] for _ in starts]
    for step in k.range(steps, unroll=2):
        offset = a_steps[step]
        vectors = [panel.load(step * tile.columns + column, tile.lanes) for column in columns]
        for start, line in zip(starts, sums, strict=True):
            element = a.buffer[start + offset]
            for vector, total in zip(vectors, line, strict=True):
                total.value = lang.fma(element, vector, total.value)
    corner = left * block.pitch + top * tile.columns
    for row, line in enumerate(sums):
        for column, total in zip(columns, line, strict=True):
            index = corner + (row * tile.columns + column)
            block.sums.store(index, block.sums.load(index, tile.lanes) + total.value)


def _sum_index(tile: Tile, block: _Block, row: Value, column: Value) -> Value:
    within = column % tile.columns
    return (column - within) * block.pitch + row * tile.columns + within


def _store_rows(
    k: Builder,
    tile: Tile,
    c: Contraction,
    block: _Block,
    out_start: Value,
    bias_start: Value,
    adds_bias: Value,
) -> None:
    """Writes vectors, where the columns are consecutive in the output."""
    whole = block.columns // tile.lanes * tile.lanes

    def store(row: Value, column: Value, mask: Value | None) -> None:
        value = block.sums.load(_sum_index(tile, block, row, column), tile.lanes)
        if c.bias is not None:
            stride, offset = c.columns[0].bias, bias_start + block.bias_rows[row]
            if isinstance(stride, int):
                bias = c.bias.buffer[offset]
            else:
                bias = c.bias.buffer.load(offset + column, tile.lanes, mask)
            value += lang.where(adds_bias, bias, 0.0)
        c.out.buffer.store(out_start + block.out_rows[row] + column, value, mask)

    for row in k.range(block.rows):
        for column in k.range(0, whole, tile.lanes):
            store(row, column, None)
        with k.when(whole < block.columns):
            store(row, whole, lang.iota(tile.lanes) < (block.columns - whole).to(int32))


def _store_columns(
    k: Builder,
    tile: Tile,
    c: Contraction,
    block: _Block,
    out_start: Value,
    bias_start: Value,
    adds_bias: Value,
) -> None:
    """Writes single elements, down each column."""
    (axis,) = c.columns
    for column in k.range(block.columns):
        first = _sum_index(tile, block, lang.constant(0, k.index), column)
        for row in k.range(block.rows, unroll=4):
            value = block.sums[first + row * tile.columns]
            if c.bias is not None:
                bias = c.bias.buffer[bias_start + column * axis.bias + block.bias_rows[row]]
                value += lang.where(adds_bias, bias, 0.0)
            c.out.buffer[out_start + column * axis.out + block.out_rows[row]] = value
