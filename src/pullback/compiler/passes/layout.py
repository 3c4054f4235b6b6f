"""Choosing layouts. Ops follow their inputs' layout, so one copy at the start serves a chain."""

from pullback.compiler.passes.rewriting import Rewriter
from pullback.graph import Graph, Node, TensorIr
from pullback.ops.convolution import Convolution, ConvWeightBackward
from pullback.ops.movement import Arrange, Copy
from pullback.planning.operand import channels_last

_MANY_CHANNELS = 8


def choose_layouts(graph: Graph) -> Graph:
    """Asks for channels last around dense convolutions. A copy of what already is so is free."""
    if sum(map(is_dense_layer, graph.nodes)) < 2:
        return graph
    rewriter = Rewriter(graph)
    packed: dict[TensorIr, TensorIr] = {}

    def pack(x: TensorIr) -> TensorIr:
        if x.shape[1] > 1 and x not in packed:
            made = rewriter.producers[x.id]  # A `.contiguous()` would only have to be undone.
            source = made.inputs[0] if isinstance(made.op, Copy) else x
            packed[x] = rewriter.apply(Arrange(channels_last(len(x.shape))), source)
        return packed.get(x, x)

    for node in map(rewriter.resolved, graph.nodes):
        if not is_dense_layer(node):
            rewriter.keep(node)
            continue
        # The inputs that are images come first. A weight keeps its layout.
        activations = 2 if isinstance(node.op, ConvWeightBackward) else 1
        inputs = (*map(pack, node.inputs[:activations]), *node.inputs[activations:])
        rewriter.keep(Node(node.op, inputs, node.outputs))
        if activations == 1 and inputs[0].shape[1] == 1:  # One channel has no layout to pass on.
            rewriter.replace(node, pack(node.outputs[0]))
    return rewriter.finish()


def is_dense_layer(node: Node) -> bool:
    if not isinstance(node.op, Convolution):
        return False
    weight = node.outputs[0] if isinstance(node.op, ConvWeightBackward) else node.inputs[1]
    return max(weight.shape[0] // node.op.groups, weight.shape[1]) >= _MANY_CHANNELS
