"""What can be wrong with the images, the options or the folder that a user gives."""

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numpy.typing import ArrayLike, NDArray

import pullback as pb


class InputError(pb.PullbackError, ValueError):
    """An image, a field or an option cannot be used."""


class FileError(pb.PullbackError, OSError):
    """The system would not read or write a file."""


def as_path(path: str | os.PathLike[str]) -> Path:
    if not isinstance(path, str | os.PathLike) or "\0" in str(path):
        raise InputError(f"a path must be text or a Path, with no null character; got {path!r}")
    return Path(path)


def as_array(data: ArrayLike, name: str) -> NDArray[np.generic]:
    if isinstance(data, str | os.PathLike):
        raise InputError(
            f"{name} must be an array; got the path {str(data)!r}. "
            "Load the file first, or use the `pullback` command"
        )
    try:
        return np.asarray(data)
    except (ValueError, TypeError, RuntimeError) as error:
        raise InputError(f"{name} cannot be made an array: {error}") from None


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in whatever goes wrong: a damaged one can make a decoder raise anything."""
    try:
        yield
    except (pb.PullbackError, ImportError, MemoryError):
        raise
    except Exception as error:
        if isinstance(error, OSError) and error.strerror:
            is_other = error.filename and Path(error.filename).name != path.name  # As in a pair.
            other = f" ({error.filename})" if is_other else ""
            raise FileError(f"cannot read {path}: {error.strerror}{other}") from None
        # ITK's messages begin with the place in its own source.
        cause = re.sub(r".*\.[ch]xx:\d+: (\S*\s?ERROR: )?", "", " ".join(str(error).split()))
        if type(error) is RuntimeError:
            cause = f"it is damaged, cut short, or of a kind that its library cannot read ({cause})"
        elif type(error) is not ValueError:
            cause = f"it is damaged or cut short ({cause or repr(error)})"
        raise InputError(f"cannot read {path}: {cause}") from None
