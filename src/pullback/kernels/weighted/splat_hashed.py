"""A GPU's splat into hashed levels: atomic sums in fixed point, scaled for each level and channel.

A few levels are summed at a time, so that their words stay in the cache.
"""

import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

import numpy as np

from pullback import lang
from pullback.dtypes import DType, float32, int32, int64, to_numpy, uint32, widened
from pullback.kernels.common import fixed_point
from pullback.kernels.common.fixed_point import NOT_A_NUMBER
from pullback.kernels.common.mapping import Position, launch_map
from pullback.kernels.common.team import Team
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.sampling.points import T
from pullback.kernels.weighted.crews import Board, Crew, group_threads
from pullback.kernels.weighted.sites import KernelSites, PlannedSites, level_at, locate_site
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, next_power_of_two

_CACHED_BYTES = 16 << 20
"""Of the words that are in use at once."""
_LONGEST_RUN = 32
"""Queries for each thread. Neighbours that share a row share an atomic."""
_WIDEST = 4
"""Channels of a crew."""
_TAKEN = 4
"""Sums that a thread turns into numbers."""
_FLAGS = 16
"""In a word."""


class Sums(NamedTuple, Generic[T]):
    """Of some levels. Their rows and channels are one axis."""

    words: T
    """(N, levels, elements, words), with one int64 in place of two where atomics can add that."""
    flags: T
    """(N, levels, elements / 16): those of `fixed_point`."""
    largest: T
    """(N, levels, C): the magnitude of the largest term."""


def splat(p: PlanBuilder, sites: PlannedSites, values: Operand, out: Operand) -> None:
    (batch, queries, levels, channels), rows = values.shape, out.shape[1]
    dtype, elements = widened(values.dtype), rows * channels
    team = 2 * min(next_power_of_two(channels), _WIDEST)
    filling = values.size // (2048 * p.target.multiprocessors)
    run = max(min(next_power_of_two(filling), _LONGEST_RUN), team)
    runs, threads = ceil_div(queries, run), group_threads(p)
    largest = p.empty((batch, levels, channels), uint32)
    flags = p.empty((batch, levels, ceil_div(elements, _FLAGS)), uint32)
    is_wide = dtype is float32 and p.target.has_wide_indices
    together = min(max(_CACHED_BYTES // (batch * elements * 2 * dtype.itemsize), 1), levels)
    count = 1 if is_wide else fixed_point.word_count(dtype)
    words = p.empty((batch, together, elements, count), int64 if is_wide else uint32)
    for x in (largest, flags, words):
        fill(p, x, 0)
    arguments = (sites, values, Scalar(run))
    launch_map(p, _find_largest, (batch, runs, levels, channels), *arguments, largest, lanes=1)
    for first in range(0, levels, together):
        size = min(together, levels - first)
        sums = Sums(words, flags.narrow(1, first, size), largest.narrow(1, first, size))
        work = (batch, runs, size, ceil_div(2 * channels, team))
        adding = (*arguments, scalars(work), Crew(team, team), Scalar(first), sums)
        p.launch(_add_taps, ceil_div(math.prod(work) * team, threads), *adding, threads=threads)
        part = p.reshape(out.narrow(2, first, size).move_axis(2, 1), (batch, size, elements))
        shape, terms = (batch, size, ceil_div(elements, _TAKEN)), Scalar(queries * sites.taps)
        launch_map(p, _take_sums, shape, sums, terms, part, lanes=1)


def _find_largest(
    k: Builder, at: Position, sites: KernelSites, values: TensorRef, run: Value, largest: TensorRef
) -> None:
    """No share or slope of a linear tap passes 1, so the footprint's coefficients bound a term."""
    (sample, number, head, channel), found = at.coordinates, k.variable(0, uint32)
    level = level_at(k, sites, head.to(int32))
    most = float(np.finfo(to_numpy(sites.rule.dtype)).max)
    for query in k.range(number * run, lang.minimum((number + 1) * run, values.shape[1]), unroll=4):
        site = locate_site(k, sites, (sample, query, head), lang.constant(0, int32), level)
        value = values.load((*site.item, channel))
        for factor in site.weighted_footprint().derivative.values():
            size = fixed_point.magnitude(lang.minimum(abs(value * factor), most))
            counts = lang.isfinite(value) & lang.isfinite(factor) & site.is_placed
            found.value = lang.maximum(found.value, lang.where(counts, size, 0))
    place = largest.offset((sample, head, channel))
    with k.when(found.value > largest.buffer[place]):
        largest.buffer.atomic("max", place, found.value)


def _shift(largest: Value, terms: Value, dtype: DType) -> Value:
    """A weight sums up to three coefficients, for which two more bits are kept."""
    return fixed_point.scale_shift(largest + 1, terms.to(float32), dtype)


def _add_taps(
    k: Builder,
    sites: KernelSites,
    values: TensorRef,
    run: Value,
    work: Sequence[Value],
    crew: Crew,
    first_level: Value,
    sums: Sums[TensorRef],
) -> None:
    """A crew takes a run of queries in one level. A member takes one channel on one side in x.

    A hash leaves the low bits of x alone, so the atomics of a crew mostly share a sector.
    """
    team, (batch, queries, _, channels), dtype = Team(k, crew.team), values.shape, sites.rule.dtype
    sample, number, level, block = lang.unravel(k.group * team.count + team.number, work)
    side, channel = divmod(team.member, crew.team // 2)
    channel += block * (crew.team // 2)
    is_real, head = (sample < batch) & (channel < channels), first_level + level
    sample, channel = lang.minimum(sample, batch - 1), lang.minimum(channel, channels - 1)
    shift = _shift(sums.largest.load((sample, level, channel)), queries * sites.taps, dtype)
    scale, sizes = fixed_point.powers_of_two(shift, dtype), level_at(k, sites, head.to(int32))
    held = [(k.variable(-1, int32), k.variable(0, dtype)) for _ in range(sites.taps // 2)]

    def release(row: Value, total: Value, wanted: Value | None = None) -> None:
        with k.when(lang.all_of([row >= 0, is_real, wanted])):
            _add(k, sums, (sample, level), row * channels + channel, total)

    for step in k.range(0, run, crew.size):
        first = number * run + step
        queried = [lang.minimum(first + member, queries - 1) for member in range(crew.size)]
        own = [values.load((sample, query, head, channel)) for query in queried]
        item = sample, first + team.member, head
        site = locate_site(k, sites, item, lang.constant(0, int32), sizes)
        board = Board(k, crew, *([*x[::2], *x[1::2]] for x in (site.rows(), site.weights())))
        for member, value in enumerate(own):
            for (last, total), row, weight in zip(held, *board.read(member, side, 2), strict=True):
                moves = row != last.value
                release(last.value, total.value, moves)
                term = fixed_point.scaled(value * weight, *scale)
                last.value, total.value = row, lang.where(moves, term, total.value + term)
    for last, total in held:
        release(last.value, total.value)


def _add(
    k: Builder, sums: Sums[TensorRef], level: Sequence[Value], element: Value, term: Value
) -> None:
    place = sums.words.offset((*level, element))
    with k.when(lang.isfinite(term)):
        if sums.words.dtype is int64:
            sums.words.buffer.atomic("add", place, term.to(int64))
        else:
            fixed_point.add_words(sums.words.buffer, place, 1, fixed_point.to_words(term))
    with k.otherwise():
        flag = fixed_point.flag_of(term) << (element % _FLAGS * 2).to(uint32)
        sums.flags.buffer.atomic("or", sums.flags.offset((*level, element // _FLAGS)), flag)


def _take_sums(
    k: Builder, at: Position, sums: Sums[TensorRef], terms: Value, out: TensorRef
) -> None:
    """A thread turns a few sums into numbers, and clears them for the next levels."""
    (*level, first), dtype, size = at.coordinates, widened(out.dtype), out.shape[-1]
    count = 1 if sums.words.dtype is int64 else fixed_point.word_count(dtype)
    elements = [first + number * lang.ceil_div(size, _TAKEN) for number in range(_TAKEN)]
    loaded = [
        [sums.words.load((*level, x, n), 1, x < size) for n in range(count)] for x in elements
    ]
    results = [
        _as_number(sums, level, lang.minimum(element, size - 1), words, terms, dtype)
        for element, words in zip(elements, loaded, strict=True)
    ]
    for element, words, result in zip(elements, loaded, results, strict=True):
        out.store((*level, element), result, element < size)
        for place, word in enumerate(words):
            sums.words.store((*level, element, place), lang.constant(0, word.dtype), word != 0)


def _as_number(
    sums: Sums[TensorRef],
    level: Sequence[Value],
    element: Value,
    words: Sequence[Value],
    terms: Value,
    dtype: DType,
) -> Value:
    total = words[0].to(dtype) if len(words) == 1 else fixed_point.from_words(words, dtype)
    shift = _shift(sums.largest.load((*level, element % sums.largest.shape[-1])), terms, dtype)
    finite = fixed_point.scaled(total, *fixed_point.powers_of_two(-shift, dtype))
    flag = sums.flags.load((*level, element // _FLAGS)) >> (element % _FLAGS * 2).to(uint32) & 3
    special = lang.where(flag == NOT_A_NUMBER, math.nan, fixed_point.infinity(flag, dtype))
    return lang.where(flag == 0, finite, special)
