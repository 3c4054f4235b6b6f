"""Devices for hardware that is absent. They compile each kernel for it, and run nothing."""

import functools

from pullback.backends import Code, Device, registry
from pullback.backends.array import Block
from pullback.backends.cpu.emit import emit_llvm
from pullback.backends.cpu.machine import Machine
from pullback.backends.cuda.compiler import compile_cubin, cuda_target

ELF = b"\x7fELF"
MACHINES = {
    "avx512": Machine("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx2,+avx512vl,+f16c"),
    "neon": Machine("aarch64-unknown-linux-gnu", "neoverse-n1", ""),
}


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
        assert call.code.binary.data.startswith(ELF)
        return lambda arrays, stream: None

    def write(self, array, data):
        pass

    def read(self, array, data):
        data[:] = 0


@functools.cache
def compiling_device(arch):
    """The name of a device for "avx512", "neon" or a CUDA architecture such as "sm_90"."""
    if arch in MACHINES:
        machine = MACHINES[arch]
        device = CompilingDevice(
            arch, machine.target, lambda k: Code.of(k, machine.compile(emit_llvm(k)))
        )
    else:
        target = cuda_target(int(arch[3:-1]), int(arch[-1]), multiprocessors=132)
        device = CompilingDevice(arch, target, lambda kernel: compile_cubin(kernel, arch))
    registry._opened[arch] = device
    return arch
