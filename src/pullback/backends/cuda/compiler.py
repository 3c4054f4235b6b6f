"""Turns kernels into cubins with NVRTC, which needs neither a GPU nor its driver."""

import functools
import threading

from pullback.backends.cache import compile_cached
from pullback.backends.cuda.emit import STATIC_SHARED_BYTES, dynamic_shared_bytes, emit_cuda
from pullback.backends.device import Code
from pullback.errors import DeviceError, MissingExtraError
from pullback.lang import Kernel, Target

_LARGE_SHARED_KIB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
"""What a launch can ask for, by compute capability, where that is more than is usual."""

_importing = threading.Lock()


def cuda_target(major: int, minor: int, multiprocessors: int) -> Target:
    return Target(
        "cuda",
        f"sm_{major}{minor}",
        is_gpu=True,
        vector_bytes=16,
        multiprocessors=multiprocessors,
        max_threads=1024,
        shared_bytes=STATIC_SHARED_BYTES,
        subgroup_size=32,
        has_fast_math_library=True,
        has_fast_mul_high=True,
        has_tensor_cores=major >= 8,
        has_warpgroups=(major, minor) == (9, 0),
        large_shared_bytes=_LARGE_SHARED_KIB.get((major, minor), 99 if major >= 8 else 64) << 10,
    )


def compile_cubin(kernel: Kernel, arch: str) -> Code:
    arch = "sm_90a" if arch == "sm_90" else arch  # Warpgroups belong to this one model.
    compile_source = functools.partial(_compile, arch=arch)
    binary = compile_cached(emit_cuda(kernel), compiler_name(arch), compile_source)
    return Code.of(kernel, binary, dynamic_shared_bytes(kernel))


def compiler_name(arch: str) -> str:
    return f"nvrtc {nvrtc_version()} {arch}"


@functools.cache
def nvrtc_version() -> tuple[int, int]:
    try:
        from cuda.bindings import nvrtc

        _, major, minor = nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise MissingExtraError.of("cuda", "compiling for CUDA", ImportError(error)) from None
    return major, minor


def _compile(source: str, arch: str) -> bytes:
    try:
        with _importing:  # Slow, so cached runs skip it; and two threads at once would break it.
            from cuda.core import Program, ProgramOptions
    except ImportError as error:
        raise MissingExtraError.of("cuda", "compiling for CUDA", error) from None
    # With no contraction, one formula gives the same bits in every kernel that uses it.
    options = ProgramOptions(arch=arch, fma=False, std="c++17", minimal=True, disable_warnings=True)
    try:
        return bytes(Program(source, code_type="c++", options=options).compile("cubin").code)
    except Exception as error:  # cuda-core does not export the types of its errors.
        raise DeviceError(f"NVRTC could not compile a kernel for {arch}: {error}") from error
