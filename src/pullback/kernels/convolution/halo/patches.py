"""A thread's share of a convolution on ordinary multiply-adds, and how its halo is staged."""

from typing import NamedTuple

from pullback.dtypes import DType, float32
from pullback.kernels.convolution.geometry import CHANNEL, GROUP
from pullback.kernels.convolution.halo.boxes import Box, Staging
from pullback.kernels.convolution.halo.pixels import Pixels, in_pairs, in_pixels
from pullback.kernels.convolution.halo.planes import QUAD, Planes, in_planes
from pullback.kernels.convolution.halo.problem import Problem
from pullback.kernels.convolution.halo.tiles import Axis
from pullback.lang import Buffer, Builder, Term, Value
from pullback.planning.operand import Operand

MOST_UNROLLED = 2800
"""Multiply-adds in a loop's body. More take too long to compile."""


class Patch(NamedTuple):
    """What a thread keeps in registers, and what its workgroup has."""

    channels: int
    """Of the output."""
    rows: int
    columns: int
    is_unrolled: bool
    """Whether all rows of taps are at hand at once, so that a row of the halo is read once."""
    width: int
    """The groups of a box that is staged as `Pixels`; 0 for `Planes`."""
    threads: int
    room: int
    """Floats of shared memory."""
    resident: int
    """How many workgroups must share a multiprocessor's registers."""

    def staging(self, x: Operand, channels: int) -> Staging:
        if self.width:
            return in_pixels(x, self.width, self.channels)
        return in_planes(x, channels, across_groups=self.is_unrolled)

    def posed(self, c: Problem, source: Staging) -> Problem:
        """The problem as the kernel sees it."""
        if source.run.axis > CHANNEL:
            return c._replace(stencils=(*c.stencils[:-1], c.stencils[-1]._replace(align=QUAD)))
        return in_pairs(c) if self.width and self.channels == 2 else c

    def group_axis(self, groups: int, *stagings: Staging) -> Axis:
        if self.width:
            return Axis(groups, 1, self.width // self.channels, is_fixed=True)
        return Axis(groups, 1, max(x.run.lanes if x.run.axis == GROUP else 1 for x in stagings))

    def staged(
        self, k: Builder, shared: Buffer, dtype: DType, start: Term, box: Box, depth: Term
    ) -> Planes | Pixels:
        """A box of a tensor of type `dtype`, from `start` on in a shared array of float32."""
        if not self.width:
            return Planes(shared, start, box, depth)
        elements = shared if dtype is float32 else k.reuse(shared, dtype)
        return Pixels(elements, start, box, self.width, self.channels)


def lane_for(channel: int, column: Value) -> Value:
    """What an output channel meets in a column: its own lane of a pair, or the only one."""
    return column[channel % column.lanes]
