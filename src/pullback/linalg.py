"""Linear algebra for batches of small matrices, with the names of `torch.linalg`."""

from pullback.dtypes import DType
from pullback.functional import matrices, reduction
from pullback.functional.arguments import Ints, with_numpy_names
from pullback.functional.matrices import solve
from pullback.tensors.core import Tensor

__all__ = ["cross", "det", "inv", "matrix_exp", "solve", "vector_norm"]


def cross(input: Tensor, other: Tensor, *, dim: int = -1) -> Tensor:
    """The cross product along an axis of size 3. The others broadcast."""
    return matrices.cross(input, other, dim)


def det(A: Tensor) -> Tensor:  # noqa: N803
    """The determinant of each matrix in the last two axes."""
    return matrices.det(A)


def inv(A: Tensor) -> Tensor:  # noqa: N803
    """The inverse of each matrix in the last two axes. A singular one raises."""
    return matrices.inverse(A)


def matrix_exp(A: Tensor) -> Tensor:  # noqa: N803
    """The exponential of each matrix in the last two axes."""
    return matrices.matrix_exp(A)


@with_numpy_names
def vector_norm(
    x: Tensor,
    ord: float = 2,
    dim: Ints | None = None,
    keepdim: bool = False,
    *,
    dtype: DType | None = None,
) -> Tensor:
    """The norm of order `ord` over `dim`."""
    return reduction.norm(x, ord, dim, keepdim, dtype=dtype)
