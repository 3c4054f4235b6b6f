"""How a kernel's buffers and arrays are held in WGSL, which has only 32-bit words.

Each is an array of items of one, two or four words, as wide as its widest aligned access. Narrow
elements are packed, and threads that write parts of one word do so with atomics.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from math import gcd
from typing import Literal, NamedTuple

from pullback.backends.webgpu.limits import (
    SHARED_BYTES,
    STORAGE_BUFFERS,
    UNIFORM_BUFFERS,
)
from pullback.dtypes import DType, float32, int32, uint32, widened
from pullback.errors import DeviceError
from pullback.lang.instructions import Access, Instruction, Kernel, Memory, Opcode
from pullback.rounding import ceil_div, round_up

Binds = Literal["read", "read_write", "uniform"]
_WORD_TYPES = {float32: "f32", int32: "i32"}


class Index(NamedTuple):
    """An expression plus a constant. Kept apart, the constant can become part of an address."""

    base: str
    offset: int = 0

    def over(self, count: int) -> str:
        """The quotient by a power of two."""
        whole, rest = divmod(self.offset, count)
        quotient = _plus(self.base, rest)
        if count > 1:
            quotient = f"({quotient} >> {count.bit_length() - 1}u)"
        return _plus(quotient, whole)

    def modulo(self, count: int) -> str:
        return f"({_plus(self.base, self.offset % count)} & {count - 1})"

    def plus(self, offset: int) -> "Index":
        return Index(self.base, self.offset + offset)


def _plus(expression: str, offset: int) -> str:
    return f"({expression} + {offset})" if offset else expression


@dataclass
class Storage:
    """One buffer or array as the shader declares it."""

    memory: Memory
    held: DType
    """The type of its elements there: a narrow array is widened if there is room."""
    width: int = 1
    atomic: bool = False
    binds: Binds = "read_write"
    has_atomic_twin: bool = False
    """It is bound again as atomic words, so that stores of parts do not slow the wide ones."""

    @property
    def name(self) -> str:
        return f"m{self.memory.id}"

    @property
    def word_type(self) -> str:
        return _WORD_TYPES.get(self.held, "u32")

    @property
    def item_type(self) -> str:
        if self.atomic:
            return f"atomic<{self.word_type}>"
        return f"vec{self.width}<{self.word_type}>" if self.width > 1 else self.word_type

    @property
    def items(self) -> int:
        """How many an array has."""
        return max(ceil_div(self.memory.size * self.held.itemsize, 4 * self.width), 1)

    def first_word(self, element: Index) -> Index:
        if self.held.itemsize == 8:
            return Index(f"({element.base} * 2)", element.offset * 2)
        return element if self.held.itemsize == 4 else Index(element.over(4 // self.held.itemsize))

    def item(self, word: Index) -> str:
        return f"{self.name}[{word.over(self.width)}]"

    def word(self, word: Index) -> str:
        return self.item(word) + (f"[{word.modulo(self.width)}]" if self.width > 1 else "")


def aligned_words(held: DType, lanes: int) -> int:
    """The multiple of words at which an aligned access starts; 0 if it may start within one."""
    return gcd(held.itemsize * lanes, 16) // 4


@dataclass
class _Uses:
    """The lanes of each access to one memory. One that is not aligned counts as a single lane."""

    loads: set[int] = field(default_factory=set)
    stores: set[int] = field(default_factory=set)
    only_first_element: bool = True


def plan_storage(
    kernel: Kernel, overwritten: frozenset[int], component_stores: bool
) -> dict[int, Storage]:
    """The storage of each memory that `kernel` uses, by its id.

    `overwritten` numbers the buffers whose allocation the kernel writes through another: one
    dispatch cannot bind an allocation as both read-only and writable. `component_stores` says that
    a store to one component of a vector leaves the others alone, which WGSL does not promise.
    """
    uses = _find_uses(kernel.body)
    # WGSL may take two bindings never to overlap, so an update reads through the one it writes.
    updated = {kernel.buffers[old].id: kernel.buffers[new].id for old, new in kernel.updates}
    for old, new in updated.items():
        uses[new].loads |= uses.pop(old, _Uses()).loads
    buffers = []
    for number, memory in enumerate(kernel.buffers):
        if memory.id in uses:
            buffers.append(_storage(memory, memory.dtype, uses[memory.id], component_stores))
            buffers[-1].binds = "read_write" if memory.written or number in overwritten else "read"
    _fit_bindings(kernel, buffers, uses)
    arrays = [memory for memory in kernel.arrays if memory.id in uses]
    shared = [memory for memory in arrays if memory.space == "shared"]
    has_room = (
        sum(round_up(m.size * _word_sized(m.dtype).itemsize, 16) for m in shared) <= SHARED_BYTES
    )
    storages = buffers.copy()
    for memory in arrays:
        held = _word_sized(memory.dtype) if has_room or memory.space == "local" else memory.dtype
        storages.append(_storage(memory, held, uses[memory.id], component_stores))
    found = {storage.memory.id: storage for storage in storages}
    return found | {old: found[new] for old, new in updated.items()}


def _word_sized(dtype: DType) -> DType:
    return widened(dtype) if widened(dtype).itemsize >= 4 else uint32


def _storage(memory: Memory, held: DType, uses: _Uses, component_stores: bool) -> Storage:
    stores = [aligned_words(held, lanes) for lanes in uses.stores]
    if memory.atomic or 0 in stores:
        return Storage(memory, held, atomic=True)
    if memory.space == "local":  # It is meant for registers, which have no vectors.
        return Storage(memory, held)
    width = max(1, *stores, *(aligned_words(held, lanes) for lanes in uses.loads))
    return Storage(memory, held, width if component_stores else min([width, *stores]))


def _fit_bindings(kernel: Kernel, buffers: Sequence[Storage], uses: dict[int, _Uses]) -> None:
    """Binds scalars as uniforms if storage bindings run short, and twins if some are spare."""
    spare = STORAGE_BUFFERS - len(buffers)
    scalars = [s for s in buffers if s.binds == "read" and uses[s.memory.id].only_first_element]
    for storage in scalars[: min(max(-spare, 0), UNIFORM_BUFFERS - 1)]:
        storage.binds, storage.width = "uniform", 4
        spare += 1
    if spare < 0:
        raise DeviceError(
            f"{kernel.name}: needs {STORAGE_BUFFERS - spare} storage buffers; "
            f"WebGPU allows {STORAGE_BUFFERS}"
        )
    for storage in buffers:
        use = uses[storage.memory.id]
        widths = {aligned_words(storage.held, lanes) for lanes in use.stores}
        if spare and 0 in widths and len(widths) == 2 and not use.loads:
            storage.width, storage.atomic, storage.has_atomic_twin = max(widths), False, True
            spare -= 1


def _find_uses(body: Sequence[Instruction]) -> dict[int, _Uses]:
    uses: dict[int, _Uses] = defaultdict(_Uses)
    splats: set[int] = set()
    for instruction in walk(body):
        opcode, args, result = instruction.opcode, instruction.args, instruction.result
        if opcode is Opcode.SPLAT and result is not None:
            splats.add(result.id)
        if not isinstance(instruction.detail, Access) or opcode is Opcode.PREFETCH:
            continue
        use = uses[instruction.detail.memory.id]
        lanes, masks = (args[1].lanes, args[2:]) if result is None else (result.lanes, args[1:])
        is_whole = instruction.detail.aligned and all(mask.id in splats for mask in masks)
        (use.stores if result is None else use.loads).add(lanes if is_whole else 1)
        use.only_first_element &= opcode is Opcode.LOAD and lanes == 1 and args[0].constant == 0
    return uses


def walk(block: Sequence[Instruction]) -> Iterator[Instruction]:
    for instruction in block:
        yield instruction
        for inner in instruction.blocks:
            yield from walk(inner)
