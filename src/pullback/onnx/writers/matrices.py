"""Sorting, searching and linear algebra. ONNX has few such ops, so most are spelt out."""

import numpy as np

import pullback as pb
from pullback import ir
from pullback.dtypes import widened
from pullback.kernels.linalg.exponential import TAYLOR_TERMS
from pullback.onnx.draft import Ref
from pullback.onnx.writers.writer import Writer, writes
from pullback.tensors.core import Tensor

_SQUARINGS = 32
"""A matrix with a norm above 2 to this power gives NaN."""


def _comparable(x: Tensor) -> Tensor:
    return x.to(widened(x.dtype) if x.is_floating_point() else pb.int64)


@writes(ir.Argsort)
def argsort(w: Writer, op: ir.Argsort, x: Tensor) -> Ref:
    w.node("TopK", _comparable(x), [op.count], axis=op.axis, largest=int(op.descending), outputs=2)
    return w.draft.nodes[-1].outputs[1]


@writes(ir.SearchSorted)
def search_sorted(w: Writer, op: ir.SearchSorted, bounds: Tensor, values: Tensor) -> Tensor:
    low, length = pb.zeros_like(values, dtype=pb.int64), bounds.shape[-1]

    def is_before(place: Tensor) -> Tensor:
        bound = bounds[place] if bounds.ndim == 1 else bounds.gather(-1, place)
        return bound <= values if op.right else bound < values

    while half := length // 2:
        low, length = pb.where(is_before(low + half), low + half, low), length - half
    return low + is_before(low) if length else low


@writes(ir.Det)
def det(w: Writer, op: ir.Det, a: Tensor) -> Tensor:
    a = _comparable(a)
    return w.typed(w.node("Det", a), a.shape[:-2], a) if a.numel() else a.new_ones(a.shape[:-2])


@writes(ir.Solve)
def solve(w: Writer, op: ir.Solve, a: Tensor, b: Tensor) -> Tensor:
    """Gauss-Jordan elimination, one column at a time."""
    rows, numbers = (
        _comparable(pb.cat([a, b], -1)),
        pb.arange(a.shape[-1], device=a.device)[:, None],
    )
    for step in range(a.shape[-1]):
        best = rows[..., step:, :1].abs().argmax(-2, keepdim=True) + step
        top = rows.gather(-2, best.expand(*best.shape[:-1], rows.shape[-1]))
        rows = pb.where(numbers == best, rows[..., step : step + 1, :], rows)
        top = top[..., 1:] / top[..., :1]
        rows = pb.where(numbers == step, top, rows[..., 1:] - rows[..., :1] * top)
    return rows


@writes(ir.MatrixExp)
def matrix_exp(w: Writer, op: ir.MatrixExp, a: Tensor) -> Tensor:
    a = _comparable(a)
    if a.numel() == 0:
        return a
    halvings = a.abs().sum(-1, True).amax(-2, True).clamp(min=1).log2().ceil()
    out = eye = pb.eye(a.shape[-1], dtype=a.dtype, device=a.device)
    small = a * 0.5**halvings
    for power in range(TAYLOR_TERMS[a.dtype], 0, -1):
        out = eye + small @ out / power
    for done in range(_SQUARINGS):
        out = pb.where(halvings > done, out @ out, out)
    return pb.where(halvings <= _SQUARINGS, out, np.nan)
