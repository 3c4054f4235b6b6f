"""The folder of results."""

import contextlib
import functools
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

import pullback as pb
from pullback.align.field import CONVENTIONS, FILE_NAME, Field
from pullback.align.images import Image
from pullback.align.io.formats import SUFFIXES
from pullback.align.io.staging import SUMMARY, is_same, staged
from pullback.align.io.transforms import write_transform
from pullback.files import sync

SUMMARY_FORMAT = "pullback summary"
SUMMARY_VERSION = 1
REPORT, EARLIER = "report.png", "earlier"
EXPORTS = {
    "itk": "field_itk.nii",
    "itk-inverse": "inverse_itk.nii",
    "itk-affine": "affine_itk.tfm",
    "npy": "displacement.npy",
}
"""The other forms in which a field can be written."""

Writer = Callable[[Path], object]


def image_name(stem: str, image: Image) -> str:
    return f"{stem}{SUFFIXES[image.format][0]}"


def field_names(exports: Collection[str]) -> list[str]:
    return [FILE_NAME, *(name for kind, name in EXPORTS.items() if kind in exports)]


def write_field_as(field: Field, device: str, path: Path) -> None:
    """One of the `field_names`."""
    if path.name == EXPORTS["npy"]:
        np.save(path, field.displacement)
    else:
        is_inverse = path.name == EXPORTS["itk-inverse"]
        write_transform(field.inverse(device=device) if is_inverse else field, path, device)


def write_summary(facts: Mapping[str, object], path: Path) -> None:
    summary = {
        "format": SUMMARY_FORMAT,
        "version": SUMMARY_VERSION,
        "pullback_version": pb.__version__,
        **facts,
        "conventions": f"{CONVENTIONS} The matrix maps the fixed world to the moving one.",
    }
    path.write_text(json.dumps(summary, indent=2) + "\n")


def read_summary(folder: Path) -> dict[str, Any]:
    """It is empty if there is none of ours."""
    try:
        summary = json.loads((folder / SUMMARY).read_bytes())
        return dict(summary) if summary["format"] == SUMMARY_FORMAT else {}
    except (OSError, ValueError, KeyError, TypeError):
        return {}


def write_together(writers: Mapping[str, Writer], aside: Path) -> None:
    """Each file on a thread of its own, and the last on this one.

    Compressing, writing and waiting for the disk all let other threads run.
    """

    def write(name: str) -> None:
        writers[name](aside / name)
        sync(aside / name)

    *others, last = writers
    with ThreadPoolExecutor(len(writers)) as threads:
        done = threads.map(write, others)
        write(last)
        list(done)


@contextlib.contextmanager
def replacing(folder: Path, inputs: Iterable[Path | None], *, force: bool) -> Iterator[Path]:
    """`staged`, after which nothing that belongs to an earlier field stays beside the new one.

    Our own files go. Those that `apply` made from it are the user's work, and move to a subfolder.
    """
    listed, inputs = read_summary(folder).get("files", []), list(inputs)
    ours = [path for path in folder.iterdir() if path.name in listed]
    oldest = min((path.stat().st_mtime_ns for path in ours), default=None)
    applied = [x for x in folder.glob("*_warped.*") if oldest and x.stat().st_mtime_ns >= oldest]
    with staged(folder, force=force) as aside:
        yield aside
        fresh = {path.name for path in aside.iterdir()}
    for path in ours + applied:
        if path.name not in fresh and not any(map(functools.partial(is_same, path), inputs)):
            with contextlib.suppress(OSError):
                if path in ours:
                    path.unlink()
                else:
                    (folder / EARLIER).mkdir(exist_ok=True)
                    path.replace(folder / EARLIER / path.name)
