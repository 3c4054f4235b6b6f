"""A box of a channels-last, depthwise tensor in shared memory, as it lies in memory.

It is copied in the background and never transposed, which leaves a thread little to do but its
sums. Neighbouring threads take neighbouring groups. Where those are halves, a thread may take the
two in one word, and they then pose as the two channels of one group.
"""

from collections.abc import Iterable, Sequence
from math import gcd
from typing import Any

from msgspec.structs import replace

from pullback import lang
from pullback.dtypes import float32
from pullback.kernels.convolution.geometry import GROUP, SPATIAL
from pullback.kernels.convolution.halo.boxes import COPY_COST, Box, Run, Staging, moved
from pullback.kernels.convolution.halo.problem import Problem
from pullback.lang import Buffer, Builder, Target, Term, Value, warp
from pullback.planning.arguments import TensorRef
from pullback.planning.operand import Operand
from pullback.rounding import round_up

PIXEL_COLUMNS = 7
"""Of a patch. The number is odd so that a warp's patches reach different banks."""
MOST_PIXEL_TAPS = 49
"""On the last two axes. Larger filters are staged as planes."""
_LEAST_GROUPS = 12
"""Fewer leave too much of the narrowest box, which has 16, empty."""


def pixel_width(target: Target, c: Problem, *tensors: Operand) -> int:
    """The groups of a box, or 0 if these tensors cannot be staged as pixels."""
    groups, *channels = c.channels
    is_wide = channels == [1, 1] and groups >= _LEAST_GROUPS
    if not (target.has_tensor_cores and is_wide and all(_copy_bytes(x) >= 4 for x in tensors)):
        return 0
    return 32 if not c.is_deep and round_up(groups, 32) <= 1.1 * round_up(groups, 16) else 16


def _copy_bytes(x: Operand) -> int:
    """The longest runs of groups that are aligned wherever the first element is."""
    steps = (stride for axis, (size, stride) in enumerate(x.axes()) if axis != GROUP and size > 1)
    return gcd(gcd(x.shape[GROUP], *steps) * x.dtype.itemsize, 16) if x.strides[GROUP] == 1 else 0


def in_pairs(c: Problem) -> Problem:
    """With two groups as the output channels of one. The source has the first of each pair."""

    def paired(x: Operand, axis: int) -> Operand:
        axes, (size, stride) = x.axes(), x.axes()[axis]
        axes[axis : axis + 2] = (size // 2, 2 * stride), (2, stride)
        return x.with_axes(axes)

    source = paired(c.source, GROUP).narrow(GROUP + 1, 0, 1)
    return Problem(
        source, paired(c.weight, 0), c.bias and paired(c.bias, 0), paired(c.out, GROUP), c.stencils
    )


def in_pixels(x: Operand, width: int, lanes: int) -> Staging:
    """For boxes of `width` groups, taken `lanes` at a time. Sizes count words, pitches elements."""
    nbytes = _copy_bytes(x)
    is_aligned = x.slot_aligned and x.offset * x.dtype.itemsize % nbytes == 0
    run = Run(GROUP, nbytes // (lanes * x.dtype.itemsize), True, is_aligned, True)

    def lay_out(extents: Sequence[int]) -> tuple[Sequence[int], int]:
        pitches = [width]
        for extent in reversed(extents[SPATIAL - 1 :]):
            pitches.insert(0, pitches[0] * extent)
        return pitches[:-1], pitches[0] * x.dtype.itemsize // 4

    # Costs count bytes, and a pair moves as many as one float32.
    moving = replace(x.narrow(GROUP, 0, x.shape[GROUP] // 2), dtype=float32) if lanes == 2 else x
    return Staging(moving, run, 1, run.lanes, COPY_COST, lay_out)


class Pixels:
    """A box from word `start` on in a shared array. Each column that is read has `lanes` lanes."""

    def __init__(self, shared: Buffer, start: Any, box: Box, width: int, lanes: int) -> None:
        self.shared, self.box, self.width, self.lanes = shared, box, width, lanes
        self.start = start * (4 // shared.dtype.itemsize)

    def index(self, group: Any, _channel: Term, *spatial: Any) -> Any:
        row = self.start + self.box.row(spatial[:-1])
        return row + spatial[-1] * self.width + group * self.lanes

    def fill(self, k: Builder, x: TensorRef, corner: Sequence[Term]) -> None:
        """Starts to copy the box at `corner` of `x`, with zeros outside."""
        run, count = self.box.run, self.box.run.lanes * self.lanes
        for ((at, _),) in self.box.deal(k):
            where = moved(corner, at)
            inside = run._replace(is_aligned=True).mask(x, where)
            start, index = lang.where(inside, x.offset(where), 0), self.index(*at)
            if run.is_aligned:
                nbytes = count * x.dtype.itemsize
                warp.copy_async(self.shared, index, x.buffer, start, inside, nbytes=nbytes)
            else:
                self.shared.store(index, x.buffer.load(start, count, inside), aligned=True)

    def element(self, index: Value, row: Term, column: Any) -> Value:
        """What lies so many rows and columns on from `index`."""
        index += self.box.pitches[-1] * row + column * self.width
        if self.lanes == 1:
            return self.shared[index]
        return warp.from_words(warp.load_words(self.shared, index), self.shared.dtype)

    def read(self, index: Value, row: int, columns: Iterable[int]) -> dict[int, Value]:
        return {column: self.element(index, row, column) for column in columns}
