"""Seeded random numbers. Each call takes the next key of one stream, whatever the device."""

import hashlib
import itertools
from typing import Literal, Unpack

import numpy as np

from pullback.autodiff import dispatch, live
from pullback.autodiff.mode import is_staging
from pullback.backends import get_device
from pullback.dtypes import DType, float32, int64, integer_range
from pullback.errors import AutodiffError, DTypeError, OptionError
from pullback.functional.arguments import Ints, read_int, read_ints, read_size
from pullback.functional.creation import Options, read_options, tensor
from pullback.graph import Shape
from pullback.ops.creation import Random
from pullback.tensors.core import Tensor

__all__ = [
    "get_rng_state", "manual_seed", "rand", "rand_like", "randint", "randn", "randn_like",
    "set_rng_state",
]  # fmt: skip

Distribution = Literal["uniform", "normal", "bits"]


def _first_key(seed: int) -> int:
    # Hashed, so that the streams of neighbouring seeds do not run into each other.
    return int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:8])


_stream = itertools.count(_first_key(0))


def _restart(key: int) -> None:
    global _stream
    _stream = itertools.count(key)


def _next_key() -> int:
    return next(_stream) % 2**64 - 2**63


def manual_seed(seed: int) -> None:
    """Restarts the random stream. A process begins as if seeded with 0."""
    key = _first_key(read_int("manual_seed", "seed", seed))
    live.effect(lambda: _restart(key))


def get_rng_state() -> Tensor:
    """Where the random stream stands, as one int64 on the CPU."""
    if is_staging():
        raise AutodiffError("get_rng_state: a jitted function would freeze it; call it outside")
    key = _next_key()
    _restart(key + 2**63)
    return tensor(np.array([key], np.int64))


def set_rng_state(new_state: Tensor) -> None:
    """Takes the random stream back to where `get_rng_state` found it."""
    dispatch.check_tensor("set_rng_state", new_state)
    if (new_state.shape, new_state.dtype) != ((1,), int64):
        raise DTypeError(
            "set_rng_state: takes what get_rng_state gave, one int64; "
            f"got {new_state.dtype} of shape {new_state.shape}"
        )
    _restart(new_state.item() + 2**63)


def _draw(shape: Shape, distribution: Distribution, dtype: DType, device: str | None) -> Tensor:
    key = live.number(_next_key, int64, get_device(device))
    return dispatch.apply(Random(shape, distribution, dtype), key)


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
    bits = _draw(read_ints("randint", "size", size), "bits", int64, device)
    return (bits % (end - first) + first).to(dtype).requires_grad_(requires_grad)
