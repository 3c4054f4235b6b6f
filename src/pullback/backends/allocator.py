"""A cache of device memory, since fresh memory is slow on every device."""

import functools
import gc
import threading
from collections import OrderedDict
from collections.abc import Callable
from types import MethodType

from pullback.backends.array import Array, Block, Layout, PooledArray
from pullback.backends.forking import after_fork
from pullback.errors import OutOfMemoryError
from pullback.rounding import round_up

_SMALLEST = 256
"""Bytes in a block, and in the step from one size class to the next."""
_LARGEST_STEP = 16 << 20
"""Between size classes, so that a large tensor wastes little."""
_SPARE_BYTES = 64 << 20
"""What the cache may hold beyond its bound, so that a small program never trims it."""
_SHARED_SCRATCH = 16 << 20
"""From this size on, programs share their scratch."""
_new = object.__new__


def size_class(nbytes: int) -> int:
    """Rounds up to one of eight sizes in each octave, or more: at most an eighth is wasted."""
    step = min(max(_SMALLEST, 1 << max(nbytes.bit_length() - 4, 0)), _LARGEST_STEP)
    return round_up(max(nbytes, 1), step)


class Allocator:
    """Keeps freed blocks in a list for each size class.

    A device runs its work in order, so a block can be used again as soon as its array dies.
    Taking and returning a block are single list operations, with no lock. The cache is
    trimmed when it grows, to keep all memory within twice the most that was ever live.
    """

    def __init__(
        self,
        device_name: str,
        reserve: Callable[[int], Block | None],
        release: Callable[[Block], None],
    ) -> None:
        """`reserve` gets fresh memory from the system, or None if there is not enough."""
        self._device_name = device_name
        self._reserve = reserve
        self._release = release
        self._free: OrderedDict[int, list[Block]] = OrderedDict()
        self._retired: list[Block] = []
        self._scratch_sizes: list[int] = []
        # A block that only a dead cycle held would have its handle finalised on its way back here.
        self._blocks: set[Block] = set()
        self.reserved_bytes = self.most_reserved_bytes = 0
        self._peak_bytes = 0
        self._reset_lock()
        after_fork(self._reset_lock)

    def _reset_lock(self) -> None:
        self._lock = threading.RLock()  # A finaliser may make a tensor at any point.

    def source(self, layout: Layout, nbytes: int) -> Callable[[], Array]:
        """A function that gives a fresh array of `nbytes` each time that it is called."""
        size = size_class(nbytes)
        with self._lock:
            free = self._free.setdefault(size, [])
        give_back = free.append

        def allocate() -> Array:
            try:
                block = free.pop()
            except IndexError:
                block = None
            if block is None:
                block = self._grow(size, nbytes)
            array = _new(PooledArray)  # A third of the time would go on calling `__init__`.
            array.layout, array.block, array.owner = layout, block, None
            array.address = block.address
            array.__del__ = MethodType(give_back, block)
            return array

        return allocate

    def scratch(self, layout: Layout, nbytes: int) -> Callable[[], Array]:
        """`source` for memory that one run gives back as it ends.

        It borrows any larger scratch that is free, and otherwise replaces the smaller. So programs
        that run in turn hold the largest of their needs between them, and not the sum.
        """
        size = size_class(nbytes)
        if size < _SHARED_SCRATCH:
            return self.source(layout, nbytes)
        with self._lock:
            self._free.setdefault(size, [])
            self._scratch_sizes = sorted({*self._scratch_sizes, size})
        source = functools.cache(functools.partial(self.source, layout))

        def allocate() -> Array:
            sizes = self._scratch_sizes
            if found := next((held for held in sizes if held >= size and self._free[held]), 0):
                return source(found)()
            with self._lock:
                for held in sizes[: sizes.index(size)]:
                    self._drain(self._free[held], 0)
            return source(nbytes)()

        return allocate

    @property
    def cached_bytes(self) -> int:
        return sum(held * len(blocks) for held, blocks in [*self._free.items()])

    def share(self, array: Array) -> None:
        """Notes that others may write `array`. Its memory is never reused, as they may go on."""
        array.block.is_shared = True
        if isinstance(array.root, PooledArray):
            array.root.__del__ = MethodType(self._retired.append, array.block)

    def release_unused(self) -> None:
        """Gives the cached blocks back to the system."""
        with self._lock:
            self._trim(0)

    def _grow(self, size: int, nbytes: int) -> Block:
        with self._lock:
            self._drain(self._retired, 0)
            live = self.reserved_bytes - self.cached_bytes
            peak = max(self._peak_bytes, live + size)
            self._trim(2 * peak + _SPARE_BYTES - size)
            block = self._reserve(size)
            if block is None:
                gc.collect()  # Cycles, as through an earlier error's traceback, can hold tensors.
                self._drain(self._retired, 0)
                self._trim(0)
                block = self._reserve(size)
            if block is None:
                raise OutOfMemoryError(
                    f"{self._device_name} is out of memory: asked for {nbytes:,} bytes, "
                    f"with {self.reserved_bytes:,} bytes in use by tensors"
                )
            self._blocks.add(block)
            self._peak_bytes = peak
            self.reserved_bytes += size
            self.most_reserved_bytes = max(self.most_reserved_bytes, self.reserved_bytes)
            # The sizes that grew last are the ones in use, so they are trimmed last.
            self._free.move_to_end(size)
            return block

    def _trim(self, limit: int) -> None:
        for blocks in [*self._free.values()]:
            self._drain(blocks, limit)

    def _drain(self, blocks: list[Block], limit: int) -> None:
        while self.reserved_bytes > limit:
            try:
                block = blocks.pop()
            except IndexError:
                return
            self.reserved_bytes -= block.size
            self._blocks.discard(block)
            self._release(block)
