"""Tracing for `jit`: a function runs on stand-ins, and changes no tensor of the caller's."""

from __future__ import annotations

import operator
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

from pullback.autodiff import views
from pullback.autodiff.mode import executed_by
from pullback.autodiff.record import Edge, LeafOrigin, OutsideOrigin
from pullback.autodiff.recorder import StagingRecorder
from pullback.autodiff.varying import Formula, Varying, formula_of
from pullback.backends import Array, Device, get_device
from pullback.dtypes import DType, Number
from pullback.errors import AutodiffError
from pullback.graph import Leaf, Node, Op, TensorIr, TensorType
from pullback.ops.movement import Reshape, Slice, Transfer
from pullback.tensors.core import Tensor, wrap
from pullback.tensors.links import NONE, Form, Link, follows_source, form_of, new_link, root_of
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
    is_leaf: bool
    form: Form
    held: Array | None = None
    """Its value, if the function reached it other than as an argument."""
    grad: Tensor | None = UNREAD
    is_written: bool = False
    """Whether an in-place op has reached it, and not only `assign`."""
    has_new_data: bool = False
    """Whether its `.data` has been set."""

    def tensor(self) -> Tensor | None:
        return None if self.real is None else self.real()


class Tracer(StagingRecorder):
    """Gives each outside tensor a stand-in: a leaf that takes its ops, gradient and assignments."""

    def __init__(self, arguments: Sequence[Tensor], log: Log, takes_varying: bool) -> None:
        super().__init__()
        self.has_written = self.has_varying = False
        self._takes_varying = takes_varying
        self._views: dict[Tensor, Tensor] = {}
        self.script = Script()
        self.sources: list[Source] = []
        self.numbers: dict[tuple[DType, Device], Numbers] = {}
        self._log = log
        self._scalars: dict[Numbers, list[TensorIr]] = {}
        self._by_stand_in: dict[int, int] = {}
        self._by_real = {id(x): self._add_source(Kind.of(x), x) for x in arguments}

    def _add_source(
        self, kind: Kind, real: Tensor | None, derived: GradOf | Moved | None = None
    ) -> Source:
        x = wrap(self.leaf(kind, kind.device))
        is_leaf = real is None or real._edge is None or isinstance(real._edge[0], LeafOrigin)
        if kind.requires_grad:
            x._edge = LeafOrigin(x) if is_leaf else OutsideOrigin(), 0
        form = form_of(x if real is None else real)
        x._grad = UNREAD
        if form.view.strides != form_of(x).view.strides:
            x._link = new_link(NONE, x, None, form, holds=False)
        self._by_stand_in[id(x)] = len(self.sources)
        reference = None if real is None else weakref.ref(real)
        self.sources.append(Source(kind, x, x._array, x._edge, derived, reference, is_leaf, form))
        return self.sources[-1]

    def stand_in(self, x: Tensor) -> Tensor:
        if self.owns(x._array):
            return x
        source = self._by_real.get(id(x))
        if source is None or source.tensor() is not x:  # Ids of dead tensors are used again.
            if x in self._views or follows_source(x):
                return self._stand_in_view(x)
            source = self._by_real[id(x)] = self._add_source(Kind.of(views.settle(x)), x)
        source.held = x._array
        return source.stand_in

    def _stand_in_view(self, x: Tensor) -> Tensor:
        """A view from outside is taken again, so that it sees the trace's writes and gradients."""
        if x not in self._views:
            link = cast(Link, x._link)
            tie, source = link.tie, cast(Tensor, link.source)
            self.expect(lambda log: x._link is link and link.source is source and follows_source(x))
            self._views[x] = views.retaken(self.stand_in(source), tie, link.steps, link.form)
        return self._views[x]

    def note_write(self, x: Tensor) -> None:
        self.has_written = True
        if (number := self._by_stand_in.get(id(root_of(x)))) is not None:
            self.sources[number].is_written = True

    def note_set_data(self, x: Tensor, value: Tensor) -> None:
        if (number := self._by_stand_in.get(id(x))) is not None:
            self.sources[number].has_new_data = True

    def finish(self) -> None:
        """Brings up to date all that the call may write back."""
        for x in [source.stand_in for source in self.sources]:
            if views.current(x)._grad is not UNREAD and x._grad is not None:
                views.current(x._grad)

    def grad_of(self, x: Tensor) -> Tensor | None:
        x = self.stand_in(x)
        if x._grad is UNREAD:
            number = self._by_stand_in[id(x)]
            real, x._grad = self.sources[number].tensor(), None
            if real is not None and (grad := real._grad) is not None:
                x._grad = self._add_source(
                    Kind.of(views.settle(grad)), grad, GradOf(number)
                ).stand_in
            self.sources[number].grad = x._grad
        return x._grad

    def run(self, op: Op, arrays: list[Array], device: Device) -> list[Array]:
        if not isinstance(op, Transfer):
            return super().run(op, arrays, device)
        return [self._moved(op, self.value(arrays[0]))]

    def _moved(self, op: Transfer, value: TensorIr) -> Array:
        """An outside tensor is moved for each call. A scalar is computed again on the device."""
        device = get_device(op.destination)
        for number, source in enumerate(self.sources):
            if self.value(source.array) == value and not source.kind.requires_grad:
                moved = Moved(number, op.destination)
                return self._add_source(source.kind._replace(device=device), None, moved).array
        node = next((node for node in reversed(self.nodes) if value in node.outputs), None)
        if node is None or value.shape or op.source != "cpu" or isinstance(node.op, Leaf):
            raise AutodiffError(
                f"jit: a function runs on one device, but this one moves a tensor from {op.source} "
                f"to {op.destination}. Only scalars, arguments and other outside tensors that need "
                "no gradient can be moved; make the others on the device"
            )
        inputs = [self._moved(op, x) for x in node.inputs]
        return super().run(node.op, inputs, device)[node.outputs.index(value)]

    def number(self, read: Callable[[], Number], dtype: DType, device: Device) -> Tensor:
        return self.feed(self.sample(read), dtype, device)

    def feed(self, formula: Formula, dtype: DType, device: Device) -> Tensor:
        numbers = self.numbers.setdefault((dtype, device), Numbers(dtype, device))
        numbers.formulas.append(formula)
        value = self.new_value(TensorType((), dtype), device)
        self._scalars.setdefault(numbers, []).append(value)
        return wrap(self.placeholder(value, device))

    def varying(self, read: Callable[[], Any]) -> Any:
        return self.vary(self.sample(read), (float,))

    def vary(self, formula: Formula, kinds: tuple[type, ...] = (int, float)) -> Any:
        """A number that each call computes anew, if it can be one; or else a choice."""
        value = formula(self._log)
        if not (self._takes_varying and type(value) in kinds):
            self.expect(formula)
            return value
        self.has_varying = True
        self.expect(lambda log: type(formula(log)))
        return Varying(self, formula, value)

    def choice(self, read: Callable[[], Any]) -> Any:
        return self._step(lambda log: read(), is_choice=True)

    def expect(self, test: Formula) -> Any:
        with executed_by(None):
            return self.script.expect(test, self._log)

    def effect(self, action: Callable[..., object], *values: Any) -> None:
        formulas = [*map(formula_of, values)]
        self._step(lambda log: action(*[formula(log) for formula in formulas]))

    def sample(self, read: Callable[[], Any]) -> Formula:
        self._step(lambda log: read())
        return operator.itemgetter(self.script.logged - 1)

    def _step(self, act: Formula, *, is_choice: bool = False) -> Any:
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
