"""`vmap`: a function sees one example, and each of its ops runs on all of them.

Inside, a tensor that differs between examples holds a `Mapped` array, which has one example's type
and refers to a tensor of them all. The ops on those whole tensors are what the tape and the
observers outside see. So transforms nest in any order.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, cast

from msgspec.structs import replace

from pullback.autodiff import dispatch, emitter, views
from pullback.autodiff.custom import CustomCall, MaybeTensors, Rule
from pullback.autodiff.mapped import Mapped
from pullback.autodiff.mode import Observer, mode, observed_by, restores_mode
from pullback.backends import Array
from pullback.dtypes import bool_
from pullback.errors import AutodiffError
from pullback.graph import Op, TensorType
from pullback.ops.batching import Batch, Results
from pullback.ops.creation import Random
from pullback.ops.elementwise import Elementwise
from pullback.ops.logic import Cast
from pullback.ops.movement import Cat, Expand, Reshape, Transfer
from pullback.ops.rules import Composite
from pullback.tensors.core import Tensor, wrap


class Level(Observer):
    """One call of a mapped function."""

    def __init__(self, size: int, randomness: str) -> None:
        self.size, self._randomness = size, randomness

    def owns(self, array: Array) -> bool:
        return type(array) is Mapped and array.level is self

    def example(self, whole: Tensor) -> Tensor:
        """What stands for each slice of `whole` along its first axis."""
        whole = views.current(whole)
        return wrap(Mapped(self, wrap(whole._array, whole._edge)))

    def whole(self, x: Tensor) -> Tensor:
        """All examples of `x`."""
        x = views.current(x)
        if self.owns(x._array):
            return cast(Mapped, x._array).whole
        return dispatch.apply(Expand((self.size, *x.shape)), x)

    @restores_mode
    def call(self, function: Callable[[], Any]) -> Any:
        with observed_by((*mode.observers, self)):
            return function()

    # As an observer.

    def claims(self, op: Op, arrays: Sequence[Array]) -> bool:
        if isinstance(op, Random) and self._randomness == "error":
            raise AutodiffError(
                "vmap: the function draws random numbers; pass randomness='different' or 'same'"
            )
        is_drawn = isinstance(op, Random) and self._randomness == "different"
        return is_drawn or any(map(self.owns, arrays))

    def run(self, op: Op, inputs: Sequence[Tensor]) -> list[Array]:
        if not hasattr(op, "batched") and _is_in_parts(op):
            op.output_types(*inputs)
            parts = self.call(lambda: emitter.decompose(cast(Composite, op).decompose, inputs))
            return [self.example(self.whole(x))._array for x in parts]
        mapped = [self.owns(x._array) for x in inputs]
        given = [self.whole(x) if own else x for x, own in zip(inputs, mapped, strict=True)]
        results = self._results(op, inputs, Batch(self.size, given, mapped, _apply, _stack))
        return [self.example(x)._array for x in results]

    def _results(self, op: Op, inputs: Sequence[Tensor], b: Batch) -> Results:
        if isinstance(op, Transfer):
            return _apply(op, *b.inputs)
        types = op.output_types(*inputs)  # So that an error speaks of one example.
        if self.size == 0:
            return [inputs[0].new_zeros((0, *shape), dtype=dtype) for shape, dtype in types]
        if isinstance(op, Random):
            return _apply(replace(op, shape=(self.size, *op.shape)), *b.inputs)
        return _elementwise(op, inputs, b, types) if isinstance(op, Elementwise) else b.results(op)

    def observe(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        """An op that it has not claimed is the same for all examples."""

    def check_readable(self, x: Tensor) -> None:
        if type(x._array) is Mapped:
            raise AutodiffError(
                "vmap: item, numpy, bool, a mask as an index and the like cannot read a tensor "
                "that differs between examples; use pb.where in place of a branch"
            )

    def note_untracked_write(self, x: Tensor, value: Tensor, keeps_tangent: bool) -> None:
        if self.owns(x._array) and self.owns(value._array):
            self.whole(value)._edge = self.whole(x)._edge

    def lifted(self, call: CustomCall) -> CustomCall:
        if not any(self.owns(x._array) for x in (*call.inputs, *call.outputs)):
            return call
        for x in call.outputs:
            x._array = self.example(self.whole(x))._array
        mapped = [self.owns(x._array) for x in call.saved]
        is_moved = [self.owns(x._array) for x in call.inputs]
        return CustomCall(
            call.name,
            [self.whole(x) if own else x for x, own in zip(call.inputs, is_moved, strict=True)],
            [*map(self.whole, call.outputs)],
            [self.whole(x) if own else x for x, own in zip(call.saved, mapped, strict=True)],
            _MappedRule(self.size, call.pull, mapped, [True] * len(call.outputs)),
            _MappedRule(self.size, call.push, mapped, is_moved),
        )


class _MappedRule:
    """A custom function's rule, for whole tensors. Autodiff sums what reaches a shared input."""

    def __init__(self, size: int, rule: Rule, *mapped: Sequence[bool]) -> None:
        self._size, self._rule, self._mapped = size, rule, mapped

    def __call__(self, *groups: MaybeTensors) -> MaybeTensors:
        level = Level(self._size, "error")
        given = [
            [x if x is None or not own else level.example(x) for x, own in zip(*pair, strict=True)]
            for pair in zip(groups, self._mapped, strict=True)
        ]
        found = level.call(
            lambda: [x if x is None else views.current(x) for x in self._rule(*given)]
        )
        return [None if x is None else level.whole(x) for x in found]


def _is_in_parts(op: Op) -> bool:
    return isinstance(op, Composite) and not isinstance(op, Elementwise)


def _apply(op: Op, *inputs: Tensor) -> list[Tensor]:
    return dispatch.apply_all(op, inputs)


def _stack(parts: Results) -> Tensor:
    return dispatch.apply(Cat(0), *(dispatch.apply(Reshape((1, *x.shape)), x) for x in parts))


def _elementwise(
    op: Elementwise, inputs: Sequence[Tensor], b: Batch, types: Sequence[TensorType]
) -> Results:
    """An example that is 0-d has little say in the dtype, and must not gain any with an axis."""
    given, dtype = b.aligned(), op.compute_dtype(*inputs)
    if op.compute_dtype(*given) is not dtype:
        given = [x if x.dtype in (bool_, dtype) else dispatch.apply(Cast(dtype), x) for x in given]
    pairs = zip(_apply(op, *given), types, strict=True)
    return [x if x.dtype is to.dtype else dispatch.apply(Cast(to.dtype), x) for x, to in pairs]
