"""Any GPU that wgpu reaches, as a device. An array's address is its offset in its buffer."""

import atexit
import functools
import operator
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from math import prod
from typing import NamedTuple, TypeVar

import msgspec
import numpy as np

from pullback.backends.allocator import size_class
from pullback.backends.array import Array, Block, Layout
from pullback.backends.cache import LOADED_KERNELS, Binary, key_of
from pullback.backends.device import (
    Binding,
    Bytes,
    Call,
    Code,
    Command,
    Device,
    Launch,
    Replay,
)
from pullback.backends.flags import StickyFlag
from pullback.backends.registry import Description
from pullback.backends.webgpu.emit import STRAYED, Dialect, Shader, emit_wgsl
from pullback.backends.webgpu.gpu import PARAMETER_BYTES, Gpu
from pullback.backends.webgpu.limits import (
    AXIS_GROUPS,
    MOST_THREADS,
    SHARED_BYTES,
    STORAGE_BUFFERS,
    WINDOW_BYTES,
)
from pullback.backends.webgpu.native import Handle, adapters, lib, process
from pullback.backends.webgpu.queue import Copy, Dispatch, Queue
from pullback.dtypes import TENSOR_DTYPES, float64, int32
from pullback.errors import DeviceError, OutOfMemoryError
from pullback.lang import Kernel, Target
from pullback.rounding import ceil_div, round_up

TARGET = Target(
    "webgpu",
    "wgsl",
    is_gpu=True,
    vector_bytes=16,
    multiprocessors=128,  # WebGPU does not say. A small GPU loses little by being given too much.
    max_threads=MOST_THREADS,
    shared_bytes=SHARED_BYTES,
    has_float64=False,
    has_wide_indices=False,
    has_addresses=False,  # A kernel binds whole buffers, and each as either read or written.
    max_buffers=STORAGE_BUFFERS,
    has_fast_mul_high=True,  # From four products, it still beats a division.
)

_MOST_REMEMBERED = 16384
"""Dispatches, or bind groups, before their cache starts afresh."""
_USAGE = (
    lib.WGPUBufferUsage_Storage
    | lib.WGPUBufferUsage_Uniform
    | lib.WGPUBufferUsage_CopySrc
    | lib.WGPUBufferUsage_CopyDst
)


_place = operator.attrgetter("block", "address")
_T = TypeVar("_T")


@dataclass(eq=False, slots=True)
class _BoundCall:
    call: Call
    kernel: Kernel | None
    """Is given if the arrays may share allocations, since the code then depends on which do."""


class _Pipeline(NamedTuple):
    handle: Handle
    layout: Handle
    shader: Shader


class _Flag(StickyFlag):
    def __init__(self, device: Device, gpu: Gpu, queue: Queue, lock: threading.Lock) -> None:
        super().__init__(device.name)
        self._queue, self._lock = queue, lock
        block = Block(0, WINDOW_BYTES, gpu.buffer(WINDOW_BYTES, _USAGE))
        self._array = Array(Layout.of(device, int32, (1,), (1,), True), block, 0, None)

    def array(self) -> Array:
        return self._array

    def take(self) -> int:
        process.check()
        word, buffer = np.zeros(4, np.uint8), self._array.block.handle
        with self._lock:
            self._queue.read(buffer, 0, word)
            if word.any():
                self._queue.write(buffer, 0, np.zeros_like(word))
        return int(word.view(np.int32)[0])


class WebGpuDevice(Device):
    """A `portable` one uses nothing that WebGPU does not promise, so tensors end at 128 MiB."""

    def __init__(self, index: int, name: str, *, portable: bool = False) -> None:
        adapter = adapters()[index]
        model, dtypes = describe_device(index)
        super().__init__(name, model, TARGET, dtypes, index)
        self._gpu = Gpu(adapter, portable=portable)
        self._queue = Queue(self._gpu)
        self._fault = self._gpu.buffer(4, _USAGE)
        self._lock = threading.Lock()
        self.flag = _Flag(self, self._gpu, self._queue, self._lock)
        is_vulkan = adapter.api == lib.WGPUBackendType_Vulkan
        self._dialect = Dialect() if portable else Dialect(is_vulkan, adapter.is_software)
        self._pipeline = functools.lru_cache(LOADED_KERNELS)(self._load)
        # The pool hands out the same blocks step after step, so most launches have been seen.
        self._dispatches: dict[object, Dispatch] = {}
        self._bind_groups: dict[object, Handle] = {}
        # Indices are int32, and a block is a whole size class.
        self.largest_tensor = min(self._gpu.binding_limit, 2**31)
        while size_class(self.largest_tensor) > self.largest_tensor:
            self.largest_tensor &= self.largest_tensor - 1
        atexit.register(self._finish)

    def _finish(self) -> None:
        """A driver that is unloaded in the middle of its work may crash."""
        if not process.is_fork:
            self.synchronize()

    def reserve(self, nbytes: int) -> Block | None:
        process.check()
        if nbytes > self.largest_tensor:
            raise OutOfMemoryError(
                f"{self.name} can bind a tensor of at most {self.largest_tensor:,} bytes, "
                f"the limit of {self.model}; this one needs a buffer of {nbytes:,}"
            )
        with self._lock:
            for _ in range(2):
                try:
                    return Block(0, nbytes, self._gpu.buffer(nbytes, _USAGE))
                except OutOfMemoryError:
                    self._queue.wait()  # Released buffers last until their work is done.
        return None

    def release(self, block: Block) -> None:
        # Blocks are released seldom and many at a time, so it does not pay to look for this one.
        self._dispatches.clear()
        self._bind_groups.clear()
        block.handle = None

    @property
    def compiler(self) -> str:
        return repr(self._dialect)

    def compile(self, kernel: Kernel, bindings: Sequence[Binding]) -> Code:
        return _emit(kernel, self._dialect, _overwritten(kernel, [slot for slot, _ in bindings]))

    def _load(self, code: Code) -> _Pipeline:
        shader = msgspec.msgpack.decode(code.binary.data, type=Shader)
        kinds = tuple(kind for _, kind in shader.bindings)
        if shader.reports_faults:
            kinds += ("read_write",)
        with self._lock:
            layout = self._gpu.layout(kinds)
            return _Pipeline(self._gpu.pipeline(code.name, shader.source, layout), layout, shader)

    def launcher(self, call: Call) -> Launch:
        return self._launcher(_BoundCall(call, None))

    def bind(self, command: Command) -> Launch:
        return self._launcher(_BoundCall(self.pack(command), command.kernel))

    def _launcher(self, bound: _BoundCall) -> Launch:
        find = self._dispatch_finder(bound)
        lock, add = self._lock, self._queue.add

        def launch(arrays: Sequence[Array], stream: int) -> None:
            process.check()
            dispatch = find(arrays)
            with lock:
                add(dispatch)

        return launch

    def record(self, calls: Sequence[Call]) -> Replay:
        finders = [self._dispatch_finder(_BoundCall(call, None)) for call in calls]

        def replay(arrays: Sequence[Array], then: Iterator[object] | None) -> None:
            process.check()
            dispatches = [find(arrays) for find in finders]
            with self._lock:
                self._queue.submit(dispatches, then=then or ())

        return replay

    def _dispatch_finder(self, bound: _BoundCall) -> Callable[[Sequence[Array]], Dispatch]:
        process.check()
        self._pipeline(bound.call.code)
        slots = sorted({slot for slot, _ in bound.call.bindings})
        dispatches = self._dispatches

        def find(arrays: Sequence[Array]) -> Dispatch:
            key = (bound, *[_place(arrays[slot]) for slot in slots])
            return dispatches.get(key) or _remember(dispatches, key, self._prepare(bound, arrays))

        return find

    def _prepare(self, bound: _BoundCall, arrays: Sequence[Array]) -> Dispatch:
        """Binds whole buffers, and gives offsets as parameters, since few offsets can be bound."""
        code, groups, parameters, bindings = bound.call
        blocks = [arrays[slot].block for slot, _ in bindings]
        if bound.kernel is not None:
            code = _emit(bound.kernel, self._dialect, _overwritten(bound.kernel, blocks))
        pipeline = self._pipeline(code)
        ranges, starts = [(self._queue.parameters, 0, PARAMETER_BYTES)], []
        for number, kind in pipeline.shader.bindings:
            slot, offset = bindings[number]
            start, block = arrays[slot].address + offset, blocks[number]
            if kind == "uniform":
                ranges.append((block.handle, start - start % WINDOW_BYTES, WINDOW_BYTES))
                start %= WINDOW_BYTES
            else:
                ranges.append((block.handle, 0, block.size))
            starts.append(start // pipeline.shader.itemsizes[number])
        if pipeline.shader.reports_faults:
            ranges.append((self._fault, 0, 4))
        parameters += struct.pack(f"<II{len(starts)}i", 0, groups, *starts)
        parameters += bytes(-len(parameters) % WINDOW_BYTES)
        key = (pipeline.layout, *ranges)
        if (group := self._bind_groups.get(key)) is None:
            with self._lock:
                group = self._gpu.bind_group(pipeline.layout, ranges)
            _remember(self._bind_groups, key, group)
        height = ceil_div(groups, AXIS_GROUPS)
        width = ceil_div(groups, height)
        buffers = frozenset([block.handle for block in blocks])
        pairs = ([arrays[bindings[at].slot] for at in pair] for pair in pipeline.shader.updates)
        copies = [_copy(old, new) for old, new in pairs if old.block is not new.block]
        return Dispatch(pipeline.handle, group, width, height, parameters, buffers, copies)

    def write(self, array: Array, data: Bytes) -> None:
        process.check()
        assert array.root is array, "a view may share its first and last words with other elements"
        if data.size % 4:
            data = np.concatenate([data, np.zeros(-data.size % 4, np.uint8)])
        with self._lock:
            self._queue.write(array.block.handle, array.address, data)

    def read(self, array: Array, data: Bytes) -> None:
        process.check()
        with self._lock:
            self._queue.read(array.block.handle, array.address, data)
            if self._dialect.is_software:
                self._check_faults()
        self.flag.check()

    def _check_faults(self) -> None:
        flag = np.zeros(4, np.uint8)
        self._queue.read(self._fault, 0, flag)
        if flag.any():
            self._queue.write(self._fault, 0, np.zeros_like(flag))
            if flag[0] == STRAYED:
                raise DeviceError("a kernel has touched memory outside its tensors")
            raise DeviceError(
                f"{self.model} stopped a kernel after 65,535 steps of its loops, so results since "
                "the last copy to the host are wrong. Use smaller tensors, or the device 'cpu'"
            )

    def synchronize(self) -> None:
        process.check()
        with self._lock:
            self._queue.wait()


def _copy(old: Array, new: Array) -> Copy:
    """For an update whose old values must be kept. `new` has its block to itself."""
    nbytes = round_up(prod(old.layout.shape) * old.layout.dtype.itemsize, 4)
    return old.block.handle, old.address, new.block.handle, new.address, nbytes


def _remember(cache: dict[object, _T], key: object, value: _T) -> _T:
    if len(cache) >= _MOST_REMEMBERED:
        cache.clear()
    cache[key] = value
    return value


@functools.lru_cache(LOADED_KERNELS)
def _emit(kernel: Kernel, dialect: Dialect, overwritten: frozenset[int]) -> Code:
    """Only the driver can go further than WGSL, so that is this device's binary."""
    data = msgspec.msgpack.encode(emit_wgsl(kernel, dialect, overwritten))
    return Code.of(kernel, Binary(key_of(data), data))


def _overwritten(kernel: Kernel, allocations: Sequence[object]) -> frozenset[int]:
    """The read-only buffers that lie in an allocation that the kernel writes."""
    pairs = list(zip(kernel.buffers, allocations, strict=True))
    written = [allocation for memory, allocation in pairs if memory.written]
    return frozenset(i for i, (m, held) in enumerate(pairs) if not m.written and held in written)


def device_count() -> int:
    process.check()
    if not adapters():
        raise DeviceError(
            "WebGPU is unavailable: there is no Vulkan, Metal or Direct3D 12 adapter. Install the "
            "GPU's driver; on Debian and Ubuntu, mesa-vulkan-drivers has those for AMD and Intel, "
            "and a software adapter"
        )
    return len(adapters())


def describe_device(index: int) -> Description:
    adapter = adapters()[index]
    model = adapter.name + (" (software)" if adapter.is_software else "")
    return model, tuple(dtype for dtype in TENSOR_DTYPES if dtype is not float64)


def open_device(index: int, name: str) -> Device:
    return WebGpuDevice(index, name)
