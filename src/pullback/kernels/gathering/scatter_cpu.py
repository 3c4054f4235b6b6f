"""A CPU's scatter: each task owns a tile of the destination, and adds to it in source order.

A line of the source is a list of entries, each a row of terms with one key: the row of the
destination that it is added to. Where a line has several tiles, a stable counting sort first gives
each its own entries. Floats add in float64, and no tiling changes a bit of the result.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import DType, float64, int32, int64
from pullback.kernels.common.counting_sort import SegmentSort, plan_ends, span
from pullback.kernels.common.mapping import TASK_ELEMENTS, Position, launch_map
from pullback.kernels.gathering.indices import is_good, when_good
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

_TILE = 1 << 14
"""Sums on a task's stack: 128 KiB, which stay in its cache."""
_TILE_COLUMNS = 512
"""Longer rows are cut into pieces, so that a tile still has many."""
_LANES = 8
"""Sums that are added at once: a cache line of them."""
_TASKS = 64
"""Enough to keep many cores busy."""
_TASK_TERMS = 1 << 16
"""The fewest that are worth another task."""
_FEW_TASKS = 4
"""With this many, sorting single terms costs more than the further tasks would gain."""
_SORT_CHUNKS = 128
"""The most in a line, since each tile visits them all."""


class _Entries(NamedTuple):
    """`Operand`s in a planner, and `TensorRef`s in a kernel."""

    keys: Any
    terms: Any
    """(line, entry), with a last axis if an entry has several."""
    ends: Any = None
    """Once sorted, of the entries for each slab of rows in each `chunk` of a line."""
    chunk: Any = None
    origins: Any = None
    """Rows of terms stay in place when their keys are sorted. This says where each is."""
    caller: str | None = None
    """Whose fault a bad key is. Sorted entries have none that are bad."""


def scatter_in_tiles(
    p: PlanBuilder, caller: str | None, x: Operand, index: Operand, source: Operand, out: Operand
) -> None:
    lines, _, width = source.shape
    if width > 1 and index.strides[2] != 0:
        # Each term has its own index, so a line is one long list of single terms.
        keys = p.empty(index.shape, _counter(out.size // lines))
        launch_map(p, _scatter_keys, index.shape, index, keys, Scalar(x.shape[1]), lanes=_LANES)
        index, width = keys, 1
    else:
        index = index.narrow(2, 0, 1)
    if width == 1:
        x, source, out = (p.reshape(y, (lines, y.size // lines)) for y in (x, source, out))
    entries = _Entries(p.reshape(index, source.shape[:2]), source, caller=caller)
    rows, count = x.shape[1], source.shape[1]
    pieces = ceil_div(width, _TILE_COLUMNS)
    columns = ceil_div(width, pieces)
    shift = _slab_shift(source, rows, lines * pieces, columns)
    slabs = ceil_div(rows, 1 << shift)
    if slabs > 1 and count * slabs > TASK_ELEMENTS:
        entries = _sort(p, entries, rows, shift)
    task_lines = ceil_div(TASK_ELEMENTS, (rows + count) * width)
    tiling = scalars((task_lines, slabs, 1 << shift, pieces, columns))
    p.launch(_scatter_tiles, ceil_div(lines, task_lines) * slabs * pieces, x, entries, out, tiling)


def _counter(count: int) -> DType:
    return int32 if count < 2**31 else int64


def _slab_shift(source: Operand, rows: int, tasks: int, columns: int) -> int:
    """A slab has 2 ** shift rows: as many as fit a tile, or fewer if tasks would run short."""
    shift = (_TILE // columns).bit_length() - 1
    if columns < _LANES and rows <= 1 << shift and tasks >= _FEW_TASKS:
        return shift
    wanted = min(_TASKS, source.size // _TASK_TERMS)
    while shift and wanted >= _FEW_TASKS and tasks * ceil_div(rows, 1 << shift) < wanted:
        shift -= 1
    return shift


def _scatter_keys(k: Builder, at: Position, index: TensorRef, keys: TensorRef, size: Value) -> None:
    """Turns each index into the flat place of its term in the line, or -1 if it is bad."""
    position = at.load(index)
    at.store(keys, lang.where(is_good(position, size), position * keys.shape[2] + at.last, -1))


def _sort(p: PlanBuilder, entries: _Entries, rows: int, shift: int) -> _Entries:
    """Sorts each chunk of each line by slab, and drops bad keys."""
    lines, count = entries.keys.shape
    slabs = ceil_div(rows, 1 << shift)
    chunk = max(TASK_ELEMENTS, 8 * slabs, ceil_div(count, _SORT_CHUNKS))
    ends = plan_ends(p, lines, ceil_div(count, chunk), slabs)
    ordered = _Entries(p.empty((lines, count), _counter(rows)), entries.terms, ends, Scalar(chunk))
    if entries.terms.rank == 2:
        ordered = ordered._replace(terms=p.empty((lines, count), entries.terms.dtype))
    else:
        ordered = ordered._replace(origins=p.empty((lines, count), _counter(count)))
    p.launch(_scatter_sort, lines * ends.shape[1], entries, ordered, Scalar(rows), Scalar(shift))
    return ordered


def _scatter_sort(
    k: Builder, entries: _Entries, ordered: _Entries, rows: Value, shift: Value
) -> None:
    """A task counting-sorts one chunk of one line. Single terms move with their keys."""
    line, number = divmod(k.group, ordered.ends.shape[1])
    first, sort = number * ordered.chunk, SegmentSort(k, ordered.ends, (line, number))
    for places in sort.passes():
        for entry in k.range(first, lang.minimum(first + ordered.chunk, entries.keys.shape[1])):
            key = entries.keys.load((line, entry)).to(k.index)
            with when_good(k, key, rows, entries.caller):
                at = line, first + sort.take(key >> shift)
                with k.when(places):
                    ordered.keys.store(at, key)
                    if ordered.origins is None:
                        ordered.terms.store(at, entries.terms.load((line, entry)))
                    else:
                        ordered.origins.store(at, entry)


def _own_entries(k: Builder, entries: _Entries, line: Value, slab: Value) -> Iterator[Value]:
    """All that may fall in a slab, in the source's order."""
    if entries.ends is None:
        yield from k.range(entries.keys.shape[1])
        return
    for number in k.range(entries.ends.shape[1]):
        for place in k.range(*span(entries.ends, (line, number), slab)):
            yield number * entries.chunk + place


def _runs(k: Builder, count: Value) -> Iterator[tuple[Value, int]]:
    """The start and the lanes of whole vectors, and then of single elements."""
    whole = count // _LANES * _LANES
    yield from ((start, _LANES) for start in k.range(0, whole, _LANES))
    yield from ((start, 1) for start in k.range(whole, count))


def _scatter_tiles(
    k: Builder, x: TensorRef, entries: _Entries, out: TensorRef, tiling: Sequence[Value]
) -> None:
    """A task takes one tile of each of a few lines: it loads the tile, adds to it and stores it."""
    task_lines, slabs, slab_rows, pieces, columns = tiling
    block, slab, piece = lang.unravel(k.group, (0, slabs, pieces))
    top, left = slab * slab_rows, piece * columns
    height = lang.minimum(slab_rows, x.shape[1] - top)
    has_rows = len(x.shape) == 3
    width = lang.minimum(columns, x.shape[-1] - left)
    tile = k.local(float64 if x.dtype.is_floating_point else int64, _TILE)

    def cells(line: Value) -> Iterator[tuple[Value, tuple[Value, ...], int]]:
        if not has_rows:
            yield from ((row, (line, top + row), lanes) for row, lanes in _runs(k, height))
            return
        for row in k.range(height):
            for column, lanes in _runs(k, width):
                yield row * width + column, (line, top + row, left + column), lanes

    def add(line: Value, entry: Value, row: Value) -> None:
        if not has_rows:
            tile[row] += entries.terms.load((line, entry)).to(tile.dtype)
            return
        origin = entry if entries.origins is None else entries.origins.load((line, entry))
        for column, lanes in _runs(k, width):
            terms = entries.terms.load((line, origin, left + column), lanes).to(tile.dtype)
            tile.store(row * width + column, tile.load(row * width + column, lanes) + terms)

    for line in k.range(block * task_lines, lang.minimum((block + 1) * task_lines, x.shape[0])):
        for cell, at, lanes in cells(line):
            tile.store(cell, x.load(at, lanes))
        for entry in _own_entries(k, entries, line, slab):
            key = entries.keys.load((line, entry)).to(k.index)
            with k.when((key >= top) & (key < top + height)):
                add(line, entry, key - top)
            if entries.caller is not None:
                with k.otherwise():
                    k.require(is_good(key, x.shape[1]), entries.caller)
        for cell, at, lanes in cells(line):
            out.store(at, tile.load(cell, lanes))
