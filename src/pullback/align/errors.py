"""What can be wrong with the images, the options or the folder that a user gives."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

import pullback as pb


class InputError(pb.PullbackError, ValueError):
    """An image cannot be read or aligned, or the results cannot be written."""


@contextlib.contextmanager
def reading(path: Path) -> Iterator[None]:
    """Names the file in whatever goes wrong: a damaged one can make a decoder raise anything."""
    try:
        yield
    except (pb.PullbackError, ImportError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split()) or repr(error)
        if isinstance(error, OSError) and error.strerror:
            cause = error.strerror
        elif type(error) is not ValueError:
            cause = f"it is damaged or cut short ({cause})"
        raise InputError(f"cannot read {path}: {cause}") from None
