"""Tracing for `jit`: a function runs on stand-ins, and changes no tensor of the caller's."""

from __future__ import annotations

import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from pullback.autodiff.mode import executed_by
from pullback.autodiff.record import Edge
from pullback.backends import Array, Device, get_device
from pullback.dtypes import DType, Number
from pullback.errors import AutodiffError
from pullback.graph import Leaf, Node, Op, TensorIr, TensorType
from pullback.ops.movement import Reshape, Slice, Transfer
from pullback.tensors.core import Tensor, wrap
from pullback.tracing.recorder import StagingRecorder
from pullback.tracing.script import Log, Numbers, Script
from pullback.tracing.signature import Kind

UNREAD = cast(Tensor, object())
"""The `.grad` of a stand-in, until it is set or the function asks for the caller's."""


class GradOf(NamedTuple):
    source: int


class Moved(NamedTuple):
    source: int
    device: str


@dataclass(eq=False)
class Source:
    """A tensor that the function took from outside, and its stand-in as that began."""

    kind: Kind
    stand_in: Tensor
    array: Array
    edge: Edge | None
    derived: GradOf | Moved | None
    real: weakref.ref[Tensor] | None
    """What it is in the call that is traced."""
    held: Array | None = None
    """Its value, if the function reached it other than as an argument."""
    grad: Tensor | None = UNREAD

    def tensor(self) -> Tensor | None:
        return None if self.real is None else self.real()


class Tracer(StagingRecorder):
    """Gives each outside tensor a stand-in: a leaf that takes its ops, gradient and assignments."""

    def __init__(self, arguments: Sequence[Tensor], log: Log) -> None:
        super().__init__()
        self.script = Script()
        self.sources: list[Source] = []
        self.numbers: dict[tuple[DType, Device], Numbers] = {}
        self._log = log
        self._scalars: dict[Numbers, list[TensorIr]] = {}
        self._by_stand_in: dict[int, int] = {}
        self._by_array: dict[Array, int] = {}
        self._by_real = {id(x): self._add_source(Kind.of(x), x) for x in arguments}

    def _add_source(
        self, kind: Kind, real: Tensor | None, derived: GradOf | Moved | None = None
    ) -> Source:
        with executed_by(None):
            x = wrap(self.leaf(kind, kind.device)).requires_grad_(kind.requires_grad)
        x._grad = UNREAD
        self._by_stand_in[id(x)] = self._by_array[x._array] = len(self.sources)
        reference = None if real is None else weakref.ref(real)
        self.sources.append(Source(kind, x, x._array, x._edge, derived, reference))
        return self.sources[-1]

    def stand_in(self, x: Tensor) -> Tensor:
        if self.owns(x._array):
            return x
        source = self._by_real.get(id(x))
        if source is None or source.tensor() is not x:  # Ids of dead tensors are used again.
            source = self._by_real[id(x)] = self._add_source(Kind.of(x), x)
        source.held = x._array
        return source.stand_in

    def grad_of(self, x: Tensor) -> Tensor | None:
        x = self.stand_in(x)
        if x._grad is UNREAD:
            number = self._by_stand_in[id(x)]
            real, x._grad = self.sources[number].tensor(), None
            if real is not None and (grad := real._grad) is not None:
                x._grad = self._add_source(Kind.of(grad), grad, GradOf(number)).stand_in
            self.sources[number].grad = x._grad
        return x._grad

    def run(self, op: Op, arrays: list[Array], device: Device) -> list[Array]:
        if not isinstance(op, Transfer):
            return super().run(op, arrays, device)
        number = self._by_array.get(arrays[0])
        if number is None or self.sources[number].kind.requires_grad:
            raise AutodiffError(
                f"jit: a function runs on one device, but this one moves a tensor from {op.source} "
                f"to {op.destination}. Only arguments and other outside tensors that need no "
                "gradient can be moved; make the others on the device"
            )
        kind = self.sources[number].kind._replace(device=get_device(op.destination))
        return [self._add_source(kind, None, Moved(number, op.destination)).array]

    def number(self, read: Callable[[], Number], dtype: DType, device: Device) -> Tensor:
        numbers = self.numbers.setdefault((dtype, device), Numbers(dtype, device))
        numbers.steps.append(len(self.script))
        self._step(read)
        value = self.new_value(TensorType((), dtype), device)
        self._scalars.setdefault(numbers, []).append(value)
        return wrap(self.placeholder(value, device))

    def choice(self, read: Callable[[], Any]) -> Any:
        return self._step(read, is_choice=True)

    def effect(self, action: Callable[[], object]) -> None:
        self._step(action)

    def _step(self, act: Callable[[], Any], *, is_choice: bool = False) -> Any:
        with executed_by(None):  # A replay has no tracer either.
            return self.script.add(act, self._log, is_choice=is_choice)

    def define_numbers(self) -> dict[TensorIr, Numbers]:
        """Puts first the nodes that take each number from its vector, and returns those vectors."""
        nodes, vectors = [], {}
        for numbers, scalars in self._scalars.items():
            vector = self.new_value(TensorType((len(scalars),), numbers.dtype), numbers.device)
            vectors[vector] = numbers
            nodes.append(Node(Leaf(vector.shape, vector.dtype), (), (vector,)))
            for at, scalar in enumerate(scalars):
                one = self.new_value(TensorType((1,), numbers.dtype), numbers.device)
                nodes.append(Node(Slice((at,), (1,), (1,)), (vector,), (one,)))
                nodes.append(Node(Reshape(()), (one,), (scalar,)))
        self.nodes[:0] = nodes
        return vectors
