"""Where a point's taps fall among the sums of a GPU workgroup's tile."""

import functools
import itertools
import math
import operator
from collections.abc import Sequence
from typing import NamedTuple

from pullback import lang
from pullback.dtypes import int32
from pullback.kernels.sampling.sum_layout import BANKS, SumLayout
from pullback.kernels.sampling.taps import Axis, Footprint
from pullback.kernels.sampling.tiles import tap_places
from pullback.lang import Term, Value


class Row(NamedTuple):
    """A point's taps along the last axis. Those that pass the tile's sides fall in a margin."""

    owned: Value
    indices: Sequence[Value]
    weights: Sequence[Value]


class Frame(NamedTuple):
    """A tile, as one thread sees it."""

    layout: SumLayout
    corner: Sequence[Value]
    shifts: Sequence[Value]
    pitches: Sequence[Value]
    origin: Value
    """The sum for the tile's first pixel and the thread's first channel."""
    team: Value

    def first_row(self, column: Value) -> Value:
        """The index of the sum for a pixel of the first row."""
        return column * self.layout.column_pitch + self.origin

    def rows(self, footprint: Footprint, exists: Value) -> list[Row]:
        *outer, last = footprint.axes
        left, gaps, touches = self._columns(last)
        starts, owned = self._starts(outer, left, touches & exists & ~footprint.lost)
        # For each term of the derivative, the weight of each row and of each column.
        down, along = [], []
        for orders, coefficient in footprint.derivative.items():
            factors = itertools.product(*map(Axis.weights, outer, orders))
            down.append([math.prod(row, start=coefficient) for row in factors])
            along.append(last.weights(orders[-1]))
        if self.layout.turns > 1 and self.layout.lanes > 1:
            marked = [lang.where(own, i, -1) for own, i in zip(owned, starts, strict=True)]
            starts, *down = (self._in_turn(values, starts) for values in (marked, *down))
            owned = [start >= 0 for start in starts]
        columns = list(zip(*along, strict=True))
        return [
            Row(own, [start + gap for gap in gaps], [_dot(row, column) for column in columns])
            for own, start, *row in zip(owned, starts, *down, strict=True)
        ]

    def _columns(self, axis: Axis) -> tuple[Value, Sequence[Term], Value]:
        """The first tap's column, how far each tap lies from it, and whether any is in the tile."""
        places, pitch = tap_places(axis, self.corner[-1]), self.layout.column_pitch
        width = lang.constant(self.layout.width, places[0].dtype)
        if axis.rule.drops_taps:
            touches = lang.is_inside(places[-1], width + (len(places) - 1))
            return places[0].to(int32), range(0, len(places) * pitch, pitch), touches
        inside = [lang.is_inside(place, width) for place in places]
        columns = [lang.where(*pair, width).to(int32) for pair in zip(inside, places, strict=True)]
        gaps = [(column - columns[0]) * pitch for column in columns]
        return columns[0], gaps, functools.reduce(operator.or_, inside)

    def _starts(
        self, outer: Sequence[Axis], column: Value, touches: Value
    ) -> tuple[list[Value], list[Value]]:
        """The index of each row's first tap, and whether the tile owns the row."""
        starts, owned = [self.first_row(column)], [touches]
        for axis, at, shift, pitch in zip(
            outer, self.corner, self.shifts, self.pitches, strict=False
        ):
            places = tap_places(axis, at)
            starts = [start + (place * pitch).to(int32) for start in starts for place in places]
            owned = [own & lang.is_inside(place, 1 << shift) for own in owned for place in places]
        return starts, owned

    def _in_turn(self, values: list[Value], starts: Sequence[Value]) -> list[Value]:
        """A value for each row, in an order that keeps the runs of a subgroup in different banks.

        Each run has a share of the banks, and begins with the row that lies there. With one channel
        that saves less than it costs.
        """
        turns = self.layout.turns
        shift = (BANKS // turns).bit_length() - 1
        direction, ordered = (self.layout.row_pitch >> shift) % turns, []
        for first in range(0, len(values), turns):
            turn = (self.team >> shift) - (starts[first] >> shift) * direction
            ordered += turned(values[first : first + turns], turn)
        return ordered


def turned(values: list[Value], turn: Value) -> list[Value]:
    """Two or four values, starting from the one numbered `turn`, which wraps round."""
    for step in range(1, len(values) // 2 + 1):
        moved = values[step:] + values[:step]
        values = [lang.where((turn & step) != 0, *pair) for pair in zip(moved, values, strict=True)]
    return values


def _dot(a: Sequence[Value], b: Sequence[Value]) -> Value:
    products = [x * y for x, y in zip(a, b, strict=True)]
    return sum(products[1:], products[0])
