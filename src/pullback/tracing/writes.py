"""How the stand-ins changed during a trace, to be done to a call's tensors."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from pullback.autodiff import mutation
from pullback.autodiff.record import Record
from pullback.backends import Array
from pullback.backends.interrupts import delays_interrupts
from pullback.compiler.runner import Finish
from pullback.tensors.core import Tensor, wrap
from pullback.tensors.links import SNAPSHOT, root_of, source_of
from pullback.tracing.stand_ins import UNREAD, Source


class _Write(NamedTuple):
    source: int
    value: int
    """Its place among the values that are written, or among the outputs if it has a history."""


class Writes:
    def __init__(
        self, sources: Mapping[int, Source], values: list[Array], outputs: list[Tensor]
    ) -> None:
        """Adds what is written to `values`, or to `outputs` if it has a history."""
        self._written = [at for at, source in sources.items() if source.is_written]
        self.assigned: list[_Write] = []
        self._tracked: list[_Write] = []
        self._grads: list[_Write] = []
        self._added_to: list[_Write] = []
        self._cleared: list[int] = []
        self._unread_grads: list[int] = []
        self._toggled: list[int] = []
        for at, source in sources.items():
            self._note_value(at, source, values, outputs)
            self._note_grad(at, source, values)
        self._changed = [at for at, _ in self.assigned + self._tracked]
        self.touched = self._changed + [at for at, _ in self._grads + self._added_to]
        """The sources for which it matters whether they are leaves."""

    def _note_value(
        self, at: int, source: Source, values: list[Array], outputs: list[Tensor]
    ) -> None:
        x = source.stand_in
        if x._edge is not None and isinstance(x._edge[0], Record):
            self._tracked.append(_Write(at, len(outputs)))
            outputs.append(x)
            return
        if x._array is not source.array and not source.has_new_data:
            self.assigned.append(_Write(at, len(values)))
            values.append(x._array)
        if (x._edge is None) != (source.edge is None):
            self._toggled.append(at)

    def _note_grad(self, at: int, source: Source, values: list[Array]) -> None:
        grad, before = source.stand_in._grad, source.grad
        if grad is UNREAD or grad is before:
            return
        if before is UNREAD:
            self._unread_grads.append(at)
        if grad is None:
            self._cleared.append(at)
            return
        link = None if before is UNREAD or before is None else before._link
        is_added_to = link is not None and link.tie is SNAPSHOT and link.seen is None
        (self._added_to if is_added_to else self._grads).append(_Write(at, len(values)))
        values.append(grad._array)

    def clash(self, tensors: Sequence[Tensor]) -> bool:
        """Whether a write would show in another of a call's tensors, unknown to the trace."""
        if not self._changed:
            return False
        for x in tensors:
            if x._link is not None and x._link.source is not None:
                break
        else:
            if not self._written or len({*map(id, tensors)}) == len(tensors):
                return False
        roots = [id(root_of(tensors[at])) for at in self._changed]
        changed = set(self._changed)
        followed = {id(_followed(x)) for at, x in enumerate(tensors) if at not in changed}
        reached = {id(x) for at in changed for x in _reached(tensors[at])}
        return len({*roots}) < len(roots) or not followed.isdisjoint(reached)

    def prepare(self, tensors: Sequence[Tensor]) -> None:
        """Checks the tensors, and frees the gradients that are replaced unread."""
        for at in self._changed:
            if tensors[at]._link is not None:
                is_tracked = any(at == write.source for write in self._tracked)
                mutation.check_writable("jit", tensors[at], is_tracked)
        for at in self._unread_grads:
            tensors[at]._grad = None

    def apply(
        self,
        tensors: Sequence[Tensor],
        values: Sequence[Array],
        outputs: Sequence[Tensor],
        finish: Finish,
    ) -> None:
        """Ctrl-C lands between lines of Python, so `finish` rebinds the plain tensors."""
        writes: list[tuple[Tensor, str, object]] = []
        linked = []
        for at, value in self.assigned:
            if (x := tensors[at])._link is None or source_of(x) is None:
                writes.append((x, "_array", values[value]))
            else:
                linked.append((x, wrap(values[value])))
        writes += [(tensors[at], "_grad", wrap(values[value])) for at, value in self._grads]
        writes += [(tensors[at], "_grad", None) for at in self._cleared]
        write = delays_interrupts(self._write) if linked or self._tracked else self._write
        write(tensors, values, outputs, writes, linked, finish)

    def _write(
        self,
        tensors: Sequence[Tensor],
        values: Sequence[Array],
        outputs: Sequence[Tensor],
        writes: list[tuple[Tensor, str, object]],
        linked: list[tuple[Tensor, Tensor]],
        finish: Finish,
    ) -> None:
        finish(itertools.starmap(setattr, writes))
        for at in self._written:
            mutation.note_change(tensors[at])
        for x, new in linked:
            mutation.write("jit", x, new, is_tracked=False)
        for at, value in self._tracked:
            mutation.write("jit", tensors[at], outputs[value], is_tracked=True)
        for at, value in self._added_to:
            mutation.replace_grad(tensors[at], wrap(values[value]))
        for at in self._toggled:
            x = tensors[at]
            x.requires_grad_() if x._edge is None else x.detach_()


def _followed(x: Tensor) -> Tensor:
    """The furthest tensor whose changes show in `x`."""
    while (source := source_of(x)) is not None and x._link and x._link.tie is not SNAPSHOT:
        x = source
    return x


def _reached(x: Tensor) -> list[Tensor]:
    source = source_of(x)
    return [x] if source is None else [x, *_reached(source)]
