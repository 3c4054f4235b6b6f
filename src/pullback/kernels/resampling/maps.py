"""What each mode of interpolation, and average pooling, does along one axis.

Every output is a weighted mean of a window of inputs, and the windows slide at a constant rate.
Positions are fractions on the host and fixed-point numbers in kernels, so no back end needs
float64 or int64 to place them, and all agree on every window.
"""

from collections.abc import Callable
from dataclasses import dataclass
from fractions import Fraction
from math import ceil, isclose
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import DType, float64, int32, uint32
from pullback.lang import Term, Value
from pullback.ops import cubic
from pullback.ops.resampling import Interpolation
from pullback.planning.arguments import Scalar

Filter = Callable[[Value], Value]
"""The weight of an input, from its distance to the centre of the window."""

_ONE = 1 << 64
"""As a fixed-point position."""
_HALF = Fraction(1, 2)
_DEEP_OVERLAP = 8
"""Boxes over one input, past which a table holds one weight for each box."""
LONG_BOX = 256
"""Inputs in a box, past which it does so too."""


def _box(distance: Value) -> Value:
    return lang.constant(1, distance.dtype, distance.lanes)


def _triangle(distance: Value) -> Value:
    return lang.maximum(1 - distance, 0)


@dataclass(frozen=True)
class _Cubic:
    """Keys's cubic, with this slope at distance 1."""

    slope: float

    def __call__(self, distance: Value) -> Value:
        near, far = cubic.near(distance, self.slope), cubic.far(distance, self.slope)
        return lang.where(distance < 1, near, lang.where(distance < 2, far, 0))


class _Fixed(NamedTuple):
    """A whole part and two words of fraction: `Scalar`s in a planner, and values in a kernel."""

    whole: Any
    high: Any
    low: Any

    @staticmethod
    def of(number: Fraction) -> "_Fixed":
        """Rounds up, so that a position which is a whole number has that number as its floor."""
        whole, fraction = divmod(ceil(number * _ONE), _ONE)
        high, low = divmod(fraction, 1 << 32)
        return _Fixed(Scalar(whole, int32), Scalar(high, uint32), Scalar(low, uint32))

    def plus(self, count: Value, step: "_Fixed") -> "_Fixed":
        """self + count * step, exactly."""
        times = count.to(uint32)
        low = times * step.low + self.low
        carried = lang.mul_high(times, step.low) + (low < self.low).to(uint32)
        partial = times * step.high + carried
        high = partial + self.high
        carries = (partial < carried).to(int32) + (high < partial).to(int32)
        whole = count * step.whole + lang.mul_high(times, step.high).to(int32)
        return _Fixed(self.whole + whole + carries, high, low)

    def fraction(self, dtype: DType) -> Value:
        high: Value = self.high.to(dtype) * 2.0**-32
        return high + self.low.to(dtype) * 2.0**-64 if dtype is float64 else high


@dataclass(frozen=True)
class AxisMap:
    """Output o reads the inputs from floor(left + o * step), up to floor(right + o * step).

    Their weights are `filter` of their distance to centre + o * step, in units of `stretch`, and
    are scaled to sum to 1. Inputs beyond the ends are left out, unless `replicates`.

    Pooling scales its box in other ways: by a given `divisor`, or as if there were `zeros` more
    inputs beyond each end.
    """

    inputs: int
    outputs: int
    step: Fraction
    left: Fraction
    right: Fraction
    filter: Filter = _box
    centre: Fraction = Fraction(0)
    stretch: Fraction = Fraction(1)
    replicates: bool = False
    zeros: int = 0
    divisor: int | None = None

    @property
    def is_deep_box(self) -> bool:
        """Whether boxes are so long, or so many overlap, that each should have just one weight."""
        most = min(_DEEP_OVERLAP * max(self.step, Fraction(1)), Fraction(LONG_BOX))
        return self.filter is _box and self.right - self.left > most

    def reach(self, count: int, *, transposed: bool) -> int:
        """The most elements that `count` neighbouring results read between them."""
        step, left, right = (ceil(x * _ONE) for x in (self.step, self.left, self.right))
        if not transposed:
            return min(ceil(Fraction((count - 1) * step + right - left, _ONE)), self.inputs)
        return min(ceil(Fraction((count - 1) * _ONE + right - left, step)), self.outputs)

    def readers(self) -> "Readers":
        rate = 1 / self.step
        ended, begun = (_Fixed.of((1 - edge) * rate) for edge in (self.right, self.left))
        sizes = Scalar(self.inputs, int32), Scalar(self.outputs, int32)
        return Readers(*sizes, _Fixed.of(rate), ended, begun, self.is_deep_box)

    def windows(self, dtype: DType) -> "Windows":
        positions = (_Fixed.of(x) for x in (self.step, self.left, self.right, self.centre))
        step, left, right, centre = positions
        sizes = Scalar(self.inputs, int32), Scalar(self.outputs, int32)
        shrink = Scalar(float(1 / self.stretch), dtype)
        zeros = Scalar(self.zeros, int32) if self.zeros or self.is_deep_box else None
        divisor = None if self.divisor is None else Scalar(float(self.divisor), dtype)
        weighing = shrink, self.filter, self.replicates, zeros, divisor
        return Windows._make((*sizes, step, left, right, centre, *weighing))


class Windows(NamedTuple):
    """An `AxisMap` as a kernel sees it."""

    inputs: Any
    outputs: Any
    step: _Fixed
    left: _Fixed
    right: _Fixed
    centre: _Fixed
    shrink: Any
    filter: Filter
    replicates: bool
    zeros: Any
    divisor: Any

    def bounds(self, output: Value, margin: Term = 0) -> tuple[Value, Value]:
        """The first input that `output` reads, and one past the last."""
        first, end = (edge.plus(output, self.step).whole for edge in (self.left, self.right))
        return lang.maximum(first, -margin), lang.minimum(end, self.inputs + margin)

    def scale(self, output: Value, total: Value) -> Value:
        """What divides the weights of `output`, which add up to `total`."""
        if self.divisor is not None:
            return lang.lift(self.divisor, total.dtype)
        if self.zeros is not None:
            first, end = self.bounds(output, self.zeros)
            return (end - first).to(total.dtype)
        return lang.where(total == 0, 1, total)

    def weigher(self, output: Value) -> Callable[[Value], Value]:
        """The weight that `output` gives to an input in its window, before scaling."""
        dtype = self.shrink.dtype
        centre = self.centre.plus(output, self.step)
        fraction = centre.fraction(dtype)

        def filtered(source: Value) -> Value:
            return self.filter(abs((source - centre.whole).to(dtype) - fraction) * self.shrink)

        def with_copies(source: Value) -> Value:
            before = lang.where(source == 0, filtered(source - 1) + filtered(source - 2), 0)
            after = filtered(source + 1) + filtered(source + 2)
            return filtered(source) + before + lang.where(source == self.inputs - 1, after, 0)

        return with_copies if self.replicates else filtered


class Readers(NamedTuple):
    """The edges of an `AxisMap`'s windows, solved for the output."""

    inputs: Any
    outputs: Any
    rate: _Fixed
    ended: _Fixed
    begun: _Fixed
    is_deep_box: bool

    def estimates(self, source: Value) -> tuple[Value, Value]:
        """How many windows have ended by `source`, and how many have begun; or one fewer."""
        ended, begun = (edge.plus(source, self.rate).whole for edge in (self.ended, self.begun))
        return lang.clamp(ended, 0, self.outputs), lang.clamp(begun, 0, self.outputs)


def _as_meant(factor: float) -> Fraction:
    """11/10 for 1.1, whose binary value would put output 11 just short of input 10."""
    simple = Fraction(factor).limit_denominator(1 << 20)
    return simple if isclose(simple, factor, rel_tol=2**-51) else Fraction(factor)


def area_map(inputs: int, outputs: int) -> AxisMap:
    """Each output is the mean of the inputs that its share of the axis touches."""
    step = Fraction(inputs, outputs)
    # On multiples of 1/d, adding 1 - 1/d turns a floor into a ceiling.
    return AxisMap(inputs, outputs, step, Fraction(0), step + 1 - Fraction(1, step.denominator))


def interpolation_map(
    op: Interpolation, inputs: int, outputs: int, factor: float | None
) -> AxisMap | None:
    """The map of one axis, or None if it leaves the axis as it is."""
    step = Fraction(inputs, outputs) if factor is None else 1 / _as_meant(factor)
    if op.align_corners and inputs > 1:
        step = Fraction(inputs - 1, outputs - 1) if outputs > 1 else Fraction(0)
    # As in PyTorch, these modes ignore a factor that is too near 1 to change the size.
    if inputs == outputs and (step == 1 or op.mode == "linear" or op.antialias):
        return None
    if op.mode == "area":
        return area_map(inputs, outputs)
    if op.mode in ("nearest", "nearest-exact"):
        left = Fraction(0) if op.mode == "nearest" else step / 2
        return AxisMap(inputs, outputs, step, left, left + 1)
    # PyTorch's antialiased filters take the step from `align_corners`, but not the origin.
    centre = Fraction(0) if op.align_corners and not op.antialias else step / 2 - _HALF
    stretch = max(step, Fraction(1)) if op.antialias else Fraction(1)
    radius, shape = 1, _triangle
    if op.mode == "cubic":
        radius, shape = 2, _Cubic(cubic.ANTIALIASED_SLOPE if op.antialias else cubic.SLOPE)
    left, right = (centre + 1 + side * radius * stretch for side in (-1, 1))
    replicates = op.mode == "cubic" and not op.antialias
    step = step or Fraction(1)  # A single output takes no step, so any will do.
    return AxisMap(inputs, outputs, step, left, right, shape, centre, stretch, replicates)
