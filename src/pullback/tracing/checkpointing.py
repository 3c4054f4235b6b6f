"""Trading time for memory: values that the tape would save are computed again instead."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import ParamSpec, TypeVar

from pullback.autodiff import dispatch
from pullback.autodiff.custom import CustomCall
from pullback.autodiff.mode import Observer, mode, observed_by, restores_mode
from pullback.autodiff.record import Edge, Record, Saved
from pullback.autodiff.recorder import Recorder, run_node
from pullback.backends import Array
from pullback.graph import Op, TensorId, TensorIr
from pullback.ops.movement import Barrier
from pullback.tensors.core import Tensor, wrap

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Segment(Recorder, Observer):
    """Writes down the ops of a function, and keeps only the values that it takes from outside.

    Running those ops again needs no Python of the user's, so random numbers repeat, and running
    statistics are updated once.
    """

    def __init__(self) -> None:
        super().__init__()
        self.outside: dict[tuple[Array, Edge | None], TensorIr] = {}
        self._tracked: list[list[bool]] = []
        """For each node, whether a gradient flows to each input."""
        self._deferred: list[weakref.ref[Deferred]] = []

    def observe(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        given = tuple(map(self._read, inputs))
        values = given + self.note(op, given, [x._array for x in outputs])
        self._tracked.append([mode.grad_enabled and x._edge is not None for x in inputs])
        record = next((x._edge[0] for x in outputs if x._edge), None)
        if isinstance(record, Record) and isinstance(record.saved, list):
            record.saved = Deferred(
                self, [(name, at, values[at].id) for name, at, _ in record.saved]
            )
            self._deferred.append(weakref.ref(record.saved))

    def note_untracked_write(self, x: Tensor, value: Tensor, keeps_tangent: bool) -> None:
        self.values.discard(value._array)  # Its ops would not give its history, so it is kept.

    def note_custom(self, call: CustomCall) -> None:
        for x in call.outputs:
            self.values.discard(x._array)

    def _read(self, x: Tensor) -> TensorIr:
        known = self.values.get(x._array) or self.outside.get((x._array, x._edge))
        if known is None:
            known = self.outside[x._array, x._edge] = self.new_value(x, x._array.layout.device)
        return known

    def recompute(self, restore: Callable[[Array, Edge | None], Tensor]) -> dict[TensorId, Tensor]:
        """The values that records still wait for, from the tensors that `restore` makes."""
        needed = {n for x in self._waiting() for _, _, n in x.numbers}
        steps = []
        for node, tracked in zip(self.nodes[::-1], self._tracked[::-1], strict=True):
            if any(out.id in needed for out in node.outputs):
                read = {x.id for x in node.inputs}
                steps.append((node, tracked, read - needed))
                needed |= read
        values = {
            value.id: dispatch.apply(Barrier(), restore(*key))
            for key, value in self.outside.items()
            if value.id in needed
        }
        for node, tracked, dying in reversed(steps):
            pairs = zip((values[x.id] for x in node.inputs), tracked, strict=True)
            inputs = [x if is_tracked else wrap(x._array) for x, is_tracked in pairs]
            values.update(run_node(node, inputs, self.devices[node.outputs[0].id]))
            for key in dying:
                del values[key]
        return values

    def fill(self) -> None:
        """Gives the records their values."""
        with observed_by(tuple(x for x in mode.observers if x is not self)):
            values = self.recompute(lambda array, _: wrap(array))
        for x in self._waiting():
            x.values = [(name, at, values[n]._array) for name, at, n in x.numbers]

    def _waiting(self) -> list[Deferred]:
        alive = (reference() for reference in self._deferred)
        return [x for x in alive if x is not None and x.values is None]


class Deferred:
    """A record's saved values, which are made when it first looks at them."""

    def __init__(self, segment: Segment, numbers: list[tuple[str, int, TensorId]]) -> None:
        self.segment, self.numbers = segment, numbers
        self.values: list[Saved] | None = None

    def __iter__(self) -> Iterator[Saved]:
        if self.values is None:
            self.segment.fill()
        return iter(self.values or ())


@restores_mode
def checkpoint(fn: Callable[_P, _R], /, *args: _P.args, **kwargs: _P.kwargs) -> _R:
    """`fn(*args, **kwargs)`, keeping only its inputs. The backward pass computes the rest again."""
    dispatch.check_callable("checkpoint", fn)
    if not mode.grad_enabled:
        return fn(*args, **kwargs)
    with observed_by((*mode.observers, Segment())):
        return fn(*args, **kwargs)
