"""Losses and optimiser updates."""

from collections.abc import Iterable
from math import prod
from typing import Literal

from pullback.graph import TensorType, Typed
from pullback.ops.arithmetic import Scale
from pullback.ops.elementwise import Fused, broadcast_shapes, result_dtype
from pullback.ops.reduction import Mean, Sum
from pullback.ops.rules import Call, Composite, Emitter, MaybeTerms, Needs, Term, only
from pullback.ops.unary import Expm1, Log1p, Rsqrt, Sqrt, Square

__all__ = ["AdamCount", "AdamUpdate", "MseLoss"]


class MseLoss(Composite, frozen=True):
    reduction: Literal["mean", "sum", "none"] = "mean"

    input_names = ("x", "target")

    def infer(self, x: Typed, target: Typed) -> TensorType:
        self.require_option(
            self.reduction in ("mean", "sum", "none"),
            f"reduction must be 'mean', 'sum' or 'none'; got {self.reduction!r}",
        )
        shape, dtype = broadcast_shapes(self, [x.shape, target.shape]), result_dtype([x, target])
        self.require_dtype(dtype.is_floating_point, f"takes floats; got {dtype}")
        return TensorType(shape if self.reduction == "none" else (), dtype)

    def decompose(self, e: Emitter, x: Term, target: Term) -> Term:
        squares = e(Square(), x - target)
        if self.reduction == "none":
            return squares
        reduction = Mean if self.reduction == "mean" else Sum
        return e(reduction(tuple(range(len(squares.shape)))), squares)

    def reads(self, needs: Needs) -> Iterable[str]:
        return self.input_names

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        """Its own rule, which spares computing the loss again."""
        difference = call.values["x"] - call.values["target"]
        count = max(prod(difference.shape), 1) if self.reduction == "mean" else 1
        slope = difference * e(Scale(2 / count), only(grads))
        return slope, (-slope if needs[1] else None)


class AdamCount(Fused, frozen=True):
    """Counts a step of Adam, and gives the corrections for its moments' start at zero.

    The betas come as `rate1` = 1 - beta1 and `rate2` = 1 - beta2, which keep their precision.
    """

    input_names = ("step", "lr", "rate1", "rate2")
    output_names = ("new_step", "step_size", "spread_scale")
    always_float = True

    def decompose(self, e: Emitter, *inputs: Term) -> tuple[Term, ...]:
        step, lr, rate1, rate2 = inputs
        step = step + 1.0
        first, second = (-e(Expm1(), step * e(Log1p(), -rate)) for rate in (rate1, rate2))
        return step, lr / first, e(Rsqrt(), second)


class AdamUpdate(Fused, frozen=True):
    """One step of Adam. Hyperparameters are 0-d inputs, so changing them changes no graph."""

    input_names = ("parameter", "grad", "exp_avg", "exp_avg_sq", "step_size", "spread_scale",
                   "rate1", "rate2", "eps", "weight_decay")  # fmt: skip
    output_names = ("new_parameter", "new_exp_avg", "new_exp_avg_sq")
    always_float = True

    def infer(self, *inputs: Typed) -> tuple[TensorType, ...]:
        shape = super().infer(*inputs)[0].shape
        parameter, _, exp_avg, exp_avg_sq = inputs[:4]
        return tuple(TensorType(shape, x.dtype) for x in (parameter, exp_avg, exp_avg_sq))

    def decompose(self, e: Emitter, *inputs: Term) -> tuple[Term, ...]:
        parameter, grad, exp_avg, exp_avg_sq = inputs[:4]
        step_size, spread_scale, rate1, rate2, eps, weight_decay = inputs[4:]
        grad = grad + weight_decay * parameter
        exp_avg = exp_avg + rate1 * (grad - exp_avg)
        exp_avg_sq = exp_avg_sq + rate2 * (grad * grad - exp_avg_sq)
        spread = e(Sqrt(), exp_avg_sq) * spread_scale + eps
        return parameter - step_size * (exp_avg / spread), exp_avg, exp_avg_sq
