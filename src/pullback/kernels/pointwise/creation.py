"""Constants, ramps and random numbers."""

import math

from pullback import lang
from pullback.dtypes import DType, bfloat16, float16, float32, float64, int64, uint32, widened
from pullback.kernels.common.mapping import Position, cpu_lanes, launch_map
from pullback.kernels.pointwise.elementwise import fill
from pullback.lang import Builder, Value
from pullback.ops.creation import Full, Ramp, Random
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand

_SIGNIFICANT_BITS = {bfloat16: 8, float16: 11, float32: 24, float64: 53}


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
    launch_map(p, _ramp, out.shape, out, *numbers, lanes=cpu_lanes(p.target, float32))
    return out


def _ramp(k: Builder, at: Position, out: TensorRef, first: Value, last: Value, step: Value) -> None:
    """Each half counts from its own end, so both ends are exact and the values symmetric."""
    behind, ahead = at.last, out.shape[0] - 1 - at.last
    rising, falling = first + behind.to(step.dtype) * step, last - ahead.to(step.dtype) * step
    at.store(out, lang.where(behind <= ahead, rising, falling))


def plan_random(p: PlanBuilder, op: Random, key: Operand) -> Operand:
    out = p.empty((math.prod(op.shape),), op.dtype)
    launch_map(
        p,
        _random,
        out.shape,
        key,
        out,
        op.distribution,
        lanes=cpu_lanes(p.target, float32),
        cost=16,
    )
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
