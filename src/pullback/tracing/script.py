"""What a traced function read from Python and did to it, to be done again before each replay."""

import pickle
from typing import Any

import numpy as np

from pullback.autodiff.varying import Formula
from pullback.backends import Array, Device
from pullback.dtypes import DType, to_numpy
from pullback.tensors import host

_ANYTHING = object()


class Log(list[Any]):
    """What each step of a script has given, in one call.

    The traces of a function share their steps up to the first choice on which they differ. So a
    call can try one after another, and then trace anew, and still take each step once.
    """

    ends_in_choice = False

    def forget_last_choice(self) -> None:
        """A new trace reads again the choice that had changed, as the function leaves it."""
        if self.ends_in_choice:
            self.pop()
            self.ends_in_choice = False


class Script:
    """The steps of one trace, each with the value that it must give again if it is a choice."""

    def __init__(self) -> None:
        self._steps: list[tuple[Formula, Any, int | None]] = []
        self.logged = 0

    def add(self, act: Formula, log: Log, *, is_choice: bool = False) -> Any:
        """Takes a step while tracing, and returns what it gave."""
        if len(log) == self.logged:
            log.append(act(log))
        value = log[self.logged]
        self._steps.append((act, value if is_choice else _ANYTHING, self.logged))
        self.logged += 1
        return value

    def expect(self, test: Formula, log: Log) -> Any:
        """Adds a choice that only computes. Not every trace has it, so it is not logged."""
        self._steps.append((test, value := test(log), None))
        return value

    def replay(self, log: Log) -> bool:
        """Takes the steps that `log` lacks. False if it stops at a choice that has changed."""
        for act, expected, at in self._steps:
            if is_new := at == len(log):
                log.append(act(log))
            if expected is not _ANYTHING and (act(log) if at is None else log[at]) != expected:
                log.ends_in_choice = is_new or (log.ends_in_choice and at == len(log) - 1)
                return False
        log.ends_in_choice = False
        return True


class Numbers:
    """The numbers of one dtype that a trace takes. They reach the device as one vector."""

    def __init__(self, dtype: DType, device: Device) -> None:
        self.dtype, self.device = dtype, device
        self.formulas: list[Formula] = []
        self._last: tuple[bytes, Array] | None = None

    def upload(self, log: Log) -> Array:
        numbers = [formula(log) for formula in self.formulas]
        key, last = pickle.dumps(numbers), self._last  # It tells -0.0 from 0.0.
        if last is None or last[0] != key:
            with np.errstate(over="ignore"):
                values = np.array(numbers, to_numpy(self.dtype))
            last = self._last = key, host.upload(values, self.device)
        return last[1]
