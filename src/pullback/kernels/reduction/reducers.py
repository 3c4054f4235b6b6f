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
from pullback.lang import Value
from pullback.ops.arithmetic import Maximum, Minimum
from pullback.ops.normalization import Projections

State = Sequence[Value]


@dataclass(frozen=True)
class Reducer:
    """A sum, which the others vary."""

    dtype: DType
    """Of the totals and of the states."""

    is_shifted: ClassVar[bool] = False
    """Whether `terms` and `close` are also given the first element of the run."""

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

    def close(self, totals: State, count: Value, *first: Value) -> State:
        return totals

    def merge(self, a: State, b: State) -> State:
        return self.add(a, b)

    def finish(self, state: State, *numbers: Value) -> State:
        """A number, if there is one, is a factor."""
        return [math.prod(numbers, start=value) for value in state]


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
class MomentSums(Reducer):
    """Mean and variance in one pass, however far the mean is from zero.

    A run sums distances from its own first element, and their squares. That element is one of a
    few, so little cancels. A state is a count, a mean and the sum of squared distances from it,
    and merges by the formula of Chan, Golub and LeVeque.
    """

    is_shifted = True

    @property
    def empty_totals(self) -> tuple[Number, ...]:
        return (0, 0)

    @property
    def empty_state(self) -> tuple[Number, ...]:
        return (0, 0, 0)

    def terms(self, *values: Value) -> State:
        x, first = super().terms(*values)
        return x - first, (x - first) * (x - first)

    def close(self, totals: State, count: Value, *first: Value) -> State:
        (distances, squares), count = totals, count.to(self.dtype)
        offset = distances * (1.0 / lang.maximum(count, 1.0))
        spread = lang.maximum(0.0, squares - distances * offset)
        return count.splat(offset.lanes), first[0].to(self.dtype) + offset, spread

    def merge(self, a: State, b: State) -> State:
        count, gap = a[0] + b[0], b[1] - a[1]
        step = gap * (b[0] / lang.maximum(count, 1.0))
        return count, a[1] + step, a[2] + b[2] + gap * (step * a[0])

    def finish(self, state: State, *numbers: Value) -> State:
        (count, mean, spread), (eps,) = state, numbers
        return mean, spread / count, 1.0 / lang.sqrt(spread / count + eps)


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
