"""Aligning one image onto another."""

import dataclasses
import functools
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from pullback.align.errors import InputError
from pullback.align.field import warp_image
from pullback.align.images import Image
from pullback.align.io import formats, results
from pullback.align.io.formats import Reading
from pullback.align.io.staging import SUMMARY, prepare_folder
from pullback.align.options import Options
from pullback.align.registration import Alignment, Pair
from pullback.align.resampling import Interpolation
from pullback.align.solver.transforms import TRANSFORMS

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Settings:
    """All that a command line says about how to align. It can be sent to another machine."""

    options: Options
    device: str = "cpu"
    reading: Reading = dataclasses.field(default_factory=Reading)
    channel: str | None = None
    fixed_mask: Path | None = None
    moving_mask: Path | None = None
    exports: frozenset[str] | None = None
    """Keys of `results.EXPORTS`. None leaves the choice to the images."""
    report: bool = True
    force: bool = False
    interpolation: Interpolation = "linear"

    def beside(self, fixed: Image) -> Reading:
        """How to read a moving image."""
        return dataclasses.replace(self.reading, rank=3 if fixed.rank == 3 else None)

    def mask(self, path: Path | None, image: Image) -> Image | None:
        how = dataclasses.replace(self.reading, axes=None, rank=image.rank, is_series=False)
        return None if path is None else formats.read_image(path, how)

    def masks(self, fixed: Image, moving: Image) -> tuple[Image | None, Image | None]:
        return self.mask(self.fixed_mask, fixed), self.mask(self.moving_mask, moving)

    def check_channel(self, *images: Image) -> None:
        """One of a pair may be grey, but not both."""
        counts = {image.without_palette().colours.shape[-1] for image in images}
        if self.channel not in (None, "0") and counts == {1}:
            raise InputError(f"{images[-1].name} has one channel, but --channel is {self.channel}")

    @property
    def has_field(self) -> bool:
        return TRANSFORMS[self.options.model].has_field

    def inputs(self, *images: Image) -> list[Path | None]:
        return [self.fixed_mask, self.moving_mask, *(Path(image.name) for image in images)]

    def facts(self) -> dict[str, Any]:
        """For a summary."""
        masks = {"fixed_mask": self.fixed_mask, "moving_mask": self.moving_mask}
        return {
            **{role: path and str(path) for role, path in masks.items()},
            **self.options.facts(),
            "channel": self.channel,
            "device": self.device,
        }


def placed_together(fixed: Image, moving: Image) -> tuple[Image, Image]:
    """A scan that gives only its spacing is taken to be stored the way round that the other is."""
    if fixed.rank != moving.rank:
        raise InputError(
            f"{fixed.name} is {fixed.description}, but {moving.name} is {moving.description}; both "
            "must be 2-D, or both 3-D, and --axes says if an axis is time or channels"
        )
    if fixed.header and moving.header and fixed.is_placed != moving.is_placed:
        return (fixed, moving.beside(fixed)) if fixed.is_placed else (fixed.beside(moving), moving)
    return fixed, moving


def paired(
    fixed: Image, moving: Image, masks: tuple[Image | None, Image | None], settings: Settings
) -> Pair:
    """The channels to align by, where they lie."""
    settings.check_channel(fixed, moving)
    fixed, moving = (image.channel(settings.channel) for image in placed_together(fixed, moving))
    return Pair(fixed, moving, *masks, device=settings.device)


def aligned(
    pair: Pair, moving: Image, settings: Settings, progress: Progress | None = None
) -> tuple[Alignment, Image]:
    """The result, and the moving image with all its channels warped."""
    result, warped = pair.align(settings.options, progress)
    if settings.channel is not None:
        warped = warp_image(result.field, moving, device=settings.device)
    return result, warped


def verdict_of(result: Alignment) -> dict[str, Any]:
    names = "similarity_before", "similarity_after", "folded_share", "warnings"
    return {name: getattr(result, name) for name in names}


def _exports(fixed: Image, moving: Image, settings: Settings) -> frozenset[str]:
    if settings.exports is not None:
        return settings.exports
    if not (fixed.header or moving.header):
        return frozenset({"npy"})
    return frozenset({"npy", "itk", *["itk-affine"] * (not settings.has_field)})


def align_pair(
    fixed: Image,
    moving: Image,
    out: Path,
    settings: Settings,
    progress: Progress | None = None,
    **more_facts: object,
) -> dict[str, Any]:
    """Writes all the results, or none. It gives their summary."""
    masks = settings.masks(fixed, moving)
    start = time.perf_counter()
    pair = paired(fixed, moving, masks, settings)
    fields = results.field_names(_exports(fixed, moving, settings))
    names = [results.image_name("warped", moving), *fields, SUMMARY]
    names += [results.REPORT] * settings.report
    inputs = settings.inputs(fixed, moving)
    prepare_folder(out, names, force=settings.force, inputs=inputs)
    result, warped = aligned(pair, moving, settings, progress)
    summary = {
        "fixed": fixed.name,
        "moving": moving.name,
        **settings.facts(),
        "seconds": round(time.perf_counter() - start, 3),
        "metric": result.metric,
        "contrast": result.contrast,
        "smoothness": result.smoothness,
        **verdict_of(result),
        "matrix": result.matrix.tolist(),
        "world_unit": "pixel" if result.field.fixed_affine is None else "mm",
        "fixed_axes": fixed.axes,
        "moving_axes": moving.axes,
        "warped": names[0],
        "files": names,
        **more_facts,
    }
    field_writer = functools.partial(results.write_field_as, result.field, settings.device)
    writers: dict[str, results.Writer] = {
        names[0]: functools.partial(formats.write_image, warped),
        **dict.fromkeys(fields, field_writer),
        SUMMARY: functools.partial(results.write_summary, summary),
    }
    if settings.report:
        writers[results.REPORT] = functools.partial(_draw_report, pair, result)
    with results.replacing(out, inputs, force=settings.force) as aside:
        results.write_together(writers, aside)
    return summary


def _draw_report(pair: Pair, result: Alignment, path: Path) -> None:
    from pullback.align.io import report

    report.draw_report(pair, result, path)
