"""The tensors that a trace takes from outside: finding a call's."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

from pullback.autodiff import views
from pullback.autodiff.record import LeafOrigin
from pullback.backends import Array
from pullback.graph import Shape
from pullback.tensors.core import Tensor, wrap
from pullback.tensors.links import form_of
from pullback.tracing.signature import Kind
from pullback.tracing.stand_ins import GradOf, Source


class Sources:
    """Finds a call's tensors. They go by number: the arguments, and then the others as met."""

    def __init__(self, sources: Sequence[Source], argument_count: int) -> None:
        self._derived = [(at, x.derived) for at, x in enumerate(sources) if x.derived is not None]
        self._without_grad = [at for at, x in enumerate(sources) if x.grad is None]
        self._kinds = [x.kind for x in sources]
        self._fixed: list[Any] = [x.tensor() if x.held else None for x in sources]
        self._captured = {id(x): at for at, x in enumerate(self._fixed) if x is not None}
        self._leaves: list[tuple[int, bool]] = []
        self._strides: list[Shape] | None = None
        # An argument that the function also captures must be that same tensor again.
        self._pinned = [at if sources[at].held else None for at in range(argument_count)]
        self.constants: dict[int, Array] = {}
        """Those that the function made from data, and that nothing can reach any more."""
        for at, source in enumerate(sources):
            if source.held and self._fixed[at] is None:
                self.constants[at], self._fixed[at] = source.held, wrap(source.held)
                self._kinds[at] = Kind.of(self._fixed[at])

    def insist_on(self, sources: Sequence[Source], touched: Iterable[int], forms: bool) -> None:
        """A trace that writes depends on more: on which tensors are leaves, and how they alias."""
        self._leaves = [(at, sources[at].is_leaf) for at in touched if sources[at].edge]
        self._strides = [x.form.view.strides for x in sources] if forms else None

    def find(self, arguments: Sequence[Tensor]) -> list[Tensor] | None:
        """None if they are not as the trace saw them."""
        if [self._captured.get(id(x)) for x in arguments] != self._pinned:
            return None
        tensors: list[Any] = [*arguments, *self._fixed[len(arguments) :]]
        for at, derived in self._derived:
            origin = tensors[derived.source]
            if not isinstance(derived, GradOf):
                tensors[at] = origin.detach().to(derived.device)
            elif (grad := origin._grad) is not None:
                tensors[at] = grad
            else:
                return None
        for x, (shape, dtype, device, requires_grad) in zip(tensors, self._kinds, strict=True):
            if x._link is not None:
                views.refresh(x)
            layout = x._array.layout
            if layout.shape != shape or layout.dtype is not dtype or layout.device is not device:
                return None
            if (x._edge is not None) != requires_grad:
                return None
        for at, is_leaf in self._leaves:
            if (type(tensors[at]._edge[0]) is LeafOrigin) != is_leaf:
                return None
        if self._strides and self._strides != [form_of(x).view.strides for x in tensors]:
            return None
        return None if any(tensors[at]._grad is not None for at in self._without_grad) else tensors
