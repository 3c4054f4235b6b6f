"""Finding places in an order. The values come from a `Gather`, which also has their derivatives.

NaN is above every number, and the two zeros are equal.
"""

from pullback.dtypes import int64
from pullback.graph import Op, TensorType, Typed
from pullback.ops.batching import (
    Batch,
    Results,
    on_last_axes,
    on_later_axes,
)
from pullback.ops.gathering import Gather
from pullback.ops.movement import check_axes, resized
from pullback.ops.rules import Composite, Emitter, Term

__all__ = ["Argsort", "SearchSorted", "Select"]


class Argsort(Op, frozen=True):
    """The first `count` of the int64 positions that sort each line. Equals keep their order."""

    axis: int
    count: int
    descending: bool = False

    batched = on_later_axes

    def infer(self, x: Typed) -> TensorType:
        check_axes(self, (self.axis,), x)
        size = x.shape[self.axis]
        self.require_shape(size < 2**31, f"sorts fewer than 2**31 elements; got {size}")
        self.require_option(0 <= self.count <= size, f"cannot take {self.count} of {size} elements")
        return TensorType(resized(x.shape, self.axis, self.count), int64)


class Select(Composite, frozen=True):
    """For each row, the positions that `Argsort` has at these `ranks`; 0 for one out of range."""

    input_names = ("x", "ranks")

    batched = on_last_axes

    def infer(self, x: Typed, ranks: Typed) -> TensorType:
        self.require_shape(
            len(x.shape) == len(ranks.shape) > 0
            and x.shape[:-1] == ranks.shape[:-1]
            and x.shape[-1] > 0,
            f"needs ranks for each row, and no empty row; got shapes {x.shape} and {ranks.shape}",
        )
        axis = len(x.shape) - 1
        return Gather(axis).infer(Argsort(axis, x.shape[-1]).infer(x), ranks)

    def decompose(self, e: Emitter, x: Term, ranks: Term) -> Term:
        axis = len(x.shape) - 1
        return e(Gather(axis), e(Argsort(axis, x.shape[-1]), x), ranks)


class SearchSorted(Op, frozen=True):
    """How many of a rising row of `bounds` lie below each value, or if `right`, not above it.

    `bounds` is one row for all the values, or else has a row for each row of them.
    """

    right: bool = False

    input_names = ("bounds", "values")

    def infer(self, bounds: Typed, values: Typed) -> TensorType:
        rows, given = bounds.shape[:-1], values.shape[:-1]
        self.require_shape(
            len(bounds.shape) == 1 or (len(bounds.shape) > 1 and rows == given),
            "the sorted sequence must be one row, or have a row for each row of the values; "
            f"got shapes {bounds.shape} and {values.shape}",
        )
        self.require_dtype(
            bounds.dtype is values.dtype, f"takes one dtype; got {bounds.dtype} and {values.dtype}"
        )
        return TensorType(values.shape, int64)

    def batched(self, b: Batch) -> Results:
        if len(b.shapes[0]) > 1:
            return on_last_axes(self, b)
        if not b.mapped[0]:
            return b.apply(self, *b.inputs)
        bounds, values = b.spread()
        return [b.apply(self, bounds, values.reshape(b.size, -1))[0].reshape(values.shape)]
