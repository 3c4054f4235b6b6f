"""Sources that give something new each time they are read, which a replay would not do."""

from __future__ import annotations

import ctypes
import functools
import io
import operator
import os
import pickle
import random
import sys
import threading
import time
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

_DRAWING = "Draw with pb.rand and its kin, or draw outside and pass the result as an argument"
_READING = "Take the next item outside, and pass it as an argument"
_CLOCKS = frozenset({time.time, time.time_ns, time.perf_counter, time.monotonic})
_GENERATORS = random.Random, np.random.RandomState, np.random.Generator, np.random.BitGenerator


class Hazards:
    """Those that a trace can reach, and the first that it has used."""

    def __init__(self) -> None:
        self.used: str | None = None
        self._generators: dict[int, str] = {}
        """The labels of Python's generators, by the ids of their frames."""
        self._frames: list[types.FrameType] = []
        self._probes: list[tuple[str, Callable[[], object], object]] = []
        self._shared = _shared_states()

    def note(self, value: Any, label: str) -> bool:
        """Watches `value`, if it is one of them and there is nothing else in it to guard."""
        reads = f"takes items from {label}. {_READING}"
        if isinstance(value, _GENERATORS) and not isinstance(value, random.SystemRandom):
            self._probe(f"draws from {label}. {_DRAWING}", functools.partial(pickle.dumps, value))
        elif isinstance(value, types.GeneratorType):
            if value.gi_frame is not None:
                self._frames.append(value.gi_frame)
                self._generators[id(value.gi_frame)] = reads
        elif isinstance(value, io.IOBase):
            if not value.closed and value.readable() and not value.writable() and value.seekable():
                self._probe(reads, functools.partial(_position, value))
        elif isinstance(getattr(type(value), "__next__", None), types.WrapperDescriptorType):
            if hasattr(value, "__length_hint__"):
                self._probe(reads, functools.partial(operator.length_hint, value, -1))
            else:  # Nothing tells whether it has moved on.
                self.used = self.used or f"can take items from {label}. {_READING}"
        else:
            return False
        return True

    def _probe(self, use: str, read: Callable[[], object]) -> None:
        self._probes.append((use, read, read()))

    def note_call(self, frame: types.FrameType, label_of: Callable[[object], str | None]) -> None:
        code = frame.f_code
        if code.co_name == "__next__" and code.co_argcount:
            if label := label_of(frame.f_locals.get(code.co_varnames[0])):
                self.used = self.used or f"takes items from {label}. {_READING}"
        elif id(frame) in self._generators:
            self.used = self.used or self._generators[id(frame)]

    def note_built_in(self, function: object, is_called_by_user: bool) -> None:
        if function is os.urandom:
            self.used = self.used or f"draws from the system's generator. {_DRAWING}"
        elif is_called_by_user and function in _CLOCKS:
            self.used = self.used or "reads the clock. Read it outside"

    def first_used(self, names_random: bool) -> str | None:
        """What the function does, and what to write instead."""
        return self.used or next(self._moved(names_random), None)

    def _moved(self, names_random: bool) -> Iterator[str]:
        yield from (use for use, read, before in self._probes if read() != before)
        if names_random or threading.active_count() == 1:  # Or another thread may have drawn.
            for name, state in _shared_states().items():
                if state != self._shared.get(name, state):
                    yield f"draws from {name}'s generator. {_DRAWING}"


def _position(file: io.IOBase) -> int | None:
    try:
        return file.tell()
    except (OSError, ValueError):  # It has been iterated over, or closed.
        return None


def _shared_states() -> dict[str, object]:
    states: dict[str, object] = {
        "Python": random.getstate(),
        "NumPy": pickle.dumps(np.random.get_state()),
    }
    if hasattr(torch := sys.modules.get("torch"), "get_rng_state"):
        state = torch.get_rng_state()  # type: ignore[union-attr]
        # An op such as `numpy` would fail under its transforms and its compiler.
        states["PyTorch"] = ctypes.string_at(state.data_ptr(), state.numel())
    return states
