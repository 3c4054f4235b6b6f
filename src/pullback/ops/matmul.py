"""Matrix products."""

from collections.abc import Iterable
from math import prod
from typing import ClassVar

from pullback.dtypes import DType, bfloat16, float16, float32
from pullback.graph import Shape, TensorType, Typed
from pullback.ops.batching import (
    Batch,
    Results,
)
from pullback.ops.elementwise import broadcast_shapes
from pullback.ops.movement import Permute, Reshape
from pullback.ops.reduction import sum_to_shape
from pullback.ops.rules import (
    Call,
    Differentiable,
    Emitter,
    MaybeTerms,
    Needs,
    Term,
    only,
    product_rule,
    total,
)

__all__ = ["BiasedMatmul", "Matmul", "MixedMatmul"]


class Matmul(Differentiable, frozen=True):
    """Multiplies the matrices in the last two axes, and broadcasts the others.

    A 1-D `a` is a row and a 1-D `b` a column, and the result lacks that axis.
    """

    input_names: ClassVar[tuple[str, ...]] = ("a", "b")

    def matrix_shapes(self, a: Shape, b: Shape) -> tuple[Shape, Shape, Shape]:
        """The shapes of the inputs and the result, with each vector as a matrix."""
        left, right = (1, *a) if len(a) == 1 else a, (*b, 1) if len(b) == 1 else b
        self.require_shape(
            len(a) > 0 and len(b) > 0 and left[-1] == right[-2],
            f"a's last axis must be as long as b's only or second-last one; got shapes {a} and {b}",
        )
        return left, right, (*broadcast_shapes(self, [left[:-2], right[:-2]]), left[-2], right[-1])

    def infer(self, a: Typed, b: Typed) -> TensorType:
        self.require_one_float(a, b)
        return TensorType(self.result_shape(a, b), a.dtype)

    def result_shape(self, a: Typed, b: Typed) -> Shape:
        *batch, rows, columns = self.matrix_shapes(a.shape, b.shape)[2]
        return (*batch, *(size for size, x in ((rows, a), (columns, b)) if len(x.shape) > 1))

    def reads(self, needs: Needs) -> Iterable[str]:
        return [name for name, need in zip(("b", "a"), needs, strict=True) if need]

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        a, b = (x.shape for x in call.types)
        left, right, out = self.matrix_shapes(a, b)
        grad = _reshaped(e, only(grads), out)
        grad_a = grad_b = None
        if needs[0] and len(left) == 2 < len(right) and right[-1] == 1:
            # One matrix served a batch of columns, so one product sums over it all.
            count = prod(right[:-2])
            factors = (
                transposed(e, _reshaped(e, grad, (count, left[0]))),
                _reshaped(e, call.values["b"], (count, left[1])),
            )
            grad_a = _reshaped(e, e(self, *factors), a)
        elif needs[0]:
            product = e(self, grad, transposed(e, _reshaped(e, call.values["b"], right)))
            grad_a = _fitted(e, product, left, a)
        if needs[1]:
            if len(right) == 2:  # One matrix served the batch, so one product sums over it all.
                rows = prod(left[:-1])
                left, grad = (rows, left[-1]), _reshaped(e, grad, (rows, out[-1]))
            product = e(self, transposed(e, _reshaped(e, call.values["a"], left)), grad)
            grad_b = _fitted(e, product, right, b)
        return grad_a, grad_b

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return (product_rule(e, self, call.values["a"], call.values["b"], tangents),)

    def batched(self, b: Batch) -> Results | None:
        (left, right), has_bias = b.shapes[:2], len(b.inputs) > 2
        if len(right) <= 2 and not any(b.mapped[1:]):  # The examples are more rows.
            return b.apply(self, *b.inputs)
        if has_bias:
            return None
        *shapes, out = self.matrix_shapes(left, right)
        factors = [
            x.reshape((b.size, *(1,) * (len(out) - len(shape)), *shape) if is_mapped else shape)
            for x, is_mapped, shape in zip(b.inputs, b.mapped, shapes, strict=True)
        ]
        kept = (size for size, own in zip(out[-2:], (left, right), strict=True) if len(own) > 1)
        return [b.apply(self, *factors)[0].reshape((b.size, *out[:-2], *kept))]


class MixedMatmul(Matmul, frozen=True):
    """`Matmul` where each input, and the `result`, has the type `half` or float32.

    Tensor cores, if they run it, take both inputs rounded to `half`. Each gradient is summed
    straight into the dtype of its input.
    """

    half: DType
    result: DType

    def infer(self, a: Typed, b: Typed) -> TensorType:
        dtypes = {a.dtype, b.dtype, self.result}
        self.require_dtype(
            self.half in (float16, bfloat16) and dtypes <= {self.half, float32},
            f"takes float32 and one half type; got {self.half}, {a.dtype} and {b.dtype}",
        )
        return TensorType(self.result_shape(a, b), self.result)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        to_a, to_b = (MixedMatmul(self.half, x.dtype) for x in call.types)
        return (
            Matmul.vjp(to_a, e, call, grads, (needs[0], False))[0],
            Matmul.vjp(to_b, e, call, grads, (False, needs[1]))[1],
        )


class BiasedMatmul(Matmul, frozen=True):
    """`Matmul` by a matrix, with a `bias` for each column that is added before any rounding."""

    input_names = ("a", "b", "bias")

    def infer(self, *inputs: Typed) -> TensorType:
        a, b, bias = inputs
        self.require_one_float(*inputs)
        self.require_shape(
            len(b.shape) == 2 and bias.shape == b.shape[1:],
            f"b must be a matrix with a bias for each column; got shapes {b.shape}, {bias.shape}",
        )
        return super().infer(a, b)

    def reads(self, needs: Needs) -> Iterable[str]:
        return super().reads(needs[:2])

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        by_factors = Matmul().vjp(e, Call(call.values, call.types[:2]), grads, needs[:2])
        return *by_factors, only(grads) if needs[2] else None

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return (total([*Matmul().jvp(e, call, tangents), tangents[2]]),)


def _reshaped(e: Emitter, x: Term, shape: Shape) -> Term:
    return x if x.shape == shape else e(Reshape(shape), x)


def transposed(e: Emitter, x: Term) -> Term:
    rank = len(x.shape)
    return e(Permute((*range(rank - 2), rank - 1, rank - 2)), x)


def _fitted(e: Emitter, grad: Term, as_matrix: Shape, shape: Shape) -> Term:
    return _reshaped(
        e, grad if grad.shape == as_matrix else sum_to_shape(e, grad, as_matrix), shape
    )
