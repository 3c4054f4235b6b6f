"""Scans and sums of squares."""

from collections.abc import Iterator

import numpy as np

import pullback as pb
from pullback import ir
from pullback.dtypes import widened
from pullback.onnx.writers.writer import Writer, writes
from pullback.ops.scans import Scan
from pullback.tensors.core import Tensor


def _accumulating(x: Tensor) -> Tensor:
    return x.to(widened(x.dtype) if x.is_floating_point() else pb.int64)


@writes(ir.CumulativeSum)
def cumulative_sum(w: Writer, op: ir.CumulativeSum, x: Tensor) -> Tensor:
    x, axis = _accumulating(x), np.array(op.axis, np.int64)
    return w.typed(w.node("CumSum", x, axis, reverse=int(op.reverse)), x.shape, x)


def _reaches(op: Scan, x: Tensor) -> Iterator[int]:
    """This opset has no other scan, so each round joins what lies twice as far off as the last."""
    return (1 << power for power in range(max(x.shape[op.axis] - 1, 0).bit_length()))


def _delayed(op: Scan, x: Tensor, by: int, fill: int) -> Tensor:
    sides = (-by, by) if op.reverse else (by, -by)
    return pb.pad(x, (0, 0) * (x.ndim - 1 - op.axis) + sides, value=fill)


@writes(ir.CumulativeProduct)
def cumulative_product(w: Writer, op: ir.CumulativeProduct, x: Tensor) -> Tensor:
    x = _accumulating(x)
    for reach in _reaches(op, x):
        x = x * _delayed(op, x, reach, 1)
    return x


@writes(ir.Recurrence)
def recurrence(w: Writer, op: ir.Recurrence, *inputs: Tensor) -> Tensor:
    factor, term, scale = (_accumulating(x) for x in inputs)
    term = term.expand(factor.shape)
    for reach in _reaches(op, factor):
        term = term + factor * _delayed(op, term, reach, 0)
        factor = factor * _delayed(op, factor, reach, 1)
    return term * scale


@writes(ir.SumSquares)
def sum_squares(w: Writer, op: ir.SumSquares, x: Tensor) -> Tensor:
    """In units of the largest element, so that the squares stay in range."""
    shape, x = op.infer(x).shape, x.to(widened(x.dtype))
    x, axes = x[None], (0, *(axis + 1 for axis in op.axes))  # No axes would mean all of them.
    if op.centred:
        x = x - x.mean(axes, True)
    peak = x.abs().amax(axes, True) if x.numel() else x.sum(axes, True)
    unit = pb.where(peak.isfinite() & (peak > 0), peak, 1.0)
    share = (x / unit).square().sum(axes, True) / op.divisor
    return (share.sqrt() * unit if op.root else share * unit * unit).reshape(shape)
