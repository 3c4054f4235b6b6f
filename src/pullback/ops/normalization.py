"""Normalising over some axes: the primitives of batch, group, instance and layer norm.

Activations may have a half type, while statistics are at least float32. Each pass over an
activation is one op, so no float32 copy of one is ever made. Weights and statistics broadcast.
"""

import math
from collections.abc import Iterable, Sequence
from typing import Any

from pullback.dtypes import DType, widened
from pullback.graph import NumericOp, Op, Shape, TensorType, Typed
from pullback.ops.arithmetic import Mul
from pullback.ops.batching import (
    on_later_axes,
)
from pullback.ops.elementwise import Fused, broadcast_shapes
from pullback.ops.logic import Cast
from pullback.ops.movement import Copy, Expand, Reshape
from pullback.ops.reduction import Mean, Sum
from pullback.ops.rules import Call, Composite, Emitter, MaybeTerms, Needs, Term, only
from pullback.ops.unary import Rsqrt, Square

__all__ = [
    "Moments", "Norm", "NormBackward", "NormGradient", "Normalize", "Projections", "RunningMoments",
]  # fmt: skip


def statistic_type(op: Op, axes: Shape, x: Typed, *others: Typed) -> TensorType:
    """The type of a statistic of `x` over `axes`. The others must broadcast to `x`."""
    op.require_float(x.dtype)
    shapes, dtypes = [y.shape for y in (x, *others)], [y.dtype for y in (x, *others)]
    op.require_shape(
        broadcast_shapes(op, shapes) == x.shape, f"all must broadcast to the first; got {shapes}"
    )
    op.require_dtype(
        len(set(map(widened, dtypes))) == 1,
        f"takes one float dtype, or float32 beside half types; got {', '.join(map(str, dtypes))}",
    )
    return TensorType(Sum(axes, keepdim=True).infer(x).shape, widened(x.dtype))


def wide(e: Emitter, x: Term) -> Term:
    """`x` in the dtype of its arithmetic."""
    return x if x.dtype is widened(x.dtype) else e(Cast(widened(x.dtype)), x)


class LikeFirst(Fused, frozen=True):
    """An elementwise op whose result has the dtype of its first input, whatever the others'."""

    always_float = True

    def output_dtype(self, *inputs: Typed) -> DType:
        dtype = inputs[0].dtype
        self.require_float(dtype)
        return dtype


class Moments(NumericOp, Composite, frozen=True, eq=False):
    """The mean, the biased variance and 1 / √(variance + eps) over `axes`, which stay as size 1."""

    axes: Shape
    eps: float

    output_names = ("mean", "variance", "inverse_std")

    batched = on_later_axes

    def infer(self, x: Typed) -> tuple[TensorType, ...]:
        return (statistic_type(self, self.axes, x),) * 3

    def decompose(self, e: Emitter, x: Term) -> tuple[Term, ...]:
        x, average = wide(e, x), Mean(self.axes, keepdim=True)
        mean = e(average, x)
        variance = e(average, e(Square(), x - mean))
        return mean, variance, e(Rsqrt(), variance + self.eps)


class Projections(Composite, frozen=True):
    """The sums over `axes` of output_grad · weight, and of that times (x - mean) · inverse_std."""

    axes: Shape

    input_names = ("x", "output_grad", "mean", "inverse_std", "weight")
    output_names = ("total", "product")
    optional_inputs = 3

    batched = on_later_axes

    def infer(self, *inputs: Typed) -> tuple[TensorType, ...]:
        shapes = [x.shape for x in inputs[:2]]
        self.require_shape(
            shapes[0] == shapes[1], f"x and output_grad must have one shape; got {shapes}"
        )
        return (statistic_type(self, self.axes, *inputs),) * 2

    def decompose(self, e: Emitter, *inputs: Term) -> tuple[Term, ...]:
        terms = self.terms(*(wide(e, term) for term in inputs))
        return tuple(e(Sum(self.axes, keepdim=True), term) for term in terms)

    @staticmethod
    def terms(x: Any, grad: Any, mean: Any = 0.0, inverse_std: Any = 1.0, weight: Any = 1.0) -> Any:
        """What an element adds to each sum, from tensors or from kernel values."""
        return grad * weight, grad * weight * ((x - mean) * inverse_std)


def _constant_axes(x: Typed, *parameters: Typed) -> Shape:
    """The axes of `x` along which none of the parameters changes."""
    rank = len(x.shape)
    shapes = [(1,) * (rank - len(y.shape)) + y.shape for y in parameters]
    return tuple(axis for axis in range(rank) if all(shape[axis] == 1 for shape in shapes))


class Normalize(LikeFirst, frozen=True):
    """(x - mean) · inverse_std · weight + bias."""

    input_names = ("x", "mean", "inverse_std", "weight", "bias")

    def decompose(self, e: Emitter, *inputs: Term) -> Term:
        x, mean, inverse_std, weight, bias = inputs
        return (x - mean) * (inverse_std * weight) + bias

    def reads(self, needs: Needs) -> Iterable[str]:
        return self.input_names if any(needs[1:]) else ("inverse_std", "weight")

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        """With constant statistics, as in evaluation, it needs no float32 activations."""
        grad, values = only(grads), call.values
        is_plain = grad.shape == call.types[0].shape and all(
            x.dtype.is_floating_point and widened(x.dtype) is widened(grad.dtype)
            for x in call.types
        )
        if any(needs[1:]) and (any(needs[1:3]) or not is_plain):
            return super().vjp(e, call, grads, needs)
        x_grad = weight_grad = bias_grad = None
        if needs[0]:
            x_grad = e(self, grad, 0.0, values["inverse_std"], values["weight"], 0.0)
        if any(needs[3:]):
            axes = _constant_axes(grad, *call.types[3:])
            inputs = (values["x"], grad, values["mean"], values["inverse_std"])
            bias_grad, weight_grad = e.outputs(Projections(axes), *inputs)
        return x_grad, None, None, weight_grad, bias_grad


class NormBackward(LikeFirst, frozen=True):
    """The gradient of `Norm` for `x`, given the sums of `Projections` and 1 over their count."""

    sums_are_weighted: bool
    """If not, the weight is constant over the sums and has been left out of them."""

    input_names = ("x", "output_grad", "mean", "inverse_std", "weight", "total", "product", "share")

    def decompose(self, e: Emitter, *inputs: Term) -> Term:
        x, grad, mean, inverse_std, weight, total, product, share = inputs
        projected = (total + (x - mean) * inverse_std * product) * share
        if self.sums_are_weighted:
            return (grad * weight - projected) * inverse_std
        return (grad - projected) * (inverse_std * weight)


def _shared_axes(axes: Shape, x: Typed, *parameters: Typed) -> Shape:
    """Those along which neither statistics nor weights change, such as an image's."""
    constant = _constant_axes(x, *parameters)
    return tuple(axis for axis in axes if axis in constant and x.shape[axis] != 1)


def _spread(e: Emitter, x: Typed, shared: Shape, terms: Sequence[Term]) -> Sequence[Term]:
    """Repeats the statistics of a group for each channel, so that kernels see long rows."""
    shape = Sum(shared, keepdim=True).kept_shape(x)
    if not shared or shape == terms[0].shape:
        return terms
    return [e(Copy(tuple(range(len(shape)))), e(Expand(shape), term)) for term in terms]


class NormGradient(Composite, frozen=True):
    """The gradient of `Norm` for `x`; and if `affine`, its `Projections` over the axes `summed`.

    Those are the gradients of the bias and the weight, which must be constant along `summed`.
    """

    axes: Shape
    summed: Shape
    affine: bool

    input_names = Projections.input_names
    output_names = ("x_grad", *Projections.output_names)

    @property
    def present_outputs(self) -> tuple[str, ...]:
        return self.output_names if self.affine else self.output_names[:1]

    def infer(self, *inputs: Typed) -> tuple[TensorType, ...]:
        x, _, mean, inverse_std, weight = inputs
        statistic = Projections(self.axes).infer(*inputs)[0]
        sums = Projections(self.summed).infer(*inputs)
        for name, given in (("mean", mean), ("inverse_std", inverse_std)):
            self.require_like(name, given, "statistics of x", statistic)
        self.require_shape(
            set(self.summed) <= set(_constant_axes(x, weight)),
            f"a weight of shape {weight.shape} is not constant along {self.summed} of {x.shape}",
        )
        return TensorType(x.shape, x.dtype), *(sums if self.affine else ())

    def decompose(self, e: Emitter, *given: Term) -> tuple[Term, ...]:
        """One pass for the sums, where the weights allow, and one for the gradient of `x`."""
        x, grad, mean, inverse_std, weight = given
        is_shared = bool(self.summed) and set(self.summed) <= set(self.axes)
        shared = self.summed if is_shared else ()
        inputs = (x, grad, *_spread(e, x, shared, (mean, inverse_std)))
        parts = e.outputs(Projections(self.summed), *inputs) if shared or self.affine else ()
        sums, is_weighted = parts, not shared or parts[0].shape != mean.shape
        if not shared:
            sums = e.outputs(Projections(self.axes), *inputs, weight)
        elif is_weighted:
            total = Sum(self.axes, keepdim=True)
            sums = _spread(e, x, shared, [e(total, e(Mul(), part, weight)) for part in parts])
        share = 1 / max(math.prod(x.shape[axis] for axis in self.axes), 1)
        x_grad = e(NormBackward(is_weighted), *inputs, weight, *sums, share)
        return x_grad, *(parts if self.affine else ())


class Norm(NumericOp, Composite, frozen=True, eq=False):
    """`x` standardised over `axes`, times `weight`, plus `bias`; and the `Moments` of `x`."""

    axes: Shape
    eps: float

    input_names = ("x", "weight", "bias")
    output_names = ("out", *Moments.output_names)

    def infer(self, x: Typed, weight: Typed, bias: Typed) -> tuple[TensorType, ...]:
        statistic = statistic_type(self, self.axes, x, weight, bias)
        return TensorType(x.shape, x.dtype), statistic, statistic, statistic

    def decompose(self, e: Emitter, x: Term, weight: Term, bias: Term) -> tuple[Term, ...]:
        mean, variance, inverse_std = e.outputs(Moments(self.axes, self.eps), x)
        statistics = _spread(e, x, _shared_axes(self.axes, x, weight, bias), (mean, inverse_std))
        return e(Normalize(), x, *statistics, weight, bias), mean, variance, inverse_std

    def reads(self, needs: Needs) -> Iterable[str]:
        return (*self.input_names, "mean", "inverse_std")

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        if any(grad is not None for grad in grads[1:]):  # As in higher derivatives.
            return super().vjp(e, call, grads, needs)
        values = call.values
        inputs = (values["x"], only(grads[:1]), values["mean"], values["inverse_std"])
        # Autodiff sums the weights' gradients over whatever else is broadcast.
        summed = _shared_axes(self.axes, *call.types) or _constant_axes(*call.types)
        if not needs[0]:
            return None, *e.outputs(Projections(summed), *inputs)[::-1]
        op = NormGradient(self.axes, summed, any(needs[1:]))
        x_grad, *sums = e.outputs(op, *inputs, values["weight"])
        if not sums:
            return x_grad, None, None
        return x_grad, _fitted(e, sums[1], call.types[1]), _fitted(e, sums[0], call.types[2])


def _fitted(e: Emitter, grad: Term, parameter: Typed) -> Term:
    """A view, if only axes of size 1 are in the way. Autodiff would launch a sum for those."""
    is_whole = math.prod(grad.shape) == math.prod(parameter.shape) > 0
    return e(Reshape(parameter.shape), grad) if is_whole else grad


class RunningMoments(Fused, frozen=True):
    """Moves running statistics towards a batch's. `unbias` is the factor for its variance."""

    input_names = ("running_mean", "running_var", "mean", "variance", "momentum", "unbias")
    output_names = ("new_running_mean", "new_running_var")
    always_float = True

    def infer(self, *inputs: Typed) -> tuple[TensorType, ...]:
        shape = super().infer(*inputs)[0].shape
        return tuple(TensorType(shape, x.dtype) for x in inputs[:2])

    def decompose(self, e: Emitter, *inputs: Term) -> tuple[Term, ...]:
        running_mean, running_var, mean, variance, momentum, unbias = inputs
        pairs = (running_mean, mean), (running_var, variance * unbias)
        return tuple(old * (1.0 - momentum) + new * momentum for old, new in pairs)
