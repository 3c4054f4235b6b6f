"""A whole graph as one plan: kernels compiled, memory laid out and launches recorded."""

import contextlib
import functools
import os
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from pullback.backends import Array, Binding, Command, Device, Layout
from pullback.backends.interrupts import delays_interrupts, raise_if_interrupted
from pullback.compiler.memory import Lifetime, plan_arena, plan_buffers
from pullback.dtypes import uint8
from pullback.graph import Graph, Leaf, TensorId
from pullback.kernels.operand import Operand
from pullback.kernels.plan import Watch, layout_of, locate
from pullback.kernels.planning import PlanBuilder, PlannedLaunch

_HOST_BYTES = 1 << 20
"""A result of this size lends its memory to temporary values until it is written."""


class Executable:
    """Runs a graph on arrays of fixed layouts.

    Each run takes its results and its scratch memory from the device's pool, so it overwrites no
    earlier result, and holds no memory in between.
    """

    def __init__(self, graph: Graph, device: Device, layouts: Sequence[Layout]) -> None:
        self._device = device
        constants = _upload_constants(graph, device)
        self._constants = list(constants.values())
        p = PlanBuilder(device)
        given = [*zip((x.id for x in graph.inputs), layouts, strict=True)]
        given += [(key, array.layout) for key, array in constants.items()]
        results = _plan_nodes(p, graph, {key: p.argument(layout) for key, layout in given})
        self.launches = p.launches
        compile_in_parallel(device, self.launches)

        places, sizes, self.scratch_bytes = _place_slots(p, results)
        self._allocators = [_byte_source(device, size) for size in sizes]
        self._results = [
            (places[x.slot].slot, layout_of(device, x), x.offset * x.dtype.itemsize)
            for x in results
        ]
        self._commands = [
            Command(x.kernel, x.groups, x.values.numbers, locate(x, places.__getitem__))
            for x in self.launches
        ]
        self._replay = device.record(self._commands) if self._commands else lambda arrays: None

    def run(self, inputs: list[Array], watch: Watch | None = None) -> list[Array]:
        arrays = inputs + self._constants + [allocate() for allocate in self._allocators]
        if watch is None:
            self._replay(arrays)
        else:
            bound = [self._device.bind(*command) for command in self._commands]
            for planned, launch in zip(self.launches, bound, strict=True):
                watch(self._device, planned, functools.partial(launch, arrays, 0))
        return [arrays[at].view(layout, offset) for at, layout, offset in self._results]


def _upload_constants(graph: Graph, device: Device) -> dict[TensorId, Array]:
    arrays = {}
    for out in (node.outputs[0] for node in graph.nodes):
        if (data := graph.constants.get(out.id)) is not None:
            arrays[out.id] = device.empty(out.shape, out.dtype)
            if data:
                device.write(arrays[out.id], np.frombuffer(data, np.uint8))
    return arrays


def _plan_nodes(p: PlanBuilder, graph: Graph, values: dict[TensorId, Operand]) -> list[Operand]:
    for node in graph.nodes:
        if not isinstance(node.op, Leaf):
            planned = p.outputs(node.op, *(values[x.id] for x in node.inputs))
            values.update(zip((out.id for out in node.outputs), planned, strict=True))
    return [values[out.id] for out in graph.outputs]


@delays_interrupts
def compile_in_parallel(device: Device, launches: Iterable[PlannedLaunch]) -> None:
    """This thread builds the kernels, which takes the GIL, while others compile them."""
    try:
        from concurrent.futures import ThreadPoolExecutor
    except RuntimeError:  # The main thread has ended. Binding compiles in any case.
        return
    pool, started = ThreadPoolExecutor(min(os.cpu_count() or 1, 16)), {}
    try:
        for launch in launches:
            raise_if_interrupted()
            if (kernel := launch.kernel) not in started:
                with contextlib.suppress(RuntimeError):  # As above.
                    started[kernel] = pool.submit(device.prepare, kernel)
        for future in started.values():
            raise_if_interrupted()
            future.result()
    finally:
        pool.shutdown(cancel_futures=True)  # After Ctrl-C, it waits only for those under way.


def _place_slots(
    p: PlanBuilder, results: Sequence[Operand]
) -> tuple[dict[int, Binding], list[int], int]:
    """Where each slot lies, the sizes of a run's allocations, and how much of them is scratch.

    A run's arrays are those that it is given, then one for each result, and then the scratch.
    """
    spans = slot_lifetimes(p)
    kept = dict.fromkeys(x.slot for x in results if x.slot >= p.given)
    temporary = {slot: x for slot, x in spans.items() if slot >= p.given and slot not in kept}
    hosts: list[int] = []
    if p.target.has_addresses:
        hosts = [slot for slot in kept if slot in spans and spans[slot].nbytes >= _HOST_BYTES]
        shared = plan_arena(list(temporary.values()), [spans[slot] for slot in hosts])
    else:
        shared = plan_buffers(list(temporary.values()))
    apart = sorted(kept.keys() - hosts)
    places = {slot: Binding(at, 0) for at, slot in enumerate([*range(p.given), *apart, *hosts])}
    for slot, (number, offset) in zip(temporary, shared.places, strict=True):
        places[slot] = Binding(p.given + len(apart) + number, offset)
    sizes = [*(p.slots[slot].nbytes for slot in apart), *shared.sizes]
    return places, sizes, sum(shared.sizes[len(hosts) :])


def slot_lifetimes(p: PlanBuilder) -> dict[int, Lifetime]:
    spans: dict[int, Lifetime] = {}
    for at, launch in enumerate(p.launches):
        for x in launch.values.operands:
            first = spans[x.slot].first if x.slot in spans else at
            spans[x.slot] = Lifetime(p.slots[x.slot].nbytes, first, at)
    return spans


def _byte_source(device: Device, nbytes: int) -> Callable[[], Array]:
    return device.memory.source(Layout.of(device, uint8, (nbytes,), (1,), True), nbytes)
