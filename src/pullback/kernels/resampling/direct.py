"""Applying tables with no staging: each result reads its own taps from memory."""

import functools
from collections.abc import Sequence
from math import prod

from pullback import lang
from pullback.dtypes import widened
from pullback.kernels.common.mapping import (
    GROUP_THREADS,
    TASK_ELEMENTS,
    Position,
    gpu_lanes,
    launch_map,
)
from pullback.kernels.common.team import Team
from pullback.kernels.resampling.axes import Row, Views
from pullback.kernels.resampling.maps import LONG_BOX
from pullback.kernels.resampling.tables import Table, taps
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import has_wide_access
from pullback.rounding import ceil_div, round_up

_CPU_VECTORS = 8
"""Of channels that share the weights of a position."""
_GPU_PLANES = 4
"""That share them in a GPU thread, where channels are not adjacent."""
_UNROLLED_TAPS = 16
"""Of one result: as many as bicubic interpolation has."""
_MANY_RESULTS, _SMALL_TEAM = 1 << 17, 32
"""Enough to fill a GPU with a thread for each. With fewer, threads share a long box."""

Tables = Sequence[Table | None]


def launch_pick(p: PlanBuilder, views: Views[Table]) -> None:
    """For tables in which each result copies one element. It takes every dtype."""
    x, out, tables = views
    if p.target.is_gpu:
        lanes = gpu_lanes(p.target, x.dtype)
        lanes = lanes if has_wide_access(lanes, *([out] if tables[-1] else [x, out])) else 1
    else:
        lanes = p.target.register_lanes(x.dtype)
    launch_map(p, _pick, out.shape, *views, lanes=lanes, name="resample_pick")


def _pick(k: Builder, at: Position, x: TensorRef, out: TensorRef, tables: Tables) -> None:
    """A run along the last axis: one load if that axis passes through, and else a gather."""
    *outer, column = at.coordinates
    source = [table.first(c) if table else c for table, c in zip(tables, outer, strict=False)]
    wide = k.target.is_gpu
    if tables[-1] is None:
        value = x.load((*source, column), at.lanes, at.mask, aligned=wide)
    else:
        value = x.buffer.gather(
            x.offset(source), tables[-1].first(column, at.lanes) * x.strides[-1]
        )
    at.store(out, value, aligned=wide)


def launch_direct(p: PlanBuilder, views: Views[Table]) -> None:
    """Shares the weights of a position among many channels, however those lie in memory."""
    x, out, tables = views
    cost = prod(table.taps for table in tables if table)
    if _has_long_boxes(p, views):
        _launch_boxes(p, views.move_axis(next(i for i, table in enumerate(tables) if table), -1))
        return
    launch = functools.partial(launch_map, p, cost=cost, name="resample")
    if p.target.is_gpu:
        tables = _unroll(tables)
        lanes = gpu_lanes(p.target, x.dtype)
        has_runs = has_wide_access(lanes, x, out)
        planes = _GPU_PLANES if out.shape[0] > 2 else out.shape[0]
    else:
        widest = _CPU_VECTORS * p.target.lanes(widened(x.dtype))
        lanes = min(widest, 1 << (out.shape[-1].bit_length() - 1))
        has_runs, planes = True, 1
    if tables[-1] is None and has_runs:
        launch(_blend_run, out.shape, x, out, tables, lanes=lanes)
    else:
        shape = (ceil_div(out.shape[0], planes), *out.shape[1:])
        launch(_blend_planes, shape, x, out, tables, planes, lanes=1)


def _has_long_boxes(p: PlanBuilder, views: Views[Table]) -> bool:
    """Whether it only sums boxes on one axis, and the others offer little to do side by side."""
    (table, *others), last = [table for table in views.maps if table], views.maps[-1]
    if others or table.box is None or table.box.transposed or table.taps <= LONG_BOX:
        return False
    return last is not None or (p.target.is_gpu and views.out.size < _MANY_RESULTS)


def _launch_boxes(p: PlanBuilder, views: Views[Table]) -> None:
    (x, out, tables), threads = views, GROUP_THREADS if p.target.is_gpu else 1
    team = min(threads, _SMALL_TEAM) if out.size >= _MANY_RESULTS // _SMALL_TEAM else threads
    share = threads // team if p.target.is_gpu else ceil_div(TASK_ELEMENTS, x.size // out.size + 1)
    lanes = 4 if p.target.is_gpu else 4 * p.target.lanes(widened(x.dtype))
    arguments = (x, out, tables[-1], Scalar(share), team, lanes)
    p.launch(_sum_boxes, ceil_div(out.size, share), *arguments, threads=threads)


def _sum_boxes(
    k: Builder, x: TensorRef, out: TensorRef, table: Table, share: Value, size: int, lanes: int
) -> None:
    """A group takes a `share` of the results. A team strides through each one's box in vectors."""
    team, count = Team(k, size), prod(out.shape)
    for turn in k.range(0, share, team.count):
        number = k.group * share + turn + team.number
        *outer, column = at = lang.unravel(lang.minimum(number, count - 1), out.shape)
        first, length, weight = table.first(column), table.length(column), table.weight(column, 0)
        totals = k.variable(0, table.dtype, lanes)
        for tap in k.range(team.member * lanes, length, size * lanes):
            run = x.load((*outer, first + tap), lanes, lang.first_lanes(lanes, length - tap))
            totals.value = lang.fma(weight, run, totals.value)
        (total,) = team.total([lang.fold_lanes(totals.value)])
        with k.when((team.member == 0) & (number < count)):
            out.store(at, total)


def _unroll(tables: Tables) -> tuple[Table | None, ...]:
    """Unrolls the innermost axes, so that a GPU thread has many loads in flight."""
    unrolled, product = [], 1
    for table in reversed(tables):
        count = round_up(table.taps, 2) if table else 1
        product *= count
        unrolled.append(
            table._replace(unrolled=count) if table and product <= _UNROLLED_TAPS else table
        )
    return tuple(reversed(unrolled))


def _blend_run(k: Builder, at: Position, x: TensorRef, out: TensorRef, tables: Tables) -> None:
    """The last axis passes through, so a run of it shares its weights and loads whole vectors.

    A run that would pass the end of the axis overlaps the one before it, and so needs no mask.
    """
    *outer, column = at.coordinates
    if at.mask is not None:
        if k.target.is_gpu:
            return  # A GPU is given whole runs only.
        column = out.shape[-1] - at.lanes
    dtype, wide = widened(x.dtype), k.target.is_gpu
    total = k.variable(0, dtype, at.lanes)
    for offset, weight, mask in taps(k, x, tables[:-1], outer, dtype):
        value = Row(x, offset).load(column, at.lanes, mask, aligned=wide)
        total.value = lang.fma(weight, value, total.value)
    out.store((*outer, column), total.value, aligned=wide)


def _blend_planes(
    k: Builder, at: Position, x: TensorRef, out: TensorRef, tables: Tables, planes: int
) -> None:
    """A thread takes one position in several planes of the first axis, which share its weights."""
    block, *inner = at.coordinates
    dtype = widened(x.dtype)
    plane = block * planes + lang.iota(planes, k.index)
    offsets = lang.minimum(plane, out.shape[0] - 1) * x.strides[0]
    origin = (lang.constant(0, k.index), *inner)
    total = k.variable(0, dtype, planes)
    for offset, weight, mask in taps(k, x, tables, origin, dtype):
        total.value = lang.fma(weight, x.buffer.gather(offset, offsets, mask), total.value)
    out.buffer.scatter(
        out.offset(origin), plane * out.strides[0], total.value, plane < out.shape[0]
    )
