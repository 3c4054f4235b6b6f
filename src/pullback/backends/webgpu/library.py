"""The functions of C's math.h that kernels call, for float32.

WGSL's own are accurate to a few digits on part of their range, and undefined elsewhere. These are
written in the kernel language, and none of them counts on a multiply-add being fused.
"""

import functools
import inspect
import math
import operator
from collections.abc import Callable

from pullback import lang
from pullback.dtypes import float32, int32, int64, uint32
from pullback.lang import Builder, Kernel, Target, Value, where
from pullback.lang.elementary import has_sign, polynomial, signed

_LN2_HEAD = 2839 / 4096
_LN2_REST = math.log(2) - _LN2_HEAD
# A word of zeros, and then the binary digits of 2/π.
_TWO_OVER_PI = (0, 0xA2F9836E, 0x4E441529, 0xFC2757D1, 0xF534DDC0, 0xDB629599, 0x3C439041,
                0xFE5163AB)  # fmt: skip


def _unpack(x: Value) -> tuple[Value, Value]:
    """Integers m and e with |x| = m * 2**(e - 150)."""
    bits = x.bitcast(uint32) & 0x7FFFFFFF
    exponent = lang.maximum(bits >> 23, 1)
    return bits - ((exponent - 1) << 23), exponent


def _head(x: Value) -> Value:
    """The first 12 bits of `x`, so that a product of two is exact."""
    return (x.bitcast(uint32) & 0xFFFFF000).bitcast(float32)


def fmod(x: Value, y: Value) -> Value:
    """Exact, by long division of the mantissas, eight bits at a time."""
    k = lang.current_builder.get()
    (dividend, high), (divisor, low) = _unpack(x), _unpack(y)
    rest = k.variable(dividend % lang.maximum(divisor, 1))
    for place in k.range(low, high, 8):
        rest.value = (rest.value << lang.minimum(high - place, 8)) % lang.maximum(divisor, 1)
    whole = rest.value.to(float32).bitcast(uint32)
    is_normal = (whole != 0) & ((whole >> 23) + low > 150)
    bits = where(is_normal, whole + ((low - 150) << 23), rest.value << lang.minimum(low - 1, 31))
    result = where(high < low, x, signed(bits.bitcast(float32), has_sign(x)))
    return where(lang.isfinite(x) & ~lang.isnan(y) & (divisor != 0), result, math.nan)


def _long_log(x: Value) -> tuple[Value, Value]:
    """log |x| as a head of 12 bits and the rest, together good to about 29 bits."""
    whole, exponent = _unpack(x)
    bits = whole.to(float32).bitcast(int32)  # This makes a subnormal normal.
    shift = (bits - lang.constant(math.sqrt(0.5), float32).bitcast(int32)) >> 23
    mantissa = (bits - (shift << 23)).bitcast(float32)
    octaves = (exponent.to(int32) + shift - 150).to(float32)
    # log(m) = 2 atanh(s) with s = (m - 1) / (m + 1), and what that quotient loses is put back.
    excess, total = mantissa - 1.0, mantissa + 1.0
    inverse, total_head = 1.0 / total, _head(total)
    s_head = _head(excess * inverse)
    s_rest = (excess - s_head * total_head - s_head * (mantissa - (total_head - 1.0))) * inverse
    s = s_head + s_rest
    series = s * s * s * polynomial(s * s, [2 / n for n in range(3, 15, 2)])
    small = 2.0 * s_rest + series + octaves * _LN2_REST
    head = _head(octaves * _LN2_HEAD + 2.0 * s_head + small)
    return head, lang.opaque(lang.opaque(octaves * _LN2_HEAD - head) + 2.0 * s_head) + small


def _exp_of_product(y: Value, head: Value, rest: Value) -> Value:
    """exp(y * (head + rest)), for a product that is at most 110 in size."""
    large, small = _head(y) * head, (y - _head(y)) * head + y * rest
    count = lang.rint((large + small) * (1 / math.log(2)))
    reduced = lang.opaque(large - count * _LN2_HEAD) + (small - count * _LN2_REST)
    result = polynomial(reduced, [1 / math.factorial(n) for n in range(8)])
    half = count.to(int32) >> 1
    for exponent in (half, count.to(int32) - half):
        result = lang.opaque(result * ((exponent + 127) << 23).bitcast(float32))
    return result


def _unusual_power(x: Value, y: Value, magnitude: Value, in_range: Value) -> Value:
    extreme = where((abs(x) > 1.0) == (y > 0.0), math.inf, 0.0)
    magnitude = where(in_range & lang.isfinite(x) & (x != 0.0), magnitude, extreme)
    is_whole = lang.trunc(y) == y
    is_odd = is_whole & (lang.trunc(y * 0.5) != y * 0.5)
    result = signed(where(abs(x) == 1.0, 1.0, magnitude), is_odd & has_sign(x))
    is_undefined = lang.isnan(x) | lang.isnan(y) | ((x < 0.0) & lang.isfinite(x) & ~is_whole)
    return where((x == 1.0) | (y == 0.0), 1.0, where(is_undefined, math.nan, result))


def power(x: Value, y: Value) -> Value:
    k = lang.current_builder.get()
    result = k.variable(where(y == 1.0, x, x * x))
    with k.when((y != 1.0) & (y != 2.0)):
        head, rest = _long_log(x)
        result.value, in_range = _exp_of_product(y, head, rest), abs(y * head) < 110.0
        is_positive_and_normal = x.bitcast(uint32) - 0x00800000 < 0x7F000000
        with k.when(~(is_positive_and_normal & in_range)):
            result.value = _unusual_power(x, y, result.value, in_range)
    return result.value


def _turns(x: Value) -> Value:
    """|x| / 2π modulo 1, in 64 bits: of 2/π, only the digits that matter at this exponent."""
    mantissa, exponent = _unpack(x)
    first, shift = divmod(exponent - 120, 32)
    words = [lang.constant(word, uint32) for word in _TWO_OVER_PI]
    for step in (4, 2, 1):
        words = [
            where((first & step) != 0, b, a)
            for a, b in zip(words, words[step:] + words[:step], strict=True)
        ]
    high, middle, low = (
        (words[i] << shift) | (words[i + 1] >> 1 >> (31 - shift)) for i in range(3)
    )
    carried = lang.mul_high(mantissa, low).to(int64)
    return mantissa.to(int64) * ((high.to(int64) << 32) | middle.to(int64)) + carried


def _shifted_sine(x: Value, quarter_turns: int) -> Value:
    """sin(|x| + quarter_turns * π / 2), by Payne and Hanek's reduction."""
    turns, is_small = _turns(x), abs(x) < 0.75
    quadrant = where(is_small, 0, ((turns + 2**61) >> 62).to(int32)) + quarter_turns
    rest = where(is_small, abs(x), (turns << 2).to(float32) * (math.pi * 2.0**-65))
    taylor = [(-1) ** (n // 2) / math.factorial(n) for n in range(11)]
    odd, even = (polynomial(rest * rest, taylor[start::2]) for start in (1, 0))
    value = signed(where((quadrant & 1) == 0, rest * odd, even), (quadrant & 2) != 0)
    return where(lang.isfinite(x), value, math.nan)


def sin(x: Value) -> Value:
    return signed(_shifted_sine(x, 0), has_sign(x))


def cos(x: Value) -> Value:
    return _shifted_sine(x, 1)


_FUNCTIONS: dict[str, Callable[..., Value]] = {
    "pow": power,
    **{f.__name__: f for f in (fmod, sin, cos)},
}


@functools.cache
def library_function(name: str) -> Kernel:
    """A kernel whose parameters are the arguments, and whose last variable is the result."""
    function = _FUNCTIONS[name]

    def write(k: Builder) -> None:
        count = len(inspect.signature(function).parameters)
        k.variable(function(*(k.parameter(float32, operator.itemgetter(i)) for i in range(count))))

    target = Target("webgpu", "wgsl", is_gpu=True, vector_bytes=16)
    return Builder(name, target, int32).build(write)
