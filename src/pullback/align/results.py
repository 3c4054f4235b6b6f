"""The folder of results."""

import json
import tempfile
from collections.abc import Mapping
from pathlib import Path

from pullback.align.errors import InputError
from pullback.align.images import encode_array, encode_image
from pullback.align.registration import Alignment, Image
from pullback.align.report import draw_report

_NAMES = ("warped.png", "warped.npy", "displacement.npy", "summary.json", "report.png")


def prepare_folder(folder: Path, *, force: bool) -> None:
    """Fails now, and not after the work, if results cannot or must not be written to `folder`."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from None
    existing = [name for name in _NAMES if (folder / name).exists()]
    if existing and not force:
        raise InputError(
            f"{folder} already has {', '.join(existing)}; pass --force to replace them"
        )


def write_results(
    folder: Path, fixed: Image, moving: Image, result: Alignment, facts: Mapping[str, object]
) -> list[str]:
    """Writes all files aside, moves them in, and returns their names. `facts` join the summary."""
    suffix, warped = encode_image(result.warped)
    summary = {
        **facts,
        "warped": f"warped{suffix}",
        "similarity_before": result.similarity_before,
        "similarity_after": result.similarity_after,
        "folded_share": result.folded_share,
    }
    title = f"{_shown(facts['moving'])} onto {_shown(facts['fixed'])}"
    files = {
        f"warped{suffix}": warped,
        "displacement.npy": encode_array(result.displacement),
        "summary.json": json.dumps(summary, indent=2).encode() + b"\n",
        "report.png": draw_report(fixed, moving, result, title),
    }
    try:
        with tempfile.TemporaryDirectory(dir=folder, prefix=".partial-") as aside:
            for name, contents in files.items():
                (Path(aside) / name).write_bytes(contents)
            for name in files:
                (Path(aside) / name).replace(folder / name)
    except OSError as error:
        raise InputError(f"cannot write to the folder {folder}: {error.strerror}") from None
    return list(files)


def _shown(path: object) -> str:
    """A file's name, without the bytes that are not text."""
    return Path(str(path)).name.encode(errors="replace").decode()
