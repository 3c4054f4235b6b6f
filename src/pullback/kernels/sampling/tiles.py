"""Tiles of the image, and the buckets through which each finds the points that touch it.

Splatting is reproducible because each tile's sums have one owner. On an axis, a point's taps lie
in one tile t or straddle t and t + 1, which are the buckets 2t and 2t + 1. So a point is listed
once, and a tile reads three buckets on each axis. The last bucket, which has no tile after it,
holds the points that cross the seam of circular padding.
"""

import functools
import math
from collections.abc import Sequence
from typing import Generic, NamedTuple

from pullback import lang
from pullback.graph import Shape
from pullback.kernels.sampling.points import N
from pullback.kernels.sampling.taps import Axis, Footprint, Rule
from pullback.lang import Value
from pullback.planning.arguments import Scalar, scalars
from pullback.rounding import ceil_div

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
    def tiles(self) -> int:
        return math.prod(self.counts)

    @property
    def buckets(self) -> int:
        return self.tiles << len(self.counts)

    @property
    def argument(self) -> Tiles[Scalar]:
        return Tiles(scalars(side.bit_length() - 1 for side in self.sides), scalars(self.counts))


def choose_tiling(sizes: Shape, pixels: range, wanted: int, stretch: int) -> Tiling:
    """The largest tiles, in a range of `pixels`, that number `wanted`.

    They are about `stretch` times as wide as they are high.
    """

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
        pixels = [pixel for pixel, _ in axis.taps()]
        low, high = pixels[0], pixels[-1]
        if axis.rule.is_periodic:  # Folding may leave the taps out of order.
            low, high = (functools.reduce(pick, pixels) for pick in (lang.minimum, lang.maximum))
        low, high = (pixel >> shift.to(pixel.dtype) for pixel in (low, high))
        buckets.append(low + high)
        if axis.rule.padding == "circular":
            buckets[-1] = lang.where(high - low > 1, count.to(low.dtype) * 2 - 1, low + high)
        if axis.rule.padding == "zeros":
            touches &= axis.touches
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


def tap_places(axis: Axis, start: Value) -> list[Value]:
    """Each tap's pixel, counted from `start`. Taps that are dropped stay outside the image."""
    start = start.to(axis.first.dtype)
    if axis.rule.drops_taps:
        return [axis.first - start + tap for tap in range(axis.rule.width)]
    return [pixel - start for pixel, _ in axis.taps()]
