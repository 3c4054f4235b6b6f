"""Reductions over some axes."""

from collections.abc import Iterable
from math import nan, prod

from pullback.dtypes import DType, int64
from pullback.graph import Op, Shape, TensorType, Typed
from pullback.ops.arithmetic import Scale
from pullback.ops.batching import (
    on_later_axes,
)
from pullback.ops.logic import Equal, IsNan, Where
from pullback.ops.movement import Expand, Reshape, check_axes, resized
from pullback.ops.rules import (
    Call,
    Emitter,
    Linear,
    LongRule,
    MaybeTerms,
    Needs,
    Term,
    only,
)

__all__ = ["ArgExtreme", "Max", "Mean", "Min", "Sum"]


class Reduction(Op, frozen=True):
    axes: Shape
    keepdim: bool = False

    batched = on_later_axes

    def output_dtype(self, x: Typed) -> DType:
        return x.dtype

    def infer(self, x: Typed) -> TensorType:
        check_axes(self, self.axes, x)
        dropped = tuple(size for axis, size in enumerate(x.shape) if axis not in self.axes)
        return TensorType(self.kept_shape(x) if self.keepdim else dropped, self.output_dtype(x))

    def kept_shape(self, x: Typed) -> Shape:
        return tuple(1 if axis in self.axes else size for axis, size in enumerate(x.shape))

    def count(self, x: Typed) -> int:
        """How many elements go into each result."""
        return prod(x.shape[axis] for axis in self.axes)

    def broadcastable(self, e: Emitter, reduced: Term, x: Typed) -> Term:
        """A result, with the axes that it needs to broadcast against `x`."""
        if self.keepdim or not reduced.shape:
            return reduced
        return e(Reshape(self.kept_shape(x)), reduced)


class Sum(Reduction, Linear, frozen=True):
    """The sum over `axes`. Integers and bool sum to int64."""

    def output_dtype(self, x: Typed) -> DType:
        return x.dtype if x.dtype.is_floating_point else int64

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return e(Expand(x.shape), self.broadcastable(e, grad, x))


class Mean(Reduction, Linear, frozen=True):
    """The mean over `axes`, which is NaN if they are empty."""

    def output_dtype(self, x: Typed) -> DType:
        self.require_float(x.dtype)
        return x.dtype

    def factor(self, x: Typed) -> float:
        return 1 / self.count(x) if self.count(x) else nan

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return e(Expand(x.shape), self.broadcastable(e, e(Scale(self.factor(x)), grad), x))


class _Extremum(Reduction, LongRule, frozen=True):
    def infer(self, x: Typed) -> TensorType:
        inferred = super().infer(x)
        self.require_shape(self.count(x) > 0, f"axes {self.axes} of shape {x.shape} are empty")
        return inferred

    def reads(self, needs: Needs) -> Iterable[str]:
        return ("x", "out")

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        return (self._share(e, call, self.broadcastable(e, only(grads), call.types[0])),)

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return (e(Sum(self.axes, self.keepdim), self._share(e, call, only(tangents))),)

    def _share(self, e: Emitter, call: Call, term: Term) -> Term:
        x = call.values["x"]
        wins = e(Equal(), x, self.broadcastable(e, call.values["out"], x)) | e(IsNan(), x)
        return e(Where(), wins, term / e(Sum(self.axes, keepdim=True), wins), 0.0)


class Max(_Extremum, frozen=True):
    """The largest element over `axes`. NaN wins, and ties share the derivative."""


class Min(_Extremum, frozen=True):
    """The smallest element over `axes`. NaN wins, and ties share the derivative."""


class ArgExtreme(Op, frozen=True):
    """Where the largest, or else the smallest, of each line first stands. NaN wins."""

    axis: int
    largest: bool

    batched = on_later_axes

    def infer(self, x: Typed) -> TensorType:
        check_axes(self, (self.axis,), x)
        self.require_shape(x.shape[self.axis] > 0, f"axis {self.axis} of shape {x.shape} is empty")
        return TensorType(resized(x.shape, self.axis, 1), int64)


def sum_to_shape(e: Emitter, x: Term, shape: Shape) -> Term:
    """Undoes broadcasting from `shape`, by summing."""
    extra = len(x.shape) - len(shape)
    grown = [extra + axis for axis, size in enumerate(shape) if size != x.shape[extra + axis]]
    if not grown or not extra:
        return e(Sum((*range(extra), *grown), keepdim=not extra), x)
    return e(Reshape(shape), e(Sum((*range(extra), *grown)), x))
