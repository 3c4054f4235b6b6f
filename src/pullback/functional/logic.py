"""Comparisons, boolean and bitwise functions, and selection."""

from __future__ import annotations

import math
from typing import Any, overload

import numpy as np

from pullback.autodiff import dispatch
from pullback.autodiff.fusing import fused
from pullback.dtypes import Number, bfloat16, bool_, float32, promote, to_numpy, uint8
from pullback.errors import ShapeError
from pullback.functional import creation
from pullback.functional.arguments import read_element, read_flag, read_float, read_int
from pullback.ops import logic as ops
from pullback.tensors.core import Tensor

__all__ = [
    "allclose", "bitwise_and", "bitwise_not", "bitwise_or", "bitwise_xor", "eq", "equal", "ge",
    "gt", "isclose", "isfinite", "isinf", "isnan", "le", "logical_and", "logical_not", "logical_or",
    "logical_xor", "lt", "masked_fill", "nan_to_num", "ne", "tril", "triu", "where",
]  # fmt: skip


def eq(input: Tensor, other: Any) -> Tensor:
    """input == other."""
    return dispatch.apply_elementwise(ops.Equal(), input, _rounded(other, input))


def ne(input: Tensor, other: Any) -> Tensor:
    """input != other."""
    return dispatch.apply_elementwise(ops.NotEqual(), input, _rounded(other, input))


def lt(input: Tensor, other: Tensor | Number) -> Tensor:
    """input < other."""
    return dispatch.apply_elementwise(ops.Less(), input, _rounded(other, input))


def le(input: Tensor, other: Tensor | Number) -> Tensor:
    """input <= other."""
    return dispatch.apply_elementwise(ops.LessEqual(), input, _rounded(other, input))


def gt(input: Tensor, other: Tensor | Number) -> Tensor:
    """input > other."""
    return dispatch.apply_elementwise(ops.Less(), _rounded(other, input), input)


def ge(input: Tensor, other: Tensor | Number) -> Tensor:
    """input >= other."""
    return dispatch.apply_elementwise(ops.LessEqual(), _rounded(other, input), input)


def _rounded(other: Any, input: Tensor) -> Any:
    """A number as a half tensor would hold it, so that `full(shape, 0.1) == 0.1` is true."""
    dispatch.check_tensor("a comparison", input)
    if (
        isinstance(other, int | float | np.integer | np.floating)
        and input.dtype.is_floating_point
        and input.dtype.itemsize < 4
    ):
        with np.errstate(over="ignore"):
            return float(np.array(float(other)).astype(to_numpy(input.dtype)))
    return other


def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Whether |input - other| ≤ atol + rtol · |other|. An infinity is close only to itself."""
    dispatch.check_tensor("isclose", input, other)
    a, b = (x.to(promote(x.dtype, float32)) for x in (input, other))
    close = eq(input, other)
    if rtol or atol:  # Or else float32 would make large integers equal.
        gap = (a - b).abs()
        close = close | (isfinite(gap) & (gap <= b.abs() * rtol + atol))
    return close | (isnan(a) & isnan(b)) if read_flag("isclose", "equal_nan", equal_nan) else close


def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere."""
    return bool(isclose(input, other, rtol, atol, equal_nan).all())


def equal(input: Tensor, other: Tensor) -> bool:
    """Whether the two have one shape and the same elements."""
    dispatch.check_tensor("equal", input, other)
    return input.shape == other.shape and bool(eq(input, other).all())


def isnan(input: Tensor) -> Tensor:
    """Whether each element is NaN."""
    return dispatch.apply(ops.IsNan(), input)


def isfinite(input: Tensor) -> Tensor:
    """Whether each element is neither NaN nor infinite."""
    return dispatch.apply(ops.IsFinite(), input)


@fused
def isinf(input: Tensor) -> Tensor:
    """Whether each element is infinite."""
    return eq(isfinite(input), isnan(input))  # Both are false only for an infinity.


def bitwise_and(input: Tensor, other: Tensor | Number) -> Tensor:
    """input & other, for integers or bool."""
    return dispatch.apply_elementwise(ops.BitwiseAnd(), input, other)


def bitwise_or(input: Tensor, other: Tensor | Number) -> Tensor:
    """input | other, for integers or bool."""
    return dispatch.apply_elementwise(ops.BitwiseOr(), input, other)


def bitwise_xor(input: Tensor, other: Tensor | Number) -> Tensor:
    """input ^ other, for integers or bool."""
    return dispatch.apply_elementwise(ops.BitwiseXor(), input, other)


def bitwise_not(input: Tensor) -> Tensor:
    """~input, for integers or bool."""
    dispatch.check_tensor("bitwise_not", input)
    return bitwise_xor(input, {bool_: True, uint8: 0xFF}.get(input.dtype, -1))


def logical_and(input: Tensor, other: Tensor) -> Tensor:
    """Whether both are not zero."""
    return bitwise_and(_truth(input), _truth(other))


def logical_or(input: Tensor, other: Tensor) -> Tensor:
    """Whether either is not zero."""
    return bitwise_or(_truth(input), _truth(other))


def logical_xor(input: Tensor, other: Tensor) -> Tensor:
    """Whether just one of the two is not zero."""
    return bitwise_xor(_truth(input), _truth(other))


def logical_not(input: Tensor) -> Tensor:
    """Whether each element is zero."""
    dispatch.check_tensor("logical_not", input)
    return bitwise_not(input) if input.dtype is bool_ else eq(input, False)


def _truth(x: Tensor) -> Tensor:
    dispatch.check_tensor("a logical function", x)
    return x if x.dtype is bool_ else x.to(bool_)


@overload
def where(condition: Tensor) -> tuple[Tensor, ...]: ...
@overload
def where(condition: Tensor, input: Tensor | Number, other: Tensor | Number) -> Tensor: ...
def where(condition: Tensor, input: Any = None, other: Any = None) -> Any:
    """`input` where the bool `condition` holds, and `other` elsewhere; alone, its coordinates."""
    dispatch.check_tensor("where", condition)
    if input is None and other is None:
        return condition.nonzero(as_tuple=True)
    return dispatch.apply_elementwise(ops.Where(), condition, input, other)


def masked_fill(input: Tensor, mask: Tensor, value: Tensor | Number) -> Tensor:
    """`input` with `value` wherever `mask` holds."""
    dispatch.check_tensor("masked_fill", input)
    # Converted first: promoting the input to meet a float value would round its integers.
    if isinstance(value, Tensor):
        return where(mask, value.to(input.dtype), input)
    number = read_element("masked_fill", value, input.dtype)
    return where(mask, dispatch.scalar(number, input.dtype, input._array.layout.device), input)


def _diagonals(where: str, input: Tensor) -> Tensor:
    """The column less the row, for the last two axes."""
    dispatch.check_tensor(where, input)
    if input.ndim < 2:
        raise ShapeError(f"{where}: takes matrices; got shape {input.shape}")
    rows, columns = (creation.arange(size, device=input.device) for size in input.shape[-2:])
    return columns - rows.unsqueeze(1)


@fused
def tril(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with 0 above a diagonal, which counts upwards from the main one."""
    return where(_diagonals("tril", input) <= read_int("tril", "diagonal", diagonal), input, False)


@fused
def triu(input: Tensor, diagonal: int = 0) -> Tensor:
    """Each matrix with 0 below a diagonal, which counts upwards from the main one."""
    return where(_diagonals("triu", input) >= read_int("triu", "diagonal", diagonal), input, False)


@fused
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replaces NaN and the infinities, the latter by the dtype's finite limits unless given."""
    dispatch.check_tensor("nan_to_num", input)
    if not input.dtype.is_floating_point:
        return input.clone()
    largest = math.ldexp(255, 120) if input.dtype is bfloat16 else np.finfo(str(input.dtype)).max
    high = read_float("nan_to_num", "posinf", largest if posinf is None else posinf)
    low = read_float("nan_to_num", "neginf", -largest if neginf is None else neginf)
    finite = where(input == math.inf, high, where(isinf(input), low, input))
    return where(isnan(input), 0.0 if nan is None else nan, finite)
