"""The commands that find transforms."""

import dataclasses
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

import typer

from pullback.align.images import Image, example_pair
from pullback.align.io import formats, results
from pullback.align.io.formats import MEGAPIXELS, Reading
from pullback.align.jobs.pair import Settings, align_pair
from pullback.align.options import MOST_SMOOTHNESS, MetricName, Model, Options
from pullback.cli.options import (
    Axes,
    Channel,
    Device,
    Folder,
    Force,
    Level,
    Limit,
    Mask,
    Part,
    Threads,
    progress_bar,
    say,
    started,
    warn,
)

ModelOption = Annotated[
    Model, typer.Option(metavar="NAME", help="dense, fold-free, or affine alone.")
]
Metric = Annotated[
    MetricName,
    typer.Option(
        metavar="NAME", help="correlation (local), squares (mean) or information (mutual)."
    ),
]
Smoothness = Annotated[
    float,
    typer.Option(min=0, max=MOST_SMOOTHNESS, metavar="X", help="Higher makes the field stiffer."),
]
Steps = Annotated[int, typer.Option(min=1, metavar="N", help="At each level of the pyramid.")]
Export = Annotated[
    str | None,
    typer.Option(
        metavar="LIST",
        help=f"The forms to write beside field.npz: none, or some of {','.join(results.EXPORTS)}.",
    ),
]
Report = Annotated[bool, typer.Option(help="Draw report.png.")]


def _exports(text: str | None) -> frozenset[str] | None:
    kinds = None if text is None else frozenset(map(str.strip, text.split(","))) - {"none"}
    if kinds and not kinds <= set(results.EXPORTS):
        raise typer.BadParameter(f"--export takes none, or some of {','.join(results.EXPORTS)}")
    return kinds


def align(
    out: Folder,
    fixed: Annotated[Path | None, typer.Argument(help="The image or volume that stays.")] = None,
    moving: Annotated[Path | None, typer.Argument(help="The one to warp onto it.")] = None,
    example: Annotated[bool, typer.Option("--example", help="Use a stereo pair.")] = False,
    model: ModelOption = Options.model,
    metric: Metric = Options.metric,
    smoothness: Smoothness = Options.smoothness,
    steps: Steps = Options.steps,
    channel: Channel = None,
    fixed_mask: Mask = None,
    moving_mask: Mask = None,
    export: Export = None,
    report: Report = True,
    axes: Axes = None,
    fixed_axes: Axes = None,
    level: Level = 0,
    part: Part = None,
    max_megapixels: Limit = MEGAPIXELS,
    device: Device = "cpu",
    threads: Threads = None,
    force: Force = False,
) -> None:
    """Find the displacement that warps MOVING onto FIXED."""
    if example == (fixed is not None) or not (example or moving):
        raise typer.BadParameter("give two images, FIXED and MOVING, or else --example")
    how = Reading(max_megapixels, axes, level=level, part=part)
    options = Options(model, metric, smoothness, steps)
    settings = Settings(
        options, device, how, channel, fixed_mask, moving_mask, _exports(export), report, force
    )
    with ThreadPoolExecutor() as others:  # A GPU takes as long to start as the files to read.
        starting = others.submit(started, device, threads)
        if fixed is None or moving is None:
            first, second = example_pair()
        else:
            fixed_how = dataclasses.replace(how, axes=fixed_axes or axes, is_hint=not fixed_axes)
            reference = formats.open_series(fixed, fixed_how)
            reading = others.submit(reference.image)
            second = formats.read_image(moving, settings.beside(reference.outline))
            first = reading.result()
        settings = dataclasses.replace(settings, device=starting.result())
    _align_pair(first, second, out, settings)


def _align_pair(fixed: Image, moving: Image, out: Path, settings: Settings) -> None:
    with progress_bar(f"Aligning on {settings.device}") as progress:
        summary = align_pair(fixed, moving, out, settings, progress)
    say(
        f"Similarity went from {summary['similarity_before']:.3f} to "
        f"{summary['similarity_after']:.3f} in {summary['seconds']:.1f} s, with "
        f"{summary['folded_share']:.2%} of pixels folded.\n"
        f"Wrote {', '.join(summary['files'])} to {out}"
    )
    for warning in summary["warnings"]:
        warn(warning)
