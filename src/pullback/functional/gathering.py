"""Reading and adding at the positions that a tensor of indices gives.

Indices are int32 or int64. One that is negative or past the end raises: on the CPU at once, and on
a GPU at the next read or `synchronize`.
"""

from __future__ import annotations

from pullback.autodiff import dispatch
from pullback.dtypes import Number
from pullback.errors import DTypeError, ShapeError
from pullback.functional.arguments import read_axis
from pullback.ops.gathering import Caller, Gather, ScatterAdd
from pullback.ops.movement import Slice
from pullback.tensors.core import Tensor

__all__ = ["gather", "index_add", "index_select", "scatter_add"]


def _with_an_axis(x: Tensor) -> Tensor:
    return x if x._array.layout.shape else x.reshape(1)


def _full_index(where: str, input: Tensor, index: Tensor) -> Tensor:
    if (len(index._array.layout.shape) or 1) != (len(input._array.layout.shape) or 1):
        raise ShapeError(
            f"{where}: index must have as many axes as shape {input.shape}; got {index.shape}"
        )
    return _with_an_axis(index)


def _row_index(where: str, index: Tensor) -> Tensor:
    if len(shape := index._array.layout.shape) > 1:
        raise ShapeError(f"{where}: index must have at most one axis; got shape {shape}")
    return index if shape else index.reshape(1)


def read_at(caller: Caller, x: Tensor, axis: int, index: Tensor) -> Tensor:
    """What `Gather` reads. A bad index is an error that names `caller`."""
    return dispatch.apply_all(Gather(axis, False, caller), (x, index))[0]


def _add(caller: Caller, input: Tensor, axis: int, index: Tensor, source: Tensor) -> Tensor:
    if not input._array.layout.shape:
        return _add(caller, input.reshape(1), axis, index, source).reshape(())
    return dispatch.apply_all(ScatterAdd(axis, caller), (input, index, source))[0]


def gather(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """out[i, j] = input[index[i, j], j] for dim 0, and likewise for any dim and rank."""
    dispatch.check_tensor("gather", input, index)
    rank = len(input._array.layout.shape)
    axis = read_axis("gather", dim, rank)
    if rank and rank == len(index._array.layout.shape):
        return read_at("gather", input, axis, index)
    out = read_at("gather", _with_an_axis(input), axis, _full_index("gather", input, index))
    return out if index.shape else out.reshape(())


def index_select(input: Tensor, dim: int, index: Tensor) -> Tensor:
    """The slices at the positions `index` along one axis."""
    dispatch.check_tensor("index_select", input, index)
    axis = read_axis("index_select", dim, input.ndim)
    out = read_at("index_select", _with_an_axis(input), axis, _row_index("index_select", index))
    return out if input.shape else out.reshape(())


def read_scatter(where: str, input: Tensor, index: Tensor, src: Tensor) -> tuple[Tensor, Tensor]:
    """The index with at least one axis, and the part of `src` that it covers."""
    index, src = _full_index(where, input, index), _with_an_axis(src)
    if src.shape != index.shape:
        pairs = zip(index.shape, src.shape, strict=False)
        if src.ndim != index.ndim or any(needed > size for needed, size in pairs):
            raise ShapeError(
                f"{where}: src must have the rank of the index's shape {index.shape}, and be "
                f"no smaller; got {src.shape}"
            )
        src = dispatch.apply(Slice((0,) * src.ndim, (1,) * src.ndim, index.shape), src)
    return index, src


def scatter_add(input: Tensor, dim: int, index: Tensor, src: Tensor) -> Tensor:
    """`input` with src[i, j] added at [index[i, j], j] for dim 0; the same bits on every run."""
    dispatch.check_tensor("scatter_add", input, index, src)
    axis = read_axis("scatter_add", dim, input.ndim)
    return _add("scatter_add", input, axis, *read_scatter("scatter_add", input, index, src))


def index_add(
    input: Tensor, dim: int, index: Tensor, source: Tensor, *, alpha: Number = 1
) -> Tensor:
    """`input` with alpha times slice i of `source` added to its slice index[i], along one axis."""
    dispatch.check_tensor("index_add", input, index, source)
    axis = read_axis("index_add", dim, input.ndim)
    if (alpha if type(alpha) is int else dispatch.as_number("index_add", alpha)) != 1:
        scaled = source * alpha
        if scaled.dtype is not source.dtype:
            raise DTypeError(f"index_add: alpha must suit a source of {source.dtype}; got {alpha}")
        source = scaled
    return _add("index_add", input, axis, _row_index("index_add", index), _with_an_axis(source))
