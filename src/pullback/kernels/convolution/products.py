"""Convolutions as contractions, for layers with enough channels to fill their tiles.

A GPU's loads test the source's bounds. A CPU's inner loop has no time to, so it reads a padded
copy, made a slab at a time if the whole would take too much workspace.
"""

from collections.abc import Iterator, Sequence
from math import prod

from pullback.backends.array import dense_strides
from pullback.dtypes import widened
from pullback.graph import Shape
from pullback.kernels.convolution.geometry import SPATIAL, Correlation
from pullback.kernels.elementwise import fill
from pullback.kernels.mapping import ceil_div
from pullback.kernels.matmul.contraction import Axis, Bound, Contraction, Factor
from pullback.kernels.matmul.planners import ROWS_WORTH_PACKING, contract, size_in_bytes
from pullback.kernels.movement import copy
from pullback.kernels.operand import Operand
from pullback.kernels.planning import PlanBuilder
from pullback.kernels.reduction import sum_into

Phases = Sequence[Correlation]
"""Correlations that have one source."""

_MOST_SLABS = 64
_SMALL_COPY = 1 << 16


def _contraction(c: Correlation) -> Contraction:
    """Rows are output positions, columns output channels, and the depth is channels and taps."""
    source, weight, bias, out, windows = c
    sizes, strides = source.shape[SPATIAL:], source.strides[SPATIAL:]
    bounded = [i for i, span in enumerate(c.reach()) if span.start < 0 or span.stop > sizes[i]]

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
        *(Factor(weight), out, bias),
        (Axis(c.groups, source.strides[1], weight.strides[0], out.strides[1], bias_strides[0]),),
        tuple(rows),
        (Axis(c.out_channels, 0, weight.strides[1], out.strides[2], bias_strides[1]),),
        tuple(depth),
    )


def _weight_contraction(c: Correlation) -> Contraction:
    """The same axes, but summed over positions, with the weight as the result."""
    forward = _contraction(c)
    batch, positions, columns, taps = (
        tuple(axis._replace(b=axis.out, out=axis.b) for axis in axes) for axes in forward[4:]
    )
    return Contraction(forward.a, Factor(c.out), c.weight, None, batch, taps, columns, positions)


def _room(phases: Phases) -> int:
    """The bytes of workspace to allow, beside that for one copy of the weight."""
    return size_in_bytes(phases[0].source, *(c.out for c in phases)) * 15 // 16


def try_correlate(p: PlanBuilder, phases: Phases) -> bool:
    """Plans the phases, unless their padding is out of all proportion."""
    room = _room(phases)
    slabs = _slabs(p, phases, room * 3 // 4)
    if slabs is None:
        return False
    bias = phases[0].bias and p.packed(phases[0].bias)
    weights = [_packed_weight(p, c) for c in phases]
    for slab in _padded(p, slabs, room * 3 // 4):
        for c, weight in zip(slab, weights, strict=True):
            if c.out.size:
                product = _contraction(c._replace(weight=weight, bias=bias))
                contract(p, product, room // (4 * len(slabs) * len(phases)))
    return True


def try_weight_gradient(p: PlanBuilder, c: Correlation) -> bool:
    """Plans it, unless the padding is out of all proportion."""
    room = _room([c])
    slabs = _slabs(p, [c], room * 3 // 4)
    if slabs is None:
        return False
    room = (room // 4 + size_in_bytes(c.weight)) // len(slabs)
    if len(slabs) == 1:
        for (whole,) in _padded(p, slabs, _room([c]) * 3 // 4):
            contract(p, _weight_contraction(whole), room)
        return True
    partial = p.empty((len(slabs), *c.weight.shape), widened(c.weight.dtype))
    for number, (slab,) in enumerate(_padded(p, slabs, _room([c]) * 3 // 4)):
        weight = partial.narrow(0, number, 1).with_axes(partial.axes()[1:])
        room_left = room - size_in_bytes(weight)
        contract(p, _weight_contraction(slab._replace(weight=weight)), room_left)
    sum_into(p, partial, c.weight.with_axes([(1, 0), *c.weight.axes()]))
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


def _reads_padding(phases: Phases) -> bool:
    axes = zip(_reach(phases), phases[0].source.shape[SPATIAL:], strict=True)
    return any(span.start < 0 or span.stop > size for span, size in axes)


def _slabs(p: PlanBuilder, phases: Phases, room: int) -> list[Phases] | None:
    """Parts whose padded sources each fit in `room` bytes, if a modest number of them do."""
    if p.target.is_gpu or not _reads_padding(phases):
        return [phases]
    slabs = [phases]
    while prod(_padded_shape(slabs[0])) * phases[0].source.dtype.itemsize > max(room, _SMALL_COPY):
        if len(slabs) >= _MOST_SLABS:
            return None
        halves = [half for slab in slabs for half in _halves(slab)]
        if len(halves) == len(slabs):
            return None
        slabs = sorted(halves, key=lambda slab: -prod(_padded_shape(slab)))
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


def _padded(p: PlanBuilder, slabs: Sequence[Phases], room: int) -> Iterator[Phases]:
    """Each slab with a source that needs no bounds. It is good until the next one is asked for."""
    if p.target.is_gpu or not any(map(_reads_padding, slabs)):
        yield from slabs
        return
    size, dtype = max(prod(_padded_shape(slab)) for slab in slabs), slabs[0][0].source.dtype
    if size * widened(dtype).itemsize <= max(room, _SMALL_COPY):
        dtype = widened(dtype)
    scratch = p.empty((size,), dtype)
    for slab in slabs:
        source, spans, shape = slab[0].source, _reach(slab), _padded_shape(slab)
        padded = scratch.with_axes(
            list(zip(shape, dense_strides(shape, source.order), strict=True))
        )
        _pad(p, source, spans, padded)
        yield [_rebased(c, padded, spans) for c in slab]


def _rebased(c: Correlation, source: Operand, spans: Sequence[range]) -> Correlation:
    pairs = zip(c.windows, spans, strict=True)
    windows = tuple(window._replace(start=window.start - span.start) for window, span in pairs)
    return c._replace(source=source, windows=windows)


def _pad(p: PlanBuilder, source: Operand, spans: Sequence[range], out: Operand) -> None:
    """Copies these coordinates of `source`. One fill is quicker if small, and else one a side."""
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
