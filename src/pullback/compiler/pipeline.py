"""The order of the passes."""

from pullback.graph import Graph
from pullback.lang import Target


def optimise(graph: Graph, target: Target) -> Graph:
    return graph
