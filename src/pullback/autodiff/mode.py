"""What each thread is recording."""

from __future__ import annotations

import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING, ParamSpec, TypeVar, overload

from pullback.graph import Op

if TYPE_CHECKING:
    from pullback.tensors.core import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Observer:
    """Sees each op as it runs. Forward mode and tracing are observers, and so they nest.

    An observer knows a value by its `Array`, which stays the same however a tensor is rebound,
    saved or restored. The ops that it runs itself are seen only by the observers outside it.
    """

    def observe(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        raise NotImplementedError

    def check_readable(self, x: Tensor) -> None:
        """Raises if the host may not look at the values of `x`."""

    def note_gradient(self, grad: Tensor) -> None:
        """`grad` has been stored as some leaf's `.grad`."""


class _Mode(threading.local):
    grad_enabled = True
    observers: tuple[Observer, ...] = ()


mode = _Mode()


@contextmanager
def observed_by(observers: tuple[Observer, ...]) -> Iterator[None]:
    before, mode.observers = mode.observers, observers
    try:
        yield
    finally:
        mode.observers = before


def is_grad_enabled() -> bool:
    """Whether this thread records ops on the tape."""
    return mode.grad_enabled


class GradMode:
    """Sets whether this thread records ops, as a context manager or a decorator."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(mode.grad_enabled)
        mode.grad_enabled = self._enabled

    def __exit__(self, *_: object) -> None:
        mode.grad_enabled = self._before.pop()

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        @functools.wraps(function)
        def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with GradMode(self._enabled):
                return function(*args, **kwargs)

        return wrapper


@overload
def no_grad() -> GradMode: ...
@overload
def no_grad(function: Callable[_P, _R], /) -> Callable[_P, _R]: ...
def no_grad(function: Callable[_P, _R] | None = None, /) -> GradMode | Callable[_P, _R]:
    """Stops recording on the tape: `with pb.no_grad():`, `@pb.no_grad()` or `@pb.no_grad`."""
    return GradMode(False) if function is None else GradMode(False)(function)


def enable_grad() -> GradMode:
    """Records on the tape again, inside `no_grad`."""
    return GradMode(True)
