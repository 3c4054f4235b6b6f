"""The C library inside the wgpu package, and the adapters that it finds.

The package's Python classes would cost several times as much for each dispatch, and cannot turn
off the checks that wgpu adds to loops. Its C interface is the standard webgpu.h.
"""

import contextlib
import ctypes
import functools
import operator
import os
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from pullback.backends.finalising import Finaliser
from pullback.backends.forking import after_fork
from pullback.errors import DeviceError, MissingExtraError

try:
    from wgpu.backends.wgpu_native import ffi, lib
except ImportError as error:
    raise MissingExtraError.of("webgpu", "the device 'webgpu'", error) from None
except (OSError, RuntimeError) as error:  # Its library is absent, or not one for this system.
    raise DeviceError(f"WebGPU is unavailable: wgpu could not load its library ({error})") from None

__all__ = ["Adapter", "Handle", "adapters", "ffi", "lib", "new", "owned", "process", "text"]

Handle = Any
"""A pointer to one of the library's objects."""


class _Process:
    is_fork = False
    """The driver was started by a parent process, and its threads did not come along."""

    def disown(self) -> None:
        """Runs in a child. There NVIDIA's exit handler would crash, and hang the parent's GPU."""
        self.is_fork = True
        libc = ctypes.CDLL(None)
        if hasattr(libc, "on_exit"):
            libc.on_exit(libc._exit, None)  # It runs after Python's own exit, and before theirs.

    def check(self) -> None:
        if self.is_fork:
            raise DeviceError("WebGPU cannot be used after fork; start workers with 'spawn'")


process = _Process()


def new(struct: str, **fields: object) -> Any:
    """A pointer to a struct whose other fields are zero. It does not keep its fields alive."""
    return ffi.new(f"WGPU{struct} *", fields)


def text(view: Any) -> str:
    return str(ffi.unpack(view.data, view.length).decode(errors="replace")) if view.data else ""


def owned(handle: Handle, release: Callable[[Handle], None]) -> Handle:
    """`handle`, to be released when the last reference to it goes."""
    finaliser = Finaliser([functools.partial(release, handle)])
    return ffi.gc(handle, functools.partial(operator.is_, finaliser))  # It only has to hold it.


class Adapter(NamedTuple):
    handle: Handle
    name: str
    kind: int
    """Discrete, integrated, software or unknown."""
    api: int
    """Vulkan, Metal or Direct3D."""
    model_id: tuple[int, int]

    @property
    def is_software(self) -> bool:
        return bool(self.kind == lib.WGPUAdapterType_CPU)


def arrange(found: list[Adapter]) -> list[Adapter]:
    """Each GPU once, through the best API that reaches it: discrete ones first, software last."""
    apis = [lib.WGPUBackendType_Vulkan, lib.WGPUBackendType_Metal, lib.WGPUBackendType_D3D12]
    best_api: dict[tuple[int, int], int] = {}
    for adapter in sorted(found, key=lambda adapter: apis.index(adapter.api)):
        best_api.setdefault(adapter.model_id, adapter.api)
    distinct = [adapter for adapter in found if adapter.api == best_api[adapter.model_id]]
    return sorted(distinct, key=lambda a: (a.is_software, a.kind, a.model_id, a.name))


@functools.cache
def adapters() -> list[Adapter]:
    after_fork(process.disown)
    # OpenGL would list the same GPUs again, with weaker compute shaders.
    extras = new("InstanceExtras", chain={"sType": lib.WGPUSType_InstanceExtras})
    extras.backends = 0b1101  # Direct3D 12, Metal and Vulkan; cffi cannot read these constants.
    with _quiet_drivers():
        descriptor = new("InstanceDescriptor", nextInChain=ffi.addressof(extras.chain))
        instance = lib.wgpuCreateInstance(descriptor)
        count = lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, ffi.NULL)
        handles = ffi.new("WGPUAdapter[]", count)
        lib.wgpuInstanceEnumerateAdapters(instance, ffi.NULL, handles)
    return arrange([_describe(handle) for handle in handles])


def _describe(handle: Handle) -> Adapter:
    info = new("AdapterInfo")
    lib.wgpuAdapterGetInfo(handle, info)
    model_id = (info.vendorID, info.deviceID)
    adapter = Adapter(handle, text(info.device), info.adapterType, info.backendType, model_id)
    lib.wgpuAdapterInfoFreeMembers(info[0])
    return adapter


@contextlib.contextmanager
def _quiet_drivers() -> Iterator[None]:
    """Mesa looks for a Wayland display, and complains on stderr if it is not told where."""
    if sys.platform != "linux" or "XDG_RUNTIME_DIR" in os.environ:
        yield
        return
    os.environ["XDG_RUNTIME_DIR"] = os.devnull
    try:
        yield
    finally:
        del os.environ["XDG_RUNTIME_DIR"]
