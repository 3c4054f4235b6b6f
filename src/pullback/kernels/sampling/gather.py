"""The kernels that read the image at each point's taps: the samples, and the grid's gradient.

Lanes lie along the points, with a loop over the channels, unless the image has many channels that
are adjacent in memory. Then they lie along those, and the taps are found once for all of them.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, NamedTuple

from pullback import lang
from pullback.dtypes import widened
from pullback.graph import Shape
from pullback.kernels.arguments import Scalar, TensorRef, scalars
from pullback.kernels.mapping import GROUP_THREADS, Position, cpu_lanes, gpu_lanes, launch_map
from pullback.kernels.operand import Operand
from pullback.kernels.planning import PlanBuilder
from pullback.kernels.reduction import fold_team
from pullback.kernels.sampling.points import (
    Field,
    KernelPoints,
    N,
    PlannedPoints,
    Spill,
    T,
    has_channel_vectors,
    joined,
    load_footprint,
    store_field,
)
from pullback.kernels.sampling.taps import Footprint
from pullback.lang import Builder, Term, Value
from pullback.rounding import ceil_div, next_power_of_two

_FEW_CHANNELS = 4
_STRIP = 32
"""Points in a row of a GPU's patch."""
_PATCH_PLANES = 2
_PREFETCHED_BYTES, _LINE_BYTES = 256, 64
_MEMBER_VECTORS = 2
"""Vectors of channels for each thread of a team, to spread the cost of locating a point."""


class Channels(NamedTuple):
    """How the channels of a point are walked."""

    lanes: int = 0
    """Channels in a vector; 0 if lanes lie along the points."""
    team: int = 1
    """GPU threads that share a point."""
    has_tail: bool = False
    """Whether the last vector is cut short."""
    unrolled: int = 0
    """A thread's channels or vectors of them, where they are few enough to write out."""


class Gather(NamedTuple, Generic[T, N]):
    """The tensors of either kernel. `values` is the samples to write, or dout if `dgrid` is set."""

    image: T
    values: T
    fill: N | None
    dgrid: Field[T] | None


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
    lanes = gpu_lanes(p.target, job.image.dtype)
    streams = [x for x in (job.image, job.values) if x.strides[-1]]
    if count % lanes or not all(x.has_aligned_vectors(lanes) for x in streams):
        lanes = 1
    team = min(max(next_power_of_two(count // lanes) // _MEMBER_VECTORS, 1), 32)
    total, (turns, rest) = math.prod(shape), divmod(count, lanes * team)
    walk = Channels(lanes, team, unrolled=turns if turns <= _MEMBER_VECTORS and not rest else 0)
    p.launch(
        _in_teams,
        ceil_div(total * team, GROUP_THREADS),
        *(points, job, walk, scalars(shape), Scalar(total)),
        threads=GROUP_THREADS,
        name=name,
    )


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
    for region in _regions(k, footprint) if branches else [_Region.ANY]:
        taps = _Taps(job, walk, at, footprint, region)
        if job.dgrid is None:
            _write_samples(k, taps)
        else:
            store_field(job.dgrid, at, _chain(footprint, _slopes(k, taps)))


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
        for region in _regions(k, footprint):
            taps = _Taps(job, walk, one, footprint, region)
            if job.dgrid is None:
                _write_samples(k, taps)
            else:
                slopes = [lang.fold_lanes(slope) for slope in _slopes(k, taps)]
                store_field(job.dgrid, one, _chain(footprint, slopes))


def _prefetch_rows(
    k: Builder, image: TensorRef, sample: Value, footprints: Footprint, spill: Spill
) -> None:
    """Asks for the start of each row of taps of all the lanes, which may lie anywhere."""
    strides, size = image.strides[1:-1], image.dtype.itemsize
    corners = spill.park(footprints.corner(strides))
    for lane in k.range(corners.lanes):
        start = image.offset((sample,)) + spill.lane(corners, lane)
        for row in footprints.steps(strides)[:: footprints.rule.width]:
            for line in range(0, _PREFETCHED_BYTES // size, _LINE_BYTES // size):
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
    taps = _Taps(job, walk, at, footprint, _Region.ANY)
    if job.dgrid is None:
        with k.when(point < total):
            _write_samples(k, taps)
        return
    slopes = [fold_team(k, slope, walk.team) for slope in _slopes(k, taps)]
    with k.when((point < total) & (k.thread % walk.team == 0)):
        store_field(job.dgrid, at, _chain(footprint, slopes))


class _Region(Enum):
    """What is known of all the taps of all the lanes."""

    INTERIOR = auto()
    OUTSIDE = auto()
    ANY = auto()


def _regions(k: Builder, footprint: Footprint) -> Iterator[_Region]:
    """A branch for each region, so that only points near an edge pay for padding."""
    with k.when(lang.all_lanes(lang.all_of(axis.is_interior for axis in footprint.axes))):
        yield _Region.INTERIOR
    with k.otherwise():
        if footprint.rule.padding != "zeros":
            yield _Region.ANY
            return
        with k.when(lang.any_lane(lang.all_of(axis.touches for axis in footprint.axes))):
            yield _Region.ANY
        with k.otherwise():
            yield _Region.OUTSIDE


@dataclass
class _Taps:
    """Reads the image for the points at one position, and moves their own values."""

    job: Gather[TensorRef, Value]
    walk: Channels
    at: Position
    footprint: Footprint
    region: _Region

    def __post_init__(self) -> None:
        image, self.interior = self.job.image, self.region is _Region.INTERIOR
        self.lanes = self.walk.lanes or self.at.lanes
        self.fill = None if self.interior else self.job.fill
        self._aligned = lang.current_builder.get().target.is_gpu
        self._strides = strides = image.strides[1:-1] if self.walk.lanes else image.strides[2:]
        if self.interior:
            self._corner = self.footprint.corner(strides)
        if self.region is not _Region.ANY:
            return
        self._offsets, self._meets = self.footprint.offsets(strides), self.footprint.meets()
        self._spill = Spill(lang.current_builder.get())
        for offset in self._offsets:
            self._spill.park(offset)

    def channels(self, k: Builder) -> Iterator[tuple[Term, Value | None]]:
        """Each channel or vector of channels, with the mask of its lanes."""
        walk, values = self.walk, self.job.values
        unroll = 2 if k.target.is_gpu else 1
        if not walk.lanes:
            for channel in range(walk.unrolled) or k.range(values.shape[0], unroll=unroll):
                yield channel, self.at.mask
            return
        count = values.shape[-1]
        whole = count // walk.lanes * walk.lanes if walk.has_tail else count
        first = k.thread % walk.team * walk.lanes
        step = walk.team * walk.lanes
        turns = [first + turn * step for turn in range(walk.unrolled)]
        for channel in turns or k.range(first, whole, step, unroll=unroll):
            yield channel, None
        if walk.has_tail:
            yield whole, lang.first_lanes(walk.lanes, count - whole)

    def read(self, channel: Term, mask: Value | None) -> list[Value]:
        """The pixel of each tap, or one near it where the tap is outside."""
        buffer, sample = self.job.image.buffer, self.at.coordinates[0]
        if self.region is _Region.OUTSIDE:
            zero = lang.constant(0, widened(buffer.dtype), self.lanes)
            return [zero] * self.footprint.rule.width ** len(self._strides)
        if self.walk.lanes:
            base = self.job.image.offset((sample,)) + channel
            if self.interior:
                base += self._corner
            offsets = self.footprint.steps(self._strides) if self.interior else self._offsets
            return [buffer.load(base + i, self.lanes, mask, aligned=self._aligned) for i in offsets]
        base, lanes = self.job.image.offset((sample, channel)), range(self.lanes)
        if not self.interior:
            return [
                lang.pack([buffer[base + self._spill.lane(offset, lane)] for lane in lanes])
                for offset in self._offsets
            ]
        runs = self._strides[-1].constant == 1 and self.lanes > 1
        width = self.footprint.rule.width if runs else 1
        starts = [base + step for step in self.footprint.steps(self._strides)[::width]]
        if runs and len(self._strides) > 1:
            # A smooth grid's next rows of points will need the next rows of the image.
            for start in starts[width - 1 :: width]:
                buffer.prefetch(start + self._corner[0] + 2 * self._strides[-2])
        return [tap for start in starts for tap in _runs(buffer, start, self._corner, width)]

    def padded(self, values: Sequence[Value]) -> Sequence[Value]:
        """A value for each tap, with zero for those outside the image."""
        if self.region is _Region.OUTSIDE:
            return [lang.constant(0, value.dtype, value.lanes) for value in values]
        if self.interior:
            return values
        return [lang.where(m, value, 0) for m, value in zip(self._meets, values, strict=True)]

    def load_value(self, channel: Term, mask: Value | None) -> Value:
        where = self._coordinates(channel)
        return self.job.values.load(where, self.lanes, mask, aligned=self._aligned)

    def store_value(self, channel: Term, mask: Value | None, value: Value) -> None:
        where = self._coordinates(channel)
        self.job.values.store(where, value.splat(self.lanes), mask, aligned=self._aligned)

    def _coordinates(self, channel: Term) -> Sequence[Term]:
        point = self.at.coordinates
        return (*point, channel) if self.walk.lanes else (channel, *point)


def _runs(buffer: lang.Buffer, base: Value, offsets: Value, width: int) -> list[Value]:
    """`width` gathers of neighbours, as one short load for each lane, which is quicker."""
    runs = [buffer.load(base + offsets[lane], width) for lane in range(offsets.lanes)]
    if width == 1:
        return [lang.pack(runs)]
    loaded = joined(runs)
    return [lang.shuffle(loaded, loaded, range(tap, loaded.lanes, width)) for tap in range(width)]


def _write_samples(k: Builder, taps: _Taps) -> None:
    footprint, fill = taps.footprint, taps.fill
    dtype = widened(taps.job.image.dtype)
    missing = math.nan if dtype.is_floating_point else 0
    picks = footprint.rule.mode == "nearest" and footprint.derivative
    outside = None if fill is None or picks else footprint.filled(fill, footprint.derivative)
    for channel, mask in taps.channels(k):
        values = taps.padded(taps.read(channel, mask))
        value = values[0] if picks else footprint.interpolate(values, footprint.derivative)
        if outside is not None:
            value += outside
        elif fill is not None:
            value = lang.where(footprint.meets()[0], value, fill.to(dtype))
        taps.store_value(channel, mask, lang.where(footprint.lost, missing, value))


def _slopes(k: Builder, taps: _Taps) -> list[Value]:
    """The derivative of sum(dout * samples) along each axis, in pixels.

    The channels are summed for each tap first, so the weights are applied only once.
    """
    footprint, rule = taps.footprint, taps.footprint.rule
    lanes = 1 if k.target.is_gpu else taps.lanes  # A GPU's lanes each take a register.
    sums = [k.variable(0, rule.dtype, lanes) for _ in range(rule.width ** len(footprint.axes))]
    total = k.variable(0, rule.dtype, lanes)
    for channel, mask in taps.channels(k):
        loaded = [taps.load_value(channel, mask), *taps.read(channel, mask)]
        for dout, *pixels in zip(*loaded, strict=True) if lanes == 1 else [loaded]:
            total.value += dout
            for tap, pixel in zip(sums, pixels, strict=True):
                tap.value = lang.fma(dout, pixel, tap.value)
    values, slopes = taps.padded([tap.value for tap in sums]), []
    for derivative in map(footprint.raised, range(len(footprint.axes))):
        slopes.append(footprint.interpolate(values, derivative))
        if taps.fill is not None:
            slopes[-1] += footprint.filled(taps.fill, derivative) * total.value
    return slopes


def _chain(footprint: Footprint, slopes: Sequence[Value]) -> list[Value]:
    """From derivatives in pixels to those in the grid's components, x first."""
    pairs = zip(footprint.axes, slopes, strict=True)
    scaled = [lang.where(axis.slope == 0.0, 0.0, axis.slope * slope) for axis, slope in pairs]
    return [lang.where(footprint.lost, math.nan, value) for value in reversed(scaled)]
