"""A GPU's scatter of whole rows: a stable sort lists each destination's rows, which it then sums.

So each term is read once, and nothing is atomic. A crowded destination would keep all the others
waiting. So the list is cut into chunks, and those that have only one destination are summed first.
"""

from collections.abc import Iterator, Sequence
from math import isqrt
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import float32, float64, int32, widened
from pullback.kernels.common.mapping import Position, launch_map
from pullback.kernels.common.radix_sort import sort_keys
from pullback.kernels.gathering.indices import when_good
from pullback.lang import Builder, Term, Value, Variable
from pullback.ops.creation import Ramp
from pullback.ops.ordering import SearchSorted
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, even_share

_LEAST_ROWS, _LEAST_WIDTH, _LEAST_TERMS = 512, 32, 1 << 22
"""Fewer rows fit shared memory, and fewer terms take less time than the sort's launches."""
_TEAM, _MOST_COLUMNS = 32, 8
"""Threads that read a stretch of a row together, and the columns of each."""


class _Rows(NamedTuple):
    source: Any
    pairs: Any
    """(1, entries, 2): the destination of each entry of the list, and its row of the source."""
    partial: Any
    """(lines, chunks, columns)."""
    chunk: Any
    own: int
    """Columns for each thread."""


def suits_sorting(p: PlanBuilder, x: Operand, index: Operand, source: Operand) -> bool:
    """All are (lines, rows, columns)."""
    (lines, rows, width), count = x.shape, source.shape[1]
    is_shared = index.strides[2] == 0 and (lines == 1 or index.strides[0] == 0)
    is_large = rows >= _LEAST_ROWS and width >= _LEAST_WIDTH and source.size >= _LEAST_TERMS
    has_types = widened(x.dtype) is float32 and p.target.has_float64 and max(rows, count) < 2**30
    return is_shared and is_large and has_types


def scatter_sorted_rows(
    p: PlanBuilder, caller: str | None, x: Operand, index: Operand, source: Operand, out: Operand
) -> None:
    (lines, count, width), rows = source.shape, x.shape[1]
    keys = p.empty((1, count, 1), int32)
    launch_map(p, _row_keys, (count,), index, keys, Scalar(rows), caller, lanes=1)
    pairs = sort_keys(p, keys, rows)
    sorted_keys = p.reshape(pairs.narrow(2, 0, 1), (count,))
    starts = p.apply(SearchSorted(), sorted_keys, p.apply(Ramp(rows + 1, 0, rows, int32)))
    chunk, own = isqrt(count) // 4 + 16, even_share(ceil_div(width, _TEAM), _MOST_COLUMNS)
    partial = p.empty((lines, ceil_div(count, chunk), width), float64)
    listed, teams = _Rows(source, pairs, partial, Scalar(chunk), own), ceil_div(width, own * _TEAM)
    launch_map(p, _sum_chunks, (lines, count // chunk, teams, _TEAM), listed, lanes=1)
    launch_map(p, _sum_rows, (lines, rows, teams, _TEAM), listed, starts, x, out, lanes=1)


def _row_keys(
    k: Builder, at: Position, index: TensorRef, keys: TensorRef, rows: Value, caller: str | None
) -> None:
    """A bad position goes past the last row."""
    position, key = index.load((0, at.last, 0)), k.variable(rows.to(int32))
    with when_good(k, position, rows, caller):
        key.value = position.to(int32)
    keys.store((0, at.last, 0), key.value)


class _Totals:
    """A thread's sums, whose columns lie a team apart so that each load is of whole lines."""

    def __init__(self, k: Builder, at: Position, rows: _Rows, first: TensorRef | None) -> None:
        self._k, self._rows = k, rows
        self._line, self.row, team, member = at.coordinates
        self._columns = [(team * rows.own + turn) * _TEAM + member for turn in range(rows.own)]
        initial: Sequence[Term] = self._load(first, self.row) if first else [0.0] * rows.own
        self._sums: list[Variable] = [k.variable(x, float64) for x in initial]

    def _places(self, row: Value) -> Iterator[tuple[tuple[Value, ...], Value]]:
        return (((self._line, row, x), x < self._rows.source.shape[2]) for x in self._columns)

    def _load(self, x: TensorRef, row: Value) -> list[Value]:
        return [x.load(place, 1, exists).to(float64) for place, exists in self._places(row)]

    def add(self, x: TensorRef, row: Value) -> None:
        for total, term in zip(self._sums, self._load(x, row), strict=True):
            total.value += term

    def add_entries(self, first: Value, end: Value) -> None:
        for entry in self._k.range(first, end, unroll=2):
            self.add(self._rows.source, self._rows.pairs.load((0, entry, 1)))

    def store(self, out: TensorRef) -> None:
        for total, (place, exists) in zip(self._sums, self._places(self.row), strict=True):
            out.store(place, total.value.to(widened(out.dtype)), exists)


def _sum_chunks(k: Builder, at: Position, rows: _Rows) -> None:
    """A team sums a stretch of the rows of one chunk, if they all have one destination."""
    first = at.coordinates[1] * rows.chunk
    with k.when(rows.pairs.load((0, first, 0)) == rows.pairs.load((0, first + rows.chunk - 1, 0))):
        totals = _Totals(k, at, rows, None)
        totals.add_entries(first, first + rows.chunk)
        totals.store(rows.partial)


def _sum_rows(
    k: Builder, at: Position, rows: _Rows, starts: TensorRef, x: TensorRef, out: TensorRef
) -> None:
    """A team sums a stretch of one destination: some entries, whole chunks, and the rest."""
    totals, chunk = _Totals(k, at, rows, x), rows.chunk
    first, end = (starts.load((totals.row + step,)).to(k.index) for step in range(2))
    low, high = lang.ceil_div(first, chunk), end // chunk
    totals.add_entries(first, lang.minimum(low * chunk, end))
    for number in k.range(low, high, unroll=2):
        totals.add(rows.partial, number)
    totals.add_entries(lang.maximum(low, high) * chunk, end)
    totals.store(out)
