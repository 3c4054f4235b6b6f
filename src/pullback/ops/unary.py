"""Elementwise functions of one input."""

import math

from pullback import lang
from pullback.lang import Value
from pullback.ops.elementwise import Smooth
from pullback.ops.logic import Where
from pullback.ops.rules import Emitter, Term

__all__ = [
    "Abs", "Acos", "Asin", "Atan", "Ceil", "Cos", "Cosh", "Erf", "Erfc", "Exp", "Exp2", "Expm1",
    "Floor", "Log", "Log1p", "Neg", "Reciprocal", "Relu", "Round", "Rsqrt", "Sigmoid", "Sign",
    "Sin", "Sinh", "Sqrt", "Square", "Swish", "Tan", "Tanh", "Trunc",
]  # fmt: skip


class Neg(Smooth, frozen=True):
    """-x."""

    takes_bool = False
    fuses_rules = False

    def formula(self, x: Value) -> Value:
        return -x

    def grad_x(self, e: Emitter, g: Term) -> Term:
        return -g


class Abs(Smooth, frozen=True):
    """|x|, whose derivative at 0 is 0."""

    def formula(self, x: Value) -> Value:
        return abs(x)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return g * e(Sign(), x)


class Square(Smooth, frozen=True):
    """x²."""

    def formula(self, x: Value) -> Value:
        return x * x

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return g * (x + x)


class Relu(Smooth, frozen=True):
    """max(x, 0), whose derivative at 0 is 0."""

    def formula(self, x: Value) -> Value:
        return lang.maximum(0, x)

    def grad_x(self, e: Emitter, g: Term, out: Term) -> Term:
        return e(Where(), out <= 0.0, 0.0, g)


# Steps, whose derivative is zero.


class Sign(Smooth, frozen=True):
    """-1, 0 or 1. NaN gives 0."""

    def formula(self, x: Value) -> Value:
        return (x > 0).to(x.dtype) - (x < 0).to(x.dtype)


class Floor(Smooth, frozen=True):
    """Rounds down."""

    def formula(self, x: Value) -> Value:
        return lang.floor(x) if x.dtype.is_floating_point else x


class Ceil(Smooth, frozen=True):
    """Rounds up."""

    def formula(self, x: Value) -> Value:
        return lang.ceil(x) if x.dtype.is_floating_point else x


class Trunc(Smooth, frozen=True):
    """Rounds towards zero."""

    def formula(self, x: Value) -> Value:
        return lang.trunc(x) if x.dtype.is_floating_point else x


class Round(Smooth, frozen=True):
    """Rounds to the nearest integer, and ties to the even one."""

    def formula(self, x: Value) -> Value:
        return lang.rint(x) if x.dtype.is_floating_point else x


# Functions whose result is a float whatever their input.


class _Real(Smooth, frozen=True):
    always_float = True


class Reciprocal(_Real, frozen=True):
    """1 / x."""

    def formula(self, x: Value) -> Value:
        return 1.0 / x

    def grad_x(self, e: Emitter, g: Term, out: Term) -> Term:
        return -g * out * out


class Sqrt(_Real, frozen=True):
    """√x."""

    def formula(self, x: Value) -> Value:
        return lang.sqrt(x)

    def grad_x(self, e: Emitter, g: Term, out: Term) -> Term:
        return g / (out + out)


class Rsqrt(_Real, frozen=True):
    """1 / √x."""

    def formula(self, x: Value) -> Value:
        return 1.0 / lang.sqrt(x)

    def grad_x(self, e: Emitter, g: Term, out: Term) -> Term:
        return g * -0.5 * out * out * out


class Exp(_Real, frozen=True):
    """e to the power `x`."""

    def formula(self, x: Value) -> Value:
        return lang.exp(x)

    def grad_x(self, e: Emitter, g: Term, out: Term) -> Term:
        return g * out


class Exp2(_Real, frozen=True):
    """2 to the power `x`."""

    def formula(self, x: Value) -> Value:
        return lang.exp2(x)

    def grad_x(self, e: Emitter, g: Term, out: Term) -> Term:
        return g * out * math.log(2)


class Expm1(_Real, frozen=True):
    """exp(x) - 1, precise near 0."""

    def formula(self, x: Value) -> Value:
        return lang.expm1(x)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return g * e(Exp(), x)


class Log(_Real, frozen=True):
    """The natural logarithm."""

    def formula(self, x: Value) -> Value:
        return lang.log(x)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return g / x


class Log1p(_Real, frozen=True):
    """log(1 + x), precise near 0."""

    def formula(self, x: Value) -> Value:
        return lang.log1p(x)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return g / (x + 1.0)


class Sin(_Real, frozen=True):
    """The sine, of radians."""

    def formula(self, x: Value) -> Value:
        return lang.sin(x)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return g * e(Cos(), x)


class Cos(_Real, frozen=True):
    """The cosine, of radians."""

    def formula(self, x: Value) -> Value:
        return lang.cos(x)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return -g * e(Sin(), x)


class Tan(_Real, frozen=True):
    """The tangent, of radians."""

    def formula(self, x: Value) -> Value:
        return lang.sin(x) / lang.cos(x)

    def grad_x(self, e: Emitter, g: Term, out: Term) -> Term:
        return g * (out * out + 1.0)


class Asin(_Real, frozen=True):
    """The inverse sine."""

    def formula(self, x: Value) -> Value:
        return lang.asin(x)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return g * e(Rsqrt(), (1.0 - x) * (1.0 + x))


class Acos(_Real, frozen=True):
    """The inverse cosine."""

    def formula(self, x: Value) -> Value:
        return lang.acos(x)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return -g * e(Rsqrt(), (1.0 - x) * (1.0 + x))


class Atan(_Real, frozen=True):
    """The inverse tangent."""

    def formula(self, x: Value) -> Value:
        return lang.atan(x)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return g / (x * x + 1.0)


class Sinh(_Real, frozen=True):
    """The hyperbolic sine."""

    def formula(self, x: Value) -> Value:
        return lang.sinh(x)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return g * e(Cosh(), x)


class Cosh(_Real, frozen=True):
    """The hyperbolic cosine."""

    def formula(self, x: Value) -> Value:
        return lang.cosh(x)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return g * e(Sinh(), x)


class Tanh(_Real, frozen=True):
    """The hyperbolic tangent."""

    def formula(self, x: Value) -> Value:
        return lang.tanh(x)

    def grad_x(self, e: Emitter, g: Term, out: Term) -> Term:
        return g * (1.0 - out * out)


class Erf(_Real, frozen=True):
    """The error function."""

    def formula(self, x: Value) -> Value:
        return lang.erf(x)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return g * (2 / math.sqrt(math.pi)) * e(Exp(), -x * x)


class Erfc(_Real, frozen=True):
    """1 - erf(x), precise where that is small."""

    def formula(self, x: Value) -> Value:
        return lang.erfc(x)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return -Erf().grad_x(e, g, x)


class Sigmoid(_Real, frozen=True):
    """1 / (1 + exp(-x))."""

    def formula(self, x: Value) -> Value:
        return 1.0 / (1.0 + lang.exp(-x))

    def grad_x(self, e: Emitter, g: Term, out: Term) -> Term:
        return g * out * (1.0 - out)


class Swish(_Real, frozen=True):
    """x · sigmoid(x), also called SiLU."""

    def formula(self, x: Value) -> Value:
        return x * Sigmoid().formula(x)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        gate = e(Sigmoid(), x)
        return g * gate * (1.0 + x * (1.0 - gate))
