"""A CUDA device's flag. It lies in the host's memory, where looking at it costs nothing."""

import ctypes
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import NamedTuple

from pullback.backends.cuda.driver import check, cu, direct
from pullback.backends.flags import StickyFlag
from pullback.backends.forking import after_fork

_DEVICE_MAP = 2  # CU_MEMHOSTALLOC_DEVICEMAP
_RELAXED = 2  # CU_STREAM_CAPTURE_MODE_RELAXED


class _Mapped(NamedTuple):
    address: int
    """For kernels. It is as much of an `Array` as a launch reads."""
    word: ctypes.c_int32


class CudaFlag(StickyFlag):
    """It never moves and is never freed, so any graph, PyTorch's too, may hold its address."""

    def __init__(
        self, device_name: str, current: Callable[[], AbstractContextManager[None]]
    ) -> None:
        super().__init__(device_name)
        self._current = current
        self._mapped: _Mapped | None = None
        self._lock = threading.Lock()
        after_fork(lambda: setattr(self, "_mapped", None))  # A child has no such memory.

    def array(self) -> _Mapped:
        if self._mapped is None:
            with self._current(), self._lock:
                self._mapped = self._mapped or _allocate()
        return self._mapped

    def is_seen_set(self) -> bool:
        return self._mapped is not None and self._mapped.word.value != 0

    def take(self) -> int:
        word = self.array().word
        with self._current():
            check(cu.cuStreamSynchronize(0))
            if not word.value:
                return 0
            check(cu.cuCtxSynchronize())  # A kernel on another stream would set it again.
        code, word.value = word.value, 0
        return code


def _allocate() -> _Mapped:
    """While a stream is being captured, only a thread in the relaxed mode may allocate."""
    exchange, mode = direct("cuThreadExchangeStreamCaptureMode"), ctypes.c_int(_RELAXED)
    check((exchange(ctypes.byref(mode)),))
    try:
        on_host = int(check(cu.cuMemHostAlloc(4, _DEVICE_MAP)))
        on_device = int(check(cu.cuMemHostGetDevicePointer(on_host, 0)))
    finally:
        exchange(ctypes.byref(mode))
    word = ctypes.c_int32.from_address(on_host)
    word.value = 0
    return _Mapped(on_device, word)
