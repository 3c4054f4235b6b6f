"""The views on which the kernels of separable maps work."""

from collections.abc import Mapping
from itertools import groupby
from typing import Generic, NamedTuple, TypeVar

from pullback.graph import Shape
from pullback.lang import Value
from pullback.planning.arguments import TensorRef
from pullback.planning.operand import Operand, channels_last, collapse, is_channels_last

_Map = TypeVar("_Map")


class Views(NamedTuple, Generic[_Map]):
    """An input and an output, with the map of each axis: None for one that passes through."""

    x: Operand
    out: Operand
    maps: tuple[_Map | None, ...]

    def move_axis(self, source: int, destination: int) -> "Views[_Map]":
        maps = list(self.maps)
        maps.insert(destination % len(maps), maps.pop(source))
        x, out = (view.move_axis(source, destination) for view in (self.x, self.out))
        return Views(x, out, tuple(maps))


def result_order(x: Operand) -> Shape:
    """The order of `x` in memory, with a place for axes of size 1, which are about to grow."""
    if not is_channels_last(x):
        return x.order
    usual = channels_last(x.rank)
    own, wanted = ([axis for axis in order if x.shape[axis] > 1] for order in (x.order, usual))
    return usual if own == wanted else x.order


def in_order(x: Operand, out: Operand, order: Shape, maps: Mapping[int, _Map]) -> Views[_Map]:
    """Puts the axes in `order`, and merges the neighbours that pass through.

    The first axis always passes through, so that a batch of one needs no kernel of its own.
    """
    kept = [axis for axis in order if axis in maps or out.shape[axis] > 1]
    runs = [list(run) for _, run in groupby(kept, lambda axis: axis if axis in maps else None)]
    if not runs or runs[0][0] in maps:
        runs.insert(0, [])
    x_axes: list[tuple[int, int]] = []
    out_axes: list[tuple[int, int]] = []
    ordered: list[_Map | None] = []
    for run in runs:
        parts = [x.permute(run), out.permute(run)]
        axis_map = maps.get(run[0]) if run else None
        x_part, out_part = collapse(parts) if axis_map is None else parts
        x_axes += x_part.axes()
        out_axes += out_part.axes()
        ordered += [axis_map] * out_part.rank
    return Views(x.with_axes(x_axes), out.with_axes(out_axes), tuple(ordered))


class Row:
    """The last axis of `x` from `offset` on. It keeps the sum over the other axes out of loops."""

    def __init__(self, x: TensorRef, offset: Value) -> None:
        # Row 1 of a matrix whose rows lie `offset` apart.
        self.matrix = TensorRef(x.buffer, x.shape[-2:], (offset, x.strides[-1]))

    def load(
        self, column: Value, lanes: int, mask: Value | None = None, *, aligned: bool = False
    ) -> Value:
        return self.matrix.load((1, column), lanes, mask, aligned=aligned)

    def store(self, column: Value, value: Value, mask: Value | None = None) -> None:
        self.matrix.store((1, column), value, mask)
