"""Every error that pullback raises. Each also derives from the built-in that one would catch."""


class PullbackError(Exception):
    """The base of all of pullback's errors."""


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
