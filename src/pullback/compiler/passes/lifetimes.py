"""Which values a graph needs, and for how long."""

from collections.abc import Iterable

from pullback.graph import Graph, TensorId, TensorIr


def prune(graph: Graph, keep: Iterable[TensorIr] = ()) -> Graph:
    """Drops the nodes and constants that lead neither to an output nor to one of `keep`."""
    needed = {tensor.id for tensor in (*graph.inputs, *graph.outputs, *keep)}
    nodes = []
    for node in reversed(graph.nodes):
        if any(output.id in needed for output in node.outputs):
            nodes.append(node)
            needed.update(tensor.id for tensor in node.inputs)
    constants = {key: data for key, data in graph.constants.items() if key in needed}
    return Graph(tuple(reversed(nodes)), graph.inputs, graph.outputs, constants, graph.result)


def last_uses(graph: Graph) -> list[set[TensorId]]:
    """For each node, the values that nothing after it needs."""
    seen = {tensor.id for tensor in graph.outputs}
    dying = []
    for node in reversed(graph.nodes):
        dying.append({tensor.id for tensor in node.inputs + node.outputs} - seen)
        seen |= dying[-1]
    return dying[::-1]
