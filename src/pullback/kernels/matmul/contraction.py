"""Matrix products whose rows, columns and depth may each span several strided axes.

That one form covers `matmul` and, with no im2col buffer, all three passes of a convolution.
"""

from collections.abc import Callable, Iterable, Sequence
from math import prod
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import widened
from pullback.kernels.reduction import sum_into
from pullback.lang import Value
from pullback.planning.arguments import Scalar
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, round_up


class Axis(NamedTuple):
    """A size, and the stride along it of each operand. In a kernel they may be values."""

    size: Any
    a: Any = 0
    b: Any = 0
    out: Any = 0
    bias: Any = 0
    moves: tuple[Any, ...] = ()
    """How far a step moves each coordinate that has a `Bound`. Empty if it moves none."""

    @property
    def strides(self) -> tuple[Any, Any, Any, Any]:
        return self.a, self.b, self.out, self.bias

    def map_strides(self, function: Callable[[Any], Any]) -> "Axis":
        return Axis._make([self.size, *map(function, self.strides), (*map(function, self.moves),)])


Axes = tuple[Axis, ...]


class Bound(NamedTuple):
    """A coordinate of an operand that starts at `start`. Outside 0 to `size` the operand is 0."""

    start: Any
    size: Any


class Factor(NamedTuple):
    """One of the two operands that are multiplied."""

    data: Any
    shift: Any = 0
    """From the first element of `data` to where the axes start, which may lie outside it."""
    bounds: tuple[Bound, ...] = ()
    is_padded: bool = False
    """Whether zeros follow each line of `data`, up to a multiple of 16 bytes."""


class Contraction(NamedTuple):
    """out[batch, row, column] = bias + the sum of a[batch, row, depth] * b[batch, depth, column].

    The operands give only memory; the axes say how it is walked. In a kernel they are `TensorRef`s.
    """

    a: Factor
    b: Factor
    out: Any
    bias: Any
    batch: Axes
    rows: Axes
    columns: Axes
    depth: Axes

    @property
    def axes(self) -> tuple[Axes, Axes, Axes, Axes]:
        return self.batch, self.rows, self.columns, self.depth

    def transposed(self) -> "Contraction":
        """The same product, with `a` and `b`, and so rows and columns, exchanged."""
        batch, rows, columns, depth = (
            tuple(axis._replace(a=axis.b, b=axis.a) for axis in axes) for axes in self.axes
        )
        return Contraction(self.b, self.a, self.out, self.bias, batch, columns, rows, depth)

    def for_second_factor(self) -> "Contraction":
        """The gradient of `b`, written to `b`, from one of the result, which is read from `out`."""
        batch, rows, columns, depth = (
            tuple(axis._replace(b=axis.out, out=axis.b) for axis in axes) for axes in self.axes
        )
        return Contraction(self.a, Factor(self.out), self.b.data, None, batch, depth, columns, rows)

    def simplified(self) -> "Contraction":
        """With as few axes as can be, at least one of each kind, and the fastest last."""
        more_rows = [axis for axis in self.batch if axis.b == 0]
        more_columns = [axis for axis in self.batch if axis.b != 0 and axis.a == 0]
        return self._replace(
            batch=_merged([axis for axis in self.batch if axis.b != 0 and axis.a != 0], "out"),
            rows=_merged([*more_rows, *self.rows], "a"),
            columns=_merged([*more_columns, *self.columns], "out"),
            depth=_merged(self.depth, "a"),
        )

    def for_launch(self) -> "Contraction":
        """With every number given at launch, but for strides of 0."""
        a, b = (
            Factor(x.data, Scalar(x.shift), tuple(Bound(*map(Scalar, at)) for at in x.bounds))
            for x in (self.a, self.b)
        )

        def given(axis: Axis) -> Axis:
            return axis.map_strides(lambda s: s and Scalar(s))._replace(size=Scalar(axis.size))

        groups = [tuple(map(given, axes)) for axes in self.axes]
        return Contraction(a, b, self.out, self.bias, *groups)


def _merged(axes: Iterable[Axis], leader: str) -> Axes:
    merged: list[Axis] = []
    for axis in sorted((x for x in axes if x.size > 1), key=lambda x: -abs(getattr(x, leader))):
        whole_turn = axis.map_strides(axis.size.__mul__)
        if merged and merged[-1][1:] == whole_turn[1:]:
            merged[-1] = axis._replace(size=merged[-1].size * axis.size)
        else:
            merged.append(axis)
    return tuple(merged) or (Axis(1),)


def count(axes: Axes) -> Any:
    return prod(axis.size for axis in axes)


def sizes(axes: Axes) -> list[Any]:
    return [axis.size for axis in axes]


def locate(axes: Axes, coordinates: Sequence[Value]) -> Axis:
    """Where these coordinates lie in each operand: an `Axis` that holds offsets for strides."""
    pairs = list(zip(axes, coordinates, strict=True))
    zero = lang.constant(0, lang.current_builder.get().index)
    offsets = [sum((axis.strides[i] * at for axis, at in pairs), zero) for i in range(4)]
    moved = [[step * at for step in axis.moves] for axis, at in pairs if axis.moves]
    return Axis._make([1, *offsets, tuple(sum(steps, zero) for steps in zip(*moved, strict=True))])


def locate_flat(axes: Axes, index: Value) -> Axis:
    return locate(axes, lang.unravel(index, sizes(axes)))


Schedule = Callable[[Contraction, int, int], None]
"""Launches `(contraction, splits, depth of each)`. A split's results follow the last one's."""


def split_depth(
    p: PlanBuilder, c: Contraction, wanted: int, multiple: int, room: int, launch: Schedule
) -> None:
    """Sums about `wanted` stretches of the depth apart, and then adds them up in order.

    Each is a `multiple` long, and their partial sums take at most `room` bytes.
    """
    depth, dtype = count(c.depth), widened(c.out.dtype)
    kept = (*c.batch, *c.rows, *c.columns)
    splits = max(min(wanted, room // (count(kept) * dtype.itemsize)), 1)
    stretch = round_up(ceil_div(depth, splits), multiple)
    splits = ceil_div(depth, stretch)
    if splits == 1:
        launch(c, 1, depth)
        return
    partial = p.empty((splits, *sizes(kept)), dtype)
    strides = iter(partial.strides[1:])
    batch, rows, columns = (
        tuple(axis._replace(out=next(strides)) for axis in axes)
        for axes in (c.batch, c.rows, c.columns)
    )
    launch(c._replace(out=partial, batch=batch, rows=rows, columns=columns), splits, stretch)
    out: Operand = c.out.with_axes([(1, 0), *((axis.size, axis.out) for axis in kept)])
    sum_into(p, partial, out)
