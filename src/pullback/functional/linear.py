"""Placeholder."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pullback.tensors.core import Tensor


def matmul(input: Tensor, other: Tensor) -> Tensor:
    raise NotImplementedError
