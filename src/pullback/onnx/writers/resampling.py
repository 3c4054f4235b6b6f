"""Padding, interpolation and pooling.

Where ONNX has no op that means the same, each axis becomes a gather or a matrix product. Its table
comes from running pullback's own op on a ramp or on the identity.
"""

import math
from typing import Any

import msgspec
import numpy as np

import pullback as pb
from pullback import ir
from pullback.autodiff import dispatch
from pullback.autodiff.mode import executed_by
from pullback.dtypes import widened
from pullback.graph import Op
from pullback.onnx.draft import Ref
from pullback.onnx.readers.shaping import PAD_MODES, pad_axes
from pullback.onnx.readers.windows import Windows
from pullback.onnx.writers.writer import Writer, scalar, writes
from pullback.ops.movement import resized
from pullback.ops.pooling import Sliding
from pullback.ops.resampling import NEAREST_MODES
from pullback.tensors.core import Tensor

_ONNX_PAD_MODES = {ours: theirs for theirs, ours in PAD_MODES.items()}


def _table(op: Op, probe: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    with executed_by(None):
        return dispatch.apply(op, pb.tensor(probe)).numpy()


def take(w: Writer, x: Tensor, axis: int, positions: np.ndarray[Any, Any]) -> Tensor:
    """A gather at positions that are known to be good."""
    shape = resized(x.shape, axis, positions.size)
    return w.typed(w.node("Gather", x, positions.ravel(), axis=axis), shape, x)


@writes(ir.Pad)
def pad(w: Writer, op: ir.Pad, x: Tensor) -> Tensor | Ref:
    kept = x.ndim - len(op.before)
    if op.mode == "constant" or min(op.before + op.after, default=0) >= 0:
        amounts = [*[0] * kept, *op.before, *[0] * kept, *op.after]
        fill = [scalar(op.value, x.dtype)] if op.value else []
        return (
            w.node("Pad", x, amounts, *fill, mode=_ONNX_PAD_MODES[op.mode]) if any(amounts) else x
        )
    for axis, (before, after) in enumerate(zip(op.before, op.after, strict=True), kept):
        x = take(w, x, axis, _table(ir.Pad((before,), (after,), op.mode), np.arange(x.shape[axis])))
    return x


@writes(ir.Interpolate)
def interpolate(w: Writer, op: ir.Interpolate, x: Tensor) -> Tensor | Ref:
    olds = x.shape[2:]
    ratios = [new / old for new, old in zip(op.size, olds, strict=True)]
    by_sizes = op.scale_factors is None or list(op.scale_factors) == ratios
    if by_sizes and x.is_floating_point():
        shape = x.shape[:2] + op.size
        if op.mode in NEAREST_MODES and all(ratio.is_integer() for ratio in ratios):
            placing = {"coordinate_transformation_mode": "asymmetric", "nearest_mode": "floor"}
            return w.node("Resize", x, None, None, shape, mode="nearest", **placing)
        if not op.antialias and (op.mode == "linear" or (op.mode == "cubic" and len(olds) == 2)):
            origin = "align_corners" if op.align_corners else "half_pixel"
            return w.node(
                "Resize", x, None, None, shape, mode=op.mode, coordinate_transformation_mode=origin
            )
    if op.mode == "area" and not any(old % new for new, old in zip(op.size, olds, strict=True)):
        kernel = [old // new for new, old in zip(op.size, olds, strict=True)]
        return w.node("AveragePool", x, kernel_shape=kernel, strides=kernel)
    for i, old in enumerate(olds):
        factors = op.scale_factors and op.scale_factors[i : i + 1]
        along = msgspec.structs.replace(op, size=op.size[i : i + 1], scale_factors=factors)
        if op.mode in NEAREST_MODES:
            x = take(w, x, 2 + i, _table(along, np.arange(old)[None, None]))
        else:
            matrix = pb.tensor(
                _table(along, np.eye(old)[None])[0], dtype=widened(x.dtype), device=x.device
            )
            x = dispatch.apply(ir.Matmul(), x.to(matrix.dtype).movedim(2 + i, -1), matrix)
            x = x.movedim(-1, 2 + i)
    return x


def _windows(op: Sliding, x: Tensor) -> Windows:
    dilation = getattr(op, "dilation", (1,) * len(op.kernel_size))
    return Windows(
        x.shape[2:], op.kernel_size, op.stride, dilation, tuple((n, n) for n in op.padding)
    )


def _overhang(op: Sliding, x: Tensor) -> list[int]:
    """`ceil_mode` as padding, since runtimes and opsets disagree on its last window."""
    return [max(after, 0) for _, after in _windows(op, x).overhang(op.ceil_mode)]


@writes(ir.AvgPool)
def average_pool(w: Writer, op: ir.AvgPool, x: Tensor) -> Tensor | Ref:
    extras, padding, shape = _overhang(op, x), list(op.padding), op.infer(x).shape
    counts_padding = op.count_include_pad or op.divisor_override is not None
    # The overhang never counts.
    if any(extras) and op.count_include_pad and op.divisor_override is None:
        x, padding, counts_padding = (
            pad_axes(x, [(n, n) for n in padding]),
            [0] * len(extras),
            False,
        )
    means = w.node(
        "AveragePool",
        x,
        kernel_shape=op.kernel_size,
        strides=op.stride,
        pads=padding + [a + b for a, b in zip(padding, extras, strict=True)],
        count_include_pad=int(counts_padding),
    )
    if op.divisor_override is None:
        return means
    return w.typed(means, shape, x) * (math.prod(op.kernel_size) / op.divisor_override)


@writes(ir.MaxPool)
def max_pool(w: Writer, op: ir.MaxPool, x: Tensor) -> Any:
    ends = [a + b for a, b in zip(op.padding, _overhang(op, x), strict=True)]
    if not x.is_floating_point() or any(a >= b for a, b in zip(ends, op.kernel_size, strict=True)):
        return _by_gathers(w, op, x, _sliding_positions(_windows(op, x), op.pooled(x.shape)[2:]))
    window = {"kernel_shape": op.kernel_size, "strides": op.stride, "dilations": op.dilation}
    values = w.node("MaxPool", x, pads=[*op.padding, *ends], outputs=2, **window)
    if op.index_dtype is None:
        return values
    whole = w.typed(
        w.draft.nodes[-1].outputs[1], op.pooled(x.shape), x.new_zeros((), dtype=pb.int64)
    )
    return values, whole % math.prod(x.shape[2:])


@writes(ir.AdaptiveMaxPool)
def adaptive_max_pool(w: Writer, op: ir.AdaptiveMaxPool, x: Tensor) -> Any:
    axes = list(zip(x.shape[2:], op.size, strict=True))
    if not any(old % new for old, new in axes):
        kernel, rank = tuple(old // new for old, new in axes), len(axes)
        pool = ir.MaxPool(kernel, kernel, (0,) * rank, False, (1,) * rank, op.index_dtype)
        return dispatch.apply_all(pool, (x,))
    tables = []
    for old, new in axes:
        starts, ends = np.arange(new) * old // new, -(-np.arange(1, new + 1) * old // new)
        taps = starts[:, None] + np.arange(max(ends - starts))
        tables.append(np.minimum(taps, ends[:, None] - 1))
    return _by_gathers(w, op, x, tables)


def _sliding_positions(windows: Windows, counts: tuple[int, ...]) -> list[np.ndarray[Any, Any]]:
    """For each axis, the positions in each window. Padding repeats one that is inside."""
    tables = []
    for axis, count in enumerate(counts):
        starts = np.arange(count) * windows.strides[axis] - windows.pads[axis][0]
        taps = starts[:, None] + np.arange(windows.kernel[axis]) * windows.dilations[axis]
        is_inside = (taps >= 0) & (taps < windows.sizes[axis])
        tables.append(np.where(is_inside, taps, taps[np.arange(count), is_inside.argmax(1), None]))
    return tables


def _by_gathers(
    w: Writer, op: ir.MaxPool | ir.AdaptiveMaxPool, x: Tensor, tables: list[np.ndarray[Any, Any]]
) -> list[Tensor]:
    """The maxima of windows that are listed for each axis, and the first position of each."""

    def spread(y: Tensor) -> Tensor:
        for axis, table in reversed(list(enumerate(tables, 2))):
            y = take(w, y, axis, table).unflatten(axis, table.shape)
        return y

    windows, taps = spread(x), tuple(range(3, 2 * x.ndim - 2, 2))
    largest = windows.amax(taps, True)
    if op.index_dtype is None:
        return [largest.squeeze(taps)]
    count = math.prod(x.shape[2:])
    positions = spread(pb.arange(count, device=x.device).reshape(1, 1, *x.shape[2:]))
    return [largest.squeeze(taps), pb.where(windows == largest, positions, count).amin(taps)]
