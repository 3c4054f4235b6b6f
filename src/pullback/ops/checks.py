"""Ops that pass a tensor on, and raise if one of its values is bad.

What follows reads the check's result, so a compiler keeps the check for as long as it keeps them.
A check is no `Elementwise` op, since a fused formula also runs on padding and on spare lanes.
"""

from collections.abc import Iterable
from typing import TYPE_CHECKING, Any, ClassVar, Literal, cast

from pullback import lang
from pullback.dtypes import Kind, kind_of
from pullback.graph import Op, TensorIr, TensorType, Typed
from pullback.lang import Value
from pullback.ops.batching import (
    on_last_axes,
)
from pullback.ops.elementwise import Elementwise, Smooth
from pullback.ops.rules import Call, Differentiable, Emitter, MaybeTerms, Needs, only

__all__ = ["CheckClass", "CheckDivisor", "CheckProbabilities", "CheckTrue", "WrapIndex"]

Divider = Literal["div", "floor_divide", "remainder"]


class Check(Op, frozen=True):
    """Gives its first input. `holds` must be true of its inputs at each element."""

    batched = on_last_axes

    if TYPE_CHECKING:

        @property
        def caller(self) -> str:
            """The fault that it reports."""

        @property
        def holds(self) -> Any: ...

    def infer(self, x: Typed, *others: Typed) -> TensorType:
        return TensorType(x.shape, x.dtype)

    def check_of(self, *inputs: TensorIr) -> tuple[Op, tuple[TensorIr, ...]]:
        return self, inputs


class RangeCheck(Check, frozen=True):
    """A check of integers. `holds` is given `size` after them, so that sizes share a kernel."""

    size: int

    def infer(self, x: Typed, *others: Typed) -> TensorType:
        self.require_dtype(kind_of(x.dtype) is Kind.INTEGER, f"takes integers; got {x.dtype}")
        self.require_option(0 <= self.size < 2**63, f"size must be a size; got {self.size}")
        return super().infer(x)


class CheckClass(RangeCheck, frozen=True):
    """`x`, which must lie from 0 to `size` - 1."""

    caller: ClassVar[str] = "one_hot"

    def holds(self, x: Value, size: Value) -> Value:
        return (x >= 0) & (x < size)


class CheckIndex(RangeCheck, frozen=True):
    """The check that a gather or a scatter makes as it reads."""

    caller: str

    holds = CheckClass.holds


class WrapIndex(RangeCheck, frozen=True):
    """`x`, which must lie from -`size` to `size` - 1, with `size` added where it is negative."""

    caller: ClassVar[str] = "indexing"

    def holds(self, x: Value, size: Value) -> Value:
        return (x >= -size) & (x < size)

    def wrapped(self, x: Value, size: Value) -> Value:
        return lang.where(x < 0, x + size, x)


class CheckDivisor(Check, frozen=True):
    """`x`, which must not be 0."""

    caller: Divider

    def infer(self, x: Typed, *others: Typed) -> TensorType:
        self.require_dtype(not x.dtype.is_floating_point, f"takes no floats; got {x.dtype}")
        return super().infer(x)

    def holds(self, x: Value) -> Value:
        return x != 0


class CheckTrue(Check, frozen=True):
    """`x`, for as long as `condition`, which is like it, is nowhere 0."""

    caller: Literal["quantile", "multinomial"]

    input_names = ("x", "condition")

    def infer(self, x: Typed, *others: Typed) -> TensorType:
        self.require_dtype(not x.dtype.is_floating_point, f"takes no floats; got {x.dtype}")
        self.require_like("condition", others[0], "input", x)
        return super().infer(x)

    def holds(self, x: Value, condition: Value) -> Value:
        return condition != 0


class CheckProbabilities(Check, Differentiable, frozen=True):
    """`x`. Both it and `target` must lie from 0 to 1."""

    caller: ClassVar[str] = "binary_cross_entropy"
    input_names = ("x", "target")

    def infer(self, x: Typed, *others: Typed) -> TensorType:
        self.require_float(x.dtype)
        self.require_like("target", others[0], "input", x)
        return super().infer(x)

    def holds(self, *values: Value) -> Value:
        return lang.all_of((x >= 0.0) & (x <= 1.0) for x in values)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        return only(grads), None

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return tangents[:1]


class Checked(Differentiable, frozen=True, cache_hash=True):
    """`of`, whose own kernel makes `check` of its inputs from number `first` on.

    It saves an eager call a launch. A graph holds the two apart, so that `of` can fuse.
    """

    check: Check
    of: Elementwise
    first: int = 0

    @property
    def name(self) -> str:
        return self.of.name

    @property
    def input_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return self.of.input_names

    @property
    def checked(self) -> slice:
        """The inputs of `check`, among those of `of`."""
        return slice(self.first, self.first + len(self.check.input_names))

    def infer(self, *inputs: Typed) -> tuple[TensorType, ...]:
        return self.of.output_types(*inputs)

    def reads(self, needs: Needs) -> Iterable[str]:
        return cast(Smooth, self.of).reads(needs)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        return cast(Smooth, self.of).vjp(e, call, grads, needs)


class Kept(Op, frozen=True):
    """`of`, which a compiled program runs for its errors, though nothing reads its outputs."""

    of: Op

    variadic = True

    @property
    def present_outputs(self) -> tuple[str, ...]:
        return self.of.present_outputs

    def infer(self, *inputs: Typed) -> tuple[TensorType, ...]:
        return self.of.output_types(*inputs)
