"""Aligning each frame of a series. Frames are read, moved and written in turn."""

import functools
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from pullback.align.errors import InputError
from pullback.align.field import Warp, between, from_matrix, made_ready, sides_of
from pullback.align.geometry import Array, Matrix
from pullback.align.images import Image
from pullback.align.io import formats, motions, results, traces
from pullback.align.io.formats import Series
from pullback.align.io.staging import SUMMARY, prepare_folder
from pullback.align.jobs.pair import Progress, Settings, align_pair, paired, placed_together
from pullback.align.tracking import BLANK

TABLE, PLOT = "motion.csv", "motion.png"


@dataclass(frozen=True)
class Corrected:
    """One frame, and what was found for it."""

    image: Image
    matrix: Matrix
    """From the fixed image's world to the frame's."""
    displacement: Array | None
    """If the matrix is not all."""
    similarity: float
    warning: str = ""


def result_names(stem: str, series: Series, settings: Settings) -> list[str]:
    image = results.image_name(stem, series.outline)
    return [image, motions.FILE_NAME, TABLE, SUMMARY, *[PLOT] * settings.report]


def align_series(
    fixed: Image,
    series: Series,
    out: Path,
    settings: Settings,
    progress: Progress | None = None,
    **more_facts: object,
) -> dict[str, Any]:
    """Each frame is a pair of its own with `fixed`. It gives the summary."""
    names, inputs = result_names("warped", series, settings), settings.inputs(fixed, series.outline)
    prepare_folder(out, names, force=settings.force, inputs=inputs)
    frames = each_aligned(fixed, series.frames(), settings)
    facts = {"fixed": fixed.name, **more_facts}
    with results.replacing(out, inputs, force=settings.force) as aside:
        return write_corrected(fixed, series, frames, aside, names, settings, progress, facts)


def is_blank(image: Image) -> bool:
    """As when a shutter is closed, or a frame was dropped."""
    values = image.colours[np.isfinite(image.colours)]
    return not values.size or values.min() == values.max()


def each_aligned(fixed: Image, frames: Iterator[Image], settings: Settings) -> Iterator[Corrected]:
    field = fill = masks = None
    matrix = np.eye(fixed.rank + 1)
    for frame in frames:
        if masks is None:
            masks = settings.masks(fixed, frame)
            sides = placed_together(fixed, frame)
            still = between(*sides, np.broadcast_to(np.float32(0), (fixed.rank, *fixed.shape)))
            grids = [side.grid() for side in sides_of(still)]
            field = from_matrix(*sides, grids[0].onto(grids[1]), settings.device)
        frame, background = made_ready(frame, settings.interpolation, None)
        if is_blank(frame.channel(settings.channel)):
            similarity, warning = 0.0, BLANK
        else:
            result = paired(fixed, frame, masks, settings).align(settings.options)[0]
            field, matrix, fill = result.field, result.matrix, background if fill is None else fill
            similarity, warning = result.similarity_after, "; ".join(result.warnings)
        assert field is not None
        warp = Warp(field, frame, settings.device)
        warped = warp(frame, settings.interpolation, background if fill is None else fill)
        displacement = field.displacement if settings.has_field else None
        yield Corrected(warped, matrix, displacement, similarity, warning)


def write_corrected(
    fixed: Image,
    series: Series,
    frames: Iterator[Corrected],
    aside: Path,
    names: list[str],
    settings: Settings,
    progress: Progress | None,
    facts: dict[str, object],
) -> dict[str, Any]:
    """The series, its fields, the table and plot of its motion, and the summary."""
    start, sides = time.perf_counter(), placed_together(fixed, series.outline)
    grids = sides[0].grid(sides[1].affine), sides[1].grid(sides[0].affine)
    trace = traces.Trace(*grids, is_in_mm=sides[0].header is not None)

    def images(fields: motions.FieldsWriter) -> Iterator[Image]:
        for number, frame in enumerate(frames, 1):
            motion = frame.displacement
            fields.add(grids[0].onto(grids[1], frame.matrix) if motion is None else motion)
            trace.add(frame.matrix, frame.similarity, frame.warning)
            yield frame.image
            if progress is not None:
                progress(number, series.count)

    with motions.writing_fields(aside / motions.FILE_NAME, *sides) as fields:
        formats.write_series(images(fields), series.count, aside / names[0])
    if set(trace.warnings) == {BLANK}:
        raise InputError(f"every frame of {series.name} is constant, so there is nothing to align")
    doubted = [number for number, text in enumerate(trace.warnings) if text]
    warning = f"{len(doubted)} of {series.count} frames are in doubt, and {TABLE} says why"
    summary = {
        **facts,
        "moving": series.name,
        **settings.facts(),
        "frames": series.count,
        "seconds": round(time.perf_counter() - start, 3),
        "similarity_after": float(np.mean(trace.similarities)),
        "warnings": [f"{warning}; the first is frame {doubted[0]}"] if doubted else [],
        "moving_axes": series.outline.axes,
        "warped": names[0],
        "files": names,
    }
    writers: dict[str, results.Writer] = {
        TABLE: functools.partial(trace.write_table, series.outline.interval),
        SUMMARY: functools.partial(results.write_summary, summary),
    }
    results.write_together(writers | ({PLOT: trace.draw} if settings.report else {}), aside)
    return summary


def align_file(
    fixed: Image,
    path: Path,
    out: Path,
    settings: Settings,
    progress: Progress | None = None,
    **more_facts: object,
) -> dict[str, Any]:
    """An image or a series, whichever the file holds."""
    series = formats.open_series(path, settings.beside(fixed))
    if series.count > 1:
        return align_series(fixed, series, out, settings, progress, **more_facts)
    return align_pair(fixed, series.image(), out, settings, progress, **more_facts)
