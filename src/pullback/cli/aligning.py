"""The commands that find transforms."""

import collections
import dataclasses
import functools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated, Any, Literal

import typer

from pullback.align.errors import InputError
from pullback.align.images import example_pair
from pullback.align.io import formats, results
from pullback.align.io.formats import MEGAPIXELS, Reading, Series
from pullback.align.io.initial import read_initial
from pullback.align.jobs import cohort, stabilising, workers
from pullback.align.jobs.pair import Settings, align_pair
from pullback.align.jobs.series import align_series
from pullback.align.jobs.template import ROUNDS, build_template
from pullback.align.options import MOST_SMOOTHNESS, MetricName, Model, Options
from pullback.align.registration import starting_from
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
    Model,
    typer.Option(
        metavar="NAME", help="translation, rigid, affine, fold-free, or dense (may fold)."
    ),
]
Metric = Annotated[
    MetricName,
    typer.Option(
        metavar="NAME",
        help="auto, correlation (local), squares, information (mutual) or self-similarity.",
    ),
]
Smoothness = Annotated[
    float | None,
    typer.Option(
        min=0,
        max=MOST_SMOOTHNESS,
        metavar="X",
        help="Higher makes the field stiffer.",
        show_default="from 1 to 64, as the pair needs",
    ),
]
Steps = Annotated[int, typer.Option(min=1, metavar="N", help="The most at a level of the pyramid.")]
InitialOption = Annotated[
    str | None,
    typer.Option(
        metavar="FILE",
        help="Start, with no search, from a matrix, an ITK transform, a result or `identity`.",
    ),
]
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


def _starting(initial: str, options: Options, fixed: Path | None, how: Reading) -> Options:
    image = example_pair()[0] if fixed is None else formats.open_series(fixed, how).outline
    start = initial if initial == "identity" else read_initial(Path(initial), image)
    return starting_from(start, options, image.rank)


def align(
    out: Folder,
    fixed: Annotated[Path | None, typer.Argument(help="The image or volume that stays.")] = None,
    moving: Annotated[
        list[Path] | None, typer.Argument(help="The image, series or cohort to warp onto it.")
    ] = None,
    example: Annotated[bool, typer.Option("--example", help="Use a stereo pair.")] = False,
    model: ModelOption = Options.model,
    metric: Metric = Options.metric,
    smoothness: Smoothness = Options.smoothness,
    steps: Steps = Options.steps,
    initial: InitialOption = None,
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
    fixed_how = dataclasses.replace(how, axes=fixed_axes or axes, is_hint=not fixed_axes)
    options = Options(model, metric, smoothness, steps)
    if initial is not None:
        options = _starting(initial, options, fixed, fixed_how)
    settings = Settings(
        options, device, how, channel, fixed_mask, moving_mask, _exports(export), report, force
    )
    if fixed is None or not moving:
        settings = dataclasses.replace(settings, device=started(device, threads))
        _align_one(functools.partial(align_pair, *example_pair()), out, settings)
    elif len(moving) == 1:
        _align_file(formats.open_series(fixed, fixed_how), moving[0], out, settings, threads)
    else:
        _align_cohort(cohort.reference(fixed, fixed_how), moving, out, settings, threads)


def _align_cohort(
    fixed: cohort.Reference, paths: list[Path], out: Path, settings: Settings, threads: int | None
) -> None:
    with workers.shared(settings.device, threads) as spread:
        if spread is None:
            return
        settings = dataclasses.replace(settings, device=started(settings.device, threads))
        with progress_bar(f"Aligning {len(paths)} images") as progress:
            rows = cohort.align_cohort(fixed, paths, out, settings, spread, progress, warn)
        _report_cohort(rows, out)


def _align_file(
    fixed: Series, path: Path, out: Path, settings: Settings, threads: int | None
) -> None:
    with ThreadPoolExecutor() as others:  # A GPU takes as long to start as the files to read.
        starting, reading = (
            others.submit(started, settings.device, threads),
            others.submit(fixed.image),
        )
        moving = formats.open_series(path, settings.beside(fixed.outline))
        if moving.count == 1:
            image = moving.image()
            job = functools.partial(align_pair, reading.result(), image)
        else:
            job = functools.partial(align_series, reading.result(), moving)
    _align_one(job, out, dataclasses.replace(settings, device=starting.result()))


def _align_one(job: Callable[..., dict[str, Any]], out: Path, settings: Settings) -> None:
    with progress_bar(f"Aligning on {settings.device}") as progress:
        summary = job(out, settings, progress)
    if "frames" in summary:
        say(
            f"Aligned {summary['frames']} frames in {summary['seconds']:.1f} s, to a mean "
            f"similarity of {summary['similarity_after']:.3f}."
        )
    else:
        say(
            f"Similarity went from {summary['similarity_before']:.3f} to "
            f"{summary['similarity_after']:.3f} in {summary['seconds']:.1f} s, with "
            f"{summary['folded_share']:.2%} of pixels folded."
        )
    say(f"Wrote {', '.join(summary['files'])} to {out}")
    for warning in summary["warnings"]:
        warn(warning)


def _report_cohort(rows: list[cohort.Row], out: Path) -> None:
    counts = collections.Counter(row["status"] for row in rows)
    listed = ", ".join(f"{count} {status}" for status, count in counts.items())
    say(f"Of {len(rows)} images: {listed}.\nWrote {out / cohort.TABLE}")
    if counts["failed"]:
        raise InputError(
            f"{counts['failed']} of {len(rows)} failed; the same command tries them again"
        )


def stabilise(
    movie: Annotated[Path, typer.Argument(help="A time-lapse, a movie or an fMRI run.")],
    out: Folder,
    model: ModelOption = "rigid",
    reference: Annotated[
        int | None,
        typer.Option(
            min=0, metavar="N", help="Align to this frame, from 0.", show_default="a mean of frames"
        ),
    ] = None,
    channel: Channel = None,
    mask: Mask = None,
    interpolation: Annotated[
        Literal["linear", "cubic"], typer.Option(metavar="NAME", help="linear, or cubic.")
    ] = "linear",
    metric: Metric = Options.metric,
    smoothness: Smoothness = Options.smoothness,
    steps: Steps = Options.steps,
    report: Report = True,
    axes: Axes = None,
    level: Level = 0,
    part: Part = None,
    max_megapixels: Limit = MEGAPIXELS,
    device: Device = "cpu",
    threads: Threads = None,
    force: Force = False,
) -> None:
    """Correct the motion of each frame of MOVIE, and write a table and a plot of it."""
    how = Reading(max_megapixels, axes, level=level, part=part, is_series=True)
    settings = Settings(
        Options(model, metric, smoothness, steps),
        started(device, threads),
        how,
        channel,
        fixed_mask=mask,
        report=report,
        force=force,
        interpolation=interpolation,
    )
    job = functools.partial(stabilising.stabilise, formats.open_series(movie, how), reference)
    _align_one(job, out, settings)


def template(
    images: Annotated[list[Path], typer.Argument(help="The first gives the template its grid.")],
    out: Folder,
    rounds: Annotated[
        int, typer.Option(min=1, metavar="N", help="Of aligning and averaging.")
    ] = ROUNDS,
    model: ModelOption = Options.model,
    metric: Metric = Options.metric,
    smoothness: Smoothness = Options.smoothness,
    steps: Steps = Options.steps,
    channel: Channel = None,
    export: Export = None,
    report: Report = True,
    axes: Axes = None,
    level: Level = 0,
    part: Part = None,
    max_megapixels: Limit = MEGAPIXELS,
    device: Device = "cpu",
    threads: Threads = None,
    force: Force = False,
) -> None:
    """Build the mean of IMAGES, in their mean shape, and align each onto it."""
    if len(images) < 2:
        raise typer.BadParameter("give at least two images")
    how = Reading(max_megapixels, axes, level=level, part=part)
    options, exports = Options(model, metric, smoothness, steps), _exports(export)
    with workers.shared(device, threads) as spread:
        if spread is None:
            return
        device = started(device, threads)
        settings = Settings(options, device, how, channel, None, None, exports, report, force)
        with progress_bar(f"Averaging {len(images)} images") as progress:
            file, rows = build_template(images, out, settings, rounds, spread, progress, warn)
        say(f"Wrote {file}")
        _report_cohort(rows, out)
