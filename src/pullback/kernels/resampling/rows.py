"""The CPU's schedule for resampling along the axis that is contiguous in memory.

Neighbouring results on that axis have different windows, and gathers are slow. So a task takes as
many rows as a vector has lanes, and turns them over: each lane is then a row, and a tap is one
whole vector.
"""

import functools
from collections.abc import Sequence
from math import prod

from pullback import lang
from pullback.dtypes import int32
from pullback.kernels.common.mapping import TASK_ELEMENTS, RowTasks
from pullback.kernels.pointwise import transpose
from pullback.kernels.resampling.axes import Row, Views
from pullback.kernels.resampling.direct import Tables
from pullback.kernels.resampling.maps import AxisMap
from pullback.kernels.resampling.tables import Table, taps
from pullback.lang import Buffer, Builder, Value
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.rounding import ceil_div, round_up

_SPAN = 1024
"""The most columns of the input that a task holds."""
_PITCH = _SPAN + 16  # Keeps the lines in different sets of the cache.
_VECTORS = 4
"""Of a line that share each weight of the other axes."""


def try_rows(p: PlanBuilder, views: Views[Table], last: AxisMap, *, transposed: bool) -> bool:
    """Plans the pass, unless the windows of `last`, its fastest axis's map, are too long."""
    views = views.move_axis(max(axis for axis, table in enumerate(views.maps) if table), -1)
    reach = functools.partial(last.reach, transposed=transposed)
    side = transpose.square_side(p.target, views.x.dtype)
    if reach(side) > _SPAN:
        return False
    rows, width = prod(views.out.shape[:-1]), views.out.shape[-1]
    pieces = ceil_div(max(width // 2, reach(width)), _SPAN)
    while reach(piece := round_up(ceil_div(width, pieces), side)) > _SPAN:
        pieces += ceil_div(pieces, 8)
    task_rows = round_up(ceil_div(TASK_ELEMENTS, max(piece, reach(piece))), side)
    cut = RowTasks(rows, task_rows, ceil_div(width, piece), piece)
    p.launch(_resample_rows, cut.tasks, *views, cut.for_launch(), side)
    return True


def _resample_rows(
    k: Builder, x: TensorRef, out: TensorRef, tables: Tables, cut: RowTasks, side: int
) -> None:
    """A task takes a piece of some rows of the result, `side` rows at a time.

    It resamples the other axes into `lines`, turns those into `columns`, resamples the columns
    and turns them back. A block that passes the last row repeats it.
    """
    *outer_tables, table = tables
    assert table is not None
    left, right = cut.own_columns(k, out.shape[-1])
    base = table.first(left)
    span = table.first(right - 1) + table.length(right - 1) - base
    lines = k.local(table.dtype, side * _PITCH)
    columns = k.local(table.dtype, side * (_SPAN + 1))
    row_offsets = k.local(k.index, side)
    columns.store(side * _SPAN, lang.constant(0, table.dtype, side))
    for top in cut.own_rows(k, side):
        for line in k.range(side):
            outer = lang.unravel(lang.minimum(top + line, cut.rows - 1), out.shape[:-1])
            row_offsets[line] = out.offset(outer)
            _blend_line(k, x, outer_tables, outer, base, span, lines, line, side * _VECTORS)
        for column in k.range(0, span, side):
            square = [lines.load(line * _PITCH + column, side) for line in range(side)]
            for step, vector in enumerate(transpose.transposed(square)):
                columns.store((column + step) * side, vector)
        for column in k.range(left, right, side):
            square = transpose.transposed(_blend_columns(k, table, columns, base, column, side))
            with k.when(column + side <= right):
                _store_square(out, row_offsets, column, square, None)
            with k.otherwise():
                mask = lang.first_lanes(side, right - column)
                _store_square(out, row_offsets, column, square, mask)


def _blend_line(
    k: Builder,
    x: TensorRef,
    tables: Tables,
    outer: Sequence[Value],
    base: Value,
    span: Value,
    lines: Buffer,
    line: Value,
    lanes: int,
) -> None:
    """Resamples all axes but the last, for `span` columns from `base` on."""

    def blend(column: Value, mask: Value | None) -> None:
        total = k.variable(0, lines.dtype, lanes)
        for offset, weight, _ in taps(k, x, tables, outer, lines.dtype):
            value = Row(x, offset).load(base + column, lanes, mask)
            total.value = lang.fma(weight, value, total.value)
        lines.store(line * _PITCH + column, total.value)

    whole = span // lanes * lanes
    for column in k.range(0, whole, lanes):
        blend(column, None)
    with k.when(whole < span):
        blend(whole, lang.first_lanes(lanes, span - whole))


def _blend_columns(
    k: Builder, table: Table, columns: Buffer, base: Value, first: Value, side: int
) -> list[Value]:
    """`side` columns of the result. A tap outside its window reads the zeros after `columns`.

    A weight of 0 would not do: it would spread a neighbour that is not finite.
    """
    starts = table.first(first, side).to(int32) - base.to(int32)
    lengths = table.length(first, side).to(int32)
    # Reading these back from memory is quicker than taking lanes out of a vector.
    places = k.local(int32, side * _SPAN)
    totals = [k.variable(0, table.dtype, side) for _ in range(side)]
    for tap in k.range(table.taps):
        narrow = tap.to(int32)
        places.store(tap * side, lang.where(narrow < lengths, starts + narrow, _SPAN) * side)
        for step, total in enumerate(totals):
            value = columns.load(places[tap * side + step], side)
            total.value = lang.fma(table.weight(first + step, tap), value, total.value)
    return [total.value for total in totals]


def _store_square(
    out: TensorRef, row_offsets: Buffer, column: Value, square: Sequence[Value], mask: Value | None
) -> None:
    for line, vector in enumerate(square):
        Row(out, row_offsets[line]).store(column, vector, mask)
