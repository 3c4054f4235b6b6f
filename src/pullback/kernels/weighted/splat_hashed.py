"""A GPU's splat into hashed levels: atomic sums in fixed point, scaled for each level and channel.

A few levels are summed at a time, so that their words stay in the cache.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

import numpy as np

from pullback import lang
from pullback.dtypes import DType, float32, int32, int64, to_numpy, uint32, widened
from pullback.kernels.common import fixed_point
from pullback.kernels.common.fixed_point import NOT_A_NUMBER
from pullback.kernels.common.mapping import Position, launch_map
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.sampling.points import T
from pullback.kernels.weighted.sites import KernelSites, PlannedSites, Site, level_at, locate_site
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

_CACHED_BYTES = 16 << 20
_LONGEST_RUN = 16
"""Queries for each thread. Neighbours that share a row share an atomic."""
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
    run = min(max(values.size // (2048 * p.target.multiprocessors), 1), _LONGEST_RUN)
    runs = ceil_div(queries, run)
    largest = p.empty((batch, levels, channels), uint32)
    flags = p.empty((batch, levels, ceil_div(elements, _FLAGS)), uint32)
    is_wide = dtype is float32 and p.target.has_wide_indices
    together = min(max(_CACHED_BYTES // (batch * elements * 2 * dtype.itemsize), 1), levels)
    count = 1 if is_wide else fixed_point.word_count(dtype)
    words = p.empty((batch, together, elements, count), int64 if is_wide else uint32)
    for x in (largest, flags, words):
        fill(p, x, 0)
    shape = (batch, runs, levels, channels)
    launch_map(p, _find_largest, shape, sites, values, Scalar(run), largest, lanes=1)
    for first in range(0, levels, together):
        size = min(together, levels - first)
        sums = Sums(words, flags.narrow(1, first, size), largest.narrow(1, first, size))
        arguments = (sites, values, Scalar(run), Scalar(first), sums)
        launch_map(p, _add_taps, (batch, runs, size, 2, channels), *arguments, lanes=1)
        part = out.narrow(2, first, size).move_axis(2, 1)
        launch_map(p, _take_sums, part.shape, sums, Scalar(queries * sites.taps), part, lanes=1)


def _walk(
    k: Builder, sites: KernelSites, values: TensorRef, place: Sequence[Value], run: Value
) -> Iterator[tuple[Site, Value]]:
    """The site and the value of each query of one run."""
    sample, number, head, channel = place
    level = level_at(k, sites, head.to(int32))
    for query in k.range(number * run, lang.minimum((number + 1) * run, values.shape[1]), unroll=2):
        item = (sample, query, head)
        site = locate_site(k, sites, item, lang.constant(0, int32), level)
        yield site, values.load((*item, channel))


def _find_largest(
    k: Builder, at: Position, sites: KernelSites, values: TensorRef, run: Value, largest: TensorRef
) -> None:
    """No share or slope of a linear tap passes 1, so the footprint's coefficients bound a term."""
    found, dtype = k.variable(0, uint32), sites.rule.dtype
    for site, value in _walk(k, sites, values, at.coordinates, run):
        for factor in site.weighted_footprint().derivative.values():
            bound = lang.minimum(abs(value * factor), float(np.finfo(to_numpy(dtype)).max))
            counts = lang.isfinite(value) & lang.isfinite(factor) & site.is_placed
            size = lang.where(counts, fixed_point.magnitude(bound), 0)
            found.value = lang.maximum(found.value, size)
    sample, _, head, channel = at.coordinates
    place = largest.offset((sample, head, channel))
    with k.when(found.value > largest.buffer[place]):
        largest.buffer.atomic("max", place, found.value)


def _shift(largest: Value, terms: Value, dtype: DType) -> Value:
    """A weight sums up to three coefficients, for which two more bits are kept."""
    return fixed_point.scale_shift(largest + 1, terms.to(float32), dtype)


def _add_taps(
    k: Builder,
    at: Position,
    sites: KernelSites,
    values: TensorRef,
    run: Value,
    first: Value,
    sums: Sums[TensorRef],
) -> None:
    """A thread takes one channel of the taps on one side in x, for a run of queries.

    A hash leaves the low bits of x alone, so the atomics of neighbouring threads share a sector.
    """
    sample, number, level, side, channel = at.coordinates
    dtype, channels = sites.rule.dtype, values.shape[-1]
    shift = _shift(sums.largest.load((sample, level, channel)), values.shape[1] * sites.taps, dtype)
    scale = fixed_point.powers_of_two(shift, dtype)
    held = [(k.variable(-1, int32), k.variable(0, dtype)) for _ in range(sites.taps // 2)]

    def own(taps: Sequence[Value]) -> list[Value]:
        return [lang.where(side == 0, *taps[tap : tap + 2]) for tap in range(0, len(taps), 2)]

    def release(row: Value, total: Value, wanted: Value | None = None) -> None:
        with k.when(lang.all_of([row >= 0, wanted])):
            _add(k, sums, (sample, level), row * channels + channel, total)

    for site, value in _walk(k, sites, values, (sample, number, first + level, channel), run):
        for (last, total), row, weight in zip(
            held, own(site.rows()), own(site.weights()), strict=True
        ):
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
    """A thread turns one sum into a number, and clears it for the next levels."""
    *level, row, channel = at.coordinates
    dtype, element = widened(out.dtype), row * out.shape[-1] + channel
    count = 1 if sums.words.dtype is int64 else fixed_point.word_count(dtype)
    words = [sums.words.load((*level, element, place)) for place in range(count)]
    for place in range(count):
        sums.words.store((*level, element, place), lang.constant(0, sums.words.dtype))
    total = words[0].to(dtype) if count == 1 else fixed_point.from_words(words, dtype)
    shift = _shift(sums.largest.load((*level, channel)), terms, dtype)
    finite = fixed_point.scaled(total, *fixed_point.powers_of_two(-shift, dtype))
    flag = sums.flags.load((*level, element // _FLAGS)) >> (element % _FLAGS * 2).to(uint32) & 3
    special = lang.where(flag == NOT_A_NUMBER, math.nan, fixed_point.infinity(flag, dtype))
    at.store(out, lang.where(flag == 0, finite, special))
