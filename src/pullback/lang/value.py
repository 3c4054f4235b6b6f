"""Values: registers with Python's operators, which append instructions to the current builder."""

from __future__ import annotations

import ctypes
import operator
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import TYPE_CHECKING, Any

from pullback.dtypes import (
    DType,
    Number,
    bool_,
    float32,
    float64,
    int32,
    int64,
    integer_range,
    uint32,
)
from pullback.lang.instructions import Opcode, Register

if TYPE_CHECKING:
    from pullback.lang.builder import Builder

current_builder: ContextVar[Builder] = ContextVar("current_builder")


def _binary(opcode: Opcode, *, swap: bool = False) -> Callable[[Value, Term], Value]:
    return lambda a, b: binary(opcode, b, a) if swap else binary(opcode, a, b)


class Value(Register):
    """A scalar or vector in a kernel. Python numbers and scalars broadcast to meet it.

    `//` and `%` are for indices: neither side may be negative. `/` on integers rounds to zero.
    """

    __slots__ = ()
    __hash__ = object.__hash__

    __add__ = __radd__ = _binary(Opcode.ADD)
    __mul__ = __rmul__ = _binary(Opcode.MUL)
    __and__ = __rand__ = _binary(Opcode.AND)
    __or__ = __ror__ = _binary(Opcode.OR)
    __xor__ = __rxor__ = _binary(Opcode.XOR)
    __sub__ = _binary(Opcode.SUB)
    __rsub__ = _binary(Opcode.SUB, swap=True)
    __truediv__ = _binary(Opcode.DIV)
    __rtruediv__ = _binary(Opcode.DIV, swap=True)
    __lshift__ = _binary(Opcode.SHIFT_LEFT)
    __rlshift__ = _binary(Opcode.SHIFT_LEFT, swap=True)
    __rshift__ = _binary(Opcode.SHIFT_RIGHT)
    __lt__ = _binary(Opcode.LESS)
    __gt__ = _binary(Opcode.LESS, swap=True)
    __le__ = _binary(Opcode.LESS_EQUAL)
    __ge__ = _binary(Opcode.LESS_EQUAL, swap=True)

    def __eq__(self, other: Term) -> Value:  # type: ignore[override]
        return binary(Opcode.EQUAL, self, other)

    def __ne__(self, other: Term) -> Value:  # type: ignore[override]
        return binary(Opcode.NOT_EQUAL, self, other)

    def __floordiv__(self, other: Term) -> Value:
        return current_builder.get().divide_index(*unify(self, other))

    def __mod__(self, other: Term) -> Value:
        return self - self // other * other

    def __divmod__(self, other: Term) -> tuple[Value, Value]:
        return self // other, self % other

    def __neg__(self) -> Value:
        return unary(Opcode.NEG, self)

    def __invert__(self) -> Value:
        return unary(Opcode.NOT, self)

    def __abs__(self) -> Value:
        return unary(Opcode.ABS, self)

    def __bool__(self) -> bool:
        raise TypeError("a kernel value is not known while building; use `k.when` or `where`")

    def __getitem__(self, lane: int) -> Value:
        if not 0 <= lane < self.lanes:
            raise IndexError(f"lane {lane} of {self.lanes}")
        if self.lanes == 1:
            return self
        if self.constant is not None:
            return constant(self.constant, self.dtype)
        return pure(Opcode.EXTRACT, self.dtype, 1, (self,), lane)

    def to(self, dtype: DType) -> Value:
        """Converts to a register type. Floats round towards zero, and integers wrap."""
        if dtype is self.dtype:
            return self
        if dtype is bool_:
            return self != 0
        if self.constant is not None and not self.dtype.is_floating_point:
            return constant(self.constant, dtype, self.lanes)
        return pure(Opcode.CAST, dtype, self.lanes, (self,))

    def bitcast(self, dtype: DType) -> Value:
        assert dtype.itemsize == self.dtype.itemsize, f"cannot view {self.dtype} as {dtype}"
        return self if dtype is self.dtype else pure(Opcode.BITCAST, dtype, self.lanes, (self,))

    def splat(self, lanes: int) -> Value:
        if lanes == self.lanes:
            return self
        assert self.lanes == 1, f"cannot make {lanes} lanes from {self.lanes}"
        if self.constant is not None:
            return constant(self.constant, self.dtype, lanes)
        return pure(Opcode.SPLAT, self.dtype, lanes, (self,))


Term = Value | Number
"""What may stand wherever a value may."""


def constant(number: Number, dtype: DType, lanes: int = 1) -> Value:
    """`number` as a register type: floats are rounded to it, and integers wrap."""
    assert dtype in (bool_, int32, uint32, int64, float32, float64), f"no {dtype} registers"
    if dtype.is_floating_point:
        number = ctypes.c_float(number).value if dtype is float32 else float(number)
    elif dtype is bool_:
        number = bool(number)
    else:
        assert not isinstance(number, float), f"{number} meets a value of type {dtype}"
        low, high = integer_range(dtype)
        number = (number - low) % (high - low + 1) + low
    return Value(-1, dtype, lanes, number)


def lift(term: Term, dtype: DType, lanes: int = 1) -> Value:
    """`term` converted to `dtype` and broadcast to `lanes`."""
    if isinstance(term, Value):
        return term.to(dtype).splat(lanes)
    return constant(term, dtype, lanes)


def unify(*terms: Term) -> list[Value]:
    """Brings terms to one type. Only int32 widens by itself, to meet an int64 index."""
    values = [term for term in terms if isinstance(term, Value)]
    dtypes = {value.dtype for value in values}
    if not dtypes:
        is_float = any(isinstance(term, float) for term in terms)
        dtypes = {float32 if is_float else current_builder.get().index}
    if dtypes == {int32, int64}:
        dtypes = {int64}
    assert len(dtypes) == 1, f"values of types {sorted(map(str, dtypes))} meet; convert one"
    dtype, lanes = dtypes.pop(), max((value.lanes for value in values), default=1)
    return [lift(term, dtype, lanes) for term in terms]


def pure(
    opcode: Opcode, dtype: DType, lanes: int, args: Sequence[Value], detail: object = None
) -> Value:
    return current_builder.get().pure(opcode, dtype, lanes, tuple(args), detail)


def unary(opcode: Opcode, x: Value) -> Value:
    return pure(opcode, x.dtype, x.lanes, (x,))


_COMPARISONS = (Opcode.LESS, Opcode.LESS_EQUAL, Opcode.EQUAL, Opcode.NOT_EQUAL)
_FOLDS: dict[Opcode, Callable[[Any, Any], Number]] = {
    Opcode.ADD: operator.add,
    Opcode.SUB: operator.sub,
    Opcode.MUL: operator.mul,
    Opcode.INDEX_DIV: operator.floordiv,
    Opcode.MIN: min,
    Opcode.MAX: max,
    Opcode.AND: operator.and_,
    Opcode.OR: operator.or_,
    Opcode.LESS: operator.lt,
    Opcode.LESS_EQUAL: operator.le,
    Opcode.EQUAL: operator.eq,
    Opcode.NOT_EQUAL: operator.ne,
}


def binary(opcode: Opcode, left: Term, right: Term) -> Value:
    a, b = unify(left, right)
    dtype = bool_ if opcode in _COMPARISONS else a.dtype
    simpler = _simplify(opcode, a, b, dtype)
    return pure(opcode, dtype, a.lanes, (a, b)) if simpler is None else simpler


def _simplify(opcode: Opcode, a: Value, b: Value, dtype: DType) -> Value | None:
    """Folds what specialisation makes constant, so that general code costs nothing."""
    if opcode is Opcode.MUL and 1 in (a.constant, b.constant):
        return b if a.constant == 1 else a
    if a.dtype.is_floating_point:
        return None
    if a.constant is not None and b.constant is not None and opcode in _FOLDS:
        return constant(_FOLDS[opcode](a.constant, b.constant), dtype, a.lanes)
    if a.constant is not None and opcode in (Opcode.ADD, Opcode.MUL, Opcode.AND, Opcode.OR):
        a, b = b, a
    if b.constant == 0 and opcode in (Opcode.ADD, Opcode.SUB, Opcode.OR):
        return a
    if b.constant == 0 and opcode in (Opcode.MUL, Opcode.AND):
        return b
    if (b.constant == 1 and opcode is Opcode.INDEX_DIV) or (
        b.constant is True and opcode is Opcode.AND
    ):
        return a
    return None
