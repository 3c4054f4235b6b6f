"""The direct weight gradient, for depthwise and thin layers."""

import functools
import itertools
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from math import prod
from typing import Any

from pullback import lang
from pullback.dtypes import widened
from pullback.kernels.common.odometer import Odometer
from pullback.kernels.convolution.direct.tiles import (
    LONGEST_TILE,
    Place,
    Source,
    Tile,
    arranged,
    choose_tile,
    lane_axis,
    launch_windows,
    mixed_lanes,
    source_coordinate,
    with_dense_axis,
)
from pullback.kernels.convolution.geometry import CHANNEL, GROUP, SPATIAL, Correlation, Window
from pullback.kernels.reduction import fold_team, sum_into
from pullback.lang import Builder, Value, Variable
from pullback.planning.arguments import TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.rounding import ceil_div, even_share

_GPU_THREADS = 128
_GPU_TEAM = 32
"""Threads that take neighbouring columns for one job, so that their loads coalesce."""
_GPU_TAPS = 16
"""The sums that a thread keeps."""
_GPU_FILLING = 4096
"""Threads for each multiprocessor: twice what it holds at once."""
_GPU_RUN = 8192
"""About the most positions in one running sum, for the sake of its accuracy."""
_STRIP_TILES = 16
"""The most in a strip, so that one long row still makes several."""
_CPU_RUN_BYTES = 96 << 10
"""Of the gradient in a run, which stays in the cache while each job reads it."""


def weight_gradient_directly(p: PlanBuilder, c: Correlation) -> None:
    """Cuts `c.out` into strips of tiles along its last axis, sums runs of those, and adds up."""
    c = arranged(c._replace(source=with_dense_axis(p, c.source, lane_axis(c))))
    most_taps = _GPU_TAPS if p.target.is_gpu else (p.target.vector_registers - 1) // 2
    if (mixed := mixed_lanes(c)) > 1:
        most_taps = min(most_taps, p.target.vector_registers * 3 // 4 // mixed)
    tile = choose_tile(p.target, c, LONGEST_TILE, most_taps)
    team = _GPU_TEAM if p.target.is_gpu and not tile.across_groups else 1
    tile_width = tile.length if tile.across_groups else tile.lanes * team
    tiles = ceil_div(c.out.shape[-1], tile_width)
    strip = even_share(tiles, _STRIP_TILES)
    strips = [c.out.shape[0], *c.out.shape[SPATIAL:-1], ceil_div(tiles, strip)]
    chunks = list(c.taps)
    chunks[tile.slide_axis] = ceil_div(chunks[tile.slide_axis], tile.chunk)
    if tile.across_groups:
        jobs = [c.out_channels // mixed, c.in_channels, *chunks, ceil_div(c.groups, tile.lanes)]
    else:
        jobs = [c.groups, c.out_channels, c.in_channels, *chunks]
        strips[-2] = ceil_div(strips[-2], tile.length)
    total = prod(strips)
    run = ceil_div(total, _count_runs(p, c, tile, total, prod(jobs) * team))
    runs = ceil_div(total, run)
    weight = c.weight.move_axis(0, -1).unsqueeze(0)
    partial = weight if runs == 1 else p.empty((runs, *weight.shape[1:]), widened(weight.dtype))
    count, threads = runs * prod(jobs), _GPU_THREADS if p.target.is_gpu else 1
    sizes = map(scalars, ((runs, *jobs), strips, (count, total, run, strip * tile_width)))
    arguments = (tile, team, *sizes, *launch_windows(tile, c), c.source, c.out, partial)
    p.launch(_correlate_weights, ceil_div(count * team, threads), *arguments, threads=threads)
    if runs > 1:
        sum_into(p, partial, weight)


def _count_runs(p: PlanBuilder, c: Correlation, tile: Tile, strips: int, threads: int) -> int:
    """Enough to fill a GPU or to fit a CPU's cache, and to sum accurately, as workspace allows."""
    positions = c.out.size // (c.groups * c.out.shape[CHANNEL])
    if p.target.is_gpu:
        wanted = max(_GPU_FILLING * p.target.multiprocessors // threads, positions // _GPU_RUN)
    else:
        side_by_side = c.groups if tile.across_groups else 1
        wanted = ceil_div(positions * side_by_side * c.out.dtype.itemsize, _CPU_RUN_BYTES)
    return max(min(wanted, strips, c.out.size // (8 * c.weight.size)), 1)


def _correlate_weights(
    k: Builder,
    tile: Tile,
    team: int,
    jobs: Sequence[Value],
    strips: Sequence[Value],
    sizes: Sequence[Value],
    windows: Sequence[Window],
    taps: Sequence[Any],
    x: TensorRef,
    grad: TensorRef,
    partial: TensorRef,
) -> None:
    """A job keeps the sums for one chunk of taps in registers, over one run of strips.

    Where lanes lie along the width they are folded at the end; on a GPU those lanes are a team of
    threads. For narrow groups, it has those sums for each output channel of a group.
    `partial` is (run, out channel, in channel, taps, group).
    """
    count, total, run_strips, width = sizes
    job, member = divmod(k.group * k.threads + k.thread, team)
    run, *rest = lang.unravel(lang.minimum(job, count - 1), jobs)
    group = rest.pop() * tile.lanes if tile.across_groups else rest.pop(0)
    out_channel, channel, *first_taps = rest
    slide = tile.slide_axis
    # The last chunk steps back to stay whole, and leaves what it repeats to the one before.
    own_tap = first_taps[slide] * tile.chunk
    first_taps[slide] = lang.minimum(own_tap, taps[slide] - tile.chunk)
    places = itertools.product(range(tile.mixed), range(tile.chunk))
    sums = {place: k.variable(0.0, widened(grad.dtype), tile.lanes) for place in places}

    odometer = Odometer(k, strips, run * run_strips)
    for _ in k.range(lang.minimum(run_strips, total - run * run_strips)):
        sample, *position = odometer.coordinates
        length = lang.minimum(width, grad.shape[-1] - position[-1] * width) - member
        position[-1] = position[-1] * width + member
        if not tile.across_groups:
            position[-2] *= tile.length
        spatial = list(map(source_coordinate, windows, position, first_taps))
        with k.when(lang.all_of(map(lang.is_inside, spatial[:slide], x.shape[SPATIAL:]))):
            corners = [sample, group, channel, *spatial], [sample, group, out_channel, *position]
            _Strip(k, tile, sums, windows, (x, grad), corners).add(length, team)
        odometer.advance()

    mask = tile.mask(grad.shape[GROUP] - group) if tile.across_groups else None
    for (other, tap), variable in sums.items():
        value = variable.value
        if not tile.across_groups:
            value = fold_team(k, value, team) if team > 1 else lang.fold_lanes(value)
        where = first_taps.copy()
        where[slide] += tap
        with k.when((job < count) & (member == 0) & (where[slide] >= own_tap)):
            partial.store((run, out_channel + other, channel, *where, group), value, mask)


class _Strip:
    """Adds a strip along the last axis to `sums`, from these corners of `x` and `grad`."""

    def __init__(
        self,
        k: Builder,
        tile: Tile,
        sums: Mapping[tuple[int, int], Variable],
        windows: Sequence[Window],
        tensors: tuple[TensorRef, TensorRef],
        corners: tuple[list[Value], list[Value]],
    ) -> None:
        self.k, self.tile, self.sums, self.windows = k, tile, sums, windows
        (self.x, self.grad), (self.first, self.corner) = tensors, corners
        self.source, self.window = Source(k, tile, self.x, windows), windows[tile.slide_axis]

    def add(self, length: Value, team: int) -> None:
        """A tile at a time. A CPU has a second copy, without masks, for those off the edges."""
        k, tile, x, grad, first = self.k, self.tile, self.x, self.grad, self.first
        slide, lane = tile.slide_axis, tile.lane_axis
        source_start, source_step = x.offset(first), x.strides[-1] * self.windows[-1].stride
        grad_start = grad.offset(self.corner)
        rows, lanes = (grad.shape[axis] - self.corner[axis] for axis in (slide, lane))
        for done in k.range(0, length, tile.length if tile.across_groups else tile.lanes * team):
            down, along = (done, 0) if tile.across_groups else (0, done)
            at = Place(
                source_start + done * source_step,
                first[slide] + down * self.window.stride,
                first[lane] + along * self.source.stride,
            )
            start = grad_start + done * grad.strides[-1]
            rows_left, lanes_left = rows - down, lanes - along
            if k.target.is_gpu:
                self._add_tile(at, start, rows_left, lanes_left)
                continue
            is_whole = (rows_left >= tile.length) & (lanes_left >= tile.lanes)
            reach = self.window.reach(tile.length, tile.chunk)
            with k.when(is_whole & self.source.holds(at, reach, 0)):
                self._add_tile(at, start, rows_left, None)
            with k.otherwise():
                self._add_tile(at, start, rows_left, lanes_left)

    def _add_tile(
        self, at: Place, start: Value, rows_left: Value, lanes_left: Value | None
    ) -> None:
        tile, grad, window = self.tile, self.grad, self.window
        read = functools.cache(self.source.line(at, lanes_left))
        mask = None if lanes_left is None else tile.mask(lanes_left)
        with ExitStack() as nested:
            for output in range(tile.length):
                # Outputs past the end are skipped, since zero times an infinite input is NaN.
                if lanes_left is not None and output:
                    nested.enter_context(self.k.when(rows_left > output))
                offset, row = start + grad.strides[tile.slide_axis] * output, output * window.stride
                if tile.across_groups:  # For the jobs that come next, with the next groups.
                    grad.buffer.prefetch(offset + 2 * tile.lanes)
                    self.x.buffer.prefetch(at.offset + self.source.pitch * row + 2 * tile.lanes)
                if tile.out_is_dense:
                    factor = grad.buffer.load(offset, tile.lanes, mask)
                else:
                    offsets = tile.offsets(grad.strides[tile.lane_axis])
                    factor = grad.buffer.gather(offset, offsets, mask)
                for (other, tap), total in self.sums.items():
                    value = read(row + tap * window.dilation)
                    total.value = lang.fma(value, tile.member(factor, other), total.value)
