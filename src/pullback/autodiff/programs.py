"""From recorded ops to compiled programs, by way of the store."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from pullback.autodiff import dispatch
from pullback.autodiff.decomposition import decompose
from pullback.autodiff.fusing import FusedCall
from pullback.autodiff.mode import executed_by, restores_mode
from pullback.autodiff.recorder import StagingRecorder
from pullback.backends import Array, Device, Layout
from pullback.compiler import store
from pullback.compiler.keys import graph_key, program_key
from pullback.compiler.lowering import compile_graph
from pullback.compiler.passes.lifetimes import prune
from pullback.compiler.passes.pipeline import optimise
from pullback.compiler.program import CompiledProgram
from pullback.graph import Graph, TensorId, TensorIr
from pullback.ops.rules import Composite
from pullback.tensors import host


class Traced:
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

    def program(self, layouts: Sequence[Layout]) -> CompiledProgram:
        device = self._device
        return store.fetch(
            program_key(self._key, device, layouts),
            device,
            lambda: compile_graph(self.optimised(), device, layouts, self._replaced),
        )


class _PartsRecorder(StagingRecorder):
    """An array that it has not seen is a constant that the composite has made, such as a window."""

    def __init__(self) -> None:
        super().__init__()
        self.constants: dict[TensorId, bytes] = {}

    def value(self, array: Array) -> TensorIr:
        if not self.owns(array):
            leaf = self.values[array] = super().value(self.leaf(array.layout, array.layout.device))
            self.constants[leaf.id] = host.download(array).tobytes()
        return super().value(array)


@restores_mode
def composite_program(op: Composite, layouts: Sequence[Layout]) -> CompiledProgram:
    """The parts of `op`, fused."""
    if not isinstance(op, FusedCall):  # A function checks its own arguments.
        op.output_types(*layouts)
    recorder, device = _PartsRecorder(), layouts[0].device
    arrays = [recorder.leaf(layout, device) for layout in layouts]
    with executed_by(recorder):
        results = dispatch.run_decomposed(op, arrays)
    inputs, outputs = (tuple(map(recorder.value, x)) for x in (arrays, results))
    graph = prune(Graph(tuple(recorder.nodes), inputs, outputs, recorder.constants))
    return Traced(graph, device, {}).program(layouts)
