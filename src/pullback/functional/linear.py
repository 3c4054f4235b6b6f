"""Matrix products."""

from __future__ import annotations

from pullback.autodiff import dispatch
from pullback.dtypes import bfloat16, float16, float32
from pullback.errors import ShapeError
from pullback.functional.autocast import lowered
from pullback.ops.arithmetic import Add
from pullback.ops.matmul import BiasedMatmul, Matmul, MixedMatmul
from pullback.ops.movement import Permute
from pullback.tensors.core import Tensor

__all__ = ["bmm", "dot", "linear", "matmul", "mm", "outer"]

_MATMUL, _TRANSPOSE, _ADD = Matmul(), Permute((1, 0)), Add()


def matmul(input: Tensor, other: Tensor) -> Tensor:
    """The matrix product over the last two axes, broadcast over the others; also `input @ other`.

    A 1-D `input` is a row and a 1-D `other` a column. Both must have the same float dtype.
    """
    return dispatch.apply_all(_MATMUL, lowered(input, other))[0]


def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
    """`input @ weight.T + bias`, for a weight of shape (out features, in features) or a vector."""
    dispatch.check_tensor("linear", input, weight)
    if weight.ndim not in (1, 2) or input.shape[-1:] != weight.shape[-1:]:
        raise ShapeError(
            "linear: the weight must have 1 or 2 axes, the last as long as the input's; "
            f"got an input of shape {input.shape} and a weight of shape {weight.shape}"
        )
    input, weight, bias = lowered(input, weight, bias)
    columns = dispatch.apply(_TRANSPOSE, weight) if weight.ndim == 2 else weight
    if bias is None:
        return matmul(input, columns)
    dispatch.check_tensor("linear", bias)
    if input.dtype in (float16, bfloat16) and input.dtype is weight.dtype is bias.dtype:
        return _rounded_once(input, columns, bias)
    return dispatch.apply(_ADD, matmul(input, columns), bias)


def _rounded_once(input: Tensor, columns: Tensor, bias: Tensor) -> Tensor:
    """In a half type the product alone could overflow, or lose what the bias leaves of it."""
    if columns.ndim == 2 and bias.shape == columns.shape[1:]:
        return dispatch.apply(BiasedMatmul(), input, columns, bias)
    product = dispatch.apply(MixedMatmul(input.dtype, float32), input, columns)
    return dispatch.apply(_ADD, product, bias).to(input.dtype)


def _check_ranks(where: str, rank: int, a: Tensor, b: Tensor) -> None:
    dispatch.check_tensor(where, a, b)
    if not a.ndim == b.ndim == rank or a.shape[:-2] != b.shape[:-2]:
        raise ShapeError(
            f"{where}: takes two {rank}-D tensors, and does not broadcast; "
            f"got shapes {a.shape} and {b.shape}"
        )


def dot(input: Tensor, tensor: Tensor) -> Tensor:
    """`matmul` of two vectors."""
    _check_ranks("dot", 1, input, tensor)
    return matmul(input, tensor)


def mm(input: Tensor, mat2: Tensor) -> Tensor:
    """`matmul` of two matrices."""
    _check_ranks("mm", 2, input, mat2)
    return matmul(input, mat2)


def bmm(input: Tensor, mat2: Tensor) -> Tensor:
    """`matmul` of two equally long batches of matrices."""
    _check_ranks("bmm", 3, input, mat2)
    return matmul(input, mat2)


def outer(input: Tensor, vec2: Tensor) -> Tensor:
    """out[i, j] = input[i] · vec2[j]."""
    _check_ranks("outer", 1, input, vec2)
    return input.unsqueeze(1) * vec2
