"""Recognising weighted sums of the shifts of one value along one axis, and their transposes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pullback.graph import Node, TensorIr
from pullback.ops.arithmetic import Add, Div, Mul, Scale, Sub
from pullback.ops.creation import Full
from pullback.ops.elementwise import Derivative
from pullback.ops.movement import Slice, Unslice

_LEAST_TAPS = 3
"""Fewer are as quick as loads in a map, which then needs no tile."""


class Shifts(NamedTuple):
    """Element i is the sum of `weights[t] * x[i + first + t]`, with zeros outside x."""

    x: TensorIr
    axis: int
    first: int
    weights: tuple[float, ...]


class _Sum(NamedTuple):
    x: TensorIr
    axis: int
    weights: dict[int, float]
    """By shift."""


def moved_axes(node: Node) -> list[int]:
    """Those whose size a slice, or its transpose, changes."""
    pairs = zip(node.inputs[0].shape, node.outputs[0].shape, strict=True)
    return [axis for axis, (old, new) in enumerate(pairs) if old != new]


def _number(x: TensorIr, producers: Mapping[TensorIr, Node]) -> float | None:
    op = producers[x].op
    return float(op.value) if isinstance(op, Full) else None


def scaling_of(node: Node, producers: Mapping[TensorIr, Node]) -> tuple[TensorIr, float] | None:
    """If the node only multiplies a value by a moderate number, those two."""
    op, out, factor = node.op, node.outputs[0], None
    if isinstance(op, Scale):
        x, factor = node.inputs[0], op.factor
    elif isinstance(op, Div) or op == Derivative(Div(), 0):
        x, divisor = node.inputs[0], _number(node.inputs[1], producers)
        factor = divisor and 1 / divisor
    elif isinstance(op, Mul):
        x, other = sorted(node.inputs, key=lambda x: isinstance(producers[x].op, Full))
        factor = _number(other, producers)
    if factor and 1e-6 < abs(factor) < 1e6 and (x.shape, x.dtype) == (out.shape, out.dtype):
        return x, factor
    return None


def find_shifts(
    nodes: Sequence[Node], producers: Mapping[TensorIr, Node]
) -> dict[TensorIr, Shifts]:
    """The sums of several neighbouring shifts along a spatial axis."""
    sums: dict[TensorIr, _Sum] = {}
    found = {}
    for node in nodes:
        out = node.outputs[0]
        if not (out.dtype.is_floating_point and (total := _sum_of(node, sums, producers))):
            continue
        sums[out], shifts = total, sorted(total.weights)
        is_unbroken = shifts[-1] - shifts[0] + 1 == len(shifts) >= _LEAST_TAPS
        if is_unbroken and isinstance(node.op, Add | Sub):
            weights = tuple(total.weights[shift] for shift in shifts)
            found[out] = Shifts(total.x, total.axis, shifts[0], weights)
    return found


def _sum_of(
    node: Node, sums: Mapping[TensorIr, _Sum], producers: Mapping[TensorIr, Node]
) -> _Sum | None:
    op, out = node.op, node.outputs[0]
    if isinstance(op, Slice | Unslice) and set(op.steps) == {1}:
        axes, (x,) = moved_axes(node), node.inputs
        if len(axes) != 1 or axes[0] < 2:
            return None
        if isinstance(op, Slice):
            return _Sum(x, axes[0], {op.starts[axes[0]]: 1.0})
        x, factor = scaling_of(producers[x], producers) or (x, 1.0)
        return _Sum(x, axes[0], {-op.starts[axes[0]]: factor})
    if (scaling := scaling_of(node, producers)) and (total := sums.get(scaling[0])):
        return total._replace(weights={at: w * scaling[1] for at, w in total.weights.items()})
    if not isinstance(op, Add | Sub):
        return None
    a, b = (
        sums.get(x) if (x.shape, x.dtype) == (out.shape, out.dtype) else None for x in node.inputs
    )
    if b and not a and _number(node.inputs[0], producers) == 0:  # As Python's `sum` starts.
        a = b._replace(weights={})
    if a and not b and _number(node.inputs[1], producers) == 0:
        return a
    if not (a and b and a[:2] == b[:2] and a.weights.keys().isdisjoint(b.weights)):
        return None
    sign = 1 if isinstance(op, Add) else -1
    return a._replace(weights=a.weights | {at: sign * w for at, w in b.weights.items()})
