"""Devices: each an emitter for `lang`, an allocator and a launcher. They know no op."""

from pullback.backends.array import Array, Layout
from pullback.backends.device import Binding, Call, Code, Command, Device, Launch
from pullback.backends.registry import get_device

__all__ = [
    "Array",
    "Binding",
    "Call",
    "Code",
    "Command",
    "Device",
    "Launch",
    "Layout",
    "get_device",
]
