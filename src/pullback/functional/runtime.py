"""Devices and threads."""

from typing import TYPE_CHECKING, NamedTuple, cast

from pullback.backends import get_device
from pullback.backends.registry import BACKENDS, device_name, load_backend, opened_devices
from pullback.dtypes import DType
from pullback.errors import OptionError, PullbackError
from pullback.functional.arguments import read_int

if TYPE_CHECKING:
    from pullback.backends.cpu.device import CpuDevice

__all__ = [
    "available_memory",
    "device_info",
    "devices",
    "empty_cache",
    "get_num_threads",
    "set_num_threads",
    "synchronize",
]


class DeviceInfo(NamedTuple):
    """One entry of `device_info`."""

    name: str
    backend: str
    model: str = ""
    dtypes: tuple[DType, ...] = ()
    problem: str | None = None
    """Why it cannot be used and what to install; None if it can be."""


def devices() -> list[str]:
    """The names of the devices that can be used here, "cpu" first."""
    return [info.name for info in device_info() if info.problem is None]


def device_info() -> list[DeviceInfo]:
    """Describes each device, and opens none. A back end that has none gets one entry, with why."""
    found = []
    for backend in BACKENDS:
        try:
            count = load_backend(backend).device_count()
            found += [_describe(backend, index) for index in range(count)]
        except PullbackError as error:
            found.append(DeviceInfo(backend, backend, problem=str(error)))
    return found


def _describe(backend: str, index: int) -> DeviceInfo:
    name = device_name(backend, index)
    try:
        return DeviceInfo(name, backend, *load_backend(backend).describe_device(index))
    except PullbackError as error:
        return DeviceInfo(name, backend, problem=str(error))


def synchronize(device: str | None = None) -> None:
    """Waits for the work given to one device, or to all. Reading a tensor waits by itself.

    As a read does, it raises if that work has met a bad index or the like.
    """
    for chosen in opened_devices() if device is None else [get_device(device)]:
        chosen.synchronize()
        chosen.flag.check()


def available_memory(device: str | None = None) -> int | None:
    """The bytes that new tensors could take on a device, or None if its system does not say."""
    chosen = get_device(device)
    free = chosen.free_bytes()
    return None if free is None else free + chosen.memory.cached_bytes


def empty_cache(device: str | None = None) -> None:
    """Gives the memory that a device keeps for later tensors back to the system."""
    get_device(device).memory.release_unused()


def set_num_threads(count: int, /) -> None:
    """Sets how many threads CPU kernels use. No result depends on it."""
    if (threads := read_int("set_num_threads", "the count", count)) < 1:
        raise OptionError(f"set_num_threads: the count must be at least 1; got {count}")
    cast("CpuDevice", get_device("cpu")).pool.resize(threads)


def get_num_threads() -> int:
    """How many threads CPU kernels use: at first one for each usable core, or `OMP_NUM_THREADS`."""
    return cast("CpuDevice", get_device("cpu")).pool.threads
