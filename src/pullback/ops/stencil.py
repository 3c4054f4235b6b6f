"""Small filters, alone and fused with the arithmetic around them. Only the compiler makes them.

Tensors are (N, C, spatial). Options always cover three spatial axes, of which a tensor with fewer
has the last.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Literal, NamedTuple, TypeVar

from pullback.graph import Op, Shape, TensorType, Typed
from pullback.ops.fusion import Map
from pullback.ops.reduction import Reduction
from pullback.ops.resampling import PadMode

_T = TypeVar("_T")

MOST_FILTERS = 9
"""In one stencil."""


def three(values: Sequence[_T], missing: _T) -> tuple[_T, ...]:
    """Values for each spatial axis, as three."""
    return (missing,) * (3 - len(values)) + tuple(values)


class Factor(NamedTuple):
    """A box of taps. Unless they are ones, a table holds their weights.

    That has a row for each channel from `first_row` on, or one row for them all.
    """

    taps: Shape
    weights: Literal["ones", "given", "reversed"]
    first_row: int = 0

    @property
    def is_dense(self) -> bool:
        return sum(count > 1 for count in self.taps) > 1


class Filter(Op, frozen=True):
    """Correlates each channel of x with the outer product of `factors`, times `gain`.

    There is one dense factor, or at most one along each axis. The inputs after x are their tables.
    """

    shape: Shape
    factors: tuple[Factor, ...] = ()
    before: Shape = (0, 0, 0)
    """How far before a result's own position its first tap lies."""
    modes: tuple[PadMode, ...] = ("constant",) * 3
    """How x goes on past its ends. The constant is 0."""
    gain: float = 1.0

    @property
    def taps(self) -> Shape:
        return tuple(max((x.taps[axis] for x in self.factors), default=1) for axis in range(3))

    @property
    def is_dense(self) -> bool:
        return any(factor.is_dense for factor in self.factors)

    def kind(self, x: Typed) -> Hashable:
        """What filters must have in common to share a stencil."""
        return self.shape, self.modes, self.is_dense, x.shape[2:], x.dtype

    def output_types(self, *inputs: Typed) -> tuple[TensorType, ...]:
        return (TensorType(self.shape, inputs[0].dtype),)


def joint_window(filters: Sequence[Filter]) -> tuple[Shape, Shape]:
    """The `before` and the `taps` of the least window that holds those of all the filters."""
    before = tuple(max(x.before[axis] for x in filters) for axis in range(3))
    after = (max(x.taps[axis] - x.before[axis] for x in filters) for axis in range(3))
    return before, tuple(a + b for a, b in zip(before, after, strict=True))


class Stencil(Op, frozen=True):
    """`prologue` gives an input to each of `filters`, and `epilogue` takes their results.

    Its inputs are those of the prologue, then the weights, and then the others of the epilogue. Its
    outputs are those of the epilogue.
    """

    prologue: Map
    filters: tuple[Filter, ...]
    weights: tuple[tuple[int, ...], ...]
    """For each filter, the numbers of its own among the weights."""
    epilogue: Map
    feeds: tuple[int | None, ...]
    """For each input of the epilogue, which filter gives it."""
    totals: tuple[Reduction, ...]
    """The sums or means that are taken of the last outputs, which have one dtype.

    All go over the same axes, and those include every spatial one.
    """

    def split(self, inputs: Sequence[_T]) -> tuple[list[_T], list[_T], list[_T]]:
        first, end = len(self.prologue.placed), len(inputs) - self.feeds.count(None)
        return list(inputs[:first]), list(inputs[first:end]), list(inputs[end:])

    def stored_types(self) -> tuple[TensorType, ...]:
        return self.epilogue.output_types()[: len(self.epilogue.dtypes) - len(self.totals)]

    def output_types(self, *inputs: Typed) -> tuple[TensorType, ...]:
        summed = self.epilogue.output_types()[-1]
        return (*self.stored_types(), *(total.infer(summed) for total in self.totals))

    def __repr__(self) -> str:
        taps = "×".join(map(str, joint_window(self.filters)[1]))
        return f"{len(self.filters)} × Filter({taps}) of {self.prologue!r} then {self.epilogue!r}"
