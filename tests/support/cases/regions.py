"""Rows for the ops on boxes, and float64 references written from their definitions."""

import itertools
import math
from fractions import Fraction

import numpy as np
import torch

import pullback as pb
from table import FLOATS, In, case, channels_last


def _tents(positions, size):
    """The weight of each pixel at each position, along a new last axis."""
    return (1 - (positions[..., None] - torch.arange(size)).abs()).clamp(min=0)


def _bin_weights(low, high, size, bins, ratio, aligned):
    length = high - low if aligned else max(high - low, 1)
    count = max(ratio if ratio > 0 else math.ceil(length / bins), 0)
    shares = (torch.arange(bins * count, dtype=torch.float64) + 0.5) / (bins * count)
    positions = (low - aligned / 2 + shares * length).reshape(bins, count)
    is_near = (positions >= -1) & (positions <= size)
    return (_tents(positions.clamp(0, size - 1), size) * is_near[..., None]).sum(1) / max(count, 1)


def roi_align(x, boxes, size, spatial_scale=1.0, sampling_ratio=-1, aligned=False):
    results = []
    for image, *corners in boxes.tolist():
        x1, y1, x2, y2 = (corner * spatial_scale for corner in corners)
        rows = _bin_weights(y1, y2, x.shape[2], size[0], sampling_ratio, aligned)
        columns = _bin_weights(x1, x2, x.shape[3], size[1], sampling_ratio, aligned)
        results.append(rows @ x[int(image)] @ columns.T)
    return torch.stack(results)


def _windows(low, high, bins):
    first, last = (int(math.copysign(math.floor(abs(x) + 0.5), x)) for x in (low, high))
    edges = [first + Fraction(max(last - first + 1, 1) * at, bins) for at in range(bins + 1)]
    pairs = itertools.pairwise(edges)
    return [slice(max(math.floor(a), 0), max(math.ceil(b), 0)) for a, b in pairs]


def roi_pool(x, boxes, size, spatial_scale=1.0):
    results = []
    for image, *corners in boxes.tolist():
        x1, y1, x2, y2 = (corner * spatial_scale for corner in corners)
        for rows, columns in itertools.product(*map(_windows, (y1, x1), (y2, x2), size)):
            window = x[int(image), :, rows, columns].flatten(1)
            results.append(window.max(1).values if window.numel() else window.sum(1))
    return torch.stack(results).reshape(len(boxes), *size, -1).permute(0, 3, 1, 2)


def nms(boxes, scores, threshold):
    areas, kept = (boxes[:, 2:] - boxes[:, :2]).prod(1), []
    for at in scores.argsort(descending=True, stable=True).tolist():
        box, others = boxes[at], boxes[kept]
        sides = torch.minimum(others[:, 2:], box[2:]) - torch.maximum(others[:, :2], box[:2])
        shared = sides.clamp(min=0).prod(1)
        if not (shared / (areas[kept] + areas[at] - shared) > threshold).any():
            kept.append(at)
    return torch.tensor(kept, dtype=torch.int64)


def deform_conv2d(x, offset, weight, bias, stride, padding, dilation, mask):
    (n, c, h, w), (o, per_group, kh, kw), size = x.shape, weight.shape, offset.shape[2:]
    moves = offset.reshape(n, -1, kh, kw, 2, *size)
    i, j, p, q = torch.meshgrid(*map(torch.arange, (kh, kw, *size)), indexing="ij")
    rows = _tents(moves[:, :, :, :, 0] + p * stride[0] - padding[0] + i * dilation[0], h)
    columns = _tents(moves[:, :, :, :, 1] + q * stride[1] - padding[1] + j * dilation[1], w)
    parts = x.reshape(n, moves.shape[1], -1, h, w)
    taps = torch.einsum("ngijpqh,ngchw,ngijpqw->ngcijpq", rows, parts, columns)
    if mask is not None:
        taps = taps * mask.reshape(n, -1, 1, kh, kw, *size)
    taps = taps.reshape(n, c // per_group, per_group, kh, kw, *size)
    filters = weight.reshape(c // per_group, -1, per_group, kh, kw)
    out = torch.einsum("gocij,ngcijpq->ngopq", filters, taps).reshape(n, o, *size)
    return out if bias is None else out + bias[:, None, None]


def random_boxes(rng, count, image, scale=1.0):
    """Boxes of all sizes around an image (N, C, H, W). Some are inside out, or miss it."""
    sides = np.array(image[:1:-1])
    first = rng.uniform(-0.3, 1.1, (count, 2)) * sides
    second = first + rng.uniform(-0.4, 1, (count, 2)) ** 3 * sides * 1.5
    return np.column_stack([rng.integers(0, image[0], count), first / scale, second / scale])


def pooled(name, x, count, size, scale=1.0, *options, dtypes=(pb.float32,), boxes_dtype=None):
    function, reference = (pb.roi_align, roi_align) if options else (pb.roi_pool, roi_pool)
    boxes = In(
        (count, 5),
        dtype=boxes_dtype,
        values=lambda rng, _: random_boxes(rng, count, x.shape, scale),
        constant=True,
    )
    return case(
        f"{function.__name__}-{name}",
        lambda _, x, boxes: function(x, boxes, size, scale, *options),
        x,
        boxes,
        dtypes=dtypes,
        reference=lambda x, boxes: reference(x, boxes, size, scale, *options),
    )


def deformed(name, x, offset, weight, *bias_and_mask, options, **more):
    def call(function, x, offset, weight, bias=None, mask=None):
        return function(x, offset, weight, bias, *options, mask)

    return case(
        f"deform_conv2d-{name}",
        lambda _, *inputs: call(pb.deform_conv2d, *inputs),
        *(x, offset, weight, *bias_and_mask),
        reference=lambda *inputs: call(deform_conv2d, *inputs),
        **more,
    )


def _between_pixels(rng, shape):
    """Offsets that stay off whole pixels in any dtype, since the gradient jumps there."""
    return rng.integers(-3, 3, shape) + rng.uniform(0.05, 0.95, shape)


IMAGE = In((2, 3, 13, 17))
DEEP = (2, 72, 9, 7)
HALF = {"dtypes": (pb.bfloat16,), "boxes_dtype": pb.float32}

CASES = [
    pooled("adaptive", IMAGE, 40, (3, 2), 1.0, -1, False, dtypes=FLOATS[:3]),
    pooled("aligned", IMAGE, 40, (2, 5), 0.25, 2, True),
    pooled("many-channels", In(DEEP), 9, (3, 3), 0.3, 0, True),
    pooled("channels-last", channels_last(2, 8, 9, 7), 9, (2, 3), 0.5, 3, False, **HALF),
    pooled("planar", IMAGE, 40, (3, 2), dtypes=FLOATS[:2]),
    pooled("channels-last", channels_last(2, 8, 9, 7), 9, (7, 3), 0.25, **HALF),
    deformed(
        "everything",
        (2, 12, 8, 7),
        In((2, 36, 4, 2), values=_between_pixels),
        (4, 6, 3, 2),
        (4,),
        (2, 18, 4, 2),
        options=((2, 3), (1, 0), (1, 2)),
    ),
    deformed(
        "channels-last",
        channels_last(1, 8, 5, 6),
        channels_last(1, 18, 5, 6, values=_between_pixels),
        (3, 8, 3, 3),
        options=((1, 1), (1, 1), (1, 1)),
        dtypes=(pb.float16,),
        second_order=False,
    ),
]
