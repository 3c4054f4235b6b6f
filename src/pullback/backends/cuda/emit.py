"""Writes a kernel as CUDA C++, with no headers: parsing one takes longer than all the rest."""

import math
import struct

from pullback.backends.cuda.ptx import PtxEmitter, rounded_pairs, widened_pairs
from pullback.backends.scalarize import INFIX, Lanes
from pullback.dtypes import (
    DType,
    Number,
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
from pullback.lang.instructions import Access, Instruction, Kernel, Memory, Opcode

STATIC_SHARED_BYTES = 48 << 10
"""The most that CUDA lets a kernel declare. A launch must ask for more."""

_TYPES = {bool_: "bool", int32: "int", uint32: "unsigned", int64: "long long", float32: "float",
          float64: "double"}  # fmt: skip
_BYTE, _HALF = "unsigned char", "unsigned short"
_STORED_TYPES = {**_TYPES, bool_: _BYTE, uint8: _BYTE, float16: _HALF, bfloat16: _HALF}
_WIDEN = {bool_: "({} != 0)", uint8: "(int){}", float16: "from_float16({})",
          bfloat16: "__uint_as_float((unsigned){} << 16)"}  # fmt: skip
_NARROW = {float16: "to_float16({})", bfloat16: "to_bfloat16({})"}
_MATH = {Opcode.FMA: "fma", Opcode.SQRT: "sqrt", Opcode.FLOOR: "floor", Opcode.CEIL: "ceil",
         Opcode.TRUNC: "trunc", Opcode.RINT: "rint", Opcode.ABS: "fabs"}  # fmt: skip
_TEMPLATES = {
    Opcode.MUL_HIGH: "__umulhi({0}, {1})",
    Opcode.MIN: "{0} < {1} ? {0} : {1}",
    Opcode.MAX: "{0} > {1} ? {0} : {1}",
    Opcode.SELECT: "{0} ? {1} : {2}",
    Opcode.NEG: "-{0}",
    Opcode.ABS: "{0} < 0 ? -{0} : {0}",
    Opcode.IS_NAN: "{0} != {0}",
    Opcode.COUNT_BITS: "__popc({0})",
    Opcode.SUBGROUP_READ: "__shfl_sync(0xffffffff, {0}, {1})",
}
_ATOMICS = {"add": "atomicAdd", "min": "atomicMin", "max": "atomicMax", "or": "atomicOr",
            "exchange": "atomicExch"}  # fmt: skip

_PRELUDE = """\
template <class T, int N> struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Pack { T at[N]; };
template <class To, class From> __device__ To bit_cast(From from) {
  To to; memcpy(&to, &from, sizeof(To)); return to;
}
__device__ float from_float16(unsigned short h) {
  float f; asm("cvt.f32.f16 %0, %1;" : "=f"(f) : "h"(h)); return f;
}
__device__ unsigned short to_float16(float f) {
  unsigned short h; asm("cvt.rn.f16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
}
__device__ unsigned short to_bfloat16(float f) {
#if __CUDA_ARCH__ >= 800
  unsigned short h; asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(h) : "f"(f)); return h;
#else
  unsigned bits = __float_as_uint(f);
  return f != f ? 0x7fc0 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
#endif
}
#if __CUDA_ARCH__ >= 800
#define PAIR(name, type) __device__ unsigned to_##name##x2(float low, float high) { \\
  unsigned w; asm("cvt.rn." #type "x2.f32 %0, %1, %2;" : "=r"(w) : "f"(high), "f"(low)); return w; }
#else
#define PAIR(name, type) __device__ unsigned to_##name##x2(float low, float high) { \\
  return to_##name(low) | (unsigned)to_##name(high) << 16; }
#endif
PAIR(float16, f16) PAIR(bfloat16, bf16)
"""


def entry_point(kernel_name: str) -> str:
    """The function's name, as profilers show it."""
    return f"pullback_{kernel_name}"


def dynamic_shared_bytes(kernel: Kernel) -> int:
    """The shared memory that a launch must ask for: none, if the kernel can declare it all."""
    _, nbytes = kernel.shared_layout()
    is_declared = nbytes <= STATIC_SHARED_BYTES and not any(x.alias for x in kernel.arrays)
    return 0 if is_declared else nbytes


def emit_cuda(kernel: Kernel) -> str:
    return _Emitter(kernel).module()


class _Emitter(PtxEmitter):
    def module(self) -> str:
        kernel = self.kernel
        arguments = [self.pointer(memory) for memory in kernel.buffers]
        for register in (parameter.register for parameter in kernel.parameters):
            self.values[register.id] = [f"p{register.id}"]
            arguments.append(f"{_TYPES[register.dtype]} p{register.id}")
        self.arrays()
        self.values[kernel.group.id] = [self.define(kernel.group.dtype, "blockIdx.x")]
        self.values[kernel.thread.id] = [self.define(kernel.thread.dtype, "threadIdx.x")]
        self.body()
        bounds = f"{kernel.threads}, {kernel.resident}" if kernel.resident else kernel.threads
        header = (
            f'extern "C" __global__ void __launch_bounds__({bounds}) '
            f"{entry_point(self.kernel.name)}({', '.join(arguments)}) {{"
        )
        return "\n".join([_PRELUDE, header, *self.lines, "}\n"])

    def arrays(self) -> None:
        starts = self.kernel.shared_layout()[0] if dynamic_shared_bytes(self.kernel) else {}
        if starts:
            self.line("extern __shared__ __align__(1024) unsigned char shared[];")
        for array in self.kernel.arrays:
            element, name = _STORED_TYPES[array.dtype], f"m{array.id}"
            if array.id in starts:
                self.line(f"{element}* const {name} = ({element}*)(shared + {starts[array.id]});")
            else:
                space = "__shared__ " if array.space == "shared" else ""
                self.line(f"{space}__align__({array.alignment}) {element} {name}[{array.size}];")

    @property
    def restrict(self) -> str:
        """It lets the compiler move a load past a store."""
        return "" if self.kernel.updates else "__restrict__ "

    def pointer(self, memory: Memory) -> str:
        constness = "" if memory.written else "const "
        return f"{constness}{_STORED_TYPES[memory.dtype]}* {self.restrict}m{memory.id}"

    def literal(self, number: Number, dtype: DType) -> str:
        if not dtype.is_floating_point:
            return f"(({_TYPES[dtype]}){int(number) % 2**64}ull)"
        if math.isfinite(number):
            return f"({float(number)!r}{'f' if dtype is float32 else ''})"
        return f"(({_TYPES[dtype]})__uint_as_float(0x{struct.pack('>f', number).hex()}u))"

    def declaration(self, name: str, dtype: DType, value: str, *, mutable: bool) -> str:
        return f"{'' if mutable else 'const '}{_TYPES[dtype]} {name} = {value};"

    def expression(self, instruction: Instruction, *args: str) -> str:
        assert instruction.result is not None
        opcode, dtype = instruction.opcode, instruction.result.dtype
        if opcode in INFIX:
            return f" {INFIX[opcode]} ".join(args)
        if opcode is Opcode.CALL or (opcode in _MATH and dtype.is_floating_point):
            name = _MATH.get(opcode, instruction.detail)
            return f"{name}{'f' if dtype is float32 else ''}({', '.join(args)})"
        if opcode is Opcode.INDEX_DIV:
            unsigned = "unsigned long long" if dtype is int64 else "unsigned"
            return f"({unsigned}){args[0]} / ({unsigned}){args[1]}"
        if opcode is Opcode.NOT:
            return f"{'!' if dtype is bool_ else '~'}{args[0]}"
        if opcode is Opcode.CAST:
            return f"({_TYPES[dtype]}){args[0]}"
        if opcode is Opcode.BITCAST:
            return f"bit_cast<{_TYPES[dtype]}>({args[0]})"
        return _TEMPLATES[opcode].format(*args)

    def loop_header(self, loop: Instruction, counter: str, start: str, stop: str, step: str) -> str:
        self.line(f"#pragma unroll {loop.detail}")
        declared = f"{_TYPES[loop.args[0].dtype]} {counter} = {start}"
        return f"for ({declared}; {counter} < {stop}; {counter} += {step})"

    def emit_choose(self, instruction: Instruction, *conditions: Lanes) -> Lanes:
        first, *others = instruction.detail
        name, chosen = self.fresh_name(), f"m{first.id}"
        for (condition,), other in zip(conditions, others, strict=True):
            chosen = f"{condition} ? m{other.id} : {chosen}"
        self.line(f"auto* {self.restrict}{name} = {chosen};")
        return [name]

    def load_element(self, access: Access, index: str) -> str:
        return _WIDEN.get(access.memory.dtype, "{}").format(f"{self.start(access)}[{index}]")

    def store_element(self, access: Access, index: str, value: str) -> None:
        self.line(f"{self.start(access)}[{index}] = {self.narrow(access.memory, value)};")

    def load_wide(self, access: Access, index: str, lanes: int) -> Lanes:
        memory, name = access.memory, self.fresh_name()
        pack = f"Pack<{_STORED_TYPES[memory.dtype]}, {lanes}>"
        self.line(f"const {pack} {name} = *(const {pack}*)({self.start(access)} + {index});")
        return [_WIDEN.get(memory.dtype, "{}").format(f"{name}.at[{i}]") for i in range(lanes)]

    def load_each(self, load: Instruction, indices: Lanes, mask: Lanes | None) -> Lanes:
        """Halves are widened after their branches. Inside, each would wait for its own load."""
        memory = load.detail.memory
        if mask is None or memory.dtype not in _NARROW:
            return super().load_each(load, indices, mask)
        bits = [self.define(uint32, "0", mutable=True) for _ in indices]
        for lane, (name, index) in enumerate(zip(bits, indices, strict=True)):
            with self.masked(mask, lane):
                self.line(f"{name} = {self.start(load.detail)}[{index}];")
        return self.named(load, [_WIDEN[memory.dtype].format(name) for name in bits])

    def masked_load_wide(self, load: Instruction, index: str, mask: Lanes | None) -> Lanes:
        assert load.result is not None
        dtype, lanes = load.detail.memory.dtype, load.result.lanes
        if mask is None or dtype not in _NARROW or lanes % 2:
            return super().masked_load_wide(load, index, mask)
        words = self.load_words(load.detail, index, lanes // 2, mask)
        return self.named(load, widened_pairs(words, dtype))

    def store_wide(self, access: Access, index: str, values: Lanes) -> None:
        memory = access.memory
        if memory.dtype in _NARROW and len(values) % 2 == 0:
            self.store_words(access, index, rounded_pairs(values, memory.dtype))
            return
        pack = f"Pack<{_STORED_TYPES[memory.dtype]}, {len(values)}>"
        elements = ", ".join(self.narrow(memory, value) for value in values)
        self.line(f"*({pack}*)({self.start(access)} + {index}) = {pack}{{{{{elements}}}}};")

    @staticmethod
    def narrow(memory: Memory, value: str) -> str:
        return _NARROW.get(memory.dtype, f"({_STORED_TYPES[memory.dtype]}){{}}").format(value)

    def emit_atomic(self, update: Instruction, index: Lanes, value: Lanes) -> Lanes:
        access = update.detail
        cast = "(unsigned long long*)" if access.memory.dtype is int64 else ""
        call = f"{_ATOMICS[access.atomic]}({cast}m{access.memory.id} + {index[0]}, {value[0]})"
        return self.named(update, [call])

    def emit_prefetch(self, prefetch: Instruction, index: Lanes) -> None:
        address = f"{self.start(prefetch.detail)} + {index[0]}"
        self.line(f'asm volatile("prefetch.global.L2 [%0];" :: "l"({address}));')

    def emit_trap(self, _: Instruction) -> None:
        self.line("__trap();")

    def emit_barrier(self, _: Instruction) -> None:
        self.line("__syncthreads();")
