"""The kernel of every elementwise op, and of strided copies and fills."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from pullback.dtypes import DType, Number, widened
from pullback.kernels.common.mapping import (
    SHORT_ROW,
    Position,
    fitting_lanes,
    gpu_lanes,
    launch_map,
    with_long_rows,
)
from pullback.lang import Builder, Value
from pullback.ops.arithmetic import Mul, Scale
from pullback.ops.elementwise import Elementwise
from pullback.ops.logic import Cast
from pullback.planning.arguments import Scalar, TensorRef, launch_dtype
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, collapse, shared_order

_NARROW_ROW, _WIDE_ROW, _MANY_ROWS = 8, 512, 4096

Test = Callable[[Builder, Position, Sequence[Value]], object]
"""Is shown each run of the inputs, so that it can report a bad value."""


def plan_elementwise(
    p: PlanBuilder, op: Elementwise, *inputs: Operand, test: Test | None = None
) -> list[Operand]:
    types = op.output_types(*inputs)
    order = shared_order(inputs, types[0].shape)
    outputs = [p.empty(shape, dtype, order) for shape, dtype in types]
    launch_elementwise(p, op, op.compute_dtype(*inputs), inputs, outputs, test=test)
    return outputs


def plan_scale(p: PlanBuilder, op: Scale, x: Operand) -> Operand:
    out, dtype = p.empty(x.shape, x.dtype, x.order), widened(x.dtype)
    launch_elementwise(p, Mul(), dtype, [x, Scalar(op.factor, dtype)], [out])
    return out


def fill(p: PlanBuilder, out: Operand, value: Number) -> None:
    """Writes `value` to every element of `out`."""
    dtype = launch_dtype(out.dtype)
    launch_elementwise(p, Cast(out.dtype), dtype, [Scalar(value, dtype)], [out], "fill")


def launch_elementwise(
    p: PlanBuilder,
    op: Elementwise,
    dtype: DType,
    inputs: Sequence[Operand | Scalar],
    outputs: Sequence[Operand],
    name: str = "",
    test: Test | None = None,
) -> None:
    """Writes `op.formula` of the inputs, taken as `dtype`, to outputs that have one shape."""
    launch_formula(p, _InOneDType(op, dtype), dtype, inputs, outputs, name or op.name.lower(), test)


@dataclass(frozen=True)
class _InOneDType:
    op: Elementwise
    dtype: DType

    def __call__(self, *values: Value) -> Sequence[Value]:
        results = self.op.formula(*(value.to(self.dtype) for value in values))
        return [results] if isinstance(results, Value) else results


def launch_formula(
    p: PlanBuilder,
    formula: Callable[..., Sequence[Value]],
    dtype: DType,
    inputs: Sequence[Operand | Scalar],
    outputs: Sequence[Operand],
    name: str,
    test: Test | None = None,
) -> None:
    """Writes `formula` of the inputs, whose widest arithmetic is in `dtype`, to the outputs.

    It walks the first output in memory order, with all axes merged that can be.
    """
    shape, order = outputs[0].shape, outputs[0].order
    tensors = [*outputs, *(x for x in inputs if isinstance(x, Operand))]
    views = collapse([x.expand(shape).permute(order) for x in tensors])
    if not p.target.is_gpu:
        views = _with_rows_side_by_side(p, views)
    if any(x.strides[-1] not in (0, 1) for x in views):  # Else a masked vector takes a whole row.
        views = with_long_rows(p, views)
    # With one axis, a scalar is seen to be one as the kernel is built, so WebGPU can bind it apart.
    remaining = (x if any(x.strides) else x.with_axes([(1, 0)]) for x in views[len(outputs) :])
    sources = [next(remaining) if isinstance(x, Operand) else x for x in inputs]
    arguments = (formula, sources, views[: len(outputs)], test)
    lanes = _lanes(p, dtype, views)
    launch_map(p, _elementwise, views[0].shape, *arguments, lanes=lanes, name=name, is_light=True)


def _with_rows_side_by_side(p: PlanBuilder, views: list[Operand]) -> list[Operand]:
    """Joins short rows, as of RGB pixels, into long ones. A row that all share is repeated."""
    *_, rows, width = (1, *views[0].shape)
    if not 0 < width <= _NARROW_ROW or rows < _MANY_ROWS:
        return views
    count = next((n for n in range(_WIDE_ROW // width, 3, -1) if rows % n == 0), 1)
    if count == 1 or any(x.strides[-2] not in (0, width * x.strides[-1]) for x in views):
        return views
    joined = []
    for view in views:
        x = view.split(view.rank - 2, rows // count)
        if x.strides[-1] and not x.strides[-2]:
            own = x.with_axes(
                [(n if s or a >= x.rank - 2 else 1, s) for a, (n, s) in enumerate(x.axes())]
            )
            x = p.packed(own).expand(x.shape)
        joined.append(x.with_axes([*x.axes()[:-2], (count * width, x.strides[-1])]))
    return joined


def _lanes(p: PlanBuilder, dtype: DType, views: Sequence[Operand]) -> int:
    if not p.target.is_gpu:
        vectors = 4 if all(x.dtype.itemsize == 1 for x in views) else 2
        return fitting_lanes(vectors * p.target.register_lanes(dtype), views[0].shape)
    streams = [x for x in views if x.strides[-1] != 0]
    if not streams or streams[0].shape[-1] < SHORT_ROW:
        return 1
    lanes = min(gpu_lanes(p.target, x.dtype) for x in streams)
    return lanes if all(x.has_aligned_vectors(lanes) for x in streams) else 1


def _elementwise(
    k: Builder,
    at: Position,
    formula: Callable[..., Sequence[Value]],
    inputs: Sequence[TensorRef | Value],
    outputs: Sequence[TensorRef],
    test: Test | None,
) -> None:
    """Loads a run of each input, and stores a run of each result. A broadcast input is one load."""
    wide = k.target.is_gpu  # A GPU is given several lanes only where they are aligned.
    loaded = [at.load(x, aligned=wide) if isinstance(x, TensorRef) else x for x in inputs]
    for x in inputs if len(inputs) > 1 and at.mask is None else ():
        if isinstance(x, TensorRef):  # A compiler merges a load and a choice into a masked load.
            at.fetch_ahead(x, always=True)
    if test is not None:
        test(k, at, loaded)
    for out, value in zip(outputs, formula(*loaded), strict=True):
        at.store(out, value, aligned=wide)
