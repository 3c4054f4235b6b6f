"""How a GPU workgroup walks the points that may touch its tile."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pullback import lang
from pullback.dtypes import bool_, int32
from pullback.kernels.sampling.bins_gpu import Lists, read_bin, source_bins
from pullback.kernels.sampling.taps import Rule
from pullback.kernels.sampling.tiles import Tiles, sources
from pullback.lang import Buffer, Builder, Value
from pullback.planning.arguments import TensorRef
from pullback.rounding import next_power_of_two


class Batch(NamedTuple):
    """Visitors, numbered from 0 to `size`. The first `in_runs` of them come in runs."""

    size: Value
    in_runs: Value
    run: int
    first: Value
    """The first point, if there are no `entries` and the points simply follow each other."""
    entries: Buffer | None

    def point(self, visitor: Value) -> Value:
        """A run's last points may lie past the sample's."""
        if self.entries is None:
            return self.first + visitor
        within = lang.where(visitor < self.in_runs, visitor & (self.run - 1), 0)
        place = _entry(visitor, self.in_runs, self.run)
        return self.entries[place] + within


def _entry(visitor: Value, in_runs: Value, run: int) -> Value:
    """The number of the entry that stands for a visitor."""
    if run == 1:
        return visitor
    shift = run.bit_length() - 1
    return lang.maximum(visitor >> shift, visitor + ((in_runs >> shift) - in_runs))


class Everyone(NamedTuple):
    """The visitors where there is no list."""

    size: Value

    @property
    def is_smooth(self) -> Value:
        return lang.constant(False, bool_)

    def batches(self, first: Value, end: Value, *, backwards: bool = False) -> Iterator[Batch]:
        yield Batch(end - first, lang.constant(0, int32), 1, first, None)


class Visitors:
    """The points in a tile's bins, numbered from 0 to `size`."""

    def __init__(
        self,
        k: Builder,
        rule: Rule,
        lists: Lists[TensorRef],
        tiles: Tiles[Value],
        sample: Value,
        tile: Sequence[Value],
        capacity: int,
    ) -> None:
        """All threads must get here. They lay the tile's bins end to end in shared memory."""
        self._k, self._lists, self._sample, self._capacity = k, lists, sample, capacity
        bins = source_bins(rule, len(tile), lists.run)
        self._padded = next_power_of_two(bins)
        self._sizes, self._starts = k.shared(int32, bins), k.shared(int32, self._padded + 1)
        self._entries, self._held = k.shared(int32, capacity), k.variable(-1, int32)
        place = k.variable(0, int32)
        with k.when(k.thread < bins):
            place.value, self._sizes[k.thread] = read_bin(
                rule, lists, tiles, sample, tile, k.thread
            )
        k.barrier()
        total = k.variable(0, int32)
        with k.when(k.thread <= self._padded):
            for earlier in k.range(lang.minimum(k.thread, bins), unroll=8):
                total.value += self._sizes[earlier]
            self._starts[k.thread] = total.value
        k.barrier()
        # From here on, what a bin adds to the number of an entry to find it in the list.
        self._shifts = self._sizes
        self._shifts.store(k.thread, place.value - total.value, k.thread < bins)
        runs = self._starts[sources(rule, len(tile))]
        self._in_runs = runs * lists.run
        self.size = self._starts[self._padded] + runs * (lists.run - 1)
        self.is_smooth = self._in_runs * 2 > self.size

    def batches(self, first: Value, end: Value, *, backwards: bool = False) -> Iterator[Batch]:
        """A span of visitors that cuts no run, with the entries of each batch in shared memory.

        All threads must get here. Going `backwards` leaves in the caches what is wanted next.
        """
        k, run, capacity = self._k, self._lists.run, self._capacity
        low, high = (_entry(visitor, self._in_runs, run) for visitor in (first, end))
        count = lang.ceil_div(high - low, capacity)
        for number in k.range(count):
            start = low + (count - 1 - number if backwards else number) * capacity
            length = lang.minimum(high - start, capacity)
            with k.when(start != self._held.value):
                self._fetch(start, length)
            runs = lang.clamp(self._in_runs // run - start, 0, length)
            yield Batch(length + runs * (run - 1), runs * run, run, start, self._entries)

    def _fetch(self, start: Value, length: Value) -> None:
        k = self._k
        k.barrier()
        for place in k.range(k.thread.to(int32), length, k.threads):
            entry, own, step = start + place, lang.constant(0, int32), self._padded
            while step := step // 2:
                own += lang.where(self._starts[own + step] <= entry, step, 0)
            self._entries[place] = self._lists.entries.load(
                (self._sample, entry + self._shifts[own])
            )
        self._held.value = start
        k.barrier()
