"""A stable sort that stops at the first `count`: a network sorts short runs, and passes merge them.

An entry is an element's key followed by its position, so no two are equal, and any way of sorting
them gives the stable order. It is one int64 word, or two if the key itself has 64 bits. A run keeps
only as many entries as the result can need. On a GPU, long lines take a radix sort instead.
"""

from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import int32, int64, integer_range
from pullback.kernels.common.keys import key_dtype, key_of
from pullback.kernels.common.mapping import GROUP_THREADS, Position, launch_map
from pullback.kernels.common.radix_sort import sort_keys
from pullback.kernels.pointwise.movement import copy
from pullback.kernels.reduction.sweep import assign
from pullback.lang import Buffer, Builder, Value
from pullback.ops.ordering import Argsort
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, next_power_of_two, round_up

Entry = Sequence[Value]

_CPU_RUN = 1024
_GPU_TILE_WORDS = 2048
"""16 KiB of shared memory, which every GPU has."""
_CPU_TASK_ENTRIES = 4096
_GPU_STRETCH, _CPU_STRETCH = 8, 2048
"""Entries that a thread merges."""
_RADIX_COUNT = 4096
"""With more of a line to keep, merging takes a GPU too many passes. Long keys take 4 times it."""
_LAST = integer_range(int64)[1]
"""Each word of an entry that is only padding."""


class _Runs(NamedTuple):
    """How lines are cut. In a kernel these are values."""

    runs: Any
    """In a line."""
    length: Any
    levels: Any
    """The network sorts 2 ** levels entries, which is at least `length`."""
    kept_levels: Any
    """It gets the first 2 ** kept_levels right."""


def plan_argsort(p: PlanBuilder, op: Argsort, x: Operand) -> Operand:
    moved = x.move_axis(op.axis, -1)
    size, words = moved.shape[-1], key_dtype(x.dtype).itemsize // 4
    lines = p.reshape(moved, (x.size // size, size))
    out = p.empty((lines.shape[0], op.count), int64)
    is_long = p.target.is_gpu and op.count > _RADIX_COUNT * words**2
    (_sort_by_digits if is_long else _sort_and_merge)(p, op, lines, out, words)
    return p.reshape(out, (*moved.shape[:-1], op.count)).move_axis(-1, op.axis)


def _sort_by_digits(p: PlanBuilder, op: Argsort, lines: Operand, out: Operand, words: int) -> None:
    pairs = None
    for word in range(words):
        keys = p.empty((*lines.shape, 1 + word), int32)
        arguments = (lines, pairs, keys, op.descending)
        launch_map(p, _word_of_key, lines.shape, *arguments, lanes=1, is_light=True)
        pairs = sort_keys(p, keys, 2**32 - 1)
    assert pairs is not None
    copy(p, pairs.narrow(1, 0, op.count).narrow(2, 1, 1), out.unsqueeze(2))


def _word_of_key(
    k: Builder,
    at: Position,
    lines: TensorRef,
    pairs: TensorRef | None,
    keys: TensorRef,
    descending: bool,
) -> None:
    """The lowest, as unsigned; or, in the order that this gave the `pairs`, the one above it."""
    line, position = at.coordinates
    position = position if pairs is None else pairs.load((line, position, 1))
    key = key_of(lines.load((line, position)))
    key = (~key if descending else key) ^ integer_range(key.dtype)[0]
    words = [key] if pairs is None else [key >> 32, position]
    keys.store((*at.coordinates, 0), lang.pack([word.to(int32) for word in words]), aligned=True)


def _sort_and_merge(p: PlanBuilder, op: Argsort, lines: Operand, out: Operand, words: int) -> None:
    runs, length = _cut(p, lines, op.count, words)
    width = min(length, op.count)

    def room(total: int, is_last: bool) -> list[Operand]:
        return [out] if is_last else [p.empty((out.shape[0], total), int64) for _ in range(words)]

    sorted_runs, total = room(runs * width, runs == 1), runs * width
    _launch_network(p, op, lines, runs, length, [y.split(1, runs) for y in sorted_runs])
    stretch = _GPU_STRETCH if p.target.is_gpu else _CPU_STRETCH
    while runs > 1:
        runs, wider = ceil_div(runs, 2), min(2 * width, op.count)
        total = (runs - 1) * wider + min(wider, total - (runs - 1) * 2 * width)
        merged = room(total, runs == 1)
        shape = (out.shape[0], runs, ceil_div(wider, stretch))
        arguments = (sorted_runs, merged, scalars((width, wider, stretch)), runs == 1)
        launch_map(p, _merge, shape, *arguments, lanes=1, cost=4 * min(stretch, wider))
        sorted_runs, width = merged, wider


def _cut(p: PlanBuilder, lines: Operand, count: int, words: int) -> tuple[int, int]:
    """The runs in a line, and the length of each."""
    rows, size = lines.shape
    if p.target.is_gpu:
        length = min(size, _GPU_TILE_WORDS // words)
        return ceil_div(size, length), length
    lanes = p.target.lanes(int64)
    # With a line in each lane there is nothing to merge, but loads must gather.
    if size <= _CPU_RUN and (size < 4 * lanes or (2 * rows >= lanes and size < 8 * lanes * count)):
        return 1, size
    runs = round_up(ceil_div(size, _CPU_RUN), lanes)
    return runs, ceil_div(size, runs)


def _launch_network(
    p: PlanBuilder, op: Argsort, lines: Operand, runs: int, length: int, out: list[Operand]
) -> None:
    padded, kept = (next_power_of_two(n) for n in (length, min(length, op.count)))
    cut = _Runs._make(scalars((runs, length, padded.bit_length() - 1, kept.bit_length() - 1)))
    count, words = lines.shape[0] * runs, key_dtype(lines.dtype).itemsize // 4
    if p.target.is_gpu:
        groups = ceil_div(count * padded, _GPU_TILE_WORDS // words)
        arguments = (lines, out, cut, Scalar(count), op.descending, runs == 1)
        p.launch(_sort_in_shared, groups, *arguments, threads=GROUP_THREADS)
        return
    lanes = p.target.lanes(int64)
    share = round_up(ceil_div(_CPU_TASK_ENTRIES, length), lanes)
    tasks, sizes = ceil_div(count, share), scalars((count, share))
    p.launch(_sort_in_lanes, tasks, lines, out, cut, sizes, op.descending, runs == 1)


def _entry(x: Value, position: Value, is_real: Value, descending: bool) -> Entry:
    key = ~key_of(x) if descending else key_of(x)
    position = position.to(int64)
    words = [(key.to(int64) << 32) | position] if key.dtype is int32 else [key, position]
    return [lang.where(is_real, word, _LAST) for word in words]


def _stored(entry: Entry, is_last: bool) -> Entry:
    return [entry[-1] & 0xFFFF_FFFF] if is_last else entry


def _precedes(a: Entry, b: Entry) -> Value:
    return a[0] < b[0] if len(a) == 1 else (a[0] < b[0]) | ((a[0] == b[0]) & (a[1] < b[1]))


def _either(condition: Value, a: Entry, b: Entry) -> Entry:
    return [lang.where(condition, x, y) for x, y in zip(a, b, strict=True)]


def _ordered(a: Entry, b: Entry) -> tuple[Entry, Entry]:
    if len(a) == 1:
        return [lang.minimum(*a, *b)], [lang.maximum(*a, *b)]
    return _either(_precedes(a, b), a, b), _either(_precedes(a, b), b, a)


def _pairs(k: Builder, cut: _Runs, extent: Value) -> Iterator[tuple[Value, Value]]:
    """The places to put in order, in a bitonic network on the runs that fill `extent` places.

    Each level joins sorted halves. Once a half is as long as what is kept, only the lower matters.
    """

    def step(count: Value) -> Iterator[Value]:
        yield from k.range(k.thread, count, k.threads)
        if k.target.is_gpu:
            k.barrier()

    for level in k.range(cut.levels):
        live = lang.minimum(level, cut.kept_levels)
        half, width, blocks = 1 << level, 1 << live, (extent + (2 << level) - 1) >> (level + 1)
        for pair in step(blocks << live):
            start, at = (pair >> live) << (level + 1), pair & (width - 1)
            yield start + width - 1 - at, start + half + at
        shift = lang.where(level < cut.kept_levels, live, live - 1)
        for done in k.range(live):
            gap = width >> (done + 1)
            for pair in step(blocks << shift):
                start, at = (pair >> shift) << (level + 1), pair & ((1 << shift) - 1)
                low = start + 2 * at - (at & (gap - 1))
                yield low, low + gap


def _sort_tile(k: Builder, tile: Sequence[Buffer], cut: _Runs, extent: Value, lanes: int) -> None:
    for low, high in _pairs(k, cut, extent):
        a, b = ([words.load(at * lanes, lanes) for words in tile] for at in (low, high))
        for at, entry in zip((low, high), _ordered(a, b), strict=True):
            for words, word in zip(tile, entry, strict=True):
                words.store(at * lanes, word)


def _sort_in_shared(
    k: Builder,
    lines: TensorRef,
    out: Sequence[TensorRef],
    cut: _Runs,
    count: Value,
    descending: bool,
    is_last: bool,
) -> None:
    """A workgroup sorts a tile of shared memory, which holds one run or several short ones."""
    size = _GPU_TILE_WORDS * 4 // key_dtype(lines.dtype).itemsize
    tile = [k.shared(int64, size) for _ in range(_GPU_TILE_WORDS // size)]
    first = k.group * (lang.lift(size, k.index) >> cut.levels)
    extent = lang.minimum(size, lang.minimum(count - first, size) << cut.levels)

    def places() -> Iterator[tuple[Value, Value, Value, Value]]:
        for place in k.range(k.thread, extent, k.threads):
            line, run = divmod(first + (place >> cut.levels), cut.runs)
            yield place, line, run, place & ((1 << cut.levels) - 1)

    for place, line, run, at in places():
        position = run * cut.length + at
        is_real = (at < cut.length) & (position < lines.shape[1])
        entry = _entry(lines.load((line, position), 1, is_real), position, is_real, descending)
        for words, word in zip(tile, entry, strict=True):
            words[place] = word
    k.barrier()
    _sort_tile(k, tile, cut, extent, 1)
    for place, line, run, at in places():
        with k.when(at < out[0].shape[2]):
            for y, word in zip(out, _stored([w[place] for w in tile], is_last), strict=True):
                y.store((line, run, at), word)


def _sort_in_lanes(
    k: Builder,
    lines: TensorRef,
    out: Sequence[TensorRef],
    cut: _Runs,
    sizes: Sequence[Value],
    descending: bool,
    is_last: bool,
) -> None:
    """A CPU task sorts a run in each lane, so the network needs no shuffles.

    The runs are whole lines if `is_last`. Otherwise they take turns at the elements of one line.
    """
    (count, share), lanes = sizes, k.target.lanes(int64)
    tile = [k.local(int64, _CPU_RUN * lanes) for _ in range(key_dtype(lines.dtype).itemsize // 4)]
    across = TensorRef(lines.buffer, lines.shape[::-1], lines.strides[::-1])
    for first in k.range(k.group * share, lang.minimum((k.group + 1) * share, count), lanes):
        (line, run), used = divmod(first, cut.runs), lang.minimum(lanes, count - first)
        for at in k.range(cut.length):
            if is_last:
                position, is_real = at.splat(lanes), lang.first_lanes(lanes, used)
                x = across.load((at, line), lanes, is_real)
            else:
                start = run * cut.length + at * lanes
                position = start + lang.iota(lanes, int64)
                is_real = position < lines.shape[1]
                x = lines.load((line, start), lanes, is_real)
            for words, word in zip(tile, _entry(x, position, is_real, descending), strict=True):
                words.store(at * lanes, word)
        for at in k.range(cut.length, 1 << cut.levels):
            for words in tile:
                words.store(at * lanes, lang.constant(_LAST, int64, lanes))
        _sort_tile(k, tile, cut, cut.length, lanes)
        for lane in k.range(used):
            for at in k.range(out[0].shape[2]):
                entry = _stored([words[at * lanes + lane] for words in tile], is_last)
                for y, word in zip(out, entry, strict=True):
                    y.buffer[(first + lane) * y.shape[2] + at] = word


def _merge(
    k: Builder,
    at: Position,
    source: Sequence[TensorRef],
    target: Sequence[TensorRef],
    sizes: Sequence[Value],
    is_last: bool,
) -> None:
    """A thread writes one stretch of two merged runs. A binary search finds where that starts.

    A CPU holds back a vector of entries, merges each next one with it, and writes the lower half.
    """
    lanes = 1 if k.target.is_gpu else 4 * k.target.lanes(int64) // len(source)
    (line, pair, number), (width, wider, stretch) = at.coordinates, sizes
    left, total = 2 * pair * width, source[0].shape[1]
    right, end = lang.minimum(left + width, total), lang.minimum(left + 2 * width, total)
    first = number * stretch
    stop = lang.minimum(first + stretch, lang.minimum(wider, end - left))

    def load(place: Value) -> Entry:
        return [words.load((line, place)) for words in source]

    def run(place: Value, end: Value, lanes: int) -> Entry:
        if lanes == 1:
            is_real, loaded = place < end, load(lang.minimum(place, total - 1))
        else:
            is_real = lang.first_lanes(lanes, lang.minimum(end - place, lanes))
            loaded = [words.load((line, place), lanes, is_real) for words in source]
        return [lang.where(is_real, word, _LAST) for word in loaded]

    with k.when(first < stop):
        low = k.variable(lang.maximum(0, first - (end - right)))
        high = k.variable(lang.minimum(first, right - left))
        with k.loop():
            k.break_if(low.value >= high.value)
            middle = (low.value + high.value) >> 1
            is_taken = _precedes(load(left + middle), load(right + first - 1 - middle))
            low.value = lang.where(is_taken, middle + 1, low.value)
            high.value = lang.where(is_taken, high.value, middle)
        i, j = k.variable(left + low.value), k.variable(right + first - low.value)

        def take() -> Entry:
            """The next vector of the run whose next entry comes first."""
            a, b = run(i.value, right, 1), run(j.value, end, 1)
            is_left = _precedes(a, b)
            start, stop = lang.where(is_left, i.value, j.value), lang.where(is_left, right, end)
            i.value += is_left.to(k.index) * lanes
            j.value += (~is_left).to(k.index) * lanes
            return _either(is_left, a, b) if lanes == 1 else run(start, stop, lanes)

        held = [k.variable(word) for word in take()] if lanes > 1 else []
        for place in k.range(first, stop, lanes):
            lower, mask = take(), None
            if held:
                lower, upper = _merged([word.value for word in held], lower)
                assign(held, upper)
                mask = lang.first_lanes(lanes, stop - place)
            for words, word in zip(target, _stored(lower, is_last), strict=True):
                words.store((line, pair * wider + place), word, mask)


def _merged(a: Entry, b: Entry) -> list[Entry]:
    """The lower and the upper half of two sorted vectors, by a bitonic network across lanes."""
    lanes = a[0].lanes

    def picked(a: Entry, b: Entry, picks: Sequence[int]) -> Entry:
        return [lang.shuffle(x, y, picks) for x, y in zip(a, b, strict=True)]

    pair = _ordered(a, picked(b, b, range(lanes - 1, -1, -1)))
    # Each round interleaves the two, which brings the entries that are next compared side by side.
    zips = [
        [lane // 2 + lane % 2 * lanes + half for lane in range(lanes)] for half in (0, lanes // 2)
    ]
    for _ in range(lanes.bit_length() - 1):
        pair = _ordered(*(picked(*pair, picks) for picks in zips))
    return [picked(*pair, picks) for picks in zips]
