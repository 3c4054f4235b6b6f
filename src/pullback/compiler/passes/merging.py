"""The later passes of fusion. They join whole kernels, which may move one of them in the order."""

from __future__ import annotations

import collections
import dataclasses
import itertools
from collections.abc import Iterable, Iterator
from math import prod

from pullback.compiler.passes import costs
from pullback.compiler.passes.costs import size_of
from pullback.compiler.passes.formulas import joined
from pullback.compiler.passes.lifetimes import prune
from pullback.compiler.passes.routes import VIEWS
from pullback.graph import Graph, Leaf, Node, Op, TensorIr
from pullback.lang import Target
from pullback.ops.convolution import Layer
from pullback.ops.creation import Random
from pullback.ops.fusion import Map, WithEpilogue, WithPrologue
from pullback.ops.matmul import Matmul
from pullback.ops.sampling import Sampling
from pullback.ops.stencil import Stencil

_HOSTS = (Layer, Matmul, Random, Sampling)
_EPILOGUE_WORK = 24
"""An epilogue is written out at each store of an unrolled tile, so it must be short."""


@dataclasses.dataclass(eq=False)
class _Item:
    node: Node
    position: int
    is_read: bool = False
    """Whether a node that has been placed reads one of its outputs."""


class _Schedule:
    """Nodes in an order that can still change. A view has no place until something reads it."""

    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._items: list[_Item] = []
        self._views: dict[TensorIr, Node] = {}
        self._bases: dict[TensorIr, TensorIr] = {}
        self._homes: dict[TensorIr, _Item] = {}
        self._positions = itertools.count(1)

    def kernels(self) -> Iterator[Node]:
        """The graph's nodes but for views. The caller places each, or joins it to another."""
        for node in self._graph.nodes:
            if isinstance(node.op, VIEWS):
                self._views[node.outputs[0]] = node
                self._bases[node.outputs[0]] = self.base(node.inputs[0])
            else:
                yield node

    def base(self, x: TensorIr) -> TensorIr:
        return self._bases.get(x, x)

    def home(self, x: TensorIr) -> _Item:
        return self._homes[self.base(x)]

    def place(self, node: Node) -> _Item:
        self._items.append(_Item(node, 0 if isinstance(node.op, Leaf) else next(self._positions)))
        self._settle(self._items[-1])
        return self._items[-1]

    def can_rise(self, node: Node, item: _Item) -> bool:
        """Whether all that `node` reads exists by the end of `item`."""
        return all(self.home(x).position <= item.position for x in node.inputs)

    def can_join(self, node: Node, item: _Item) -> bool:
        """Whether a map can run with `item`: it reads that one's results only at the same place."""
        assert isinstance(node.op, Map)
        for x, window in zip(node.inputs, node.op.placed, strict=True):
            is_aligned = x not in self._views and window is None and x.shape == node.op.shape
            if self.home(x) is item and not is_aligned:
                return False
        return self.can_rise(node, item) or not item.is_read

    def join(self, node: Node, item: _Item, both: Node) -> None:
        if not self.can_rise(node, item):
            item.position = next(self._positions)
        item.node = both
        self._settle(item)

    def _settle(self, item: _Item) -> None:
        for x in item.node.inputs:
            self.home(x).is_read = True
        self._homes.update(dict.fromkeys(item.node.outputs, item))

    def finish(self) -> Graph:
        nodes: list[Node] = []
        for item in sorted(self._items, key=lambda item: item.position):
            nodes += [*self._take_views(item.node.inputs), item.node]
        nodes += self._take_views(self._graph.outputs)
        return prune(dataclasses.replace(self._graph, nodes=tuple(nodes)))

    def _take_views(self, values: Iterable[TensorIr]) -> Iterator[Node]:
        for x in values:
            chain = []
            while x in self._views:
                chain.append(self._views.pop(x))
                x = chain[-1].inputs[0]
            yield from reversed(chain)


def _use_counts(graph: Graph) -> collections.Counter[TensorIr]:
    return collections.Counter([*graph.outputs, *(x for n in graph.nodes for x in set(n.inputs))])


def merge_maps(graph: Graph, target: Target) -> Graph:
    """Joins maps of one shape if one reads what the other reads or writes."""
    schedule, uses = _Schedule(graph), _use_counts(graph)
    last_reader: dict[TensorIr, _Item] = {}
    for node in schedule.kernels():
        if not isinstance(node.op, Map):
            schedule.place(node)
            continue
        shared = [x for x in node.inputs if x.shape == node.op.shape]
        near = [*map(schedule.home, shared), *(last_reader[x] for x in shared if x in last_reader)]
        for item in sorted(set(near), key=lambda item: -item.position):
            is_alike = isinstance(item.node.op, Map) and item.node.op.shape == node.op.shape
            if is_alike and schedule.can_join(node, item):
                left = [x for x in item.node.outputs if uses[x] > (x in node.inputs)]
                both = joined([item.node, node], [*left, *node.outputs])
                if _is_modest(both, target):
                    uses.subtract(set(node.inputs) & {*item.node.inputs, *item.node.outputs})
                    schedule.join(node, item, both)
                    break
        else:
            item = schedule.place(node)
        last_reader.update(dict.fromkeys(shared, item))
    return schedule.finish()


def _is_modest(node: Node, target: Target) -> bool:
    assert isinstance(node.op, Map)
    is_short = len(node.op.formula.steps) <= costs.MOST_STEPS
    return is_short and costs.fits(target, node.inputs, len(node.outputs))


def fuse_epilogues(graph: Graph) -> Graph:
    """Moves a short map into the convolution, matrix product or sampler whose result it reads.

    A map of single numbers moves likewise into the sum that finishes a stencil's total.
    """
    schedule, uses = _Schedule(graph), _use_counts(graph)
    for node in schedule.kernels():
        op, hosts = node.op, []
        if isinstance(op, Map) and not op.windows and costs.work_of(op) <= _EPILOGUE_WORK:
            is_number = prod(op.shape) == 1
            homes = {schedule.home(x) for x in node.inputs if size_of(x) > 1 or is_number}
            takes = _has_a_total if is_number else _takes_epilogue
            hosts = [x for x in homes if takes(x.node.op) and schedule.can_join(node, x)]
        if isinstance(op, Map) and hosts:
            item = max(hosts, key=lambda item: item.position)
            core = item.node
            feeds = tuple(core.outputs.index(x) if x in core.outputs else None for x in node.inputs)
            kept = tuple(at for at, x in enumerate(core.outputs) if uses[x] > (at in feeds))
            inputs = (*core.inputs, *(x for x in node.inputs if x not in core.outputs))
            outputs = (*node.outputs, *(core.outputs[at] for at in kept))
            schedule.join(node, item, Node(WithEpilogue(core.op, op, feeds, kept), inputs, outputs))
        else:
            schedule.place(node)
    return schedule.finish()


def _takes_epilogue(op: Op) -> bool:
    return _takes_epilogue(op.core) if isinstance(op, WithPrologue) else isinstance(op, _HOSTS)


def _has_a_total(op: Op) -> bool:
    return isinstance(op, Stencil) and len(op.totals) == 1
