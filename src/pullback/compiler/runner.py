"""Running programs, of one op or of a whole graph.

Each run takes its results and its scratch from the device's pool, so it overwrites no earlier
result, and holds no memory in between. Each result is a new `Array`, even one that views an input.
Only `Executable.start` may write over an input, which nothing else can see.

A graph is replayed: on a CPU by a native loop, which returns to Python every few thousand tasks for
Ctrl-C; on CUDA by one graph launch, after updating the nodes whose addresses moved; and on WebGPU
by one submit, with cached bind groups.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from typing import cast

import msgspec
import numpy as np

from pullback.backends import Array, Call, Command, Device, Launch, Layout
from pullback.backends.array import Block, is_private
from pullback.backends.device import Replay
from pullback.compiler.lowering import new_builder
from pullback.compiler.program import CompiledProgram, Constant, Program, Result, place
from pullback.dtypes import Number
from pullback.graph import Op
from pullback.ops.arithmetic import Scale
from pullback.ops.creation import Full

Runner = Callable[[list[Array]], list[Array]]
Finish = Callable[[Iterator[object]], object]
"""Ends a run, and then runs through an iterator of built-ins. Ctrl-C cannot land within that."""
Watch = Callable[[Device, str, int, Callable[[], None]], None]
"""Is given each launch to run, after its kernel's name and its bytes, so that it can time it."""

_UNPLACED = Array(cast(Layout, None), Block(0, 0), 0, None)
"""Stands for an array that no launch has needed yet."""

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
        return _results(results, arrays)

    return run


def _results(results: Sequence[Result], arrays: Sequence[Array]) -> list[Array]:
    return [
        arrays[at] if layout is None else arrays[at].view(layout, offset_bytes)
        for at, layout, offset_bytes in results
    ]


def launching_runner(program: CompiledProgram, watch: Watch | None = None) -> Runner:
    """A runner that records nothing: it launches each kernel in turn, or hands it to `watch`."""
    device, constants = program.device, list(map(_upload, program.constants))

    def bound(call: Call, nbytes: int) -> Launch:
        launch = device.launcher(call)
        launch = device.flag.given_to(launch) if call.code.can_fault else launch
        if watch is None:
            return launch
        return lambda *given: watch(
            device, call.code.name, nbytes, functools.partial(launch, *given)
        )

    run = _runner(program, list(map(bound, program.calls, program.given_bytes)))
    return (lambda inputs: run(inputs + constants)) if constants else run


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
    """Runs a compiled program as one replay; or on a CPU as two, if it may write over inputs."""

    def __init__(self, program: CompiledProgram) -> None:
        self.program, device, calls = program, program.device, program.calls
        self._constants = list(map(_upload, program.constants))
        self._allocators = [device.memory.source(*allocation) for allocation in program.allocations]
        if program.scratch_bytes:  # It comes last.
            self._allocators[-1] = device.memory.scratch(*program.allocations[-1])
        self._reusable = {reuse.array for reuse in program.reuses}
        # A GPU is given all at once. On a CPU, faults and Ctrl-C come before anything is lost.
        ending = min((reuse.launch for reuse in program.reuses), default=len(calls))
        ending = 0 if program.reuses and device.target.is_gpu else ending
        self._body, self._ending = _record(device, calls[:ending]), _record(device, calls[ending:])

    def run(self, inputs: list[Array]) -> list[Array]:
        arrays = inputs + self._constants + [allocate() for allocate in self._allocators]
        self._body(arrays, None)
        self._ending(arrays, None)
        return _results(self.program.results, arrays)

    def start(self, inputs: list[Array], watch: Watch | None) -> tuple[list[Array], Finish]:
        """The results, which are whole only once the caller has used the function.

        An input that a result replaces is written over then, if just one tensor and `inputs` hold
        it. The caller must rebind that tensor through the iterator.
        """
        program = self.program
        if watch is not None:
            return launching_runner(program, watch)(inputs), list
        if not program.reuses:
            return self.run(inputs), list
        arrays, allocators = inputs + self._constants, self._allocators
        first = len(arrays)
        arrays += [
            _UNPLACED if at in self._reusable else allocate()
            for at, allocate in enumerate(allocators, first)
        ]
        self._body(arrays, None)
        for at, given, _ in program.reuses:
            if is_private(arrays, given, holders=2):
                arrays[at] = arrays[given].view(arrays[given].layout)
            else:
                arrays[at] = allocators[at - first]()
        return _results(program.results, arrays), functools.partial(self._ending, arrays)


def _record(device: Device, calls: Sequence[Call]) -> Replay:
    if not calls:
        return lambda arrays, then: None
    replay = device.record(calls)
    return device.flag.given_to(replay) if any(call.code.can_fault for call in calls) else replay


def _upload(constant: Constant) -> Array:
    layout, data = constant
    array = layout.device.empty(layout.shape, layout.dtype)
    if data:
        layout.device.write(array, np.frombuffer(data, np.uint8))
    return array
