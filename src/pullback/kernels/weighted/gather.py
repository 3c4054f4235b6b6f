"""The kernels that read the table: weighted sums of its rows, and their products with values."""

import functools
import math
from collections.abc import Callable, Sequence

from pullback import lang
from pullback.kernels.common.team import Team
from pullback.kernels.sampling.reading import chain
from pullback.kernels.weighted.crews import (
    Board,
    Crew,
    Vector,
    choose_crew,
    is_planar,
    launch_crews,
    prefetch,
    vector_lanes,
    walk_sites,
)
from pullback.kernels.weighted.sites import (
    Item,
    KernelSites,
    PlannedSites,
    Site,
    locate_site,
    offsets,
)
from pullback.lang import Builder, Term, Value
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand

_TEAM, _WIDE_TEAM = 8, 16
"""GPU threads whose vectors fill a cache line; and for rows that those cannot hold at once."""
_GPU_VECTORS, _CPU_VECTORS = 4, 8
_PLANAR_CHANNELS = 8
_SUMMING_GROUPS, _MULTIPLYING_GROUPS = 4, 3
"""On a multiprocessor. Left alone, a compiler spares registers, and few loads are under way."""


def _crew(p: PlanBuilder, sites: PlannedSites, values: Operand) -> Crew:
    """In planes, neighbouring threads must have neighbouring queries. So each works alone."""
    choose = functools.partial(choose_crew, p, values, int(sites.per_item.value))
    if not p.target.is_gpu:
        return choose(1, _CPU_VECTORS)
    if is_planar(values):
        return choose(1, _PLANAR_CHANNELS // vector_lanes(p, values))
    crew = choose(_TEAM, _GPU_VECTORS)
    return crew if crew.is_one_block else choose(_WIDE_TEAM, _GPU_VECTORS)


def _cost(sites: PlannedSites, values: Operand) -> int:
    return int(sites.per_item.value) * sites.taps * (2 + values.shape[-1] // 4)


def launch_sums(p: PlanBuilder, sites: PlannedSites, table: Operand, out: Operand) -> None:
    crew, arguments = _crew(p, sites, out), (sites, table, out)
    launch_crews(p, _sum_rows, crew, out, *arguments, cost=_cost(sites, out), name="table_sample")


def launch_products(
    p: PlanBuilder,
    sites: PlannedSites,
    table: Operand,
    values: Operand,
    products: Operand | None,
    slopes: Operand | None,
) -> None:
    crew = _crew(p, sites, values)
    arguments, cost = (sites, table, values, products, slopes), _cost(sites, values)
    launch_crews(p, _multiply_rows, crew, values, *arguments, cost=cost, name="table_products")


def _load_row(crew: Crew, table: TensorRef, item: Item, row: Value, vector: Vector) -> Value:
    start = table.offset((item[0], 0, item[2])) + row * table.strides[1]
    return crew.load(table, start, vector, row >= 0)


def _sum_rows(
    k: Builder,
    item: Item,
    is_real: Value | None,
    crew: Crew,
    sites: KernelSites,
    table: TensorRef,
    out: TensorRef,
) -> None:
    """A crew keeps one block of an item's sums in registers, while it walks all the sites."""
    k.keep_resident(_SUMMING_GROUPS)
    prefetch(k, crew, item, sites.grid, sites.weights, out)
    for vectors in crew.blocks(k, out.shape[-1]):
        for own, posted in walk_sites(k, crew, sites, item, (0, sites.per_item)):
            sums = [k.variable(0, sites.rule.dtype, crew.lanes) for _ in vectors]
            for rows, weights in posted:
                for row, weight in zip(rows, weights, strict=True):
                    for total, vector in zip(sums, vectors, strict=True):
                        found = _load_row(crew, table, item, row, vector)
                        total.value = lang.fma(weight, found, total.value)
            for total, vector in zip(sums, vectors, strict=True):
                crew.store(out, out.offset(own), vector, total.value, is_real)


def _multiply_rows(
    k: Builder,
    item: Item,
    is_real: Value | None,
    crew: Crew,
    sites: KernelSites,
    table: TensorRef,
    values: TensorRef,
    products: TensorRef | None,
    slopes: TensorRef | None,
) -> None:
    """A crew multiplies the values by each tap's row. A site's own member then weighs its taps."""
    k.keep_resident(_MULTIPLYING_GROUPS - (crew.team > _TEAM))
    written = [x for x in (products, slopes) if x is not None]
    prefetch(k, crew, item, sites.grid, sites.weights, values, *written)
    for first in k.range(0, sites.per_item, crew.each):
        site = locate_site(k, sites, crew.spread(item), first + crew.members(k))
        board = Board(k, crew, site.rows())
        dots = [k.variable(0, sites.rule.dtype, site.exists.lanes) for _ in range(sites.taps)]
        for vectors in crew.blocks(k, values.shape[-1]):
            shares_of = functools.partial(_shares_of, k, crew, table, values, board, vectors)
            if k.target.is_gpu:
                found = _deal_in_team(k, crew, shares_of(item))
            else:
                found = _deal_in_lanes(k, crew, sites, item, shares_of)
            for dot, share in zip(dots, found, strict=True):
                dot.value += share
        _store_products(site, [dot.value for dot in dots], is_real, products, slopes)


Shares = Callable[[Term], list[Value]]
"""For a member's site, this thread's part of the dot product of each tap."""


def _shares_of(
    k: Builder,
    crew: Crew,
    table: TensorRef,
    values: TensorRef,
    board: Board,
    vectors: Sequence[Vector],
    item: Item,
) -> Shares:
    own = [(vector, crew.load(values, values.offset(item), vector)) for vector in vectors]

    def share(row: Value) -> Value:
        pairs = [(value, _load_row(crew, table, item, row, vector)) for vector, value in own]
        if k.target.is_gpu:  # Its lanes are only registers.
            pairs = [(a[lane], b[lane]) for a, b in pairs for lane in range(crew.lanes)]
        total = pairs[0][0] * pairs[0][1]
        for a, b in pairs[1:]:
            total = lang.fma(a, b, total)
        return lang.fold_lanes(total)

    return lambda member: [*map(share, board.read(member)[0])]


def _deal_in_team(k: Builder, crew: Crew, shares: Shares) -> list[Value]:
    """Sums the threads' shares, so that each ends with those of its own site.

    In each trade a thread gives away half of its sites, so there is less than one for each sum.
    """
    team = Team(k, crew.team)

    def sums(first: int, count: int) -> list[Value]:
        if count == 1:
            return shares(first)
        half = count // 2
        pairs = [*zip(sums(first, half), sums(first + half, half), strict=True)]
        is_upper = (team.member & half) != 0
        taken = team.trade([lang.where(is_upper, low, high) for low, high in pairs], half)
        return [lang.where(is_upper, b, a) + x for (a, b), x in zip(pairs, taken, strict=True)]

    found = sums(0, crew.team)
    team.end_round()
    return found


def _deal_in_lanes(
    k: Builder, crew: Crew, sites: KernelSites, item: Item, shares_of: Callable[[Item], Shares]
) -> list[Value]:
    arrays = [k.local(sites.rule.dtype, crew.size) for _ in range(sites.taps)]
    sample, query, head = item
    for step in k.repeat(crew.queries):
        shares = shares_of((sample, lang.minimum(query + step, sites.grid.shape[1] - 1), head))
        for number in k.repeat(crew.each):
            member = step * crew.each + number
            for array, share in zip(arrays, shares(member), strict=True):
                array[member] = share
    return [array.load(0, crew.size) for array in arrays]


def _store_products(
    site: Site,
    dots: Sequence[Value],
    is_real: Value | None,
    products: TensorRef | None,
    slopes: TensorRef | None,
) -> None:
    footprint, mask = site.footprint, lang.all_of([site.exists, is_real])
    dots = [lang.where(row >= 0, dot, 0.0) for row, dot in zip(site.rows(), dots, strict=True)]
    if products is not None:
        found = dots if site.sites.window else [footprint.interpolate(dots, footprint.derivative)]
        for slot, value in zip(site.slots, found, strict=True):
            result = lang.where(footprint.lost, math.nan, value)
            products.buffer.scatter(*offsets(products, site.item, slot), result, mask)
    if slopes is not None:
        weighted = site.weighted_footprint()
        rises = [weighted.interpolate(dots, weighted.raised(a)) for a in range(site.sites.rank)]
        for component, value in enumerate(chain(footprint, rises)):
            slopes.buffer.scatter(
                *offsets(slopes, site.item, site.slots[0], component), value, mask
            )
