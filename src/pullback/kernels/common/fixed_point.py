"""Sums in fixed point, which do not depend on the order of their terms.

A sum is a two's complement integer in several 32-bit words, lowest first, so that the atomics of
every GPU can add to it: 64 bits for float32 terms and 128 for float64.
"""

import math
from collections.abc import Sequence

from pullback import lang
from pullback.dtypes import DType, float32, float64, int32, int64, uint32
from pullback.lang import Buffer, Term, Value

# The integer of the same width, the bits of the fraction, and the exponent's bias.
_FORMATS = {float32: (int32, 23, 127), float64: (int64, 52, 1023)}

PLUS_INFINITY, MINUS_INFINITY, NOT_A_NUMBER = 1, 2, 3
"""Flags, kept beside a sum, for its terms that are not finite. Both infinities make a NaN."""


def flag_of(x: Value) -> Value:
    """Of an `x` that is not finite."""
    is_negative = x.bitcast(_FORMATS[x.dtype][0]) < 0
    sign = lang.where(is_negative, lang.constant(MINUS_INFINITY, uint32), PLUS_INFINITY)
    return lang.where(lang.isnan(x), NOT_A_NUMBER, sign)


def infinity(flags: Value, dtype: DType) -> Value:
    """The value of a sum that has just one of those flags set."""
    return lang.where(flags == PLUS_INFINITY, lang.constant(math.inf, dtype), -math.inf)


def word_count(dtype: DType) -> int:
    return dtype.itemsize // 2


def exponent(x: Value) -> Value:
    """The biased exponent of a finite `x`."""
    integer, fraction_bits, _ = _FORMATS[x.dtype]
    return (abs(x).bitcast(integer) >> fraction_bits).to(uint32)


def magnitude(x: Value) -> Value:
    """One more than the `exponent` of a finite `x`, and otherwise 0."""
    integer, fraction_bits, bias = _FORMATS[x.dtype]
    return ((x.bitcast(integer) >> fraction_bits).to(uint32) + 1) & (2 * bias + 1)


def scale_shift(largest: Value, count: Value, dtype: DType) -> Value:
    """The power of two by which `count` (a float32) terms of `exponent` `largest` still fit."""
    count_bits = exponent(count).to(int32) - 126
    term_bits = largest.to(int32) - (_FORMATS[dtype][2] - 1)
    return 32 * word_count(dtype) - 2 - count_bits - term_bits


def powers_of_two(shift: Value, dtype: DType) -> tuple[Value, Value]:
    """Two factors of 2 ** shift, which itself may lie outside the range of `dtype`."""
    integer, fraction_bits, bias = _FORMATS[dtype]
    first, second = (
        ((part + bias).to(integer) << fraction_bits).bitcast(dtype)
        for part in (shift >> 1, shift - (shift >> 1))
    )
    return first, second


def scaled(x: Value, first: Value, second: Value) -> Value:
    """`x` times the two `powers_of_two` in turn. Taken together first, they could overflow."""
    return lang.opaque(lang.opaque(x * first) * second)


def to_words(x: Value) -> list[Value]:
    """The whole part of `x`, which `scale_shift` has kept two bits short of the words' range."""
    if x.dtype is float32 and lang.current_builder.get().target.has_wide_indices:
        return [x.to(int64).to(uint32), (x.to(int64) >> 32).to(uint32)]
    if x.dtype is float32:
        # Conversions are slow, and this needs the fewest: x = high * 2**31 + low, both signed.
        high = (x * 2.0**-31).to(int32)
        low = lang.fma(high.to(float32), -(2.0**31), x).to(int32)
        first = (high.to(uint32) << 31) + low.to(uint32)
        carry = (first < low.to(uint32)).to(int32)
        return [first, ((high >> 1) + (low >> 31) + carry).to(uint32)]
    left, digits = abs(x), []
    for place in reversed(range(word_count(x.dtype))):
        digit = lang.floor(left * 2.0 ** (-32 * place))
        left -= digit * 2.0 ** (32 * place)
        digits.append(digit.to(uint32))
    words, borrows = [], lang.constant(0, uint32)
    for digit in reversed(digits):
        words.append(lang.where(x < 0.0, 0 - digit - borrows, digit))
        borrows |= (digit != 0).to(uint32)
    return words


def add_words(sums: Buffer, indices: Value, stride: Term, words: Sequence[Value]) -> None:
    """Adds each lane atomically. Whichever thread makes a word overflow carries into the next."""
    carry, has_int64 = None, lang.current_builder.get().target.has_wide_indices
    for place, word in enumerate(words):
        term = word if carry is None else word + carry.to(uint32)
        lanes = range(term.lanes)
        old = lang.pack([sums.atomic("add", indices[i] + place * stride, term[i]) for i in lanes])
        if len(words) == 2 and place == 0 and has_int64:
            # As one wide addition, the carry stays in the processor's flag.
            high = ((word.to(int64) | words[1].to(int64) << 32) + old.to(int64)) >> 32
            add_words(sums, indices + stride, stride, [high.to(uint32)])
            return
        overflows = old + term < term
        carry = overflows if carry is None else overflows | (term < word)


def from_words(words: Sequence[Value], dtype: DType) -> Value:
    """The sum as a float. Words are read as signed, so that a small negative sum is exact."""
    total, carry = words[0].to(int32).to(dtype), words[0] >> 31
    for place, word in enumerate(words[1:], 1):
        digit = word + carry
        total = lang.fma(digit.to(int32).to(dtype), 2.0 ** (32 * place), total)
        carry = (digit | word) >> 31
    return total
