"""The mutable things in a kernel: buffers, arrays and variables."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass

from pullback.dtypes import DType, bool_, int32, int64, uint32, widened
from pullback.lang.instructions import Access, AtomicKind, Memory, Opcode, Register
from pullback.lang.value import Term, Value, current_builder, lift, unify


@dataclass(frozen=True)
class Buffer:
    """Elements in memory, by index. Nothing checks bounds: mask or clamp what may lie outside.

    Loads give, and stores take, the `widened` dtype. `aligned` promises that the address is a
    multiple of the access's size in bytes (or of 16), which lets a GPU use one wide access.
    """

    memory: Memory
    origin: Value | None = None
    alternatives: tuple[Memory, ...] = ()
    """Other memories in which `origin` may lie."""

    @property
    def dtype(self) -> DType:
        return self.memory.dtype

    def at(self, index: Term) -> Buffer:
        """The elements from `index` on, for CPUs: an inner loop then keeps the address at hand."""
        k = current_builder.get()
        assert not k.target.is_gpu, "a GPU's shading language may have no addresses"
        address = k.produce(Opcode.ADDRESS, k.index, 1, (as_index(index),), self._access())
        return Buffer(self.memory, address)

    def unless(self, cases: Iterable[tuple[Value, Buffer]]) -> Buffer:
        """The buffer of the last case whose condition holds, or else this one.

        All are whole buffers of one dtype, on a target that `has_addresses`. Through the result,
        only loads and stores are allowed.
        """
        pairs = list(cases)
        if not pairs:
            return self
        k, others = current_builder.get(), tuple(buffer.memory for _, buffer in pairs)
        conditions = tuple(condition for condition, _ in pairs)
        origin = k.produce(Opcode.CHOOSE, k.index, 1, conditions, (self.memory, *others))
        return Buffer(self.memory, origin, others)

    def load(
        self, index: Term, lanes: int = 1, mask: Value | None = None, *, aligned: bool = False
    ) -> Value:
        """`lanes` consecutive elements. Lanes that are masked off touch no memory and read 0."""
        args = (as_index(index), *as_mask(mask, lanes))
        return self._read(Opcode.LOAD, lanes, args, self._access(aligned))

    def store(
        self, index: Term, value: Term, mask: Value | None = None, *, aligned: bool = False
    ) -> None:
        stored = self._stored(value, 1 if mask is None else mask.lanes)
        args = (as_index(index), stored, *as_mask(mask, stored.lanes))
        self._write(Opcode.STORE, args, self._access(aligned))

    def gather(self, base: Term, offsets: Value, mask: Value | None = None) -> Value:
        """The element at `base + offset` for each lane. int32 offsets are the quickest."""
        if offsets.lanes == 1:
            return self.load(as_index(base) + offsets, 1, mask)
        args = (as_index(base), offsets, *as_mask(mask, offsets.lanes))
        return self._read(Opcode.GATHER, offsets.lanes, args, self._access())

    def scatter(self, base: Term, offsets: Value, value: Term, mask: Value | None = None) -> None:
        if offsets.lanes == 1:
            self.store(as_index(base) + offsets, value, mask)
            return
        stored = self._stored(value, offsets.lanes)
        args = (as_index(base), offsets, stored, *as_mask(mask, offsets.lanes))
        self._write(Opcode.SCATTER, args, self._access())

    def atomic(self, kind: AtomicKind, index: Term, value: Term) -> Value:
        """Updates one integer and returns what it held. No float has atomics, by design.

        It has 32 bits, but a target that `has_wide_indices` can also add to an int64.
        """
        is_wide = (self.dtype, kind) == (int64, "add")
        assert self.dtype in (int32, uint32) or is_wide, f"no atomic {kind} on {self.dtype}"
        self.memory.written = self.memory.atomic = True
        args = (as_index(index), self._stored(value, 1))
        return self._read(Opcode.ATOMIC, 1, args, Access(self.memory, atomic=kind))

    def prefetch(self, index: Term) -> None:
        current_builder.get().effect(Opcode.PREFETCH, (as_index(index),), self._access())

    def __getitem__(self, index: Term) -> Value:
        return self.load(index)

    def __setitem__(self, index: Term, value: Term) -> None:
        self.store(index, value)

    def _access(self, aligned: bool = False) -> Access:
        return Access(self.memory, aligned, origin=self.origin)

    def _stored(self, value: Term, lanes: int) -> Value:
        lanes = max(lanes, value.lanes if isinstance(value, Value) else 1)
        return lift(value, widened(self.dtype), lanes)

    def _read(self, opcode: Opcode, lanes: int, args: tuple[Value, ...], access: Access) -> Value:
        return current_builder.get().produce(opcode, widened(self.dtype), lanes, args, access)

    def _write(self, opcode: Opcode, args: tuple[Value, ...], access: Access) -> None:
        for memory in (self.memory, *self.alternatives):
            memory.written = True
        current_builder.get().effect(opcode, args, access)


def as_index(index: Term) -> Value:
    return lift(index, current_builder.get().index)


def as_mask(mask: Value | None, lanes: int) -> tuple[Value, ...]:
    if mask is None or mask.constant is True:
        return ()
    assert mask.dtype is bool_, f"a mask must be bool, not {mask.dtype}"
    return (mask.splat(lanes),)


@dataclass
class Variable:
    """A register that can be assigned again, through `.value`: `total.value += x`."""

    register: Register

    @property
    def value(self) -> Value:
        dtype, lanes = self.register.dtype, self.register.lanes
        return current_builder.get().produce(Opcode.GET, dtype, lanes, (), self.register)

    @value.setter
    def value(self, value: Term) -> None:
        dtype, lanes = self.register.dtype, self.register.lanes
        checked, _ = unify(value, lift(0, dtype, lanes))
        assert (checked.dtype, checked.lanes) == (dtype, lanes), "a variable keeps its type"
        current_builder.get().effect(Opcode.SET, (checked,), self.register)
