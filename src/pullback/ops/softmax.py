"""Softmax and its logarithm. As in the norms, sums are at least float32 and no copy is made."""

import math
from collections.abc import Iterable

from pullback.dtypes import DType, widened
from pullback.graph import Op, Shape, TensorType, Typed
from pullback.ops.arithmetic import Weigh
from pullback.ops.batching import (
    on_later_axes,
)
from pullback.ops.gathering import Caller
from pullback.ops.logic import Equal, Where
from pullback.ops.movement import Detach
from pullback.ops.normalization import LikeFirst, Projections, statistic_type, wide
from pullback.ops.reduction import Max, Sum
from pullback.ops.rules import Call, Composite, Emitter, MaybeTerms, Needs, Term, only
from pullback.ops.unary import Exp, Log

__all__ = ["Softmax", "SoftmaxBackward", "SoftmaxGradient"]  # The others reach no trace.


class SumExp(Composite, frozen=True):
    """The sum of exp(x - peak) over `axes`, which stay as size 1."""

    axes: Shape

    input_names = ("x", "peak")

    def infer(self, x: Typed, peak: Typed) -> TensorType:
        return statistic_type(self, self.axes, x, peak)

    def decompose(self, e: Emitter, x: Term, peak: Term) -> Term:
        return e(Sum(self.axes, keepdim=True), e(Exp(), wide(e, x) - peak))


class SoftmaxShare(LikeFirst, frozen=True):
    """exp(x - peak) / total; or if `log`, x - peak - total, where `total` is a logarithm too."""

    log: bool

    input_names = ("x", "peak", "total")

    def decompose(self, e: Emitter, x: Term, peak: Term, total: Term) -> Term:
        return x - peak - total if self.log else e(Exp(), x - peak) / total


class SoftmaxBackward(LikeFirst, frozen=True):
    """The gradient of `Softmax`, given the sum of output_grad, times `result` unless `log`."""

    log: bool

    input_names = ("result", "output_grad", "total")

    def decompose(self, e: Emitter, result: Term, grad: Term, total: Term) -> Term:
        if self.log:  # A row that a loss ignores gets no gradient, whatever it holds.
            return grad - e(Weigh(), e(Exp(), result), total)
        return (grad - total) * result


class SoftmaxGradient(Composite, frozen=True):
    """The gradient of `Softmax`."""

    axes: Shape
    log: bool

    input_names = ("result", "output_grad")

    batched = on_later_axes

    def infer(self, result: Typed, grad: Typed) -> TensorType:
        self.require_like("output_grad", grad, "result", result)
        statistic_type(self, self.axes, result)
        return TensorType(result.shape, result.dtype)

    def decompose(self, e: Emitter, result: Term, grad: Term) -> Term:
        if self.log:  # The result may hold -inf, so it stays out of the sum.
            total = e(Sum(self.axes, keepdim=True), wide(e, grad))
        else:
            total = e.outputs(Projections(self.axes), result, grad)[1]
        return e(SoftmaxBackward(self.log), result, grad, total)


class Softmax(Composite, frozen=True):
    """exp(x) over its sum along `axes`, or if `log` the logarithm of that."""

    axes: Shape
    log: bool = False
    safe: bool = False
    """Whether a row of only -inf has shares of 0, as in attention, and not NaN."""

    batched = on_later_axes

    def infer(self, x: Typed) -> TensorType:
        statistic_type(self, self.axes, x)
        return TensorType(x.shape, x.dtype)

    def decompose(self, e: Emitter, x: Term) -> Term:
        if 0 in x.shape:
            return x
        peak = e(Max(self.axes, keepdim=True), e(Detach(), x))
        if self.safe:
            is_masked = e(Equal(), peak, -math.inf)
            peak = e(Where(), is_masked, 0.0, wide(e, peak))
        total = e(SumExp(self.axes), x, peak)
        if self.safe:
            total = e(Where(), is_masked, 1.0, total)
        return e(SoftmaxShare(self.log), x, peak, e(Log(), total) if self.log else total)

    def reads(self, needs: Needs) -> Iterable[str]:
        return ("out",)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        return (e(SoftmaxGradient(self.axes, self.log), call.values["out"], only(grads)),)

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        out, tangent = wide(e, call.values["out"]), only(tangents)
        shares = e(Exp(), out) if self.log else out
        moved = tangent - e(Sum(self.axes, keepdim=True), shares * tangent)
        return (moved if self.log else moved * out,)


class PickLogShare(Op, frozen=True):
    """What `Gather` reads of a log-softmax along `axis`, with one index for each row."""

    axis: int
    caller: Caller

    input_names = ("x", "index")

    def infer(self, x: Typed, index: Typed) -> TensorType:
        return TensorType(index.shape, widened(x.dtype))


class PickLogShareGradient(Op, frozen=True):
    """The gradient of `PickLogShare`."""

    axis: int
    caller: Caller
    dtype: DType

    input_names = ("x", "index", "output_grad")

    def infer(self, x: Typed, index: Typed, grad: Typed) -> TensorType:
        return TensorType(x.shape, self.dtype)
