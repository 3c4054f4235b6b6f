"""Dense convolutions on tensor cores, which read channels in aligned runs.

A tensor that does not have its channels so is repacked first, if the workspace allows.
"""

from collections.abc import Sequence
from math import prod

from pullback.backends.array import dense_strides
from pullback.dtypes import bfloat16, float16, float32
from pullback.kernels.convolution.geometry import CHANNEL, Correlation, correlation, layer_phases
from pullback.kernels.convolution.products import contractions, weight_contraction
from pullback.kernels.matmul.contraction import Factor
from pullback.kernels.matmul.tensor_cores.packing import Packing
from pullback.kernels.matmul.tensor_cores.schedule import multiply
from pullback.kernels.matmul.tensor_cores.walks import Matrices, product_of
from pullback.kernels.pointwise.movement import copy
from pullback.ops.convolution import Convolution, ConvTranspose, ConvWeightBackward, Layer
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, channels_last, size_in_bytes
from pullback.rounding import ceil_div, round_up

_LEAST_CHANNELS = 8
"""In and out of each group."""
_MOST_PHASES = 9
"""In one launch."""
_MOST_PARTS = 4
"""Of a gradient that is repacked."""
_READS_WORTH_ROUNDING, _WORK_WORTH_ROUNDING = 768, 1 << 29
"""Multiplications by each element of the factor that is repacked, and in all."""
_NARROW_GRADIENT = 64
"""With no more channels than this, loading the input bounds a weight's gradient."""


def suits_tensor_cores(p: PlanBuilder, op: Convolution, x: Operand, out: Operand) -> bool:
    may_round = x.dtype is float32 and op.precision == "default"
    return (
        p.target.has_tensor_cores
        and (may_round or x.dtype in (bfloat16, float16))
        and min(x.shape[1], out.shape[1]) >= _LEAST_CHANNELS * op.groups
    )


def _is_worth_rounding(p: PlanBuilder, factor: Operand, work: int) -> bool:
    """Warpgroups are twice as quick as warps, but need one float32 factor rounded and repacked."""
    least = max(_READS_WORTH_ROUNDING * factor.size, _WORK_WORTH_ROUNDING)
    return factor.dtype is float32 and p.target.has_warpgroups and work >= least


def _is_source_quick(a: Matrices, phases: Sequence[Correlation]) -> bool:
    has_runs = phases[0].source.strides[CHANNEL] == 1 or all(max(c.taps) == 1 for c in phases)
    return has_runs and a.is_quick


def try_layer_on_tensor_cores(
    p: PlanBuilder, op: Layer, x: Operand, weight: Operand, bias: Operand | None, out: Operand
) -> bool:
    """Plans the outputs that some tap reaches, if the layer suits and its copies fit."""
    if not suits_tensor_cores(p, op, x, out):
        return False
    room, phases = size_in_bytes(x, weight, out), layer_phases(op, x, weight, bias, out)
    work = sum(prod(c.taps) * c.out.size for c in phases) * phases[0].in_channels
    packs_source = not _is_source_quick(product_of(contractions(phases)).a, phases)
    is_rounded = _is_worth_rounding(p, weight, work)
    source = Packing(x, 1, op.groups)
    axis, groups = (0, op.groups) if isinstance(op, ConvTranspose) else (1, 1)
    taps = Packing(weight, axis, groups, pads=packs_source)
    if packs_source:
        room -= source.nbytes
        if room <= taps.nbytes:
            return False
        x = source.plan(p)
    is_weight_quick = product_of(contractions(layer_phases(op, x, weight, None, out))).b.is_quick
    if is_rounded or taps.padded_length > taps.length or not is_weight_quick:
        weight, room = taps.plan(p), room - taps.nbytes
        p.share_last_launch()
    phases = layer_phases(op, x, weight, bias, out)
    for start in range(0, len(phases), _MOST_PHASES):
        product = product_of(contractions(phases[start : start + _MOST_PHASES]))
        multiply(p, product._replace(is_rounded=is_rounded), room)
    return True


def weight_gradient_on_tensor_cores(
    p: PlanBuilder, op: ConvWeightBackward, x: Operand, grad: Operand
) -> Operand | None:
    """Plans it, if it suits and its copies fit. Its channels are adjacent if those of `x` are."""
    if not suits_tensor_cores(p, op, x, grad):
        return None
    shape, order = op.infer(x, grad).shape, channels_last(x.rank)
    unplaced = Operand(-1, x.dtype, shape, dense_strides(shape, order))
    c, has_adjacent_channels = correlation(op, x, unplaced, None, grad), x.strides[1] == 1
    room, source = size_in_bytes(x, grad, unplaced), Packing(x, 1, op.groups)
    packs_source = not _is_source_quick(product_of([weight_contraction(c)]).a, [c])
    padded = (shape[0], source.padded_length if packs_source else shape[1], *shape[2:])
    is_direct = padded == shape and (has_adjacent_channels or unplaced.is_dense())
    room -= packs_source * source.nbytes + (not is_direct) * prod(padded) * x.dtype.itemsize
    if room <= 0:
        return None
    sums = p.empty(padded, x.dtype, order)
    c = correlation(op, source.plan(p) if packs_source else x, sums, None, grad)
    _sum_over_positions(p, c, room)
    if is_direct:
        return sums
    out = p.empty(shape, x.dtype, order if has_adjacent_channels else None)
    copy(p, sums.narrow(1, 0, shape[1]), out)
    return out


def _sum_over_positions(p: PlanBuilder, c: Correlation, room: int) -> None:
    """A gradient with short runs is repacked, some channels at a time if splits need the room."""
    if _try_rounded_gradient(p, c, room):
        return
    whole = product_of([weight_contraction(c)])
    widths = (round_up(ceil_div(c.out_channels, parts), 8) for parts in range(1, _MOST_PARTS + 1))
    width = next((n for n in widths if _channels(c, 0, n).nbytes < room * 3 // 4), None)
    if whole.b.is_quick or width is None:
        multiply(p, whole, room)
        return
    starts, packed = range(0, c.out_channels, width), None
    share = (room - _channels(c, 0, width).nbytes) // len(starts)
    for start in starts:
        part = _channels(c, start, width)
        packed = part.plan(p, packed)
        grad = packed.narrow(CHANNEL, 0, part.length)
        weight = c.weight.narrow(1, start, part.length)
        contraction = weight_contraction(c._replace(out=grad, weight=weight))
        multiply(p, product_of([contraction._replace(b=Factor(grad, is_padded=True))]), share)


def _try_rounded_gradient(p: PlanBuilder, c: Correlation, room: int) -> bool:
    """Repacks the gradient with all its positions in one run, as warpgroups read float32."""
    grad = c.out.move_axis(0, CHANNEL)
    lines, batch, area = grad.shape[:2], grad.shape[2], prod(grad.shape[3:])
    rows = grad.reshape((*lines, batch * area))
    if rows is None and area % 4 == 0:  # Images then need no padding between them.
        rows = grad.reshape((*lines, batch, area))
    is_worth = _is_worth_rounding(p, grad, grad.size * c.in_channels * prod(c.taps))
    if rows is None or not is_worth or c.out_channels <= _NARROW_GRADIENT:
        return False
    if (packing := Packing(rows, rows.rank - 1)).nbytes >= room * 3 // 4:
        return False
    packed = packing.plan(p)
    positions = zip(grad.shape[2:], dense_strides(grad.shape[2:]), strict=True)
    grad = packed.with_axes([*packed.axes()[:2], *positions]).move_axis(CHANNEL, 0)
    contraction = weight_contraction(c._replace(out=grad))
    product = product_of([contraction._replace(b=Factor(grad, is_padded=True))])
    multiply(p, product._replace(is_rounded=True), room - packed.nbytes)
    return True


def _channels(c: Correlation, start: int, count: int) -> Packing:
    return Packing(c.out.narrow(CHANNEL, start, min(count, c.out_channels - start)), CHANNEL)
