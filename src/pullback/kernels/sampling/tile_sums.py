"""The fixed-point sums that a GPU workgroup holds for one tile and one group of channels."""

import functools
import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pullback import lang
from pullback.dtypes import float32, int32, uint32
from pullback.kernels.arguments import TensorRef
from pullback.kernels.mapping import Position
from pullback.kernels.sampling import fixed_point
from pullback.kernels.sampling.points import KernelPoints, load_directions, load_footprint
from pullback.kernels.sampling.taps import pixels_per_unit, weight_bound
from pullback.kernels.sampling.tiles import Tiles, taps_in_tile
from pullback.lang import Buffer, Builder, Term, Value

# What has been added to a sum besides finite terms. Both together mean NaN.
_PLUS_INFINITY, _MINUS_INFINITY = 1, 2


class SumLayout(NamedTuple):
    """An array of words: the sums, a word at a time; then flags; then the channels' exponents."""

    team: int
    """Threads that share a point."""
    lanes: int
    """Channels for each of them: at most 4, so that their flags fit a byte."""
    pixels: int
    words: int
    """In one sum."""
    wide: bool
    """Whether a thread's channels of dout and dinput are one aligned access."""
    dense: bool
    """Whether each channel of dout is a run of whole, aligned vectors."""

    @property
    def group(self) -> int:
        return self.team * self.lanes

    @property
    def sums(self) -> int:
        return self.group * self.pixels

    @property
    def flags_start(self) -> int:
        return self.sums * self.words

    @property
    def any_flag(self) -> int:
        """The word that says whether any flag is set."""
        return self.flags_start + self.pixels * self.team // 4

    @property
    def exponents_start(self) -> int:
        return self.any_flag + 4

    @property
    def size(self) -> int:
        return self.exponents_start + self.group


@dataclass
class TileSums:
    """Each channel is scaled by the largest dout that visits the tile, and by how many do."""

    k: Builder
    layout: SumLayout
    points: KernelPoints
    dout: TensorRef
    tiles: Tiles[Value]
    sample: Value
    tile: Sequence[Value]
    group_number: Value

    def __post_init__(self) -> None:
        """All threads must get here, and pass a barrier before they use the sums."""
        k, layout = self.k, self.layout
        self.array = k.shared(uint32, layout.size + -layout.size % 4)
        for index in k.range(k.thread * 4, layout.size, k.threads * 4):
            self.array.store(index, lang.constant(0, uint32, 4), aligned=True)
        self._member = k.thread % layout.team
        self._channel = self.group_number * layout.group + self._member * layout.lanes
        self._exponents = layout.exponents_start + self._member * layout.lanes

    def measure(self, visitors: Iterable[Value], quads: Iterable[Value] = ()) -> None:
        """Raises each channel's exponent to that of the largest term of these points.

        Each of `quads` is the first of four points, which only a `dense` layout may be given.
        """
        k, dout, lanes = self.k, self.dout, self.layout.lanes
        largest = k.variable(0, self.points.rule.dtype, lanes)
        for point in quads:
            with k.when(point < math.prod(dout.shape[2:])):
                starts = (dout.offset((c, self.sample)) + point for c in self._channels())
                sizes = (_finite_size(dout.buffer.load(i, 4, aligned=True)) for i in starts)
                found = lang.pack([lang.fold_lanes(size, lang.maximum) for size in sizes])
                largest.value = lang.maximum(largest.value, found)
        for at in self._positions(visitors):
            found = _finite_size(self._load_dout(at) * self._steepness(at))
            largest.value = lang.maximum(largest.value, found)
        exponents = fixed_point.exponent(largest.value)
        for lane in range(lanes):
            with k.when(exponents[lane] > self.array[self._exponents + lane]):
                self.array.atomic("max", self._exponents + lane, exponents[lane])

    def add(self, visitors: Iterable[Value], count: Value) -> None:
        """Adds the taps that the tile owns, of some of its `count` visitors.

        Any other tap adds zero to a pixel of the thread's own, which is quicker than a branch.
        """
        k, layout = self.k, self.layout
        first, second = fixed_point.powers_of_two(self._shift(count), self.points.rule.dtype)
        team = (k.thread // layout.team).to(int32)
        # The teams of a subgroup start on different channels, and so in different banks.
        turn = team & 3 if layout.team > 1 else None
        lanes = lang.iota(layout.lanes) if turn is None else (lang.iota(4) + turn) & 3
        for at in self._positions(visitors):
            footprint, dout = load_footprint(k, self.points, at), self._load_dout(at)
            taps = taps_in_tile(footprint, self.tiles, self.tile, self._pitches())
            weights, finite = footprint.weights(), lang.isfinite(dout * self._steepness(at))
            self._flag(dout, ~finite, taps, weights)
            scaled = _turned(lang.where(finite, dout * first * second, 0.0), turn)
            for (pixel, owned), weight in zip(taps, weights, strict=True):
                terms = lang.where(owned, weight, 0.0) * scaled
                if self.points.directions is not None:  # A tiny weight may hide a huge dout.
                    terms = lang.where(owned & finite, weight * dout * first * second, 0.0)
                    terms = _turned(terms, turn)
                indices = self._index(lang.where(owned, pixel, team & (layout.pixels - 1)), lanes)
                fixed_point.add_words(self.array, indices, layout.sums, fixed_point.to_words(terms))

    def add_to(self, totals: Buffer, start: Value) -> None:
        """Adds the sums and flags, exactly, to an array with the same layout and exponents."""
        k, layout = self.k, self.layout
        for index in k.range(k.thread, layout.sums, k.threads):
            words = self._words(index)
            with k.when(functools.reduce(operator.or_, words) != 0):
                fixed_point.add_words(totals, start + index, layout.sums, words)
        for index in k.range(layout.flags_start + k.thread, layout.exponents_start, k.threads):
            with k.when(self.array[index] != 0):
                totals.atomic("or", start + index, self.array[index])

    def write(self, out: TensorRef, count: Value) -> None:
        k, layout, shifts = self.k, self.layout, self.tiles.shifts
        first, second = fixed_point.powers_of_two(-self._shift(count), self.points.rule.dtype)
        rows = lang.minimum(1 << shifts[0], out.shape[2] - (self.tile[0] << shifts[0]))
        pixels, any_flag = rows << sum(shifts[1:]), self.array[layout.any_flag] != 0
        for pixel in k.range(k.thread // layout.team, pixels, k.threads // layout.team, unroll=2):
            place = [
                (at << shift) + ((pixel >> sum(shifts[axis + 1 :])) & ((1 << shift) - 1))
                for axis, (at, shift) in enumerate(zip(self.tile, shifts, strict=True))
            ]
            with k.when(lang.all_of(map(operator.lt, place, out.shape[2:]))):
                totals = [
                    fixed_point.from_words(self._words(self._index(pixel, lane)), first.dtype)
                    for lane in range(layout.lanes)
                ]
                values = k.variable(lang.pack(totals) * first * second)
                with k.when(any_flag):
                    values.value = self._with_flags(values.value, pixel)
                self._store(out, place, values.value)

    def _positions(self, visitors: Iterable[Value]) -> Iterator[Position]:
        axes = self.dout.shape[2:]
        for point in visitors:
            with self.k.when(point < math.prod(axes)):
                yield Position((self.sample, *lang.unravel(point, axes)), 1, None)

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

    def _store(self, out: TensorRef, place: Sequence[Value], values: Value) -> None:
        channel, count = self._channel, out.shape[1]
        if self.layout.wide:
            index = out.offset((self.sample, 0, *place)) + channel
            out.buffer.store(index, values, channel < count, aligned=True)
            return
        for lane in range(values.lanes):
            out.store((self.sample, channel + lane, *place), values[lane], channel + lane < count)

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

    def _pitches(self) -> list[Term]:
        shifts = self.tiles.shifts
        return [1 << sum(shifts[axis + 1 :]) for axis in range(len(shifts))]

    def _index(self, pixel: Value, lane: Term) -> Value:
        layout = self.layout
        if layout.team == 1:
            return pixel + lane * layout.pixels
        return pixel * layout.group + (lane * layout.team + self._member)

    def _words(self, index: Value) -> list[Value]:
        return [self.array[index + word * self.layout.sums] for word in range(self.layout.words)]

    def _flag_byte(self, pixel: Value) -> tuple[Value, Value]:
        """The word that holds the flags of this thread's channels, and their shift within it."""
        byte = pixel * self.layout.team + self._member
        return self.layout.flags_start + (byte >> 2), ((byte & 3) * 8).to(uint32)

    def _flag(
        self, dout: Value, bad: Value, taps: Sequence[tuple[Value, Value]], weights: Sequence[Value]
    ) -> None:
        """Marks the sums that terms which are not finite will spoil."""
        with self.k.when(lang.any_lane(bad)):
            either = ~lang.isinf(dout)

            def flags(sign: Value) -> Value:
                kinds = lang.where(either, 3, lang.where(sign, _PLUS_INFINITY, _MINUS_INFINITY))
                bits = lang.where(bad, kinds, 0).to(uint32)
                return sum((bits[i] << 2 * i for i in range(1, bits.lanes)), bits[0])

            self.array.atomic("or", self.layout.any_flag, 1)
            same, opposite = flags(dout > 0.0), flags(dout < 0.0)
            for (pixel, owned), weight in zip(taps, weights, strict=True):
                with self.k.when(owned):
                    bits = lang.where(weight >= 0.0, same, 0) | lang.where(
                        weight > 0.0, 0, opposite
                    )
                    index, shift = self._flag_byte(pixel)
                    self.array.atomic("or", index, bits << shift)

    def _with_flags(self, values: Value, pixel: Value) -> Value:
        index, shift = self._flag_byte(pixel)
        kinds = (self.array[index] >> (shift + lang.iota(values.lanes, uint32) * 2)) & 3
        spoilt = lang.where(kinds == _PLUS_INFINITY, lang.lift(math.inf, values.dtype), -math.inf)
        return lang.where(kinds == 0, values, lang.where(kinds == 3, math.nan, spoilt))


def _finite_size(x: Value) -> Value:
    return lang.where(lang.isfinite(x), abs(x), 0.0)


def _turned(values: Value, turn: Value | None) -> Value:
    """Four lanes, starting from the lane `turn`."""
    if turn is not None:
        for step in (1, 2):
            moved = lang.shuffle(values, values, range(step, step + 4))
            values = lang.where((turn & step) != 0, moved, values)
    return values
