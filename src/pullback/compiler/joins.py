"""Places in the result of a `Cat` for its parts, so that they are written there and not copied."""

import collections
import functools
import itertools
from collections.abc import Mapping

from pullback.backends.array import dense_strides
from pullback.graph import Graph, Node, Shape, TensorId, TensorIr
from pullback.ops.fusion import Map, WithEpilogue
from pullback.ops.movement import Cat, Reshape
from pullback.ops.stencil import Stencil
from pullback.planning.builder import Places, PlanBuilder
from pullback.planning.operand import Operand, collapse, commonest_order

_TAKE_PLACES = (Cat, Map, Stencil, WithEpilogue)
"""The ops whose planners do."""
_LEAST_RUN_BYTES = 128
"""Of a part that others read too."""


class Joins:
    """A part goes to the first `Cat` that has it, whose result is allocated when a part first asks.

    `values` are those planned so far.
    """

    def __init__(self, p: PlanBuilder, graph: Graph, values: Mapping[TensorId, Operand]) -> None:
        self._p, self._values = p, values
        self._wholes: dict[TensorIr, Operand] = {}
        self._starts: dict[TensorIr, dict[TensorIr, int]] = {}
        self._takers: dict[TensorIr, Node] = {}
        """The `Cat` that takes a value, or the `Reshape` by which it gets to one."""
        self._uses = collections.Counter(x for node in graph.nodes for x in node.inputs)
        returned = set(graph.outputs)
        for node in reversed(graph.nodes):
            out = node.outputs[0]
            if isinstance(node.op, Cat) or (isinstance(node.op, Reshape) and out in self._takers):
                parts = (x for x in node.inputs if x.dtype is out.dtype and 0 not in x.shape)
                self._takers.update((x, node) for x in parts if x not in returned)

    def places(self, node: Node) -> Places | None:
        """For the planner of `node`, if it can use any."""
        is_joined = any(x in self._takers or x in self._wholes for x in node.outputs)
        if not (is_joined and isinstance(node.op, _TAKE_PLACES)):
            return None
        return functools.partial(self._place_of, node)

    def _place_of(self, node: Node, number: int, order: Shape) -> Operand | None:
        x = node.outputs[number]
        return self._wholes.get(x) or self._place(x, order)

    def _place(self, x: TensorIr, order: Shape) -> Operand | None:
        """A view for `x` with its axes in `order`, if it has one that its readers will not mind."""
        if (node := self._takers.get(x)) is None:
            return None
        wanted = Operand(-1, x.dtype, x.shape, dense_strides(x.shape, order))
        find = self._in_cat if isinstance(node.op, Cat) else self._in_reshape
        view = find(node, x, wanted)
        if view is None or view.order != wanted.order:
            return None
        run, stride = collapse([view.permute(order)])[0].axes()[-1]
        is_long = stride == 1 and run * x.dtype.itemsize >= _LEAST_RUN_BYTES
        return view if is_long or self._uses[x] == 1 else None

    def _in_reshape(self, node: Node, x: TensorIr, wanted: Operand) -> Operand | None:
        reshaped = wanted.reshape(node.outputs[0].shape)
        view = reshaped and self._place(node.outputs[0], reshaped.order)
        return view and view.reshape(x.shape)

    def _in_cat(self, node: Node, x: TensorIr, wanted: Operand) -> Operand | None:
        (out,), axis = node.outputs, node.op.options["axis"]
        if out not in self._wholes:
            known = [self._values[y.id] for y in node.inputs if y.id in self._values]
            if x.shape[axis] == 1 < max(y.shape[axis] for y in node.inputs) and not known:
                return None  # It cannot say where that axis should lie.
            order = commonest_order([*known, wanted])
            whole = self._place(out, order) or self._p.empty(out.shape, out.dtype, order)
            self._wholes[out] = whole
            starts = itertools.accumulate((y.shape[axis] for y in node.inputs), initial=0)
            self._starts[out] = dict(zip(node.inputs, starts, strict=False))
        return self._wholes[out].narrow(axis, self._starts[out][x], x.shape[axis])
