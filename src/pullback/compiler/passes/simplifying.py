"""Passes that remove work: ops that do nothing or repeat, and padding that a convolution can do."""

import itertools

from pullback.compiler.passes.costs import bytes_of
from pullback.compiler.passes.rewriting import Rewriter
from pullback.graph import Graph, Leaf, Node, Op, TensorIr
from pullback.ops.arithmetic import Mul, Scale
from pullback.ops.convolution import Conv, Convolution, ConvTranspose, ConvWeightBackward
from pullback.ops.creation import Full
from pullback.ops.logic import Cast
from pullback.ops.movement import (
    Barrier,
    Detach,
    Expand,
    Permute,
    Reshape,
    Slice,
    Split,
    Unslice,
    narrowing,
)
from pullback.ops.reduction import Max, Mean, Min, Sum
from pullback.ops.resampling import Pad
from pullback.ops.scans import Prod

_MOST_FOLDED_PADDING = 64

_KEEP_ONE = (Sum, Mean, Max, Min, Prod)
"""The reductions that leave a single element as it is, which a norm or a variance does not."""


def simplify(graph: Graph) -> Graph:
    """Drops ops that give their input back, joins reshapes, and turns splits into slices."""
    rewriter = Rewriter(graph)
    for old in graph.nodes:
        node = _as_one_reshape(rewriter, rewriter.resolved(old))
        if (same := _unchanged_input(rewriter, node)) is not None:
            rewriter.replace(node, same)
        elif isinstance(op := node.op, Split):
            (x,) = node.inputs
            spans = zip(itertools.accumulate((0, *op.sizes)), op.sizes, strict=False)
            parts = (rewriter.apply(narrowing(x.shape, op.axis, *span), x) for span in spans)
            rewriter.replace(node, *parts)
        elif unflattened := _unflattened_sum(rewriter, node):
            rewriter.replace(node, rewriter.apply(Reshape(node.outputs[0].shape), unflattened))
        else:
            rewriter.keep(node)
    return rewriter.finish()


def _as_one_reshape(rewriter: Rewriter, node: Node) -> Node:
    """A reduction over one element is a reshape, and so is a reshape of a reshape."""
    op, inputs, out = node.op, node.inputs, node.outputs[0]
    if isinstance(op, _KEEP_ONE) and op.count(inputs[0]) == 1 and out.dtype is inputs[0].dtype:
        op = Reshape(out.shape)
    if isinstance(op, Reshape) and isinstance(rewriter.op_of(inputs[0]), Reshape):
        inputs = rewriter.producers[inputs[0].id].inputs
    return Node(op, inputs, node.outputs)


def _unflattened_sum(rewriter: Rewriter, node: Node) -> TensorIr | None:
    """A sum or mean over last axes that a reshape has merged, taken before that, so it can fuse."""
    op = node.op
    if not (
        isinstance(op, Sum | Mean) and isinstance(rewriter.op_of(x := node.inputs[0]), Reshape)
    ):
        return None
    (whole,), last = rewriter.producers[x.id].inputs, len(x.shape) - 1
    if last not in op.axes or len(whole.shape) <= last + 1 or whole.shape[:last] != x.shape[:last]:
        return None
    return rewriter.apply(type(op)((*op.axes, *range(last + 1, len(whole.shape)))), whole)


def _unchanged_input(rewriter: Rewriter, node: Node) -> TensorIr | None:
    op, out = node.op, node.outputs[0]
    candidates: tuple[TensorIr, ...] = ()
    if (
        isinstance(op, Detach | Reshape | Expand | Slice | Unslice | Cast)
        or op == Scale(1.0)
        or op == Permute(tuple(range(len(out.shape))))
    ):
        candidates = node.inputs
    elif isinstance(op, Mul):
        pairs = (node.inputs, node.inputs[::-1])
        candidates = tuple(x for x, other in pairs if _is_one(rewriter, other))
    return next((x for x in candidates if (x.shape, x.dtype) == (out.shape, out.dtype)), None)


def _is_one(rewriter: Rewriter, x: TensorIr) -> bool:
    node = rewriter.producers[x.id]
    while isinstance(node.op, Expand | Reshape):
        node = rewriter.producers[node.inputs[0].id]
    return isinstance(node.op, Full) and node.op.value == 1


def merge_common(graph: Graph) -> Graph:
    """Computes each op once on the same inputs. A `Barrier` keeps what follows it apart.

    Equal constants become one too.
    """
    rewriter = Rewriter(graph)
    seen: dict[tuple[Op, tuple[TensorIr, ...], bytes | None], Node] = {}
    for node in map(rewriter.resolved, graph.nodes):
        data = graph.constants.get(node.outputs[0].id)
        is_unique = isinstance(node.op, Leaf | Barrier) and data is None
        first = node if is_unique else seen.setdefault((node.op, node.inputs, data), node)
        if first is node:
            rewriter.keep(node)
        else:
            rewriter.replace(node, *first.outputs)
    return rewriter.finish()


def fold_padding(graph: Graph) -> Graph:
    """Lets a convolution add the zeros of a padding before it, and its transpose crop them."""
    rewriter = Rewriter(graph)
    for node in map(rewriter.resolved, graph.nodes):
        op = node.op
        before = rewriter.producers[node.inputs[0].id] if node.inputs else node
        if isinstance(op, Conv | ConvWeightBackward) and (padded := _padded(op, before.op, 1)):
            node = Node(padded, (*before.inputs, *node.inputs[1:]), node.outputs)
        elif isinstance(before.op, ConvTranspose) and (padded := _padded(before.op, op, -1)):
            node = Node(padded, before.inputs, node.outputs) if bytes_of(node.outputs[0]) else node
        rewriter.keep(node)
    return rewriter.finish()


def _padded(op: Convolution, pad: Op, sign: int) -> Convolution | None:
    """`op` with more padding, if `pad` adds zeros on its spatial axes, or for -1 crops there."""
    if not (isinstance(pad, Pad) and pad.mode == "constant" and pad.value == 0):
        return None
    rank = len(op.stride)
    amounts = [(0, 0)] * rank
    amounts += [(sign * a, sign * b) for a, b in zip(pad.before, pad.after, strict=True)]
    is_modest = all(0 <= n <= _MOST_FOLDED_PADDING for pair in amounts for n in pair)
    if any(map(any, amounts[:-rank])) or not is_modest:
        return None
    pairs = zip(op.padding, amounts[-rank:], strict=True)
    return op.from_options(op.options | {"padding": [(a + c, b + d) for (a, b), (c, d) in pairs]})
