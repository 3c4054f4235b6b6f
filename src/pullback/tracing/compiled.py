"""From a finished trace to what runs it."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Mapping, Sequence

from pullback.autodiff.programs import Traced
from pullback.backends import Array, Device, get_device
from pullback.compiler.passes.constants import FOLDED_BYTES
from pullback.compiler.passes.costs import bytes_of
from pullback.compiler.passes.lifetimes import prune_to_checks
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
        self._traced = traced = Traced(graph, device, replaced)
        self.executable = functools.lru_cache(_LAYOUTS_KEPT)(
            lambda *layouts: Executable(traced.program(layouts))
        )
        """For inputs of the layouts that it is given."""

    @property
    def graph(self) -> Graph:
        return self._traced.optimised()


def _one_device(used: Iterable[Device]) -> Device:
    first, *others = dict.fromkeys(used) or [get_device("cpu")]
    if others:
        raise AutodiffError(
            f"jit: a function runs on one device; this one uses {first} and {others[0]}"
        )
    return first
