"""Seeded random numbers. Each call takes the next key of one stream, whatever the device."""

import functools
import math
import struct
from collections.abc import Callable
from typing import Literal, Unpack

import numpy as np

from pullback.autodiff import dispatch, live
from pullback.autodiff.fusing import fused
from pullback.autodiff.mode import is_staging, is_watched
from pullback.backends import Array, Device, Layout, get_device
from pullback.dtypes import DType, float32, int64, integer_range, widened
from pullback.errors import AutodiffError, DTypeError, OptionError, ShapeError
from pullback.functional import stream
from pullback.functional.arguments import Ints, read_flag, read_int, read_ints, read_size
from pullback.functional.checking import required
from pullback.functional.creation import Options, read_options, tensor
from pullback.functional.logic import where
from pullback.functional.ordering import argsort, searchsorted
from pullback.graph import Shape
from pullback.ops.arithmetic import Remainder
from pullback.ops.creation import Random
from pullback.ops.ordering import Argsort
from pullback.tensors.core import Tensor, wrap

__all__ = [
    "get_rng_state", "manual_seed", "multinomial", "rand", "rand_like", "randint", "randn",
    "randn_like", "randperm", "set_rng_state",
]  # fmt: skip

Distribution = Literal["uniform", "normal", "bits", "order"]
_SORTED_DRAWS = 4096
"""Up to this many, a permutation is the order of as many draws. A cipher makes a longer one."""


def manual_seed(seed: int) -> None:
    """Restarts the random stream. A program begins as if seeded with 0.

    Each worker process begins with a stream of its own, which follows from its parent's.
    """
    key = stream.hashed(read_int("manual_seed", "seed", seed))
    live.effect(lambda: stream.restart(key))


def get_rng_state() -> Tensor:
    """Where the random stream stands, and how many workers it has seeded: two int64 on the CPU."""
    if is_staging():
        raise AutodiffError("get_rng_state: a jitted function would freeze it; call it outside")
    return tensor(np.array(stream.position(), np.int64))


def set_rng_state(new_state: Tensor) -> None:
    """Takes the random stream back to where `get_rng_state` found it."""
    dispatch.check_tensor("set_rng_state", new_state)
    if new_state.shape not in ((1,), (2,)) or new_state.dtype is not int64:
        raise DTypeError(
            "set_rng_state: takes what get_rng_state gave, one or two int64; "
            f"got {new_state.dtype} of shape {new_state.shape}"
        )
    stream.restart(*new_state.tolist())


def next_key(device: Device) -> Tensor:
    """The stream's next key, as the input of a `Random`."""
    if is_watched():
        return live.number(stream.next_key, int64, device)
    key = _key_memory(device)()  # As a constant, each key would be planned anew.
    device.write(key, np.frombuffer(struct.pack("q", stream.next_key()), np.uint8))
    return wrap(key)


@functools.cache
def _key_memory(device: Device) -> Callable[[], Array]:
    return device.memory.source(Layout.of(device, int64, (), (), True), int64.itemsize)


def _draw(shape: Shape, distribution: Distribution, dtype: DType, device: str | None) -> Tensor:
    return dispatch.apply(Random(shape, distribution, dtype), next_key(get_device(device)))


def _floats(
    where: str,
    distribution: Distribution,
    shape: Shape,
    options: Options,
    like: Tensor | None = None,
) -> Tensor:
    dtype, device, requires_grad = read_options(where, options, float32, like)
    return _draw(shape, distribution, dtype, device).requires_grad_(requires_grad)


def rand(*sizes: Ints, size: Ints | None = None, **options: Unpack[Options]) -> Tensor:
    """Uniform numbers in [0, 1)."""
    return _floats("rand", "uniform", read_size("rand", sizes, size), options)


def randn(*sizes: Ints, size: Ints | None = None, **options: Unpack[Options]) -> Tensor:
    """Standard normal numbers."""
    return _floats("randn", "normal", read_size("randn", sizes, size), options)


def rand_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """`rand` with the shape, dtype and device of `input`."""
    dispatch.check_tensor("rand_like", input)
    return _floats("rand_like", "uniform", input.shape, options, input)


def randn_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """`randn` with the shape, dtype and device of `input`."""
    dispatch.check_tensor("randn_like", input)
    return _floats("randn_like", "normal", input.shape, options, input)


def randint(
    low: int = 0, high: Ints | None = None, size: Ints | None = None, **options: Unpack[Options]
) -> Tensor:
    """Integers from `low` below `high`: `randint(high, size)` or `randint(low, high, size)`."""
    if size is None:
        low, high, size = 0, low, high
    elif high is None:
        low, high = 0, low
    first, end = read_int("randint", "low", low), read_int("randint", "high", high)
    if end <= first:
        raise OptionError(f"randint: high must exceed low; got low {first} and high {end}")
    dtype, device, requires_grad = read_options("randint", options, int64)
    lowest, highest = integer_range(int64 if dtype.is_floating_point else dtype)
    if first < lowest or end - 1 > highest or end - first >= 2**63:
        raise OptionError(
            f"randint: needs fewer than 2⁶³ values, all of {dtype}; got low {first} and high {end}"
        )
    shape, place = read_ints("randint", "size", size), get_device(device)
    start, count = (dispatch.scalar(number, int64, place) for number in (first, end - first))
    return _integers(shape, next_key(place), start, count, dtype).requires_grad_(requires_grad)


@fused
def _integers(shape: Shape, key: Tensor, first: Tensor, count: Tensor, dtype: DType) -> Tensor:
    bits = dispatch.apply(Random(shape, "bits", int64), key)
    return (dispatch.apply(Remainder(), bits, count) + first).to(dtype)


def randperm(n: int, **options: Unpack[Options]) -> Tensor:
    """The integers from 0 below `n`, in a random order."""
    dtype, device, requires_grad = read_options("randperm", options, int64)
    size = read_int("randperm", "n", n)
    if size < 0 or (not dtype.is_floating_point and size - 1 > integer_range(dtype)[1]):
        raise OptionError(f"randperm: n must be a count of values of {dtype}; got {n}")
    if size <= _SORTED_DRAWS:
        order = argsort(_draw((size,), "bits", int64, device))
    else:
        order = _draw((size,), "order", int64, device)
    return order.to(dtype).requires_grad_(requires_grad)


def multinomial(input: Tensor, num_samples: int, replacement: bool = False) -> Tensor:
    """Positions in a row of weights, or in each row, drawn in proportion to those weights."""
    dispatch.check_tensor("multinomial", input)
    count = read_int("multinomial", "num_samples", num_samples)
    replaces = read_flag("multinomial", "replacement", replacement)
    if not input.is_floating_point():
        raise DTypeError(f"multinomial: takes floats; got {input.dtype}")
    if input.ndim not in (1, 2) or input.shape[-1] == 0:
        raise ShapeError(f"multinomial: takes one row of weights or several; got {input.shape}")
    if count < 1 or (count > input.shape[-1] and not replaces):
        raise OptionError(f"multinomial: cannot draw {count} of {input.shape[-1]} positions")
    return _positions(input.detach(), next_key(get_device(input.device)), count, replaces)


@fused
def _positions(weights: Tensor, key: Tensor, count: int, replaces: bool) -> Tensor:
    weights = weights.to(widened(weights.dtype))
    peak = weights.amax(-1, True)
    drawn = (_with_replacement if replaces else _without_replacement)(weights / peak, key, count)
    is_good = (weights.amin(-1, True) >= 0) & (peak > 0) & (peak < math.inf)
    return required("multinomial", drawn, is_good)


def _with_replacement(weights: Tensor, key: Tensor, count: int) -> Tensor:
    """Sums of integers are exact, so a small weight counts as much late in a long row as early."""
    ends = (weights * 2.0 ** (52 - weights.shape[-1].bit_length())).to(int64).cumsum(-1)
    bits = dispatch.apply(Random((*weights.shape[:-1], count), "bits", int64), key)
    return searchsorted(ends, bits % ends[..., -1:].clamp(min=1), right=True)


def _without_replacement(weights: Tensor, key: Tensor, count: int) -> Tensor:
    """Each position waits an exponential time at the rate of its weight, and the first win."""
    waits = -(-dispatch.apply(Random(weights.shape, "uniform", weights.dtype), key)).log1p()
    times = where(weights > 0, waits / weights, math.inf)
    return dispatch.apply(Argsort(weights.ndim - 1, count), times)
