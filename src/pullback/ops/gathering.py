"""Reading and adding at the positions that a tensor of indices gives. Each is the other's adjoint.

An index either has the rank of `x` and is no larger off `axis`, or is one row of positions that
serves every line along `axis`. A position that is negative or past the end is bad. It raises
if the op has a `caller`, which is the function that the error names. Derivatives keep the caller,
since a compiled step that returns no loss may hold nothing else that reads the index.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Literal

from msgspec.structs import replace

from pullback.dtypes import int32, int64
from pullback.graph import Op, Shape, TensorIr, TensorType, Typed
from pullback.lang.faults import fault_error
from pullback.ops.batching import (
    Batch,
    Results,
    fold,
)
from pullback.ops.checks import CheckIndex
from pullback.ops.movement import check_axes, resized
from pullback.ops.rules import Call, Differentiable, Emitter, MaybeTerms, Needs, only

__all__ = ["Gather", "ScatterAdd"]

Caller = Literal[
    "indexing", "gather", "index_select", "scatter_add", "index_add", "embedding", "cross_entropy",
    "nll_loss",
]  # fmt: skip


class _Indexed(Differentiable, frozen=True):
    axis: int

    if TYPE_CHECKING:

        @property
        def caller(self) -> Caller | None: ...

    def picked_shape(self, x: Typed, index: Typed) -> Shape:
        """The shape of the elements of `x` that `index` names."""
        check_axes(self, (self.axis,), x)
        self.require_dtype(
            index.dtype in (int32, int64), f"the index must be int32 or int64; got {index.dtype}"
        )
        if self.caller and x.shape[self.axis] == 0 and 0 not in index.shape:
            raise fault_error(self.caller)  # No kernel would read it, but it can only be bad.
        if len(index.shape) == 1:
            return resized(x.shape, self.axis, index.shape[0])
        pairs = zip(resized(index.shape, self.axis, 0), x.shape, strict=False)
        self.require_shape(
            len(index.shape) == len(x.shape) and all(part <= whole for part, whole in pairs),
            f"the index must have the rank of shape {x.shape}, and be no larger except on axis "
            f"{self.axis}; got {index.shape}",
        )
        return index.shape

    def check_of(self, *inputs: TensorIr) -> tuple[Op, tuple[TensorIr, ...]] | None:
        x, index = inputs[:2]
        # The positions of `x[index]` have met a check on their way here.
        if self.caller is None or self.caller == "indexing" or 0 in x.shape:
            return None
        return CheckIndex(x.shape[self.axis], self.caller), (index,)

    def batched(self, b: Batch) -> Results:
        op, (x, index, *source) = replace(self, axis=self.axis + 1), b.spread()
        if len(b.shapes[1]) > 1:
            return b.apply(op, x, index, *source)
        if not b.mapped[1]:
            return b.apply(op, x, b.inputs[1], *source)
        count, later = index.shape[1], len(x.shape) - op.axis - 1
        if not (b.mapped[0] or source):  # One table serves all, and so needs only one gradient.
            return b.unfold(b.apply(self, b.inputs[0], fold(index)), self.axis)
        index = index.reshape((b.size, *(1,) * self.axis, count, *(1,) * later))
        return b.apply(op, x, index.expand(resized(x.shape, op.axis, count)), *source)


class Gather(_Indexed, frozen=True):
    """out[i, j] = x[index[i, j], j] for axis 0. A bad index reads NaN, or 0 if not of floats."""

    bad_reads_zero: bool = False
    """Floats too read 0, as derivatives need: nothing depends on what has a bad index."""
    caller: Caller | None = None
    """With one they read 0 as well, so that a GPU that has yet to raise trains on no NaN."""

    input_names = ("x", "index")

    def infer(self, x: Typed, index: Typed) -> TensorType:
        return TensorType(self.picked_shape(x, index), x.dtype)

    def reads(self, needs: Needs) -> Iterable[str]:
        return ("index",)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        grad = only(grads)
        zeros = e.zeros(grad, call.types[0].shape, grad.dtype)
        return e(ScatterAdd(self.axis, self.caller), zeros, call.values["index"], grad), None

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        read = Gather(self.axis, True, self.caller)
        return (e(read, only(tangents[:1]), call.values["index"]),)


class ScatterAdd(_Indexed, frozen=True):
    """`x` with source[i, j] added at [index[i, j], j], for axis 0. A bad index adds nothing."""

    caller: Caller | None = None

    input_names = ("x", "index", "source")

    def infer(self, x: Typed, index: Typed, source: Typed) -> TensorType:
        shape = self.picked_shape(x, index)
        self.require_shape(
            source.shape == shape,
            f"an index of shape {index.shape} on axis {self.axis} of shape {x.shape} needs a "
            f"source of shape {shape}; got {source.shape}",
        )
        self.require_dtype(
            source.dtype is x.dtype, f"the source must be {x.dtype}, as x is; got {source.dtype}"
        )
        return TensorType(x.shape, x.dtype)

    def reads(self, needs: Needs) -> Iterable[str]:
        return ("index",) if needs[2] else ()

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        grad, read = only(grads), Gather(self.axis, True, self.caller)
        return grad, None, e(read, grad, call.values["index"]) if needs[2] else None

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        base, _, added = tangents
        if added is None:
            return (base,)
        if base is None:
            base = e.zeros(added, call.types[0].shape, added.dtype)
        return (e(self, base, call.values["index"], added),)
