"""A short way past the patch for PyTorch's dense convolution layers, of which a model has hundreds.

A kernel in Python costs 20 µs even to decline a call. So the layers get a stand-in for their
`torch.nn.functional`, which goes straight to the operator beneath the one that is patched.
"""

import functools
import types
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.compiler import is_compiling
from torch.overrides import has_torch_function_variadic

from pullback.torch import private
from pullback.torch.routes import screen_conv

Decline = Callable[[str, str], None]
"""Counts a call, by its function and its reason."""


@functools.cache
def stand_in(decline: Decline) -> types.ModuleType:
    """For the global `F` of `torch.nn.modules.conv`."""
    module = types.ModuleType(F.__name__)
    vars(module)["__getattr__"] = lambda name: getattr(F, name)
    vars(module).update({f"conv{rank}d": _convolution(rank, decline) for rank in (1, 2, 3)})
    return module


def _convolution(rank: int, decline: Decline) -> Callable[..., Any]:
    name, zeros = f"conv{rank}d", (0,) * rank
    builtin = getattr(torch, name)

    def convolve(input: Any, weight: Any, bias: Any, stride: Any, padding: Any, *rest: Any) -> Any:
        is_plain = not (is_compiling() or has_torch_function_variadic(input, weight, bias))
        if (
            is_plain
            and getattr(F, name) is builtin
            and type(input) is Tensor
            and type(padding) is tuple
            and input.ndim == rank + 2
            and input.is_floating_point()
            and (reason := screen_conv(input, weight))
        ):
            decline(name, reason)
            return torch.convolution(
                input, weight, bias, stride, padding, rest[0], False, zeros, rest[1]
            )
        return getattr(F, name)(input, weight, bias, stride, padding, *rest)

    private.register_script_builtin(convolve, f"aten::{name}")
    return convolve
