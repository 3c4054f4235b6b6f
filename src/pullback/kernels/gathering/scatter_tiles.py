"""A GPU's scatter in which each workgroup owns some of the result, and sums it in shared memory.

The tensors are cut into *boxes* of some lines and columns, each with the whole indexed axis, so no
term leaves its box. A box that fits shared memory is one workgroup's. A larger one deals its cells
out to several *tiles*, in turn, so that a crowded stretch of rows is shared by all. Its terms are
then first sorted by tile, in any order, since that of a sum of integers does not matter.
"""

import functools
from math import prod
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import DType, int32, int64, uint32, widened
from pullback.kernels.common.radix_sort import sums_before
from pullback.kernels.common.team import Team, in_flight
from pullback.kernels.gathering.indices import when_good
from pullback.kernels.gathering.sums import Sums, Terms, cell_words
from pullback.kernels.pointwise.elementwise import fill
from pullback.lang import Buffer, Builder, Target, Term, Value
from pullback.ops.scans import CumulativeSum
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, round_up

_TURN = 32
"""Neighbouring cells that go to one tile."""
_LEAST_COLUMNS = 4
"""In a box, whose rows then use at least half of each sector that they read."""
_FEW_TERMS = 1 << 13
"""One workgroup adds so many in the time of a few launches."""
_SORTED_TERMS, _LEAST_TILE = 1 << 17, 512
"""The fewest terms, and cells in a tile, that are worth a sort."""
_STEPS = 8
"""Terms for each thread that sorts."""


class _Cut(NamedTuple):
    """In a kernel these are values."""

    lines: Any
    columns: Any
    """Those of a box."""
    strips: Any
    """Boxes across the columns."""
    tiles: Any
    """In a box."""
    cells: Any
    """In a tile."""

    def corner(self, box: Value) -> tuple[Value, Value]:
        block, strip = divmod(box, self.strips)
        return block * self.lines, strip * self.columns


class _Scatter(NamedTuple):
    index: Any
    source: Any
    rows: Any
    """Of the result."""
    cut: _Cut

    @property
    def box_terms(self) -> Any:
        return self.cut.lines * self.source.shape[1] * self.cut.columns


class _Size(NamedTuple):
    """Of a workgroup."""

    cells: int
    threads: int


def _sizes(target: Target, dtype: DType) -> list[_Size]:
    """The second takes a whole multiprocessor, which then waits at its barriers."""
    kinds = (target.shared_bytes, 512), (target.large_shared_bytes, 1024)
    return [
        _Size(nbytes // (4 * _TURN * cell_words(dtype)) * _TURN, min(threads, target.max_threads))
        for nbytes, threads in kinds
        if nbytes
    ]


def try_scatter_in_shared(
    p: PlanBuilder,
    caller: str | None,
    x: Operand,
    index: Operand,
    source: Operand,
    out: Operand,
    may_sort: bool,
) -> bool:
    """All are (lines, rows, columns). It declines if a few workgroups would do all the work."""
    (lines, rows, width), sizes = x.shape, _sizes(p.target, x.dtype)
    least, groups = min(width, _LEAST_COLUMNS), 4 * p.target.multiprocessors
    if x.size == 0:
        return False

    def planned(size: _Size, cells: int, tiles: int) -> tuple[int, _Cut]:
        """Boxes of about so many `cells`, in at least so many `tiles` between them."""
        room = max(cells // rows, least)
        columns = width if room >= width else 1 << room.bit_length() - 1
        own_lines, strips = min(max(room // width, 1), lines), ceil_div(width, columns)
        boxes, whole = ceil_div(lines, own_lines) * strips, own_lines * rows * columns
        tiles = max(ceil_div(whole, size.cells), ceil_div(tiles, boxes))
        share = round_up(ceil_div(whole, tiles), _TURN)
        return boxes, _Cut(own_lines, columns, strips, tiles, share)

    def launch(size: _Size, boxes: int, cut: _Cut) -> bool:
        given = _Scatter(index, source, Scalar(rows), _Cut._make(scalars(cut)))
        lists = _sort(p, given, boxes, cut, caller) if cut.tiles > 1 else None
        arguments = (given, lists, x, out, size.cells, caller)
        p.launch(_scatter_tiles, boxes * cut.tiles, *arguments, threads=size.threads)
        return True

    if size := next((size for size in sizes if rows * least <= size.cells), None):
        enough = max(x.size // groups, _FEW_TERMS * x.size // (4 * (source.size + x.size)))
        boxes, cut = planned(size, min(size.cells, enough), 1)
        if 8 * boxes >= groups or source.size <= _FEW_TERMS * boxes:
            return launch(size, boxes, cut)
    if not may_sort or source.size < _SORTED_TERMS or 8 * x.size < _LEAST_TILE * groups:
        return False
    size = sizes[-1]  # Few run at once, so their terms stay in cache for the second pass.
    boxes, cut = planned(size, 0, min(groups, x.size // _LEAST_TILE))
    fits = cut.tiles <= _STEPS * _sorting_threads(p.target, x.dtype) and source.size < 2**30
    return fits and launch(size, boxes, cut)


def _sorting_threads(target: Target, dtype: DType) -> int:
    """A workgroup stages a pair for each of its terms, and has two counters for as many tiles."""
    room = max(target.large_shared_bytes // 2, target.shared_bytes)
    each = _STEPS * (2 * max(dtype.itemsize, 4) + 8) + 16
    return min(1 << (room // each).bit_length() - 1, 512)


def _sort(
    p: PlanBuilder, given: _Scatter, boxes: int, cut: _Cut, caller: str | None
) -> tuple[Operand, Operand]:
    """Pairs of a cell in a tile and a term's bits; and where those of each tile end."""
    source, threads = given.source, _sorting_threads(p.target, given.source.dtype)
    terms, chunk = source.shape[1] * cut.columns, _STEPS * threads
    fill(p, counts := p.empty((boxes * cut.tiles,), int32), 0)
    stretch = round_up(max(source.size // (8 * p.target.multiprocessors), 8 * cut.tiles), chunk)
    arguments = (given, Scalar(boxes), Scalar(stretch), counts)
    p.launch(_count_terms, boxes * ceil_div(terms, stretch), *arguments, threads=threads)
    pairs = p.empty((source.size, 2), int64 if source.dtype.itemsize == 8 else int32)
    lists = pairs, p.apply(CumulativeSum(0), counts)
    groups = boxes * ceil_div(terms, chunk)
    p.launch(_place_terms, groups, given, Scalar(boxes), counts, *lists, caller, threads=threads)
    return lists


class _Term(NamedTuple):
    exists: Value
    position: Value
    line: Value
    column: Value
    value: Value

    @staticmethod
    def load(given: _Scatter, box: Value, number: Value, exists: Value) -> "_Term":
        index, source, _, cut = given
        (top, left), (lines, count, width) = cut.corner(box), source.shape
        line, entry, column = lang.unravel(number, (cut.lines, count, cut.columns))
        at = top + line, entry, left + column
        exists &= (at[0] < lines) & (at[2] < width)
        return _Term(exists, index.load(at, 1, exists), line, column, source.load(at, 1, exists))

    def cell(self, given: _Scatter) -> Value:
        """In its box."""
        row: Value = self.line * given.rows + self.position.to(self.line.dtype)
        columns: Value = given.cut.columns
        return row * columns + self.column


def _box_terms(
    k: Builder, given: _Scatter, box: Value, first: Term, end: Value, caller: str | None
) -> Terms:
    for term in in_flight(k, first, end, functools.partial(_Term.load, given, box)):
        with k.when(term.exists), when_good(k, term.position, given.rows, caller):
            yield term.cell(given), term.value


def _dealt(cell: Value, cut: _Cut) -> tuple[Value, Value]:
    """Its tile, and its place there."""
    turn, tile = divmod(cell // _TURN, cut.tiles)
    return tile, turn * _TURN + cell % _TURN


def _cleared_tally(k: Builder, cut: _Cut) -> Buffer:
    tally = k.shared(int32, _STEPS * k.threads)
    for tile in k.range(k.thread, cut.tiles, k.threads):
        tally[tile] = 0
    k.barrier()
    return tally


def _count_terms(
    k: Builder, given: _Scatter, boxes: Value, stretch: Value, counts: TensorRef
) -> None:
    """A workgroup counts the terms for each tile in one stretch of a box."""
    (number, box), cut = divmod(k.group, boxes), given.cut
    end = lang.minimum((number + 1) * stretch, given.box_terms)
    tally = _cleared_tally(k, cut)
    for cell, _ in _box_terms(k, given, box, number * stretch, end, None):
        tally.atomic("add", _dealt(cell, cut)[0], 1)
    k.barrier()
    for tile in k.range(k.thread, cut.tiles, k.threads):
        with k.when(tally[tile] > 0):
            counts.buffer.atomic("add", box * cut.tiles + tile, tally[tile])


def _place_terms(
    k: Builder,
    given: _Scatter,
    boxes: Value,
    counts: TensorRef,
    pairs: TensorRef,
    ends: TensorRef,
    caller: str | None,
) -> None:
    """A workgroup sorts a chunk of terms in shared memory, and so writes each tile's as a run.

    The last chunks go first, since counting has left their indices in cache.
    """
    (number, box), cut, chunk = divmod(k.group, boxes), given.cut, _STEPS * k.threads
    number = (given.box_terms - 1) // chunk - number
    numbers = [number * chunk + step * k.threads + k.thread for step in range(_STEPS)]
    terms = [_Term.load(given, box, n, n < given.box_terms) for n in numbers]
    tally, ranks = _cleared_tally(k, cut), [k.variable(-1, int32) for _ in terms]
    for term, rank in zip(terms, ranks, strict=True):
        with k.when(term.exists), when_good(k, term.position, given.rows, caller):
            rank.value = tally.atomic("add", _dealt(term.cell(given), cut)[0], 1)
    k.barrier()
    moves, total = _reserve(k, tally, cut.tiles, box * cut.tiles, counts, ends)
    staged = k.shared(pairs.dtype, 2 * chunk)
    for term, rank in zip(terms, ranks, strict=True):
        with k.when(rank.value >= 0):
            cell, value = term.cell(given), term.value
            bits = (value.bitcast if value.dtype.is_floating_point else value.to)(pairs.dtype)
            place = tally[_dealt(cell, cut)[0]] + rank.value
            staged.store(2 * place, lang.pack([cell.to(pairs.dtype), bits]), aligned=True)
    k.barrier()
    for place in k.range(k.thread, total.to(k.index), k.threads, unroll=4):
        pair = staged.load(2 * place, 2, aligned=True)
        tile, own = _dealt(pair[0].to(k.index), cut)
        pairs.store(
            (place + moves[tile], 0), lang.pack([own.to(pairs.dtype), pair[1]]), aligned=True
        )


def _reserve(
    k: Builder, tally: Buffer, tiles: Value, first: Value, counts: TensorRef, ends: TensorRef
) -> tuple[Buffer, Value]:
    """Turns the tally into where each tile starts in the chunk, and takes as much from `counts`.

    It gives how far each tile's terms move from there to their list, and the number of all.
    """
    moves, whole, run = k.shared(int32, tally.memory.size), k.shared(int32, 1), k.variable(0, int32)
    share = lang.ceil_div(tiles, k.threads)
    own = k.thread * share, lang.minimum((k.thread + 1) * share, tiles)
    for tile in k.range(*own):
        run.value += tally[tile]
    (run.value,) = sums_before(Team(k, k.threads), [run.value])
    for tile in k.range(*own):
        with k.when((count := tally[tile]) > 0):
            left = counts.buffer.atomic("add", first + tile, -count)
            moves[tile] = ends.load((first + tile,)).to(int32) - left - run.value
        tally[tile] = run.value
        run.value += count
    with k.when(k.thread == k.threads - 1):
        whole[0] = run.value
    k.barrier()
    return moves, whole[0]


def _tile_terms(k: Builder, pairs: TensorRef, ends: TensorRef, dtype: DType) -> Terms:
    def load(number: Value, exists: Value) -> tuple[Value, Value]:
        return exists, pairs.load((lang.minimum(number, end - 1), 0), 2, aligned=True)

    first, end = (ends.load((at,), 1, at >= 0).to(k.index) for at in (k.group - 1, k.group))
    for exists, pair in in_flight(k, first, end, load):
        with k.when(exists):
            term = pair[1].bitcast(dtype) if dtype.is_floating_point else pair[1]
            yield pair[0].to(k.index), term


def _scatter_tiles(
    k: Builder,
    given: _Scatter,
    lists: tuple[TensorRef, TensorRef] | None,
    x: TensorRef,
    out: TensorRef,
    capacity: int,
    caller: str | None,
) -> None:
    """A workgroup clears its tile, goes through its terms once or twice, and adds `x` to it."""
    cut, dtype, count = given.cut, widened(x.dtype), given.source.shape[1]
    box, tile = divmod(k.group, cut.tiles)
    sums = Sums(k.shared(uint32, cell_words(dtype) * capacity), capacity, dtype, count)

    def terms(caller: str | None) -> Terms:
        if lists is None:
            return _box_terms(k, given, box, 0, given.box_terms, caller)
        return _tile_terms(k, *lists, dtype)

    for cell in k.range(k.thread, cut.cells, k.threads):
        for word in range(cell_words(dtype)):
            sums.words[cell + word * capacity] = 0
    k.barrier()
    if dtype.is_floating_point:
        sums.raise_exponents(k, terms(None))
        k.barrier()
    sums.add(k, terms(caller))
    k.barrier()
    (top, left), box_shape = cut.corner(box), (cut.lines, given.rows, cut.columns)

    def load(own: Value, exists: Value) -> tuple[Any, ...]:
        cell = (own // _TURN * cut.tiles + tile) * _TURN + own % _TURN
        line, row, column = lang.unravel(cell, box_shape)
        at = top + line, row, left + column
        exists &= (cell < prod(box_shape)) & (at[0] < x.shape[0]) & (at[2] < x.shape[2])
        return exists, own, at, x.load(at, 1, exists)

    for exists, own, at, base in in_flight(k, 0, cut.cells, load):
        with k.when(exists):
            out.store(at, sums.added_to(base, own))
