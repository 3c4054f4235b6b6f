"""The CPU as a device. It works at once: a launch returns when its kernel is done."""

import ctypes
import functools
import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from pullback.backends.array import CACHE_LINE, Array, Block
from pullback.backends.cache import LOADED_KERNELS, Binary
from pullback.backends.cpu import capacity
from pullback.backends.cpu.machine import Machine, link
from pullback.backends.cpu.pool import ThreadPool
from pullback.backends.cpu.replay import NativeSequence
from pullback.backends.device import Binding, Bytes, Call, Code, Device, Launch, Replay
from pullback.backends.registry import Description
from pullback.dtypes import TENSOR_DTYPES, float16
from pullback.errors import DeviceError
from pullback.lang import Kernel

_PAGE = 4096
_PHASE_LINES = 11
"""From one block's place in a page to the next's. It is odd, so every line gets its turn."""


class CpuDevice(Device):
    dlpack_type = 1

    def __init__(self, name: str, machine: Machine) -> None:
        model, dtypes = _describe(machine)
        super().__init__(name, model, machine.target, dtypes)
        self.machine = machine
        self.pool = ThreadPool(machine)
        self._block_numbers = itertools.count()

    def reserve(self, nbytes: int) -> Block | None:
        # Large blocks start at different places in a page. If they all started alike, a kernel's
        # streams would compete for the same cache sets.
        period = _PAGE if nbytes >= 16 * _PAGE else CACHE_LINE
        phase = next(self._block_numbers) * _PHASE_LINES * CACHE_LINE
        try:
            storage = np.empty(nbytes + period, np.uint8)
        except MemoryError:
            return None
        start = storage.ctypes.data
        return Block(start + (phase - start) % period, nbytes, storage)

    def free_bytes(self) -> int | None:
        return capacity.free_bytes()

    def release(self, block: Block) -> None:
        block.handle = None

    @property
    def compiler(self) -> str:
        return self.machine.compiler

    def compile(self, kernel: Kernel, bindings: Sequence[Binding]) -> Code:
        return _compile(self.machine, kernel)

    def prepare(self, kernel: Kernel) -> None:
        _load(_compile(self.machine, kernel).binary)

    def launcher(self, call: Call) -> Launch:
        return self.pool.bind(call, _load(call.code.binary))

    def record(self, calls: Sequence[Call]) -> Replay:
        self.pool.start()
        return NativeSequence(self.pool, calls, [_load(call.code.binary) for call in calls])

    def write(self, array: Array, data: Bytes) -> None:
        ctypes.memmove(array.address, data.ctypes.data, data.nbytes)

    def read(self, array: Array, data: Bytes) -> None:
        ctypes.memmove(data.ctypes.data, array.address, data.nbytes)


@functools.lru_cache(LOADED_KERNELS)
def _compile(machine: Machine, kernel: Kernel) -> Code:
    return Code.of(kernel, machine.compile_kernel(kernel))


@functools.lru_cache(LOADED_KERNELS)
def _load(binary: Binary) -> Any:
    return link(binary.data, ["kernel"])


def _describe(machine: Machine) -> Description:
    dtypes = tuple(d for d in TENSOR_DTYPES if d is not float16 or machine.converts_float16)
    return f"{machine.cpu} ({machine.target.arch})", dtypes


def device_count() -> int:
    triple = Machine.host().triple
    if not triple.startswith(("x86_64", "aarch64", "arm64")):
        raise DeviceError(f"the device 'cpu' needs x86-64 or ARM64; this is {triple}")
    return 1


def describe_device(index: int) -> Description:
    return _describe(Machine.host())


def open_device(index: int, name: str) -> Device:
    return CpuDevice(name, Machine.host())
