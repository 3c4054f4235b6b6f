"""The kernels that read the image at each point's taps: the samples, and the grid's gradient.

Lanes lie along the points, with a loop over the channels, unless the image has many channels that
are adjacent in memory. Then they lie along those, and the taps are found once for all of them.
"""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from pullback import lang
from pullback.backends.array import CACHE_LINE
from pullback.graph import Shape
from pullback.kernels.common.mapping import (
    GROUP_THREADS,
    Position,
    cpu_lanes,
    gpu_lanes,
    launch_map,
)
from pullback.kernels.reduction import fold_team
from pullback.kernels.sampling.points import (
    Spill,
    has_channel_vectors,
    load_footprint,
    store_field,
)
from pullback.kernels.sampling.reading import (
    Channels,
    Gather,
    Reader,
    Region,
    chain,
    either,
    find_slopes,
    regions,
    unless_outside,
    write_samples,
)
from pullback.kernels.sampling.runs_cpu import lies_in_runs, stepped_corners
from pullback.kernels.sampling.taps import Footprint
from pullback.lang import Builder, Value, warp
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, next_power_of_two

FEW_CHANNELS = 4
"""The loop over up to this many is written out."""
_MASKED_LOADS = 16
"""For a point. From this many on, masks cost a GPU less than a second branch at the edges does."""
_STRIP = 32
"""Points in a row of a GPU's patch."""
_PATCH_PLANES = 2
"""Of a GPU's patch in a volume."""
_PREFETCHED_BYTES = 256
"""Of each row of taps."""
_MEMBER_VECTORS = 2
"""Vectors of channels for each thread of a team, to spread the cost of locating a point."""
_LINE_VECTORS = 8
"""In a line of a GPU's caches."""


_Planned = Sequence[Gather[Operand, Scalar]]
_Jobs = Sequence[Gather[TensorRef, Value]]


def launch_gather(p: PlanBuilder, jobs: _Planned, rows: Shape) -> None:
    """One job for the grid's gradient, or any number for samples that lie alike.

    `rows` is the shape of a sample's points before their axes were merged.
    """
    job = jobs[0]
    count, *shape = job.values.shape
    name = "grid_sample" if job.dgrid is None else "grid_gradient"
    lanes = cpu_lanes(p.target, job.points.rule.dtype)
    cost = 2 + count * sum(x.points.rule.width ** len(x.points.sizes) for x in jobs) // 4
    if not all(has_channel_vectors(x.image) for x in jobs):
        walk = Channels(unrolled=count if count <= FEW_CHANNELS else 0)
        if p.target.is_gpu:
            _launch_patches(p, tuple(shape), rows, (jobs, walk), name)
            return
        launch_map(p, _along_points, tuple(shape), jobs, walk, lanes=lanes, cost=cost, name=name)
        return
    jobs = [
        x._replace(image=x.image.move_axis(1, -1), values=x.values.move_axis(0, -1)) for x in jobs
    ]
    if not p.target.is_gpu:
        walk, cost = Channels(lanes, has_tail=count % lanes != 0), 2 + cost // 4
        launch_map(p, _along_channels, tuple(shape), jobs, walk, lanes=lanes, cost=cost, name=name)
        return
    _launch_teams(p, jobs, name)


def _launch_teams(p: PlanBuilder, jobs: _Planned, name: str) -> None:
    """The tensors of `jobs` have their channels as the last axis."""
    (*shape, count), lanes = jobs[0].values.shape, gpu_lanes(p.target, jobs[0].image.dtype)
    streams = [x for job in jobs for x in (job.image, job.values) if x.strides[-1]]
    if count % lanes or not all(x.has_aligned_vectors(lanes) for x in streams):
        lanes = 1
    vectors = next_power_of_two(count // lanes)
    # Samples need no sum over the team, which may then span a cache line.
    least = min(vectors, _LINE_VECTORS) if jobs[0].dgrid is None else 1
    team = min(max(vectors // _MEMBER_VECTORS, least), warp.THREADS)
    total, (turns, rest) = math.prod(shape), divmod(count, lanes * team)
    walk = Channels(lanes, team, unrolled=turns if turns <= _MEMBER_VECTORS and not rest else 0)
    groups, sizes = ceil_div(total * team, GROUP_THREADS), (scalars(shape), Scalar(total))
    p.launch(_in_teams, groups, jobs, walk, *sizes, threads=GROUP_THREADS, name=name)


def _launch_patches(
    p: PlanBuilder, shape: Shape, rows: Shape, arguments: Sequence[object], name: str
) -> None:
    """Cuts the points into strips, and views those as a volume of about the points' own shape."""
    *_, depth, height, width = 1, 1, *rows
    strips, total = GROUP_THREADS // _STRIP, math.prod(shape)
    planes = _PATCH_PLANES if min(depth, height) >= strips else 1
    lines = strips // planes
    across = max(round(width / _STRIP), 1) if height >= strips else 1
    down = max(round(height * width / (_STRIP * across * lines)), 1) if planes > 1 else 1
    counts = (ceil_div(total, GROUP_THREADS * down * across), down, across)
    sizes = (scalars(shape), Scalar(total), scalars(counts), planes)
    p.launch(_in_patches, math.prod(counts), *arguments, *sizes, threads=GROUP_THREADS, name=name)


def _in_patches(
    k: Builder,
    jobs: _Jobs,
    walk: Channels,
    shape: Sequence[Value],
    total: Value,
    counts: Sequence[Value],
    planes: int,
) -> None:
    """A GPU workgroup takes a patch of strips, whose taps on a smooth grid share cache lines."""
    block, band, column = lang.unravel(k.group, counts)
    lines = k.threads // _STRIP // planes
    plane, line, lane = lang.unravel(k.thread, (planes, lines, _STRIP))
    row = ((block * planes + plane) * counts[1] + band) * lines + line
    point = (row * counts[2] + column) * _STRIP + lane
    with k.when(point < total):
        _along_points(k, Position(lang.unravel(point, shape), 1, None), jobs, walk)


def _readers(
    jobs: _Jobs, walk: Channels, at: Position, footprints: Sequence[Footprint], region: Region
) -> list[Reader]:
    """They share the strides of their values, so that all write at one index."""
    alike = (x._replace(values=replace(jobs[0].values, buffer=x.values.buffer)) for x in jobs)
    return [Reader(job, walk, at, own, region) for job, own in zip(alike, footprints, strict=True)]


def _along_points(k: Builder, at: Position, jobs: _Jobs, walk: Channels) -> None:
    """A lane takes a point."""
    if (dgrid := jobs[0].dgrid) is not None:
        store_field(dgrid, at, grid_gradient(k, at, jobs[0], walk))
        return
    for readers in _branches(k, at, jobs, walk):
        write_samples(k, readers)


def grid_gradient(
    k: Builder, at: Position, job: Gather[TensorRef, Value], walk: Channels
) -> list[Value]:
    """The components of dgrid, with a point in each lane."""
    found = [k.variable(0, job.points.rule.dtype, at.lanes) for _ in job.points.sizes]
    for (reader,) in _branches(k, at, [job], walk):
        for component, value in zip(
            found, chain(reader.footprint, find_slopes(k, reader)), strict=True
        ):
            component.value = value
    return [component.value for component in found]


def _branches(k: Builder, at: Position, jobs: _Jobs, walk: Channels) -> Iterator[list[Reader]]:
    """Readers for the points in these lanes, in a branch for each region that they may lie in."""
    footprints = [load_footprint(k, job.points, at) for job in jobs]
    loads = walk.unrolled * sum(x.rule.width ** len(x.axes) for x in footprints)
    found: Iterable[Region] = [Region.ANY]
    if not k.target.is_gpu:
        found = _cpu_regions(k, at, jobs, footprints)
    elif loads >= _MASKED_LOADS and all(
        x.rule.drops_taps and x.rule.width <= 2 for x in footprints
    ):
        found = unless_outside(k, footprints, [Region.MASKED])
    elif walk.unrolled:  # A subgroup on an edge takes two branches, which a loop would not repay.
        found = regions(k, footprints)
    for region in found:
        # A CPU's code for reading lane by lane is too long to write out for each channel.
        own = walk if k.target.is_gpu or region is Region.RUNS else Channels()
        yield _readers(jobs, own, at, footprints, region)


def _cpu_regions(
    k: Builder, at: Position, jobs: _Jobs, footprints: Sequence[Footprint]
) -> Iterable[Region]:
    strides = [job.image.strides[2:] for job in jobs]

    def lane_by_lane() -> Iterator[Region]:
        are_stepped = lang.all_of(x for _, x in map(stepped_corners, footprints, strides))
        inside = either(k, are_stepped, [Region.MASKED], [Region.ANY])
        yield from unless_outside(k, footprints, inside)

    rough = lane_by_lane() if at.mask is None else [Region.ANY]
    if any(job.image.strides[-1].constant != 1 or job.points.rule.width > 2 for job in jobs):
        return rough
    return either(k, lang.all_of(map(lies_in_runs, footprints, strides)), [Region.RUNS], rough)


def _along_channels(k: Builder, at: Position, jobs: _Jobs, walk: Channels) -> None:
    """A CPU locates a vector of points, and then takes them in turn."""
    spill = Spill(k)
    vectors = [load_footprint(k, job.points, at).map(spill.park) for job in jobs]
    *outer, first = at.coordinates
    for job, vector in zip(jobs, vectors, strict=True):
        _prefetch_rows(k, job.image, outer[0], vector, spill)
    for lane in k.range(lang.minimum(jobs[0].values.shape[-2] - first, at.lanes)):
        one = Position((*outer, first + lane), 1, None)
        footprints = [x.map(functools.partial(spill.lane, lane=lane)) for x in vectors]
        for region in regions(k, footprints):
            readers = _readers(jobs, walk, one, footprints, region)
            if (dgrid := jobs[0].dgrid) is None:
                write_samples(k, readers)
            else:
                slopes = [lang.fold_lanes(slope) for slope in find_slopes(k, readers[0])]
                store_field(dgrid, one, chain(footprints[0], slopes))


def _prefetch_rows(
    k: Builder, image: TensorRef, sample: Value, footprints: Footprint, spill: Spill
) -> None:
    """Asks for the start of each row of taps of all the lanes, which may lie anywhere."""
    strides, size = image.strides[1:-1], image.dtype.itemsize
    corners = spill.park(footprints.corner(strides))
    for lane in k.range(corners.lanes):
        start = image.offset((sample,)) + spill.lane(corners, lane)
        for row in footprints.steps(strides)[:: footprints.rule.width]:
            for line in range(0, _PREFETCHED_BYTES // size, CACHE_LINE // size):
                image.buffer.prefetch(start + row + line)


def _in_teams(
    k: Builder,
    jobs: _Jobs,
    walk: Channels,
    shape: Sequence[Value],
    total: Value,
) -> None:
    """A team of GPU threads takes a point. Its members take turns at the vectors of channels."""
    point = k.group * (k.threads // walk.team) + k.thread // walk.team
    at = Position(lang.unravel(lang.minimum(point, total - 1), shape), 1, None)
    footprints = [load_footprint(k, job.points, at) for job in jobs]
    readers = _readers(jobs, walk, at, footprints, Region.ANY)
    if (dgrid := jobs[0].dgrid) is None:
        with k.when(point < total):
            write_samples(k, readers)
        return
    slopes = [fold_team(k, slope, walk.team) for slope in find_slopes(k, readers[0])]
    with k.when((point < total) & (k.thread % walk.team == 0)):
        store_field(dgrid, at, chain(footprints[0], slopes))
