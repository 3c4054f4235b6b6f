"""Running programs, of one op or of a whole graph.

Each run takes its results and its scratch from the device's pool, so it overwrites no earlier
result, and holds no memory in between. Each result is a new `Array`, even one that views an input.

A graph is replayed: on a CPU by a native loop, which returns to Python every few thousand tasks for
Ctrl-C; on CUDA by one graph launch, after updating the nodes whose addresses moved; and on WebGPU
by one submit, with cached bind groups.
"""

import functools
from collections.abc import Callable, Sequence

import msgspec
import numpy as np

from pullback.backends import Array, Call, Command, Device, Launch, Layout
from pullback.compiler.lowering import new_builder
from pullback.compiler.program import CompiledProgram, Constant, Program, place
from pullback.dtypes import Number
from pullback.graph import Op
from pullback.ops.arithmetic import Scale
from pullback.ops.creation import Full

Runner = Callable[[list[Array]], list[Array]]
Watch = Callable[[Device, str, int, Callable[[], None]], None]
"""Is given each launch to run, after its kernel's name and its bytes, so that it can time it."""

# Ops whose option is the one typed scalar of their one launch, and is often new: a learning
# rate, say, or a random key. All values of it share the work of planning.
_LAUNCH_OPTIONS: dict[type[Op], str] = {Full: "value", Scale: "factor"}


def bind(program: Program) -> list[Launch]:
    """Compiles each launch."""
    return [_bind(program.device, command) for command in program.commands]


def _bind(device: Device, command: Command) -> Launch:
    launch = device.bind(command)
    return device.flag.given_to(launch) if command.kernel.can_fault else launch


def runner(program: Program, launches: Sequence[Launch] | None = None) -> Runner:
    """The function that runs `program`, through `launches` if they are given."""
    return _runner(program, bind(program) if launches is None else launches)


def _runner(program: Program | CompiledProgram, launches: Sequence[Launch]) -> Runner:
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


def watched_runner(program: CompiledProgram, watch: Watch) -> Runner:
    """Its runner, with each launch handed to `watch`."""
    device = program.device

    def watched(call: Call, nbytes: int) -> Launch:
        launch = device.launcher(call)
        launch = device.flag.given_to(launch) if call.code.can_fault else launch
        return lambda *given: watch(
            device, call.code.name, nbytes, functools.partial(launch, *given)
        )

    return _runner(program, list(map(watched, program.calls, program.given_bytes)))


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
    """Runs a compiled program as one replay."""

    def __init__(self, program: CompiledProgram) -> None:
        self.program, device = program, program.device
        self._constants = list(map(_upload, program.constants))
        replay = device.record(program.calls) if program.calls else lambda arrays: None

        def launch(arrays: Sequence[Array], stream: int) -> None:
            replay(arrays)

        whole = device.flag.given_to(launch) if program.can_fault else launch
        self._run = _runner(program, [whole])

    def run(self, inputs: list[Array], watch: Watch | None = None) -> list[Array]:
        run = self._run if watch is None else watched_runner(self.program, watch)
        return run(inputs + self._constants)


def _upload(constant: Constant) -> Array:
    layout, data = constant
    array = layout.device.empty(layout.shape, layout.dtype)
    if data:
        layout.device.write(array, np.frombuffer(data, np.uint8))
    return array
