"""Tiles of the image, and the buckets through which each finds the points that touch it.

Splatting is reproducible because each tile's sums have one owner. On an axis, a point's taps lie
in one tile t or straddle t and t + 1, which are the buckets 2t and 2t + 1. So a point is listed
once, and a tile reads three buckets on each axis. The last bucket, which has no tile after it,
holds the points that cross the seam of circular padding.
"""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import Generic, NamedTuple

from pullback import lang
from pullback.graph import Shape
from pullback.kernels.arguments import Scalar, scalars
from pullback.kernels.mapping import ceil_div
from pullback.kernels.sampling.points import N
from pullback.kernels.sampling.taps import Footprint, Rule
from pullback.lang import Term, Value

LEAST_SIDE = 4
"""No point's taps may reach across a whole tile."""


class Tiles(NamedTuple, Generic[N]):
    shifts: tuple[N, ...]
    """A tile's side on each axis is 2 to this power."""
    counts: tuple[N, ...]


class Tiling(NamedTuple):
    """Tiles as a planner sees them."""

    sides: Shape
    counts: Shape

    @property
    def pixels(self) -> int:
        return math.prod(self.sides)

    @property
    def tiles(self) -> int:
        return math.prod(self.counts)

    @property
    def buckets(self) -> int:
        return self.tiles << len(self.counts)

    @property
    def argument(self) -> Tiles[Scalar]:
        return Tiles(scalars(side.bit_length() - 1 for side in self.sides), scalars(self.counts))


def choose_tiling(sizes: Shape, pixels: range, wanted: int, stretch: int) -> Tiling:
    """Tiles of as many `pixels` as leave `wanted` of them, about `stretch` times wider than high."""

    def tiling(sides: Sequence[int]) -> Tiling:
        return Tiling(tuple(sides), tuple(map(ceil_div, sizes, sides)))

    sides = [LEAST_SIDE if size > 2 else size for size in sizes]
    weights = [stretch] * (len(sizes) - 1) + [1]
    while short := [axis for axis in reversed(range(len(sizes))) if sides[axis] < sizes[axis]]:
        grown = sides.copy()
        grown[min(short, key=lambda axis: sides[axis] * weights[axis])] *= 2
        area = math.prod(grown)
        if area >= pixels.stop or (area > pixels.start and tiling(grown).tiles < wanted):
            break
        sides = grown
    return tiling(sides)


def axis_buckets(footprint: Footprint, tiles: Tiles[Value]) -> tuple[Value, list[Value]]:
    """Whether the point touches the image, and if so its bucket on each axis."""
    touches, buckets = ~footprint.lost, []
    for axis, shift, count in zip(footprint.axes, *tiles, strict=True):
        pixels, meets = zip(*axis.taps(), strict=True)
        low, high = (
            functools.reduce(pick, pixels) >> shift.to(axis.rule.index)
            for pick in (lang.minimum, lang.maximum)
        )
        buckets.append(low + high)
        if axis.rule.padding == "circular":
            buckets[-1] = lang.where(high - low > 1, count.to(low.dtype) * 2 - 1, low + high)
        if axis.rule.padding == "zeros":
            touches &= functools.reduce(operator.or_, meets)
    return touches, buckets


def flat_bucket(buckets: Sequence[Value], tiles: Tiles[Value]) -> Value:
    flat = buckets[0]
    for bucket, count in zip(buckets[1:], tiles.counts[1:], strict=True):
        flat = flat * (count.to(flat.dtype) * 2) + bucket
    return flat


def _choices(rule: Rule) -> int:
    return 4 if rule.padding == "circular" else 3


def sources(rule: Rule, rank: int) -> int:
    """How many buckets a tile may read."""
    return int(_choices(rule) ** rank)


def source_bucket(
    rule: Rule, tiles: Tiles[Value], tile: Sequence[Value], number: Value
) -> tuple[Value, Value]:
    """One of the buckets that `tile` reads, and whether it exists."""
    buckets, exists = [], []
    choices = lang.unravel(number, (_choices(rule),) * len(tile))
    for at, count, choice in zip(tile, tiles.counts, choices, strict=True):
        near, seam = at * 2 + choice - 1, count * 2 - 1
        # The last tile may be so thin that taps across the seam also reach the one before it.
        by_seam = (at == 0) | (at >= count - 2)
        buckets.append(lang.where(choice == 3, seam, near))
        exists.append(((choice == 3) & by_seam) | ((choice < 3) & (near >= 0) & (near < seam)))
    return flat_bucket(buckets, tiles), lang.all_of(exists)


def taps_in_tile(
    footprint: Footprint, tiles: Tiles[Value], tile: Sequence[Value], pitches: Sequence[Term]
) -> list[tuple[Value, Value]]:
    """Each tap's offset within `tile`, and whether the tile owns it."""
    per_axis = []
    for axis, shift, at, pitch in zip(footprint.axes, tiles.shifts, tile, pitches, strict=True):
        shift, at, step = (lang.lift(x, axis.rule.index) for x in (shift, at, pitch))
        per_axis.append([
            ((pixel - (at << shift)) * step, lang.all_of([(pixel >> shift) == at, meets]))
            for pixel, meets in axis.taps()
        ])  # fmt: skip
    taps = []
    for tap in itertools.product(*per_axis):
        offsets, owned = zip(*tap, strict=True)
        taps.append((sum(offsets[1:], offsets[0]), lang.all_of([~footprint.lost, *owned])))
    return taps
