"""Activation functions beyond those in `unary`. An option specialises the kernel."""

import math

from pullback import lang
from pullback.graph import NumericOp, TensorType, Typed
from pullback.lang import Value
from pullback.ops.elementwise import Smooth
from pullback.ops.logic import Where
from pullback.ops.rules import Emitter, Term
from pullback.ops.unary import Erfc, Exp, Sigmoid, Tanh

__all__ = [
    "Elu", "Gelu", "GeluTanh", "Hardsigmoid", "Hardswish", "Hardtanh", "LeakyRelu", "Mish", "Prelu",
    "Softplus",
]  # fmt: skip


_FAR = 1e3
"""Beyond this, each gate is 0 or 1 and level even in float64."""


def _gated(x: Value, gate: Value) -> Value:
    """x · gate. A gate that is shut gives 0 even for -inf, as a mask leaves it."""
    return lang.maximum(-_FAR, x) * gate


def _near(e: Emitter, x: Term) -> Term:
    """`x` for a gate's derivative, in which a far value would make 0 · inf."""
    return e(Hardtanh(-_FAR, _FAR), x)


class _Activation(Smooth, frozen=True):
    always_float = True


class LeakyRelu(NumericOp, _Activation, frozen=True, eq=False):
    """`x` above 0, and x · slope elsewhere, for a slope of at least 0."""

    slope: float

    def infer(self, *inputs: Typed) -> tuple[TensorType, ...]:
        self.require_option(self.slope >= 0, f"the slope must be at least 0; got {self.slope}")
        return super().infer(*inputs)

    def formula(self, x: Value) -> Value:
        return lang.where(x > 0, x, x * self.slope)

    def grad_x(self, e: Emitter, g: Term, out: Term) -> Term:
        # The slope keeps signs, so this can read the result, which the next layer saves anyway.
        return e(Where(), out > 0.0, g, g * self.slope)


class Prelu(_Activation, frozen=True):
    """`x` above 0, and x · slope elsewhere."""

    input_names = ("x", "slope")

    def formula(self, x: Value, slope: Value) -> Value:
        return lang.where(x > 0, x, x * slope)

    def grad_x(self, e: Emitter, g: Term, x: Term, slope: Term) -> Term:
        return e(Where(), x > 0.0, g, g * slope)

    def grad_slope(self, e: Emitter, g: Term, x: Term) -> Term:
        return e(Where(), x > 0.0, 0.0, g * x)


class Elu(NumericOp, _Activation, frozen=True, eq=False):
    """scale · x above 0, and scale · alpha · (exp(x · input_scale) - 1) below: ELU, SELU, CELU."""

    alpha: float
    scale: float = 1.0
    input_scale: float = 1.0

    def formula(self, x: Value) -> Value:
        return lang.where(x > 0, x, lang.expm1(x * self.input_scale) * self.alpha) * self.scale

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        # The branch that is not taken must stay finite, or its zero gradient would become NaN.
        below = e(Exp(), e(Where(), x > 0.0, 0.0, x * self.input_scale))
        return g * self.scale * e(Where(), x > 0.0, 1.0, below * (self.alpha * self.input_scale))


class Gelu(_Activation, frozen=True):
    """`x` times the standard normal distribution function at `x`."""

    def formula(self, x: Value) -> Value:
        return _gated(x, 0.5 * lang.erfc(x * -math.sqrt(0.5)))

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        x = _near(e, x)
        density = e(Exp(), x * x * -0.5) * (1 / math.sqrt(2 * math.pi))
        return g * (0.5 * e(Erfc(), x * -math.sqrt(0.5)) + x * density)


_GELU_LINEAR = 2 * math.sqrt(2 / math.pi)
_GELU_CUBIC = 0.044715 * _GELU_LINEAR


class GeluTanh(_Activation, frozen=True):
    """GELU's approximation by tanh, written with the equal sigmoid so that nothing cancels."""

    def formula(self, x: Value) -> Value:
        return _gated(x, Sigmoid().formula(x * (_GELU_LINEAR + _GELU_CUBIC * x * x)))

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        x = _near(e, x)
        gate = e(Sigmoid(), x * (_GELU_LINEAR + _GELU_CUBIC * x * x))
        return g * (gate + gate * (1.0 - gate) * x * (_GELU_LINEAR + 3 * _GELU_CUBIC * x * x))


class Softplus(NumericOp, _Activation, frozen=True, eq=False):
    """log(1 + exp(beta · x)) / beta, or `x` itself where beta · x is past `threshold`."""

    beta: float = 1.0
    threshold: float = math.inf

    def formula(self, x: Value) -> Value:
        z = x * self.beta
        smooth = lang.maximum(0, z) + lang.log1p(lang.exp(-abs(z)))
        return lang.where(z > self.threshold, x, smooth / self.beta)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return e(Where(), x * self.beta > self.threshold, g, g * e(Sigmoid(), x * self.beta))


class Mish(_Activation, frozen=True):
    """x · tanh(softplus(x))."""

    def formula(self, x: Value) -> Value:
        return _gated(x, lang.tanh(Softplus().formula(x)))

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        x = _near(e, x)
        gate = e(Tanh(), e(Softplus(), x))
        return g * (gate + x * e(Sigmoid(), x) * (1.0 - gate * gate))


class Hardtanh(NumericOp, _Activation, frozen=True, eq=False):
    """`x` held between `low` and `high`. Unlike `Clamp`, it has a gradient of 0 on its bounds."""

    low: float
    high: float

    def formula(self, x: Value) -> Value:
        return lang.clamp(x, self.low, self.high)

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return e(Where(), (x <= self.low) | (x >= self.high), 0.0, g)


class Hardsigmoid(_Activation, frozen=True):
    """(x + 3) / 6, held between 0 and 1."""

    def formula(self, x: Value) -> Value:
        return lang.clamp(x + 3.0, 0.0, 6.0) / 6.0

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return e(Where(), (x > -3.0) & (x < 3.0), g / 6.0, 0.0)


class Hardswish(_Activation, frozen=True):
    """x · hardsigmoid(x)."""

    def formula(self, x: Value) -> Value:
        return _gated(x, Hardsigmoid().formula(x))

    def grad_x(self, e: Emitter, g: Term, x: Term) -> Term:
        return e(Where(), x <= -3.0, 0.0, e(Where(), x < 3.0, g * (x / 3.0 + 0.5), g))
