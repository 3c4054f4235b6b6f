"""A box in shared memory as tensor cores read it: in cells of 16 bytes of a position's channels.

Each cell of a position lies in a plane of its own. The eight positions that a matrix load reads
then lie side by side; if they are some columns apart, a row's columns are dealt into piles.
"""

from collections.abc import Sequence
from typing import Any

from pullback import lang
from pullback.dtypes import DType, float32
from pullback.kernels.convolution.geometry import CHANNEL
from pullback.kernels.convolution.halo.boxes import COPY_COST, Box, Run, Staging, moved
from pullback.lang import Buffer, Builder, Term, Value, warp
from pullback.planning.arguments import TensorRef
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, round_up

CELL_BYTES = 16
"""A row of `warp.load_matrices`."""
_BATCH = 4
"""Rows in flight for a thread, where they cannot be copied in the background."""


def cell_channels(dtype: DType) -> int:
    return CELL_BYTES // dtype.itemsize


def in_cells(x: Operand, channels: int, piles: int) -> Staging:
    """For boxes that have a multiple of `channels`, which fill whole cells.

    Pitches and sizes count cells. The last pitch, that of a row, holds all the piles.
    """
    lanes = cell_channels(x.dtype)
    # Where a group has fewer channels than a cell, the rest are never asked for.
    run = Run.along(x, CHANNEL, min(lanes, x.shape[CHANNEL]) if channels == lanes else lanes)

    def lay_out(extents: Sequence[int]) -> tuple[Sequence[int], int]:
        groups, depth, *spatial = extents
        planes = groups * ceil_div(depth, lanes)
        pitches = [round_up(spatial[-1], piles)]
        for extent in reversed(spatial[:-1]):
            pitches.insert(0, pitches[0] * extent)
        # Eight threads store the cells of a few positions, and must reach different banks.
        skew = 8 >> sum(planes > most for most in (1, 2, 4))
        pitches[0] = pitches[0] + (skew - pitches[0]) % 8
        return pitches, planes * pitches[0]

    if run.could_be_aligned(x) and run.lanes == lanes:
        return Staging(x, run, 1, lanes, COPY_COST, lay_out)
    return Staging(x, run, _BATCH, lanes, COPY_COST + 4 * run.lanes, lay_out)


def as_operand(words: Value, dtype: DType) -> Value:
    """A tensor core would cut float32 short, so it is rounded first."""
    return warp.to_words(warp.from_words(words, dtype), dtype) if dtype is float32 else words


class Cells:
    """A box from cell `start` on in a shared array. Indices count the array's elements."""

    def __init__(self, shared: Buffer, start: Term, box: Box, piles: int) -> None:
        self.shared, self.start, self.box, self.piles = shared, start, box, piles
        self.lanes = cell_channels(shared.dtype)
        self.row_pitch = box.pitches[-1] * self.lanes

    def index(self, group: Term, cell: Term, *spatial: Any) -> Value:
        plane = (group * self.box.runs[1] + cell) * self.box.pitches[0]
        place, pile = divmod(spatial[-1], self.piles)
        column = place + pile * (self.box.pitches[-1] // self.piles) if self.piles > 1 else place
        index: Value = (self.start + plane + self.box.row(spatial[:-1]) + column) * self.lanes
        return index

    def fill(self, k: Builder, x: TensorRef, corner: Sequence[Term]) -> None:
        """Starts to copy the box at `corner` of `x`, with zeros outside."""
        run = self.box.run
        if run.is_aligned and run.lanes == self.lanes:
            for ((at, _),) in self.box.deal(k):
                where = moved(corner, at)
                inside = run.mask(x, where)
                start = lang.where(inside, x.offset(where), 0)
                warp.copy_async(self.shared, self._index_of(at), x.buffer, start, inside)
            return
        for dealt in self.box.deal(k):
            loaded = [run.load(x, moved(corner, at), exists) for at, exists in dealt]
            for (at, exists), values in zip(dealt, loaded, strict=True):
                cell = lang.pack([values[i] if i < run.lanes else 0.0 for i in range(self.lanes)])
                self.shared.store(self._index_of(at), cell, exists, aligned=True)

    def _index_of(self, at: Sequence[Any]) -> Any:
        return self.index(at[0], at[1] // self.box.run.lanes, *at[2:])
