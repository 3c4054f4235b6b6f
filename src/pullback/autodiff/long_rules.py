"""Running the `vjp` of a `LongRule` as one program."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from pullback.autodiff import dispatch, emitter
from pullback.autodiff.fusing import FusedCall
from pullback.autodiff.record import Record
from pullback.dtypes import bool_
from pullback.ops.creation import Full
from pullback.ops.rules import Call, Differentiable, Needs
from pullback.tensors.core import Tensor


def apply_rule(
    record: Record, values: dict[str, Tensor], grads: Sequence[Tensor | None], needs: Needs
) -> Sequence[Any]:
    """The gradient of each input of `record`, given the `values` that it saved."""
    terms = [*values.values(), *grads]
    arguments = (record.op, tuple(record.types), needs, tuple(values))
    op = FusedCall(_gradient, (*arguments, *[None if x is None else ... for x in terms]))
    found = iter(dispatch.apply_all(op, [x for x in terms if x is not None]))
    return [g if need and (g := next(found)).dtype is not bool_ else None for need in needs]


def _gradient(
    op: Differentiable, types: Any, needs: Needs, names: Sequence[str], *terms: Any
) -> tuple[Tensor, ...]:
    """One for each input that needs it. An op cannot give None, so an empty bool stands for it."""
    call = Call(dict(zip(names, terms, strict=False)), types)
    grads = op.vjp(emitter.emit, call, terms[len(names) :], needs)
    return tuple(
        dispatch.create(Full((0,), False, bool_), like.device)
        if g is None
        else emitter.fit_gradient(g, like)
        for g, like, need in zip(grads, types, needs, strict=False)
        if need
    )
