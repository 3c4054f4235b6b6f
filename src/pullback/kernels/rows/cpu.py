"""The CPU's schedule for rows."""

import copy
from collections.abc import Callable, Iterator, Sequence
from math import prod

from pullback import lang
from pullback.dtypes import widened
from pullback.kernels.common.mapping import TASK_ELEMENTS, Position
from pullback.kernels.reduction.reducers import Reducer, State
from pullback.kernels.reduction.sweep import Axes, Source
from pullback.kernels.rows.row import Elements, Place, Row, View
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, next_power_of_two, round_up

_STACK_BYTES = 1 << 18
"""For all that a row keeps."""
_ROOMS = (1 << 12, 1 << 14, 1 << 16, 1 << 62)
"""The sizes of the arrays that it keeps, in elements. The last is too large."""
_CACHED_BYTES = 1 << 19
"""Of a row that is still in the core's own cache when it is read again."""
_LEAST_TASKS, _SMALL = 8, 1 << 17
"""Fewer rows would leave cores idle, unless all of them together have so few elements."""
_SHORT_RUN_BYTES = 64
_TASKS, _MOST_TASK_ROWS = 64, 256
"""A task may sum down its rows, in float32. It takes enough that those sums are few."""


class CpuRows:
    def __init__(self, p: PlanBuilder, axes: Axes, views: Sequence[Operand]) -> None:
        self._p, self.axes, self.views = p, axes, views
        x, full = views[0], p.target.lanes(widened(views[0].dtype))
        (kept, reduced), width = axes.split(x.shape), x.shape[-1]
        vectors = 1 if width <= 4 * full else 2 if axes.along_rows or width <= 16 * full else 4
        self._lanes = lanes = min(max(next_power_of_two(width), 4), vectors * full)
        if axes.along_rows:
            self._kept, self._room = kept, prod(reduced[:-1]) * round_up(width, lanes)
        else:
            self._kept, self._room = (*kept[:-1], ceil_div(width, lanes)), prod(reduced) * lanes
        rows, self.steps = prod(self._kept), self._room // lanes
        self._task_rows = min(max(TASK_ELEMENTS // self._room, rows // _TASKS, 1), _MOST_TASK_ROWS)
        self.tasks = ceil_div(rows, self._task_rows)
        # Neighbouring rows share the cache lines of short runs, and would each fetch them.
        is_woven = width * x.dtype.itemsize < _SHORT_RUN_BYTES and axes.along_rows
        self.fits = x.size <= _SMALL or (
            self._room * x.dtype.itemsize <= _CACHED_BYTES
            and rows >= _LEAST_TASKS
            and not (is_woven and prod(reduced) > width)
        )

    def launch(self, program: Callable[..., None], *arguments: object, name: str) -> None:
        views = [Source.of(x, self.axes) for x in self.views]
        tiling = (self.axes, self._lanes, next(room for room in _ROOMS if room >= self._room))
        given = (program, *tiling, scalars(self._kept), Scalar(self._task_rows), views, arguments)
        self._p.launch(_rows, self.tasks, *given, name=name)


def _rows(
    k: Builder,
    program: Callable[..., None],
    axes: Axes,
    lanes: int,
    room: int,
    kept: Sequence[Value],
    task_rows: Value,
    views: Sequence[View],
    arguments: Sequence[object],
) -> None:
    """A task takes whole rows in turn, and sweeps each once for every step of the program.

    Only the first sweep waits for memory. Vectors lie along the last axis, be it reduced or not.
    """
    x, first = views[0].view, k.group * task_rows

    def run(at: Position, number: Value) -> None:
        program(CpuRow(k, axes, lanes, at, x, room, number == first), views, *arguments)

    for number in k.range(first, lang.minimum(first + task_rows, prod(kept))):
        *outer, last = lang.unravel(number, kept)
        if axes.along_rows:
            run(Position((*outer, last), 1, None), number)
            continue
        coordinates, left = (*outer, last * lanes), x.shape[-1] - last * lanes
        with k.when(left >= lanes):
            run(Position(coordinates, lanes, None), number)
        with k.otherwise():
            run(Position(coordinates, lanes, lang.first_lanes(lanes, left)), number)


class CpuRow(Row):
    def __init__(
        self,
        k: Builder,
        axes: Axes,
        lanes: int,
        at: Position,
        x: TensorRef,
        room: int,
        starts_task: Value,
    ) -> None:
        super().__init__(k, axes, lanes)
        shape, itemsize = x.shape, widened(x.dtype).itemsize
        self._starts_task, self._free = starts_task, _STACK_BYTES // (room * itemsize)
        self._kept, self._reduced, self._room = at.coordinates, axes.split(shape)[1], room
        start = [lang.constant(0, k.index)] * len(self._reduced)
        self._first = Position(axes.join(at.coordinates, start), at.lanes, at.mask)

    def _places(self) -> Iterator[Place]:
        k, lanes = self.k, self._lanes
        if not self._axes.along_rows:
            for step in k.range(prod(self._reduced)):
                coordinates = (*lang.unravel(step, self._reduced), *self._kept)
                yield Place(Position(coordinates, lanes, self._first.mask), step * lanes)
            return
        *outer, width = self._reduced
        whole_end = width // lanes * lanes
        for run in k.repeat(prod(outer)):
            start = (*self._kept, *lang.unravel(run, outer))
            slot = run * (lang.ceil_div(width, lanes) * lanes)
            for column in k.range(0, whole_end, lanes):
                yield Place(Position((*start, column), lanes, None), slot + column)
            with k.when(whole_end < width):
                inside = lang.first_lanes(lanes, width - whole_end)
                yield Place(Position((*start, whole_end), lanes, inside), slot + whole_end)

    def _join_threads(self, reducer: Reducer, state: State) -> State:
        return state

    def load(self, x: View) -> Elements:
        """What lies far apart is gathered once. It could all fall in one set of the cache."""
        is_dense = self._axes.along_rows and x.view.strides[-1].constant is not None
        return self.read(x) if is_dense else self.keep(self.read(x))

    def keep(self, elements: Elements) -> Elements:
        if not self._free:
            return elements
        array, self._free = None, self._free - 1
        for place in self._places():
            value = elements(place).splat(self._lanes)
            array = array or self.k.local(value.dtype, self._room)
            array.store(place.slot, value)
        assert array is not None
        return lambda place: array.load(place.slot, self._lanes)

    def statistic(self, x: View) -> Value:
        return self._first.load(x.view)

    def store_statistic(self, out: View, value: Value) -> None:
        self._first.store(out.view, value)

    def runs(self) -> Iterator["CpuRow"]:
        """Each run of the last axis, as a row of its own. It cannot read what this one keeps."""
        *outer, width = self._reduced
        for number in self.k.range(prod(outer)):
            run = copy.copy(self)
            run._kept, run._reduced = (*self._kept, *lang.unravel(number, outer)), (width,)
            run._first = Position((*run._kept, lang.constant(0, self.k.index)), 1, None)
            yield run

    def accumulate(self, sums: Sequence[TensorRef], terms: Callable[[Place], State]) -> None:
        """Adds a row of one axis to this task's own row in each of `sums`."""
        for place in self._places():
            at = Position((self.k.group, place.at.coordinates[-1]), self._lanes, place.at.mask)
            for out, term in zip(sums, terms(place), strict=True):
                at.store(out, lang.where(self._starts_task, term, at.load(out) + term))
