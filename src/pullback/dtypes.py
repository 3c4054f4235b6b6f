"""Element types, and the rules that combine them."""

from __future__ import annotations

import functools
from collections.abc import Iterable
from enum import Enum, IntEnum
from typing import Any

import numpy as np

from pullback.errors import DTypeError

Number = bool | int | float


class Kind(IntEnum):
    """Categories of dtype, in the order in which they promote."""

    BOOL = 0
    INTEGER = 1
    FLOAT = 2


class DType(Enum):
    """The type of a tensor's elements, such as `pb.float32`.

    It has `itemsize` and `is_floating_point`, and `str` gives its name. That it is an enum is not
    part of the API, and `uint32` exists only inside kernels.
    """

    bool_ = ("bool", Kind.BOOL, 1)
    uint8 = ("uint8", Kind.INTEGER, 1)
    int32 = ("int32", Kind.INTEGER, 4)
    uint32 = ("uint32", Kind.INTEGER, 4)
    int64 = ("int64", Kind.INTEGER, 8)
    float16 = ("float16", Kind.FLOAT, 2)
    bfloat16 = ("bfloat16", Kind.FLOAT, 2)
    float32 = ("float32", Kind.FLOAT, 4)
    float64 = ("float64", Kind.FLOAT, 8)

    _kind: Kind
    itemsize: int
    is_floating_point: bool

    def __new__(cls, name: str, kind: Kind, itemsize: int) -> DType:
        member = object.__new__(cls)
        member._value_ = name
        member._kind = kind
        member.itemsize = itemsize
        member.is_floating_point = kind is Kind.FLOAT
        return member

    # Dtypes key the caches of every eager op, and Enum's own hash runs in Python.
    __hash__ = object.__hash__

    def __dir__(self) -> list[str]:
        return ["is_floating_point", "itemsize"]

    def __repr__(self) -> str:
        return f"pullback.{self.value}"

    def __str__(self) -> str:
        return str(self.value)


bool_ = DType.bool_
uint8 = DType.uint8
int32 = DType.int32
uint32 = DType.uint32
int64 = DType.int64
float16 = DType.float16
bfloat16 = DType.bfloat16
float32 = DType.float32
float64 = DType.float64

TENSOR_DTYPES = tuple(dtype for dtype in DType if dtype is not uint32)
_WIDENED = {float16: float32, bfloat16: float32, uint8: int32}


def kind_of(dtype: DType) -> Kind:
    return dtype._kind


def widened(dtype: DType) -> DType:
    """The type that arithmetic on `dtype` runs in: narrow types are only for storage."""
    return _WIDENED.get(dtype, dtype)


def arithmetic_dtype(dtype: DType) -> DType:
    """As `widened`, for ops that also take bools: they compute on those as 0 and 1."""
    return int32 if dtype is bool_ else widened(dtype)


@functools.cache
def promote(a: DType, b: DType) -> DType:
    """The smallest dtype that holds both, by PyTorch's rule."""
    if {a, b} == {float16, bfloat16}:
        return float32
    return max(a, b, key=lambda dtype: (dtype._kind, dtype.itemsize))


def promote_all(dtypes: Iterable[DType]) -> DType:
    return functools.reduce(promote, dtypes, bool_)


def default_dtype(number: Number) -> DType:
    """The dtype of a tensor made from a Python number."""
    if isinstance(number, bool):
        return bool_
    return int64 if isinstance(number, int) else float32


def integer_range(dtype: DType) -> tuple[int, int]:
    """The smallest and the largest value of an integer or boolean dtype."""
    if dtype is bool_:
        return 0, 1
    bits = 8 * dtype.itemsize
    if dtype in (uint8, uint32):
        return 0, 2**bits - 1
    return -(2 ** (bits - 1)), 2 ** (bits - 1) - 1


def check_dtype(dtype: object) -> DType:
    """Returns `dtype` if tensors can have it."""
    if not isinstance(dtype, DType) or dtype is uint32:
        choices = ", ".join(map(repr, TENSOR_DTYPES))
        raise DTypeError(f"dtype must be one of {choices}; got {dtype!r}")
    return dtype


def to_numpy(dtype: DType) -> np.dtype[Any]:
    if dtype is bfloat16:
        # It teaches NumPy the name, but is slow to import and most programs never need it.
        import ml_dtypes  # noqa: F401
    return np.dtype(str(dtype))


@functools.cache  # NumPy is slow to name a dtype.
def from_numpy(dtype: np.dtype[Any]) -> DType:
    for candidate in TENSOR_DTYPES:
        if candidate.value == dtype.name:
            return candidate
    choices = ", ".join(map(str, TENSOR_DTYPES))
    raise DTypeError(f"tensors hold {choices}, not {dtype.name}; pass dtype= to convert")
