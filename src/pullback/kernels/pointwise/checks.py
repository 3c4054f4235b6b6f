"""The kernels of the ops that check values."""

from collections.abc import Sequence
from typing import Any, NamedTuple, cast

import msgspec

from pullback.dtypes import DType, arithmetic_dtype, int64
from pullback.kernels.common.mapping import Position, launch_map, with_long_rows
from pullback.kernels.pointwise.elementwise import Test, plan_elementwise
from pullback.lang import Builder, Value
from pullback.ops.checks import Check, Checked, Kept, RangeCheck, WrapIndex
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, collapse


class _Test(NamedTuple):
    """A check as a kernel's argument. It tests the loaded values from number `first` on."""

    op: Check
    dtype: DType
    first: int
    sizes: Sequence[Any]

    @staticmethod
    def of(op: Check, dtype: DType, first: int = 0) -> "_Test":
        if not isinstance(op, RangeCheck):
            return _Test(op, dtype, first, ())
        dtype = dtype if op.size < 2**31 else int64
        return _Test(msgspec.structs.replace(op, size=0), dtype, first, [Scalar(op.size, dtype)])

    def __call__(self, k: Builder, at: Position, loaded: Sequence[Value]) -> list[Value]:
        """Returns what it has tested."""
        own = loaded[self.first :][: len(self.op.input_names)]
        values = [*(x.to(self.dtype) for x in own), *self.sizes]
        k.require(self.op.holds(*values), self.op.caller, at.mask)
        return values


def plan_checked(p: PlanBuilder, op: Checked, *inputs: Operand) -> list[Operand]:
    test = _Test.of(op.check, op.of.compute_dtype(*inputs), op.first)
    return plan_elementwise(p, op.of, *inputs, test=cast(Test, test))


def plan_kept(p: PlanBuilder, op: Kept, *inputs: Operand) -> Sequence[Operand]:
    return p.outputs(op.of, *inputs)


def plan_check(p: PlanBuilder, op: Check, *inputs: Operand) -> Operand:
    x = inputs[0]
    test = _Test.of(op, arithmetic_dtype(x.dtype))
    outputs = [p.empty(x.shape, x.dtype, x.order)] if isinstance(op, WrapIndex) else []
    views = with_long_rows(p, collapse([y.permute(x.order) for y in (*inputs, *outputs)]))
    arguments = (test, views[: len(inputs)], views[len(inputs) :])
    lanes = 1 if p.target.is_gpu else 2 * p.target.register_lanes(test.dtype)
    launch_map(p, _check, views[0].shape, *arguments, lanes=lanes, name=op.name.lower())
    return outputs[0] if outputs else x


def _check(
    k: Builder, at: Position, test: _Test, inputs: Sequence[TensorRef], outputs: Sequence[TensorRef]
) -> None:
    """Loads a run of each input, and tests it. Unless the op changes values, it stores nothing."""
    values = test(k, at, [at.load(x) for x in inputs])
    if isinstance(test.op, WrapIndex):
        at.store(outputs[0], test.op.wrapped(*values))
