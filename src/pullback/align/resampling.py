"""Sampling images on a device. Arrays come back with the dtype that they went with.

Positions are (N, rank, *points), in pixels and with x first. As in ITK, an image ends half a pixel
past its outer centres.
"""

import functools
import itertools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, Literal

import numpy as np

import pullback as pb
from pullback.align.geometry import Array, Shape

Interpolation = Literal["linear", "cubic", "labels"]
_MOST_POINTS = 1 << 22
"""At a time, which bounds the memory for what lies between the steps."""


def total(terms: Iterator[pb.Tensor] | Sequence[pb.Tensor]) -> pb.Tensor:
    return functools.reduce(operator.add, terms)


def positions_under(matrices: Array, shape: Shape, device: str) -> pb.Tensor:
    """Where transforms (N, rows, rank + 1) send each pixel of a grid: (N, rows, *shape)."""
    ones = (1,) * len(shape)
    columns = pb.tensor(np.float32(matrices), device=device).reshape(*matrices.shape, *ones)
    positions = columns[:, :, -1]
    for axis, size in enumerate(shape):
        steps = pb.tensor(np.arange(size, dtype=np.float32), device=device)
        steps = steps.reshape(size, *ones[axis + 1 :])
        positions = pb.addcmul(positions, columns[:, :, len(shape) - 1 - axis], steps)
    return positions


def times(linear: Array, vectors: pb.Tensor) -> pb.Tensor:
    """A matrix times each of the vectors (N, rank, *points), with no matmul, which may round."""
    if np.array_equal(linear, np.eye(vectors.shape[1])):
        return vectors
    columns = pb.tensor(np.float32(linear.T), device=vectors.device)
    columns = columns.reshape(*columns.shape, *(1,) * (vectors.ndim - 2))
    return total([vectors[:, axis, None] * column for axis, column in enumerate(columns)])


def moved(matrix: Array, points: pb.Tensor) -> pb.Tensor:
    """Points (N, rank, *points) under a homogeneous matrix."""
    points = times(matrix[:-1, :-1], points)
    return points + per_axis(matrix[:-1, -1], points) if matrix[:-1, -1].any() else points


def per_axis(values: Any, like: pb.Tensor) -> pb.Tensor:
    """One value for each entry of the second axis of `like`."""
    shaped = np.reshape(values, (-1, *(1,) * (like.ndim - 2)))
    return pb.tensor(shaped.astype(np.float64 if like.dtype == pb.float64 else np.float32),
                     device=like.device)  # fmt: skip


def sampled(
    values: pb.Tensor, positions: pb.Tensor, mode: str = "linear", padding: str = "border"
) -> pb.Tensor:
    """Values (N, C, *spatial) at the positions. By default their edges go on outwards."""
    if positions.ndim < values.ndim:  # A list of points, as a grid of one row.
        return sampled(values, positions[:, :, None], mode, padding)[:, :, 0]
    return pb.grid_sample(values, positions.movedim(1, -1), mode, padding, normalized=False)


def inside(positions: pb.Tensor, shape: Sequence[int]) -> pb.Tensor:
    """(N, 1, *points)."""
    ends = per_axis(np.array(shape[::-1]) - 0.5, positions)
    return ((positions >= -0.5) & (positions < ends)).all(1, keepdim=True)


def uploaded(frames: Array, device: str) -> pb.Tensor:
    """Frames (N, *spatial, C) as floats (N, C, *spatial) that hold their values.

    They travel as they lie in memory, and the device converts them.
    """
    frames = np.moveaxis(frames, -1, 1)
    if frames.dtype.kind in "iu" and frames.itemsize > 2:
        frames = frames.astype(np.float64)
    if frames.itemsize > 4 and device.startswith("webgpu"):
        device = "cpu"  # WebGPU has no float64.
    order = np.argsort([-abs(stride) for stride in frames.strides], kind="stable")
    stored = np.ascontiguousarray(frames.transpose(order))
    if stored.dtype.kind == "f":
        values = pb.tensor(stored, device=device)
        values = values.float() if stored.itemsize < 4 else values
    else:  # The engine has no integers of 16 bits, so they go as bytes.
        digits = pb.tensor(stored[..., None].view(np.uint8), device=device).float()
        values = digits[..., 0]
        if stored.itemsize == 2:
            values = values + digits[..., 1] * 256.0
        if stored.dtype.kind == "i":
            span = 256.0**stored.itemsize
            values = pb.where(values >= span / 2, values - span, values)
    return values.permute(*np.argsort(order).tolist())


def downloaded(values: pb.Tensor, dtype: np.dtype[Any]) -> Array:
    """The inverse of `uploaded`. Integers are rounded, and kept in their range."""
    values = values.movedim(1, -1)
    if dtype.kind == "f":
        return np.asarray(values.numpy(), dtype)
    # The greatest 64-bit integers round up as floats, and would wrap.
    top = min(np.iinfo(dtype).max, math.nextafter(np.iinfo(dtype).max + 1, 0))
    values = values.round().clamp(float(np.iinfo(dtype).min), float(top))
    if dtype.itemsize > 2:
        return values.numpy().astype(dtype)
    high = (values * (1 / 256)).floor()
    digits = [values - high * 256.0, pb.where(high < 0, high + 256.0, high)][: dtype.itemsize]
    packed = pb.stack([digit.to(pb.uint8) for digit in digits], -1).contiguous()
    return np.ascontiguousarray(packed.numpy()).view(dtype)[..., 0]


def resample(
    frames: Array, positions: pb.Tensor, interpolation: Interpolation, fill: Array
) -> Array:
    """Frames (N, *spatial, C) at the positions, and `fill` (C,) where those lie outside."""
    if interpolation == "labels" or frames.dtype == np.bool_:
        return _voted(frames, positions, fill)
    return blended(uploaded(frames, positions.device), positions, interpolation, fill, frames.dtype)


def blended(
    values: pb.Tensor,
    positions: pb.Tensor,
    interpolation: Interpolation,
    fill: Array,
    dtype: np.dtype[Any],
) -> Array:
    """`resample` for frames that are on the device already."""
    has_holes = dtype.kind == "f" and not values.isfinite().all()
    is_cubic = interpolation == "cubic"
    parts = []
    source = pb.spline_filter(values.nan_to_num(0, 0, 0)) if is_cubic else values
    for slab in _slabs(positions.to(values.device).to(values.dtype)):
        found = _spline_at(source, slab) if is_cubic else sampled(source, slab)
        if has_holes:
            found = _around_holes(values, slab, found, is_cubic=is_cubic)
        found = pb.where(inside(slab, values.shape[2:]), found, per_axis(fill, found))
        parts.append(downloaded(found, dtype))
    return _joined(parts)


def _slabs(positions: pb.Tensor) -> Sequence[pb.Tensor]:
    rows = _MOST_POINTS // math.prod(positions.shape[3:])
    return positions.split(max(rows, 1), 2)


def _joined(parts: list[Array]) -> Array:
    return parts[0] if len(parts) == 1 else np.concatenate(parts, 1)


def _around_holes(
    values: pb.Tensor, positions: pb.Tensor, found: pb.Tensor, *, is_cubic: bool
) -> pb.Tensor:
    """NaN and infinity neither spread nor shrink: a blend takes only its finite neighbours."""
    known = values.isfinite()
    share = sampled(known.to(values.dtype), positions)
    blend = sampled(pb.where(known, values, 0.0), positions) / share
    if is_cubic:  # A spline rings for some pixels around the zeros that stood in for a hole.
        pool = pb.max_pool2d if values.ndim == 4 else pb.max_pool3d
        near = sampled(pool((~known).to(values.dtype), 9, 1, 4), positions, "nearest")
        blend = pb.where(near > 0, blend, found)
    nearest = sampled(values, positions, "nearest")
    return pb.where(nearest.isfinite(), blend, nearest)


def _corners(
    sides: Sequence[tuple[pb.Tensor, pb.Tensor]],
) -> Iterator[tuple[pb.Tensor, pb.Tensor]]:
    """The positions and weight of each corner of a cell, given those of its low and high side."""
    for corner in itertools.product(sides, repeat=sides[0][0].shape[1]):
        places = [place[:, axis] for axis, (place, _) in enumerate(corner)]
        weights = (weight[:, axis, None] for axis, (_, weight) in enumerate(corner))
        yield pb.stack(places, 1), functools.reduce(operator.mul, weights)


def _spline_at(coefficients: pb.Tensor, positions: pb.Tensor) -> pb.Tensor:
    grid = positions.movedim(1, -1)
    return pb.grid_sample(coefficients, grid, "bspline", "reflection", True, normalized=False)


def _voted(frames: Array, positions: pb.Tensor, fill: Array) -> Array:
    """Each neighbour votes for its label with its linear weight. A label is a whole pixel."""
    pixels = np.ascontiguousarray(frames).view(f"V{frames.itemsize * frames.shape[-1]}")
    table = None
    codes: Array
    if pixels.itemsize in (1, 2, 4):
        codes = pixels.view(f"i{pixels.itemsize}").astype(np.int32, copy=False)
    else:
        table, codes = np.unique(pixels.view("i8") if pixels.itemsize == 8 else pixels,
                                 return_inverse=True)  # fmt: skip
    labels = pb.tensor(codes.astype(np.int32, copy=False), device=positions.device).movedim(-1, 1)
    parts = []
    for slab in _slabs(positions):
        won = _winners(labels, slab).movedim(1, -1).numpy()
        won = won.astype(f"i{pixels.itemsize}") if table is None else table[won]
        found = np.ascontiguousarray(won).view(frames.dtype)
        found[~inside(slab, labels.shape[2:])[:, 0].numpy()] = fill
        parts.append(found)
    return _joined(parts)


def _winners(labels: pb.Tensor, positions: pb.Tensor) -> pb.Tensor:
    low = positions.floor()
    t = positions - low
    ballots = [
        (sampled(labels, place, "nearest"), weight)
        for place, weight in _corners([(low, 1 - t), (low + 1, t)])
    ]
    best, most = ballots[0][0], pb.zeros_like(ballots[0][1])
    for label, _ in ballots:
        votes = total(pb.where(label == other, weight, 0.0) for other, weight in ballots)
        best, most = pb.where(votes > most, label, best), pb.maximum(votes, most)
    return best
