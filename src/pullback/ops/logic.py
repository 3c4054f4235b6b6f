"""Comparisons, bitwise ops, selection and conversion."""

from pullback import lang
from pullback.dtypes import DType, bool_, widened
from pullback.graph import Typed
from pullback.lang import Value
from pullback.ops.elementwise import Elementwise, Smooth
from pullback.ops.rules import Emitter, Term

__all__ = [
    "BitwiseAnd", "BitwiseOr", "BitwiseXor", "Cast", "Equal", "IsFinite", "IsNan", "Less",
    "LessEqual", "NotEqual", "Where",
]  # fmt: skip


class _Predicate(Elementwise, frozen=True):
    def output_dtype(self, *inputs: Typed) -> DType:
        return bool_


class _Comparison(_Predicate, frozen=True):
    input_names = ("a", "b")


class Equal(_Comparison, frozen=True):
    """Whether a == b."""

    def formula(self, a: Value, b: Value) -> Value:
        return a == b


class NotEqual(_Comparison, frozen=True):
    """Whether a != b."""

    def formula(self, a: Value, b: Value) -> Value:
        return a != b


class Less(_Comparison, frozen=True):
    """Whether a < b."""

    def formula(self, a: Value, b: Value) -> Value:
        return a < b


class LessEqual(_Comparison, frozen=True):
    """Whether a <= b."""

    def formula(self, a: Value, b: Value) -> Value:
        return a <= b


class IsNan(_Predicate, frozen=True):
    """Whether `x` is NaN."""

    def formula(self, x: Value) -> Value:
        return lang.isnan(x)


class IsFinite(_Predicate, frozen=True):
    """Whether `x` is neither infinite nor NaN."""

    def formula(self, x: Value) -> Value:
        return lang.isfinite(x)


class _Bitwise(Elementwise, frozen=True):
    input_names = ("a", "b")

    def compute_dtype(self, *inputs: Typed) -> DType:
        """Bools stay as they are, so that a vector holds four times as many."""
        return widened(self.common_dtype(*inputs))

    def output_dtype(self, *inputs: Typed) -> DType:
        dtype = self.common_dtype(*inputs)
        self.require_dtype(not dtype.is_floating_point, f"takes integers or bool; got {dtype}")
        return dtype


class BitwiseAnd(_Bitwise, frozen=True):
    """a & b, of integers or bool."""

    def formula(self, a: Value, b: Value) -> Value:
        return a & b


class BitwiseOr(_Bitwise, frozen=True):
    """a | b, of integers or bool."""

    def formula(self, a: Value, b: Value) -> Value:
        return a | b


class BitwiseXor(_Bitwise, frozen=True):
    """a ^ b, of integers or bool."""

    def formula(self, a: Value, b: Value) -> Value:
        return a ^ b


class Where(Smooth, frozen=True):
    """`a` where `condition` holds, and `b` elsewhere."""

    input_names = ("condition", "a", "b")
    fuses_rules = False

    def common_dtype(self, *inputs: Typed) -> DType:
        given = inputs[0].dtype
        self.require_dtype(given is bool_, f"the condition must be bool; got {given}")
        return super().common_dtype(*inputs[1:])

    def formula(self, condition: Value, a: Value, b: Value) -> Value:
        return lang.where(condition.to(bool_), a, b)

    def grad_a(self, e: Emitter, g: Term, condition: Term) -> Term:
        return e(Where(), condition, g, 0.0)

    def grad_b(self, e: Emitter, g: Term, condition: Term) -> Term:
        return e(Where(), condition, 0.0, g)


class Cast(Smooth, frozen=True):
    """`x` as `dtype`. Floats round towards zero to become integers, and integers wrap to fit."""

    dtype: DType

    fuses_rules = False

    def output_dtype(self, *inputs: Typed) -> DType:
        return self.dtype

    def formula(self, x: Value) -> Value:
        return x.to(widened(self.dtype))

    def grad_x(self, e: Emitter, g: Term) -> Term:
        return g
