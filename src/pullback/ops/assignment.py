"""What writing at a tensor of positions needs, beyond a gather and a sum."""

from collections.abc import Iterable
from typing import Literal

from pullback.dtypes import bool_, int32, int64
from pullback.graph import Op, TensorIr, TensorType, Typed
from pullback.lang.faults import fault_error
from pullback.ops.batching import (
    on_later_axes,
)
from pullback.ops.checks import CheckIndex
from pullback.ops.gathering import Gather, ScatterAdd
from pullback.ops.logic import Cast, Equal, IsNan, Where
from pullback.ops.movement import check_axes, resized
from pullback.ops.rules import Call, Differentiable, Emitter, MaybeTerms, Needs, Term, only, total

__all__ = ["LastMention", "ScatterExtreme", "TruePlaces"]


class LastMention(Op, frozen=True):
    """For each of `size` places along `axis`, the number of the last position that names it, or -1.

    A position that names no place raises if there is a `caller`.
    """

    size: int
    axis: int = 0
    caller: Literal["scatter"] | None = None

    input_names = ("positions",)

    batched = on_later_axes

    def infer(self, positions: Typed) -> TensorType:
        self.require_dtype(
            positions.dtype in (int32, int64), f"takes int32 or int64; got {positions.dtype}"
        )
        check_axes(self, (self.axis,), positions)
        self.require_shape(
            positions.shape[self.axis] < 2**31,
            f"takes fewer than 2**31 positions in a line; got shape {positions.shape}",
        )
        if self.caller and self.size == 0 and 0 not in positions.shape:
            raise fault_error(self.caller)
        return TensorType(resized(positions.shape, self.axis, self.size), int32)

    def check_of(self, *inputs: TensorIr) -> tuple[Op, tuple[TensorIr, ...]] | None:
        return None if self.caller is None else (CheckIndex(self.size, self.caller), inputs)


class TruePlaces(Op, frozen=True):
    """The int32 positions of the first `count` elements of a row that hold; -1 past the last."""

    count: int

    input_names = ("mask",)

    def infer(self, mask: Typed) -> TensorType:
        self.require_dtype(mask.dtype is bool_, f"takes bool; got {mask.dtype}")
        self.require_shape(
            len(mask.shape) == 1 and mask.shape[0] < 2**31,
            f"takes one row of fewer than 2**31 elements; got shape {mask.shape}",
        )
        self.require_option(0 <= self.count <= mask.shape[0], f"cannot list {self.count} places")
        return TensorType((self.count,), int32)


class ScatterExtreme(Differentiable, frozen=True):
    """The largest, or else the smallest, of each element of `x` and all that are sent to it.

    They are sent as by `ScatterAdd`, but the three shapes differ only on `axis`. NaN wins, ties
    share the derivative, and a bad index raises.
    """

    axis: int
    largest: bool

    input_names = ("x", "index", "source")

    batched = on_later_axes

    def infer(self, x: Typed, index: Typed, source: Typed) -> TensorType:
        inferred = ScatterAdd(self.axis).infer(x, index, source)
        self.require_shape(
            resized(index.shape, self.axis, x.shape[self.axis]) == x.shape,
            f"the index may differ from {x.shape} only on axis {self.axis}; got {index.shape}",
        )
        if x.shape[self.axis] == 0 and 0 not in index.shape:
            raise fault_error("scatter_reduce")
        return inferred

    def check_of(self, *inputs: TensorIr) -> tuple[Op, tuple[TensorIr, ...]]:
        return CheckIndex(inputs[0].shape[self.axis], "scatter_reduce"), (inputs[1],)

    def reads(self, needs: Needs) -> Iterable[str]:
        return (*self.input_names, "out")

    def _winners(self, e: Emitter, call: Call) -> tuple[Term, Term, Term]:
        """Those of `x`, those of the source, and how many there are at each place."""
        x, index, source, out = map(call.values.__getitem__, self.reads(()))
        own = e(Equal(), x, out) | e(IsNan(), x)
        sent = e(Equal(), source, e(Gather(self.axis, True), out, index)) | e(IsNan(), source)
        counts = e(ScatterAdd(self.axis), e(Cast(int32), own), index, e(Cast(int32), sent))
        return own, sent, counts

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        own, sent, counts = self._winners(e, call)
        share = only(grads) / counts
        read = e(Gather(self.axis, True), share, call.values["index"])
        return e(Where(), own, share, 0.0), None, e(Where(), sent, read, 0.0)

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        own, sent, counts = self._winners(e, call)
        by_x, _, by_source = tangents
        terms = [None if by_x is None else e(Where(), own, by_x, 0.0)]
        if by_source is not None:
            zeros = e.zeros(by_source, own.shape, by_source.dtype)
            won = e(Where(), sent, by_source, 0.0)
            terms.append(e(ScatterAdd(self.axis), zeros, call.values["index"], won))
        return (only([total(terms)]) / counts,)
