"""Writes a kernel as LLVM IR.

The function is `void kernel(ptr arguments, i64 first, i64 end)`, and runs the tasks from `first`
to `end`. The arguments are the buffers' addresses and then the packed parameters.
"""

import itertools
import struct
from collections.abc import Callable, Sequence

from pullback.dtypes import (
    DType,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int32,
    int64,
    uint8,
    uint32,
)
from pullback.lang.instructions import Access, Instruction, Kernel, Opcode, Register

_TYPES = {bool_: "i1", int32: "i32", uint32: "i32", int64: "i64", float32: "float",
          float64: "double"}  # fmt: skip
_STORED_TYPES = {**_TYPES, bool_: "i8", uint8: "i8", float16: "half", bfloat16: "i16"}
_MANGLED = {"half": "f16", "float": "f32", "double": "f64", "ptr": "p0"}

# For floats, signed integers and unsigned integers.
_BINARY = {
    Opcode.ADD: ("fadd", "add", "add"),
    Opcode.SUB: ("fsub", "sub", "sub"),
    Opcode.MUL: ("fmul", "mul", "mul"),
    Opcode.DIV: ("fdiv", "sdiv", "udiv"),
    Opcode.INDEX_DIV: ("", "udiv", "udiv"),
    Opcode.AND: ("", "and", "and"),
    Opcode.OR: ("", "or", "or"),
    Opcode.XOR: ("", "xor", "xor"),
    Opcode.SHIFT_LEFT: ("", "shl", "shl"),
    Opcode.SHIFT_RIGHT: ("", "ashr", "lshr"),
    Opcode.LESS: ("fcmp olt", "icmp slt", "icmp ult"),
    Opcode.LESS_EQUAL: ("fcmp ole", "icmp sle", "icmp ule"),
    Opcode.EQUAL: ("fcmp oeq", "icmp eq", "icmp eq"),
    Opcode.NOT_EQUAL: ("fcmp une", "icmp ne", "icmp ne"),
}
_INTRINSICS = {Opcode.FMA: "fma", Opcode.SQRT: "sqrt", Opcode.FLOOR: "floor", Opcode.CEIL: "ceil",
               Opcode.TRUNC: "trunc", Opcode.RINT: "rint", Opcode.COUNT_BITS: "ctpop"}  # fmt: skip


class _Text:
    """An LLVM value: its element type, lanes and name. It formats as a typed operand."""

    def __init__(self, element: str, lanes: int, name: str) -> None:
        self.element, self.lanes, self.name = element, lanes, name
        self.type = _vector(element, lanes) if lanes > 1 else element

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, literal: object) -> "_Text":
        """A constant of this value's type."""
        name = f"splat ({self.element} {literal})" if self.lanes > 1 else str(literal)
        return _Text(self.element, self.lanes, name)


def _vector(element: str, lanes: int) -> str:
    return f"<{lanes} x {element}>"


def _mangle(element: str, lanes: int) -> str:
    return (f"v{lanes}" if lanes > 1 else "") + _MANGLED.get(element, element)


def _family(dtype: DType) -> int:
    return 0 if dtype.is_floating_point else 2 if dtype in (uint32, bool_) else 1


def _literal(register: Register) -> str:
    if register.dtype.is_floating_point:
        return "0x" + struct.pack(">d", register.constant).hex()
    return str(register.constant).lower()


def emit_llvm(kernel: Kernel, *, probes_inline: bool = True) -> str:
    """With `probes_inline`, a large frame touches each page and so meets the stack's guard."""
    return _Emitter(kernel).module('"probe-stack"="inline-asm"' if probes_inline else "")


class _Emitter:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel = kernel
        self.lines: list[str] = []
        self.footer: dict[str, None] = {}
        self.values: dict[int, _Text] = {}
        self.numbers = itertools.count()
        self.loop_exits: list[str] = []
        self.counters: list[str] = []

    def module(self, probe: str) -> str:
        self.declare()
        tasks = (_Text("i64", 1, name) for name in ("%first", "%end", "1"))
        self.counted_loop(self.kernel.group, *tasks, body=self.kernel.body, unroll=1)
        header = "define void @kernel(ptr %arguments, i64 %first, i64 %end) #0 {"
        attributes = (
            'attributes #0 = { nounwind "min-legal-vector-width"="512" "no-builtins" '
            f'"prefer-vector-width"="512" {probe} }}'
        )
        body = [*self.counters, *self.lines, "ret void"]
        return "\n".join([f"; {self.kernel.name}", header, *body, "}", attributes, *self.footer])

    def declare(self) -> None:
        kernel = self.kernel
        fields = [(memory.id, "ptr", 8) for memory in kernel.buffers]
        registers = (parameter.register for parameter in kernel.parameters)
        fields += [(r.id, _TYPES[r.dtype], r.dtype.itemsize) for r in registers]
        offset = 0
        for field_id, element, size in fields:
            address = self.op("ptr", 1, f"getelementptr i8, ptr %arguments, i64 {offset}")
            self.values[field_id] = self.op(element, 1, f"load {element}, {address}, align 1")
            offset += size
        for array in kernel.arrays:
            element = _STORED_TYPES[array.dtype]
            self.values[array.id] = self.op(
                "ptr", 1, f"alloca [{array.size} x {element}], align 64"
            )
        for variable in kernel.variables:
            held = _Text(_TYPES[variable.dtype], variable.lanes, "")
            self.values[variable.id] = self.op("ptr", 1, f"alloca {held.type}")
        self.values[kernel.thread.id] = _Text("i64", 1, "0")

    def op(self, element: str, lanes: int, text: str) -> _Text:
        result = _Text(element, lanes, f"%v{next(self.numbers)}")
        self.lines.append(f"{result.name} = {text}")
        return result

    def value(self, register: Register) -> _Text:
        if register.constant is None:
            return self.values[register.id]
        return _Text(_TYPES[register.dtype], register.lanes, "").like(_literal(register))

    def block(self, instructions: Sequence[Instruction]) -> None:
        for instruction in instructions:
            result = self.instruction(instruction, *map(self.value, instruction.args))
            if instruction.result is not None and result is not None:
                self.values[instruction.result.id] = result

    def instruction(self, instruction: Instruction, *args: _Text) -> _Text | None:
        opcode = instruction.opcode
        if opcode in _BINARY:
            return self.binary(_BINARY[opcode][_family(instruction.args[0].dtype)], *args)
        if opcode in _INTRINSICS:
            return self.intrinsic(_INTRINSICS[opcode], *args)
        emit: Callable[..., _Text | None] = getattr(self, f"emit_{opcode}")
        return emit(instruction, *args)

    # Building blocks.

    def binary(self, name: str, a: _Text, b: _Text) -> _Text:
        return self.op("i1" if "cmp" in name else a.element, a.lanes, f"{name} {a}, {b.name}")

    def convert(self, name: str, x: _Text, element: str) -> _Text:
        return self.op(element, x.lanes, f"{name} {x} to {_Text(element, x.lanes, '').type}")

    def select(self, condition: _Text, a: _Text, b: _Text) -> _Text:
        return self.op(a.element, a.lanes, f"select {condition}, {a}, {b}")

    def call(self, name: str, returns: str, args: Sequence[_Text]) -> str:
        self.footer[f"declare {returns} @{name}({', '.join(arg.type for arg in args)})"] = None
        return f"call {returns} @{name}({', '.join(map(str, args))})"

    def intrinsic(self, name: str, *args: _Text) -> _Text:
        x = args[0]
        full_name = f"llvm.{name}.{_mangle(x.element, x.lanes)}"
        return self.op(x.element, x.lanes, self.call(full_name, x.type, args))

    def lane(self, x: _Text, lane: int) -> _Text:
        return self.op(x.element, 1, f"extractelement {x}, i32 {lane}") if x.lanes > 1 else x

    def pack(self, scalars: Sequence[_Text]) -> _Text:
        if len(scalars) == 1:
            return scalars[0]
        vector = _Text(scalars[0].element, len(scalars), "poison")
        for lane, scalar in enumerate(scalars):
            text = f"insertelement {vector}, {scalar}, i32 {lane}"
            vector = self.op(vector.element, vector.lanes, text)
        return vector

    def shuffle(self, a: _Text, b: _Text, picks: Sequence[int]) -> _Text:
        mask = f"{_vector('i32', len(picks))} <{', '.join(f'i32 {pick}' for pick in picks)}>"
        return self.op(a.element, len(picks), f"shufflevector {a}, {b}, {mask}")

    # Arithmetic.

    def emit_min(self, instruction: Instruction, a: _Text, b: _Text) -> _Text:
        less = _BINARY[Opcode.LESS][_family(instruction.args[0].dtype)]
        return self.select(self.binary(less, a, b), a, b)

    def emit_max(self, instruction: Instruction, a: _Text, b: _Text) -> _Text:
        less = _BINARY[Opcode.LESS][_family(instruction.args[0].dtype)]
        return self.select(self.binary(less, b, a), a, b)

    def emit_mul_high(self, _: Instruction, a: _Text, b: _Text) -> _Text:
        product = self.binary("mul", self.convert("zext", a, "i64"), self.convert("zext", b, "i64"))
        return self.convert("trunc", self.binary("lshr", product, product.like(32)), "i32")

    def emit_select(self, _: Instruction, condition: _Text, a: _Text, b: _Text) -> _Text:
        return self.select(condition, a, b)

    def emit_neg(self, instruction: Instruction, x: _Text) -> _Text:
        if instruction.args[0].dtype.is_floating_point:
            return self.op(x.element, x.lanes, f"fneg {x}")
        return self.binary("sub", x.like(0), x)

    def emit_not(self, _: Instruction, x: _Text) -> _Text:
        return self.binary("xor", x, x.like(-1))

    def emit_abs(self, instruction: Instruction, x: _Text) -> _Text:
        if instruction.args[0].dtype.is_floating_point:
            return self.intrinsic("fabs", x)
        return self.intrinsic("abs", x, _Text("i1", 1, "false"))

    def emit_is_nan(self, _: Instruction, x: _Text) -> _Text:
        return self.binary("fcmp uno", x, x)

    def emit_call(self, instruction: Instruction, *args: _Text) -> _Text:
        element = args[0].element
        name = instruction.detail + ("f" if element == "float" else "")
        lanes = ([self.lane(arg, lane) for arg in args] for lane in range(args[0].lanes))
        return self.pack([self.op(element, 1, self.call(name, element, lane)) for lane in lanes])

    def emit_cast(self, instruction: Instruction, x: _Text) -> _Text:
        assert instruction.result is not None
        old, new = instruction.args[0].dtype, instruction.result.dtype
        widens = new.itemsize > old.itemsize
        if _TYPES[old] == _TYPES[new]:
            return x
        if old.is_floating_point and new.is_floating_point:
            return self.convert("fpext" if widens else "fptrunc", x, _TYPES[new])
        if old.is_floating_point:
            # Out of range the result is poison, which would spread; frozen, it is just a number.
            whole = self.convert("fptoui" if new is uint32 else "fptosi", x, _TYPES[new])
            return self.op(whole.element, whole.lanes, f"freeze {whole}")
        signed = _family(old) == 1
        if new.is_floating_point:
            return self.convert("sitofp" if signed else "uitofp", x, _TYPES[new])
        return self.convert(("sext" if signed else "zext") if widens else "trunc", x, _TYPES[new])

    def emit_bitcast(self, instruction: Instruction, x: _Text) -> _Text:
        assert instruction.result is not None
        return self.convert("bitcast", x, _TYPES[instruction.result.dtype])

    # Vectors.

    def emit_pack(self, _: Instruction, *scalars: _Text) -> _Text:
        return self.pack(scalars)

    def emit_splat(self, instruction: Instruction, x: _Text) -> _Text:
        assert instruction.result is not None
        empty = _Text(x.element, instruction.result.lanes, "poison")
        first = self.op(x.element, empty.lanes, f"insertelement {empty}, {x}, i32 0")
        return self.shuffle(first, empty, [0] * empty.lanes)

    def emit_extract(self, instruction: Instruction, x: _Text) -> _Text:
        return self.lane(x, instruction.detail)

    def emit_shuffle(self, instruction: Instruction, a: _Text, b: _Text) -> _Text:
        return self.shuffle(a, b, instruction.detail)

    def emit_any(self, _: Instruction, x: _Text) -> _Text:
        return self.op("i1", 1, self.call(f"llvm.vector.reduce.or.v{x.lanes}i1", "i1", [x]))

    def emit_lane_bits(self, _: Instruction, x: _Text) -> _Text:
        return self.convert("zext", self.op(f"i{x.lanes}", 1, f"bitcast {x} to i{x.lanes}"), "i32")

    # Memory.

    def address(self, access: Access, *indices: _Text) -> _Text:
        address = self.values[(access.memory if access.origin is None else access.origin).id]
        for index in indices:
            text = f"getelementptr {_STORED_TYPES[access.memory.dtype]}, {address}, {index}"
            address = self.op("ptr", index.lanes, text)
        return address

    def widen(self, x: _Text, dtype: DType) -> _Text:
        if dtype is bool_:
            return self.binary("icmp ne", x, x.like(0))
        if dtype is bfloat16:
            bits = self.convert("zext", x, "i32")
            return self.convert("bitcast", self.binary("shl", bits, bits.like(16)), "float")
        if dtype is uint8:
            return self.convert("zext", x, "i32")
        return self.convert("fpext", x, "float") if dtype is float16 else x

    def narrow(self, x: _Text, dtype: DType) -> _Text:
        if dtype in (bool_, uint8):
            return self.convert("zext" if dtype is bool_ else "trunc", x, "i8")
        if dtype is bfloat16:
            bits = self.convert("bitcast", x, "i32")
            odd = self.binary("and", self.binary("lshr", bits, bits.like(16)), bits.like(1))
            to_even = self.binary("add", self.binary("add", bits, bits.like(0x7FFF)), odd)
            bits = self.select(self.binary("fcmp uno", x, x), bits.like(0x7FC00000), to_even)
            return self.convert("trunc", self.binary("lshr", bits, bits.like(16)), "i16")
        return self.convert("fptrunc", x, "half") if dtype is float16 else x

    def guarded(self, mask: _Text, emit: Callable[[], _Text | None]) -> _Text | None:
        """A scalar access that happens only under `mask`. A skipped load gives zero."""
        before, taken, after = (f"b{next(self.numbers)}" for _ in range(3))
        self.start(before)
        self.lines += [f"br {mask}, label %{taken}, label %{after}", f"{taken}:"]
        loaded = emit()
        self.start(after)
        if loaded is None:
            return None
        sources = f"[{loaded.name}, %{taken}], [zeroinitializer, %{before}]"
        return self.op(loaded.element, 1, f"phi {loaded.type} {sources}")

    def read(self, instruction: Instruction, address: _Text, mask: _Text | None) -> _Text | None:
        assert instruction.result is not None
        dtype, lanes = instruction.detail.memory.dtype, instruction.result.lanes
        zero = _Text(_STORED_TYPES[dtype], lanes, "zeroinitializer")
        if mask is None and address.lanes == 1:
            text = f"load {zero.type}, {address}, align 1"
        elif mask is not None and lanes == 1:
            return self.guarded(mask, lambda: self.read(instruction, address, None))
        else:
            name = _masked("load" if address.lanes == 1 else "gather", zero, address)
            text = self.call(name, zero.type, [address, mask or _all(lanes), zero])
        return self.widen(self.op(zero.element, lanes, text), dtype)

    def write(self, access: Access, address: _Text, value: _Text, mask: _Text | None) -> None:
        if mask is not None and value.lanes == 1:
            self.guarded(mask, lambda: self.write(access, address, value, None))
            return
        stored = self.narrow(value, access.memory.dtype)
        if mask is None and address.lanes == 1:
            self.lines.append(f"store {stored}, {address}, align 1")
        else:
            name = _masked("store" if address.lanes == 1 else "scatter", stored, address)
            self.lines.append(self.call(name, "void", [stored, address, mask or _all(value.lanes)]))

    def emit_load(self, load: Instruction, index: _Text, mask: _Text | None = None) -> _Text | None:
        return self.read(load, self.address(load.detail, index), mask)

    def emit_gather(
        self, gather: Instruction, base: _Text, offsets: _Text, mask: _Text | None = None
    ) -> _Text | None:
        return self.read(gather, self.address(gather.detail, base, offsets), mask)

    def emit_store(
        self, store: Instruction, index: _Text, value: _Text, mask: _Text | None = None
    ) -> None:
        self.write(store.detail, self.address(store.detail, index), value, mask)

    def emit_scatter(
        self, scatter: Instruction, base: _Text, offsets: _Text, x: _Text, mask: _Text | None = None
    ) -> None:
        self.write(scatter.detail, self.address(scatter.detail, base, offsets), x, mask)

    def emit_address(self, instruction: Instruction, index: _Text) -> _Text:
        return self.address(instruction.detail, index)

    def emit_choose(self, instruction: Instruction, *conditions: _Text) -> _Text:
        chosen, *others = (self.values[memory.id] for memory in instruction.detail)
        for condition, other in zip(conditions, others, strict=True):
            chosen = self.select(condition, other, chosen)
        return chosen

    def emit_trap(self, _: Instruction) -> None:
        self.lines.append(self.call("llvm.trap", "void", []))

    def emit_prefetch(self, prefetch: Instruction, index: _Text) -> None:
        read_data_into_all_levels = [_Text("i32", 1, flag) for flag in "031"]
        args = [self.address(prefetch.detail, index), *read_data_into_all_levels]
        self.lines.append(self.call("llvm.prefetch.p0", "void", args))

    def emit_get(self, instruction: Instruction) -> _Text:
        variable = instruction.detail
        held = _Text(_TYPES[variable.dtype], variable.lanes, "")
        return self.op(held.element, held.lanes, f"load {held.type}, {self.values[variable.id]}")

    def emit_set(self, instruction: Instruction, value: _Text) -> None:
        self.lines.append(f"store {value}, {self.values[instruction.detail.id]}")

    # Control flow.

    def start(self, label: str) -> None:
        self.lines += [f"br label %{label}", f"{label}:"]

    def branch(self, condition: _Text, otherwise: str) -> None:
        taken = f"b{next(self.numbers)}"
        self.lines += [f"br {condition}, label %{taken}, label %{otherwise}", f"{taken}:"]

    def emit_if(self, instruction: Instruction, condition: _Text) -> None:
        otherwise, after = f"b{next(self.numbers)}", f"b{next(self.numbers)}"
        self.branch(condition, otherwise)
        self.block(instruction.blocks[0])
        self.lines += [f"br label %{after}", f"{otherwise}:"]
        self.block(instruction.blocks[1])
        self.start(after)

    def repeat(self, emit_body: Callable[[], None], unroll: int) -> None:
        number = next(self.numbers)
        head, after = f"head{number}", f"after{number}"
        self.start(head)
        self.loop_exits.append(after)
        emit_body()
        self.loop_exits.pop()
        hint = '"llvm.loop.unroll.disable"'
        if unroll > 1:
            hint = f'"llvm.loop.unroll.count", i32 {unroll}'
        self.footer[f"!{number} = distinct !{{!{number}, !{{!{hint}}}}}"] = None
        self.lines += [f"br label %{head}, !llvm.loop !{number}", f"{after}:"]

    def counted_loop(
        self, counter: Register, *bounds: _Text, body: Sequence[Instruction], unroll: int
    ) -> None:
        start, stop, step = bounds
        slot = f"%counter{counter.id}"
        self.counters.append(f"{slot} = alloca {start.type}")
        self.lines.append(f"store {start}, ptr {slot}")

        def emit_body() -> None:
            count = self.op(start.element, 1, f"load {start.type}, ptr {slot}")
            self.values[counter.id] = count
            self.branch(self.binary("icmp slt", count, stop), self.loop_exits[-1])
            self.block(body)
            self.lines.append(f"store {self.binary('add nsw', count, step)}, ptr {slot}")

        self.repeat(emit_body, unroll)

    def emit_for(self, loop: Instruction, *bounds: _Text) -> None:
        assert loop.result is not None
        self.counted_loop(loop.result, *bounds, body=loop.blocks[0], unroll=loop.detail)

    def emit_loop(self, loop: Instruction) -> None:
        self.repeat(lambda: self.block(loop.blocks[0]), unroll=1)

    def emit_break_if(self, instruction: Instruction, condition: _Text) -> None:
        self.branch(self.emit_not(instruction, condition), self.loop_exits[-1])


def _all(lanes: int) -> _Text:
    return _Text("i1", lanes, "").like("true")


def _masked(name: str, value: _Text, address: _Text) -> str:
    types = f"{_mangle(value.element, value.lanes)}.{_mangle('ptr', address.lanes)}"
    return f"llvm.masked.{name}.{types}"
