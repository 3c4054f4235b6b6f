"""Which results may be written over the inputs that they replace, as a parameter's update does.

That is only ever allowed, never required: each run decides for each input, by whether anything
else can see it. It happens in a program's *ending*, the maps and small ops that come last. Those
cannot fault and are soon over, so they can run with no pause for Ctrl-C.
"""

import collections
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from pullback.graph import Op
from pullback.ops.fusion import Map, Maps
from pullback.planning.builder import PlanBuilder, PlannedLaunch
from pullback.planning.operand import Operand, size_in_bytes

_SMALL_BYTES = 1 << 20


class PlannedNode(NamedTuple):
    op: Op
    inputs: Sequence[Operand]
    outputs: Sequence[Operand]
    launches: range


def allow_reuse(
    p: PlanBuilder,
    nodes: Sequence[PlannedNode],
    results: Sequence[Operand],
    replaced: Mapping[int, int],
) -> dict[int, int]:
    """For the slots of results that may lie in an input, which that is.

    `replaced` gives for some results, by number, the input that the caller drops in their favour.
    """
    wanted = {results[number]: p.slots[given] for number, given in replaced.items()}
    read_later, found = {x.slot for x in results}, {}
    for node in _ending(p, nodes):
        members = list(_members(node))
        readers = collections.Counter(s for _, xs, _ in members for s in {x.slot for x in xs})
        for op, inputs, outputs in members:
            for out in outputs:
                if (old := wanted.get(out)) is None or old.slot in read_later:
                    continue
                own = [x for x in inputs if x.slot == old.slot]
                # Each element must be read by the thread that writes it, and by no other.
                is_in_step = not op.windows and all(x == old or old.size == 1 for x in own)
                is_alike = out == p.slots[out.slot] == replace(old, slot=out.slot)
                if is_in_step and is_alike and readers[old.slot] == bool(own):
                    found[out.slot] = old.slot
        read_later.update(x.slot for x in node.inputs)
        for at in node.launches:
            p.launches[at] = _in_place(p.launches[at], found)
    return found


def _in_place(launch: PlannedLaunch, found: Mapping[int, int]) -> PlannedLaunch:
    slots = list(enumerate(x.slot for x in launch.values.operands))
    outputs = {found[slot]: number for number, slot in slots if slot in found}
    pairs = tuple((number, outputs[slot]) for number, slot in slots if slot in outputs)
    return launch.updating(pairs) if pairs else launch


def _ending(p: PlanBuilder, nodes: Sequence[PlannedNode]) -> Iterator[PlannedNode]:
    """Those of its nodes that launch anything, from the last."""
    for node in (node for node in reversed(nodes) if node.launches):
        is_map = isinstance(node.op, Map | Maps)
        is_quick = is_map or size_in_bytes(*node.inputs, *node.outputs) <= _SMALL_BYTES
        if not is_quick or any(p.launches[at].kernel.can_fault for at in node.launches):
            return
        yield node


def _members(node: PlannedNode) -> Iterator[tuple[Map, list[Operand], list[Operand]]]:
    """Each map that the node runs, with its own inputs and outputs."""
    inputs, outputs = iter(node.inputs), iter(node.outputs)
    for op in node.op.members if isinstance(node.op, Maps) else [node.op]:
        if isinstance(op, Map):
            yield op, [next(inputs) for _ in op.placed], [next(outputs) for _ in op.dtypes]
