"""The keys of the random stream, and how worker processes get streams of their own.

A worker starts from a hash of where its parent's stream stands, and of how many workers came before
it. So workers differ from each other and from epoch to epoch, a rerun repeats, and the parent's own
numbers do not depend on whether it has workers.
"""

import copy
import hashlib
import multiprocessing
import os
import threading
from collections.abc import Callable, Iterator
from typing import Any

_keys: Iterator[int]
_workers: Iterator[int]
_forking = threading.local()


def hashed(seed: object) -> int:
    """A first key. The streams of neighbouring seeds must not run into each other."""
    return int.from_bytes(hashlib.sha256(str(seed).encode()).digest()[:8]) - 2**63


def restart(key: int, workers: int = 0) -> None:
    global _keys, _workers
    # Threads can share these iterators with no lock, and a copy tells where one stands.
    _keys, _workers = iter(range(key, 2**65)), iter(range(workers, 2**65))


def next_key() -> int:
    return _as_int64(next(_keys))


def position() -> tuple[int, int]:
    """The arguments with which `restart` comes back here."""
    return _as_int64(next(copy.copy(_keys))), next(copy.copy(_workers))


def watch() -> Callable[[], bool]:
    """A test of whether a key has been taken since now, other than after a restart."""
    keys, upcoming = _keys, next(copy.copy(_keys))
    return lambda: next(copy.copy(keys)) != upcoming


def _as_int64(key: int) -> int:
    return (key + 2**63) % 2**64 - 2**63


def _key_for_a_worker() -> int:
    return hashed((position()[0], next(_workers)))


class _Heirloom:
    """Is pickled once for each worker that is spawned, and seeds it as it is unpickled there.

    That is after the worker has run the main module again, whose `manual_seed` is the parent's.
    """

    def __reduce__(self) -> tuple[Any, ...]:
        return _inherit, (_key_for_a_worker(),)


def _inherit(key: int) -> _Heirloom:
    restart(key)
    return _Heirloom()


_process: Any = multiprocessing.current_process()
# A worker whose parent has not imported pullback has only its number to go by.
restart(hashed(_process._identity or 0))
_process._config["pullback"] = _Heirloom()  # Each `Process` gets a copy of its parent's.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=lambda: setattr(_forking, "key", _key_for_a_worker()),
        after_in_child=lambda: restart(_forking.key),
    )
