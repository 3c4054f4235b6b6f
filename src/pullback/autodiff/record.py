"""The tape. Each tensor points to the record that made it, and so owns its history.

A record is the eager form of a graph node: the same op, with links in place of tensor ids.
"""

from __future__ import annotations

import functools
import itertools
import weakref
from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

from pullback.backends import Array, Layout
from pullback.errors import AutodiffError
from pullback.graph import Op, Typed
from pullback.ops.rules import Differentiable, Emitter, Linear, Needs, Term, with_rules

if TYPE_CHECKING:
    from pullback.tensors.core import Tensor

next_sequence = itertools.count().__next__
_new = object.__new__


class Origin:
    """Where gradients flow to. `sequence` grows with time, so it orders the tape."""

    __slots__ = ("edges", "sequence")

    edges: Sequence[Edge | None]
    """For each input, where it came from; None if it needs no gradient."""
    sequence: int


Edge = tuple[Origin, int]
"""An origin, and the number of one of its outputs."""
Saved = tuple[str, int, Array]
"""A value's name, its position among a record's inputs and then its outputs, and the value."""


class LeafOrigin(Origin):
    """The origin of a tensor that asked for a gradient."""

    __slots__ = ("tensor",)

    def __init__(self, tensor: Tensor) -> None:
        self.edges = ()
        self.sequence = next_sequence()
        self.tensor = weakref.ref(tensor)


class OutsideOrigin(Origin):
    """While `jit` traces, that of a tensor which has a history from before the call."""

    __slots__ = ()

    def __init__(self) -> None:
        self.edges = ()
        self.sequence = next_sequence()

    def tensor(self) -> NoReturn:
        raise AutodiffError(
            "jit: the function calls backward through a tensor that has a history from outside. "
            "Compute that tensor inside the function, or detach it"
        )


class Record(Origin):
    """One op on the tape, with the values that its rule reads and no others."""

    __slots__ = ("needs", "op", "output_count", "saved", "types")

    op: Differentiable
    types: Sequence[Layout]
    needs: Needs
    output_count: int
    saved: Iterable[Saved] | None
    """None once freed."""

    @staticmethod
    def of_rule(rule: Any, inputs: Sequence[Tensor], outputs: int, saved: list[Saved]) -> Record:
        """That of a whole call. Of an op, `rule` has only `name` and `vjp`."""
        record = _new(Record)
        record.op, record.sequence, record.saved = rule, next_sequence(), saved
        record.edges, record.types = [x._edge for x in inputs], [x._array.layout for x in inputs]
        record.needs, record.output_count = tuple(map(bool, record.edges)), outputs
        return record

    def edge_at(self, position: int) -> Edge | None:
        count = len(self.edges)
        return self.edges[position] if position < count else (self, position - count)


def new_record(
    op: Op,
    edges: Sequence[Edge | None],
    types: Sequence[Layout],
    inputs: list[Array],
    outputs: list[Array],
) -> Record:
    """A function, which Python calls in half the time of a class."""
    record, needs = _new(Record), tuple(map(bool, edges)) if None in edges else len(edges)
    record.op, record.needs, positions = _reading(op, needs)
    record.edges, record.types, record.sequence = edges, types, next_sequence()
    record.output_count, record.saved = len(outputs), ()
    if positions:
        arrays, record.saved = inputs + outputs, (saved := [])
        for name, at in positions:
            saved.append((name, at, arrays[at]))
    return record


class _Junction(Linear, frozen=True):
    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        return grad


def junction(array: Array, edge: Edge | None) -> Edge:
    """A new origin for a value, where gradients meet before they go on to `edge`. No op runs."""
    return new_record(_Junction(), [edge], [array.layout], [array], [array]), 0


def value_names(op: Op, input_count: int) -> dict[str, int]:
    """The position of each named value, among the inputs and then the outputs."""
    names = dict(zip(op.input_names, range(input_count), strict=False))
    return names | {name: input_count + i for i, name in enumerate(op.present_outputs)}


@functools.lru_cache(4096)
def _reading(op: Op, wanted: Needs | int) -> tuple[Differentiable, Needs, list[tuple[str, int]]]:
    """Its rules, and what they read for these needs, or for those of all of so many inputs."""
    rules, needs = with_rules(op), (True,) * wanted if isinstance(wanted, int) else wanted
    positions = value_names(rules, len(needs))
    return rules, needs, [(name, positions[name]) for name in rules.reads(needs)]
