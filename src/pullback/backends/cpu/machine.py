"""Instruction sets, and turning LLVM IR into code that can be called."""

import ctypes
import functools
import itertools
import threading
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import llvmlite.binding as llvm
from llvmlite.binding import ffi

from pullback.backends.cache import Binary, compile_cached
from pullback.backends.cpu.emit import emit_llvm
from pullback.backends.finalising import Finaliser
from pullback.backends.forking import delaying_forks, hold_during_fork
from pullback.backends.interrupts import delays_interrupts
from pullback.errors import DeviceError
from pullback.lang import Kernel, Target

llvm.initialize_all_targets()
llvm.initialize_all_asmprinters()
hold_during_fork(ffi.lib._lock._lock)


@dataclass(frozen=True)
class Machine:
    """A CPU model, in LLVM's words."""

    triple: str
    cpu: str
    features: str

    @staticmethod
    @delays_interrupts
    def host() -> "Machine":
        try:
            features = llvm.get_host_cpu_features().flatten()
        except RuntimeError:  # Some ARM systems do not list them; the CPU's name implies them.
            features = ""
        return Machine(llvm.get_process_triple(), llvm.get_host_cpu_name(), features)

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_x86(self) -> bool:
        return self.triple.startswith("x86")

    @property
    def is_windows(self) -> bool:
        return "windows" in self.triple

    @property
    def has_jit_link(self) -> bool:
        """llvmlite refuses LLVM's newer linker on Windows."""
        return not self.is_windows

    @property
    def converts_float16(self) -> bool:
        return self.has("f16c") or not self.is_x86

    @property
    def target(self) -> Target:
        if not self.is_x86:
            arch, width, registers = "neon", 16, 32
        elif self.has("avx512vl"):
            arch, width, registers = "avx512", 64, 32
        elif self.has("avx2"):
            arch, width, registers = "avx2", 32, 16
        else:
            arch, width, registers = "sse2", 16, 16
        return Target("cpu", arch, is_gpu=False, vector_bytes=width, vector_registers=registers)

    @property
    def compiler(self) -> str:
        return f"llvm {llvm.llvm_version_info} {self}"

    def compile_kernel(self, kernel: Kernel) -> Binary:
        # Windows has its own probe, and LLVM would take a request for another as a function's name.
        return self.compile(emit_llvm(kernel, probes_inline=not self.is_windows))

    def compile(self, source: str) -> Binary:
        """An object file for the module `source`."""
        with delaying_forks():
            return compile_cached(source, self.compiler, self._compile)

    def _compile(self, source: str) -> bytes:
        machine = _target_machine(self, threading.get_ident())
        module = llvm.parse_assembly(source, llvm.create_context())
        module.triple = machine.triple
        module.data_layout = str(machine.target_data)
        module.verify()
        # Kernels are vectorised and unrolled as they are written. These few passes then give
        # code as quick as -O2 does, in a fraction of its time.
        passes = llvm.create_new_module_pass_manager()
        passes.add_sroa_pass()
        passes.add_instruction_combine_pass()
        passes.add_simplify_cfg_pass()
        passes.add_loop_rotate_pass()
        passes.add_loop_unroll_pass()
        passes.run(module, llvm.create_pass_builder(machine, _TUNING))
        return _emit_object(machine, module)


_TUNING = llvm.create_pipeline_tuning_options(speed_level=2)


def _emit_object(machine: Any, module: Any) -> bytes:
    """As `machine.emit_object`, which is most of a compile, but without llvmlite's global lock.

    LLVM needs none here: each module has its own context, and each thread its own machine.
    """
    emit = ffi.lib.LLVMPY_TargetMachineEmitToMemory._cfn
    with ffi.OutputString() as error:
        if not (buffer := emit(machine, module, 1, error)):
            raise DeviceError(f"LLVM could not compile a kernel: {error}")
    try:
        start, size = ffi.lib.LLVMPY_GetBufferStart(buffer), ffi.lib.LLVMPY_GetBufferSize(buffer)
        return ctypes.string_at(start, size)
    finally:
        ffi.lib.LLVMPY_DisposeMemoryBuffer(buffer)


@functools.lru_cache(64)
def _target_machine(machine: Machine, thread: int) -> Any:
    # The older linker may put code and constants far apart, which "jitdefault" allows for. With
    # it llvmlite also writes ELF on Windows, as Numba has it do.
    reloc, model = ("pic", "small") if machine.has_jit_link else ("static", "jitdefault")
    return llvm.Target.from_triple(machine.triple).create_target_machine(
        cpu=machine.cpu, features=machine.features, opt=2, reloc=reloc, codemodel=model, jit=True
    )


@functools.cache
def _linker() -> Any:
    return keep_forever(llvm.create_lljit_compiler(use_jit_link=Machine.host().has_jit_link))


_library_numbers = itertools.count()


class _Library(dict[str, int]):
    """Takes over from llvmlite's tracker of loaded code, whose finaliser is written in Python."""

    def __init__(self, tracker: Any, exports: list[str]) -> None:
        super().__init__((name, tracker[name]) for name in exports)
        dispose, lock = ffi.lib.LLVMPY_LLJIT_Dylib_Tracker_Dispose._cfn, ffi.lib._lock._lock
        unload = functools.partial(dispose, tracker._ptr, ctypes.pointer(ctypes.c_char_p()))
        tracker.detach()
        self._unloader = Finaliser([lock.acquire, unload, lock.release])


@delays_interrupts
def link(binary: bytes, exports: list[str], imports: Mapping[str, int] | None = None) -> Any:
    """Loads an object file. The result maps `exports` to addresses, and unloads when dropped."""
    builder = llvm.JITLibraryBuilder().add_object_img(binary).add_current_process()
    for name in exports:
        builder.export_symbol(name)
    for name, address in (imports or {}).items():
        builder.import_symbol(name, address)
    return _Library(builder.link(_linker(), f"library{next(_library_numbers)}"), exports)


def keep_forever(thing: Any) -> Any:
    """Leaks a reference, for what native threads may still use while the interpreter exits."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(thing))
    return thing
