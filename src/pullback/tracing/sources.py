"""The tensors that a trace takes from outside: finding a call's, and writing back to them."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import Any, NamedTuple

from pullback.backends import Array
from pullback.errors import AutodiffError
from pullback.tensors.core import Tensor, wrap
from pullback.tracing.replacements import replacements
from pullback.tracing.signature import Kind
from pullback.tracing.stand_ins import UNREAD, GradOf, Source


class Sources:
    """Finds a call's tensors. They go by number: the arguments, and then the others as met."""

    def __init__(self, sources: Sequence[Source], argument_count: int) -> None:
        self._derived = [(at, x.derived) for at, x in enumerate(sources) if x.derived is not None]
        self._without_grad = [at for at, x in enumerate(sources) if x.grad is None]
        self._kinds = [x.kind for x in sources]
        self._fixed: list[Any] = [x.tensor() if x.held else None for x in sources]
        self._captured = {id(x): at for at, x in enumerate(self._fixed) if x is not None}
        self._replacements_seen = replacements.count
        # An argument that the function also captures must be that same tensor again.
        self._pinned = [at if sources[at].held else None for at in range(argument_count)]
        self.constants: dict[int, Array] = {}
        """Those that the function made from data, and that nothing can reach any more."""
        for at, source in enumerate(sources):
            if source.held and self._fixed[at] is None:
                self.constants[at], self._fixed[at] = source.held, wrap(source.held)
                self._kinds[at] = Kind.of(self._fixed[at])

    def find(self, arguments: Sequence[Tensor]) -> list[Tensor] | None:
        """None if they are not as the trace saw them."""
        if (count := replacements.count) != self._replacements_seen:
            if replacements.any_since(self._replacements_seen, self._captured):
                return None
            self._replacements_seen = count
        if [self._captured.get(id(x)) for x in arguments] != self._pinned:
            return None
        tensors = [*arguments, *self._fixed[len(arguments) :]]
        for at, derived in self._derived:
            origin = tensors[derived.source]
            if not isinstance(derived, GradOf):
                tensors[at] = origin.detach().to(derived.device)
            elif (grad := origin._grad) is not None:
                tensors[at] = grad
            else:
                return None
        for x, (shape, dtype, device, requires_grad) in zip(tensors, self._kinds, strict=True):
            layout = x._array.layout
            if layout.shape != shape or layout.dtype is not dtype or layout.device is not device:
                return None
            if (x._edge is not None) != requires_grad:
                return None
        return None if any(tensors[at]._grad is not None for at in self._without_grad) else tensors


class _Write(NamedTuple):
    source: int
    value: int
    """Its place among the values that are written."""


class Writes:
    """How the stand-ins changed during a trace, to be done to a call's tensors."""

    def __init__(self, sources: dict[int, Source], values: list[Array]) -> None:
        """Adds to `values` the placeholders of what is written, which the graph must return."""
        self._assigned: list[_Write] = []
        self._grads: list[_Write] = []
        self._cleared: list[int] = []
        self._unread_grads: list[int] = []
        self._toggled: list[int] = []
        for at, source in sources.items():
            self._note(at, source, values)

    def _note(self, at: int, source: Source, values: list[Array]) -> None:
        def write(value: Tensor) -> _Write:
            values.append(value._array)
            return _Write(at, len(values) - 1)

        x = source.stand_in
        if x._array is not source.array:
            self._assigned.append(write(x))
        if x._grad is not UNREAD and x._grad is not source.grad:
            if source.grad is UNREAD:
                self._unread_grads.append(at)
            if x._grad is None:
                self._cleared.append(at)
            else:
                self._grads.append(write(x._grad))
        if (x._edge is None) != (source.edge is None):
            self._toggled.append(at)

    def prepare(self, tensors: Sequence[Tensor]) -> None:
        """Checks the tensors, and frees the gradients that are replaced unread."""
        if not all(tensors[at].is_leaf for at, _ in self._assigned + self._grads):
            raise AutodiffError(
                "jit: the function calls backward through, or assigns to, a tensor that has a "
                "history from outside. Compute that tensor inside the function, or detach it"
            )
        for at in self._unread_grads:
            tensors[at]._grad = None

    def apply(self, tensors: Sequence[Tensor], values: Sequence[Array]) -> None:
        """Ctrl-C lands between lines of Python, so one built-in call rebinds every tensor."""
        writes: list[tuple[Tensor, str, object]] = []
        writes += [(tensors[at], "_array", values[value]) for at, value in self._assigned]
        writes += [(tensors[at], "_grad", wrap(values[value])) for at, value in self._grads]
        writes += [(tensors[at], "_grad", None) for at in self._cleared]
        list(itertools.starmap(setattr, writes))
        for at in self._toggled:
            tensors[at].requires_grad_(tensors[at]._edge is None)
