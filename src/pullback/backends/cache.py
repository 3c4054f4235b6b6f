"""Compiled kernels on disk. The cache is only ever a shortcut: any fault in it means compiling."""

import contextlib
import hashlib
import os
import time
from collections.abc import Callable
from pathlib import Path

from pullback.backends.interrupts import delays_interrupts
from pullback.files import write_atomically

LOADED_KERNELS = 4096
"""How many kernels are kept in memory, besides those that live plans hold."""
_MOST_BYTES = 512 << 20
_LARGEST_KERNEL = 32 << 20
_DIGEST_BYTES = 32
_ABANDONED_SECONDS = 3600

_until_trim: dict[Path, int] = {}
"""How many more bytes this process writes to a folder before it looks at the whole again."""


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("PULLBACK_CACHE_DIR") or platformdirs.user_cache_dir("pullback"))


@delays_interrupts
def compile_cached(source: str, compiler: str, compile_source: Callable[[str], bytes]) -> bytes:
    """`compile_source(source)`, from disk if it is there.

    `compiler` must name all else that the result depends on: version, options and instruction set.
    """
    key = hashlib.sha256(f"{compiler}\n{source}".encode()).hexdigest()
    path = cache_folder() / f"{key}.kernel"
    with contextlib.suppress(OSError):
        # Whatever else has the name may be endless, or block its reader.
        stored = path.read_bytes() if 0 < path.stat().st_size <= _LARGEST_KERNEL else b""
        if stored[:_DIGEST_BYTES] == _digest(key, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    binary = compile_source(source)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _make_room(path.parent, len(binary))
        write_atomically(path, [_digest(key, binary), binary])
    return binary


def _digest(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()


def _make_room(folder: Path, nbytes: int) -> None:
    _until_trim[folder] = _until_trim.get(folder, 0) - nbytes
    if _until_trim[folder] < 0:
        _until_trim[folder] = _MOST_BYTES // 16
        _trim(folder)


def _trim(folder: Path) -> None:
    """Removes the oldest kernels beyond the bound, and what killed writers left behind."""
    total = 0
    for status, path in _newest_first(folder, f"{'[0-9a-f]' * 64}.kernel"):
        total += status.st_size
        if total > _MOST_BYTES:
            _remove(path)
    for status, path in _newest_first(folder, f".{'[0-9a-f]' * 16}.partial"):
        if status.st_mtime < time.time() - _ABANDONED_SECONDS:
            _remove(path)


def _newest_first(folder: Path, pattern: str) -> list[tuple[os.stat_result, Path]]:
    entries = []
    for path in folder.glob(pattern):
        with contextlib.suppress(OSError):  # Another process may be trimming too.
            entries.append((path.lstat(), path))
    return sorted(entries, key=lambda entry: -entry[0].st_mtime)


def _remove(path: Path) -> None:
    with contextlib.suppress(OSError):
        path.unlink()
