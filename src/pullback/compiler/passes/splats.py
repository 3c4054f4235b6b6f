"""The pass that makes one splat of several that are added, as when a loop samples one image.

Each would write the whole of the image's gradient, and each sum would pass over it again. That is
worse than joining the points wherever those take less memory than the image.
"""

import collections
import functools
from collections.abc import Hashable
from math import prod

from pullback.compiler.passes.costs import bytes_of
from pullback.compiler.passes.lifetimes import readers_of
from pullback.compiler.passes.rewriting import Rewriter
from pullback.graph import Graph, Node, TensorIr
from pullback.ops.arithmetic import Add
from pullback.ops.movement import Cat
from pullback.ops.sampling import GridSampleBackward

_TILE_BYTES = 2048
"""A splat takes no less time for an image than if each channel had this size."""


def join_splats(graph: Graph) -> Graph:
    splats = {node.outputs[0]: node for node in graph.nodes if _is_sparse_splat(node)}
    if len(splats) < 2:
        return graph
    rewriter, readers = Rewriter(graph), readers_of(graph)
    terms: dict[TensorIr, list[TensorIr]] = {}
    for node in graph.nodes:
        out, groups = node.outputs[0], collections.defaultdict[Hashable, list[TensorIr]](list)
        if _is_plain_sum(node):
            terms[out] = [y for x in node.inputs for y in terms.get(x, [x])]
            if len(readers[out]) == 1 and _is_plain_sum(readers[out][0]):
                rewriter.keep(node)  # A larger sum takes its terms.
                continue
            for at, x in enumerate(terms.pop(out)):
                groups[_kind(splats[x]) if x in splats and len(readers[x]) == 1 else at].append(x)
        if any(len(group) > 1 for group in groups.values()):
            parts = [_joined(rewriter, group, splats) for group in groups.values()]
            rewriter.replace(
                node, functools.reduce(functools.partial(rewriter.apply, Add()), parts)
            )
        else:
            rewriter.keep(node)
    return rewriter.finish()


def _is_sparse_splat(node: Node) -> bool:
    op = node.op
    if not isinstance(op, GridSampleBackward) or op.grid_grad or len(node.inputs) > 3:
        return False
    dout, image, grid = node.inputs
    written = max(bytes_of(image), prod(image.shape[:2]) * _TILE_BYTES)
    return op.coordinates != "displacement" and bytes_of(dout) + bytes_of(grid) <= written


def _is_plain_sum(node: Node | None) -> bool:
    if node is None or not isinstance(node.op, Add):
        return False
    return len({(x.shape, x.dtype) for x in (*node.inputs, *node.outputs)}) == 1


def _kind(splat: Node) -> Hashable:
    """What splats must share, for their points to be joined along the first of their axes."""
    grid = splat.inputs[2]
    return splat.op, grid.dtype, grid.shape[0], grid.shape[2:]


def _joined(rewriter: Rewriter, group: list[TensorIr], splats: dict[TensorIr, Node]) -> TensorIr:
    if len(group) == 1:
        return rewriter.resolve(group[0])
    douts, images, grids = zip(*(rewriter.resolved(splats[x]).inputs for x in group), strict=True)
    dout, grid = rewriter.apply(Cat(2), *douts), rewriter.apply(Cat(1), *grids)
    return rewriter.apply(splats[group[0]].op, dout, images[0], grid)
