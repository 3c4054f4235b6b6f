"""A CPU's splat. A task owns a block of channels of one level, and adds to it in a fixed order."""

from dataclasses import replace

from pullback import lang
from pullback.dtypes import float64, int32, widened
from pullback.kernels.weighted.crews import Crew, choose_crew, prefetch, walk_sites
from pullback.kernels.weighted.sites import KernelSites, PlannedSites, level_at, site_counts
from pullback.lang import Builder, Value
from pullback.ops.weighted import Weighted
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

_VECTORS = 4
"""Of a block. More would locate each site less often, but leave fewer tasks."""
_FEW_SITES = 4096
"""In a level. So few are summed well enough without float64, and then in the result itself."""


def splat(p: PlanBuilder, op: Weighted, sites: PlannedSites, values: Operand, out: Operand) -> None:
    (batch, rows, heads, channels), most = out.shape, max(site_counts(op))
    crew = choose_crew(p, values, most, 1, _VECTORS)
    blocks = ceil_div(channels, crew.block)
    dtype = widened(out.dtype) if values.shape[1] * most <= _FEW_SITES else float64
    if in_place := dtype is out.dtype:
        sums = out.with_axes([*out.axes()[:3], (blocks, crew.block), (crew.block, 1)])
    else:
        sums = p.empty((batch, rows, heads, blocks, crew.block), dtype, (0, 2, 3, 1, 4))
    tasks = scalars((len(op.counts), batch, heads, blocks))
    arguments = (tasks, crew, sites, values, sums, None if in_place else out, Scalar(rows, int32))
    p.launch(_table_splat, len(op.counts) * batch * heads * blocks, *arguments)


def _table_splat(
    k: Builder,
    tasks: tuple[Value, ...],
    crew: Crew,
    sites: KernelSites,
    values: TensorRef,
    sums: TensorRef,
    out: TensorRef | None,
    rows: Value,
) -> None:
    """A task clears its sums, adds each query's sites, and rounds the sums into `out` if need be.

    `sums` is (N, rows, heads, blocks, channels of a block).
    """
    number, sample, head, block = lang.unravel(k.group, tasks)
    level = level_at(k, sites, (number if sites.hash is None else head).to(int32))
    later = sites.levels[1:] if sites.hash is None else ()
    end_site = k.choose(number, [*(x.first_site for x in later), sites.per_item])
    end_row = k.choose(number, [*(x.first_row for x in later), rows])
    vectors = crew.vectors_from(k, block * crew.block, values.shape[-1])
    within = crew.vectors_from(k, 0, values.shape[-1] - block * crew.block)
    sums = replace(sums, buffer=sums.buffer.at(sums.offset((sample, 0, head, block))))

    def start(row: Value) -> Value:
        return row * sums.strides[1]

    def add(row: Value, weight: Value, terms: list[Value]) -> None:
        with k.when(row >= 0):
            for vector, term in zip(within, terms, strict=True):
                total = lang.fma(weight, term, crew.load(sums, start(row), vector))
                crew.store(sums, start(row), vector, total)

    for row in k.range(level.first_row, end_row):
        for vector in within:
            crew.store(sums, start(row), vector, lang.constant(0, sums.dtype, crew.lanes))
    for query in k.range(0, values.shape[1], crew.queries):
        first, span = (sample, query, head), (level.first_site, end_site)
        prefetch(k, crew, first, sites.grid, sites.weights, values)
        for item, posted in walk_sites(k, crew, sites, first, span, level, sums.dtype):
            terms = [crew.load(values, values.offset(item), x).to(sums.dtype) for x in vectors]
            for taps in posted:
                for row, weight in zip(*taps, strict=True):
                    add(row, weight, terms)
    if out is not None:
        for row in k.range(level.first_row, end_row):
            for own, vector in zip(within, vectors, strict=True):
                total = crew.load(sums, start(row), own).to(sites.rule.dtype)
                crew.store(out, out.offset((sample, row, head)), vector, total)
