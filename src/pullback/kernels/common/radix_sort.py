"""A GPU's stable sort of lists of small keys, a digit at a time, from the lowest.

Since it is stable, floats that are summed in its order give the same bits on every run. For each
digit, one kernel counts the digits in each chunk, one adds up the counts, and one moves the keys.
"""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from pullback import lang
from pullback.dtypes import int32, uint32
from pullback.kernels.common.team import Team
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

_N = TypeVar("_N", Scalar, Value)
_FEW_STEPS = 2
"""Keys for each thread, in short lists."""
_WORD = 32


class _Digit(NamedTuple, Generic[_N]):
    shift: _N
    top: _N


def _digit_of(key: Value, digit: _Digit[Value]) -> Value:
    return (key >> digit.shift) & digit.top


def sort_keys(p: PlanBuilder, keys: Operand, largest: int) -> Operand:
    """From int32 (lists, length, 1), the (lists, length, 2) of each key and its first position.

    Given such pairs, it sorts those. With a `largest` of 32 bits the keys count as unsigned.
    """
    lists, length, _ = keys.shape
    # A workgroup has a thread for each digit, and its chunk must fit in shared memory.
    threads, most_steps = (256, 16) if p.target.shared_bytes >= 48 << 10 else (128, 8)
    passes = max(ceil_div(largest.bit_length(), threads.bit_length() - 1), 1)
    bits = ceil_div(largest.bit_length(), passes)
    is_long = keys.size >= 2 * most_steps * threads * p.target.multiprocessors
    steps = most_steps if is_long else _FEW_STEPS
    chunks = ceil_div(length, steps * threads)
    team = _WORD if chunks <= 8 * _WORD else threads
    for number in range(passes):
        digit = _Digit(Scalar(number * bits, int32), Scalar(2**bits - 1, int32))
        counts, pairs = p.empty((lists, 2**bits, chunks), int32), p.empty((lists, length, 2), int32)
        arguments, rows = (keys, digit, steps, counts), p.reshape(counts, (lists << bits, chunks))
        p.launch(_count_digits, lists * chunks, *arguments, threads=threads)
        p.launch(_add_counts, ceil_div(rows.shape[0] * team, threads), rows, team, threads=threads)
        p.launch(
            _place_keys, lists * chunks, *arguments, pairs, keys.shape[2] == 1, threads=threads
        )
        keys = pairs
    return keys


def _positions(k: Builder, chunk: Value, steps: int) -> list[Value]:
    return [(chunk * steps + step) * k.threads + k.thread for step in range(steps)]


def _count_digits(
    k: Builder, keys: TensorRef, digit: _Digit[Value], steps: int, counts: TensorRef
) -> None:
    """A workgroup counts the digits of one chunk of a list."""
    (line, chunk), length = divmod(k.group, counts.shape[2]), keys.shape[1]
    positions = _positions(k, chunk, steps)
    own = [keys.load((line, lang.minimum(position, length - 1))) for position in positions]
    tally = k.shared(int32, k.threads)
    tally[k.thread] = 0
    k.barrier()
    for position, key in zip(positions, own, strict=True):
        with k.when(position < length):
            tally.atomic("add", _digit_of(key, digit), 1)
    k.barrier()
    with k.when(k.thread <= digit.top):
        counts.store((line, k.thread, chunk), tally[k.thread])


def sums_before(team: Team, totals: Sequence[Value]) -> list[Value]:
    """For each of a member's numbers, the sum of those of the members before it."""
    before = [lang.constant(0, int32)] * len(totals)
    for distance in team.distances():
        others, is_upper = team.trade(totals, distance), (team.member & distance) != 0
        before = [lang.where(is_upper, x + y, x) for x, y in zip(before, others, strict=True)]
        totals = [x + y for x, y in zip(totals, others, strict=True)]
    return before


def _add_counts(k: Builder, counts: TensorRef, size: int) -> None:
    """A team turns one digit's counts into running sums, with a run of chunks for each member."""
    team, (rows, chunks) = Team(k, size), counts.shape
    row, run = k.group * team.count + team.number, lang.ceil_div(chunks, size)
    first = team.member * run
    end = lang.where(row < rows, lang.minimum(first + run, chunks), 0)
    total = k.variable(0, int32)
    for chunk in k.range(first, end, unroll=4):
        total.value += counts.load((row, chunk))
    (total.value,) = sums_before(team, [total.value])
    for chunk in k.range(first, end):
        total.value += counts.load((row, chunk))
        counts.store((row, chunk), total.value)


def _place_keys(
    k: Builder,
    keys: TensorRef,
    digit: _Digit[Value],
    steps: int,
    counts: TensorRef,
    pairs: TensorRef,
    is_first: bool,
) -> None:
    """A workgroup sorts one chunk in shared memory, and so writes each digit's keys as a run."""
    (line, chunk), length = divmod(k.group, counts.shape[2]), keys.shape[1]
    positions, own = _positions(k, chunk, steps), []
    for position in positions:
        pair = keys.load((line, lang.minimum(position, length - 1)), 2 - is_first, aligned=True)
        own.append(lang.pack([pair, position.to(int32)]) if is_first else pair)
    earlier, through, total = (
        counts.load((line, k.thread, at), mask=(k.thread <= digit.top) & (at >= 0))
        for at in (chunk - 1, chunk, counts.shape[2] - 1)
    )
    in_chunk, in_list = sums_before(Team(k, k.threads), [through - earlier, total])
    nexts, moves = k.shared(int32, k.threads), k.shared(int32, k.threads)
    nexts[k.thread], moves[k.thread] = in_chunk, in_list + earlier - in_chunk
    staged, ranks = k.shared(int32, 2 * steps * k.threads), _Ranks(k, nexts)
    for position, pair in zip(positions, own, strict=True):
        place = ranks.take(_digit_of(pair[0], digit), position < length)
        staged.store(2 * place, pair, position < length, aligned=True)
    k.barrier()
    for position, place in zip(positions, _positions(k, k.group * 0, steps), strict=True):
        with k.when(position < length):
            pair = staged.load(2 * place, 2, aligned=True)
            pairs.store((line, moves[_digit_of(pair[0], digit)] + place), pair, aligned=True)


class _Ranks:
    """Hands out the next places of each digit, in the order of the threads.

    Threads enter themselves in a set of bits for their digit. Those before a thread in its set
    give its rank, in whatever order the entries were made.
    """

    def __init__(self, k: Builder, nexts: lang.Buffer) -> None:
        self._k, self._nexts, self._words = k, nexts, k.threads // _WORD
        self._sets = k.shared(uint32, self._words * k.threads)
        for word in range(self._words):
            self._sets[word * k.threads + k.thread] = 0

    def take(self, digit: Value, wanted: Value) -> Value:
        """All threads must get here."""
        k, sets = self._k, self._sets
        own_word, bit = k.thread // _WORD, 1 << (k.thread % _WORD).to(uint32)
        own = own_word * k.threads + digit
        k.barrier()
        with k.when(wanted):
            sets.atomic("or", own, bit)
        k.barrier()
        rank = lang.count_bits(sets[own] & (bit - 1))
        for word in range(self._words - 1):
            rank += lang.count_bits(sets.load(word * k.threads + digit, mask=word < own_word))
        place = self._nexts[digit] + rank.to(int32)
        k.barrier()
        with k.when(wanted):
            self._nexts.atomic("add", digit, 1)
            sets[own] = 0
        return place
