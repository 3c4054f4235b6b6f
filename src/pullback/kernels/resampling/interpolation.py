"""Plans interpolation and its transpose: the tables, and then one or more passes over the data."""

import functools
from collections.abc import Mapping

from pullback.dtypes import float32, widened
from pullback.kernels.operand import Operand
from pullback.kernels.planning import PlanBuilder, planner
from pullback.kernels.resampling.axes import in_memory_order
from pullback.kernels.resampling.direct import launch_direct, launch_pick
from pullback.kernels.resampling.maps import AxisMap, interpolation_map
from pullback.kernels.resampling.rows import try_rows
from pullback.kernels.resampling.tables import Table, plan_tables
from pullback.ops.resampling import NEAREST_MODES, InterpolateBackward, Interpolation

_FUSED_TAPS = 100
"""Axes share a pass while each result reads no more than this."""
_SHORT_ROW = 8


@planner(Interpolation)
def plan_interpolation(p: PlanBuilder, op: Interpolation, x: Operand) -> Operand:
    transposed = isinstance(op, InterpolateBackward)
    old, new = (op.size, x.shape[2:]) if transposed else (x.shape[2:], op.size)
    axes = enumerate(zip(old, new, op.scale_factors or [None] * len(old), strict=True), 2)
    maps = {axis: found for axis, sizes in axes if (found := interpolation_map(op, *sizes))}
    if not maps:
        return x
    if op.mode in NEAREST_MODES and not transposed:
        return _plan_picks(p, x, maps)
    return plan_separable(p, x, maps, transposed=transposed)


def _plan_picks(p: PlanBuilder, x: Operand, maps: Mapping[int, AxisMap]) -> Operand:
    tables = plan_tables(p, [*maps.values()], float32, transposed=False)
    shape = tuple(maps[axis].outputs if axis in maps else n for axis, n in enumerate(x.shape))
    out = p.empty(shape, x.dtype, x.order)
    views = in_memory_order(x, out, dict(zip(maps, tables, strict=True)))
    if not p.target.is_gpu and views.maps[-1] is None and views.out.shape[-1] < _SHORT_ROW:
        views = views.move_axis(-2, -1)
    launch_pick(p, views)
    return out


def plan_separable(
    p: PlanBuilder, x: Operand, maps: Mapping[int, AxisMap], *, transposed: bool
) -> Operand:
    """Applies the map of each axis, or the transposes. Between passes, half types stay wide."""
    dtype, order = x.dtype, x.order
    planned = plan_tables(p, [*maps.values()], widened(dtype), transposed=transposed)
    tables = dict(zip(maps, planned, strict=True))
    sizes = {axis: m.inputs if transposed else m.outputs for axis, m in maps.items()}
    shrinking_first = sorted(maps, key=lambda axis: sizes[axis] / x.shape[axis])
    # A CPU resamples the contiguous axis on its own, so its taps do not multiply the others'.
    apart = None if p.target.is_gpu else order[-1]
    passes = _group({axis: 1 if axis == apart else tables[axis].taps for axis in shrinking_first})
    for axes in passes:
        shape = tuple(sizes[axis] if axis in axes else n for axis, n in enumerate(x.shape))
        out = p.empty(shape, dtype if axes is passes[-1] else widened(dtype), order)
        last = maps[max(axes, key=out.order.index)]
        _launch_pass(p, x, out, {axis: tables[axis] for axis in axes}, last, transposed)
        x = out
    return x


def _group(taps: Mapping[int, int]) -> list[list[int]]:
    passes: list[list[int]] = []
    product = 1
    for axis, count in taps.items():
        product *= count
        if not passes or (product > _FUSED_TAPS and count > 1):
            passes.append([])
            product = count
        passes[-1].append(axis)
    return passes


def _launch_pass(
    p: PlanBuilder,
    x: Operand,
    out: Operand,
    tables: Mapping[int, Table],
    last: AxisMap,
    transposed: bool,
) -> None:
    """`last` is the map of the axis that is fastest in memory, of those in `tables`."""
    views = in_memory_order(x, out, tables)
    if not p.target.is_gpu and (views.maps[-1] or views.out.shape[-1] < _SHORT_ROW):
        fastest = max(axis for axis, table in enumerate(views.maps) if table)
        reach = functools.partial(last.reach, transposed=transposed)
        if try_rows(p, views.move_axis(fastest, -1), reach):
            return
    launch_direct(p, views)
