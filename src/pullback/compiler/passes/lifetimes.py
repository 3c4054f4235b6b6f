"""Which values a graph needs, and for how long."""

import collections
import dataclasses
import operator
from collections.abc import Iterable, Mapping

from pullback.graph import Graph, Node, TensorId, TensorIr
from pullback.ops.checks import Kept

_id = operator.attrgetter("id")


def prune(graph: Graph, keep: Iterable[TensorIr] = ()) -> Graph:
    """Drops the nodes and constants that lead to no output, `Kept` op or one of `keep`."""
    needed = {tensor.id for tensor in (*graph.inputs, *graph.outputs, *keep)}
    nodes = []
    for node in reversed(graph.nodes):
        if not needed.isdisjoint(map(_id, node.outputs)) or isinstance(node.op, Kept):
            nodes.append(node)
            needed.update(map(_id, node.inputs))
    constants = {key: data for key, data in graph.constants.items() if key in needed}
    return Graph(tuple(reversed(nodes)), graph.inputs, graph.outputs, constants, graph.result)


def prune_to_checks(graph: Graph) -> Graph:
    """`prune`, but a node that refuses some values leaves its check, unless it is made later."""
    needed, nodes, made = {tensor.id for tensor in graph.outputs}, [], set()
    for node in reversed(graph.nodes):
        check = node.op.check_of(*node.inputs)
        is_needed = any(output.id in needed for output in node.outputs)
        if not is_needed and check is not None and check not in made:
            op, inputs = check
            pairs = zip(node.outputs, op.output_types(*inputs), strict=True)
            node = Node(Kept(op), inputs, tuple(TensorIr(out.id, *kind) for out, kind in pairs))
        if is_needed or isinstance(node.op, Kept):
            needed.update(tensor.id for tensor in node.inputs)
            made.add(check)
        nodes.append(node)
    return prune(dataclasses.replace(graph, nodes=tuple(reversed(nodes))))


def ends_of(graph: Graph) -> set[TensorIr]:
    """The values that are made whether or not a node reads them."""
    kept = (x for node in graph.nodes if isinstance(node.op, Kept) for x in node.outputs)
    return {*graph.outputs, *kept}


def readers_of(graph: Graph) -> dict[TensorIr, list[Node | None]]:
    """For each value, the node of each use of it. None stands for the graph's caller."""
    readers: dict[TensorIr, list[Node | None]] = collections.defaultdict(list)
    for node in (*graph.nodes, None):
        for x in node.inputs if node else graph.outputs:
            readers[x].append(node)
    return readers


def schedule(order: Iterable[TensorIr], producers: Mapping[TensorIr, Node]) -> tuple[Node, ...]:
    """The nodes that make these values, in turn, each after whatever it needs."""
    nodes: list[Node] = []
    done: set[TensorIr] = set()
    pending = list(order)[::-1]
    while pending:
        node = producers[pending[-1]]
        if pending[-1] in done:
            pending.pop()
        elif missing := [x for x in node.inputs if x not in done]:
            pending += missing[::-1]
        else:
            nodes.append(node)
            done.update(node.outputs)
    return tuple(nodes)


def last_uses(graph: Graph) -> list[set[TensorId]]:
    """For each node, the values that nothing after it needs."""
    seen = {tensor.id for tensor in graph.outputs}
    dying = []
    for node in reversed(graph.nodes):
        dying.append({tensor.id for tensor in node.inputs + node.outputs} - seen)
        seen |= dying[-1]
    return dying[::-1]
