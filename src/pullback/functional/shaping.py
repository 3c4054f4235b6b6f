"""Reshaping, reordering, broadcasting and joining."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from math import prod
from typing import Any

from pullback.autodiff import dispatch, views
from pullback.autodiff.mode import is_watched
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional.arguments import (
    Ints,
    read_axes,
    read_axis,
    read_int,
    read_ints,
    read_spread,
)
from pullback.graph import Shape
from pullback.ops.movement import Cat, Expand, Flip, Permute, Reshape, Roll
from pullback.tensors.core import Tensor

__all__ = [
    "broadcast_to", "cat", "flatten", "flip", "movedim", "permute", "repeat_interleave", "reshape",
    "roll", "rot90", "squeeze", "stack", "t", "tile", "transpose", "unflatten", "unsqueeze",
]  # fmt: skip

_MANY_PARTS = 8
_INTS = frozenset({int})
_reshape_to = functools.lru_cache(1024)(Reshape)
"""An op that is the same object as last time is found sooner in the caches of plans and forms."""


def rank_of(where: str, x: Tensor) -> int:
    if not isinstance(x, Tensor):
        raise dispatch.not_a_tensor(where, x)
    return len(x._array.layout.shape)


def _fill_in(where: str, shape: Shape, count: int) -> Shape:
    """`shape` with its one -1 replaced, so that it has `count` elements."""
    if -1 not in shape:
        return shape
    known = -prod(shape)
    if shape.count(-1) > 1 or known <= 0 or count % known:
        raise ShapeError(f"{where}: no one size in place of -1 gives {shape} {count} elements")
    return tuple(count // known if size == -1 else size for size in shape)


def reshape(input: Tensor, shape: Ints) -> Tensor:
    """The same row-major elements in another shape, in which one size may be -1.

    It is a view unless PyTorch would copy, as it must after most permutations.
    """
    return views.take(_reshaping("reshape", input, shape), input)


def view(input: Tensor, size: Any, *more: int) -> Tensor:
    """`reshape` that is always a view."""
    return views.take(_reshaping("view", input, (size, *more) if more else size), input, True)


def _reshaping(where: str, input: Tensor, shape: Ints) -> Reshape:
    if not isinstance(input, Tensor):
        raise dispatch.not_a_tensor(where, input)
    sizes: Any = shape
    if type(shape) is int:
        sizes = (shape,)
    elif type(shape) is not tuple or not _INTS.issuperset(map(type, shape)):
        sizes = read_ints(where, "shape", shape)
    return _reshape_to(_fill_in(where, sizes, input.numel()) if -1 in sizes else sizes)


def view_as(input: Tensor, other: Tensor) -> Tensor:
    """`view` with the shape of `other`."""
    dispatch.check_tensor("view_as", other)
    return view(input, other.shape)


def reshape_as(input: Tensor, other: Tensor) -> Tensor:
    """`reshape` to the shape of `other`."""
    dispatch.check_tensor("reshape_as", other)
    return reshape(input, other.shape)


def flatten(input: Tensor, start_dim: int = 0, end_dim: int = -1) -> Tensor:
    """Merges the axes from `start_dim` to `end_dim`, both included."""
    rank = rank_of("flatten", input)
    start, end = read_axis("flatten", start_dim, rank), read_axis("flatten", end_dim, rank) + 1
    if start >= end:
        raise OptionError(f"flatten: start_dim {start_dim} comes after end_dim {end_dim}")
    shape = input.shape
    return views.take(_reshape_to((*shape[:start], prod(shape[start:end]), *shape[end:])), input)


def unflatten(input: Tensor, dim: int, sizes: Sequence[int]) -> Tensor:
    """Splits one axis into several."""
    axis, shape = read_axis("unflatten", dim, rank_of("unflatten", input), 0), input.shape
    parts = _fill_in("unflatten", read_ints("unflatten", "sizes", sizes), shape[axis])
    if prod(parts) != shape[axis]:
        raise ShapeError(f"unflatten: sizes {parts} do not make up axis {axis} of shape {shape}")
    return views.take(_reshape_to((*shape[:axis], *parts, *shape[axis + 1 :])), input)


def squeeze(input: Tensor, dim: Ints | None = None) -> Tensor:
    """Drops the axes of size 1, or those among `dim`."""
    axes = read_axes("squeeze", dim, rank_of("squeeze", input))
    shape = tuple([n for axis, n in enumerate(input.shape) if n != 1 or axis not in axes])
    return views.take(_reshape_to(shape), input)


def unsqueeze(input: Tensor, dim: int) -> Tensor:
    """Inserts an axis of size 1."""
    axis = read_axis("unsqueeze", dim, rank_of("unsqueeze", input) + 1)
    return views.take(_reshape_to((*input.shape[:axis], 1, *input.shape[axis:])), input)


def permute(input: Tensor, dims: Ints) -> Tensor:
    """A view whose axis i is the input's axis `dims[i]`."""
    rank = rank_of("permute", input)
    given = read_ints("permute", "dims", dims)
    return views.take(Permute(tuple([read_axis("permute", dim, rank) for dim in given])), input)


def transpose(input: Tensor, dim0: int, dim1: int) -> Tensor:
    """Swaps two axes."""
    rank = rank_of("transpose", input)
    a, b = read_axis("transpose", dim0, rank), read_axis("transpose", dim1, rank)
    axes = list(range(rank))
    if rank:
        axes[a], axes[b] = b, a
    return views.take(Permute(tuple(axes)), input)


def t(input: Tensor) -> Tensor:
    """The transpose of a matrix."""
    if rank_of("t", input) > 2:
        raise ShapeError(f"t: takes at most 2 axes; got shape {input.shape}")
    return reverse_axes(input)


def reverse_axes(input: Tensor) -> Tensor:
    """The view with its axes in reverse order."""
    return views.take(Permute(tuple(range(input.ndim)[::-1])), input)


def swap_last_axes(input: Tensor) -> Tensor:
    """Each matrix of a batch, transposed."""
    return transpose(input, -2, -1)


def movedim(input: Tensor, source: Ints, destination: Ints) -> Tensor:
    """Moves axes to new places; the others keep their order."""
    olds, news = read_ints("movedim", "dims", source), read_ints("movedim", "dims", destination)
    return views.take(_moving(rank_of("movedim", input), olds, news), input)


@functools.lru_cache(1024)
def _moving(rank: int, source: Shape, destination: Shape) -> Permute:
    olds, news = ([read_axis("movedim", dim, rank) for dim in x] for x in (source, destination))
    if not len(olds) == len(news) == len(set(olds)) == len(set(news)):
        raise OptionError(f"movedim: {source} and {destination} must pair up distinct axes")
    order = [axis for axis in range(rank) if axis not in olds]
    for new, old in sorted(zip(news, olds, strict=True)):
        order.insert(new, old)
    return Permute(tuple(order) if rank else ())


def broadcast_to(input: Tensor, size: Ints) -> Tensor:
    """A broadcast view. A size of -1 stays as it is."""
    rank, wanted = rank_of("broadcast_to", input), read_ints("expand", "size", size)
    olds = (-1,) * (len(wanted) - rank) + input.shape
    shape = tuple(old if new == -1 else new for new, old in zip(wanted, olds, strict=False))
    return views.take(Expand(shape), input)


def expand_as(input: Tensor, other: Tensor) -> Tensor:
    """`expand` to the shape of `other`."""
    dispatch.check_tensor("expand_as", other)
    return broadcast_to(input, other.shape)


def repeat(input: Tensor, *repeats: Ints) -> Tensor:
    """Tiles the tensor a number of times along each axis."""
    counts = read_spread("repeat", "repeats", repeats)
    if len(counts) < rank_of("repeat", input):
        raise OptionError(f"repeat: needs a count for each axis of {input.shape}; got {counts}")
    pairs = list(zip(counts, (1,) * (len(counts) - input.ndim) + input.shape, strict=True))
    spaced = reshape(input, [n for _, size in pairs for n in (1, size)])
    tiled = dispatch.apply(Expand(tuple(n for pair in pairs for n in pair)), spaced)
    return views.arranged(reshape(tiled, [count * size for count, size in pairs]))


def tile(input: Tensor, dims: Ints) -> Tensor:
    """Repeats the tensor a number of times along each of its last axes, or of new first ones."""
    counts = read_ints("tile", "dims", dims)
    return repeat(input, (1,) * (rank_of("tile", input) - len(counts)) + counts)


def repeat_interleave(input: Tensor, repeats: int, dim: int | None = None) -> Tensor:
    """Repeats each element along an axis; without `dim`, in the flattened tensor."""
    if dim is None:
        input, dim = flatten(input), 0
    axis = read_axis("repeat_interleave", dim, rank_of("repeat_interleave", input), 0)
    if (count := read_int("repeat_interleave", "repeats", repeats)) < 0:
        raise OptionError(f"repeat_interleave: repeats must not be negative; got {count}")
    shape = (*input.shape[: axis + 1], count, *input.shape[axis + 1 :])
    return views.arranged(flatten(broadcast_to(unsqueeze(input, axis + 1), shape), axis, axis + 1))


def flip(input: Tensor, dims: Ints) -> Tensor:
    """Reverses the elements along some axes."""
    axes = read_axes("flip", read_ints("flip", "dims", dims), rank_of("flip", input))
    return dispatch.apply(Flip(axes), input)


def rot90(input: Tensor, k: int = 1, dims: Sequence[int] = (0, 1)) -> Tensor:
    """Turns `k` quarter turns, from the first of two axes towards the second."""
    pair = read_ints("rot90", "dims", dims)
    if len(read_axes("rot90", pair, rank_of("rot90", input))) != 2:
        raise OptionError(f"rot90: dims must be two axes of shape {input.shape}; got {dims}")
    turns = read_int("rot90", "k", k) % 4
    flipped = flip(input, ((), pair[1:], pair, pair[:1])[turns])
    return transpose(flipped, *pair) if turns % 2 else flipped


def roll(input: Tensor, shifts: Ints, dims: Ints | None = None) -> Tensor:
    """Shifts elements along axes, with those that leave one end entering at the other."""
    axes = () if dims is None else read_ints("roll", "dims", dims)
    if not axes:
        return reshape(roll(flatten(input), shifts, 0), input.shape)
    steps = read_ints("roll", "shifts", shifts)
    if len(steps) != len(axes):
        raise OptionError(f"roll: needs a shift for each dim; got {shifts} and {dims}")
    totals = [0] * rank_of("roll", input)
    for step, dim in zip(steps, axes, strict=True):
        axis = read_axis("roll", dim, len(totals), 0)
        totals[axis] = (totals[axis] + step) % max(input.shape[axis], 1)
    return dispatch.apply(Roll(tuple(totals)), input)


def _check_parts(where: str, tensors: Sequence[Tensor]) -> None:
    if not isinstance(tensors, list | tuple):
        raise DTypeError(f"{where}: takes a list of tensors; got {type(tensors).__name__}")
    if not tensors:
        raise ShapeError(f"{where}: needs at least one tensor")
    dispatch.check_tensor(where, *tensors)


def cat(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors along an axis that they have."""
    _check_parts("cat", tensors)
    return dispatch.apply(Cat(read_axis("cat", dim, tensors[0].ndim, 0)), *tensors)


def stack(tensors: Sequence[Tensor], dim: int = 0) -> Tensor:
    """Joins tensors of one shape along a new axis."""
    _check_parts("stack", tensors)
    if len({x.shape for x in tensors}) > 1:
        raise ShapeError(f"stack: shapes must be equal; got {[x.shape for x in tensors]}")
    axis, shape = read_axis("stack", dim, tensors[0].ndim + 1), tensors[0].shape
    is_plain = axis == 0 and not is_watched() and all(x._link is None for x in tensors)
    if axis == len(shape) or (len(tensors) < _MANY_PARTS and not is_plain):
        return cat([unsqueeze(x, axis) for x in tensors], axis)
    joined = dispatch.apply_all(Cat(axis), tensors)[0]  # It spares a view of each.
    return dispatch.apply(Reshape((*shape[:axis], len(tensors), *shape[axis:])), joined)
