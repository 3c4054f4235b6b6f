"""exp, log and their kin.

A CPU's math library takes one lane at a time, and WGSL's is loose about accuracy. So the common
float32 functions are series here, good to a few units in the last place. CUDA and float64 use
the platform's own.
"""

import functools
import math
from collections.abc import Callable, Sequence

from pullback.dtypes import float32, float64, int32, int64
from pullback.lang.functions import (
    any_lane,
    clamp,
    fma,
    isfinite,
    isinf,
    isnan,
    maximum,
    minimum,
    opaque,
    rint,
    sqrt,
    trunc,
    where,
)
from pullback.lang.instructions import Opcode
from pullback.lang.value import Term, Value, constant, current_builder, pure, unify

Function = Callable[[Value], Value]


def call(name: str, *terms: Term) -> Value:
    """The platform's own version of a function of C's math.h."""
    args = unify(*terms)
    return pure(Opcode.CALL, args[0].dtype, args[0].lanes, args, name)


def _is_native(x: Value) -> bool:
    return x.dtype is not float32 or current_builder.get().target.has_fast_math_library


def _unless_native(series: Function) -> Function:
    @functools.wraps(series)
    def function(x: Value) -> Value:
        if _is_native(x):
            return call(series.__name__, x)
        return where(isnan(x), x, series(x))

    return function


def polynomial(x: Value, coefficients: Sequence[float]) -> Value:
    """The polynomial with these coefficients, the constant term first."""
    result = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = fma(result, x, coefficient)
    return result


def _subtract_multiple(x: Value, count: Value, period: float, parts: int) -> Value:
    """x - count * period, with the period in short parts so that their products are exact."""
    for part in range(parts):
        mantissa, exponent = math.frexp(period)
        head = period if part == parts - 1 else math.ldexp(round(mantissa * 2**11), exponent - 11)
        x = fma(count, -head, x)
        period -= head
    return x


def _power_of_two(exponent: Value) -> Value:
    return ((exponent + 127) << 23).bitcast(float32)


def _split_exp(x: Value) -> tuple[Value, Value]:
    """n and p such that exp(x) = 2**n * (1 + p)."""
    count = rint(x * (1 / math.log(2)))
    rest = _subtract_multiple(x, count, math.log(2), parts=2)
    tail = polynomial(rest, [1 / math.factorial(n) for n in range(2, 8)])
    return count.to(int32), fma(rest * rest, tail, rest)


@_unless_native
def exp(x: Value) -> Value:
    count, fraction = _split_exp(clamp(x, -104.0, 89.0))
    # In two steps, since 2**n alone may leave the range that the result is in.
    half = count >> 1
    return (fraction + 1.0) * _power_of_two(half) * _power_of_two(count - half)


def exp_of_negative(x: Value) -> Value:
    """`exp` where x <= 0 or is NaN, in half the instructions on a CPU."""
    if x.dtype is not float32 or current_builder.get().target.is_gpu:
        return exp(x)
    # Adding this rounds to a whole number, and leaves it in the low bits as an exponent plus 32.
    rounder = 1.5 * 2**23 + 127 + 32
    vanishes = x < -104.0
    x = where(vanishes, 0.0, x)  # Arithmetic that underflows is slow.
    rounded = fma(x, 1 / math.log(2), rounder)
    rest = _subtract_multiple(x, rounded - rounder, math.log(2), parts=2)
    near_one = polynomial(rest, [2.0**-32 / math.factorial(n) for n in range(8)])
    return where(vanishes, 0.0, near_one * (rounded.bitcast(int32) << 23).bitcast(float32))


def _bounded_expm1(x: Value) -> Value:
    count, fraction = _split_exp(x)
    scale = _power_of_two(count)
    return fma(scale, fraction, scale - 1.0)


@_unless_native
def expm1(x: Value) -> Value:
    return where(x > 40.0, exp(x), _bounded_expm1(clamp(x, -40.0, 40.0)))


@_unless_native
def tanh(x: Value) -> Value:
    grown = _bounded_expm1(minimum(20.0, abs(x) * 2.0))
    magnitude = where(abs(x) < 10.0, grown / (grown + 2.0), 1.0)
    return where(x < 0.0, -magnitude, magnitude)


def _log_near_one(excess: Value, terms: int = 5) -> Value:
    """log(1 + excess) for a sum between √½ and √2, as 2 atanh(s)."""
    s = excess / (excess + 2.0)
    return s * polynomial(s * s, [2 / n for n in range(1, 2 * terms, 2)])


@_unless_native
def log(x: Value) -> Value:
    subnormal = x < 2.0**-126
    bits = where(subnormal, x * 2.0**24, x).bitcast(int32)
    root_half_bits = 0x3F3504F3
    exponent = (bits - root_half_bits) >> 23
    mantissa = (bits - (exponent << 23)).bitcast(float32)
    whole = exponent.to(float32) - where(subnormal, 24.0, 0.0)
    result = where(isfinite(x), fma(whole, math.log(2), _log_near_one(mantissa - 1.0)), x)
    return where(x > 0.0, result, where(x == 0.0, -math.inf, math.nan))


@_unless_native
def log1p(x: Value) -> Value:
    return where(abs(x) < 0.29, _log_near_one(x), log(x + 1.0))


def power(a: Value, b: Value) -> Value:
    """a ** b. A CPU takes float32 through series in float64, so that what can be exact is."""
    k, (a, b) = current_builder.get(), unify(a, b)
    if a.dtype is not float32 or k.target.is_gpu:
        return call("pow", a, b)
    size = _wide_exp2(b.to(float64) * _wide_log2(abs(a).to(float64))).to(float32)
    is_whole = rint(b) == b
    is_negative = (a.bitcast(int32) < 0) & is_whole & (rint(b * 0.5) * 2.0 != b)
    result = k.variable(where((a < 0.0) & ~is_whole, math.nan, where(is_negative, -size, size)))
    with k.when(any_lane(~(isfinite(a) & isfinite(b)))):
        result.value = where(isfinite(a) & isfinite(b), result.value, call("pow", a, b))
    return result.value


def _wide_log2(x: Value) -> Value:
    """Of a float32 that is held as float64. For 0 it is vast, and still 0 when multiplied by 0."""
    bits, root_half_bits = x.bitcast(int64), 0x3FE6A09E667F3BCD
    exponent = (bits - root_half_bits) >> 52
    fraction = _log_near_one((bits - (exponent << 52)).bitcast(float64) - 1.0, terms=8)
    return where(x == 0.0, -1e100, fma(fraction, 1 / math.log(2), exponent.to(int32).to(float64)))


def _wide_exp2(x: Value) -> Value:
    """For a result that will be rounded to float32."""
    x = clamp(x, -200.0, 200.0)
    count = rint(x)
    near_one = polynomial(x - count, [math.log(2) ** n / math.factorial(n) for n in range(11)])
    return near_one * ((count.to(int32).to(int64) + 1023) << 52).bitcast(float64)


def _shifted_sine(x: Value, quarter_turns: int, name: str) -> Value:
    count = rint(x * (2 / math.pi))
    rest = _subtract_multiple(x, count, math.pi / 2, parts=4)
    rest = fma(count, -math.cos(math.pi / 2), rest)  # What a Python float lacks of π/2.
    quadrant = count.to(int32) + quarter_turns
    taylor = [(-1) ** (n // 2) / math.factorial(n) for n in range(10)]
    sine = rest * polynomial(rest * rest, taylor[1::2])
    value = where((quadrant & 1) == 0, sine, polynomial(rest * rest, taylor[::2]))
    k = current_builder.get()
    result = k.variable(where((quadrant & 2) == 0, value, -value))
    far = abs(x) > 8192.0  # The products of the reduction are no longer exact.
    with k.when(any_lane(far)):
        result.value = where(far, call(name, x), result.value)
    return result.value


@_unless_native
def sin(x: Value) -> Value:
    return _shifted_sine(x, 0, "sin")


@_unless_native
def cos(x: Value) -> Value:
    return _shifted_sine(x, 1, "cos")


@_unless_native
def erf(x: Value) -> Value:
    scale = 2 / math.sqrt(math.pi)
    taylor = [scale * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(10)]
    # Abramowitz and Stegun's formula 7.1.26, whose error is absolute and so suits the tails.
    tail = [0.0, 0.254829592, -0.284496736, 1.421413741, -1.453152027, 1.061405429]
    magnitude = 1.0 - polynomial(1.0 / fma(abs(x), 0.3275911, 1.0), tail) * exp(-(x * x))
    return where(abs(x) < 1.0, x * polynomial(x * x, taylor), where(x < 0.0, -magnitude, magnitude))


@_unless_native
def erfc(x: Value) -> Value:
    """exp(-x²) times a slow function, which is fitted in 1 / (1 + 0.4 x) for relative error."""
    fit = [0.225639135, 0.226355851, 0.202535823, 0.190765455, 0.0861275122, 0.0784775838,
           0.0924860463, -0.144520417, 0.0421330743]  # fmt: skip
    size = minimum(11.0, abs(x))
    t = 1.0 / fma(size, 0.4, 1.0)
    # The square of the head is exact. Rounding x² would cost x² units in the last place.
    head = (size.bitcast(int32) & -4096).bitcast(float32)
    rest = (head - size) * (head + size)
    correction = polynomial(rest, [1 / math.factorial(n) for n in range(5)])
    tail = t * polynomial(t, fit) * correction * exp(-(head * head))
    return where(x < 0.0, 2.0 - tail, tail)


def has_sign(x: Value) -> Value:
    """True of -0 too."""
    return x.bitcast(int32 if x.dtype is float32 else int64) < 0


def signed(magnitude: Value, is_negative: Value) -> Value:
    return where(is_negative, -magnitude, magnitude)


def atan2(y: Value, x: Value) -> Value:
    y, x = unify(y, x)
    return call("atan2", y, x) if _is_native(x) else _angle(y, x)


def _angle(y: Value, x: Value) -> Value:
    low, high = minimum(abs(x), abs(y)), maximum(abs(x), abs(y))
    slope = where(high == 0.0, 0.0, where(low == high, 1.0, low / high))
    is_turned = slope > math.tan(math.pi / 8)
    t = where(is_turned, (slope - 1.0) / (slope + 1.0), slope)
    series = polynomial(t * t, [(-1) ** n / (2 * n + 1) for n in range(1, 10)])
    angle = opaque(fma(t * t * t, series, t)) + where(is_turned, math.pi / 4, 0.0)
    angle = where(abs(y) > abs(x), math.pi / 2 - angle, angle)
    angle = where(has_sign(x), math.pi - angle, angle)
    return where(isnan(x) | isnan(y), math.nan, signed(angle, has_sign(y)))


@_unless_native
def atan(x: Value) -> Value:
    return _angle(x, constant(1.0, float32))


def _other_leg(x: Value) -> Value:
    return where(abs(x) <= 1.0, sqrt(opaque(1.0 - x) * opaque(1.0 + x)), math.nan)


@_unless_native
def asin(x: Value) -> Value:
    return _angle(x, _other_leg(x))


@_unless_native
def acos(x: Value) -> Value:
    return _angle(_other_leg(x), x)


def _hyperbolic(x: Value, near_zero: Term) -> Value:
    """Far out it is exp(|x|) / 2, which is still finite a little after exp(|x|) is not."""
    return where(abs(x) < 10.0, near_zero, opaque(exp(abs(x) - 1.0)) * (math.e / 2))


@_unless_native
def sinh(x: Value) -> Value:
    grown = expm1(abs(x))
    return signed(_hyperbolic(x, 0.5 * (grown + grown / (grown + 1.0))), has_sign(x))


@_unless_native
def cosh(x: Value) -> Value:
    grown = exp(abs(x))
    return _hyperbolic(x, 0.5 * (grown + 1.0 / grown))


def exp2(x: Value) -> Value:
    if _is_native(x):
        return call("exp2", x)
    x = clamp(x, -151.0, 129.0)
    count = rint(x)
    near_one = polynomial(x - count, [math.log(2) ** n / math.factorial(n) for n in range(8)])
    whole = where(isnan(x), 0.0, count).to(int32)
    return opaque(near_one * _power_of_two(whole >> 1)) * _power_of_two(whole - (whole >> 1))


def fmod(a: Value, b: Value) -> Value:
    """What is left of `a`, exactly. A CPU finds it in float64, unless the quotient is vast."""
    k, (a, b) = current_builder.get(), unify(a, b)
    if a.dtype is not float32 or k.target.is_gpu:
        return call("fmod", a, b)
    wide, divisor = abs(a).to(float64), abs(b).to(float64)
    quotient = trunc(wide / divisor)
    result = k.variable(signed((wide - quotient * divisor).to(float32), has_sign(a)))
    # Masked lanes hold 0 / 0, which is NaN here too.
    with k.when(any_lane((quotient >= 2.0**28) | isinf(b))):
        result.value = call("fmod", a, b)
    return result.value
