"""The pass that takes a thin convolution apart, where its channels are used one by one.

A few derivatives of a few components are often written as one convolution, and then split. As
filters of single channels they can join a stencil, with all the arithmetic that mixes them. That
arithmetic is taken apart too, and whatever else needs a whole value reads a `Cat` of its parts.
"""

import functools
from math import prod

from pullback.compiler.passes.filters import suits_stencil
from pullback.compiler.passes.layout import is_dense_layer
from pullback.compiler.passes.rewriting import Rewriter
from pullback.compiler.passes.shifts import moved_axes
from pullback.compiler.passes.simplifying import merge_common, simplify
from pullback.dtypes import widened
from pullback.graph import Graph, Node, TensorIr
from pullback.lang import Target
from pullback.ops.arithmetic import Add, Mul, Scale
from pullback.ops.convolution import Conv, Layer
from pullback.ops.elementwise import Elementwise
from pullback.ops.movement import Cat, Reshape, Slice, narrowing
from pullback.ops.reduction import Mean, Sum
from pullback.ops.stencil import MOST_FILTERS, Factor, Filter, three


def separate_channels(graph: Graph, target: Target) -> Graph:
    if not any(map(_is_thin, graph.nodes)) or any(map(is_dense_layer, graph.nodes)):
        return graph
    return merge_common(simplify(_Separator(graph, target).run()))


def _is_thin(node: Node) -> bool:
    """Whether it is a convolution of a few pairs of channels, and not simply depthwise."""
    op = node.op
    if not isinstance(op, Layer) or len(node.inputs) > 2 or {*op.stride, *op.dilation} != {1}:
        return False
    x, weight = node.inputs
    return op.groups < prod(weight.shape[:2]) <= MOST_FILTERS and x.dtype is widened(x.dtype)


def _is_pointwise(node: Node) -> bool:
    return prod(node.inputs[1].shape[2:]) == 1 and not any(map(any, node.op.options["padding"]))


def _takes_one_channel(node: Node) -> bool:
    return isinstance(node.op, Slice) and moved_axes(node) == [1] and node.op.shape[1] == 1


class _Separator:
    def __init__(self, graph: Graph, target: Target) -> None:
        self._graph, self._target, self._rewriter = graph, target, Rewriter(graph)
        self._producers = self._rewriter.old_producers
        self._sliced = {node.inputs[0] for node in graph.nodes if _takes_one_channel(node)}
        self._parts: dict[TensorIr, list[TensorIr]] = {}
        """The new value of each channel, for the old values that are taken apart."""

    def run(self) -> Graph:
        rewriter = self._rewriter
        for node in self._graph.nodes:
            op, out = node.op, node.outputs[0]
            parts = self._parts.get(node.inputs[0]) if node.inputs else None
            if parts and isinstance(op, Slice) and _takes_one_channel(node):
                rewriter.replace(node, parts[op.starts[1]])
            elif parts and isinstance(op, Sum | Mean) and 1 in op.axes and _adds_exactly(out):
                total = rewriter.apply(op, self._sum(parts))
                share = 1 / len(parts) if isinstance(op, Mean) else 1.0
                rewriter.replace(node, rewriter.apply(Scale(share), total))
            elif found := self._taken_apart(node):
                self._parts[out] = found
                rewriter.replace(node, rewriter.apply(Cat(1), *found) if found[1:] else found[0])
            else:
                rewriter.keep(node)
        return rewriter.finish()

    def _taken_apart(self, node: Node) -> list[TensorIr]:
        out = node.outputs[0]
        if _is_thin(node) and not _is_pointwise(node) and self._suits_stencil(node):
            x = node.inputs[0]
            if out in self._sliced or x in self._parts or self._is_joined(x):
                return [self._convolved(node, at) for at in range(out.shape[1])]
        is_reached = any(x in self._parts and x.shape == out.shape for x in node.inputs)
        if is_reached and isinstance(node.op, Elementwise | Scale) and len(node.outputs) == 1:
            channels = (
                [self._channel(x, out, at) for x in node.inputs] for at in range(out.shape[1])
            )
            return [self._rewriter.apply(node.op, *inputs) for inputs in channels]
        return []

    def _suits_stencil(self, node: Node) -> bool:
        (x, weight), (images, _, *sizes) = node.inputs, node.outputs[0].shape
        one = Filter((images, 1, *sizes), (Factor(three(weight.shape[2:], 1), "given"),))
        is_filter = len(sizes) <= 3 and x.shape[0] > 0 and prod(weight.shape[2:]) > 1
        return is_filter and suits_stencil(one, x, self._target, prod(weight.shape[:2]))

    def _is_joined(self, x: TensorIr) -> bool:
        node = self._producers[x]
        return node.op == Cat(1) and all((y.shape[1], y.dtype) == (1, x.dtype) for y in node.inputs)

    def _channel(self, x: TensorIr, like: TensorIr, at: int) -> TensorIr:
        """What one channel reads of `x`, as that broadcasts against `like`."""
        rewriter, node = self._rewriter, self._producers[x]
        axis = len(x.shape) - len(like.shape) + 1
        if axis < 0 or x.shape[axis] == 1:
            return rewriter.resolve(x)
        if axis == 1 and x in self._parts:
            return self._parts[x][at]
        if axis == 1 and self._is_joined(x):
            return rewriter.resolve(node.inputs[at])
        if axis == 1 and _is_thin(node) and _is_pointwise(node):
            return self._convolved(node, at)
        return rewriter.apply(narrowing(x.shape, axis, at, 1), rewriter.resolve(x))

    def _convolved(self, node: Node, at: int) -> TensorIr:
        """One channel of a thin convolution."""
        rewriter, op, (x, weight) = self._rewriter, node.op, node.inputs
        assert isinstance(op, Layer)
        shape = (prod(weight.shape[:2]), 1, *weight.shape[2:])
        table, terms = rewriter.apply(Reshape(shape), rewriter.resolve(weight)), []
        inputs, outputs = x.shape[1] // op.groups, node.outputs[0].shape[1] // op.groups
        for within in range(inputs):
            source = at // outputs * inputs + within
            row = at * inputs + within if isinstance(op, Conv) else source * outputs + at % outputs
            single = Mul() if _is_pointwise(node) else op.from_options(op.options | {"groups": 1})
            taps = rewriter.apply(narrowing(shape, 0, row, 1), table)
            terms.append(rewriter.apply(single, self._channel(x, x, source), taps))
        return self._sum(terms)

    def _sum(self, terms: list[TensorIr]) -> TensorIr:
        return functools.reduce(functools.partial(self._rewriter.apply, Add()), terms)


def _adds_exactly(x: TensorIr) -> bool:
    """Whether adding its channels one by one is as exact as a reduction."""
    return x.dtype.is_floating_point and x.dtype is widened(x.dtype)
