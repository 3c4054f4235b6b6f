"""Calls into the CUDA driver, with its errors turned into ours."""

import ctypes
import functools
import os
from typing import Any

from pullback.backends.finalising import Step
from pullback.errors import DeviceError, MissingExtraError

try:
    from cuda.bindings import driver as cu
except ImportError as error:
    raise MissingExtraError.of("cuda", "the device 'cuda'", error) from None

__all__ = [
    "LaunchConfig",
    "check",
    "check_not_forked",
    "cu",
    "direct",
    "extra_options",
    "initialize",
    "step",
]

_NEEDS = "It needs an NVIDIA GPU, with NVIDIA's driver installed"


def check(returned: tuple[Any, ...]) -> Any:
    """The result of a driver call, which cuda-bindings returns after its status."""
    status, *results = returned
    if status != cu.CUresult.CUDA_SUCCESS:
        check_not_forked()
        raise DeviceError(f"CUDA failed with {cu.CUresult(status).name}")
    return results[0] if results else None


@functools.cache
def initialize() -> int:
    """Starts the driver, and returns the id of the process that did."""
    try:
        (status,) = cu.cuInit(0)
    except RuntimeError:
        raise DeviceError(f"CUDA is unavailable: there is no NVIDIA driver. {_NEEDS}") from None
    if status != cu.CUresult.CUDA_SUCCESS:
        raise DeviceError(f"CUDA is unavailable: the driver reports {status.name}. {_NEEDS}")
    return os.getpid()


def check_not_forked() -> None:
    if initialize() != os.getpid():
        raise DeviceError("CUDA cannot be used after fork; start workers with 'spawn'")


class LaunchConfig(ctypes.Structure):
    """The driver's CUlaunchConfig."""

    _fields_ = (
        ("grid", ctypes.c_uint * 3),
        ("block", ctypes.c_uint * 3),
        ("shared_bytes", ctypes.c_uint),
        ("stream", ctypes.c_void_p),
        ("attributes", ctypes.c_void_p),
        ("attribute_count", ctypes.c_uint),
    )


def extra_options(buffer: ctypes.Array[ctypes.c_char]) -> ctypes.Array[ctypes.c_void_p]:
    """A launch's `extra`, for a buffer that holds the arguments' size and then the arguments."""
    start = ctypes.addressof(buffer)
    pointer_key, size_key, end = 1, 2, 0  # CU_LAUNCH_PARAM_*
    return (ctypes.c_void_p * 5)(pointer_key, start + 8, size_key, start, end)


@functools.cache
def direct(name: str) -> Any:
    """A function of the driver, to call directly: the bindings' checks would double its cost."""
    address = check(cu.cuGetProcAddress(name.encode(), 12000, 0))
    # With no declared arguments, ctypes passes its own objects on without converting them.
    return ctypes.CFUNCTYPE(ctypes.c_int)(int(address))


def step(name: str, *handles: Any) -> Step:
    """A call of the driver for a `Finaliser` to make."""
    return functools.partial(direct(name), *(ctypes.c_void_p(int(x)) for x in handles))
