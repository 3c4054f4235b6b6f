"""Which convolutions the halo kernels take."""

from math import prod

from pullback.dtypes import float32, float64
from pullback.graph import Shape
from pullback.kernels.convolution.geometry import correlation, mirrored_correlation
from pullback.kernels.convolution.halo import fma, fma_weights, mma, mma_weights
from pullback.kernels.convolution.halo.tiles import problem
from pullback.kernels.operand import Operand
from pullback.kernels.planning import PlanBuilder
from pullback.ops.convolution import Convolution, ConvTranspose, ConvWeightBackward, Layer

_LEAST_WORK = 1 << 21
"""Multiply-adds. With fewer, a launch's latency is all there is, and staging only adds to it."""
_LEAST_COLUMNS = 12
_LAYERS = {"fma": fma.try_correlate, "mma": mma.try_correlate}
_WEIGHT_GRADIENTS = {"fma": fma_weights.try_weight_gradient, "mma": mma_weights.try_weight_gradient}


def families(p: PlanBuilder, op: Convolution, x: Operand, y: Operand, kernel: Shape) -> list[str]:
    """The kinds of kernel that beat both a matrix product and the general kernel, best first.

    `x` and `y` are the input and the output of the convolution that `op` describes.
    """
    few, many = sorted(tensor.shape[1] // op.groups for tensor in (x, y))
    work = y.size * (x.shape[1] // op.groups) * prod(kernel)
    if not p.target.is_gpu or x.dtype is float64 or work < _LEAST_WORK:
        return []
    found = []
    may_round = x.dtype is not float32 or (op.precision == "default" and few >= 8)
    is_thin = many <= (128 if few <= 32 else 48) and many >= 8 and few * many >= 16
    # A product's tiles run on from row to row, so they win where rows are short.
    has_long_rows = few < 8 or y.shape[-1] >= _LEAST_COLUMNS
    if p.target.has_tensor_cores and may_round and is_thin and has_long_rows:
        found.append("mma")
    if few <= 4 or many <= 8:
        found.append("fma")
    return found


def try_layer_from_halos(
    p: PlanBuilder, op: Layer, x: Operand, weight: Operand, bias: Operand | None, out: Operand
) -> bool:
    """Plans all of `out`, if the layer suits."""
    if isinstance(op, ConvTranspose):
        kinds = families(p, op, out, x, weight.shape[2:])
        c = problem(mirrored_correlation(op, x, weight, bias, out), op.stride)
    else:
        kinds = families(p, op, x, out, weight.shape[2:])
        c = problem(correlation(op, x, weight, bias, out))
    return any(_LAYERS[kind](p, c) for kind in kinds)


def weight_gradient_from_halos(
    p: PlanBuilder, op: ConvWeightBackward, x: Operand, grad: Operand
) -> Operand | None:
    """Plans it, if the layer suits."""
    if not (kinds := families(p, op, x, grad, op.kernel_size)):
        return None
    out = p.empty(*op.infer(x, grad))
    c = problem(correlation(op, x, out, None, grad))
    if any(_WEIGHT_GRADIENTS[kind](p, c) for kind in kinds):
        return out
    p.slots.pop()  # Nothing was planned, and another kernel may want another layout.
    return None
