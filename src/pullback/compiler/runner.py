"""Running programs, of one op or of a whole graph.

Each run takes its results and its scratch from the device's pool, so it overwrites no earlier
result, and holds no memory in between. Each result is a new `Array`, even one that views an input.

A graph is replayed: on a CPU by a native loop, which returns to Python every few thousand tasks for
Ctrl-C; on CUDA by one graph launch, after updating the nodes whose addresses moved; and on WebGPU
by one submit, with cached bind groups.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import numpy as np

from pullback.backends import Array, Command, Device, Launch, Layout
from pullback.compiler.lowering import compile_in_parallel, new_builder, plan_graph
from pullback.compiler.program import Program, place
from pullback.dtypes import Number
from pullback.graph import Graph, Op, TensorId
from pullback.ops.arithmetic import Scale
from pullback.ops.creation import Full
from pullback.planning.builder import PlannedLaunch

Runner = Callable[[list[Array]], list[Array]]
Watch = Callable[[Device, PlannedLaunch, Callable[[], None]], None]
"""Is given each launch to run, so that it can time it."""

# Ops whose option is the one typed scalar of their one launch, and is often new: a learning
# rate, say, or a random key. All values of it share the work of planning.
_LAUNCH_OPTIONS: dict[type[Op], str] = {Full: "value", Scale: "factor"}


def bind(program: Program) -> list[Launch]:
    """Compiles each launch."""
    return [_bind(program.device, command) for command in program.commands]


def _bind(device: Device, command: Command) -> Launch:
    launch = device.bind(*command)
    return device.flag.given_to(launch) if command.kernel.can_fault else launch


def runner(program: Program, launches: Sequence[Launch] | None = None) -> Runner:
    """The function that runs `program`, through `launches` if they are given."""
    launches = bind(program) if launches is None else launches
    allocators = [program.device.memory.source(*allocation) for allocation in program.allocations]
    results = program.results
    if len(launches) == len(allocators) == len(results) == 1 and results[0].layout is None:
        # Most ops are like this, and for a small one the loops below cost more than its kernel.
        (launch,), (allocate,) = launches, allocators

        def run_one(inputs: list[Array]) -> list[Array]:
            result = allocate()
            launch([*inputs, result], 0)
            return [result]

        return run_one

    def run(inputs: list[Array]) -> list[Array]:
        arrays = inputs + [allocate() for allocate in allocators]
        for launch in launches:
            launch(arrays, 0)
        return [
            arrays[at] if layout is None else arrays[at].view(layout, offset_bytes)
            for at, layout, offset_bytes in results
        ]

    return run


def watched_runner(program: Program, watch: Watch) -> Runner:
    """Its runner, with each launch handed to `watch`."""

    def hand_over(planned: PlannedLaunch, launch: Launch, *arguments: Any) -> None:
        watch(program.device, planned, functools.partial(launch, *arguments))

    pairs = zip(program.launches, bind(program), strict=True)
    return runner(program, [functools.partial(hand_over, *pair) for pair in pairs])


def op_program(device: Device, op: Op, layouts: Sequence[Layout]) -> Program:
    p = new_builder(device)
    return place(p, p.outputs(op, *map(p.argument, layouts)))


_general_program = functools.lru_cache(1024)(op_program)


def op_runner(device: Device, op: Op, layouts: tuple[Layout, ...]) -> Runner:
    """A function that runs `op` on arrays of these layouts."""
    if (option := _LAUNCH_OPTIONS.get(type(op))) is None:
        return runner(op_program(device, op, layouts))
    op.infer(*layouts)
    general = _general_program(device, msgspec.structs.replace(op, **{option: 0}), layouts)
    return runner(general, _with_number(general, getattr(op, option)))


def _with_number(program: Program, number: Number) -> list[Launch]:
    """Its launches, with `number` for each typed scalar."""
    launches = []
    for planned, (kernel, groups, given, bindings) in zip(
        program.launches, program.commands, strict=True
    ):
        numbers = list(given)
        for position in planned.values.typed:
            numbers[position] = number
        launches.append(_bind(program.device, Command(kernel, groups, numbers, bindings)))
    return launches


class Executable:
    """Runs a graph on arrays of fixed layouts, as one replay."""

    def __init__(self, graph: Graph, device: Device, layouts: Sequence[Layout]) -> None:
        constants = _upload_constants(graph, device)
        self._constants = list(constants.values())
        p = new_builder(device)
        given = [*zip((x.id for x in graph.inputs), layouts, strict=True)]
        given += [(key, array.layout) for key, array in constants.items()]
        results = plan_graph(p, graph, {key: p.argument(layout) for key, layout in given})
        compile_in_parallel(device, p.launches)
        self.program = place(p, results)
        commands = self.program.commands
        replay = device.record(commands) if commands else lambda arrays: None

        def launch(arrays: Sequence[Array], stream: int) -> None:
            replay(arrays)

        can_fault = self.program.can_fault
        self._run = runner(self.program, [device.flag.given_to(launch) if can_fault else launch])

    def run(self, inputs: list[Array], watch: Watch | None = None) -> list[Array]:
        run = self._run if watch is None else watched_runner(self.program, watch)
        return run(inputs + self._constants)


def _upload_constants(graph: Graph, device: Device) -> dict[TensorId, Array]:
    arrays = {}
    for out in (node.outputs[0] for node in graph.nodes):
        if (data := graph.constants.get(out.id)) is not None:
            arrays[out.id] = device.empty(out.shape, out.dtype)
            if data:
                device.write(arrays[out.id], np.frombuffer(data, np.uint8))
    return arrays
