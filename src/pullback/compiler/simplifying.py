"""Passes that remove work: ops that do nothing, that repeat, or whose inputs are constants."""

import itertools

import numpy as np

from pullback.backends import get_device
from pullback.compiler.costs import bytes_of
from pullback.compiler.executable import Executable
from pullback.compiler.lifetimes import prune
from pullback.compiler.rewriting import Rewriter
from pullback.dtypes import to_numpy
from pullback.graph import Graph, Leaf, Node, Op, TensorIr
from pullback.ops.arithmetic import Mul, Scale
from pullback.ops.convolution import Conv, Convolution, ConvTranspose, ConvWeightBackward
from pullback.ops.creation import Full, Ramp
from pullback.ops.elementwise import Elementwise
from pullback.ops.logic import Cast
from pullback.ops.movement import (
    Barrier,
    Copy,
    Detach,
    Expand,
    Permute,
    Reshape,
    Slice,
    Split,
    Unslice,
    narrowing,
)
from pullback.ops.reduction import Reduction
from pullback.ops.resampling import Pad

FOLDED_BYTES = 1 << 16
"""A larger result is computed on each run, which fusion often makes quicker than reading it."""


def simplify(graph: Graph) -> Graph:
    """Drops ops that give their input back, joins reshapes, and turns splits into slices."""
    rewriter = Rewriter(graph)
    for node in map(rewriter.resolved, graph.nodes):
        op, out = node.op, node.outputs[0]
        if (
            isinstance(op, Reduction)
            and op.count(node.inputs[0]) == 1
            and out.dtype is node.inputs[0].dtype
        ):
            node = Node(op := Reshape(out.shape), node.inputs, node.outputs)
        if isinstance(op, Reshape) and isinstance(rewriter.op_of(node.inputs[0]), Reshape):
            node = Node(op, rewriter.producers[node.inputs[0].id].inputs, node.outputs)
        if (same := _unchanged_input(rewriter, node)) is not None:
            rewriter.replace(node, same)
        elif isinstance(op, Split):
            (x,), spans = (
                node.inputs,
                zip(itertools.accumulate((0, *op.sizes)), op.sizes, strict=False),
            )
            parts = (rewriter.apply(narrowing(x.shape, op.axis, *span), x) for span in spans)
            rewriter.replace(node, *parts)
        else:
            rewriter.keep(node)
    return rewriter.finish()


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
    """Computes each op once on the same inputs. A `Barrier` keeps what follows it apart."""
    rewriter = Rewriter(graph)
    seen: dict[tuple[Op, tuple[TensorIr, ...]], Node] = {}
    for node in map(rewriter.resolved, graph.nodes):
        first = (
            node
            if isinstance(node.op, Leaf | Barrier)
            else seen.setdefault((node.op, node.inputs), node)
        )
        if first is node:
            rewriter.keep(node)
        else:
            rewriter.replace(node, *first.outputs)
    return rewriter.finish()


def fold_constants(graph: Graph) -> Graph:
    """Computes on the CPU, once, the small values that depend on no input."""
    known = {x for node in graph.nodes for x in node.outputs if x.id in graph.constants}
    computed: set[TensorIr] = set()
    wanted: dict[TensorIr, None] = {}
    for node in graph.nodes:
        is_small = all(0 < bytes_of(out) <= FOLDED_BYTES for out in node.outputs)
        is_view = isinstance(node.op, Reshape | Permute | Slice | Full)
        is_work = isinstance(node.op, Elementwise | Scale | Reduction | Ramp)
        if is_small and (is_view or is_work) and known.issuperset(node.inputs):
            known.update(node.outputs)
            if is_work or not computed.isdisjoint(node.inputs):
                computed.update(node.outputs)
        else:
            wanted.update(dict.fromkeys(x for x in node.inputs if x in computed))
    wanted.update(dict.fromkeys(x for x in graph.outputs if x in computed))
    if not wanted:
        return graph
    data = dict(zip(wanted, _evaluate(graph, list(wanted)), strict=True))
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        rewriter.keep(node)
        if not data.keys().isdisjoint(node.outputs):
            rewriter.replace(
                node, *(_constant(rewriter, x, data[x]) if x in data else x for x in node.outputs)
            )
    return rewriter.finish()


def _evaluate(graph: Graph, values: list[TensorIr]) -> list[bytes]:
    rewriter = Rewriter(graph)
    packed = tuple(rewriter.apply(Copy(tuple(range(len(x.shape)))), x) for x in values)
    part = prune(Graph((*graph.nodes, *rewriter.nodes), (), packed, graph.constants))
    cpu, found = get_device("cpu"), [np.empty(bytes_of(x), np.uint8) for x in values]
    for array, data in zip(Executable(part, cpu, []).run([]), found, strict=True):
        cpu.read(array, data)
    return [data.tobytes() for data in found]


def _constant(rewriter: Rewriter, x: TensorIr, data: bytes) -> TensorIr:
    """One number becomes a `Full`, which fusion turns into an argument of its kernel."""
    if len(data) > x.dtype.itemsize:
        return rewriter.constant(x, data)
    value = np.frombuffer(data, to_numpy(x.dtype))[0]
    return rewriter.apply(
        Full(x.shape, float(value) if x.dtype.is_floating_point else value.item(), x.dtype)
    )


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
    amounts = [(0, 0)] * rank + [
        (sign * a, sign * b) for a, b in zip(pad.before, pad.after, strict=True)
    ]
    if any(map(any, amounts[:-rank])) or not all(0 <= n <= 64 for pair in amounts for n in pair):
        return None
    pairs = zip(op.padding, amounts[-rank:], strict=True)
    return op.from_options(op.options | {"padding": [(a + c, b + d) for (a, b), (c, d) in pairs]})
