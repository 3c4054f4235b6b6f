"""What a traced function read from Python and did to it, to be done again before each replay."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.backends import Array, Device
from pullback.dtypes import DType, to_numpy
from pullback.tensors import host

Log = list[Any]
"""What each step of a script has given, in one call.

The traces of a function share their steps up to the first choice on which they differ. So a call
can try one after another, and then trace anew, and still take each step once.
"""

_ANYTHING = object()


class Script:
    """The steps of one trace, each with the value that it must give again if it is a choice."""

    def __init__(self) -> None:
        self._steps: list[tuple[Callable[[], Any], Any]] = []

    def __len__(self) -> int:
        return len(self._steps)

    def add(self, act: Callable[[], Any], log: Log, *, is_choice: bool = False) -> Any:
        """Takes a step while tracing, and returns what it gave."""
        if len(log) == len(self._steps):
            log.append(act())
        value = log[len(self._steps)]
        self._steps.append((act, value if is_choice else _ANYTHING))
        return value

    def replay(self, log: Log) -> bool:
        """Takes the steps that `log` lacks. False if it stops at a choice that has changed."""
        for at, (act, expected) in enumerate(self._steps):
            if at == len(log):
                log.append(act())
            if expected is not _ANYTHING and log[at] != expected:
                return False
        return True


class Numbers:
    """The numbers of one dtype that a script reads. They reach the device as one vector."""

    def __init__(self, dtype: DType, device: Device) -> None:
        self.dtype, self.device = dtype, device
        self.steps: list[int] = []
        self._last: tuple[bytes, Array] | None = None

    def upload(self, log: Log) -> Array:
        with np.errstate(over="ignore"):
            values = np.array([log[step] for step in self.steps], to_numpy(self.dtype))
        last = self._last
        if last is None or last[0] != values.tobytes():
            last = self._last = values.tobytes(), host.upload(values, self.device)
        return last[1]
