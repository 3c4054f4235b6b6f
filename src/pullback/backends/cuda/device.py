"""An NVIDIA GPU as a device.

It uses the primary context and the legacy default stream, as PyTorch and CuPy do by default, so
work on shared memory is ordered without any waiting.
"""

import ctypes
import functools
import struct
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from pullback.backends.array import Array, Block
from pullback.backends.cache import LOADED_KERNELS
from pullback.backends.cuda import driver, hardware
from pullback.backends.cuda.compiler import compile_cubin, compiler_name
from pullback.backends.cuda.driver import LaunchConfig, check, cu
from pullback.backends.cuda.emit import entry_point
from pullback.backends.cuda.flag import CudaFlag
from pullback.backends.cuda.replay import CudaGraph
from pullback.backends.device import Binding, Bytes, Call, Code, Device, Launch, Replay, Timing
from pullback.backends.finalising import Finaliser, Step
from pullback.backends.forking import after_fork
from pullback.backends.registry import Description
from pullback.dtypes import TENSOR_DTYPES
from pullback.errors import ShapeError
from pullback.lang import Kernel

_MOST_GROUPS = 2**31 - 1
_MOST_ARGUMENT_BYTES = 4096


class _Arguments(threading.local):
    """This thread's buffer for a launch: the arguments' size, then the arguments."""

    def __init__(self) -> None:
        self.buffer = ctypes.create_string_buffer(8 + _MOST_ARGUMENT_BYTES)
        self.extra = driver.extra_options(self.buffer)


_arguments = _Arguments()
_popped = ctypes.c_void_p()
"""For a result of the driver that nothing reads."""


class _Function:
    """A kernel loaded on a device, until nothing can launch it any more."""

    def __init__(self, device: "CudaDevice", code: Code) -> None:
        with device.current():
            module = check(cu.cuModuleLoadData(code.binary.data))
            function = check(cu.cuModuleGetFunction(module, entry_point(code.name).encode()))
            if code.shared_bytes:
                limit = cu.CUfunction_attribute.CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES
                check(cu.cuFuncSetAttribute(function, limit, code.shared_bytes))
        self.handle = ctypes.c_void_p(int(function))
        self._unloader = Finaliser(device.waiting_steps(driver.step("cuModuleUnload", module)))


_compile = functools.lru_cache(LOADED_KERNELS)(compile_cubin)
_load = functools.lru_cache(LOADED_KERNELS)(_Function)


class CudaDevice(Device):
    dlpack_type = 2

    def __init__(self, index: int, name: str) -> None:
        super().__init__(name, *hardware.inspect(index), index=index)
        self._context = check(cu.cuDevicePrimaryCtxRetain(check(cu.cuDeviceGet(index))))
        self.flag = CudaFlag(name, self.current)
        self._is_inherited = False
        after_fork(lambda: setattr(self, "_is_inherited", True))

    @contextmanager
    def current(self) -> Iterator[None]:
        """Makes this device current, and leaves other libraries' current device as it was.

        To them no context means the first GPU. So that one's may stay, which keeps launches quick.
        """
        driver.check_not_forked()
        if self.index == 0 and not int(check(cu.cuCtxGetCurrent())):
            check(cu.cuCtxSetCurrent(self._context))
        check(cu.cuCtxPushCurrent(self._context))
        try:
            yield
        finally:
            cu.cuCtxPopCurrent()

    def _entering(self, function: Callable[..., int]) -> Callable[..., int]:
        """A direct function of the driver, in this device's context at less cost than `current`."""
        enter, leave = self._switching_steps()

        def call(*arguments: object) -> int:
            try:
                enter()
                return function(*arguments)
            finally:
                leave()

        return call

    def reserve(self, nbytes: int) -> Block | None:
        with self.current():
            returned = cu.cuMemAlloc(nbytes)
        if returned[0] == cu.CUresult.CUDA_ERROR_OUT_OF_MEMORY:
            return None
        return Block(int(check(returned)), nbytes)

    def free_bytes(self) -> int:
        with self.current():
            status, free, _ = cu.cuMemGetInfo()
        return int(check((status, free)))

    def release(self, block: Block) -> None:
        with self.current():
            check(cu.cuCtxSynchronize())
            check(cu.cuMemFree(block.address))

    def waiting_steps(self, *then: Step) -> Sequence[Step]:
        """Those of `then` follow the wait, while this device is still current."""
        enter, leave = self._switching_steps()
        return enter, driver.step("cuCtxSynchronize"), *then, leave

    def _switching_steps(self) -> tuple[Step, Step]:
        leave = functools.partial(driver.direct("cuCtxPopCurrent"), ctypes.pointer(_popped))
        return driver.step("cuCtxPushCurrent", self._context), leave

    @property
    def compiler(self) -> str:
        return compiler_name(self.target.arch)

    def compile(self, kernel: Kernel, bindings: Sequence[Binding]) -> Code:
        return _compile(kernel, self.target.arch)

    def prepare(self, kernel: Kernel) -> None:
        _load(self, _compile(kernel, self.target.arch))

    def launcher(self, call: Call) -> Launch:
        code, groups, parameters, bindings = call
        if groups > _MOST_GROUPS:
            raise ShapeError(f"{code.name}: needs {groups} blocks; CUDA allows {_MOST_GROUPS}")
        function = _load(self, code)
        size = 8 * len(bindings) + len(parameters)
        pack_into = struct.Struct(f"<q{len(bindings)}Q{len(parameters)}s").pack_into
        run = driver.direct("cuLaunchKernelEx")
        if self.index:  # Its context is seldom the current one.
            run = self._entering(run)

        def configure(stream: int) -> object:
            shape = (groups, 1, 1), (code.threads, 1, 1)
            return ctypes.byref(LaunchConfig(*shape, code.shared_bytes, stream))

        own_stream = configure(0)

        def launch(arrays: Sequence[Array], stream: int) -> None:
            addresses = [arrays[slot].address + offset for slot, offset in bindings]
            pack_into(_arguments.buffer, 0, size, *addresses, parameters)
            config = configure(stream) if stream else own_stream
            # Asking which context is current costs more than failing in the rare wrong one.
            if self._is_inherited or run(config, function.handle, None, _arguments.extra):
                with self.current():
                    check((run(config, function.handle, None, _arguments.extra),))

        return launch

    def record(self, calls: Sequence[Call]) -> Replay:
        return CudaGraph(self.current, calls, [_load(self, call.code) for call in calls])

    def timed(self, work: Callable[[], object]) -> Timing:
        with self.current():
            start, end = check(cu.cuEventCreate(0)), check(cu.cuEventCreate(0))
            check(cu.cuEventRecord(start, 0))
            work()
            check(cu.cuEventRecord(end, 0))

        @functools.cache
        def seconds() -> float:
            milliseconds = ctypes.c_float()
            events = [ctypes.c_void_p(int(event)) for event in (start, end)]
            with self.current():
                check(cu.cuEventSynchronize(end))
                # The bindings' version of this needs a driver of CUDA 12.8.
                check((driver.direct("cuEventElapsedTime")(ctypes.byref(milliseconds), *events),))
                cu.cuEventDestroy(start)
                cu.cuEventDestroy(end)
            return milliseconds.value / 1e3

        return seconds

    def write(self, array: Array, data: Bytes) -> None:
        # The driver has taken the bytes when this returns, but need not have waited for the GPU.
        with self.current():
            check(cu.cuMemcpyHtoDAsync(array.address, data.ctypes.data, data.nbytes, 0))

    def read(self, array: Array, data: Bytes) -> None:
        with self.current():
            check(cu.cuMemcpyDtoH(data.ctypes.data, array.address, data.nbytes))
        self.flag.check()

    def synchronize(self) -> None:
        with self.current():
            check(cu.cuCtxSynchronize())

    def order_streams(self, first: int, then: int) -> None:
        with self.current():
            event = check(cu.cuEventCreate(cu.CUevent_flags.CU_EVENT_DISABLE_TIMING))
            try:
                check(cu.cuEventRecord(event, first))
                check(cu.cuStreamWaitEvent(then, event, 0))
            finally:
                cu.cuEventDestroy(event)


def device_count() -> int:
    driver.initialize()
    hardware.check_driver()
    return int(check(cu.cuDeviceGetCount()))


def describe_device(index: int) -> Description:
    return hardware.inspect(index)[0], TENSOR_DTYPES


def open_device(index: int, name: str) -> Device:
    return CudaDevice(index, name)
