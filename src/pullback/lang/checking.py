"""The checked mode, in which a kernel traps if it has touched anything outside its tensors.

Each access adds its test to one flag, which the thread looks at as it ends. That keeps the code
free of branches, and so quick to compile. The operands that a warpgroup's product reads through
descriptors are not checked.
"""

from __future__ import annotations

import operator
from collections.abc import Callable

from pullback.dtypes import DType, bool_, int32
from pullback.lang import warp
from pullback.lang.builder import Builder
from pullback.lang.functions import any_lane, clamp, iota, where
from pullback.lang.instructions import Access, Kernel, Opcode
from pullback.lang.memory import Buffer
from pullback.lang.value import Term, Value

Bounds = tuple[Term, Term]
"""The lowest index that may be used, and one past the highest."""

_ROW_BYTES = 16  # Of a matrix that a warp moves.


class CheckingBuilder(Builder):
    """A launch's numbers must end with the bounds of each buffer, those of the first last."""

    def build(self, write: Callable[[Builder], None]) -> Kernel:
        self._bounds: dict[int, Bounds] = {}
        """By the id of a global buffer, or of an origin."""

        def write_checked(k: Builder) -> None:
            self._strayed = self.variable(False, bool_)
            write(k)
            with self.when(self._strayed.value):
                self.effect(Opcode.TRAP, ())

        return super().build(write_checked)

    def buffer(self, dtype: DType) -> Buffer:
        buffer = super().buffer(dtype)
        at = -2 * len(self._kernel.buffers)
        low, high = (self.parameter(self.index, operator.itemgetter(i)) for i in (at, at + 1))
        self._bounds[buffer.memory.id] = low, high
        return buffer

    def produce(
        self,
        opcode: Opcode,
        dtype: DType,
        lanes: int,
        args: tuple[Value, ...],
        detail: object = None,
    ) -> Value:
        self._check(opcode, args, lanes, detail)
        value = super().produce(opcode, dtype, lanes, args, detail)
        if opcode is Opcode.ADDRESS and isinstance(detail, Access):
            low, high = self._bounds_of(detail)
            self._bounds[value.id] = low - args[0], high - args[0]
        elif opcode is Opcode.CHOOSE and isinstance(detail, tuple):
            (low, high), *others = (self._bounds[memory.id] for memory in detail)
            for condition, (first, end) in zip(args, others, strict=True):
                low, high = where(condition, first, low), where(condition, end, high)
            self._bounds[value.id] = low, high
        return value

    def effect(self, opcode: Opcode, args: tuple[Value, ...], detail: object = None) -> None:
        self._check(opcode, args, 0, detail)
        super().effect(opcode, args, detail)

    def _bounds_of(self, access: Access) -> Bounds:
        start = access.memory if access.origin is None else access.origin
        return self._bounds.get(start.id, (0, access.memory.size))

    def _check(self, opcode: Opcode, args: tuple[Value, ...], lanes: int, detail: object) -> None:
        """`lanes` is that of the instruction's result. The `Opcode`s list their arguments."""
        match opcode, detail:
            case Opcode.LOAD, Access() as access:
                self._check_run(access, args[0], lanes, *args[1:])
            case Opcode.STORE | Opcode.ATOMIC, Access() as access:
                self._check_run(access, args[0], args[1].lanes, *args[2:])
            case Opcode.GATHER | Opcode.SCATTER, Access() as access:
                low, high = self._bounds_of(access)
                places = args[0] + args[1]
                masks = args[2 if opcode is Opcode.GATHER else 3 :]
                self._note((places < low) | (places >= high), *masks)
            case Opcode.LOAD_WORDS, Access() as access:
                self._check_bytes(access, args[0], 4 * lanes, *args[1:])
            case Opcode.STORE_WORDS, Access() as access:
                self._check_bytes(access, args[0], 4 * args[1].lanes, *args[2:])
            case Opcode.COPY_ASYNC, (Access() as shared, Access() as source, int(nbytes), *_):
                self._check_bytes(shared, args[0], nbytes)
                self._check_bytes(source, args[1], nbytes, *args[2:])
            case Opcode.LOAD_MATRICES | Opcode.STORE_MATRICES, (Access() as access, *_):
                gives_a_row = self.thread % warp.THREADS < 8 * (lanes or args[1].lanes)
                self._check_bytes(access, args[0], _ROW_BYTES, gives_a_row)

    def _check_bytes(self, access: Access, index: Value, nbytes: int, *mask: Value) -> None:
        self._check_run(access, index, nbytes // access.memory.dtype.itemsize, *mask)

    def _check_run(self, access: Access, index: Value, count: int, *mask: Value) -> None:
        low, high = self._bounds_of(access)
        if not mask or mask[0].lanes == 1:
            self._note((index < low) | (index > high - count), *mask)
            return
        first, end = (clamp(bound - index, 0, count).to(int32) for bound in (low, high))
        self._note((iota(count) < first) | (iota(count) >= end), *mask)

    def _note(self, outside: Value, mask: Value | None = None) -> None:
        if outside.constant is not False:
            self._strayed.value |= any_lane(outside if mask is None else outside & mask)
