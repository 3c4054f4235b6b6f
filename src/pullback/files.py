"""Reading and writing files, so that none is ever left half written and each failure is clear."""

import contextlib
import os
import stat
from collections.abc import Iterable, Iterator, Mapping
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
            _keep_mode(partial, path)
            file.writelines(chunks)
        put_in_place({partial: path}, durable=durable)
    finally:
        with contextlib.suppress(OSError):  # Which would hide why the writing failed.
            partial.unlink()


def put_in_place(paths: Mapping[Path, Path], *, durable: bool) -> None:
    """Renames finished files, in order. If `durable`, all are on the disk before the first is."""
    for partial, path in paths.items():
        if durable:
            sync(partial)
        _keep_mode(partial, path)
    for partial, path in paths.items():
        os.replace(partial, path)


def sync(path: Path) -> None:
    """Waits until the file is on the disk. Windows needs it open for writing."""
    with path.open("r+b" if os.name == "nt" else "rb") as file:
        os.fsync(file.fileno())


def _keep_mode(partial: Path, path: Path) -> None:
    with contextlib.suppress(OSError):  # A private file that is replaced stays private.
        partial.chmod(stat.S_IMODE(path.stat().st_mode))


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
