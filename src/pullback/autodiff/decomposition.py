"""The one pass that needs tensors, since composites are defined on them."""

from math import prod

from pullback.autodiff import dispatch
from pullback.autodiff.mode import executed_by
from pullback.autodiff.recorder import StagingRecorder
from pullback.backends import Array, Device
from pullback.compiler.lowering import has_planner
from pullback.compiler.passes.rewriting import Rewriter
from pullback.graph import Graph, Node, TensorIr
from pullback.ops.convolution import BiasBackward
from pullback.ops.normalization import Norm, NormGradient
from pullback.ops.rules import Composite

_LONG_ROW = 1 << 14


def decompose(graph: Graph, device: Device) -> Graph:
    """Replaces each composite by its parts, unless it has a kernel that is better."""
    rewriter = Rewriter(graph)
    recorder = StagingRecorder(rewriter.ids)
    pending = list(reversed(graph.nodes))
    aliases: dict[Node, list[TensorIr]] = {}
    while pending:
        node = pending.pop()
        if node in aliases:
            rewriter.replace(node, *map(rewriter.resolve, aliases.pop(node)))
        elif isinstance(node.op, Composite) and _is_better_in_parts(node):
            arrays: list[Array] = [recorder.placeholder(x, device) for x in node.inputs]
            with executed_by(recorder):
                aliases[node] = list(map(recorder.value, dispatch.run_decomposed(node.op, arrays)))
            pending += [node, *reversed(recorder.nodes)]
            recorder.nodes.clear()
        else:
            rewriter.keep(node)
    return rewriter.finish()


def _is_better_in_parts(node: Node) -> bool:
    op = node.op
    if isinstance(op, Norm | NormGradient):
        # Rows that span the batch or a large image seldom fit, and the parts fuse with activations.
        shape = node.inputs[0].shape
        return 0 in op.axes or prod(shape[axis] for axis in op.axes) > _LONG_ROW
    # A bias gradient has inputs that it does not read, and they would be kept alive.
    return not has_planner(type(op)) or isinstance(op, BiasBackward)
