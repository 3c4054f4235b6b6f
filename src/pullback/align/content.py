"""What an image's values say about how to warp it: its background, and whether they are labels."""

import numpy as np

from pullback.align.errors import InputError
from pullback.align.geometry import Array
from pullback.align.images import Image

_SAMPLES = 1 << 15
_AIR, _BETWEEN = (-1100, -900), (-600, -400)
"""In Hounsfield units. A CT has much of the first, and little between that and tissue."""
_FEW_VALUES = 8
_FLAT_SHARE = 0.8
"""Of neighbouring pixels outside the background, those that agree in a map of labels."""


def fill_for(image: Image, fill: float | None, *, labels: bool = False) -> Array:
    """Each channel's value where the image does not reach: `fill`, or else its background."""
    pixels = image.channels
    if fill is None:
        return _background(image, labels=labels)
    if isinstance(fill, bool | np.bool_):
        fill = int(fill)
    with np.errstate(all="ignore"):
        value = np.asarray(fill).astype(pixels.dtype) if np.isreal(fill) else None
    if value is None or value.ndim or (pixels.dtype.kind != "f" and value != fill):
        raise InputError(f"the fill must fit the {pixels.dtype} of {image.name}; got {fill!r}")
    return np.full(pixels.shape[-1], value)


def _background(image: Image, *, labels: bool) -> Array:
    """The value of most of the border; a CT's air; or the dark or bright level of much of it.

    That is a camera's offset, or the glass of a slide. Other images have none.
    """
    pixels, count = image.channels, image.channels.shape[-1]
    sample = _thinned(pixels, _SAMPLES).reshape(-1, count)
    if image.has_alpha or (labels and not sample.any(1).all()):
        return np.zeros(count, pixels.dtype)
    faces = (np.moveaxis(pixels, axis, 0)[end] for axis in range(image.rank) for end in (0, -1))
    step = max(round((pixels.size / count / _SAMPLES) ** (1 / image.rank)), 1)
    border = np.vstack([x[(np.s_[::step],) * (image.rank - 1)].reshape(-1, count) for x in faces])
    middle = _middle(border)
    if ((border == middle) | ((border != border) & (middle != middle))).all(1).mean() > 0.5:
        return middle
    with np.errstate(all="ignore"):
        tones, edge = (part.mean(1, dtype=np.float64) for part in (sample, border))
        known = tones[np.isfinite(tones)]
        low, high = np.percentile(known, [1, 99]) if known.size else (0, 0)
        ends = edge <= low + (high - low) / 10, edge >= high - (high - low) / 10
    air, between = (sample[(a <= tones) & (tones <= b)] for a, b in (_AIR, _BETWEEN))
    if len(air) > 3 * len(between) + len(sample) / 100:  # A CT may be cropped or padded.
        return _middle(air)
    near = max(ends, key=np.count_nonzero)
    if near.mean() >= 0.25 and not labels:
        return _middle(border[near])
    # Scaled storage may have no way to say 0.
    return np.zeros(count, pixels.dtype) if image.storage is None else sample.min(0)


def _middle(rows: Array) -> Array:
    """Each column's median, as one of its own values."""
    return np.asarray(np.sort(rows, 0)[len(rows) // 2])


def _thinned(pixels: Array, count: int, whole: int = 1) -> Array:
    """About `count` entries, evenly spread, with the last `whole` axes left as they are."""
    axes = pixels.ndim - whole
    step = max(round((pixels.size / pixels.shape[-1] / count) ** (1 / axes)), 1)
    return pixels[(np.s_[::step],) * axes]


def looks_like_labels(image: Image) -> bool:
    """Whether it holds whole numbers, that are few and far apart, or lie in flat regions."""
    if image.channels.shape[-1] > 1:
        return False
    rows = _thinned(image.channels, 64 * _SAMPLES, whole=2)[..., 0]
    if rows.dtype.kind == "f" and not (rows == rows.round()).all():
        return False
    values, counts = np.unique(rows, return_counts=True)
    # Counts of photons are few too, but follow on from one another.
    if len(values) <= 2 or (len(values) <= _FEW_VALUES and np.diff(values).min() > 1):
        return len(values) > 1
    shown = rows != values[counts.argmax()]
    pairs = shown[..., 1:] & shown[..., :-1]
    agreeing = (rows[..., 1:] == rows[..., :-1]) & pairs
    return bool(agreeing.sum() > _FLAT_SHARE * pairs.sum())
