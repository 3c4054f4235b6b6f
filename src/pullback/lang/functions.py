"""Functions on values that map to single instructions, or to a few."""

import functools
import operator
from collections.abc import Callable, Iterable, Sequence

from pullback.dtypes import DType, bool_, float32, int32, uint32
from pullback.lang.instructions import Opcode
from pullback.lang.value import Term, Value, binary, constant, lift, pure, unary, unify


def where(condition: Value, if_true: Term, if_false: Term) -> Value:
    assert condition.dtype is bool_, f"a condition must be bool, not {condition.dtype}"
    a, b = unify(if_true, if_false)
    lanes = max(a.lanes, condition.lanes)
    a, b = a.splat(lanes), b.splat(lanes)
    if condition.constant is not None:
        return a if condition.constant else b
    return pure(Opcode.SELECT, a.dtype, lanes, (condition.splat(lanes), a, b))


def minimum(a: Term, b: Term) -> Value:
    """The smaller one; `b` if either is NaN."""
    return binary(Opcode.MIN, a, b)


def maximum(a: Term, b: Term) -> Value:
    """The larger one; `b` if either is NaN."""
    return binary(Opcode.MAX, a, b)


def clamp(x: Value, low: Term, high: Term) -> Value:
    """`x` held between the bounds. NaN stays NaN."""
    return minimum(high, maximum(low, x))


def fma(a: Term, b: Term, c: Term) -> Value:
    """a * b + c, rounded once."""
    args = unify(a, b, c)
    if not args[0].dtype.is_floating_point:
        return args[0] * args[1] + args[2]
    return pure(Opcode.FMA, args[0].dtype, args[0].lanes, args)


def mul_high(a: Term, b: Term) -> Value:
    """The high word of the product of two uint32."""
    return binary(Opcode.MUL_HIGH, a, b)


def ceil_div(a: Value, b: Term) -> Value:
    return (a + (b - 1)) // b


def is_inside(index: Value, size: Term) -> Value:
    """Whether 0 <= index < size, in one comparison: a negative index wraps past any size."""
    lanes = size.lanes if isinstance(size, Value) else 1
    if index.dtype is int32:
        return index.to(uint32) < lift(size, uint32, lanes)
    sign = 1 << 63  # There is no uint64, but flipping the sign bits gives its order.
    return (index ^ sign) < (lift(size, index.dtype, lanes) ^ sign)


sqrt: Callable[[Value], Value] = functools.partial(unary, Opcode.SQRT)
floor: Callable[[Value], Value] = functools.partial(unary, Opcode.FLOOR)
ceil: Callable[[Value], Value] = functools.partial(unary, Opcode.CEIL)
trunc: Callable[[Value], Value] = functools.partial(unary, Opcode.TRUNC)
rint: Callable[[Value], Value] = functools.partial(unary, Opcode.RINT)
count_bits: Callable[[Value], Value] = functools.partial(unary, Opcode.COUNT_BITS)


def isnan(x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return constant(False, bool_, x.lanes)
    return pure(Opcode.IS_NAN, bool_, x.lanes, (x,))


def isfinite(x: Value) -> Value:
    if not x.dtype.is_floating_point:
        return constant(True, bool_, x.lanes)
    if x.dtype is float32:
        # WGSL may assume that floats are finite, but it cannot assume anything about bits.
        return (x.bitcast(uint32) & 0x7F800000) != 0x7F800000
    return abs(x) < float("inf")


def opaque(x: Value) -> Value:
    """`x`, hidden from a WGSL compiler that would regroup the sum or product that it is part of.

    A shader is given its zeros at launch. Other compilers keep the order, and drop this.
    """
    if x.dtype is not float32:
        return x
    return (x.bitcast(uint32) | constant(0.0, float32).bitcast(uint32)).bitcast(float32)


def isinf(x: Value) -> Value:
    return ~(isfinite(x) | isnan(x))


def all_of(conditions: Iterable[Value | None]) -> Value:
    """The conjunction of the conditions. None counts as true, as a missing mask does."""
    present = (condition for condition in conditions if condition is not None)
    return functools.reduce(operator.and_, present, constant(True, bool_))


def pack(scalars: Sequence[Term]) -> Value:
    """The vector with these lanes."""
    lanes = unify(*scalars)
    return lanes[0] if len(lanes) == 1 else pure(Opcode.PACK, lanes[0].dtype, len(lanes), lanes)


def iota(lanes: int, dtype: DType = int32) -> Value:
    """The vector 0, 1, 2, ..."""
    return pack([lift(lane, dtype) for lane in range(lanes)])


def first_lanes(lanes: int, count: Value) -> Value:
    """The mask of the first `count` lanes. `count` must fit an int32, which compares fastest."""
    return iota(lanes) < count.to(int32)


def lanes_of(*vectors: Value) -> list[Value]:
    """The scalars that these vectors hold, in order."""
    return [vector[lane] for vector in vectors for lane in range(vector.lanes)]


def shuffle(a: Value, b: Value, lanes: Iterable[int]) -> Value:
    """Picks `lanes` from `a` and `b`, which have one type and are laid end to end."""
    picks = tuple(lanes)
    assert (a.dtype, a.lanes) == (b.dtype, b.lanes), "shuffled vectors must have one type"
    if a.lanes == 1 or len(picks) == 1:
        return pack([a[lane] if lane < a.lanes else b[lane - a.lanes] for lane in picks])
    return pure(Opcode.SHUFFLE, a.dtype, len(picks), (a, b), picks)


def any_lane(condition: Value) -> Value:
    return condition if condition.lanes == 1 else pure(Opcode.ANY, bool_, 1, (condition,))


def lane_bits(condition: Value) -> Value:
    """A uint32 whose bit n is set if lane n is true, for a CPU's vector of fewer than 32 lanes."""
    assert 1 < condition.lanes < 32, f"no bits for {condition.lanes} lanes"
    return pure(Opcode.LANE_BITS, uint32, 1, (condition,))


def all_lanes(condition: Value) -> Value:
    return ~any_lane(~condition)


def fold_lanes(x: Value, combine: Callable[[Value, Value], Value] = operator.add) -> Value:
    """Combines a power-of-two number of lanes into a scalar, halving at each step."""
    while x.lanes > 1:
        half = x.lanes // 2
        x = combine(shuffle(x, x, range(half)), shuffle(x, x, range(half, x.lanes)))
    return x


def unravel(index: Value, shape: Sequence[Term]) -> tuple[Value, ...]:
    """The row-major coordinates of a flat index. The first is not bounded by its size."""
    coordinates = []
    for size in reversed(shape[1:]):
        index, coordinate = divmod(index, size)
        coordinates.append(coordinate)
    return (index, *reversed(coordinates)) if shape else ()
