"""The `pullback` command."""

import sys

import pullback as pb

_EXTRA_MODULES = ("PIL", "matplotlib", "rich", "skimage", "typer")


def main() -> None:
    try:
        from pullback.cli.commands import app

        app()
    except ModuleNotFoundError as error:
        if (error.name or "").split(".")[0] not in _EXTRA_MODULES:
            raise
        sys.exit(
            f"error: the command line needs the extra 'pullback[align]' ({error}). "
            "In a clone of pullback, run: pip install '.[align]'"
        )
    except pb.PullbackError as error:
        sys.exit(f"error: {error}")
