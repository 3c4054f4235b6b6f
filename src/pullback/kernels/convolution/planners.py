"""Chooses among halo tiles, matrix products and the direct kernels for each convolution."""

from math import prod

from pullback.graph import Shape
from pullback.kernels.convolution.direct.layers import correlate_directly
from pullback.kernels.convolution.direct.narrow_groups import (
    correlate_narrow_groups,
    has_narrow_groups,
    weight_gradient_of_narrow_groups,
)
from pullback.kernels.convolution.direct.weights import weight_gradient_directly
from pullback.kernels.convolution.few_outputs import correlate_by_teams, has_few_outputs
from pullback.kernels.convolution.geometry import CHANNEL, Correlation, correlation, layer_phases
from pullback.kernels.convolution.halo.planners import (
    try_layer_from_halos,
    weight_gradient_from_halos,
)
from pullback.kernels.convolution.products import try_correlate, try_weight_gradient
from pullback.kernels.convolution.single_taps import try_tap_by_tap
from pullback.kernels.convolution.tensor_products import (
    try_layer_on_tensor_cores,
    weight_gradient_on_tensor_cores,
)
from pullback.kernels.convolution.whole_patches import (
    has_whole_patches,
    layer_of_patches,
    weight_gradient_of_patches,
)
from pullback.kernels.convolution.winograd.planners import (
    choose_outputs,
    correlate_by_points,
    weight_gradient_by_points,
)
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.pointwise.movement import copy
from pullback.ops.convolution import BiasBackward, Conv, ConvWeightBackward, Layer
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, channels_last, is_channels_last


def _result_order(x: Operand, weight: Operand) -> Shape | None:
    """That of x; or of the weight, if x has one channel or is broadcast and so cannot tell."""
    telling = weight if x.shape[1] == 1 or x.strides[1] == 0 else x
    return channels_last(x.rank) if is_channels_last(telling) else None


def _suits_products(p: PlanBuilder, c: Correlation) -> bool:
    """Whether there are enough output channels for the columns, and work to pay for a tile."""
    is_planar, least = not is_channels_last(c.out, channel_axes=2), 8
    # With few taps for each pixel, the direct kernel would spend most of its time repacking them.
    if _is_last_on_cpu(p, c) and prod(c.taps) <= 3 * prod(x.stride for x in c.windows):
        is_ragged = c.in_channels > 4 and c.in_channels % 4  # It cannot read them where they lie.
        least = 1 if max(c.taps) == 1 and is_ragged else 4
    return c.out_channels >= least and c.in_channels * prod(c.taps) >= (32 if is_planar else 1)


def _is_last_on_cpu(p: PlanBuilder, c: Correlation) -> bool:
    """Whether a CPU reads a dense layer's source with its channels adjacent."""
    is_last = c.in_channels > 1 and c.source.strides[CHANNEL] == 1
    return is_last and c.groups == 1 and not p.target.is_gpu


def plan_layer(
    p: PlanBuilder, op: Layer, x: Operand, weight: Operand, bias: Operand | None = None
) -> Operand:
    out = p.empty(*op.infer(x, weight, bias), _result_order(x, weight))
    image, biases = x if isinstance(op, Conv) else out, [] if bias is None else [bias]
    if x.size and has_whole_patches(p, op, weight.shape[2:], image) and (image is x or not biases):
        layer_of_patches(p, op, x, weight, out, *biases)
        return out
    if x.size and try_layer_from_halos(p, op, x, weight, bias, out):
        return out
    phases = layer_phases(op, x, weight, bias, out) if x.size else []
    if sum(phase.out.size for phase in phases) < out.size:
        if bias is None:
            fill(p, out, 0)
        else:
            copy(p, bias, out.move_axis(1, -1))
    if phases and try_layer_on_tensor_cores(p, op, x, weight, bias, out):
        return out
    if len(phases) == 1 and has_few_outputs(p, phases[0]):
        correlate_by_teams(p, phases[0])
    elif len(phases) == 1 and (side := choose_outputs(p, op, phases[0])):
        correlate_by_points(p, phases[0], side)
    elif phases and all(has_narrow_groups(p, phase) for phase in phases):
        correlate_narrow_groups(p, phases)
    elif phases and not (_suits_products(p, phases[0]) and try_correlate(p, phases)):
        correlate_directly(p, phases)
    return out


def plan_weight_backward(
    p: PlanBuilder, op: ConvWeightBackward, x: Operand, output_grad: Operand
) -> Operand:
    if has_whole_patches(p, op, op.kernel_size, x):
        return weight_gradient_of_patches(p, op, x, output_grad)
    for plan in (weight_gradient_from_halos, weight_gradient_on_tensor_cores):
        if x.size and (result := plan(p, op, x, output_grad)):
            return result
    out = p.empty(*op.infer(x, output_grad))
    if x.size == 0:
        fill(p, out, 0)
        return out
    c = correlation(op, x, out, None, output_grad)
    # With one or two columns a product pays only if the direct kernel has few taps to share loads.
    least = 2 if _is_last_on_cpu(p, c) and prod(c.taps) <= 9 else 3
    is_dense = c.in_channels * c.out_channels >= 16 and (
        c.out_channels >= least or max(c.taps) == 1
    )
    if side := choose_outputs(p, op, c):
        weight_gradient_by_points(p, c, side)
    elif has_narrow_groups(p, c):
        weight_gradient_of_narrow_groups(p, c)
    elif not (
        is_dense and (try_weight_gradient(p, c) or try_tap_by_tap(p, op, x, output_grad, out))
    ):
        weight_gradient_directly(p, c)
    return out


def plan_bias_backward(
    p: PlanBuilder, op: BiasBackward, x: Operand, bias: Operand, output_grad: Operand
) -> Operand:
    return p.apply(op.summation(output_grad), output_grad)
