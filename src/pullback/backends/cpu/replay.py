"""A sequence of launches that runs in native code."""

import ctypes
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from pullback.backends.array import Array
from pullback.backends.cpu.pool import ThreadPool
from pullback.backends.device import Call

_STRETCH_TASKS = 4096
"""After about this many tasks it returns to Python, so that Ctrl-C is seen."""


class NativeSequence:
    """Lays all arguments end to end. A replay only adds the arrays' addresses to a copy of them."""

    def __init__(self, pool: ThreadPool, calls: Sequence[Call], libraries: list[Any]) -> None:
        self._pool, self._libraries = pool, libraries
        words: list[int] = []
        steps, places, slots = [], [], []
        for (_, groups, parameters, bindings), library in zip(calls, libraries, strict=True):
            steps.append((library["kernel"], len(words), groups))
            for slot, offset in bindings:
                places.append(len(words))
                slots.append(slot)
                words.append(offset)
            words += np.frombuffer(parameters + bytes(-len(parameters) % 8), np.int64).tolist()
        self._words, self._steps = np.array(words, np.int64), np.array(steps, np.int64)
        self._places, self._slots = np.array(places, np.intp), np.array(slots, np.intp)
        self._stretches = _stretches(self._steps)

    def __call__(self, arrays: Sequence[Array], then: Iterator[object] | None) -> None:
        words = self._words.copy()
        words[self._places] += np.array([array.address for array in arrays], np.int64)[self._slots]
        pointer = ctypes.c_void_p(words.ctypes.data)
        run, pool = self._pool.launch_all, self._pool.address
        if then is None:
            for steps, count in self._stretches:
                run(pool, steps, count, pointer)
        else:
            calls = [(pool, steps, count, pointer) for steps, count in self._stretches]
            list(itertools.chain(itertools.starmap(run, calls), then))


def _stretches(steps: Any) -> list[tuple[ctypes.c_void_p, ctypes.c_int64]]:
    tasks_before = np.cumsum(steps[:, 2]) - steps[:, 2]
    starts = np.unique(tasks_before // _STRETCH_TASKS, return_index=True)[1].tolist()
    return [
        (ctypes.c_void_p(steps[start:].ctypes.data), ctypes.c_int64(end - start))
        for start, end in itertools.pairwise([*starts, len(steps)])
    ]
