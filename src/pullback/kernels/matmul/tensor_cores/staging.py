"""How the factors travel to shared memory, and how they lie there."""

from collections.abc import Sequence
from typing import NamedTuple

from pullback import lang
from pullback.dtypes import float32
from pullback.kernels.common.odometer import Odometer
from pullback.kernels.matmul.contraction import Axis, count, locate, locate_flat, sizes
from pullback.kernels.matmul.tensor_cores.tiles import LINE_BYTES, Tile
from pullback.kernels.matmul.tensor_cores.walks import CHUNK_BYTES, Matrices, Product, Walk
from pullback.lang import Buffer, Builder, Value, warp


class Slab(NamedTuple):
    """One step's worth of a factor, in lines of 128 bytes, as a `warpgroup.Matrix` has them.

    Lines run the way that the factor is contiguous. If that is not along the depth, the rows
    come in square panels, each with a line for every depth.
    """

    shared: Buffer
    start: int
    """Within a stage."""
    height: int
    along_depth: bool
    in_pairs: bool = False
    """Whether each thread reads two neighbouring depths of float32, to make a word of halves."""

    @property
    def line(self) -> int:
        """The elements in a line, which is also the depth of a step."""
        return LINE_BYTES // self.shared.dtype.itemsize

    @property
    def chunk(self) -> int:
        return CHUNK_BYTES // self.shared.dtype.itemsize

    def place(self, line: Value, element: Value) -> Value:
        """Chunks swap places, so that the same chunk of neighbouring lines is in other banks."""
        # Where no matrix load serves float32, a warp reads two chunks of four lines at once.
        if self.in_pairs and not self.along_depth:
            swap = line & 6
        elif self.in_pairs or (self.shared.dtype is float32 and not self.along_depth):
            swap = line % 4 * 2
        else:
            swap = line % 8
        return line * self.line + (element ^ swap * self.chunk) + self.start

    def element(self, row: Value, depth: Value) -> Value:
        if self.along_depth:
            return self.place(row, depth)
        return self.place(depth, row % self.line) + row // self.line * self.line**2


class Loader:
    """Copies a workgroup's share of one factor to shared memory, a step of the depth at a time.

    Neighbouring threads take neighbouring runs of a line. Each works out where its rows lie just
    once, and keeps an odometer for each depth that it has in a step.
    """

    def __init__(
        self, k: Builder, x: Matrices, walk: Walk, slab: Slab, corner: Sequence[Value]
    ) -> None:
        batch, top, first = corner
        self.source, self.walk, self.slab, self.run = x.data.buffer, walk, slab, x.runs.length
        # The multiprocessor's cache slows whole sectors down, but saves fetching halves twice.
        self.cached = x.runs.split_sectors
        sharing = slab.line // self.run
        self.own_line, self.element = k.thread // sharing, k.thread % sharing * self.run
        spread = k.threads // sharing
        if slab.along_depth:
            self.row_lines, self.step_lines = range(0, slab.height, spread), range(1)
            own_row, own_step = self.own_line, self.element
        else:
            self.row_lines = range(0, slab.height, slab.line)
            self.step_lines = range(0, slab.line, spread)
            own_row, own_step = self.element, self.own_line
        rows = [top + own_row + line for line in self.row_lines]
        self.rows_left = count(walk.down) - top - own_row
        start = locate_flat(walk.batch, batch).a + walk.shift
        self.places = [self._moved(locate_flat(walk.down, row), start) for row in rows]
        self.steps = [own_step + line for line in self.step_lines]
        self.odometers = [Odometer(k, sizes(walk.across), first + x, slab.line) for x in self.steps]

    def _moved(self, place: Axis, start: Value) -> Axis:
        moves = place.moves or (0,) * len(self.walk.bounds)
        pairs = zip(self.walk.bounds, moves, strict=True)
        return place._replace(a=place.a + start, moves=tuple(x.start + move for x, move in pairs))

    def fetch(self, stage: Value, depth_left: Value) -> None:
        """Starts to fill the stage at this index, with zeros beyond the ends and the bounds."""
        copies, depths = [], zip(self.step_lines, self.steps, self.odometers, strict=True)
        for step_line, own, odometer in depths:
            step = locate(self.walk.across, odometer.coordinates)
            odometer.advance()
            for row_line, place in zip(self.row_lines, self.places, strict=True):
                exists = (own < depth_left) & (row_line < self.rows_left)
                mask = exists & self._is_inside(place, step)
                copies.append((self._index(stage, row_line + step_line), place.a + step.a, mask))
        self._copy(copies)

    def _index(self, stage: Value, line: int) -> Value:
        whole_turns, rest = line - line % 8, line % 8
        own = self.slab.place(self.own_line + rest, self.element)
        return stage + own + whole_turns * self.slab.line

    def _is_inside(self, place: Axis, step: Axis) -> Value:
        moves = step.moves or (0,) * len(place.moves)
        axes = zip(place.moves, moves, self.walk.bounds, strict=True)
        return lang.all_of(lang.is_inside(at + move, bound.size) for at, move, bound in axes)

    def _copy(self, copies: Sequence[tuple[Value, Value, Value]]) -> None:
        shared, nbytes = self.slab.shared, self.run * self.source.dtype.itemsize
        if nbytes >= 4:
            for index, start, mask in copies:
                warp.copy_async(
                    shared, index, self.source, start, mask, nbytes=nbytes, cached=self.cached
                )
            return
        # Single halves are too small to copy in the background, so they go through registers.
        values = [self.source.load(start, mask=mask) for _, start, mask in copies]
        for (index, _, _), value in zip(copies, values, strict=True):
            shared.store(index, value)


class Ring:
    """The stages in shared memory, each with a slab of both factors. Steps take them in turn."""

    def __init__(self, k: Builder, tile: Tile, x: Product, least_bytes: int) -> None:
        dtype = x.a.data.dtype
        self._k, self._stages, self.line = k, tile.stages, LINE_BYTES // dtype.itemsize
        self._stage_size: int = (tile.rows + tile.columns) * self.line
        size = max(tile.stages * self._stage_size, least_bytes // dtype.itemsize)
        self.shared = k.shared(dtype, size, alignment=8 * LINE_BYTES)  # The period of the swaps.
        self.slabs = (
            Slab(self.shared, 0, tile.rows, x.a.runs.across, tile.in_thirds),
            Slab(self.shared, tile.rows * self.line, tile.columns, x.b.runs.across, tile.in_thirds),
        )

    def stage(self, step: Value) -> Value:
        """The index at which a step's stage starts."""
        return step % self._stages * self._stage_size

    def fetch(self, loaders: Sequence[Loader], depth: Value, step: Value) -> None:
        """Starts a step's copies as one group, which is empty for a step past `depth`."""
        with self._k.when(step * self.line < depth):
            for loader in loaders:
                loader.fetch(self.stage(step), depth - step * self.line)
        warp.commit_copies()
