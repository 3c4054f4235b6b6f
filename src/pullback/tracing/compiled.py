"""From a finished trace to what runs it, by way of the store."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from pullback.autodiff.decomposition import decompose
from pullback.autodiff.mode import restores_mode
from pullback.backends import Array, Device, Layout, get_device
from pullback.compiler import store
from pullback.compiler.keys import graph_key, program_key
from pullback.compiler.lowering import compile_graph
from pullback.compiler.passes.constants import FOLDED_BYTES
from pullback.compiler.passes.costs import bytes_of
from pullback.compiler.passes.lifetimes import prune_to_checks
from pullback.compiler.passes.pipeline import optimise
from pullback.compiler.runner import Executable
from pullback.errors import AutodiffError
from pullback.graph import Graph
from pullback.tensors import host
from pullback.tracing.stand_ins import Tracer

_LAYOUTS_KEPT = 16


class Compiled:
    """The part of a trace that gives `arrays`, with only the inputs that it reads.

    `replaced` gives, for some of the arrays by number, the source whose tensor will take them.
    """

    def __init__(
        self,
        tracer: Tracer,
        arrays: Sequence[Array],
        constants: Mapping[int, Array],
        replaced: Mapping[int, int],
    ) -> None:
        vectors = tracer.define_numbers()
        outputs = tuple(map(tracer.value, arrays))
        nodes = prune_to_checks(Graph(tuple(tracer.nodes), (), outputs)).nodes
        used = {out.id for node in nodes for out in node.outputs}
        device = _one_device(tracer.devices[key] for key in sorted(used))
        leaves = {at: tracer.value(source.array) for at, source in enumerate(tracer.sources)}
        leaves = {at: leaf for at, leaf in leaves.items() if leaf.id in used}
        # A large constant stays where it is on the device, as one more input.
        small = [at for at in leaves if at in constants and bytes_of(leaves[at]) <= FOLDED_BYTES]
        data = {leaves.pop(at).id: host.download(constants[at]).tobytes() for at in small}
        vectors = {vector: numbers for vector, numbers in vectors.items() if vector.id in used}
        self.sources = list(leaves)
        """Those that are the graph's first inputs."""
        self.numbers = list(vectors.values())
        """Its other inputs."""
        inputs = (*leaves.values(), *vectors)
        graph = Graph(nodes, inputs, outputs, data, tuple(range(len(outputs))))
        numbers = {source: number for number, source in enumerate(leaves)}
        replaced = {out: numbers[source] for out, source in replaced.items() if source in numbers}
        self._traced = _Traced(graph, device, replaced)
        self.executable = functools.lru_cache(_LAYOUTS_KEPT)(self._traced.executable)
        """For inputs of the layouts that it is given."""

    @property
    def graph(self) -> Graph:
        return self._traced.optimised()


class _Traced:
    """A graph that is optimised only if the store lacks its program, or someone wants to see it."""

    def __init__(self, graph: Graph, device: Device, replaced: Mapping[int, int]) -> None:
        self._device, self._replaced, self._key = device, replaced, graph_key(graph, replaced)
        self._state = graph, False

    @restores_mode
    def optimised(self) -> Graph:
        graph, is_optimised = self._state
        if not is_optimised:
            graph = optimise(decompose(graph, self._device), self._device.target)
            self._state = graph, True
        return graph

    def executable(self, *layouts: Layout) -> Executable:
        device = self._device
        program = store.fetch(
            program_key(self._key, device, layouts),
            device,
            lambda: compile_graph(self.optimised(), device, layouts, self._replaced),
        )
        return Executable(program)


def _one_device(used: Iterable[Device]) -> Device:
    first, *others = dict.fromkeys(used) or [get_device("cpu")]
    if others:
        raise AutodiffError(
            f"jit: a function runs on one device; this one uses {first} and {others[0]}"
        )
    return first
