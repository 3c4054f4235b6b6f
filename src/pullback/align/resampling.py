"""Positions and sampling for arrays on the host, which keep their own dtypes."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

import pullback as pb
from pullback.align.geometry import Array, Matrix
from pullback.align.solver.layers import sample


def mapped(vectors: Array, linear: Matrix, offset: Matrix) -> NDArray[np.float32]:
    """linear · vectors[p] + offset · (p, 1), for `vectors` (rank, *shape) and positions p."""
    axes = [*np.indices(vectors.shape[1:], np.float64, sparse=True)[::-1], 1.0]
    result = np.empty(vectors.shape, np.float32)
    for row, (gains, slopes) in enumerate(zip(linear, offset, strict=True)):
        total = np.zeros(vectors.shape[1:])
        for weight, term in zip((*gains, *slopes), (*vectors, *axes), strict=True):
            if weight:
                total += weight * term
        result[row] = total
    return result


def resample(channels: Array, positions: Array, *, labels: bool = False) -> Array:
    """(*spatial, channels) at `positions` (rank, *points), on the CPU.

    As in ITK, an image ends half a pixel past its outer centres, and beyond that is 0.
    """
    sides = np.reshape(channels.shape[-2::-1], (-1, *(1,) * (positions.ndim - 1)))
    outside = ~((positions >= -0.5) & (positions < sides - 0.5)).all(0)
    if labels:
        nearest = np.where(outside, 0, np.floor(positions + 0.5)).astype(np.int32)
        result = channels[tuple(np.minimum(nearest, sides - 1)[::-1])]
    else:
        result = np.empty((*positions.shape[1:], channels.shape[-1]), channels.dtype)
        is_wide = np.result_type(channels.dtype, np.float32) != np.float32
        dtype = np.float64 if is_wide else np.float32
        points = pb.tensor(positions[None].astype(dtype, copy=False))
        for index in range(channels.shape[-1]):
            plane = pb.tensor(np.ascontiguousarray(channels[None, None, ..., index], dtype))
            values = sample(plane, points, "border")[0, 0].numpy()
            result[..., index] = (
                values if result.dtype.kind == "f" else _rounded(values, result.dtype)
            )
    result[outside] = 0
    return np.asarray(result)


def _rounded(values: Array, dtype: np.dtype[Any]) -> Array:
    """The greatest 64-bit integers round up as floats, and would wrap. NaN cannot be cast."""
    top = np.nextafter(values.dtype.type(np.iinfo(dtype).max + 1), 0)
    return np.asarray(np.fmin(values.round(), top))
