"""The options that commands share, and how they speak to the user."""

import contextlib
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated

import typer

import pullback as pb

_INPUT, _RUNNING = "Reading files", "Running"
_SECONDS_A_LINE = 10


def _file_option(help: str, metavar: str = "N") -> typer.models.OptionInfo:
    limits = {"min": 0} if metavar == "N" else {}
    return typer.Option(metavar=metavar, help=help, rich_help_panel=_INPUT, **limits)  # type: ignore


Axes = Annotated[
    str | None,
    _file_option("The file's axes in order, from TZYXCS, if it lacks or mistakes them.", "LETTERS"),
]
Level = Annotated[int, _file_option("The level of a pyramidal TIFF, from the finest.")]
Part = Annotated[int | None, _file_option("One of several positions or DICOM series, from 0.")]
Limit = Annotated[float, _file_option("Refuse any larger image or frame.")]
Channel = Annotated[
    str | None,
    typer.Option(metavar="N|NAME", help="Align by this channel, from 0. The others follow."),
]
Mask = Annotated[
    Path | None, typer.Option(metavar="FILE", help="Pixels at which it is 0 are ignored.")
]
Folder = Annotated[Path, typer.Option(metavar="DIR", help="The folder for the results.")]
Device = Annotated[
    str, typer.Option(metavar="NAME", help="One of `pullback devices`.", rich_help_panel=_RUNNING)
]
Threads = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="CPU threads.", rich_help_panel=_RUNNING)
]
Force = Annotated[
    bool, typer.Option("--force", help="Replace earlier results.", rich_help_panel=_RUNNING)
]


def started(device: str, threads: int | None) -> str:
    """The device's full name. A missing one fails here."""
    if threads is not None:
        pb.set_num_threads(threads)
    return pb.zeros((), device=device).device


def say(text: str) -> None:
    typer.echo(typer.format_filename(text))


def warn(text: str) -> None:
    typer.echo(typer.format_filename(f"warning: {text}"), err=True)


@contextlib.contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None]]:
    """A function of (done, total). In a log, which cannot show a bar, a long run prints lines."""
    from rich.console import Console
    from rich.progress import Progress

    console = Console(stderr=True)
    with Progress(console=console, transient=True, disable=not console.is_terminal) as bar:
        task, shown = bar.add_task(title, total=None), bar.get_time()

        def update(done: int, total: int) -> None:
            nonlocal shown
            bar.update(task, completed=done, total=total)
            if not console.is_terminal and bar.get_time() > shown + _SECONDS_A_LINE:
                shown = bar.get_time()
                typer.echo(f"{title}: {done / total:.0%}", err=True)

        yield update
