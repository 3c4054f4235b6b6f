"""Constants, ramps and random numbers."""

import math
from collections.abc import Sequence

from pullback import lang
from pullback.dtypes import (
    DType,
    bfloat16,
    float16,
    float32,
    float64,
    int32,
    int64,
    uint32,
    widened,
)
from pullback.kernels.common.mapping import Position, cpu_lanes, launch_map
from pullback.kernels.pointwise.elementwise import fill
from pullback.lang import Builder, Value
from pullback.ops.creation import Full, Ramp, Random
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

_SIGNIFICANT_BITS = {bfloat16: 8, float16: 11, float32: 24, float64: 53}
_FEISTEL_ROUNDS = 12


def plan_full(p: PlanBuilder, op: Full) -> Operand:
    out = p.empty(op.shape, op.dtype)
    fill(p, out, op.value)
    return out


def plan_ramp(p: PlanBuilder, op: Ramp) -> Operand:
    out = p.empty((op.size,), op.dtype)
    span, gaps = op.last - op.first, max(op.size - 1, 1)
    if op.dtype.is_floating_point:
        dtype, step = (float64 if p.target.has_float64 else float32), span / gaps
    else:
        dtype, step = int64, span // gaps
    numbers = [Scalar(number, dtype) for number in (op.first, op.last, step)]
    launch_map(
        p, _ramp, out.shape, out, *numbers, lanes=cpu_lanes(p.target, float32), is_light=True
    )
    return out


def _ramp(k: Builder, at: Position, out: TensorRef, first: Value, last: Value, step: Value) -> None:
    """Each half counts from its own end, so both ends are exact and the values symmetric."""
    behind, ahead = at.last, out.shape[0] - 1 - at.last
    rising, falling = first + behind.to(step.dtype) * step, last - ahead.to(step.dtype) * step
    at.store(out, lang.where(behind <= ahead, rising, falling))


def plan_random(p: PlanBuilder, op: Random, key: Operand) -> Operand:
    out, lanes = p.empty((math.prod(op.shape),), op.dtype), cpu_lanes(p.target, float32)
    if op.distribution == "order":
        size = op.shape[-1]
        rows, side = p.reshape(out, (out.size // size, size)), math.isqrt(size - 1) + 1
        sides = [Scalar(n, uint32) for n in (side, ceil_div(size, side))]
        lanes *= 1 if p.target.is_gpu else 4  # Each round waits for the last.
        launch_map(p, _order, rows.shape, key, rows, sides, lanes=lanes, cost=32)
    else:
        arguments = (key, out, op.distribution)
        launch_map(p, _random, out.shape, *arguments, lanes=lanes, cost=16, is_light=True)
    return p.reshape(out, op.shape)


Words = tuple[Value, Value]


def threefry(key: Words, counter: Words) -> Words:
    """Threefry-2x32 with 20 rounds (Salmon and others, 2011). It needs no multiplication."""
    keys = (*key, key[0] ^ key[1] ^ 0x1BD11BDA)
    a, b = counter[0] + keys[0], counter[1] + keys[1]
    for block in range(1, 6):
        for turn in (13, 15, 26, 6) if block % 2 else (17, 29, 16, 24):
            a = a + b
            b = ((b << turn) | (b >> (32 - turn))) ^ a
        a, b = a + keys[block % 3], b + keys[(block + 1) % 3] + block
    return a, b


def _words(x: Value) -> Words:
    high = (x >> 32).to(uint32) if x.dtype is int64 else lang.constant(0, uint32)
    return x.to(uint32), high


def _top_bits(words: Words, count: int) -> Value:
    if count < 32:
        return words[0] >> (32 - count)
    return (words[0].to(int64) << (count - 32)) | (words[1] >> (64 - count)).to(int64)


def _uniform(words: Words, dtype: DType) -> Value:
    """Only as many bits as `dtype` holds, so that rounding cannot give 1."""
    bits = _SIGNIFICANT_BITS[dtype]
    return _top_bits(words, bits).to(widened(dtype)) * 2.0**-bits


def _random(k: Builder, at: Position, key: TensorRef, out: TensorRef, distribution: str) -> None:
    """One block of the cipher for each element, counted by its position."""
    secret, (low, high) = _words(key.load(())), _words(at.last)
    words = threefry(secret, (low, high))
    if distribution == "bits":
        at.store(out, _top_bits(words, 63))
    elif distribution == "uniform":
        at.store(out, _uniform(words, out.dtype))
    else:
        dtype = widened(out.dtype)
        more = threefry(secret, (low, high | 1 << 31)) if dtype is float64 else words[::-1]
        radius = lang.sqrt(-2.0 * lang.log(1.0 - _uniform(words, dtype)))  # Box and Muller.
        at.store(out, radius * lang.cos(2 * math.pi * _uniform(more, dtype)))


def _order(
    k: Builder, at: Position, key: TensorRef, out: TensorRef, sides: Sequence[Value]
) -> None:
    """A Feistel network permutes the cells of a rectangle that just holds the row's positions.

    A position that lands in a spare cell goes through it again.
    """
    size, secret = (
        out.shape[1].to(uint32),
        threefry(_words(key.load(())), _words(at.coordinates[0])),
    )
    first = lang.minimum(at.last, out.shape[1] - 1).to(int32)
    halves = [k.variable(x.to(uint32)) for x in divmod(first, sides[1].to(int32))]
    found = k.variable(size, lanes=at.lanes)
    with k.loop():
        pair = [half.value for half in halves]
        for number in range(_FEISTEL_ROUNDS):
            own, side = number % 2, sides[number % 2]
            moved = pair[own] + lang.mul_high(_mixed(pair[1 - own], secret, number), side)
            pair[own] = lang.minimum(moved, moved - side)
        halves[0].value, halves[1].value = pair
        found.value = lang.where(found.value < size, found.value, pair[0] * sides[1] + pair[1])
        k.break_if(lang.all_lanes(found.value < size))
    at.store(out, found.value.to(int64))


def _mixed(x: Value, secret: Words, number: int) -> Value:
    """A hash for each round, whose high bits are good. Its factors are MurmurHash3's."""
    x = (x + (secret[0] + number * 0x9E3779B9 % 2**32)) * 0x85EBCA6B
    x = (x ^ (x >> 16) ^ secret[1]) * 0xC2B2AE35
    return (x ^ (x >> 15)) * 0x85EBCA6B
