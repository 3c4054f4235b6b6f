"""One pass of a reduction, as a planner arranges it and as a thread runs it."""

from collections.abc import Sequence
from math import prod
from typing import Generic, NamedTuple, TypeVar, cast

from pullback import lang
from pullback.graph import Shape
from pullback.kernels.common.mapping import Position
from pullback.kernels.reduction.reducers import Reducer, State
from pullback.lang import Builder, Value
from pullback.planning.arguments import TensorRef
from pullback.planning.operand import Operand

_View = TypeVar("_View")
_T = TypeVar("_T")


class Axes(NamedTuple):
    """The inputs' axes: those that are kept and those that are reduced, at least one of each."""

    kept_rank: int
    along_rows: bool
    """Whether the reduced axes come last, so that vectors lie along one of them."""

    def split(self, items: Sequence[_T]) -> tuple[tuple[_T, ...], tuple[_T, ...]]:
        """From an item for each axis, those of the kept axes and those of the reduced ones."""
        if self.along_rows:
            return tuple(items[: self.kept_rank]), tuple(items[self.kept_rank :])
        return tuple(items[-self.kept_rank :]), tuple(items[: -self.kept_rank])

    def join(self, kept: Sequence[_T], reduced: Sequence[_T]) -> tuple[_T, ...]:
        return (*kept, *reduced) if self.along_rows else (*reduced, *kept)

    def counts(self, shape: Shape) -> tuple[int, int]:
        """How many results there are, and how many elements go into each."""
        kept, reduced = self.split(shape)
        return prod(kept), prod(reduced)


class Source(NamedTuple, Generic[_View]):
    view: _View
    is_fixed: bool
    """Whether it has one value for each result, as a mean has, and so is loaded once."""
    aligned: bool

    @staticmethod
    def of(x: Operand, axes: Axes, aligned: bool = False) -> "Source[Operand]":
        return Source(x, not any(axes.split(x.strides)[1]), aligned)


class Sink(NamedTuple):
    """Where a pass writes, by split and kept coordinates: the results, or else states."""

    outputs: Sequence[object]
    numbers: Sequence[object] | None
    """For `Reducer.finish`. None if another pass follows."""


def write(reducer: Reducer, sink: Sink, at: Position, state: State, aligned: bool = False) -> None:
    if sink.numbers is not None:
        state = reducer.finish(state, *cast(Sequence[Value], sink.numbers))
    for out, value in zip(cast(Sequence[TensorRef], sink.outputs), state, strict=True):
        at.store(out, value, aligned=aligned)


def assign(variables: Sequence[lang.Variable], state: State) -> None:
    for variable, value in zip(variables, state, strict=True):
        variable.value = value


class Run:
    """The totals of one thread, over elements that it adds one vector at a time."""

    def __init__(
        self,
        k: Builder,
        reducer: Reducer,
        axes: Axes,
        sources: Sequence[Source[TensorRef]],
        start: Position,
    ) -> None:
        self._reducer, self._axes, self._sources = reducer, axes, sources
        self._fixed = [_load(start, x) if x.is_fixed else None for x in sources]
        # Along a row, all lanes serve one result and so share their first element.
        first = Position(start.coordinates, 1, None) if axes.along_rows else start
        self._first = [_load(first, sources[0])] if reducer.is_shifted else []
        self.totals = [k.variable(x, reducer.dtype, start.lanes) for x in reducer.empty_totals]

    def add(self, at: Position) -> None:
        pairs = zip(self._sources, self._fixed, strict=True)
        values = [_load(at, x) if fixed is None else fixed for x, fixed in pairs]
        if self._reducer.takes_positions:
            values.append(at.last if self._axes.along_rows else at.coordinates[0].splat(at.lanes))
        terms = self._reducer.terms(*values, *self._first)
        if self._axes.along_rows and at.mask is not None:
            empty = self._reducer.empty_totals
            terms = [lang.where(at.mask, *pair) for pair in zip(terms, empty, strict=True)]
        assign(self.totals, self._reducer.add([total.value for total in self.totals], terms))

    def close(self, count: Value) -> State:
        """The state of each result, which has taken `count` elements."""
        totals: State = [total.value for total in self.totals]
        totals = self._reducer.add_lanes(totals) if self._axes.along_rows else totals
        return self._reducer.close(totals, count, *self._first)


def _load(at: Position, source: Source[TensorRef]) -> Value:
    return at.load(source.view, aligned=source.aligned and at.lanes > 1)
