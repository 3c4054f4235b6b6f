"""Python state that a compiled function must look at again on each call.

Tracing freezes Python values. Code that must not be frozen, such as an optimiser reading its
learning rate, goes through these functions. Outside a trace they only call their argument.
"""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import TypeVar

from pullback.autodiff import dispatch
from pullback.autodiff.mode import Stage, mode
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


def effect(action: Callable[[], object]) -> None:
    """Does `action`, which touches no tensor. Each replay does it again, in turn with the reads."""
    if isinstance(mode.executor, Stage):
        mode.executor.effect(action)
    else:
        action()
