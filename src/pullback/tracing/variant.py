"""One trace of a jitted function: its graph, and how a call runs it."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from pullback.autodiff.mode import mode
from pullback.autodiff.trees import map_leaves
from pullback.backends import Array, Device, Layout, get_device
from pullback.compiler.passes.constants import FOLDED_BYTES
from pullback.compiler.passes.costs import bytes_of
from pullback.compiler.passes.lifetimes import prune
from pullback.compiler.passes.pipeline import optimise
from pullback.compiler.runner import Executable
from pullback.dtypes import DType
from pullback.errors import AutodiffError, DTypeError
from pullback.graph import Graph
from pullback.tensors import host
from pullback.tensors.core import Tensor, wrap
from pullback.tracing.decomposition import decompose
from pullback.tracing.derivatives import Pullback
from pullback.tracing.profiling import Profiler
from pullback.tracing.script import Log, Numbers
from pullback.tracing.sources import Sources, Writes
from pullback.tracing.stand_ins import Tracer

_LAYOUTS_KEPT = 16
_PLAIN_RESULTS = (bool, int, float, complex, str, bytes, DType)


class _Output:
    """Where a tensor stood in the function's result."""

    def __init__(self, number: int) -> None:
        self.number = number


def number_outputs(tracer: Tracer, returned: object) -> tuple[Any, list[Tensor]]:
    """The shape of a result, and its tensors."""
    tensors: list[Tensor] = []

    def number(x: object) -> object:
        if isinstance(x, Tensor):
            tensors.append(tracer.stand_in(x))
            return _Output(len(tensors) - 1)
        if not isinstance(x, _PLAIN_RESULTS):
            raise DTypeError(
                "jit: the function must return tensors and plain values, in tuples, lists or "
                f"dicts if several; got {type(x).__name__}"
            )
        return x

    return map_leaves(number, returned), tensors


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
    nodes = prune(Graph(tuple(tracer.nodes), (), outputs)).nodes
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
        argument_count: int,
        result: Any,
        outputs: Sequence[Tensor],
        jit: Callable[..., Any],
    ) -> None:
        self.script, self._result = tracer.script, result
        self.sources = Sources(tracer.sources, argument_count)
        live = {at: x for at, x in enumerate(tracer.sources) if at not in self.sources.constants}
        written: list[Array] = []
        self._writes = Writes(live, written)
        edges = {at: source.edge for at, source in live.items() if source.edge}
        self._tracked, self.pullback = list(edges), Pullback(list(edges.values()), outputs, jit)
        returned = [x._array for x in outputs] + self.pullback.saved
        self._returned = len(returned)
        self._optimised = _optimise(tracer, returned + written, self.sources.constants)
        self.graph = self._optimised.graph
        self._executable = functools.lru_cache(_LAYOUTS_KEPT)(
            functools.partial(_compile, self._optimised)
        )

    def run(self, tensors: Sequence[Tensor], log: Log) -> Any:
        """`tensors` are what `sources` found."""
        inputs = [tensors[at]._array for at in self._optimised.sources]
        inputs += [numbers.upload(log) for numbers in self._optimised.numbers]
        self._writes.prepare(tensors)
        watch = mode.executor.watch if isinstance(mode.executor, Profiler) else None
        arrays = self._executable(*[array.layout for array in inputs]).run(inputs, watch)
        returned = arrays[: self._returned]
        if self.pullback:
            outputs = self.pullback.attach([tensors[at] for at in self._tracked], returned)
        else:
            outputs = list(map(wrap, returned))
        self._writes.apply(tensors, arrays[self._returned :])
        return map_leaves(lambda x: outputs[x.number] if type(x) is _Output else x, self._result)


def _compile(optimised: _Optimised, *layouts: Layout) -> Executable:
    return Executable(optimised.graph, optimised.device, layouts)
