"""Solutions and determinants, by Gauss-Jordan elimination with partial pivoting.

A lane or a thread holds a small matrix in registers. Larger ones take two launches for each column.
"""

from math import prod

from pullback import lang
from pullback.dtypes import bool_, int32, widened
from pullback.graph import Shape
from pullback.kernels.common.mapping import Body, Position, cpu_lanes, launch_map
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.pointwise.movement import copy
from pullback.lang import Builder, Value
from pullback.ops.linalg import Cofactors, Det, Solve
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import next_power_of_two

_IN_REGISTERS = 6

Matrix = list[list[Value]]
Matrices = tuple[Shape, TensorRef]


def stacked(p: PlanBuilder, x: Operand) -> Operand:
    """As (matrices, rows, columns)."""
    return p.reshape(x, (prod(x.shape[:-2]), *x.shape[-2:]))


def _launch_small(p: PlanBuilder, body: Body, *tensors: Operand) -> None:
    """`body` gets each tensor's rows and columns, and a view whose last axis is the batch."""
    views = [(x.shape[-2:], stacked(p, x).move_axis(0, -1)) for x in tensors]
    (size, _), a = views[0]
    lanes = cpu_lanes(p.target, widened(a.dtype))
    launch_map(p, body, a.shape[2:], *views, lanes=lanes, cost=size**3)


def plan_det(p: PlanBuilder, op: Det, a: Operand) -> Operand:
    out = p.empty(a.shape[:-2], a.dtype)
    if a.size == 0:
        fill(p, out, 1)
    elif a.shape[-1] <= _IN_REGISTERS:
        _launch_small(p, _small_det, a, p.reshape(out, (*out.shape, 1, 1)))
    else:
        copy(p, _eliminate(p, stacked(p, a), None)[1], p.reshape(out, (out.size,)))
    return out


def plan_cofactors(p: PlanBuilder, op: Cofactors, a: Operand) -> Operand:
    out = p.empty(a.shape, a.dtype)
    _launch_small(p, _cofactors, a, out)
    return out


def plan_solve(p: PlanBuilder, op: Solve, a: Operand, b: Operand) -> Operand:
    out = p.empty(b.shape, b.dtype)
    if max(b.shape[-2:]) <= _IN_REGISTERS:
        _launch_small(p, _small_solve, a, b, out)
    else:
        copy(p, _eliminate(p, stacked(p, a), stacked(p, b))[0], stacked(p, out))
    return out


def _load(at: Position, matrices: Matrices) -> Matrix:
    (rows, columns), x = matrices
    return [
        [x.load((i, j, *at.coordinates), at.lanes, at.mask) for j in range(columns)]
        for i in range(rows)
    ]


def _store(at: Position, matrices: Matrices, values: Matrix) -> None:
    for i, row in enumerate(values):
        for j, value in enumerate(row):
            matrices[1].store((i, j, *at.coordinates), value.splat(at.lanes), at.mask)


def _reduced(rows: Matrix) -> tuple[Matrix, list[Value]]:
    """What is left beside the square part once that is the identity; and the signed pivots."""
    pivots = []
    for step in range(len(rows)):
        is_odd = lang.constant(False, bool_)
        for other in range(step + 1, len(rows)):
            swaps = abs(rows[other][0]) > abs(rows[step][0])
            pairs, is_odd = list(zip(rows[step], rows[other], strict=True)), is_odd ^ swaps
            rows[step] = [lang.where(swaps, b, a) for a, b in pairs]
            rows[other] = [lang.where(swaps, a, b) for a, b in pairs]
        pivot, *rest = rows[step]
        pivots.append(lang.where(is_odd, -pivot, pivot))
        top = [_ratio(x, pivot) for x in rest]
        rows = [
            [lang.fma(-row[0], b, a) for a, b in zip(row[1:], top, strict=True)] for row in rows
        ]
        rows[step] = top
    return rows, pivots


def _ratio(x: Value, pivot: Value) -> Value:
    """A singular matrix stays finite, so that its determinant is 0."""
    return x / lang.where(pivot == 0.0, 1.0, pivot)


def _determinant(a: Matrix, one: Value) -> Value:
    return prod(_reduced(a)[1], start=one)


def _small_det(k: Builder, at: Position, a: Matrices, out: Matrices) -> None:
    _store(at, out, [[_determinant(_load(at, a), lang.constant(1.0, widened(a[1].dtype)))]])


def _cofactors(k: Builder, at: Position, a: Matrices, out: Matrices) -> None:
    rows = _load(at, a)

    def cofactor(i: int, j: int) -> Value:
        minor = [row[:j] + row[j + 1 :] for row in rows[:i] + rows[i + 1 :]]
        return _determinant(minor, lang.constant((-1.0) ** (i + j), rows[0][0].dtype))

    _store(at, out, [[cofactor(i, j) for j in range(len(rows))] for i in range(len(rows))])


def _small_solve(k: Builder, at: Position, a: Matrices, b: Matrices, out: Matrices) -> None:
    solved, pivots = _reduced([x + y for x, y in zip(_load(at, a), _load(at, b), strict=True)])
    k.require(lang.all_of(pivot != 0.0 for pivot in pivots), "linalg", at.mask)
    _store(at, out, solved)


def _eliminate(p: PlanBuilder, a: Operand, b: Operand | None) -> tuple[Operand, Operand]:
    """The solutions and the determinants. Each step writes what is left, one column narrower."""
    (count, size, _), dtype = a.shape, widened(a.dtype)
    width = size + (0 if b is None else b.shape[2])
    rows, spare = (p.empty((count, size, width), dtype) for _ in range(2))
    copy(p, a, rows.narrow(2, 0, size))
    if b is not None:
        copy(p, b, rows.narrow(2, size, width - size))
    chosen, det = p.empty((count,), int32), p.empty((count,), dtype)
    lanes = min(cpu_lanes(p.target, dtype), next_power_of_two(width))
    for step in range(size):
        arguments = (rows, Scalar(step), chosen)
        launch_map(p, _choose_pivot, (count,), *arguments, det, b is not None, lanes=1, cost=size)
        left = spare.narrow(2, 0, width - step - 1)
        launch_map(p, _clear_column, left.shape, *arguments, left, lanes=lanes, cost=2)
        rows, spare = left, rows
    return rows, det


def _choose_pivot(
    k: Builder,
    at: Position,
    rows: TensorRef,
    step: Value,
    chosen: TensorRef,
    det: TensorRef,
    must_be_regular: bool,
) -> None:
    """A thread finds the largest in one matrix's first column, among the rows that are not done."""
    (matrix,) = at.coordinates
    best, pivot = k.variable(step), k.variable(rows.load((matrix, step, 0)))
    for row in k.range(step + 1, rows.shape[1]):
        value = rows.load((matrix, row, 0))
        is_better = abs(value) > abs(pivot.value)
        best.value = lang.where(is_better, row, best.value)
        pivot.value = lang.where(is_better, value, pivot.value)
    if must_be_regular:
        k.require(pivot.value != 0.0, "linalg")
    at.store(chosen, best.value.to(int32))
    signed = lang.where(best.value == step, pivot.value, -pivot.value)
    at.store(det, lang.where(step == 0, signed, signed * at.load(det)))


def _clear_column(
    k: Builder, at: Position, rows: TensorRef, step: Value, chosen: TensorRef, left: TensorRef
) -> None:
    """A run of a row loses its share of the pivot's row, which changes places with row `step`."""
    matrix, row, column = at.coordinates
    best = chosen.load((matrix,)).to(k.index)
    own = lang.where(row == best, step, row)
    top, old = (rows.load((matrix, i, column + 1), at.lanes, at.mask) for i in (best, own))
    top = _ratio(top, rows.load((matrix, best, 0)))
    at.store(left, lang.where(row == step, top, lang.fma(-rows.load((matrix, own, 0)), top, old)))
