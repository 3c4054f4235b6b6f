"""The windows of max pooling along one axis, read from output to input or the other way."""

from collections.abc import Iterator, Sequence
from math import prod
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import float32, int32
from pullback.graph import Shape
from pullback.kernels.resampling.maps import area_map
from pullback.lang import Builder, Value
from pullback.ops.pooling import Maximising, MaxPool, MaxPoolBackward, Routing
from pullback.planning.arguments import Scalar
from pullback.rounding import ceil_div

_UNROLLED_TAPS = 27
"""Up to a window of 3×3×3."""


class Slide(NamedTuple):
    """Sliding windows. `count` is the length of the axis that is read, and is given at launch."""

    count: Any
    kernel: int
    stride: int
    padding: int
    dilation: int
    backward: bool

    @property
    def extent(self) -> int:
        return (self.kernel - 1) * self.dilation + 1

    @property
    def step(self) -> int:
        return 1 if self.backward else self.dilation

    @property
    def taps(self) -> int:
        """The most elements that one result reads."""
        return ceil_div(self.extent, self.stride) if self.backward else self.kernel

    def span(self, position: Value) -> tuple[Value, Value]:
        """The first element that the result at `position` reads, and a bound on the last."""
        if self.backward:
            reached = position + self.padding
            first = lang.maximum(reached + (self.stride - self.extent), 0) // self.stride
            return first, lang.minimum(reached // self.stride + 1, self.count)
        start = position * self.stride - self.padding
        skipped = lang.ceil_div(lang.maximum(-start, 0), self.dilation) * self.dilation
        return start + skipped, lang.minimum(start + self.extent, self.count)


class Share(NamedTuple):
    """Adaptive windows. With the two sizes swapped, they are the windows that hold an input."""

    windows: Any
    step: int = 1

    def span(self, position: Value) -> tuple[Value, Value]:
        first, end = self.windows.bounds(position.to(int32))
        return first.to(position.dtype), end.to(position.dtype)


Axis = Slide | Share


def plan_axes(op: Maximising | Routing, read: Shape, written: Shape) -> list[Axis]:
    """The windows of a kernel that reads and writes these spatial sizes."""
    if isinstance(op, MaxPool | MaxPoolBackward):
        axes = zip(
            map(Scalar, read), op.kernel_size, op.stride, op.padding, op.dilation, strict=True
        )
        return [Slide(*axis, isinstance(op, Routing)) for axis in axes]
    return [Share(area_map(*sizes).windows(float32)) for sizes in zip(read, written, strict=True)]


def visit(
    k: Builder, axes: Sequence[Axis], at: Sequence[Value]
) -> Iterator[tuple[tuple[Value, ...], Value | None]]:
    """Loops in row-major order over what the result at `at` reads, with a mask for each.

    A GPU unrolls small windows under masks, so that a thread has many loads in flight.
    """
    spans = [axis.span(position) for axis, position in zip(axes, at, strict=True)]
    taps = [axis.taps for axis in axes if isinstance(axis, Slide)]
    unrolls = k.target.is_gpu and taps and prod(taps) <= _UNROLLED_TAPS

    def descend(
        outer: tuple[Value, ...], mask: Value | None
    ) -> Iterator[tuple[tuple[Value, ...], Value | None]]:
        depth = len(outer)
        if depth == len(axes):
            yield outer, mask
            return
        (first, end), step = spans[depth], axes[depth].step
        if unrolls:
            for position in [first + tap * step for tap in range(taps[depth])]:
                yield from descend((*outer, position), lang.all_of([mask, position < end]))
        else:
            for position in k.range(first, end, step):
                yield from descend((*outer, position), None)

    return descend((), None)
