"""The losses that have derivative rules of their own. Others are plain functions."""

from collections.abc import Iterable
from math import prod
from typing import Literal

from pullback import lang
from pullback.graph import TensorType, Typed
from pullback.lang import Value
from pullback.ops.arithmetic import Maximum, Scale
from pullback.ops.elementwise import Smooth, broadcast_shapes, result_dtype
from pullback.ops.logic import Cast, Where
from pullback.ops.normalization import wide
from pullback.ops.reduction import Mean, Sum
from pullback.ops.rules import Call, Composite, Emitter, LongRule, MaybeTerms, Needs, Term, only
from pullback.ops.unary import Log, Log1p, Square

__all__ = ["BinaryCrossEntropy", "MseLoss"]

_LEAST_LOG, _LEAST_DIVISOR = -100.0, 1e-12


class MseLoss(Composite, LongRule, frozen=True):
    """(x - target)², or its mean or sum over all elements."""

    reduction: Literal["mean", "sum", "none"] = "mean"

    input_names = ("x", "target")

    def infer(self, x: Typed, target: Typed) -> TensorType:
        self.require_option(
            self.reduction in ("mean", "sum", "none"),
            f"reduction must be 'mean', 'sum' or 'none'; got {self.reduction!r}",
        )
        shape, dtype = broadcast_shapes(self, [x.shape, target.shape]), result_dtype([x, target])
        self.require_float(dtype)
        return TensorType(shape if self.reduction == "none" else (), dtype)

    def decompose(self, e: Emitter, x: Term, target: Term) -> Term:
        # In float16 one difference of 256 would make the loss infinite.
        loss, dtype = e(Square(), wide(e, x) - wide(e, target)), self.infer(x, target).dtype
        if self.reduction != "none":
            reduction = Mean if self.reduction == "mean" else Sum
            loss = e(reduction(tuple(range(len(loss.shape)))), loss)
        return loss if loss.dtype is dtype else e(Cast(dtype), loss)

    def reads(self, needs: Needs) -> Iterable[str]:
        return self.input_names

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        """Its own rule, which spares computing the loss again."""
        difference = wide(e, call.values["x"]) - wide(e, call.values["target"])
        count = max(prod(difference.shape), 1) if self.reduction == "mean" else 1
        slope = difference * e(Scale(2 / count), wide(e, only(grads)))
        return slope, (-slope if needs[1] else None)


class BinaryCrossEntropy(Smooth, frozen=True):
    """-target · log(x) - (1 - target) · log(1 - x), at each element.

    As in PyTorch, both the loss and its slope stay finite at probabilities of 0 and 1.
    """

    input_names = ("x", "target")
    always_float = True

    def formula(self, x: Value, target: Value) -> Value:
        true, false = (lang.maximum(_LEAST_LOG, log) for log in (lang.log(x), lang.log1p(-x)))
        return (target - 1.0) * false - target * true

    def grad_x(self, e: Emitter, g: Term, x: Term, target: Term) -> Term:
        slope = g * (x - target) / e(Maximum(), x * (1.0 - x), _LEAST_DIVISOR)
        # A GPU raises later for what is no probability, and must not train on it meanwhile.
        return e(Where(), _is_probability(x) & _is_probability(target), slope, 0.0)

    def grad_target(self, e: Emitter, g: Term, x: Term) -> Term:
        true, false = (e(Maximum(), log, _LEAST_LOG) for log in (e(Log(), x), e(Log1p(), -x)))
        return e(Where(), _is_probability(x), g * (false - true), 0.0)


def _is_probability(x: Term) -> Term:
    return (x >= 0.0) & (x <= 1.0)
