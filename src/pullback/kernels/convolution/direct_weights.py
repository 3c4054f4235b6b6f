"""The direct weight gradient, for depthwise and thin layers."""

import functools
from collections.abc import Sequence
from contextlib import ExitStack
from math import prod
from typing import Any

from pullback import lang
from pullback.dtypes import widened
from pullback.kernels.arguments import Scalar, TensorRef, scalars
from pullback.kernels.convolution.direct import with_dense_lanes
from pullback.kernels.convolution.geometry import SPATIAL, Correlation, Window
from pullback.kernels.convolution.stencil import (
    GROUP_AXIS,
    Tile,
    arranged,
    choose_tile,
    is_interior,
    lane_offsets,
    lanes_inside,
    launch_windows,
    source_coordinate,
    source_line,
)
from pullback.kernels.mapping import ceil_div
from pullback.kernels.odometer import Odometer
from pullback.kernels.planning import PlanBuilder
from pullback.kernels.reduction import fold_team, sum_into
from pullback.lang import Builder, Term, Value, Variable

_GPU_THREADS = 128
_GPU_TEAM = 32
_CPU_STEPS = 128
_GPU_STEPS = range(4, 512)


def weight_gradient_directly(p: PlanBuilder, c: Correlation) -> None:
    """Splits the tiles of `c.out` into runs, sums over each run, and then adds up the runs."""
    c = arranged(c)
    c = c._replace(source=with_dense_lanes(p, c, c.source))
    most_taps = 16 if p.target.is_gpu else (p.target.vector_registers - 1) // 2
    tile = choose_tile(p.target, c, 8, most_taps)
    team = _GPU_TEAM if p.target.is_gpu and not tile.across_groups else 1
    batch, groups, _, *tiles = tile.counts(c.out)
    tiles[-1] = ceil_div(tiles[-1], team)
    chunks = list(c.taps)
    chunks[tile.slide_axis] = ceil_div(chunks[tile.slide_axis], tile.chunk)
    jobs = [c.out_channels, c.in_channels, *chunks]
    jobs.insert(len(jobs) if tile.across_groups else 0, groups)
    total = batch * prod(tiles)
    steps = _run_length(p, c, total, prod(jobs) * team)
    runs = ceil_div(total, steps)
    weight = c.weight.move_axis(0, -1)
    weight = weight.with_axes([(1, 0), *weight.axes()])
    partial = weight if runs == 1 else p.empty((runs, *weight.shape[1:]), widened(weight.dtype))
    count = runs * prod(jobs)
    threads = _GPU_THREADS if p.target.is_gpu else 1
    p.launch(
        _correlate_weights,
        ceil_div(count * team, threads),
        *(tile, team, scalars((runs, *jobs)), Scalar(count)),
        *(scalars((batch, *tiles)), Scalar(steps), Scalar(total)),
        *(*launch_windows(tile, c), c.source, c.out, partial),
        threads=threads,
    )
    if runs > 1:
        sum_into(p, partial, weight)


def _run_length(p: PlanBuilder, c: Correlation, total: int, threads: int) -> int:
    """Tiles in a run: few enough to share out and to sum accurately, as workspace allows."""
    steps = _CPU_STEPS
    if p.target.is_gpu:
        steps = total * threads // (4096 * p.target.multiprocessors)
        steps = min(max(steps, _GPU_STEPS.start), _GPU_STEPS.stop)
    most_runs = max(c.out.size // (4 * c.weight.size), 1)
    return ceil_div(total, min(ceil_div(total, steps), most_runs))


def _correlate_weights(
    k: Builder,
    tile: Tile,
    team: int,
    jobs: Sequence[Value],
    count: Value,
    tiles: Sequence[Value],
    steps: Value,
    total: Value,
    windows: Sequence[Window],
    taps: Sequence[Any],
    source: TensorRef,
    grad: TensorRef,
    partial: TensorRef,
) -> None:
    """A job keeps the sums for one chunk of taps in registers, over one run of tiles.

    Where lanes lie along the width they are folded at the end; on a GPU those lanes are a team of
    threads. `partial` is (run, out channel, in channel, taps, group).
    """
    job, member = divmod(k.group * k.threads + k.thread, team)
    run, *rest = lang.unravel(lang.minimum(job, count - 1), jobs)
    group = rest.pop(-1 if tile.across_groups else 0)
    out_channel, channel, *first_taps = rest
    slide = tile.slide_axis
    # The last chunk steps back to stay whole, and leaves what it repeats to the one before.
    own_tap = first_taps[slide] * tile.chunk
    first_taps[slide] = lang.minimum(own_tap, taps[slide] - tile.chunk)
    sums = [k.variable(0.0, widened(grad.dtype), tile.lanes) for _ in range(tile.chunk)]

    odometer = Odometer(k, tiles, run * steps)
    for _ in k.range(lang.minimum(steps, total - run * steps)):
        sample, *position = odometer.coordinates
        position[-1] = position[-1] * team + member
        corner = tile.corner([sample, group, out_channel, *position])
        _add_tile(k, tile, sums, windows, source, grad, corner, channel, first_taps)
        odometer.advance()

    mask = None
    if tile.across_groups:
        mask = lanes_inside(tile, grad, [group, group * tile.lanes])
        group *= tile.lanes
    for tap, variable in enumerate(sums):
        value = variable.value
        if not tile.across_groups:
            value = fold_team(k, value, team) if team > 1 else lang.fold_lanes(value)
        where = first_taps.copy()
        where[slide] += tap
        with k.when((job < count) & (member == 0) & (where[slide] >= own_tap)):
            partial.store((run, out_channel, channel, *where, group), value, mask)


def _add_tile(
    k: Builder,
    tile: Tile,
    sums: Sequence[Variable],
    windows: Sequence[Window],
    source: TensorRef,
    grad: TensorRef,
    corner: Sequence[Value],
    channel: Value,
    first_taps: Sequence[Value],
) -> None:
    slide, lane = tile.slide_axis, tile.lane_axis
    spatial = list(map(source_coordinate, windows, corner[SPATIAL:], first_taps))
    first = [corner[0], corner[GROUP_AXIS], channel, *spatial]
    outer = zip(spatial[:slide], source.shape[SPATIAL:], strict=False)

    def add(*, at_edge: bool) -> None:
        lanes_left = grad.shape[lane] - corner[lane] if at_edge else None
        lane_stride = 1 if tile.across_groups else windows[-1].stride
        read = functools.cache(source_line(tile, source, first, lane_stride, lanes_left))
        mask = lanes_inside(tile, grad, corner) if at_edge else None
        with ExitStack() as nested:
            for output in range(tile.length):
                # Outputs past the end are skipped, since zero times an infinite input is NaN.
                if at_edge and output:
                    nested.enter_context(k.when(corner[slide] + output < grad.shape[slide]))
                offset = grad.offset(corner) + grad.strides[slide] * output
                if tile.out_is_dense:
                    factor = grad.buffer.load(offset, tile.lanes, mask)
                else:
                    factor = grad.buffer.gather(
                        offset, lane_offsets(tile, grad.strides[lane]), mask
                    )
                for tap, total in enumerate(sums):
                    value = read(output * windows[slide].stride + tap * windows[slide].dilation)
                    total.value = lang.fma(value, factor, total.value)

    inside = lang.all_of((at >= 0) & (at < size) for at, size in outer)
    with k.when(inside & (corner[lane] < grad.shape[lane])):
        if k.target.is_gpu:
            add(at_edge=True)
            return
        last_taps: list[Term] = list(first_taps)
        last_taps[slide] += tile.chunk - 1
        with k.when(is_interior(tile, source, grad, windows, corner, first_taps, last_taps)):
            add(at_edge=False)
        with k.otherwise():
            add(at_edge=True)
