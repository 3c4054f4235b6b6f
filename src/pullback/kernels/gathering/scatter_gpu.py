"""A GPU's scatter: atomic sums of integers, which do not depend on the order of their terms.

Floats become fixed-point numbers, with a scale for each element of the destination. One pass
finds the largest exponent that reaches each element, one adds, and one converts the sums back. So
a large or non-finite term costs no other element any accuracy.
"""

from collections.abc import Callable, Sequence
from math import nan

from pullback import lang
from pullback.dtypes import DType, float32, int32, int64, uint32, widened
from pullback.kernels.common import fixed_point
from pullback.kernels.common.fixed_point import NOT_A_NUMBER
from pullback.kernels.common.mapping import Position, launch_map
from pullback.kernels.gathering.indices import when_good
from pullback.kernels.pointwise.elementwise import fill
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

_NOT_FINITE = 1 << 12
"""In place of an exponent. The element's first word then holds the flags of `fixed_point`."""
_SHORTEST_RUN, _LONGEST_RUN = 4, 32
"""Terms for each thread. Long runs spare more atomics."""
_BUSY_THREADS = 1 << 18
"""Enough to fill a GPU. Runs grow only once there are this many."""
_WIDE_ROW = 8
"""Words that fill a sector of memory."""

Words = Sequence[Value]


def scatter_in_fixed_point(
    p: PlanBuilder, caller: str | None, x: Operand, index: Operand, source: Operand, out: Operand
) -> None:
    dtype = widened(x.dtype)
    words = _word_count(dtype)
    # An element's words share a cache line, unless a row of elements fills lines by itself.
    order = (0, 1, 2, 3) if x.shape[2] >= _WIDE_ROW else (1, 2, 3, 0)
    sums = p.empty((words + dtype.is_floating_point, *x.shape), uint32, order)
    fill(p, sums, 0)
    lines, count, width = source.shape
    run = min(max(source.size // _BUSY_THREADS, _SHORTEST_RUN), _LONGEST_RUN)
    runs = (lines, ceil_div(count, run), width)
    if dtype.is_floating_point:
        launch_map(p, _scatter_exponents, runs, index, source, sums, Scalar(run), lanes=1)
    launch_map(p, _scatter_words, runs, index, source, sums, Scalar(run), caller, lanes=1)
    launch_map(p, _scatter_finish, x.shape, x, sums, out, Scalar(count), lanes=1)


def _word_count(dtype: DType) -> int:
    if dtype.is_floating_point:
        return fixed_point.word_count(dtype)
    return 2 if dtype is int64 else 1


def _merge_run(
    k: Builder,
    at: Position,
    index: TensorRef,
    source: TensorRef,
    sums: TensorRef,
    run: Value,
    count: int,
    encode: Callable[[Value, Value], Words],
    merge: Callable[[Words, Words], Words],
    flush: Callable[[Value, Words], None],
    caller: str | None = None,
) -> None:
    """A thread takes a run along the indexed axis, and merges neighbours that have one index.

    That spares the atomics when many indices are equal. `encode(cell, term)` gives `count` words.
    """
    line, number, column = at.coordinates
    held = [k.variable(0, uint32) for _ in range(count)]
    held_cell = k.variable(-1, k.index)

    def release() -> None:
        with k.when(held_cell.value >= 0):
            flush(held_cell.value, [word.value for word in held])

    for entry in k.range(number * run, lang.minimum((number + 1) * run, source.shape[1])):
        position, term = (y.load((line, entry, column)) for y in (index, source))
        with when_good(k, position, sums.shape[2], caller):
            cell = sums.offset((0, line, position.to(k.index), column))
            words = encode(cell, term)
            with k.when(cell != held_cell.value):
                release()
                held_cell.value = cell
                for word in held:
                    word.value = lang.constant(0, uint32)
            for word, merged in zip(held, merge([w.value for w in held], words), strict=True):
                word.value = merged
    release()


def _exponent_cell(sums: TensorRef, cell: Value, dtype: DType) -> Value:
    return cell + _word_count(dtype) * sums.strides[0]


def _scatter_exponents(
    k: Builder, at: Position, index: TensorRef, source: TensorRef, sums: TensorRef, run: Value
) -> None:
    """Raises the exponent of each element to that of its largest term, a run to a thread."""

    def encode(cell: Value, term: Value) -> Words:
        return [lang.where(lang.isfinite(term), fixed_point.exponent(term), _NOT_FINITE)]

    def merge(a: Words, b: Words) -> Words:
        return [lang.maximum(a[0], b[0])]

    def flush(cell: Value, words: Words) -> None:
        sums.buffer.atomic("max", _exponent_cell(sums, cell, widened(source.dtype)), words[0])

    _merge_run(k, at, index, source, sums, run, 1, encode, merge, flush)


def _plus(a: Words, b: Words) -> Words:
    """The sum of two integers of several words, the lowest first."""
    words, carry = [], lang.constant(0, uint32)
    for left, right in zip(a, b, strict=True):
        partial = left + right
        words.append(partial + carry)
        carry = ((partial < left) | (words[-1] < partial)).to(uint32)
    return words


def _scatter_words(
    k: Builder,
    at: Position,
    index: TensorRef,
    source: TensorRef,
    sums: TensorRef,
    run: Value,
    caller: str | None,
) -> None:
    """Adds each term to the words of its element, at that one's scale, a run to a thread."""
    dtype = widened(source.dtype)

    def encode(cell: Value, term: Value) -> Words:
        if dtype is int64:
            return [term.to(uint32), (term >> 32).to(uint32)]
        if not dtype.is_floating_point:
            return [term.to(uint32)]
        with k.when(~lang.isfinite(term)):
            sums.buffer.atomic("or", cell, fixed_point.flag_of(term))
        largest = sums.buffer[_exponent_cell(sums, cell, dtype)]
        first, second = fixed_point.powers_of_two(_shift(largest, source.shape[1], dtype), dtype)
        finite = lang.where(largest == _NOT_FINITE, 0, term)
        return fixed_point.to_words(fixed_point.scaled(finite, first, second))

    def flush(cell: Value, words: Words) -> None:
        fixed_point.add_words(sums.buffer, cell, sums.strides[0], words)

    _merge_run(k, at, index, source, sums, run, _word_count(dtype), encode, _plus, flush, caller)


def _shift(largest: Value, count: Value, dtype: DType) -> Value:
    exponent = lang.where(largest == _NOT_FINITE, 0, largest)
    return fixed_point.scale_shift(exponent, count.to(float32), dtype)


def _scatter_finish(
    k: Builder, at: Position, x: TensorRef, sums: TensorRef, out: TensorRef, count: Value
) -> None:
    """A thread turns the words of one element back into a number, and adds that to `x`."""
    base, dtype = at.load(x), widened(x.dtype)
    words = [sums.load((place, *at.coordinates)) for place in range(_word_count(dtype))]
    if dtype is int64:
        at.store(out, base + (words[0].to(int64) | words[1].to(int64) << 32))
        return
    if not dtype.is_floating_point:
        at.store(out, base.to(int32) + words[0].to(int32))
        return
    largest = sums.load((len(words), *at.coordinates))
    first, second = fixed_point.powers_of_two(-_shift(largest, count, dtype), dtype)
    finite = fixed_point.scaled(fixed_point.from_words(words, dtype), first, second)
    infinite = fixed_point.infinity(words[0], dtype)
    special = lang.where(words[0] == NOT_A_NUMBER, nan, infinite)
    total = lang.where(largest == _NOT_FINITE, special, finite)
    is_untouched = lang.all_of(word == 0 for word in words)  # Adding 0 would lose the sign of -0.
    at.store(out, lang.where(is_untouched, base, base + total))
