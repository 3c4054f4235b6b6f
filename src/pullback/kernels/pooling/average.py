"""Average pooling and its transpose, as separable maps with a box for each axis."""

from fractions import Fraction

from pullback.kernels.resampling.interpolation import plan_separable
from pullback.kernels.resampling.maps import AxisMap
from pullback.ops.pooling import Averaging, AvgPoolBackward
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand


def plan_average(p: PlanBuilder, op: Averaging, x: Operand) -> Operand:
    shape = x.shape[:2] + op.size if isinstance(op, AvgPoolBackward) else x.shape
    axes = zip(shape[2:], op.pooled(shape)[2:], op.kernel_size, op.stride, op.padding, strict=True)
    maps, divisor = {}, op.divisor_override
    for axis, (inputs, outputs, kernel, stride, padding) in enumerate(axes, 2):
        if kernel == stride == 1 and divisor in (None, 1):
            continue
        step, left, right = map(Fraction, (stride, -padding, kernel - padding))
        zeros = padding if op.count_include_pad else 0
        maps[axis] = AxisMap(inputs, outputs, step, left, right, zeros=zeros, divisor=divisor)
        divisor = divisor and 1  # One axis divides, and the others only add.
    return plan_separable(p, x, maps, transposed=isinstance(op, AvgPoolBackward)) if maps else x
