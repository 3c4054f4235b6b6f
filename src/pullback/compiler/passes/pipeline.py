"""The order of the passes."""

from pullback.compiler.passes.batching import batch_maps
from pullback.compiler.passes.channels import separate_channels
from pullback.compiler.passes.constants import fold_constants
from pullback.compiler.passes.filters import find_filters
from pullback.compiler.passes.inlining import inline_elementwise
from pullback.compiler.passes.layout import choose_layouts
from pullback.compiler.passes.merging import fuse_epilogues, merge_maps
from pullback.compiler.passes.picking import fuse_picks
from pullback.compiler.passes.samples import join_samples
from pullback.compiler.passes.simplifying import fold_padding, merge_common, simplify
from pullback.compiler.passes.splats import join_splats
from pullback.compiler.passes.stencils import fuse_stencils
from pullback.compiler.passes.weighing import fuse_weighted_sums
from pullback.graph import Graph
from pullback.lang import Target


def optimise(graph: Graph, target: Target) -> Graph:
    """A graph with the same inputs and outputs that runs quicker. Each pass drops dead code."""
    graph = fuse_picks(merge_common(simplify(fold_constants(graph))))
    graph = find_filters(separate_channels(join_splats(fuse_weighted_sums(graph)), target), target)
    graph = choose_layouts(fold_padding(graph))
    graph = merge_maps(fuse_stencils(inline_elementwise(graph, target), target), target)
    return batch_maps(fuse_epilogues(join_samples(graph, target)))
