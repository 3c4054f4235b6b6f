"""Reading boxes, and finding those that cover a pixel.

A transpose is a gather: each pixel sums over the boxes that cover it, in their order. To find them,
each image, row and column has a bit for each box, so that three words test 32 boxes at once.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import DType, int32, uint32, widened
from pullback.graph import Shape
from pullback.kernels.common.mapping import Position, launch_map
from pullback.kernels.regions.channels import Run
from pullback.lang import Builder, Value, Variable
from pullback.ops.regions import FARTHEST, Pooling
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

WORD = 32
"""The bits of an int32, and so the boxes that are tested at once."""
Span = tuple[Value, Value]
"""The first of some pixels, bins or samples, and the one after the last."""


class Boxes(NamedTuple):
    """Its fields are operands and scalars in a planner, and tensors and values in a kernel."""

    tensor: Any
    scale: Any
    batch: Any
    sizes: tuple[Any, ...]
    bins: tuple[Any, ...]
    caller: str


class Extent(NamedTuple):
    """A box along one axis of the image: its scaled corners, and the pixels and bins there are."""

    low: Value
    high: Value
    size: Value
    bins: Value


class Box(NamedTuple):
    image: Value
    lost: Value
    """It has no image or no position. Its image and corners read 0, so that they are safe."""
    extents: list[Extent]
    has_image: Value

    def missing(self, dtype: DType, *, bad_reads_nan: bool = False) -> Value:
        """What a lost box reads. With no image it is 0, so that a GPU trains on no NaN."""
        return lang.where(self.has_image | bad_reads_nan, math.nan, lang.constant(0, dtype))


def describe(op: Pooling, boxes: Operand, input: Shape) -> Boxes:
    scale = Scalar(float(op.spatial_scale), widened(boxes.dtype))
    sizes = Scalar(input[0]), scalars(input[2:]), scalars(op.output_size)
    return Boxes(boxes, scale, *sizes, op.caller)


def load_extents(boxes: Boxes, number: Value) -> list[Extent]:
    """The rows and the columns of a box that is known not to be lost."""
    x1, y1, x2, y2 = (boxes.tensor.load((number, at)) * boxes.scale for at in range(1, 5))
    axes = zip((y1, x1), (y2, x2), boxes.sizes, boxes.bins, strict=True)
    return [Extent(low, high, size.to(int32), bins.to(int32)) for low, high, size, bins in axes]


def load_box(k: Builder, boxes: Boxes, number: Value) -> Box:
    index, extents = boxes.tensor.load((number, 0)), load_extents(boxes, number)
    checks = [lang.isfinite(index), index == lang.floor(index)]
    checks += [index >= 0.0, index < boxes.batch.to(index.dtype)]
    k.require(has_image := lang.all_of(checks), boxes.caller)
    checks += [lang.isfinite(x) & (abs(x) <= FARTHEST) for extent in extents for x in extent[:2]]
    lost = ~lang.all_of(checks)
    safe = [
        x._replace(low=lang.where(lost, 0.0, x.low), high=lang.where(lost, 0.0, x.high))
        for x in extents
    ]
    return Box(lang.where(lost, 0.0, index).to(k.index), lost, safe, has_image)


def plan_cover(p: PlanBuilder, boxes: Boxes, reach: Callable[..., Span], *args: object) -> Operand:
    """The bits of each image, row and column. `reach(extent, *args)` bounds a box's pixels."""
    lines = sum(size.value for size in (boxes.batch, *boxes.sizes))
    cover = p.empty((lines, ceil_div(boxes.tensor.shape[0], WORD)), int32)
    view, lanes = cover.permute((1, 0)), 1 if p.target.is_gpu else WORD
    launch_map(p, _mark_boxes, view.shape, view, boxes, reach, *args, lanes=lanes, cost=WORD)
    return cover


def _mark_boxes(
    k: Builder,
    at: Position,
    cover: TensorRef,
    boxes: Boxes,
    reach: Callable[..., Span],
    *args: object,
) -> None:
    """Each lane fills one word of one line, by testing the word's boxes in turn."""
    first, bits = at.coordinates[0] * WORD, k.variable(0, uint32, at.lanes)
    for number in k.range(first, lang.minimum(first + WORD, boxes.tensor.shape[0])):
        box = load_box(k, boxes, number)
        covers, line = at.last == box.image, at.last - boxes.batch
        for extent in box.extents:
            low, high = reach(extent, *args)
            covers |= (line >= lang.maximum(low, 0)) & (line < lang.minimum(high, extent.size))
            line -= extent.size
        bits.value |= (covers & ~box.lost).to(uint32) << (number - first).to(uint32)
    at.store(cover, bits.value.bitcast(int32))


def sum_over_boxes(
    k: Builder,
    run: Run,
    boxes: Boxes,
    cover: TensorRef,
    dtype: DType,
    add: Callable[[Variable, Value, Sequence[Extent]], None],
) -> Value:
    """Calls `add(sum, number, extents)` for each box over the run's pixel, and returns the sum.

    Each word has a sum of its own, so that rounding errors grow slowly with the number of boxes.
    """
    image, y, x = run.place
    lines = (image, boxes.batch + y, boxes.batch + boxes.sizes[0] + x)
    total = k.variable(0, dtype, run.lanes)
    for word in k.range(cover.shape[1]):
        in_image, in_row, in_column = (cover.load((line, word)) for line in lines)
        bits = k.variable((in_image & in_row & in_column).bitcast(uint32))
        with k.when(bits.value != 0):
            part = k.variable(0, dtype, run.lanes)
            with k.loop():
                left = bits.value
                number = word * WORD + lang.count_bits((left - 1) & ~left).to(k.index)
                add(part, number, load_extents(boxes, number))
                bits.value = left & (left - 1)
                k.break_if(bits.value == 0)
            total.value += part.value
    return total.value
