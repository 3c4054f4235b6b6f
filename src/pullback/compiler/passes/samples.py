"""Moves samplers into the maps that combine them, so that a sum or product never stores its terms.

A backward pass that needs the terms takes them again, where that is about as quick as loading them.
"""

from __future__ import annotations

import collections
from collections.abc import Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pullback.compiler.passes import costs
from pullback.compiler.passes.costs import size_of
from pullback.compiler.passes.lifetimes import readers_of
from pullback.compiler.passes.rewriting import Rewriter
from pullback.compiler.passes.routes import is_view
from pullback.graph import Graph, Node, Op, TensorIr
from pullback.lang import Target
from pullback.ops.fusion import Map, Samples, WithEpilogue, WithPrologue
from pullback.ops.movement import Expand, Permute, Reshape, undoing
from pullback.ops.sampling import GridSample
from pullback.planning.operand import is_reread

_MOST_SAMPLES = 8
"""In one kernel, which holds the taps of all of them in registers."""
_MOST_TAKINGS = 3
"""Kernels that may take the same sample."""


class _Sample(NamedTuple):
    """The result of a sampler, seen through views that can be undone."""

    sampler: Node
    views: tuple[Node, ...] = ()

    @property
    def frame(self) -> tuple[object, ...]:
        """Samples with equal frames meet element for element."""
        out = self.sampler.outputs[0]
        return out.shape, out.dtype, *(view.op for view in self.views)


def join_samples(graph: Graph, target: Target) -> Graph:
    samples = _find_samples(graph)
    maps = {node.outputs[0] for node in graph.nodes if _can_take(node, samples, target)}
    if not maps:
        return graph
    takings: collections.Counter[TensorIr] = collections.Counter()
    stored, readers = set(), readers_of(graph)
    for x, sample in samples.items():
        for reader in readers[x]:
            if reader and reader.outputs[0] in maps:
                takings[sample.sampler.outputs[0]] += 1
            elif not (reader and reader.outputs[0] in samples):
                stored.add(sample.sampler.outputs[0])
    taken = {
        x: sample
        for x, sample in samples.items()
        if (out := sample.sampler.outputs[0]) not in stored
        and takings[out] <= (_MOST_TAKINGS if _is_cheap(sample.sampler) else 1)
    }
    rewriter = Rewriter(graph)
    for node in graph.nodes:
        if node.outputs[0] in maps and any(x in taken for x in node.inputs):
            rewriter.replace(node, *_join(rewriter, node, [taken.get(x) for x in node.inputs]))
        else:
            rewriter.keep(node)
    return rewriter.finish()


def _core(op: Op) -> Op:
    return op.core if isinstance(op, WithPrologue) else op


def _find_samples(graph: Graph) -> dict[TensorIr, _Sample]:
    samples: dict[TensorIr, _Sample] = {}
    for node in (node for node in graph.nodes if size_of(node.outputs[0]) > 1):
        if isinstance(op := node.op, Permute | Reshape) and (seen := samples.get(node.inputs[0])):
            samples[node.outputs[0]] = _Sample(seen.sampler, (*seen.views, node))
        elif isinstance(_core(op), GridSample):
            extra = len(op.map.placed) if isinstance(op, WithPrologue) else 1
            if len(node.inputs) == 1 + extra:  # It has no directions.
                samples[node.outputs[0]] = _Sample(node)
    return samples


def _is_cheap(sampler: Node) -> bool:
    """Whether it reads vectors of channels from an image that is small beside its samples."""
    return is_reread(sampler.inputs[0].shape, sampler.outputs[0].shape)


def _can_take(node: Node, samples: dict[TensorIr, _Sample], target: Target) -> bool:
    """Whether it is a map that combines several samples, and fits one kernel with them."""
    op, own = node.op, [samples[x] for x in node.inputs if x in samples]
    if not isinstance(op, Map) or op.windows or not 2 <= len(own) <= _MOST_SAMPLES:
        return False
    others = [x for x in node.inputs if x not in samples]
    # A reshape that merges axes would have to copy what is broadcast along them.
    can_undo = all(map(is_view, own[0].views)) or all(
        size_of(x) == 1 or x.shape == op.shape for x in others
    )
    is_aligned = all(x.shape == op.shape for x in node.inputs if x in samples)
    # A grid takes a buffer even if it is made of numbers alone, since it may have to be stored.
    sources = [x for sample in own for x in sample.sampler.inputs]
    grids = sum(all(size_of(x) == 1 for x in sample.sampler.inputs[1:]) for sample in own)
    fits = costs.fits(target, others + sources, len(node.outputs) + grids, target.max_buffers)
    return len({sample.frame for sample in own}) == 1 and is_aligned and can_undo and fits


def _join(rewriter: Rewriter, node: Node, samples: Sequence[_Sample | None]) -> list[TensorIr]:
    """The outputs of a map, computed in the samplers' own shape. Each input may be a sample."""
    assert isinstance(node.op, Map)
    own = [sample for sample in samples if sample]
    views, numbers = own[0].views, iter(range(len(own)))
    core, inputs = _one_sampler([rewriter.resolved(sample.sampler) for sample in own])
    for x in (x for x, sample in zip(node.inputs, samples, strict=True) if not sample):
        inputs.append(_undone(rewriter, rewriter.resolve(x), views))
    feeds = tuple(next(numbers) if sample else None for sample in samples)
    combine = replace(node.op, shape=own[0].sampler.outputs[0].shape)
    outputs = list(rewriter.add(WithEpilogue(core, combine, feeds, ()), *inputs))
    for view in views:
        outputs = [rewriter.apply(view.op, x) for x in outputs]
    return outputs


def _one_sampler(samplers: Sequence[Node]) -> tuple[Op, list[TensorIr]]:
    """An op that takes all their samples, inside the prologues of their grids; and its inputs."""
    cores = tuple(core for node in samplers if isinstance(core := _core(node.op), GridSample))
    op: Op = Samples(cores)
    own: list[TensorIr] = []
    sources: list[TensorIr] = []
    for node in samplers:
        image, *rest = node.inputs
        own.append(image)
        if isinstance(node.op, WithPrologue):
            op = WithPrologue(op, len(own), node.op.map)
            sources += rest
        else:
            own += rest
    return op, own + sources


def _undone(rewriter: Rewriter, x: TensorIr, views: Sequence[Node]) -> TensorIr:
    """What would broadcast to `x` if it were seen through `views`."""
    if size_of(x) == 1:
        return rewriter.apply(Reshape(()), x)
    if views:
        x = rewriter.apply(Expand(views[-1].outputs[0].shape), x)
    for view in reversed(views):
        back: Op = Reshape(view.inputs[0].shape)
        if isinstance(view.op, Permute):
            back = undoing(view.op.axes)
        x = rewriter.apply(back, x)
    return x
