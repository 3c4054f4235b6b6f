"""A weak mapping that cannot swallow Ctrl-C."""

import weakref
from typing import Generic, TypeVar

_K = TypeVar("_K")
_V = TypeVar("_V")


class WeakMap(Generic[_K, _V]):
    """Forgets each value at its first use after the key has died.

    A `WeakKeyDictionary` does so at once, in a callback that is written in Python, where an
    interrupt would be raised and dropped. The callback here is a built-in.
    """

    def __init__(self) -> None:
        self._values: dict[weakref.ref[_K], _V] = {}
        self._dead: list[weakref.ref[_K]] = []

    def get(self, key: _K) -> _V | None:
        self._forget()
        return self._values.get(weakref.ref(key))

    def __setitem__(self, key: _K, value: _V) -> None:
        self._forget()
        self._values[weakref.ref(key, self._dead.append)] = value

    def discard(self, key: _K) -> None:
        self._forget()
        self._values.pop(weakref.ref(key), None)

    def living(self) -> list[_K]:
        """The keys that have not died."""
        return [key for reference in [*self._values] if (key := reference()) is not None]

    def _forget(self) -> None:
        while self._dead:
            self._values.pop(self._dead.pop(), None)
