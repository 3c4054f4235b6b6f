"""The folder of results."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

from pullback.align.field import FILE_NAME
from pullback.align.formats import SUFFIXES, nifti, write_image
from pullback.align.images import Image
from pullback.align.registration import Alignment, Pair
from pullback.align.report import draw_report
from pullback.align.staging import staged

ITK_FIELD, SUMMARY = "field_itk.nii", "summary.json"
_WARPED = {format: f"warped{suffixes[0]}" for format, suffixes in SUFFIXES.items()}


def result_names(pair: Pair) -> list[str]:
    itk = [ITK_FIELD] if "nifti" in (pair.fixed.format, pair.moving.format) else []
    return [_WARPED[pair.moving.format], FILE_NAME, *itk, "displacement.npy", SUMMARY, "report.png"]


def write_results(
    folder: Path,
    pair: Pair,
    result: Alignment,
    warped: Image,
    facts: Mapping[str, object],
    *,
    force: bool,
) -> None:
    """Writes all the files, or none. `facts` join the summary."""
    names = result_names(pair)
    summary = {
        "fixed": pair.fixed.name,
        "moving": pair.moving.name,
        **facts,
        "similarity_before": result.similarity_before,
        "similarity_after": result.similarity_after,
        "folded_share": result.folded_share,
        "warnings": result.warnings,
        "matrix": result.matrix.tolist(),
        "warped": names[0],
        "files": names,
    }
    outdated = _earlier_results(folder, pair) - set(names)
    with staged(folder, force=force) as aside:
        write_image(warped, aside / names[0])
        result.field.save(aside / FILE_NAME)
        if ITK_FIELD in names:
            nifti.write_itk_field(result.field, warped, aside / ITK_FIELD)
        np.save(aside / "displacement.npy", result.displacement)
        (aside / SUMMARY).write_text(json.dumps(summary, indent=2) + "\n")
        draw_report(pair, result, aside / "report.png")
    for name in outdated:
        with contextlib.suppress(OSError):
            (folder / name).unlink()


def _earlier_results(folder: Path, pair: Pair) -> set[str]:
    """What an earlier run wrote here and a later one may not, unless this run has just read it."""
    try:
        listed = set(json.loads((folder / SUMMARY).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return set()
    inputs = {Path(name).resolve() for name in pair.names}
    return {
        name
        for name in listed & {*_WARPED.values(), ITK_FIELD}
        if (folder / name).resolve() not in inputs
    }
