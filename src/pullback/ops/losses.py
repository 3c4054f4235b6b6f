"""Losses whose derivatives are not simply those of their formula."""

from pullback import lang
from pullback.lang import Value
from pullback.ops.arithmetic import Maximum
from pullback.ops.elementwise import Smooth
from pullback.ops.rules import Emitter, Term
from pullback.ops.unary import Log, Log1p

__all__ = ["BinaryCrossEntropy"]

_LEAST_LOG, _LEAST_DIVISOR = -100.0, 1e-12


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
        return g * (x - target) / e(Maximum(), x * (1.0 - x), _LEAST_DIVISOR)

    def grad_target(self, e: Emitter, g: Term, x: Term) -> Term:
        true, false = (e(Maximum(), log, _LEAST_LOG) for log in (e(Log(), x), e(Log1p(), -x)))
        return g * (false - true)
