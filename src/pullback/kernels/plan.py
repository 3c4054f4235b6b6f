"""A plan that is ready to run: its kernels compiled and its launches bound."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import msgspec

from pullback.backends import Array, Binding, Device, Launch, Layout
from pullback.dtypes import Number
from pullback.graph import Op
from pullback.kernels.operand import Operand
from pullback.kernels.planning import PlanBuilder, PlannedLaunch
from pullback.ops.arithmetic import Scale
from pullback.ops.creation import Full

Runner = Callable[[list[Array]], list[Array]]
Watch = Callable[[Device, PlannedLaunch, Callable[[], None]], None]
"""Is given each launch to run, so that it can time it."""

# Ops whose option is the one typed scalar of their one launch, and is often new: a learning
# rate, say, or a random key. All values of it share the work of planning.
_LAUNCH_OPTIONS: dict[type[Op], str] = {Full: "value", Scale: "factor"}


def bind(device: Device, launch: PlannedLaunch, bindings: Sequence[Binding]) -> Launch:
    """Compiles a launch."""
    return device.bind(launch.kernel, launch.groups, launch.values.numbers, bindings)


def locate(launch: PlannedLaunch, places: Callable[[int], Binding] | None = None) -> list[Binding]:
    """Where its buffers start. `places` says where each slot lies, if not in its own array."""
    bindings = []
    for operand in launch.values.operands:
        slot, start = places(operand.slot) if places else (operand.slot, 0)
        bindings.append(Binding(slot, start + operand.offset * operand.dtype.itemsize))
    return bindings


def make_runner(device: Device, op: Op, layouts: tuple[Layout, ...]) -> Runner:
    """A function that runs `op` on arrays of these layouts."""
    if (option := _LAUNCH_OPTIONS.get(type(op))) is None:
        return Plan(device, op, layouts).runner()
    op.infer(*layouts)
    general = _general_plan(device, msgspec.structs.replace(op, **{option: 0}), layouts)
    return general.with_number(getattr(op, option))


class Plan:
    """Runs one op on arrays of fixed layouts, with results and workspace from the device's pool."""

    def __init__(self, device: Device, op: Op, layouts: Sequence[Layout]) -> None:
        p = PlanBuilder(device)
        results = p.outputs(op, *map(p.argument, layouts))
        self._device = device
        self._planned = [(launch, locate(launch)) for launch in p.launches]
        self._launches = [bind(device, *planned) for planned in self._planned]
        self._results: list[tuple[int, Layout | None, int]] = []
        # A launch uses only an array's address, so an allocation can be born as its result.
        born_as: dict[int, Operand] = {}
        for result in results:
            if result.slot >= p.given and result.offset == 0 and result.slot not in born_as:
                born_as[result.slot] = result
                self._results.append((result.slot, None, 0))
            else:
                offset_bytes = result.offset * result.dtype.itemsize
                self._results.append((result.slot, layout_of(device, result), offset_bytes))
        self._allocators = [
            device.memory.source(layout_of(device, born_as.get(x.slot, x)), x.nbytes)
            for x in p.slots[p.given :]
        ]

    def with_number(self, number: Number) -> Runner:
        """Its runner, with `number` for each typed scalar of its launches."""
        launches = []
        for launch, bindings in self._planned:
            numbers = launch.values.numbers.copy()
            for position in launch.values.typed:
                numbers[position] = number
            launches.append(self._device.bind(launch.kernel, launch.groups, numbers, bindings))
        return self.runner(launches)

    def watched(self, watch: Watch) -> Runner:
        """Its runner, with each launch handed to `watch`."""

        def hand_over(planned: PlannedLaunch, launch: Launch, *arguments: Any) -> None:
            watch(self._device, planned, functools.partial(launch, *arguments))

        pairs = zip(self._planned, self._launches, strict=True)
        return self.runner([functools.partial(hand_over, x, launch) for (x, _), launch in pairs])

    def runner(self, launches: list[Launch] | None = None) -> Runner:
        """The function that runs it. Each result is a new `Array`, even one that views an input."""
        launches = self._launches if launches is None else launches
        allocators, results = self._allocators, self._results
        if len(launches) == len(allocators) == len(results) == 1 and results[0][1] is None:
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
                arrays[slot] if layout is None else arrays[slot].view(layout, offset_bytes)
                for slot, layout, offset_bytes in results
            ]

        return run


_general_plan = functools.lru_cache(1024)(Plan)


def layout_of(device: Device, x: Operand) -> Layout:
    return Layout.of(device, x.dtype, x.shape, x.strides, x.aligned)
