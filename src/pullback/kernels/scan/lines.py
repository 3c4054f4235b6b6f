"""The kernel of every scan, on CPUs and GPUs."""

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pullback import lang
from pullback.kernels.common.mapping import Position
from pullback.kernels.common.team import Team
from pullback.kernels.reduction.reducers import Reducer, State
from pullback.kernels.reduction.sweep import assign
from pullback.lang import Builder, Value
from pullback.planning.arguments import TensorRef


class Tiling(NamedTuple):
    along: bool
    """Whether a vector lies along one line, on the last axis. If not, each lane has its own."""
    reverse: bool
    lanes: int
    team: int
    aligned: bool
    """Whether each vector is whole, and one access."""


class Cut(NamedTuple):
    """How the work is shared out. In a kernel these are values."""

    lines: Any
    """Or vectors of them."""
    group_lines: Any
    tiles: Any
    """In a line. A tile is a vector for each member of a team."""
    chunk: Any
    """Tiles."""
    chunks: Any


def scan_lines(
    k: Builder,
    reducer: Reducer,
    tiling: Tiling,
    kept: Sequence[Value],
    cut: Cut,
    inputs: Sequence[TensorRef],
    totals: TensorRef | None,
    out: TensorRef | None,
) -> None:
    """A team takes one chunk of a line, a tile at a time, and carries its total along.

    Without `out` it leaves only that total in `totals`. With both, it starts from the totals of the
    chunks before its own. Within a tile the scan is Sklansky's: at each level, the later half of a
    block takes in the total of the earlier half. A CPU task takes several short lines in turn.
    """
    block, number = divmod(k.group, cut.chunks)
    team, first = Team(k, tiling.team), block * cut.group_lines
    lines: Iterable[Value] = [first + team.number]
    if not k.target.is_gpu:
        lines = k.range(first, lang.minimum(first + cut.group_lines, cut.lines))
    for line in lines:
        scan = _Chunk(k, reducer, tiling, team, inputs, out)
        is_real = line < cut.lines if k.target.is_gpu else None
        own = lang.minimum(line, cut.lines - 1)
        column, coordinates = own * scan.width, lang.unravel(own, kept)
        if totals is not None and out is not None:
            scan.follow(totals, number, column)
        end = lang.minimum((number + 1) * cut.chunk, cut.tiles)
        unroll = 4 if k.target.is_gpu and not tiling.along else 1
        for tile in k.range(number * cut.chunk, end, unroll=unroll):
            scan.take(coordinates, cut.tiles - 1 - tile if tiling.reverse else tile, is_real)
        if totals is not None and out is None:
            writes = lang.all_of([is_real, team.member == 0])
            for part, total in enumerate(scan.running):
                totals.store((part, number, column), total.value, writes)


class _Chunk:
    def __init__(
        self,
        k: Builder,
        reducer: Reducer,
        tiling: Tiling,
        team: Team,
        inputs: Sequence[TensorRef],
        out: TensorRef | None,
    ) -> None:
        self._k, self._reducer, self._tiling, self._team = k, reducer, tiling, team
        self._inputs, self._out = inputs, out
        self.width = 1 if tiling.along else tiling.lanes
        """How many lines it has."""
        self.running = self._variables()
        self._before: State | None = None

    def _variables(self) -> list[lang.Variable]:
        dtype = self._reducer.dtype
        return [self._k.variable(x, dtype, self.width) for x in self._reducer.empty_state]

    def _join(self, earlier: State, later: State) -> State:
        return [lang.opaque(x) for x in self._reducer.merge(earlier, later)]

    def follow(self, totals: TensorRef, chunks: Value, column: Value) -> None:
        """Starts after so many chunks."""
        before = self._variables()
        for chunk in self._k.range(chunks, unroll=8):
            total = [totals.load((part, chunk, column), self.width) for part in range(len(before))]
            assign(before, self._join([x.value for x in before], total))
        self._before = [x.value for x in before]

    def take(self, kept: Sequence[Value], tile: Value, is_real: Value | None) -> None:
        k, team, (along, reverse, lanes, _, aligned) = self._k, self._team, self._tiling
        if along:
            member = team.size - 1 - team.member if reverse else team.member
            coordinates = (*kept, (tile * team.size + member) * lanes)
        else:
            coordinates = (tile, *kept[:-1], kept[-1] * lanes)
        left = self._inputs[0].shape[-1] - coordinates[-1]
        if k.target.is_gpu:
            inside = left > 0 if aligned else lang.first_lanes(lanes, lang.minimum(left, lanes))
            self._scan(Position(coordinates, lanes, lang.all_of([inside, is_real])))
            team.end_round()
            return
        with k.when(left >= lanes):
            self._scan(Position(coordinates, lanes, None))
        with k.otherwise():
            self._scan(Position(coordinates, lanes, lang.first_lanes(lanes, left)))

    def _scan(self, at: Position) -> None:
        reducer, aligned = self._reducer, self._tiling.aligned
        values = [x.load(at.coordinates, at.lanes, at.mask, aligned=aligned) for x in self._inputs]
        state = total = reducer.terms(*values[:2])
        if self._tiling.along:
            state = state if at.mask is None else self._only(at.mask, state)
            state, total = self._across_team(self._along_lanes(list(map(self._in_order, state))))
        running = [x.value for x in self.running]
        assign(self.running, self._join(running, total))
        if self._out is not None:
            state = self._join(running, state)
            state = state if self._before is None else self._join(self._before, state)
            (result,) = reducer.finish(state, *map(self._in_order, values[2:]))
            at.store(self._out, self._in_order(result), aligned=aligned)

    def _only(self, holds: Value, state: State) -> State:
        return [lang.where(holds, *x) for x in zip(state, self._reducer.empty_state, strict=True)]

    def _in_order(self, x: Value) -> Value:
        """The lanes from their order in memory to that of the scan, or back."""
        is_mirrored = self._tiling.along and self._tiling.reverse
        return lang.shuffle(x, x, reversed(range(x.lanes))) if is_mirrored else x

    def _along_lanes(self, state: State) -> State:
        lanes, dtype = self._tiling.lanes, self._reducer.dtype
        empty = [lang.constant(x, dtype, lanes) for x in self._reducer.empty_state]
        for half in (1 << level for level in range(lanes.bit_length() - 1)):
            picks = [i // half * half - 1 if i & half else lanes + i for i in range(lanes)]
            earlier = [lang.shuffle(*pair, picks) for pair in zip(state, empty, strict=True)]
            state = self._join(earlier, state)
        return state

    def _across_team(self, state: State) -> tuple[State, State]:
        """Each lane's state within the tile, and the tile's total."""
        total: State = [x[x.lanes - 1] for x in state]
        for distance in self._team.distances():
            other, is_later = self._team.trade(total, distance), (self._team.member & distance) != 0
            earlier = self._only(is_later, other)
            state = self._join(earlier, state)
            total = self._join(self._join(earlier, total), self._only(~is_later, other))
        return state, total
