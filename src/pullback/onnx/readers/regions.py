"""Pooling over boxes, and choosing among them."""

import itertools

import numpy as np

import pullback as pb
from pullback.dtypes import widened
from pullback.functional.arguments import read_choice
from pullback.onnx.readers.registry import reads
from pullback.tensors.core import Tensor


@reads("RoiAlign")
def roi_align(
    x: Tensor,
    boxes: Tensor,
    images: Tensor,
    *,
    mode: str,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
    coordinate_transformation_mode: str = "output_half_pixel",
) -> Tensor:
    origins = ("half_pixel", "output_half_pixel")
    origin = read_choice("RoiAlign", "the transformation", coordinate_transformation_mode, origins)
    boxes, size = boxes.detach().to(widened(x.dtype)), (output_height, output_width)
    if read_choice("RoiAlign", "mode", mode.lower(), ("avg", "max")) == "avg":
        listed = pb.cat([images[:, None].to(boxes.dtype), boxes], 1)
        return pb.roi_align(x, listed, size, spatial_scale, sampling_ratio, origin == "half_pixel")
    if not len(boxes):
        return x.new_zeros(0, x.shape[1], *size)
    starts, lengths = boxes[:, :2] * spatial_scale, (boxes[:, 2:] - boxes[:, :2]) * spatial_scale
    starts, lengths = (
        (starts - 0.5, lengths) if origin == "half_pixel" else (starts, lengths.clamp(1))
    )
    rows, columns = (
        _taps(starts[:, 1 - axis], lengths[:, 1 - axis], bins, sampling_ratio, x.shape[2 + axis])
        for axis, bins in enumerate(size)
    )
    return _largest_terms(x, images, rows, columns)


def _taps(
    start: Tensor, length: Tensor, bins: int, sampling_ratio: int, size: int
) -> tuple[Tensor, Tensor]:
    """The pixels that each bin's samples read on one axis, and their weights: (boxes, bins, taps).

    Boxes with fewer samples than the most repeat their last.
    """
    width = (length / bins).reshape(-1, 1, 1)
    count = pb.full_like(width, sampling_ratio) if sampling_ratio > 0 else width.ceil()
    most = sampling_ratio if sampling_ratio > 0 else max(int(count.amax().item()), 1)
    number = pb.arange(most, device=start.device).minimum(count - 1)
    within = pb.arange(bins, device=start.device)[:, None] + (number + 0.5) / count.clamp(1)
    position = start.reshape(-1, 1, 1) + within * width
    is_inside = (position >= -1) & (position <= size) & (count > 0)
    low = position.clamp(0, size - 1).floor()
    share = position.clamp(0, size - 1) - low
    weights = pb.cat([(1 - share) * is_inside, share * is_inside], 2)
    return pb.cat([low, (low + 1).clamp(max=size - 1)], 2).long(), weights


def _largest_terms(
    x: Tensor, images: Tensor, rows: tuple[Tensor, Tensor], columns: tuple[Tensor, Tensor]
) -> Tensor:
    """ONNX's "max" is not of the samples, but of the four weighted pixels that make up each."""
    batch, channels, height, width = x.shape
    (ys, row_weights), (xs, column_weights) = rows, columns
    down, across = (..., None, None), (slice(None), None, None)
    pixels = (images.reshape(-1, 1, 1) * height + ys)[down] * width + xs[across]
    values = x.movedim(1, -1).reshape(batch * height * width, channels)[pixels]
    terms = values * (row_weights[down] * column_weights[across])[..., None]
    return terms.amax((2, 4)).movedim(-1, 1).to(x.dtype)


@reads("MaxRoiPool")
def roi_pool(x: Tensor, boxes: Tensor, *, pooled_shape: list[int], spatial_scale: float) -> Tensor:
    return pb.roi_pool(x, boxes, pooled_shape, spatial_scale)


@reads("NonMaxSuppression")
def non_max_suppression(
    boxes: Tensor,
    scores: Tensor,
    most: int | None = None,
    iou_threshold: float | None = None,
    score_threshold: float | None = None,
    *,
    center_point_box: int,
) -> Tensor:
    """Rows of image, class and box."""
    a, b = boxes.detach().chunk(2, -1)
    corners = pb.cat(
        [a - b / 2, a + b / 2] if center_point_box else [a.minimum(b), a.maximum(b)], -1
    )
    floor = -np.inf if score_threshold is None else score_threshold
    passes = (scores > floor).numpy()
    rows = []
    for image, kind in itertools.product(*map(range, scores.shape[:2])):
        candidates = pb.tensor(np.flatnonzero(passes[image, kind]), device=boxes.device)
        kept = pb.nms(
            corners[image][candidates], scores[image, kind][candidates], iou_threshold or 0
        )
        rows += [(image, kind, box) for box in candidates[kept[: max(most or 0, 0)]].tolist()]
    return pb.tensor(np.reshape(rows, (-1, 3)), dtype=pb.int64, device=boxes.device)
