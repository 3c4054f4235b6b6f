"""What derivative rules are given, and the kinds of op whose rules follow from one definition.

A rule never sees a tensor. It receives terms and an emitter, `e`, and applies ops through them.
So the result is on the tape like anything else, and higher orders need no more code.
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Protocol

from pullback.dtypes import DType, Number
from pullback.errors import AutodiffError
from pullback.graph import Op, Shape, Typed


class Term(Protocol):
    """A tensor as a rule sees it. Its operators emit the ops of the same meaning."""

    @property
    def shape(self) -> Shape: ...
    @property
    def dtype(self) -> DType: ...
    def __add__(self, other: Any, /) -> Term: ...
    def __radd__(self, other: Any, /) -> Term: ...
    def __sub__(self, other: Any, /) -> Term: ...
    def __rsub__(self, other: Any, /) -> Term: ...
    def __mul__(self, other: Any, /) -> Term: ...
    def __rmul__(self, other: Any, /) -> Term: ...
    def __truediv__(self, other: Any, /) -> Term: ...
    def __rtruediv__(self, other: Any, /) -> Term: ...
    def __neg__(self) -> Term: ...
    def __and__(self, other: Any, /) -> Term: ...
    def __or__(self, other: Any, /) -> Term: ...
    def __lt__(self, other: Any, /) -> Term: ...
    def __le__(self, other: Any, /) -> Term: ...
    def __gt__(self, other: Any, /) -> Term: ...
    def __ge__(self, other: Any, /) -> Term: ...


MaybeTerms = Sequence[Term | None]
"""Gradients or tangents, with None for zero."""
Needs = tuple[bool, ...]
"""For each input, whether its gradient is wanted."""
Decomposition = Callable[..., Term | tuple[Term, ...]]


class Emitter(Protocol):
    """Applies ops on behalf of a rule."""

    def __call__(self, op: Op, *inputs: Term | Number) -> Term:
        """The one output of `op`. Elementwise ops also take Python numbers."""

    def outputs(self, op: Op, *inputs: Term) -> Sequence[Term]:
        """All outputs of `op`."""

    def zeros(self, beside: Term, shape: Shape, dtype: DType) -> Term:
        """Zeros on the device of `beside`."""

    def vjp(
        self, fn: Decomposition, inputs: Sequence[Term], grads: MaybeTerms, needs: Needs
    ) -> MaybeTerms:
        """Differentiates `fn(e, *inputs)` in reverse mode."""

    def jvp(self, fn: Decomposition, inputs: Sequence[Term], tangents: MaybeTerms) -> MaybeTerms:
        """Differentiates `fn(e, *inputs)` in forward mode."""


@dataclass(slots=True)
class Call:
    """One application of an op."""

    values: Mapping[str, Term]
    """Inputs and outputs by name: in `vjp` those that `reads` lists, and in `jvp` all."""
    types: Sequence[Typed]
    """The shape and dtype of each input."""


class Differentiable(Op, frozen=True):
    """An op with derivatives. Differentiating any other, but for `Detach`, raises.

    A rule may return a gradient that is still broadcast, a tangent that is yet to be, and either
    in another float dtype. Autodiff then sums, expands and casts it.
    """

    def reads(self, needs: Needs) -> Iterable[str]:
        """The inputs and outputs that `vjp` reads. The tape saves no others."""
        return ()

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        """The gradient of each needed input, from those of the outputs (not all None)."""
        raise AutodiffError(f"{self.name}: has no rule for reverse mode")

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        """The tangent of each output, from those of the inputs (not all None)."""
        raise AutodiffError(f"{self.name}: has no rule for forward mode")


class _WithoutRules(Differentiable, frozen=True):
    of: str

    @property
    def name(self) -> str:
        return self.of


def with_rules(op: Op) -> Differentiable:
    """`op`, or if it has no derivatives, an op of its name whose rules raise."""
    return op if isinstance(op, Differentiable) else _WithoutRules(op.name)


class LongRule(Differentiable, frozen=True):
    """An op whose `vjp` takes several ops, which an eager backward pass runs as one program."""


class Linear(Differentiable, frozen=True):
    """A linear map of one input. It is its own derivative, and declares its transpose."""

    def transpose(self, e: Emitter, grad: Term, x: Typed) -> Term:
        raise NotImplementedError(self.name)

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        return (self.transpose(e, only(grads), call.types[0]),)

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return (e(self, only(tangents)),)


class Composite(Differentiable, frozen=True):
    """An op that is defined by other ops, but stands on the tape under its own name.

    `decompose(e, *inputs)` gives it kernels and derivatives. It may still bring its own.
    """

    if TYPE_CHECKING:

        @property
        def decompose(self) -> Decomposition: ...

    def reads(self, needs: Needs) -> Iterable[str]:
        return self.input_names[: len(needs)]

    def vjp(self, e: Emitter, call: Call, grads: MaybeTerms, needs: Needs) -> MaybeTerms:
        return e.vjp(self.decompose, self._inputs(call), grads, needs)

    def jvp(self, e: Emitter, call: Call, tangents: MaybeTerms) -> MaybeTerms:
        return e.jvp(self.decompose, self._inputs(call), tangents)

    def _inputs(self, call: Call) -> list[Term]:
        return [call.values[name] for name in self.input_names[: len(call.types)]]


def only(terms: MaybeTerms) -> Term:
    """The gradient of an op's only output, or the tangent of its only input."""
    (term,) = terms
    assert term is not None
    return term


def total(terms: Iterable[Term | None]) -> Term | None:
    """The sum of gradients or tangents."""
    present = [term for term in terms if term is not None]
    return functools.reduce(operator.add, present) if present else None


def product_rule(e: Emitter, op: Op, a: Term, b: Term, tangents: MaybeTerms) -> Term | None:
    """The tangent of `op(a, b)`, which is linear in each."""
    da, db = tangents[:2]
    return total([None if da is None else e(op, da, b), None if db is None else e(op, a, db)])
