"""Channels-last layers whose groups are narrower than a CPU's vector, as in ResNeXt.

A product for each group would leave most lanes empty. So the direct kernels run as for a depthwise
layer, with a lane for each channel, and a shuffle hands each lane its group's channels in turn.
"""

from collections.abc import Sequence

from pullback.dtypes import widened
from pullback.kernels.convolution.direct.layers import launch_correlation
from pullback.kernels.convolution.direct.tiles import arranged
from pullback.kernels.convolution.direct.weights import weight_gradient_directly
from pullback.kernels.convolution.geometry import GROUP, SPATIAL, Correlation
from pullback.kernels.pointwise.movement import copy
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand


def has_narrow_groups(p: PlanBuilder, c: Correlation) -> bool:
    """Whether a vector holds several whole groups, of the source and of the output alike."""
    size, lanes = c.in_channels, p.target.lanes(widened(c.out.dtype))
    if p.target.is_gpu or not 1 < size == c.out_channels or lanes % (2 * size):
        return False
    is_dense = all(x.strides[GROUP:SPATIAL] == (size, 1) for x in (c.source, c.out))
    is_broadcast = any(count > 1 and abs(step) <= 1 for count, step in c.out.axes()[SPATIAL:])
    return is_dense and not is_broadcast and c.groups * size >= lanes


def correlate_narrow_groups(p: PlanBuilder, phases: Sequence[Correlation]) -> None:
    """A lane has one output channel, and the weight keeps its axis of input channels."""
    for c in phases:
        weight = p.packed(c.weight, _lanes_last(c.weight))
        bias = c.bias and _merged(p.packed(c.bias), 0)
        launch_correlation(p, arranged(_by_channel(c, _merged(weight, 0))._replace(bias=bias)))


def weight_gradient_of_narrow_groups(p: PlanBuilder, c: Correlation) -> None:
    """A lane has one input channel, and the weight keeps its axis of output channels."""
    swapped = c.weight.move_axis(2, 1)
    sums = p.empty(swapped.shape, swapped.dtype, _lanes_last(swapped))
    weight_gradient_directly(p, _by_channel(c, _merged(sums, 0).move_axis(2, 1)))
    copy(p, sums, swapped)


def _lanes_last(weight: Operand) -> tuple[int, ...]:
    return (*range(2, weight.rank), 0, 1)


def _by_channel(c: Correlation, weight: Operand) -> Correlation:
    return Correlation(_merged(c.source, GROUP), weight, None, _merged(c.out, GROUP), c.windows)


def _merged(x: Operand, axis: int) -> Operand:
    """With each channel of the groups on `axis` as a group of its own. They must be dense."""
    axes = x.axes()
    axes[axis : axis + 2] = (x.shape[axis] * x.shape[axis + 1], 1), (1, 0)
    return x.with_axes(axes)
