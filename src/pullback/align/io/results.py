"""The folder of results."""

import contextlib
import json
from collections.abc import Mapping
from pathlib import Path

import numpy as np

import pullback as pb
from pullback.align.field import CONVENTIONS, FILE_NAME, write_field
from pullback.align.images import Image
from pullback.align.io.formats import SUFFIXES, nifti, write_image
from pullback.align.io.report import draw_report
from pullback.align.io.staging import staged
from pullback.align.registration import Alignment, Pair

ITK_FIELD, SUMMARY = "field_itk.nii", "summary.json"
SUMMARY_FORMAT = "pullback summary"
SUMMARY_VERSION = 1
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
    outdated = _earlier_results(folder, pair) - set(names)
    with staged(folder, force=force) as aside:
        write_image(warped, aside / names[0])
        write_field(result.field, aside / FILE_NAME)
        if ITK_FIELD in names:
            nifti.write_itk_field(result.field, warped, aside / ITK_FIELD)
        np.save(aside / "displacement.npy", result.displacement)
        (aside / SUMMARY).write_text(json.dumps(_summary(pair, result, facts), indent=2) + "\n")
        draw_report(pair, result, aside / "report.png")
    for name in outdated:
        with contextlib.suppress(OSError):
            (folder / name).unlink()


def _summary(pair: Pair, result: Alignment, facts: Mapping[str, object]) -> dict[str, object]:
    names = result_names(pair)
    return {
        "format": SUMMARY_FORMAT,
        "version": SUMMARY_VERSION,
        "pullback_version": pb.__version__,
        **pair.names,
        **facts,
        "similarity_before": result.similarity_before,
        "similarity_after": result.similarity_after,
        "folded_share": result.folded_share,
        "warnings": result.warnings,
        "matrix": result.matrix.tolist(),
        "world_unit": "pixel" if result.field.fixed_affine is None else "mm",
        "conventions": f"{CONVENTIONS} The matrix maps the fixed world to the moving one.",
        "warped": names[0],
        "files": names,
    }


def _earlier_results(folder: Path, pair: Pair) -> set[str]:
    """What an earlier run wrote here and a later one may not, unless this run has just read it."""
    try:
        listed = set(json.loads((folder / SUMMARY).read_bytes())["files"])
    except (OSError, ValueError, KeyError, TypeError):
        return set()
    inputs = {Path(name).resolve() for name in pair.names.values() if name}
    return {
        name
        for name in listed & {*_WARPED.values(), ITK_FIELD}
        if (folder / name).resolve() not in inputs
    }
