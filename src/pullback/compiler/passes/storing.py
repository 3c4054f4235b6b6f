"""Which elementwise values are stored, and which each of their readers computes again."""

from __future__ import annotations

import collections
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from pullback.compiler.passes import costs
from pullback.compiler.passes.costs import bytes_of, size_of
from pullback.compiler.passes.lifetimes import ends_of, readers_of
from pullback.compiler.passes.routes import (
    Route,
    is_mappable,
    is_splatted,
    is_view,
    prologue_positions,
)
from pullback.graph import Graph, Node, TensorIr
from pullback.lang import Target
from pullback.ops.arithmetic import Scale
from pullback.ops.elementwise import Elementwise
from pullback.ops.movement import Expand, Unslice
from pullback.ops.sampling import GridSample, Sampling
from pullback.ops.stencil import Filter

_MOST_VIEWS = 8
_MOST_READS = 8
"""Places at which one value may be computed."""
_PROLOGUE_STEPS, _PROLOGUE_TENSORS = 12, 4
_LITERAL_WORK = 4
"""Instructions that a constant may take, and still be computed by each of its readers."""
_SPARE_WORK = 12
"""Instructions that are worth running again to save loading a value."""
_MOST_WORK, _MOST_LOADS = 200, 8
"""A value that takes more is assumed to be stored, when the effort of its readers is estimated."""

Choices = dict[tuple[TensorIr, int | None], set[TensorIr]]
"""The values that each kernel computes in place of loading them.

A map goes by its first output and None, and a prologue by its op's and the input's position.
"""


@dataclass(eq=False)
class _Kernel:
    """A kernel as it grows."""

    node: Node
    position: int | None
    """Of the input that it computes, if it is a prologue."""
    inlined: set[TensorIr]
    loads: set[tuple[TensorIr, Route]] = field(default_factory=set)
    steps: int = 1

    @property
    def is_prologue(self) -> bool:
        return self.position is not None

    def lacks(self, values: Iterable[TensorIr], like: TensorIr) -> int:
        """The bytes that it would move for these, to compute a value such as `like`."""
        held = {x for x, _ in self.loads} | set(self.node.inputs if self.is_prologue else ())
        return sum(min(bytes_of(x), 2 * bytes_of(like)) for x in values if x not in held)


_Reads = dict[_Kernel, set[Route]]


class _Effort(NamedTuple):
    """What computing a value again would take, if all before it that may be inlined is."""

    loads: frozenset[TensorIr]
    work: int


def choose(graph: Graph, target: Target) -> Choices:
    return _Chooser(graph, target).choices


class _Chooser:
    """Walks from the last node to the first, so it knows every reader of a value in time."""

    def __init__(self, graph: Graph, target: Target) -> None:
        self.choices: Choices = {}
        self._target, self._efforts = target, _estimate(graph)
        self._readers: dict[TensorIr, _Reads] = collections.defaultdict(dict)
        self._stored = ends_of(graph)
        self._filtered = {node.outputs[0] for node in graph.nodes if isinstance(node.op, Filter)}
        readers = readers_of(graph)
        samples = (node.outputs[0] for node in graph.nodes if isinstance(node.op, GridSample))
        self._sampled = {x for x in samples if len(readers[x]) == 1}
        for node in reversed(graph.nodes):
            self._decide(node)

    def _decide(self, node: Node) -> None:
        reads: _Reads = {}
        for out in node.outputs:
            for kernel, routes in self._readers.pop(out, {}).items():
                reads.setdefault(kernel, set()).update(routes)
        is_stored = not self._stored.isdisjoint(node.outputs)
        takers = self._takers(node, reads, is_stored)
        if len(takers) < len(reads) and not is_stored:
            is_stored, takers = True, self._takers(node, reads, True)
        for kernel in takers:
            kernel.inlined.update(node.outputs)
            kernel.loads = {load for load in kernel.loads if load[0] not in node.outputs}
            kernel.steps += len(reads[kernel]) * self._takes_a_step(node)
            for route in reads[kernel]:
                self._read_inputs(kernel, node, route)
        if is_stored:
            self._store(node)

    def _store(self, node: Node) -> None:
        def start(position: int | None) -> _Kernel:
            inlined = self.choices[node.outputs[0], position] = set()
            return _Kernel(node, position, inlined)

        if is_mappable(node):
            self._read_inputs(start(None), node, Route())
            return
        streamed = prologue_positions(node)
        for at, x in enumerate(node.inputs):
            if at in streamed:
                self._read(start(at), x, Route())
            else:
                self._stored.add(x)

    def _read_inputs(self, kernel: _Kernel, node: Node, route: Route) -> None:
        for x in node.inputs:
            self._read(kernel, x, route.into(node, x))

    def _read(self, kernel: _Kernel, x: TensorIr, route: Route) -> None:
        self._readers[x].setdefault(kernel, set()).add(route)
        if not self._is_literal(x):
            kernel.loads.add((x, route))

    def _is_literal(self, x: TensorIr) -> bool:
        """Whether it is so cheap a constant that it is always inlined."""
        effort = self._efforts.get(x)
        return effort is not None and not effort.loads and effort.work <= _LITERAL_WORK

    def _takes_a_step(self, node: Node) -> bool:
        return not (is_view(node) or self._is_literal(node.outputs[0]))

    def _takers(self, node: Node, reads: _Reads, is_stored: bool) -> list[_Kernel]:
        """The readers that should compute the node themselves."""
        out = node.outputs[0]
        if self._is_literal(out):
            return list(reads)
        if is_view(node):
            return [k for k in reads if all(len(route.views) < _MOST_VIEWS for route in reads[k])]
        if not is_mappable(node):
            return []
        loads, work = self._efforts[out]
        able = [kernel for kernel in reads if self._can_compute(kernel, node, reads[kernel])]
        if is_stored:  # Loading it is then a waste only for those that have its inputs anyway.
            is_cheap = work <= _SPARE_WORK and any(size_of(x) == size_of(out) for x in loads)
            return [k for k in able if is_cheap and k.lacks(loads, out) < bytes_of(out) // 8]
        places = sum(map(len, reads.values()))
        if places > _MOST_READS:
            return []
        if places > 1 and not self._sampled.isdisjoint(node.inputs):
            able = [kernel for kernel in able if not kernel.is_prologue]  # It can be an epilogue.
        if places == 1 or all(isinstance(kernel.node.op, Sampling) for kernel in reads):
            return able
        more_bytes = sum(sorted(kernel.lacks(loads, out) for kernel in reads)[:-1])
        more_work = (places - 1) * work * size_of(out) * costs.BYTES_PER_INSTRUCTION
        return able if more_bytes + more_work <= (len(reads) + 1) * bytes_of(out) else []

    def _can_compute(self, kernel: _Kernel, node: Node, routes: set[Route]) -> bool:
        if isinstance(node.op, Unslice) and (kernel.is_prologue or routes != {Route()}):
            return False
        loads, work = self._efforts[node.outputs[0]]
        if isinstance(kernel.node.op, Sampling) and not self._filtered.isdisjoint(loads):
            return False  # A stencil will compute it, and need not store what it is made from.
        is_broadcast = any(isinstance(view, Expand) for route in routes for view in route.views)
        if is_broadcast and (work > 2 or len(loads) > 1):  # It would run many times an element.
            return False
        fresh = {(x, route.into(node, x)) for route in routes for x in node.inputs}
        kept = (load for load in kernel.loads if load[0] not in node.outputs)
        inputs = [x for x, _ in fresh.union(kept) if not self._is_literal(x)]
        steps = kernel.steps + len(routes)
        if not kernel.is_prologue:
            fits = costs.fits(self._target, inputs, len(kernel.node.outputs))
            return fits and steps <= costs.MOST_STEPS
        large = sum(8 * size_of(x) >= size_of(node.outputs[0]) for x in inputs if size_of(x) > 1)
        if is_splatted(kernel.node, kernel.position) and (large > 1 or _work(node) > _LITERAL_WORK):
            return False  # Each reading would cost more than a load of the stored value.
        is_small = steps <= _PROLOGUE_STEPS and large <= _PROLOGUE_TENSORS
        return is_small and costs.fits(self._target, inputs, 1)


def _estimate(graph: Graph) -> dict[TensorIr, _Effort]:
    """The effort of each value that a kernel could compute."""
    stored = ends_of(graph)
    for node in reversed(graph.nodes):
        if not (is_mappable(node) or (is_view(node) and node.outputs[0] not in stored)):
            streamed = prologue_positions(node)
            stored.update(x for at, x in enumerate(node.inputs) if at not in streamed)
    efforts: dict[TensorIr, _Effort] = {}
    inlinable: dict[TensorIr, _Effort] = {}
    for node in (node for node in graph.nodes if is_mappable(node) or is_view(node)):
        inputs = {inlinable.get(x) or _Effort(frozenset([x]), 0) for x in node.inputs}
        loads = frozenset[TensorIr]().union(*(x.loads for x in inputs))
        work = _work(node) + sum(x.work for x in inputs)
        for out in node.outputs:
            efforts[out] = _Effort(loads, work)
            is_unstored = out not in stored and len(loads) <= _MOST_LOADS
            if work <= _MOST_WORK and (not loads or is_unstored):
                inlinable[out] = efforts[out]
    return efforts


def _work(node: Node) -> int:
    if isinstance(node.op, Elementwise):
        return costs.instructions(node.op, node.op.compute_dtype(*node.inputs), len(node.inputs))
    return _LITERAL_WORK + 1 if isinstance(node.op, Unslice) else int(isinstance(node.op, Scale))
