"""Sampling at points and over boxes."""

import itertools
import math
from typing import Any

import pullback as pb
from pullback import ir
from pullback.autodiff import dispatch
from pullback.dtypes import widened
from pullback.onnx.draft import Ref
from pullback.onnx.writers.writer import Writer, writes
from pullback.ops import cubic
from pullback.tensors.core import Tensor


@writes(ir.GridSample)
def grid_sample(w: Writer, op: ir.GridSample, x: Tensor, grid: Tensor, *directions: Tensor) -> Any:
    if directions or not op.propagate_nan:
        return NotImplemented
    shape, rank = op.infer(x, grid).shape, x.ndim - 2
    x, grid = x.expand(len(grid), *x.shape[1:]), grid.to(widened(grid.dtype))
    # Runtimes lack the rest, or treat the border of a cubic in their own ways.
    is_plain_cubic = op.mode == "cubic" and op.padding_mode == "zeros" and rank < 3
    has_mode = op.padding_mode != "circular" and (
        op.mode in ("nearest", "linear") or is_plain_cubic
    )
    is_normalized = op.coordinates == "normalized"
    # Scaling a position to [-1, 1] and back could tip it to another nearest pixel.
    if not (x.is_floating_point() and has_mode and math.isfinite(op.fill)) or (
        op.mode == "nearest" and (op.fill or not is_normalized)
    ):
        return _by_gathers(op, x, _pixels(op, x, grid))
    aligned = op.align_corners and (is_normalized or op.padding_mode == "reflection")
    if not is_normalized:
        sizes = pb.tensor(x.shape[:1:-1], dtype=grid.dtype, device=x.device)
        pixels = _pixels(op, x, grid)
        grid = 2 * pixels / (sizes - 1).clamp(1) - 1 if aligned else (2 * pixels + 1) / sizes - 1
    image = x.to(grid.dtype) - op.fill if op.fill else x.to(grid.dtype)
    if rank == 1:
        image, grid = image[:, :, None], pb.pad(grid[:, None], (0, 1))
    options = {"mode": op.mode, "padding_mode": op.padding_mode, "align_corners": int(aligned)}
    made = w.node("GridSample", image, grid, **options)
    out = w.typed(made, (*shape[:2], *grid.shape[1:-1]), image).reshape(shape)
    return out + op.fill if op.fill else out


def _pixels(op: ir.GridSample, x: Tensor, grid: Tensor) -> Tensor:
    """The points in pixels, as (N, *points, rank) with x first."""
    if op.coordinates == "pixels":
        return grid
    if op.coordinates == "displacement":
        ramps = [pb.arange(size, device=x.device).to(grid.dtype) for size in x.shape[2:]]
        return grid.movedim(1, -1) + pb.stack(pb.meshgrid(ramps)[::-1], -1)
    sizes = pb.tensor(x.shape[:1:-1], dtype=grid.dtype, device=x.device)
    return (grid + 1) / 2 * (sizes - 1) if op.align_corners else ((grid + 1) * sizes - 1) / 2


def _by_gathers(op: ir.GridSample, x: Tensor, pixels: Tensor) -> Tensor:
    """A gather for each tap."""
    sizes, points = x.shape[2:], pixels.flatten(1, -2)[:, None]
    images = x.flatten(2)
    axes = [_taps(op, points[..., -1 - axis], size) for axis, size in enumerate(sizes)]
    terms = []
    for taps in itertools.product(*axes):
        flat = taps[0][0]
        for (at, _), size in zip(taps[1:], sizes[1:], strict=True):
            flat = pb.where((flat < 0) | (at < 0), -1, flat * size + at)
        # Not `gather`, which would raise on the position of a point that is not finite.
        values = dispatch.apply(ir.Gather(2), images, flat.clamp(0).expand(-1, x.shape[1], -1))
        fill = float(op.fill) if x.is_floating_point() else int(op.fill)
        term = pb.where(flat < 0, fill, values) if op.padding_mode == "zeros" else values
        for _, weight in taps if op.mode != "nearest" else ():
            term = term * weight
        terms.append(term)
    return sum(terms[1:], terms[0]).reshape(*x.shape[:2], *pixels.shape[1:-1])


def _taps(op: ir.GridSample, position: Tensor, size: int) -> list[tuple[Tensor, Any]]:
    """On one axis, each tap's pixel, or -1 outside, and its weight."""
    if op.mode == "nearest":
        if op.padding_mode == "reflection":  # Mirrored first, which decides ties.
            edge, span = (0.0, max(size - 1, 1)) if op.align_corners else (-0.5, size)
            position = span - ((position - edge) % (2 * span) - span).abs() + edge
        return [(_padded(op, position.round(), size), None)]
    cell = position.floor()
    fraction = position - cell
    weights = (
        [1 - fraction, fraction] if op.mode == "linear" else cubic.TAP_WEIGHTS[op.mode](fraction)
    )
    first = 1 - len(weights) // 2
    return [(_padded(op, cell + i, size), weight) for i, weight in enumerate(weights, first)]


def _padded(op: ir.GridSample, pixel: Tensor, size: int) -> Tensor:
    if op.padding_mode == "zeros":
        pixel = pb.where((pixel >= 0) & (pixel < size), pixel, -1.0)
    elif op.padding_mode == "border":
        pixel = pixel.clamp(0, size - 1)
    elif op.padding_mode == "circular":
        pixel = pixel % size
    else:
        period = max(2 * size - 2, 1) if op.align_corners else 2 * size
        pixel = pixel % period
        pixel = pb.where(pixel < size, pixel, period - int(not op.align_corners) - pixel)
    return pixel.long()


@writes(ir.RoiAlign)
def roi_align(w: Writer, op: ir.RoiAlign, x: Tensor, boxes: Tensor) -> Tensor:
    wide = x.to(boxes.dtype)
    made = w.node(
        "RoiAlign",
        wide,
        boxes[:, 1:],
        boxes[:, 0].long(),
        coordinate_transformation_mode="half_pixel" if op.aligned else "output_half_pixel",
        output_height=op.output_size[0],
        output_width=op.output_size[1],
        sampling_ratio=max(op.sampling_ratio, 0),
        spatial_scale=float(op.spatial_scale),
    )
    return w.typed(made, op.infer(x, boxes).shape, wide)


@writes(ir.RoiPool)
def roi_pool(w: Writer, op: ir.RoiPool, x: Tensor, boxes: Tensor, *values: Tensor) -> Tensor | Ref:
    if values:
        return NotImplemented  # type: ignore[no-any-return]
    wide, scale = x.to(boxes.dtype), float(op.spatial_scale)
    made = w.node("MaxRoiPool", wide, boxes, pooled_shape=op.output_size, spatial_scale=scale)
    return w.typed(made, op.infer(x, boxes).shape, wide)
