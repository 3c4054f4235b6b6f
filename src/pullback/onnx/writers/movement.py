"""Ops that make, rearrange, gather and reduce elements."""

import numpy as np

import pullback as pb
from pullback import ir
from pullback.dtypes import to_numpy, widened
from pullback.graph import Op
from pullback.onnx.draft import Ref
from pullback.onnx.protos import CODES
from pullback.onnx.writers.writer import Writer, scalar, writes
from pullback.ops.movement import Barrier
from pullback.ops.reduction import Reduction
from pullback.tensors.core import Tensor


@writes(ir.Full)
def full(w: Writer, op: ir.Full) -> Ref:
    value = scalar(op.value, op.dtype)
    return w.node("Expand", value, op.shape) if op.shape else w.draft.constant(value)


@writes(ir.Ramp)
def ramp(w: Writer, op: ir.Ramp) -> Ref:
    if op.dtype.is_floating_point:
        return w.draft.constant(np.linspace(op.first, op.last, op.size).astype(to_numpy(op.dtype)))
    step = (op.last - op.first) // max(op.size - 1, 1)
    counts = w.node("Range", *(np.array(n, np.int64) for n in (0, op.size, 1)))
    values = w.node("Add", w.node("Mul", counts, [int(step)]), [int(op.first)])
    return w.node("Cast", values, to=CODES[op.dtype])


@writes(ir.Random)
def random(w: Writer, op: ir.Random, key: Tensor) -> Ref:
    """The runtime draws numbers of its own."""
    if op.distribution in ("bits", "order"):
        return NotImplemented  # type: ignore[no-any-return]
    like = w.node("Expand", scalar(0, pb.float32), op.shape)
    return w.node("Cast", w.node(f"Random{op.distribution.title()}Like", like), to=CODES[op.dtype])


@writes(ir.Copy, ir.Detach, Barrier)
def unchanged(w: Writer, op: Op, x: Tensor) -> Tensor:
    return x


@writes(ir.Reshape)
def reshape(w: Writer, op: ir.Reshape, x: Tensor) -> Tensor | Ref:
    made_by, inputs = w.origin(x)
    if isinstance(made_by, ir.Reshape):
        return inputs[0].reshape(op.shape)
    return x if x.shape == op.shape else w.node("Reshape", x, op.shape, allowzero=1)


@writes(ir.Permute)
def permute(w: Writer, op: ir.Permute, x: Tensor) -> Tensor | Ref:
    return w.node("Transpose", x, perm=op.axes) if x.ndim > 1 else x


@writes(ir.Expand)
def expand(w: Writer, op: ir.Expand, x: Tensor) -> Tensor | Ref:
    return x if x.shape == op.shape else w.node("Expand", x, op.shape)


@writes(ir.Flip)
def flip(w: Writer, op: ir.Flip, x: Tensor) -> Tensor | Ref:
    backwards = [-1] * len(op.axes)
    ends = [-x.shape[axis] - 1 for axis in op.axes]
    return w.node("Slice", x, backwards, ends, op.axes, backwards) if op.axes else x


@writes(ir.Slice)
def slice_of(w: Writer, op: ir.Slice, x: Tensor) -> Tensor | Ref:
    axes = [axis for axis in range(x.ndim) if op.shape[axis] != x.shape[axis]]
    starts, steps = [op.starts[i] for i in axes], [op.steps[i] for i in axes]
    ends = [op.starts[i] + op.shape[i] * op.steps[i] for i in axes]
    return w.node("Slice", x, starts, ends, axes, steps) if axes else x


@writes(ir.Unslice)
def unslice(w: Writer, op: ir.Unslice, x: Tensor) -> Tensor:
    for axis, (start, step, size) in enumerate(zip(op.starts, op.steps, op.shape, strict=True)):
        if x.shape[axis] != size:
            rows = x.movedim(axis, -1)
            spaced = pb.pad(rows[..., None], (0, step - 1)).flatten(-2) if step > 1 else rows
            x = pb.pad(spaced, (start, size - start - spaced.shape[-1])).movedim(-1, axis)
    return x


@writes(ir.Overwrite)
def overwrite(w: Writer, op: ir.Overwrite, x: Tensor, part: Tensor) -> Tensor:
    """Axis by axis, the part is joined with what lies around it, and put in order by a gather."""
    for axis, (start, step, count) in enumerate(zip(op.starts, op.steps, part.shape, strict=True)):
        if (size := x.shape[axis]) != count:
            later = zip(
                op.starts[axis + 1 :], op.steps[axis + 1 :], part.shape[axis + 1 :], strict=True
            )
            around = x[
                (*[slice(None)] * (axis + 1), *(slice(a, a + n * b, b) for a, b, n in later))
            ]
            if step == 1:
                before, _, after = around.split([start, count, size - start - count], axis)
                part = pb.cat([before, part, after], axis)
            else:
                order = np.arange(size)
                order[start : start + count * step : step] = size + np.arange(count)
                joined = pb.cat([around, part], axis)
                part = w.typed(w.node("Gather", joined, order, axis=axis), around.shape, x)
    return part


@writes(ir.LastMention)
def last_mention(w: Writer, op: ir.LastMention, positions: Tensor) -> Ref:
    none = positions.new_full(op.infer(positions).shape, -1, dtype=pb.int32)
    numbers = pb.arange(positions.shape[op.axis], dtype=pb.int32, device=positions.device)
    numbers = numbers.reshape((len(numbers), *[1] * (positions.ndim - op.axis - 1)))
    safe, is_good = _guarded(op, none, positions)
    sent = pb.where(is_good, numbers, -1)
    return w.node("ScatterElements", none, safe, sent, axis=op.axis, reduction="max")


@writes(ir.TruePlaces)
def true_places(w: Writer, op: ir.TruePlaces, mask: Tensor) -> Ref:
    return last_mention(w, ir.LastMention(op.count), mask.cumsum(0) * mask - 1)


@writes(ir.ScatterExtreme)
def scatter_extreme(w: Writer, op: ir.ScatterExtreme, x: Tensor, *others: Tensor) -> Tensor:
    index, source = others
    wide = x.to(pb.int32 if x.dtype is pb.bool else widened(x.dtype))
    sent = pb.where(index < 0, x.shape[op.axis], index), source.to(wide.dtype)
    how = "max" if op.largest else "min"
    return w.typed(
        w.node("ScatterElements", wide, *sent, axis=op.axis, reduction=how), x.shape, wide
    )


@writes(ir.Split)
def split(w: Writer, op: ir.Split, x: Tensor) -> list[Ref]:
    w.node("Split", x, op.sizes, axis=op.axis, outputs=len(op.sizes))
    return w.draft.nodes[-1].outputs


@writes(ir.Cat)
def cat(w: Writer, op: ir.Cat, *parts: Tensor) -> Ref:
    dtype = op.infer(*parts).dtype
    return w.node("Concat", *(x.to(dtype) for x in parts), axis=op.axis)


@writes(ir.Sum, ir.Mean, ir.Max, ir.Min, ir.Prod)
def reduce(w: Writer, op: Reduction, x: Tensor) -> Tensor:
    shape, dtype = op.infer(x)
    x = x.to(pb.int32 if dtype is pb.bool else widened(dtype))
    if not op.axes:
        return x
    if isinstance(op, ir.Mean) and op.count(x) == 0:
        return x.new_full(shape, np.nan)
    if isinstance(op, ir.Prod) and op.count(x) == 0:
        return x.new_ones(shape)
    return w.typed(w.node(f"Reduce{op.name}", x, op.axes, keepdims=int(op.keepdim)), shape, x)


@writes(ir.ArgExtreme)
def arg_extreme(w: Writer, op: ir.ArgExtreme, x: Tensor) -> Ref:
    x = x.to(pb.int32 if x.dtype is pb.bool else widened(x.dtype))
    return w.node("ArgMax" if op.largest else "ArgMin", x, axis=op.axis)


def _guarded(
    op: ir.Gather | ir.ScatterAdd | ir.LastMention, x: Tensor, index: Tensor
) -> tuple[Tensor, Tensor]:
    """The indices for a runtime, and where their terms count.

    It raises on an index past the end, but wraps a negative one. So a bad index goes past the end
    if the op raises too, and otherwise into range.
    """
    size = x.shape[op.axis]
    given = pb.where(index < 0, size, index) if op.caller else index.clamp(0, max(size - 1, 0))
    trailing = [1] * (x.ndim - op.axis - 1) if index.ndim == 1 else []
    return given, pb.eq(given, index).reshape((*index.shape, *trailing))


@writes(ir.CheckClass, ir.CheckDivisor, ir.CheckProbabilities, ir.CheckTrue)
def check(w: Writer, op: Op, x: Tensor, *others: Tensor) -> Tensor:
    """ONNX has no way to raise."""
    return x


@writes(ir.WrapIndex)
def wrap_index(w: Writer, op: ir.WrapIndex, x: Tensor) -> Tensor:
    return pb.where(x < 0, x + op.size, x)


@writes(ir.Gather)
def gather(w: Writer, op: ir.Gather, x: Tensor, index: Tensor) -> Tensor:
    safe, is_good = _guarded(op, x, index)
    read = w.node("Gather" if index.ndim == 1 else "GatherElements", x, safe, axis=op.axis)
    picked = w.typed(read, op.infer(x, index).shape, x)
    bad = np.nan if x.is_floating_point() and not op.bad_reads_zero else False
    return picked if op.caller else pb.where(is_good, picked, bad)


@writes(ir.ScatterAdd)
def scatter_add(w: Writer, op: ir.ScatterAdd, x: Tensor, index: Tensor, source: Tensor) -> Tensor:
    safe, is_good = _guarded(op, x, index)
    wide = x.to(pb.int32 if x.dtype is pb.bool else widened(x.dtype))
    terms = pb.where(is_good, source.to(wide.dtype), False)
    places = safe.reshape(is_good.shape).expand(source.shape)
    sums = w.node("ScatterElements", wide, places, terms, axis=op.axis, reduction="add")
    return w.typed(sums, x.shape, wide)
