"""Where outputs meet their halo, and how a tile's shape is chosen."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from math import inf, prod
from typing import Any, NamedTuple

from pullback import lang
from pullback.graph import Shape
from pullback.kernels.arguments import Scalar
from pullback.kernels.convolution.geometry import GROUP, SPATIAL, Correlation
from pullback.kernels.operand import Operand
from pullback.lang import Builder, Target, Term, Value
from pullback.rounding import ceil_div

_LADDER = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64, 128, 256, 512, 1024)
_NOT_WORTH_SAVING = 2e8
"""Instructions that take a large GPU a few microseconds."""


class Stencil(NamedTuple):
    """On one axis, output `o` and tap `t` meet at `(start + o * stride + t * dilation) / spread`.

    Where that is a fraction they meet nothing, which is how a transposed convolution skips its
    zeros. A tile starts at an output that is a multiple of `spread`.
    """

    taps: int
    start: int
    stride: int
    dilation: int
    spread: int
    align: int = 1
    """A halo starts at a multiple of this."""

    @property
    def first(self) -> int:
        """The source coordinate at which the first tile's halo starts."""
        return ceil_div(self.start, self.spread) // self.align * self.align

    def origin(self, output: Value) -> Any:
        """The source coordinate at which the halo starts, for a tile that starts at `output`."""
        return self.shift(output) + self.first

    def shift(self, outputs: Any) -> Any:
        """How far the halo moves over a multiple of `spread` outputs."""
        return outputs * self.stride // self.spread

    def position(self, output: Any, tap: Any) -> Any:
        """`spread` times the coordinate in the halo. It is above `-spread`."""
        return self.start - self.first * self.spread + output * self.stride + tap * self.dilation

    def halo(self, outputs: int) -> int:
        return max(int(self.position(outputs - 1, self.taps - 1)) // self.spread + 1, 1)

    def meetings(self, outputs: int, taps: int) -> dict[int, list[tuple[int, int]]]:
        """For each coordinate in the halo, in order, the outputs and first taps that meet it."""
        found = defaultdict(list)
        for output in range(outputs):
            for tap in range(taps):
                coordinate, fraction = divmod(self.position(output, tap), self.spread)
                if not fraction:
                    found[coordinate].append((output, tap))
        return dict(sorted(found.items()))


class Problem(NamedTuple):
    """A `Correlation` with two or more spatial axes: any outer ones, the rows and the columns."""

    source: Operand
    weight: Operand
    bias: Operand | None
    out: Operand
    stencils: tuple[Stencil, ...]

    @property
    def channels(self) -> Shape:
        """The groups, and the output and the input channels of each."""
        return self.weight.shape[:SPATIAL]

    @property
    def taps(self) -> float:
        """How many an output meets, on average."""
        return prod(axis.taps / axis.spread for axis in self.stencils)

    @property
    def is_deep(self) -> bool:
        """Whether there are taps on the outer axes."""
        return any(axis.taps > 1 for axis in self.stencils[:-2])

    @property
    def is_flat(self) -> bool:
        """Whether there are too few rows for a patch to have several."""
        return self.out.shape[-2] < 4

    def halo(self, outputs: Sequence[int]) -> Shape:
        return tuple(map(Stencil.halo, self.stencils, outputs))


def problem(c: Correlation, spreads: Shape | None = None) -> Problem:
    """Orders the axes so that the columns are long, and rows share as many taps as they can."""
    stencils = [
        Stencil(taps, *window, spread)
        for taps, window, spread in zip(
            c.taps, c.windows, spreads or [1] * len(c.taps), strict=True
        )
    ]
    source, weight, out = c.source, c.weight, c.out
    if len(stencils) == 1:  # The samples serve as rows.
        stencils.insert(0, Stencil(1, 0, 1, 1, 1))
        source, out = (x.move_axis(0, -2).unsqueeze(0) for x in (source, out))
        weight = weight.unsqueeze(SPATIAL)
    *others, columns = sorted(range(len(stencils)), key=lambda i: out.shape[SPATIAL + i] > 1)
    order = [*sorted(others, key=lambda i: stencils[i].taps), columns]
    axes = [*range(SPATIAL), *(SPATIAL + i for i in order)]
    source, weight, out = (x.permute(axes) for x in (source, weight, out))
    return Problem(source, weight, c.bias, out, tuple(stencils[i] for i in order))


def spatial_axes(c: Problem, rows: int, columns: int) -> list["Axis"]:
    """For patches of so many rows and columns."""
    *outer, height, width = c.out.shape[SPATIAL:]
    planes = [Axis(size, 1, axis.spread) for size, axis in zip(outer, c.stencils, strict=False)]
    return [*planes, Axis(height, rows), Axis(width, columns)]


def shared_bytes(target: Target, kibibytes: int) -> int:
    """As many as the target has, of those asked for."""
    return min(kibibytes << 10, max(target.shared_bytes, target.large_shared_bytes))


def is_cramped(target: Target) -> bool:
    """Whether shared memory holds only small tiles, as WebGPU's does."""
    return target.shared_bytes < 32 << 10


def has_channels_last(x: Operand) -> bool:
    """Whether the groups or the channels of `x` lie closer than its positions."""
    channels, positions = (
        min((abs(stride) for size, stride in axes if size > 1 and stride), default=inf)
        for axes in (x.axes()[GROUP:SPATIAL], x.axes()[SPATIAL:])
    )
    return channels < positions


class Axis(NamedTuple):
    """Something that tiles divide."""

    size: int
    step: int = 1
    """A patch's share."""
    granule: int = 1
    """A tile has a multiple of this many patches."""
    is_fixed: bool = False
    """Whether it has just that many."""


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
    """The tile with the least cost in all, unless the general kernel would be quicker still.

    `cost` is that of one tile, in instructions of a thread. It is infinite for a tile that does
    not fit, and then for all larger ones too.
    """
    ladders = [_even_shares(axis) for axis in axes]
    shares = [ladder[0] for ladder in ladders]
    # A tile's cost adds up what overlaps, so the general kernel's is overstated to match.
    least = 15 * c.out.size * c.channels[2] * c.taps + 300 * (c.source.size + c.out.size)
    least, best = least + _NOT_WORTH_SAVING, None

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


def outer_taps(
    k: Builder, stencils: Sequence[Stencil], outputs: Sequence[Term]
) -> Iterator[tuple[Term, tuple[Term, ...]]]:
    """Loops over the taps that these outputs meet. Gives each's number, and where in the halo."""
    if not stencils:
        yield 0, ()
        return
    axis = stencils[-1]
    for number, coordinates in outer_taps(k, stencils[:-1], outputs[:-1]):
        for tap in k.repeat(axis.taps):
            position = axis.position(outputs[-1], tap)
            if axis.spread == 1:
                yield number * axis.taps + tap, (*coordinates, position)
                continue
            coordinate, fraction = divmod(position + axis.spread, axis.spread)
            with k.when(fraction == 0):
                yield number * axis.taps + tap, (*coordinates, coordinate - 1)
