"""How kernels see a grid, and the other tensors that have something for each of its points.

Such a tensor is viewed as (components or channels, sample, *point axes).
"""

import functools
from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

from pullback import lang
from pullback.kernels.common.mapping import Position
from pullback.kernels.sampling.taps import Footprint, Rule, locate
from pullback.lang import Builder, Term, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.operand import MANY_CHANNELS, Operand, collapse

T = TypeVar("T", Operand, TensorRef)
N = TypeVar("N", Scalar, Value)


def has_channel_vectors(x: Operand) -> bool:
    """Whether (N, C, *spatial) has enough channels, and adjacent, to be read in vectors of them."""
    return x.shape[1] >= MANY_CHANNELS and x.strides[1] == 1


class Field(NamedTuple, Generic[T]):
    """A vector for each point: a grid, its directions laid end to end, or its gradient."""

    tensor: T
    components: int
    interleaved: bool
    """Whether the points of a row lie one after another, and can be moved in whole vectors."""


def field(x: Operand, *, is_gpu: bool) -> Field[Operand]:
    count = x.shape[0]
    if is_gpu:
        return Field(x, count, count == 2 and x.move_axis(0, -1).has_aligned_vectors(2))
    return Field(x, count, count in (2, 3) and (x.strides[0], x.strides[-1]) == (1, count))


def load_field(x: Field[TensorRef], at: Position) -> list[Value]:
    tensor, count, lanes = x.tensor, x.components, at.lanes
    if not x.interleaved or at.mask is not None:
        return [tensor.load((c, *at.coordinates), lanes, at.mask) for c in range(count)]
    is_gpu = lang.current_builder.get().target.is_gpu
    run = tensor.buffer.load(tensor.offset((0, *at.coordinates)), count * lanes, aligned=is_gpu)
    return [lang.shuffle(run, run, range(c, count * lanes, count)) for c in range(count)]


def store_field(x: Field[TensorRef], at: Position, values: Sequence[Value]) -> None:
    tensor, count, lanes = x.tensor, x.components, at.lanes
    values = [value.splat(lanes) for value in values]
    if not x.interleaved or at.mask is not None:
        for c, value in enumerate(values):
            tensor.store((c, *at.coordinates), value, at.mask)
        return
    front, back = joined(values[:2]), joined([values[-1]] * 2)
    run = lang.shuffle(front, back, (c * lanes + i for i in range(lanes) for c in range(count)))
    is_gpu = lang.current_builder.get().target.is_gpu
    tensor.buffer.store(tensor.offset((0, *at.coordinates)), run, aligned=is_gpu)


def joined(vectors: Sequence[Value]) -> Value:
    """A power-of-two number of vectors, laid end to end."""
    if len(vectors) == 1:
        return vectors[0]
    a, b = joined(vectors[: len(vectors) // 2]), joined(vectors[len(vectors) // 2 :])
    return lang.shuffle(a, b, range(2 * a.lanes))


class Points(NamedTuple, Generic[T, N]):
    """All that decides the taps and weights of each point."""

    rule: Rule
    sizes: tuple[N, ...]
    """The image's spatial shape."""
    grid: Field[T]
    directions: Field[T] | None


KernelPoints = Points[TensorRef, Value]
PlannedPoints = Points[Operand, Scalar]


def load_directions(points: KernelPoints, at: Position) -> list[list[Value]]:
    """Each direction, with its components in the order of the axes."""
    if points.directions is None:
        return []
    steps, rank = load_field(points.directions, at), len(points.sizes)
    return [steps[start : start + rank][::-1] for start in range(0, len(steps), rank)]


def load_point(
    points: KernelPoints, at: Position, components: Sequence[Value] | None = None
) -> list[list[Value]]:
    """What places a point: its origin, its coordinates and its directions, in the axes' order.

    `components` are the grid's, if they have been loaded.
    """
    rule, rank = points.rule, len(points.sizes)
    origin = [lang.constant(0, rule.index)] * rank
    if rule.coordinates == "displacement":
        *outer, first = at.coordinates[-rank:]
        origin = [*outer, first.to(rule.index) + lang.iota(at.lanes, rule.index)]
    coordinates = [*reversed(components or load_field(points.grid, at))]
    return [origin, coordinates, *load_directions(points, at)]


def footprint_of(k: Builder, points: KernelPoints, point: Sequence[Sequence[Value]]) -> Footprint:
    origin, coordinates, *directions = point
    footprint = locate(k, points.rule, coordinates, origin, points.sizes)
    return functools.reduce(Footprint.along, directions, footprint)


def load_footprint(k: Builder, points: KernelPoints, at: Position) -> Footprint:
    return footprint_of(k, points, load_point(points, at))


def merge_point_axes(views: Sequence[Operand]) -> list[Operand]:
    """Merges the point axes that run on in all views, so that short rows still fill vectors."""
    merged = collapse([x.with_axes(x.axes()[2:]) for x in views])
    return [x.with_axes(x.axes()[:2] + m.axes()) for x, m in zip(views, merged, strict=True)]


class Spill:
    """Parks a CPU's vectors on the stack, so that a loop can take their lanes one by one."""

    def __init__(self, k: Builder) -> None:
        self._k = k
        self._arrays: dict[int, lang.Buffer] = {}

    def park(self, value: Value) -> Value:
        if value.lanes > 1 and value.constant is None and value.id not in self._arrays:
            self._arrays[value.id] = self._k.local(value.dtype, value.lanes)
            self._arrays[value.id].store(0, value)
        return value

    def lane(self, value: Value, lane: Term) -> Value:
        return self._arrays[value.id][lane] if value.id in self._arrays else value[0]
