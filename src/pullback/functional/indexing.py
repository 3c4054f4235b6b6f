"""Taking parts of a tensor: views, unless an array of positions picks them."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Sequence
from typing import Any, cast

import numpy as np

from pullback.autodiff import dispatch
from pullback.dtypes import bool_, int32, int64
from pullback.errors import IndexingError, OptionError
from pullback.functional import creation
from pullback.functional.arguments import read_axis, read_int, read_ints
from pullback.functional.shaping import cat, rank_of
from pullback.graph import Shape
from pullback.ops.checks import WrapIndex
from pullback.ops.gathering import Gather
from pullback.ops.movement import Flip, Reshape, Slice, Split, narrowing
from pullback.rounding import ceil_div
from pullback.tensors.core import Tensor

__all__ = ["chunk", "diff", "narrow", "select", "split", "unbind"]


def getitem(input: Tensor, index: Any) -> Tensor:
    """Indexing by integers, slices, None and an ellipsis, and by tensors or lists of integers.

    Those broadcast together, and their axes replace the ones that they index, or come first if
    those are not neighbours. Negative positions count from the end. A position out of range
    raises: if a GPU's tensor holds it, at the next read or `synchronize`.
    """
    sizes = input.shape
    starts: list[int] = []
    steps, counts, backwards, shape = [], [], [], []
    arrays = {}
    for item in _spell_out(index if isinstance(index, tuple) else (index,), sizes):
        if item is None:
            shape.append(1)
            continue
        axis = len(starts)
        if _is_array(item):
            arrays[len(shape)], item = _read_positions(item, input, axis), slice(None)
        picked = _pick(item, sizes[axis], axis)
        if picked.step < 0:
            backwards.append(axis)
            picked = picked[::-1]
        counts.append(count := len(picked))
        starts.append(picked.start if count else 0)
        steps.append(picked.step if count > 1 else 1)
        if isinstance(item, slice):
            shape.append(count)
    result = input
    if tuple(counts) != sizes:
        result = dispatch.apply(Slice(tuple(starts), tuple(steps), tuple(counts)), result)
    if backwards:
        result = dispatch.apply(Flip(tuple(backwards)), result)
    is_done = shape == counts and result is not input
    result = result if is_done else dispatch.apply(Reshape(tuple(shape)), result)
    return _take(result, arrays) if arrays else result


def _is_array(item: Any) -> bool:
    return isinstance(item, (Tensor, list, tuple, range, np.ndarray))


def _read_positions(item: Any, input: Tensor, axis: int) -> Tensor:
    """Positions on an axis of `input`, counted from its start, on its device."""
    size = input.shape[axis]
    if isinstance(item, Tensor):
        if item.dtype not in (int32, int64):
            raise _not_positions(item.dtype)
        positions = item.to(input.device, item.dtype if size < 2**31 else int64)
        return dispatch.apply(WrapIndex(size), positions)
    try:
        values = np.asarray(item)
    except ValueError:
        raise _not_positions("lists of unequal lengths") from None
    if values.size and values.dtype.kind not in "iu":
        raise _not_positions(values.dtype)
    for extreme in (values.min(), values.max()) if values.size else ():
        _pick(extreme, size, axis)
    return creation.tensor(values.astype(np.int64) % max(size, 1), device=input.device)


def _not_positions(given: object) -> IndexingError:
    return IndexingError(
        f"a tensor or list in an index must hold int32 or int64 positions; got {given}. "
        "In place of x[mask] use pb.where(mask, x, 0), whose shape does not depend on the mask"
    )


def _take(x: Tensor, arrays: dict[int, Tensor]) -> Tensor:
    """Replaces these axes with those of their positions."""
    # As in PyTorch, a 0-d tensor is an integer, and has no say in where the new axes go.
    for at in sorted((axis for axis in arrays if not arrays[axis].shape), reverse=True):
        x = _take_along(x, at, arrays[at])
        arrays = {axis - (axis > at): rest for axis, rest in arrays.items() if axis != at}
    if not arrays:
        return x
    first, *others = axes = list(arrays)
    if not others:
        return _take_along(x, first, arrays[first])
    positions = _flat_positions([(arrays[axis], x.shape[axis]) for axis in axes])
    if others[-1] - first != len(others):
        x, first = x.movedim(axes, range(len(axes))), 0
    return _take_along(x.flatten(first, first + len(others)), first, positions)


def _take_along(x: Tensor, axis: int, positions: Tensor) -> Tensor:
    op = Gather(axis, caller="indexing")
    if positions.ndim == 1:
        return dispatch.apply(op, x, positions)
    picked = dispatch.apply(op, x, positions.flatten())
    return picked.reshape((*x.shape[:axis], *positions.shape, *x.shape[axis + 1 :]))


def _flat_positions(axes: list[tuple[Tensor, int]]) -> Tensor:
    """From the positions and size of each axis, those on all as one."""
    shapes = [positions.shape for positions, _ in axes]
    try:
        np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexingError(f"the tensors in an index must broadcast; got {shapes}") from None
    flat: Any = 0
    for positions, size in axes:
        flat = flat * size + positions.to(int64)
    return cast(Tensor, flat)


def _spell_out(items: tuple[Any, ...], sizes: Shape) -> list[Any]:
    """The index with a whole slice for each axis that it leaves out."""
    ellipses = [at for at, item in enumerate(items) if item is Ellipsis]
    named = len([item for item in items if item is not None]) - len(ellipses)
    if len(ellipses) > 1:
        raise IndexingError("an index may have only one ellipsis")
    if named > len(sizes):
        raise IndexingError(f"{named} indices are too many for a tensor of shape {sizes}")
    at = ellipses[0] if ellipses else len(items)
    return [*items[:at], *[slice(None)] * (len(sizes) - named), *items[at + 1 :]]


def _pick(item: Any, size: int, axis: int) -> range:
    try:
        if isinstance(item, slice):
            return range(size)[item]
        if isinstance(item, bool) or str(getattr(item, "dtype", "")) == "bool":
            raise TypeError
        position = operator.index(item)
    except (TypeError, ValueError):
        given = item if isinstance(item, slice) else type(item).__name__
        raise IndexingError(
            f"an index must be an integer, a slice of integers with a step other than 0, None, "
            f"an ellipsis, or a tensor or list of integers; got {given}"
        ) from None
    if not -size <= position < size:
        raise IndexingError(f"index {position} is out of range for axis {axis} of size {size}")
    return range(position % size, position % size + 1)


def narrow(input: Tensor, dim: int, start: int, length: int) -> Tensor:
    """`length` elements along one axis, from `start`."""
    axis = read_axis("narrow", dim, rank_of("narrow", input), 0)
    first, count = read_int("narrow", "start", start), read_int("narrow", "length", length)
    first += input.shape[axis] if first < 0 else 0
    return dispatch.apply(narrowing(input.shape, axis, first, count), input)


def select(input: Tensor, dim: int, index: int) -> Tensor:
    """One position along an axis, which is dropped."""
    axis = read_axis("select", dim, rank_of("select", input), 0)
    return getitem(input, (*[slice(None)] * axis, read_int("select", "index", index)))


def split(
    tensor: Tensor, split_size_or_sections: int | Sequence[int], dim: int = 0
) -> tuple[Tensor, ...]:
    """Pieces along an axis: of the given sizes, or of one size but perhaps a shorter last."""
    axis = read_axis("split", dim, rank_of("split", tensor), 0)
    size, counts = tensor.shape[axis], read_ints("split", "sizes", split_size_or_sections)
    if not isinstance(split_size_or_sections, Iterable):
        if counts[0] <= 0:
            raise OptionError(f"split: the size must be positive; got {counts[0]}")
        counts = tuple(min(counts[0], size - at) for at in range(0, max(size, 1), counts[0]))
    return tuple(dispatch.apply_all(Split(axis, counts), (tensor,)))


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` pieces of one size along an axis; the last may fall short."""
    axis = read_axis("chunk", dim, rank_of("chunk", input), 0)
    if read_int("chunk", "chunks", chunks) <= 0:
        raise OptionError(f"chunk: chunks must be positive; got {chunks}")
    return split(input, ceil_div(input.shape[axis], chunks) or [0] * chunks, axis)


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Each position along an axis."""
    axis = read_axis("unbind", dim, rank_of("unbind", input), 0)
    return tuple(part.squeeze(axis) for part in split(input, 1, axis)[: input.shape[axis]])


def diff(
    input: Tensor,
    n: int = 1,
    dim: int = -1,
    prepend: Tensor | None = None,
    append: Tensor | None = None,
) -> Tensor:
    """The differences between neighbours along an axis, `n` times, after joining on both ends."""
    axis = read_axis("diff", dim, rank_of("diff", input), 0)
    if read_int("diff", "n", n) < 0:
        raise OptionError(f"diff: n must not be negative; got {n}")
    if n and (prepend is not None or append is not None):
        input = cat([x for x in (prepend, input, append) if x is not None], axis)
    for _ in range(min(n, input.shape[axis])):
        later, earlier = (narrow(input, axis, start, input.shape[axis] - 1) for start in (1, 0))
        input = later ^ earlier if input.dtype is bool_ else later - earlier
    return input
