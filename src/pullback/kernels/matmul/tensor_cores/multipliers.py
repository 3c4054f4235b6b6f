"""The two ways to multiply a stage: by warps, from sm_80 on, and by Hopper's warpgroups."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import NamedTuple

from pullback import lang
from pullback.dtypes import float32
from pullback.kernels.matmul.tensor_cores.staging import Ring, Slab
from pullback.kernels.matmul.tensor_cores.tiles import Tile
from pullback.lang import Builder, Term, Value, warp, warpgroup

Initial = Callable[[Value, Value], Term]
"""What the sum at a row and a column of the tile starts from."""

_SLICES = 4
"""An instruction covers 32 bytes of the depth, and a stage has 128."""


class Block(NamedTuple):
    """A square of 16 by 16 sums in a warp: its corner in the tile, and a thread's 8 lanes."""

    row: Value
    column: Value
    sums: Value


def pairs_of_block(k: Builder) -> list[tuple[Value, Value]]:
    """Where in a block each pair of a thread's lanes starts. A pair lies in one row."""
    row, pair = divmod(k.thread % warp.THREADS, 4)
    return [(row + down, pair * 2 + right) for right in (0, 8) for down in (0, 8)]


class Multiplier(ABC):
    """Teams of threads each keep the sums of one part of the tile."""

    def __init__(self, k: Builder, tile: Tile, a: Slab, b: Slab, initial: Initial) -> None:
        self.k, self.tile, self.a, self.b = k, tile, a, b
        # Read from one lane, the team is known to be the same all over a warp.
        team = k.subgroup_read(k.thread // tile.team_threads, lang.lift(0, k.index))
        row, column = divmod(team, tile.teams[1])
        self.top, self.left = row * tile.team_rows, column * tile.team_columns
        self.columns = [self.left + start for start in range(0, tile.team_columns, 16)]
        # Each warp has 16 rows at a time, and those of a warpgroup take turns.
        warps = tile.team_threads // warp.THREADS
        own_top = self.top + k.thread // warp.THREADS % warps * 16
        self.rows = [own_top + start for start in range(0, tile.team_rows, 16 * warps)]
        own = [(row, column + i) for row, column in pairs_of_block(k) for i in range(2)]
        self.sums = [
            k.variable(lang.pack([initial(top + y, x0 + x) for x0 in self.columns for y, x in own]))
            for top in self.rows
        ]

    @abstractmethod
    def run(self, ring: Ring, steps: Value, fetch: Callable[[Value], None]) -> None:
        """Adds the products of all the steps. The first ones' copies have been started."""

    def finish(self) -> Iterator[Block]:
        for row, variable in zip(self.rows, self.sums, strict=True):
            sums = variable.value
            for number, column in enumerate(self.columns):
                yield Block(row, column, _lanes(sums, 8 * number, 8))


class StepMultiplier(Multiplier):
    """Multiplies each stage straight from the ring."""

    def run(self, ring: Ring, steps: Value, fetch: Callable[[Value], None]) -> None:
        for step in self.k.range(steps):
            warp.wait_for_copies(self.tile.ahead - 1)
            self.step(ring.stage(step), functools.partial(fetch, step + self.tile.ahead))

    @abstractmethod
    def step(self, stage: Value, fetch: Callable[[], None]) -> None:
        """Adds the product of a stage, once all threads have filled it, and calls `fetch`."""

    def _fragment(self, x: Slab, stage: Value, top: Value, number: int) -> Value:
        """16 rows of one slice of the depth, as `warp.mma` takes its first factor."""
        lane, first = self.k.thread % warp.THREADS, number * 2 * x.chunk
        if x.along_depth:
            index = x.place(lane % 16, lane // 16 * x.chunk + first)
            words = warp.load_matrices(x.shared, stage + index + top * x.line)
            if x.shared.dtype is not float32:
                return words
            return warp.to_words(words.bitcast(float32), float32)
        row = top % x.line
        start = stage + (top - row + first) * x.line
        if x.shared.dtype is not float32:
            index = x.place(lane // 16 * 8 + lane % 8, row + lane // 8 % 2 * 8)
            return warp.load_matrices(x.shared, start + index, transposed=True)
        places = [(lane % 4 + deep, row + lane // 4 + down) for deep in (0, 4) for down in (0, 8)]
        return warp.to_words(lang.pack([x.shared[start + x.place(*at)] for at in places]), float32)


def _lanes(x: Value, start: int, count: int, step: int = 1) -> Value:
    return lang.shuffle(x, x, range(start, start + count * step, step))


class WarpMultiplier(StepMultiplier):
    """A team is a warp, which loads fragments of both factors into registers."""

    def step(self, stage: Value, fetch: Callable[[], None]) -> None:
        self.k.barrier()
        dtype = self.a.shared.dtype
        sums = [
            [_lanes(whole, start, 4) for start in range(0, whole.lanes, 4)]
            for whole in (variable.value for variable in self.sums)
        ]
        for number in range(_SLICES):
            rows = [self._fragment(self.a, stage, row, number) for row in self.rows]
            squares = [self._fragment(self.b, stage, column, number) for column in self.columns]
            columns = [_lanes(square, half, 2, 2) for square in squares for half in range(2)]
            if number == 0:
                fetch()
            sums = [
                [warp.mma(dtype, a, b, total) for b, total in zip(columns, line, strict=True)]
                for a, line in zip(rows, sums, strict=True)
            ]
        for variable, line in zip(self.sums, sums, strict=True):
            variable.value = lang.pack([total[lane] for total in line for lane in range(4)])


class WarpgroupMultiplier(StepMultiplier):
    """A team is a warpgroup, whose products read shared memory while its threads go on."""

    def step(self, stage: Value, fetch: Callable[[], None]) -> None:
        warpgroup.publish()
        self.k.barrier()
        if self.a.shared.dtype is float32:
            self._multiply_rounding(stage)
            fetch()
        elif self.tile.lag:  # While the last step's products still run, copies cost nothing.
            fetch()
            self._multiply(stage)
        else:
            self._multiply(stage)
            fetch()
        warpgroup.wait(self.sums, self.tile.lag)

    def _multiply(self, stage: Value) -> None:
        warpgroup.begin(self.sums)
        for number in range(_SLICES):
            b = matrix_of(self.b, stage, self.left, number)
            for block, sums in enumerate(self.sums):
                warpgroup.multiply(matrix_of(self.a, stage, self.top + 64 * block, number), b, sums)
        warpgroup.commit()

    def _multiply_rounding(self, stage: Value) -> None:
        """`a` comes by way of registers, to be rounded. One half loads while the other runs."""
        for half in range(_SLICES // 2), range(_SLICES // 2, _SLICES):
            if half.start and self.tile.lag:
                warpgroup.wait(self.sums, 1)  # The last step's second half had these registers.
            slices = [[self._fragment(self.a, stage, row, n) for row in self.rows] for n in half]
            warpgroup.begin(self.sums)
            for number, fragments in zip(half, slices, strict=True):
                for a, sums in zip(fragments, self.sums, strict=True):
                    warpgroup.multiply(a, matrix_of(self.b, stage, self.left, number), sums)
            warpgroup.commit()

    def finish(self) -> Iterator[Block]:
        warpgroup.wait(self.sums)
        return super().finish()


def matrix_of(x: Slab, stage: Term, top: Value, number: int) -> warpgroup.Matrix:
    start, first = stage + top * x.line + x.start, number * 2 * x.chunk
    if x.along_depth:
        return warpgroup.Matrix(x.shared, start + first)
    return warpgroup.Matrix(x.shared, start + first * x.line, x.line * x.line)
