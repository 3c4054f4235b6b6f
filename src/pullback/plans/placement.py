"""Binding a plan to memory that the caller owns: its buffers, and then one workspace."""

from collections.abc import Mapping, Sequence

from pullback.backends import Binding, Device, Launch
from pullback.backends.device import Command
from pullback.compiler.executable import compile_in_parallel, slot_lifetimes
from pullback.compiler.memory import plan_arena
from pullback.errors import DTypeError, ShapeError
from pullback.kernels.movement import copy
from pullback.kernels.operand import Operand
from pullback.kernels.plan import locate
from pullback.kernels.planning import PlanBuilder


def place(
    where: str, p: PlanBuilder, results: Mapping[str, Operand], buffers: Mapping[str, Operand]
) -> tuple[list[Command], int]:
    """The launches that leave each result in the buffer of its name, and the workspace's bytes.

    A launch takes the arrays of the builder's arguments, and after them the workspace.
    """
    places = _land(where, p, results, buffers)
    compile_in_parallel(p.device, p.launches)
    spans = {slot: span for slot, span in slot_lifetimes(p).items() if slot not in places}
    arena = plan_arena([*spans.values()])
    for slot, (_, offset) in zip(spans, arena.places, strict=True):
        places[slot] = Binding(p.given, offset)
    commands = [
        Command(x.kernel, x.groups, x.values.numbers, locate(x, places.__getitem__))
        for x in p.launches
    ]
    return commands, sum(arena.sizes)


def bind_all(device: Device, commands: Sequence[Command]) -> list[Launch]:
    return [device.bind(x.kernel, x.groups, x.numbers, x.bindings) for x in commands]


def _land(
    where: str, p: PlanBuilder, results: Mapping[str, Operand], buffers: Mapping[str, Operand]
) -> dict[int, Binding]:
    """Gets each result into the caller's buffer: directly if it is laid out alike, else by copy."""
    places = {slot: Binding(slot, 0) for slot in range(p.given)}
    for name, result in results.items():
        out = buffers[name]
        if out.shape != result.shape:
            raise ShapeError(f"{where}: {name} must have shape {result.shape}; got {out.shape}")
        if out.dtype is not result.dtype:
            raise DTypeError(f"{where}: {name} must be {result.dtype}; got {out.dtype}")
        whole = p.slots[result.slot]
        is_whole = result.offset == 0 and (result.size, result.dtype) == (whole.size, whole.dtype)
        alike = result.is_dense(result.order) and out.is_dense(result.order)
        if (
            is_whole
            and alike
            and result.slot not in places
            and (out.aligned or not p.target.is_gpu)
        ):
            places[result.slot] = Binding(out.slot, 0)
        else:
            copy(p, result, out)
    return places
