"""What the gathers do at a point: read its taps, and weigh them into a sample or a gradient."""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from typing import Generic, NamedTuple

from pullback import lang
from pullback.dtypes import widened
from pullback.kernels.common.mapping import Position
from pullback.kernels.sampling.points import (
    Field,
    N,
    Points,
    Spill,
    T,
    joined,
)
from pullback.kernels.sampling.runs_cpu import Runs, stepped_corners
from pullback.kernels.sampling.taps import Footprint
from pullback.lang import Builder, Term, Value
from pullback.planning.arguments import TensorRef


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

    points: Points[T, N]
    image: T
    values: T
    fill: N | None
    dgrid: Field[T] | None


class Region(Enum):
    """What is known of all the taps of all the lanes."""

    INTERIOR = auto()
    OUTSIDE = auto()
    MASKED = auto()
    """They lie at fixed steps, and those outside the image are masked off."""
    RUNS = auto()
    """They lie as `runs_cpu` needs."""
    ANY = auto()


def regions(k: Builder, footprints: Sequence[Footprint]) -> Iterator[Region]:
    """A branch for each region, so that only points near an edge pay for padding."""
    is_interior = lang.all_of(axis.is_interior for x in footprints for axis in x.axes)
    edge = unless_outside(k, footprints, [Region.ANY])
    return either(k, lang.all_lanes(is_interior), [Region.INTERIOR], edge)


def unless_outside(
    k: Builder, footprints: Sequence[Footprint], others: Iterable[Region]
) -> Iterator[Region]:
    """`others`, and a branch that reads nothing if no tap meets the image."""
    if len(footprints) > 1 or footprints[0].rule.padding != "zeros":
        yield from others
    else:
        touches = lang.any_lane(lang.all_of(axis.touches for axis in footprints[0].axes))
        yield from either(k, touches, others, [Region.OUTSIDE])


def either(
    k: Builder, condition: Value, first: Iterable[Region], second: Iterable[Region]
) -> Iterator[Region]:
    with k.when(condition):
        yield from first
    with k.otherwise():
        yield from second


@dataclass
class Reader:
    """Reads the image for the points at one position, and moves their own values."""

    job: Gather[TensorRef, Value]
    walk: Channels
    at: Position
    footprint: Footprint
    region: Region

    def __post_init__(self) -> None:
        k, image, footprint = lang.current_builder.get(), self.job.image, self.footprint
        self.interior = self.region is Region.INTERIOR
        self.lanes = self.walk.lanes or self.at.lanes
        self.fill = None if self.interior else self.job.fill
        self._aligned = k.target.is_gpu
        self.masks_loads = self.region is Region.MASKED and k.target.is_gpu
        self._strides = strides = image.strides[1:-1] if self.walk.lanes else image.strides[2:]
        if self.region in (Region.INTERIOR, Region.MASKED):
            self._corner = footprint.corner(strides)
        if self.region is Region.MASKED and not k.target.is_gpu:
            self._corner, _ = stepped_corners(footprint, strides)
        if self.region not in (Region.INTERIOR, Region.OUTSIDE):
            self._meets = footprint.meets()
        if self.region is Region.RUNS:
            self._runs = Runs(k, footprint, strides)
        if self.region is Region.ANY:
            self._spill = Spill(k)
            self._offsets = list(map(self._spill.park, footprint.offsets(strides)))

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
        if self.region is Region.OUTSIDE:
            zero = lang.constant(0, widened(buffer.dtype), self.lanes)
            return [zero] * self.footprint.rule.width ** len(self._strides)
        if self.walk.lanes:
            base = self.job.image.offset((sample,)) + channel
            if self.interior:
                base += self._corner
            offsets = self.footprint.steps(self._strides) if self.interior else self._offsets
            return [buffer.load(base + i, self.lanes, mask, aligned=self._aligned) for i in offsets]
        base, lanes = self.job.image.offset((sample, channel)), range(self.lanes)
        if self.region is Region.RUNS:
            return self._runs.read(buffer, [base + x for x in self.footprint.steps(self._strides)])
        if self.masks_loads:
            taps = zip(self.footprint.steps(self._strides), self._meets, strict=True)
            return [buffer.load(base + self._corner + step, 1, meets) for step, meets in taps]
        if self.region is Region.ANY:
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
        return [tap for start in starts for tap in _neighbours(buffer, start, self._corner, width)]

    def padded(self, values: Sequence[Value]) -> Sequence[Value]:
        """A value for each tap, with zero for those outside the image."""
        if self.region is Region.OUTSIDE:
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


def _neighbours(buffer: lang.Buffer, base: Value, offsets: Value, width: int) -> list[Value]:
    """`width` gathers of neighbours, as one short load for each lane, which is quicker."""
    runs = [buffer.load(base + offsets[lane], width) for lane in range(offsets.lanes)]
    if width == 1:
        return [lang.pack(runs)]
    loaded = joined(runs)
    return [lang.shuffle(loaded, loaded, range(tap, loaded.lanes, width)) for tap in range(width)]


def write_samples(k: Builder, readers: Sequence[Reader]) -> None:
    """Each channel is written for all the readers in a row, so that a formula can combine them."""
    samplers = [_sampler(reader) for reader in readers]
    for channel, mask in readers[0].channels(k):
        for reader, sample in zip(readers, samplers, strict=True):
            reader.store_value(channel, mask, sample(reader.read(channel, mask)))


def _sampler(reader: Reader) -> Callable[[Sequence[Value]], Value]:
    """How to make a sample from the pixels of its taps."""
    footprint, fill = reader.footprint, reader.fill
    dtype = widened(reader.job.image.dtype)
    missing = math.nan if dtype.is_floating_point else 0
    picks = footprint.rule.mode == "nearest" and footprint.derivative
    outside = None if fill is None or picks else footprint.filled(fill, footprint.derivative)

    def sample(pixels: Sequence[Value]) -> Value:
        values = pixels if reader.masks_loads else reader.padded(pixels)
        value = values[0] if picks else footprint.interpolate(values, footprint.derivative)
        if outside is not None:
            value += outside
        elif fill is not None:
            value = lang.where(footprint.meets()[0], value, fill.to(dtype))
        return lang.where(footprint.lost, missing, value)

    return sample


def find_slopes(k: Builder, reader: Reader) -> list[Value]:
    """The derivative of sum(dout * samples) along each axis, in pixels.

    The channels are summed for each tap first, so the weights are applied only once.
    """
    footprint, rule = reader.footprint, reader.footprint.rule
    lanes = 1 if k.target.is_gpu else reader.lanes  # A GPU's lanes each take a register.
    sums = [k.variable(0, rule.dtype, lanes) for _ in range(rule.width ** len(footprint.axes))]
    total = k.variable(0, rule.dtype, lanes)
    for channel, mask in reader.channels(k):
        loaded = [reader.load_value(channel, mask), *reader.read(channel, mask)]
        for dout, *pixels in zip(*loaded, strict=True) if lanes == 1 else [loaded]:
            total.value += dout
            for tap, pixel in zip(sums, pixels, strict=True):
                tap.value = lang.fma(dout, pixel, tap.value)
    values, slopes = reader.padded([tap.value for tap in sums]), []
    for derivative in map(footprint.raised, range(len(footprint.axes))):
        slopes.append(footprint.interpolate(values, derivative))
        if reader.fill is not None:
            slopes[-1] += footprint.filled(reader.fill, derivative) * total.value
    return slopes


def chain(footprint: Footprint, slopes: Sequence[Value]) -> list[Value]:
    """From derivatives in pixels to those in the grid's components, x first."""
    pairs = zip(footprint.axes, slopes, strict=True)
    scaled = [lang.where(axis.slope == 0.0, 0.0, axis.slope * slope) for axis, slope in pairs]
    return [lang.where(footprint.lost, math.nan, value) for value in reversed(scaled)]
