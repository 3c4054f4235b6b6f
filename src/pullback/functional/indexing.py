"""Taking parts of a tensor: views, unless an array of positions picks them."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, cast

import numpy as np

from pullback.autodiff import dispatch, views
from pullback.autodiff.fusing import fused
from pullback.autodiff.mode import is_staging
from pullback.dtypes import bool_, int32, int64
from pullback.errors import AutodiffError, DTypeError, IndexingError, OptionError
from pullback.functional import creation
from pullback.functional.arguments import read_axis, read_flag, read_int, read_ints
from pullback.functional.shaping import cat, rank_of, stack
from pullback.graph import Op, Shape
from pullback.ops.assignment import TruePlaces
from pullback.ops.checks import WrapIndex
from pullback.ops.elementwise import broadcast_shapes
from pullback.ops.gathering import Gather
from pullback.ops.movement import Flip, Reshape, Slice, Split, narrowing
from pullback.rounding import ceil_div
from pullback.tensors.core import Tensor

__all__ = ["chunk", "diff", "masked_select", "narrow", "nonzero", "select", "split", "unbind"]

_PLAIN = frozenset({int, type(None), type(Ellipsis)})
_LONGEST_TUPLE = 31
"""PyTorch reads a longer list as one array."""


def getitem(input: Tensor, index: Any) -> Tensor:
    """Indexing by integers, slices, None and an ellipsis, and by masks and arrays of integers.

    Those broadcast together, and their axes replace the ones that they index, or come first if
    those are not neighbours. Negative positions count from the end. A position out of range
    raises: if a GPU's tensor holds it, at the next read or `synchronize`.
    """
    items, arrays = index if isinstance(index, tuple) else (index,), {}
    if (key := _as_key(items)) is not None:
        ops = _cached_view_ops(key, input.shape)
    else:
        basic: list[Any] = []
        for item in _with_positions(input, index):
            if is_array(item):
                axis = sum(x is not None for x in basic)
                kept = sum(x is None or isinstance(x, slice) for x in basic)
                arrays[kept], item = _read_positions(item, input, axis), slice(None)
            basic.append(item)
        ops = _view_ops(basic, input.shape)
    for op in ops:
        input = views.take(op, input)
    return _take(input, arrays) if arrays else input


def _as_key(items: tuple[Any, ...]) -> tuple[Any, ...] | None:
    """A plain index in a form that can be hashed, since reading it takes longer than the view."""
    key = []
    for item in items:
        if type(item) is slice:
            item = item.start, item.stop, item.step
            if not _PLAIN.issuperset(map(type, item)):
                return None
        elif type(item) not in _PLAIN:
            return None
        key.append(item)
    return tuple(key)


@functools.lru_cache(4096)
def _cached_view_ops(key: tuple[Any, ...], sizes: Shape) -> list[Op]:
    items = tuple(slice(*item) if type(item) is tuple else item for item in key)
    return _view_ops(spell_out(items, sizes), sizes)


def _view_ops(items: list[Any], sizes: Shape) -> list[Op]:
    """Those that take a whole index of integers, slices and None. There is at least one."""
    starts: list[int] = []
    steps, counts, backwards, shape = [], [], [], []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        axis = len(starts)
        picked = _pick(item, sizes[axis], axis)
        if picked.step < 0:
            backwards.append(axis)
            picked = picked[::-1]
        counts.append(count := len(picked))
        starts.append(picked.start if count else 0)
        steps.append(picked.step if count > 1 else 1)
        if isinstance(item, slice):
            shape.append(count)
    ops: list[Op] = []
    if tuple(counts) != sizes:
        ops.append(Slice(tuple(starts), tuple(steps), tuple(counts)))
    if backwards:
        ops.append(Flip(tuple(backwards)))
    return ops if ops and shape == counts else [*ops, Reshape(tuple(shape))]


def read_index(input: Tensor, index: Any) -> tuple[Any, ...]:
    """Its items, with each mask as a tensor on the device of `input`."""

    def read(item: Any) -> Any:
        if isinstance(item, list) and _holds_flags(item):
            item = np.asarray(item)
        if isinstance(item, np.ndarray) and item.dtype == np.bool_:
            item = creation.tensor(item)
        if isinstance(item, np.ndarray) and item.dtype == np.uint8 and item.ndim:
            raise IndexingError(
                "an index of uint8 is a mask to PyTorch and positions to NumPy; "
                "convert it with .astype(bool) or .astype(int)"
            )
        return item.to(input.device) if is_mask(item) and item.device != input.device else item

    if isinstance(index, list) and len(index) <= _LONGEST_TUPLE and any(map(is_array, index)):
        raise IndexingError(
            "a list that holds lists or tensors is an index for each axis to PyTorch, and one "
            "array to NumPy; write x[tuple(index)] for the first, or else x[index, ...]"
        )
    return tuple(map(read, index if isinstance(index, tuple) else (index,)))


def _holds_flags(items: Any) -> bool:
    if isinstance(items, list):
        return bool(items) and all(map(_holds_flags, items))
    return isinstance(items, bool | np.bool_)


def is_mask(item: Any) -> bool:
    return isinstance(item, Tensor) and item.dtype is bool_ and item.ndim > 0


def check_mask(mask: Tensor, sizes: Shape) -> None:
    if mask.shape != sizes:
        raise IndexingError(f"a mask of shape {mask.shape} cannot index axes of sizes {sizes}")


def _with_positions(input: Tensor, index: Any) -> list[Any]:
    """The whole index, with positions in place of each mask. That reads a count on the host."""
    found: list[Any] = []
    for item in spell_out(read_index(input, index), input.shape):
        if not is_mask(item):
            found.append(item)
            continue
        _check_eager("x[mask]", "; and in place of x[mask] += y, x.copy_(pb.where(mask, x + y, x))")
        axis = sum(earlier is not None for earlier in found)
        check_mask(item, input.shape[axis : axis + item.ndim])
        found += nonzero(item, as_tuple=True)
    return found


def _check_eager(what: str, advice: str = "") -> None:
    if is_staging():
        raise AutodiffError(
            f"jit: the shape of {what} depends on the mask's values. "
            f"Use pb.where(mask, x, 0){advice}"
        )


def _count(where: str, mask: Tensor) -> int:
    _check_eager(f"{where}(mask)")
    return int(mask.sum())


def _places(mask: Tensor, count: int) -> Tensor:
    return dispatch.apply(TruePlaces(count), mask.flatten())


@fused
def _coordinates(places: Tensor, shape: Shape) -> Tensor:
    """A row for each axis."""
    rows = []
    for size in shape[:0:-1]:
        places, within = places // max(size, 1), places
        rows.append(within - places * size)
    return stack([x.to(int64) for x in (places, *rows[::-1])])


def nonzero(input: Tensor, *, as_tuple: bool = False) -> Any:
    """The coordinates of each element that is not zero, as rows or else as a vector for each axis.

    It reads their count on the host, so it cannot be traced.
    """
    dispatch.check_tensor("nonzero", input)
    is_tuple = read_flag("nonzero", "as_tuple", as_tuple)
    mask = input.to(bool_)
    rows = _coordinates(_places(mask, _count("nonzero", mask)), input.shape)
    return rows.unbind() if is_tuple else rows[: input.ndim].T


def masked_select(input: Tensor, mask: Tensor) -> Tensor:
    """The elements where a mask holds, which broadcasts with the input. It cannot be traced."""
    dispatch.check_tensor("masked_select", input, mask)
    if mask.dtype is not bool_:
        raise DTypeError(f"masked_select: the mask must be bool; got {mask.dtype}")
    shape = broadcast_shapes(Gather(0), [input.shape, mask.shape])
    places = _places(mask := mask.expand(shape), _count("masked_select", mask))
    return _take_along(input.expand(shape).flatten(), 0, places)


def is_array(item: Any) -> bool:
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
        f"a tensor or list in an index must hold int32 or int64 positions, or be a mask of bool "
        f"with at least one axis; got {given}"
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


def spell_out(items: tuple[Any, ...], sizes: Shape) -> list[Any]:
    """The index with a whole slice for each axis that it leaves out."""
    ellipses, named = [], 0
    for at, item in enumerate(items):
        if item is Ellipsis:
            ellipses.append(at)
        elif item is not None:
            named += item.ndim if is_mask(item) else 1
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
    return views.take(narrowing(input.shape, axis, first, count), input)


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
    x, starts = views.current(tensor), itertools.accumulate(counts, initial=0)
    parts = zip(views.take_all(Split(axis, counts), x), starts, counts, strict=False)
    return tuple(views.tie(part, narrowing(x.shape, axis, *place), x) for part, *place in parts)


def chunk(input: Tensor, chunks: int, dim: int = 0) -> tuple[Tensor, ...]:
    """At most `chunks` pieces of one size along an axis; the last may fall short."""
    axis = read_axis("chunk", dim, rank_of("chunk", input), 0)
    if read_int("chunk", "chunks", chunks) <= 0:
        raise OptionError(f"chunk: chunks must be positive; got {chunks}")
    return split(input, ceil_div(input.shape[axis], chunks) or [0] * chunks, axis)


def unbind(input: Tensor, dim: int = 0) -> tuple[Tensor, ...]:
    """Each position along an axis."""
    return tuple(rows(input, read_axis("unbind", dim, rank_of("unbind", input), 0)))


def rows(input: Tensor, axis: int = 0) -> Iterator[Tensor]:
    """One op takes them all, so that one op joins their gradients."""
    x, size = views.current(input), input.shape[axis]
    parts, seen = views.take_all(Split(axis, (1,) * size), x) if size else [], x._array
    for at in range(size):
        window, part = narrowing(x.shape, axis, at, 1), parts[at]
        # The caller may have written to `x` since.
        is_in_step = views.current(x)._array is seen
        yield (views.tie(part, window, x) if is_in_step else views.take(window, x)).squeeze(axis)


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
    for _ in range(count := min(n, input.shape[axis])):
        input = _differences(input, axis)
    return input if count else views.copy_of(input)


@fused
def _differences(x: Tensor, axis: int) -> Tensor:
    later, earlier = (narrow(x, axis, start, x.shape[axis] - 1) for start in (1, 0))
    return later ^ earlier if x.dtype is bool_ else later - earlier
