"""Every error that pullback raises. Each also derives from the built-in that one would catch."""

import sys
from collections.abc import Iterator
from typing import Any

_FUNCTION_MODULES = ("pullback.functional.", "pullback.torch.functions")
_OPERATORS = {"getitem": "indexing", "setitem": "indexing"}


class PullbackError(Exception):
    """The base of all of pullback's errors.

    If a message opens with the name of an op or a function that a public function has used, the
    name of that one takes its place. So the work of naming the user's call waits for an error.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        if len(args) == 1 and isinstance(args[0], str):
            args = (_renamed(args[0]),)
        super().__init__(*args, **kwargs)


def _renamed(message: str) -> str:
    label, colon, rest = message.partition(": ")
    if not (colon and label.isidentifier() and (calls := list(_public_calls()))):
        return message
    package = vars(sys.modules["pullback"])
    home = getattr(package.get(label) or vars(package["ir"]).get(label), "__module__", "")
    is_inner = label in calls or home.startswith(("pullback.functional.", "pullback.ops."))
    return f"{calls[-1]}: {rest}" if is_inner else message


def _public_calls() -> Iterator[str]:
    """The public functions and methods that are running, from here out to the user's code."""
    frame: Any = sys._getframe()
    while frame and (module := frame.f_globals.get("__name__", "")).startswith("pullback."):
        if module.startswith(_FUNCTION_MODULES):
            name, package = frame.f_code.co_name, vars(sys.modules["pullback"])
            if name in package or name in vars(package["Tensor"]) or name in _OPERATORS:
                yield _OPERATORS.get(name, name)
        frame = frame.f_back


class ShapeError(PullbackError, ValueError):
    """Shapes or memory layouts do not fit an op's rule."""


class DTypeError(PullbackError, TypeError):
    """A dtype, or the Python type of an argument, is not one that the op takes."""


class OptionError(PullbackError, ValueError):
    """An option has a value that the op does not take."""


class IndexingError(PullbackError, IndexError, ValueError):
    """An index or a dimension is out of range, or of a kind that is not supported."""


class DomainError(PullbackError, ValueError, RuntimeError):
    """A tensor holds a value for which the op is not defined."""


class ZeroDivisorError(DomainError, ZeroDivisionError):
    """An integer is divided by 0."""


class DeviceError(PullbackError, RuntimeError):
    """A device is unavailable, differs between inputs or reported a failure."""


class OutOfMemoryError(PullbackError, MemoryError):
    """A device could not supply the memory that was asked for."""


class AutodiffError(PullbackError, RuntimeError):
    """A derivative or a trace cannot be taken as asked."""


class ExchangeError(PullbackError, BufferError):
    """Memory cannot be shared through DLPack as asked."""


class FormatError(PullbackError, ValueError):
    """A file is damaged, of another kind or from a newer version."""


class FileError(PullbackError, OSError):
    """A file could not be read or written."""


class MissingExtraError(PullbackError, ImportError):
    """An optional dependency is not installed."""

    @classmethod
    def of(cls, extra: str, purpose: str, cause: ImportError) -> "MissingExtraError":
        """The error for `purpose` lacking `extra`, with the command that installs it."""
        return cls(
            f"{purpose} needs the extra 'pullback[{extra}]' ({cause}). "
            f"In a clone of pullback, run: pip install '.[{extra}]'"
        )


class UnsupportedError(PullbackError, AttributeError):
    """PyTorch has this name and pullback does not."""
