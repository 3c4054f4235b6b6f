"""A GPU's stable sort of lists of small keys, a digit at a time, from the lowest.

Since it is stable, floats that are summed in its order give the same bits on every run.
"""

from collections.abc import Iterator

from pullback import lang
from pullback.dtypes import int32, uint32
from pullback.kernels.common.mapping import GROUP_THREADS, Position, launch_map
from pullback.lang import Builder, Value
from pullback.ops.scans import CumulativeSum
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

_MOST_BITS = 8
"""Of a digit. A workgroup has a thread for each."""
_MOST_STEPS = 16
"""Keys for each thread."""
_WORDS = GROUP_THREADS // 32
"""In a set of a workgroup's threads."""


def sort_keys(p: PlanBuilder, keys: Operand, largest: int) -> Operand:
    """From int32 (lists, length, 1), the (lists, length, 2) of each key and its first position."""
    lists, length, _ = keys.shape
    passes = max(ceil_div(largest.bit_length(), _MOST_BITS), 1)
    bits = ceil_div(largest.bit_length(), passes)
    filling = keys.size // (GROUP_THREADS * 4 * p.target.multiprocessors)
    steps = min(max(filling, 2), _MOST_STEPS)
    chunks = ceil_div(length, steps * GROUP_THREADS)
    for number in range(passes):
        digit = (Scalar(steps), Scalar(number * bits, int32), Scalar(2**bits - 1, int32))
        counts = p.empty((lists, 2**bits * chunks), int32)
        arguments = (keys, *digit, counts.split(1, 2**bits))
        p.launch(_count_digits, lists * chunks, *arguments, threads=GROUP_THREADS)
        ends = p.apply(CumulativeSum(1), counts).split(1, 2**bits)
        pairs = p.empty((lists, length, 2), int32)
        placing = (*arguments, ends, pairs, number == 0)
        p.launch(_place_keys, lists * chunks, *placing, threads=GROUP_THREADS)
        keys = pairs
    return keys


def _positions(k: Builder, chunk: Value, steps: Value, unroll: int = 1) -> Iterator[Value]:
    for step in k.range(steps, unroll=unroll):
        yield (chunk * steps + step) * k.threads + k.thread


def _count_digits(
    k: Builder, keys: TensorRef, steps: Value, shift: Value, top: Value, counts: TensorRef
) -> None:
    """A workgroup counts the digits of one chunk of a list."""
    line, chunk = divmod(k.group, counts.shape[2])
    tally = k.shared(int32, k.threads)
    tally[k.thread] = 0
    k.barrier()
    for position in _positions(k, chunk, steps, unroll=4):
        key = keys.load((line, lang.minimum(position, keys.shape[1] - 1)))
        with k.when(position < keys.shape[1]):
            tally.atomic("add", (key >> shift) & top, 1)
    k.barrier()
    with k.when(k.thread <= top):
        counts.store((line, k.thread, chunk), tally[k.thread])


def _place_keys(
    k: Builder,
    keys: TensorRef,
    steps: Value,
    shift: Value,
    top: Value,
    counts: TensorRef,
    ends: TensorRef,
    pairs: TensorRef,
    is_first: bool,
) -> None:
    """A workgroup moves one chunk, a key for each thread at a time.

    Threads enter themselves in a set of bits for their digit. Those before a thread in its set
    give its rank, in whatever order the entries were made.
    """
    line, chunk = divmod(k.group, counts.shape[2])
    nexts, sets = k.shared(int32, k.threads), k.shared(uint32, _WORDS * k.threads)
    own = (line, lang.minimum(k.thread, top), chunk)
    nexts[k.thread] = ends.load(own).to(int32) - counts.load(own)
    for word in range(_WORDS):
        sets[word * k.threads + k.thread] = 0
    own_word, bit = k.thread // 32, lang.constant(1, uint32) << (k.thread % 32).to(uint32)
    for position in _positions(k, chunk, steps):
        exists, at = position < keys.shape[1], (line, lang.minimum(position, keys.shape[1] - 1))
        pair = keys.load(at, 1 if is_first else 2, aligned=True)
        pair = lang.pack([pair, position.to(int32)]) if is_first else pair
        digit = (pair[0] >> shift) & top
        k.barrier()
        with k.when(exists):
            sets.atomic("or", own_word * k.threads + digit, bit)
        k.barrier()
        before = sets[own_word * k.threads + digit] & (bit - 1)
        place = nexts[digit] + lang.count_bits(before).to(int32)
        for word in range(_WORDS - 1):
            earlier = sets.load(word * k.threads + digit, mask=word < own_word)
            place += lang.count_bits(earlier).to(int32)
        k.barrier()
        with k.when(exists):
            pairs.store((line, place), pair, aligned=True)
            nexts.atomic("add", digit, 1)
            sets[own_word * k.threads + digit] = 0


def find_starts(p: PlanBuilder, pairs: Operand, count: int) -> Operand:
    """(lists, count): how many of a sorted list's keys lie below each number."""
    starts = p.empty((pairs.shape[0], count), int32)
    halvings = Scalar(pairs.shape[1].bit_length())
    launch_map(p, _find_starts, starts.shape, pairs, halvings, starts, lanes=1)
    return starts


def _find_starts(
    k: Builder, at: Position, pairs: TensorRef, halvings: Value, starts: TensorRef
) -> None:
    (line, key), below = at.coordinates, k.variable(0, k.index)
    for halving in k.range(halvings):
        tried = lang.minimum(below.value + (1 << (halvings - 1 - halving)), pairs.shape[1])
        below.value = lang.where(pairs.load((line, tried - 1)) < key, tried, below.value)
    at.store(starts, below.value.to(int32))
