"""Reading the taps of a CPU's vector of points at fixed steps from the first, even at an edge.

A tap past an edge then reads some other pixel of its channel, which the caller must not count.

In a *run* of lanes, each point lies one pixel after the last. One load then holds a tap of them
all, each in its own lane. A smooth warp has two or three runs in a vector, and reading it so takes
a fraction of the instructions that reading lane by lane does.
"""

from collections.abc import Sequence

from pullback import lang
from pullback.dtypes import int32, widened
from pullback.kernels.sampling.taps import Footprint
from pullback.lang import Buffer, Builder, Term, Value

_LANES_IN_A_RUN = 4
"""On average. With fewer, the loads of whole vectors cost more than they save."""


def _shifts(footprint: Footprint, strides: Sequence[Value]) -> Value:
    """Where a load must start, to hold each point's first tap in that point's lane."""
    corners = footprint.corner(strides)
    return corners - lang.iota(corners.lanes, corners.dtype)


def _later_runs(shifts: Value) -> Value:
    """A bit for each lane that starts a run, but for the first."""
    return lang.lane_bits(shifts != lang.shuffle(shifts, shifts, [0, *range(shifts.lanes - 1)]))


def _can_load(footprint: Footprint, strides: Sequence[Value], starts: Value, count: int) -> Value:
    """For each lane, whether `count` pixels at each step from its start lie within the channel."""
    rule, pairs = footprint.rule, zip(footprint.axes, strides, strict=True)
    room = sum((axis.size - rule.width) * stride.to(rule.index) for axis, stride in pairs)
    ascends = lang.all_of(stride >= 0 for stride in strides)
    return lang.is_inside(starts, lang.where(ascends, lang.maximum(room - count + 2, 0), 0))


def _is_interior(footprint: Footprint) -> Value:
    return lang.all_of(axis.is_interior for axis in footprint.axes)


def lies_in_runs(footprint: Footprint, strides: Sequence[Value]) -> Value:
    shifts = _shifts(footprint, strides)
    is_safe = _can_load(footprint, strides, shifts, shifts.lanes)
    is_plain = None if footprint.rule.drops_taps else _is_interior(footprint)
    are_few = lang.count_bits(_later_runs(shifts)) < max(shifts.lanes // _LANES_IN_A_RUN, 2)
    return are_few & lang.all_lanes(lang.all_of([is_safe, is_plain]))


def stepped_corners(footprint: Footprint, strides: Sequence[Value]) -> tuple[Value, Value]:
    """Where each lane may start its steps, and whether that serves them all."""
    corners, is_interior = footprint.corner(strides), _is_interior(footprint)
    if not footprint.rule.drops_taps:
        return corners, lang.all_lanes(is_interior)
    corners = lang.where(lang.all_of(axis.touches for axis in footprint.axes), corners, 0)
    return corners, lang.all_lanes(is_interior | _can_load(footprint, strides, corners, 1))


class Runs:
    """The points of a vector that `lies_in_runs`."""

    def __init__(self, k: Builder, footprint: Footprint, strides: Sequence[Value]) -> None:
        self._k, shifts = k, _shifts(footprint, strides)
        self._first, self._later, self._lanes = shifts[0], _later_runs(shifts), shifts.lanes
        self._shifts = k.local(shifts.dtype, shifts.lanes)
        self._shifts.store(0, shifts)

    def read(self, buffer: Buffer, places: Sequence[Term]) -> list[Value]:
        """The tap at each of `places` from the first. A run overwrites all lanes from its own."""
        k, lanes, left = self._k, self._lanes, self._k.variable(self._later)
        start = self._first.to(k.index)
        taps = [k.variable(buffer.load(start + x, lanes), widened(buffer.dtype)) for x in places]
        with k.loop():
            k.break_if(left.value == 0)
            lane = lang.count_bits(~left.value & (left.value - 1)).to(int32)
            start, is_own = self._shifts[lane].to(k.index), lang.iota(lanes) >= lane
            for tap, step in zip(taps, places, strict=True):
                tap.value = lang.where(is_own, buffer.load(start + step, lanes), tap.value)
            left.value &= left.value - 1
        return [tap.value for tap in taps]
