"""Running sums and products along an axis.

A product's derivative is a `Recurrence`, and so is that of a `Recurrence`. Neither divides, so
derivatives of every order are right at zeros.
"""

from collections.abc import Iterable

from pullback.dtypes import DType, int64
from pullback.graph import Op, Shape, TensorType, Typed
from pullback.ops.batching import (
    on_later_axes,
)
from pullback.ops.logic import Equal, IsNan, Where
from pullback.ops.movement import Cat, Expand, Permute, Reshape, check_axes, narrowing, resized
from pullback.ops.normalization import statistic_type
from pullback.ops.reduction import Reduction
from pullback.ops.rules import (
    Call,
    Composite,
    Emitter,
    Linear,
    LongRule,
    MaybeTerms,
    Needs,
    Term,
    only,
    total,
)

__all__ = ["CumulativeProduct", "CumulativeSum", "Prod", "ProdBackward", "Recurrence"]


def _accumulated(x: Typed) -> DType:
    return x.dtype if x.dtype.is_floating_point else int64


class Scan(Op, frozen=True):
    axis: int
    reverse: bool = False
    """Whether it runs from the last element to the first."""

    batched = on_later_axes

    def infer(self, x: Typed, *others: Typed) -> TensorType:
        check_axes(self, (self.axis,), x)
        if others:
            statistic_type(self, (), x, *others)
        return TensorType(x.shape, _accumulated(x))


class CumulativeSum(Scan, Linear, frozen=True):
    """The sum of each element and all before it. Integers and bool sum to int64."""

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return e(CumulativeSum(self.axis, not self.reverse), grad)


def _number(e: Emitter, value: float, beside: Term) -> Term:
    return e.zeros(beside, (), beside.dtype) + value


def _times(e: Emitter, a: Term, b: Term) -> Term:
    """A product in which 0 absorbs an infinity, as it does within a `Recurrence`."""
    product = a * b
    is_absorbed = e(IsNan(), product) & (e(Equal(), a, 0.0) | e(Equal(), b, 0.0))
    return e(Where(), is_absorbed, 0.0, product)


def _delayed(e: Emitter, scan: Scan, x: Term, first: float) -> Term:
    """At each place, the element of `x` that `scan` meets just before it."""
    axis, size = scan.axis, x.shape[scan.axis]
    if size == 0:
        return x
    start = e(Expand(resized(x.shape, axis, 1)), _number(e, first, x))
    rest = e(narrowing(x.shape, axis, int(scan.reverse), size - 1), x)
    return e(Cat(axis), *((rest, start) if scan.reverse else (start, rest)))


class Recurrence(Scan, LongRule, frozen=True):
    """s · scale, where s[i] = factor[i] · s[i - 1] + term[i], from s = 0.

    `s` itself may lie outside the range of the dtype. The others broadcast to `factor`.
    """

    input_names = ("factor", "term", "scale")

    def pulled_back(self, e: Emitter, factor: Term, grad: Term, scale: Term) -> Term:
        """`scale` times the gradient of the terms, given that of `s`."""
        back = Recurrence(self.axis, not self.reverse)
        return e(back, _delayed(e, back, factor, 0.0), grad, scale)

    def _earlier(self, e: Emitter, factor: Term, term: Term) -> Term:
        return _delayed(e, self, e(self, factor, term, _number(e, 1.0, term)), 0.0)

    def reads(self, needs: Needs) -> Iterable[str]:
        return self.input_names

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        factor, term, scale = map(call.values.__getitem__, self.input_names)
        grad, found = only(grads), list[Term | None]([None] * 3)
        if needs[0]:
            found[0] = self.pulled_back(
                e, factor, _times(e, grad, scale), self._earlier(e, factor, term)
            )
        if needs[1]:
            found[1] = self.pulled_back(e, factor, _times(e, grad, scale), _number(e, 1.0, grad))
        if needs[2]:
            found[2] = e(self, factor, term, grad)
        return found

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        factor, term, scale = map(call.values.__getitem__, self.input_names)
        by_factor, by_term, by_scale = tangents
        if by_factor is not None:
            by_term = total([by_term, _times(e, by_factor, self._earlier(e, factor, term))])
        pairs = (by_term, scale), (term, by_scale)
        return (total(e(self, factor, a, b) for a, b in pairs if a is not None and b is not None),)


class CumulativeProduct(Scan, LongRule, frozen=True):
    """The product of each element and all before it. Integers and bool give int64."""

    def reads(self, needs: Needs) -> Iterable[str]:
        return ("x", "out")

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        earlier = _delayed(e, self, call.values["out"], 1.0)
        onward = Recurrence(self.axis, self.reverse)
        return (onward.pulled_back(e, call.values["x"], only(grads), earlier),)

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        x, term = (
            call.values["x"],
            _times(e, only(tangents), _delayed(e, self, call.values["out"], 1.0)),
        )
        return (e(Recurrence(self.axis, self.reverse), x, term, _number(e, 1.0, x)),)


class Prod(Reduction, Composite, LongRule, frozen=True):
    """The product over `axes`. Integers and bool give int64."""

    def output_dtype(self, x: Typed) -> DType:
        return _accumulated(x)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        x = call.values["x"]
        grad = only(grads) if self.keepdim else e(Reshape(self.kept_shape(x)), only(grads))
        return (e(ProdBackward(self.axes), x, grad),)

    def decompose(self, e: Emitter, x: Term) -> Term:
        shape, count = self.infer(x).shape, self.count(x)
        if count == 0:
            return e(Expand(shape), _number(e, 1.0, x))
        if len(self.axes) == 1:  # The elements can stay where they lie.
            products = e(CumulativeProduct(self.axes[0]), x)
            return e(Reshape(shape), e(narrowing(x.shape, self.axes[0], count - 1, 1), products))
        kept = [axis for axis in range(len(x.shape)) if axis not in self.axes]
        in_rows = (*(x.shape[axis] for axis in kept), count)
        rows = e(Reshape(in_rows), e(Permute((*kept, *self.axes)), x))
        products = e(CumulativeProduct(len(kept)), rows)
        return e(Reshape(shape), e(narrowing(in_rows, len(kept), count - 1, 1), products))


class ProdBackward(Composite, frozen=True):
    """`output_grad`, which keeps `axes`, times the product of all but each element over those."""

    axes: Shape

    input_names = ("x", "output_grad")

    def infer(self, x: Typed, output_grad: Typed) -> TensorType:
        self.require_float(x.dtype)
        self.require_like("output_grad", output_grad, "product", Prod(self.axes, True).infer(x))
        return TensorType(x.shape, x.dtype)

    def decompose(self, e: Emitter, x: Term, grad: Term) -> Term:
        (found,) = e.vjp(Prod(self.axes, True).decompose, [x], [grad], (True,))
        return e.zeros(x, x.shape, x.dtype) if found is None else found
