"""Resize, in all its modes.

Each axis is a table of positions and weights, worked out on the host. Where the tables are those
of `pb.interpolate`, as in models that came from PyTorch, that runs in one pass. Otherwise each
axis is a gather and a weighted sum.
"""

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

import pullback as pb
from pullback.dtypes import DType, integer_range, widened
from pullback.errors import OptionError
from pullback.functional.arguments import read_axis, read_choice
from pullback.onnx.readers.registry import Floats, Ints, reads
from pullback.ops import cubic
from pullback.tensors.core import Tensor

Numbers = NDArray[Any]

_ROUNDINGS: dict[str, Callable[[Numbers], Numbers]] = {
    "round_prefer_floor": lambda x: np.ceil(x - 0.5),
    "round_prefer_ceil": lambda x: np.floor(x + 0.5),
    "floor": np.floor,
    "ceil": np.ceil,
}
_TRANSFORMATIONS = ("half_pixel", "half_pixel_symmetric", "pytorch_half_pixel", "align_corners",
                    "asymmetric", "tf_half_pixel_for_nn", "tf_crop_and_resize")  # fmt: skip


class _Axis(NamedTuple):
    old: int
    new: int
    scale: float
    start: float = 0.0
    end: float = 1.0


@dataclass(frozen=True)
class _Method:
    """Resize's attributes. The defaults are how it and Upsample worked before opset 11."""

    mode: str
    coordinate_transformation_mode: str = "asymmetric"
    nearest_mode: str = ""
    cubic_coeff_a: float = -0.75
    exclude_outside: int = 0
    antialias: int = 0
    extrapolation_value: float = 0.0

    @property
    def crops(self) -> bool:
        return self.coordinate_transformation_mode == "tf_crop_and_resize"

    def positions(self, axis: _Axis) -> Numbers:
        """Where each output lies in the input, with those at a whole or a half made exact."""
        old, new, scale, start, end = axis
        steps = np.arange(new, dtype=np.float64)
        centres, along = (steps + 0.5) / scale - 0.5, steps / max(new - 1, 1)
        cropped = start + (end - start) * (along if new > 1 else steps + 0.5)
        found = {
            "half_pixel": centres,
            "half_pixel_symmetric": centres + (old - new / scale) / 2,
            "pytorch_half_pixel": centres if new > 1 else steps,
            "align_corners": along * (old - 1),
            "asymmetric": steps / scale,
            "tf_half_pixel_for_nn": centres + 0.5,
            "tf_crop_and_resize": cropped * (old - 1),
        }[self.coordinate_transformation_mode]
        halves = np.round(2 * found) / 2
        return np.where(abs(found - halves) < 1e-9, halves, found)

    def nearest(self, axis: _Axis) -> Numbers:
        rounding = _ROUNDINGS[self.nearest_mode or ("ceil" if axis.scale < 1 else "floor")]
        return rounding(self.positions(axis)).clip(0, axis.old - 1).astype(np.int64)

    def taps(self, axis: _Axis) -> tuple[Numbers, Numbers]:
        """The inputs of each output, and their weights."""
        shrink = min(axis.scale, 1.0) if self.antialias else 1.0
        reach = math.ceil((1 if self.mode == "linear" else 2) / shrink)
        positions = self.positions(axis)[:, None]
        sources = np.floor(positions).astype(np.int64) + np.arange(1 - reach, reach + 1)
        weights = self._filter(abs(sources - positions) * shrink)
        if self.exclude_outside:
            weights *= (sources >= 0) & (sources < axis.old)
        totals = weights.sum(1, keepdims=True)
        return sources.clip(0, axis.old - 1), weights / np.where(totals == 0, 1, totals)

    def _filter(self, distance: Numbers) -> Numbers:
        if self.mode == "linear":
            return np.where(distance < 1, 1 - distance, 0)
        near, far = (piece(distance, self.cubic_coeff_a) for piece in (cubic.near, cubic.far))
        return np.where(distance <= 1, near, np.where(distance < 2, far, 0))


_INTERPOLATIONS: dict[tuple[str, bool | None], _Method] = {
    ("nearest", None): _Method("nearest", "asymmetric", "floor"),
    ("nearest-exact", None): _Method("nearest", "half_pixel", "round_prefer_ceil"),
    **{(mode, False): _Method(mode, "half_pixel") for mode in ("linear", "cubic")},
    **{(mode, True): _Method(mode, "align_corners") for mode in ("linear", "cubic")},
}
"""What `pb.interpolate` does for each mode and `align_corners`, given a size."""


@reads("Upsample")
def upsample(x: Tensor, scales: Floats, *, mode: str) -> Tensor:
    return resize(x, None, scales, mode=mode, nearest_mode="floor", version=11)


@reads("Resize")
def resize(
    x: Tensor,
    roi: Floats = None,
    scales: Floats = None,
    sizes: Ints = None,
    *,
    axes: Ints = None,
    keep_aspect_ratio_policy: str = "stretch",
    version: int,
    **attributes: Any,
) -> Tensor:
    method = _Method(**attributes)
    read_choice("Resize", "mode", method.mode, ("nearest", "linear", "cubic"))
    read_choice("Resize", "nearest_mode", method.nearest_mode or "floor", tuple(_ROUNDINGS))
    transformation = method.coordinate_transformation_mode
    read_choice("Resize", "the transformation", transformation, _TRANSFORMATIONS)
    if version == 10:
        roi, scales = None, roi
    listed = [read_axis("Resize", axis, x.ndim) for axis in axes or range(x.ndim)]
    olds = [x.shape[axis] for axis in listed]
    plans = dict(
        zip(listed, _read_axes(olds, scales, sizes, keep_aspect_ratio_policy), strict=True)
    )
    if method.crops:
        bounds = zip(listed, (roi or [])[: len(listed)], (roi or [])[len(listed) :], strict=True)
        plans = {axis: plans[axis]._replace(start=start, end=end) for axis, start, end in bounds}
    every = tuple(plans.get(axis, _Axis(size, size, 1.0)) for axis, size in enumerate(x.shape))
    if 0 in (shape := [axis.new for axis in every]):
        return x.new_zeros(shape)
    image = x if x.is_floating_point() or method.mode == "nearest" else x.float()
    if (options := _as_interpolation(method, every)) is not None:
        out = pb.interpolate(image, shape[2:], None, *options)
    else:
        out = _by_tables(image, method, every)
    return out if image is x else out.round().clamp(*integer_range(x.dtype)).to(x.dtype)


def _read_axes(olds: Sequence[int], scales: Floats, sizes: Ints, policy: str) -> list[_Axis]:
    given = sizes or scales or []
    if len(given) != len(olds) or not all(0 <= n < math.inf for n in given) or 0 in (scales or []):
        raise OptionError(f"needs a scale or a size for each of {len(olds)} axes; got {given}")
    if not sizes:
        pairs = zip(olds, map(_as_meant, given), strict=True)
        return [_Axis(old, int(old * scale), float(scale)) for old, scale in pairs]
    ratios = [new / max(old, 1) for old, new in zip(olds, sizes, strict=True)]
    read_choice("Resize", "the policy", policy, ("stretch", "not_larger", "not_smaller"))
    if policy == "stretch":
        return [*map(_Axis, olds, sizes, ratios)]
    ratio = min(ratios) if policy == "not_larger" else max(ratios)
    return [_Axis(old, int(old * ratio + 0.5), ratio) for old in olds]


@functools.lru_cache(256)
def _as_meant(scale: float) -> Fraction:
    """7/10 for the float32 0.7, which is a little less and would take 10 elements to 6."""
    simple = Fraction(scale).limit_denominator(1000)
    return simple if np.float32(simple) == np.float32(scale) else Fraction(scale)


def _is_kept(method: _Method, axis: _Axis) -> bool:
    if axis.old != axis.new or axis.scale != 1 or (axis.start, axis.end) != (0, 1):
        return False
    sources = method.nearest(axis) if method.mode == "nearest" else method.positions(axis)
    return np.array_equal(sources, np.arange(axis.old))


@functools.lru_cache(256)
def _as_interpolation(method: _Method, axes: tuple[_Axis, ...]) -> tuple[Any, ...] | None:
    """The mode and `align_corners` with which `pb.interpolate` gives the same, if any do."""
    if not 3 <= len(axes) <= 5 or not all(_is_kept(method, axis) for axis in axes[:2]):
        return None
    is_our_cubic = method.cubic_coeff_a == cubic.SLOPE and not method.exclude_outside
    if method.antialias or method.crops or (method.mode == "cubic" and not is_our_cubic):
        return None
    place = _Method.nearest if method.mode == "nearest" else _Method.positions
    for options, ours in _INTERPOLATIONS.items():
        if ours.mode == method.mode and all(
            np.allclose(place(method, x), place(ours, x._replace(scale=x.new / x.old)), 0, 1e-9)
            for x in axes[2:]
        ):
            return options
    return None


def _by_tables(x: Tensor, method: _Method, axes: tuple[_Axis, ...]) -> Tensor:
    out, fills = x, []
    for number, axis in enumerate(axes):
        if _is_kept(method, axis):
            continue
        sources, weights, outside = _table(method, axis, widened(x.dtype), x.device)
        trailing = [1] * (x.ndim - number - 1)
        out = out.index_select(number, sources)
        if weights is not None:
            terms = out.unflatten(number, weights.shape) * weights.reshape(
                *weights.shape, *trailing
            )
            out = terms.sum(number + 1)
        if outside is not None:
            fills.append(outside.reshape(-1, *trailing))
    for outside in fills:
        out = pb.where(outside, method.extrapolation_value, out)
    return out.to(x.dtype)


@functools.lru_cache(64)
def _table(
    method: _Method, axis: _Axis, dtype: DType, device: str
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """On the device: the inputs to read, their weights, and the outputs that lie outside."""
    sources, weights = (
        (method.nearest(axis), None) if method.mode == "nearest" else method.taps(axis)
    )
    positions = method.positions(axis)
    outside = (positions < 0) | (positions > axis.old - 1)
    has_fill = method.crops and outside.any()
    return (
        pb.tensor(sources.ravel(), dtype=pb.int32, device=device),
        None if weights is None else pb.tensor(weights, dtype=dtype, device=device),
        pb.tensor(outside, device=device) if has_fill else None,
    )
