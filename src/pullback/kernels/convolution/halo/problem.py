"""A convolution as the halo kernels see it: where each output and tap meet the halo."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from pullback.graph import Shape
from pullback.kernels.convolution.geometry import SPATIAL, Correlation
from pullback.lang import Builder, Term, Value
from pullback.planning.operand import Operand, is_channels_last
from pullback.rounding import ceil_div, larger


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

    def halo(self, outputs: Any) -> Any:
        return larger(self.position(outputs - 1, self.taps - 1) // self.spread + 1, 1)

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
    spatial = zip(c.taps, c.windows, spreads or [1] * len(c.taps), strict=True)
    stencils = [Stencil(taps, *window, spread) for taps, window, spread in spatial]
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


def has_channels_last(x: Operand) -> bool:
    """Of a source or an output. Threads follow the channels unless positions are closer."""
    return is_channels_last(x, channel_axes=2, default=True)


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
