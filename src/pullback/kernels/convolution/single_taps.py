"""The weight gradient of a dense layer whose padding dwarfs its image, as in atrous pyramids.

A product over the padded image would mostly read zeros. But each tap alone is a 1×1 layer, on the
part of the image that it reaches.
"""

import itertools
from math import prod

from msgspec.structs import replace

from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.pointwise.movement import copy
from pullback.ops.convolution import ConvWeightBackward
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

_MOST_TAPS = 27


def try_tap_by_tap(
    p: PlanBuilder, op: ConvWeightBackward, x: Operand, grad: Operand, out: Operand
) -> bool:
    if not (1 < prod(op.kernel_size) <= _MOST_TAPS and max(op.dilation) > 1):
        return False
    ones = (1,) * len(op.stride)
    single = replace(
        op, stride=ones, padding=((0, 0),) * len(ones), dilation=ones, kernel_size=ones
    )
    fill(p, out, 0)
    for taps in itertools.product(*map(range, op.kernel_size)):
        read, seen, place = x, grad, out
        axes = zip(taps, op.stride, op.dilation, op.padding, strict=True)
        for axis, (tap, stride, dilation, (before, _)) in enumerate(axes, 2):
            start = tap * dilation - before
            first = max(ceil_div(-start, stride), 0)
            count = max(min(ceil_div(x.shape[axis] - start, stride), grad.shape[axis]) - first, 0)
            read = read.narrow(axis, start + first * stride, count, stride)
            seen, place = seen.narrow(axis, first, count), place.narrow(axis, tap, 1)
        if seen.size:
            copy(p, p.apply(single, read, seen), place)
    return True
