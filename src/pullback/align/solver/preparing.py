"""Making images ready on a device: grey, upright, standardised, and masked where they mislead."""

import functools
import math

import numpy as np

import pullback as pb
from pullback.align.errors import InputError
from pullback.align.geometry import Array, Grid, Orientation, Shape
from pullback.align.images import Image
from pullback.align.resampling import total, uploaded
from pullback.align.solver.filters import (
    TINY,
    box,
    compiled,
    extended,
    mean,
    on_device,
    ramps,
    resized,
)
from pullback.align.solver.layers import Layer, padded_shape, whole

SMALLEST_SIDE = 8
HOT_MARGIN = 0.5
"""How far past the range of its patches, as a share of that range, a pixel is hot or dead."""
BORDER_TONE = 0.25
"""In standard deviations, how near to the corner's value a border stays."""
BORDER_FLATNESS = 0.1
LEAST_SHARED_OUTLINE = 0.5
LEAST_VIEW = 0.25
"""The share of an image inside a field of view. Anything smaller is taken for an object."""
_LUMA = (0.2126, 0.7152, 0.0722)
_SAMPLES = 4096


def prepare(
    image: Image, grid: Grid, mask: Array | None, device: str, frames: Array | None = None
) -> Layer:
    """The layer for an image that lies on `grid`, or for `frames` (N, *spatial, C) like it.

    A blank frame is no error: nothing in it counts.
    """
    if sorted(image.shape)[-2] < SMALLEST_SIDE or min(image.shape) < 2:
        raise InputError(
            f"{image.name} must be at least {SMALLEST_SIDE} pixels a side, and a volume at least "
            f"2 slices thick; got shape {image.shape}"
        )
    upright, pixels = Orientation(grid), image.channels[None] if frames is None else frames
    colours, zero = _narrowed(pixels[..., :-1] if image.has_alpha else pixels, device)
    kept = [] if mask is None else [mask[None, ..., None]]
    if image.has_alpha:
        kept.append(pixels[..., -1:] > np.nan_to_num(pixels[..., -1]).max() / 2)
        if frames is None and not kept[-1].any():
            raise InputError(f"{image.name} is wholly transparent")
    weights = _LUMA if image.is_rgb else (1 / colours.shape[1],) * colours.shape[1]
    turn = tuple(upright.axes), upright.flipped
    masks = tuple(uploaded(each.view(np.uint8), device) for each in kept)
    shape = upright.grid.shape
    grey = _grey(colours, masks, weights, turn, padded_shape(shape, device))
    values, valid, facts = _cleaned(grey, on_device(zero, device))
    hidden, is_varied = facts.numpy()
    is_whole = hidden.max() == math.prod(grey.shape[2:]) - math.prod(shape)
    if frames is None and not is_varied.all():
        if not np.isfinite(image.colours).all(-1).any():
            raise InputError(f"{image.name} has only NaN or infinite pixels")
        where = " where it is not masked" * (not grey[:, :, *map(slice, shape)].isfinite().all())
        raise InputError(f"{image.name} is constant{where}, so there is nothing to align")
    values = values[:, :, *map(slice, shape)].contiguous()
    if is_whole:
        return whole(values, upright.grid)
    return Layer(*_mended(values, valid[:, :, *map(slice, shape)]), upright.grid)


def _narrowed(pixels: Array, device: str) -> tuple[pb.Tensor, float]:
    """As float32 (N, C, *spatial), shifted and scaled if need be; and what became of 0."""
    values = uploaded(pixels, device)
    if values.dtype == pb.float32:
        return values, 0.0
    step = math.ceil((pixels.size / _SAMPLES) ** (1 / (pixels.ndim - 2)))
    for some in pixels[:, *(np.s_[::step],) * (pixels.ndim - 2)], pixels:
        some = some[np.isfinite(some)].astype(np.float64)
        if some.size and some.min() < some.max():
            middle = float(np.sort(some)[some.size // 2])
            scale = float(np.abs(some - middle).max())
            shift, spread = (pb.tensor(np.array(x), device=values.device) for x in (middle, scale))
            return ((values - shift) / spread).float().to(device), -middle / scale
    return (values * 0).float().to(device), 0.0


@compiled
def _grey(
    colours: pb.Tensor,
    masks: tuple[pb.Tensor, ...],
    weights: tuple[float, ...],
    turn: tuple[Shape, Shape],
    shape: Shape,
) -> pb.Tensor:
    """Upright and padded to `shape`, with NaN for whatever is hidden."""
    grey = total([x * w for x, w in zip(colours.split(1, 1), weights, strict=False)])
    for mask in masks:
        grey = pb.where(mask > 0, grey, math.nan)
    grey = grey.permute(0, 1, *turn[0])
    return extended(grey.flip(turn[1]) if turn[1] else grey, shape, math.nan).contiguous()


@compiled
def _cleaned(grey: pb.Tensor, zero: pb.Tensor) -> tuple[pb.Tensor, pb.Tensor, pb.Tensor]:
    """The values, which of them count, and for each image: how many do not, and if they vary."""
    valid = grey.isfinite()
    grey, valid = _without_hot_pixels(grey, valid)
    low, high = _least(grey, valid), _most(grey, valid)
    # A scanner pads its field of view with one negative value, far below all that it measured.
    above = _least(grey, valid & (grey > low))
    is_padded = (low < zero) & (above < high) & (above - low > high - above)
    valid, low = valid & ~(is_padded & (grey == low)), pb.where(is_padded, above, low)
    spread = high * 0.5 - low * 0.5
    weight = (valid & (spread > 0)).float()
    values = pb.where(weight > 0, (grey * 0.5 - low * 0.5) / spread, 0.0)
    facts = (weight == 0).flatten(1).sum(1), (spread > 0).flatten()
    return _standardised(values, weight), weight, pb.stack([x.to(pb.int32) for x in facts])


def _most(x: pb.Tensor, valid: pb.Tensor | None) -> pb.Tensor:
    x = x if valid is None else pb.where(valid, x, -math.inf)
    return x.amax(tuple(range(2, x.ndim)), keepdim=True)


def _least(x: pb.Tensor, valid: pb.Tensor) -> pb.Tensor:
    return -_most(-x, valid)


def _standardised(values: pb.Tensor, weight: pb.Tensor) -> pb.Tensor:
    share = mean(weight) + TINY
    centred = (values - mean(values * weight) / share) * weight
    return centred * (mean(centred.square()) / share + TINY**2).rsqrt()


def _without_hot_pixels(grey: pb.Tensor, valid: pb.Tensor) -> tuple[pb.Tensor, pb.Tensor]:
    """Clips values far outside the range that patches of 2 pixels a side reach.

    Percentiles would not do, since they erase sparse things such as stars and beads. Hot pixels
    stay put on a sensor, and even clipped they would vote for no motion; so lone ones are masked.
    """

    def reached(x: pb.Tensor) -> pb.Tensor:
        x = pb.where(valid, x, -math.inf)
        for axis, size in enumerate(x.shape[2:], 2):
            x = pb.minimum(x.narrow(axis, 0, size - 1), x.narrow(axis, 1, size - 1))
        return _most(x.amax(2, keepdim=True), None)  # Rows of an odd length are slow to end.

    low, high = -reached(-grey), reached(grey)
    margin = pb.where(low < high, (high - low) * HOT_MARGIN, math.inf)
    low, high = (pb.where(margin < math.inf, x, 0.0) for x in (low, high))
    low, high = low - margin, high + margin
    is_hot = valid & ((grey < low) | (grey > high))
    is_lone = box(is_hot.float(), 3) < 2.5 / 3 ** (grey.ndim - 2)
    return grey.clamp(low, high), valid & ~(is_hot & is_lone)


def _masked(layer: Layer, valid: pb.Tensor) -> Layer:
    return Layer(*_mended(layer.values, valid), layer.grid)


@compiled
def _mended(values: pb.Tensor, valid: pb.Tensor) -> tuple[pb.Tensor, pb.Tensor]:
    """Specks count once they are filled in, or a sprinkling of them would spoil every window."""
    rank = values.ndim - 2
    grown = box(pb.pad(valid, (1, 1) * rank), 3) > 0.01
    closed = box(grown.float(), 3)[..., *(slice(1, -1),) * rank] > 0.99
    values = _standardised(values, valid)
    near = box(valid, 3)
    around = _filled(box(values, 3), near)
    return pb.lerp(around, values, valid), closed.float()


def _filled(weighted: pb.Tensor, valid: pb.Tensor) -> pb.Tensor:
    """Values, given times `valid`, with their holes filled from ever coarser averages.

    A hole then shows no edge for the other image to be matched to.
    """
    shape, values = weighted.shape[2:], weighted / valid.clamp(min=1e-20)
    if max(shape) == 1:
        return values
    third = tuple((size + 2) // 3 for size in shape)
    coarse = resized(_filled(resized(weighted, third), resized(valid, third)), shape)
    return pb.lerp(coarse, values, (valid * 4.0).clamp(max=1.0))


def without_shared_border(fixed: Layer, moving: Layer) -> tuple[Layer, Layer]:
    """Masks a flat border that lies on the same pixels of both, such as a round field of view.

    Its edge belongs to the instrument, and would vote for no motion.
    """
    if fixed.grid.shape != moving.grid.shape:
        return fixed, moving
    outside, facts = _shared_border(fixed.values, moving.values)
    shared, hidden, roughness = facts.numpy()
    if shared < LEAST_SHARED_OUTLINE or hidden > 1 - LEAST_VIEW or roughness > BORDER_FLATNESS:
        return fixed, moving
    inside = (box(outside, 5) == 0).float()
    return _masked(fixed, fixed.valid * inside), _masked(moving, moving.valid * inside)


@compiled
def _shared_border(fixed: pb.Tensor, moving: pb.Tensor) -> tuple[pb.Tensor, pb.Tensor]:
    """Where both have border; the share of the outline that they share, its area and roughness.

    A border is what an edge reaches, along some axis, without leaving the corner's tone.
    """
    both, rank = pb.cat([fixed, moving]), fixed.ndim - 2
    away = (both - both[..., *(slice(1),) * rank]).abs()
    beyond, same, lines = [], [], []
    for axis, ramp in enumerate(ramps(both.shape[2:], both.device), 1):
        for steps in ramp, ramp.flip(0):
            first = pb.where(away > BORDER_TONE, steps, math.inf).amin(-axis, keepdim=True)
            ours, theirs = first.split(1)
            near = pb.minimum(ours, theirs)
            has_outline = (pb.maximum(ours, theirs) > 0) & (near < math.inf)
            beyond.append(steps < near)
            same.append((has_outline & (ours == theirs)).float().sum())
            lines.append(has_outline.float().sum())
    outside = functools.reduce(pb.logical_or, beyond).float()
    area = outside.mean()
    facts = total(same) / (total(lines) + 1), area, (away * outside).mean() / (area + TINY)
    return outside, pb.stack(facts)
