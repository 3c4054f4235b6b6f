"""Writing files so that none is replaced by mistake, or left half written."""

import contextlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from pullback.align.errors import FileError, InputError
from pullback.files import put_in_place

SUMMARY = "summary.json"
"""It is the last to appear, so a folder that has it is complete."""


def is_same(path: Path, other: Path | None) -> bool:
    return bool(other and os.path.exists(path) and os.path.exists(other) and path.samefile(other))


def _check_free(folder: Path, names: Iterable[str], *, force: bool) -> None:
    """Fails if files of these names must not, or cannot, be put in `folder`."""
    taken = [name for name in names if (folder / name).exists()]
    if folders := [name for name in taken if (folder / name).is_dir()]:
        raise IsADirectoryError(f"{folders[0]} is a folder")
    if taken and not force:
        raise InputError(f"{folder} already has {', '.join(taken)}; pass --force to replace")


def prepare_folder(
    folder: Path, names: Sequence[str], *, force: bool, inputs: Iterable[Path | None] = ()
) -> None:
    """Makes the folder. It fails now, and not after the work, if the files could not go there."""
    with _writing(folder):
        for name, source in itertools.product(names, inputs):
            if is_same(folder / name, source):
                raise InputError(
                    f"{folder / name} is an input, and would be replaced; choose another --out"
                )
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
        _check_free(folder, names, force=force)


@contextlib.contextmanager
def staged(folder: Path, *, force: bool) -> Iterator[Path]:
    """A hidden folder to write in. Its files move into `folder` only once all are complete."""
    with _writing(folder), tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as aside:
        yield Path(aside)
        files = sorted(Path(aside).iterdir(), key=lambda file: (file.name == SUMMARY, file))
        _check_free(folder, (file.name for file in files), force=force)
        if files[-1].name == SUMMARY:
            (folder / SUMMARY).unlink(missing_ok=True)
        put_in_place({file: folder / file.name for file in files}, durable=True)


@contextlib.contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except FileError:  # Frames are read while others are written.
        raise
    except OSError as error:
        cause = "it is a file" if os.path.isfile(folder) else error.strerror or error
        raise FileError(f"cannot write to the folder {folder}: {cause}") from None
