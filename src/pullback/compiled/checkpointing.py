"""Trading time for memory: values that the tape would save are computed again instead."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple, ParamSpec, TypeVar

from pullback.autodiff import dispatch
from pullback.autodiff.mode import Observer, mode, observed_by, restores_mode
from pullback.autodiff.record import Edge, Record, Saved
from pullback.autodiff.weak import WeakMap
from pullback.backends import Array, Device
from pullback.graph import Op
from pullback.ops.movement import Barrier
from pullback.tensors.core import Tensor

_P = ParamSpec("_P")
_R = TypeVar("_R")


class _Step(NamedTuple):
    op: Op
    device: Device
    inputs: list[int]
    tracked: list[bool]
    """Whether a gradient flows to each input."""
    outputs: range


class Segment(Observer):
    """Writes down the ops of a function, and keeps only the values that it takes from outside.

    Running those ops again needs no Python of the user's, so random numbers repeat, and running
    statistics are updated once.
    """

    def __init__(self) -> None:
        self.outside: dict[tuple[Array, Edge | None], int] = {}
        self._steps: list[_Step] = []
        self._made: WeakMap[Array, int] = WeakMap()
        self._count = 0
        self._deferred: list[weakref.ref[Deferred]] = []

    def observe(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        numbers = list(map(self._number, inputs))
        made = range(self._count, self._count + len(outputs))
        self._count = made.stop
        for output, number in zip(outputs, made, strict=True):
            self._made[output._array] = number
        tracked = [mode.grad_enabled and x._edge is not None for x in inputs]
        self._steps.append(_Step(op, outputs[0]._array.layout.device, numbers, tracked, made))
        record = next((x._edge[0] for x in outputs if x._edge), None)
        if isinstance(record, Record) and isinstance(record.saved, list):
            numbers = [*numbers, *made]
            record.saved = Deferred(self, [(name, at, numbers[at]) for name, at, _ in record.saved])
            self._deferred.append(weakref.ref(record.saved))

    def _number(self, x: Tensor) -> int:
        if (number := self._made.get(x._array)) is not None:
            return number
        self._count += 1
        return self.outside.setdefault((x._array, x._edge), self._count - 1)

    def recompute(self, restore: Callable[[Array, Edge | None], Tensor]) -> dict[int, Tensor]:
        """The values that records still wait for, from the tensors that `restore` makes."""
        needed = {n for x in self._waiting() for _, _, n in x.numbers}
        steps = []
        for step in reversed(self._steps):
            if not needed.isdisjoint(step.outputs):
                steps.append((step, set(step.inputs) - needed))
                needed.update(step.inputs)
        values = {
            number: dispatch.apply(Barrier(), restore(*key))
            for key, number in self.outside.items()
            if number in needed
        }
        for step, dying in reversed(steps):
            values.update(zip(step.outputs, _run(step, values), strict=True))
            for number in dying:
                del values[number]
        return values

    def fill(self) -> None:
        """Gives the records their values."""
        with observed_by(tuple(x for x in mode.observers if x is not self)):
            values = self.recompute(lambda array, _: dispatch.wrap(array))
        for x in self._waiting():
            x.values = [(name, at, values[n]._array) for name, at, n in x.numbers]

    def _waiting(self) -> list[Deferred]:
        alive = (reference() for reference in self._deferred)
        return [x for x in alive if x is not None and x.values is None]


def _run(step: _Step, values: dict[int, Tensor]) -> list[Tensor]:
    if not step.inputs:
        return [dispatch.create(step.op, step.device)]
    pairs = zip(map(values.__getitem__, step.inputs), step.tracked, strict=True)
    return dispatch.apply_all(step.op, [x if on else dispatch.wrap(x._array) for x, on in pairs])


class Deferred:
    """A record's saved values, which are made when it first looks at them."""

    def __init__(self, segment: Segment, numbers: list[tuple[str, int, int]]) -> None:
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
