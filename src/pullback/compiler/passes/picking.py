"""The pass that finds cross entropy, so that log-probabilities are never stored."""

from pullback.compiler.passes.lifetimes import readers_of
from pullback.compiler.passes.rewriting import Rewriter
from pullback.dtypes import widened
from pullback.graph import Graph, Node, TensorIr
from pullback.ops.creation import Full
from pullback.ops.gathering import Gather, ScatterAdd
from pullback.ops.logic import Cast
from pullback.ops.movement import Expand, resized
from pullback.ops.softmax import PickLogShare, PickLogShareGradient, Softmax, SoftmaxGradient


def fuse_picks(graph: Graph) -> Graph:
    """Rewrites each log-softmax of which only one element in a row is read or has a gradient."""
    softmaxes = [node for node in graph.nodes if _is_log_softmax(node)]
    if not softmaxes:
        return graph
    rewriter, readers = Rewriter(graph), readers_of(graph)
    picks: dict[Node, Node] = {}
    for node in softmaxes:
        found = {x: _as_pick(rewriter, node, x) for x in readers[node.outputs[0]]}
        if None not in found.values():
            picks |= {old: new for old, new in found.items() if old and new}
    for node in graph.nodes:
        if node in picks:
            pick = rewriter.resolved(picks[node])
            rewriter.replace(node, rewriter.apply(pick.op, *pick.inputs))
        elif isinstance(node.op, Cast) and (made := _gradient_behind(rewriter, node)):
            op = made.op.from_options(made.op.options | {"dtype": node.op.dtype})
            rewriter.replace(node, rewriter.apply(op, *made.inputs))
        else:
            rewriter.keep(node)
    return rewriter.finish()


def _is_log_softmax(node: Node) -> bool:
    op, shape = node.op, node.outputs[0].shape
    is_plain = isinstance(op, Softmax) and op.log and not op.safe and len(op.axes) == 1
    return is_plain and 0 not in shape and 1 < shape[op.options["axes"][0]] < 2**31


def _as_pick(rewriter: Rewriter, softmax: Node, reader: Node | None) -> Node | None:
    """What `reader` gives, from the softmax's input."""
    if reader is None or reader.inputs[0] != softmax.outputs[0]:
        return None
    (axis,), x = softmax.op.options["axes"], _before_widening(rewriter, softmax.inputs[0])
    dtype = reader.outputs[0].dtype
    if dtype is not widened(dtype):  # Rounding to a half type would be skipped.
        return None
    if isinstance(op := reader.op, Gather) and op.caller and _picks_one(reader, axis):
        return Node(PickLogShare(axis, op.caller), (x, reader.inputs[1]), ())
    if op != SoftmaxGradient((axis,), log=True):
        return None
    scatter = rewriter.old_producers[reader.inputs[1]]
    if not (isinstance(op := scatter.op, ScatterAdd) and op.caller and _picks_one(scatter, axis)):
        return None
    gradient = Node(PickLogShareGradient(axis, op.caller, dtype), (x, *scatter.inputs[1:]), ())
    return gradient if _is_zero(rewriter, scatter.inputs[0]) else None


def _picks_one(node: Node, axis: int) -> bool:
    x, index = node.inputs[:2]
    return node.op.options["axis"] == axis and index.shape == resized(x.shape, axis, 1)


def _is_zero(rewriter: Rewriter, x: TensorIr) -> bool:
    node = rewriter.old_producers[x]
    if isinstance(node.op, Expand):
        return _is_zero(rewriter, node.inputs[0])
    return isinstance(node.op, Full) and node.op.value == 0


def _before_widening(rewriter: Rewriter, x: TensorIr) -> TensorIr:
    node = rewriter.old_producers[x]
    is_cast = isinstance(node.op, Cast) and node.inputs[0].dtype.is_floating_point
    return node.inputs[0] if is_cast and widened(node.inputs[0].dtype) is x.dtype else x


def _gradient_behind(rewriter: Rewriter, cast: Node) -> Node | None:
    """The gradient that `cast` takes back to the half type of the logits."""
    node = rewriter.producers[rewriter.resolve(cast.inputs[0]).id]
    is_gradient = isinstance(node.op, PickLogShareGradient)
    return node if is_gradient and node.inputs[0].dtype is cast.outputs[0].dtype else None
