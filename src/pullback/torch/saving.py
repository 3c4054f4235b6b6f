"""Which values a forward pass stores for its backward pass. The rest are computed again.

What the tape saves would be a poor choice: every step of a fused formula would have to be written
out. So this is a minimum cut, between the values that are dear to compute and those that the
backward pass reads, through the ops that fuse. Inputs cost nothing, since they exist anyway.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from pullback.compiler.passes.costs import bytes_of
from pullback.compiler.passes.lifetimes import prune, schedule
from pullback.compiler.passes.weighing import unstored_samples
from pullback.graph import Graph, Leaf, Node, TensorIr
from pullback.ops.arithmetic import Scale
from pullback.ops.creation import Full, Ramp, Random
from pullback.ops.elementwise import Elementwise
from pullback.ops.movement import Detach, Expand, Flip, Permute, Reshape, Slice, Split
from pullback.ops.normalization import Norm
from pullback.ops.reduction import Reduction
from pullback.ops.sampling import GridSample
from pullback.planning.operand import is_reread

_VIEWS = Detach, Expand, Flip, Permute, Reshape, Slice, Split
_CHEAP = (*_VIEWS, Leaf, Full, Ramp, Random, Elementwise, Scale)
_MANY_BYTES = 256 << 20
_SHARE_OF_TAPE = 0.92
_MOST_DROPPED = 16


def choose_saved(forward: Graph, backward: Sequence[Node]) -> list[TensorIr]:
    """Values of `forward`, from which and from its inputs all that `backward` reads can follow."""
    import networkx  # PyTorch requires it. It takes long to import.

    joint = Graph((*forward.nodes, *backward), (), forward.outputs)
    makers = {out: node for node in joint.nodes for out in node.outputs}
    early = {out for node in forward.nodes for out in node.outputs}
    read = [x for node in backward for x in node.inputs if x in early]
    whole, unstored = _needed_whole(backward, makers), unstored_samples(joint)
    stored = _needed_whole(forward.nodes, makers) | {_viewed(x, makers) for x in forward.outputs}
    # The caller may write to a result, as PyTorch allows unless a gradient reads it.
    writable = set(forward.outputs) - set(read)
    network = networkx.DiGraph()  # An edge with no capacity is never cut.
    network.add_nodes_from(("source", "sink"))
    network.add_edges_from(((x.id, "kept"), "sink") for x in read)
    for node in _varying_nodes(forward, read):
        is_cheap = _is_cheap(node) or node.outputs[0] in unstored
        for x in node.outputs:
            made, kept = (x.id, "made"), (x.id, "kept")
            if is_cheap and x not in whole:
                network.add_edges_from(((y.id, "kept"), made) for y in node.inputs)
                # Saving costs a read, and also a write unless the value is in memory anyway.
                cost = {} if x in writable else {"capacity": bytes_of(x) * (2 - (x in stored))}
                network.add_edge(made, kept, **cost)
            else:
                network.add_edge("source", made)
                network.add_edge(made, kept, capacity=bytes_of(x))
    _, (before, _) = networkx.minimum_cut(network, "source", "sink")
    saved = [x for x in makers if (x.id, "made") in before and (x.id, "kept") not in before]
    taped = sum(map(bytes_of, {_viewed(x, makers) for x in read} - set(forward.inputs)))
    return _thinned(saved, taped, forward, makers) if taped >= _MANY_BYTES else saved


def _thinned(
    saved: list[TensorIr], taped: int, forward: Graph, makers: dict[TensorIr, Node]
) -> list[TensorIr]:
    """Less a few large values that follow from others, if it has nearly the tape's bytes.

    Eager mode saves those, but makes each gradient only when some of them have gone. The earliest
    values go, since the backward pass has freed the most by the time that it needs them.
    """
    kept, sources = dict.fromkeys(saved), {*forward.inputs, *forward.outputs}
    excess = sum(map(bytes_of, saved)) - _SHARE_OF_TAPE * taped
    for x in saved:
        if excess > 0 and x not in sources and bytes_of(x) * _MOST_DROPPED >= excess:
            found, pending = set[TensorIr](), [makers[x]]
            while pending and isinstance(pending[-1].op, (*_CHEAP, Norm)):
                inputs = set(pending.pop().inputs) - found
                found |= inputs
                pending += [makers[y] for y in inputs if y not in kept]
            if not pending and found.isdisjoint(set(saved) - kept.keys()):
                del kept[x]
                sources, excess = sources | found, excess - bytes_of(x)
    return [*kept]


def largest_stored(forward: Graph) -> int:
    """The bytes of its largest value that no fusion does without. A gradient has as many."""
    made = (x for node in forward.nodes if not isinstance(node.op, _CHEAP) for x in node.outputs)
    return max(map(bytes_of, made), default=0)


def put_off(backward: Graph, forward: Graph) -> Graph:
    """With each value of `forward` computed again only when it is first needed."""
    again = {out for node in forward.nodes for out in node.outputs}
    makers = {out: node for node in backward.nodes for out in node.outputs}
    order = sorted(makers, key=again.__contains__)
    return dataclasses.replace(backward, nodes=schedule(order, makers))


def first_equals(graph: Graph, values: Sequence[TensorIr]) -> dict[TensorIr, TensorIr]:
    """For each, the first of them that is computed alike. A weight in a loop is cast many times."""
    first: dict[TensorIr, TensorIr] = {}
    known: dict[object, tuple[TensorIr, ...]] = {}
    for node in graph.nodes:
        key = node if isinstance(node.op, Leaf) else (node.op, *map(first.get, node.inputs))
        first.update(zip(node.outputs, known.setdefault(key, node.outputs), strict=True))
    chosen: dict[TensorIr, TensorIr] = {}
    return {x: chosen.setdefault(first[x], x) for x in values}


def _is_cheap(node: Node) -> bool:
    """Samples of a small image are taken again about as quickly as they would be loaded."""
    if isinstance(node.op, GridSample) and node.op.mode == "linear":
        return is_reread(node.inputs[0].shape, node.outputs[0].shape)
    return isinstance(node.op, _CHEAP)


def _varying_nodes(forward: Graph, read: Sequence[TensorIr]) -> Iterator[Node]:
    """Those that lead to what is read, less the leaves and the cheap work on constants."""
    varying = set(forward.inputs)
    for node in prune(Graph(forward.nodes, (), tuple(read))).nodes:
        if not (isinstance(node.op, _CHEAP) and varying.isdisjoint(node.inputs)):
            varying.update(node.outputs)
            yield node


def _needed_whole(nodes: Sequence[Node], makers: dict[TensorIr, Node]) -> set[TensorIr]:
    """The values that must be in memory for these nodes, since their readers do not fuse."""
    readers = (node for node in nodes if not isinstance(node.op, (*_CHEAP, Reduction)))
    return {_viewed(x, makers) for node in readers for x in node.inputs}


def _viewed(x: TensorIr, makers: dict[TensorIr, Node]) -> TensorIr:
    while isinstance(makers[x].op, _VIEWS):
        x = makers[x].inputs[0]
    return x
