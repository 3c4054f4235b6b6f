"""A row as a program sees it, whichever schedule runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, TypeVar

from pullback import lang
from pullback.kernels.common.mapping import Position
from pullback.kernels.reduction.reducers import Reducer, State
from pullback.kernels.reduction.sweep import Axes, Source, assign
from pullback.lang import Builder, Value
from pullback.planning.arguments import TensorRef

View = Source[TensorRef]
_T = TypeVar("_T")


class Place(NamedTuple):
    """One vector of a row."""

    at: Position
    slot: Any
    """Where its values lie in a row that is kept."""


Elements = Callable[[Place], Value]
"""A value for each element of the row, which is loaded or computed when it is asked for."""


def each(formula: Callable[..., _T], *arguments: Elements | Value) -> Callable[[Place], _T]:
    """The formula at each element. An argument that is a plain value serves the whole row."""
    return lambda place: formula(*(_at(place, x) for x in arguments))


def _at(place: Place, x: Elements | Value) -> Value:
    return x if isinstance(x, Value) else x(place)


class Row(ABC):
    """One row; or where the reduced axes are not the last, one for each lane."""

    def __init__(self, k: Builder, axes: Axes, lanes: int) -> None:
        self.k, self._axes, self._lanes = k, axes, lanes

    @abstractmethod
    def load(self, x: View) -> Elements:
        """A tensor that the program reads more than once."""

    @abstractmethod
    def keep(self, elements: Elements) -> Elements:
        """The same values, computed only once if there is room for them."""

    @abstractmethod
    def statistic(self, x: View) -> Value:
        """The row's value in a tensor that has one for each row."""

    @abstractmethod
    def store_statistic(self, out: View, value: Value) -> None: ...

    @abstractmethod
    def _places(self) -> Iterator[Place]:
        """This thread's part of the row. It opens the loops that it needs."""

    @abstractmethod
    def _join_threads(self, reducer: Reducer, state: State) -> State: ...

    def column(self, place: Place) -> Value:
        """Where each lane stands in a row that has one axis."""
        axes, at = self._axes, place.at
        return at.last if axes.along_rows else axes.split(at.coordinates)[1][-1]

    def read(self, x: View) -> Elements:
        """A tensor that the program reads once."""
        return lambda place: place.at.load(x.view, aligned=x.aligned)

    def store(self, out: View, elements: Elements) -> None:
        for place in self._places():
            place.at.store(out.view, elements(place), aligned=out.aligned)

    def reduce(self, reducer: Reducer, *arguments: Elements | Value) -> State:
        """The reducer's state for the whole row, in every thread that works on it."""
        empty, along = reducer.empty_totals, self._axes.along_rows
        totals = [self.k.variable(x, reducer.dtype, self._lanes) for x in empty]
        for place in self._places():
            terms = reducer.terms(*(_at(place, x) for x in arguments))
            if place.at.mask is not None:
                terms = [lang.where(place.at.mask, *x) for x in zip(terms, empty, strict=True)]
            assign(totals, reducer.add([total.value for total in totals], terms))
        state = [total.value for total in totals]
        return self._join_threads(reducer, reducer.add_lanes(state) if along else state)
