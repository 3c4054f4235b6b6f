"""Tiles of outputs, and the search for the cheapest."""

from collections.abc import Callable, Sequence
from math import inf, prod
from typing import Any, NamedTuple

from pullback import lang
from pullback.kernels.convolution.geometry import SPATIAL
from pullback.kernels.convolution.halo.problem import Problem
from pullback.lang import Builder, Target, Term, Value
from pullback.planning.arguments import Scalar
from pullback.rounding import ceil_div

TILE_COST = 60
"""What a thread spends on a tile, however little it does there."""
_LADDER = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024)
"""The lengths of a tile that are tried on each axis, in granules."""
_DIRECT_PRODUCT_COST, _DIRECT_ELEMENT_COST = 15, 300
"""Of the direct kernel. A tile's cost adds up what overlaps, so these are overstated to match."""
_NOT_WORTH_SAVING = 2e8
"""Instructions that take a large GPU a few microseconds."""


def shared_bytes(target: Target, kibibytes: int) -> int:
    """As many as the target has, of those asked for."""
    return min(kibibytes << 10, max(target.shared_bytes, target.large_shared_bytes))


def is_cramped(target: Target) -> bool:
    """Whether shared memory holds only small tiles, as WebGPU's does."""
    return target.shared_bytes < 32 << 10


class Axis(NamedTuple):
    """Something that tiles divide."""

    size: int
    step: int = 1
    """A patch's share."""
    granule: int = 1
    """A tile has a multiple of this many patches."""
    is_fixed: bool = False
    """Whether it has just that many."""


def spatial_axes(c: Problem, rows: int, columns: int) -> list[Axis]:
    """For patches of so many rows and columns."""
    *outer, height, width = c.out.shape[SPATIAL:]
    planes = [Axis(size, 1, axis.spread) for size, axis in zip(outer, c.stencils, strict=False)]
    return [*planes, Axis(height, rows), Axis(width, columns)]


class Tile(NamedTuple):
    """On each axis. In a kernel these are values, or 1 on an axis that has a single patch."""

    patches: tuple[Any, ...]
    extents: tuple[Any, ...]
    counts: tuple[Any, ...]
    """Of tiles."""
    steps: tuple[int, ...]
    """A patch's extents."""

    def at_launch(self, axes: Sequence[Axis], fixed: int) -> "Tile":
        """As an argument. Only the first `fixed` axes, which are channels, may specialise."""
        is_single = [i < fixed and axis.size <= axis.step for i, axis in enumerate(axes)]
        return Tile._make([*(given_at_launch(sizes, is_single) for sizes in self[:3]), self.steps])

    def corner(self, numbers: Sequence[Term]) -> list[Any]:
        """The first output of the tile with these numbers, on as many axes as there are numbers."""
        return [number * extent for number, extent in zip(numbers, self.extents, strict=False)]

    def patch_corner(self, numbers: Sequence[Term]) -> list[Any]:
        """The first output of a patch, within its tile, on as many of the last axes."""
        steps = self.steps[-len(numbers) :]
        return [number * step for number, step in zip(numbers, steps, strict=True)]

    def locate(self, k: Builder, samples: Value) -> list[Any]:
        """This workgroup's sample and tile. Neighbours differ in channels, so share sectors."""
        order = [0, *range(SPATIAL, len(self.counts) + 1), 1, 2]
        return unravel(k.group, [samples, *self.counts], order)


def given_at_launch(numbers: Sequence[int], is_known: Sequence[bool]) -> tuple[Any, ...]:
    return tuple(n if known else Scalar(n) for n, known in zip(numbers, is_known, strict=True))


def cheapest_tile(
    target: Target, c: Problem, axes: Sequence[Axis], cost: Callable[[Tile], float]
) -> Tile | None:
    """The tile with the least cost in all, unless the direct kernel would be quicker still.

    `cost` is that of one tile, in instructions of a thread. It is infinite for a tile that does
    not fit, and then for all larger ones too.
    """
    ladders = [_even_shares(axis) for axis in axes]
    shares = [ladder[0] for ladder in ladders]
    least = _DIRECT_PRODUCT_COST * c.out.size * c.channels[2] * c.taps
    least += _DIRECT_ELEMENT_COST * (c.source.size + c.out.size) + _NOT_WORTH_SAVING
    best = None

    def search(axis: int) -> bool:
        nonlocal least, best
        if axis == len(axes):
            tile = Tile._make(zip(*shares, strict=True))
            count = max(c.out.shape[0] * prod(tile.counts), 2 * target.multiprocessors)
            if (price := cost(tile) * count) < least:
                least, best = price, tile
            return price < inf
        fitting = 0
        for share in ladders[axis]:
            shares[axis] = share
            if not search(axis + 1):
                break
            fitting += 1
        shares[axis] = ladders[axis][0]
        return fitting > 0

    search(0)
    return best


def _even_shares(axis: Axis) -> list[tuple[int, ...]]:
    """Ways to cut an axis, from fine to coarse, each with as little left over as it can."""
    granules = ceil_div(axis.size, axis.step * axis.granule)
    ladder = (1,) if axis.is_fixed else _LADDER
    counts = sorted({ceil_div(granules, most) for most in ladder}, reverse=True)
    patches = [ceil_div(granules, count) * axis.granule for count in counts]
    return [(n, n * axis.step, count, axis.step) for n, count in zip(patches, counts, strict=True)]


def unravel(index: Value, counts: Sequence[Term], order: Sequence[int]) -> list[Any]:
    """The coordinates of an `index` that runs through axes in `order`. A count of 1 gives 0."""
    varying = [axis for axis in order if isinstance(counts[axis], Value) or counts[axis] != 1]
    found = dict(zip(varying, lang.unravel(index, [counts[i] for i in varying]), strict=True))
    return [found.get(axis, 0) for axis in range(len(counts))]
