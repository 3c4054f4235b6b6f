"""A GPU's splat: the sites of each head are sorted by cell, and then summed in that order.

Crews take equal chunks of the sorted list, so the work is even however the points lie, and each
site's values are read once. A *column* is the taps that two cells share where they meet along x:
column j takes the right half of cell j - 1, and the left half of cell j. So a site adds to one even
column and one odd, and the sites of a column are adjacent in the list. A crew writes a column's
sums where it ends, and what it still holds where its chunk ends. Each pixel then adds up the few
sums that belong to it. So that they stay few in a crowd, each run of chunks that lies within one
column is added up first.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from math import prod
from typing import Generic, NamedTuple

from pullback import lang
from pullback.dtypes import int32, widened
from pullback.kernels.common.mapping import Position, launch_map
from pullback.kernels.common.radix_sort import sort_keys
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.sampling.points import N, T
from pullback.kernels.weighted.crews import (
    Board,
    Crew,
    Vector,
    choose_crew,
    group_threads,
    vector_lanes,
)
from pullback.kernels.weighted.sites import (
    KernelSites,
    PlannedSites,
    cell_counts,
    level_at,
    level_number,
    locate_site,
    pitches,
)
from pullback.lang import Builder, Term, Value
from pullback.ops.weighted import Weighted
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, next_power_of_two

_LEAST_TEAM, _TEAM = 8, 32
"""Threads of a crew. Fewer would read too little of the list at once, so some have no channels."""
_HELD = 32
"""Sums in a thread's registers."""
_PIXEL_VECTORS = 2
"""For each thread, to spread the cost of finding a pixel's columns."""
_AHEAD = 4
"""Sites whose values are loaded together."""
_SHORTEST_CHUNK, _LONGEST_CHUNK = 32, 64
"""A longer one leaves fewer sums unfinished, but more heads then compete for the cache."""
_RUN = 32
"""Chunks."""

Column = Sequence[Sequence[lang.Variable]]
"""A thread's vectors, for each of a column's taps."""


class Columns(NamedTuple, Generic[T, N]):
    """What the crews leave for the pixels. Each head of each sample has a list."""

    sums: T
    """(lists, slots, taps, C), with two slots for each chunk, and then those of the columns."""
    spans: T
    """(lists, columns, 2): the position of each one's first site, and of that after its last."""
    chunk: N
    chunks: N
    cells: N
    """And the key of a site that adds nothing."""
    is_sparse: bool
    """Whether a column's slot follows from its last site, as sites are fewer than cells."""


KernelColumns = Columns[TensorRef, Value]


def _column_of(cell: Value, parity: Term) -> Value:
    return cell + ((cell ^ parity) & 1)


def _unfinished(chunk: Value, parity: Term) -> Value:
    return 2 * chunk + parity


def _finished(columns: KernelColumns, column: Value, last_site: Value) -> Value:
    return 2 * columns.chunks + (2 * last_site + (column & 1) if columns.is_sparse else column)


def splat(p: PlanBuilder, op: Weighted, sites: PlannedSites, values: Operand, out: Operand) -> None:
    (batch, queries, heads, channels), cells = values.shape, sum(cell_counts(op))
    lists, length = batch * heads, queries * int(sites.per_item.value)
    keys = p.empty((batch, heads, length), int32)
    launch_map(p, _find_cells, keys.shape, sites, Scalar(cells, int32), keys, lanes=1)
    pairs = sort_keys(p, p.reshape(keys, (lists, length, 1)), cells)

    lanes = vector_lanes(p, values)
    crew = choose_crew(p, values, 1, _TEAM, max(_HELD // (lanes * sites.taps), 1), _LEAST_TEAM)
    columns = _plan_columns(p, crew, pairs, cells, sites.taps, values)
    work, threads = (batch, heads, int(columns.chunks.value)), group_threads(p)
    arguments = (scalars(work), crew, sites, pairs, values, columns)
    p.launch(_sum_columns, ceil_div(prod(work) * crew.team, threads), *arguments, threads=threads)

    runs = (lists, (work[2] - 1) // _RUN, 2, sites.taps // 2, channels)
    launch_map(p, _sum_crowds, runs, pairs, columns, lanes=1)

    team = min(next_power_of_two(ceil_div(channels, lanes * _PIXEL_VECTORS)), _TEAM)
    crew = choose_crew(p, values, 1, team, _PIXEL_VECTORS)
    shape = (batch, heads, out.shape[1], crew.team)
    launch_map(p, _sum_pixels, shape, crew, sites, columns, out, lanes=1)


def _plan_columns(
    p: PlanBuilder, crew: Crew, pairs: Operand, cells: int, taps: int, values: Operand
) -> Columns[Operand, Scalar]:
    lists, length, _ = pairs.shape
    filling = lists * length * crew.team // (2048 * p.target.multiprocessors)
    longest = _LONGEST_CHUNK * max(crew.team // 16, 1)
    chunk = max(min(next_power_of_two(filling), longest), _SHORTEST_CHUNK)
    chunks, is_sparse = ceil_div(length, chunk), 2 * length <= cells
    slots = 2 * chunks + (2 * length if is_sparse else cells + 1)
    sums = p.empty((lists, slots, taps // 2, values.shape[-1]), widened(values.dtype))
    fill(p, spans := p.empty((lists, cells + 2, 2), int32), 0)
    sizes = Scalar(chunk, int32), Scalar(chunks, int32), Scalar(cells, int32)
    return Columns(sums, spans, *sizes, is_sparse)


def _find_cells(k: Builder, at: Position, sites: KernelSites, none: Value, keys: TensorRef) -> None:
    sample, head, position = at.coordinates
    query, number = divmod(position.to(int32), sites.per_item)
    cell = locate_site(k, sites, (sample, query, head), number).cell()
    at.store(keys, lang.where(cell < 0, none, cell))


def _sum_columns(
    k: Builder,
    work: Sequence[Value],
    crew: Crew,
    sites: KernelSites,
    pairs: TensorRef,
    values: TensorRef,
    columns: KernelColumns,
) -> None:
    """A crew walks one chunk, with the sums of an even and an odd column in its registers."""
    number = k.group * (k.threads // crew.team) + k.thread // crew.team
    sample, head, chunk = lang.unravel(number, work)
    is_real, sample = sample < work[0], lang.minimum(sample, work[0] - 1)
    line, start = sample * work[1] + head, chunk * columns.chunk + crew.members(k)
    for vectors in crew.blocks(k, values.shape[-1]):
        held = [
            [[k.variable(0, sites.rule.dtype, crew.lanes) for _ in vectors] for _ in range(taps)]
            for taps in [sites.taps // 2] * 2
        ]
        coming = k.variable(_load_entry(pairs, line, start))  # It is read a round ahead.
        for first in k.range(0, columns.chunk, crew.size):
            position, entry = start + first, coming.value
            key, origin, following = lang.lanes_of(entry)
            query, site = divmod(origin, sites.per_item)
            coming.value = _load_entry(pairs, line, position + crew.size)
            weights = locate_site(k, sites, (sample, query, head), site).weights()
            counts = is_real & (position < pairs.shape[1]) & (key < columns.cells)
            following = lang.where(position + 1 < pairs.shape[1], following, columns.cells)
            slots = _slots_after(k, columns, line, position, key, following, counts)
            by_parity = [lang.where(key & 1 == 1, weights[n ^ 1], x) for n, x in enumerate(weights)]
            board = Board(k, crew, [query, counts.to(int32), *slots], by_parity)
            _add_sites(k, crew, board, vectors, held, values, (sample, head, line), columns.sums)


def _load_entry(pairs: TensorRef, line: Value, position: Value) -> Value:
    """A site's key and its number, and the key after it."""
    own, after = (lang.minimum(position + step, pairs.shape[1] - 1) for step in range(2))
    pair = pairs.load((line, own), 2, aligned=True)
    return lang.pack(lang.lanes_of(pair, pairs.load((line, after))))


def _slots_after(
    k: Builder,
    columns: KernelColumns,
    line: Value,
    position: Value,
    key: Value,
    following: Value,
    counts: Value,
) -> list[Value]:
    """For each parity, the slot to write after a site, or -1. It also notes where columns end."""
    chunk, within = divmod(position.to(int32), columns.chunk)
    slots, after = [], (position + 1).to(int32)
    for parity in range(2):
        column, next_column = _column_of(key, parity), _column_of(following, parity)
        ends = (following == columns.cells) | (column != next_column)
        columns.spans.store((line, column, 1), after, counts & ends)
        columns.spans.store((line, next_column, 0), after, counts & (column != next_column))
        held = lang.where(within == columns.chunk - 1, _unfinished(chunk, parity), -1)
        slot = lang.where(ends, _finished(columns, column, after - 1), held)
        slots.append(lang.where(counts, slot, -1))
    return slots


def _add_sites(
    k: Builder,
    crew: Crew,
    board: Board,
    vectors: Sequence[Vector],
    held: Sequence[Column],
    values: TensorRef,
    owner: Sequence[Value],
    sums: TensorRef,
) -> None:
    """The sites that add nothing come last in a list, so no sum that they spoil is written."""
    (sample, head, line), group = owner, min(_AHEAD, crew.size)
    for member in k.range(0, crew.size, group):
        read = [board.read(member + step) for step in range(group)]
        k.break_if(read[0][0][1] == 0)
        starts = [values.offset((sample, query, head)) for (query, *_), _ in read]
        loaded = [[crew.load(values, start, x) for x in vectors] for start in starts]
        for ((_, _, *slots), weights), terms in zip(read, loaded, strict=True):
            for parity, (column, slot) in enumerate(zip(held, slots, strict=True)):
                for totals, weight in zip(column, weights[parity::2], strict=True):
                    for total, term in zip(totals, terms, strict=True):
                        total.value = lang.fma(weight, term, total.value)
                with k.when(slot >= 0):
                    _release(crew, sums, (line, slot), vectors, column)


def _release(
    crew: Crew, sums: TensorRef, slot: Sequence[Value], vectors: Sequence[Vector], column: Column
) -> None:
    for corner, totals in enumerate(column):
        for total, vector in zip(totals, vectors, strict=True):
            crew.store(sums, sums.offset((*slot, corner)), vector, total.value)
            total.value = 0


def _sum_crowds(k: Builder, at: Position, pairs: TensorRef, columns: KernelColumns) -> None:
    """If one column is unfinished in all the chunks of a run, the first gets the sum of them."""
    line, run, parity, *element = at.coordinates
    first, side = run * _RUN, parity.to(int32)
    early = pairs.load((line, (first + 1) * columns.chunk - 1))
    late = pairs.load((line, (first + _RUN) * columns.chunk))
    with k.when((_column_of(early, side) == _column_of(late, side)) & (late < columns.cells)):
        places = [(line, _unfinished(first + step, parity), *element) for step in range(_RUN)]
        columns.sums.store(places[0], lang.fold_lanes(lang.pack([*map(columns.sums.load, places)])))


def _summed_chunks(k: Builder, first: Value, end: Value) -> Iterator[Value]:
    """Those from `first` to `end`, but of a whole run only its first."""
    head = lang.minimum(lang.ceil_div(first, _RUN) * _RUN, end) - first
    runs = (end - first - head) // _RUN
    for step in k.range(end - first - runs * (_RUN - 1), unroll=4):
        yield first + step + lang.clamp(step - head, 0, runs) * (_RUN - 1)


def _sum_pixels(
    k: Builder, at: Position, crew: Crew, sites: KernelSites, columns: KernelColumns, out: TensorRef
) -> None:
    """A team adds up one pixel, from the column on each side of it on each axis but x."""
    sample, head, row, _ = at.coordinates
    line, row = sample * out.shape[2] + head, row.to(int32)
    level = level_at(k, sites, level_number([x.first_row for x in sites.levels], row))
    pixel = lang.unravel(row - level.first_row, level.sizes)
    steps, spans = pitches([size + 1 for size in level.sizes]), []
    for taps in itertools.product(range(2), repeat=sites.rank - 1):
        places = zip(pixel, (*taps, 0), steps, strict=True)
        column = sum(((x + 1 - tap) * step for x, tap, step in places), level.first_cell)
        spans.append((column, *lang.lanes_of(columns.spans.load((line, column), 2, aligned=True))))
    for vectors in crew.blocks(k, out.shape[-1]):
        totals = [k.variable(0, sites.rule.dtype, crew.lanes) for _ in vectors]
        add = functools.partial(_add_slot, crew, columns.sums, totals, vectors)
        for corner, (column, _, end) in enumerate(spans):
            add((line, _finished(columns, column, end - 1), corner), end > 0)
        for corner, (column, first, end) in enumerate(spans):
            last = lang.maximum(end - 1, 0)
            for chunk in _summed_chunks(k, first // columns.chunk, last // columns.chunk):
                add((line, _unfinished(chunk, column & 1), corner))
        for total, vector in zip(totals, vectors, strict=True):
            crew.store(out, out.offset((sample, row, head)), vector, total.value)


def _add_slot(
    crew: Crew,
    sums: TensorRef,
    totals: Sequence[lang.Variable],
    vectors: Sequence[Vector],
    place: Sequence[Term],
    wanted: Value | None = None,
) -> None:
    for total, vector in zip(totals, vectors, strict=True):
        total.value += crew.load(sums, sums.offset(place), vector, wanted)
