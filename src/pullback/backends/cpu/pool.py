"""The thread pool. `pool.ll` is its native half, and explains how tasks are shared.

Workers are native threads that never take the GIL. They come from CPython's portable thread and
lock functions, so nothing here is specific to an operating system.
"""

import ctypes
import re
import struct
import threading
from importlib import resources
from typing import Any

import numpy as np

from pullback.backends.cores import default_threads
from pullback.backends.cpu.machine import Machine, keep_forever, link
from pullback.backends.device import Call, Launch
from pullback.backends.forking import after_fork, may_be_forked

MOST_THREADS = 256
_ROW_WORDS = 16  # The pool's own fields fill one row, and each thread's seat another.
_THREADS, _OPENMP = 0, slice(5, 7)
_SEAT_LOCK_POOL_INDEX = slice(3, 6)

_pointer = ctypes.c_void_p
_new_lock = ctypes.PYFUNCTYPE(_pointer)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, _pointer, ctypes.c_int)(
    ("PyThread_acquire_lock", ctypes.pythonapi)
)
_start_thread = ctypes.PYFUNCTYPE(ctypes.c_long, _pointer, _pointer)(
    ("PyThread_start_new_thread", ctypes.pythonapi)
)
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, _pointer, ctypes.py_object, _pointer)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
_METH_FASTCALL = 0x80


class _MethodDef(ctypes.Structure):
    """CPython's PyMethodDef."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("function", _pointer),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


class ThreadPool:
    """`bind` a kernel, or `start` and then call `launch_all(address, steps, count, words)`."""

    def __init__(self, machine: Machine) -> None:
        imports = {
            "acquire_lock": _address(ctypes.pythonapi.PyThread_acquire_lock),
            "release_lock": _address(ctypes.pythonapi.PyThread_release_lock),
        }
        source, exports = _source(machine), ["launch_all", "launch_bound", "worker"]
        for name in re.findall(r"declare \w+ @(Py\w+)", source):
            imports[name] = _address(ctypes.pythonapi[name])
        library = keep_forever(link(machine.compile(source).data, exports, imports))
        self._method = keep_forever(_MethodDef(b"launch", library["launch_bound"], _METH_FASTCALL))
        self._worker = library["worker"]
        # With no declared arguments, ctypes passes its own objects on without converting them.
        self.launch_all: Any = ctypes.CFUNCTYPE(None)(library["launch_all"])
        words = keep_forever(np.zeros((MOST_THREADS + 2) * _ROW_WORDS, np.int64))
        skip = -words.ctypes.data // 8 % _ROW_WORDS
        self._rows = words[skip : skip + (MOST_THREADS + 1) * _ROW_WORDS].reshape(-1, _ROW_WORDS)
        self.address = _pointer(self._rows.ctypes.data)
        self.threads = min(default_threads(), MOST_THREADS)
        self._seats = 0
        self._lock = threading.Lock()
        after_fork(self._restart)

    def bind(self, call: Call, library: Any) -> Launch:
        """A built-in function, which keeps the kernel's `library` loaded."""
        if call.groups > 1:
            self.start()
        slots, offsets = ([binding[part] for binding in call.bindings] for part in range(2))
        words = self.address.value, library["kernel"], call.groups, len(slots), *slots, *offsets
        held = "address", struct.pack(f"{len(words)}q", *words) + call.parameters, None, library
        launch: Launch = _new_function(ctypes.byref(self._method), held, None)
        return launch

    def borrow_threads(self, library: str) -> None:
        """Before it starts: takes the OpenMP team of a loaded library, if that has one.

        The team spins after its own work, so workers of ours would fight it for the cores.
        """
        names, loaded = ("GOMP_parallel", "omp_get_thread_num"), ctypes.CDLL(library)
        if all(hasattr(loaded, name) for name in names) and not may_be_forked():
            self._rows[0, _OPENMP] = [_address(loaded[name]) for name in names]

    def resize(self, threads: int) -> None:
        self.threads = min(threads, MOST_THREADS)
        if self._seats:
            self.start()

    def start(self) -> None:
        """Brings the workers up to number. Spare ones are given no tasks, and sleep."""
        with self._lock:
            while self._seats < self.threads and self._open_seat(self._seats):
                self._seats += 1
            self._rows[0, _THREADS] = min(self.threads, self._seats)

    def _open_seat(self, index: int) -> bool:
        seat = self._rows[index + 1]
        lock = _new_lock()
        _acquire(lock, 1)
        seat[_SEAT_LOCK_POOL_INDEX] = lock, self._rows.ctypes.data, index
        has_thread = index == 0 or self._rows[0, _OPENMP].any()
        return has_thread or _start_thread(self._worker, seat.ctypes.data) != -1

    def _restart(self) -> None:
        """A forked child has none of the workers, and may have copied a launch halfway.

        It starts workers in place of a borrowed team too, for which it would wait for ever.
        """
        was_started, self._seats = self._seats > 0, 0
        self._rows[:] = 0
        self._lock = threading.Lock()
        if was_started:
            self.start()


def _address(function: object) -> int:
    return ctypes.cast(function, _pointer).value or 0  # type: ignore[arg-type]


def _source(machine: Machine) -> str:
    # ARM's `yield` takes no time on most cores, so a count of them would hardly wait.
    hint = "@llvm.x86.sse2.pause()" if machine.is_x86 else "@llvm.aarch64.isb(i32 15)"
    pause = f"define internal void @pause() {{\n call void {hint}\n ret void\n}}"
    return resources.files(__package__).joinpath("pool.ll").read_text("utf-8") + pause
