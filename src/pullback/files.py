"""Reading and writing files, so that none is ever left half written and each failure is clear."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import BinaryIO

from pullback.errors import DTypeError, FileError, FormatError, OutOfMemoryError

PathLike = str | os.PathLike[str]


def write_atomically(path: Path, chunks: Iterable[bytes], *, durable: bool = False) -> None:
    """Writes beside `path` and renames, so `path` holds either its old or its new contents.

    If `durable`, that holds through a power cut too, at the cost of waiting for the disk.
    """
    partial = path.parent / f".{os.urandom(8).hex()}.partial"
    try:
        with partial.open("xb") as file:
            with contextlib.suppress(OSError):  # A private file that is replaced stays private.
                partial.chmod(stat.S_IMODE(path.stat().st_mode))
            file.writelines(chunks)
            if durable:
                file.flush()
                os.fsync(file.fileno())
        os.replace(partial, path)
    finally:
        with contextlib.suppress(OSError):  # Which would hide why the writing failed.
            partial.unlink()


def save_file(path: PathLike, chunks: Iterable[bytes], action: str) -> None:
    """Writes a user's file durably, through any link. `action` completes "cannot ..."."""
    with _explained(path, action):
        write_atomically(Path(os.path.realpath(path)), chunks, durable=True)


@contextlib.contextmanager
def reading(path: PathLike, action: str) -> Iterator[tuple[BinaryIO, int]]:
    """A user's file, and its size. Errors in the block come out naming `action` and the path."""
    with _explained(path, action), open(path, "rb") as file:
        size = file.seek(0, os.SEEK_END)
        file.seek(0)
        try:
            yield file, size
        except FormatError as error:
            raise FormatError(f"cannot {action} {path}: {error}") from None
        except OutOfMemoryError:
            raise
        except MemoryError:
            message = f"cannot {action} {path}: there is no memory for its {size:,} bytes"
            raise OutOfMemoryError(message) from None


@contextlib.contextmanager
def _explained(path: PathLike, action: str) -> Iterator[None]:
    if not isinstance(path, str | os.PathLike):
        kind = type(path).__name__
        raise DTypeError(f"cannot {action}: the path must be text or a Path; got {kind}")
    if "\0" in str(path):
        raise FileError(f"cannot {action} {str(path)!r}: a path cannot hold a null character")
    try:
        yield
    except OSError as error:
        raise FileError(
            error.errno, f"cannot {action}: {error.strerror or error}", str(path)
        ) from None
