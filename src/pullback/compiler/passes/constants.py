"""The pass that computes, while compiling, the values whose inputs are all constants."""

import functools

import numpy as np

from pullback.backends import get_device
from pullback.compiler.lowering import compile_graph
from pullback.compiler.passes.costs import bytes_of
from pullback.compiler.passes.lifetimes import prune
from pullback.compiler.passes.rewriting import Rewriter
from pullback.compiler.runner import Executable
from pullback.dtypes import to_numpy
from pullback.graph import Graph, TensorIr
from pullback.ops.arithmetic import Scale
from pullback.ops.checks import Kept
from pullback.ops.creation import Full, Ramp
from pullback.ops.elementwise import Elementwise
from pullback.ops.movement import (
    Copy,
    Permute,
    Reshape,
    Slice,
)
from pullback.ops.reduction import Reduction

FOLDED_BYTES = 1 << 16
"""A larger result is computed on each run, which fusion often makes quicker than reading it."""


def fold_constants(graph: Graph) -> Graph:
    """Computes on the CPU, once, the small values that depend on no input."""
    if not (wanted := _foldable(graph)):
        return graph
    data = dict(zip(wanted, _evaluate(graph, wanted), strict=True))
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        rewriter.keep(node)
        if not data.keys().isdisjoint(node.outputs):
            folded = (_constant(rewriter, x, data[x]) if x in data else x for x in node.outputs)
            rewriter.replace(node, *folded)
    return rewriter.finish()


def _foldable(graph: Graph) -> list[TensorIr]:
    """The values that take work to compute from constants, and that the rest of the graph reads."""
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
    return list(wanted)


def _evaluate(graph: Graph, values: list[TensorIr]) -> list[bytes]:
    rewriter = Rewriter(graph)
    packed = tuple(rewriter.apply(Copy(tuple(range(len(x.shape)))), x) for x in values)
    nodes = [node for node in graph.nodes if not isinstance(node.op, Kept)]
    return _run(prune(Graph((*nodes, *rewriter.nodes), (), packed, graph.constants)))


@functools.lru_cache(64)
def _run(graph: Graph) -> list[bytes]:
    """A step has the same constants, such as a blur's weights, at each size of its images."""
    cpu, found = get_device("cpu"), [np.empty(bytes_of(x), np.uint8) for x in graph.outputs]
    for array, data in zip(Executable(compile_graph(graph, cpu, [])).run([]), found, strict=True):
        cpu.read(array, data)
    return [data.tobytes() for data in found]


def _constant(rewriter: Rewriter, x: TensorIr, data: bytes) -> TensorIr:
    """One number becomes a `Full`, which fusion turns into an argument of its kernel."""
    if len(data) > x.dtype.itemsize:
        return rewriter.constant(x, data)
    value = np.frombuffer(data, to_numpy(x.dtype))[0]
    number = float(value) if x.dtype.is_floating_point else value.item()
    return rewriter.apply(Full(x.shape, number, x.dtype))
