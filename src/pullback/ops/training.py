"""The steps of the optimisers."""

from pullback.graph import TensorType, Typed
from pullback.ops.arithmetic import Maximum
from pullback.ops.elementwise import Fused
from pullback.ops.logic import IsFinite, Where
from pullback.ops.rules import Emitter, Term
from pullback.ops.unary import Expm1, Log1p, Rsqrt, Sqrt

__all__ = ["AdamCount", "AdamUpdate", "MomentumCount", "MomentumUpdate", "SgdUpdate"]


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


class MomentumCount(Fused, frozen=True):
    """Counts a step of SGD. The first takes in its whole gradient, and others `intake` of it."""

    input_names = ("step", "intake")
    output_names = ("new_step", "new_intake")
    always_float = True

    def decompose(self, e: Emitter, step: Term, intake: Term) -> tuple[Term, ...]:
        return step + 1.0, e(Where(), step > 0.0, intake, 1.0)


class _Update(Fused, frozen=True):
    """An optimiser's step. Hyperparameters are 0-d inputs, so changing them changes no graph.

    The inputs start with the parameter, its gradient and its state. The outputs are the new
    parameter and state, each in its own dtype.
    """

    always_float = True

    def infer(self, *inputs: Typed) -> tuple[TensorType, ...]:
        shape = super().infer(*inputs)[0].shape
        updated = (inputs[0], *inputs[2 : len(self.output_names) + 1])
        return tuple(TensorType(shape, x.dtype) for x in updated)


class SgdUpdate(_Update, frozen=True):
    """A step of gradient descent without momentum."""

    maximize: bool = False

    input_names = ("parameter", "grad", "lr", "weight_decay")
    output_names = ("new_parameter",)

    def decompose(self, e: Emitter, parameter: Term, grad: Term, lr: Term, decay: Term) -> Term:
        return parameter - lr * ((-grad if self.maximize else grad) + decay * parameter)


class MomentumUpdate(_Update, frozen=True):
    """A step of gradient descent, in which the buffer takes in `intake` of the gradient."""

    maximize: bool = False
    nesterov: bool = False

    input_names = ("parameter", "grad", "momentum_buffer", "lr", "weight_decay", "momentum",
                   "intake")  # fmt: skip
    output_names = ("new_parameter", "new_momentum_buffer")

    def decompose(self, e: Emitter, *inputs: Term) -> tuple[Term, ...]:
        parameter, grad, buffer, lr, weight_decay, momentum, intake = inputs
        grad = (-grad if self.maximize else grad) + weight_decay * parameter
        buffer = momentum * buffer + intake * grad
        return parameter - lr * (grad + momentum * buffer if self.nesterov else buffer), buffer


class AdamUpdate(_Update, frozen=True):
    """A step of Adam, given the corrections from `AdamCount`.

    If `decoupled`, `weight_decay` is the share of the parameter that this step takes away.
    With `amsgrad` it reads `max_exp_avg_sq` but leaves raising it to the caller, since a ninth
    buffer is more than WebGPU binds.
    """

    decoupled: bool = False
    maximize: bool = False
    amsgrad: bool = False

    output_names = ("new_parameter", "new_exp_avg", "new_exp_avg_sq")

    @property
    def input_names(self) -> tuple[str, ...]:  # type: ignore[override]
        numbers = ("step_size", "spread_scale", "rate1", "rate2", "eps", "weight_decay")
        peak = ("max_exp_avg_sq",) if self.amsgrad else ()
        return ("parameter", "grad", "exp_avg", "exp_avg_sq", *peak, *numbers)

    def decompose(self, e: Emitter, *inputs: Term) -> tuple[Term, ...]:
        parameter, grad, exp_avg, exp_avg_sq = inputs[:4]
        step_size, spread_scale, rate1, rate2, eps, weight_decay = inputs[-6:]
        grad = -grad if self.maximize else grad
        if self.decoupled:
            parameter = parameter - weight_decay * parameter
        else:
            grad = grad + weight_decay * parameter
        exp_avg = exp_avg + rate1 * (grad - exp_avg)
        # The square alone may overflow. A moment that has done so stays inf, which stops the steps.
        is_finite = e(IsFinite(), exp_avg_sq)
        fading = e(Where(), is_finite, rate2 * exp_avg_sq, 0.0)
        share = e(Where(), is_finite, rate2 * grad, grad)  # A WGSL driver would square first.
        exp_avg_sq = exp_avg_sq + (share * grad - fading)
        squares = e(Maximum(), inputs[4], exp_avg_sq) if self.amsgrad else exp_avg_sq
        spread = e(Sqrt(), squares) * spread_scale + eps
        return parameter - step_size * (exp_avg / spread), exp_avg, exp_avg_sq
