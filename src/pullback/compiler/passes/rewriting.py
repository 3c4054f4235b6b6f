"""What the passes share: making a new graph from an old one, node by node."""

import functools
import itertools
from collections.abc import Iterator

from pullback.compiler.passes.lifetimes import prune
from pullback.graph import Graph, Leaf, Node, Op, TensorId, TensorIr


class Rewriter:
    """Each old node is kept, or its outputs are replaced. New values get ids of their own."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.nodes: list[Node] = []
        self.constants = dict(graph.constants)
        self.producers: dict[TensorId, Node] = {}
        """The new node that defines each value."""
        last = max((out.id for node in graph.nodes for out in node.outputs), default=0)
        self.ids: Iterator[int] = itertools.count(last + 1)
        self._replaced: dict[TensorId, TensorIr] = {}

    @functools.cached_property
    def old_producers(self) -> dict[TensorIr, Node]:
        return {out: node for node in self.graph.nodes for out in node.outputs}

    def resolve(self, x: TensorIr) -> TensorIr:
        """What stands for `x` in the new graph."""
        return self._replaced.get(x.id, x)

    def resolved(self, node: Node) -> Node:
        for x in node.inputs:
            if x.id in self._replaced:
                return Node(node.op, tuple(map(self.resolve, node.inputs)), node.outputs)
        return node

    def keep(self, node: Node) -> None:
        self._append(self.resolved(node))

    def replace(self, node: Node, *values: TensorIr) -> None:
        for old, new in zip(node.outputs, values, strict=True):
            assert (old.shape, old.dtype) == (new.shape, new.dtype), f"{new} cannot replace {old}"
            self._replaced[old.id] = new

    def add(self, op: Op, *inputs: TensorIr) -> tuple[TensorIr, ...]:
        outputs = tuple(TensorIr(TensorId(next(self.ids)), *x) for x in op.output_types(*inputs))
        self._append(Node(op, inputs, outputs))
        return outputs

    def apply(self, op: Op, *inputs: TensorIr) -> TensorIr:
        (output,) = self.add(op, *inputs)
        return output

    def constant(self, like: TensorIr, data: bytes) -> TensorIr:
        leaf = self.apply(Leaf(like.shape, like.dtype))
        self.constants[leaf.id] = data
        return leaf

    def op_of(self, x: TensorIr) -> Op:
        return self.producers[x.id].op

    def finish(self) -> Graph:
        """The new graph, without what it no longer needs."""
        old, outputs = self.graph, tuple(map(self.resolve, self.graph.outputs))
        return prune(Graph(tuple(self.nodes), old.inputs, outputs, self.constants, old.result))

    def _append(self, node: Node) -> None:
        self.nodes.append(node)
        for out in node.outputs:
            self.producers[out.id] = node
