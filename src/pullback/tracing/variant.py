"""One trace of a jitted function: its graph, and how a call runs it."""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from pullback.autodiff import mutation
from pullback.autodiff.mode import mode
from pullback.backends import Array, Device, Layout, get_device
from pullback.compiler.passes.constants import FOLDED_BYTES
from pullback.compiler.passes.costs import bytes_of
from pullback.compiler.passes.lifetimes import prune_to_checks
from pullback.compiler.passes.pipeline import optimise
from pullback.compiler.runner import Executable
from pullback.errors import AutodiffError
from pullback.graph import Graph
from pullback.tensors import host
from pullback.tensors.core import Tensor, wrap
from pullback.tracing.decomposition import decompose
from pullback.tracing.derivatives import Pullback
from pullback.tracing.guards import Guards, Place
from pullback.tracing.profiling import Profiler
from pullback.tracing.results import Results
from pullback.tracing.script import Log, Numbers
from pullback.tracing.signature import Arguments
from pullback.tracing.sources import Sources
from pullback.tracing.stand_ins import Tracer
from pullback.tracing.writes import Writes

_LAYOUTS_KEPT = 16
_is_shared = operator.attrgetter("block.is_shared")
_next_number = itertools.count().__next__


class _Optimised(NamedTuple):
    graph: Graph
    device: Device
    sources: list[int]
    """Those that are the graph's first inputs."""
    numbers: list[Numbers]
    """Its other inputs."""


def _optimise(tracer: Tracer, arrays: Sequence[Array], constants: dict[int, Array]) -> _Optimised:
    """The optimised graph that gives `arrays`, with only the inputs that it reads."""
    vectors = tracer.define_numbers()
    outputs = tuple(map(tracer.value, arrays))
    nodes = prune_to_checks(Graph(tuple(tracer.nodes), (), outputs)).nodes
    used = {out for node in nodes for out in node.outputs}
    device = _one_device(tracer.devices[key] for key in sorted(out.id for out in used))
    leaves = {at: tracer.value(source.array) for at, source in enumerate(tracer.sources)}
    leaves = {at: leaf for at, leaf in leaves.items() if leaf in used}
    # A large constant stays where it is on the device, as one more input.
    small = [at for at in leaves if at in constants and bytes_of(leaves[at]) <= FOLDED_BYTES]
    data = {leaves.pop(at).id: host.download(constants[at]).tobytes() for at in small}
    vectors = {vector: numbers for vector, numbers in vectors.items() if vector in used}
    graph = Graph(nodes, (*leaves.values(), *vectors), outputs, data, tuple(range(len(outputs))))
    graph = optimise(decompose(graph, device), device.target)
    return _Optimised(graph, device, list(leaves), list(vectors.values()))


def _one_device(used: Iterable[Device]) -> Device:
    first, *others = dict.fromkeys(used) or [get_device("cpu")]
    if others:
        raise AutodiffError(
            f"jit: a function runs on one device; this one uses {first} and {others[0]}"
        )
    return first


class Variant:
    """Its graph returns the function's tensors, what their tape saved, and what is written back."""

    def __init__(
        self,
        tracer: Tracer,
        arguments: Arguments,
        returned: Any,
        stores: Sequence[tuple[Place, Any]],
        guards: Guards,
        jit: Callable[..., Any],
    ) -> None:
        """`stores` are the buffers that take tensors, each with its own."""
        self.script, self.guards, self.held = tracer.script, guards, arguments.held
        self.number = _next_number()
        self.sources = Sources(tracer.sources, len(arguments.tensors))
        live = {at: x for at, x in enumerate(tracer.sources) if at not in self.sources.constants}
        written: list[Array] = []
        outputs: list[Tensor] = []
        self._writes = Writes(live, written, outputs)
        self.stored = {place.key: place.write for place, _ in stores if place.write}
        self._new_data = [at for at, source in live.items() if source.has_new_data]
        data = [_twin(live[at].stand_in) for at in self._new_data]
        stand_ins = {at: source.stand_in for at, source in live.items()}
        self._results = Results(
            (returned, tuple(x for _, x in stores), tuple(data)), stand_ins, outputs
        )
        aliases = tracer.has_written or self._results.views_a_source
        self.sources.insist_on(tracer.sources, self._writes.touched, aliases)
        edges = {at: source.edge for at, source in live.items() if source.edge}
        self._tracked, self.pullback = list(edges), Pullback(list(edges.values()), outputs, jit)
        arrays = [x._array for x in outputs] + self.pullback.saved
        self._returned = len(arrays)
        self._optimised = _optimise(tracer, arrays + written, self.sources.constants)
        self.graph = self._optimised.graph
        self._executable = functools.lru_cache(_LAYOUTS_KEPT)(
            functools.partial(_compile, self._optimised)
        )

    def clashes(self, tensors: Sequence[Tensor]) -> bool:
        return self._writes.clash(tensors)

    def run(self, tensors: Sequence[Tensor], log: Log) -> Any:
        """`tensors` are what `sources` found."""
        inputs = [tensors[at]._array for at in self._optimised.sources]
        inputs += [numbers.upload(log) for numbers in self._optimised.numbers]
        self._writes.prepare(tensors)
        watch = mode.executor.watch if isinstance(mode.executor, Profiler) else None
        arrays = self._executable(*[array.layout for array in inputs]).run(inputs, watch)
        if any(map(_is_shared, inputs)):  # A result may be one of them.
            arrays = [*map(mutation.unshared, arrays)]
        returned = arrays[: self._returned]
        if self.pullback:
            outputs = self.pullback.attach([tensors[at] for at in self._tracked], returned)
        else:
            outputs = list(map(wrap, returned))
        self._writes.apply(tensors, arrays[self._returned :], outputs)
        result, stored, data = self._results.build(tensors, outputs, log)
        for store, value in zip(self.stored.values(), stored, strict=True):
            store(value)
        for at, value in zip(self._new_data, data, strict=True):
            mutation.set_data(tensors[at], value)
        return result


def _twin(x: Tensor) -> Tensor:
    """The value and the link of a stand-in, without its identity."""
    twin = wrap(x._array)
    twin._link = x._link
    return twin


def _compile(optimised: _Optimised, *layouts: Layout) -> Executable:
    return Executable(optimised.graph, optimised.device, layouts)
