"""The ops that fusion makes. They exist only between the compiler's passes and its planner.

A fused step rounds as its op would, so fusion changes no bit of an elementwise result.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from pullback import lang
from pullback.dtypes import DType, Number, widened
from pullback.graph import Op, Shape, TensorType, Typed
from pullback.lang import Value
from pullback.ops.elementwise import Elementwise
from pullback.ops.sampling import GridSample

_T = TypeVar("_T")


class Step(NamedTuple):
    op: Elementwise
    arguments: tuple[int, ...]
    compute: DType
    dtypes: tuple[DType, ...]
    """Of its results."""


@dataclass(frozen=True)
class Formula:
    """Elementwise steps over numbered values: first its arguments, and then each result."""

    steps: tuple[Step, ...]
    results: tuple[int, ...]

    def __call__(self, *arguments: Value) -> list[Value]:
        values = list(arguments)
        read = {number for step in self.steps for number in step.arguments}
        for op, numbers, compute, dtypes in self.steps:
            found = op.formula(*(values[number].to(compute) for number in numbers))
            for value, dtype in zip(found if len(dtypes) > 1 else [found], dtypes, strict=True):
                values.append(rounded(value, dtype) if len(values) in read else value)
        return [values[number] for number in self.results]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.steps, self.results))

    @property
    def name(self) -> str:
        """For its kernel, from its first few kinds of op."""
        kinds = list(dict.fromkeys(_kind(step.op).lower() for step in self.steps))
        return "_".join(kinds[:3] + ["etc"] * (len(kinds) > 3)) or "copy"


def _kind(op: Op) -> str:
    of = getattr(op, "of", None)
    return op.name if of is None else f"d{of.name}"


def rounded(value: Value, dtype: DType) -> Value:
    """`value` as it would be after a trip through memory of type `dtype`."""
    if dtype is widened(dtype):
        return value.to(dtype)
    memory = lang.current_builder.get().local(dtype, value.lanes)
    memory.store(0, value)
    return memory.load(0, value.lanes)


class Constant(NamedTuple):
    """A number that is given at launch, so that kernels which differ only in it are one."""

    value: Number
    dtype: DType


class Window(NamedTuple):
    """A box within a map's shape."""

    starts: Shape
    shape: Shape


class Map(Op, frozen=True):
    """A formula at each element of `shape`.

    Its arguments are the inputs, then the constants, and then for each window whether the element
    is inside. An input broadcasts to the shape, or else to its window and is 0 outside that.
    """

    shape: Shape
    formula: Formula
    dtypes: tuple[DType, ...]
    constants: tuple[Constant, ...] = ()
    windows: tuple[Window, ...] = ()
    placed: tuple[int | None, ...] = ()
    """For each input, the number of its window."""

    def output_types(self, *inputs: Typed) -> tuple[TensorType, ...]:
        return tuple(TensorType(self.shape, dtype) for dtype in self.dtypes)

    def __repr__(self) -> str:
        return f"Map({' '.join(_kind(step.op) for step in self.formula.steps)})"


class Maps(Op, frozen=True):
    """Maps that share a formula, on tensors of any sizes. Their inputs and outputs are in a row."""

    members: tuple[Map, ...]

    def output_types(self, *inputs: Typed) -> tuple[TensorType, ...]:
        return tuple(x for member in self.members for x in member.output_types())

    def __repr__(self) -> str:
        return f"{len(self.members)} × {self.members[0]!r}"


class Samples(Op, frozen=True):
    """Samples of one type, taken in one kernel. The inputs are an image and a grid for each."""

    members: tuple[GridSample, ...]

    def output_types(self, *inputs: Typed) -> tuple[TensorType, ...]:
        return tuple(map(GridSample.infer, self.members, inputs[::2], inputs[1::2]))

    def __repr__(self) -> str:
        return f"Samples({len(self.members)})"


class WithPrologue(Op, frozen=True):
    """`core`, with its input number `position` computed by `map` as it is read.

    Its inputs are the other inputs of `core`, and then those of `map`.
    """

    core: Op
    position: int
    map: Map

    def split(self, inputs: Sequence[_T]) -> tuple[list[_T], list[_T]]:
        at = len(inputs) - len(self.map.placed)
        return list(inputs[:at]), list(inputs[at:])

    def output_types(self, *inputs: Typed) -> tuple[TensorType, ...]:
        own, _ = self.split(inputs)
        own.insert(self.position, *self.map.output_types())
        return self.core.output_types(*own)

    def __repr__(self) -> str:
        return f"{self.core!r} of {self.map!r}"


class WithEpilogue(Op, frozen=True):
    """`core`, with `map` applied to its results as they are written.

    Its inputs are those of `core`, and then the other inputs of `map`. Its outputs are those of
    `map`, and then those of `core` that are `kept`.
    """

    core: Op
    map: Map
    feeds: tuple[int | None, ...]
    """For each input of `map`, which output of `core` it is."""
    kept: tuple[int, ...]

    def split(self, inputs: Sequence[_T]) -> tuple[list[_T], list[_T]]:
        at = len(inputs) - self.feeds.count(None)
        return list(inputs[:at]), list(inputs[at:])

    def output_types(self, *inputs: Typed) -> tuple[TensorType, ...]:
        own = self.core.output_types(*self.split(inputs)[0])
        return (*self.map.output_types(), *(own[number] for number in self.kept))

    def __repr__(self) -> str:
        return f"{self.core!r} then {self.map!r}"
