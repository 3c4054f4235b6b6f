"""Pooling over the 1 to 3 spatial axes of (N, C, spatial).

Adaptive average pooling has no op of its own: it is `Interpolate` in the area mode.
"""

from collections.abc import Iterable
from math import prod

import msgspec

from pullback.dtypes import DType, bool_, int32, int64
from pullback.graph import Op, Shape, TensorType, Typed
from pullback.ops.batching import (
    in_own_batch,
)
from pullback.ops.gathering import Gather
from pullback.ops.movement import Reshape
from pullback.ops.resampling import LONGEST_AXIS
from pullback.ops.rules import Call, Differentiable, Emitter, Linear, MaybeTerms, Needs, Term, only
from pullback.rounding import ceil_div

__all__ = [
    "AdaptiveMaxPool",
    "AdaptiveMaxPoolBackward",
    "AvgPool",
    "AvgPoolBackward",
    "MaxPool",
    "MaxPoolBackward",
]


def narrowest_indices(spatial: Shape) -> DType:
    """The dtype that numbers the positions of one image, with room for a vector past its end."""
    return int32 if prod(spatial) <= 2**30 else int64


def _check_spatial(op: Op, shape: Shape, rank: int) -> None:
    op.require_shape(
        1 <= rank <= 3 and len(shape) == rank + 2,
        f"needs shape (N, C, spatial) and options for each of 1 to 3 spatial axes; "
        f"got shape {shape} and options for {rank}",
    )
    op.require_shape(
        all(0 < size <= LONGEST_AXIS for size in shape[2:]),
        f"spatial sizes must be from 1 to {LONGEST_AXIS:,}; got {shape[2:]}",
    )


def _check_gradient(op: Op, output_grad: Typed, pooled: Shape) -> None:
    op.require_float(output_grad.dtype)
    op.require_shape(
        output_grad.shape == pooled,
        f"output_grad must have shape {pooled}; got {output_grad.shape}",
    )


class Sliding(Op, frozen=True):
    """Windows of one size, which slide over each axis."""

    kernel_size: Shape
    stride: Shape
    padding: Shape
    ceil_mode: bool
    """Whether a last window may overhang the padding, provided that it starts before it."""

    def slid(self, shape: Shape, dilation: Shape) -> Shape:
        """The shape that pooling gives to `shape`."""
        kernel, rank = self.kernel_size, len(self.kernel_size)
        _check_spatial(self, shape, rank)
        positive = {"kernel_size": kernel, "stride": self.stride, "dilation": dilation}
        for name, values in positive.items():
            self.require_option(
                len(values) == rank and all(0 < n <= LONGEST_AXIS for n in values),
                f"{name} must be from 1 to {LONGEST_AXIS:,} on each spatial axis; got {values}",
            )
        pairs = zip(self.padding, kernel, strict=False)
        self.require_option(
            len(self.padding) == rank and all(0 <= 2 * pad <= n for pad, n in pairs),
            f"padding must be from 0 to half of kernel_size {kernel}; got {self.padding}",
        )
        axes = zip(shape[2:], kernel, self.stride, self.padding, dilation, strict=True)
        counts = tuple(self._count(*axis) for axis in axes)
        self.require_shape(
            min(counts) > 0,
            f"a window of kernel_size {kernel} and dilation {dilation} must fit size "
            f"{shape[2:]} with padding {self.padding}, and hold more than padding",
        )
        return shape[:2] + counts

    def _count(self, size: int, kernel: int, stride: int, padding: int, dilation: int) -> int:
        if -padding % dilation >= size:  # The only window steps over the whole axis.
            return 0
        room = size + 2 * padding - (kernel - 1) * dilation - 1
        if not self.ceil_mode:
            return room // stride + 1
        return min(ceil_div(room, stride), (size + padding - 1) // stride) + 1


class Averaging(Sliding, Linear, frozen=True):
    """The options of `AvgPool` and its transpose."""

    count_include_pad: bool
    divisor_override: int | None
    """What each window's sum is divided by, in place of its number of elements."""

    batched = in_own_batch

    def pooled(self, shape: Shape) -> Shape:
        divisor = self.divisor_override
        self.require_option(
            divisor is None or 0 < abs(divisor) < 2**63,
            f"divisor_override must be a 64-bit integer other than 0; got {divisor}",
        )
        return self.slid(shape, (1,) * len(self.kernel_size))


class AvgPool(Averaging, frozen=True):
    """The mean of each window."""

    def infer(self, x: Typed) -> TensorType:
        self.require_float(x.dtype)
        return TensorType(self.pooled(x.shape), x.dtype)

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return e(AvgPoolBackward(**self.options, size=x.shape[2:]), grad)


class AvgPoolBackward(Averaging, frozen=True):
    """The transpose of `AvgPool` from an input of spatial `size`."""

    size: Shape

    input_names = ("output_grad",)

    def infer(self, output_grad: Typed) -> TensorType:
        shape = output_grad.shape[:2] + self.size
        _check_gradient(self, output_grad, self.pooled(shape))
        return TensorType(shape, output_grad.dtype)

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        shared = {name: getattr(self, name) for name in AvgPool.__struct_fields__}
        return e(AvgPool(**shared), grad)


def _pick(e: Emitter, x: Term, indices: Term) -> Term:
    """The elements at the flat positions `indices` in each image of `x`."""
    flat = (e(Reshape((*y.shape[:2], prod(y.shape[2:]))), y) for y in (x, indices))
    return e(Reshape(indices.shape), e(Gather(2, True), *flat))


class Maximising(Differentiable, frozen=True):
    """The largest element of each window: the first of equals, or the last NaN.

    A subclass has the option `index_dtype`. Unless that is None, a second output gives the flat
    position of each maximum within its image.
    """

    output_names = ("out", "indices")

    batched = in_own_batch

    @property
    def present_outputs(self) -> tuple[str, ...]:
        return self.output_names[: 1 if self.options["index_dtype"] is None else 2]

    def pooled(self, shape: Shape) -> Shape:
        raise NotImplementedError(self.name)

    def backward(self, size: Shape) -> Op:
        raise NotImplementedError(self.name)

    def infer(self, x: Typed) -> tuple[TensorType, ...]:
        self.require_dtype(x.dtype is not bool_, "takes numbers; got bool")
        shape, index_dtype = self.pooled(x.shape), self.options["index_dtype"]
        self.require_dtype(
            index_dtype in (None, narrowest_indices(x.shape[2:]), int64),
            f"indices must be int64, or int32 if that can number {x.shape[2:]}; got {index_dtype}",
        )
        return tuple(TensorType(shape, dtype) for dtype in (x.dtype, index_dtype) if dtype)

    def reads(self, needs: Needs) -> Iterable[str]:
        return self.present_outputs[1:] or ("x",)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        backward = self.backward(call.types[0].shape[2:])
        return (e(backward, only(grads[:1]), self._indices(e, call)),)

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return (_pick(e, only(tangents), self._indices(e, call)), None)[: len(self.present_outputs)]

    def _indices(self, e: Emitter, call: Call) -> Term:
        if "indices" in self.present_outputs:
            return call.values["indices"]
        x = call.values["x"]
        indexed = msgspec.structs.replace(self, index_dtype=narrowest_indices(x.shape[2:]))
        return e.outputs(indexed, x)[1]


class Routing(Differentiable, frozen=True):
    """Sends each of `output_grad` to the maximum of its window, which `indices` must name."""

    input_names = ("output_grad", "indices")

    batched = in_own_batch

    def routed(self, output_grad: Typed, indices: Typed, size: Shape, pooled: Shape) -> TensorType:
        _check_gradient(self, output_grad, pooled)
        self.require_shape(
            indices.shape == pooled, f"indices must have shape {pooled}; got {indices.shape}"
        )
        self.require_dtype(
            indices.dtype in (int32, int64), f"indices must be int32 or int64; got {indices.dtype}"
        )
        return TensorType(pooled[:2] + size, output_grad.dtype)

    def reads(self, needs: Needs) -> Iterable[str]:
        return ("indices",)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        return _pick(e, only(grads), call.values["indices"]), None

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return (e(self, only(tangents[:1]), call.values["indices"]),)


class MaxPool(Sliding, Maximising, frozen=True):
    """The maximum of each sliding window."""

    dilation: Shape
    index_dtype: DType | None = None

    def pooled(self, shape: Shape) -> Shape:
        return self.slid(shape, self.dilation)

    def backward(self, size: Shape) -> Op:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode, self.dilation
        return MaxPoolBackward(*window, size)


class MaxPoolBackward(Sliding, Routing, frozen=True):
    """The gradient of `MaxPool` for an input of spatial `size`."""

    dilation: Shape
    size: Shape

    def infer(self, output_grad: Typed, indices: Typed) -> TensorType:
        pooled = self.slid(output_grad.shape[:2] + self.size, self.dilation)
        return self.routed(output_grad, indices, self.size, pooled)


class AdaptiveMaxPool(Maximising, frozen=True):
    """The maximum of each of `size` windows. Window o of m holds what [o/m, (o+1)/m) touches."""

    size: Shape
    index_dtype: DType | None = None

    def pooled(self, shape: Shape) -> Shape:
        for checked in (shape, shape[:2] + self.size):
            _check_spatial(self, checked, len(self.size))
        return shape[:2] + self.size

    def backward(self, size: Shape) -> Op:
        return AdaptiveMaxPoolBackward(size)


class AdaptiveMaxPoolBackward(Routing, frozen=True):
    """The gradient of `AdaptiveMaxPool` for an input of spatial `size`."""

    size: Shape

    def infer(self, output_grad: Typed, indices: Typed) -> TensorType:
        for checked in (output_grad.shape, output_grad.shape[:2] + self.size):
            _check_spatial(self, checked, len(self.size))
        return self.routed(output_grad, indices, self.size, output_grad.shape)
