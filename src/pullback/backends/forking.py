"""Forking. A child has none of its parent's threads, and keeps for ever any lock that they held."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Callable

_GUARDS = [threading.RLock() for _ in range(61)]
_locks = [*_GUARDS]


def after_fork(reset: Callable[[], None]) -> None:
    """Runs `reset` in each forked child, on the systems that can fork."""
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(after_in_child=reset)


def hold_during_fork(lock: threading.RLock) -> None:
    """Makes a fork wait for `lock`, which is held only briefly and around no other of ours."""
    _locks.append(lock)


def delaying_forks() -> threading.RLock:
    """A fork waits for the end of `with` this. It is for work that takes locks out of our reach.

    Each thread has a lock of its own, unless there are dozens. The work must not wait for another
    thread that may ask for one.
    """
    return _GUARDS[threading.get_native_id() % len(_GUARDS)]


def _acquire() -> None:
    for lock in _locks:
        lock.acquire()


def _release() -> None:
    for lock in _locks:
        with contextlib.suppress(RuntimeError):  # Ctrl-C may have cut the waiting short.
            lock.release()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
