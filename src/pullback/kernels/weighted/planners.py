"""The planners of weighted sums of samples, and of their transposes."""

from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.weighted import splat_cpu, splat_hashed, splat_sorted
from pullback.kernels.weighted.crews import in_vectors, is_planar
from pullback.kernels.weighted.gather import launch_products, launch_sums
from pullback.kernels.weighted.sites import plan_sites
from pullback.ops.weighted import TableProducts, TableSample, TableSplat, Weighted
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand

_REREAD = 8
"""Points for each row, from which a copy of the table pays."""
_BY_HEAD, _BY_CHANNEL = (0, 2, 1, 3), (0, 2, 3, 1)


def _suits_planes(p: PlanBuilder, op: Weighted) -> bool:
    """In a forward warp each query has one cell, which is too few reads to pay for a transpose."""
    return p.target.is_gpu and op.window == 2 and op.counts == (1,)


def _for_reading(p: PlanBuilder, op: Weighted, table: Operand, grid: Operand) -> Operand:
    """Rows that lie between those of other heads would fall in only a few sets of a CPU's cache."""
    if not p.target.is_gpu and grid.shape[1] * grid.shape[3] >= _REREAD * op.rows:
        return p.packed(table, _BY_HEAD)
    return in_vectors(p, table)


def plan_table_sample(p: PlanBuilder, op: TableSample, table: Operand, *rest: Operand) -> Operand:
    in_planes = _suits_planes(p, op) and is_planar(table)
    out = p.empty(*op.infer(table, *rest), _BY_CHANNEL if in_planes else None)
    if op.weight_count == 0:
        fill(p, out, 0)
    else:
        table = table if in_planes else _for_reading(p, op, table, rest[1])
        launch_sums(p, plan_sites(p, op, *rest), table, out)
    return out


def plan_table_products(
    p: PlanBuilder, op: TableProducts, table: Operand, values: Operand, *rest: Operand
) -> list[Operand]:
    weights, grid = rest[:2]
    # A window's products become the channels of an image of the queries.
    order = _BY_CHANNEL if op.window else None
    products = p.empty(weights.shape, weights.dtype, order) if op.products else None
    slopes = p.empty(grid.shape, grid.dtype) if op.slopes else None
    results = [x for x in (products, slopes) if x is not None]
    if values.size == 0:
        for x in results:
            fill(p, x, 0)
        return results
    if not (_suits_planes(p, op) and is_planar(table) and is_planar(values)):
        table, values = _for_reading(p, op, table, grid), in_vectors(p, values)
    launch_products(p, plan_sites(p, op, *rest), table, values, products, slopes)
    return results


def plan_table_splat(p: PlanBuilder, op: TableSplat, values: Operand, *rest: Operand) -> Operand:
    # Each hashed level lies apart from the others, so that it fits the cache.
    order = _BY_HEAD if op.hashed_rows else None
    out = p.empty(*op.infer(values, *rest), _BY_CHANNEL if _suits_planes(p, op) else order)
    if rest[0].size == 0:
        fill(p, out, 0)
        return out
    sites, values = plan_sites(p, op, *rest), in_vectors(p, values)
    if not p.target.is_gpu:
        splat_cpu.splat(p, op, sites, values, out)
    elif op.hashed_rows:
        splat_hashed.splat(p, sites, values, out)
    else:
        splat_sorted.splat(p, op, sites, values, out)
    return out
