"""The cross product, and functions of the square matrices in the last two axes."""

from collections.abc import Iterable
from typing import ClassVar

from pullback.dtypes import int64
from pullback.graph import Op, TensorIr, TensorType, Typed
from pullback.ops.arithmetic import Sub
from pullback.ops.batching import (
    on_last_axes,
    on_later_axes,
)
from pullback.ops.logic import Equal, Where
from pullback.ops.matmul import Matmul, transposed
from pullback.ops.movement import Cat, Detach, Permute, Reshape, Slice, Split, check_axes
from pullback.ops.reduction import Max, Sum
from pullback.ops.rules import (
    Call,
    Composite,
    Differentiable,
    Emitter,
    MaybeTerms,
    Needs,
    Term,
    only,
    product_rule,
    total,
)
from pullback.ops.scans import CumulativeSum
from pullback.ops.unary import Abs

__all__ = ["Cofactors", "Cross", "Det", "MatrixExp", "Solve"]

SMALL = 4
"""Rows of a matrix that a kernel holds in registers."""


class Cross(Composite, frozen=True):
    """The cross product along `axis`. The inputs have one rank, and their other axes broadcast."""

    axis: int

    input_names = ("a", "b")

    batched = on_later_axes

    def infer(self, a: Typed, b: Typed) -> TensorType:
        check_axes(self, (self.axis,), a)
        self.require_shape(
            len(a.shape) == len(b.shape) and a.shape[self.axis] == b.shape[self.axis] == 3,
            f"takes tensors of one rank whose axis {self.axis} has size 3; "
            f"got shapes {a.shape} and {b.shape}",
        )
        return Sub().infer(a, b)[0]

    def decompose(self, e: Emitter, a: Term, b: Term) -> Term:
        u, v = (e.outputs(Split(self.axis, (1, 1, 1)), x) for x in (a, b))
        return e(Cat(self.axis), *(u[i - 2] * v[i - 1] - u[i - 1] * v[i - 2] for i in range(3)))

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        (a, b), grad = self._inputs(call), only(grads)
        return e(self, b, grad) if needs[0] else None, e(self, grad, a) if needs[1] else None

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return (product_rule(e, self, call.values["a"], call.values["b"], tangents),)


class _Square(Differentiable, frozen=True):
    input_names: ClassVar[tuple[str, ...]] = ("a",)

    batched = on_last_axes

    def check(self, a: Typed) -> None:
        self.require_shape(
            len(a.shape) > 1 and a.shape[-1] == a.shape[-2],
            f"takes square matrices; got shape {a.shape}",
        )
        self.require_float(a.dtype)

    def reads(self, needs: Needs) -> Iterable[str]:
        return ("a",)


def _matrix_axes(a: Term) -> tuple[int, int]:
    return len(a.shape) - 2, len(a.shape) - 1


class Solve(_Square, frozen=True):
    """The matrices x for which a @ x = b. Both have one batch. A singular `a` raises."""

    input_names = ("a", "b")

    def infer(self, a: Typed, b: Typed) -> TensorType:
        self.check(a)
        self.require_one_float(a, b)
        self.require_shape(
            a.shape[:-1] == b.shape[:-1],
            f"b must have the batch and the rows of a; got shapes {a.shape} and {b.shape}",
        )
        return TensorType(b.shape, b.dtype)

    def check_of(self, *inputs: TensorIr) -> tuple[Op, tuple[TensorIr, ...]]:
        return self, inputs

    def reads(self, needs: Needs) -> Iterable[str]:
        return ("a", "out") if needs[0] else ("a",)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        by_b = e(self, transposed(e, call.values["a"]), only(grads))
        return e(Matmul(), -by_b, transposed(e, call.values["out"])) if needs[0] else None, by_b

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        by_a, by_b = tangents
        moved = total([by_b, None if by_a is None else -e(Matmul(), by_a, call.values["out"])])
        return (e(self, call.values["a"], only([moved])),)


class Det(_Square, frozen=True):
    """The determinant. Above 4 rows, its derivative raises at a singular matrix."""

    def infer(self, a: Typed) -> TensorType:
        self.check(a)
        return TensorType(a.shape[:-2], a.dtype)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        return (_partials(e, call.values["a"]) * _as_matrices(e, only(grads)),)

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        a = call.values["a"]
        return (e(Sum(_matrix_axes(a)), _partials(e, a) * only(tangents)),)


def _as_matrices(e: Emitter, x: Term) -> Term:
    return e(Reshape((*x.shape, 1, 1)), x)


def _partials(e: Emitter, a: Term) -> Term:
    """Of the determinant."""
    if a.shape[-1] <= SMALL:
        return e(Cofactors(), a)
    rows = _count(e, a)
    eye = e(Where(), e(Equal(), rows, transposed(e, rows)), _as_matrices(e, e(Det(), a)), 0.0)
    return e(Solve(), transposed(e, a), eye)


def _count(e: Emitter, a: Term) -> Term:
    """The column 1, 2, 3..., as long as those of `a`."""
    return e(CumulativeSum(0), e.zeros(a, (a.shape[-1], 1), int64) + 1)


class Cofactors(Composite, _Square, frozen=True):
    """The signed determinants of what is left without each element's row and column."""

    def infer(self, a: Typed) -> TensorType:
        self.check(a)
        self.require_shape(a.shape[-1] <= SMALL, f"takes at most {SMALL} rows; got {a.shape}")
        return TensorType(a.shape, a.dtype)

    def decompose(self, e: Emitter, a: Term) -> Term:
        *batch, _, size = a.shape
        if size < 2:
            return e.zeros(a, a.shape, a.dtype) + 1.0
        rows, columns = _matrix_axes(a)
        minors = _without_each(e, _without_each(e, a, columns), rows)
        order = (*range(len(batch)), rows, rows + 2, rows + 1, rows + 3)
        numbers = _count(e, a)
        signs = 1 - 2 * ((numbers + transposed(e, numbers)) & 1)
        return e(Det(), e(Permute(order), minors)) * signs


def _without_each(e: Emitter, x: Term, axis: int) -> Term:
    """With two axes for `axis`: which place is left out, and the others."""
    size = x.shape[axis]
    kept = [at for dropped in range(size) for at in range(size) if at != dropped]
    parts = e.outputs(Split(axis, (1,) * size), x)
    joined = e(Cat(axis), *(parts[at] for at in kept))
    return e(Reshape((*x.shape[:axis], size, size - 1, *x.shape[axis + 1 :])), joined)


class MatrixExp(_Square, frozen=True):
    """The sum of aⁿ / n!."""

    def infer(self, a: Typed) -> TensorType:
        self.check(a)
        return TensorType(a.shape, a.dtype)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        return (self._derivative(e, transposed(e, call.values["a"]), only(grads)),)

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return (self._derivative(e, call.values["a"], only(tangents)),)

    def _derivative(self, e: Emitter, a: Term, direction: Term) -> Term:
        """The upper right block of the exponential of [[a, direction], [0, a]]."""
        if 0 in a.shape:
            return direction
        rows, columns = axes = _matrix_axes(a)
        # A long direction would add squarings, each of which doubles the error.
        peak = e(Max(axes, keepdim=True), e(Abs(), e(Detach(), direction)))
        unit = e(Where(), peak > 0.0, peak, 1.0)
        top = e(Cat(columns), a, direction / unit)
        bottom = e(Cat(columns), e.zeros(a, a.shape, a.dtype), a)
        corner = Slice((0,) * columns + (a.shape[-1],), (1,) * len(a.shape), a.shape)
        return e(corner, e(self, e(Cat(rows), top, bottom))) * unit
