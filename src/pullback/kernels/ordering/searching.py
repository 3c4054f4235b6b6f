"""Binary search."""

from pullback import lang
from pullback.dtypes import int32, int64
from pullback.kernels.common.keys import key_of
from pullback.kernels.common.mapping import Position, launch_map
from pullback.kernels.pointwise.elementwise import fill
from pullback.lang import Builder, Value
from pullback.ops.ordering import SearchSorted
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import next_power_of_two


def plan_search(p: PlanBuilder, op: SearchSorted, bounds: Operand, values: Operand) -> Operand:
    out, size = p.empty(values.shape, int64), bounds.shape[-1]
    if size == 0:
        fill(p, out, 0)
        return out
    rows = bounds.size // size
    table = p.packed(p.reshape(bounds, (rows, size)))
    views = [p.reshape(x, (rows, out.size // rows)) for x in (values, out)]
    steps, lanes = (size - 1).bit_length(), 1 if p.target.is_gpu else 2 * p.target.lanes(int32)
    lanes = min(lanes, next_power_of_two(out.size // rows))
    arguments = (table, *views, Scalar(steps), op.right, size < 2**31)
    launch_map(p, _search, views[0].shape, *arguments, lanes=lanes, cost=steps + 1)
    return out


def _search(
    k: Builder,
    at: Position,
    bounds: TensorRef,
    values: TensorRef,
    out: TensorRef,
    steps: Value,
    right: bool,
    is_short: bool,
) -> None:
    """Each lane halves its own range. The ranges have one length, so nothing branches."""
    key, row = key_of(at.load(values)), bounds.offset(at.coordinates[:1])
    dtype = int32 if is_short else k.index
    low, length = k.variable(0, dtype, at.lanes), k.variable(bounds.shape[1].to(dtype))

    def is_before(place: Value) -> Value:
        bound = key_of(bounds.buffer.gather(row, place))
        return bound <= key if right else bound < key

    for _ in k.range(steps):
        half = length.value >> 1
        low.value = lang.where(is_before(low.value + half), low.value + half, low.value)
        length.value -= half
    at.store(out, low.value + is_before(low.value).to(dtype))
