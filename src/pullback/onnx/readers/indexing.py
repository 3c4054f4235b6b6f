"""Reading and writing at positions that a tensor gives, and ops that find such positions."""

import math

import pullback as pb
from pullback.dtypes import widened
from pullback.functional.arguments import read_axis, read_choice
from pullback.graph import Shape
from pullback.onnx.readers.registry import reads
from pullback.tensors.core import Tensor

_COMBINERS = {"mul": "prod", "max": "amax", "min": "amin"}


def _from_start(index: Tensor, size: int) -> Tensor:
    return pb.where(index < 0, index + size, index)


def _flat_positions(coordinates: list[Tensor], shape: Shape) -> Tensor:
    """Row-major positions, which are negative where any coordinate is out of range."""
    flat = coordinates[0].new_zeros((), dtype=pb.int64)
    for coordinate, size in zip(coordinates, shape, strict=True):
        at = _from_start(coordinate.long(), size)
        flat = pb.where((at >= 0) & (at < size) & (flat >= 0), flat * size + at, -1)
    return flat


def _counter(like: Tensor, axis: int, rank: int) -> Tensor:
    """0, 1, 2... along one axis of `like`, in a shape that broadcasts to `rank` axes."""
    return pb.arange(like.shape[axis], device=like.device).reshape(-1, *[1] * (rank - axis - 1))


@reads("Gather")
def gather(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    return x[(*[slice(None)] * read_axis("Gather", axis, x.ndim), index)]


@reads("GatherElements")
def gather_elements(x: Tensor, index: Tensor, *, axis: int) -> Tensor:
    return x.gather(axis, _from_start(index, x.size(axis)))


def _rows(x: Tensor, index: Tensor, batch_dims: int = 0) -> tuple[Tensor, Tensor]:
    """`x` with the axes that `index` covers merged into one, and the rows that it names."""
    covered = x.shape[: batch_dims + index.shape[-1]]
    batches = [_counter(index, axis, index.ndim - 1) for axis in range(batch_dims)]
    coordinates = [*batches, *index.unbind(-1)]
    rows = _flat_positions(coordinates, covered) if covered else index.new_zeros(index.shape[:-1])
    return x.reshape(math.prod(covered), *x.shape[len(covered) :]), rows.reshape(rows.numel())


@reads("GatherND")
def gather_nd(x: Tensor, index: Tensor, *, batch_dims: int = 0) -> Tensor:
    table, rows = _rows(x, index, batch_dims)
    return table.index_select(0, rows).reshape((*index.shape[:-1], *table.shape[1:]))


@reads("ScatterND")
def scatter_nd(x: Tensor, index: Tensor, updates: Tensor, *, reduction: str = "none") -> Tensor:
    table, rows = _rows(x, index)
    updates = updates.reshape(len(rows), *table.shape[1:])
    return _scatter_rows(table, rows, updates, reduction).reshape(x.shape)


@reads("ScatterElements", "Scatter")
def scatter_elements(
    x: Tensor, index: Tensor, updates: Tensor, *, axis: int, reduction: str = "none"
) -> Tensor:
    coordinates = [_counter(index, other, x.ndim) for other in range(x.ndim)]
    coordinates[axis] = index
    rows = _flat_positions(coordinates, x.shape).flatten()
    return _scatter_rows(x.flatten(), rows, updates.flatten(), reduction).reshape(x.shape)


def _scatter_rows(table: Tensor, rows: Tensor, updates: Tensor, reduction: str) -> Tensor:
    read_choice("Scatter", "reduction", reduction, ("none", "add", "mean", *_COMBINERS))
    if reduction == "add":
        return table.index_add(0, rows, updates)
    if reduction == "mean":
        return _means(table, rows, updates, 1)[0]
    if reduction == "none":
        return overwritten(table, rows, updates)
    spread = rows.reshape(len(rows), *[1] * (table.ndim - 1)).expand(updates.shape)
    return table.scatter_reduce(0, spread, updates, _COMBINERS[reduction])


def overwritten(table: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    """`table` with these rows replaced. A row that is named twice gets the updates' mean."""
    means, counts = _means(pb.zeros_like(table), rows, updates, 0)
    return pb.where(counts > 0, means, table)


def _means(table: Tensor, rows: Tensor, updates: Tensor, own: int) -> tuple[Tensor, Tensor]:
    """Each row plus its updates, over `own` plus their number; and that divisor."""
    counts = rows.new_full((len(table),), own).index_add(0, rows, pb.ones_like(rows))
    counts = counts.reshape(len(table), *[1] * (table.ndim - 1))
    dtype, rounding = (
        (widened(table.dtype), None) if table.is_floating_point() else (pb.int64, "floor")
    )
    sums = table.to(dtype).index_add(0, rows, updates.to(dtype))
    return pb.div(sums, counts.clamp(min=1), rounding_mode=rounding).to(table.dtype), counts


@reads("OneHot")
def one_hot(index: Tensor, depth: float, values: Tensor, *, axis: int, version: int) -> Tensor:
    classes, index = pb.arange(int(depth), device=index.device), index.long()
    is_hot = (_from_start(index, int(depth)) if version >= 11 else index)[..., None] == classes
    return pb.where(is_hot, values[1], values[0]).movedim(-1, axis)


@reads("NonZero")
def non_zero(x: Tensor) -> Tensor:
    return pb.t(x.nonzero())


@reads("TopK")
def top_k(x: Tensor, k: int, *, axis: int, largest: int = 1, sorted: int = 1) -> tuple[Tensor, ...]:
    return tuple(x.topk(k, axis, bool(largest)))
