"""Broadcasting arithmetic. Either side may be a Python number."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

from pullback.autodiff import dispatch
from pullback.autodiff.fusing import fused
from pullback.dtypes import (
    DType,
    Number,
    bool_,
    default_dtype,
    float32,
    integer_range,
    kind_of,
    widened,
)
from pullback.errors import OptionError
from pullback.functional.arguments import read_choice
from pullback.functional.autocast import raised
from pullback.functional.checking import divide, division
from pullback.graph import Op
from pullback.ops import arithmetic as ops
from pullback.ops import unary
from pullback.ops.elementwise import result_dtype
from pullback.tensors.core import Tensor

Operator = Callable[[Any, Any], Tensor]

__all__ = [
    "add", "addcdiv", "addcmul", "atan2", "clamp", "clip", "div", "floor_divide", "lerp", "maximum",
    "minimum", "mul", "pow", "remainder", "sub",
]  # fmt: skip

_ADD, _SUB, _MUL, _DIV = ops.Add(), ops.Sub(), ops.Mul(), ops.Div()
_FLOOR_DIVIDE = division("floor_divide", ops.FloorDiv())
_REMAINDER = division("remainder", ops.Remainder())
_ROUNDED = {"floor": division("div", ops.FloorDiv()), "trunc": division("div", ops.TruncDiv())}
_POWERS = {2: unary.Square(), 0.5: unary.Sqrt(), -0.5: unary.Rsqrt(), -1: unary.Reciprocal()}


def add(input: Tensor, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
    """input + alpha · other."""
    if alpha == 1:
        return dispatch.apply_elementwise(_ADD, input, other)
    return _with_alpha(_ADD, input, other, alpha)


def sub(input: Tensor, other: Tensor | Number, *, alpha: Number = 1) -> Tensor:
    """input - alpha · other."""
    if alpha == 1:
        return dispatch.apply_elementwise(_SUB, input, other)
    return _with_alpha(_SUB, input, other, alpha)


def _with_alpha(op: Op, input: Tensor, other: Tensor | Number, alpha: Number) -> Tensor:
    """`other` is promoted before it is scaled, or it could overflow its own dtype."""
    alpha = dispatch.as_factor(f"{op.name}: alpha", alpha)
    if not isinstance(other, Tensor):
        return dispatch.apply_elementwise(op, input, dispatch.as_factor(op.name, other) * alpha)
    dtype = _promoted(op.name, other, input)
    if isinstance(alpha, float) and not dtype.is_floating_point:
        dtype = float32
    return dispatch.apply_elementwise(op, input, other.to(widened(dtype)) * alpha).to(dtype)


def _promoted(where: str, x: Tensor, other: Tensor | Number) -> DType:
    """The dtype of `x + other`."""
    if isinstance(other, Tensor):
        return result_dtype((x, other))
    natural = default_dtype(dispatch.as_factor(where, other))
    return natural if kind_of(natural) > kind_of(x.dtype) else x.dtype


def mul(input: Tensor, other: Tensor | Number) -> Tensor:
    """input · other."""
    if issubclass(type(other), int | float) and _is_float_tensor(input):  # Not one that varies.
        return dispatch.apply(ops.Scale(float(other)), input)
    return dispatch.apply_elementwise(_MUL, input, other)


def div(input: Tensor, other: Tensor | Number, *, rounding_mode: str | None = None) -> Tensor:
    """input / other, in floats unless `rounding_mode` is "floor" or "trunc"."""
    if rounding_mode is None:
        return dispatch.apply_elementwise(_DIV, input, other)
    rounding = read_choice("div", "rounding_mode", rounding_mode, ("floor", "trunc"))
    return divide(_ROUNDED[rounding], input, other)


def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """input + value · tensor1 · tensor2."""
    return _add_combined("addcmul", input, tensor1, tensor2, value)


def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """input + value · tensor1 / tensor2."""
    return _add_combined("addcdiv", input, tensor1, tensor2, value)


def _add_combined(where: str, input: Tensor, a: Tensor, b: Tensor, value: Number) -> Tensor:
    """Half types are rounded once, at the end."""
    dispatch.check_tensor(where, input, a, b)
    dtype = result_dtype((input, a, b))
    if not (type(value) is int and value == 1 and dtype.is_floating_point):
        a = mul(a.to(widened(dtype)), value)  # Apart, or each new value would compile.
    return _combined(where, input, a, b, dtype)


@fused
def _combined(where: str, input: Tensor, a: Tensor, b: Tensor, dtype: DType) -> Tensor:
    combine = mul if where == "addcmul" else div
    if not dtype.is_floating_point:
        return add(input, combine(a, b))
    return add(input, combine(a.to(widened(dtype)), b)).to(dtype)


def floor_divide(input: Tensor, other: Tensor | Number) -> Tensor:
    """input // other. An integer over 0 raises."""
    return divide(_FLOOR_DIVIDE, input, other)


def remainder(input: Tensor, other: Tensor | Number) -> Tensor:
    """input % other, with the sign of `other`. An integer modulo 0 raises."""
    return divide(_REMAINDER, input, other)


def pow(input: Tensor, exponent: Tensor | Number) -> Tensor:
    """input ** exponent."""
    input = raised(input)
    if isinstance(exponent, int | float) and _is_float_tensor(input):
        if exponent in _POWERS:
            return dispatch.apply(_POWERS[exponent], input)
        if exponent in (3, 4):  # Far quicker than the general function.
            return _small_power(input, exponent)
    return dispatch.apply_elementwise(ops.Pow(), input, exponent)


@fused
def _small_power(input: Tensor, exponent: float) -> Tensor:
    x = input.to(widened(input.dtype))
    return (pow(x, 2) * x if exponent == 3 else pow(pow(x, 2), 2)).to(input.dtype)


def atan2(input: Tensor, other: Tensor | Number) -> Tensor:
    """The angle of the point whose y is `input` and whose x is `other`."""
    return dispatch.apply_elementwise(ops.Atan2(), input, other)


def maximum(input: Tensor, other: Tensor | Number) -> Tensor:
    """The larger of the two, or NaN if either is."""
    return dispatch.apply_elementwise(ops.Maximum(), input, other)


def minimum(input: Tensor, other: Tensor | Number) -> Tensor:
    """The smaller of the two, or NaN if either is."""
    return dispatch.apply_elementwise(ops.Minimum(), input, other)


def lerp(input: Tensor, end: Tensor, weight: Tensor | Number) -> Tensor:
    """input + weight · (end - input), measured from the nearer end so that both are exact."""
    dispatch.check_tensor("lerp", input, end)
    return dispatch.apply_elementwise(ops.Lerp(), input, end, weight)


def clamp(
    input: Tensor, min: Tensor | Number | None = None, max: Tensor | Number | None = None
) -> Tensor:
    """`input` held between `min` and `max`, one of which may be left out."""
    dispatch.check_tensor("clamp", input)
    if (given := max if min is None else min) is None:
        raise OptionError("clamp: give min, max or both")
    dtype = input.dtype if input.dtype.is_floating_point else _promoted("clamp", input, given)
    lowest, highest = (-math.inf, math.inf) if dtype.is_floating_point else integer_range(dtype)
    if dtype is bool_:  # 0 and 1 would promote it.
        lowest, highest = False, True
    bounds = (lowest if min is None else min), (highest if max is None else max)
    return dispatch.apply_elementwise(ops.Clamp(), input, *bounds)


clip = clamp


def clamp_min(input: Tensor, min: Tensor | Number) -> Tensor:
    """`input`, raised to `min` where it is below."""
    return clamp(input, min=min)


def clamp_max(input: Tensor, max: Tensor | Number) -> Tensor:
    """`input`, lowered to `max` where it is above."""
    return clamp(input, max=max)


def _is_float_tensor(x: object) -> bool:
    return isinstance(x, Tensor) and x._array.layout.dtype.is_floating_point


def reflected(function: Operator) -> Operator:
    """The operator for a tensor on the right."""
    return lambda tensor, other: function(other, tensor)
