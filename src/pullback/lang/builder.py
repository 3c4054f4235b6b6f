"""The builder: runs a Python function once, and records what it does as a `Kernel`."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any, Literal

from pullback.dtypes import DType, Number, bool_, int32, uint32
from pullback.lang.faults import fault_code
from pullback.lang.functions import all_of, any_lane, mul_high, where
from pullback.lang.instructions import (
    Instruction,
    Kernel,
    Memory,
    Opcode,
    Parameter,
    Register,
    Target,
)
from pullback.lang.memory import Buffer, Variable
from pullback.lang.value import Term, Value, binary, current_builder, lift, unify

Reader = Callable[[Sequence[Number]], Number]


@dataclass
class _Scope:
    """An open block, with the values that it defines and the pure ones that can be reused."""

    block: list[Instruction]
    defined: list[int] = field(default_factory=list)
    reusable: dict[Hashable, Value] = field(default_factory=dict)


class Builder:
    """Writes one kernel. By convention it is called `k`.

    `group` numbers the CPU task or the GPU workgroup, and `thread` the thread within it. Both
    have the dtype `index`. Python's own `if` and `for` specialise and unroll; `when`, `range`
    and `loop` branch when the kernel runs.
    """

    def __init__(self, name: str, target: Target, index: DType, threads: int = 1) -> None:
        assert threads <= target.max_threads, f"{name} asks for {threads} threads"
        self.target = target
        self.index = index
        self.threads = threads
        self._ids = itertools.count()
        self._out_of_scope: set[int] = set()
        self._readers: dict[int, Reader] = {}
        self._choices: dict[int, tuple[Value, Sequence[Value]]] = {}
        self._reciprocals: dict[int, tuple[Value, Value]] = {}
        self._used: set[int] = set()
        self._flag: Buffer | None = None
        self.group = Value(next(self._ids), index)
        self.thread = Value(next(self._ids), index)
        self._kernel = Kernel(name, self.group, self.thread, threads)
        self._scopes = [_Scope(self._kernel.body)]

    def build(self, write: Callable[[Builder], None]) -> Kernel:
        token = current_builder.set(self)
        try:
            write(self)
        finally:
            current_builder.reset(token)
        kernel = self._kernel
        if self._flag is not None:
            kernel.buffers.append(self._flag.memory)
            kernel.can_fault = True
        used = [p for p in kernel.parameters if p.register.id in self._used]
        kernel.parameters = sorted(used, key=lambda p: -p.register.dtype.itemsize)
        _, shared = kernel.shared_layout()
        limit = max(self.target.shared_bytes, self.target.large_shared_bytes)
        assert shared <= limit, f"{kernel.name} needs {shared} shared bytes"
        return kernel

    # What a kernel is given, and what it declares.

    def buffer(self, dtype: DType) -> Buffer:
        """The next buffer of the launch."""
        self._kernel.buffers.append(Memory(next(self._ids), "global", dtype))
        return Buffer(self._kernel.buffers[-1])

    def parameter(self, dtype: DType, read: Reader) -> Value:
        """A scalar given at launch. One that the kernel never uses is dropped."""
        value = Value(next(self._ids), dtype)
        self._kernel.parameters.append(Parameter(value, read))
        self._readers[value.id] = read
        return value

    def choose(self, index: Value, parameters: Sequence[Value]) -> Value:
        """`parameters[index]`, by which it is as quick to divide as by a parameter itself."""
        chosen = parameters[0]
        for number, parameter in enumerate(parameters[1:], 1):
            chosen = where(index == number, parameter, chosen)
        self._choices[chosen.id] = (index, parameters)
        return chosen

    def shared(self, dtype: DType, size: int, alignment: int = 16) -> Buffer:
        """An array that a GPU workgroup shares. It is aligned in bytes, and not cleared."""
        array = self._array("shared", dtype, size)
        array.memory.alignment = alignment
        return array

    def reuse(self, shared: Buffer, dtype: DType) -> Buffer:
        """The bytes of a shared array as another dtype, on CUDA. Put a barrier between the uses."""
        assert self.target.has_tensor_cores, f"{self.target.arch} cannot reuse shared memory"
        array = self._array("shared", dtype, shared.memory.nbytes // dtype.itemsize)
        array.memory.alias = shared.memory
        return array

    def keep_resident(self, groups: int) -> None:
        """Asks a GPU's compiler for few enough registers that `groups` share a multiprocessor."""
        self._kernel.resident = groups

    def local(self, dtype: DType, size: int) -> Buffer:
        """An array for this thread alone, on a CPU's stack. It is aligned, and not cleared."""
        return self._array("local", dtype, size)

    def variable(self, initial: Term, dtype: DType | None = None, lanes: int = 1) -> Variable:
        lanes = max(lanes, initial.lanes if isinstance(initial, Value) else 1)
        value = lift(initial, dtype or unify(initial)[0].dtype, lanes)
        variable = Variable(Register(next(self._ids), value.dtype, value.lanes))
        self._kernel.variables.append(variable.register)
        variable.value = value
        return variable

    def _array(self, space: Literal["shared", "local"], dtype: DType, size: int) -> Buffer:
        self._kernel.arrays.append(Memory(next(self._ids), space, dtype, size))
        return Buffer(self._kernel.arrays[-1])

    # Control flow. A value made inside a block cannot be used after it; a variable can.

    @contextmanager
    def when(self, condition: Value) -> Iterator[None]:
        assert (condition.dtype, condition.lanes) == (bool_, 1), "a branch takes one bool"
        branch = self._append(Instruction(Opcode.IF, None, (condition,), blocks=([], [])))
        with self._scope(branch.blocks[0]):
            yield

    @contextmanager
    def otherwise(self) -> Iterator[None]:
        """The other side of the `when` that has just ended."""
        branch = self._scopes[-1].block[-1]
        assert branch.opcode is Opcode.IF, "`otherwise` must follow `when` directly"
        with self._scope(branch.blocks[1]):
            yield

    def range(self, *bounds: Term, unroll: int = 1) -> Iterator[Value]:
        """A loop in the kernel, with the arguments of Python's `range` and a positive step."""
        start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
        args = tuple(unify(start, stop, step))
        counter = Value(next(self._ids), args[0].dtype)
        loop = self._append(Instruction(Opcode.FOR, counter, args, unroll, ([],)))
        with self._scope(loop.blocks[0]) as scope:
            scope.defined.append(counter.id)
            yield counter

    def repeat(self, count: Term) -> Iterator[Any]:
        """As `range(count)`, but with no loop for a Python 1: the counter is then the int 0."""
        return iter([0]) if isinstance(count, int) and count == 1 else self.range(count)

    @contextmanager
    def loop(self) -> Iterator[None]:
        """Repeats until a `break_if` holds."""
        loop = self._append(Instruction(Opcode.LOOP, None, (), blocks=([],)))
        with self._scope(loop.blocks[0]):
            yield

    def break_if(self, condition: Value) -> None:
        self.effect(Opcode.BREAK_IF, (condition,))

    def fault(self, caller: str) -> None:
        """Reports the fault of `caller`. The kernel goes on, so it must still be safe.

        An earlier fault stays, since it may well be the cause of this one.
        """
        self._flag = self._flag or Buffer(Memory(next(self._ids), "global", int32, size=1))
        with self.when(self._flag[0] == 0):
            self._flag[0] = fault_code(caller)

    def require(self, condition: Value, caller: str, mask: Value | None = None) -> None:
        """A fault if `condition` fails in a lane that is not masked off."""
        with self.when(any_lane(all_of([~condition, mask]))):
            self.fault(caller)

    def barrier(self, *, covers_buffers: bool = False) -> None:
        """Waits for the whole workgroup, every thread of which must get here.

        They then see each other's writes to shared arrays, and if `covers_buffers`, to buffers.
        """
        self.effect(Opcode.BARRIER, (), covers_buffers)

    def subgroup_read(self, value: Value, lane: Value) -> Value:
        """`value` as another thread of the subgroup has it. All of them must get here."""
        assert self.target.subgroup_size, f"{self.target.backend} has no subgroups"
        return self.produce(Opcode.SUBGROUP_READ, value.dtype, 1, (value, lane.to(int32)))

    @contextmanager
    def _scope(self, block: list[Instruction]) -> Iterator[_Scope]:
        self._scopes.append(_Scope(block))
        yield self._scopes[-1]
        self._out_of_scope.update(self._scopes.pop().defined)

    # Instructions. Values, buffers and variables call these.

    def pure(
        self, opcode: Opcode, dtype: DType, lanes: int, args: tuple[Value, ...], detail: object
    ) -> Value:
        """An instruction without effects, or an equal one that is already in scope."""
        names = [(arg.id, arg.dtype, arg.lanes, repr(arg.constant)) for arg in args]
        key = (opcode, dtype, lanes, detail, *names)
        for scope in self._scopes:
            if key in scope.reusable:
                return scope.reusable[key]
        value = self.produce(opcode, dtype, lanes, args, detail)
        self._scopes[-1].reusable[key] = value
        return value

    def produce(
        self,
        opcode: Opcode,
        dtype: DType,
        lanes: int,
        args: tuple[Value, ...],
        detail: object = None,
    ) -> Value:
        value = Value(next(self._ids), dtype, lanes)
        self._append(Instruction(opcode, value, args, detail))
        self._scopes[-1].defined.append(value.id)
        return value

    def effect(self, opcode: Opcode, args: tuple[Value, ...], detail: object = None) -> None:
        self._append(Instruction(opcode, None, args, detail))

    def _append(self, instruction: Instruction) -> Instruction:
        ids = {arg.id for arg in instruction.args}
        assert ids.isdisjoint(self._out_of_scope), "a value is used outside the block that made it"
        self._used |= ids
        self._scopes[-1].block.append(instruction)
        return instruction

    def divide_index(self, a: Value, b: Value) -> Value:
        """a // b. A GPU divides slowly, so the host inverts a divisor that is given at launch."""
        is_given = b.id in self._readers or b.id in self._choices
        if not (self.target.has_fast_mul_high and a.dtype is int32 and is_given):
            return binary(Opcode.INDEX_DIV, a, b)
        multiplier, shift = self._inverted(b)
        unsigned = a.to(uint32)
        return ((mul_high(unsigned, multiplier) + unsigned) >> shift).to(int32)

    def _inverted(self, b: Value) -> tuple[Value, Value]:
        if b.id not in self._readers:
            index, parameters = self._choices[b.id]
            multipliers, shifts = zip(*map(self._inverted, parameters), strict=True)
            return self.choose(index, multipliers), self.choose(index, shifts)
        if b.id not in self._reciprocals:
            read = self._readers[b.id]
            self._reciprocals[b.id] = (
                self.parameter(uint32, lambda numbers: _reciprocal(int(read(numbers)))[0]),
                self.parameter(uint32, lambda numbers: _reciprocal(int(read(numbers)))[1]),
            )
        return self._reciprocals[b.id]


def _reciprocal(divisor: int) -> tuple[int, int]:
    """Granlund and Montgomery's multiplier and shift, exact for dividends below 2**31."""
    divisor = max(divisor, 1)
    shift = (divisor - 1).bit_length()
    return (2**32 * (2**shift - divisor)) // divisor + 1, shift
