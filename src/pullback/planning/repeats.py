"""Planning once an op that a graph applies again and again, as to the blocks of a network."""

from collections.abc import Hashable, Sequence
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from pullback.graph import Op
from pullback.planning.arguments import LaunchValues
from pullback.planning.builder import PlanBuilder, PlannedLaunch
from pullback.planning.operand import Operand


class _Planned(NamedTuple):
    inputs: Sequence[Operand]
    slots: list[Operand]
    """Those that it allocated."""
    launches: list[PlannedLaunch]
    results: Sequence[Operand]


class Repeats:
    """A planner is a pure function of the op and the layouts, so a repeat only needs new slots.

    It is for a graph's own nodes: a copied launch lacks the `args` that fusion would rewrite.
    """

    def __init__(self, p: PlanBuilder) -> None:
        self._p = p
        self._planned: dict[Hashable, _Planned] = {}

    def outputs(self, op: Op, inputs: Sequence[Operand]) -> Sequence[Operand]:
        """As `PlanBuilder.outputs`."""
        p, key = self._p, self._key(op, inputs)
        if (planned := self._planned.get(key)) is not None:
            return self._repeat(planned, inputs)
        slots, launches = len(p.slots), len(p.launches)
        results = p.outputs(op, *inputs)
        self._planned[key] = _Planned(inputs, p.slots[slots:], p.launches[launches:], results)
        return results

    def _key(self, op: Op, inputs: Sequence[Operand]) -> Hashable:
        # Equal ops may still differ in the sign of a zero, which their encoding shows.
        bits = msgspec.msgpack.encode(op, enc_hook=repr)
        numbers: dict[int, int] = {}
        views = [replace(x, slot=numbers.setdefault(x.slot, len(numbers))) for x in inputs]
        return op, bits, *views, *[replace(self._p.slots[slot], slot=0) for slot in numbers]

    def _repeat(self, planned: _Planned, inputs: Sequence[Operand]) -> list[Operand]:
        p = self._p
        slots = {old.slot: new.slot for old, new in zip(planned.inputs, inputs, strict=True)}
        slots |= {old.slot: at for at, old in enumerate(planned.slots, len(p.slots))}

        def moved(operands: Sequence[Operand]) -> list[Operand]:
            return [replace(x, slot=slots[x.slot]) for x in operands]

        p.slots += moved(planned.slots)
        for launch in planned.launches:
            old = launch.values
            values = LaunchValues(moved(old.operands), old.numbers, old.typed, old.largest_index)
            p.launches.append(replace(launch, args=(), values=values))
        return moved(planned.results)


def drop_repeated_launches(p: PlanBuilder) -> None:
    """A shareable launch that has run before is dropped, and its readers take the first result."""
    firsts: dict[Hashable, int] = {}
    slots: dict[int, int] = {}
    launches = []
    for launch in p.launches:
        values = launch.values
        if launch.is_shareable:
            source, out = values.operands
            key = launch.kernel, source, *values.numbers
            if (first := firsts.setdefault(key, out.slot)) != out.slot:
                slots[out.slot] = first
                continue
        elif any(x.slot in slots for x in values.operands):
            values.operands = [replace(x, slot=slots.get(x.slot, x.slot)) for x in values.operands]
        launches.append(launch)
    p.launches = launches
