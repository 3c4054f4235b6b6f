"""Which convolutions the halo kernels take."""

from pullback.dtypes import float32, float64
from pullback.kernels.convolution.geometry import correlation, mirrored_correlation
from pullback.kernels.convolution.halo import fma, fma_weights, mma, mma_weights
from pullback.kernels.convolution.halo.planes import in_planes
from pullback.kernels.convolution.halo.problem import Problem, has_channels_last, problem
from pullback.kernels.convolution.halo.tiles import is_cramped
from pullback.lang import Target
from pullback.ops.convolution import Conv, Convolution, ConvTranspose, ConvWeightBackward, Layer
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand

_LEAST_WORK = 1 << 21
"""Multiply-adds. With fewer, a launch's latency is all there is, and staging only adds to it."""
_LEAST_COLUMNS = 12
"""In a row that is worth a tile."""
_LAYERS = {"fma": fma.try_correlate, "mma": mma.try_correlate}
_WEIGHT_GRADIENTS = {"fma": fma_weights.try_weight_gradient, "mma": mma_weights.try_weight_gradient}


def families(target: Target, op: Convolution, c: Problem) -> list[str]:
    """The kinds of kernel that beat both a matrix product and the direct kernel, best first."""
    _, outputs, inputs = c.channels
    few, many = sorted((outputs, inputs))
    if not target.is_gpu or c.out.dtype is float64 or c.out.size * inputs * c.taps < _LEAST_WORK:
        return []
    found = []
    may_round = c.out.dtype is not float32 or (op.precision == "default" and few >= 8)
    is_thin = 8 <= many <= (128 if few <= 32 else 48) and few * many >= 16
    # A product's tiles run on from row to row, so they win where rows are short.
    has_long_rows = few < 8 or c.out.shape[-1] >= _LEAST_COLUMNS * c.stencils[-1].spread
    if target.has_tensor_cores and may_round and is_thin and has_long_rows:
        found.append("mma")
    if (few <= 4 or many <= 8) and _is_worth_staging(target, op, c):
        found.append("fma")
    return found


def _is_worth_staging(target: Target, op: Convolution, c: Problem) -> bool:
    """Whether ordinary multiply-adds gain from a halo, by timings on an H100."""
    _, outputs, inputs = c.channels
    is_planar, uses = not has_channels_last(c.source), inputs * c.taps
    if is_cramped(target) and c.out.dtype is not float32:
        # WebGPU reads halves a word at a time.
        run = in_planes(c.source, inputs, across_groups=True).run
        if not run.could_be_aligned(c.source):
            return False
    if isinstance(op, ConvWeightBackward):
        return True
    if is_cramped(target):  # Many weights leave no room for the halo.
        is_small = outputs <= 8 and c.stencils[-2].taps * c.stencils[-1].taps <= 81
        return uses > 9 and is_small and (is_planar or inputs > 1)
    is_wide_stem = isinstance(op, Conv) and min(outputs, uses) >= 64 and not is_planar
    if is_wide_stem and c.out.dtype is float32:  # It fills a product's tiles.
        return False
    # Short rows are mostly halo and padding, which a few taps do not pay for.
    return uses > 9 or not is_planar or c.out.shape[-1] >= _LEAST_COLUMNS


def try_layer_from_halos(
    p: PlanBuilder, op: Layer, x: Operand, weight: Operand, bias: Operand | None, out: Operand
) -> bool:
    """Plans all of `out`, if the layer suits."""
    if isinstance(op, ConvTranspose):
        c = problem(mirrored_correlation(op, x, weight, bias, out), op.stride)
    else:
        c = problem(correlation(op, x, weight, bias, out))
    return any(_LAYERS[family](p, c) for family in families(p.target, op, c))


def weight_gradient_from_halos(
    p: PlanBuilder, op: ConvWeightBackward, x: Operand, grad: Operand
) -> Operand | None:
    """Plans it, if the layer suits."""
    out = p.empty(*op.infer(x, grad))
    c = problem(correlation(op, x, out, None, grad))
    if any(_WEIGHT_GRADIENTS[family](p, c) for family in families(p.target, op, c)):
        return out
    p.slots.pop()  # Nothing was planned, and another kernel may want another layout.
    return None
