"""An open adapter, and the objects that are made on it. Its user holds a lock."""

from collections.abc import Sequence
from typing import Any

from pullback.backends.webgpu.limits import (
    AXIS_GROUPS,
    MOST_THREADS,
    SHARED_BYTES,
    STORAGE_BUFFERS,
    UNIFORM_BUFFERS,
    WINDOW_BYTES,
)
from pullback.backends.webgpu.native import Adapter, Handle, ffi, lib, new, owned, text
from pullback.backends.webgpu.storage import Binds
from pullback.errors import DeviceError, OutOfMemoryError

PARAMETER_BYTES = 4096
"""The most that one dispatch can be given."""

_BINDING_TYPES = {
    "read": lib.WGPUBufferBindingType_ReadOnlyStorage,
    "read_write": lib.WGPUBufferBindingType_Storage,
    "uniform": lib.WGPUBufferBindingType_Uniform,
}


class Gpu:
    """It has WebGPU's portable limits; unless `portable`, its buffers may be as large as any."""

    def __init__(self, adapter: Adapter, *, portable: bool) -> None:
        self.adapter = adapter
        self._errors: list[tuple[int, str]] = []
        self._on_error = ffi.callback(
            "WGPUUncapturedErrorCallback",
            lambda _, kind, message, *__: self._errors.append((kind, text(message))),
        )
        self.handle = self._request(_limits(adapter, portable))
        granted = new("Limits")
        lib.wgpuDeviceGetLimits(self.handle, granted)
        self.binding_limit: int = min(granted.maxStorageBufferBindingSize, granted.maxBufferSize)
        self._layouts: dict[tuple[Binds, ...], Handle] = {}

    def _request(self, limits: Any) -> Handle:
        answers = []
        answer = ffi.callback(
            "WGPURequestDeviceCallback",
            lambda _, device, message, *__: answers.append((device, text(message))),
        )
        descriptor = new("DeviceDescriptor", requiredLimits=limits)
        descriptor.uncapturedErrorCallbackInfo.callback = self._on_error
        mode = lib.WGPUCallbackMode_AllowProcessEvents
        reply = new("RequestDeviceCallbackInfo", mode=mode, callback=answer)
        lib.wgpuAdapterRequestDevice(self.adapter.handle, descriptor, reply[0])
        ((device, message),) = answers
        if not device:
            raise DeviceError(f"WebGPU could not open {self.adapter.name}: {message}")
        return device

    def check(self, doing: str) -> None:
        """Raises what the library has reported since the last check."""
        if self._errors:
            (kind, message), self._errors = self._errors[0], []
            # For a buffer, the library reports a lack of memory as a fault of validation.
            is_full = kind == lib.WGPUErrorType_OutOfMemory or "Not enough memory" in message
            error = OutOfMemoryError if is_full else DeviceError
            raise error(f"WebGPU failed {doing}: {message.strip()}")

    def buffer(self, nbytes: int, usage: int) -> Handle:
        descriptor = new("BufferDescriptor", usage=usage, size=nbytes)
        buffer = owned(lib.wgpuDeviceCreateBuffer(self.handle, descriptor), lib.wgpuBufferRelease)
        self.check(f"to allocate {nbytes:,} bytes")
        return buffer

    def layout(self, kinds: tuple[Binds, ...]) -> Handle:
        """For the parameters, which move from one dispatch to the next, and then these buffers."""
        if kinds not in self._layouts:
            entries = ffi.new("WGPUBindGroupLayoutEntry[]", len(kinds) + 1)
            for number, kind in enumerate(("uniform", *kinds)):
                entries[number].binding = number
                entries[number].visibility = lib.WGPUShaderStage_Compute
                entries[number].buffer.type = _BINDING_TYPES[kind]
            entries[0].buffer.hasDynamicOffset = True
            descriptor = new("BindGroupLayoutDescriptor", entryCount=len(entries), entries=entries)
            layout = lib.wgpuDeviceCreateBindGroupLayout(self.handle, descriptor)
            self.check("to lay out a kernel's buffers")
            self._layouts[kinds] = layout
        return self._layouts[kinds]

    def bind_group(self, layout: Handle, ranges: Sequence[tuple[Handle, int, int]]) -> Handle:
        """Each range is a buffer, an offset and a size."""
        fields = [(ffi.NULL, number, *bound) for number, bound in enumerate(ranges)]
        entries = ffi.new("WGPUBindGroupEntry[]", fields)
        descriptor = new("BindGroupDescriptor", layout=layout, entryCount=len(ranges))
        descriptor.entries = entries
        group = lib.wgpuDeviceCreateBindGroup(self.handle, descriptor)
        group = owned(group, lib.wgpuBindGroupRelease)
        self.check("to bind a kernel's buffers")
        return group

    def pipeline(self, name: str, source: str, layout: Handle) -> Handle:
        module = self._module(source)
        self.check(f"to compile {name}")
        layouts = ffi.new("WGPUBindGroupLayout[]", [layout])
        groups = new("PipelineLayoutDescriptor", bindGroupLayoutCount=1, bindGroupLayouts=layouts)
        pipeline_layout = lib.wgpuDeviceCreatePipelineLayout(self.handle, groups)
        pipeline_layout = owned(pipeline_layout, lib.wgpuPipelineLayoutRelease)
        entry_point = ffi.from_buffer(b"main")
        stage = {"module": module, "entryPoint": (entry_point, len(entry_point))}
        descriptor = new("ComputePipelineDescriptor", layout=pipeline_layout, compute=stage)
        pipeline = lib.wgpuDeviceCreateComputePipeline(self.handle, descriptor)
        pipeline = owned(pipeline, lib.wgpuComputePipelineRelease)
        self.check(f"to compile {name}")
        return pipeline

    def _module(self, source: str) -> Handle:
        code = ffi.from_buffer(source.encode())
        chain = {"sType": lib.WGPUSType_ShaderSourceWGSL}
        wgsl = new("ShaderSourceWGSL", chain=chain, code=(code, len(code)))
        descriptor = new("ShaderModuleDescriptor", nextInChain=ffi.addressof(wgsl.chain))
        # Kernels mask their own accesses and end their own loops, as they must on CUDA. Only a
        # software adapter, which runs in this process's memory, has its bounds checked again.
        checks = lib.WGPUShaderRuntimeChecks_BoundsChecks if self.adapter.is_software else 0
        module = lib.wgpuDeviceCreateShaderModuleTrusted(self.handle, descriptor, checks)
        return owned(module, lib.wgpuShaderModuleRelease)


def _limits(adapter: Adapter, portable: bool) -> Any:
    limits = new("Limits")
    lib.wgpuAdapterGetLimits(adapter.handle, limits)
    limits.maxStorageBuffersPerShaderStage = STORAGE_BUFFERS
    limits.maxUniformBuffersPerShaderStage = UNIFORM_BUFFERS
    limits.maxComputeWorkgroupStorageSize = SHARED_BYTES
    limits.maxComputeInvocationsPerWorkgroup = limits.maxComputeWorkgroupSizeX = MOST_THREADS
    limits.maxComputeWorkgroupsPerDimension = AXIS_GROUPS
    limits.minUniformBufferOffsetAlignment = limits.minStorageBufferOffsetAlignment = WINDOW_BYTES
    if portable:
        limits.maxStorageBufferBindingSize, limits.maxBufferSize = 128 << 20, 256 << 20
    elif adapter.is_software:
        limits.maxStorageBuffersPerShaderStage += 1  # For the flag that reports a fault.
    return limits
