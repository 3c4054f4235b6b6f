"""Running a graph's steps on tensors.

Constants, shapes and whatever follows from those alone are `Known`. They are worked out on the
host, unseen by the tape and by traces, and remembered from one call to the next. So a model's
shape arithmetic neither waits for a GPU nor stops `pb.jit`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from pullback.autodiff.mode import executed_by, no_grad, observed_by
from pullback.dtypes import DType, bfloat16, float16, float32, from_numpy
from pullback.errors import FormatError, PullbackError
from pullback.functional.autocast import autocast
from pullback.functional.creation import tensor
from pullback.graph import TensorType
from pullback.onnx.protos import CODES, Proto
from pullback.onnx.readers.registry import Reader, Role
from pullback.tensors.core import Tensor


@dataclass(frozen=True)
class Place:
    """Where steps run, and the float type that `Module.to` has put in place of the file's."""

    device: str
    retyped: tuple[DType, DType] | None = None

    def dtype(self, dtype: DType) -> DType:
        return self.retyped[1] if self.retyped and dtype is self.retyped[0] else dtype


_HOST = Place("cpu")


class Known:
    """A value on the host, which is uploaded once if an op on tensors needs it."""

    def __init__(self, array: NDArray[Any]) -> None:
        self.array = array
        self._uploads: dict[Place, Tensor] = {}

    @functools.cached_property
    def dtype(self) -> DType:
        return from_numpy(self.array.dtype)

    def at(self, place: Place) -> Tensor:
        if place not in self._uploads:
            with executed_by(None):  # Or the first trace would differ from later ones.
                dtype = place.dtype(self.dtype)
                self._uploads[place] = tensor(self.array, dtype=dtype, device=place.device)
        return self._uploads[place]


Value = Tensor | Known
Values = dict[str, Value]


def as_tensor(value: Value, place: Place) -> Tensor:
    return value.at(place) if isinstance(value, Known) else value


def _as_array(value: Value) -> NDArray[Any]:
    array = value.array if isinstance(value, Known) else value.numpy()
    return array.astype(np.float32) if array.dtype.name == "bfloat16" else array


def _type_of(value: Value, place: Place) -> TensorType:
    if isinstance(value, Known):
        return TensorType(value.array.shape, place.dtype(value.dtype))
    return TensorType(value.shape, value.dtype)


@dataclass
class Step:
    """A node. An optional input or output that is left out has the name ""."""

    label: str
    inputs: list[str]
    outputs: list[str]

    def uses(self) -> Iterator[tuple[str, Role]]:
        """The values that it reads, and how."""
        return ((name, Role.TENSOR) for name in self.inputs if name)

    def run(self, values: Values, place: Place) -> Sequence[Value | None]:
        raise NotImplementedError


@dataclass
class Operation(Step):
    reader: Reader
    attributes: dict[str, Any]
    version: int
    _last_fold: tuple[object, Sequence[Value | None]] = (None, ())

    def uses(self) -> Iterator[tuple[str, Role]]:
        return ((name, self.reader.role(i)) for i, name in enumerate(self.inputs) if name)

    def run(self, values: Values, place: Place) -> Sequence[Value | None]:
        given = [
            _prepared(values[name], self.reader.role(i), place) if name else None
            for i, name in enumerate(self.inputs)
        ]
        if self.reader.is_random or any(isinstance(x, Tensor) for x in given):
            return self._apply(given, place)
        key, results = self._last_fold
        if key != given:
            with no_grad(), autocast("cpu", enabled=False), observed_by(()), executed_by(None):
                folded = self._apply(given, _HOST)
                results = [Known(x.numpy()) if isinstance(x, Tensor) else x for x in folded]
            self._last_fold = given, results
        return results

    def _apply(self, given: list[Any], place: Place) -> list[Value | None]:
        arguments = [x.at(place) if isinstance(x, Known) else x for x in given]
        attributes = {
            name: place.dtype(x) if isinstance(x, DType) else x
            for name, x in self.attributes.items()
        }
        facts = {"version": self.version, "outputs": len(self.outputs), "device": place.device}
        results = self.reader(arguments, attributes, facts)
        return [Known(x) if isinstance(x, np.ndarray) else x for x in results]


def _prepared(value: Value, role: Role, place: Place) -> Any:
    if role is Role.TYPE:
        return _type_of(value, place)
    is_number = role is Role.NUMBER_OR_TENSOR and isinstance(value, Known) and not value.array.ndim
    if is_number or role is Role.NUMBER:
        return _as_array(value).item()
    return _as_array(value).ravel().tolist() if role is Role.LIST else value


@dataclass
class Branch(Step):
    taken: Block
    otherwise: Block

    def uses(self) -> Iterator[tuple[str, Role]]:
        yield self.inputs[0], Role.NUMBER
        for block in (self.taken, self.otherwise):
            yield from block.uses()

    def run(self, values: Values, place: Place) -> Sequence[Value | None]:
        block = self.taken if _as_array(values[self.inputs[0]]).item() else self.otherwise
        return block.run(values, place)


@dataclass
class Expansion(Step):
    """An op that runs as ONNX's own definition of it, which `define` gives for the inputs' types.

    Like pullback's own ops, it takes half types through float32 and rounds once.
    """

    define: Callable[[list[Proto]], tuple[list[str], Block]]
    _last_body: tuple[object, Any] = (None, None)

    def run(self, values: Values, place: Place) -> Sequence[Value | None]:
        given = [_widened(values[name], place) if name else None for name in self.inputs]
        types = [None if x is None else _type_of(x, place) for x in given]
        key, body = self._last_body
        if key != types:
            body = self.define([_described(x) for x in types])
            self._last_body = types, body
        inside = {name: x for name, x in zip(body[0], given, strict=False) if x is not None}
        plain = Place(place.device)  # The definition's own casts stay as they are.
        dtype = _type_of(values[self.inputs[0]], place).dtype
        results = (as_tensor(x, plain).to(dtype) for x in body[1].run(inside, plain))
        return [next(results) if name else None for name in self.outputs]


def _widened(value: Value, place: Place) -> Value:
    if not value.dtype.is_floating_point:
        return value
    x = as_tensor(value, place)
    return x.to(float32) if x.dtype in (float16, bfloat16) else x


def _described(x: TensorType | None) -> Proto:
    if x is None:
        return onnx.TypeProto()
    return onnx.helper.make_tensor_type_proto(CODES[x.dtype], x.shape)


@dataclass
class Block:
    """A graph, a branch of one, or the definition of an op."""

    steps: list[Step]
    outputs: list[str]
    constants: dict[str, Known]
    _dying: list[set[str]] = field(default_factory=list)

    def __post_init__(self) -> None:
        """Drops the steps that lead to no output, and finds where each value is last used."""
        needed, kept = set(self.outputs), []
        for step in reversed(self.steps):
            if needed.intersection(step.outputs):
                used = {name for name, _ in step.uses()}
                kept.append(step)
                self._dying.append(used.union(step.outputs) - needed)
                needed |= used
        self.steps = kept[::-1]
        self._dying.reverse()

    def uses(self) -> Iterator[tuple[str, Role]]:
        """What it reads from the graph around it."""
        own = {*self.constants, *(name for step in self.steps for name in step.outputs)}
        uses = [use for step in self.steps for use in step.uses()]
        uses += [(name, Role.TENSOR) for name in self.outputs]
        return (use for use in uses if use[0] not in own)

    def run(self, given: Mapping[str, Value], place: Place) -> list[Value]:
        values = {**given, **self.constants}
        for step, dying in zip(self.steps, self._dying, strict=True):
            results = _run_step(step, values, place)
            values.update(
                (k, x) for k, x in zip(step.outputs, results, strict=False) if x is not None
            )
            for name in dying:
                values.pop(name, None)
        return [values[name] for name in self.outputs]


def _run_step(step: Step, values: Values, place: Place) -> Sequence[Value | None]:
    try:
        results = step.run(values, place)
        if any(step.outputs[len(results) :]):
            raise FormatError(f"it gives {len(results)} outputs here, not {len(step.outputs)}")
    except PullbackError as error:
        error.args = (f"in {step.label}: {error}",)
        raise
    except (ValueError, TypeError, LookupError, ArithmeticError, AttributeError) as error:
        raise FormatError(f"{step.label} does not fit its inputs: {error}") from error
    return results
