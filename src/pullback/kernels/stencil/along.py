"""The second pass of a stencil: along x, from one of a group's arrays to the other."""

from collections.abc import Sequence
from typing import Any

from pullback import lang
from pullback.kernels.stencil.group import Cell, Group, Weight, accumulated
from pullback.lang import Value
from pullback.rounding import ceil_div

_UNROLLED_TAPS = 9
"""A dense filter with more in a plane loops over its rows."""


def filter_rows(g: Group) -> None:
    """Neighbouring threads take neighbouring rows, which lie in different banks."""
    room = g.room
    for cell in g.cells(1, room.tile.along * room.lanes, is_turned=True):
        with g.only_if(cell.is_live):
            lines = [] if room.is_dense else g.lines(2)
            for number in range(len(g.fields)):
                start = g.staged_at(number, cell.row, cell.column)
                planes = [_run(g, start, lines[number])] if lines else _dense(g, number, start)
                _store(g, number, cell, planes)


def _store(g: Group, number: int, cell: Cell, planes: Sequence[Sequence[Value]]) -> None:
    for plane, vectors in enumerate(planes):
        start = g.filtered_at(number, plane, cell)
        for at, vector in enumerate(vectors):
            g.filtered.store(start + at * vector.lanes, vector, aligned=True)


def _run(g: Group, start: Value, line: Sequence[Weight]) -> list[Value]:
    """A filtered run. It loads whole vectors, and shifts them in registers."""
    lanes, count = g.room.lanes, g.room.tile.along
    reach = count + ceil_div(len(line) - 1, lanes)
    loaded = [g.staged.load(start + at * lanes, lanes, aligned=True) for at in range(reach)]
    totals: list[Any] = [None] * count
    for tap, weight in enumerate(line):
        whole, part = divmod(tap, lanes)
        for at, total in enumerate(totals):
            x = loaded[at + whole]
            if part:
                x = lang.shuffle(x, loaded[at + whole + 1], range(part, part + lanes))
            totals[at] = accumulated(total, weight, x)
    return totals


def _dense(g: Group, number: int, start: Value) -> list[list[Value]]:
    """What a run of this plane adds through each tap along z. Rows are summed apart, to overlap."""
    k, room, field = g.k, g.room, g.fields[number]
    ((factor, table),) = field.factors
    depth, height, width = factor.taps
    sums = [
        [k.variable(0, room.dtype, room.lanes) for _ in range(room.tile.along)]
        for _ in range(depth)
    ]
    for y in range(height) if height * width <= _UNROLLED_TAPS else k.range(height):
        row = start + (y + field.skips[1]) * room.staged_pitch
        for z, own in enumerate(sums):
            line: list[Weight] = [None] * field.skips[2]
            line += [g.weight(factor, table, (y + z * height) * width + x) for x in range(width)]
            for total, value in zip(own, _run(g, row, line), strict=True):
                total.value += value
    return [[total.value for total in own] for own in sums]
