"""Finding devices by name. A back end is imported, and a GPU touched, only when it is asked for."""

import dataclasses
import importlib
import re
import threading
from typing import Protocol, cast

from pullback.backends.device import Device
from pullback.backends.forking import delaying_forks
from pullback.dtypes import DType
from pullback.errors import DeviceError, OptionError

BACKENDS = ("cpu", "cuda", "webgpu")

Description = tuple[str, tuple[DType, ...]]
"""A device's model and dtypes."""


class Backend(Protocol):
    """The module `pullback.backends.<name>.device`."""

    def device_count(self) -> int:
        """At least 1; otherwise it raises an error that says why, and what to install."""

    def describe_device(self, index: int) -> Description:
        """Without opening it, which takes a GPU's memory. It raises if it cannot be used."""

    def open_device(self, index: int, name: str) -> Device: ...


_opened: dict[str, Device] = {}
_lock = threading.Lock()


def get_device(name: str | None) -> Device:
    """The device called "cpu", "cuda", "cuda:1" and so on. None means the CPU."""
    name = "cpu" if name is None else name
    if isinstance(name, str) and name in _opened:
        return _opened[name]
    backend_name, index = _parse(name)
    with delaying_forks(), _lock:
        canonical = device_name(backend_name, index)
        if canonical not in _opened:
            backend = load_backend(backend_name)
            if index >= (count := backend.device_count()):
                raise DeviceError(f"there is no {name}: this machine has {count} of that kind")
            _opened[canonical] = backend.open_device(index, canonical)
        return _opened.setdefault(name, _opened[canonical])


def check_bounds(name: str) -> None:
    """Builds a device's later kernels in the checked mode. Call it before the device is used."""
    device = get_device(name)
    device.target = dataclasses.replace(device.target, is_checked=True)


def device_name(backend: str, index: int) -> str:
    return f"{backend}:{index}" if index else backend


def load_backend(name: str) -> Backend:
    return cast(Backend, importlib.import_module(f"pullback.backends.{name}.device"))


def opened_devices() -> list[Device]:
    return list(dict.fromkeys(_opened.values()))


def _parse(name: object) -> tuple[str, int]:
    match = re.fullmatch(r"([a-z]+)(?::([0-9]{1,4}))?", name) if isinstance(name, str) else None
    if match is None or match[1] not in BACKENDS:
        raise OptionError(
            f"device must be one of {', '.join(map(repr, BACKENDS))}, "
            f"perhaps with an index as in 'cuda:1'; got {name!r}"
        )
    return match[1], int(match[2] or 0)
