"""`RoiAlign` and its transpose. Both take their weights from `Samples.taps`."""

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import int32
from pullback.kernels.regions.boxes import (
    Boxes,
    Extent,
    Span,
    describe,
    load_box,
    plan_cover,
    sum_over_boxes,
)
from pullback.kernels.regions.channels import Run, by_channel, compute
from pullback.kernels.sampling.taps import Rule, locate
from pullback.lang import Builder, Term, Value, Variable
from pullback.lang.faults import fault_error
from pullback.ops.creation import Full
from pullback.ops.regions import Alignment, RoiAlign, RoiAlignBackward
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand

_SLACK = 2.0**-19
"""Bounds the rounding of a position or of its inverse, as a share of the numbers involved."""
_LEAST_STEP = 1e-20
"""Between samples, so that the step of an empty box can be inverted."""
_TYPICAL_TAPS = 16
"""Of a bin: 2×2 samples, each with 4."""

Taps = list[tuple[Value, Value]]


class Spacing(NamedTuple):
    """Options that are given at launch, so that all their values share a kernel."""

    ratio: Any
    aligned: Any


class Samples:
    """A box's evenly spaced samples along one axis, numbered through all its bins.

    Positions count from a pixel near the box, so that they are as precise anywhere in the image.
    """

    def __init__(self, extent: Extent, spacing: Spacing) -> None:
        low, high, self.size, bins = extent
        self.dtype, aligned = low.dtype, spacing.aligned != 0
        length = lang.where(aligned, high - low, lang.maximum(high - low, 1.0))
        adapted = (lang.ceil(lang.maximum(length, 0.0)).to(int32) + (bins - 1)) // bins
        self.per_bin = lang.where(spacing.ratio > 0, spacing.ratio, adapted)
        self.count = self.per_bin * bins
        self.share = 1.0 / lang.maximum(self.per_bin, 1).to(self.dtype)
        self.step = length / lang.maximum(self.count, 1).to(self.dtype)
        self.origin = lang.clamp(lang.floor(low).to(int32), 0, self.size - 1)
        self.start = low - self.origin.to(self.dtype) - aligned.to(self.dtype) * 0.5

    def position(self, sample: Value) -> Value:
        return lang.fma(sample.to(self.dtype) + 0.5, self.step, self.start)

    def relative(self, pixel: Term) -> Value:
        return (pixel - self.origin).to(self.dtype)

    def taps(self, k: Builder, sample: Value) -> tuple[Value, Taps]:
        """Whether the sample is within a pixel of the image, and its pixels with their weights."""
        x = self.position(sample)
        rule = Rule("linear", "border", False, "pixels", self.dtype, int32)
        (axis,) = locate(k, rule, [x], [self.origin], [self.size]).axes
        is_near = (x >= self.relative(-1)) & (x <= self.relative(self.size))
        return is_near, list(zip((pixel for pixel, _ in axis.taps()), axis.weights(), strict=True))

    def between(self, low: Term, high: Term) -> Span:
        """The samples from one pixel to another, and any that rounding could move there."""
        near, far = self.relative(low), self.relative(high)
        slack = (abs(self.start) + abs(near) + abs(far)) * _SLACK
        rate = 1.0 / lang.where(abs(self.step) < _LEAST_STEP, _LEAST_STEP, self.step)
        a, b = ((x - self.start) * rate for x in (near - slack, far + slack))
        ends = lang.ceil(lang.minimum(a, b) - 0.5), lang.floor(lang.maximum(a, b) + 0.5)
        first, end = (lang.clamp(x, 0.0, 2.0**30).to(int32) for x in ends)
        return lang.minimum(first, self.count), lang.minimum(end, self.count)

    def in_bin(self, k: Builder, bin: Value, span: Span) -> Iterator[Value]:
        first = bin * self.per_bin
        return k.range(lang.maximum(first, span[0]), lang.minimum(first + self.per_bin, span[1]))

    def read_by(self, k: Builder, bin: Value) -> Iterator[Taps]:
        """Loops over a bin's samples. Skipping those off the image bounds the work for any box."""
        for sample in self.in_bin(k, bin.to(int32), self.between(-1, self.size)):
            is_near, taps = self.taps(k, sample)
            with k.when(is_near):
                yield taps


class _Readers:
    """The bins of a box that read one pixel of an axis."""

    def __init__(self, samples: Samples, pixel: Value) -> None:
        self.samples, self.pixel = samples, pixel.to(int32)
        first, end = self.span = samples.between(self.pixel - 1, self.pixel + 1)
        per_bin = lang.maximum(samples.per_bin, 1)
        self.bins = first // per_bin, lang.where(first < end, lang.ceil_div(end, per_bin), 0)

    def visit(self, k: Builder) -> Iterator[tuple[Value, Value]]:
        """Loops over them, with the weight that each gives the pixel."""
        for bin in k.range(*self.bins):
            total = k.variable(0, self.samples.dtype)
            for sample in self.samples.in_bin(k, bin, self.span):
                is_near, taps = self.samples.taps(k, sample)
                for pixel, weight in taps:
                    total.value += lang.where(is_near & (pixel == self.pixel), weight, 0.0)
            with k.when(total.value != 0.0):
                yield bin, total.value * self.samples.share


def _spacing(op: Alignment) -> Spacing:
    return Spacing(Scalar(max(op.sampling_ratio, 0), int32), Scalar(int(op.aligned), int32))


def plan_roi_align(p: PlanBuilder, op: RoiAlign, input: Operand, boxes: Operand) -> Operand:
    result = op.infer(input, boxes)
    if input.size == 0:
        raise fault_error(op.caller)  # There are boxes, but no image.
    image = by_channel(p, input, boxes.shape[0] * math.prod(op.output_size) * _TYPICAL_TAPS)
    described = describe(op, boxes, input.shape)
    options = _spacing(op), op.bad_reads_nan
    return compute(p, _roi_align, result, [image], described, *options, like=input)


def _roi_align(
    k: Builder,
    run: Run,
    tensors: Sequence[TensorRef],
    boxes: Boxes,
    spacing: Spacing,
    bad_reads_nan: bool,
) -> Value:
    """Sums each row of a bin's samples on its own, which keeps large bins accurate."""
    (input,), (number, bin_y, bin_x) = tensors, run.place
    box = load_box(k, boxes, number)
    rows, columns = (Samples(extent, spacing) for extent in box.extents)
    total = k.variable(0, rows.dtype, run.lanes)
    for row_taps in rows.read_by(k, bin_y):
        part = k.variable(0, rows.dtype, run.lanes)
        for column_taps in columns.read_by(k, bin_x):
            for y, row_weight in row_taps:
                for x, column_weight in column_taps:
                    value = run.load(input, box.image, y, x)
                    part.value = lang.fma(row_weight * column_weight, value, part.value)
        total.value += part.value
    missing = box.missing(rows.dtype, bad_reads_nan=bad_reads_nan)
    return lang.where(box.lost, missing, total.value * (rows.share * columns.share))


def plan_roi_align_backward(
    p: PlanBuilder, op: RoiAlignBackward, output_grad: Operand, boxes: Operand
) -> Operand:
    result = op.infer(output_grad, boxes)
    if output_grad.size == 0:
        return p.apply(Full(result.shape, 0.0, result.dtype))
    described, spacing = describe(op, boxes, result.shape), _spacing(op)
    args = (described, plan_cover(p, described, _reach, spacing), spacing)
    grads = [by_channel(p, output_grad)]
    return compute(p, _roi_align_backward, result, grads, *args, like=output_grad)


def _reach(extent: Extent, spacing: Spacing) -> Span:
    """The pixels under the first and last samples, which may be in either order, and between."""
    samples = Samples(extent, spacing)
    a, b = (
        samples.origin + lang.floor(samples.position(sample)).to(int32)
        for sample in (lang.constant(0, int32), samples.count - 1)
    )
    return lang.minimum(lang.minimum(a, b), extent.size - 1), lang.maximum(a, b) + 2


def _roi_align_backward(
    k: Builder,
    run: Run,
    tensors: Sequence[TensorRef],
    boxes: Boxes,
    cover: TensorRef,
    spacing: Spacing,
) -> Value:
    """A pixel sums, box by box, over the bins that read it. Their weights are separable."""
    (grad,) = tensors

    def add(total: Variable, number: Value, extents: Sequence[Extent]) -> None:
        axes = zip(extents, run.place[1:], strict=True)
        rows, columns = (_Readers(Samples(extent, spacing), pixel) for extent, pixel in axes)
        for bin_y, row_weight in rows.visit(k):
            for bin_x, column_weight in columns.visit(k):
                value = run.load(grad, number, bin_y, bin_x)
                total.value = lang.fma(row_weight * column_weight, value, total.value)

    return sum_over_boxes(k, run, boxes, cover, boxes.scale.dtype, add)
