"""Turning integer labels into vectors."""

from pullback.autodiff import dispatch
from pullback.dtypes import bool_, int64
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional.arguments import read_int
from pullback.functional.checking import apply_checked
from pullback.functional.creation import arange
from pullback.functional.gathering import read_at
from pullback.functional.logic import where
from pullback.ops.checks import CheckClass, Checked
from pullback.ops.logic import Equal
from pullback.tensors.core import Tensor

__all__ = ["embedding", "one_hot"]


def read_padding_index(name: str, padding_idx: int, count: int) -> int:
    if not -count <= (index := read_int(name, "padding_idx", padding_idx)) < count:
        raise OptionError(f"{name}: padding_idx must be one of the {count} rows; got {index}")
    return index % count


def embedding(input: Tensor, weight: Tensor, padding_idx: int | None = None) -> Tensor:
    """The row of `weight` for each index in `input`. The row `padding_idx` gets no gradient."""
    dispatch.check_tensor("embedding", input, weight)
    if weight.ndim != 2:
        raise ShapeError(f"embedding: the weight must have 2 axes; got shape {weight.shape}")
    indices = input.reshape(input.numel())
    rows = read_at("embedding", weight, 0, indices)
    if padding_idx is not None:
        is_padding = indices == read_padding_index("embedding", padding_idx, len(weight))
        rows = where(is_padding.unsqueeze(1), rows.detach(), rows)
    return rows.reshape(*input.shape, weight.shape[1])


def one_hot(tensor: Tensor, num_classes: int = -1) -> Tensor:
    """int64 with a new last axis that is 1 at each label.

    Without `num_classes` it reads the largest label on the host, which `jit` does not allow.
    """
    dispatch.check_tensor("one_hot", tensor)
    if tensor.dtype.is_floating_point or tensor.dtype is bool_:
        raise DTypeError(f"one_hot: takes integers; got {tensor.dtype}")
    if (count := read_int("one_hot", "num_classes", num_classes)) == -1:
        count = int(tensor.max()) + 1
    if count < 1:
        raise OptionError(f"one_hot: there must be at least one class; got {count}")
    classes = arange(count, device=tensor.device)
    is_hot = apply_checked(Checked(CheckClass(count), Equal()), tensor.unsqueeze(-1), classes)
    return is_hot.to(int64)
