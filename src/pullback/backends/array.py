"""Strided elements in a device's memory."""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from pullback.backends.forking import hold_during_fork
from pullback.dtypes import DType
from pullback.graph import Shape

if TYPE_CHECKING:
    from pullback.backends.device import Device

ALIGNMENT = 16
"""The widest access that needs an aligned address, in bytes."""
CACHE_LINE = 64
"""Of a CPU, in bytes."""


@dataclass(frozen=True, eq=False)
class Layout:
    """All that a plan depends on. Equal layouts are one object, so they hash and compare fast."""

    device: Device
    dtype: DType
    shape: Shape
    strides: Shape
    """In elements."""
    aligned: bool
    """Whether the first element is known to lie at a multiple of `ALIGNMENT`."""

    @staticmethod
    def of(device: Device, dtype: DType, shape: Shape, strides: Shape, aligned: bool) -> Layout:
        key = (device, dtype, shape, strides, aligned)
        return _living(key) or _intern(key)


_layouts: dict[object, weakref.ref[Layout]] = {}
"""The dead are swept out now and then, since a callback in Python could swallow Ctrl-C."""
_sweep_at = _FIRST_SWEEP = 1024
_interning = threading.RLock()
hold_during_fork(_interning)


def _living(key: object) -> Layout | None:
    reference = _layouts.get(key)
    return None if reference is None else reference()


def _intern(key: tuple[Device, DType, Shape, Shape, bool]) -> Layout:
    global _layouts, _sweep_at
    with _interning:
        if len(_layouts) >= _sweep_at:
            _layouts = {old: found for old, found in _layouts.copy().items() if found()}
            _sweep_at = _FIRST_SWEEP + 2 * len(_layouts)
        layout = _living(key) or Layout(*key)
        _layouts[key] = weakref.ref(layout)
        return layout


def dense_strides(shape: Shape, order: Shape | None = None) -> Shape:
    """The strides that leave no gaps. `order` lists the axes from slowest to fastest."""
    strides = [0] * len(shape)
    step = 1
    for axis in reversed(range(len(shape)) if order is None else order):
        strides[axis] = step
        step *= max(shape[axis], 1)
    return tuple(strides)


def reach(shape: Shape, strides: Shape) -> tuple[int, int]:
    """The lowest offset of any element, and one past the highest."""
    if 0 in shape:
        return 0, 0
    spans = [(size - 1) * stride for size, stride in zip(shape, strides, strict=True)]
    return sum(min(span, 0) for span in spans), sum(max(span, 0) for span in spans) + 1


@dataclass(slots=True, eq=False)
class Block:
    """One allocation. A back end without pointers gives address 0, and works from `handle`."""

    address: int
    size: int
    handle: Any = None
    is_shared: bool = False
    """Whether something outside the engine may write it."""


class Array:
    """An immutable value on a device: a layout, and where its first element lies.

    `owner` is whatever keeps the memory alive: another array, or a foreign object.
    """

    __slots__ = ("__weakref__", "address", "block", "layout", "owner")

    def __init__(self, layout: Layout, block: Block, address: int, owner: Any) -> None:
        self.layout = layout
        self.block = block
        self.address = address
        self.owner = owner

    def view(self, layout: Layout, offset_bytes: int = 0) -> Array:
        return Array(layout, self.block, self.address + offset_bytes, self.root)

    @property
    def root(self) -> Array:
        """The array that holds this one's memory. Views never chain."""
        return self.owner if isinstance(self.owner, Array) else self


class PooledArray(Array):
    """An array whose block returns to a free list when it dies.

    Its finaliser is a built-in callable that the allocator sets. A method would run in Python,
    where a Ctrl-C that arrived just then would be raised, and dropped with the block.
    """

    __slots__ = ("__del__",)

    __del__: Callable[[], None]


def is_private(arrays: list[Array], at: int, holders: int) -> bool:
    """Whether only `holders` references besides this list's can reach the memory of an array."""
    # Each count includes the reference that is passed. Every other view refers to the root.
    if sys.getrefcount(arrays[at]) != holders + 2 or arrays[at].block.is_shared:
        return False
    if arrays[at].owner is None:
        return type(arrays[at]) is PooledArray
    return sys.getrefcount(arrays[at].owner) == 2 and type(arrays[at].owner) is PooledArray
