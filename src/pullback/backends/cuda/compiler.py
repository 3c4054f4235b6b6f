"""Turns kernels into cubins with NVRTC, which needs neither a GPU nor its driver."""

import functools
from typing import Any

from pullback.backends.cache import compile_cached
from pullback.backends.cuda.emit import STATIC_SHARED_BYTES, dynamic_shared_bytes, emit_cuda
from pullback.backends.device import Code
from pullback.errors import DeviceError, MissingExtraError
from pullback.lang import Kernel, Target

_LARGE_SHARED_KIB = {(8, 0): 163, (8, 7): 163, (9, 0): 227, (10, 0): 227, (10, 3): 227}
"""What a launch can ask for, by compute capability, where that is more than is usual."""

_OPTIONS = (b"--fmad=false", b"--std=c++17", b"--minimal", b"--disable-warnings")
"""With no contraction, one formula gives the same bits in every kernel that uses it."""


def cuda_target(major: int, minor: int, multiprocessors: int) -> Target:
    usual_kib = 99 if major >= 8 else 64 if major == 7 else 48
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
        large_shared_bytes=_LARGE_SHARED_KIB.get((major, minor), usual_kib) << 10,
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
    _, major, minor = _nvrtc().nvrtcVersion()
    return major, minor


def supported_capabilities() -> list[tuple[int, int]]:
    """Those of the GPUs that this NVRTC can compile for, from the oldest."""
    return sorted(divmod(number, 10) for number in _check(_nvrtc().nvrtcGetSupportedArchs()))


@functools.cache
def _nvrtc() -> Any:
    """The bindings load the NVRTC of their own generation."""
    extra = "cuda"
    try:
        from cuda.bindings import __version__, nvrtc

        extra = "cuda12" if __version__.startswith("12.") else extra
        nvrtc.nvrtcVersion()
    except (ImportError, RuntimeError) as error:
        raise MissingExtraError.of(extra, "compiling for CUDA", ImportError(error)) from None
    return nvrtc


def _check(returned: tuple[Any, ...]) -> Any:
    status, *results = returned
    if status:
        raise DeviceError(f"NVRTC failed with {status.name}")
    return results[0] if results else None


def _compile(source: str, arch: str) -> bytes:
    nvrtc, options = _nvrtc(), [f"--gpu-architecture={arch}".encode(), *_OPTIONS]
    program = _check(nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], []))
    try:
        (status,) = nvrtc.nvrtcCompileProgram(program, len(options), options)
        if status:
            log = bytearray(_check(nvrtc.nvrtcGetProgramLogSize(program)))
            nvrtc.nvrtcGetProgramLog(program, log)
            said = log.rstrip(b"\0").decode(errors="replace") or status.name
            raise DeviceError(f"NVRTC could not compile a kernel for {arch}: {said}")
        cubin = bytearray(_check(nvrtc.nvrtcGetCUBINSize(program)))
        _check(nvrtc.nvrtcGetCUBIN(program, cubin))
        return bytes(cubin)
    finally:
        nvrtc.nvrtcDestroyProgram(program)
