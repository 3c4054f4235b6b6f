"""The order of the passes."""

from pullback.compiler.passes.batching import batch_maps
from pullback.compiler.passes.constants import fold_constants
from pullback.compiler.passes.inlining import inline_elementwise
from pullback.compiler.passes.layout import choose_layouts
from pullback.compiler.passes.merging import fuse_epilogues, merge_maps
from pullback.compiler.passes.simplifying import fold_padding, merge_common, simplify
from pullback.graph import Graph
from pullback.lang import Target


def optimise(graph: Graph, target: Target) -> Graph:
    """A graph with the same inputs and outputs that runs quicker. Each pass drops dead code."""
    graph = merge_common(simplify(fold_constants(graph)))
    graph = choose_layouts(fold_padding(graph))
    graph = merge_maps(inline_elementwise(graph, target), target)
    return batch_maps(fuse_epilogues(graph))
