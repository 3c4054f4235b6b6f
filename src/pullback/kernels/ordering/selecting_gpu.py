"""A GPU's way to the element of one rank: it counts one digit after another, and sorts nothing.

An element's words are its key and then its position, so no two are equal. Each step counts the next
digit of those that match all earlier choices, and the search ends once only one does. In a short
line a digit is one bit, and the words stay in registers.
"""

import functools
import operator
from collections.abc import Iterator, Sequence

from pullback import lang
from pullback.dtypes import int32, int64, uint32
from pullback.kernels.common.keys import key_dtype, key_of
from pullback.kernels.common.radix_sort import sums_before
from pullback.kernels.common.team import Team, in_flight
from pullback.kernels.pointwise.elementwise import fill
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, next_power_of_two, round_up

_BITS, _DIGITS = 8, 4
"""In a digit, and digits in a word."""
_THREADS = 1 << _BITS
_LEAST_CHUNK = 1 << 14
_OWN_ELEMENTS, _LARGEST_TEAM = 16, 64
"""For a short line."""


def select_on_gpu(p: PlanBuilder, lines: Operand, ranks: Operand, out: Operand) -> None:
    """A few long lines are each counted by many workgroups, with a launch for each step."""
    size, searches = lines.shape[1], ranks.size
    if (team := next_power_of_two(ceil_div(size, _OWN_ELEMENTS))) <= _LARGEST_TEAM:
        own, bits = round_up(ceil_div(size, team), 4), Scalar(size.bit_length())
        groups = ceil_div(searches * team, _THREADS)
        p.launch(_bisect, groups, lines, ranks, out, team, own, bits, threads=_THREADS)
        return
    chunks = max(min(8 * p.target.multiprocessors // searches, size // _LEAST_CHUNK), 1)
    steps, totals = _DIGITS * (key_dtype(lines.dtype).itemsize // 4 + 1), None
    if chunks > 1:
        fill(p, totals := p.empty((searches, steps, _THREADS), int32), 0)
    for stage in range(0 if totals else steps, steps + 1):
        arguments = (lines, ranks, out, totals, Scalar(ceil_div(size, chunks)), Scalar(stage))
        p.launch(_select, searches * chunks, *arguments, threads=_THREADS)


def _words(x: Value, position: Value) -> list[Value]:
    key = key_of(x)
    high, *low = [key >> 32, key] if key.dtype is int64 else [key]
    return [high.to(uint32) ^ 1 << 31, *(word.to(uint32) for word in (*low, position))]


def _bisect(
    k: Builder, lines: TensorRef, ranks: TensorRef, out: TensorRef, size: int, own: int, bits: Value
) -> None:
    """A team holds a line, and sets each bit in turn unless too many elements would lie below.

    Those that are out of the question take the highest word, which lies below none.
    """
    team, length, searches = Team(k, size), lines.shape[1], ranks.shape[0] * ranks.shape[1]
    search = k.group * team.count + team.number
    at = divmod(lang.minimum(search, searches - 1), ranks.shape[1])
    wanted = ranks.load(at).to(int64)
    rank, positions = wanted.to(int32), [team.member + size * turn for turn in range(own)]
    are_open = [position < length for position in positions]
    held = [_words(lines.load((at[0], x), 1, x < length), x) for x in positions]

    def below(words: Sequence[Value], bound: Value) -> Value:
        (count,) = team.total(
            [functools.reduce(operator.add, ((x < bound).to(int32) for x in words))]
        )
        team.end_round()
        return count

    for number, column in enumerate(zip(*held, strict=True), 1):
        words = [lang.where(x, word, 2**32 - 1) for x, word in zip(are_open, column, strict=True)]
        found, width = k.variable(0, uint32), bits if number == len(held[0]) else 32
        for done in k.range(width):
            trial = found.value | 1 << (width - 1 - done).to(uint32)
            found.value = lang.where(below(words, trial) <= rank, trial, found.value)
        rank -= below(words, found.value)
        are_open = [x & (word == found.value) for x, word in zip(are_open, words, strict=True)]
    with k.when((search < searches) & (team.member == 0)):
        is_good = lang.is_inside(wanted, length.to(int64))
        out.store(at, lang.where(is_good, found.value.to(int64), 0))


class _Search:
    """What a workgroup knows, in shared memory: the digits so far, and the rank among the rest."""

    def __init__(self, k: Builder, words: int, rank: Value, size: Value) -> None:
        self._k, self._count = k, words
        self._known = k.shared(uint32, 2 * words)
        """The bits of each word, and then the masks of those that are settled."""
        self._numbers = k.shared(int32, 2)
        with k.when(k.thread == 0):
            for place in range(2 * words):
                self._known[place] = 0
            self._numbers[0], self._numbers[1] = rank.to(int32), size.to(int32)
        k.barrier()

    @property
    def is_open(self) -> Value:
        return self._numbers[1] > 1

    def matches(
        self, lines: TensorRef, row: Value, first: Value, end: Value
    ) -> Iterator[list[Value]]:
        """Loops over the words of this thread's elements that are still in question."""
        k, known = self._k, [self._known[place] for place in range(2 * self._count)]

        def load(position: Value, exists: Value) -> tuple[Value, list[Value]]:
            return exists, _words(lines.load((row, position), 1, exists), position)

        for exists, words in in_flight(k, first, end, load):
            parts = zip(words, known[: self._count], known[self._count :], strict=True)
            with k.when(exists & lang.all_of((word & mask) == bits for word, bits, mask in parts)):
                yield words

    def choose(self, step: Value, count: Value) -> None:
        """Each thread gives the count of its own digit. All are 0 once the search is over."""
        k, rank = self._k, self._numbers[0]
        (before,) = sums_before(Team(k, k.threads), [count])
        with k.when((before <= rank) & (rank < before + count)):
            word, shift = step // _DIGITS, _shift(step)
            self._known[word] |= k.thread.to(uint32) << shift
            self._known[self._count + word] |= (_THREADS - 1) << shift
            self._numbers[0], self._numbers[1] = rank - before, count
        k.barrier()


def _shift(step: Value) -> Value:
    return ((_DIGITS - 1 - step % _DIGITS) * _BITS).to(uint32)


def _digit(words: Sequence[Value], step: Value) -> Value:
    word = words[0]
    for number, other in enumerate(words[1:], 1):
        word = lang.where(step // _DIGITS == number, other, word)
    return ((word >> _shift(step)) & (_THREADS - 1)).to(int32)


def _select(
    k: Builder,
    lines: TensorRef,
    ranks: TensorRef,
    out: TensorRef,
    totals: TensorRef | None,
    chunk: Value,
    stage: Value,
) -> None:
    """A workgroup takes the steps before `stage`: by its own counts, or by those in `totals`.

    It then adds its chunk's counts to those, or if no step is left, looks for the one element.
    """
    size, words = lines.shape[1], key_dtype(lines.dtype).itemsize // 4 + 1
    number, search = divmod(k.group, ranks.shape[0] * ranks.shape[1])
    at, tally = divmod(search, ranks.shape[1]), k.shared(int32, _THREADS)
    span = at[0], number * chunk, lang.minimum((number + 1) * chunk, size)
    rank = ranks.load(at).to(int64)
    is_good = lang.is_inside(rank, size.to(int64))
    known = _Search(k, words, lang.where(is_good, rank, 0), size)

    def counted(step: Value, is_wanted: Value) -> Value:
        tally[k.thread] = 0
        k.barrier()
        with k.when(is_wanted):
            for own in known.matches(lines, *span):
                tally.atomic("add", _digit(own, step), 1)
        k.barrier()
        return tally[k.thread]

    for step in k.range(stage):
        if totals is None:
            known.choose(step, counted(step, known.is_open))
        else:
            known.choose(step, totals.load((search, step, k.thread)))
    is_last = stage == words * _DIGITS
    if totals is not None:
        with k.when((count := counted(stage, known.is_open & ~is_last)) > 0):
            totals.buffer.atomic("add", totals.offset((search, stage, k.thread)), count)
    with k.when(is_last):
        for own in known.matches(lines, *span):
            out.store(at, lang.where(is_good, own[-1].to(int64), 0))
