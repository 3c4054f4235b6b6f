"""The weight gradient on ordinary multiply-adds, for any GPU."""

import functools
import operator
from collections.abc import Sequence
from math import prod
from typing import Any

from pullback import lang
from pullback.dtypes import bool_, float32
from pullback.kernels.convolution.geometry import CHANNEL
from pullback.kernels.convolution.halo.patches import MOST_UNROLLED, Patch, lane_for
from pullback.kernels.convolution.halo.pixels import (
    MOST_PIXEL_TAPS,
    PIXEL_COLUMNS,
    Pixels,
    pixel_width,
)
from pullback.kernels.convolution.halo.planes import QUAD, Planes
from pullback.kernels.convolution.halo.problem import Problem, Stencil, has_channels_last
from pullback.kernels.convolution.halo.tiles import Axis, Tile, shared_bytes, spatial_axes, unravel
from pullback.kernels.convolution.halo.weights import Crew, Share, try_shares
from pullback.lang import Buffer, Builder, Target, Term, Value
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.rounding import even_share

_MOST_SUMS = 81
"""That a thread can keep in registers."""
_PATCH_COST = 40
"""What a thread spends on a patch besides its multiply-adds."""


def choose_patch(target: Target, c: Problem) -> Patch:
    """By rules that were timed on an H100: few sums want many small workgroups, to hide loads."""
    rows, columns = c.stencils[-2:]
    _, outputs, inputs = c.channels
    taps = rows.taps * columns.taps
    width = pixel_width(target, c, c.source, c.out) if taps <= MOST_PIXEL_TAPS else 0

    def patch(shape: tuple[int, int, int], *, threads: int, kibibytes: int, resident: int) -> Patch:
        channels, height, length = shape
        is_unrolled, room = taps * channels <= _MOST_SUMS, shared_bytes(target, kibibytes) // 4
        height = 1 if c.is_flat else height
        return Patch(channels, height, length, is_unrolled, width, threads, room, resident)

    if width:
        lanes = 4 // c.out.dtype.itemsize if taps <= 25 else 1
        shape = (lanes, 2 if rows.stride > 1 else 4, PIXEL_COLUMNS)
        if taps > 25 or c.is_deep:
            return patch(shape, threads=256, kibibytes=110, resident=2)
        return patch(shape, threads=128, kibibytes=54, resident=4)
    channels = even_share(outputs, max(min(64 // columns.taps, 8), 1))
    if taps * channels > _MOST_SUMS:
        return patch((channels, 1, 8), threads=256, kibibytes=54, resident=2 if channels > 1 else 4)
    shape = (channels, 4 if channels <= 2 else 2, QUAD)
    if taps * channels > 25:
        return patch(shape, threads=128, kibibytes=48, resident=4)
    if c.is_deep or inputs > 1 or has_channels_last(c.source):
        return patch(shape, threads=256, kibibytes=54, resident=4)
    return patch(shape, threads=128, kibibytes=31, resident=7 if taps <= 9 else 6)


def _looped_taps(patch: Patch, stencils: Sequence[Stencil]) -> list[int]:
    """The taps that different threads take, on each axis but the last."""
    return [*(axis.taps for axis in stencils[:-2]), 1 if patch.is_unrolled else stencils[-2].taps]


def try_weight_gradient(p: PlanBuilder, c: Problem) -> bool:
    """Plans it, unless its halo is out of proportion."""
    patch = choose_patch(p.target, c)
    looped = prod(_looped_taps(patch, c.stencils))
    sums = patch.channels * int(c.taps) // looped
    work = sums * patch.rows * patch.columns
    if sums > _MOST_SUMS or work > MOST_UNROLLED:
        return False
    source = patch.staging(c.source, min(c.channels[2], QUAD))
    grad = patch.staging(c.out, patch.channels)
    c = patch.posed(c, source)
    groups, outputs, inputs = c.channels
    axes = [patch.group_axis(groups, source, grad), Axis(outputs, patch.channels)]
    axes += [Axis(inputs, 1, QUAD if source.run.axis == CHANNEL else 1)]
    axes += spatial_axes(c, patch.rows, patch.columns)
    crew = Crew(patch.threads, 1, patch.room, patch.resident, looped, work + _PATCH_COST)
    jobs_first = has_channels_last(c.source) or not patch.is_unrolled
    return try_shares(p, c, axes, (source, grad), crew, _correlate_weights_halo, patch, jobs_first)


def _correlate_weights_halo(
    k: Builder,
    patch: Patch,
    jobs_first: bool,
    share: Share,
    x: TensorRef,
    grad: TensorRef,
    partial: TensorRef,
) -> None:
    """A thread's job is a few output channels, one input channel, and a plane or a row of taps.

    Neighbouring threads differ in their channels or rows of taps if `jobs_first`, and otherwise
    in their patches. At the end the workgroup adds up the workers of each job.
    """
    k.keep_resident(patch.resident)
    tile, jobs, workers = share.tile, share.jobs, share.workers
    worker, job = divmod(k.thread, jobs) if jobs_first else divmod(k.thread, workers)[::-1]
    shared = k.shared(float32, patch.room)
    source = patch.staged(k, shared, x.dtype, 0, share.source, tile.extents[2])
    grads = patch.staged(k, shared, x.dtype, share.source.size, share.grad, tile.extents[1])
    sums = _Sums(k, patch, share.stencils, tile, source, grads)
    for position, left in share.patches(k, (source, grads), (x, grad), job, worker):
        sums.add_patch(job, position, left)
    pitches = (1, jobs) if jobs_first else (workers, 1)
    sums.write(shared, partial, share.locate(k), jobs, workers, pitches)


def _added(channel: int, line: Sequence[Value], grad: Value, sums: Value) -> Value:
    """The sums for a row of taps, after one output's share."""
    return lang.fma(lang.pack([lane_for(channel, x) for x in line]), lane_for(channel, grad), sums)


class _Sums:
    """A thread's sums: for each output channel and row of taps, a vector of that row."""

    def __init__(
        self,
        k: Builder,
        patch: Patch,
        stencils: Sequence[Stencil],
        tile: Tile,
        source: Planes | Pixels,
        grads: Planes | Pixels,
    ) -> None:
        self.k, self.patch, self.stencils = k, patch, stencils
        self.source, self.grads = source, grads
        self.job_counts = [*tile.patches[:3], *_looped_taps(patch, stencils)]
        self.chunk = stencils[-2].taps if patch.is_unrolled else 1
        self.variables = [
            [k.variable(0.0, float32, stencils[-1].taps) for _ in range(self.chunk)]
            for _ in range(patch.channels)
        ]

    def first_weight(self, job: Value) -> list[Any]:
        """Of a job, within its block, and without the last axis."""
        rank = len(self.job_counts)
        order = [*range(1, rank), 0] if self.patch.is_unrolled else range(rank)
        at = unravel(job, self.job_counts, order)
        at[1] *= self.patch.channels
        return at

    def add_patch(self, job: Value, position: Sequence[Value], left: Sequence[Value]) -> None:
        """A patch that overshoots has zero gradients there, which is right unless x is infinite."""
        k, patch, (*outer, rows, columns) = self.k, self.patch, self.stencils
        group, output, channel, *taps = self.first_weight(job)
        planes = map(Stencil.position, outer, position, taps)
        row = rows.shift(position[-2]) + taps[-1] * rows.dilation
        source = self.source.index(group, channel, *planes, row, columns.shift(position[-1]))
        grads = [self.grads.index(group, output + m, *position) for m in range(patch.channels)]
        is_safe = k.variable(True, bool_)
        with k.when((left[0] < patch.rows) | (left[1] < patch.columns)):
            is_safe.value = self.is_finite(source)
        with k.when(is_safe.value):
            self.add_whole(source, grads)
        with k.otherwise():
            for row in k.range(lang.minimum(left[0], patch.rows)):
                for column in k.range(lang.minimum(left[1], patch.columns)):
                    self.add_output(source, grads, row, column)

    def is_finite(self, source: Value) -> Value:
        rows, columns = self.stencils[-2:]
        across = columns.meetings(self.patch.columns, columns.taps)
        totals = [
            functools.reduce(operator.add, self.source.read(source, row, across).values())
            for row in rows.meetings(self.patch.rows, self.chunk)
        ]
        return lang.isfinite(lang.fold_lanes(functools.reduce(operator.add, totals)))

    def add_whole(self, source: Value, grads: Sequence[Value]) -> None:
        patch, (rows, columns) = self.patch, self.stencils[-2:]
        across = columns.meetings(patch.columns, columns.taps)
        sums = [[row.value for row in channel] for channel in self.variables]
        held: dict[tuple[int, int], dict[int, Value]] = {}
        for row, met in rows.meetings(patch.rows, self.chunk).items():
            values = self.source.read(source, row, across)
            for (output, tap), m in ((pair, m) for pair in met for m in range(patch.channels)):
                if (m, output) not in held:
                    held[m, output] = self.grads.read(grads[m], output, range(patch.columns))
                for column, factor in held[m, output].items():
                    line = [values[columns.position(column, i)] for i in range(columns.taps)]
                    sums[m][tap] = _added(m, line, factor, sums[m][tap])
        for variables, lines in zip(self.variables, sums, strict=True):
            for variable, total in zip(variables, lines, strict=True):
                variable.value = total

    def add_output(self, source: Value, grads: Sequence[Value], row: Value, column: Value) -> None:
        rows, columns = self.stencils[-2:]
        factors = [self.grads.element(start, row, column) for start in grads]
        for tap in range(self.chunk):
            places = [columns.position(column, i) for i in range(columns.taps)]
            line = [self.source.element(source, rows.position(row, tap), at) for at in places]
            for m, channel in enumerate(self.variables):
                channel[tap].value = _added(m, line, factors[m], channel[tap].value)

    def write(
        self,
        shared: Buffer,
        partial: TensorRef,
        first: Sequence[Term],
        jobs: Value,
        workers: Value,
        pitches: tuple[Term, Term],
    ) -> None:
        """Adds up each job's workers in order, through shared memory, as many sums as fit at once.

        `pitches` are the threads from one job to the next, and from one worker to the next.
        """
        k, pitch = self.k, self.k.threads + 1
        shape = (self.patch.channels, self.chunk, self.stencils[-1].taps)
        rows = [row.value for channel in self.variables for row in channel]
        values = [value for row in rows for value in lang.lanes_of(row)]
        for start in range(0, len(values), most := self.patch.room // pitch):
            for number, value in enumerate(taken := values[start : start + most]):
                shared[k.thread + number * pitch] = value
            k.barrier()
            for index in k.range(k.thread, jobs * len(taken), k.threads):
                job, which = divmod(index, len(taken))
                total = k.variable(0.0, float32)
                for worker in k.range(workers, unroll=4):
                    total.value += shared[which * pitch + job * pitches[0] + worker * pitches[1]]
                m, row, column = lang.unravel(which + start, shape)
                at = [*self.first_weight(job), column]
                at[1], at[-2] = at[1] + m, at[-2] + row
                at = [first[0], *(a + b for a, b in zip(first[1:], at, strict=False)), *at[3:]]
                exists = lang.all_of(partial.shape[i] > at[i] for i in (1, 2, 3))
                partial.store(at, total.value, exists)
            k.barrier()
