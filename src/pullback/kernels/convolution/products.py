"""Convolutions as contractions, for layers with enough channels to fill their tiles.

A GPU's loads test the source's bounds. A CPU's inner loop has no time to, so it reads a padded
copy, made a slab at a time if the whole would take too much workspace.
"""

from collections.abc import Sequence
from math import prod

from pullback.backends.array import dense_strides
from pullback.dtypes import widened
from pullback.graph import Shape
from pullback.kernels.convolution.geometry import SPATIAL, Correlation
from pullback.kernels.matmul.contraction import Axis, Bound, Contraction, Factor
from pullback.kernels.matmul.planners import ROWS_WORTH_PACKING, contract
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.pointwise.movement import copy
from pullback.kernels.reduction import sum_into
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, size_in_bytes
from pullback.rounding import ceil_div

Phases = Sequence[Correlation]
"""Correlations that have one source."""

_MOST_SLABS = 64
"""Each takes its own launches. A layer that needs more is left to the direct kernels."""
_LEAST_ROOM = 16 << 10
"""Bytes of workspace that are not worth saving, however small the tensors."""
_SMALL_COPY = 1 << 16
"""Up to this many elements, one fill of the whole is quicker than one for each side."""


def contractions(phases: Phases) -> list[Contraction]:
    """One for each phase, with bounds on the axes where any of them reads outside the source."""
    axes = enumerate(zip(_reach(phases), phases[0].source.shape[SPATIAL:], strict=True))
    bounded = [i for i, (span, size) in axes if span.start < 0 or span.stop > size]
    return [_contraction(c, bounded) for c in phases]


def _contraction(c: Correlation, bounded: Sequence[int]) -> Contraction:
    """Rows are output positions, columns output channels, and the depth is channels and taps."""
    source, weight, bias, out, windows = c
    sizes, strides = source.shape[SPATIAL:], source.strides[SPATIAL:]

    def stepping(axis: int, step: int, size: int, **others: int) -> Axis:
        moves = tuple(step * (axis == i) for i in bounded) if axis in bounded else ()
        return Axis(size, a=step * strides[axis], moves=moves, **others)

    rows = [Axis(out.shape[0], a=source.strides[0], out=out.strides[0])]
    depth = [Axis(c.in_channels, a=source.strides[2], b=weight.strides[2])]
    for i, window in enumerate(windows):
        rows.append(
            stepping(i, window.stride, out.shape[SPATIAL + i], out=out.strides[SPATIAL + i])
        )
        depth.append(stepping(i, window.dilation, c.taps[i], b=weight.strides[SPATIAL + i]))
    shift = sum(window.start * stride for window, stride in zip(windows, strides, strict=True))
    bias_strides = bias.strides if bias else (0, 0)
    return Contraction(
        Factor(source, shift, tuple(Bound(windows[i].start, sizes[i]) for i in bounded)),
        Factor(weight),
        out,
        bias,
        (Axis(c.groups, source.strides[1], weight.strides[0], out.strides[1], bias_strides[0]),),
        tuple(rows),
        (Axis(c.out_channels, 0, weight.strides[1], out.strides[2], bias_strides[1]),),
        tuple(depth),
    )


def weight_contraction(c: Correlation) -> Contraction:
    """The same axes, but summed over positions, with the weight as the result."""
    return contractions([c])[0].for_second_factor()


def try_correlate(p: PlanBuilder, phases: Phases) -> bool:
    """Plans the phases, unless their padding is out of all proportion."""
    room = size_in_bytes(phases[0].source, *(c.out for c in phases)) * 15 // 16
    slabs = _slabs(p, phases, room, 0)
    if slabs is None:
        return False
    bias = phases[0].bias and p.packed(phases[0].bias)
    weights = [_packed_weight(p, c) for c in phases]
    scratch = _scratch(p, slabs, room)
    share = (room - size_in_bytes(scratch)) // (len(slabs) * len(phases))
    for slab in slabs:
        for c, weight in zip(_padded(p, slab, scratch), weights, strict=True):
            if c.out.size:
                (product,) = contractions([c._replace(weight=weight, bias=bias)])
                contract(p, product, share)
    return True


def try_weight_gradient(p: PlanBuilder, c: Correlation) -> bool:
    """Plans it, unless the padding is out of all proportion."""
    room, dtype = size_in_bytes(c.source, c.out, c.weight) * 15 // 16, widened(c.weight.dtype)
    slabs = _slabs(p, [c], room, c.weight.size * dtype.itemsize)
    if slabs is None:
        return False
    partial = whole = c.weight.unsqueeze(0)
    if len(slabs) > 1:
        partial = p.empty((len(slabs), *c.weight.shape), dtype)
        room -= size_in_bytes(partial)
    scratch = _scratch(p, slabs, room)
    share = (room - size_in_bytes(scratch)) // len(slabs)
    for number, slab in enumerate(slabs):
        weight = partial.narrow(0, number, 1).with_axes(partial.axes()[1:])
        (padded,) = _padded(p, slab, scratch)
        contract(p, weight_contraction(padded._replace(weight=weight)), share)
    if len(slabs) > 1:
        sum_into(p, partial, whole)
    return True


def _packed_weight(p: PlanBuilder, c: Correlation) -> Operand:
    """With its output channels fastest, and the rest in the order of the source."""
    if c.out.size // (c.groups * c.out_channels) < ROWS_WORTH_PACKING // 8:
        return c.weight
    return p.packed(c.weight, (0, *(axis for axis in c.source.order if axis > 1), 1))


def _reach(phases: Phases) -> list[range]:
    """The source coordinates that any of the phases read, on each spatial axis."""
    spans = zip(*(c.reach() for c in phases if c.out.size), strict=True)
    return [range(min(s.start for s in axis), max(s.stop for s in axis)) for axis in spans]


def _padded_shape(phases: Phases) -> Shape:
    return (*phases[0].source.shape[:SPATIAL], *map(len, _reach(phases)))


def _needs_copy(p: PlanBuilder, phases: Phases) -> bool:
    axes = zip(_reach(phases), phases[0].source.shape[SPATIAL:], strict=True)
    return not p.target.is_gpu and any(span.start < 0 or span.stop > size for span, size in axes)


def _slabs(p: PlanBuilder, phases: Phases, room: int, cost: int) -> list[Phases] | None:
    """A modest number of parts such that any one's padded source fits in `room` bytes.

    If there are several, each takes `cost` bytes of that room.
    """
    slabs, itemsize = [phases], phases[0].source.dtype.itemsize
    while _needs_copy(p, phases):
        largest = max(prod(_padded_shape(slab)) for slab in slabs) * itemsize
        if largest + (cost * len(slabs) if len(slabs) > 1 else 0) <= max(room, _LEAST_ROOM):
            break
        halves = [half for slab in slabs for half in _halves(slab)]
        if not len(slabs) < len(halves) <= _MOST_SLABS:
            return None
        slabs = halves
    return slabs


def _halves(phases: Phases) -> list[Phases]:
    """Splits the samples, or else the longest spatial axis."""
    shape = [max(sizes) for sizes in zip(*(c.out.shape for c in phases), strict=True)]
    axis = 0 if shape[0] > 1 else max(range(SPATIAL, len(shape)), key=shape.__getitem__)
    half = ceil_div(shape[axis], 2)

    def part(c: Correlation, start: int) -> Correlation:
        size = max(min(half, c.out.shape[axis] - start), 0)
        c = c._replace(out=c.out.narrow(axis, start, size))
        if axis == 0:
            return c._replace(source=c.source.narrow(0, start, size))
        windows = list(c.windows)
        window = windows[axis - SPATIAL]
        windows[axis - SPATIAL] = window._replace(start=window.start + start * window.stride)
        return c._replace(windows=tuple(windows))

    return [[part(c, start) for c in phases] for start in range(0, shape[axis], half)]


def _scratch(p: PlanBuilder, slabs: Sequence[Phases], room: int) -> Operand:
    """For the padded source of each slab in turn; widened, if `room` allows."""
    size = max(prod(_padded_shape(slab)) if _needs_copy(p, slab) else 0 for slab in slabs)
    source = slabs[0][0].source
    if size == 0:
        return source.with_axes([(0, 1)])
    wide = widened(source.dtype)
    return p.empty((size,), wide if size * wide.itemsize <= room else source.dtype)


def _padded(p: PlanBuilder, slab: Phases, scratch: Operand) -> Phases:
    """The slab with a source that a CPU can read without bounds."""
    if not _needs_copy(p, slab):
        return slab
    source, spans, shape = slab[0].source, _reach(slab), _padded_shape(slab)
    padded = scratch.with_axes(list(zip(shape, dense_strides(shape, source.order), strict=True)))
    _pad(p, source, spans, padded)
    return [_rebased(c, padded, spans) for c in slab]


def _rebased(c: Correlation, source: Operand, spans: Sequence[range]) -> Correlation:
    pairs = zip(c.windows, spans, strict=True)
    windows = tuple(window._replace(start=window.start - span.start) for window, span in pairs)
    return c._replace(source=source, windows=windows)


def _pad(p: PlanBuilder, source: Operand, spans: Sequence[range], out: Operand) -> None:
    """Copies these coordinates of `source`, with zeros for those outside it."""
    is_small = out.size <= _SMALL_COPY
    if is_small:
        fill(p, out, 0)
    for axis, span in enumerate(spans, SPATIAL):
        before = min(max(-span.start, 0), len(span))
        kept = max(min(span.stop, source.shape[axis]) - max(span.start, 0), 0)
        if not is_small:
            fill(p, out.narrow(axis, 0, before), 0)
            fill(p, out.narrow(axis, before + kept, len(span) - before - kept), 0)
        source, out = source.narrow(axis, max(span.start, 0), kept), out.narrow(axis, before, kept)
    if out.size:
        copy(p, source, out)
