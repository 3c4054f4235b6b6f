"""One trace of a jitted function: its graph, and how a call runs it."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Callable, Sequence
from typing import Any

from pullback.autodiff import mutation
from pullback.autodiff.mode import mode
from pullback.backends import Array
from pullback.graph import Graph
from pullback.tensors.core import Tensor, wrap
from pullback.tracing.compiled import Compiled
from pullback.tracing.derivatives import Pullback
from pullback.tracing.guards import Guards, Place
from pullback.tracing.profiling import Profiler
from pullback.tracing.results import Results
from pullback.tracing.script import Log
from pullback.tracing.signature import Arguments
from pullback.tracing.sources import Sources
from pullback.tracing.stand_ins import Tracer
from pullback.tracing.writes import Writes

_is_shared = operator.attrgetter("block.is_shared")
_next_number = itertools.count().__next__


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
        replaced = {self._returned + value: at for at, value in self._writes.assigned}
        self._compiled = Compiled(tracer, arrays + written, self.sources.constants, replaced)

    @property
    def graph(self) -> Graph:
        return self._compiled.graph

    def clashes(self, tensors: Sequence[Tensor]) -> bool:
        return self._writes.clash(tensors)

    def run(self, tensors: Sequence[Tensor], log: Log) -> Any:
        """`tensors` are what `sources` found."""
        inputs = [tensors[at]._array for at in self._compiled.sources]
        inputs += [numbers.upload(log) for numbers in self._compiled.numbers]
        executable = self._compiled.executable(*[array.layout for array in inputs])
        self._writes.prepare(tensors)
        watch = mode.executor.watch if isinstance(mode.executor, Profiler) else None
        arrays, finish = executable.start(inputs, watch)
        if any(map(_is_shared, inputs)):  # A result may be one of them.
            arrays = [*map(mutation.unshared, arrays)]
        returned = arrays[: self._returned]
        if self.pullback:
            outputs = self.pullback.attach([tensors[at] for at in self._tracked], returned)
        else:
            outputs = list(map(wrap, returned))
        self._writes.apply(tensors, arrays[self._returned :], outputs, finish)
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
