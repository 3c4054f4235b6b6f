"""Which values a forward pass stores for its backward pass. The rest are computed again.

What the tape saves would be a poor choice: every step of a fused formula would have to be written
out. So this is a minimum cut, between the values that are dear to compute and those that the
backward pass reads, through the ops that fuse. Inputs cost nothing, since they exist anyway.
"""

from collections.abc import Sequence

from pullback.compiler.passes.costs import bytes_of
from pullback.compiler.passes.lifetimes import prune
from pullback.compiler.passes.weighing import unstored_samples
from pullback.graph import Graph, Leaf, Node, TensorIr
from pullback.ops.arithmetic import Scale
from pullback.ops.creation import Full, Ramp, Random
from pullback.ops.elementwise import Elementwise
from pullback.ops.movement import Detach, Expand, Flip, Permute, Reshape, Slice, Split
from pullback.ops.reduction import Reduction
from pullback.ops.sampling import GridSample
from pullback.planning.operand import is_reread

_VIEWS = Detach, Expand, Flip, Permute, Reshape, Slice, Split
_CHEAP = (*_VIEWS, Leaf, Full, Ramp, Random, Elementwise, Scale)


def choose_saved(forward: Graph, backward: Sequence[Node]) -> list[TensorIr]:
    """Values of `forward`, from which and from its inputs all that `backward` reads can follow."""
    import networkx  # PyTorch requires it. It takes long to import.

    makers = {out: node for node in forward.nodes for out in node.outputs}
    read = [x for node in backward for x in node.inputs if x in makers]
    whole = _needed_whole(backward, makers, (*_CHEAP, Reduction))
    stored = _needed_whole(forward.nodes, makers, (*_CHEAP, Reduction))
    stored.update(_viewed(x, makers) for x in forward.outputs)
    # The caller may write to a result, as PyTorch allows unless a gradient reads it.
    writable = set(forward.outputs) - set(read)
    network = networkx.DiGraph()  # An edge with no capacity is never cut.
    network.add_nodes_from(("source", "sink"))
    varying = set(forward.inputs)
    unstored = unstored_samples(Graph((*forward.nodes, *backward), (), forward.outputs))
    for node in prune(Graph(forward.nodes, (), tuple(read))).nodes:
        is_cheap = isinstance(node.op, _CHEAP) or node.outputs[0] in unstored or _is_reread(node)
        if not is_cheap or not varying.isdisjoint(node.inputs):
            varying.update(node.outputs)
        for x in varying.intersection(node.outputs) if not isinstance(node.op, Leaf) else ():
            if not is_cheap or x in whole:
                network.add_edge("source", (x.id, "made"))
            else:
                network.add_edges_from(((y.id, "kept"), (x.id, "made")) for y in node.inputs)
            cost = bytes_of(x) * (1 if x in stored or not is_cheap else 2)
            can_save = x not in writable or x in whole or not is_cheap
            network.add_edge(
                (x.id, "made"), (x.id, "kept"), **{"capacity": cost} if can_save else {}
            )
    network.add_edges_from(((x.id, "kept"), "sink") for x in read)
    _, (before, _) = networkx.minimum_cut(network, "source", "sink")
    return [x for x in makers if (x.id, "made") in before and (x.id, "kept") not in before]


def _is_reread(node: Node) -> bool:
    """Whether it is a sampler that can take its samples again about as quickly as load them."""
    is_plain = isinstance(node.op, GridSample) and node.op.mode == "linear"
    return is_plain and is_reread(node.inputs[0].shape, node.outputs[0].shape)


def _needed_whole(
    nodes: Sequence[Node], makers: dict[TensorIr, Node], fusing: tuple[type, ...]
) -> set[TensorIr]:
    """The values that must be in memory for these nodes, since their readers do not fuse."""
    readers = (node for node in nodes if not isinstance(node.op, fusing))
    return {_viewed(x, makers) for node in readers for x in node.inputs if x in makers}


def _viewed(x: TensorIr, makers: dict[TensorIr, Node]) -> TensorIr:
    while isinstance(makers[x].op, _VIEWS):
        x = makers[x].inputs[0]
    return x
