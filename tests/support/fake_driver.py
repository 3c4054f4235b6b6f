"""Stands in for NVIDIA's driver, in a process of its own. It keeps contexts, and runs nothing."""

import ctypes
import itertools

from cuda.bindings import driver as cu

_OK = cu.CUresult.CUDA_SUCCESS
_POINTER = ctypes.c_void_p


class FakeDriver:
    """GPU `n` has the context `n + 1`. A module and its function are known by their context."""

    def __init__(self, version, capabilities):
        self.version, self.capabilities = version, capabilities
        self.created, self.stack, self.launches = [], [], []
        self._addresses = itertools.count(1 << 32, 1 << 24)
        self._direct = {
            b"cuLaunchKernelEx": ctypes.CFUNCTYPE(ctypes.c_int, *[_POINTER] * 4)(self._launch),
            b"cuCtxPushCurrent": self._callback(self.cuCtxPushCurrent),
            b"cuCtxPopCurrent": self._callback(lambda _: self.cuCtxPopCurrent()),
            b"cuCtxSynchronize": self._callback(lambda _: self.cuCtxSynchronize()),
            b"cuEventElapsedTime": ctypes.CFUNCTYPE(
                ctypes.c_int, ctypes.POINTER(ctypes.c_float), _POINTER, _POINTER
            )(self._elapsed),
            b"cuModuleUnload": self._callback(lambda _: (_OK,)),
        }
        for name in dir(self):
            if name.startswith("cu") and name != "current":
                assert hasattr(cu, name)
                setattr(cu, name, getattr(self, name))

    @staticmethod
    def _callback(function):
        return ctypes.CFUNCTYPE(ctypes.c_int, _POINTER)(lambda handle: int(function(handle)[0]))

    @property
    def current(self):
        return self.stack[-1] if self.stack else 0

    def _launch(self, config, function, arguments, extra):
        is_right = function == self.current
        self.launches.append(f"{'ran' if is_right else 'failed'}-on-{function - 1}")
        return int(_OK if is_right else cu.CUresult.CUDA_ERROR_INVALID_HANDLE)

    def _elapsed(self, milliseconds, start, end):
        milliseconds[0] = (end - start) >> 24
        return int(self._in_context()[0])

    def _in_context(self, *results):
        return _OK if self.current else cu.CUresult.CUDA_ERROR_INVALID_CONTEXT, *results

    def cuInit(self, flags):
        return (_OK,)

    def cuDriverGetVersion(self):
        return _OK, self.version

    def cuGetProcAddress(self, name, version, flags):
        return _OK, ctypes.cast(self._direct[name], _POINTER).value, 0

    def cuDeviceGetCount(self):
        return _OK, len(self.capabilities)

    def cuDeviceGet(self, index):
        return _OK, index

    def cuDeviceGetName(self, length, device):
        return _OK, f"Model{device}".encode().ljust(length, b"\0")

    def cuDeviceGetAttribute(self, key, device):
        major, minor = self.capabilities[device]
        return _OK, {"MAJOR": major, "MINOR": minor, "COUNT": 20}[key.name.rpartition("_")[2]]

    def cuDevicePrimaryCtxRetain(self, device):
        self.created.append(device)
        return _OK, device + 1

    def cuCtxGetCurrent(self):
        return _OK, self.current

    def cuCtxSetCurrent(self, context):
        self.stack[-1:] = [context]
        return (_OK,)

    def cuCtxPushCurrent(self, context):
        self.stack.append(context)
        return (_OK,)

    def cuCtxPopCurrent(self):
        return _OK, self.stack.pop()

    def cuCtxSynchronize(self):
        return self._in_context()

    def cuMemAlloc(self, nbytes):
        return self._in_context(next(self._addresses))

    def cuEventCreate(self, flags):
        return self._in_context(next(self._addresses))

    def cuEventRecord(self, event, stream=None):
        return self._in_context()

    cuEventSynchronize = cuEventDestroy = cuEventRecord

    def cuModuleLoadData(self, image):
        return self._in_context(self.current)

    def cuModuleGetFunction(self, module, name):
        return _OK, module
