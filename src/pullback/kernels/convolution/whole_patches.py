"""Convolutions whose large windows tile the image, as a vision transformer's first one does.

With each patch copied to the channels of one pixel, they have a kernel of 1. Otherwise a transpose
would take a phase for each tap, with a mere few channels in each.
"""

from math import prod

from msgspec.structs import replace

from pullback.dtypes import float32
from pullback.graph import Shape
from pullback.kernels.convolution.tensor_products import suits_tensor_cores
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.pointwise.movement import copy
from pullback.ops.convolution import Conv, Convolution, ConvTranspose, ConvWeightBackward, Layer
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, channels_last

_LEAST_TAPS = 16
_MOST_CHANNELS = 16


def has_whole_patches(p: PlanBuilder, op: Convolution, kernel: Shape, image: Operand) -> bool:
    """Padding may only leave out, or in a transpose add, what lies past the last patch."""
    is_plain = op.groups == 1 and {*op.dilation} == {1} and op.stride == kernel
    fits = all(before == 0 and after <= 0 for before, after in op.padding)
    is_worthwhile = prod(kernel) >= _LEAST_TAPS and image.shape[1] <= _MOST_CHANNELS
    # A CPU's products read the taps where they lie at no cost, so only its transposes gain.
    gains = p.target.is_gpu or isinstance(op, ConvTranspose)
    return is_plain and fits and is_worthwhile and gains and image.size > 0


def _pointwise(
    p: PlanBuilder, op: Convolution, x: Operand, out: Operand, **more: Shape
) -> Convolution:
    """It rounds to TF32 only if the layer itself would, though its patches have more channels."""
    ones, is_exact = (
        (1,) * len(op.stride),
        x.dtype is float32 and not suits_tensor_cores(p, op, x, out),
    )
    precision = "highest" if is_exact else op.precision
    return replace(op, stride=ones, padding=((0, 0),) * len(ones), precision=precision, **more)


def _patches(image: Operand, counts: Shape, kernel: Shape) -> Operand:
    """A view as (N, *patches, C, *taps)."""
    (batch, channels, *_), axes = (
        image.axes(),
        list(zip(counts, kernel, image.strides[2:], strict=True)),
    )
    outer, inner = [(n, taps * step) for n, taps, step in axes], [axis[1:] for axis in axes]
    return image.with_axes([batch, *outer, channels, *inner])


def _as_pixels(p: PlanBuilder, image: Operand, counts: Shape, kernel: Shape) -> Operand:
    patches = p.packed(_patches(image, counts, kernel))
    return p.reshape(patches, (image.shape[0], *counts, image.shape[1] * prod(kernel))).move_axis(
        -1, 1
    )


def _flat(p: PlanBuilder, weight: Operand) -> Operand:
    return p.reshape(weight, (weight.shape[0], prod(weight.shape[1:]), *(1,) * (weight.rank - 2)))


def layer_of_patches(
    p: PlanBuilder, op: Layer, x: Operand, weight: Operand, out: Operand, *bias: Operand
) -> None:
    kernel, flat = weight.shape[2:], _flat(p, weight)
    if isinstance(op, Conv):
        pixels = _as_pixels(p, x, out.shape[2:], kernel)
        copy(p, p.apply(_pointwise(p, op, x, out), pixels, flat, *bias), out)
        return
    places = _patches(out, x.shape[2:], kernel)
    if places.size < out.size:
        fill(p, out, 0)
    pixels = p.apply(_pointwise(p, op, x, out), p.packed(x, channels_last(x.rank)), flat).move_axis(
        1, -1
    )
    copy(p, p.reshape(pixels, places.shape), places)


def weight_gradient_of_patches(
    p: PlanBuilder, op: ConvWeightBackward, x: Operand, output_grad: Operand
) -> Operand:
    pixels = _as_pixels(p, x, output_grad.shape[2:], op.kernel_size)
    pointwise = _pointwise(p, op, x, output_grad, kernel_size=(1,) * len(op.stride))
    return p.reshape(p.apply(pointwise, pixels, output_grad), op.infer(x, output_grad).shape)
