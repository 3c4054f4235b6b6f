"""Ops that make a tensor from their options."""

from typing import Literal

from pullback.dtypes import DType, Number, check_dtype, int64, integer_range
from pullback.graph import NumericOp, Op, Shape, TensorType, Typed

__all__ = ["Full", "Ramp", "Random"]


def check_fits(op: Op, dtype: DType, *numbers: Number) -> None:
    if not check_dtype(dtype).is_floating_point:
        low, high = integer_range(dtype)
        for number in numbers:
            fits = isinstance(number, int) and low <= number <= high
            op.require_option(fits, f"{number} is not a value of {dtype}")


class Full(NumericOp, frozen=True, eq=False):
    """`value` at each element of `shape`."""

    shape: Shape
    value: Number
    dtype: DType

    input_names = ()

    def infer(self) -> TensorType:
        check_fits(self, self.dtype, self.value)
        return TensorType(self.shape, self.dtype)


class Ramp(NumericOp, frozen=True, eq=False):
    """`size` evenly spaced values, which meet `first` and `last` exactly."""

    size: int
    first: int | float
    last: int | float
    dtype: DType

    input_names = ()

    def infer(self) -> TensorType:
        check_fits(self, self.dtype, self.first, self.last)
        if not self.dtype.is_floating_point:
            is_whole = (self.last - self.first) % max(self.size - 1, 1) == 0
            self.require_option(is_whole, f"the steps of {self.dtype} values must be whole")
        return TensorType((self.size,), self.dtype)


class Random(Op, frozen=True):
    """Numbers that depend only on the int64 `key` and on each one's row-major position.

    "uniform" is in [0, 1), "normal" is standard, and "bits" gives integers from 0 below 2**63.
    "order" makes each row a permutation of its positions, which is good only for long rows.
    """

    shape: Shape
    distribution: Literal["uniform", "normal", "bits", "order"]
    dtype: DType

    input_names = ("key",)

    def infer(self, key: Typed) -> TensorType:
        self.require_dtype((key.shape, key.dtype) == ((), int64), "the key must be one int64")
        if self.distribution == "order":
            fits = bool(self.shape) and self.shape[-1] < 2**31
            self.require_shape(fits, f"orders rows of fewer than 2**31 elements; got {self.shape}")
        if self.distribution in ("bits", "order"):
            self.require_dtype(self.dtype is int64, f"random bits are int64; got {self.dtype}")
        else:
            is_float = self.dtype.is_floating_point
            self.require_dtype(is_float, f"{self.distribution} values are floats; got {self.dtype}")
        return TensorType(self.shape, self.dtype)
