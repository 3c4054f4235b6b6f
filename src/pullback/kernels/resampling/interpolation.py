"""Plans interpolation and its transpose: the tables, and then one or more passes over the data."""

from collections.abc import Mapping, Sequence
from math import prod

from pullback.dtypes import float32, widened
from pullback.graph import Shape
from pullback.kernels.resampling.axes import in_order, result_order
from pullback.kernels.resampling.direct import launch_direct, launch_pick
from pullback.kernels.resampling.maps import AxisMap, interpolation_map
from pullback.kernels.resampling.rows import try_rows
from pullback.kernels.resampling.tables import Table, plan_tables
from pullback.ops.resampling import NEAREST_MODES, InterpolateBackward, Interpolation
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand

_FUSED_TAPS = 100
"""Axes share a pass while each result reads no more than this."""
_FUSED_LOADS = 4.5
"""Past this many loads for each element moved, one more pass over memory is quicker."""
_SMALL = 1 << 20
"""Below this many elements, the cost of a launch outweighs that."""
_SHORT_ROW = 8
"""Fewer elements than this are not worth a CPU's vectors."""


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
    order = result_order(x)
    out = p.empty(shape, x.dtype, order)
    views = in_order(x, out, order, dict(zip(maps, tables, strict=True)))
    if not p.target.is_gpu and views.maps[-1] is None and views.out.shape[-1] < _SHORT_ROW:
        views = views.move_axis(-2, -1)
    launch_pick(p, views)
    return out


def plan_separable(
    p: PlanBuilder, x: Operand, maps: Mapping[int, AxisMap], *, transposed: bool
) -> Operand:
    """Applies the map of each axis, or the transposes. Between passes, half types stay wide."""
    dtype, order = x.dtype, result_order(x)
    planned = plan_tables(p, [*maps.values()], widened(dtype), transposed=transposed)
    tables = dict(zip(maps, planned, strict=True))
    sizes = {axis: m.inputs if transposed else m.outputs for axis, m in maps.items()}
    passes = _passes(p, x, order, sizes, tables)
    for axes in passes:
        shape = tuple(sizes[axis] if axis in axes else n for axis, n in enumerate(x.shape))
        out = p.empty(shape, dtype if axes is passes[-1] else widened(dtype), order)
        views = in_order(x, out, order, {axis: tables[axis] for axis in axes})
        staged = _staged_axis(p, x, order, axes)
        if staged is None or not try_rows(p, views, maps[staged], transposed=transposed):
            launch_direct(p, views)
        x = out
    return x


def _staged_axis(p: PlanBuilder, x: Operand, order: Shape, axes: Sequence[int]) -> int | None:
    """The axis that a CPU resamples in a stage of its own, since no vector fits within it."""
    place = max(map(order.index, axes))
    within = prod(x.shape[axis] for axis in order[place + 1 :])
    return order[place] if within < _SHORT_ROW and not p.target.is_gpu else None


def _passes(
    p: PlanBuilder, x: Operand, order: Shape, sizes: Mapping[int, int], tables: Mapping[int, Table]
) -> list[list[int]]:
    """The axes of each pass. Those that shrink go first, which keeps what lies between small."""
    growth = {axis: size / x.shape[axis] for axis, size in sizes.items()}

    def is_cheap(axes: list[int]) -> bool:
        blended = [axis for axis in axes if axis != _staged_axis(p, x, order, axes)]
        taps, grown = prod(tables[a].taps for a in blended), prod(growth[a] for a in blended)
        has_few_loads = x.size * (1 + grown) < _SMALL or taps * grown <= _FUSED_LOADS * (1 + grown)
        return len(blended) == 1 or (taps <= _FUSED_TAPS and has_few_loads)

    first, *others = sorted(sizes, key=growth.__getitem__)
    passes = [[first]]
    for axis in others:
        if is_cheap([*passes[-1], axis]):
            passes[-1].append(axis)
        else:
            passes.append([axis])
    return passes
