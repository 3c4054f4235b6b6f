"""Elementwise functions of one tensor."""

from __future__ import annotations

import math

from pullback.autodiff import dispatch
from pullback.autodiff.fusing import fused
from pullback.dtypes import float32, float64, widened
from pullback.errors import DTypeError, OptionError
from pullback.functional.arguments import read_int
from pullback.functional.autocast import raised
from pullback.functional.inplace import result
from pullback.ops import unary as ops
from pullback.tensors.core import Tensor

__all__ = [
    "abs",
    "acos",
    "asin",
    "atan",
    "ceil",
    "cos",
    "cosh",
    "erf",
    "erfc",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "log",
    "log1p",
    "log2",
    "log10",
    "neg",
    "reciprocal",
    "relu",
    "round",
    "rsqrt",
    "sigmoid",
    "sign",
    "silu",
    "sin",
    "sinh",
    "sqrt",
    "square",
    "tan",
    "tanh",
    "trunc",
]  # fmt: skip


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


def erfc(input: Tensor) -> Tensor:
    """1 - erf(x), accurate where that is small."""
    return dispatch.apply(ops.Erfc(), input)


def floor(input: Tensor) -> Tensor:
    """Rounds down."""
    return dispatch.apply(ops.Floor(), input)


def ceil(input: Tensor) -> Tensor:
    """Rounds up."""
    return dispatch.apply(ops.Ceil(), input)


def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Rounds to the nearest number with so many `decimals`, and ties to the even one."""
    if decimals == 0:
        return dispatch.apply(ops.Round(), input)
    dispatch.check_tensor("round", input)
    if not input.dtype.is_floating_point:
        raise DTypeError(f"round: decimals are for floats; got {input.dtype}")
    if not -38 <= read_int("round", "decimals", decimals) <= 38:
        raise OptionError(f"round: decimals must be between -38 and 38; got {decimals}")
    x, scale = input.to(widened(input.dtype)), 10.0 ** max(decimals, -decimals)
    return (round(x * scale) / scale if decimals > 0 else round(x / scale) * scale).to(input.dtype)


def trunc(input: Tensor) -> Tensor:
    """Rounds towards zero."""
    return dispatch.apply(ops.Trunc(), input)


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """max(x, 0), with a gradient of 0 at 0."""
    return result("relu", input, dispatch.apply(ops.Relu(), input), inplace)


def sigmoid(input: Tensor) -> Tensor:
    """1 / (1 + exp(-x))."""
    return dispatch.apply(ops.Sigmoid(), input)


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """x · sigmoid(x), also called swish."""
    return result("silu", input, dispatch.apply(ops.Swish(), input), inplace)


def exp2(input: Tensor) -> Tensor:
    """2ˣ."""
    return dispatch.apply(ops.Exp2(), raised(input))


_SPACING = {float32: 2.0**-23, float64: 2.0**-52}


@fused
def _log_to_base(where: str, input: Tensor, base: float) -> Tensor:
    """A power of the base gives its exponent exactly, or `floor` of it could be one too few."""
    dispatch.check_tensor(where, input)
    input = raised(input)
    dtype = input.dtype if input.dtype.is_floating_point else float32
    x = input.to(widened(dtype))
    near = log(x) / math.log(base)
    whole = round(near.detach())
    error = whole - near.detach()
    # CUDA's powers can be off in the last place, and a subnormal one by much more. Next to 1,
    # the last place is the whole result.
    is_close = (base**whole - x.detach()).abs() <= x.detach() * _SPACING[x.dtype]
    is_power = is_close & (error.abs() < 1e-3) & (whole != 0)
    return (near + error.where(is_power, 0.0)).to(dtype)


def log2(input: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return _log_to_base("log2", input, 2.0)


def log10(input: Tensor) -> Tensor:
    """The logarithm to base 10."""
    return _log_to_base("log10", input, 10.0)
