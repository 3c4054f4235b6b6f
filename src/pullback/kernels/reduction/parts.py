"""Adding up, in one GPU launch, the float32 partial sums that workgroups have left.

`sum_into` does the same for any shape, dtype and device, but may take two launches, each of them a
long chain of loads. The two schedules here suit opposite shapes, and add in different orders:

- `add_splits`: a few parts of a large, dense result, as a matrix product leaves. Memory bounds it,
  so a thread takes a vector of results.
- `add_parts`: up to thousands of parts of a small result with any strides, as a thin layer's weight
  gradient leaves. Latency bounds it, so many threads share a result, each with loads in flight.
"""

from pullback import lang
from pullback.dtypes import float32
from pullback.kernels.common.mapping import GROUP_THREADS
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

_FEW_SPLITS, _HELPERS = 12, 8
"""One thread adds up this many splits. More are dealt out to so many helpers."""
_WIDE, _NARROW = 32, 8
"""Results for each workgroup of `add_parts`: a warp's worth, if that still fills the GPU."""
_LOADS_IN_FLIGHT = 8


def add_splits(p: PlanBuilder, partial: Operand, out: Operand) -> None:
    """Sums the rows of `partial` into the one axis of `out`, in an order that their shape fixes."""
    lanes = 4 if out.aligned and out.size % 4 == 0 else 1
    helpers = _HELPERS if partial.shape[0] > _FEW_SPLITS else 1
    groups = ceil_div(out.size, lanes * GROUP_THREADS // helpers)
    p.launch(_add_splits, groups, partial, out, lanes, helpers, threads=GROUP_THREADS)


def _add_splits(k: Builder, partial: TensorRef, out: TensorRef, lanes: int, helpers: int) -> None:
    """Each of `helpers` threads adds up some of the splits of a run, and the first adds theirs."""
    width = k.threads // helpers
    helper, own = divmod(k.thread, width)
    index = (k.group * width + own) * lanes
    is_inside = index < out.shape[0]
    total = k.variable(0.0, float32, lanes)
    for split in k.range(helper, lang.where(is_inside, partial.shape[0], 0), helpers, unroll=4):
        total.value += partial.load((split, index), lanes, aligned=True)
    result = total.value
    if helpers > 1:
        shared = k.shared(float32, k.threads * lanes)
        shared.store(k.thread * lanes, result, aligned=True)
        k.barrier()
    with k.when(is_inside & (helper == 0)):
        for other in range(1, helpers):
            result += shared.load((other * width + own) * lanes, lanes, aligned=True)
        out.store((index,), result, aligned=True)


def add_parts(p: PlanBuilder, partial: Operand, out: Operand) -> None:
    """`partial` is dense, with its parts outermost and then the axes of `out`."""
    flat = partial.with_axes([(partial.shape[0], out.size), (out.size, 1)])
    width = _WIDE if out.size > _WIDE * p.target.multiprocessors else _NARROW
    arguments = width, flat, out, Scalar(out.size)
    p.launch(_sum_parts, ceil_div(out.size, width), *arguments, threads=GROUP_THREADS)


def _sum_parts(k: Builder, width: int, partial: TensorRef, out: TensorRef, size: Value) -> None:
    """A workgroup takes `width` sums, deals their parts out to its rows, and adds up the rows."""
    row, column = divmod(k.thread, width)
    index, rows = k.group * width + column, k.threads // width
    total, shared = k.variable(0.0, float32), k.shared(float32, k.threads)
    for first in k.range(row, partial.shape[0], _LOADS_IN_FLIGHT * rows):
        parts = [first + rows * i for i in range(_LOADS_IN_FLIGHT)]
        masks = [(part < partial.shape[0]) & (index < size) for part in parts]
        loaded = [partial.load((part, index), 1, m) for part, m in zip(parts, masks, strict=True)]
        total.value += lang.fold_lanes(lang.pack(loaded))
    shared[k.thread] = total.value
    k.barrier()
    with k.when((row == 0) & (index < size)):
        totals = lang.pack([shared[column + width * i] for i in range(rows)])
        out.store(lang.unravel(index, out.shape), lang.fold_lanes(totals))
