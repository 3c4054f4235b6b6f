"""The GPU's schedule for one pass of a reduction."""

import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple, cast

from pullback import lang
from pullback.kernels.common.mapping import GROUP_THREADS, Position
from pullback.kernels.reduction.reducers import Reducer, State
from pullback.kernels.reduction.sweep import Axes, Run, Sink, Source, write
from pullback.lang import Builder, Value
from pullback.planning.arguments import TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, next_power_of_two, round_up

_RESIDENT_GROUPS, _RESIDENT_WIDE_GROUPS = 4, 2
"""On a multiprocessor, at 64 registers a thread; or at 128, for wide vectors of several inputs."""
_LOADS_IN_FLIGHT = 16
"""A thread's loads at once, times the resident groups: enough to hide the memory's latency."""
_LEAST_STEPS, _MOST_STEPS = 4, 64
"""What a thread should take. None takes over twice the most, which bounds a sum's error."""
_UNSPLIT_STEPS = 16
"""So few steps take less time than another launch."""
_LINE_BYTES = 128
"""Of a GPU's caches."""
_SMALL = 1 << 16
"""With fewer elements than this, more threads are worth more than wider loads."""


class _Tiling(NamedTuple):
    lanes: int
    team: int
    """How many threads of a workgroup share a result."""
    resident: int
    unroll: int
    stores_aligned: bool


class GpuPass:
    """Chooses vectors, teams and `splits` by shape alone, to fill the GPU in whole waves."""

    def __init__(
        self, p: PlanBuilder, reducer: Reducer, axes: Axes, inputs: Sequence[Operand]
    ) -> None:
        self._p, self._reducer, self._axes, self._inputs = p, reducer, axes, inputs
        self._lanes = self._choose_lanes()
        self._shape = (*inputs[0].shape[:-1], inputs[0].shape[-1] // self._lanes)
        self._results, self._steps = results, steps = axes.counts(self._shape)
        is_wide = len(inputs) > 1 and self._lanes == 8
        self._resident = _RESIDENT_WIDE_GROUPS if is_wide else _RESIDENT_GROUPS
        filling = p.target.multiprocessors * self._resident * GROUP_THREADS
        spare = ceil_div(filling, results)
        sharing = min(spare, ceil_div(steps, _LEAST_STEPS))
        # Threads that have nothing to add cost nothing in one wave, and spare a kernel per length.
        wanted = spare // 2 if axes.along_rows else min(spare // 2, 8)
        self._team = team = self._choose_team(max(wanted, sharing, ceil_div(steps, _MOST_STEPS)))
        self._blocks = ceil_div(results, GROUP_THREADS // team)
        splits = 1
        if steps > _UNSPLIT_STEPS * team:
            wave = max(min(filling // GROUP_THREADS // self._blocks, sharing // team), 1)
            splits = round_up(ceil_div(steps, 2 * _MOST_STEPS * team), wave)
        self._chunk = round_up(ceil_div(steps, splits), team)
        self.splits = ceil_div(steps, self._chunk)
        self.splits_go_last = axes.along_rows or self.splits >= 32

    def _choose_lanes(self) -> int:
        """A divisor of the last axis, so that no vector is cut short."""
        x, reducer = self._inputs[0], self._reducer
        if x.size < _SMALL or any(other.strides[-1] not in (0, 1) for other in self._inputs):
            return 1
        shared = GROUP_THREADS * len(reducer.empty_state) * reducer.dtype.itemsize
        most = min(self._p.target.lanes(x.dtype), self._p.target.shared_bytes // shared - 1)
        return next(n for n in (8, 4, 2, 1) if n <= most and x.shape[-1] % n == 0)

    def _choose_team(self, sharing: int) -> int:
        """One of a few sizes, so that few kernels are compiled. Neighbours read whole lines."""
        if self._axes.along_rows:
            sizes: tuple[int, ...] = (1, 8, 32, GROUP_THREADS)
            sharing = max(sharing, min(self._steps // 2, 64))
        else:
            line = min(_LINE_BYTES // (self._lanes * self._inputs[0].dtype.itemsize), 32)
            sizes = (1, 8, GROUP_THREADS // min(next_power_of_two(self._results), line))
        return next((size for size in sizes if 2 * size >= sharing), sizes[-1])

    def launch(self, sink: Sink, name: str) -> None:
        lanes, outputs = self._lanes, cast(Sequence[Operand], sink.outputs)
        sources = [Source.of(x, self._axes, x.has_aligned_vectors(lanes)) for x in self._inputs]
        stores_vectors = self._team == 1 and lanes > 1 and not self._axes.along_rows
        aligned = stores_vectors and all(out.has_aligned_vectors(lanes) for out in outputs)
        streams = max(sum(not source.is_fixed for source in sources), 1)
        unroll = max(_LOADS_IN_FLIGHT * (1 if lanes > 2 else 2) // (self._resident * streams), 2)
        tiling = _Tiling(lanes, self._team, self._resident, unroll, aligned)
        sizes = scalars((self._results, self._steps, self._chunk, self._blocks))
        arguments = (self._reducer, self._axes, sources, sink, tiling, scalars(self._shape), *sizes)
        groups = self._blocks * self.splits
        self._p.launch(_reduce_in_teams, groups, *arguments, threads=GROUP_THREADS, name=name)


def _reduce_in_teams(
    k: Builder,
    reducer: Reducer,
    axes: Axes,
    sources: Sequence[Source[TensorRef]],
    sink: Sink,
    tiling: _Tiling,
    shape: Sequence[Value],
    results: Value,
    steps: Value,
    chunk: Value,
    blocks: Value,
) -> None:
    """A team of threads strides through a chunk of the reduced axes, and then merges in a tree.

    `shape`, `results` and `steps` count vectors on the last axis. Neighbouring threads take
    neighbouring vectors: members of one team along rows, and of different teams down columns.
    """
    lanes, team, resident, unroll, stores_aligned = tiling
    k.keep_resident(resident)
    teams, (kept_shape, reduced_shape) = k.threads // team, axes.split(shape)
    place, member = divmod(k.thread, team) if axes.along_rows else divmod(k.thread, teams)[::-1]
    split, block = divmod(k.group, blocks)
    result = block * teams + place
    kept = lang.unravel(lang.minimum(result, results - 1), kept_shape)

    def position(step: Value) -> Position:
        *outer, vector = axes.join(kept, lang.unravel(step, reduced_shape))
        return Position((*outer, vector * lanes), lanes, None)

    first = split * chunk + member
    end = lang.where(result < results, lang.minimum((split + 1) * chunk, steps), 0)
    run = Run(k, reducer, axes, sources, position(lang.minimum(first, steps - 1)))
    for step in k.range(first, end, team, unroll=unroll):
        run.add(position(step))
    taken = lang.ceil_div(lang.maximum(end - first, 0), team)
    state = run.close(taken * lanes if axes.along_rows else taken)

    if axes.along_rows or lanes == 1:
        state = _merge_team(k, state, team, 1 if axes.along_rows else teams, reducer.merge)
        with k.when((member == 0) & (result < results)):
            write(reducer, sink, Position((split, *kept), 1, None), state)
    elif team == 1:
        with k.when(result < results):
            at = Position((split, *kept[:-1], kept[-1] * lanes), lanes, None)
            write(reducer, sink, at, state, stores_aligned)
    else:
        state = _merge_lanes_apart(k, state, reducer)
        state = _merge_team(k, state, team // lanes, teams * lanes, reducer.merge)
        column = block * teams * lanes + k.thread
        with k.when((k.thread < teams * lanes) & (column < results * lanes)):
            kept = lang.unravel(column, axes.split(sources[0].view.shape)[0])
            write(reducer, sink, Position((split, *kept), 1, None), state)


def _merge_lanes_apart(k: Builder, state: State, reducer: Reducer) -> State:
    """Trades each thread's vector of states for one column, merged over as many members.

    A tree of vectors would leave most threads idle, and be several times as long.
    """
    lanes = state[0].lanes
    arrays = [k.shared(value.dtype, k.threads * lanes) for value in state]
    for array, value in zip(arrays, state, strict=True):
        array.store(k.thread * lanes, value, aligned=True)
    k.barrier()
    states: list[State] = [[x[k.thread + n * k.threads] for x in arrays] for n in range(lanes)]
    while len(states) > 1:
        states = list(map(reducer.merge, states[::2], states[1::2]))
    return states[0]


def _merge_team(
    k: Builder, state: State, team: int, spacing: int, merge: Callable[[State, State], State]
) -> State:
    """Merges the scalar states of `team` threads that lie `spacing` apart, into the first."""
    offset, distance = k.thread % (team * spacing), team // 2 * spacing
    least_shared = max(k.target.subgroup_size, spacing)
    if distance >= least_shared:
        arrays = [k.shared(value.dtype, k.threads) for value in state]
    while distance >= least_shared:
        with k.when((offset >= distance) & (offset < 2 * distance)):
            for array, value in zip(arrays, state, strict=True):
                array[k.thread] = value
        k.barrier()
        state = merge(state, [x.load(k.thread + distance, mask=offset < distance) for x in arrays])
        distance //= 2
    while distance >= spacing:
        state = merge(state, [k.subgroup_read(value, k.thread ^ distance) for value in state])
        distance //= 2
    return state


def fold_team(
    k: Builder, value: Value, team: int, combine: Callable[[Value, Value], Value] = operator.add
) -> Value:
    """Combines `value` over each run of `team` GPU threads, a power of two, in a fixed order.

    The first thread of each run gets the result. All threads of the workgroup must get here.
    """
    return _merge_team(k, [value], team, 1, lambda a, b: [combine(*a, *b)])[0]
