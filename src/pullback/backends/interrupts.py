"""Holding Ctrl-C back while other libraries' code runs that cannot take it.

Python drops a `KeyboardInterrupt` that is raised in a finaliser, and llvmlite and thread pools have
many. They also take locks in Python code, which an interrupt would leave held.
"""

import functools
import signal
import threading
from collections.abc import Callable
from typing import ParamSpec, TypeVar

_P = ParamSpec("_P")
_R = TypeVar("_R")

_is_held = False


def delays_interrupts(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """Ctrl-C is raised once `function` has ended and its locals are gone. A second is not delayed.

    A handler that the program has installed is left alone.
    """

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        if not _is_main() or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            return function(*args, **kwargs)
        try:
            signal.signal(signal.SIGINT, _hold)
            return function(*args, **kwargs)
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)
            raise_if_interrupted()

    return wrapper


def raise_if_interrupted() -> None:
    """For the safe points of a long function that delays interrupts."""
    global _is_held
    if _is_held and _is_main():
        _is_held = False
        raise KeyboardInterrupt


def _hold(*_: object) -> None:
    global _is_held
    _is_held = True
    signal.signal(signal.SIGINT, signal.default_int_handler)


def _is_main() -> bool:
    """Only the main thread is ever interrupted."""
    return threading.current_thread() is threading.main_thread()
