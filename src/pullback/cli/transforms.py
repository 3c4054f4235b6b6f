"""The commands that use a transform."""

from pathlib import Path
from typing import Annotated

import typer

from pullback.align.io import points
from pullback.align.io.formats import MEGAPIXELS, Reading
from pullback.align.jobs import applying
from pullback.align.jobs.applying import Chain
from pullback.align.resampling import Interpolation
from pullback.cli.options import (
    Axes,
    Device,
    Force,
    Level,
    Limit,
    Part,
    Threads,
    progress_bar,
    say,
    started,
    warn,
)

Transform = Annotated[
    Path, typer.Argument(help="A folder of results, its field.npz, or an ITK transform or field.")
]
Then = Annotated[
    list[Path] | None,
    typer.Option(metavar="FIELD", help="Warp on with this one, in one resampling. It may repeat."),
]
Inverse = Annotated[bool, typer.Option("--inverse", help="Go from fixed to moving.")]
Grid = Annotated[
    Path | None, typer.Option(metavar="GRID", help="The image to lay an ITK transform on.")
]


def apply(
    field: Transform,
    image: Annotated[
        Path, typer.Argument(help="An image, series or CSV of points that lies as the moving one.")
    ],
    out: Annotated[
        Path | None,
        typer.Option(
            metavar="FILE",
            help="The file to write, in the format that its name says.",
            show_default="IMAGE_warped, beside the field",
        ),
    ] = None,
    inverse: Inverse = False,
    then: Then = None,
    like: Annotated[
        Path | None, typer.Option(metavar="GRID", help="Put the result on this image's pixels.")
    ] = None,
    labels: Annotated[bool, typer.Option("--labels", help="Never blend values.")] = False,
    interpolation: Annotated[
        Interpolation | None,
        typer.Option(
            metavar="NAME", help="linear, cubic or labels.", show_default="linear, but for labels"
        ),
    ] = None,
    fill: Annotated[
        float | None,
        typer.Option(
            metavar="VALUE", help="Where the image does not reach.", show_default="its background"
        ),
    ] = None,
    coordinates: Annotated[
        points.Coordinates | None,
        typer.Option(
            metavar="NAME",
            help="Of points: world (RAS mm, or pixels if there is none), lps, microns, pixels or "
            "indices.",
            show_default="world",
        ),
    ] = None,
    axes: Axes = None,
    level: Level = 0,
    part: Part = None,
    max_megapixels: Limit = MEGAPIXELS,
    device: Device = "cpu",
    threads: Threads = None,
    force: Force = False,
) -> None:
    """Warp another image, a series, a label map or points with a transform."""
    if labels and interpolation not in (None, "labels"):
        raise typer.BadParameter(f"--labels never blends, so it cannot be {interpolation}")
    how = Reading(max_megapixels, axes, level=level, part=part)
    chain = Chain([field, *(then or ())], inverse, like, how, started(device, threads), force)
    if image.suffix.lower() in points.SUFFIXES:
        written = applying.apply_to_points(chain, image, out, coordinates, warn)
        start, end = ("fixed", "moving") if inverse else ("moving", "fixed")
        say(f"Wrote {written}, with the points taken from the {start} image to the {end} one")
        return
    way = "labels" if labels else interpolation
    with progress_bar("Warping") as progress:
        written = applying.apply_to_image(chain, image, out, way, fill, warn, progress)
    say(f"Wrote {written}")


def convert(
    field: Transform,
    out: Annotated[
        Path,
        typer.Option(
            metavar="FILE",
            help="Our .npz; ITK's field as .nii.gz, .nrrd or .mha; or its matrix as .tfm or .mat.",
        ),
    ],
    inverse: Inverse = False,
    then: Then = None,
    like: Grid = None,
    device: Device = "cpu",
    threads: Threads = None,
    force: Force = False,
) -> None:
    """Write a transform in another format, inverted or composed with others."""
    paths = [field, *(then or ())]
    applying.convert(
        Chain(paths, inverse, like, Reading(), started(device, threads), force), out, warn
    )
    say(f"Wrote {out}")


def jacobian(
    field: Transform,
    out: Annotated[Path, typer.Option(metavar="FILE", help="The image to write.")],
    log: Annotated[bool, typer.Option("--log", help="Write its logarithm.")] = False,
    inverse: Inverse = False,
    then: Then = None,
    like: Grid = None,
    device: Device = "cpu",
    threads: Threads = None,
    force: Force = False,
) -> None:
    """Map how many times larger the moving image is than the fixed one, at each pixel."""
    chain = Chain([field, *(then or ())], inverse, like, Reading(), started(device, threads), force)
    least, most = applying.write_jacobian(chain, out, warn, is_log=log)
    say(f"The determinant runs from {least:.3g} to {most:.3g}.\nWrote {out}")
