"""Applying ops that refuse some values."""

from typing import Any

import numpy as np

from pullback.autodiff import dispatch
from pullback.autodiff.mode import mode
from pullback.lang.faults import fault_error
from pullback.ops.checks import CheckDivisor, Checked, CheckTrue, Divider
from pullback.ops.elementwise import Elementwise
from pullback.tensors.core import Tensor


def apply_checked(op: Checked, *inputs: Tensor) -> Tensor:
    """Whatever watches or traces ops is shown the check and the op apart."""
    if mode.executor is None and not mode.observers:
        return dispatch.apply_all(op, inputs)[0]
    given = list(inputs)
    given[op.first] = dispatch.apply(op.check, *inputs[op.checked])
    return dispatch.apply(op.of, *given)


def required(caller: Any, x: Tensor, condition: Tensor) -> Tensor:
    """The integers `x`. It is the fault of `caller` unless `condition`, broadcast, always holds."""
    return dispatch.apply(CheckTrue(caller), x, condition.to(x.dtype).expand(x.shape))


def division(caller: Divider, op: Elementwise) -> Checked:
    """What `divide` takes. Made once, since making it costs a tenth of a small call."""
    return Checked(CheckDivisor(caller), op, 1)


def divide(op: Checked, input: Any, other: Any) -> Tensor:
    """`op.of` of two tensors or numbers. If both are integers, a divisor of 0 is an error."""
    if type(input) is type(other) is Tensor and mode.executor is None and not mode.observers:
        # The usual call, with nothing between it and its one launch.
        a, b = input._array.layout.dtype, other._array.layout.dtype
        is_float = a.is_floating_point or b.is_floating_point
        return dispatch.apply_all(op.of if is_float else op, (input, other))[0]
    if not isinstance(other, Tensor):
        if isinstance(other, int | np.integer) and other == 0 and _holds_integers(input):
            raise fault_error(op.check.caller)
    elif _holds_integers(other) and _holds_integers(input):
        if isinstance(input, Tensor):
            return apply_checked(op, input, other)
        other = dispatch.apply(op.check, other)
    return dispatch.apply_elementwise(op.of, input, other)


def _holds_integers(x: object) -> bool:
    if not isinstance(x, Tensor):
        return isinstance(x, int | np.integer)
    layout = x._array.layout
    return not layout.dtype.is_floating_point and 0 not in layout.shape
