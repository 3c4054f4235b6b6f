"""The fixed-point sums that a GPU workgroup holds for one tile and one group of channels."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from pullback import lang
from pullback.dtypes import float32, int32, uint32
from pullback.kernels.common import fixed_point
from pullback.kernels.common.fixed_point import MINUS_INFINITY, NOT_A_NUMBER, PLUS_INFINITY
from pullback.kernels.common.mapping import Position
from pullback.kernels.sampling.pixels import Gradients, write_pixels
from pullback.kernels.sampling.points import (
    KernelPoints,
    load_directions,
    load_field,
    load_footprint,
)
from pullback.kernels.sampling.sum_layout import FLAGS_IN_A_WORD, SumLayout, shared_lanes
from pullback.kernels.sampling.taps import pixels_per_unit, weight_bound
from pullback.kernels.sampling.tile_rows import Frame, Row, turned
from pullback.kernels.sampling.tiles import Tiles
from pullback.kernels.sampling.visitors import Batch
from pullback.lang import Buffer, Builder, Term, Value
from pullback.planning.arguments import TensorRef

_LOADS_IN_FLIGHT = 4
"""Visitors whose dout a thread asks for before it looks at any."""


@dataclass
class TileSums:
    """Each channel is scaled by the largest dout that visits the tile, and by how many do."""

    k: Builder
    layout: SumLayout
    points: KernelPoints
    dout: TensorRef
    tiles: Tiles[Value]
    pitches: Sequence[Value]
    sample: Value
    tile: Sequence[Value]
    group_number: Value

    def __post_init__(self) -> None:
        """All threads must get here, and pass a barrier before they use the sums."""
        k, layout = self.k, self.layout
        self.array = k.shared(uint32, layout.size)
        lanes = shared_lanes(k.target)
        for start in range(0, layout.size, k.threads * lanes):
            index, is_whole = start + k.thread * lanes, start + k.threads * lanes <= layout.size
            mask = None if is_whole else index < layout.size
            self.array.store(index, lang.constant(0, uint32, lanes), mask, aligned=True)
        self._team, member = divmod(k.thread.to(int32), layout.team)
        self._teams, self._lane = k.threads // layout.team, member * layout.lanes
        self._channel = self.group_number * layout.group + self._lane
        self._exponents = layout.exponents_start + self._lane
        self._corner = [at << shift for at, shift in zip(self.tile, self.tiles.shifts, strict=True)]
        places = (self._corner, self.tiles.shifts, self.pitches)
        self._frame = Frame(layout, *places, layout.origin + self._lane, self._team)

    def measure(self, batches: Iterable[Batch]) -> None:
        """Raises each channel's exponent to that of the largest term of these points."""
        k, lanes = self.k, self.layout.lanes
        largest = k.variable(1, uint32, lanes)
        for batch in batches:
            for sizes in self._sizes(batch):
                largest.value = lang.maximum(largest.value, sizes)
        exponents = largest.value - 1
        for lane in range(lanes):
            with k.when(exponents[lane] > self.array[self._exponents + lane]):
                self.array.atomic("max", self._exponents + lane, exponents[lane])

    def _sizes(self, batch: Batch) -> Iterator[Value]:
        """The `magnitude` of the terms in this thread's part of the batch, for each channel."""
        k, first = self.k, lang.constant(0, int32)
        if self.layout.dense and batch.run > 1:
            first = batch.in_runs
            for quad in k.range(self._team * 4, first, self._teams * 4):
                self._prefetch_point(self._position(batch.point(quad)))
                yield self._quad_size(batch.point(quad))
        if batch.entries is None:
            # Lost points add nothing. Asking now brings the grid in along with dout, which halves
            # the wait of a tile with few visitors.
            for at, _ in self._visits([batch]):
                is_lost = lang.any_lane(lang.isnan(lang.pack(load_field(self.points.grid, at))))
                yield lang.where(is_lost & self.points.rule.propagate_nan, 0, self._size(at))
            return
        for start in k.range(first + self._team, batch.size, self._teams * _LOADS_IN_FLIGHT):
            # The last visitor stands in for those past it, so that no branch parts the loads.
            for step in range(0, self._teams * _LOADS_IN_FLIGHT, self._teams):
                visitor = lang.minimum(start + step, batch.size - 1)
                yield self._size(self._position(batch.point(visitor)))

    def _prefetch_point(self, at: Position) -> None:
        """Adding will need it, and there a thread waits for one point at a time."""
        grid = self.points.grid
        for component in range(1 if grid.interleaved else grid.components):
            grid.tensor.buffer.prefetch(grid.tensor.offset((component, *at.coordinates)))

    def _size(self, at: Position) -> Value:
        return fixed_point.magnitude(self._load_dout(at) * self._steepness(at))

    def add(self, batches: Iterable[Batch], count: Value) -> None:
        """Adds the taps that the tile owns, of some of its `count` visitors."""
        k, layout = self.k, self.layout
        scales = fixed_point.powers_of_two(self._shift(count), self.points.rule.dtype)
        first, second, lanes = map(self._in_turn, (*scales, lang.iota(layout.lanes)))
        for at, exists in self._visits(batches):
            dout, footprint = self._load_dout(at), load_footprint(k, self.points, at)
            rows = self._frame.rows(footprint, exists)
            finite = lang.isfinite(dout * self._steepness(at))
            with k.when(~lang.all_lanes(finite)):
                self._flag(at, rows)
            dout = self._in_turn(lang.where(finite, dout, 0.0))
            scaled = fixed_point.scaled(dout, first, second)
            for row in rows:
                with k.when(row.owned):
                    terms = [weight * scaled for weight in row.weights]
                    if self.points.directions is not None:  # A tiny weight may hide a huge dout.
                        products = (_finite(weight * dout) for weight in row.weights)
                        terms = [fixed_point.scaled(x, first, second) for x in products]
                    self._add_terms([i + lanes * layout.lane_pitch for i in row.indices], terms)

    def _in_turn(self, channels: Value) -> Value:
        """The teams of a subgroup start on different channels, and so in different banks."""
        if self.layout.team == 1:
            return channels
        return lang.pack(turned(lang.lanes_of(channels), self._team))

    def _add_terms(self, indices: Sequence[Value], terms: Sequence[Value]) -> None:
        """Two taps at a time, so that their atomics wait together."""
        for start in range(0, len(terms), 2):
            places, values = (
                lang.pack(lang.lanes_of(*vectors[start : start + 2]))
                for vectors in (indices, terms)
            )
            words = fixed_point.to_words(values)
            fixed_point.add_words(self.array, places, self.layout.sums, words)

    def add_to(self, totals: Buffer, start: Value) -> None:
        """Adds the sums and flags, exactly, to an array with the same layout and exponents."""
        k, layout = self.k, self.layout
        for index in k.range(k.thread, layout.sums, k.threads):
            words = self._words(index, 1)
            with k.when(functools.reduce(operator.or_, words) != 0):
                fixed_point.add_words(totals, start + index, layout.sums, words)
        for index in k.range(layout.flags_start + k.thread, layout.exponents_start, k.threads):
            with k.when(self.array[index] != 0):
                totals.atomic("or", start + index, self.array[index])

    def write(self, results: Gradients[TensorRef, Value], count: Value) -> None:
        scales = fixed_point.powers_of_two(-self._shift(count), self.points.rule.dtype)
        any_flag = self.array[self.layout.any_flag] != 0
        for place, index in self._own_pixels(results.dinput):
            self._write_pixels(results, place, index, scales, any_flag)

    def prefetch(self, image: TensorRef, dinput: TensorRef) -> None:
        """The tile's own part, which is most of what the gradient of a smooth grid will read."""
        for place, _ in self._own_pixels(dinput):
            for channel in range(self.layout.lanes):
                image.buffer.prefetch(image.offset((self.sample, channel, *place)))

    def _own_pixels(self, out: TensorRef) -> Iterator[tuple[list[Value], Value]]:
        """Each with its first sum. A thread keeps its column, if the workgroup spans whole rows."""
        k, layout, (*shifts, _) = self.k, self.layout, self.tiles.shifts
        across = layout.width // layout.stored
        rows: Term = 1
        if shifts:
            rows = lang.minimum(1 << shifts[0], out.shape[2] - self._corner[0]) << sum(shifts[1:])
        top, left = divmod(self._team, across) if across < self._teams else (0, self._team)
        columns = lang.minimum(layout.width, out.shape[-1] - self._corner[-1])
        for column in k.range(left * layout.stored, columns, self._teams * layout.stored):
            for row in k.range(top, rows, max(self._teams // across, 1)):
                local = [
                    (row >> sum(shifts[axis + 1 :])) & ((1 << shift) - 1)
                    for axis, shift in enumerate(shifts)
                ]
                place = list(map(operator.add, self._corner, (*local, column)))
                index = sum(map(operator.mul, local, self.pitches), self._frame.first_row(column))
                with k.when(lang.all_of(map(operator.lt, place[1:-1], out.shape[3:]))):
                    yield place, index

    def _write_pixels(
        self,
        results: Gradients[TensorRef, Value],
        place: Sequence[Value],
        index: Value,
        scales: Sequence[Value],
        any_flag: Value,
    ) -> None:
        layout, channel, out = self.layout, self._channel, results.dinput
        start, channels = out.offset((channel, self.sample, *place)), out.shape[0]
        if layout.team > 1:
            values = self._read(index, layout.lanes, scales, any_flag)
            inside = channel + (0 if layout.wide else lang.iota(layout.lanes)) < channels
            out.buffer.store(start, values, inside, aligned=layout.wide)
            return
        lines = []
        for lane in range(layout.lanes):
            own = [scale[lane] for scale in scales]
            lines.append(self._read(index + lane * layout.lane_pitch, layout.stored, own, any_flag))
        at = Position((self.sample, *place), layout.stored, None)
        write_pixels(self.k, results, at, channel, lines)

    def _read(self, index: Value, lanes: int, scales: Sequence[Value], any_flag: Value) -> Value:
        """Neighbouring sums, as floats."""
        total = fixed_point.from_words(self._words(index, lanes), scales[0].dtype)
        values = self.k.variable(fixed_point.scaled(total, *scales))
        with self.k.when(any_flag):
            word, shift = self._flag_bits(index)
            kinds = (self.array[word] >> (shift + lang.iota(lanes, uint32) * 2)) & 3
            infinite = fixed_point.infinity(kinds, total.dtype)
            values.value = lang.where(
                kinds == 0, values.value, lang.where(kinds == NOT_A_NUMBER, math.nan, infinite)
            )
        return values.value

    def _visits(self, batches: Iterable[Batch]) -> Iterator[tuple[Position, Value]]:
        """Each of this thread's points, and whether it exists."""
        for batch in batches:
            for point in map(batch.point, self.k.range(self._team, batch.size, self._teams)):
                yield self._position(point), point < math.prod(self.dout.shape[2:])

    def _position(self, point: Value) -> Position:
        """The sample's last point stands in for those past it."""
        axes = self.dout.shape[2:]
        coordinates = lang.unravel(lang.minimum(point, math.prod(axes) - 1), axes)
        return Position((self.sample, *coordinates), 1, None)

    def _channels(self) -> list[Value]:
        """The thread's channels. The last stands in for those past it, whose sums nobody writes."""
        last = self.dout.shape[0] - 1
        return [lang.minimum(self._channel + lane, last) for lane in range(self.layout.lanes)]

    def _load_dout(self, at: Position) -> Value:
        dout, lanes = self.dout, self.layout.lanes
        if self.layout.wide:
            channel = lang.minimum(self._channel, dout.shape[0] - lanes)
            return dout.buffer.load(
                dout.offset((0, *at.coordinates)) + channel, lanes, aligned=True
            )
        return lang.pack([dout.load((c, *at.coordinates)) for c in self._channels()])

    def _quad_size(self, point: Value) -> Value:
        """Each channel's largest dout among four points, for a `dense` layout."""
        dout = self.dout
        point = lang.minimum(point, math.prod(dout.shape[2:]) - 4)
        starts = (dout.offset((c, self.sample)) + point for c in self._channels())
        sizes = (fixed_point.magnitude(dout.buffer.load(i, 4, aligned=True)) for i in starts)
        return lang.pack([lang.fold_lanes(size, lang.maximum) for size in sizes])

    def _steepness(self, at: Position) -> Term:
        """By how much the point's directions may magnify its weights."""
        scales = [pixels_per_unit(self.points.rule, size) for size in self.points.sizes]
        return math.prod(
            sum(abs(step) * scale for step, scale in zip(direction, scales, strict=True))
            for direction in load_directions(self.points, at)
        )

    def _shift(self, count: Value) -> Value:
        rule, rank, directions = self.points.rule, len(self.tile), self.points.directions
        bound = weight_bound(rule, rank, 0 if directions is None else directions.components // rank)
        largest = self.array.load(self._exponents, self.layout.lanes)
        return fixed_point.scale_shift(largest, (count + 1).to(float32) * bound, rule.dtype)

    def _words(self, index: Value, lanes: int) -> list[Value]:
        starts = (index + word * self.layout.sums for word in range(self.layout.words))
        return [self.array.load(start, lanes, aligned=True) for start in starts]

    def _flag_bits(self, index: Value) -> tuple[Value, Value]:
        """The word that holds the flags of a sum, and their shift within it."""
        word, place = divmod(index, FLAGS_IN_A_WORD)
        return self.layout.flags_start + word, (place * 2).to(uint32)

    def _flag(self, at: Position, rows: Sequence[Row]) -> None:
        """Marks the sums that terms which are not finite will spoil."""
        k = self.k
        self.array.atomic("or", self.layout.any_flag, 1)
        for lane in k.range(self.layout.lanes):
            channel = lang.minimum(self._channel + lane, self.dout.shape[0] - 1)
            dout = self.dout.load((channel, *at.coordinates))
            is_bad = ~lang.isfinite(dout * self._steepness(at))
            same, opposite = (_flags(dout, sign) for sign in (dout > 0.0, dout < 0.0))
            for row in rows:
                with k.when(row.owned & is_bad):
                    for index, weight in zip(row.indices, row.weights, strict=True):
                        is_positive, is_negative = weight > 0.0, weight < 0.0
                        others = lang.where(is_negative, opposite, NOT_A_NUMBER)
                        bits = lang.where(is_positive, same, others)
                        word, shift = self._flag_bits(index + lane * self.layout.lane_pitch)
                        self.array.atomic("or", word, bits.to(uint32) << shift)


def _flags(dout: Value, is_positive: Value) -> Value:
    """For a term that is not finite, and that has this sign if `dout` is infinite."""
    is_infinite = lang.isinf(dout)
    infinity = lang.where(is_positive, PLUS_INFINITY, MINUS_INFINITY)
    return lang.where(is_infinite, infinity, NOT_A_NUMBER)


def _finite(x: Value) -> Value:
    return lang.where(lang.isfinite(x), x, 0.0)
