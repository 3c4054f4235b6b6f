"""Python numbers that a trace takes as inputs, because they differ from call to call."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from pullback.autodiff.mode import Stage, mode
from pullback.backends import Device
from pullback.dtypes import DType, Number

if TYPE_CHECKING:
    from pullback.tensors.core import Tensor

Formula = Callable[[list[Any]], Any]
"""Gives a value for one call of a jitted function, from the log of its script."""

_ARITHMETIC = "add sub mul truediv floordiv mod pow"
_COMPARISONS = "lt le gt ge eq ne"
# What these give leaves our hands, so each value gets a trace of its own.
_FIXING: dict[str, Callable[..., Any]] = {
    "float": float, "int": int, "index": operator.index, "complex": complex, "hash": hash,
    "round": round, "trunc": math.trunc, "floor": math.floor, "ceil": math.ceil, "divmod": divmod,
    "repr": repr, "str": str, "format": format, "getattr": getattr, "array": np.asarray,
}  # fmt: skip


class Varying:
    """Passes for an int or a float. Each replay does its arithmetic again, in Python."""

    __slots__ = ("formula", "stage", "today")

    def __init__(self, stage: Stage, formula: Formula, today: Any) -> None:
        self.stage, self.formula, self.today = stage, formula, today

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self.today)

    def decide(self, test: Callable[[Any], Any]) -> Any:
        """`test` of this number, for Python to go on with. The trace holds while that stays."""
        formula = self.formula
        if mode.executor is self.stage:
            self.stage.expect(lambda log: test(formula(log)))
        return test(self.today)

    def as_input(self, dtype: DType, device: Device) -> Tensor:
        return self.stage.feed(self.formula, dtype, device)

    def __bool__(self) -> Any:
        return self.decide(bool)

    def __reduce_ex__(self, _: object) -> Any:
        return type(self.today), (fixed(self),)


def fixed(value: Any) -> Any:
    """A plain number in place of one that varies."""
    return value.decide(lambda number: number) if type(value) is Varying else value


def formula_of(value: Any) -> Formula:
    return value.formula if type(value) is Varying else lambda log: value


def today(value: Any) -> Any:
    return value.today if type(value) is Varying else value


def _apply(function: Callable[..., Number], own: Varying, *terms: Any) -> Any:
    if not all(isinstance(term, int | float) for term in terms):
        is_array = any(
            isinstance(term, np.generic | np.ndarray | list | tuple | str) for term in terms
        )
        return function(*map(fixed, terms)) if is_array else NotImplemented
    formulas, value = [*map(formula_of, terms)], function(*map(today, terms))
    return Varying(own.stage, lambda log: function(*[each(log) for each in formulas]), value)


def _compare(function: Callable[..., Any], own: Varying, other: Any) -> Any:
    result = _apply(function, own, own, other)
    return bool(result) if type(result) is Varying else result


def _define(name: str, method: Callable[..., Any]) -> None:
    setattr(Varying, f"__{name}__", method)


for _name in _ARITHMETIC.split():
    _f = getattr(operator, _name)
    _define(_name, lambda self, other, f=_f: _apply(f, self, self, other))
    _define(f"r{_name}", lambda self, other, f=_f: _apply(f, self, other, self))
for _name in ("neg", "pos", "abs"):
    _define(_name, lambda self, f=getattr(operator, _name): _apply(f, self, self))  # noqa: B008
for _name in _COMPARISONS.split():
    _define(_name, lambda self, other, f=getattr(operator, _name): _compare(f, self, other))  # noqa: B008
for _name, _f in _FIXING.items():
    _define(_name, lambda self, *more, _f=_f, **options: _f(fixed(self), *more, **options))
