"""Layers, with PyTorch's names, arguments, state and initialisation."""

from pullback.nn import utils
from pullback.nn.containers import ModuleDict, ModuleList, ParameterDict, ParameterList, Sequential
from pullback.nn.module import Module, Parameter

__all__ = [
    "Module", "ModuleDict", "ModuleList", "Parameter", "ParameterDict", "ParameterList",
    "Sequential", "utils",
]  # fmt: skip
