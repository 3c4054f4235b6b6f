"""The subcommands."""

from typing import Annotated

import typer

import pullback as pb
from pullback.cli import aligning, transforms

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False)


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


for command in (
    aligning.align,
    aligning.stabilise,
    aligning.template,
    transforms.apply,
    transforms.convert,
    transforms.jacobian,
):
    app.command()(command)


@app.command()
def devices() -> None:
    """List the devices here, and say why any kind is missing."""
    for info in pb.device_info():
        if info.problem is None:
            typer.echo(f"{info.name}\n  back end: {info.backend}\n  name:     {info.model}")
            typer.echo(f"  dtypes:   {', '.join(map(str, info.dtypes))}")
        else:
            typer.echo(f"{info.name}\n  missing:  {info.problem}")
