"""Finalisers that run no Python code, in which a Ctrl-C would be raised and then dropped."""

import atexit
import functools
import itertools
import operator
from collections.abc import Callable, Sequence

from pullback.backends.forking import after_fork

Step = Callable[[], object]
"""A built-in or foreign function, with its arguments bound by `functools.partial`."""

_this_process = [True]
"""Emptied in a forked child and at exit, where drivers must no longer be called."""


class Finaliser:
    """Takes `steps` in order when it dies, and only then lets go of what it holds."""

    __slots__ = ("__del__", "held")

    __del__: Step

    def __init__(self, steps: Sequence[Step], held: object = None) -> None:
        allowed = itertools.chain.from_iterable(itertools.compress([steps], _this_process))
        self.held = held
        self.__del__ = functools.partial(list, map(operator.call, allowed))


def _disown() -> None:
    global _this_process
    _this_process.clear()
    _this_process = [True]


after_fork(_disown)
atexit.register(_disown)
