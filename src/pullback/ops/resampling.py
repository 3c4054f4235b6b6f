"""Padding and interpolation: linear maps that act on each of the last axes separately."""

from math import isfinite
from typing import Literal, get_args

from pullback.dtypes import Number
from pullback.graph import NumericOp, Shape, TensorType, Typed
from pullback.ops.batching import (
    in_own_batch,
    on_last_axes,
)
from pullback.ops.creation import check_fits
from pullback.ops.rules import Call, Emitter, Linear, MaybeTerms, Term, only

__all__ = ["Interpolate", "InterpolateBackward", "Pad", "PadBackward"]

PadMode = Literal["constant", "reflect", "replicate", "circular"]
InterpolateMode = Literal["nearest", "nearest-exact", "linear", "cubic", "area"]

PAD_MODES: tuple[str, ...] = get_args(PadMode)
NEAREST_MODES = ("nearest", "nearest-exact")
SMOOTH_MODES = ("linear", "cubic")

# Coordinates are 32-bit integers, and a filter reaches up to two lengths past the end of its axis.
LONGEST_AXIS = 2**29 - 1


class _Padding(Linear, frozen=True):
    before: tuple[int, ...]
    after: tuple[int, ...]
    mode: PadMode

    batched = on_last_axes

    def resized(self, shape: Shape, sign: int) -> Shape:
        """`shape` with the padding added, or with it taken away for a `sign` of -1."""
        self.require_option(
            self.mode in PAD_MODES, f"mode must be one of {PAD_MODES}; got {self.mode!r}"
        )
        kept = len(shape) - len(self.before)
        self.require_shape(
            kept >= 0 and len(self.before) == len(self.after),
            f"needs a pair of amounts for each of the last axes of shape {shape}; "
            f"got {self.before} before and {self.after} after",
        )
        axes = zip(shape[kept:], self.before, self.after, strict=True)
        sizes = (*shape[:kept], *(size + sign * (before + after) for size, before, after in axes))
        self.require_shape(
            all(size >= 0 for size in sizes),
            f"cannot crop more than there is; got {self.before} before and {self.after} after "
            f"the last axes of shape {shape}",
        )
        return sizes

    def check_amounts(self, unpadded: Shape) -> None:
        sizes = unpadded[len(unpadded) - len(self.before) :]
        for size, before, after in zip(sizes, self.before, self.after, strict=True):
            most = max(before, after)
            holds, rule = {
                "constant": (True, ""),
                "replicate": (size > 0, "needs an element to repeat"),
                "reflect": (most < size, "must be less than the size of its axis"),
                "circular": (
                    most <= size + min(before, 0) + min(after, 0),
                    "can wrap around only once",
                ),
            }[self.mode]
            self.require_shape(
                holds or most <= 0,
                f"{self.mode} padding {rule}; got {(before, after)} for an axis of size {size}",
            )


class Pad(_Padding, NumericOp, frozen=True, eq=False):
    """Adds elements `before` and `after` each of the last axes. A negative amount crops.

    A `value` other than 0 makes the constant mode affine; its derivatives pad with 0.
    """

    value: Number = 0

    def infer(self, x: Typed) -> TensorType:
        shape = self.resized(x.shape, 1)
        self.check_amounts(x.shape)
        self.require_option(
            self.mode == "constant" or self.value == 0,
            f"only constant padding takes a value; got {self.value} with {self.mode!r}",
        )
        check_fits(self, x.dtype, self.value)
        return TensorType(shape, x.dtype)

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        if self.mode != "constant":
            return e(PadBackward(self.before, self.after, self.mode), grad)
        before, after = (tuple(-n for n in amounts) for amounts in (self.before, self.after))
        return e(Pad(before, after, "constant"), grad)

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return (e(Pad(self.before, self.after, self.mode), only(tangents)),)


class PadBackward(_Padding, frozen=True):
    """The transpose of `Pad`: each element is the sum of those that were copied from it."""

    input_names = ("output_grad",)

    def infer(self, output_grad: Typed) -> TensorType:
        self.require_float(output_grad.dtype)
        shape = self.resized(output_grad.shape, -1)
        self.check_amounts(shape)
        return TensorType(shape, output_grad.dtype)

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return e(Pad(self.before, self.after, self.mode), grad)


class Interpolation(Linear, NumericOp, frozen=True, eq=False):
    """The options of `Interpolate` and its transpose. `size` is that of the op's own result."""

    size: Shape
    mode: InterpolateMode
    align_corners: bool = False
    antialias: bool = False
    scale_factors: tuple[float, ...] | None = None
    """These place the samples, if given, in place of the ratios of the sizes."""

    batched = in_own_batch

    def resized(self, x: Typed) -> TensorType:
        modes = get_args(InterpolateMode)
        self.require_option(self.mode in modes, f"mode must be one of {modes}; got {self.mode!r}")
        self.require_option(
            self.mode in SMOOTH_MODES or not (self.align_corners or self.antialias),
            f"align_corners and antialias are for linear and cubic modes; got {self.mode!r}",
        )
        self.require_shape(
            1 <= len(self.size) <= 3 and len(x.shape) == len(self.size) + 2,
            f"needs shape (N, C, spatial) and a size for each of 1 to 3 spatial axes; "
            f"got shape {x.shape} and size {self.size}",
        )
        self.require_shape(
            all(0 < size <= LONGEST_AXIS for size in x.shape[2:] + self.size),
            f"spatial sizes must be from 1 to {LONGEST_AXIS:,}; got {x.shape[2:]} to {self.size}",
        )
        return TensorType(x.shape[:2] + self.size, x.dtype)

    def check_scale_factors(self, old: Shape, new: Shape) -> None:
        factors = self.scale_factors
        if factors is None:
            return
        self.require_option(self.mode != "area", "the area mode takes sizes, not scale factors")
        scaled = [size * factor for size, factor in zip(old, factors, strict=False)]
        self.require_option(
            len(factors) == len(old) and all(map(isfinite, scaled)) and (*map(int, scaled),) == new,
            f"scale factors {factors} do not take size {old} to {new}",
        )

    def towards(self, kind: "type[Interpolation]", x: Typed) -> "Interpolation":
        return kind(x.shape[2:], self.mode, self.align_corners, self.antialias, self.scale_factors)


class Interpolate(Interpolation, frozen=True, eq=False):
    """Resamples the spatial axes of (N, C, spatial) to `size`."""

    def infer(self, x: Typed) -> TensorType:
        result = self.resized(x)
        self.check_scale_factors(x.shape[2:], self.size)
        self.require_dtype(
            x.dtype.is_floating_point or self.mode in NEAREST_MODES,
            f"the {self.mode} mode takes floats; got {x.dtype}",
        )
        return result

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return e(self.towards(InterpolateBackward, x), grad)


class InterpolateBackward(Interpolation, frozen=True, eq=False):
    """The transpose of `Interpolate` from an input of spatial `size`."""

    input_names = ("output_grad",)

    def infer(self, output_grad: Typed) -> TensorType:
        result = self.resized(output_grad)
        self.check_scale_factors(self.size, output_grad.shape[2:])
        self.require_float(result.dtype)
        return result

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return e(self.towards(Interpolate, x), grad)
