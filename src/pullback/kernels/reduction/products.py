"""The gradient of a product in two passes: the whole product, and then that over each factor.

Factors that are 0 or not finite cannot be divided out, so they are counted, and only their signs
are multiplied. A NaN counts as both a zero and an infinity.
"""

import math
from dataclasses import dataclass

from pullback import lang
from pullback.dtypes import Number, widened
from pullback.kernels.pointwise.elementwise import launch_formula
from pullback.kernels.reduction.planners import product_for_lines, reduce_into
from pullback.kernels.reduction.reducers import Reducer, State
from pullback.kernels.reduction.unbounded import Unbounded
from pullback.lang import Value
from pullback.lang.elementary import has_sign, signed
from pullback.ops.reduction import Sum
from pullback.ops.scans import ProdBackward
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand


def plan_prod_backward(p: PlanBuilder, op: ProdBackward, x: Operand, grad: Operand) -> Operand:
    dtype, product = widened(x.dtype), product_for_lines(p, x.dtype)
    totals = [p.empty(Sum(op.axes).kept_shape(x), dtype, x.order) for _ in range(4)]
    reduce_into(p, _CountedProduct(product.dtype, product), [x], totals, [], "prod")
    out = p.empty(x.shape, x.dtype, x.order)
    launch_formula(p, _product_of_others, dtype, [x, grad, *totals], [out], "prod_backward")
    return out


def _parts(x: Value) -> tuple[Value, Value, Value]:
    """What is multiplied, and what it adds to the counts of zeros and of infinities."""
    is_zero, is_infinite = (x == 0.0) | lang.isnan(x), ~lang.isfinite(x)
    sign = signed(lang.constant(1.0, x.dtype), has_sign(x))
    return lang.where(is_zero | is_infinite, sign, x), is_zero.to(x.dtype), is_infinite.to(x.dtype)


@dataclass(frozen=True)
class _CountedProduct(Reducer):
    of: Reducer

    @property
    def empty_totals(self) -> tuple[Number, ...]:
        return (*self.of.empty_totals, 0, 0)

    def terms(self, *values: Value) -> State:
        factor, *counts = _parts(values[0])
        return [*self.of.terms(factor), *super().terms(*counts)]

    def add(self, a: State, b: State) -> State:
        return [*self.of.add(a[:2], b[:2]), *super().add(a[2:], b[2:])]

    def finish(self, state: State, *numbers: Value) -> State:
        mantissa, gained = Unbounded.of(state[0])
        return [mantissa, state[1] + gained, *state[2:]]


def _product_of_others(x: Value, grad: Value, *totals: Value) -> list[Value]:
    mantissa, exponent, zeros, infinities = totals
    factor, is_zero, is_infinite = _parts(x)
    own, scale = Unbounded.of(factor), Unbounded.of(grad)
    ratio, gained = Unbounded.of(mantissa * scale.mantissa / own.mantissa)
    regular = Unbounded(ratio, exponent + scale.exponent - own.exponent + gained).rounded()
    has_zero, has_infinity = zeros > is_zero, infinities > is_infinite
    beside_infinity = lang.where(has_zero, math.nan, ratio * math.inf)
    result = lang.where(has_infinity, beside_infinity, lang.where(has_zero, ratio * 0.0, regular))
    return [lang.where(grad == 0.0, 0.0, result)]
