"""Linear algebra for batches of small matrices; see also `pb.linalg`."""

from __future__ import annotations

from pullback.autodiff import dispatch
from pullback.errors import ShapeError
from pullback.functional import creation
from pullback.functional.arguments import read_axis, read_flag
from pullback.functional.autocast import raised
from pullback.ops.elementwise import broadcast_shapes
from pullback.ops.linalg import Cross, Det, MatrixExp, Solve
from pullback.tensors.core import Tensor

__all__ = ["cross", "det", "inverse", "matrix_exp"]


def cross(input: Tensor, other: Tensor, dim: int | None = None) -> Tensor:
    """The cross product along an axis of size 3: by default the first. The others broadcast."""
    dispatch.check_tensor("cross", input, other)
    if dim is None:
        dim = input.shape.index(3) if 3 in input.shape else -1
    return dispatch.apply(Cross(read_axis("cross", dim, input.ndim, 0)), input, other)


def det(input: Tensor) -> Tensor:
    """The determinant of each matrix in the last two axes."""
    return dispatch.apply(Det(), raised(input))


def inverse(input: Tensor) -> Tensor:
    """The inverse of each matrix in the last two axes. A singular one raises."""
    dispatch.check_tensor("inverse", input)
    Det().check(a := raised(input))
    eye = creation.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    return dispatch.apply(Solve(), a, eye.expand(a.shape))


def matrix_exp(input: Tensor) -> Tensor:
    """The exponential of each matrix in the last two axes."""
    return dispatch.apply(MatrixExp(), raised(input))


def solve(A: Tensor, B: Tensor, *, left: bool = True) -> Tensor:  # noqa: N803 - as in PyTorch.
    """X with A @ X = B, or if not `left`, X @ A = B. B may hold vectors. A singular A raises."""
    dispatch.check_tensor("linalg.solve", A, B)
    is_left, a, b = read_flag("linalg.solve", "left", left), raised(A), raised(B)
    has_vectors = b.ndim == 1 or b.shape == a.shape[:-1]
    if min(a.ndim, b.ndim + has_vectors) < 2 or (has_vectors and not is_left):
        raise ShapeError(
            "linalg.solve: A must hold matrices, and so must B unless left is True; "
            f"got shapes {A.shape} and {B.shape}"
        )
    if has_vectors:
        return _solve(a, b.unsqueeze(-1)).squeeze(-1)
    return _solve(a, b) if is_left else _solve(a.mT, b.mT).mT


def _solve(a: Tensor, b: Tensor) -> Tensor:
    if a.ndim == 2 < b.ndim:  # One elimination serves the whole batch.
        columns = b.movedim(-2, 0)
        return _solve(a, columns.flatten(1)).reshape(columns.shape).movedim(0, -2)
    batch = broadcast_shapes(Solve(), [a.shape[:-2], b.shape[:-2]])
    return dispatch.apply(Solve(), *(x.expand((*batch, *x.shape[-2:])) for x in (a, b)))
