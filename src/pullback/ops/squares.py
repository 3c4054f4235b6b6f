"""Sums of squares: lengths, variances and standard deviations.

The kernels keep the squares in range, and the rules never form them.
"""

import math
from collections.abc import Iterable

from pullback.dtypes import DType
from pullback.graph import NumericOp, Typed
from pullback.ops.logic import Equal, Where
from pullback.ops.movement import Detach
from pullback.ops.normalization import LikeFirst
from pullback.ops.reduction import Mean, Reduction, Sum
from pullback.ops.rules import (
    Call,
    Emitter,
    LongRule,
    MaybeTerms,
    Needs,
    Term,
    only,
)

__all__ = ["SumSquares", "SumSquaresBackward"]


class SumSquaresBackward(LikeFirst, frozen=True):
    """(x - mean - rest) / length · output_grad.

    `rest` is what rounding took from the mean. An infinite mean leaves NaN there, which is no part.
    """

    input_names = ("x", "mean", "rest", "length", "output_grad")

    def decompose(self, e: Emitter, *inputs: Term) -> Term:
        x, mean, rest, length, grad = inputs
        return (x - mean - e(Where(), e(Equal(), rest, rest), rest, 0.0)) / length * grad


class SumSquares(NumericOp, Reduction, LongRule, frozen=True, eq=False):
    """The sum of x² over `axes`, divided by `divisor`.

    If `centred`, `x` is first measured from its mean. If `root`, the result is the square root of
    that, with a derivative of 0 at 0.
    """

    divisor: float = 1.0
    centred: bool = False
    root: bool = False

    def output_dtype(self, x: Typed) -> DType:
        self.require_float(x.dtype)
        return x.dtype

    def reads(self, needs: Needs) -> Iterable[str]:
        return ("x", "out") if self.root else ("x",)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        return (self._partials(e, call, self.broadcastable(e, only(grads), call.types[0])),)

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return (e(Sum(self.axes, self.keepdim), self._partials(e, call, only(tangents))),)

    def _partials(self, e: Emitter, call: Call, grad: Term) -> Term:
        x = call.values["x"]
        mean: Term | float = 0.0
        rest: Term | float = 0.0
        length: Term | float = self.divisor / 2
        if self.centred:
            average = Mean(self.axes, keepdim=True)
            mean = e(average, e(Detach(), x))
            rest = e(average, x - mean)
        if self.root:
            out = self.broadcastable(e, call.values["out"], x)
            length = e(Where(), e(Equal(), out, 0.0), math.inf, out)
            grad = grad if self.divisor == 1 else grad / self.divisor
        return e(SumSquaresBackward(), x, mean, rest, length, grad)
