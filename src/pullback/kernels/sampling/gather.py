"""The kernels that read the image at each point's taps: the samples, and the grid's gradient.

Lanes lie along the points, with a loop over the channels, unless the image has many channels that
are adjacent in memory. Then they lie along those, and the taps are found once for all of them.
"""

import functools
import math
from collections.abc import Sequence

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
    KernelPoints,
    PlannedPoints,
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
    find_slopes,
    regions,
    write_samples,
)
from pullback.kernels.sampling.taps import Footprint
from pullback.lang import Builder, Value, warp
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, next_power_of_two

_FEW_CHANNELS = 4
"""A GPU writes out its loop over up to this many."""
_STRIP = 32
"""Points in a row of a GPU's patch."""
_PATCH_PLANES = 2
"""Of a GPU's patch in a volume."""
_PREFETCHED_BYTES = 256
"""Of each row of taps."""
_MEMBER_VECTORS = 2
"""Vectors of channels for each thread of a team, to spread the cost of locating a point."""


def launch_gather(
    p: PlanBuilder, points: PlannedPoints, job: Gather[Operand, Scalar], rows: Shape
) -> None:
    """`rows` is the shape of a sample's points before their axes were merged."""
    rule, (count, *shape) = points.rule, job.values.shape
    name = "grid_sample" if job.dgrid is None else "grid_gradient"
    lanes = cpu_lanes(p.target, rule.dtype)
    cost = 2 + count * rule.width ** len(points.sizes) // 4
    if not has_channel_vectors(job.image):
        channels = Channels(unrolled=count if count <= _FEW_CHANNELS and p.target.is_gpu else 0)
        arguments = (points, job, channels)
        if p.target.is_gpu:
            _launch_patches(p, tuple(shape), rows, arguments, name)
            return
        launch_map(p, _along_points, tuple(shape), *arguments, lanes=lanes, cost=cost, name=name)
        return
    job = job._replace(image=job.image.move_axis(1, -1), values=job.values.move_axis(0, -1))
    if not p.target.is_gpu:
        arguments = (points, job, Channels(lanes, has_tail=count % lanes != 0))
        cost = 2 + cost // 4
        launch_map(p, _along_channels, tuple(shape), *arguments, lanes=lanes, cost=cost, name=name)
        return
    _launch_teams(p, points, job, name)


def _launch_teams(
    p: PlanBuilder, points: PlannedPoints, job: Gather[Operand, Scalar], name: str
) -> None:
    """The tensors of `job` have their channels as the last axis."""
    (*shape, count), lanes = job.values.shape, gpu_lanes(p.target, job.image.dtype)
    streams = [x for x in (job.image, job.values) if x.strides[-1]]
    if count % lanes or not all(x.has_aligned_vectors(lanes) for x in streams):
        lanes = 1
    team = min(max(next_power_of_two(count // lanes) // _MEMBER_VECTORS, 1), warp.THREADS)
    total, (turns, rest) = math.prod(shape), divmod(count, lanes * team)
    walk = Channels(lanes, team, unrolled=turns if turns <= _MEMBER_VECTORS and not rest else 0)
    groups, sizes = ceil_div(total * team, GROUP_THREADS), (scalars(shape), Scalar(total))
    p.launch(_in_teams, groups, points, job, walk, *sizes, threads=GROUP_THREADS, name=name)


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
    points: KernelPoints,
    job: Gather[TensorRef, Value],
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
        _along_points(k, Position(lang.unravel(point, shape), 1, None), points, job, walk)


def _along_points(
    k: Builder, at: Position, points: KernelPoints, job: Gather[TensorRef, Value], walk: Channels
) -> None:
    """A lane takes a point. Where no lane is near an edge, taps lie at fixed steps."""
    footprint = load_footprint(k, points, at)
    # A GPU's subgroup on an edge takes two branches, which a loop over channels would not repay.
    branches = walk.unrolled if k.target.is_gpu else at.mask is None
    for region in regions(k, footprint) if branches else [Region.ANY]:
        reader = Reader(job, walk, at, footprint, region)
        if job.dgrid is None:
            write_samples(k, reader)
        else:
            store_field(job.dgrid, at, chain(footprint, find_slopes(k, reader)))


def _along_channels(
    k: Builder, at: Position, points: KernelPoints, job: Gather[TensorRef, Value], walk: Channels
) -> None:
    """A CPU locates a vector of points, and then takes them in turn."""
    spill = Spill(k)
    footprints = load_footprint(k, points, at).map(spill.park)
    *outer, first = at.coordinates
    _prefetch_rows(k, job.image, outer[0], footprints, spill)
    for lane in k.range(lang.minimum(job.values.shape[-2] - first, at.lanes)):
        one = Position((*outer, first + lane), 1, None)
        footprint = footprints.map(functools.partial(spill.lane, lane=lane))
        for region in regions(k, footprint):
            reader = Reader(job, walk, one, footprint, region)
            if job.dgrid is None:
                write_samples(k, reader)
            else:
                slopes = [lang.fold_lanes(slope) for slope in find_slopes(k, reader)]
                store_field(job.dgrid, one, chain(footprint, slopes))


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
    points: KernelPoints,
    job: Gather[TensorRef, Value],
    walk: Channels,
    shape: Sequence[Value],
    total: Value,
) -> None:
    """A team of GPU threads takes a point. Its members take turns at the vectors of channels."""
    point = k.group * (k.threads // walk.team) + k.thread // walk.team
    at = Position(lang.unravel(lang.minimum(point, total - 1), shape), 1, None)
    footprint = load_footprint(k, points, at)
    reader = Reader(job, walk, at, footprint, Region.ANY)
    if job.dgrid is None:
        with k.when(point < total):
            write_samples(k, reader)
        return
    slopes = [fold_team(k, slope, walk.team) for slope in find_slopes(k, reader)]
    with k.when((point < total) & (k.thread % walk.team == 0)):
        store_field(job.dgrid, at, chain(footprint, slopes))
