"""How a CPU task adds the taps of points to the float64 sums of its tile."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from typing import NamedTuple

from pullback import lang
from pullback.dtypes import float64, int32
from pullback.kernels.common.mapping import Position
from pullback.kernels.sampling.bins_cpu import (
    whole_vectors,
)
from pullback.kernels.sampling.points import (
    KernelPoints,
    Spill,
    footprint_of,
    load_point,
)
from pullback.kernels.sampling.taps import Footprint
from pullback.kernels.sampling.tiles import (
    Tiles,
    tap_places,
)
from pullback.lang import Buffer, Builder, Value
from pullback.planning.arguments import TensorRef
from pullback.rounding import ceil_div

_MOST_HELD = 8
"""Registers for the sums of points that share their taps."""


class Form(NamedTuple):
    """What specialises a CPU's splat."""

    lanes: int
    """Points located at once."""
    group: int
    """Channels in a task. Their sums for a pixel form one vector."""
    channel_vectors: bool
    """Whether channels are adjacent in dout and dinput."""
    has_tail: bool
    """Whether the last group is cut short."""


def channel_mask(count: Value, channel: Value, form: Form) -> Value | None:
    left = lang.minimum(count - channel, form.group)
    return lang.first_lanes(form.group, left) if form.has_tail else None


class _Lanes(NamedTuple):
    """The lanes to add of a vector of points, and where their dout lies."""

    first: Value
    end: Value
    origin: Value
    offsets: Buffer | None
    """From `origin`, unless the points are neighbours in a row."""


class OwnTile(NamedTuple):
    """A task's tile, for the group of channels from `channel` on."""

    k: Builder
    points: KernelPoints
    dout: TensorRef
    channel: Value
    form: Form
    sums: Buffer
    tiles: Tiles[Value]
    tile: Sequence[Value]
    strides: Sequence[Value]
    """Of the sums, in pixels."""
    is_listed: bool
    """Whether it is given only points that touch it."""

    def add_span(self, row: Sequence[Value], start: Value, end: Value) -> None:
        """Adds neighbouring points of one row of the grid."""
        for at, first, last in whole_vectors(self.k, self.points, row, start, end, self.form.lanes):
            origin = self.dout.offset((0, *at.coordinates))
            self.add(load_point(self.points, at), _Lanes(first, last, origin, None))

    def add(self, point: Sequence[Sequence[Value]], lanes: _Lanes) -> None:
        """Locates a vector of points, and adds their taps lane by lane, all channels at once."""
        k, points, dout, channel, form, sums, tiles, tile, strides, is_listed = self
        footprint, spill = footprint_of(k, points, point), Spill(k)
        weights = [spill.park(weight.to(float64)) for weight in footprint.weights()]
        places, touches = _cells(footprint, tiles, tile, strides, is_listed=is_listed)
        cells = [(spill.park(place * form.group), step * form.group) for place, step in places]
        adder = _Adder(k, sums, dout, channel, form, spill, weights, cells)
        adder.add(lanes, None if touches is None else spill.park(touches.to(int32)))


def _cells(
    footprint: Footprint,
    tiles: Tiles[Value],
    tile: Sequence[Value],
    strides: Sequence[Value],
    *,
    is_listed: bool,
) -> tuple[list[tuple[Value, lang.Term]], Value | None]:
    """Each tap's pixel among the sums, as a vector plus a scalar; and which points to add.

    A point that is listed for the tile touches it, so its taps stop within the margins.
    """
    rule, axes, touches = footprint.rule, [], [~footprint.lost]
    for axis, shift, at, stride in zip(footprint.axes, tiles.shifts, tile, strides, strict=True):
        start = (at << shift).to(rule.index)
        places = tap_places(axis, start)
        side = lang.minimum((1 << shift).to(rule.index), axis.size - start)
        if rule.drops_taps:
            touches.append(lang.is_inside(places[-1], side + (rule.width - 1)))
        else:
            places = [lang.where(lang.is_inside(place, side), place, -1) for place in places]
        axes.append([place * stride.to(rule.index) for place in places])
    taps = [sum(tap[1:], tap[0]) for tap in itertools.product(*axes)]
    cells: list[tuple[Value, lang.Term]] = [(tap, 0) for tap in taps]
    if rule.drops_taps:
        cells = [(taps[0], step) for step in footprint.steps(strides)]
    return cells, None if is_listed else lang.all_of(touches)


class Singles:
    """Collects points that come one at a time, as on a random grid, to locate them as a vector."""

    def __init__(
        self,
        k: Builder,
        points: KernelPoints,
        dout: TensorRef,
        lanes: int,
        add: Callable[[Sequence[Sequence[Value]], _Lanes], None],
    ) -> None:
        self._k, self._points, self._dout, self._lanes, self._add = k, points, dout, lanes, add
        self._count, self._offsets = k.variable(0, k.index), k.local(k.index, lanes)
        rule, rank = points.rule, len(points.sizes)
        vectors = 1 + (0 if points.directions is None else points.directions.components // rank)
        dtypes = [rule.index, *[rule.dtype] * vectors]
        self._arrays = [[k.local(dtype, lanes) for _ in range(rank)] for dtype in dtypes]
        for array in itertools.chain(*self._arrays):
            array.store(0, lang.constant(0, array.dtype, lanes))

    def push(self, at: Position) -> None:
        lane, values = self._count.value, itertools.chain(*load_point(self._points, at))
        for array, value in zip(itertools.chain(*self._arrays), values, strict=True):
            array[lane] = value
        self._offsets[lane], self._count.value = self._dout.offset((0, *at.coordinates)), lane + 1

    def flush(self, *, is_last: Value) -> None:
        """Adds them, if they fill a vector or no more are coming."""
        k, count = self._k, self._count.value
        with k.when((count == self._lanes) | (is_last & (count > 0))):
            point = [[array.load(0, self._lanes) for array in arrays] for arrays in self._arrays]
            zero = self._count.value = lang.constant(0, k.index)
            self._add(point, _Lanes(zero, count, zero, self._offsets))


class _Adder(NamedTuple):
    """Adds the taps of a vector of points. A tap's cell is a parked vector's lane plus a scalar."""

    k: Builder
    sums: Buffer
    dout: TensorRef
    channel: Value
    form: Form
    spill: Spill
    weights: Sequence[Value]
    cells: Sequence[tuple[Value, lang.Term]]

    def add(self, lanes: _Lanes, touches: Value | None) -> None:
        k, (cell, *others) = self.k, dict(self.cells)
        registers = len(self.cells) * ceil_div(self.form.group, k.target.lanes(float64))
        if others or touches is not None or lanes.offsets or registers > _MOST_HELD:
            self._add_each(lanes, touches)
            return
        with k.when(lang.all_lanes(cell == cell[0])):
            self._add_together(lanes)
        with k.otherwise():
            self._add_each(lanes, None)

    def _add_each(self, lanes: _Lanes, touches: Value | None) -> None:
        k, sums, group = self.k, self.sums, self.form.group
        for lane, values in self._douts(lanes):
            with nullcontext() if touches is None else k.when(self.spill.lane(touches, lane) != 0):
                for index, weight in zip(self._indices(lane), self.weights, strict=True):
                    factor = self.spill.lane(weight, lane)
                    sums.store(index, lang.fma(factor, values, sums.load(index, group)))

    def _add_together(self, lanes: _Lanes) -> None:
        """Points that share their taps, as under a zoom, would wait for each other's stores."""
        group = self.form.group
        totals = [self.k.variable(0, float64, group) for _ in self.weights]
        for lane, values in self._douts(lanes):
            for total, weight in zip(totals, self.weights, strict=True):
                total.value = lang.fma(self.spill.lane(weight, lane), values, total.value)
        for index, total in zip(self._indices(0), totals, strict=True):
            self.sums.store(index, self.sums.load(index, group) + total.value)

    def _indices(self, lane: lang.Term) -> list[Value]:
        starts = {x: self.spill.lane(x, lane).to(self.k.index) for x in dict(self.cells)}
        return [starts[cell] + offset for cell, offset in self.cells]

    def _douts(self, lanes: _Lanes) -> Iterator[tuple[Value, Value]]:
        """Each lane, with its dout. Channels past the last hold anything, and are never written."""
        dout, form = self.dout, self.form
        mask = channel_mask(dout.shape[0], self.channel, form)
        channels = (lang.minimum(self.channel + j, dout.shape[0] - 1) for j in range(form.group))
        bases = [dout.offset((c,)) + lanes.origin for c in channels]
        for lane in self.k.range(lanes.first, lanes.end):
            step = lane * dout.strides[-1] if lanes.offsets is None else lanes.offsets[lane]
            if form.channel_vectors:
                yield lane, dout.buffer.load(bases[0] + step, form.group, mask).to(float64)
            else:
                yield lane, lang.pack([dout.buffer[base + step] for base in bases]).to(float64)
