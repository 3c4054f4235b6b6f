"""Forking. A child has none of its parent's threads, and keeps for ever any lock that they held."""

from __future__ import annotations

import _imp
import contextlib
import functools
import multiprocessing
import os
import sys
import threading
import time
from collections.abc import Callable
from types import FrameType

# This and `logging`, which it imports, take a lock before each fork and release it afterwards. If a
# fork waited for their import, only the second half would run.
with contextlib.suppress(RuntimeError):  # The main thread has ended.
    import concurrent.futures.thread  # noqa: F401

_GUARDS = [threading.RLock() for _ in range(61)]
_locks = [*_GUARDS]
_IMPORTER = os.getpid()


def may_be_forked() -> bool:
    """Whether this process may have lost threads that a library still counts on."""
    return os.getpid() != _IMPORTER or multiprocessing.parent_process() is not None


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
    """Also waits for our lazy imports in other threads, each of which holds its module's lock."""
    while True:
        for lock in _locks:
            lock.acquire()
        _imp.acquire_lock()  # No import can begin without it.
        frames = sys._current_frames()
        del frames[threading.get_ident()]
        if not any(map(_imports_for_us, frames.values())):
            return
        _release()  # The import needs them to finish.
        time.sleep(0.002)


def _imports_for_us(frame: FrameType | None) -> bool:
    """Whether a thread is importing one of our modules, or any module below code of ours."""
    is_importing = False
    while frame is not None:
        name = frame.f_globals.get("__name__")
        if frame.f_code.co_name == "_find_and_load":
            is_importing, name = True, frame.f_locals.get("name")
        if is_importing and _is_ours(name):
            return True
        frame = frame.f_back
    return False


def _is_ours(module: object) -> bool:
    return str(module).partition(".")[0] == "pullback"


def _release() -> None:
    for release in (_imp.release_lock, *(lock.release for lock in _locks)):
        with contextlib.suppress(RuntimeError):  # Ctrl-C may have cut the waiting short.
            release()


def _unlock_properties() -> None:
    """Before Python 3.12, a cached property has one lock for all the objects of its class."""
    modules = [module for name, module in sys.modules.copy().items() if _is_ours(name)]
    classes = {x for module in modules for x in [*vars(module).values()] if isinstance(x, type)}
    for member in (x for kind in classes for x in vars(kind).values()):
        if isinstance(member, functools.cached_property):
            vars(member)["lock"] = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_acquire, after_in_parent=_release, after_in_child=_release)
if sys.version_info < (3, 12):
    after_fork(_unlock_properties)
