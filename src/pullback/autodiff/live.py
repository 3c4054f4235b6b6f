"""How the engine's own code reads Python state that a compiled function must look at again.

`jit` guards what the user's code reads. Ours goes through these, which spare it a new trace where
they can, as for a learning rate. Outside a trace they only call their argument.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar, cast

from pullback.autodiff import dispatch
from pullback.autodiff.mode import Stage, is_staging, mode
from pullback.backends import Device
from pullback.dtypes import DType, Number
from pullback.tensors.core import Tensor

_H = TypeVar("_H", bound=Hashable)


def number(read: Callable[[], Number], dtype: DType, device: Device) -> Tensor:
    """`read()` as a 0-d input of an op. Each replay reads it again, and compiles nothing."""
    if isinstance(mode.executor, Stage):
        return mode.executor.number(read, dtype, device)
    return dispatch.scalar(read(), dtype, device)


def choice(read: Callable[[], _H]) -> _H:
    """`read()`, for Python to branch on. Each value that it takes gets a trace of its own."""
    value: _H = mode.executor.choice(read) if isinstance(mode.executor, Stage) else read()
    return value


class Sample:
    """`read()`, which each replay does once, however many numbers and choices follow from it."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._value = mode.executor.sample(read) if isinstance(mode.executor, Stage) else read()

    def number(self, derive: Callable[[Any], Number], dtype: DType, device: Device) -> Tensor:
        if isinstance(mode.executor, Stage):
            return mode.executor.feed(lambda log: derive(self._value(log)), dtype, device)
        return dispatch.scalar(derive(self._value), dtype, device)

    def choice(self, derive: Callable[[Any], _H]) -> _H:
        if isinstance(mode.executor, Stage):
            return cast(_H, mode.executor.expect(lambda log: derive(self._value(log))))
        return derive(self._value)


def varying(read: Callable[[], Any]) -> Any:
    """`read()`, for the user's code. If it is a float, arithmetic on it compiles nothing anew."""
    return mode.executor.varying(read) if isinstance(mode.executor, Stage) else read()


def effect(action: Callable[..., object], *values: Any) -> None:
    """`action(*values)`, which touches no tensor. Each replay does it again, in turn."""
    if isinstance(mode.executor, Stage):
        mode.executor.effect(action, *values)
    else:
        action(*values)


class Stateful:
    """An object whose attributes the engine's code reads directly, so that `jit` guards them."""

    def _is_read(self, name: str, value: object) -> bool | None:
        """Whether to guard an attribute; None to go by the names in the user's code."""
        raise NotImplementedError

    def _is_buffer(self, name: str) -> bool:
        """Whether a replay stores a tensor in this attribute, if the trace did."""
        return False


class LiveDict(dict[str, Any]):
    """Options, such as an optimiser's. A jitted function reads and writes them on each call."""

    def is_live(self, key: str) -> bool:
        return _is_option(dict.get(self, key))

    def __getitem__(self, key: str) -> Any:
        value = dict.__getitem__(self, key)
        if mode.executor is None or not _is_option(value):
            return value
        return varying(functools.partial(dict.get, self, key))

    def __setitem__(self, key: str, value: Any) -> None:
        if _is_option(value) and (key not in self or self.is_live(key)):
            effect(functools.partial(dict.__setitem__, self, key), value)
        else:
            dict.__setitem__(self, key, value)

    def __iter__(self) -> Iterator[str]:  # With this, `dict(self)` and `**self` ask for each item.
        return dict.__iter__(self)

    def get(self, key: str, default: Any = None) -> Any:
        return self[key] if key in self else default  # noqa: SIM401 - this is `get`.

    def update(self, *others: Any, **options: Any) -> None:
        for key, value in dict(*others, **options).items():
            self[key] = value

    def items(self) -> Any:
        return dict(self).items() if is_staging() else dict.items(self)

    def values(self) -> Any:
        return dict(self).values() if is_staging() else dict.values(self)


def _is_option(value: object) -> bool:
    if type(value) is tuple:
        return all(type(item) in (int, float) for item in value)
    return value is None or isinstance(value, int | float | str)
