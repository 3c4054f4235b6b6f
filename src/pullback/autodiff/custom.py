"""Putting a call whose derivatives are the user's on the tape, and before the observers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from pullback.autodiff.mode import mode, observed_by, restores_mode
from pullback.autodiff.record import Record
from pullback.ops.rules import Call, Emitter, Needs
from pullback.tensors.core import Tensor

MaybeTensors = Sequence[Tensor | None]
Rule = Callable[[MaybeTensors, MaybeTensors], MaybeTensors]
"""Takes the saved tensors and then the gradients or the tangents, with None for zero."""


class CustomCall(NamedTuple):
    """`outputs` are the differentiable ones, in new tensors and arrays that have no history yet."""

    name: str
    inputs: Sequence[Tensor]
    outputs: Sequence[Tensor]
    saved: Sequence[Tensor]
    """Any of the outputs among them are those very tensors."""
    pull: Rule
    push: Rule


class _Pullback(NamedTuple):
    """What a record has in place of an op."""

    name: str
    pull: Rule

    def vjp(self, e: Emitter, call: Call, grads: Any, needs: Needs) -> MaybeTensors:
        saved: Any = [*call.values.values()]
        found = self.pull(saved, grads)
        return [*found, *[None] * (len(needs) - len(found))]


@restores_mode
def attach(call: CustomCall) -> None:
    """Gives the outputs their histories and tangents, from the innermost `vmap` outwards."""
    observers, seen = mode.observers, list[CustomCall]()
    _record(call)
    for depth in reversed(range(len(observers))):
        with observed_by(observers[:depth]):
            lifted = observers[depth].lifted(call)
        if lifted is not call:
            _record(call := lifted)
        seen.insert(0, call)
    for depth, observer in enumerate(observers):
        with observed_by(observers[:depth]):
            observer.note_custom(seen[depth])


def _record(call: CustomCall) -> None:
    """A saved tensor that is no output counts as one more input, and so keeps its own history."""
    if not (mode.grad_enabled and any(x._edge for x in call.inputs)):
        return
    others = [x for x in call.saved if not any(x is out for out in call.outputs)]
    tensors = [*call.inputs, *others, *call.outputs]
    places = {id(x): at for at, x in enumerate(tensors)}
    inputs = tensors[: -len(call.outputs) or None]
    saved = [(str(at), places[id(x)], x._array) for at, x in enumerate(call.saved)]
    record = Record.of_rule(_Pullback(call.name, call.pull), inputs, len(call.outputs), saved)
    for number, x in enumerate(call.outputs):
        x._edge = record, number
