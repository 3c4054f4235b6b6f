"""The mathematics of each reduction, apart from any schedule.

A thread adds up the `terms` of a run of elements, and `close`s its totals into a state. States
`merge`, within a workgroup and in later passes, and the last one is `finish`ed into the results.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import ClassVar

from pullback import lang
from pullback.dtypes import DType, Number, integer_range
from pullback.kernels.common.keys import key_of, turned
from pullback.kernels.reduction.unbounded import Unbounded, largest_exponent
from pullback.lang import Value
from pullback.ops.arithmetic import Maximum, Minimum
from pullback.ops.normalization import Projections

State = Sequence[Value]

_SUM_SCALE = 2.0**-40
"""No sum of terms that are scaled by this overflows."""


def _square_scale(dtype: DType) -> float:
    """No sum of squares overflows if its terms are scaled by this, or underflows if divided."""
    return 2.0 ** -(largest_exponent(dtype) * 7 // 10)


def _scaled_square(x: Value) -> Value:
    """Small values count for nothing here. They are raised, since subnormals slow a CPU."""
    floor = 2.0 ** (largest_exponent(x.dtype) // 4)
    scaled = lang.opaque(lang.maximum(floor, abs(x)) * _square_scale(x.dtype))
    return scaled * scaled


def _unscaled(square: Value, scale: Value | float) -> Value:
    return lang.opaque(square * (1.0 / scale)) * (1.0 / scale)


@dataclass(frozen=True)
class Reducer:
    """A sum, which the others vary."""

    dtype: DType
    """Of the totals and of the states."""

    is_shifted: ClassVar[bool] = False
    """Whether `terms` and `close` are also given the first element of the run."""
    takes_positions: ClassVar[bool] = False
    """Whether `terms` is also given each element's position on the one axis that is reduced."""

    @property
    def empty_totals(self) -> tuple[Number, ...]:
        return (0,)

    @property
    def empty_state(self) -> tuple[Number, ...]:
        return self.empty_totals

    def terms(self, *values: Value) -> State:
        return [value.to(self.dtype) for value in values]

    def add(self, a: State, b: State) -> State:
        return [x + y for x, y in zip(a, b, strict=True)]

    def add_lanes(self, totals: State) -> State:
        while half := totals[0].lanes // 2:
            halves = (range(half), range(half, 2 * half))
            totals = self.add(*([lang.shuffle(x, x, h) for x in totals] for h in halves))
        return totals

    def close(self, totals: State, count: Value, *first: Value) -> State:
        return totals

    def merge(self, a: State, b: State) -> State:
        return self.add(a, b)

    def finish(self, state: State, *numbers: Value) -> State:
        """A number, if there is one, is a factor."""
        return [math.prod(numbers, start=value) for value in state]


@dataclass(frozen=True)
class GuardedSum(Reducer):
    """Also sums its terms scaled down, for a result that fits although a part of it does not."""

    @property
    def empty_totals(self) -> tuple[Number, ...]:
        return (0, 0)

    def terms(self, *values: Value) -> State:
        (x,) = super().terms(*values)
        return x, lang.opaque(x * _SUM_SCALE)

    def finish(self, state: State, *numbers: Value) -> State:
        plain, scaled = super().finish(state, *numbers)
        return [lang.where(lang.isfinite(plain), plain, lang.opaque(scaled) * (1 / _SUM_SCALE))]


@dataclass(frozen=True)
class ProductSum(Reducer):
    def terms(self, *values: Value) -> State:
        return super().terms(values[0] * values[1])


@dataclass(frozen=True)
class PlainProduct(Reducer):
    @property
    def empty_totals(self) -> tuple[Number, ...]:
        return (1,)

    def add(self, a: State, b: State) -> State:
        return [a[0] * b[0]]


@dataclass(frozen=True)
class Product(Reducer):
    """Its state is an `Unbounded` number, so the order of the factors never makes it overflow."""

    @property
    def empty_totals(self) -> tuple[Number, ...]:
        return (1, 0)

    def terms(self, *values: Value) -> State:
        return Unbounded.of(*super().terms(*values))

    def add(self, a: State, b: State) -> State:
        return Unbounded(*a).times(Unbounded(*b))

    def finish(self, state: State, *numbers: Value) -> State:
        return [Unbounded(*state).rounded()]


@dataclass(frozen=True)
class RoomyProduct(Product):
    """Of narrower floats in float64, whose exponent need be taken apart only now and then."""

    def terms(self, *values: Value) -> State:
        return values[0].to(self.dtype), lang.constant(0.0, self.dtype)

    def add(self, a: State, b: State) -> State:
        k, product = lang.current_builder.get(), a[0] * b[0]
        state = [k.variable(x, lanes=product.lanes) for x in (product, a[1] + b[1])]
        with k.when(lang.any_lane((abs(product) > 2.0**500) | (abs(product) < 2.0**-500))):
            state[0].value, gained = Unbounded.of(product)
            state[1].value += gained
        return [x.value for x in state]

    def finish(self, state: State, *numbers: Value) -> State:
        mantissa, gained = Unbounded.of(state[0])
        return super().finish((mantissa, state[1] + gained))


@dataclass(frozen=True)
class PlainAffineMaps(Reducer):
    """Composes maps s → factor · s + term, for scans. A zero absorbs even an infinity."""

    @property
    def empty_totals(self) -> tuple[Number, ...]:
        return (1, 0)

    def add(self, a: State, b: State) -> State:
        is_cut = (a[1] == 0.0) | (b[0] == 0.0)
        return a[0] * b[0], lang.where(is_cut, b[1], lang.fma(a[1], b[0], b[1]))

    def finish(self, state: State, *numbers: Value) -> State:
        scale = numbers[0].to(self.dtype)
        return [lang.where((scale == 0.0) | (state[1] == 0.0), 0.0, state[1] * scale)]


@dataclass(frozen=True)
class AffineMaps(Reducer):
    """As `PlainAffineMaps`, in `Unbounded` numbers."""

    @property
    def empty_totals(self) -> tuple[Number, ...]:
        return (1, 0, 0, 0)

    def terms(self, *values: Value) -> State:
        return [part for x in super().terms(*values) for part in Unbounded.of(x)]

    def add(self, a: State, b: State) -> State:
        factor, term = Unbounded(*b[:2]), Unbounded(*b[2:])
        mantissa, exponent = Unbounded(*a[2:]).times(factor)
        carried = Unbounded(lang.where((a[2] == 0.0) | (b[0] == 0.0), 0.0, mantissa), exponent)
        return *Unbounded(*a[:2]).times(factor), *carried.plus(term)

    def finish(self, state: State, *numbers: Value) -> State:
        scale = numbers[0].to(self.dtype)
        product = Unbounded(*state[2:]).times(Unbounded.of(scale))
        return [lang.where((scale == 0.0) | (state[2] == 0.0), 0.0, product.rounded())]


@dataclass(frozen=True)
class SquareSums(Reducer):
    """The squares of the distances from a mean, or from 0, as for `SumSquares`.

    If `is_guarded` it sums them at three scales, after Blue, and takes one that stayed in range.
    It also sums the distances from a mean, to take away what the mean's own rounding added.
    """

    is_guarded: bool
    centred: bool
    root: bool = False

    @property
    def empty_totals(self) -> tuple[Number, ...]:
        return (0,) * (1 + 2 * self.is_guarded + self.centred)

    def terms(self, *values: Value) -> State:
        x, *mean = super().terms(*values)
        distance = x - mean[0] if mean else x
        terms = [distance * distance]
        if self.is_guarded:
            half = x * 0.5 - mean[0] * 0.5 if mean else x * 0.5  # The whole may overflow.
            grown = lang.opaque(distance * (1 / _square_scale(self.dtype)))
            terms += [_scaled_square(half), grown * grown]
        return terms + [distance] * self.centred

    def distances(self, state: State) -> Value:
        """Their sum. It is only a correction, so it is dropped if it has overflowed."""
        return lang.where(lang.isfinite(state[-1]), state[-1], 0.0)

    def scaled(self, state: State, count: Value) -> tuple[Value, Value]:
        """The sum for the distances times some scale, and that scale."""
        squares, scale = state[0], lang.constant(1.0, self.dtype)
        if self.is_guarded:
            small, least = _square_scale(self.dtype), 2.0 ** -(largest_exponent(self.dtype) // 2)
            fits, is_tiny = lang.isfinite(squares), squares < least
            squares = lang.where(is_tiny, state[2], lang.where(fits, squares, state[1]))
            scale = lang.where(is_tiny, 1 / small, lang.where(fits, scale, small / 2))
        if self.centred:
            offset = lang.opaque(self.distances(state) * scale)
            squares = lang.maximum(0.0, squares - offset * (offset / count))
        return squares, scale

    def finish(self, state: State, *numbers: Value) -> State:
        count, divisor = numbers
        squares, scale = self.scaled(state, count)
        share = lang.opaque(squares / divisor)
        return [lang.sqrt(share) / scale if self.root else _unscaled(share, scale)]


@dataclass(frozen=True)
class Extreme(Reducer):
    op: Maximum | Minimum

    @property
    def empty_totals(self) -> tuple[Number, ...]:
        is_float = self.dtype.is_floating_point
        low, high = (-math.inf, math.inf) if is_float else integer_range(self.dtype)
        return (low if isinstance(self.op, Maximum) else high,)

    def add(self, a: State, b: State) -> State:
        return [self.op.formula(*a, *b)]


@dataclass(frozen=True)
class FirstExtreme(Reducer):
    """Of values and their positions. Its state is the best key, and where that first stands."""

    largest: bool

    takes_positions = True

    @property
    def empty_totals(self) -> tuple[Number, ...]:
        return integer_range(self.dtype)

    def terms(self, *values: Value) -> State:
        x, position = values
        return super().terms(key_of(x if self.largest else turned(x)), position)

    def add(self, a: State, b: State) -> State:
        is_later_better = (b[0] > a[0]) | ((b[0] == a[0]) & (b[1] < a[1]))
        return lang.maximum(a[0], b[0]), lang.where(is_later_better, b[1], a[1])

    def finish(self, state: State, *numbers: Value) -> State:
        return state[1:]


@dataclass(frozen=True)
class Peak(Reducer):
    """The largest float, where a NaN will show anyway and so may be missed."""

    @property
    def empty_totals(self) -> tuple[Number, ...]:
        return (-math.inf,)

    def add(self, a: State, b: State) -> State:
        return [lang.maximum(*b, *a)]


@dataclass(frozen=True)
class MomentSums(Reducer):
    """Mean and variance in one pass, however far the mean is from zero.

    A run sums distances from its own first element, and their squares. That element is one of a
    few, so little cancels. A state is a count, a mean and the sum of squared distances from it,
    and merges by the formula of Chan, Golub and LeVeque. If `is_guarded`, the squares are also
    summed scaled down, in case they overflow.
    """

    is_guarded: bool

    is_shifted = True

    @property
    def _scales(self) -> tuple[float, ...]:
        return (1.0, _square_scale(self.dtype)) if self.is_guarded else (1.0,)

    @property
    def empty_totals(self) -> tuple[Number, ...]:
        return (0,) * (1 + len(self._scales))

    @property
    def empty_state(self) -> tuple[Number, ...]:
        return (0, *self.empty_totals)

    def terms(self, *values: Value) -> State:
        x, first = super().terms(*values)
        guard = [_scaled_square(x - first)] if self.is_guarded else []
        return x - first, (x - first) * (x - first), *guard

    def _products(self, a: Value, b: Value) -> State:
        return [lang.opaque(a * scale) * lang.opaque(b * scale) for scale in self._scales]

    def close(self, totals: State, count: Value, *first: Value) -> State:
        (distances, *squares), count = totals, count.to(self.dtype)
        offset = distances * (1.0 / lang.maximum(count, 1.0))
        pairs = zip(squares, self._products(distances, offset), strict=True)
        spreads = [lang.maximum(0.0, whole - part) for whole, part in pairs]
        return count.splat(offset.lanes), first[0].to(self.dtype) + offset, *spreads

    def merge(self, a: State, b: State) -> State:
        count, gap = a[0] + b[0], b[1] - a[1]
        step = gap * (b[0] / lang.maximum(count, 1.0))
        spreads = self.add(self.add(a[2:], b[2:]), self._products(gap, step * a[0]))
        return count, a[1] + step, *spreads

    def finish(self, state: State, *numbers: Value) -> State:
        (count, mean, spread, *guard), (eps,) = state, numbers
        scale = lang.constant(1.0, self.dtype)
        if guard:
            fits = lang.isfinite(spread)
            spread = lang.where(fits, spread, guard[0])
            scale = lang.where(fits, scale, _square_scale(self.dtype))
        return mean, *variance_and_inverse_std(spread / count, scale, eps)


def variance_and_inverse_std(scaled: Value, scale: Value, eps: Value) -> tuple[Value, Value]:
    """From the variance of values that were multiplied by `scale`."""
    if scale.constant == 1:
        return scaled, 1.0 / lang.sqrt(scaled + eps)
    variance = _unscaled(lang.opaque(scaled), scale)
    fits = lang.isfinite(variance) & (eps > 0.0)
    root = lang.sqrt(lang.where(fits, variance + eps, scaled))
    return variance, lang.where(fits, 1.0, scale) / root


@dataclass(frozen=True)
class ProjectionSums(Reducer):
    @property
    def empty_totals(self) -> tuple[Number, ...]:
        return (0, 0)

    def terms(self, *values: Value) -> State:
        return super().terms(*Projections.terms(*values))


@dataclass(frozen=True)
class ExponentialSum(Reducer):
    def terms(self, *values: Value) -> State:
        x, peak = values
        return super().terms(lang.exp(x - peak))


@dataclass(frozen=True)
class Merger(Reducer):
    """Takes up the states that an earlier pass of `of` has left."""

    of: Reducer

    @property
    def empty_totals(self) -> tuple[Number, ...]:
        return self.of.empty_state

    def add(self, a: State, b: State) -> State:
        return self.of.merge(a, b)

    def finish(self, state: State, *numbers: Value) -> State:
        return self.of.finish(state, *numbers)
