"""Which layers take Winograd's algorithm, and their passes, a slab of tiles at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from pullback.backends.array import CACHE_LINE, dense_strides
from pullback.dtypes import float32, widened
from pullback.graph import Shape
from pullback.kernels.convolution.geometry import CHANNEL, GROUP, SPATIAL, Correlation
from pullback.kernels.convolution.winograd.matrices import matrices
from pullback.kernels.convolution.winograd.transforms import Direct, Tiles, Tiling, collect, spread
from pullback.kernels.matmul.contraction import Axis, Contraction, Factor
from pullback.kernels.matmul.planners import contract
from pullback.kernels.pointwise.movement import copy
from pullback.ops.convolution import Convolution
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, even_share

_LEAST_WORK = 1 << 24
"""Multiply-adds of the direct sum. With fewer, the launches cost more than is saved."""
_MOST_POINTS, _MOST_FACTORS = 64, 1 << 24
"""Of a tile, and of the weight at all the points."""
_MOST_SLABS = 32
_WORTHWHILE = 0.8
"""The share of the direct sum's time that it must be expected to beat."""


class _Costs(NamedTuple):
    image: int
    weight: int
    """Of writing and reading a value at a point, in multiply-adds."""
    slab_bytes: int
    """The points of a slab should stay in the last cache."""


_CPU, _GPU = _Costs(16, 40, 8 << 20), _Costs(64, 64, 128 << 20)


def choose_outputs(p: PlanBuilder, op: Convolution, c: Correlation) -> int | None:
    """How many outputs a tile should have on an axis, if the algorithm suits the layer at all."""
    is_plain = c.groups == 1 and all(window.stride == 1 for window in c.windows)
    has_taps = max(c.taps) == 3 and set(c.taps) <= {1, 3} and widened(c.out.dtype) is float32
    work = c.out.size * c.in_channels * math.prod(c.taps)
    is_allowed = p.target.is_gpu or op.precision == "default"
    if not (is_plain and has_taps and is_allowed and work >= _LEAST_WORK):
        return None
    costs, inputs, outputs = _GPU if p.target.is_gpu else _CPU, c.in_channels, c.out_channels

    def cost(side: int) -> float:
        layer = _Layer(c, side)
        each = inputs * outputs + costs.image * (inputs + outputs)
        total = layer.points * (layer.tiles * each + costs.weight * inputs * outputs)
        fits = layer.points <= _MOST_POINTS and layer.points * inputs * outputs <= _MOST_FACTORS
        return total if fits else math.inf

    best = min((4, 2), key=cost)
    return best if cost(best) < _WORTHWHILE * work else None


class _Layer:
    """A correlation, cut into tiles with `side` outputs on each axis that has several taps."""

    def __init__(self, c: Correlation, side: int) -> None:
        self.c, self.side = c, side
        self.axes = [
            _tiling(size, side if taps > 1 else 1, window.dilation if taps > 1 else 1)
            for size, taps, window in zip(c.out.shape[SPATIAL:], c.taps, c.windows, strict=True)
        ]
        each = [matrices(x.outputs, taps) for x, taps in zip(self.axes, c.taps, strict=True)]
        self.of_source, self.of_weight, self.of_output = zip(*each, strict=True)
        self.points = math.prod(map(len, self.of_source))
        self.tiles: int = c.out.shape[0] * math.prod(x.count for x in self.axes)

    def source_tiles(self, image: Operand) -> Tiles:
        pairs = zip(self.axes, self.c.windows, strict=True)
        return Tiles(image, [axis._replace(start=window.start) for axis, window in pairs])

    def weight_tiles(self, weight: Operand) -> Tiles:
        """Each input channel's taps are an image of one tile."""
        return Tiles(weight, [Tiling(taps, 1, 1) for taps in self.c.taps])

    def slabs(self, p: PlanBuilder) -> list["_Layer"]:
        """Whole samples, or bands of one. Each reads all the weights, so it must not be small."""
        c, first = self.c, self.axes[0]
        channels, samples = c.in_channels + c.out_channels, c.out.shape[0]
        cached = (_GPU if p.target.is_gpu else _CPU).slab_bytes // (4 * self.points * channels)
        most = max(
            cached, 2 * c.in_channels * c.out_channels // channels, self.tiles // _MOST_SLABS
        )
        stretches, rows = first.count // first.dilation, first.outputs * first.dilation
        together = even_share(samples, max(most * samples // self.tiles, 1))
        band = rows * even_share(stretches, max(most * samples * stretches // self.tiles, 1))
        return [
            _Layer(_part(c, sample, together, row, band), self.side)
            for sample in range(0, samples, together)
            for row in range(0, c.out.shape[SPATIAL], band)
        ]


def _tiling(size: int, outputs: int, dilation: int) -> Tiling:
    return Tiling(outputs, ceil_div(size, outputs * dilation) * dilation, dilation)


def _part(c: Correlation, sample: int, samples: int, row: int, rows: int) -> Correlation:
    """Some samples and rows of the output, with the rows of the source that those read."""
    samples, rows = min(samples, c.out.shape[0] - sample), min(rows, c.out.shape[SPATIAL] - row)
    window, height = c.windows[0], c.source.shape[SPATIAL]
    start = window.start + row
    top = min(max(start, 0), height - 1)
    bottom = min(max(start + window.reach(rows, c.taps[0]), top), height - 1)
    return c._replace(
        source=c.source.narrow(0, sample, samples).narrow(SPATIAL, top, bottom - top + 1),
        out=c.out.narrow(0, sample, samples).narrow(SPATIAL, row, rows),
        windows=(window._replace(start=start - top), *c.windows[1:]),
    )


def _image(x: Operand) -> Operand:
    """A correlation's source or output as (N, *spatial, C)."""
    return x.with_axes([x.axes()[0], *x.axes()[SPATIAL:], x.axes()[CHANNEL]])


def _taps(weight: Operand) -> Operand:
    """A correlation's weight as (C, *taps, K)."""
    axes = weight.axes()
    return weight.with_axes([*axes[CHANNEL:], axes[GROUP]])


def _dense(scratch: Operand, shape: Shape) -> Operand:
    return scratch.with_axes(list(zip(shape, dense_strides(shape), strict=True)))


def _empty_points(p: PlanBuilder, points: int, rows: int, columns: int) -> Operand:
    """Points lie an odd number of cache lines apart, or a tile's would all fall in one set."""
    line = CACHE_LINE // float32.itemsize
    pitch = (ceil_div(rows * columns, line) | 1) * line
    axes = [(points, pitch), (rows, columns), (columns, 1)]
    return p.empty((points * pitch,), float32).with_axes(axes)


class _Side:
    """The scratch for one tensor's slabs: their points, and a copy with channels last."""

    def __init__(self, p: PlanBuilder, slabs: Sequence[_Layer], images: Sequence[Operand]) -> None:
        self._p, like = p, images[0]
        self._points = _empty_points(
            p, slabs[0].points, max(x.tiles for x in slabs), like.shape[-1]
        )
        largest = max(x.size for x in images)
        self._turned = None if like.strides[-1] == 1 else p.empty((largest,), like.dtype)

    def points(self, slab: _Layer) -> Operand:
        return self._points.narrow(1, 0, slab.tiles)

    def with_channels_last(self, image: Operand) -> Operand:
        return image if self._turned is None else _dense(self._turned, image.shape)

    def read(self, image: Operand) -> Operand:
        if self._turned is not None:
            copy(self._p, image, self.with_channels_last(image))
        return self.with_channels_last(image)

    def write(self, image: Operand) -> None:
        if self._turned is not None:
            copy(self._p, self.with_channels_last(image), image)


def _sides(p: PlanBuilder, slabs: Sequence[_Layer]) -> Iterator[_Side]:
    yield _Side(p, slabs, [_image(x.c.source) for x in slabs])
    yield _Side(p, slabs, [_image(x.c.out) for x in slabs])


def correlate_by_points(p: PlanBuilder, c: Correlation, side: int) -> None:
    layer, weight = _Layer(c, side), p.packed(_taps(c.weight))
    factors = _empty_points(p, layer.points, c.in_channels, c.out_channels)
    spread(p, layer.weight_tiles(weight), layer.of_weight, factors)
    bias = c.bias and c.bias.with_axes(c.bias.axes()[1:])
    inputs, outputs = _sides(p, slabs := layer.slabs(p))
    for slab in slabs:
        source, out = slab.source_tiles(inputs.read(_image(slab.c.source))), _image(slab.c.out)
        spread(p, source, slab.of_source, inputs.points(slab))
        _multiply(p, inputs.points(slab), factors, None, outputs.points(slab))
        tiles = Tiles(outputs.with_channels_last(out), slab.axes)
        collect(p, outputs.points(slab), slab.of_output, tiles, bias, Direct(source, weight))
        outputs.write(out)


def weight_gradient_by_points(p: PlanBuilder, c: Correlation, side: int) -> None:
    """The transpose of the layer in its weight. Each slab adds to the sums of the last."""
    layer, before = _Layer(c, side), None
    inputs, outputs = _sides(p, slabs := layer.slabs(p))
    for slab in slabs:
        source, grad = inputs.read(_image(slab.c.source)), outputs.read(_image(slab.c.out))
        spread(p, slab.source_tiles(source), slab.of_source, inputs.points(slab))
        spread(p, Tiles(grad, slab.axes), slab.of_output, outputs.points(slab))
        sums = _empty_points(p, layer.points, c.in_channels, c.out_channels)
        _multiply(p, inputs.points(slab).permute((0, 2, 1)), outputs.points(slab), before, sums)
        before = sums
    weight = p.empty(_taps(c.weight).shape, c.weight.dtype)
    collect(p, sums, layer.of_weight, layer.weight_tiles(weight))
    copy(p, weight, _taps(c.weight))


def _multiply(p: PlanBuilder, a: Operand, b: Operand, added: Operand | None, out: Operand) -> None:
    """out = a @ b + added, at each point. `added` lies as `out` does."""
    (points, rows, depth), step = a.shape, int(added is not None)
    point, row, column = out.strides
    product = Contraction(
        Factor(a),
        Factor(b),
        out,
        added,
        batch=(Axis(points, a.strides[0], b.strides[0], point, point * step),),
        rows=(Axis(rows, a=a.strides[1], out=row, bias=row * step),),
        columns=(Axis(b.shape[2], b=b.strides[2], out=column, bias=column * step),),
        depth=(Axis(depth, a=a.strides[2], b=b.strides[1]),),
    )
    contract(p, product, a.nbytes if p.target.is_gpu else 0)
