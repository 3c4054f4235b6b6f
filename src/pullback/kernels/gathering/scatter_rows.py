"""A CPU's scatter of whole rows: a counting sort lists each destination's rows, which it then sums.

Floats add in float64 and in source order, as in `scatter_cpu`.
"""

from pullback import lang
from pullback.dtypes import float32, float64, int32, int64
from pullback.kernels.common.counting_sort import SegmentSort, plan_ends, span
from pullback.kernels.common.mapping import Position, fitting_lanes, launch_map
from pullback.kernels.gathering.indices import when_good
from pullback.lang import Builder
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

_VECTORS = 4


def scatter_rows(
    p: PlanBuilder, caller: str | None, x: Operand, index: Operand, source: Operand, out: Operand
) -> None:
    """All are (lines, rows, columns), and the index is the same in each column."""
    (lines, count, _), rows = source.shape, x.shape[1]
    lists = 1 if index.strides[0] == 0 else lines
    ends, origins = plan_ends(p, lists, 1, rows), p.empty((lists, count), int32)
    p.launch(_list_rows, lists, index, ends, origins, caller)
    listed = [y.expand((lines, *y.shape[1:])) for y in (ends, origins)]
    lanes = fitting_lanes(_VECTORS * p.target.lanes(float32), out.shape)
    cost = 1 + ceil_div(count, rows)
    launch_map(p, _sum_rows, out.shape, x, source, *listed, out, lanes=lanes, cost=cost)


def _list_rows(
    k: Builder, index: TensorRef, ends: TensorRef, origins: TensorRef, caller: str | None
) -> None:
    """A task sorts the numbers of one line's rows by where they go."""
    sort = SegmentSort(k, ends, (k.group, lang.constant(0, k.index)))
    for places in sort.passes():
        for entry in k.range(index.shape[1]):
            row = index.load((k.group, entry, 0)).to(k.index)
            with when_good(k, row, ends.shape[2] - 1, caller):
                place = sort.take(row)
                with k.when(places):
                    origins.store((k.group, place), entry.to(int32))


def _sum_rows(
    k: Builder,
    at: Position,
    x: TensorRef,
    source: TensorRef,
    ends: TensorRef,
    origins: TensorRef,
    out: TensorRef,
) -> None:
    """A run of one row of the destination stays in registers while its terms are added."""
    (line, row, column), zero = at.coordinates, lang.constant(0, k.index)
    dtype = float64 if x.dtype.is_floating_point else int64
    total = k.variable(at.load(x).to(dtype), lanes=at.lanes)
    at.fetch_ahead(source)
    for place in k.range(*span(ends, (line, zero), row)):
        origin = origins.load((line, place))
        total.value += source.load((line, origin, column), at.lanes, at.mask).to(dtype)
    at.store(out, total.value)
