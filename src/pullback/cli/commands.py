"""The subcommands."""

import dataclasses
import os
import time
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

import pullback as pb
from pullback.align.field import load_field, warp_image
from pullback.align.images import Image, example_pair
from pullback.align.io import formats, staging
from pullback.align.options import MOST_SMOOTHNESS, MetricName, Model, Options
from pullback.align.registration import Pair

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)

Threads = Annotated[int | None, typer.Option(min=1, metavar="N", help="CPU threads.")]
Force = Annotated[bool, typer.Option("--force", help="Replace earlier results.")]
Limit = Annotated[float, typer.Option(min=0, metavar="N", help="Refuse any larger image.")]
Mask = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Pixels at which it is 0 are ignored.")
]


def _show_version(is_asked: bool) -> None:
    if is_asked:
        typer.echo(f"pullback {pb.__version__}")
        raise typer.Exit


@app.callback()
def pullback(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, help="Show the version and exit.")
    ] = False,
) -> None:
    """Fast, reproducible derivatives through images and volumes."""


@app.command()
def align(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the results.")],
    fixed: Annotated[Path | None, typer.Argument(help="The image or volume that stays.")] = None,
    moving: Annotated[Path | None, typer.Argument(help="The one to warp onto it.")] = None,
    example: Annotated[bool, typer.Option("--example", help="Use a stereo pair.")] = False,
    model: Annotated[
        Model, typer.Option(metavar="NAME", help="dense, fold-free, or affine alone.")
    ] = Options.model,
    metric: Annotated[
        MetricName,
        typer.Option(
            metavar="NAME", help="correlation (local), squares (mean) or information (mutual)."
        ),
    ] = Options.metric,
    smoothness: Annotated[
        float,
        typer.Option(
            min=0, max=MOST_SMOOTHNESS, metavar="X", help="Higher makes the field stiffer."
        ),
    ] = Options.smoothness,
    steps: Annotated[
        int, typer.Option(min=1, metavar="N", help="At each level of the pyramid.")
    ] = Options.steps,
    fixed_mask: Mask = None,
    moving_mask: Mask = None,
    device: Annotated[str, typer.Option(metavar="NAME", help="One of `pullback devices`.")] = "cpu",
    threads: Threads = None,
    max_megapixels: Limit = formats.MEGAPIXELS,
    force: Force = False,
) -> None:
    """Find the displacement that warps MOVING onto FIXED: PNG, JPEG, TIFF, NIfTI or .npy."""
    from pullback.align.io import results

    def read(path: Path | None, rank: int | None = None) -> Image | None:
        return None if path is None else formats.read_image(path, max_megapixels, rank)

    options = Options(model, metric, smoothness, steps)
    device = pb.zeros((), device=device).device  # A missing one fails before anything is read.
    _use_threads(threads)
    if example and fixed is None:
        first, second = example_pair()
    elif not example and fixed is not None and moving is not None:
        first, second = (formats.read_image(path, max_megapixels) for path in (fixed, moving))
    else:
        raise typer.BadParameter("give two images, FIXED and MOVING, or else --example")
    masks = read(fixed_mask, first.rank), read(moving_mask, second.rank)
    start = time.perf_counter()
    pair = Pair(first, second, *masks, device=device)
    names = results.result_names(pair)
    staging.prepare_folder(out, names, force=force)
    with Progress(console=Console(stderr=True)) as bar:
        task = bar.add_task(f"Aligning on {device}", total=None)
        result, warped = pair.align(
            options, lambda done, total: bar.update(task, completed=done, total=total)
        )
    seconds = time.perf_counter() - start
    facts = {**dataclasses.asdict(options), "device": device, "seconds": round(seconds, 3)}
    results.write_results(out, pair, result, warped, facts, force=force)
    typer.echo(
        f"Similarity went from {result.similarity_before:.3f} to {result.similarity_after:.3f} "
        f"in {seconds:.1f} s, with {result.folded_share:.2%} of pixels folded.\n"
        f"Wrote {', '.join(names)} to {typer.format_filename(out)}"
    )
    for warning in result.warnings:
        typer.echo(f"warning: {warning}", err=True)


@app.command()
def apply(
    field: Annotated[Path, typer.Argument(help="The field.npz that align wrote, or its folder.")],
    image: Annotated[Path, typer.Argument(help="An image that lies as the moving one did.")],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The file to write, in the format that its name says.",
            show_default="IMAGE_warped, beside the field",
        ),
    ] = None,
    labels: Annotated[bool, typer.Option("--labels", help="Never blend values.")] = False,
    threads: Threads = None,
    max_megapixels: Limit = formats.MEGAPIXELS,
    force: Force = False,
) -> None:
    """Warp another image or a label map with a field that align found."""
    _use_threads(threads)
    found = load_field(field)
    source = formats.read_image(image, max_megapixels, rank=len(found.moving_shape))
    if out is None or os.path.isdir(out):  # Unlike Path's, it does not raise if it may not look.
        folder = out or (field if os.path.isdir(field) else field.parent)
        stem = Path(image.stem).stem if image.suffix.lower() == ".gz" else image.stem
        out = folder / f"{stem}_warped{formats.SUFFIXES[source.format][0]}"
    formats.check_fits(source, out)
    warped = warp_image(found, source, labels=labels)
    staging.prepare_folder(out.parent, [out.name], force=force)
    with staging.staged(out.parent, force=force) as aside:
        formats.write_image(warped, aside / out.name)
    typer.echo(f"Wrote {typer.format_filename(out)}")
    if source.pixels.any() and not warped.pixels.any():
        name = typer.format_filename(image)
        typer.echo(
            f"warning: the result is blank: does {name} lie as the moving image did?", err=True
        )


def _use_threads(count: int | None) -> None:
    if count is not None:
        pb.set_num_threads(count)


@app.command()
def devices() -> None:
    """List the devices here, and say why any kind is missing."""
    for info in pb.device_info():
        if info.problem is None:
            typer.echo(f"{info.name}\n  back end: {info.backend}\n  name:     {info.model}")
            typer.echo(f"  dtypes:   {', '.join(map(str, info.dtypes))}")
        else:
            typer.echo(f"{info.name}\n  missing:  {info.problem}")
