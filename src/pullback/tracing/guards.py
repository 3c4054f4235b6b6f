"""The places in Python's state that a trace could read, and whether they still hold the same."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Hashable, Iterable
from dataclasses import dataclass
from typing import Any

import numpy as np

SCALARS = frozenset({type(None), bool, int, float, complex, str, bytes, range, type(Ellipsis)})
ABSENT: Any = object()


@dataclass(eq=False, slots=True)
class Place:
    """A variable, an attribute, an item, or some fact about an object."""

    label: str
    read: Callable[[], Any]
    value: Any
    """What it held before the trace."""
    key: Hashable = None
    """The same for each trace, if it can be written."""
    write: Callable[[Any], None] | None = None
    is_size: bool = False
    is_buffer: bool = False
    is_harmless: Callable[[], bool] | None = None
    """Whether it has changed in a way that the trace cannot see."""

    def set(self, value: Any) -> None:
        assert self.write is not None
        self.write(value)

    def has_changed(self) -> bool:
        try:
            value = self.read()
        except (LookupError, ValueError):  # A list has shrunk, or a cell is empty.
            return True
        return self.differs_from(value)

    def differs_from(self, value: Any) -> bool:
        if is_same(value, self.value):
            return False
        if self.is_harmless is None or not self.is_harmless():
            return True
        self.value = value  # So that later calls need not look again.
        return False


def is_same(a: Any, b: Any) -> bool:
    """Equal if they are plain values, or tuples of the same; and otherwise one object."""
    if a is b or type(a) is not type(b):
        return a is b
    if isinstance(a, float | complex | np.generic):
        return repr(a) == repr(b)  # NaN is itself, and -0.0 is not 0.0.
    if isinstance(a, tuple | list):
        return len(a) == len(b) and all(map(is_same, a, b))
    if isinstance(a, dict):
        return is_same([*a.items()], [*b.items()])
    return (type(a) in SCALARS or isinstance(a, frozenset | slice)) and bool(a == b)


class Guards:
    """Each call reads every place, so the usual case, that nothing has moved, runs in C."""

    def __init__(self, places: Iterable[Place]) -> None:
        self._places = list(places)
        self._reads = [place.read for place in self._places]
        self._values = [place.value for place in self._places]

    def changed(self) -> list[Place]:
        try:
            values = [*map(operator.call, self._reads)]
        except (LookupError, ValueError):
            return [place for place in self._places if place.has_changed()]
        if all(map(operator.is_, values, self._values)):
            return []
        changed = []
        for at in itertools.compress(itertools.count(), map(operator.is_not, values, self._values)):
            if self._places[at].differs_from(values[at]):
                changed.append(self._places[at])
            elif type(values[at]) in SCALARS:
                self._values[at] = values[at]  # It is as good, and may well stay.
        return changed
