"""Numbers whose exponent is held apart, so that no product of them overflows or underflows."""

from __future__ import annotations

from typing import NamedTuple

from pullback import lang
from pullback.dtypes import DType, float32, float64, int32, int64
from pullback.lang import Value

_FORMATS = {float32: (int32, 23, 127), float64: (int64, 52, 1023)}
"""The integers of the same size, the bits of the fraction, and the largest exponent."""


def largest_exponent(dtype: DType) -> int:
    return _FORMATS[dtype][2]


def _power_of_two(exponent: Value) -> Value:
    integer, bits, bias = _FORMATS[exponent.dtype]
    return ((exponent.to(int32) + bias).to(integer) << bits).bitcast(exponent.dtype)


class Unbounded(NamedTuple):
    """mantissa · 2 ** exponent. The mantissa is 0, not finite, or in size from 1 to 2."""

    mantissa: Value
    exponent: Value
    """A whole number, in the mantissa's dtype."""

    @staticmethod
    def of(x: Value) -> Unbounded:
        integer, bits, bias = _FORMATS[x.dtype]
        is_subnormal = abs(x) < 2.0 ** (1 - bias)
        word = lang.where(is_subnormal, x * 2.0**bits, x).bitcast(integer)
        exponent = ((word >> bits) & (2 * bias + 1)) - bias
        mantissa = (word - (exponent << bits)).bitcast(x.dtype)
        whole = exponent.to(int32).to(x.dtype)
        return Unbounded(
            lang.where(lang.isfinite(x) & (x != 0.0), mantissa, x),
            lang.where(is_subnormal, whole - bits, whole),
        )

    def times(self, other: Unbounded) -> Unbounded:
        mantissa, exponent = self.mantissa * other.mantissa, self.exponent + other.exponent
        carries = abs(mantissa) >= 2.0
        return Unbounded(
            lang.where(carries, mantissa * 0.5, mantissa),
            lang.where(carries, exponent + 1.0, exponent),
        )

    def plus(self, other: Unbounded) -> Unbounded:
        own = lang.where(self.mantissa == 0.0, other.exponent, self.exponent)
        others = lang.where(other.mantissa == 0.0, own, other.exponent)
        top = lang.maximum(own, others)
        a, b = (_power_of_two(lang.maximum(exponent - top, -100.0)) for exponent in (own, others))
        mantissa, exponent = Unbounded.of(self.mantissa * a + other.mantissa * b)
        return Unbounded(mantissa, exponent + top)

    def rounded(self) -> Value:
        """As an ordinary float. It is scaled in two steps, each of which is in range."""
        reach = 2.0 * (largest_exponent(self.exponent.dtype) - 1)
        exponent = lang.clamp(self.exponent, -reach, reach)
        half = lang.floor(exponent * 0.5)
        return lang.opaque(self.mantissa * _power_of_two(half)) * _power_of_two(exponent - half)
