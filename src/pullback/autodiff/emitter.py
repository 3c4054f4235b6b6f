"""The emitter through which derivative rules and decompositions run on tensors."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, cast

from pullback.autodiff import dispatch, forward, reverse
from pullback.dtypes import DType
from pullback.graph import Op, Shape, Typed
from pullback.ops.logic import Cast
from pullback.ops.movement import Expand
from pullback.ops.reduction import sum_to_shape
from pullback.ops.rules import Decomposition, Emitter, Needs
from pullback.tensors.core import Tensor

MaybeTensors = Sequence[Tensor | None]


class _TensorEmitter:
    __call__ = staticmethod(dispatch.apply_elementwise)

    def outputs(self, op: Op, *inputs: Tensor) -> list[Tensor]:
        return dispatch.apply_all(op, inputs)

    def zeros(self, beside: Tensor, shape: Shape, dtype: DType) -> Tensor:
        return dispatch.apply(Expand(shape), dispatch.scalar(0, dtype, beside._array.layout.device))

    def vjp(
        self, fn: Decomposition, inputs: Sequence[Tensor], grads: MaybeTensors, needs: Needs
    ) -> MaybeTensors:
        return reverse.vjp_of(lambda *xs: decompose(fn, xs), inputs, grads, needs)

    def jvp(
        self, fn: Decomposition, inputs: Sequence[Tensor], tangents: MaybeTensors
    ) -> MaybeTensors:
        outputs, tangent_of = forward.push_forward(lambda *xs: decompose(fn, xs), inputs, tangents)
        return [tangent_of(output) for output in outputs]


emit = cast(Emitter, _TensorEmitter())


def decompose(fn: Decomposition, inputs: Sequence[Tensor]) -> tuple[Tensor, ...]:
    outputs: Any = fn(emit, *inputs)
    return outputs if isinstance(outputs, tuple) else (outputs,)


def fit_gradient(grad: Any, to: Typed) -> Tensor:
    """Sums and casts what a rule returned, to the type of the input that it is for."""
    if grad.shape != to.shape:
        grad = sum_to_shape(emit, grad, to.shape)
    return cast("Tensor", grad if grad.dtype is to.dtype else emit(Cast(to.dtype), grad))


def fit_tangent(tangent: Any, to: Typed) -> Tensor:
    """Casts and expands what a rule returned, to the type of the output that it is for."""
    if tangent.dtype is not to.dtype:
        tangent = emit(Cast(to.dtype), tangent)
    return cast("Tensor", tangent if tangent.shape == to.shape else emit(Expand(to.shape), tangent))
