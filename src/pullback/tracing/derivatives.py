"""Differentiating through a compiled call.

The call also returns the values that its tape saved. Its gradient is that tape, walked backwards
inside another jitted function, whose own call can be differentiated in turn.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, cast

from pullback.autodiff import reverse
from pullback.autodiff.mode import mode
from pullback.autodiff.record import Edge, Origin, Record
from pullback.backends import Array
from pullback.ops.rules import Call, Emitter, MaybeTerms, Needs
from pullback.tensors.core import Tensor, wrap
from pullback.tracing.checkpointing import Deferred


class Pullback:
    """The derivative rule of one trace. `inputs` are the edges of the stand-ins that have one."""

    name = "a jitted function"

    def __init__(
        self,
        inputs: Sequence[Edge],
        outputs: Sequence[Tensor],
        jit: Callable[[Callable[..., Any]], Callable[..., Any]],
    ) -> None:
        self._inputs = inputs
        roots = [x._edge for x in outputs]
        usable = _usable(inputs, [edge[0] for edge in roots if edge])
        roots = [edge if edge and edge[0] in usable else None for edge in roots]
        records = reverse.reachable([edge[0] for edge in roots if edge], -1)
        saved = dict.fromkeys(
            key
            for record in sorted(records, key=operator.attrgetter("sequence"))
            if record in usable
            for key in _kept_by(record)
        )
        self.saved = [array for array, _ in saved]
        """What the call must return after its own outputs."""
        self._saved_at = {key: at for at, key in enumerate(saved)}
        self._roots = roots + [edge if edge and edge[0] in usable else None for _, edge in saved]
        self._backward = jit(_Backward(self._inputs, self._roots, self._saved_at))

    def __bool__(self) -> bool:
        """Whether any output has a derivative."""
        return any(self._roots)

    def attach(self, inputs: Sequence[Tensor], arrays: Sequence[Array]) -> list[Tensor]:
        """Puts a call on the tape, and gives its outputs. `arrays` ends with the saved values."""
        count = len(arrays) - len(self.saved)
        saved = [(str(at), len(inputs) + at, arrays[at]) for at in range(count, len(arrays))]
        record = Record.of_rule(self, inputs, len(arrays), saved)
        edges = [(record, at) if root else None for at, root in enumerate(self._roots[:count])]
        return list(map(wrap, arrays, edges))

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        roots = self._roots[len(self._roots) - len(self.saved) :]
        saved = [
            x if root else wrap(cast(Tensor, x)._array)
            for x, root in zip(call.values.values(), roots, strict=True)
        ]
        return cast(MaybeTerms, self._backward(saved, grads, needs))


class _Backward:
    """Walks a traced tape, with tensors in place of the placeholders that it saved."""

    def __init__(
        self,
        inputs: Sequence[Edge],
        roots: Sequence[Edge | None],
        saved_at: dict[tuple[Array, Edge | None], int],
    ) -> None:
        self._inputs, self._roots, self._saved_at = inputs, roots, saved_at

    def __call__(
        self, saved: Sequence[Tensor], grads: Sequence[Tensor | None], needs: Needs
    ) -> list[Tensor | None]:
        def look_up(array: Array, edge: Edge | None) -> Tensor:
            return saved[self._saved_at[array, edge]]

        recomputed = functools.cache(lambda segment: segment.recompute(look_up))

        def restore(record: Record) -> dict[str, Tensor]:
            kept = record.saved or ()
            if isinstance(kept, Deferred) and kept.values is None:
                return {name: recomputed(kept.segment)[n] for name, _, n in kept.numbers}
            return {name: look_up(array, record.edge_at(at)) for name, at, array in kept}

        pairs = zip(self._roots, grads, strict=True)
        seeds = [(root, grad) for root, grad in pairs if root and grad is not None]
        wanted = [edge if need else None for edge, need in zip(self._inputs, needs, strict=True)]
        found = reverse.propagate(seeds, {*filter(None, wanted)}, True, mode.grad_enabled, restore)
        return [found.get(edge) if edge else None for edge in wanted]


def _kept_by(record: Record) -> Iterable[tuple[Array, Edge | None]]:
    """The values from which a record's rule can run, each with where it came from."""
    if isinstance(record.saved, Deferred) and record.saved.values is None:
        return record.saved.segment.outside
    return [(array, record.edge_at(position)) for _, position, array in record.saved or ()]


def _usable(inputs: Sequence[Edge], roots: list[Origin]) -> set[Origin]:
    """The origins that depend on an input, by no record that a backward pass has freed."""
    usable, spent = {edge[0] for edge in inputs}, set[Origin]()
    for record in sorted(reverse.reachable(roots, -1), key=operator.attrgetter("sequence")):
        behind = {edge[0] for edge in record.edges if edge}
        if behind & spent or (behind & usable and record.saved is None):
            spent.add(record)
        elif behind & usable:
            usable.add(record)
    return usable
