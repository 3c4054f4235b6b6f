"""Images as alignment sees them: grey, standardised, upright and on a device."""

import functools
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import pullback as pb
from pullback.align.errors import InputError
from pullback.align.geometry import THINNEST, Array, Grid, Matrix, Orientation, Shape, transform
from pullback.align.images import Image

SMALLEST_SIDE = 8
HOT_MARGIN = 0.5
"""How far past the range of its patches, as a share of that range, a pixel is hot or dead."""
_LUMA = (0.2126, 0.7152, 0.0722)


@dataclass(frozen=True)
class Layer:
    values: pb.Tensor
    """(1, 1, *spatial)."""
    valid: pb.Tensor
    """How much each value counts, from 0 to 1."""
    grid: Grid

    def coarsened(self, cell: float) -> "Layer":
        grid = self.grid.coarsened(cell)
        return Layer(resized(self.values, grid.shape), resized(self.valid, grid.shape), grid)

    def moved(self, motion: Matrix) -> "Layer":
        return Layer(self.values, self.valid, self.grid.moved(motion))

    def cropped(self) -> "Layer":
        """The least box that holds all that counts, and no thinner than shrinking would leave."""
        axes, box = range(2, self.valid.ndim), []
        for axis, size in zip(axes, self.grid.shape, strict=True):
            shown = np.flatnonzero(self.valid.amax([a for a in axes if a != axis]).numpy())
            margin = max(THINNEST - int(shown[-1] - shown[0]), 0) // 2
            box.append(
                slice(max(int(shown[0]) - margin, 0), min(int(shown[-1]) + margin + 1, size))
            )
        values, valid = self.values[:, :, *box], self.valid[:, :, *box]
        corner = transform(np.eye(len(box)), [part.start for part in box])
        return Layer(values, valid, Grid(tuple(values.shape[2:]), self.grid.affine @ corner))

    def values_at(self, positions: pb.Tensor) -> pb.Tensor:
        return sample(self.values, positions, "border")

    def valid_at(self, positions: pb.Tensor) -> pb.Tensor:
        return sample(self.valid, positions, "zeros")


def sample(image: pb.Tensor, positions: pb.Tensor, padding: str) -> pb.Tensor:
    """The image at `positions` (N, rank, *points), which are in its pixels."""
    return pb.grid_sample(image, positions.movedim(1, -1), padding_mode=padding, normalized=False)


def positions_of(shape: Shape, matrices: Array, device: str) -> pb.Tensor:
    """Where transforms (N, rows, rank + 1) send each pixel of a grid: (N, rows, *shape)."""
    ones = (1,) * len(shape)
    columns = pb.tensor(matrices, dtype=pb.float32, device=device).reshape(*matrices.shape, *ones)
    positions = columns[:, :, -1]
    for axis, size in enumerate(shape):
        steps = pb.tensor(np.arange(size), dtype=pb.float32, device=device).reshape(
            size, *ones[axis + 1 :]
        )
        positions = positions + columns[:, :, len(shape) - 1 - axis] * steps
    return positions


def resized(image: pb.Tensor, shape: Shape) -> pb.Tensor:
    if image.shape[2:] == shape:
        return image
    mode = "bilinear" if len(shape) == 2 else "trilinear"
    return pb.interpolate(image, shape, mode=mode, antialias=True)


def intensities(image: Image, mask: Array | None = None) -> tuple[Array, Array]:
    """The image in grey with a mean of 0 and a variance of 1, and which of its pixels count."""
    if sorted(image.shape)[-2] < SMALLEST_SIDE or min(image.shape) < 2:
        raise InputError(
            f"{image.name} must be at least {SMALLEST_SIDE} pixels a side, and a volume at least "
            f"2 slices thick; got shape {image.shape}"
        )
    grey = _grey(image)
    valid = np.isfinite(grey)
    if not valid.any():
        raise InputError(f"{image.name} has only NaN or infinite pixels")
    if image.has_alpha:
        alpha = image.channels[..., -1]
        valid &= alpha > np.nan_to_num(alpha).max() / 2
        if not valid.any():
            raise InputError(f"{image.name} is wholly transparent")
    if mask is not None:
        valid &= mask
    grey, valid = _without_hot_pixels(grey, valid)
    kept = grey[valid]
    if kept.size == 0 or kept.min() == kept.max():
        where = "" if valid.all() else " where it is not masked"
        raise InputError(f"{image.name} is constant{where}, so there is nothing to align")
    scale = np.abs(kept).max()  # Squares must stay finite, whatever the units.
    kept /= scale
    mean, deviation = float(kept.mean(dtype=np.float64)), float(kept.std(dtype=np.float64))
    standardised = np.zeros(grey.shape, np.float32)
    standardised[valid] = (kept - mean) / deviation
    return standardised, valid


def prepare(image: Image, grid: Grid, mask: Array | None, device: str) -> Layer:
    """The layer for an image that lies on `grid`."""
    upright = Orientation(grid)
    values, valid = intensities(image, mask)

    def upload(array: Array) -> pb.Tensor:
        turned = np.ascontiguousarray(upright.turn(array), np.float32)
        return pb.tensor(turned[None, None], device=device)

    if valid.all():
        return Layer(upload(values), upload(valid), upright.grid)
    # Specks count once they are filled in, or a sprinkling of them would spoil every window.
    grown = _over_patches(np.pad(valid, 2), np.maximum, 3)
    closed = _over_patches(grown, np.minimum, 3)
    return Layer(_filled(upload(values), upload(valid)), upload(closed), upright.grid)


def _grey(image: Image) -> Array:
    """Colour gives its brightness, and any other channels their mean."""
    colours = np.moveaxis(image.colours, -1, 0)
    weights = _LUMA if image.is_rgb else (1 / len(colours),) * len(colours)
    dtype = np.result_type(colours.dtype, np.float32)
    with np.errstate(invalid="ignore", over="ignore"):
        terms = (plane.astype(dtype) * w for plane, w in zip(colours, weights, strict=False))
        return np.asarray(functools.reduce(np.add, terms))


def _without_hot_pixels(grey: Array, valid: Array) -> tuple[Array, Array]:
    """Clips values far outside the range that patches of 2 pixels a side reach.

    Percentiles would not do, since they erase sparse things such as stars and beads. Hot pixels
    stay put on a sensor, and even clipped they would vote for no motion; so lone ones are masked.
    """
    known = np.where(valid, grey, np.nan)
    high = np.fmax.reduce(_over_patches(known, np.minimum, 2), axis=None)
    low = np.fmin.reduce(_over_patches(known, np.maximum, 2), axis=None)
    if not low < high:
        return grey, valid
    with np.errstate(over="ignore"):
        low, high = low - HOT_MARGIN * (high - low), high + HOT_MARGIN * (high - low)
    hot = (known < low) | (known > high)
    if not hot.any():
        return grey, valid
    crowd = _over_patches(np.pad(hot.astype(np.uint8), 1), np.add, 3)
    return grey.clip(low, high), valid & ~(hot & (crowd <= 2))


def _over_patches(array: Array, combine: Callable[[Array, Array], Array], side: int) -> Array:
    for axis in range(array.ndim):
        shifts = np.lib.stride_tricks.sliding_window_view(array, side, axis)
        array = functools.reduce(combine, np.moveaxis(shifts, -1, 0))
    return array


def _filled(weighted: pb.Tensor, valid: pb.Tensor) -> pb.Tensor:
    """Values, given times `valid`, with their holes filled from ever coarser averages.

    A hole then shows no edge for the other image to be matched to.
    """
    shape = weighted.shape[2:]
    if max(shape) == 1:
        return weighted / valid
    half = tuple((size + 1) // 2 for size in shape)
    coarse = resized(_filled(resized(weighted, half), resized(valid, half)), shape)
    trust = (valid * 4.0).clamp(max=1.0)
    return pb.lerp(coarse, weighted / valid.clamp(min=1e-20), trust)
