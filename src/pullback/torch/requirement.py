"""Importing this checks for a PyTorch that has all that the bridge uses."""

from pullback.errors import MissingExtraError

_OLDEST = "2.11"
_NEEDS = f"pullback.torch needs PyTorch {_OLDEST} or newer"

try:
    import torch
except ImportError as error:
    raise MissingExtraError(f"{_NEEDS} ({error}). Run: pip install torch") from None

if torch.__version__ < _OLDEST:  # PyTorch's version compares as a version, not as text.
    raise MissingExtraError(f"{_NEEDS}; got {torch.__version__}")
