"""The last pass of fusion: like maps at the two ends of a graph share their launches."""

import collections
import dataclasses
from collections.abc import Hashable, Sequence

from pullback.compiler.passes.costs import size_of
from pullback.compiler.passes.lifetimes import schedule
from pullback.compiler.passes.routes import VIEWS
from pullback.graph import Graph, Leaf, Node, TensorIr
from pullback.ops.fusion import Map, Maps

_MOST_EARLY_ELEMENTS = 1 << 21
"""A larger result would gain little by sharing a launch, and hold its memory for longer."""

Depths = dict[TensorIr, int]
"""How many maps part a value from one end. Maps of one depth cannot need each other."""


def batch_maps(graph: Graph) -> Graph:
    """Gathers like maps that read only the graph's inputs, and those that feed only its outputs.

    The first kind, such as casts of weights, runs where its first member stood. The second, such
    as an optimiser's updates, runs at the end.
    """
    early, late = _from_inputs(graph.nodes), _from_outputs(graph.nodes)
    groups: dict[Hashable, list[Node]] = collections.defaultdict(list)
    for node in graph.nodes:
        out = node.outputs[0]
        is_too_early = out in early and size_of(out) > _MOST_EARLY_ELEMENTS
        if (kind := _kind(node)) and (out in early or out in late) and not is_too_early:
            groups[kind, early.get(out) or -late[out]].append(node)
    batches = [_batch(nodes) for nodes in groups.values() if len(nodes) > 1]
    batched = {out: batch for batch in batches for out in batch.outputs}
    waiting = set(batched) - set(early)
    for node in graph.nodes:
        if not waiting.isdisjoint(node.inputs):
            waiting.update(node.outputs)
    order = sorted((node.outputs[0] for node in graph.nodes), key=waiting.__contains__)
    producers = {out: node for node in graph.nodes for out in node.outputs} | batched
    return dataclasses.replace(graph, nodes=schedule(order, producers))


def _kind(node: Node) -> Hashable:
    """What maps must share to be one kernel. None for any that one index cannot serve."""
    op = node.op
    if not isinstance(op, Map) or op.windows:
        return None
    if any(x.shape != op.shape and size_of(x) > 1 for x in node.inputs):
        return None
    inputs = ((x.dtype, size_of(x) == 1) for x in node.inputs)
    return op.formula, op.dtypes, *inputs, *(constant.dtype for constant in op.constants)


def _batch(nodes: Sequence[Node]) -> Node:
    op = Maps(tuple(node.op for node in nodes if isinstance(node.op, Map)))
    inputs = tuple(x for node in nodes for x in node.inputs)
    return Node(op, inputs, tuple(out for node in nodes for out in node.outputs))


def _from_inputs(nodes: Sequence[Node]) -> Depths:
    """For the values that only maps and views part from the inputs."""
    depths: Depths = {}
    for node in nodes:
        if isinstance(node.op, (Leaf, Map, *VIEWS)) and all(x in depths for x in node.inputs):
            depth = max((depths[x] for x in node.inputs), default=0) + isinstance(node.op, Map)
            depths.update(dict.fromkeys(node.outputs, depth))
    return depths


def _from_outputs(nodes: Sequence[Node]) -> Depths:
    """For the values that only maps and views read, however indirectly."""
    depths: Depths = {}
    readers: Depths = collections.defaultdict(int)
    blocked: set[TensorIr] = set()
    for node in reversed(nodes):
        if isinstance(node.op, (Map, *VIEWS)) and blocked.isdisjoint(node.outputs):
            depth = max(readers[out] for out in node.outputs) + isinstance(node.op, Map)
            depths.update(dict.fromkeys(node.outputs, depth))
            readers.update({x: max(readers[x], depth) for x in node.inputs})
        else:
            blocked.update(node.inputs)
    return depths
