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
        factors = layer.summed * inputs * outputs
        moved = layer.source_count * inputs + layer.tiles * outputs
        total = layer.points * ((layer.tiles + costs.weight) * factors + costs.image * moved)
        fits = layer.points <= _MOST_POINTS and layer.points * factors <= _MOST_FACTORS
        return total if fits else math.inf

    best = min((4, 2), key=cost)
    return best if cost(best) < _WORTHWHILE * work else None


class _Layer:
    """A correlation, cut into tiles with `side` outputs on each axis that has several taps.

    A volume is tiled plane by plane, and its products sum the taps across the planes. Tiles on all
    three axes would have to be small, and so would have over three times the points.
    """

    def __init__(self, c: Correlation, side: int) -> None:
        self.c, self.side = c, side
        self.summed = c.taps[0] if c.taps.count(3) > 2 and c.windows[0].dilation == 1 else 1
        self._taps = (c.taps[0] // self.summed, *c.taps[1:])
        self.axes = [
            _tiling(size, side if taps > 1 else 1, window.dilation if taps > 1 else 1)
            for size, taps, window in zip(c.out.shape[SPATIAL:], self._taps, c.windows, strict=True)
        ]
        each = [matrices(x.outputs, taps) for x, taps in zip(self.axes, self._taps, strict=True)]
        self.of_source, self.of_weight, self.of_output = zip(*each, strict=True)
        self.points = math.prod(map(len, self.of_source))
        self._plane: int = math.prod(x.count for x in self.axes[1:])
        self.tiles: int = c.out.shape[0] * self.axes[0].count * self._plane
        self.source_count = self.tiles + c.out.shape[0] * (self.summed - 1) * self._plane

    def source_tiles(self, image: Operand, *, with_halo: bool = True) -> Tiles:
        """With the further planes that the summed taps reach, or else one for each output tile."""
        pairs = zip(self.axes, self.c.windows, strict=True)
        first, *rest = (axis._replace(start=window.start) for axis, window in pairs)
        return Tiles(
            image, [first._replace(count=first.count + (self.summed - 1) * with_halo), *rest]
        )

    def weight_tiles(self, weight: Operand) -> Tiles:
        """Each input channel's taps are an image with a tile for each summed tap."""
        first, *rest = (Tiling(taps, 1, 1) for taps in self._taps)
        return Tiles(weight, [first._replace(count=self.summed), *rest])

    def empty_factors(self, p: PlanBuilder) -> Operand:
        """On a GPU they have no gaps, or tensor cores could not split their gradient's sums."""
        shape = self.points, self.summed * self.c.in_channels, self.c.out_channels
        return p.empty(shape, float32) if p.target.is_gpu else _empty_points(p, *shape)

    def product(self, source: Operand, factors: Operand, out: Operand) -> Contraction:
        """At each point, the source's tiles times the factors."""
        samples, inputs, outputs = self.c.out.shape[0], self.c.in_channels, self.c.out_channels
        tiles = self.tiles // samples
        sample = Axis(samples, a=self.source_count // samples * inputs, out=tiles * outputs)
        taps = Axis(self.summed, a=self._plane * inputs, b=outputs)
        return Contraction(
            Factor(source),
            Factor(factors),
            out,
            None,
            batch=(Axis(self.points, source.strides[0], factors.strides[0], out.strides[0]),),
            rows=(sample, Axis(tiles, a=inputs, out=outputs)),
            columns=(Axis(outputs, b=1, out=1),),
            depth=(taps, Axis(inputs, a=1, b=self.summed * outputs)),
        )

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

    def __init__(self, p: PlanBuilder, points: int, tiles: int, images: Sequence[Operand]) -> None:
        self._p, like = p, images[0]
        self._points = _empty_points(p, points, tiles, like.shape[-1])
        largest = max(x.size for x in images)
        self._turned = None if like.strides[-1] == 1 else p.empty((largest,), like.dtype)

    def points(self, tiles: int) -> Operand:
        return self._points.narrow(1, 0, tiles)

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
    points = slabs[0].points
    yield _Side(p, points, max(x.source_count for x in slabs), [_image(x.c.source) for x in slabs])
    yield _Side(p, points, max(x.tiles for x in slabs), [_image(x.c.out) for x in slabs])


def correlate_by_points(p: PlanBuilder, c: Correlation, side: int) -> None:
    layer, weight = _Layer(c, side), p.packed(_taps(c.weight))
    spread(p, layer.weight_tiles(weight), layer.of_weight, factors := layer.empty_factors(p))
    bias = c.bias and c.bias.with_axes(c.bias.axes()[1:])
    inputs, outputs = _sides(p, slabs := layer.slabs(p))
    for slab in slabs:
        source, out = inputs.read(_image(slab.c.source)), _image(slab.c.out)
        given, sums = inputs.points(slab.source_count), outputs.points(slab.tiles)
        spread(p, slab.source_tiles(source), slab.of_source, given)
        _multiply(p, slab.product(given, factors, sums))
        direct = Direct(slab.source_tiles(source, with_halo=False), weight, c.taps)
        tiles = Tiles(outputs.with_channels_last(out), slab.axes)
        collect(p, sums, slab.of_output, tiles, bias, direct)
        outputs.write(out)


def weight_gradient_by_points(p: PlanBuilder, c: Correlation, side: int) -> None:
    """The transpose of the layer in its weight. Each slab adds to the sums of the last."""
    layer, before = _Layer(c, side), None
    inputs, outputs = _sides(p, slabs := layer.slabs(p))
    for slab in slabs:
        source, grad = inputs.read(_image(slab.c.source)), outputs.read(_image(slab.c.out))
        given, grads = inputs.points(slab.source_count), outputs.points(slab.tiles)
        spread(p, slab.source_tiles(source), slab.of_source, given)
        spread(p, Tiles(grad, slab.axes), slab.of_output, grads)
        sums = layer.empty_factors(p)
        _multiply(p, slab.product(given, sums, grads).for_second_factor(), before)
        before = sums
    weight = p.empty(_taps(c.weight).shape, c.weight.dtype)
    collect(p, sums, layer.of_weight, layer.weight_tiles(weight))
    copy(p, weight, _taps(c.weight))


def _multiply(p: PlanBuilder, c: Contraction, added: Operand | None = None) -> None:
    """`added` lies as the result does."""
    if added is not None:
        axes = (tuple(x._replace(bias=x.out) for x in kind) for kind in c.axes)
        c = Contraction(c.a, c.b, c.out, added, *axes)
    contract(p, c, c.a.data.nbytes if p.target.is_gpu else 0)
