"""A program as plain data, and the one placer of launches in memory.

A run's arrays are those that it is given, then one for each result, and then the scratch. The
device's flag comes last, for the kernels that can fault.
"""

from collections.abc import Mapping, Sequence
from itertools import compress
from math import prod
from typing import NamedTuple

from pullback.backends import Binding, Call, Command, Device, Layout
from pullback.compiler.memory import Lifetime, MemoryPlan, plan_arena, plan_buffers
from pullback.dtypes import uint8
from pullback.planning.builder import PlanBuilder, PlannedLaunch
from pullback.planning.operand import Operand

_HOST_BYTES = 1 << 20
"""A result of this size lends its memory to temporary values until it is written."""


class Allocation(NamedTuple):
    layout: Layout
    nbytes: int


class Result(NamedTuple):
    array: int
    layout: Layout | None
    """That of a view of the array, or None if the array is the result as it stands."""
    offset_bytes: int


class Reuse(NamedTuple):
    """An allocation that a run may do without, by writing over an array that it is given."""

    array: int
    given: int
    launch: int
    """The one that writes it."""


class Program(NamedTuple):
    """Launches, each bound to places in a run's arrays."""

    device: Device
    launches: list[PlannedLaunch]
    commands: list[Command]
    """One for each launch."""
    allocations: list[Allocation]
    """The arrays of a run, after those that it is given."""
    results: list[Result]
    scratch_bytes: int
    """How much of the allocations holds no result."""
    reuses: list[Reuse]

    @property
    def can_fault(self) -> bool:
        return any(command.kernel.can_fault for command in self.commands)


class Constant(NamedTuple):
    layout: Layout
    data: bytes


class CompiledProgram(NamedTuple):
    """A `Program` that needs no planner and no emitter any more, and so can be stored."""

    device: Device
    calls: list[Call]
    given_bytes: list[int]
    """For each call, the size of the tensors that it is given."""
    constants: Sequence[Constant]
    """The last of the arrays that a run is given."""
    allocations: list[Allocation]
    results: list[Result]
    scratch_bytes: int
    reuses: list[Reuse]


def compile_program(program: Program, constants: Sequence[Constant] = ()) -> CompiledProgram:
    device, launches, commands, allocations, results, scratch_bytes, reuses = program
    calls, sizes = list(map(device.pack, commands)), list(map(_given_bytes, launches))
    return CompiledProgram(
        device, calls, sizes, constants, allocations, results, scratch_bytes, reuses
    )


def _given_bytes(launch: PlannedLaunch) -> int:
    operands = launch.values.operands
    return sum([prod(compress(x.shape, x.strides)) * x.dtype.itemsize for x in operands])


def place(
    p: PlanBuilder,
    results: Sequence[Operand],
    landed: Mapping[int, int] | None = None,
    reusable: Mapping[int, int] | None = None,
) -> Program:
    """Gives each of the builder's slots a place. Values that never meet share memory.

    With `landed` the caller owns all memory: each of those slots lies in the argument that it
    names, and the one allocation, if there is any, is the workspace. With `reusable`, each of those
    results has an allocation to itself, for which a run may take the argument that it names.
    """
    reusable = reusable or {}
    spans = _lifetimes(p)
    outside = {slot: slot for slot in range(p.given)} | dict(landed or {})
    kept = dict.fromkeys(x.slot for x in results if x.slot not in outside)
    temporary = {slot: x for slot, x in spans.items() if slot not in outside and slot not in kept}
    hosts: list[int] = []
    if not temporary:
        shared = MemoryPlan([], [])
    elif p.target.has_addresses or landed is not None:
        hosts = [slot for slot in kept if slot in spans and spans[slot].nbytes >= _HOST_BYTES]
        hosts = [slot for slot in hosts if slot not in reusable]
        shared = plan_arena(list(temporary.values()), [spans[slot] for slot in hosts])
    else:
        shared = plan_buffers(list(temporary.values()))
    apart = [slot for slot in kept if slot not in hosts]
    places = {slot: Binding(at, 0) for slot, at in outside.items()}
    places |= {slot: Binding(at, 0) for at, slot in enumerate(apart + hosts, p.given)}
    for slot, (number, offset) in zip(temporary, shared.places, strict=True):
        places[slot] = Binding(p.given + len(apart) + number, offset)
    sizes = [p.slots[slot].nbytes for slot in apart] + shared.sizes
    allocations, found = _allocate(p, sizes, results, places)
    commands = [_command(launch, places) for launch in p.launches]
    reuses = [
        Reuse(places[slot].slot, given, spans[slot].first) for slot, given in reusable.items()
    ]
    scratch_bytes = sum(sizes[len(kept) :])
    return Program(p.device, p.launches, commands, allocations, found, scratch_bytes, reuses)


def _lifetimes(p: PlanBuilder) -> dict[int, Lifetime]:
    spans: dict[int, Lifetime] = {}
    for at, launch in enumerate(p.launches):
        for x in launch.values.operands:
            first = spans[x.slot].first if x.slot in spans else at
            spans[x.slot] = Lifetime(p.slots[x.slot].nbytes, first, at)
    return spans


def _allocate(
    p: PlanBuilder, sizes: list[int], results: Sequence[Operand], places: Mapping[int, Binding]
) -> tuple[list[Allocation], list[Result]]:
    """A launch uses only an array's address, so an allocation can be born as its first result."""
    born_as: dict[int, Layout] = {}
    found = []
    for x in results:
        at = places[x.slot].slot
        layout = Layout.of(p.device, x.dtype, x.shape, x.strides, x.aligned)
        if at >= p.given and x.offset == 0 and at not in born_as:
            born_as[at] = layout
            found.append(Result(at, None, 0))
        else:
            found.append(Result(at, layout, x.offset * x.dtype.itemsize))
    allocations = [
        Allocation(born_as.get(at) or Layout.of(p.device, uint8, (size,), (1,), True), size)
        for at, size in enumerate(sizes, p.given)
    ]
    return allocations, found


def _command(launch: PlannedLaunch, places: Mapping[int, Binding]) -> Command:
    bindings = []
    for x in launch.values.operands:
        array, start = places[x.slot]
        bindings.append(Binding(array, start + x.offset * x.dtype.itemsize))
    if launch.kernel.can_fault:
        bindings.append(Binding(-1, 0))
    return Command(launch.kernel, launch.groups, launch.values.numbers, bindings)
