"""Keeping Dynamo, the first stage of `torch.compile`, out of the bridge's Python."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch

_F = TypeVar("_F", bound=Callable[..., Any])


def opaque(function: _F) -> _F:
    """Dynamo keeps a call whole, and the later stages of `torch.compile` find its operators."""
    torch.compiler.allow_in_graph(function)

    @functools.wraps(function)
    def outer(*arguments: Any, **keywords: Any) -> Any:  # Dynamo enters what it is to compile.
        return function(*arguments, **keywords)

    return cast(_F, outer)


def untraced(function: _F) -> _F:
    """Dynamo would otherwise trace it even when the dispatcher or a backward pass is the caller."""
    return cast(_F, torch.compiler.disable(function))
