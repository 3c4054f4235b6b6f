"""Pooling over boxes of an image, and choosing among boxes that overlap.

A box is (batch index, x1, y1, x2, y2), and is a constant to autodiff.
"""

from collections.abc import Iterable
from typing import ClassVar

from msgspec.structs import replace

from pullback.dtypes import int32, int64, widened
from pullback.graph import NumericOp, Op, Shape, TensorIr, TensorType, Typed
from pullback.ops.batching import (
    Batch,
    Results,
    fold,
)
from pullback.ops.rules import Call, Differentiable, Emitter, MaybeTerms, Needs, Term, only

__all__ = ["Nms", "RoiAlign", "RoiAlignBackward", "RoiPool", "RoiPoolBackward"]

FARTHEST = 2**24
"""Bounds scaled corners and the sides of an image. Beyond it float32 cannot tell pixels apart."""

# With these, the samples along a box and the products of two bin numbers fit 32-bit integers.
_MOST_BINS = 2**14
_MOST_SAMPLES = 2**10
_MOST_PIXELS = 2**30
_MOST_BOXES = 2**24
_LARGEST_FLOAT = 3.4e38


class Pooling(NumericOp, Differentiable, frozen=True, eq=False):
    """Cuts each box into `output_size` bins, after multiplying its corners by `spatial_scale`."""

    output_size: Shape
    spatial_scale: float

    caller: ClassVar[str] = "roi_pool"
    """Whose fault a bad batch index is."""

    def check_of(self, *inputs: TensorIr) -> tuple[Op, tuple[TensorIr, ...]]:
        return self, inputs

    def pooled_type(self, x: Typed, boxes: Typed) -> TensorType:
        """Checks the options and these inputs, and returns the type of the bins."""
        self.require_option(
            len(self.output_size) == 2 and all(0 < n <= _MOST_BINS for n in self.output_size),
            f"output_size must be two sizes from 1 to {_MOST_BINS:,}; got {self.output_size}",
        )
        self.require_option(
            abs(self.spatial_scale) <= _LARGEST_FLOAT,
            f"spatial_scale must be a finite float32; got {self.spatial_scale}",
        )
        self.require_dtype(
            x.dtype.is_floating_point and boxes.dtype in (x.dtype, widened(x.dtype)),
            "takes a float input, and boxes of its dtype or of float32 beside a half type; "
            f"got a {x.dtype} input and {boxes.dtype} boxes",
        )
        self.require_shape(
            len(x.shape) == 4 and all(0 < size <= FARTHEST for size in x.shape[2:]),
            f"input must be (N, C, H, W) with sides from 1 to {FARTHEST:,}; got {x.shape}",
        )
        self.require_shape(boxes.shape[1:] == (5,), f"boxes must be (K, 5); got {boxes.shape}")
        return TensorType((boxes.shape[0], x.shape[1], *self.output_size), x.dtype)


class Alignment(Pooling, frozen=True, eq=False):
    """The options of `RoiAlign` and its transpose. A `sampling_ratio` below 1 adapts to the box."""

    sampling_ratio: int
    aligned: bool

    caller: ClassVar[str] = "roi_align"

    def pooled_type(self, x: Typed, boxes: Typed) -> TensorType:
        self.require_option(
            self.sampling_ratio <= _MOST_SAMPLES,
            f"sampling_ratio must be at most {_MOST_SAMPLES:,}; got {self.sampling_ratio}",
        )
        return super().pooled_type(x, boxes)

    def transposed(self, x: Typed) -> "Alignment":
        """The transpose of this op on a first input `x`."""
        raise NotImplementedError(self.name)

    def reads(self, needs: Needs) -> Iterable[str]:
        return ("boxes",)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        if not needs[0]:
            return None, None
        return e(self.transposed(call.types[0]), only(grads), call.values["boxes"]), None

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return (None if tangents[0] is None else e(self, tangents[0], call.values["boxes"]),)

    def batched(self, b: Batch) -> Results | None:
        if b.mapped[1]:  # Shifting the batch indices would make a good one of one out of range.
            return None
        op = self
        if isinstance(self, RoiAlignBackward):
            op = replace(self, shape=(self.shape[0], b.size * self.shape[1], *self.shape[2:]))
        return b.unfold(b.apply(op, fold(b.inputs[0], 1), b.inputs[1]), 1)


class RoiAlign(Alignment, frozen=True, eq=False):
    """The mean of a regular grid of bilinear samples in each bin."""

    bad_reads_nan: bool = False
    """A bad batch index gives NaN in place of 0, for a caller that may never hear of the error."""

    input_names = ("x", "boxes")

    def infer(self, x: Typed, boxes: Typed) -> TensorType:
        return self.pooled_type(x, boxes)

    def transposed(self, x: Typed) -> Alignment:
        options = (self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)
        return RoiAlignBackward(*options, x.shape)


class RoiAlignBackward(Alignment, frozen=True, eq=False):
    """The transpose of `RoiAlign` on an input of `shape`."""

    shape: Shape

    input_names = ("output_grad", "boxes")

    def infer(self, output_grad: Typed, boxes: Typed) -> TensorType:
        x = TensorType(self.shape, output_grad.dtype)
        self.require_like("output_grad", output_grad, "bins", self.pooled_type(x, boxes))
        return x

    def transposed(self, x: Typed) -> Alignment:
        return RoiAlign(self.output_size, self.spatial_scale, self.sampling_ratio, self.aligned)


class _Maxima(Pooling, frozen=True, eq=False):
    """Both ops move their third input, or else `x` itself, to or from the maxima of `x`."""

    def pooled_type(self, x: Typed, boxes: Typed) -> TensorType:
        pooled = super().pooled_type(x, boxes)
        self.require_shape(
            x.shape[2] * x.shape[3] <= _MOST_PIXELS,
            f"an image may have at most {_MOST_PIXELS:,} pixels; got {x.shape}",
        )
        return pooled

    def reads(self, needs: Needs) -> Iterable[str]:
        return ("x", "boxes")

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        results: list[Term | None] = [None] * len(needs)
        if needs[at := _moved_input(len(needs))]:
            kind = RoiPoolBackward if isinstance(self, RoiPool) else RoiPool
            op = kind(self.output_size, self.spatial_scale)
            results[at] = e(op, call.values["x"], call.values["boxes"], only(grads))
        return results

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        if (tangent := tangents[_moved_input(len(tangents))]) is None:
            return (None,)
        return (e(self, call.values["x"], call.values["boxes"], tangent),)


def _moved_input(count: int) -> int:
    return 2 if count == 3 else 0


class RoiPool(_Maxima, frozen=True, eq=False):
    """The maximum of each bin. Given `values` like the input, it is theirs at that pixel."""

    input_names = ("x", "boxes", "values")
    optional_inputs = 1

    def infer(self, x: Typed, boxes: Typed, values: Typed | None = None) -> TensorType:
        if values is not None:
            self.require_like("values", values, "input", x)
        return self.pooled_type(x, boxes)


class RoiPoolBackward(_Maxima, frozen=True, eq=False):
    """The transpose of `RoiPool` in its values."""

    input_names = ("x", "boxes", "output_grad")

    def infer(self, x: Typed, boxes: Typed, output_grad: Typed) -> TensorType:
        self.require_like("output_grad", output_grad, "bins", self.pooled_type(x, boxes))
        return TensorType(x.shape, x.dtype)


class Nms(NumericOp, frozen=True, eq=False):
    """Greedy suppression of boxes (x1, y1, x2, y2): `count` indices of those kept, and then -1s."""

    iou_threshold: float

    input_names = ("boxes", "scores")
    output_names = ("indices", "count")

    def infer(self, boxes: Typed, scores: Typed) -> tuple[TensorType, ...]:
        self.require_option(
            abs(self.iou_threshold) <= _LARGEST_FLOAT,
            f"iou_threshold must be a finite float32; got {self.iou_threshold}",
        )
        self.require_dtype(
            boxes.dtype.is_floating_point and scores.dtype.is_floating_point,
            f"takes floats; got {boxes.dtype} boxes and {scores.dtype} scores",
        )
        self.require_shape(
            boxes.shape[1:] == (4,) and scores.shape == boxes.shape[:1],
            f"boxes must be (K, 4) and scores (K,); got {boxes.shape} and {scores.shape}",
        )
        self.require_shape(
            boxes.shape[0] <= _MOST_BOXES,
            f"takes at most {_MOST_BOXES:,} boxes; got {boxes.shape[0]:,}",
        )
        return TensorType(scores.shape, int64), TensorType((), int32)
