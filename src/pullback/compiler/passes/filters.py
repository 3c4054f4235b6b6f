"""The pass that puts a `Filter` wherever a stencil's kernel beats those of the ops themselves.

That is where it saves passes over memory: along several axes, or beside like filters. One pass
alone is quicker as the convolution, pool or map that it was.
"""

import collections
import functools
import itertools
import operator
from collections.abc import Hashable, Mapping
from math import prod

import numpy as np
from msgspec.structs import replace

from pullback.compiler.passes.descriptions import Description, Piece, describe
from pullback.compiler.passes.layout import is_dense_layer
from pullback.compiler.passes.rewriting import Rewriter
from pullback.compiler.passes.shifts import moved_axes, scaling_of
from pullback.compiler.passes.simplifying import merge_common
from pullback.dtypes import to_numpy
from pullback.graph import Graph, TensorIr, Typed
from pullback.kernels.stencil.tiles import choose_room
from pullback.lang import Target
from pullback.ops.arithmetic import Add
from pullback.ops.creation import Full
from pullback.ops.movement import Cat, Reshape, Slice, Unslice, narrowing, resized
from pullback.ops.resampling import LONGEST_AXIS
from pullback.ops.stencil import MOST_FILTERS, Filter
from pullback.planning.operand import MANY_CHANNELS

_NARROW, _LOW, _SHORT_LINE, _MANY_PLANES = 24, 4, 256, 256
"""Many planes or lines that are smaller than this would leave most of each tile empty."""


def find_filters(graph: Graph, target: Target) -> Graph:
    described = {out: x for out, x in describe(graph).items() if suits_stencil(x.op, x.x, target)}
    paired, is_network = _paired(graph, described), any(map(is_dense_layer, graph.nodes))

    def gains(out: TensorIr) -> bool:
        is_chain = len(described[out].op.factors) > 1
        if out.shape[1] >= MANY_CHANNELS:  # They may be last in memory, as a network's are.
            return is_chain and out in paired and not is_network
        return is_chain or out in paired

    if not (chosen := set(filter(gains, described))):
        return graph
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        rewriter.keep(node)
        if node.outputs[0] in chosen and not scaling_of(node, rewriter.old_producers):
            rewriter.replace(node, _write(rewriter, described[node.outputs[0]]))
    return merge_common(rewriter.finish())


def suits_stencil(op: Filter, x: Typed, target: Target, count: int = 1) -> bool:
    """Whether a stencil's kernel could take so many such filters, and fill its tiles."""
    plane = op.shape[2:][-2:]
    is_small = plane[-1] < _NARROW or plane[0] < (_LOW if len(plane) > 1 else _SHORT_LINE)
    if not op.factors or (is_small and prod(op.shape) > _MANY_PLANES * prod(plane)):
        return False
    is_modest = max(*op.shape, *x.shape) <= LONGEST_AXIS
    return is_modest and choose_room(target, [op] * count, x.dtype) is not None


def _paired(graph: Graph, described: Mapping[TensorIr, Description]) -> set[TensorIr]:
    """Those beside which a like filter could run, since neither needs the other."""
    bits = {out: 1 << at for at, out in enumerate(described)}
    needs: dict[TensorIr, int] = {}
    for node in graph.nodes if len(bits) > 1 else ():
        below = functools.reduce(operator.or_, (needs[x] for x in node.inputs), 0)
        needs.update((out, below | bits.get(out, 0)) for out in node.outputs)
    kinds: dict[Hashable, list[TensorIr]] = collections.defaultdict(list)
    for out, found in described.items():
        kinds[found.op.kind(found.x)].append(out)
    pairs = (pair for alike in kinds.values() for pair in itertools.combinations(alike, 2))
    return {out for a, b in pairs if not needs[b] & bits[a] for out in (a, b)}


def _write(rewriter: Rewriter, found: Description) -> TensorIr:
    factors, tables, weights = [], [], iter(found.weights)
    for factor in found.op.factors:
        if factor.weights != "ones":
            table, first_row = _table(rewriter, next(weights), found.x)
            tables.append(table)
            factor = factor._replace(first_row=factor.first_row + first_row)
        factors.append(factor)
    x = rewriter.resolve(found.x) if found.piece is None else _piece(rewriter, found.x, found.piece)
    return rewriter.apply(replace(found.op, factors=tuple(factors)), x, *tables)


def _table(
    rewriter: Rewriter, weights: TensorIr | tuple[float, ...], like: TensorIr
) -> tuple[TensorIr, int]:
    """A table, and where in it these rows start. It is the whole tensor, which others may share."""
    if not isinstance(weights, TensorIr):
        data = np.array(weights, to_numpy(like.dtype)).tobytes()
        return rewriter.constant(TensorIr(like.id, (1, len(weights)), like.dtype), data), 0
    x, first_row = rewriter.resolve(weights), 0
    node = rewriter.producers[x.id]
    if isinstance(node.op, Slice) and set(node.op.steps) == {1} and moved_axes(node) == [0]:
        (x,), first_row = node.inputs, node.op.starts[0]
    shape = (x.shape[0], prod(x.shape[1:]))
    if isinstance(rewriter.op_of(x), Reshape):
        (x,) = rewriter.producers[x.id].inputs
    return rewriter.apply(Reshape(shape), x), first_row


def _piece(rewriter: Rewriter, x: TensorIr, piece: Piece) -> TensorIr:
    """A slice of `x`. Where that was put together, it is the part that went in there."""
    (axis, start, size), shape = piece, resized(x.shape, piece.axis, piece.size)
    parts = _parts(rewriter, x, axis)
    met = [(at, y) for at, y in parts if at < start + size and start < at + y.shape[axis]]
    if parts and not met:
        return rewriter.apply(Full(shape, 0.0, x.dtype))
    if [(at, y.shape, y.dtype) for at, y in met] == [(start, shape, x.dtype)]:
        return rewriter.resolve(met[0][1])
    return rewriter.apply(narrowing(x.shape, axis, start, size), rewriter.resolve(x))


def _parts(rewriter: Rewriter, x: TensorIr, axis: int) -> list[tuple[int, TensorIr]]:
    """If `x` is a sum of values that each fill a stretch of the axis, those and their starts."""
    parts: list[tuple[int, TensorIr]] = []
    pending = [x]
    while pending and len(parts) + len(pending) <= 2 * MOST_FILTERS:
        node = rewriter.old_producers[y := pending.pop()]
        op = node.op if (y.shape, y.dtype) == (x.shape, x.dtype) else None
        if op == Cat(axis):
            starts = itertools.accumulate((part.shape[axis] for part in node.inputs), initial=0)
            parts += zip(starts, node.inputs, strict=False)
        elif isinstance(op, Unslice) and set(op.steps) == {1} and moved_axes(node) == [axis]:
            parts.append((op.starts[axis], node.inputs[0]))
        elif isinstance(op, Add):
            pending += node.inputs
        else:
            return []
    return [] if pending else parts
