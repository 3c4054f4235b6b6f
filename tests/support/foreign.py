"""Devices for hardware that is absent. They compile each kernel for it, and run nothing."""

import functools

from objects import ELF, MACH_O, undefined_symbols
from pullback.backends import Code, Device, registry
from pullback.backends.array import Block
from pullback.backends.cpu.machine import Machine
from pullback.backends.cuda.compiler import compile_cubin, cuda_target

MACHINES = {
    "avx512": Machine("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx2,+avx512vl,+f16c"),
    "neon": Machine("aarch64-unknown-linux-gnu", "neoverse-n1", ""),
}
SYSTEMS = {
    "windows": Machine("x86_64-pc-windows-msvc-elf", "haswell", "+avx2,+fma,+f16c"),
    "windows-sse2": Machine("x86_64-pc-windows-msvc-elf", "x86-64", ""),
    "windows-arm": Machine("aarch64-pc-windows-msvc-elf", "generic", ""),
    "macos": Machine("arm64-apple-darwin23.0.0", "apple-m1", ""),
    "linux-sse2": Machine("x86_64-unknown-linux-gnu", "x86-64", ""),
}
"""llvmlite adds "-elf" on Windows itself, but not when it only compiles for it."""

_MATH = "acos asin atan atan2 ceil cos cosh erf erfc exp expm1 floor fma fmod log log1p pow rint"
_MATH += " sin sinh tan tanh trunc"
_C_LIBRARY = {name + suffix for name in _MATH.split() for suffix in ("", "f")}
"""All that a kernel may call. Every system exports these, which is not so of all of math.h."""


class CompilingDevice(Device):
    compiler = "foreign"

    def __init__(self, name, target, compile_kernel):
        super().__init__(name, name, target)
        self._compile = functools.cache(compile_kernel)

    def reserve(self, nbytes):
        return Block(0, nbytes)

    def release(self, block):
        pass

    def compile(self, kernel, bindings):
        return self._compile(kernel)

    def launcher(self, call):
        assert call.code.binary.data.startswith((ELF, MACH_O))
        return lambda arrays, stream: None

    def write(self, array, data):
        pass

    def read(self, array, data):
        data[:] = 0


def _compile_for_cpu(machine, kernel):
    binary = machine.compile_kernel(kernel)
    known = _C_LIBRARY | ({"__chkstk"} if machine.is_windows else set())
    unknown = undefined_symbols(binary.data) - known
    assert not unknown, f"{kernel.name} would not link on {machine.triple}: {unknown}"
    return Code.of(kernel, binary)


@functools.cache
def compiling_device(arch):
    """The name of a device for one of `MACHINES` or `SYSTEMS`, or for a GPU such as "sm_90"."""
    if machine := (MACHINES | SYSTEMS).get(arch):
        device = CompilingDevice(arch, machine.target, functools.partial(_compile_for_cpu, machine))
    else:
        target = cuda_target(int(arch[3:-1]), int(arch[-1]), multiprocessors=132)
        device = CompilingDevice(arch, target, lambda kernel: compile_cubin(kernel, arch))
    registry._opened[arch] = device
    return arch
