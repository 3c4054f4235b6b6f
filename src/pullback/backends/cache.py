"""Compiled kernels on disk. The cache is only ever a shortcut: any fault in it means compiling."""

import contextlib
import functools
import hashlib
import os
from collections.abc import Callable
from pathlib import Path

from pullback.files import write_atomically

LOADED_KERNELS = 4096
"""How many kernels are kept in memory, besides those that live plans hold."""
_MOST_BYTES = 512 << 20
_DIGEST_BYTES = 32


def cache_folder() -> Path:
    import platformdirs

    return Path(os.environ.get("PULLBACK_CACHE_DIR") or platformdirs.user_cache_dir("pullback"))


def compile_cached(source: str, compiler: str, compile_source: Callable[[str], bytes]) -> bytes:
    """`compile_source(source)`, from disk if it is there.

    `compiler` must name all else that the result depends on: version, options and instruction set.
    """
    key = hashlib.sha256(f"{compiler}\n{source}".encode()).hexdigest()
    path = cache_folder() / f"{key}.kernel"
    with contextlib.suppress(OSError):
        stored = path.read_bytes()
        if stored[:_DIGEST_BYTES] == _digest(key, stored[_DIGEST_BYTES:]):
            return stored[_DIGEST_BYTES:]
    binary = compile_source(source)
    with contextlib.suppress(OSError):
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        _trim_once(path.parent)
        write_atomically(path, [_digest(key, binary), binary])
    return binary


def _digest(key: str, binary: bytes) -> bytes:
    return hashlib.sha256(key.encode() + binary).digest()


@functools.cache
def _trim_once(folder: Path) -> None:
    """Removes the oldest kernels of a cache that has outgrown its bound."""
    entries = [(path.stat(), path) for path in folder.glob("*.kernel")]
    total = 0
    for status, path in sorted(entries, key=lambda entry: -entry[0].st_mtime):
        total += status.st_size
        if total > _MOST_BYTES:
            path.unlink(missing_ok=True)
