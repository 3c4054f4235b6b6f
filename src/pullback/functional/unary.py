"""Elementwise functions of one tensor."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from pullback.autodiff import dispatch
from pullback.functional.autocast import raised
from pullback.ops import unary as ops

if TYPE_CHECKING:
    from pullback.tensors.core import Tensor


def neg(input: Tensor) -> Tensor:
    """-x."""
    return dispatch.apply(ops.Neg(), input)


def abs(input: Tensor) -> Tensor:
    """|x|, with a gradient of 0 at 0."""
    return dispatch.apply(ops.Abs(), input)


def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1; 0 for NaN."""
    return dispatch.apply(ops.Sign(), input)


def square(input: Tensor) -> Tensor:
    """x²."""
    return dispatch.apply(ops.Square(), raised(input))


def sqrt(input: Tensor) -> Tensor:
    """√x."""
    return dispatch.apply(ops.Sqrt(), input)


def rsqrt(input: Tensor) -> Tensor:
    """1 / √x."""
    return dispatch.apply(ops.Rsqrt(), raised(input))


def reciprocal(input: Tensor) -> Tensor:
    """1 / x."""
    return dispatch.apply(ops.Reciprocal(), raised(input))


def exp(input: Tensor) -> Tensor:
    """eˣ."""
    return dispatch.apply(ops.Exp(), raised(input))


def expm1(input: Tensor) -> Tensor:
    """eˣ - 1, accurate near 0."""
    return dispatch.apply(ops.Expm1(), raised(input))


def log(input: Tensor) -> Tensor:
    """The natural logarithm."""
    return dispatch.apply(ops.Log(), raised(input))


def log1p(input: Tensor) -> Tensor:
    """log(1 + x), accurate near 0."""
    return dispatch.apply(ops.Log1p(), raised(input))


def sin(input: Tensor) -> Tensor:
    """The sine of radians."""
    return dispatch.apply(ops.Sin(), input)


def cos(input: Tensor) -> Tensor:
    """The cosine of radians."""
    return dispatch.apply(ops.Cos(), input)


def tan(input: Tensor) -> Tensor:
    """The tangent of radians."""
    return dispatch.apply(ops.Tan(), input)


def asin(input: Tensor) -> Tensor:
    """The inverse sine."""
    return dispatch.apply(ops.Asin(), input)


def acos(input: Tensor) -> Tensor:
    """The inverse cosine."""
    return dispatch.apply(ops.Acos(), input)


def atan(input: Tensor) -> Tensor:
    """The inverse tangent."""
    return dispatch.apply(ops.Atan(), input)


def sinh(input: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return dispatch.apply(ops.Sinh(), input)


def cosh(input: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return dispatch.apply(ops.Cosh(), input)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return dispatch.apply(ops.Tanh(), input)


def erf(input: Tensor) -> Tensor:
    """The error function."""
    return dispatch.apply(ops.Erf(), input)


def floor(input: Tensor) -> Tensor:
    """Rounds down."""
    return dispatch.apply(ops.Floor(), input)


def ceil(input: Tensor) -> Tensor:
    """Rounds up."""
    return dispatch.apply(ops.Ceil(), input)


def round(input: Tensor) -> Tensor:
    """Rounds to the nearest integer, and ties to the even one."""
    return dispatch.apply(ops.Round(), input)


def trunc(input: Tensor) -> Tensor:
    """Rounds towards zero."""
    return dispatch.apply(ops.Trunc(), input)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0), with a gradient of 0 at 0. Tensors are values, so `inplace` changes nothing."""
    return dispatch.apply(ops.Relu(), input)


def sigmoid(input: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return dispatch.apply(ops.Sigmoid(), input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x · sigmoid(x), also called swish. Tensors are values, so `inplace` changes nothing."""
    return dispatch.apply(ops.Swish(), input)


def exp2(input: Tensor) -> Tensor:
    """2ˣ."""
    dispatch.check_tensor("exp2", input)
    return 2.0**input


def log2(input: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return log(input) / math.log(2)


def log10(input: Tensor) -> Tensor:
    """The logarithm to base 10."""
    return log(input) / math.log(10)
