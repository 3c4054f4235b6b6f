"""Mixed precision: which functions run in a half type, and which in float32."""

from __future__ import annotations

import threading
from contextlib import ContextDecorator
from typing import Any

from pullback.autodiff import dispatch
from pullback.autodiff.mode import mode
from pullback.backends.registry import BACKENDS
from pullback.dtypes import DType, bfloat16, float16, float32
from pullback.errors import DTypeError
from pullback.functional.arguments import read_choice
from pullback.ops.logic import Cast
from pullback.tensors.core import Tensor

__all__ = ["autocast"]

_Setting = tuple[tuple[str, DType], ...]
"""The half type of each back end on which autocast is on."""


class _Outer(threading.local):
    """The settings to go back to, the innermost last."""

    def __init__(self) -> None:
        self.stack: list[_Setting] = []


_outer = _Outer()


class autocast(ContextDecorator):  # noqa: N801 - PyTorch's name.
    """Runs convolutions and matrix products on one kind of device in a half type.

    Weights stay float32 and get float32 gradients. Losses, softmax, sums, powers, exponentials,
    logarithms and sampling positions are float32, and other functions follow their inputs.
    `dtype` defaults to bfloat16 on "cpu" and float16 elsewhere. It is local to a thread, and
    serves as a context manager or a decorator. `cache_enabled` changes nothing.
    """

    def __init__(
        self,
        device_type: str,
        dtype: DType | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        kind = device_type.partition(":")[0] if isinstance(device_type, str) else device_type
        self._backend = read_choice("autocast", "device_type", kind, tuple(BACKENDS))
        dtype = (bfloat16 if kind == "cpu" else float16) if dtype is None else dtype
        if enabled and dtype not in (bfloat16, float16):
            raise DTypeError(f"autocast: dtype must be pb.bfloat16 or pb.float16; got {dtype!r}")
        self._own: _Setting = ((kind, dtype),) if enabled else ()

    def __enter__(self) -> None:
        others = tuple(pair for pair in mode.autocast if pair[0] != self._backend)
        _outer.stack.append(mode.autocast)
        mode.autocast = others + self._own

    def __exit__(self, *_: object) -> None:
        mode.autocast = _outer.stack.pop()


def _cast(setting: _Setting, x: Any, dtype: DType | None) -> Any:
    """Leaves alone float64, integers, other devices, and what is no tensor."""
    if not isinstance(x, Tensor) or x.dtype not in (float32, bfloat16, float16):
        return x
    half = dict(setting).get(x._array.layout.device.target.backend)
    if half is None or x.dtype is (dtype or half):
        return x
    return dispatch.apply(Cast(dtype or half), x)


def lowered(*inputs: Any) -> tuple[Any, ...]:
    """The inputs of a function that autocast runs in its half type."""
    setting = mode.autocast
    return tuple(_cast(setting, x, None) for x in inputs) if setting else inputs


def raised(x: Tensor) -> Tensor:
    """An input that autocast takes as float32."""
    setting = mode.autocast
    return _cast(setting, x, float32) if setting else x
