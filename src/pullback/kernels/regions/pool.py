"""`RoiPool` and its transpose, which finds the maxima again so that the tape holds no indices."""

import math
from collections.abc import Callable, Sequence

from pullback import lang
from pullback.dtypes import float32, int32
from pullback.graph import TensorType
from pullback.kernels.regions.boxes import (
    Box,
    Boxes,
    Extent,
    Span,
    describe,
    load_box,
    plan_cover,
    sum_over_boxes,
)
from pullback.kernels.regions.channels import Run, by_channel, compute
from pullback.lang import Builder, Value, Variable
from pullback.lang.faults import fault_error
from pullback.ops.creation import Full
from pullback.ops.regions import Pooling, RoiPool, RoiPoolBackward
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand

_SLACK = 2.0**-5
"""Bounds the rounding of a bin number in float32."""
_TYPICAL_WINDOW = 16
"""Pixels in a bin."""


def _rounded(x: Value) -> Value:
    """To the nearest integer, with halves away from zero."""
    whole = lang.trunc(x)
    return (whole + lang.trunc((x - whole) * 2.0)).to(int32)


def _reach(extent: Extent) -> Span:
    """Both corners are inside the box, and it has at least one pixel."""
    first = _rounded(extent.low)
    return first, lang.maximum(_rounded(extent.high), first) + 1


def _window(extent: Extent, bin: Value) -> Span:
    """The pixels that a bin overlaps. The edges are exact, and no product overflows."""
    (first, end), bins, bin = _reach(extent), extent.bins, bin.to(int32)
    whole, rest = divmod(end - first, bins)
    low = first + bin * whole + bin * rest // bins
    high = first + (bin + 1) * whole + lang.ceil_div((bin + 1) * rest, bins)
    return lang.maximum(low, 0), lang.minimum(high, extent.size)


def _bins_near(extent: Extent, pixel: Value) -> Span:
    """The bins that overlap a pixel of the box, and perhaps their neighbours."""
    first, end = _reach(extent)
    rate = extent.bins.to(float32) / (end - first).to(float32)
    at = (pixel.to(int32) - first).to(float32)
    low, high = lang.floor(at * rate - _SLACK), lang.ceil((at + 1.0) * rate + _SLACK)
    return lang.maximum(low.to(int32), 0), lang.minimum(high.to(int32), extent.bins)


def _at_maximum(
    k: Builder,
    run: Run,
    input: TensorRef,
    box: Box,
    read: Callable[[Value, Value], Value],
    empty: Value,
) -> Value:
    """`read(y, x)` at the bin's first maximum, or at its first pixel if none is above -inf."""
    (top, bottom), (left, right) = map(_window, box.extents, run.place[1:])
    chosen = k.variable(empty, lanes=run.lanes)
    with k.when((top < bottom) & (left < right) & ~box.lost):
        chosen.value = read(top, left)
        best = k.variable(-math.inf, box.extents[0].low.dtype, run.lanes)
        for y in k.range(top, bottom):
            for x in k.range(left, right):
                value = run.load(input, box.image, y, x)
                chosen.value = lang.where(value > best.value, read(y, x), chosen.value)
                best.value = lang.maximum(value, best.value)
    return chosen.value


def _pixel_number(boxes: Boxes, y: Value, x: Value) -> Value:
    width: Value = boxes.sizes[1]
    return y.to(int32) * width.to(int32) + x.to(int32)


def _image(p: PlanBuilder, op: Pooling, x: Operand, boxes: Operand) -> Operand:
    return by_channel(p, x, boxes.shape[0] * math.prod(op.output_size) * _TYPICAL_WINDOW)


def plan_roi_pool(
    p: PlanBuilder, op: RoiPool, input: Operand, boxes: Operand, *values: Operand
) -> Operand:
    result = op.infer(input, boxes, *values)
    if input.size == 0:
        raise fault_error(op.caller)  # There are boxes, but no image.
    images = [_image(p, op, x, boxes) for x in (input, *values)]
    return compute(p, _roi_pool, result, images, describe(op, boxes, input.shape), like=input)


def _roi_pool(k: Builder, run: Run, tensors: Sequence[TensorRef], boxes: Boxes) -> Value:
    """A bin scans its window of the first tensor, and reads the last one at the maximum."""
    input, values, box = tensors[0], tensors[-1], load_box(k, boxes, run.place[0])
    empty = lang.where(box.lost, box.missing(boxes.scale.dtype), 0.0)
    return _at_maximum(k, run, input, box, lambda y, x: run.load(values, box.image, y, x), empty)


def plan_roi_pool_backward(
    p: PlanBuilder, op: RoiPoolBackward, input: Operand, boxes: Operand, output_grad: Operand
) -> Operand:
    result = op.infer(input, boxes, output_grad)
    if output_grad.size == 0:
        return p.apply(Full(result.shape, 0.0, result.dtype))
    described, numbers = describe(op, boxes, input.shape), TensorType(output_grad.shape, int32)
    maxima = compute(p, _find_maxima, numbers, [_image(p, op, input, boxes)], described)
    tensors = [by_channel(p, x) for x in (output_grad, maxima)]
    cover = plan_cover(p, described, _reach)
    return compute(p, _roi_pool_backward, result, tensors, described, cover, like=input)


def _find_maxima(k: Builder, run: Run, tensors: Sequence[TensorRef], boxes: Boxes) -> Value:
    """As `_roi_pool`, but gives the number of the maximum's pixel, or -1 if the bin has none."""
    box, none = load_box(k, boxes, run.place[0]), lang.constant(-1, int32)
    return _at_maximum(k, run, tensors[0], box, lambda y, x: _pixel_number(boxes, y, x), none)


def _roi_pool_backward(
    k: Builder, run: Run, tensors: Sequence[TensorRef], boxes: Boxes, cover: TensorRef
) -> Value:
    """A pixel sums, box by box, the gradients of the bins near it whose maximum it is."""
    (grad, maxima), pixel = tensors, _pixel_number(boxes, *run.place[1:])

    def add(total: Variable, number: Value, extents: Sequence[Extent]) -> None:
        rows, columns = map(_bins_near, extents, run.place[1:])
        for bin_y in k.range(*rows):
            for bin_x in k.range(*columns):
                is_here = run.load(maxima, number, bin_y, bin_x) == pixel
                total.value += lang.where(is_here, run.load(grad, number, bin_y, bin_x), 0.0)

    return sum_over_boxes(k, run, boxes, cover, boxes.scale.dtype, add)
