"""Tensors as a planner sees them: a place in one of the plan's arrays, a shape and strides."""

from __future__ import annotations

import collections
from collections.abc import Sequence
from math import prod

import msgspec
from msgspec.structs import replace

from pullback.backends.array import ALIGNMENT, Layout, dense_strides
from pullback.dtypes import DType
from pullback.graph import Shape

MANY_CHANNELS = 8
"""From this many on, kernels that search for their pixels read vectors of channels."""


class Operand(msgspec.Struct, frozen=True, gc=False):
    """A view into the array in `slot`. Its methods give other views, and launch nothing."""

    slot: int
    dtype: DType
    shape: Shape
    strides: Shape
    offset: int = 0
    """In elements, as the strides are."""
    slot_aligned: bool = True

    @staticmethod
    def of(layout: Layout) -> Operand:
        """One that belongs to no plan, for asking how an array lies in memory."""
        return Operand(0, layout.dtype, layout.shape, layout.strides)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> int:
        return prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    @property
    def order(self) -> Shape:
        """The axes from slowest to fastest. Those of size 1 or stride 0 keep their places."""
        shape, strides = self.shape, self.strides
        telling = [axis for axis, size in enumerate(shape) if size > 1 and strides[axis] != 0]
        ranked = iter(sorted(telling, key=lambda axis: -abs(strides[axis])))
        return tuple([next(ranked) if axis in telling else axis for axis in range(len(shape))])

    @property
    def aligned(self) -> bool:
        return self.slot_aligned and self.offset * self.dtype.itemsize % ALIGNMENT == 0

    @property
    def is_broadcast(self) -> bool:
        return 0 in self.strides and any(size > 1 and not stride for size, stride in self.axes())

    def axes(self) -> list[tuple[int, int]]:
        """The size and the stride of each axis."""
        return list(zip(self.shape, self.strides, strict=True))

    def is_dense(self, order: Shape | None = None) -> bool:
        """Whether it has no gaps, with its axes in `order` (row-major by default)."""
        dense = zip(self.axes(), dense_strides(self.shape, order), strict=True)
        return self.size == 0 or all(size == 1 or a == b for (size, a), b in dense)

    def is_same_memory(self, other: Operand) -> bool:
        """Whether `other`, of the same shape, has each element at the same address."""
        pairs = zip(self.axes(), other.strides, strict=True)
        is_alike = all(size == 1 or a == b for (size, a), b in pairs)
        return is_alike and (self.slot, self.offset) == (other.slot, other.offset)

    def has_aligned_vectors(self, lanes: int) -> bool:
        """Whether each run of `lanes` along the last axis can be one aligned access."""
        starts = [self.offset, *(stride for size, stride in self.axes()[:-1] if size > 1)]
        step = min(lanes, ALIGNMENT // self.dtype.itemsize)
        return self.slot_aligned and self.strides[-1] == 1 and all(s % step == 0 for s in starts)

    def with_axes(self, axes: Sequence[tuple[int, int]]) -> Operand:
        """The view from the same first element with these sizes and strides."""
        shape, strides = zip(*axes, strict=True) if axes else ((), ())
        return replace(self, shape=shape, strides=strides)

    def permute(self, order: Sequence[int]) -> Operand:
        shape, strides = [self.shape[at] for at in order], [self.strides[at] for at in order]
        return replace(self, shape=tuple(shape), strides=tuple(strides))

    def move_axis(self, source: int, destination: int) -> Operand:
        order = list(range(self.rank))
        order.insert(destination % self.rank, order.pop(source))
        return self.permute(order)

    def unsqueeze(self, axis: int) -> Operand:
        """With a new axis of size 1, which becomes number `axis`."""
        axes = self.axes()
        return self.with_axes([*axes[:axis], (1, 0), *axes[axis:]])

    def split(self, axis: int, parts: int) -> Operand:
        """With `axis` as two: the parts, and the elements of each."""
        axes, (size, stride) = self.axes(), self.axes()[axis]
        axes[axis : axis + 1] = (parts, size // parts * stride), (size // parts, stride)
        return self.with_axes(axes)

    def expand(self, shape: Shape) -> Operand:
        axes = [(1, 0)] * (len(shape) - self.rank) + self.axes()
        pairs = zip(shape, axes, strict=True)
        return self.with_axes([(new, stride if old == new else 0) for new, (old, stride) in pairs])

    def narrow(self, axis: int, start: int, count: int, step: int = 1) -> Operand:
        axes = self.axes()
        axes[axis] = (count, self.strides[axis] * step)
        return replace(self.with_axes(axes), offset=self.offset + start * self.strides[axis])

    def flip(self, axis: int) -> Operand:
        return self.narrow(axis, max(self.shape[axis] - 1, 0), self.shape[axis], -1)

    def reshape(self, shape: Shape) -> Operand | None:
        """The view with the same row-major elements in `shape`, if strides can express it."""
        if self.size <= 1:
            return replace(self, shape=shape, strides=dense_strides(shape))
        runs = collapse([self])[0].axes()
        left, stride = 1, 1
        strides = []
        for size in reversed(shape):
            if left == 1 and runs:
                left, stride = runs.pop()
            if left % size:
                return None
            strides.append(stride)
            left, stride = left // size, stride * size
        return replace(self, shape=shape, strides=tuple(reversed(strides)))


def size_in_bytes(*operands: Operand) -> int:
    return sum(x.nbytes for x in operands)


def has_wide_access(lanes: int, *views: Operand) -> bool:
    """Whether a GPU thread can take `lanes` of the last axis in each view with one access."""
    return all(x.shape[-1] % lanes == 0 and x.has_aligned_vectors(lanes) for x in views)


def collapse(operands: Sequence[Operand]) -> list[Operand]:
    """Merges the neighbouring axes that run on in all of `operands`, which have one shape.

    Axes of size 1 go, but one axis always stays.
    """
    merged: list[list[tuple[int, int]]] = []
    for axis in zip(*(operand.axes() for operand in operands), strict=True):
        size = axis[0][0]
        if size == 1:
            continue
        pairs = list(zip(merged[-1], axis, strict=True)) if merged else []
        if pairs and all(outer == inner * size for (_, outer), (_, inner) in pairs):
            merged[-1] = [(count * size, inner) for (count, _), (_, inner) in pairs]
        else:
            merged.append(list(axis))
    merged = merged or [[(1, 0)] * len(operands)]
    return [x.with_axes([axis[i] for axis in merged]) for i, x in enumerate(operands)]


def shared_order(operands: Sequence[Operand], shape: Shape) -> Shape:
    """The order for a result of `shape`: that of the first operand that fills it."""
    for operand in operands:
        if operand.shape == shape and not operand.is_broadcast:
            return operand.order
    return tuple(range(len(shape)))


def commonest_order(parts: Sequence[Operand]) -> Shape:
    """That in which the most elements lie already, so that the fewest are transposed."""
    sizes = collections.Counter[Shape]()
    for part in parts:
        sizes[part.order] += part.size
    return max(sizes, key=lambda order: (sizes[order], order == tuple(sorted(order))))


def channels_last(rank: int) -> Shape:
    """The order in which a tensor of shape (N, C, spatial) has its channels fastest."""
    return (0, *range(2, rank), 1)


def is_reread(image: Shape, samples: Shape) -> bool:
    """Whether sampling reads each of many channels often enough to repay putting them last."""
    return image[1] >= MANY_CHANNELS and prod(samples) >= 2 * prod(image)


def is_channels_last(x: Operand, channel_axes: int = 1, *, default: bool = False) -> bool:
    """Whether the channels of (N, channel axes, spatial) lie closer together than its positions.

    An axis of size 1 or stride 0 says nothing. So one channel is never last, and where there are
    several but no spatial axis speaks, the answer is `default`.
    """
    channels, positions = (
        [abs(stride) for size, stride in axes if size > 1 and stride]
        for axes in (x.axes()[1 : 1 + channel_axes], x.axes()[1 + channel_axes :])
    )
    return bool(channels) and (min(channels) < min(positions) if positions else default)
