"""The hash of our own source, as it was when pullback was imported."""

import functools
import hashlib
import os
from collections.abc import Iterator

_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_SUFFIXES = (".py", ".ll", ".wgsl")

_File = tuple[str, int, int]
"""Its path, its size and its time of change."""


def is_source_unchanged() -> bool:
    """If not, modules of two versions may be loaded, and no hash names what is running."""
    return _files() == _IMPORTED


@functools.cache
def source_hash() -> str | None:
    """None if the files have changed, or cannot be read, as in a frozen application."""
    digest = hashlib.sha256()
    try:
        for path, size, _ in _IMPORTED:
            with open(path, "rb", buffering=0) as file:
                digest.update(os.fsencode(f"{path.removeprefix(_PACKAGE)} {size} "))
                digest.update(file.read(size))
    except OSError:
        return None
    has_source = any(path == __file__ for path, *_ in _IMPORTED)
    return digest.hexdigest() if has_source and is_source_unchanged() else None


def _files() -> list[_File]:
    try:
        return sorted(_walk(_PACKAGE))
    except OSError:
        return []


def _walk(folder: str) -> Iterator[_File]:
    with os.scandir(folder) as entries:
        for entry in entries:
            if entry.name.startswith((".", "__pycache__")):  # Such as an editor's lock.
                continue
            if entry.name.endswith(_SUFFIXES):
                status = entry.stat()
                yield entry.path, status.st_size, status.st_mtime_ns
            elif entry.is_dir():
                yield from _walk(entry.path)


_IMPORTED = _files()
