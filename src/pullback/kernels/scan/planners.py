"""Planning scans. Chunks follow from the shape and the target alone."""

from collections.abc import Sequence
from math import prod

from pullback.dtypes import float32, float64
from pullback.kernels.common.mapping import GROUP_THREADS, SHORT_ROW, TASK_ELEMENTS, gpu_lanes
from pullback.kernels.reduction import reducers
from pullback.kernels.reduction.planners import product_for, sum_dtype, sum_for
from pullback.kernels.scan.lines import Cut, Tiling, scan_lines
from pullback.ops.scans import CumulativeProduct, CumulativeSum, Scan
from pullback.planning.arguments import scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, collapse, has_wide_access
from pullback.rounding import ceil_div, next_power_of_two

_MOST_CHUNKS = 512
"""Of a line. Each chunk adds up the totals of those before it, one by one."""
_MOST_TILES = 512
"""Of a chunk on a GPU, if the above allows. It bounds the error of a sum in float32."""
_LEAST_TILES = 16
"""Of a chunk on a GPU. So few take less time than another launch."""
_CPU_TASKS = 16
"""With fewer lines than this, long ones are cut, although that reads them twice."""
_CPU_CHUNK = 4 * TASK_ELEMENTS
_SAFE_FACTORS = 8
"""The product of so many float32 never overflows a float64."""
_FEW_COLUMNS = 16
"""A GPU reads so few of them no better across than along."""


def plan_scan(p: PlanBuilder, op: Scan, *inputs: Operand) -> Operand:
    x = inputs[0]
    out, reducer = p.empty(*op.infer(*inputs), x.order), _reducer(p, op, x)
    along, (*sources, target) = _arrange(p, op.axis, [*inputs, out])
    tiling = _choose_tiling(p, along, op.reverse, [*sources, target])
    if (is_stepwise := _is_stepwise(p, op, x)) and along:
        tiling = tiling._replace(lanes=min(tiling.lanes, _SAFE_FACTORS))
    *outer, width = target.shape[:-1] if along else target.shape[1:]
    kept = (*outer, width if along else ceil_div(width, tiling.lanes))
    tiles = ceil_div(x.shape[op.axis], tiling.lanes * tiling.team if along else 1)
    cut = _choose_cut(p, tiling, prod(kept), tiles)
    cut = cut._replace(chunk=tiles, chunks=1) if is_stepwise else cut

    def launch(totals: Operand | None, target: Operand | None, name: str) -> None:
        groups = ceil_div(cut.lines, cut.group_lines) * cut.chunks
        arguments = (reducer, tiling, scalars(kept), Cut(*scalars(cut)), sources, totals, target)
        threads = GROUP_THREADS if p.target.is_gpu else 1
        p.launch(scan_lines, groups, *arguments, threads=threads, name=name)

    totals, name = None, op.name.lower()
    if cut.chunks > 1:
        shape = (len(reducer.empty_state), cut.chunks, cut.lines * (1 if along else tiling.lanes))
        totals = p.empty(shape, reducer.dtype)
        launch(totals, None, f"{name}_totals")
    launch(totals, target, name)
    return out


def _is_stepwise(p: PlanBuilder, op: Scan, x: Operand) -> bool:
    """Whether it multiplies plain float64, a few factors at a time and from left to right.

    That leaves the range only where a whole partial product does, and is several times quicker
    on a CPU than numbers whose exponent is held apart.
    """
    is_narrow = x.dtype.is_floating_point and x.dtype is not float64
    return is_narrow and not p.target.is_gpu and not isinstance(op, CumulativeSum)


def _reducer(p: PlanBuilder, op: Scan, x: Operand) -> reducers.Reducer:
    dtype, is_plain = sum_dtype(p, x.dtype), _is_stepwise(p, op, x)
    if isinstance(op, CumulativeSum):
        return sum_for(p, x.dtype)
    if isinstance(op, CumulativeProduct):
        return reducers.PlainProduct(dtype) if is_plain else product_for(p, x.dtype)
    return (reducers.PlainAffineMaps if is_plain else reducers.AffineMaps)(dtype)


def _arrange(p: PlanBuilder, axis: int, tensors: Sequence[Operand]) -> tuple[bool, list[Operand]]:
    """Whether vectors lie along the axis; and the tensors with it last if so, and else first."""
    out = tensors[-1]
    views = [x.expand(out.shape) for x in tensors]
    others = collapse([x.permute([a for a in out.order if a != axis]) for x in views])
    columns, stride = others[-1].axes()[-1]
    few = _FEW_COLUMNS if p.target.is_gpu else SHORT_ROW
    along = stride != 1 or (columns < few and columns < out.shape[axis])
    lines = [x.axes()[axis] for x in views]
    return along, [
        x.with_axes([*x.axes(), line] if along else [line, *x.axes()])
        for x, line in zip(others, lines, strict=True)
    ]


def _choose_tiling(p: PlanBuilder, along: bool, reverse: bool, views: Sequence[Operand]) -> Tiling:
    width = views[-1].shape[-1]
    if not p.target.is_gpu:
        most = p.target.lanes(float32) * (1 if along or len(views) > 2 else 2)
        return Tiling(along, reverse, min(max(next_power_of_two(width), 4), most), 1, False)
    if not along:
        return Tiling(along, reverse, 1, 1, False)
    lanes = max(gpu_lanes(p.target, views[0].dtype), 4)
    team = next((n for n in (1, 8, 32) if width <= lanes * n * max(n // 8, 1)), GROUP_THREADS)
    aligned = has_wide_access(lanes, *(x for x in views if x.strides[-1]))
    return Tiling(along, reverse, lanes, team, aligned)


def _choose_cut(p: PlanBuilder, tiling: Tiling, lines: int, tiles: int) -> Cut:
    if p.target.is_gpu:
        group_lines = GROUP_THREADS // tiling.team
        filling = 4 * p.target.multiprocessors // ceil_div(lines, group_lines)
        chunks = max(min(filling, tiles // _LEAST_TILES), ceil_div(tiles, _MOST_TILES))
    else:
        group_lines = max(TASK_ELEMENTS // (tiles * tiling.lanes), 1)
        chunks = tiles * tiling.lanes // _CPU_CHUNK if lines < _CPU_TASKS else 1
    chunk = ceil_div(tiles, min(max(chunks, 1), _MOST_CHUNKS))
    return Cut(lines, group_lines, tiles, chunk, ceil_div(tiles, chunk))
