"""The few operations on (N, C, *spatial) tensors that all stages share, in any rank."""

import functools
import math
import operator
from collections.abc import Callable, Hashable, Sequence
from typing import Any, TypeVar, cast

import numpy as np
from numpy.typing import ArrayLike

import pullback as pb
from pullback.align.geometry import Array, Shape
from pullback.align.resampling import total

Vectors = tuple[pb.Tensor, ...]
"""One (N, 1, *spatial) tensor for each component, with x first."""
TINY = 1e-12
_SHAPES_KEPT = 64
_F = TypeVar("_F", bound=Callable[..., Any])


def compiled(function: _F) -> _F:
    """`pb.jit` for a function that meets many shapes on purpose, and so should not be warned."""
    jitted_for = functools.lru_cache(_SHAPES_KEPT)(lambda _: pb.jit(function))

    @functools.wraps(function)
    def run(*arguments: Any) -> Any:
        return jitted_for(_form(arguments))(*arguments)

    return cast(_F, run)


def _form(value: Any) -> Hashable:
    if isinstance(value, pb.Tensor):
        return value.shape
    return tuple(map(_form, value)) if isinstance(value, tuple) else value


def on_device(values: ArrayLike, device: str) -> pb.Tensor:
    return pb.tensor(np.asarray(values, np.float32, order="C"), device=device)


@functools.cache
def number(value: float, device: str) -> pb.Tensor:
    """One of the few that are asked for again and again, as a tensor that is never written."""
    return on_device(value, device)


def dot(first: Sequence[pb.Tensor], second: Sequence[pb.Tensor]) -> pb.Tensor:
    return total(map(operator.mul, first, second))


def plus(first: Vectors, second: Vectors) -> Vectors:
    """An empty one counts as 0."""
    return tuple(map(operator.add, first, second)) or first or second


def less(first: Sequence[pb.Tensor], second: Sequence[pb.Tensor]) -> Vectors:
    return tuple(a - b for a, b in zip(first, second, strict=True))


def mean(x: pb.Tensor) -> pb.Tensor:
    """Of each image and channel, with its axes kept."""
    return x.mean(tuple(range(2, x.ndim)), keepdim=True)


def box(x: pb.Tensor, side: int) -> pb.Tensor:
    """The mean of the window around each pixel, with zeros outside."""
    return (pb.avg_pool2d if x.ndim == 4 else pb.avg_pool3d)(x, side, 1, side // 2)


def convolve(x: pb.Tensor, weights: pb.Tensor, **options: Any) -> pb.Tensor:
    return (pb.conv2d if x.ndim == 4 else pb.conv3d)(x, weights, **options)


def blur(x: pb.Tensor, taps: Sequence[pb.Tensor]) -> pb.Tensor:
    """One channel under what `as_taps` made, with zeros outside."""
    for weights in taps:
        x = convolve(x, weights, padding=tuple(size // 2 for size in weights.shape[2:]))
    return x


def filtered(x: pb.Tensor, taps: Sequence[pb.Tensor]) -> pb.Tensor:
    """As `blur`, but with the edge going on outside."""
    margins = (taps[0].numel() // 2,) * 2 * len(taps)
    return functools.reduce(convolve, taps, pb.pad(x, margins, mode="replicate"))


def as_taps(rows: pb.Tensor) -> Vectors:
    """From (rank, taps), the weights of a pass along each array axis."""
    shapes = np.where(np.eye(len(rows)), -1, 1).tolist()
    return tuple(row.reshape(1, 1, *shape) for row, shape in zip(rows, shapes, strict=True))


def gaussian_rows(sigma: float, rank: int, radius: int) -> Array:
    row = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return np.array([row / row.sum()] * rank)


def gaussian(sigma: float, rank: int, device: str) -> tuple[pb.Tensor, ...]:
    return as_taps(on_device(gaussian_rows(sigma, rank, math.ceil(2.5 * sigma)), device))


def resized(x: pb.Tensor, shape: Shape) -> pb.Tensor:
    if x.shape[2:] == shape:
        return x
    mode = "bilinear" if len(shape) == 2 else "trilinear"
    return pb.interpolate(x, shape, mode=mode, antialias=True)


def extended(x: pb.Tensor, shape: Shape, value: float | None = None) -> pb.Tensor:
    """Padded at its far ends, with a value or else with its edge."""
    amounts = [
        n for old, new in zip(x.shape[:1:-1], shape[::-1], strict=True) for n in (0, new - old)
    ]
    mode = "replicate" if value is None else "constant"
    return pb.pad(x, amounts, mode, value) if any(amounts) else x


def differences(x: pb.Tensor) -> Vectors:
    """The next pixel less the previous, along x, y and z. An edge is its own neighbour."""
    rank = x.ndim - 2
    padded, inner = pb.pad(x, (1, 1) * rank, mode="replicate"), (slice(1, -1),) * rank

    def moved(axis: int, part: slice) -> pb.Tensor:
        return padded[:, :, *inner[:axis], part, *inner[axis + 1 :]]

    return tuple(
        moved(axis, slice(2, None)) - moved(axis, slice(-2)) for axis in reversed(range(rank))
    )


def ramps(shape: Shape, device: str) -> Vectors:
    """Each pixel's x, y and z, as tensors that broadcast."""
    return tuple(
        pb.arange(size, dtype=pb.float32, device=device).reshape(size, *(1,) * axis)
        for axis, size in enumerate(reversed(shape))
    )


def positions_of(shape: Shape, matrices: pb.Tensor, field: Vectors = ()) -> pb.Tensor:
    """(N, rank, *shape): matrices · (x, y, z, 1, *field) at each pixel."""
    return summed(terms_of(shape, matrices), field)


def terms_of(shape: Shape, matrices: pb.Tensor) -> list[pb.Tensor]:
    """Small tensors for `positions_of`: a line along each axis, and then the field's weights.

    One kernel makes all the lines, and the sum then fuses with what reads it.
    """
    rank, sizes, ones = len(shape), shape[::-1], (1,) * len(shape)
    axes, counts = np.repeat(np.arange(rank), sizes), np.concatenate([*map(np.arange, sizes)])
    steps = [*(counts * (axes == axis) for axis in range(rank)), axes == 0]
    columns, front = matrices.split(1, 2), matrices.shape[:2]
    lines = dot(columns[: rank + 1], [on_device(x, matrices.device) for x in steps]).split(sizes, 2)
    return [
        *(x.reshape(*front, *ones[axis + 1 :], -1, *ones[:axis]) for axis, x in enumerate(lines)),
        *(x.reshape(*front, *ones) for x in columns[rank + 1 :]),
    ]


def summed(terms: Sequence[pb.Tensor], field: Vectors) -> pb.Tensor:
    rank = terms[0].ndim - 2
    return total([*map(operator.mul, terms[rank:], field), *terms[:rank]])
