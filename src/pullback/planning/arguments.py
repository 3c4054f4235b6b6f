"""How a planner's arguments reach a kernel function.

An `Operand` arrives as a `TensorRef`, and a `Scalar` as a `Value`; both are given at launch, so
their sizes and values never cause a compile. Tuples, named or not, and lists arrive as tuples of
the same. Anything else must be hashable, and specialises the kernel.
"""

from __future__ import annotations

import functools
import itertools
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from math import prod
from typing import Any

import msgspec

from pullback import lang
from pullback.backends.array import reach
from pullback.dtypes import DType, Number, bool_, float32, widened
from pullback.graph import Shape
from pullback.lang import Buffer, Builder, Term, Value
from pullback.planning.operand import Operand

_ROWS = (tuple, list)


class Scalar(msgspec.Struct, frozen=True, gc=False):
    """A number that is given at launch. Without a dtype it is a size or an index."""

    value: Number
    dtype: DType | None = None


def launch_dtype(dtype: DType) -> DType:
    """What a number for a tensor of `dtype` travels as. A launch takes no bool and no half."""
    return float32 if dtype is bool_ else widened(dtype)


def scalars(sizes: Iterable[int]) -> tuple[Scalar, ...]:
    return tuple(map(Scalar, sizes))


@dataclass(frozen=True)
class TensorRef:
    """A tensor in a kernel. The kernel is specialised on whether its last stride is 0 or 1."""

    buffer: Buffer
    shape: tuple[Value, ...]
    strides: tuple[Value, ...]

    @property
    def dtype(self) -> DType:
        return self.buffer.dtype

    def offset(self, coordinates: Sequence[Term]) -> Value:
        """The index in `buffer` of the element at these first coordinates, and 0 after them."""
        start = lang.constant(0, lang.current_builder.get().index)
        return sum(map(operator.mul, self.strides, coordinates), start)

    def load(
        self,
        coordinates: Sequence[Term],
        lanes: int = 1,
        mask: Value | None = None,
        *,
        aligned: bool = False,
    ) -> Value:
        """`lanes` elements along the last axis, from scalar `coordinates` on."""
        return self.load_at(self.offset(coordinates), lanes, mask, aligned=aligned)

    def load_at(self, offset: Value, lanes: int, mask: Value | None, *, aligned: bool) -> Value:
        if lanes == 1 or self.strides[-1].constant == 1:
            return self.buffer.load(offset, lanes, mask, aligned=aligned)
        if self.strides[-1].constant == 0 and mask is None:
            return self.buffer.load(offset).splat(lanes)
        return self.buffer.gather(offset, self._lane_offsets(lanes), mask)

    def store(
        self,
        coordinates: Sequence[Term],
        value: Value,
        mask: Value | None = None,
        *,
        aligned: bool = False,
    ) -> None:
        self.store_at(self.offset(coordinates), value, mask, aligned=aligned)

    def store_at(self, offset: Value, value: Value, mask: Value | None, *, aligned: bool) -> None:
        if value.lanes == 1 or self.strides[-1].constant == 1:
            self.buffer.store(offset, value, mask, aligned=aligned)
        else:
            self.buffer.scatter(offset, self._lane_offsets(value.lanes), value, mask)

    def _lane_offsets(self, lanes: int) -> Value:
        return lang.iota(lanes, self.strides[-1].dtype) * self.strides[-1]


class _TensorSlot(msgspec.Struct, frozen=True, gc=False):
    dtype: DType
    rank: int
    last_stride: int | None


class _ScalarSlot(msgspec.Struct, frozen=True, gc=False):
    dtype: DType | None


@dataclass
class LaunchValues:
    """The part of a launch's arguments that does not specialise its kernel."""

    operands: list[Operand] = field(default_factory=list)
    numbers: list[Number] = field(default_factory=list)
    typed: list[int] = field(default_factory=list)
    """Where among `numbers` the scalars with a dtype stand."""
    largest_index: int = 0

    def take(self, argument: object) -> object:
        """Moves values from `argument` into this, and returns the hashable rest."""
        if type(argument) is Scalar:
            self.numbers.append(value := argument.value)
            if argument.dtype is not None:
                self.typed.append(len(self.numbers) - 1)
            elif abs(value) > self.largest_index:
                self.largest_index = abs(int(value))
            return _ScalarSlot(argument.dtype)
        if type(argument) is Operand:
            self.operands.append(argument)
            self.numbers += argument.shape + argument.strides
            largest, slot = _slot_of(argument.dtype, argument.shape, argument.strides)
            self.largest_index = max(self.largest_index, largest)
            return slot
        return map_tuple(self.take, argument) if isinstance(argument, _ROWS) else argument


@functools.lru_cache(4096)
def _slot_of(dtype: DType, shape: Shape, strides: Shape) -> tuple[int, _TensorSlot]:
    """And the largest index that such a tensor needs."""
    low, high = reach(shape, strides)
    last = strides[-1] if strides and strides[-1] in (0, 1) else None
    return max(prod(shape), high - low), _TensorSlot(dtype, len(shape), last)


def declare(k: Builder, signature: object) -> Any:
    """The arguments for a kernel function, from what `LaunchValues.take` returned."""
    return _declare(k, signature, itertools.count())


def _declare(k: Builder, signature: object, positions: Iterator[int]) -> Any:
    def parameter(dtype: DType | None = None) -> Value:
        return k.parameter(dtype or k.index, operator.itemgetter(next(positions)))

    if isinstance(signature, _TensorSlot):
        shape = tuple(parameter() for _ in range(signature.rank))
        strides = [parameter() for _ in range(signature.rank)]
        if signature.last_stride is not None:
            strides[-1] = lang.constant(signature.last_stride, k.index)
        return TensorRef(k.buffer(signature.dtype), shape, tuple(strides))
    if isinstance(signature, _ScalarSlot):
        return parameter(signature.dtype)
    return map_tuple(lambda item: _declare(k, item, positions), signature)


def map_tuple(function: Callable[[Any], Any], argument: Any) -> Any:
    if not isinstance(argument, _ROWS):
        return argument
    kind: Any = tuple if type(argument) is list else type(argument)
    return tuple.__new__(kind, [function(item) for item in argument])
