"""Padding and interpolation."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from math import inf, trunc
from typing import Any

from pullback.autodiff import dispatch
from pullback.dtypes import DType, Number, bool_
from pullback.errors import OptionError, ShapeError
from pullback.functional.arguments import (
    Ints,
    read_choice,
    read_element,
    read_flag,
    read_ints,
    read_per_axis,
)
from pullback.graph import Shape
from pullback.ops.resampling import (
    PAD_MODES,
    SMOOTH_MODES,
    Interpolate,
    InterpolateMode,
    Pad,
    PadMode,
)
from pullback.tensors.core import Tensor

__all__ = ["interpolate", "pad"]

# For each name, the op's mode and the number of spatial axes that the name implies.
_MODES: dict[str, tuple[InterpolateMode, int | None]] = {
    "nearest": ("nearest", None),
    "nearest-exact": ("nearest-exact", None),
    "linear": ("linear", None),
    "bilinear": ("linear", 2),
    "trilinear": ("linear", 3),
    "cubic": ("cubic", None),
    "bicubic": ("cubic", None),
    "area": ("area", None),
}
_MODE_NAMES = tuple(_MODES)


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: Number | None = None
) -> Tensor:
    """Pads the last axes. `pad` is (before, after) for the last axis, then the one before it...

    `mode` is "constant" (`value`, or 0), "reflect", "replicate" or "circular". Every mode takes
    any number of axes and any dtype. Negative amounts crop.
    """
    dispatch.check_tensor("pad", input)
    if value is None and type(mode) is str:
        return dispatch.apply(_zero_pad(read_ints("pad", "pad", pad), mode), input)
    return dispatch.apply(read_pad(input.dtype, pad, mode, value), input)


def read_pad(dtype: DType, pad: Any, mode: Any, value: Any) -> Pad:
    """The op for PyTorch's arguments to `pad`, on an input of `dtype`."""
    amounts = read_ints("pad", "pad", pad)
    kind: PadMode = read_choice("pad", "mode", mode, PAD_MODES)
    if len(amounts) % 2:
        raise OptionError(f"pad: needs two amounts for each axis; got {amounts}")
    number = 0 if value is None else read_element("pad", value, dtype)
    return Pad(amounts[-2::-2], amounts[::-2], kind, number)


@functools.lru_cache(256)
def _zero_pad(amounts: Shape, mode: str) -> Pad:
    """Cached, since the cache of plans finds an op far sooner by identity than by equality."""
    return read_pad(bool_, amounts, mode, None)


def interpolate(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Resamples the 1 to 3 spatial axes of (N, C, spatial), to `size` or by `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear" (also "bilinear" and "trilinear"), "cubic"
    (also "bicubic") or "area". The nearest modes take any dtype, and the others floats.
    `antialias` widens a linear or cubic filter when shrinking. A scale factor places the samples
    itself, unless `recompute_scale_factor` replaces it with the ratio of the sizes.
    """
    dispatch.check_tensor("interpolate", input)
    options = (size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    return dispatch.apply(read_interpolate(input.shape, *options), input)


def read_interpolate(
    shape: Shape,
    size: Any,
    scale_factor: Any,
    mode: Any,
    align_corners: Any,
    recompute_scale_factor: Any,
    antialias: Any,
) -> Interpolate:
    """The op for PyTorch's arguments to `interpolate`, on an input of `shape`."""
    spatial = shape[2:]
    kind, rank = _MODES[read_choice("interpolate", "mode", mode, _MODE_NAMES)]
    if not 1 <= len(spatial) <= 3 or rank not in (None, len(spatial)):
        raise ShapeError(
            f"interpolate: mode {mode!r} needs shape (N, C, spatial) with {rank or '1 to 3'} "
            f"spatial axes; got {shape}"
        )
    if align_corners is not None and kind not in SMOOTH_MODES:
        raise OptionError(f"interpolate: align_corners is for linear and cubic modes; got {mode!r}")
    if (size is None) == (scale_factor is None):
        raise OptionError(
            f"interpolate: needs either size or scale_factor; got {size!r} and {scale_factor!r}"
        )
    recomputes = read_flag("interpolate", "recompute_scale_factor", recompute_scale_factor)
    factors = None
    if size is None:
        factors = _read_factors(scale_factor, spatial)
        sizes = tuple(trunc(n * factor) for n, factor in zip(spatial, factors, strict=True))
        if recomputes or kind == "area":
            factors = None
    elif recomputes:
        raise OptionError(f"interpolate: recompute_scale_factor needs a scale_factor; got {size=}")
    else:
        sizes = read_per_axis("interpolate", "size", size, len(spatial))
    aligned = read_flag("interpolate", "align_corners", align_corners)
    return Interpolate(
        sizes, kind, aligned, read_flag("interpolate", "antialias", antialias), factors
    )


def _read_factors(given: Any, spatial: Shape) -> tuple[float, ...]:
    listed = given if isinstance(given, list | tuple) else [given] * len(spatial)
    factors = tuple(float(dispatch.as_number("interpolate", factor)) for factor in listed)
    is_valid = all(f > 0 and f * n < inf for f, n in zip(factors, spatial, strict=False))
    if len(factors) != len(spatial) or not is_valid:
        raise OptionError(
            f"interpolate: scale_factor must be one positive, finite number or {len(spatial)}; "
            f"got {given!r}"
        )
    return factors
