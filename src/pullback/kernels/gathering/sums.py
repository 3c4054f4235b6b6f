"""A GPU's sums for a scatter: atomic sums of integers, which do not depend on their terms' order.

Floats become fixed-point numbers, with a scale for each element of the destination. One pass
finds the largest exponent that reaches each element, one adds, and one converts the sums back. So
a large or non-finite term costs no other element any accuracy.
"""

from collections.abc import Callable, Iterable, Sequence
from math import nan
from typing import NamedTuple

from pullback import lang
from pullback.dtypes import DType, float32, int32, int64, uint32, widened
from pullback.kernels.common import fixed_point
from pullback.kernels.common.fixed_point import NOT_A_NUMBER
from pullback.lang import Buffer, Builder, Term, Value

_NOT_FINITE = 1 << 12
"""In place of an exponent. The element's first word then holds the flags of `fixed_point`."""

Words = Sequence[Value]
Terms = Iterable[tuple[Value, Value]]
"""Loops over a thread's terms, each after its cell."""


def cell_words(dtype: DType) -> int:
    """Those of one sum, and for floats one more, which holds the exponent."""
    if dtype.is_floating_point:
        return fixed_point.word_count(widened(dtype)) + 1
    return 2 if dtype is int64 else 1


class Sums(NamedTuple):
    """Cells in global or shared memory, which start as zeros. A cell's words lie `stride` apart."""

    words: Buffer
    stride: Term
    dtype: DType
    """Of the terms, once loaded."""
    most_terms: Value

    @property
    def _length(self) -> int:
        return cell_words(self.dtype) - self.dtype.is_floating_point

    def _exponent_of(self, cell: Value) -> Value:
        return cell + self._length * self.stride

    def _shift(self, largest: Value) -> Value:
        exponent = lang.where(largest == _NOT_FINITE, 0, largest)
        return fixed_point.scale_shift(exponent, self.most_terms.to(float32), self.dtype)

    def raise_exponents(self, k: Builder, terms: Terms) -> None:
        """The first pass, for floats."""

        def encode(cell: Value, term: Value) -> Words:
            return [lang.where(lang.isfinite(term), fixed_point.exponent(term), _NOT_FINITE)]

        def flush(cell: Value, words: Words) -> None:
            self.words.atomic("max", self._exponent_of(cell), words[0])

        _merge_runs(k, terms, 1, encode, lambda a, b: [lang.maximum(*a, *b)], flush)

    def add(self, k: Builder, terms: Terms) -> None:
        def encode(cell: Value, term: Value) -> Words:
            if self.dtype is int64:
                return [term.to(uint32), (term >> 32).to(uint32)]
            if not self.dtype.is_floating_point:
                return [term.to(uint32)]
            with k.when(~lang.isfinite(term)):
                self.words.atomic("or", cell, fixed_point.flag_of(term))
            largest = self.words[self._exponent_of(cell)]
            first, second = fixed_point.powers_of_two(self._shift(largest), self.dtype)
            finite = lang.where(largest == _NOT_FINITE, 0, term)
            return fixed_point.to_words(fixed_point.scaled(finite, first, second))

        def flush(cell: Value, words: Words) -> None:
            fixed_point.add_words(self.words, cell, self.stride, words)

        _merge_runs(k, terms, self._length, encode, _plus, flush)

    def added_to(self, base: Value, cell: Value) -> Value:
        """Turns the words of one cell back into a number, and adds that to `base`."""
        words = [self.words[cell + place * self.stride] for place in range(self._length)]
        if self.dtype is int64:
            return base + (words[0].to(int64) | words[1].to(int64) << 32)
        if not self.dtype.is_floating_point:
            return base.to(int32) + words[0].to(int32)
        largest = self.words[self._exponent_of(cell)]
        first, second = fixed_point.powers_of_two(-self._shift(largest), self.dtype)
        finite = fixed_point.scaled(fixed_point.from_words(words, self.dtype), first, second)
        infinite = fixed_point.infinity(words[0], self.dtype)
        special = lang.where(words[0] == NOT_A_NUMBER, nan, infinite)
        total = lang.where(largest == _NOT_FINITE, special, finite)
        is_untouched = lang.all_of(word == 0 for word in words)  # Adding 0 would turn -0 to 0.
        return lang.where(is_untouched, base, base + total)


def _merge_runs(
    k: Builder,
    terms: Terms,
    count: int,
    encode: Callable[[Value, Value], Words],
    merge: Callable[[Words, Words], Words],
    flush: Callable[[Value, Words], None],
) -> None:
    """Merges a thread's neighbouring terms that have one cell, each as `count` words.

    That spares the atomics when many indices are equal.
    """
    held = [k.variable(0, uint32) for _ in range(count)]
    held_cell = k.variable(-1, k.index)

    def release() -> None:
        with k.when(held_cell.value >= 0):
            flush(held_cell.value, [word.value for word in held])

    for cell, term in terms:
        words = encode(cell, term)
        with k.when(cell != held_cell.value):
            release()
            held_cell.value = cell
            for word in held:
                word.value = lang.constant(0, uint32)
        for word, merged in zip(held, merge([w.value for w in held], words), strict=True):
            word.value = merged
    release()


def _plus(a: Words, b: Words) -> Words:
    """The sum of two integers of several words, the lowest first."""
    words, carry = [], lang.constant(0, uint32)
    for left, right in zip(a, b, strict=True):
        partial = left + right
        words.append(partial + carry)
        carry = ((partial < left) | (words[-1] < partial)).to(uint32)
    return words
