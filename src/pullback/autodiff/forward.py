"""Forward mode: each value's tangent is computed right after the value."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pullback.autodiff import dispatch, emitter, views
from pullback.autodiff.custom import CustomCall
from pullback.autodiff.mode import Observer, mode, observed_by, restores_mode
from pullback.autodiff.record import value_names
from pullback.autodiff.trees import map_leaves
from pullback.autodiff.weak import WeakMap
from pullback.backends import Array
from pullback.errors import AutodiffError, DTypeError, ShapeError
from pullback.graph import Op
from pullback.ops.movement import Detach, Reshape
from pullback.ops.rules import Call, with_rules
from pullback.tensors.core import Tensor


class _Tangents(Observer):
    def __init__(self) -> None:
        self.known: WeakMap[Array, Tensor] = WeakMap()

    def observe(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        tangents: Any = [self.known.get(x._array) for x in inputs]
        if type(op) is Detach or all(tangent is None for tangent in tangents):
            return
        if not any(x.dtype.is_floating_point for x in outputs):
            return
        values: Any = [*inputs, *outputs]
        named = {name: values[at] for name, at in value_names(op, len(inputs)).items()}
        self._note(outputs, with_rules(op).jvp(emitter.emit, Call(named, inputs), tangents))

    def note_custom(self, call: CustomCall) -> None:
        tangents = [self.known.get(x._array) for x in call.inputs]
        for output in call.outputs:
            self.known.discard(output._array)
        if any(tangent is not None for tangent in tangents):
            self._note(call.outputs, call.push(call.saved, tangents))

    def _note(self, outputs: Sequence[Tensor], results: Any) -> None:
        for output, tangent in zip(outputs, results, strict=True):
            if tangent is not None and output.dtype.is_floating_point:
                self.known[output._array] = emitter.fit_tangent(tangent, output)

    def note_untracked_write(self, x: Tensor, value: Tensor, keeps_tangent: bool) -> None:
        if keeps_tangent and (tangent := self.known.get(x._array)) is not None:
            self.known[value._array] = tangent


@restores_mode
def push_forward(
    fn: Callable[..., Any], primals: Sequence[Tensor], tangents: Sequence[Tensor | None]
) -> tuple[Any, Callable[[Tensor], Tensor | None]]:
    """`fn(*primals)`, and a function that gives the tangent of a result. None stands for zero."""
    observer, aliases = _Tangents(), []
    for primal, tangent in zip(primals, tangents, strict=True):
        # A value of its own, since `fn` may also reach the same tensor as a constant.
        aliases.append(views.take(Reshape(primal.shape), primal))
        if tangent is not None:
            observer.known[aliases[-1]._array] = views.copy_of(tangent)
    with observed_by((*mode.observers, observer)):
        result = fn(*aliases)
        map_leaves(lambda x: isinstance(x, Tensor) and views.current(x), result)
    return result, lambda output: observer.known.get(output._array)


def jvp(
    func: Callable[..., Any], primals: Sequence[Tensor], tangents: Sequence[Tensor]
) -> tuple[Any, Any]:
    """`func(*primals)`, and its derivative along `tangents`, as `torch.func.jvp` gives them."""
    return differentiate(func, primals, tangents, strict=False)


def differentiate(
    func: Callable[..., Any], primals: Sequence[Tensor], tangents: Sequence[Tensor], strict: bool
) -> tuple[Any, Any]:
    """`jvp`. If `strict`, a result that depends on no primal raises."""
    dispatch.check_callable("jvp", func)
    if not (isinstance(primals, tuple | list) and isinstance(tangents, tuple | list)):
        raise DTypeError("jvp: primals and tangents must be tuples of tensors, such as (x,)")
    if len(primals) != len(tangents):
        raise ShapeError(f"jvp: got {len(primals)} primals but {len(tangents)} tangents")
    dispatch.check_tensor("jvp", *primals)
    for position, (primal, tangent) in enumerate(zip(primals, tangents, strict=True)):
        if not primal.dtype.is_floating_point:
            raise DTypeError(f"jvp: primal {position} must be of floats; got {primal.dtype}")
        dispatch.check_type(f"jvp: tangent {position}", tangent, dispatch.type_of(primal))
    result, tangent_of = push_forward(func, primals, tangents)

    def tangent_or_zeros(output: Tensor) -> Tensor:
        dispatch.check_tensor("jvp: the function's result", output)
        if (tangent := tangent_of(output)) is None and strict:
            raise AutodiffError("jvp: a result does not depend on the primals, and strict is True")
        return output.new_zeros(output.shape) if tangent is None else views.copy_of(tangent)

    return result, map_leaves(tangent_or_zeros, result)
