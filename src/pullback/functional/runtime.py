"""Devices and threads."""

from typing import TYPE_CHECKING, cast

from pullback.backends import get_device
from pullback.backends.registry import BACKENDS, device_name, load_backend, opened_devices
from pullback.errors import OptionError, PullbackError
from pullback.functional.arguments import read_int

if TYPE_CHECKING:
    from pullback.backends.cpu.device import CpuDevice


def devices() -> list[str]:
    """The names of the devices that can be used here, "cpu" first."""
    names: list[str] = []
    for backend in BACKENDS:
        try:
            count = load_backend(backend).device_count()
        except PullbackError:
            continue
        names += (device_name(backend, index) for index in range(count))
    return names


def synchronize(device: str | None = None) -> None:
    """Waits for the work given to one device, or to all. Reading a tensor waits by itself."""
    for chosen in opened_devices() if device is None else [get_device(device)]:
        chosen.synchronize()


def set_num_threads(count: int) -> None:
    """Sets how many threads CPU kernels use. No result depends on it."""
    if (threads := read_int("set_num_threads", "the count", count)) < 1:
        raise OptionError(f"set_num_threads: the count must be at least 1; got {count}")
    cast("CpuDevice", get_device("cpu")).pool.resize(threads)


def get_num_threads() -> int:
    """How many threads CPU kernels use: at first, one for each core that this process may use."""
    return cast("CpuDevice", get_device("cpu")).pool.threads
