"""The schedule for kernels that compute each element of a shape on its own."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import Any, NamedTuple

from pullback import lang
from pullback.backends.array import CACHE_LINE
from pullback.dtypes import DType, int32
from pullback.graph import Shape
from pullback.lang import Builder, Target, Value
from pullback.ops.fusion import Map
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, next_power_of_two, round_up

TASK_ELEMENTS = 1 << 14
"""Cheap elements in a CPU task: enough to dwarf the cost of claiming it."""
GROUP_THREADS = 256
"""In an ordinary workgroup: the most that every GPU allows."""
_AHEAD_BYTES = 1024
_LIGHT_TURNS, _MANY_ELEMENTS = 4, 1 << 20
SHORT_ROW = 4
"""A last axis shorter than this leaves a vector nearly empty."""


@dataclass(frozen=True)
class Position:
    """A run of `lanes` elements along the last axis. `mask` is set where a row ends within it."""

    coordinates: tuple[Value, ...]
    """Of the first lane. `launch_map` keeps that one inside the shape."""
    lanes: int
    mask: Value | None

    @property
    def last(self) -> Value:
        """Each lane's coordinate on the last axis."""
        return self.coordinates[-1] + lang.iota(self.lanes, self.coordinates[-1].dtype)

    def load(self, x: TensorRef, *, aligned: bool = False) -> Value:
        """This run of a tensor of the mapped shape. One that is broadcast gives a scalar."""
        if x.strides[-1].constant == 0:
            return x.load(self.coordinates)
        self.fetch_ahead(x)
        return x.load(self.coordinates, self.lanes, self.mask, aligned=aligned)

    def fetch_ahead(self, x: TensorRef, *, always: bool = False) -> None:
        """Some CPUs foresee no masked access, and in short rows most accesses are masked."""
        is_cpu = not lang.current_builder.get().target.is_gpu
        is_run = bool(x.strides) and x.strides[-1].constant == 1
        if is_cpu and is_run and (always or self.mask is not None):
            itemsize = x.dtype.itemsize
            for ahead in range(0, self.lanes * itemsize if always else 1, CACHE_LINE):
                x.buffer.prefetch(x.offset(self.coordinates) + (_AHEAD_BYTES + ahead) // itemsize)

    def store(self, x: TensorRef, value: Value, *, aligned: bool = False) -> None:
        self.fetch_ahead(x)
        x.store(self.coordinates, value.splat(self.lanes), self.mask, aligned=aligned)

    def within(
        self, starts: Sequence[Value], sizes: Sequence[Value], has_whole_rows: bool = False
    ) -> "Position":
        """The same run, counted from the corner of a box, with the lanes outside it masked off."""
        moved = tuple(c - start for c, start in zip(self.coordinates, starts, strict=True))
        tests = [(c >= 0) & (c < size) for c, size in zip(moved[:-1], sizes, strict=False)]
        if not has_whole_rows:
            # Clamped to the lanes, the bounds fit the narrow integers that compare fastest.
            ends = (lang.clamp(n - moved[-1], 0, self.lanes).to(int32) for n in (0, sizes[-1]))
            (first, end), lane = ends, lang.iota(self.lanes)
            tests.append((lane >= first) & (lane < end))
        return Position(moved, self.lanes, lang.all_of([*tests, self.mask]))


def constants_of(op: Map) -> list[Scalar]:
    return [Scalar(*constant) for constant in op.constants]


def cpu_lanes(target: Target, dtype: DType) -> int:
    """A vector of `dtype` on a CPU, and 1 on a GPU, whose threads take the place of lanes."""
    return 1 if target.is_gpu else target.lanes(dtype)


def gpu_lanes(target: Target, dtype: DType) -> int:
    """The elements in a GPU thread's widest access. Each takes a register, so bytes stop at 8."""
    return min(target.lanes(dtype), 8)


def fitting_lanes(lanes: int, shape: Shape) -> int:
    """For a CPU, `lanes` or fewer. Among many short rows, spare lanes would be most of the work."""
    is_worthwhile = len(shape) > 1 and prod(shape) >= TASK_ELEMENTS
    return min(lanes, max(next_power_of_two(shape[-1]), SHORT_ROW)) if is_worthwhile else lanes


def with_long_rows(p: PlanBuilder, views: list[Operand]) -> list[Operand]:
    """Views of one shape, with a long axis last on a CPU: strided vectors beat empty ones."""
    shape = views[0].shape
    if p.target.is_gpu or len(shape) == 1 or shape[-1] >= SHORT_ROW:
        return views
    long = [axis for axis, size in enumerate(shape) if size >= SHORT_ROW]
    return [x.move_axis(long[-1] if long else -2, -1) for x in views]


class RowTasks(NamedTuple):
    """CPU tasks that each take one piece of each of a few rows. In a kernel these are values."""

    rows: Any
    task_rows: Any
    pieces: Any
    """In a row."""
    piece: Any
    """Columns."""

    @property
    def tasks(self) -> int:
        return int(ceil_div(self.rows, self.task_rows) * self.pieces)

    def for_launch(self) -> "RowTasks":
        return RowTasks._make(scalars(self))

    def own_columns(self, k: Builder, width: Value) -> tuple[Value, Value]:
        """This task's first column, and the one after its last."""
        first = k.group % self.pieces * self.piece
        return first, lang.minimum(first + self.piece, width)

    def own_rows(self, k: Builder, step: int = 1) -> Iterator[Value]:
        block = k.group // self.pieces
        first = block * self.task_rows
        return k.range(first, lang.minimum((block + 1) * self.task_rows, self.rows), step)

    def own_coordinates(self, k: Builder, shape: Sequence[Value]) -> Iterator[Sequence[Value]]:
        """Of each of its rows. Only the last moves in the inner loop, which so divides nothing."""
        if len(shape) < 2:
            yield from (lang.unravel(row, shape) for row in self.own_rows(k))
            return
        first = k.group // self.pieces * self.task_rows
        end, size = lang.minimum(first + self.task_rows, self.rows), shape[-1]
        for sheet in k.range(first // size, lang.ceil_div(end, size)):
            outer, top = lang.unravel(sheet, shape[:-1]), sheet * size
            for row in k.range(lang.maximum(first - top, 0), lang.minimum(end - top, size)):
                yield (*outer, row)


Body = Callable[..., None]


def launch_map(
    p: PlanBuilder,
    body: Body,
    shape: Shape,
    *args: object,
    lanes: int,
    cost: int = 1,
    name: str = "",
    is_light: bool = False,
) -> None:
    """Runs `body(k, at, *args)` for each `Position` in `shape`, which has at least one axis.

    `cost` is roughly how many loads an element takes; it sizes the CPU's tasks. A body `is_light`
    if a GPU thread needs several elements to keep the memory busy, unless it has them as lanes.
    """
    name = name or body.__name__.strip("_")
    rows, width = prod(shape[:-1]), shape[-1]
    if rows * width == 0:
        return
    if p.target.is_gpu:
        runs = ceil_div(width, lanes)
        sizes = (scalars((*shape[:-1], runs)), Scalar(width), Scalar(rows * runs))
        turns = _LIGHT_TURNS if is_light and lanes == 1 and rows * runs >= _MANY_ELEMENTS else 1
        groups, how = ceil_div(rows * runs, GROUP_THREADS * turns), (body, lanes, turns)
        p.launch(_map_threads, groups, *how, *sizes, *args, threads=GROUP_THREADS, name=name)
        return
    elements = round_up(ceil_div(TASK_ELEMENTS, cost), lanes)
    pieces = ceil_div(width, max(elements // min(rows, 4), lanes))
    piece = round_up(ceil_div(width, pieces), lanes)
    cut = RowTasks(rows, max(elements // piece, 1), ceil_div(width, piece), piece)
    p.launch(_map_tasks, cut.tasks, body, lanes, scalars(shape), cut.for_launch(), *args, name=name)


def _tail(coordinates: tuple[Value, ...], lanes: int, width: Value) -> Position:
    return Position(coordinates, lanes, lang.first_lanes(lanes, width - coordinates[-1]))


def _map_threads(
    k: Builder,
    body: Body,
    lanes: int,
    turns: int,
    runs: tuple[Value, ...],
    width: Value,
    count: Value,
    *args: object,
) -> None:
    """A GPU thread takes one run, and neighbouring threads take neighbouring runs.

    With several `turns` it takes single elements, in straight code whose loads can all go first.
    """
    flat = k.group * (k.threads * turns) + k.thread
    if turns > 1:
        with k.when(flat + (turns - 1) * k.threads < count):
            for turn in range(turns):
                body(k, Position(lang.unravel(flat + turn * k.threads, runs), 1, None), *args)
        with k.otherwise():
            for own in k.range(flat, count, k.threads):
                body(k, Position(lang.unravel(own, runs), 1, None), *args)
        return
    with k.when(flat < count):
        *outer, run = lang.unravel(flat, runs)
        coordinates = (*outer, run * lanes)
        if lanes == 1:
            body(k, Position(coordinates, 1, None), *args)
            return
        with k.when(run * lanes + lanes <= width):
            body(k, Position(coordinates, lanes, None), *args)
        with k.otherwise():
            body(k, _tail(coordinates, lanes, width), *args)


def _map_tasks(
    k: Builder,
    body: Body,
    lanes: int,
    shape: tuple[Value, ...],
    cut: RowTasks,
    *args: object,
) -> None:
    """A CPU task takes one piece of each of a few rows: whole vectors, and then a masked one."""
    first, end = cut.own_columns(k, shape[-1])
    whole_end = first + (end - first) // lanes * lanes
    for outer in cut.own_coordinates(k, shape[:-1]):
        for column in k.range(first, whole_end, lanes):
            body(k, Position((*outer, column), lanes, None), *args)
        if lanes > 1:
            with k.when(whole_end < end):
                body(k, _tail((*outer, whole_end), lanes, end), *args)
