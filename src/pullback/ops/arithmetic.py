"""Elementwise arithmetic on several inputs."""

import math

from pullback import lang
from pullback.dtypes import float64
from pullback.graph import NumericOp, TensorType, Typed
from pullback.lang import Value
from pullback.ops.batching import (
    on_last_axes,
)
from pullback.ops.elementwise import Smooth
from pullback.ops.logic import Equal, IsNan, Where
from pullback.ops.rules import Emitter, Linear, Term
from pullback.ops.unary import Abs, Log

__all__ = [
    "Add", "Atan2", "Clamp", "Div", "FloorDiv", "Lerp", "Maximum", "Minimum", "Mul", "Pow",
    "Remainder", "Scale", "Sub", "TruncDiv", "Weigh",
]  # fmt: skip


class _Binary(Smooth, frozen=True):
    input_names = ("a", "b")


class Add(_Binary, frozen=True):
    """a + b, which for bool is their or."""

    fuses_rules = False

    def formula(self, a: Value, b: Value) -> Value:
        return a + b

    def grad_a(self, e: Emitter, g: Term) -> Term:
        return g

    grad_b = grad_a


class Sub(_Binary, frozen=True):
    """a - b."""

    takes_bool = False
    fuses_rules = False

    def formula(self, a: Value, b: Value) -> Value:
        return a - b

    def grad_a(self, e: Emitter, g: Term) -> Term:
        return g

    def grad_b(self, e: Emitter, g: Term) -> Term:
        return -g


class Mul(_Binary, frozen=True):
    """a · b, which for bool is their and."""

    fuses_rules = False

    def formula(self, a: Value, b: Value) -> Value:
        return a * b

    def grad_a(self, e: Emitter, g: Term, b: Term) -> Term:
        return e(self, g, b)

    def grad_b(self, e: Emitter, g: Term, a: Term) -> Term:
        return e(self, g, a)


class Weigh(Smooth, frozen=True):
    """x · weight, but 0 where the weight is 0, even if `x` is infinite or NaN."""

    input_names = ("x", "weight")
    always_float = True
    fuses_rules = False

    def formula(self, x: Value, weight: Value) -> Value:
        return lang.where(weight == 0.0, 0.0, x * weight)

    def grad_x(self, e: Emitter, g: Term, weight: Term) -> Term:
        return e(self, g, weight)

    def grad_weight(self, e: Emitter, g: Term, x: Term) -> Term:
        return e(self, x, g)


class Scale(NumericOp, Linear, frozen=True, eq=False):
    """Multiplies floats by a constant."""

    factor: float

    batched = on_last_axes

    def infer(self, x: Typed) -> TensorType:
        self.require_float(x.dtype)
        return TensorType(x.shape, x.dtype)

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return e(self, grad)


class Div(_Binary, frozen=True):
    """a / b, in floats."""

    always_float = True

    def formula(self, a: Value, b: Value) -> Value:
        return a / b

    def grad_a(self, e: Emitter, g: Term, b: Term) -> Term:
        return g / b

    def grad_b(self, e: Emitter, g: Term, b: Term, out: Term) -> Term:
        return -g * (out / b)


def _truncated_division(a: Value, b: Value) -> tuple[Value, Value]:
    """The quotient rounded towards zero, and what remains. An integer over 0 gives 0 for both."""
    if a.dtype.is_floating_point:
        rest = lang.fmod(a, b)
        return lang.where(b == 0, a / b, lang.rint((a - rest) / b)), rest
    # A CPU traps on a divisor of 0, and on -1 under the lowest integer.
    traps = (b == 0) | (b == -1)
    quotient = lang.where(traps, a * b, _quotient(a, lang.where(traps, 1, b)))
    return quotient, lang.where(traps, 0, a - quotient * b)


def _quotient(a: Value, b: Value) -> Value:
    """Of integers. A CPU divides those one at a time, but float64 in vectors."""
    if lang.current_builder.get().target.is_gpu or max(a.lanes, b.lanes) == 1:
        return a / b
    if a.dtype.itemsize < 8:
        return (a.to(float64) / b.to(float64)).to(a.dtype)
    # Each estimate falls a little short, so what is left keeps its sign and is soon below 2 b.
    short = (1 - 2.0**-50) / b.to(float64)
    quotient = (a.to(float64) * short).to(a.dtype)
    quotient += ((a - quotient * b).to(float64) * short).to(a.dtype)
    rest, size = (lang.minimum(x, -x) for x in (a - quotient * b, b))
    return quotient + lang.where(rest > size, 0, lang.where((a ^ b) < 0, -1, 1).to(a.dtype))


def _floored_division(a: Value, b: Value) -> tuple[Value, Value]:
    quotient, rest = _truncated_division(a, b)
    overshot = ((rest < 0) & (b > 0)) | ((rest > 0) & (b < 0))
    return lang.where(overshot, quotient - 1, quotient), lang.where(overshot, rest + b, rest)


class TruncDiv(_Binary, frozen=True):
    """a / b, rounded towards zero. An integer over 0 gives 0."""

    takes_bool = False

    def formula(self, a: Value, b: Value) -> Value:
        return lang.trunc(a / b) if a.dtype.is_floating_point else _truncated_division(a, b)[0]


class FloorDiv(_Binary, frozen=True):
    """a / b, rounded down. An integer over 0 gives 0."""

    takes_bool = False

    def formula(self, a: Value, b: Value) -> Value:
        return _floored_division(a, b)[0]


class Remainder(_Binary, frozen=True):
    """What `FloorDiv` leaves over. It has the sign of `b`, as in Python."""

    takes_bool = False

    def formula(self, a: Value, b: Value) -> Value:
        return _floored_division(a, b)[1]

    def grad_a(self, e: Emitter, g: Term) -> Term:
        return g

    def grad_b(self, e: Emitter, g: Term, a: Term, b: Term) -> Term:
        return -g * e(FloorDiv(), a, b)


class Pow(_Binary, frozen=True):
    """`a` to the power `b`."""

    takes_bool = False

    def formula(self, a: Value, b: Value) -> Value:
        if a.dtype.is_floating_point:
            return lang.power(a, b)
        k = lang.current_builder.get()
        lanes = max(a.lanes, b.lanes)
        power, square = k.variable(1, a.dtype, lanes), k.variable(a, lanes=lanes)
        for bit in k.range(8 * a.dtype.itemsize):
            is_set = ((b >> bit.to(b.dtype)) & 1) == 1
            power.value *= lang.where(is_set, square.value, 1)
            square.value *= square.value
        return lang.where((b < 0) & (abs(a) != 1), 0, power.value)

    def grad_a(self, e: Emitter, g: Term, a: Term, b: Term) -> Term:
        # At a = b = 0 the slope is 0 · ∞. Raising to 1 instead makes it 0, at every order.
        flat = e(Equal(), a, 0.0) & e(Equal(), b, 0.0)
        a = e(Where(), e(IsNan(), a) & e(Equal(), b, 0.0), 1.0, a)  # Even NaN ** 0 is 1.
        return g * b * e(Pow(), a, e(Where(), flat, 1.0, b - 1.0))

    def grad_b(self, e: Emitter, g: Term, a: Term, b: Term, out: Term) -> Term:
        flat = e(Equal(), a, 0.0) & (b >= 0.0)
        return g * out * e(Log(), e(Where(), flat, 1.0, a))


class Atan2(_Binary, frozen=True):
    """The angle of the point (b, a), from -π to π."""

    always_float = True

    def formula(self, a: Value, b: Value) -> Value:
        return lang.atan2(a, b)

    def grad_a(self, e: Emitter, g: Term, a: Term, b: Term) -> Term:
        return g * _over_squared_radius(e, b, a)

    def grad_b(self, e: Emitter, g: Term, a: Term, b: Term) -> Term:
        return -g * _over_squared_radius(e, a, b)


def _over_squared_radius(e: Emitter, a: Term, b: Term) -> Term:
    """a / (a² + b²), and 0 at the origin and at infinity.

    It is found in units of the larger, in which no square leaves the range.
    """
    larger = e(Maximum(), e(Abs(), a), e(Abs(), b))
    is_flat = e(Equal(), larger, 0.0) | e(Equal(), larger, math.inf)
    unit = e(Where(), is_flat, 1.0, larger)
    a, b = e(Where(), is_flat, 0.0, a) / unit, e(Where(), is_flat, 1.0, b) / unit
    return a / (a * a + b * b) / unit


class Lerp(Smooth, frozen=True):
    """start + weight · (end - start), measured from the nearer end so that both are exact."""

    input_names = ("start", "end", "weight")
    always_float = True

    def formula(self, start: Value, end: Value, weight: Value) -> Value:
        span, is_far = end - start, weight >= 0.5
        near = lang.where(is_far, end, start) + span * lang.where(is_far, weight - 1.0, weight)
        return lang.where(lang.isfinite(span), near, start * (1.0 - weight) + end * weight)

    def grad_start(self, e: Emitter, g: Term, weight: Term) -> Term:
        return g * (1.0 - weight)

    def grad_end(self, e: Emitter, g: Term, weight: Term) -> Term:
        return g * weight

    def grad_weight(self, e: Emitter, g: Term, start: Term, end: Term) -> Term:
        return g * (end - start)


def _share(e: Emitter, g: Term, loses: Term, a: Term, b: Term) -> Term:
    """The gradient of one side of a maximum or minimum. A tie gives each side half."""
    return e(Where(), loses, 0.0, e(Where(), e(Equal(), a, b), g * 0.5, g))


class Maximum(_Binary, frozen=True):
    """The larger of `a` and `b`. NaN wins, and a tie shares the derivative."""

    def formula(self, a: Value, b: Value) -> Value:
        return lang.where(lang.isnan(a), a, lang.maximum(a, b))

    def grad_a(self, e: Emitter, g: Term, a: Term, b: Term) -> Term:
        return _share(e, g, a < b, a, b)

    def grad_b(self, e: Emitter, g: Term, a: Term, b: Term) -> Term:
        return _share(e, g, b < a, a, b)


class Minimum(_Binary, frozen=True):
    """The smaller of `a` and `b`. NaN wins, and a tie shares the derivative."""

    def formula(self, a: Value, b: Value) -> Value:
        return lang.where(lang.isnan(a), a, lang.minimum(a, b))

    def grad_a(self, e: Emitter, g: Term, a: Term, b: Term) -> Term:
        return _share(e, g, a > b, a, b)

    def grad_b(self, e: Emitter, g: Term, a: Term, b: Term) -> Term:
        return _share(e, g, b > a, a, b)


class Clamp(Smooth, frozen=True):
    """`x` held between `low` and `high`. On a bound, the whole gradient goes to `x`."""

    input_names = ("x", "low", "high")

    def formula(self, x: Value, low: Value, high: Value) -> Value:
        return Minimum().formula(Maximum().formula(x, low), high)

    def grad_x(self, e: Emitter, g: Term, x: Term, low: Term, high: Term) -> Term:
        return e(Where(), (x >= low) & (x <= high), g, 0.0)

    def grad_low(self, e: Emitter, g: Term, x: Term, low: Term, high: Term) -> Term:
        return e(Where(), (x < low) & (low <= high), g, 0.0)

    def grad_high(self, e: Emitter, g: Term, x: Term, low: Term, high: Term) -> Term:
        return e(Where(), (x > high) | (low > high), g, 0.0)
