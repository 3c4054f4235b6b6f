"""A box in shared memory as float32, with a plane for each channel, whatever the tensor's layout.

Threads read it in quads: four aligned columns. A pitch is an odd number of quads, so eight threads
on neighbouring planes, rows or quads all reach different banks.
"""

from collections.abc import Iterable, Sequence
from typing import Any

from pullback import lang
from pullback.kernels.convolution.geometry import CHANNEL, GROUP
from pullback.kernels.convolution.halo.boxes import Box, Run, Staging, moved
from pullback.kernels.convolution.halo.problem import has_channels_last
from pullback.lang import Buffer, Builder, Term, Value
from pullback.planning.arguments import TensorRef
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, round_up

QUAD = 4
_BATCH = 8
"""Rows that a thread has in flight."""
_WIDE_BATCH = 4
"""For runs that take four registers while they are in flight."""


def odd_quads(floats: int) -> int:
    return (ceil_div(floats, QUAD) | 1) * QUAD


def in_planes(x: Operand, channels: int, *, across_groups: bool) -> Staging:
    """For boxes that have a multiple of `channels`, and whole runs of groups if it has those."""
    run, most = Run.along(x, -1, QUAD), 16 // x.dtype.itemsize
    if has_channels_last(x) and channels % QUAD == 0:
        run = Run.along(x, CHANNEL, QUAD)
    elif has_channels_last(x) and across_groups and x.shape[CHANNEL] == 1 and x.shape[GROUP] >= 8:
        run = Run.along(x, GROUP, most if x.shape[GROUP] % most == 0 else QUAD)

    def lay_out(extents: Sequence[int]) -> tuple[Sequence[int], int]:
        groups, depth, *spatial = extents
        pitches = [odd_quads(spatial[-1])]
        for extent in reversed(spatial[:-1]):
            pitches.insert(0, odd_quads(pitches[0] * extent))
        return pitches, round_up(_plane_start(run, groups * depth, pitches[0]), QUAD)

    is_whole = run.could_be_aligned(x)
    batch = _BATCH if is_whole and run.lanes < most else _WIDE_BATCH
    each = (1 if is_whole else 4) + 2 * (run.axis <= CHANNEL)
    return Staging(x, run, batch, run.lanes, 8 + each * run.lanes, lay_out)


def _plane_start(run: Run, plane: Any, pitch: Any) -> Any:
    """Threads that store runs of channels are several planes apart; a skew parts their banks."""
    return plane * pitch + (plane // 8 * run.lanes if run.axis <= CHANNEL else 0)


class Planes:
    """A box of `depth` channels for each group, from `start` on in a shared array."""

    def __init__(self, shared: Buffer, start: Term, box: Box, depth: Term) -> None:
        self.shared, self.start, self.box, self.depth = shared, start, box, depth

    def index(self, group: Term, channel: Term, *spatial: Term) -> Any:
        plane = _plane_start(self.box.run, group * self.depth + channel, self.box.pitches[0])
        return self.start + plane + self.box.row(spatial[:-1]) + spatial[-1]

    def fill(self, k: Builder, x: TensorRef, corner: Sequence[Term]) -> None:
        """Copies the box at `corner` of `x`, with zeros outside. Several loads are in flight."""
        run = self.box.run
        for dealt in self.box.deal(k):
            loaded = [run.load(x, moved(corner, at), exists) for at, exists in dealt]
            for (at, exists), values in zip(dealt, loaded, strict=True):
                index = self.index(*at)
                if run.axis > CHANNEL:
                    self.shared.store(index, values, exists, aligned=True)
                    continue
                for lane in range(run.lanes):
                    self.shared.store(index + self.box.pitches[0] * lane, values[lane], exists)

    def element(self, index: Value, row: Term, column: Term) -> Value:
        """What lies so many rows and columns on from `index`."""
        return self.shared[index + self.box.pitches[-1] * row + column]

    def read(self, index: Term, row: int, columns: Iterable[int]) -> dict[int, Value]:
        """These columns, counted from an aligned `index`, of the row that lies `row` below."""
        return read_quads(self.shared, index + self.box.pitches[-1] * row, columns)


def read_quads(shared: Buffer, index: Term, columns: Iterable[int]) -> dict[int, Value]:
    wanted = sorted(columns)
    starts = dict.fromkeys(column - column % QUAD for column in wanted)
    quads = {start: shared.load(index + start, QUAD, aligned=True) for start in starts}
    return {column: quads[column - column % QUAD][column % QUAD] for column in wanted}


def pack_padded(values: Sequence[Term]) -> Value:
    return lang.pack([*values, *[0.0] * (-len(values) % QUAD)])
