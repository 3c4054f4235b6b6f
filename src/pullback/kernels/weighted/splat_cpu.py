"""A CPU's splat. A task owns a block of channels of one level, and adds to it in float64."""

from pullback import lang
from pullback.dtypes import float64, int32
from pullback.kernels.weighted.crews import Crew, choose_crew, prefetch, walk_sites
from pullback.kernels.weighted.sites import (
    KernelSites,
    PlannedSites,
    level_at,
    site_counts,
)
from pullback.lang import Builder, Value
from pullback.ops.weighted import Weighted
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

_VECTORS = 4
"""Of a block. More would locate each site less often, but leave fewer tasks."""


def splat(p: PlanBuilder, op: Weighted, sites: PlannedSites, values: Operand, out: Operand) -> None:
    batch, rows, heads, channels = out.shape
    crew = choose_crew(p, values, max(site_counts(op)), 1, _VECTORS)
    tasks = (len(op.counts), batch, heads, ceil_div(channels, crew.block))
    sums = p.empty((*tasks[1:], rows * crew.block), float64)
    count = tasks[0] * sums.size // sums.shape[-1]
    arguments = (scalars(tasks), crew, sites, values, sums, out, Scalar(rows, int32))
    p.launch(_table_splat, count, *arguments)


def _table_splat(
    k: Builder,
    tasks: tuple[Value, ...],
    crew: Crew,
    sites: KernelSites,
    values: TensorRef,
    sums: TensorRef,
    out: TensorRef,
    rows: Value,
) -> None:
    """A task clears its sums, adds each query's sites in order, and rounds the sums."""
    number, sample, head, block = lang.unravel(k.group, tasks)
    level = level_at(k, sites, (number if sites.hash is None else head).to(int32))
    later = sites.levels[1:] if sites.hash is None else ()
    end_site = k.choose(number, [*(x.first_site for x in later), sites.per_item])
    end_row = k.choose(number, [*(x.first_row for x in later), rows])
    own = sums.buffer.at(sums.offset((sample, head, block)))
    vectors = crew.vectors_from(k, block * crew.block, out.shape[-1])

    def places(row: Value) -> list[Value]:
        return [row.to(k.index) * crew.block + n * crew.lanes for n in range(crew.vectors)]

    for row in k.range(level.first_row, end_row):
        for place in places(row):
            own.store(place, lang.constant(0, float64, crew.lanes))
    for query in k.range(0, values.shape[1], crew.queries):
        first, span = (sample, query, head), (level.first_site, end_site)
        prefetch(k, crew, first, sites.grid, sites.weights, values)
        for item, posted in walk_sites(k, crew, sites, first, span, level, float64):
            terms = [crew.load(values, values.offset(item), x).to(float64) for x in vectors]
            for taps in posted:
                for row, weight in zip(*taps, strict=True):
                    with k.when(row >= 0):
                        for place, term in zip(places(row), terms, strict=True):
                            own.store(place, lang.fma(weight, term, own.load(place, crew.lanes)))
    for row in k.range(level.first_row, end_row):
        for place, vector in zip(places(row), vectors, strict=True):
            total = own.load(place, crew.lanes).to(sites.rule.dtype)
            crew.store(out, out.offset((sample, row, head)), vector, total)
