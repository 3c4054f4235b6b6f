"""Gathering: each result reads its index, and then its element."""

from math import nan

from pullback import lang
from pullback.backends.array import reach
from pullback.dtypes import Number, int64
from pullback.kernels.common.mapping import (
    Position,
    fitting_lanes,
    gpu_lanes,
    launch_map,
    with_long_rows,
)
from pullback.kernels.gathering.indices import is_good, spread
from pullback.kernels.pointwise.elementwise import fill
from pullback.lang import Builder, Value
from pullback.ops.gathering import Gather
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, collapse, has_wide_access, shared_order

_CPU_VECTORS = 4
"""In a run that shares its index."""


def plan_gather(p: PlanBuilder, op: Gather, x: Operand, index: Operand) -> Operand:
    shape = op.picked_shape(x, index)
    index = spread(index, op.axis, shape)
    order = shared_order([x], x.shape) if index.is_broadcast else index.order
    out = p.empty(shape, x.dtype, order)
    reads_nan = x.dtype.is_floating_point and not (op.bad_reads_zero or op.caller)
    if x.size == 0:
        fill(p, out, nan if reads_nan else 0)
        return out
    size, stride = x.axes()[op.axis]
    # With the indexed axis held at 0, the input is one more tensor of the result's shape.
    lines = x.with_axes([(n, x.strides[a] * (a != op.axis)) for a, n in enumerate(shape)])
    views = collapse([view.permute(order) for view in (lines, index, out)])
    views = with_long_rows(p, views)
    low, high = reach(x.shape, x.strides)
    arguments = (*views, Scalar(size), Scalar(stride), Scalar(high - low), reads_nan, op.caller)
    lanes = _lanes(p, stride, *views)
    launch_map(p, _gather, views[0].shape, *arguments, lanes=lanes, cost=2, is_light=True)
    return out


def _lanes(p: PlanBuilder, stride: int, lines: Operand, index: Operand, out: Operand) -> int:
    copies_rows = index.strides[-1] == 0
    if p.target.is_gpu:
        lanes = gpu_lanes(p.target, out.dtype)
        is_wide = copies_rows and stride % lanes == 0 and has_wide_access(lanes, lines, out)
        return lanes if is_wide else 1
    lanes = p.target.register_lanes(out.dtype)
    if copies_rows:
        return fitting_lanes(lanes * _CPU_VECTORS, out.shape)
    return 1 if stride == 1 else p.target.lanes(int64)  # A vector gains only where loads miss.


def _gather(
    k: Builder,
    at: Position,
    lines: TensorRef,
    index: TensorRef,
    out: TensorRef,
    size: Value,
    stride: Value,
    _span: Value,
    reads_nan: bool,
    caller: str | None,
) -> None:
    """A run that shares its index is one load. A bad index reads position 0, and drops it.

    `_span` is how far the whole input reaches, which decides the width of the kernel's indices.
    """
    position = at.load(index)
    good = is_good(position, size)
    if caller is not None:
        k.require(good, caller)  # A spare lane holds 0, which is good.
    jump = lang.where(good, position, 0).to(k.index) * stride
    wide = k.target.is_gpu
    if position.lanes == 1:
        jumped = TensorRef(lines.buffer, (size, *lines.shape), (jump, *lines.strides))
        value = jumped.load((1, *at.coordinates), at.lanes, at.mask, aligned=wide)
    else:
        offsets = jump + lang.iota(at.lanes, k.index) * lines.strides[-1]
        value = lines.buffer.gather(lines.offset(at.coordinates), offsets, at.mask)
    missing: Number = nan if reads_nan else 0
    at.store(out, lang.where(good, value, missing), aligned=wide)
