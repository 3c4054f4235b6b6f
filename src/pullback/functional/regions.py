"""Pooling over boxes and choosing among them, as `torchvision.ops` does."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pullback.autodiff import dispatch
from pullback.dtypes import DType, widened
from pullback.errors import AutodiffError, DTypeError, ShapeError
from pullback.functional.arguments import Ints, read_flag, read_float, read_int, read_per_axis
from pullback.functional.autocast import raised
from pullback.functional.shaping import cat
from pullback.graph import Typed
from pullback.ops.regions import Nms, RoiAlign, RoiPool
from pullback.tensors.core import Tensor

__all__ = ["nms", "roi_align", "roi_pool"]


def listed_boxes_dtype(where: str, input: Typed, boxes: Sequence[Typed]) -> DType:
    """Checks a list of boxes. They are widened, as half types cannot count a large batch."""
    if any(x.shape[1:] != (4,) for x in boxes) or (len(boxes),) > input.shape[:1]:
        raise ShapeError(
            f"{where}: a list of boxes holds at most one tensor (L, 4) for each image; "
            f"got shapes {[x.shape for x in boxes]} for an input of shape {input.shape}"
        )
    dtype = widened(input.dtype)
    if any(x.dtype not in (input.dtype, dtype) for x in boxes):
        raise DTypeError(
            f"{where}: boxes must have the input's dtype, or float32 beside a half type; "
            f"got a {input.dtype} input and boxes of {[x.dtype for x in boxes]}"
        )
    return dtype


def _read_boxes(where: str, input: Tensor, boxes: Tensor | Sequence[Tensor]) -> Tensor:
    """Boxes as (K, 5)."""
    if not isinstance(boxes, Sequence):
        return raised(boxes)
    dispatch.check_tensor(where, input, *boxes)
    boxes = [raised(x) for x in boxes]
    dtype = listed_boxes_dtype(where, input, boxes)
    if not boxes:
        return input.new_zeros(0, 5)
    images = [x.new_full((x.shape[0], 1), image, dtype=dtype) for image, x in enumerate(boxes)]
    return cat([cat(images), cat([x.to(dtype) for x in boxes])], 1)


def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """Cuts each box into bins, and averages bilinear samples of `input` (N, C, H, W) in each.

    `boxes` is (K, 5) with rows (batch index, x1, y1, x2, y2), or a list of (L, 4) for each image.
    They get no gradient, and may be float32 beside a half-precision input. The result is
    (K, C, *output_size). A bin has `sampling_ratio` samples along each axis, or if that is below 1,
    its size in pixels rounded up. Samples more than a pixel outside the image are 0. `aligned`
    moves boxes back by half a pixel and lets them be smaller than one; a box of no area then has
    no adaptive samples, and gives 0.

    A batch index that is not one of 0 to N - 1 raises. A box gives NaN, and adds nothing to the
    gradient, if a corner times `spatial_scale` is NaN or beyond ±2²⁴.
    """
    op = read_roi_align(output_size, spatial_scale, sampling_ratio, aligned)
    return dispatch.apply(op, input, _read_boxes("roi_align", input, boxes))


def read_roi_align(
    output_size: Any, spatial_scale: Any, sampling_ratio: Any, aligned: Any
) -> RoiAlign:
    """The op for torchvision's arguments to `roi_align`."""
    return RoiAlign(
        read_per_axis("roi_align", "output_size", output_size, 2),
        read_float("roi_align", "spatial_scale", spatial_scale),
        max(read_int("roi_align", "sampling_ratio", sampling_ratio), -1),
        read_flag("roi_align", "aligned", aligned),
    )


def roi_pool(
    input: Tensor, boxes: Tensor | Sequence[Tensor], output_size: Ints, spatial_scale: float = 1.0
) -> Tensor:
    """Cuts each box into bins, and takes the maximum of the pixels that each one overlaps.

    The arguments, and the boxes that give NaN, are `roi_align`'s. Scaled corners are rounded to
    pixels, which both belong to the box. The edges of bins are exact, whereas torchvision's
    rounding can add a pixel to a bin. A bin outside the image gives 0. The gradient goes to a
    bin's first maximum. NaN pixels are passed over; a bin with none above -inf gives its first.
    """
    op = RoiPool(
        read_per_axis("roi_pool", "output_size", output_size, 2),
        read_float("roi_pool", "spatial_scale", spatial_scale),
    )
    return dispatch.apply(op, input, _read_boxes("roi_pool", input, boxes))


def nms(boxes: Tensor, scores: Tensor, iou_threshold: float) -> Tensor:
    """The int64 indices of the `boxes` (K, 4) that survive non-maximum suppression, best first.

    Boxes (x1, y1, x2, y2) are taken by falling score, with NaN first and ties by lower index. One
    is dropped if its intersection over union with one already kept exceeds `iou_threshold`. Where
    that ratio is NaN, as for a NaN corner or two boxes of no area, neither drops the other.

    The size of the result is read from the device, so this waits for it and cannot be traced.
    """
    op = Nms(read_float("nms", "iou_threshold", iou_threshold))
    indices, count = dispatch.apply_all(op, (boxes, scores))
    try:
        kept = count.item()
    except AutodiffError:
        raise AutodiffError(
            "nms: cannot be traced, since the size of its result depends on the values of its "
            "inputs; call it outside the traced function"
        ) from None
    return indices[:kept]
