"""Tiles of outputs, and the search for the cheapest.

The search weighs all its candidates at once, as one `Tile` whose sizes are NumPy arrays. So the
arithmetic on a tile's sizes has no branches, and serves both arrays and ints.
"""

from collections.abc import Callable, Mapping, Sequence
from math import prod
from typing import Any, NamedTuple

import numpy as np

from pullback import lang
from pullback.kernels.convolution.geometry import SPATIAL
from pullback.kernels.convolution.halo.problem import Problem
from pullback.lang import Builder, Target, Term, Value
from pullback.planning.arguments import Scalar
from pullback.rounding import ceil_div, larger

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
    target: Target,
    c: Problem,
    axes: Sequence[Axis],
    fits: Callable[[Tile], Any],
    cost: Callable[[Tile], Any],
) -> Tile | None:
    """The tile with the least cost in all, unless the direct kernel would be quicker still.

    `cost` is that of one tile that fits, in instructions of a thread. If a tile does not fit, no
    larger one does. Among equals the first wins, in the order of the axes and from fine to coarse.
    """
    ladders = [_even_shares(axis) for axis in axes]
    if not fits(_tile([ladder[0] for ladder in ladders], {})):
        return None
    tiles = _fitting(ladders, fits)
    least = _DIRECT_PRODUCT_COST * c.out.size * c.channels[2] * c.taps
    least += _DIRECT_ELEMENT_COST * (c.source.size + c.out.size) + _NOT_WORTH_SAVING
    count = larger(prod(tiles.counts, start=float(c.out.shape[0])), 2 * target.multiprocessors)
    prices = np.atleast_1d(cost(tiles) * count)
    if not prices[best := prices.argmin()] < least:
        return None
    return Tile._make(
        tuple(x if type(x) is int else int(np.take(x, best)) for x in row) for row in tiles
    )


def _fitting(ladders: Sequence[Sequence[Sequence[int]]], fits: Callable[[Tile], Any]) -> Tile:
    """Lets one axis after another grow, in the tiles that still fit."""
    finest = [ladder[0] for ladder in ladders]
    grown: dict[int, Any] = {}  # For an axis, the patches, extent and count of each tile.
    for axis, ladder in enumerate(ladders):
        if len(ladder) > 1:
            # The tiles so far lie down the rows of a table, and this axis's shares along them.
            rungs = np.array(ladder).T[:3]
            table = {at: x[:, :, None] for at, x in grown.items()} | {axis: rungs[:, None]}
            rows, columns = fits(_tile(finest, table)).nonzero()
            grown = {at: x[:, rows] for at, x in grown.items()} | {axis: rungs[:, columns]}
    return _tile(finest, grown)


def _tile(finest: Sequence[Sequence[int]], grown: Mapping[int, Any]) -> Tile:
    shares = [(*grown[at], x[3]) if at in grown else x for at, x in enumerate(finest)]
    return Tile._make(zip(*shares, strict=True))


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
