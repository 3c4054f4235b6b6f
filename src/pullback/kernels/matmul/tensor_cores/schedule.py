"""The tensor cores' schedule for contractions."""

import functools
from collections.abc import Sequence
from math import prod
from typing import TypeVar

from pullback import lang
from pullback.dtypes import float32
from pullback.kernels.matmul.contraction import count
from pullback.kernels.matmul.tensor_cores import results, tiles
from pullback.kernels.matmul.tensor_cores.multipliers import (
    Multiplier,
    WarpgroupMultiplier,
    WarpMultiplier,
)
from pullback.kernels.matmul.tensor_cores.staging import Loader, Ring
from pullback.kernels.matmul.tensor_cores.thirds import PlainMultiplier, ThirdsMultiplier
from pullback.kernels.matmul.tensor_cores.tiles import LINE_BYTES, Tile
from pullback.kernels.matmul.tensor_cores.walks import Product
from pullback.kernels.reduction import add_splits
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, scalars
from pullback.planning.builder import PlanBuilder
from pullback.rounding import ceil_div, round_up

_Kind = TypeVar("_Kind", bound=Multiplier)
_BAND = 8
"""Columns of tiles that run together, so that a wave of workgroups shares both factors in cache."""


def multiply(p: PlanBuilder, product: Product, room: int) -> None:
    """Plans the product, with less than `room` bytes of workspace."""
    tile, is_transposed, splits = tiles.choose(p.target, product, room)
    product = product.transposed() if is_transposed else product
    dtype, out = product.a.data.dtype, product.out.data
    if dtype is float32 and not product.is_strict:
        p.precision = "tf32"
    batch, rows, columns, depth = map(max, zip(*product.sizes(), strict=True))
    stretch = round_up(ceil_div(depth, splits), LINE_BYTES // dtype.itemsize)
    splits = ceil_div(depth, stretch)
    if splits > 1:
        partial = p.empty((splits, out.size), float32)
        runs = product.out.runs._replace(length=min(product.out.runs.length, 4))
        flat = partial.with_axes([(partial.size, 1)])
        product = product._replace(out=product.out._replace(data=flat, runs=runs))
    across = ceil_div(columns, tile.columns)
    bands, phases = ceil_div(across, _BAND), len(product.out.phases)
    grid = (batch, splits, bands, ceil_div(rows, tile.rows), ceil_div(across, bands), phases)
    arguments = (tile, product.for_launch(), scalars(grid), Scalar(stretch), Scalar(out.size))
    p.launch(_tensor_product, prod(grid), *arguments, threads=tile.threads)
    if splits > 1:
        add_splits(p, partial, out)


def _tensor_product(
    k: Builder, tile: Tile, x: Product, grid: Sequence[Value], stretch: Value, split_stride: Value
) -> None:
    """A workgroup sums one tile of one phase over one stretch of the depth.

    Shared memory is a ring of stages, each with 128 bytes of depth for every row and column. All
    threads start the copies for a later stage, gathering as they go, and multiply the current one;
    there is one barrier to a step. The results then leave through the same memory, in whole lines.
    If a tile of thirds has a sum that is not finite, it is summed again plainly.
    """
    batch, split, band, row_tile, column_tile, phase = lang.unravel(k.group, grid)
    top, left = row_tile * tile.rows, (band * grid[4] + column_tile) * tile.columns
    first, out_dtype = split * stretch, x.out.data.dtype
    a, b, out = (operand.walk(k, phase) for operand in (x.a, x.b, x.out))
    lines, pitch = results.staged_shape(tile, out_dtype, x.out.runs.across)
    ring = Ring(k, tile, x, least_bytes=lines * pitch * out_dtype.itemsize)
    k.keep_resident(tile.resident if tiles.has_full_runs(x) else 1)

    def summed(kind: type[_Kind]) -> _Kind:
        loaders = (
            Loader(k, x.a, a, ring.slabs[0], (batch, top, first)),
            Loader(k, x.b, b, ring.slabs[1], (batch, left, first)),
        )
        depth = lang.minimum(stretch, count(a.across) - first)
        fetch = functools.partial(ring.fetch, loaders, depth)
        for step in k.range(tile.ahead):
            fetch(step)
        initial = results.initial_sums(k, x.bias, phase, (batch, top, left), split == 0)
        multiplier = kind(k, tile, *ring.slabs, initial)
        multiplier.run(ring, lang.ceil_div(depth, ring.line), fetch)
        return multiplier

    with k.when((top < count(out.down)) & (left < count(out.across))):
        multiplier: Multiplier
        if tile.in_thirds:
            multiplier = summed(ThirdsMultiplier)
            with k.when(multiplier.has_failed()):
                multiplier.sums[0].value = summed(PlainMultiplier).sums[0].value
        else:
            multiplier = summed(WarpgroupMultiplier if tile.by_warpgroups else WarpMultiplier)
        blocks = list(multiplier.finish())
        staged = k.reuse(ring.shared, out_dtype)
        k.barrier()
        results.stage_results(k, staged, pitch, x.out.runs.across, blocks)
        k.barrier()
        out = out._replace(shift=out.shift + split * split_stride)
        results.store_results(k, tile, staged, x.out, out, (batch, top, left))
