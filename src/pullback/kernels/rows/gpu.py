"""The GPU's schedule for rows."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from pullback import lang
from pullback.kernels.common.mapping import GROUP_THREADS, Position, gpu_lanes
from pullback.kernels.common.team import Team
from pullback.kernels.reduction.reducers import Reducer, State
from pullback.kernels.reduction.sweep import Axes, Source
from pullback.kernels.rows.row import Elements, Place, Row, View
from pullback.lang import Builder, Value
from pullback.planning.arguments import scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, next_power_of_two

_USUAL_HELD, _MOST_HELD = 16, 32
"""Elements of a row in one thread's registers."""
_MOST_STEPS = 128
"""Of a thread through a row that it does not hold. It bounds a sum's error."""
_NEIGHBOURS = 8
"""So many threads should read memory that is contiguous."""
_SECTOR_BYTES = 32
_SMALL = 1 << 17
"""With so few elements, a launch costs more than a poor use of the GPU."""


class _Tiling(NamedTuple):
    lanes: int
    team: int
    held: int
    """The vectors that a thread holds. With 0, it loads them again in each sweep."""


class GpuRows:
    def __init__(self, p: PlanBuilder, axes: Axes, views: Sequence[Operand]) -> None:
        self._p, self._axes, self.views = p, axes, views
        x, lanes = views[0], 1
        if axes.along_rows and x.strides[-1] == 1:
            most = gpu_lanes(p.target, x.dtype)
            lanes = next(n for n in (8, 4, 2, 1) if n <= most and x.shape[-1] % n == 0)
        self._shape = (*x.shape[:-1], x.shape[-1] // lanes)
        self._rows, self._steps = rows, steps = axes.counts(self._shape)
        team = next_power_of_two(ceil_div(steps * lanes, _USUAL_HELD))
        if axes.along_rows:
            team = min(max(team, min(next_power_of_two(steps), _NEIGHBOURS)), GROUP_THREADS)
        else:
            team = min(team, GROUP_THREADS // _NEIGHBOURS)
        own = ceil_div(steps, team)
        held = own if own <= 4 else ceil_div(own, 4) * 4  # Few sizes make few kernels.
        self._tiling = _Tiling(lanes, team, held if held * lanes <= _MOST_HELD else 0)
        self._groups = ceil_div(rows, GROUP_THREADS // team)
        is_woven = x.shape[-1] * x.dtype.itemsize < _SECTOR_BYTES and steps * lanes > x.shape[-1]
        is_busy = self._tiling.held > 0 or self._groups >= p.target.multiprocessors
        is_quick = is_busy and not (is_woven and axes.along_rows)
        self.fits = own <= _MOST_STEPS and (is_quick or x.size <= _SMALL)

    def launch(self, program: Callable[..., None], *arguments: object, name: str) -> None:
        axes, lanes = self._axes, self._tiling.lanes
        views = [Source.of(x, axes, lanes > 1 and x.has_aligned_vectors(lanes)) for x in self.views]
        sizes = scalars(self._shape), scalars((self._rows, self._steps))
        given = (program, axes, self._tiling, *sizes, views, arguments)
        self._p.launch(_rows, self._groups, *given, threads=GROUP_THREADS, name=name)


def _rows(
    k: Builder,
    program: Callable[..., None],
    axes: Axes,
    tiling: _Tiling,
    shape: Sequence[Value],
    counts: Sequence[Value],
    views: Sequence[View],
    arguments: Sequence[object],
) -> None:
    """A team of threads strides through one row, holds it in registers, and reduces in a butterfly.

    `shape` counts vectors on the last axis. Neighbouring threads take neighbouring vectors: members
    of one team along rows, and of different teams down columns.
    """
    program(_GpuRow(k, axes, tiling, shape, *counts), views, *arguments)


class _GpuRow(Row):
    def __init__(
        self,
        k: Builder,
        axes: Axes,
        tiling: _Tiling,
        shape: Sequence[Value],
        rows: Value,
        steps: Value,
    ) -> None:
        super().__init__(k, axes, tiling.lanes)
        self._team = team = Team(k, tiling.team, spread=not axes.along_rows)
        self._held, self._steps = tiling.held, steps
        number, (kept, self._reduced) = k.group * team.count + team.number, axes.split(shape)
        self._is_real = number < rows
        self._kept = lang.unravel(lang.minimum(number, rows - 1), kept)
        self._first = self._coordinates(lang.constant(0, k.index))

    def _coordinates(self, step: Value) -> tuple[Value, ...]:
        *outer, vector = self._axes.join(self._kept, lang.unravel(step, self._reduced))
        return (*outer, vector * self._lanes)

    def _places(self) -> Iterator[Place]:
        team = self._team
        steps: Iterable[Value] = [team.member + slot * team.size for slot in range(self._held)]
        if not self._held:
            steps = self.k.range(team.member, self._steps, team.size, unroll=4)
        for slot, step in enumerate(steps):
            inside = self._is_real & (step < self._steps)
            coordinates = self._coordinates(lang.minimum(step, self._steps - 1))
            yield Place(Position(coordinates, self._lanes, inside), slot)

    def _join_threads(self, reducer: Reducer, state: State) -> State:
        """Both partners add the same two states, so all of a team ends with the same bits."""
        for distance in self._team.distances():
            state = [lang.opaque(x) for x in state]
            state = reducer.add(state, self._team.trade(state, distance))
        return state

    def read(self, x: View) -> Elements:
        """Places are clamped to the row, so loads need no mask and can all be in flight."""
        read = super().read(x)
        return lambda place: read(place._replace(at=replace(place.at, mask=None)))

    def load(self, x: View) -> Elements:
        return self.keep(self.read(x))

    def keep(self, elements: Elements) -> Elements:
        if not self._held:
            return elements
        values: list[Value] = [elements(place) for place in self._places()]
        return lambda place: values[int(place.slot)]

    def statistic(self, x: View) -> Value:
        return x.view.load(self._first)

    def store_statistic(self, out: View, value: Value) -> None:
        out.view.store(self._first, value, self._is_real & (self._team.member == 0))
