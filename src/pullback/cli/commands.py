"""The subcommands."""

import time
from pathlib import Path
from typing import Annotated

import typer
from rich.console import Console
from rich.progress import Progress

import pullback as pb

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


@app.callback()
def pullback() -> None:
    """Fast, reproducible derivatives through images and volumes."""


@app.command()
def align(
    out: Annotated[Path, typer.Option(metavar="DIR", help="The folder for the results.")],
    fixed: Annotated[Path | None, typer.Argument(help="The image that stays.")] = None,
    moving: Annotated[Path | None, typer.Argument(help="The image to warp onto it.")] = None,
    example: Annotated[bool, typer.Option("--example", help="Use a stereo pair.")] = False,
    device: Annotated[str, typer.Option(help="One of `pullback devices`.")] = "cpu",
    threads: Annotated[int | None, typer.Option(min=1, help="CPU threads.")] = None,
    force: Annotated[bool, typer.Option("--force", help="Replace earlier results.")] = False,
) -> None:
    """Find the displacement that warps MOVING onto FIXED."""
    from pullback.align import images, registration, results

    if example and fixed is None:
        pair, names = images.example_pair(), ("motorcycle_left", "motorcycle_right")
    elif not example and fixed is not None and moving is not None:
        pair, names = (
            (images.read_image(fixed), images.read_image(moving)),
            (str(fixed), str(moving)),
        )
    else:
        raise typer.BadParameter("give two images, FIXED and MOVING, or else --example")
    device = pb.zeros(
        (), device=device
    ).device  # A missing device fails before anything is written.
    if threads is not None:
        pb.set_num_threads(threads)
    results.prepare_folder(out, force=force)
    with Progress(console=Console(stderr=True)) as bar:
        task, start = bar.add_task(f"Aligning on {device}"), time.perf_counter()
        result = registration.align(
            *pair,
            device=device,
            progress=lambda done, total: bar.update(task, completed=done, total=total),
        )
        seconds = time.perf_counter() - start
    facts = {"fixed": names[0], "moving": names[1], "device": device, "seconds": round(seconds, 3)}
    written = results.write_results(out, *pair, result, facts)
    typer.echo(
        f"Similarity went from {result.similarity_before:.3f} to {result.similarity_after:.3f} "
        f"in {seconds:.1f} s, with {result.folded_share:.2%} of pixels folded.\n"
        f"Wrote {', '.join(written)} to {typer.format_filename(out)}"
    )


@app.command()
def devices() -> None:
    """List the devices here, and say why any kind is missing."""
    for info in pb.device_info():
        if info.problem is None:
            typer.echo(f"{info.name}\n  back end: {info.backend}\n  name:     {info.model}")
            typer.echo(f"  dtypes:   {', '.join(map(str, info.dtypes))}")
        else:
            typer.echo(f"{info.name}\n  missing:  {info.problem}")
