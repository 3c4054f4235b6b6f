"""PyTorch's older constructors, which name a dtype and the CPU: `FloatTensor(data)` and its kin."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from pullback.autodiff import views
from pullback.dtypes import DType, bool_, float32, float64, int32, int64, uint8
from pullback.errors import DTypeError
from pullback.functional import creation
from pullback.functional.arguments import read_flag
from pullback.tensors.core import Tensor

__all__ = ["BoolTensor", "ByteTensor", "DoubleTensor", "FloatTensor", "IntTensor", "LongTensor"]


@dataclass(frozen=True)
class _Typed:
    """Makes a CPU tensor of one dtype: a copy of a list or an array, or zeros of these sizes."""

    dtype: DType

    def __call__(self, *given: Any) -> Tensor:
        if all(isinstance(size, int | np.integer) for size in given):
            return creation.zeros(given or 0, dtype=self.dtype)
        if len(given) > 1 or isinstance(given[0], float | tuple):
            # A shape is a plain tuple here, so nothing tells it from data.
            raise DTypeError(
                "Tensor: takes one list or array, or sizes; see pb.tensor and pb.zeros"
            )
        return creation.as_tensor(given[0], dtype=self.dtype, device="cpu")


BoolTensor, ByteTensor, IntTensor, LongTensor = map(_Typed, (bool_, uint8, int32, int64))
FloatTensor, DoubleTensor = _Typed(float32), _Typed(float64)


def initialise(input: Tensor, *given: Any) -> None:
    made = views.copy_of(FloatTensor(*given))
    input._array, input._edge, input._grad, input._link = made._array, made._edge, None, None


def type(input: Tensor, dtype: DType | _Typed, non_blocking: bool = False) -> Tensor:
    """Converts to a dtype; or given `FloatTensor` or the like, to that dtype on the CPU."""
    read_flag("type", "non_blocking", non_blocking)
    return input.to("cpu", dtype.dtype) if isinstance(dtype, _Typed) else input.to(dtype=dtype)
