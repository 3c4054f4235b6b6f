"""A CPU's scatter: each task owns a tile of the destination, and adds to it in source order.

A line of the source is a list of terms, each with a key: its place in the line. Where a line has
several tiles, a stable counting sort first gives each its own terms. Floats add in float64, and no
tiling changes a bit of the result.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import DType, float64, int32, int64
from pullback.kernels.common.counting_sort import SegmentSort, plan_ends, span
from pullback.kernels.common.mapping import TASK_ELEMENTS, Position, launch_map
from pullback.kernels.gathering.indices import is_good, when_good
from pullback.kernels.gathering.scatter_rows import scatter_rows
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, even_share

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
    """Both are (line, entry), and then the column if a tile holds whole columns."""
    ends: Any = None
    """Once sorted, of the entries for each slab of rows in each `chunk` of a line."""
    chunk: Any = None
    caller: str | None = None
    """Whose fault a bad key is. Sorted entries have none that are bad."""


def scatter_in_tiles(
    p: PlanBuilder, caller: str | None, x: Operand, index: Operand, source: Operand, out: Operand
) -> None:
    lines, _, width = source.shape
    if width > 1 and index.strides[2] == 0 and source.shape[1] < 2**31 and x.size:
        scatter_rows(p, caller, x, index, source, out)
        return
    if width > 1 and x.shape[1] * _LANES <= _TILE:
        _scatter_columns(p, _Entries(index, source, caller=caller), x, out)
        return
    if width > 1:  # A line is then one long list of single terms.
        keys = p.empty(index.shape, _counter(out.size // lines))
        launch_map(p, _scatter_keys, index.shape, index, keys, Scalar(x.shape[1]), lanes=_LANES)
        index = keys
    x, index, source, out = (
        p.reshape(y, (lines, y.size // lines)) for y in (x, index, source, out)
    )
    entries, rows, count = _Entries(index, source, caller=caller), x.shape[1], source.shape[1]
    shift = _slab_shift(source, rows, lines)
    slabs = ceil_div(rows, 1 << shift)
    if slabs > 1 and count * slabs > TASK_ELEMENTS:
        entries = _sort(p, entries, rows, shift)
    task_lines = ceil_div(TASK_ELEMENTS, rows + count)
    tiling = scalars((task_lines, slabs, 1 << shift, 1, 1))
    p.launch(_scatter_tiles, ceil_div(lines, task_lines) * slabs, x, entries, out, tiling)


def _scatter_columns(p: PlanBuilder, entries: _Entries, x: Operand, out: Operand) -> None:
    """Each term has its own index, but a tile holds whole columns, so there is nothing to sort."""
    (lines, count, width), rows = entries.terms.shape, x.shape[1]
    columns = even_share(width, min(_TILE // max(rows, 1) // _LANES * _LANES, _TILE_COLUMNS))
    task_lines, pieces = ceil_div(TASK_ELEMENTS, (rows + count) * width), ceil_div(width, columns)
    tiling = scalars((task_lines, 1, rows, pieces, columns))
    p.launch(_scatter_tiles, ceil_div(lines, task_lines) * pieces, x, entries, out, tiling)


def _counter(count: int) -> DType:
    return int32 if count < 2**31 else int64


def _slab_shift(source: Operand, rows: int, tasks: int) -> int:
    """A slab has 2 ** shift rows: as many as fit a tile, or fewer if tasks would run short."""
    shift = _TILE.bit_length() - 1
    if rows <= 1 << shift and tasks >= _FEW_TASKS:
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
    keys, terms = (p.empty((lines, count), x) for x in (_counter(rows), entries.terms.dtype))
    ordered = _Entries(keys, terms, ends, Scalar(chunk))
    p.launch(_scatter_sort, lines * ends.shape[1], entries, ordered, Scalar(rows), Scalar(shift))
    return ordered


def _scatter_sort(
    k: Builder, entries: _Entries, ordered: _Entries, rows: Value, shift: Value
) -> None:
    """A task counting-sorts one chunk of one line. Terms move with their keys."""
    line, number = divmod(k.group, ordered.ends.shape[1])
    first, sort = number * ordered.chunk, SegmentSort(k, ordered.ends, (line, number))
    for places in sort.passes():
        for entry in k.range(first, lang.minimum(first + ordered.chunk, entries.keys.shape[1])):
            key = entries.keys.load((line, entry)).to(k.index)
            with when_good(k, key, rows, entries.caller):
                at = line, first + sort.take(key >> shift)
                with k.when(places):
                    ordered.keys.store(at, key)
                    ordered.terms.store(at, entries.terms.load((line, entry)))


def _own_entries(k: Builder, entries: _Entries, line: Value, slab: Value) -> Iterator[Value]:
    """All that may fall in a slab, in the source's order."""
    if entries.ends is None:
        yield from k.range(entries.keys.shape[1])
        return
    for number in k.range(entries.ends.shape[1]):
        for place in k.range(*span(entries.ends, (line, number), slab)):
            yield number * entries.chunk + place


def _runs(k: Builder, count: Value) -> Iterator[tuple[Value, Value | None]]:
    """The start and the mask of whole vectors, and then of a last one."""
    whole = count // _LANES * _LANES
    yield from ((start, None) for start in k.range(0, whole, _LANES))
    with k.when(whole < count):
        yield whole, lang.first_lanes(_LANES, count - whole)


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
    pitch = lang.ceil_div(width, _LANES) * _LANES  # So that the tile needs no masks.
    tile = k.local(float64 if x.dtype.is_floating_point else int64, _TILE)

    def cells(line: Value) -> Iterator[tuple[Value, tuple[Value, ...], Value | None]]:
        if not has_rows:
            yield from ((row, (line, top + row), mask) for row, mask in _runs(k, height))
            return
        for row in k.range(height):
            for column, mask in _runs(k, width):
                yield row * pitch + column, (line, top + row, left + column), mask

    def add_each(line: Value, entry: Value) -> None:
        for column in k.range(width):
            key = entries.keys.load(at := (line, entry, left + column)).to(k.index)
            with when_good(k, key, height, entries.caller):
                tile[key * pitch + column] += entries.terms.load(at).to(tile.dtype)

    for line in k.range(block * task_lines, lang.minimum((block + 1) * task_lines, x.shape[0])):
        for cell, at, mask in cells(line):
            tile.store(cell, x.load(at, _LANES, mask))
        for entry in _own_entries(k, entries, line, slab):
            if has_rows:
                add_each(line, entry)
                continue
            key = entries.keys.load((line, entry)).to(k.index)
            with k.when((key >= top) & (key < top + height)):
                tile[key - top] += entries.terms.load((line, entry)).to(tile.dtype)
            if entries.caller is not None:
                with k.otherwise():
                    k.require(is_good(key, x.shape[1]), entries.caller)
        for cell, at, mask in cells(line):
            out.store(at, tile.load(cell, _LANES), mask)
