"""The GPU's schedule for contractions: tiles in shared memory, and a block in each thread.

It has three parts that meet only in the layout of shared memory and of the sums: `_Loader` stages
the operands, `_multiply` is the inner loop, and `_store` writes the results.
"""

from collections.abc import Sequence
from math import prod
from typing import NamedTuple

from pullback import lang
from pullback.dtypes import DType, widened
from pullback.kernels.common.odometer import Odometer
from pullback.kernels.matmul.contraction import (
    Axes,
    Axis,
    Contraction,
    Factor,
    count,
    locate,
    locate_flat,
    sizes,
    split_depth,
)
from pullback.lang import Buffer, Builder, Target, Term, Value, Variable
from pullback.planning.arguments import Scalar, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, round_up

_RUN = 4
"""Consecutive elements that a thread reads or writes at once."""
_FILLING_THREADS = 1024
"""On each multiprocessor. A product with too few tiles for that has its depth split."""
_SHORTEST_STRETCH = 256
"""Of the depth, in a split that is made to fill the GPU."""
_LONGEST_STRETCH = 1 << 14
"""Of the depth that one thread sums in sequence, if there is room to split it."""


class Tile(NamedTuple):
    """A workgroup's rows and columns, each thread's, and the depth that is staged at once."""

    rows: int
    columns: int
    thread_rows: int
    thread_columns: int
    depth: int = 8
    stages: int = 1
    """In shared memory. With two, a step needs only one barrier."""
    resident: int = 1

    @property
    def threads(self) -> int:
        return self.rows // self.thread_rows * (self.columns // self.thread_columns)


_LARGE_TILES = {
    Tile(128, 128, 8, 8, resident=2): 1.0,
    Tile(128, 64, 8, 8, resident=3): 1.06,
    Tile(64, 128, 8, 8, resident=3): 1.06,
}
"""With the time of a product in each."""
_PLAIN_TILES = _LARGE_TILES | {Tile(128, 96, 8, 12, resident=2): 1.0}
"""For loads that test no bounds. The last needs a depth of 16."""
_SMALL_TILES = (Tile(64, 64, 4, 4), Tile(128, 16, 4, 4), Tile(16, 128, 4, 4))


class Access(NamedTuple):
    """How neighbouring threads read an operand, so that their loads coalesce."""

    along_depth: bool
    lanes: int


def _choose_tile(target: Target, dtype: DType, c: Contraction, room: int) -> Tile:
    batch, rows, columns, depth = map(count, c.axes)

    def covered(tile: Tile) -> int:
        tiles = ceil_div(rows, tile.rows) * ceil_div(columns, tile.columns)
        return int(tiles * tile.rows * tile.columns)

    def time(tile: Tile) -> float:
        """Unless splits can even them out, all wait for the multiprocessor with the most tiles."""
        wave = 1 if can_split else tile.rows * tile.columns * target.multiprocessors
        return round_up(batch * covered(tile), wave) * tiles[tile]

    can_split = min(room // c.out.nbytes, depth // _SHORTEST_STRETCH) >= 4
    is_plain = target.backend == "cuda" and depth > 8 and not (c.a.bounds or c.b.bounds)
    tiles = _PLAIN_TILES if is_plain else _LARGE_TILES
    large = min(tiles, key=time)
    small = min(_SMALL_TILES, key=lambda tile: covered(tile) * (1 if tile.threads > 128 else 1.5))
    work = batch * covered(large) * max(depth // 512, 1)
    fills_gpu = work >= 128 * 128 * target.multiprocessors
    is_large = fills_gpu and dtype.itemsize == 4 and covered(large) < 1.4 * covered(small)
    tile = large if is_large else small
    deep_bytes = 16 * (tile.rows + tile.columns + 2 * _RUN) * dtype.itemsize
    if deep_bytes > target.shared_bytes or depth <= 8:
        return tile
    return tile._replace(depth=16, stages=min(target.shared_bytes // deep_bytes, 2))


def _has_runs(data: Operand, shift: int, along: Axis, axes: Axes, field: str) -> bool:
    """Whether the elements along one axis come in aligned runs that no bound cuts."""
    others = [getattr(axis, field) for axis in axes if axis is not along]
    is_whole = all(n % _RUN == 0 for n in (along.size, data.offset + shift, *others))
    return data.aligned and is_whole and getattr(along, field) == 1 and not along.moves


def _choose_access(c: Contraction) -> Access:
    """For `c.a`."""
    row, step = c.rows[-1], c.depth[-1]
    along_depth = step.a != 0 and (row.a == 0 or abs(step.a) < abs(row.a))
    axes = (*c.batch, *c.rows, *c.depth)
    has_runs = _has_runs(c.a.data, c.a.shift, step if along_depth else row, axes, "a")
    return Access(along_depth, _RUN if has_runs else 1)


def contract_on_gpu(p: PlanBuilder, c: Contraction, room: int) -> None:
    if c.rows[-1].out == 1:
        c = c.transposed()
    tile = _choose_tile(p.target, widened(c.out.dtype), c, room)
    batch, rows, columns, depth = map(count, c.axes)
    tiles = (batch, ceil_div(rows, tile.rows), ceil_div(columns, tile.columns))
    accesses = (_choose_access(c), _choose_access(c.transposed()))

    def launch(c: Contraction, splits: int, stretch: int) -> None:
        wide = _has_runs(c.out, 0, c.columns[-1], (*c.batch, *c.rows, *c.columns), "out")
        numbers = (scalars((splits, *tiles)), Scalar(stretch), Scalar(batch * rows * columns))
        arguments = (tile, accesses, wide, c.for_launch(), *numbers)
        p.launch(_contract, splits * prod(tiles), *arguments, threads=tile.threads)

    to_fill = _FILLING_THREADS * p.target.multiprocessors // (prod(tiles) * tile.threads)
    if to_fill <= 4:
        to_fill = _evening_splits(p.target, prod(tiles), 2 * to_fill)
    wanted = max(min(to_fill, depth // _SHORTEST_STRETCH), depth // _LONGEST_STRETCH)
    split_depth(p, c, wanted, tile.depth, room, launch)


def _evening_splits(target: Target, tiles: int, most: int) -> int:
    """With a few tiles for each multiprocessor, the rest would wait for those that get one more."""

    def time(splits: int) -> float:
        return ceil_div(tiles * splits, target.multiprocessors) / splits * (1 + 0.05 * splits)

    return min(range(1, max(most, 1) + 1), key=time)


class _Loader:
    """Stages `c.a` for one workgroup: first in registers, and then as (depth, row) in `shared`.

    A thread keeps its rows and has one place in the depth, so that a step costs it one odometer's
    turn however many axes there are. Lines are padded against bank conflicts.
    """

    def __init__(
        self,
        k: Builder,
        c: Contraction,
        access: Access,
        shape: tuple[int, int, int],
        corner: tuple[Value, Value, Value],
    ) -> None:
        (stages, depth, self.height), (batch, top, first) = shape, corner
        self.k, self.factor, self.axes, self.access = k, c.a, c.depth, access
        self.pitch, dtype = self.height + _RUN, widened(c.a.data.dtype)
        self.stage_size = depth * self.pitch
        self.shared = k.shared(dtype, stages * self.stage_size)
        if access.along_depth:
            row, step = divmod(k.thread, depth // access.lanes)
            self.step, spread = step * access.lanes, k.threads * access.lanes // depth
        else:
            self.step, row = divmod(k.thread, k.threads // depth)
            row, spread = row * access.lanes, k.threads // depth * access.lanes
        self.rows = [row + start for start in range(0, self.height, spread)]
        self.has_spare_threads = spread > self.height
        # Rows past the end repeat the last ones; their sums are never stored.
        last = count(c.rows) - (1 if access.along_depth else access.lanes)
        self.places = [locate_flat(c.rows, lang.minimum(top + row, last)) for row in self.rows]
        self.start = locate_flat(c.batch, batch).a + c.a.shift
        self.odometer = Odometer(k, sizes(c.depth), first + self.step, depth)
        self.staged = [k.variable(0.0, dtype, access.lanes) for _ in self.rows]

    def fetch(self, steps_left: Value) -> None:
        """Starts to load the next tile, with zeros beyond the depth and the bounds."""
        step, buffer = locate(self.axes, self.odometer.coordinates), self.factor.data.buffer
        for place, staged in zip(self.places, self.staged, strict=True):
            mask = (self.step < steps_left) & _is_inside(self.factor, place, step)
            offset = (self.start + place.a) + step.a
            staged.value = buffer.load(offset, self.access.lanes, mask, aligned=True)
        self.odometer.advance()

    def publish(self, stage: Term) -> None:
        for row, staged in zip(self.rows, self.staged, strict=True):
            mask = row < self.height if self.has_spare_threads else None
            index, value = self.step * self.pitch + row + stage * self.stage_size, staged.value
            if self.access.along_depth:
                for lane in range(value.lanes):
                    self.shared.store(index + lane * self.pitch, value[lane], mask)
            else:
                self.shared.store(index, value, mask, aligned=True)


def _is_inside(factor: Factor, place: Axis, step: Axis) -> Value:
    conditions = []
    for number, (at, size) in enumerate(factor.bounds):
        at = sum((x.moves[number] for x in (place, step) if x.moves), at)
        conditions += [at >= 0, at < size]
    return lang.all_of(conditions)


def _contract(
    k: Builder,
    tile: Tile,
    accesses: tuple[Access, Access],
    out_has_runs: bool,
    c: Contraction,
    tiles: Sequence[Value],
    stretch: Value,
    split_stride: Value,
) -> None:
    """A workgroup sums one tile over one stretch of the depth.

    The next operands travel to registers while those in shared memory are multiplied. A thread's
    rows, like its columns, are runs that lie half a tile apart, so neighbours read neighbours.
    Each pair of threads has the same columns, which halves what a warp takes from shared memory.
    """
    split, batch, row_tile, column_tile = lang.unravel(k.group, tiles)
    top, left, first = row_tile * tile.rows, column_tile * tile.columns, split * stretch
    ring = tile.stages, tile.depth
    a = _Loader(k, c, accesses[0], (*ring, tile.rows), (batch, top, first))
    b = _Loader(k, c.transposed(), accesses[1], (*ring, tile.columns), (batch, left, first))
    k.keep_resident(tile.resident)
    y, x = divmod(k.thread // 2, tile.columns // tile.thread_columns)
    rows = _own_runs(2 * y + k.thread % 2, tile.rows, tile.thread_rows)
    columns = _own_runs(x, tile.columns, tile.thread_columns)
    dtype = a.shared.dtype
    sums = [[k.variable(0.0, dtype, _RUN) for _ in columns] for _ in range(tile.thread_rows)]

    steps = lang.minimum(stretch, count(c.depth) - first)
    a.fetch(steps)
    b.fetch(steps)
    for done in k.range(tile.depth, steps + tile.depth, tile.depth):
        stage = done // tile.depth % 2 if tile.stages > 1 else 0
        a.publish(stage)
        b.publish(stage)
        k.barrier()
        a.fetch(steps - done)
        b.fetch(steps - done)
        for step in range(tile.depth):
            a_runs = [row + stage * a.stage_size + step * a.pitch for row in rows]
            b_runs = [column + stage * b.stage_size + step * b.pitch for column in columns]
            _multiply(a.shared, a_runs, b.shared, b_runs, sums)
        if tile.stages == 1:
            k.barrier()

    origin = locate_flat(c.batch, batch)
    origin = origin._replace(out=origin.out + split * split_stride)
    own_rows = [top + row + lane for row in rows for lane in range(_RUN)]
    for number, column in enumerate(columns):
        values = [line[number].value for line in sums]
        for lane in [0] if out_has_runs else range(_RUN):
            run = values if out_has_runs else [value[lane] for value in values]
            _store(k, c, origin, own_rows, left + column + lane, run, split == 0)


def _own_runs(thread: Value, side: int, own: int) -> list[Value]:
    return [thread * _RUN + start for start in range(0, side, side * _RUN // own)]


def _multiply(
    a: Buffer,
    a_runs: Sequence[Value],
    b: Buffer,
    b_runs: Sequence[Value],
    sums: Sequence[Sequence[Variable]],
) -> None:
    """Adds the outer product of one step of the depth."""
    runs = [a.load(index, _RUN, aligned=True) for index in a_runs]
    vectors = [b.load(index, _RUN, aligned=True) for index in b_runs]
    elements = [run[lane] for run in runs for lane in range(_RUN)]
    for element, line in zip(elements, sums, strict=True):
        for vector, total in zip(vectors, line, strict=True):
            total.value = lang.fma(element, vector, total.value)


def _store(
    k: Builder,
    c: Contraction,
    origin: Axis,
    rows: Sequence[Value],
    column: Value,
    values: Sequence[Value],
    adds_bias: Value,
) -> None:
    """Writes a thread's results in one column, or in one run of them."""
    places = [locate_flat(c.rows, row) for row in rows]
    with k.when(column < count(c.columns)):
        at = locate_flat(c.columns, column)
        for row, place, value in zip(rows, places, values, strict=True):
            with k.when(row < count(c.rows)):
                if c.bias is not None:
                    offsets = lang.iota(value.lanes, k.index) * c.columns[-1].bias
                    start = origin.bias + place.bias + at.bias
                    value += c.bias.buffer.gather(start, offsets, adds_bias)
                c.out.buffer.store(origin.out + place.out + at.out, value, aligned=True)
