"""Dispatches and copies, in order. Its user holds a lock.

A submit costs as much as many dispatches, so these wait in a batch until it is full or a result is
wanted. Their parameters go up together, each at its own offset in one uniform buffer.
"""

import collections
import itertools
import operator
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

from pullback.backends.device import Bytes
from pullback.backends.webgpu.gpu import PARAMETER_BYTES, Gpu
from pullback.backends.webgpu.limits import (
    WINDOW_BYTES,
)
from pullback.backends.webgpu.native import Handle, ffi, lib, new, text
from pullback.errors import DeviceError
from pullback.rounding import round_up

_BATCH_BYTES = 64 * WINDOW_BYTES
"""Of parameters: room for 64 eager dispatches in a submit."""
_REPLAY_BYTES = 4096 * WINDOW_BYTES
"""The same for a replay, which has its whole sequence at hand."""
_BATCH_GROUPS = 1 << 16  # With this much to do, an idle GPU had better start.
_BATCHES_IN_FLIGHT = 16
"""How far the host may run ahead, since each batch keeps its buffers alive."""
_STAGING_BYTES = 16 << 20
"""Copies to and from the host go in pieces of this size."""

Copy = tuple[Handle, int, Handle, int, int]
"""From a buffer and an offset, to a buffer and an offset, so many bytes."""


class Dispatch(NamedTuple):
    pipeline: Handle
    bind_group: Handle
    width: int
    height: int
    parameters: bytes
    """Padded to a multiple of `WINDOW_BYTES`."""
    buffers: frozenset[Handle]
    copies: Sequence[Copy]
    """To be made first."""


class Queue:
    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._handle = lib.wgpuDeviceGetQueue(gpu.handle)
        usage = lib.WGPUBufferUsage_Uniform | lib.WGPUBufferUsage_CopyDst
        self.parameters = gpu.buffer(_REPLAY_BYTES + PARAMETER_BYTES, usage)
        usage = lib.WGPUBufferUsage_MapRead | lib.WGPUBufferUsage_CopyDst
        self._staging = gpu.buffer(_STAGING_BYTES, usage)
        self._batch: list[Dispatch] = []
        self._bytes = self._groups = self._uploaded = 0
        self._in_flight: collections.deque[object] = collections.deque()
        self._map_failures: list[str] = []
        self._on_map = ffi.callback("WGPUBufferMapCallback", self._mapped)

    def add(self, dispatch: Dispatch) -> None:
        if self._bytes >= _BATCH_BYTES:
            self.submit()
        self._bytes += len(dispatch.parameters)
        self._groups += dispatch.width * dispatch.height
        self._batch.append(dispatch)
        if self._groups >= _BATCH_GROUPS:
            self._groups = 0
            if lib.wgpuDevicePoll(self._gpu.handle, False, ffi.NULL):
                self.submit()

    def submit(
        self, more: Sequence[Dispatch] = (), copy: Copy | None = None, then: Iterable[object] = ()
    ) -> None:
        """Starts the batch, `more` and a copy, and runs through `then`.

        Only built-ins run from the first submit on, so Ctrl-C leaves all of that undone, or none.
        """
        steps: list[tuple[Any, ...]] = []
        for batch in (batches := _cut([*self._batch, *more])):
            if data := b"".join([dispatch.parameters for dispatch in batch]):
                write = (self._handle, self.parameters, 0, data, len(data))
                steps.append((lib.wgpuQueueWriteBuffer, *write))
            commands = self._commands(batch, copy if batch is batches[-1] else None)
            steps.append((lib.wgpuQueueSubmitForIndex, self._handle, 1, [commands]))
        try:
            self._gpu.check("to record its work")
        except DeviceError:
            self._batch = []
            raise
        calls = itertools.starmap(operator.call, [(self._batch.clear,), *steps])
        self._in_flight.append(list(itertools.chain(calls, then))[len(steps)])
        self._bytes = self._groups = self._uploaded = 0
        if len(self._in_flight) > _BATCHES_IN_FLIGHT:
            lib.wgpuDevicePoll(self._gpu.handle, True, [self._in_flight.popleft()])

    def _commands(self, batch: Sequence[Dispatch], copy: Copy | None) -> Handle:
        encoder = lib.wgpuDeviceCreateCommandEncoder(self._gpu.handle, ffi.NULL)
        encoder = ffi.gc(encoder, lib.wgpuCommandEncoderRelease)
        offset = ffi.new("uint32_t *")
        starts = [at for at, dispatch in enumerate(batch) if at == 0 or dispatch.copies]
        for start, end in itertools.pairwise([*starts, len(batch)]):
            for earlier in batch[start].copies:
                lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, *earlier)
            _encode_pass(encoder, batch[start:end], offset)
        if copy:
            lib.wgpuCommandEncoderCopyBufferToBuffer(encoder, *copy)
        commands = lib.wgpuCommandEncoderFinish(encoder, ffi.NULL)
        return ffi.gc(commands, lib.wgpuCommandBufferRelease)

    def wait(self) -> None:
        if self._batch or self._uploaded:
            self.submit()
        lib.wgpuDevicePoll(self._gpu.handle, True, ffi.NULL)
        self._in_flight.clear()

    def write(self, buffer: Handle, offset: int, data: Bytes) -> None:
        """The offset and the size are multiples of 4."""
        # A write runs before the next submit, so it would overtake the batch.
        if any(buffer in dispatch.buffers for dispatch in self._batch):
            self.submit()
        for start in range(0, data.size, _STAGING_BYTES):
            piece = ffi.from_buffer(data[start : start + _STAGING_BYTES])
            lib.wgpuQueueWriteBuffer(self._handle, buffer, offset + start, piece, len(piece))
            self._gpu.check("to copy to the GPU")
            self._uploaded += max(len(piece), _STAGING_BYTES // 256)
            if self._uploaded >= _STAGING_BYTES:  # Only a submit frees the library's copies.
                self.submit()

    def read(self, buffer: Handle, offset: int, data: Bytes) -> None:
        for start in range(0, data.size, _STAGING_BYTES - 8):
            piece = data[start : start + _STAGING_BYTES - 8]
            skip = (offset + start) % 4
            size = round_up(skip + piece.size, 4)
            self.submit(copy=(buffer, offset + start - skip, self._staging, 0, size))
            self.wait()  # Here, since a Ctrl-C that arrived in the callback below would be lost.
            self._read_staging(size, skip, piece)

    def _read_staging(self, size: int, skip: int, data: Bytes) -> None:
        mode = lib.WGPUCallbackMode_AllowProcessEvents
        reply = new("BufferMapCallbackInfo", mode=mode, callback=self._on_map)
        self._map_failures.clear()
        try:
            lib.wgpuBufferMapAsync(self._staging, lib.WGPUMapMode_Read, 0, size, reply[0])
            self.wait()
            if self._map_failures:
                raise DeviceError(f"WebGPU failed to copy from the GPU: {self._map_failures[0]}")
            mapped = lib.wgpuBufferGetConstMappedRange(self._staging, 0, size)
            ffi.memmove(data, ffi.cast("char *", mapped) + skip, data.size)
        finally:
            lib.wgpuBufferUnmap(self._staging)

    def _mapped(self, status: int, message: object, *_: object) -> None:
        if status != lib.WGPUMapAsyncStatus_Success:
            self._map_failures.append(text(message))


def _cut(dispatches: Sequence[Dispatch]) -> list[list[Dispatch]]:
    """One batch, unless there are several thousand, whose parameters do not fit at once."""
    batches, nbytes = [list[Dispatch]()], 0
    for dispatch in dispatches:
        if nbytes >= _REPLAY_BYTES:
            batches.append([])
            nbytes = 0
        nbytes += len(dispatch.parameters)
        batches[-1].append(dispatch)
    return batches


def _encode_pass(encoder: Handle, dispatches: Sequence[Dispatch], offset: Any) -> None:
    """`offset` points to where their parameters start, and moves past them."""
    compute = lib.wgpuCommandEncoderBeginComputePass(encoder, ffi.NULL)
    compute, current = ffi.gc(compute, lib.wgpuComputePassEncoderRelease), None
    for pipeline, bind_group, width, height, parameters, _, _ in dispatches:
        if pipeline is not current:
            lib.wgpuComputePassEncoderSetPipeline(compute, current := pipeline)
        lib.wgpuComputePassEncoderSetBindGroup(compute, 0, bind_group, 1, offset)
        lib.wgpuComputePassEncoderDispatchWorkgroups(compute, width, height, 1)
        offset[0] += len(parameters)
    lib.wgpuComputePassEncoderEnd(compute)
