"""Batches of products whose matrices are too small to fill a tile."""

from collections.abc import Sequence

from pullback import lang
from pullback.dtypes import widened
from pullback.kernels.common.mapping import Position, launch_map
from pullback.lang import Builder
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, collapse
from pullback.rounding import ceil_div, even_share, next_power_of_two

_LEAST_BATCH = 16
_MOST_SIDE, _MOST_DEPTH = 16, 32
_MOST_SCALAR_PRODUCTS = 1024
_BLOCK = 4
"""The most rows and columns whose sums a thread keeps."""


def are_tiny(a: Operand, b: Operand, out: Operand) -> bool:
    """A factor that the whole batch shares makes one large product of it."""
    rows, columns = out.shape[-2:]
    counts = (x.size // (x.shape[-2] * x.shape[-1]) for x in (a, b))
    is_small = max(rows, columns) <= _MOST_SIDE and a.shape[-1] <= _MOST_DEPTH
    is_in_vectors = b.strides[-1] == 1 or rows * columns * a.shape[-1] <= _MOST_SCALAR_PRODUCTS
    return is_small and is_in_vectors and min(counts) >= _LEAST_BATCH


def multiply_tiny(p: PlanBuilder, a: Operand, b: Operand, out: Operand) -> None:
    *batch, rows, columns = out.shape
    whole = [x.expand((*batch, *x.shape[-2:])) for x in (a, b, out)]
    merged = collapse([x.with_axes(x.axes()[:-2]) for x in whole])
    views = [x.with_axes(y.axes() + x.axes()[-2:]) for x, y in zip(whole, merged, strict=True)]
    lanes = 1
    if not p.target.is_gpu and columns > 2 and b.strides[-1] == 1:
        lanes = min(next_power_of_two(columns), p.target.lanes(widened(out.dtype)))
    block = even_share(rows, _BLOCK), 1 if lanes > 1 else even_share(columns, _BLOCK)
    if p.target.is_gpu:  # Neighbouring threads then write neighbouring elements.
        block = 1, 1
    blocks = ceil_div(rows, block[0]), ceil_div(columns, block[1] * lanes)
    shape = merged[0].shape if blocks == (1, 1) else (*merged[0].shape, *blocks)
    cost = a.shape[-1] * block[0] * block[1]
    launch_map(p, _multiply_tiny, shape, *views, block, lanes, lanes=1, cost=cost)


def _multiply_tiny(
    k: Builder,
    at: Position,
    a: TensorRef,
    b: TensorRef,
    out: TensorRef,
    block: Sequence[int],
    lanes: int,
) -> None:
    """A thread sums one block straight from memory. Past an edge it repeats the last line."""
    rank, zero = len(out.shape) - 2, lang.constant(0, k.index)
    batch, (down, across) = at.coordinates[:rank], at.coordinates[rank:] or (zero, zero)
    height, width = out.shape[rank:]
    rows = [lang.minimum(down * block[0] + i, height - 1) for i in range(block[0])]
    columns = [lang.minimum((across * block[1] + j) * lanes, width - 1) for j in range(block[1])]
    mask = lang.first_lanes(lanes, width - columns[0]) if lanes > 1 else None
    sums = [[k.variable(0.0, widened(a.dtype), lanes) for _ in columns] for _ in rows]
    for step in k.range(a.shape[-1]):
        right = [b.load((*batch, step, column), lanes, mask) for column in columns]
        for row, line in zip(rows, sums, strict=True):
            left = a.load((*batch, row, step))
            for factor, total in zip(right, line, strict=True):
                total.value = lang.fma(left, factor, total.value)
    for row, line in zip(rows, sums, strict=True):
        for column, total in zip(columns, line, strict=True):
            out.store((*batch, row, column), total.value, mask)
