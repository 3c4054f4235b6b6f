"""The mathematics of sampling: from coordinates to taps and weights, for every mode and padding.

A position is held as an integer cell and a fraction, so its precision does not fall with its
distance from the origin. Everything here works lane by lane, on scalars or vectors.
"""

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace

from numpy.polynomial import Polynomial

from pullback import lang
from pullback.dtypes import DType, float64
from pullback.lang import Builder, Term, Value
from pullback.ops import cubic
from pullback.ops.sampling import Coordinates, Mode, Padding

# Each tap's weight as a polynomial in the fraction, lowest power first.
_WEIGHTS: dict[str, tuple[tuple[float, ...], ...]] = {
    "nearest": ((1,),),
    "linear": ((1, -1), (0, 1)),
    **{
        mode: tuple(tuple(x.coef.tolist()) for x in weigh(Polynomial([0, 1])))
        for mode, weigh in cubic.TAP_WEIGHTS.items()
    },
}
_FAR = 8
"""This many pixels, or normalized units, from the origin no tap meets even a 1-pixel image."""

Derivative = dict[tuple[int, ...], Value]
"""A sum of partial derivatives: the coefficient for each choice of an order on every axis."""


@dataclass(frozen=True)
class Rule:
    """What specialises a sampling kernel."""

    mode: Mode
    padding: Padding
    align_corners: bool
    coordinates: Coordinates
    dtype: DType
    """Of coordinates, weights and arithmetic."""
    index: DType
    """Of cells, and of offsets within one channel of an image."""
    propagate_nan: bool = True

    @property
    def width(self) -> int:
        """The taps on one axis."""
        return len(_WEIGHTS[self.mode])

    @property
    def is_cubic(self) -> bool:
        return self.mode in cubic.TAP_WEIGHTS

    @property
    def margin(self) -> int:
        """The pixels beside a tile of sums, in which the taps land that it does not own."""
        return max(self.width - 1, 1)

    @property
    def drops_taps(self) -> bool:
        """Whether a tap outside the image counts for nothing, rather than moving inside."""
        return self.padding == "zeros" or (self.mode == "linear" and self.padding != "circular")

    @property
    def is_periodic(self) -> bool:
        return self.padding in ("reflection", "circular")


@dataclass(frozen=True)
class Axis:
    """Where a point lies on one axis. The taps are `first` and those after it, before padding."""

    rule: Rule
    size: Value
    first: Value
    fraction: Value
    slope: Value
    """Pixels moved for each unit of the coordinate: negative in a mirror image, 0 where clipped."""

    @property
    def is_interior(self) -> Value:
        return lang.is_inside(self.first, lang.maximum(self.size - (self.rule.width - 1), 0))

    @property
    def touches(self) -> Value:
        """Whether any tap lies in the image before padding."""
        reach = self.rule.width - 1
        return lang.is_inside(self.first + reach, self.size + reach)

    def taps(self) -> list[tuple[Value, Value | None]]:
        """Each tap's pixel, which is always safe to read, and whether the tap really meets it."""
        rule, size, taps = self.rule, self.size, []
        for step in range(rule.width):
            index = self.first + step
            if rule.padding == "circular":
                index = _wrapped(index, size)
            elif rule.padding == "reflection" and rule.is_cubic:
                index = lang.where(index >= size, _mirror(rule, size) - index, index)
                index = lang.where(index < 0, (0 if rule.align_corners else -1) - index, index)
            pixel = lang.clamp(index, 0, size - 1)
            taps.append((pixel, lang.is_inside(index, size) if rule.drops_taps else None))
        return taps

    def weights(self, order: int = 0) -> list[Value]:
        """Each tap's weight, differentiated `order` times in the fraction."""
        weights = []
        for polynomial in _WEIGHTS[self.rule.mode]:
            *rest, leading = (c * math.perm(n, order) for n, c in enumerate(polynomial))
            weight = lang.constant(leading, self.rule.dtype)
            for c in reversed(rest[order:]):
                weight = lang.fma(weight, self.fraction, c) if c else weight * self.fraction
            weights.append(weight)
        return weights

    def covered(self, order: int) -> Value:
        """The weight of the taps inside the image. It is exact where they are all or none."""
        meets = [lang.all_of([meets]) for _, meets in self.taps()]
        missed = (lang.where(m, 0.0, w) for m, w in zip(meets, self.weights(order), strict=True))
        return lang.where(functools.reduce(operator.or_, meets), (order == 0) - _sum(missed), 0.0)


@dataclass(frozen=True)
class Footprint:
    """A point's taps. Lists with an item for each tap are row-major over the axes."""

    axes: tuple[Axis, ...]
    lost: Value
    """The point has no position. It samples NaN, and splats nothing."""
    derivative: Derivative
    """Of the weights, in pixels. Plain sampling has order 0 on every axis."""

    @property
    def rule(self) -> Rule:
        return self.axes[0].rule

    def map(self, function: Callable[[Value], Value]) -> "Footprint":
        """The footprint with `function` applied to each value that differs between points."""
        axes = tuple(
            replace(
                a, first=function(a.first), fraction=function(a.fraction), slope=function(a.slope)
            )
            for a in self.axes
        )
        derivative = {orders: function(c) for orders, c in self.derivative.items()}
        return Footprint(axes, function(self.lost), derivative)

    def corner(self, strides: Sequence[Term]) -> Value:
        """The offset of the first tap, for a point that needs no padding."""
        pairs = zip(self.axes, strides, strict=True)
        return _sum(axis.first * lang.lift(stride, self.rule.index) for axis, stride in pairs)

    def steps(self, strides: Sequence[Term]) -> list[Term]:
        """How far each tap of such a point lies from the first."""
        taps = itertools.product(range(self.rule.width), repeat=len(strides))
        return [sum(map(operator.mul, strides, tap)) for tap in taps]

    def offsets(self, strides: Sequence[Value]) -> list[Value]:
        pairs = zip(self.axes, strides, strict=True)
        steps = [[i * stride.to(i.dtype) for i, _ in axis.taps()] for axis, stride in pairs]
        return [_sum(tap) for tap in itertools.product(*steps)]

    def meets(self) -> list[Value]:
        flags = [[meets for _, meets in axis.taps()] for axis in self.axes]
        return [lang.all_of(tap) for tap in itertools.product(*flags)]

    def weights(self) -> list[Value]:
        """Each tap's weight, for a footprint whose `derivative` is not empty."""
        terms = []
        for orders, coefficient in self.derivative.items():
            factors = map(Axis.weights, self.axes, orders)
            terms.append([_product(tap) for tap in itertools.product([coefficient], *factors)])
        return [_sum(tap) for tap in zip(*terms, strict=True)]

    def interpolate(self, values: Sequence[Value], derivative: Derivative) -> Value:
        """Weighs a value for each tap, one axis at a time."""
        terms = []
        for orders, coefficient in derivative.items():
            left = values
            for axis, order in zip(self.axes[::-1], orders[::-1], strict=True):
                weights = axis.weights(order)
                starts = range(0, len(left), len(weights))
                left = [_dot(weights, left[at : at + len(weights)]) for at in starts]
            terms.append(coefficient * left[0])
        return _sum(terms) if terms else lang.constant(0, values[0].dtype, values[0].lanes)

    def filled(self, fill: Value, derivative: Derivative) -> Value:
        """What the taps outside the image add. A fill of NaN does not leak through zero weights."""
        share = lang.constant(0, fill.dtype)
        for orders, coefficient in derivative.items():
            covered = _product(map(Axis.covered, self.axes, orders))
            share += coefficient * ((not any(orders)) - covered)
        return lang.where(share == 0.0, 0.0, fill * share)

    def raised(self, axis: int) -> Derivative:
        """`derivative`, differentiated once more on `axis`. Terms that vanish are left out."""
        return {
            (*orders[:axis], orders[axis] + 1, *orders[axis + 1 :]): coefficient
            for orders, coefficient in self.derivative.items()
            if orders[axis] + 1 < self.rule.width
        }

    def along(self, direction: Sequence[Value]) -> "Footprint":
        """The footprint of the derivative along `direction`."""
        derivative: Derivative = {}
        for at, (axis, step) in enumerate(zip(self.axes, direction, strict=True)):
            for orders, coefficient in self.raised(at).items():
                term = coefficient * (step * axis.slope)
                derivative[orders] = derivative[orders] + term if orders in derivative else term
        return replace(self, derivative=derivative)


def weight_bound(rule: Rule, rank: int, order: int) -> float:
    """Bounds the summed size of a point's weights, after `order` derivatives of unit length."""
    polynomials = _WEIGHTS[rule.mode]

    def on_one_axis(m: int) -> float:
        loose = sum(abs(c) * math.perm(n, m) for p in polynomials for n, c in enumerate(p))
        return loose if m else 1.5

    orders = itertools.product(range(order + 1), repeat=rank)
    return max(math.prod(map(on_one_axis, each)) for each in orders if sum(each) == order)


def pixels_per_unit(rule: Rule, size: Value) -> Value:
    if rule.coordinates != "normalized":
        return lang.constant(1, rule.dtype)
    return (size - int(rule.align_corners)).to(rule.dtype) * 0.5


def locate(
    k: Builder, rule: Rule, point: Sequence[Value], origin: Sequence[Value], sizes: Sequence[Value]
) -> Footprint:
    """The footprint of `point` + `origin`. All three sequences are in the order of the axes."""
    axes, losses = [], []
    for x, start, size in zip(point, origin, sizes, strict=True):
        losses.append(~lang.isfinite(x) if rule.is_periodic else lang.isnan(x))
        safe = lang.where(losses[-1], 0.0, x) if rule.is_periodic else x
        axes.append(_axis(k, rule, safe, start.to(rule.index), size.to(rule.index)))
    if not rule.propagate_nan:
        axes, losses = [*map(_parked, axes, losses)], [losses[0] & False]
    plain = {(0,) * len(axes): lang.constant(1, rule.dtype)}
    return Footprint(tuple(axes), functools.reduce(operator.or_, losses), plain)


def _parked(axis: Axis, is_lost: Value) -> Axis:
    """Holds a coordinate with no position outside the image, or else at its first pixel."""
    first = -_FAR if axis.rule.padding == "zeros" else -((axis.rule.width - 1) // 2)
    return replace(
        axis,
        first=lang.where(is_lost, first, axis.first),
        fraction=lang.where(is_lost, 0.0, axis.fraction),
        slope=lang.where(is_lost, 0.0, axis.slope),
    )


def _axis(k: Builder, rule: Rule, x: Value, start: Value, size: Value) -> Axis:
    slope = pixels_per_unit(rule, size)
    if rule.coordinates == "normalized":
        start, whole, fraction = _unnormalized(k, rule, x, size)
    else:
        near = x if rule.is_periodic else _within(x, 2.0 ** (8 * rule.index.itemsize - 3))
        whole = lang.floor(near)
        fraction = near - whole
    if rule.is_periodic:
        period = size if rule.padding == "circular" else _mirror_period(rule, size)
        cell = _wrapped(start + _remainder(k, whole, period.to(rule.dtype)).to(rule.index), period)
    else:
        cell = start + whole.to(rule.index)
    axis = Axis(rule, size, cell, fraction, slope)
    if rule.padding == "reflection":
        axis = _reflected(axis)
    if rule.padding == "border" or (rule.padding == "reflection" and not rule.is_cubic):
        axis = _clipped(axis)
    if rule.padding == "zeros" and rule.coordinates == "normalized" and rule.align_corners:
        # On an axis of one pixel every finite coordinate is that pixel, but infinity is outside.
        axis = replace(axis, first=lang.where(lang.isfinite(x), axis.first, -_FAR))
    if rule.mode == "nearest":
        to_even = (axis.fraction == 0.5) & ((axis.first & 1) == 1)
        return replace(axis, first=axis.first + ((axis.fraction > 0.5) | to_even).to(rule.index))
    return replace(axis, first=axis.first - (rule.width // 2 - 1))


def _unnormalized(k: Builder, rule: Rule, x: Value, size: Value) -> tuple[Value, Value, Value]:
    """A position in pixels, as the sum of an integer, a whole float and a fraction."""
    scale = pixels_per_unit(rule, size)
    if not rule.is_periodic:
        x = _within(x, _FAR)
    elif rule.padding == "circular" and rule.align_corners:
        x = _remainder(k, x, size.to(rule.dtype) * 2.0)
    else:
        x = _remainder(k, x, lang.constant(4, rule.dtype))
    if rule.dtype is float64:  # Rounded as PyTorch rounds, so that ties fall on the same side.
        position = (x + 1.0) * scale - (0.0 if rule.align_corners else 0.5)
        return lang.constant(0, rule.index), lang.floor(position), position - lang.floor(position)
    half = ((size - 1) & 1).to(rule.dtype) * 0.5
    whole = lang.floor(lang.fma(x, scale, half))
    fraction = lang.fma(x, scale, half - whole)  # Rounded once, and only to a fraction's precision.
    carry = lang.floor(fraction)
    if rule.is_periodic:
        return ((size - 1) >> 1) + carry.to(rule.index), whole, fraction - carry
    return (size - 1) >> 1, whole + carry, fraction - carry


def _within(x: Value, reach: float) -> Value:
    """`x`, no further than `reach` from 0. NaN becomes a number too."""
    return lang.minimum(lang.maximum(x, -reach), reach)


def _remainder(k: Builder, x: Value, period: Value) -> Value:
    """C's fmod of a finite `x`, by binary long division, in which every step is exact."""
    left = k.variable(x)
    with k.when(lang.any_lane(abs(x) >= period)):
        left.value, step = abs(x), k.variable(period, lanes=x.lanes)
        with k.loop():
            grows = step.value <= abs(x) * 0.5
            k.break_if(~lang.any_lane(grows))
            step.value = lang.where(grows, step.value * 2.0, step.value)
        with k.loop():
            k.break_if(~lang.any_lane(left.value >= period))
            left.value -= lang.where(left.value >= step.value, step.value, 0.0)
            step.value = lang.maximum(step.value * 0.5, period)
        left.value = lang.where(x < 0.0, -left.value, left.value)
    return left.value


def _wrapped(index: Value, period: Value) -> Value:
    """An index that is at most one period outside, brought inside."""
    return lang.where(index < 0, index + period, lang.where(index >= period, index - period, index))


def _mirror(rule: Rule, size: Value) -> Value:
    """Twice the position of the far mirror: the last pixel's centre, or its outer edge."""
    return size * 2 - (2 if rule.align_corners else 1)


def _mirror_period(rule: Rule, size: Value) -> Value:
    return lang.maximum(size * 2 - 2, 1) if rule.align_corners else size * 2


def _reflected(axis: Axis) -> Axis:
    rule, cell, fraction = axis.rule, axis.first, axis.fraction
    beyond = cell >= axis.size - int(rule.align_corners)
    splits = beyond & (fraction > 0.0)
    return replace(
        axis,
        first=lang.where(beyond, _mirror(rule, axis.size) - cell - splits.to(cell.dtype), cell),
        fraction=lang.where(splits, 1.0 - fraction, fraction),
        slope=lang.where(beyond, -axis.slope, axis.slope),
    )


def _clipped(axis: Axis) -> Axis:
    """Stops the point at the edge. A cubic one goes on until all its taps are the edge pixel."""
    low, high = (-2, axis.size) if axis.rule.is_cubic else (0, axis.size - 1)
    cell = axis.first
    stops = (cell < low) | (cell >= high) | ((cell == low) & (axis.fraction == 0.0))
    return replace(
        axis,
        first=lang.clamp(cell, low, high),
        fraction=lang.where(stops, 0.0, axis.fraction),
        slope=lang.where(stops, 0.0, axis.slope),
    )


def _sum(values: Iterable[Value]) -> Value:
    return functools.reduce(operator.add, values)


def _product(values: Iterable[Value]) -> Value:
    return functools.reduce(operator.mul, values)


def _dot(weights: Sequence[Value], values: Sequence[Value]) -> Value:
    total = weights[0] * values[0]
    for weight, value in zip(weights[1:], values[1:], strict=True):
        total = lang.fma(weight, value, total)
    return total
