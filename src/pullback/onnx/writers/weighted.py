"""Weighted sums of samples. ONNX has none, so the samples are taken one by one."""

import functools
import itertools
import math
import operator
from typing import Any

import pullback as pb
from pullback import ir
from pullback.autodiff import dispatch
from pullback.dtypes import widened
from pullback.onnx.writers.writer import Writer, writes
from pullback.ops.weighted import PRIMES, Weighted
from pullback.tensors.core import Tensor


@writes(ir.TableSample)
def table_sample(w: Writer, op: ir.TableSample, table: Tensor, weights: Tensor, *at: Tensor) -> Any:
    if len(at) > 1:
        return NotImplemented
    return (_samples(op, table, at[0]) * weights[..., None]).sum(3)


@writes(ir.TableProducts)
def table_products(w: Writer, op: ir.TableProducts, *inputs: Tensor) -> Any:
    table, values, _, grid, *directions = inputs
    if directions or op.slopes:
        return NotImplemented
    return (_samples(op, table, grid) * values[:, :, :, None]).sum(4)


@writes(ir.TableSplat)
def table_splat(w: Writer, op: ir.TableSplat, values: Tensor, weights: Tensor, *at: Tensor) -> Any:
    """Only into the windows of one level, as `splat` does."""
    if not op.window or len(op.shapes) > 1:
        return NotImplemented
    pixels, sizes = _windows(op, at[0]), op.shapes[0][::-1]
    inside = pb.minimum(pixels.nan_to_num().clamp(min=0), pixels.new_tensor(sizes) - 1)
    strides = itertools.accumulate((1, *sizes), operator.mul)
    steps = map(operator.mul, inside.long().unbind(-1), strides)
    terms = values[:, :, :, None] * weights[..., None]
    terms = pb.where((inside == pixels).all(-1, keepdim=True), terms, 0)
    rows = functools.reduce(operator.add, steps)[..., None].expand(terms.shape)
    table = terms.new_zeros(len(values), op.rows, *values.shape[2:])
    return table.scatter_add(1, *(x.transpose(2, 3).flatten(1, 2) for x in (rows, terms)))


def _windows(op: Weighted, points: Tensor) -> Tensor:
    """The pixels of each point's window, as further points."""
    steps = range(1 - op.window // 2, 1 + op.window // 2)
    window = points.new_tensor([*itertools.product(steps, repeat=op.rank)])
    return pb.flatten(points.floor()[..., None, :] + window, 3, 4)


def _samples(op: Weighted, table: Tensor, grid: Tensor) -> Tensor:
    """(N, Q, heads, one for each weight, C)."""
    table, grid = table.to(widened(table.dtype)), grid.to(widened(table.dtype))
    if op.hashed_rows:
        levels = zip(table.split(1, 2), grid.split(1, 2), op.shapes, strict=True)
        return pb.cat([_hashed(op, rows, points, shape[0]) for rows, points, shape in levels], 2)
    images = table.permute(0, 2, 3, 1).split([*map(math.prod, op.shapes)], 3)
    grids = (2 * grid - 1 if op.coordinates == "unit" else grid).split(op.counts, 3)
    options = ("bilinear", op.padding_mode, op.align_corners)
    parts = []
    for image, points, shape in zip(images, grids, op.shapes, strict=True):
        points = _windows(op, points) if op.window else points
        (batch, queries, heads, count, rank), channels = points.shape, table.shape[3]
        flat = points.transpose(1, 2).reshape(
            batch * heads, *[1] * (rank - 1), queries * count, rank
        )
        image = image.reshape(batch * heads, channels, *shape)
        found = pb.grid_sample(image, flat, *options, normalized=op.coordinates != "pixels")
        parts.append(found.reshape(batch, heads, channels, queries, count).permute(0, 3, 1, 4, 2))
    return pb.cat(parts, 3)


def _hashed(op: Weighted, table: Tensor, points: Tensor, size: int) -> Tensor:
    """The samples of one head, by a gather for each tap."""
    if op.coordinates != "pixels":
        unit = points if op.coordinates == "unit" else (points + 1) / 2
        points = unit * (size - 1) if op.align_corners else unit * size - 0.5
    points = points.clamp(0, size - 1) if op.padding_mode == "border" else points.clamp(-1, size)
    first, is_dense = points.nan_to_num().floor(), size**op.rank <= op.hashed_rows
    factors = [size**axis for axis in range(op.rank)] if is_dense else PRIMES
    terms = []
    for corner in itertools.product(range(2), repeat=op.rank):
        pixel = first + points.new_tensor(corner)
        inside = pixel.clamp(0, size - 1)
        shares = (1 - (points - pixel).abs()) * (inside == pixel)
        steps = map(operator.mul, inside.long().unbind(-1), factors)
        row = functools.reduce(operator.add if is_dense else operator.xor, steps) % op.hashed_rows
        found = dispatch.apply(ir.Gather(1), table, row.expand(-1, -1, -1, table.shape[3]))
        terms.append(functools.reduce(operator.mul, shares.unbind(-1), found))
    return sum(terms[1:], terms[0])[:, :, :, None]
