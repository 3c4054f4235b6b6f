"""A GPU's splat: the sites of each head are sorted by cell, and then summed in that order.

Crews take equal chunks of the sorted list, so the work is even however the points lie, and each
site's values are read once. A *column* is the taps that two cells share where they meet along x:
column j takes the right half of cell j - 1, and the left half of cell j. So a site adds to one even
column and one odd, and the sites of a column are adjacent in the list. A crew writes a column's
sums where it ends, and what it still holds where its chunk ends. Each pixel then adds up the few
sums that belong to it.
"""

import itertools
from collections.abc import Sequence
from typing import Generic, NamedTuple

from pullback import lang
from pullback.dtypes import int32, widened
from pullback.kernels.common.mapping import Position, launch_map
from pullback.kernels.common.radix_sort import find_starts, sort_keys
from pullback.kernels.sampling.points import N
from pullback.kernels.weighted.crews import Board, Crew, Vector, choose_crew, group_threads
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

_TEAM = 32
_HELD = 32
"""Sums in a thread's registers."""
_AHEAD = 4
"""Sites whose values are loaded together."""
_SHORTEST_CHUNK, _LONGEST_CHUNK = 32, 128


class Slots(NamedTuple, Generic[N]):
    """Where a list's sums lie: two for each chunk, and then those of the columns."""

    chunk: N
    chunks: N
    cells: N
    """And the key of a site that adds nothing."""
    is_sparse: bool
    """Whether a column is known by its last site, as those are fewer than the cells."""


def _unfinished(chunk: Value, parity: Term) -> Value:
    return 2 * chunk + parity


def _finished(slots: Slots[Value], column: Value, last_site: Value) -> Value:
    return 2 * slots.chunks + (2 * last_site + (column & 1) if slots.is_sparse else column)


def splat(p: PlanBuilder, op: Weighted, sites: PlannedSites, values: Operand, out: Operand) -> None:
    (batch, queries, heads, channels), cells = values.shape, sum(cell_counts(op))
    lists, length = batch * heads, queries * int(sites.per_item.value)
    keys = p.empty((batch, heads, length), int32)
    launch_map(p, _find_cells, keys.shape, sites, Scalar(cells, int32), keys, lanes=1)
    pairs = sort_keys(p, p.reshape(keys, (lists, length, 1)), cells)

    lanes = choose_crew(p, [values, out], 1, 1, 1).lanes
    crew = choose_crew(p, [values, out], 1, _TEAM, max(_HELD // (lanes * sites.taps), 1))
    filling = keys.size * crew.team // (2048 * p.target.multiprocessors)
    chunk = max(min(next_power_of_two(filling), _LONGEST_CHUNK), _SHORTEST_CHUNK)
    chunks, is_sparse = ceil_div(length, chunk), 2 * length <= cells
    slots = Slots(Scalar(chunk, int32), Scalar(chunks, int32), Scalar(cells, int32), is_sparse)
    count = 2 * chunks + (2 * length if is_sparse else cells + 1)
    sums = p.empty((lists, count, sites.taps // 2, channels), widened(values.dtype))
    threads, work = group_threads(p), scalars((batch, heads, chunks))
    groups = ceil_div(lists * chunks * crew.team, threads)
    arguments = (work, crew, sites, slots, pairs, values, sums, _AHEAD)
    p.launch(_sum_columns, groups, *arguments, threads=threads)

    starts, by_head = find_starts(p, pairs, cells + 1), out.move_axis(2, 1)
    launch_map(p, _sum_pixels, by_head.shape, sites, slots, starts, sums, by_head, lanes=lanes)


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
    slots: Slots[Value],
    pairs: TensorRef,
    values: TensorRef,
    sums: TensorRef,
    ahead: int,
) -> None:
    """A crew walks one chunk, with the sums of an even and an odd column in its registers."""
    number = k.group * (k.threads // crew.team) + k.thread // crew.team
    sample, head, chunk = lang.unravel(number, work)
    is_real, sample = sample < work[0], lang.minimum(sample, work[0] - 1)
    line, half = sample * work[1] + head, sites.taps // 2
    for vectors in crew.blocks(k, values.shape[-1]):
        held = [
            [[k.variable(0, sites.rule.dtype, crew.lanes) for _ in vectors] for _ in range(half)]
            for _ in range(2)
        ]
        for first in k.range(0, slots.chunk, crew.size):
            within = first + crew.members(k)
            posts = _post_site(k, sites, slots, pairs, (sample, head, line), chunk, within, is_real)
            board, group = Board(k, crew, *posts), min(ahead, crew.size)
            for member in k.range(0, crew.size, group):
                read = [board.read(member + step) for step in range(group)]
                loaded = []
                for (query, *_), _ in read:
                    start = values.offset((sample, query, head))
                    loaded.append([crew.load(values, start, x, query >= 0) for x in vectors])
                for ((_, *ends), weights), terms in zip(read, loaded, strict=True):
                    for parity, column in enumerate(held):
                        for totals, weight in zip(column, weights[parity::2], strict=True):
                            for total, term in zip(totals, terms, strict=True):
                                total.value = lang.fma(weight, term, total.value)
                        with k.when(ends[parity] >= 0):
                            _release(crew, sums, (line, ends[parity]), vectors, column)


def _post_site(
    k: Builder,
    sites: KernelSites,
    slots: Slots[Value],
    pairs: TensorRef,
    owner: Sequence[Value],
    chunk: Value,
    within: Value,
    is_real: Value,
) -> tuple[list[Value], list[Value]]:
    """A site's query; for each parity the slot to write after it, or -1; and its weights."""
    (sample, head, line), last = owner, pairs.shape[1] - 1
    position = chunk * slots.chunk + within
    key, origin = lang.lanes_of(pairs.load((line, lang.minimum(position, last)), 2, aligned=True))
    following = pairs.load((line, lang.minimum(position + 1, last)))
    counts = is_real & (position <= last) & (key < slots.cells)
    is_final = (position == last) | (following == slots.cells)
    query, number = divmod(origin, sites.per_item)
    weights = locate_site(k, sites, (sample, query, head), number).weights()
    posted = [lang.where(counts, query, -1)]
    for parity in range(2):
        column, next_column = (x + ((x ^ parity) & 1) for x in (key, following))
        held = lang.where(within == slots.chunk - 1, _unfinished(chunk, parity), -1)
        ends = is_final | (column != next_column)
        slot = lang.where(ends, _finished(slots, column, position), held)
        posted.append(lang.where(counts, slot, -1).to(int32))
    is_odd = (key & 1) == 1
    by_parity = [lang.where(is_odd, weights[tap ^ 1], x) for tap, x in enumerate(weights)]
    return [*posted, lang.constant(0, int32)], by_parity


def _release(
    crew: Crew,
    sums: TensorRef,
    slot: Sequence[Value],
    vectors: Sequence[Vector],
    column: Sequence[Sequence[lang.Variable]],
) -> None:
    for corner, totals in enumerate(column):
        for total, vector in zip(totals, vectors, strict=True):
            crew.store(sums, sums.offset((*slot, corner)), vector, total.value)
            total.value = 0


def _sum_pixels(
    k: Builder,
    at: Position,
    sites: KernelSites,
    slots: Slots[Value],
    starts: TensorRef,
    sums: TensorRef,
    out: TensorRef,
) -> None:
    """A thread adds up one vector of a pixel, from the column on each side of it but for x."""
    if at.mask is not None:  # Vectors divide the channels.
        return
    sample, head, row, channel = at.coordinates
    line, row = sample * out.shape[1] + head, row.to(int32)
    level = level_at(k, sites, level_number([x.first_row for x in sites.levels], row))
    pixel = lang.unravel(row - level.first_row, level.sizes)
    steps = pitches([size + 1 for size in level.sizes])
    total = k.variable(0, sites.rule.dtype, at.lanes)
    for corner, taps in enumerate(itertools.product(range(2), repeat=sites.rank - 1)):
        places = zip(pixel, (*taps, 0), steps, strict=True)
        column = sum(((x + 1 - tap) * step for x, tap, step in places), level.first_cell)
        first, last = starts.load((line, column - 1)), starts.load((line, column + 1)) - 1
        with k.when(first <= last):
            for chunk in k.range(first // slots.chunk, last // slots.chunk, unroll=8):
                slot = _unfinished(chunk, column & 1)
                total.value += sums.load((line, slot, corner, channel), at.lanes, aligned=True)
        place = sums.offset((line, _finished(slots, column, last), corner, channel))
        total.value += sums.buffer.load(place, at.lanes, first <= last, aligned=True)
    at.store(out, total.value, aligned=True)
