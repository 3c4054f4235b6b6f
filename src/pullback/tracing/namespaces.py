"""The names of an object, a class or a module, of which a trace can read only some."""

from __future__ import annotations

import types
import weakref
from collections.abc import Callable
from typing import Any

from pullback.autodiff.live import Stateful

ANY_NAME = "*"
"""Stands among the attributes once the user's code may compute a name, as for `getattr`."""

Judge = Callable[[str, object], bool]
"""Whether a trace can read a name, given what that holds."""


class Namespace:
    """It does not hold its owner, since a guard must not keep an argument alive."""

    def __init__(self, prefix: str, names: Any, is_read: Judge) -> None:
        self.prefix, self.names, self._is_read = prefix, names, is_read
        self._first = frozenset(names)
        self._untaken = list(names)

    def take(self) -> list[str]:
        """The names that the trace has become able to read."""
        found = [x for x in self._untaken if self._is_read(x, self.names.get(x))]
        self._untaken = [x for x in self._untaken if x not in found] if found else self._untaken
        return found

    def added(self) -> list[str]:
        """The new names that it can read."""
        return sorted(x for x in self.names.keys() - self._first if self._is_read(x, self.names[x]))


def judge_attributes(owner: object, attributes: set[str]) -> Judge:
    """`attributes` are those that the code names, and grow as more of it starts."""
    stateful = weakref.ref(owner) if isinstance(owner, Stateful) else lambda: None

    def is_read(name: str, value: object) -> bool:
        alive = stateful()
        if alive is not None and (verdict := alive._is_read(name, value)) is not None:
            return verdict
        if str(name).startswith("__"):  # Python calls these by itself.
            return name in attributes or callable(value)
        return name in attributes or ANY_NAME in attributes

    return is_read


def judge_library(attributes: set[str]) -> Judge:
    """In another library's module, such as `os`, only data counts: `environ`, or some `config`."""

    def is_read(name: str, value: object) -> bool:
        is_code = isinstance(value, type | types.ModuleType) or hasattr(type(value), "__get__")
        return name in attributes and not (is_code or isinstance(value, types.BuiltinFunctionType))

    return is_read
