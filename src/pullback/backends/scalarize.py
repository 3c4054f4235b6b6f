"""What the emitters for C-like GPU languages share.

A GPU thread has no vector registers, so a vector becomes one name for each lane. Only loads and
stores stay whole, so that they can be wide.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pullback.dtypes import DType, Number
from pullback.lang.instructions import Access, Instruction, Kernel, Opcode, Register

Lanes = list[str]
"""An expression without side effects for each lane of a value."""


class ScalarEmitter(ABC):
    """Walks a kernel's body into `lines`. A subclass supplies the spelling of its language."""

    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.values: dict[int, Lanes] = {}
        self._depth = 1
        self._names = 0

    @abstractmethod
    def literal(self, number: Number, dtype: DType) -> str: ...

    @abstractmethod
    def declaration(self, name: str, dtype: DType, value: str, *, mutable: bool) -> str: ...

    @abstractmethod
    def expression(self, instruction: Instruction, *args: str) -> str:
        """One lane of an instruction that works lane by lane."""

    @abstractmethod
    def loop_header(self, loop: Instruction, counter: str, start: str, stop: str, step: str) -> str:
        """The text before the brace that opens a counted loop."""

    @abstractmethod
    def load_element(self, access: Access, index: str) -> str: ...

    @abstractmethod
    def store_element(self, access: Access, index: str, value: str) -> None: ...

    def load_wide(self, access: Access, index: str, lanes: int) -> Lanes:
        """An aligned load of several lanes, with no mask."""
        return [self.load_element(access, at) for at in self.consecutive(index, lanes)]

    def store_wide(self, access: Access, index: str, values: Lanes) -> None:
        for at, value in zip(self.consecutive(index, len(values)), values, strict=True):
            self.store_element(access, at, value)

    endless_loop = "while (true)"

    # Text.

    def line(self, text: str) -> None:
        self.lines.append("  " * self._depth + text)

    @contextmanager
    def braces(self, header: str) -> Iterator[None]:
        self.line(header + " {")
        self._depth += 1
        yield
        self._depth -= 1
        self.line("}")

    def fresh_name(self) -> str:
        self._names += 1
        return f"v{self._names}"

    def define(self, dtype: DType, value: str, *, mutable: bool = False) -> str:
        name = self.fresh_name()
        self.line(self.declaration(name, dtype, value, mutable=mutable))
        return name

    def lanes(self, register: Register) -> Lanes:
        if register.constant is None:
            return self.values[register.id]
        return [self.literal(register.constant, register.dtype)] * register.lanes

    def consecutive(self, index: str, count: int) -> Lanes:
        return [f"({index} + {lane})" if lane else index for lane in range(count)]

    def displaced(self, base: str, offsets: Lanes, dtype: DType) -> Lanes:
        """`base` plus each of `offsets`, which have the type `dtype`."""
        return [f"({base} + {offset})" for offset in offsets]

    # The walk.

    def body(self) -> None:
        for variable in self.kernel.variables:
            zero = self.literal(0, variable.dtype)
            names = [self.define(variable.dtype, zero, mutable=True) for _ in range(variable.lanes)]
            self.values[variable.id] = names
        self.block(self.kernel.body)

    def block(self, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            emit: Callable[..., Lanes | None]
            emit = getattr(self, f"emit_{instruction.opcode}", self.lane_by_lane)
            result = emit(instruction, *map(self.lanes, instruction.args))
            if instruction.result is not None and result is not None:
                self.values[instruction.result.id] = result

    def named(self, instruction: Instruction, expressions: Lanes) -> Lanes:
        assert instruction.result is not None
        return [self.define(instruction.result.dtype, text) for text in expressions]

    def lane_by_lane(self, instruction: Instruction, *args: Lanes) -> Lanes:
        lanes = zip(*args, strict=True)
        return self.named(instruction, [self.expression(instruction, *lane) for lane in lanes])

    def emit_pack(self, _: Instruction, *scalars: Lanes) -> Lanes:
        return [scalar for (scalar,) in scalars]

    def emit_splat(self, instruction: Instruction, x: Lanes) -> Lanes:
        assert instruction.result is not None
        return x * instruction.result.lanes

    def emit_extract(self, instruction: Instruction, x: Lanes) -> Lanes:
        return [x[instruction.detail]]

    def emit_shuffle(self, instruction: Instruction, a: Lanes, b: Lanes) -> Lanes:
        return [(a + b)[pick] for pick in instruction.detail]

    def emit_any(self, instruction: Instruction, x: Lanes) -> Lanes:
        return self.named(instruction, [" | ".join(x)])

    def emit_get(self, instruction: Instruction) -> Lanes:
        return self.named(instruction, self.values[instruction.detail.id])

    def emit_set(self, instruction: Instruction, value: Lanes) -> None:
        for name, lane in zip(self.values[instruction.detail.id], value, strict=True):
            self.line(f"{name} = {lane};")

    def emit_prefetch(self, prefetch: Instruction, index: Lanes) -> None:  # noqa: B027
        """Nothing, in a language that cannot ask for it."""

    def emit_load(self, load: Instruction, index: Lanes, mask: Lanes | None = None) -> Lanes:
        assert load.result is not None
        if load.detail.aligned and load.result.lanes > 1 and self._is_uniform(mask):
            return self.masked_load_wide(load, index[0], mask)
        return self.load_each(load, self.consecutive(index[0], load.result.lanes), mask)

    def emit_gather(
        self, gather: Instruction, base: Lanes, offsets: Lanes, mask: Lanes | None = None
    ) -> Lanes:
        return self.load_each(gather, self.displaced(base[0], offsets, gather.args[1].dtype), mask)

    def emit_store(
        self, store: Instruction, index: Lanes, value: Lanes, mask: Lanes | None = None
    ) -> None:
        if store.detail.aligned and len(value) > 1 and self._is_uniform(mask):
            with self.masked(mask, 0):
                self.store_wide(store.detail, index[0], value)
        else:
            self._store_each(store.detail, self.consecutive(index[0], len(value)), value, mask)

    def emit_scatter(
        self, scatter: Instruction, base: Lanes, offsets: Lanes, x: Lanes, mask: Lanes | None = None
    ) -> None:
        indices = self.displaced(base[0], offsets, scatter.args[1].dtype)
        self._store_each(scatter.detail, indices, x, mask)

    @staticmethod
    def _is_uniform(mask: Lanes | None) -> bool:
        return mask is None or len(set(mask)) == 1

    @contextmanager
    def masked(self, mask: Lanes | None, lane: int) -> Iterator[None]:
        if mask is None:
            yield
        else:
            with self.braces(f"if ({mask[lane]})"):
                yield

    def zeros(self, instruction: Instruction) -> Lanes:
        assert instruction.result is not None
        dtype, lanes = instruction.result.dtype, instruction.result.lanes
        return [self.define(dtype, self.literal(0, dtype), mutable=True) for _ in range(lanes)]

    def masked_load_wide(self, load: Instruction, index: str, mask: Lanes | None) -> Lanes:
        names = self.zeros(load)
        with self.masked(mask, 0):
            loaded = self.load_wide(load.detail, index, len(names))
            for name, value in zip(names, loaded, strict=True):
                self.line(f"{name} = {value};")
        return names

    def load_each(self, load: Instruction, indices: Lanes, mask: Lanes | None) -> Lanes:
        if mask is None:
            return self.named(load, [self.load_element(load.detail, index) for index in indices])
        names = self.zeros(load)
        for lane, (name, index) in enumerate(zip(names, indices, strict=True)):
            with self.masked(mask, lane):
                self.line(f"{name} = {self.load_element(load.detail, index)};")
        return names

    def _store_each(self, access: Access, indices: Lanes, x: Lanes, mask: Lanes | None) -> None:
        for lane, (index, value) in enumerate(zip(indices, x, strict=True)):
            with self.masked(mask, lane):
                self.store_element(access, index, value)

    def emit_if(self, branch: Instruction, condition: Lanes) -> None:
        with self.braces(f"if ({condition[0]})"):
            self.block(branch.blocks[0])
        if branch.blocks[1]:
            with self.braces("else"):
                self.block(branch.blocks[1])

    def emit_for(self, loop: Instruction, start: Lanes, stop: Lanes, step: Lanes) -> None:
        assert loop.result is not None
        counter = self.fresh_name()
        self.values[loop.result.id] = [counter]
        with self.braces(self.loop_header(loop, counter, start[0], stop[0], step[0])):
            self.block(loop.blocks[0])

    def emit_loop(self, loop: Instruction) -> None:
        with self.braces(self.endless_loop):
            self.block(loop.blocks[0])

    def emit_break_if(self, _: Instruction, condition: Lanes) -> None:
        self.line(f"if ({condition[0]}) {{ break; }}")


INFIX = {
    Opcode.ADD: "+", Opcode.SUB: "-", Opcode.MUL: "*", Opcode.DIV: "/", Opcode.AND: "&",
    Opcode.OR: "|", Opcode.XOR: "^", Opcode.SHIFT_LEFT: "<<", Opcode.SHIFT_RIGHT: ">>",
    Opcode.LESS: "<", Opcode.LESS_EQUAL: "<=", Opcode.EQUAL: "==", Opcode.NOT_EQUAL: "!=",
}  # fmt: skip
"""The operators that C and its relatives spell alike."""
