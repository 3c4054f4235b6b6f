"""Writes a kernel as WGSL."""

import functools
import re
from dataclasses import dataclass
from importlib import resources

from pullback.backends.scalarize import Lanes, ScalarEmitter
from pullback.backends.webgpu.library import library_function
from pullback.backends.webgpu.limits import (
    WINDOW_BYTES,
)
from pullback.backends.webgpu.spelling import TYPES, cast, literal, spell
from pullback.backends.webgpu.storage import (
    Binds,
    Index,
    Storage,
    aligned_words,
    plan_storage,
    walk,
)
from pullback.dtypes import DType, bfloat16, bool_, float16, float32, int32, int64, uint8
from pullback.errors import DeviceError
from pullback.lang.instructions import Access, Instruction, Kernel, Opcode

# Between a register and the bits of a narrow element. Decoding ignores any higher bits.
_DECODE = {bool_: "(({} & 0xffu) != 0u)", uint8: "i32({} & 0xffu)", float16: "from_float16({})",
           bfloat16: "bitcast<f32>({} << 16u)"}  # fmt: skip
_ENCODE = {bool_: "u32({})", uint8: "(u32({}) & 0xffu)", float16: "to_float16({})",
           bfloat16: "to_bfloat16({})"}  # fmt: skip
_ATOMICS = {"add": "atomicAdd", "min": "atomicMin", "max": "atomicMax", "or": "atomicOr",
            "exchange": "atomicExchange"}  # fmt: skip
CUT_SHORT, STRAYED = 1, 2
"""The faults that a kernel can report on a software adapter."""

_NAME = re.compile(r"\b[vp]\d")


@dataclass(frozen=True)
class Dialect:
    """What an adapter promises beyond WGSL."""

    component_stores: bool = False
    """A store to one component of a vector leaves the others alone."""
    is_software: bool = False
    """It divides exactly, gains nothing from unrolling, and may cut long loops short."""


@dataclass(frozen=True)
class Shader:
    """Binding 0 holds the parameters, a zero, the number of groups, and where each buffer starts.

    The other bindings are the buffers, in the order of `bindings`.
    """

    source: str
    bindings: tuple[tuple[int, Binds], ...]
    """For each, its number among the kernel's buffers."""
    reports_faults: bool
    """It has one more binding: a word that it sets to `CUT_SHORT` or `STRAYED`."""
    itemsizes: tuple[int, ...]
    """Of the kernel's buffers. A start is counted in elements."""
    updates: tuple[tuple[int, int], ...]
    """The second buffer of each pair must already hold what the first does."""


def emit_wgsl(kernel: Kernel, dialect: Dialect, overwritten: frozenset[int]) -> Shader:
    """`overwritten` numbers the buffers that share an allocation with one that is written."""
    return _Emitter(kernel, dialect, overwritten).module()


@functools.cache
def _library_source(name: str, dialect: Dialect) -> str:
    return _Emitter(library_function(name), dialect, frozenset()).function()


@functools.cache
def _support_functions() -> dict[str, str]:
    source = resources.files(__package__).joinpath("support.wgsl").read_text("utf-8")
    return {found[1]: found[0] for found in re.finditer(r"^fn (\w+).*?^}", source, re.M | re.S)}


def _with_support(source: str) -> str:
    """`source` and the support functions that it calls, however indirectly."""
    missing, parts = dict(_support_functions()), [source]
    for part in parts:
        called = set(re.findall(r"(\w+)\(", part))
        parts += [missing.pop(name) for name in sorted(called & missing.keys())]
    return "\n".join(parts)


class _Emitter(ScalarEmitter):
    endless_loop = "loop"
    literal = staticmethod(literal)

    def __init__(self, kernel: Kernel, dialect: Dialect, overwritten: frozenset[int]) -> None:
        super().__init__(kernel)
        self.dialect = dialect
        self.storages = plan_storage(kernel, overwritten, dialect.component_stores)
        self.sums: dict[str, Index] = {}
        """The names that are known to be another plus a constant."""
        self.starts: dict[int, str] = {}
        self.called: dict[str, None] = {}
        self.values |= {p.register.id: [f"p{p.register.id}"] for p in kernel.parameters}

    # Declarations.

    def module(self) -> Shader:
        kernel = self.kernel
        bindings, variables = self.bind_buffers()
        fields = [(f"p{p.register.id}", TYPES[p.register.dtype]) for p in kernel.parameters]
        fields += [("zero", "u32"), ("groups", "u32")]
        fields += [(f"start{number}", "i32") for number in range(len(bindings))]
        for name, _ in fields:
            self.line(f"let {name} = launch.{name};")
        # A grid that is too long for one axis is folded, and its last row may have groups to spare.
        self.line("let group = place.y * grid.x + place.x;")
        self.line("if (group >= groups) { return; }")
        self.values[kernel.group.id] = [self.define(int32, "i32(group)")]
        self.values[kernel.thread.id] = [self.define(int32, "i32(thread)")]
        variables += self.declare_arrays()
        self.body()
        risks = (i.opcode in (Opcode.FOR, Opcode.LOOP, Opcode.TRAP) for i in walk(kernel.body))
        reports_faults = self.dialect.is_software and any(risks)
        if reports_faults:
            flag = "var<storage, read_write> fault: u32;"
            variables.append(f"@group(0) @binding({len(bindings) + 1}) {flag}")
            self.line(f"if (!can_loop(zero)) {{ fault = {CUT_SHORT}u; }}")
        source = [
            f"struct Launch {{ {', '.join(f'{name}: {type_}' for name, type_ in fields)} }}",
            "@group(0) @binding(0) var<uniform> launch: Launch;",
            *variables,
            *self.called,
            f"@compute @workgroup_size({kernel.threads})",
            "fn main(@builtin(workgroup_id) place: vec3<u32>, "
            "@builtin(num_workgroups) grid: vec3<u32>, "
            "@builtin(local_invocation_index) thread: u32) {",
            *self.lines,
            "}",
        ]
        itemsizes = tuple(memory.dtype.itemsize for memory in kernel.buffers)
        text = _with_support("\n".join(source))
        return Shader(text, tuple(bindings), reports_faults, itemsizes, kernel.updates)

    def function(self) -> str:
        kernel = self.kernel
        arguments = ", ".join(f"p{p.register.id}: f32" for p in kernel.parameters)
        self.line("let zero = launch.zero;")
        self.body()
        self.line(f"return {self.values[kernel.variables[-1].id][0]};")
        return "\n".join([f"fn math_{kernel.name}({arguments}) -> f32 {{", *self.lines, "}"])

    def bind_buffers(self) -> tuple[list[tuple[int, Binds]], list[str]]:
        bindings: list[tuple[int, Binds]] = []
        variables = []
        for number, memory in enumerate(self.kernel.buffers):
            if (storage := self.storages.get(memory.id)) is None or storage.memory is not memory:
                continue
            self.starts[memory.id] = f"start{len(bindings)}"
            views = [f"<storage, {storage.binds}> {storage.name}: array<{storage.item_type}>"]
            if storage.binds == "uniform":
                window = f"array<{storage.item_type}, {WINDOW_BYTES // 16}>"
                views = [f"<uniform> {storage.name}: {window}"]
            if storage.has_atomic_twin:
                views.append(f"<storage, read_write> {storage.name}_parts: array<atomic<u32>>")
            for view in views:
                bindings.append((number, storage.binds))
                variables.append(f"@group(0) @binding({len(bindings)}) var{view};")
        return bindings, variables

    def declare_arrays(self) -> list[str]:
        """Declares the local arrays, and returns the declarations of the shared ones."""
        shared = []
        for storage in self.storages.values():
            declared = f"{storage.name}: array<{storage.item_type}, {storage.items}>;"
            if storage.memory.space == "shared":
                shared.append(f"var<workgroup> {declared}")
            elif storage.memory.space == "local":
                self.line(f"var {declared}")
        return shared

    # Values and control flow.

    def declaration(self, name: str, dtype: DType, value: str, *, mutable: bool) -> str:
        return f"{'var' if mutable else 'let'} {name}: {TYPES[dtype]} = {value};"

    def expression(self, instruction: Instruction, *args: str) -> str:
        if not any(map(_NAME.search, args)):
            # An overflow in a constant expression is an error; in one of named values it is not.
            args = (self.define(instruction.args[0].dtype, args[0]), *args[1:])
        if instruction.opcode is Opcode.CALL:
            self.called[_library_source(instruction.detail, self.dialect)] = None
            return f"math_{instruction.detail}({', '.join(args)})"
        is_float_division = (instruction.opcode, instruction.args[0].dtype) == (Opcode.DIV, float32)
        if is_float_division and not self.dialect.is_software:
            return f"divide({args[0]}, {args[1]})"
        return spell(instruction, *args)

    def emit_add(self, add: Instruction, a: Lanes, b: Lanes) -> Lanes:
        names = self.lane_by_lane(add, a, b)
        if add.args[0].dtype is int32:
            for name, *terms in zip(names, a, b, strict=True):
                left, right = map(self.as_sum, terms)
                if (left.offset or right.offset) and abs(left.offset + right.offset) < 2**24:
                    bases = [term.base for term in (left, right) if term.base != "0i"]
                    base = self.define(int32, " + ".join(bases)) if bases[1:] else [*bases, "0i"][0]
                    self.sums[name] = Index(base, left.offset + right.offset)
        return names

    def as_sum(self, value: str) -> Index:
        if constant := re.fullmatch(r"(\d+)i|i32\((-\d+)\)", value):
            return Index("0i", int(constant[1] or constant[2]))
        return self.sums.get(value) or Index(value)

    def consecutive(self, index: str, count: int) -> Lanes:
        names = super().consecutive(index, count)
        self.sums |= {name: self.as_sum(index).plus(lane) for lane, name in enumerate(names)}
        return names

    def loop_header(self, loop: Instruction, counter: str, start: str, stop: str, step: str) -> str:
        dtype = loop.args[0].dtype
        test, advance = f"{counter} < {stop}", f"{counter} += {step}"
        if dtype is int64:
            test = f"long_less({counter}, {stop})"
            advance = f"{counter} = long_add({counter}, {step})"
        return f"for (var {counter}: {TYPES[dtype]} = {start}; {test}; {advance})"

    def emit_for(self, loop: Instruction, start: Lanes, stop: Lanes, step: Lanes) -> None:
        """WGSL has no way to ask for unrolling, so the copies are written out."""
        copies, breaks = loop.detail, (i.opcode is Opcode.BREAK_IF for i in walk(loop.blocks[0]))
        can_unroll = loop.args[0].dtype is int32 and not self.dialect.is_software
        if copies == 1 or not can_unroll or any(breaks):
            super().emit_for(loop, start, stop, step)
            return
        bounds = [int(arg.constant) for arg in loop.args if arg.constant is not None]
        if len(bounds) == 3 and len(range(*bounds)) <= copies:
            self.repeat(loop, start[0], step[0], len(range(*bounds)))
            return
        counter = self.define(int32, start[0], mutable=True)
        with self.braces(f"while ({counter} + {copies - 1} * {step[0]} < {stop[0]})"):
            self.repeat(loop, counter, step[0], copies)
            self.line(f"{counter} += {copies} * {step[0]};")
        if len(bounds) < 3 or len(range(*bounds)) % copies:
            super().emit_for(loop, [counter], stop, step)

    def repeat(self, loop: Instruction, first: str, step: str, copies: int) -> None:
        assert loop.result is not None
        for copy in range(copies):
            self.values[loop.result.id] = [self.define(int32, f"{first} + {copy} * {step}")]
            self.block(loop.blocks[0])

    def emit_trap(self, _: Instruction) -> None:
        if not self.dialect.is_software:
            raise DeviceError("on WebGPU, only a software adapter can check bounds")
        self.line(f"fault = {STRAYED}u;")

    def emit_barrier(self, instruction: Instruction) -> None:
        self.line("storageBarrier(); " * bool(instruction.detail) + "workgroupBarrier();")

    # Memory.

    def locate(self, access: Access, index: str) -> tuple[Storage, Index]:
        storage, element = self.storages[access.memory.id], self.as_sum(index)
        memory = storage.memory
        if memory.space == "global":
            element = Index(f"({self.starts[memory.id]} + {element.base})", element.offset)
        elif element.base == "0i" and not 0 <= element.offset < memory.size:
            element = Index("0i")  # It is masked off, but WGSL would refuse it.
        return storage, element

    def displaced(self, base: str, offsets: Lanes, dtype: DType) -> Lanes:
        narrowed = [cast(offset, dtype, int32) for offset in offsets]
        return super().displaced(base, narrowed, int32)

    def load_element(self, access: Access, index: str) -> str:
        storage, element = self.locate(access, index)
        if storage.held.itemsize >= 4:
            return self.load_whole_words(storage, element, 1)[0]
        (word,) = self.load_words(storage, storage.first_word(element), 1, 1)
        return _DECODE[storage.held].format(f"({word} >> {_shift(storage, element)})")

    def load_wide(self, access: Access, index: str, lanes: int) -> Lanes:
        storage, element = self.locate(access, index)
        if not aligned_words(storage.held, lanes):
            return super().load_wide(access, index, lanes)
        return self.load_whole_words(storage, element, lanes)

    def load_whole_words(self, storage: Storage, element: Index, lanes: int) -> Lanes:
        held, first = storage.held, storage.first_word(element)
        count, alignment = lanes * held.itemsize // 4, aligned_words(held, lanes)
        words = self.load_words(storage, first, count, alignment)
        if held is int64:
            return [f"vec2({words[2 * lane]}, {words[2 * lane + 1]})" for lane in range(lanes)]
        if held.itemsize == 4:
            return [f"({word} != 0u)" for word in words] if storage.memory.dtype is bool_ else words
        shifts = range(0, 32, 8 * held.itemsize)
        return [_DECODE[held].format(f"({word} >> {shift}u)") for word in words for shift in shifts]

    def load_words(self, storage: Storage, first: Index, count: int, alignment: int) -> Lanes:
        if storage.atomic:
            return [f"atomicLoad(&{storage.word(first.plus(i))})" for i in range(count)]
        if storage.width == 1 or alignment < storage.width:
            return [storage.word(first.plus(i)) for i in range(count)]
        words = []
        for start in range(0, count, storage.width):
            name = self.fresh_name()
            self.line(f"let {name} = {storage.item(first.plus(start))};")
            words += [f"{name}.{component}" for component in "xyzw"[: storage.width]]
        return words

    def store_element(self, access: Access, index: str, value: str) -> None:
        storage, element = self.locate(access, index)
        if storage.held.itemsize >= 4:
            self.store_whole_words(storage, element, [value])
            return
        name = f"{storage.name}_parts" if storage.has_atomic_twin else storage.name
        word, shift = f"&{name}[{storage.first_word(element).over(1)}]", _shift(storage, element)
        bits = self.fresh_name()
        self.line(f"let {bits} = {_ENCODE[storage.held].format(value)} << {shift};")
        self.line(f"atomicAnd({word}, {bits} | ~({256**storage.held.itemsize - 1}u << {shift}));")
        self.line(f"atomicOr({word}, {bits});")

    def store_wide(self, access: Access, index: str, values: Lanes) -> None:
        storage, element = self.locate(access, index)
        if aligned_words(storage.held, len(values)):
            self.store_whole_words(storage, element, values)
        else:
            super().store_wide(access, index, values)

    def store_whole_words(self, storage: Storage, element: Index, values: Lanes) -> None:
        first, words, width = storage.first_word(element), _words(storage, values), storage.width
        if width > 1 and aligned_words(storage.held, len(values)) >= width:
            for start in range(0, len(words), width):
                vector = f"vec{width}({', '.join(words[start : start + width])})"
                self.line(f"{storage.item(first.plus(start))} = {vector};")
            return
        for number, word in enumerate(words):
            place = storage.word(first.plus(number))
            self.line(f"atomicStore(&{place}, {word});" if storage.atomic else f"{place} = {word};")

    def emit_atomic(self, update: Instruction, index: Lanes, value: Lanes) -> Lanes:
        storage, element = self.locate(update.detail, index[0])
        call = f"{_ATOMICS[update.detail.atomic]}(&{storage.word(element)}, {value[0]})"
        return self.named(update, [call])


def _shift(storage: Storage, element: Index) -> str:
    """How far up its word a narrow element lies, in bits."""
    return f"u32({element.modulo(4 // storage.held.itemsize)} * {8 * storage.held.itemsize})"


def _words(storage: Storage, values: Lanes) -> Lanes:
    """The words that hold `values`, which fill a whole number of them."""
    dtype = storage.memory.dtype
    if dtype is int64:
        return [f"{value}.{half}" for value in values for half in "xy"]
    if dtype not in _ENCODE:
        return values
    encoded = [_ENCODE[dtype].format(value) for value in values]
    if storage.held is not dtype:
        return encoded if dtype is bool_ else [_DECODE[dtype].format(bits) for bits in encoded]
    count = 4 // dtype.itemsize
    placed = [f"({bits} << {lane % count * 32 // count}u)" for lane, bits in enumerate(encoded)]
    return [" | ".join(placed[start : start + count]) for start in range(0, len(placed), count)]
