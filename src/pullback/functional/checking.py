"""Applying an elementwise op that refuses some values."""

from typing import Any

import numpy as np

from pullback.autodiff import dispatch
from pullback.autodiff.mode import mode
from pullback.lang.faults import fault_error
from pullback.ops.checks import CheckDivisor, Checked, Divider
from pullback.ops.elementwise import Elementwise
from pullback.tensors.core import Tensor


def apply_checked(op: Checked, *inputs: Tensor) -> Tensor:
    """Whatever watches or traces ops is shown the check and the op apart."""
    if mode.executor is None and not mode.observers:
        return dispatch.apply_all(op, inputs)[0]
    given = list(inputs)
    given[op.first] = dispatch.apply(op.check, *inputs[op.checked])
    return dispatch.apply(op.of, *given)


def division(caller: Divider, op: Elementwise) -> Checked:
    """What `divide` takes. Made once, since making it costs a tenth of a small call."""
    return Checked(CheckDivisor(caller), op, 1)


def divide(op: Checked, input: Any, other: Any) -> Tensor:
    """`op.of` of two tensors or numbers. If both are integers, a divisor of 0 is an error."""
    if isinstance(input, Tensor) and isinstance(other, Tensor):
        a, b = input._array.layout, other._array.layout
        if a.dtype.is_floating_point or b.dtype.is_floating_point or 0 in a.shape or 0 in b.shape:
            return dispatch.apply_all(op.of, (input, other))[0]
        return apply_checked(op, input, other)
    if not isinstance(other, Tensor):
        if isinstance(other, int | np.integer) and other == 0 and _holds_integers(input):
            raise fault_error(op.check.caller)
    elif _holds_integers(other) and _holds_integers(input):
        other = dispatch.apply(op.check, other)
    return dispatch.apply_elementwise(op.of, input, other)


def _holds_integers(x: object) -> bool:
    if not isinstance(x, Tensor):
        return isinstance(x, int | np.integer)
    layout = x._array.layout
    return not layout.dtype.is_floating_point and 0 not in layout.shape
