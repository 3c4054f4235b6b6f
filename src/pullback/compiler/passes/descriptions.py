"""Describing the results of convolutions, pools and sums of shifts, each as one `Filter`.

A description takes in the padding, scaling and filters along other axes that come before it. A
slice of the images or channels of a filtered value is a filter of that slice of its input.
"""

from __future__ import annotations

from math import prod
from typing import NamedTuple

from msgspec.structs import replace

from pullback.compiler.passes.costs import size_of
from pullback.compiler.passes.lifetimes import readers_of
from pullback.compiler.passes.shifts import Shifts, find_shifts, moved_axes, scaling_of
from pullback.graph import Graph, Node, Shape, TensorIr
from pullback.ops.convolution import Conv, Layer
from pullback.ops.movement import Slice, Unslice, resized
from pullback.ops.pooling import Averaging, AvgPool
from pullback.ops.resampling import Pad
from pullback.ops.stencil import MOST_FILTERS, Factor, Filter, three


class Piece(NamedTuple):
    """A stretch of the images or of the channels."""

    axis: int
    start: int
    size: int


class Description(NamedTuple):
    op: Filter
    x: TensorIr
    weights: tuple[TensorIr | tuple[float, ...], ...] = ()
    """A convolution's, or else one row of numbers."""
    piece: Piece | None = None
    """The part of x that is filtered."""


def describe(graph: Graph) -> dict[TensorIr, Description]:
    return _Describer(graph).found


class _Describer:
    def __init__(self, graph: Graph) -> None:
        self.found: dict[TensorIr, Description] = {}
        self._producers = {out: node for node in graph.nodes for out in node.outputs}
        self._readers, self._shifts = readers_of(graph), find_shifts(graph.nodes, self._producers)
        for node in graph.nodes:
            found = node.inputs and _is_image(node.outputs[0]) and self._describe(node)
            if found and _is_image(found.x):
                self.found[node.outputs[0]] = found

    def _describe(self, node: Node) -> Description | None:
        op, out = node.op, node.outputs[0]
        if shifts := self._shifts.get(out):
            return self._chained(_of_shifts(shifts, out), len(shifts.weights))
        if isinstance(op, Slice) and set(op.steps) == {1} and moved_axes(node) in ([0], [1]):
            return self._of_piece(node, op)
        found = None
        if scaling := scaling_of(node, self._producers):
            found = Description(Filter(out.shape, gain=scaling[1]), scaling[0])
        elif isinstance(op, Layer):
            found = _of_layer(node, op)
        elif isinstance(op, Averaging):
            found = _of_pool(node, op)
        elif isinstance(op, Pad):
            found = _of_padding(node, op)
        elif isinstance(op, Slice | Unslice):
            found = _of_window(node, op)
        return found and self._chained(found)

    def _chained(self, found: Description, reads: int = 1) -> Description:
        """With what comes before it, unless that would then be computed twice."""
        first = self.found.get(found.x)
        if first is None or (first.op.factors and len(self._readers[found.x]) > reads):
            return found
        if not first.op.factors and first.op.gain != 1:  # That is for a prologue, which rounds.
            return found
        if both := _composed(first.op, found.op, first.x.shape):
            return first._replace(op=both, weights=first.weights + found.weights)
        return found

    def _of_piece(self, node: Node, op: Slice) -> Description | None:
        """If such slices are all that is read, and none twice."""
        (x,), (axis,) = node.inputs, moved_axes(node)
        readers, whole = self._readers[x], self.found.get(x)
        if whole is None or whole.piece or not whole.op.factors or len(readers) > MOST_FILTERS:
            return None
        slices = [n for n in readers if n and isinstance(n.op, Slice) and moved_axes(n) == [axis]]
        if len(slices) < len(readers) or sum(size_of(n.outputs[0]) for n in slices) > size_of(x):
            return None
        weights = iter(whole.weights)
        factors = tuple(
            factor._replace(first_row=op.starts[1])
            if factor.weights != "ones" and isinstance(next(weights), TensorIr)
            else factor
            for factor in whole.op.factors
        )
        piece = Piece(axis, op.starts[axis], op.shape[axis])
        return whole._replace(op=replace(whole.op, shape=op.shape, factors=factors), piece=piece)


def _is_image(x: TensorIr) -> bool:
    return 3 <= len(x.shape) <= 5 and x.dtype.is_floating_point and size_of(x) > 1


def _of_layer(node: Node, op: Layer) -> Description | None:
    (x, weight, *bias), out = node.inputs, node.outputs[0]
    taps, before = three(weight.shape[2:], 1), three([a for a, _ in op.padding], 0)
    is_depthwise = x.shape[1] == out.shape[1] == op.groups
    if bias or not is_depthwise or {*op.stride, *op.dilation} != {1} or max(taps) == 1:
        return None
    if isinstance(op, Conv):
        return Description(Filter(out.shape, (Factor(taps, "given"),), before), x, (weight,))
    factors = (Factor(taps, "reversed"),)
    return Description(Filter(out.shape, factors, _transposed(before, taps)), x, (weight,))


def _of_pool(node: Node, op: Averaging) -> Description | None:
    taps, before = three(op.kernel_size, 1), three(op.padding, 0)
    is_even = op.count_include_pad or op.divisor_override or not any(before)
    if set(op.stride) != {1} or not is_even:
        return None
    lines = (resized((1, 1, 1), axis, count) for axis, count in enumerate(taps) if count > 1)
    factors = tuple(Factor(line, "ones") for line in lines)
    before = before if isinstance(op, AvgPool) else _transposed(before, taps)
    gain = 1 / (op.divisor_override or prod(taps))
    return Description(Filter(node.outputs[0].shape, factors, before, gain=gain), node.inputs[0])


def _transposed(before: Shape, taps: Shape) -> Shape:
    return tuple(count - 1 - n for n, count in zip(before, taps, strict=True))


def _of_padding(node: Node, op: Pad) -> Description | None:
    (x,), (out,) = node.inputs, node.outputs
    rank = len(x.shape) - 2
    before, after = (three(amounts[-rank:], 0) for amounts in (op.before, op.after))
    is_spatial = not any(op.before[:-rank] + op.after[:-rank])
    if op.value != 0 or not is_spatial or (op.mode != "constant" and min(before + after) < 0):
        return None
    modes = tuple(op.mode if a or b else "constant" for a, b in zip(before, after, strict=True))
    return Description(Filter(out.shape, (), before, modes), x)


def _of_window(node: Node, op: Slice | Unslice) -> Description | None:
    if set(op.steps) != {1} or node.inputs[0].shape[:2] != op.shape[:2]:
        return None
    before = [-n if isinstance(op, Slice) else n for n in op.starts[2:]]
    return Description(Filter(op.shape, (), three(before, 0)), node.inputs[0])


def _of_shifts(shifts: Shifts, out: TensorIr) -> Description:
    axis, weights = shifts.axis + 3 - len(out.shape), shifts.weights
    taps, before = resized((1, 1, 1), axis, len(weights)), resized((0, 0, 0), axis, -shifts.first)
    if len(set(weights)) > 1:
        weighted = Filter(out.shape, (Factor(taps, "given"),), before)
        return Description(weighted, shifts.x, (weights,))
    box = Filter(out.shape, (Factor(taps, "ones"),), before, gain=weights[0])
    return Description(box, shifts.x)


def _composed(first: Filter, second: Filter, shape: Shape) -> Filter | None:
    """One filter for both, where that is the same at the edges too. `shape` is the input's."""
    factors = first.factors + second.factors
    if len(factors) > 1 and any(factor.is_dense for factor in factors):
        return None
    modes = []
    sizes = (three(x[2:], 1) for x in (shape, first.shape, second.shape))
    for axis, (size, middle, last) in enumerate(zip(*sizes, strict=True)):
        a, b, taps = first.before[axis], second.before[axis], (first.taps[axis], second.taps[axis])
        stays_inside = b <= 0 and last - b + taps[1] - 1 <= middle
        only_pads = taps[0] == 1 and a >= 0 and middle >= size + a
        are_zeros = first.modes[axis] == second.modes[axis] == "constant"
        if stays_inside and min(taps) == 1:
            modes.append(first.modes[axis])
        elif only_pads and (middle == size or are_zeros):
            modes.append(second.modes[axis])
        else:
            return None
    before = tuple(a + b for a, b in zip(first.before, second.before, strict=True))
    return Filter(second.shape, factors, before, tuple(modes), first.gain * second.gain)
