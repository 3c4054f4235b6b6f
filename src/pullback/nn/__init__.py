"""Layers, with PyTorch's names, arguments, state and initialisation."""
# ruff: noqa: F403 - Each module's `__all__` lists its public layers.

import typing as _typing

from pullback.nn import init as init
from pullback.nn import utils as utils
from pullback.nn.containers import *
from pullback.nn.convolution import *
from pullback.nn.linear import *
from pullback.nn.module import *
from pullback.nn.normalization import *
from pullback.nn.stateless import *
from pullback.tensors import advice as _advice

if not _typing.TYPE_CHECKING:  # Type checkers follow the imports, and cannot compute a list.
    __all__ = sorted(["init", "utils", *(name for name in dir() if name[0].isupper())])

    def __getattr__(name):
        raise _advice.missing("pullback.nn", name, _advice.NN)
