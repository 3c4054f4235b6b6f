"""Compiled kernels and programs on disk. It is only ever a shortcut: any fault means compiling."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from pullback.backends.interrupts import delays_interrupts
from pullback.files import write_atomically

LOADED_KERNELS = 4096
"""How many kernels are kept in memory, besides those that live plans hold."""
_LARGEST_ENTRY = 32 << 20
_DIGEST_BYTES = 32
_ABANDONED_SECONDS = 3600
_TRIMS = 32
"""How often a shelf is trimmed while as much is written as it holds."""


def cache_folder() -> Path:
    if folder := os.environ.get("PULLBACK_CACHE_DIR"):
        return Path(folder)
    import platformdirs

    return Path(platformdirs.user_cache_dir("pullback"))


def key_of(data: bytes) -> str:
    """Names an entry. `data` holds all that it depends on."""
    return hashlib.sha256(data).hexdigest()


@dataclass
class Shelf:
    """The files of one kind, with a bound of their own. Each has a checksum that covers its key."""

    suffix: str
    most_bytes: int

    def read(self, key: str) -> bytes | None:
        """What was written under `key`, if it is still there and sound."""
        path = self._path(key)
        with contextlib.suppress(OSError):
            # Whatever else has the name may be endless, or block its reader.
            stored = path.read_bytes() if 0 < path.stat().st_size <= _LARGEST_ENTRY else b""
            if stored[:_DIGEST_BYTES] == _digest(key, data := stored[_DIGEST_BYTES:]):
                return data
        return None

    def write(self, key: str, data: bytes) -> None:
        """Keeps `data`, if that can be done."""
        path = self._path(key)
        if _DIGEST_BYTES + len(data) > _LARGEST_ENTRY:
            return
        with contextlib.suppress(OSError):
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            # Looking at the whole folder is slow, so the key draws lots for it. A count would
            # have to be shared between processes, or make each look at its first write.
            if int(key[:8], 16) * self.most_bytes < 16**8 * _TRIMS * len(data):
                self._trim(path.parent)
            write_atomically(path, [_digest(key, data), data])

    def _path(self, key: str) -> Path:
        return cache_folder() / f"{key}.{self.suffix}"

    def _trim(self, folder: Path) -> None:
        """Removes the oldest entries beyond the bound, and what killed writers left behind."""
        total = 0
        for status, path in _newest_first(folder, f"{'[0-9a-f]' * 64}.{self.suffix}"):
            total += status.st_size
            if total > self.most_bytes:
                _remove(path)
        for status, path in _newest_first(folder, f".{'[0-9a-f]' * 16}.partial"):
            if status.st_mtime < time.time() - _ABANDONED_SECONDS:
                _remove(path)


KERNELS = Shelf("kernel", 512 << 20)
PROGRAMS = Shelf("program", 128 << 20)


class Binary(NamedTuple):
    """What a compiler made of a kernel, and its key in `KERNELS`."""

    key: str
    data: bytes


@delays_interrupts
def compile_cached(source: str, compiler: str, compile_source: Callable[[str], bytes]) -> Binary:
    """`compile_source(source)`, from disk if it is there.

    `compiler` must name all else that the result depends on: version, options and instruction set.
    """
    key = key_of(f"{compiler}\n{source}".encode())
    if (data := KERNELS.read(key)) is None:
        KERNELS.write(key, data := compile_source(source))
    return Binary(key, data)


def _digest(key: str, data: bytes) -> bytes:
    return hashlib.sha256(key.encode() + data).digest()


def _newest_first(folder: Path, pattern: str) -> list[tuple[os.stat_result, Path]]:
    entries = []
    for path in folder.glob(pattern):
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            entries.append((path.lstat(), path))
    return sorted(entries, key=lambda entry: -entry[0].st_mtime)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
