"""Writing files so that none is replaced by mistake, or left half written."""

import contextlib
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

from pullback.align.errors import FileError, InputError


def _check_free(folder: Path, names: Iterable[str], *, force: bool) -> None:
    """Fails if files of these names must not, or cannot, be put in `folder`."""
    taken = [name for name in names if (folder / name).exists()]
    if folders := [name for name in taken if (folder / name).is_dir()]:
        raise IsADirectoryError(f"{folders[0]} is a folder")
    if taken and not force:
        raise InputError(f"{folder} already has {', '.join(taken)}; pass --force to replace")


def prepare_folder(folder: Path, names: Iterable[str], *, force: bool) -> None:
    """Makes the folder. It fails now, and not after the work, if the files could not go there."""
    with _writing(folder):
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        _check_free(folder, names, force=force)


@contextlib.contextmanager
def staged(folder: Path, *, force: bool) -> Iterator[Path]:
    """A hidden folder to write in. Its files move into `folder` only once all are complete."""
    with _writing(folder), tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as aside:
        yield Path(aside)
        files = sorted(Path(aside).iterdir())
        _check_free(folder, (file.name for file in files), force=force)
        for file in files:
            file.replace(folder / file.name)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        cause = "it is a file" if os.path.isfile(folder) else error.strerror or error
        raise FileError(f"cannot write to the folder {folder}: {cause}") from None
