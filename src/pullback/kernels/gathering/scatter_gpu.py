"""A GPU's scatter. Its `Sums` lie in shared memory if `scatter_tiles` suits, and else in global.

The two give the same bits.
"""

from pullback import lang
from pullback.dtypes import uint32, widened
from pullback.kernels.common.mapping import Position, launch_map
from pullback.kernels.gathering.indices import when_good
from pullback.kernels.gathering.scatter_tiles import try_scatter_in_shared
from pullback.kernels.gathering.sums import Sums, Terms, cell_words
from pullback.kernels.pointwise.elementwise import fill
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

_SHORTEST_RUN, _LONGEST_RUN = 4, 32
"""Terms for each thread. Long runs spare more atomics."""
_BUSY_THREADS = 1 << 18
"""Enough to fill a GPU. Runs grow only once there are this many."""
_WIDE_ROW = 8
"""Words that fill a sector of memory."""


def scatter_in_fixed_point(
    p: PlanBuilder, caller: str | None, x: Operand, index: Operand, source: Operand, out: Operand
) -> None:
    is_wide = x.shape[2] >= _WIDE_ROW
    # The atomics of whole rows fall side by side, and so are quicker than sorting.
    may_sort = not (is_wide and index.strides[2] == 0)
    if try_scatter_in_shared(p, caller, x, index, source, out, may_sort):
        return
    # An element's words share a cache line, unless a row of elements fills lines by itself.
    order = (0, 1, 2, 3) if is_wide else (1, 2, 3, 0)
    sums = p.empty((cell_words(x.dtype), *x.shape), uint32, order)
    fill(p, sums, 0)
    lines, count, width = source.shape
    run = min(max(source.size // _BUSY_THREADS, _SHORTEST_RUN), _LONGEST_RUN)
    runs, arguments = (lines, ceil_div(count, run), width), (index, source, sums, Scalar(run))
    if x.dtype.is_floating_point:
        launch_map(p, _scatter_exponents, runs, *arguments, lanes=1)
    launch_map(p, _scatter_words, runs, *arguments, caller, lanes=1)
    launch_map(p, _scatter_finish, x.shape, x, sums, out, Scalar(count), lanes=1, is_light=True)


def _run(
    k: Builder,
    at: Position,
    index: TensorRef,
    source: TensorRef,
    sums: TensorRef,
    run: Value,
    caller: str | None = None,
) -> Terms:
    """A thread takes a run along the indexed axis."""
    line, number, column = at.coordinates
    for entry in k.range(number * run, lang.minimum((number + 1) * run, source.shape[1])):
        position, term = (y.load((line, entry, column)) for y in (index, source))
        with when_good(k, position, sums.shape[2], caller):
            yield sums.offset((0, line, position.to(k.index), column)), term


def _cells(sums: TensorRef, like: TensorRef, count: Value) -> Sums:
    return Sums(sums.buffer, sums.strides[0], widened(like.dtype), count)


def _scatter_exponents(
    k: Builder, at: Position, index: TensorRef, source: TensorRef, sums: TensorRef, run: Value
) -> None:
    """Raises the exponent of each element to that of its largest term, a run to a thread."""
    _cells(sums, source, source.shape[1]).raise_exponents(k, _run(k, at, index, source, sums, run))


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
    _cells(sums, source, source.shape[1]).add(k, _run(k, at, index, source, sums, run, caller))


def _scatter_finish(
    k: Builder, at: Position, x: TensorRef, sums: TensorRef, out: TensorRef, count: Value
) -> None:
    """A thread adds the sum of one element to `x`."""
    at.store(out, _cells(sums, x, count).added_to(at.load(x), sums.offset((0, *at.coordinates))))
