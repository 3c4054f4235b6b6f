"""Strict float32 products from those of bfloat16, which are over ten times as quick.

A float32 is exactly the sum of three bfloat16, its *thirds*, each 256 times smaller than the last.
Of the nine products of two numbers' thirds, the three least lie below float32's rounding.
"""

from collections.abc import Callable, Iterator
from itertools import product

from pullback import lang
from pullback.dtypes import bfloat16, float32, int32, uint32
from pullback.kernels.matmul.tensor_cores.multipliers import (
    Initial,
    Multiplier,
    StepMultiplier,
    matrix_of,
    pairs_of_block,
)
from pullback.kernels.matmul.tensor_cores.staging import Ring, Slab
from pullback.kernels.matmul.tensor_cores.tiles import LINE_BYTES, Tile
from pullback.lang import Builder, Value, warp, warpgroup
from pullback.rounding import round_up

_DEPTH = LINE_BYTES // float32.itemsize
"""Of a step."""
_SLICES = _DEPTH // 16
_TERMS = ((2, 0), (0, 2), (1, 1), (1, 0), (0, 1), (0, 0))
"""The thirds that are multiplied, from the least."""


def _thirds(x: Value) -> list[Value]:
    """As words, from the greatest."""
    thirds = [warp.to_words(x, bfloat16)]
    for _ in range(2):
        x -= warp.from_words(thirds[-1], bfloat16)
        thirds.append(warp.to_words(x, bfloat16))
    return thirds


class ThirdsMultiplier(Multiplier):
    """While warpgroups multiply the thirds of one step, their threads split the next.

    The thirds of `a` stay in registers. Those of `b` go to three slabs, which are two steps deep.
    Tensor cores cut their sums off, which shrinks a long one. So each step's starts from 0, and
    is added to the rest by the threads, which round.
    """

    def __init__(self, k: Builder, tile: Tile, a: Slab, b: Slab, initial: Initial) -> None:
        super().__init__(k, tile, a, b, initial)
        height = round_up(tile.columns, 2 * _DEPTH)
        size = height * 2 * _DEPTH
        shared = k.shared(bfloat16, 3 * size, alignment=8 * LINE_BYTES)
        self.slabs = [Slab(shared, third * size, height, b.along_depth) for third in range(3)]
        self.held = [[k.variable(0, uint32, 4) for _ in range(3)] for _ in range(2 * _SLICES)]
        self.latest = k.variable(0.0, float32, tile.team_columns // 2)
        self.is_spoilt = k.shared(int32, 1)
        self.is_spoilt.store(0, 0, k.thread == 0)

    def run(self, ring: Ring, steps: Value, fetch: Callable[[Value], None]) -> None:
        """Even and odd steps have their own registers. The last splits a stage that none reads."""
        for _ in self._split(ring, lang.lift(0, self.k.index), 0, fetch):
            pass
        for even in self.k.range(0, steps, 2):
            self._multiply(0, self._split(ring, even + 1, 1, fetch))
            with self.k.when(even + 1 < steps):
                self._multiply(1, self._split(ring, even + 2, 0, fetch))

    def _split(
        self, ring: Ring, step: Value, half: int, fetch: Callable[[Value], None]
    ) -> Iterator[None]:
        """Makes a step's thirds, a share in each turn. The first turn only waits."""
        warp.wait_for_copies(self.tile.ahead - 1)
        warpgroup.publish()
        self.k.barrier()
        yield
        for number in range(_SLICES):
            thirds = self._split_rows(ring.stage(step), number)
            for variable, words in zip(self.held[half * _SLICES + number], thirds, strict=True):
                variable.value = words
            yield
        for line in range(0, self.tile.columns, self.k.threads // 8):
            self._split_columns(ring.stage(step), half, line)
            yield
        fetch(step + self.tile.ahead)

    def _multiply(self, half: int, splitting: Iterator[None]) -> None:
        """Few products can wait in line, so they are started between the turns of other work."""
        next(splitting)
        slices = range(half * _SLICES, (half + 1) * _SLICES)
        held = {number: [third.value for third in self.held[number]] for number in slices}
        warpgroup.begin([self.latest])
        for count, ((first, second), number) in enumerate(product(_TERMS, slices)):
            b = matrix_of(self.slabs[second], 0, self.left, number)
            warpgroup.multiply(held[number][first], b, self.latest, adds=count > 0)
            if count % 2 and count < len(_TERMS) * _SLICES - 1:
                next(splitting, None)
        warpgroup.commit()
        list(splitting)
        warpgroup.wait([self.latest])
        self.sums[0].value += self.latest.value

    def _split_rows(self, stage: Value, number: int) -> list[Value]:
        """This thread's part of a slice of `a`, as `warp.mma` takes it."""
        a, values = self.a, []
        for row, depth in pairs_of_block(self.k):
            places = [a.element(self.rows[0] + row, 16 * number + depth + i) for i in range(2)]
            if a.along_depth:
                pair = a.shared.load(stage + places[0], 2, aligned=True)
                values += [pair[0], pair[1]]
            else:
                values += [a.shared[stage + place] for place in places]
        return _thirds(lang.pack(values))

    def _split_columns(self, stage: Value, half: int, first: int) -> None:
        """Eight threads split each line of `b`, from the `first` on, into half a line of thirds.

        The next eight take the fourth line from there, whose half is in the other banks.
        """
        number, element = self.k.thread // 8, self.k.thread % 8 * 4
        own = number // 8 * 8 + number % 2 * 4 + number // 2 % 4
        index = stage + self.b.place(own, element) + first * _DEPTH
        if self.b.along_depth:
            line, element = first, half * _DEPTH + element
        else:
            panel, depth = divmod(first, _DEPTH)
            line, element = (panel // 2 * 2 + half) * _DEPTH + depth, panel % 2 * _DEPTH + element
        thirds = _thirds(self.b.shared.load(index, 4, aligned=True))
        for slab, words in zip(self.slabs, thirds, strict=True):
            warp.store_words(slab.shared, slab.place(own, element) + line * slab.line, words)

    def has_failed(self) -> Value:
        """Whether a sum of the tile is not finite. Thirds would make NaN of an infinity."""
        sums, zero = self.sums[0].value, lang.lift(0.0, float32)
        for lane in range(sums.lanes):
            zero = lang.fma(sums[lane], 0.0, zero)
        self.is_spoilt.store(0, 1, zero != 0)
        self.k.barrier()
        return self.is_spoilt[0] != 0


class PlainMultiplier(StepMultiplier):
    """The same sums with no tensor cores, several times as slowly."""

    def step(self, stage: Value, fetch: Callable[[], None]) -> None:
        self.k.barrier()
        fetch()
        for depth in self.k.range(_DEPTH):
            factors = [
                (self.a.element(self.rows[0] + y, depth), self.b.element(left + x + i, depth))
                for left in self.columns
                for y, x in pairs_of_block(self.k)
                for i in range(2)
            ]
            places = zip(*factors, strict=True)
            a, b = (lang.pack([self.a.shared[stage + x] for x in own]) for own in places)
            self.sums[0].value = lang.fma(a, b, self.sums[0].value)
