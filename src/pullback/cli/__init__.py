"""The `pullback` command."""

import logging
import signal
import sys

import pullback as pb

_EXTRA_MODULES = ("PIL", "imagecodecs", "matplotlib", "nibabel", "rich", "SimpleITK", "skimage",
                  "tifffile", "typer")  # fmt: skip


def main() -> None:
    # As an exception, a request to stop lets unfinished files be cleared away.
    earlier = signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    logging.getLogger("tifffile").disabled = True  # We say what is wrong with a file, once.
    try:
        from pullback.cli.commands import app

        app()
    except ModuleNotFoundError as error:
        if error.name == "mpi4py":
            sys.exit("error: under mpiexec, the command line needs the extra 'pullback[mpi]'")
        if (error.name or "").split(".")[0] not in _EXTRA_MODULES:
            raise
        sys.exit(
            f"error: the command line needs the extra 'pullback[align]' ({error}). "
            "In a clone of pullback, run: pip install '.[align]'"
        )
    except pb.PullbackError as error:
        sys.exit(f"error: {error}")
    except MemoryError:
        sys.exit("error: the images need more memory than there is; shrink or crop them")
    finally:
        signal.signal(signal.SIGTERM, earlier)
