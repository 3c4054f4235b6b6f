"""Moves boxes of a tensor, (sample, group, channel, spatial), between memory and a workgroup."""

from collections.abc import Callable, Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from msgspec.structs import replace

from pullback import lang
from pullback.kernels.convolution.geometry import GROUP, SPATIAL
from pullback.kernels.convolution.halo.problem import has_channels_last
from pullback.kernels.convolution.halo.tiles import given_at_launch, unravel
from pullback.lang import Builder, Term, Value, warp
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, larger, round_up, smaller

_SECTOR_BYTES = 32
"""The least that a GPU moves from memory."""
_SECTOR_COST = 100
"""Costs count a thread's instructions. This many overlap badly with one sector's transfer."""
_STRETCH_SECTORS = 3
"""What it costs to start on a new stretch of memory."""
COPY_COST = 12
"""Of moving one run that needs no work on its lanes."""
_WALK_COST = 40
"""Of finding where a thread's line of runs lies."""
_WAIT_COST = 400
"""Of a thread's wait for a batch of loads."""


class Run(NamedTuple):
    """The elements that a thread moves at once: a few along one axis."""

    axis: int
    lanes: int
    is_dense: bool
    is_aligned: bool
    """Whether a run is one access, and lies either inside the tensor or outside it."""
    channels_last: bool

    @classmethod
    def along(cls, x: Operand, axis: int, lanes: int) -> "Run":
        """For runs that start at multiples of `lanes`."""
        is_whole = x.shape[axis] % lanes == 0 and lanes.bit_count() == 1
        is_aligned = is_whole and x.move_axis(axis, -1).has_aligned_vectors(lanes)
        return cls(axis % x.rank, lanes, x.strides[axis] == 1, is_aligned, has_channels_last(x))

    def could_be_aligned(self, x: Operand) -> bool:
        """Costs go by this, so that an address never changes a tile, nor the order of a sum."""
        return self.along(replace(x, offset=0, slot_aligned=True), self.axis, self.lanes).is_aligned

    def mask(self, x: TensorRef, at: Sequence[Term], wanted: Value | None = None) -> Value:
        """Which of the elements from `at` on are inside `x`. The sample always is."""
        index = lang.current_builder.get().index
        tests = [wanted]
        for axis in range(1, len(at)):
            coordinate = lang.lift(at[axis], index)
            if axis == self.axis and not self.is_aligned:
                lanes = [coordinate + lane for lane in range(self.lanes)]
                tests.append(lang.pack([lang.is_inside(lane, x.shape[axis]) for lane in lanes]))
            elif coordinate.constant != 0:
                tests.insert(0, lang.is_inside(coordinate, x.shape[axis]))
        return lang.all_of(tests)

    def load(self, x: TensorRef, at: Sequence[Term], wanted: Value | None = None) -> Value:
        """Zeros stand for what lies outside `x`."""
        offset, mask = x.offset(at), self.mask(x, at, wanted)
        words = self.lanes * x.dtype.itemsize // 4
        if self.is_aligned and words and lang.current_builder.get().target.has_tensor_cores:
            # Masking the words is half the work of masking their halves.
            return warp.from_words(warp.load_words(x.buffer, offset, words, mask), x.dtype)
        if self.is_aligned:
            return x.buffer.load(offset, self.lanes, mask, aligned=True)
        # A masked load holds a predicate register until it lands, and a thread has only seven. So
        # these read some element that exists, and are cleared afterwards.
        line = [0 if axis == self.axis else coordinate for axis, coordinate in enumerate(at)]
        is_line = self._replace(is_aligned=True).mask(x, line, wanted)
        first, size = lang.lift(at[self.axis], offset.dtype), x.shape[self.axis]
        step = 1 if self.is_dense else x.strides[self.axis]
        offsets = [lang.clamp(first + lane, 0, size - 1) * step for lane in range(self.lanes)]
        loaded = x.buffer.gather(lang.where(is_line, x.offset(line), 0), lang.pack(offsets))
        return lang.where(mask, loaded, 0.0)

    def store(self, x: TensorRef, at: Sequence[Term], value: Value, *, at_edge: bool) -> None:
        offset, mask = x.offset(at), self.mask(x, at) if at_edge else None
        if self.is_dense:
            x.buffer.store(offset, value, mask, aligned=self.is_aligned)
        else:
            x.buffer.scatter(offset, self._offsets(x), value, mask)

    def _offsets(self, x: TensorRef) -> Value:
        return lang.pack([x.strides[self.axis] * lane for lane in range(self.lanes)])


def whole_or_at_edge(
    k: Builder, x: TensorRef, corner: Sequence[Term], extents: Sequence[int]
) -> Iterator[bool]:
    """Branches on whether a box overshoots `x`, so that most stores need no mask."""
    axes = zip(x.shape[1:], corner[1:], extents, strict=True)
    with k.when(lang.all_of(size - start >= extent for size, start, extent in axes)):
        yield False
    with k.otherwise():
        yield True


def memory_order(rank: int, channels_last: bool) -> list[int]:
    """Of `rank` axes that start with the group and the channel, from the slowest."""
    return [*range(2, rank), 0, 1] if channels_last else [*range(rank)]


def transfer_cost(x: Operand, run: Run, extents: Sequence[int]) -> Any:
    """Of the sectors under a box. `extents` start with the group."""
    sizes = list(map(smaller, extents, x.shape[1:]))
    together: Any = 1
    runs_on: Any = True  # Whether the box has all of each faster axis.
    for axis in reversed(memory_order(len(sizes), run.channels_last)):
        together = together * (1 + (sizes[axis] - 1) * runs_on)
        runs_on = runs_on & (sizes[axis] == x.shape[1 + axis])
    sectors = ceil_div(together * x.dtype.itemsize, _SECTOR_BYTES) + _STRETCH_SECTORS
    return prod(sizes) / together * sectors * _SECTOR_COST


class Box(NamedTuple):
    """How a box lies in shared memory, and who copies it. Its axes start with the group.

    Finding a run's place costs more than copying it, so a thread finds a place once and then walks
    down the rows from there. `walkers` threads share such a line, and take its rows in turn.
    """

    run: Run
    batch: int
    """How many rows a thread has in flight."""
    runs: tuple[Any, ...]
    """On each axis."""
    walkers: Any
    threads: tuple[Any, ...]
    """The first of those that copy it, and how many do."""
    pitches: tuple[Any, ...]
    """Of the channels, and of each spatial axis but the last."""
    size: Any
    """In shared memory."""

    def at_launch(self, is_known: Sequence[bool]) -> "Box":
        """As an argument. `is_known` says whether the groups and the channels may specialise."""
        runs = given_at_launch(self.runs, [*is_known, *[False] * (len(self.runs) + 1 - SPATIAL)])
        copiers = Scalar(self.walkers), scalars(self.threads)
        return Box(*self[:2], runs, *copiers, scalars(self.pitches), Scalar(self.size))

    def row(self, coordinates: Sequence[Term]) -> Any:
        """Where, within a channel, the row starts that has these spatial coordinates."""
        return sum(at * pitch for at, pitch in zip(coordinates, self.pitches[1:], strict=False))

    def deal(self, k: Builder) -> Iterator[list[tuple[list[Any], Value | None]]]:
        """Loops that give each thread batches of runs: where each starts, and whether it exists."""
        *outer, rows, columns = self.runs
        counts = [*outer, self.walkers, columns]
        own, threads = k.thread - self.threads[0], self.threads[1]
        for number in k.range(
            own, lang.where(lang.is_inside(own, threads), prod(counts), own), threads
        ):
            at = unravel(number, counts, memory_order(len(counts), self.run.channels_last))
            at[self.run.axis - 1] *= self.run.lanes
            for first in k.range(at[-2], rows, self.walkers * self.batch):
                batch = [first + self.walkers * i for i in range(self.batch)]
                yield [([*at[:-2], r, at[-1]], None if r is first else r < rows) for r in batch]


class Staging(NamedTuple):
    """How a planner has a tensor copied to shared memory, in boxes whose size is still open."""

    x: Operand
    run: Run
    batch: int
    span: int
    """The elements of a box that a run stands for. Those beyond its lanes are zeros."""
    run_cost: int
    lay_out: Callable[[Sequence[int]], tuple[Sequence[int], int]]
    """The pitches and the size of a box."""

    def box(self, extents: Sequence[int], threads: int, first_thread: int = 0) -> Box:
        runs = list(extents)
        runs[self.run.axis - 1] = ceil_div(runs[self.run.axis - 1], self.span)
        if self.run.axis == GROUP:  # A run holds all that its groups have.
            runs[1] = 1
        most = larger(threads * runs[-2] // prod(runs), 1)
        walkers = ceil_div(runs[-2], self.batch * ceil_div(runs[-2], self.batch * most))
        pitches, size = self.lay_out(extents)
        copiers = walkers, (first_thread, threads)
        return Box(self.run, self.batch, tuple(runs), *copiers, tuple(pitches), size)

    def cost(self, box: Box, extents: Sequence[int]) -> float:
        threads = box.threads[1]
        walks = prod(box.runs) // box.runs[-2] * box.walkers
        batches = ceil_div(box.runs[-2], box.walkers * box.batch)
        runs = batches * box.batch
        waits = ceil_div(walks, threads) * batches if box.batch > 1 else 1
        copying: float = round_up(walks, warp.THREADS) * (_WALK_COST + runs * self.run_cost)
        waiting: float = waits * threads * _WAIT_COST
        moving: float = transfer_cost(self.x, self.run, extents)
        return copying + waiting + moving


def await_boxes(k: Builder) -> None:
    """Waits until every thread's copies have landed in shared memory."""
    if k.target.has_tensor_cores:
        warp.commit_copies()
        warp.wait_for_copies()
    k.barrier()


def moved(corner: Sequence[Term], by: Sequence[Term]) -> list[Term]:
    """The coordinates in a tensor of those in a box. `corner` starts with the sample."""
    return [corner[0], *(start + step for start, step in zip(corner[1:], by, strict=True))]
