"""The word in which a kernel reports a bad value, and how that becomes an error.

A kernel that `can_fault` takes the flag as its last buffer, and finds it as a run's last array.
"""

import ctypes
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any

from pullback.backends.array import Array
from pullback.lang.faults import fault_caller, fault_error

Run = Callable[..., None]
"""A launch or a replay. It takes the arrays, and one other argument."""


class _Word(ctypes.c_int32):
    """As much of an `Array` as a CPU's launch reads."""

    __slots__ = ()

    address = property(ctypes.addressof)


class Flag:
    """For a device that works at once. Each run has its own word, so no other thread sees it."""

    def given_to(self, run: Run) -> Run:
        """`run`, with the flag added to its arrays."""

        def run_and_raise(arrays: Sequence[Array], other: object) -> None:
            word = _Word()
            run([*arrays, word], other)
            if word.value:
                raise fault_error(fault_caller(word.value))

        return run_and_raise

    def check(self) -> None:
        """Raises, once, the first fault of the work given so far. It waits only if one may come."""


class StickyFlag(Flag):
    """For a device with a queue. Its one word stays set until a check, so no launch waits."""

    def __init__(self, device_name: str) -> None:
        self._device_name = device_name
        self._is_unchecked = False

    @abstractmethod
    def array(self) -> Any:
        """The word, the same each time."""

    @abstractmethod
    def take(self) -> int:
        """Waits for the device, and then reads the word and clears it."""

    def is_seen_set(self) -> bool:
        """Whether the host can tell, without waiting, that it is set."""
        return False

    def given_to(self, run: Run) -> Run:
        word = self.array()

        def run_and_note(arrays: Sequence[Array], other: object) -> None:
            try:
                run([*arrays, word], other)
            finally:  # Not before, or another thread's check could come between.
                self._is_unchecked = True

        return run_and_note

    def check(self) -> None:
        if not (self._is_unchecked or self.is_seen_set()):
            return
        try:
            self._is_unchecked = False
            code = self.take()
        except BaseException:
            self._is_unchecked = True
            raise
        if code:
            raise fault_error(
                fault_caller(code),
                f". This call was an earlier one, since {self._device_name} works in the "
                "background; what was computed from its result is not valid",
            )
