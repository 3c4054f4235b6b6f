"""A program as plain data, and the one placer of launches in memory.

A run's arrays are those that it is given, then one for each result, and then the scratch. The
device's flag comes last, for the kernels that can fault.
"""

from collections.abc import Container, Mapping, Sequence
from itertools import compress
from math import prod
from typing import NamedTuple

from pullback.backends import Binding, Call, Command, Device, Layout
from pullback.compiler.memory import (
    NEVER,
    Lifetime,
    MemoryPlan,
    plan_arena,
    plan_buffers,
    plan_stash,
)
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


class Stash(NamedTuple):
    """How many of a program's first inputs, or else of its last results, lie as `plan_stash` says.

    A run is given those few allocations in place of the inputs, and writes over them.
    """

    inputs: int = 0
    results: int = 0
    room: int = 0
    """The bytes of the largest temporary value that should fit among them."""


NO_STASH = Stash()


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
    stash: Stash = NO_STASH,
) -> Program:
    """Gives each of the builder's slots a place. Values that never meet share memory.

    With `landed` the caller owns all memory: each of those slots lies in the argument that it
    names, and the one allocation, if there is any, is the workspace. With `reusable`, each of those
    results has an allocation to itself, for which a run may take the argument that it names.
    """
    reusable = reusable or {}
    spans = _lifetimes(p)
    stashed = _stashed(p, results, stash, spans)
    pieces = plan_stash([x.nbytes for x in stashed.values()], stash.room)
    lent = len(pieces.sizes) if stash.inputs else 0
    given = p.given - stash.inputs + lent
    outside = dict(zip(range(stash.inputs, p.given), range(lent, given), strict=True))
    outside |= landed or {}
    placed = outside.keys() | stashed.keys()
    kept = dict.fromkeys(x.slot for x in results if x.slot not in placed)
    temporary = {slot: x for slot, x in spans.items() if slot not in placed and slot not in kept}
    hosts: list[int] = []
    if not temporary:
        shared = MemoryPlan(pieces.sizes, [])
    elif p.target.has_addresses or landed is not None:
        hosts = [slot for slot in kept if slot in spans and spans[slot].nbytes >= _HOST_BYTES]
        hosts = [slot for slot in hosts if slot not in reusable]
        lenders = [spans[slot] for slot in hosts], [*stashed.values()]
        shared = plan_arena([*temporary.values()], *lenders, stash.room)
    else:
        shared = plan_buffers(list(temporary.values()))
    apart = [slot for slot in kept if slot not in hosts]
    sizes = [p.slots[slot].nbytes for slot in apart] + shared.sizes[lent:]
    arrays = [*range(lent), *range(given + len(apart), given + len(sizes))]
    places = {slot: Binding(at, 0) for slot, at in outside.items()}
    places |= {slot: Binding(at, 0) for at, slot in enumerate(apart, given)}
    within = [*pieces.places, *shared.places]
    within += [Binding(len(pieces.sizes) + number, 0) for number in range(len(hosts))]
    for slot, (number, offset) in zip([*stashed, *temporary, *hosts], within, strict=True):
        places[slot] = Binding(arrays[number], offset)
    allocations, found = _allocate(p, dict(enumerate(sizes, given)), results, places, kept)
    commands = [_command(launch, places) for launch in p.launches]
    reuses = [Reuse(places[slot].slot, old, spans[slot].first) for slot, old in reusable.items()]
    scratch_bytes = sum(shared.sizes[len(pieces.sizes) + len(hosts) :])
    return Program(p.device, p.launches, commands, allocations, found, scratch_bytes, reuses)


def _lifetimes(p: PlanBuilder) -> dict[int, Lifetime]:
    spans: dict[int, Lifetime] = {}
    for at, launch in enumerate(p.launches):
        for x in launch.values.operands:
            first = spans[x.slot].first if x.slot in spans else at
            spans[x.slot] = Lifetime(p.slots[x.slot].nbytes, first, at)
    return spans


def _stashed(
    p: PlanBuilder, results: Sequence[Operand], stash: Stash, spans: Mapping[int, Lifetime]
) -> dict[int, Lifetime]:
    """An input lives from the start, and a result for ever."""
    found = {}
    for slot in [*range(stash.inputs), *(x.slot for x in results[len(results) - stash.results :])]:
        span = spans.get(slot) or Lifetime(p.slots[slot].nbytes, 0, 0)
        found[slot] = span._replace(first=0) if stash.inputs else span._replace(last=NEVER)
    return found


def _allocate(
    p: PlanBuilder,
    sizes: Mapping[int, int],
    results: Sequence[Operand],
    places: Mapping[int, Binding],
    owners: Container[int],
) -> tuple[list[Allocation], list[Result]]:
    """A launch uses only an array's address, so an allocation can be born as its first result.

    `owners` are the slots that have an allocation each.
    """
    born_as: dict[int, Layout] = {}
    found = []
    for x in results:
        at, start = places[x.slot]
        layout = Layout.of(p.device, x.dtype, x.shape, x.strides, x.aligned)
        if x.slot in owners and x.offset == 0 and at not in born_as:
            born_as[at] = layout
            found.append(Result(at, None, 0))
        else:
            found.append(Result(at, layout, start + x.offset * x.dtype.itemsize))
    allocations = [
        Allocation(born_as.get(at) or Layout.of(p.device, uint8, (size,), (1,), True), size)
        for at, size in sizes.items()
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
