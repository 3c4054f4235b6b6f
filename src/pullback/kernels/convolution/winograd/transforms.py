"""The kernels that take tiles of an image to the points, and back.

An image is (N, *spatial, C) and its points are (points, tiles, C), both with channels fastest.
"""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from pullback import lang
from pullback.dtypes import float32
from pullback.kernels.common.mapping import Position, cpu_lanes, launch_map
from pullback.kernels.convolution.winograd.matrices import Matrix, transposed
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand

Patch = Mapping[tuple[int, ...], Value]
"""A value at each place of a tile, in row-major order."""


class Tiling(NamedTuple):
    """On one axis. A dilated layer's tiles interleave: `dilation` of them cover each stretch."""

    outputs: int
    count: Any
    dilation: Any
    start: Any = 0

    def places(self, tile: Value, size: int) -> list[Value]:
        stretch, phase = divmod(tile, self.dilation)
        first = self.start + stretch * self.outputs * self.dilation + phase
        return [first + step * self.dilation for step in range(size)]


class Tiles(NamedTuple):
    """An image, and how it is cut."""

    image: Any
    axes: Sequence[Tiling]

    def for_launch(self) -> "Tiles":
        return Tiles(self.image, [Tiling(x.outputs, *map(Scalar, x[1:])) for x in self.axes])

    def places(
        self, tile: Value, sizes: Sequence[int]
    ) -> Iterator[tuple[tuple[int, ...], Value, Value]]:
        """Each place of a patch of these sizes, its offset, and whether it lies in the image."""
        image: TensorRef = self.image
        sample, *numbers = lang.unravel(tile, [image.shape[0], *(x.count for x in self.axes)])
        lines = list(map(Tiling.places, self.axes, numbers, sizes))
        for place in itertools.product(*map(range, sizes)):
            at = [line[step] for line, step in zip(lines, place, strict=True)]
            yield (
                place,
                image.offset([sample, *at]),
                lang.all_of(map(lang.is_inside, at, image.shape[1:])),
            )


class Direct(NamedTuple):
    """What a tile's plain sums need: the source's tiles, and a weight as (C, *taps, K)."""

    source: Tiles
    weight: Any
    taps: Sequence[int]


def spread(p: PlanBuilder, tiles: Tiles, matrices: Sequence[Matrix], points: Operand) -> None:
    """Fills `points` from the patch of each tile, with zeros beyond the image."""
    arguments = tiles.for_launch(), matrices, points
    lanes, cost = cpu_lanes(p.target, float32), points.shape[0]
    launch_map(p, _spread, points.shape[1:], *arguments, lanes=lanes, cost=cost, name="to_points")


def collect(
    p: PlanBuilder,
    points: Operand,
    matrices: Sequence[Matrix],
    tiles: Tiles,
    bias: Operand | None = None,
    direct: Direct | None = None,
) -> None:
    """The transpose of `spread`, for tiles that do not overlap."""
    direct = direct and direct._replace(source=direct.source.for_launch())
    arguments = points, [*map(transposed, matrices)], tiles.for_launch(), bias, direct
    lanes, cost = cpu_lanes(p.target, float32), points.shape[0]
    launch_map(
        p, _collect, points.shape[1:], *arguments, lanes=lanes, cost=cost, name="from_points"
    )


def _spread(
    k: Builder, at: Position, tiles: Tiles, matrices: Sequence[Matrix], points: TensorRef
) -> None:
    """A run of channels takes one tile: it loads the patch, and transforms one axis at a time.

    A CPU cannot foresee so many short rows, so it asks for what the next tile will add to them.
    """
    (tile, channel), (image, axes), patch = at.coordinates, tiles, {}
    sizes = [len(x[0]) for x in matrices]
    for place, offset, inside in tiles.places(tile, sizes):
        patch[place] = image.buffer.load(offset + channel, at.lanes, _both(at, inside))
        if not k.target.is_gpu and place[-1] >= sizes[-1] - axes[-1].outputs:
            image.buffer.prefetch(offset + channel + axes[-1].outputs * image.strides[-2])
    for point, value in enumerate(_transformed(patch, matrices).values()):
        points.store((point, tile, channel), value, at.mask)


def _collect(
    k: Builder,
    at: Position,
    points: TensorRef,
    matrices: Sequence[Matrix],
    tiles: Tiles,
    bias: TensorRef | None,
    direct: Direct | None,
) -> None:
    """As `_spread`. A value that is not finite spoils its whole tile, which is then summed anew."""
    tile, channel = at.coordinates
    places = enumerate(itertools.product(*(range(len(x[0])) for x in matrices)))
    patch = {place: points.load((n, tile, channel), at.lanes, at.mask) for n, place in places}
    sums = {place: k.variable(x) for place, x in _transformed(patch, matrices).items()}
    if direct is not None:
        total = sum((x.value for x in sums.values()), lang.constant(0, float32))
        with k.when(lang.any_lane(~lang.isfinite(total))):
            _sum_directly(k, at, direct, matrices, sums)
    added = None if bias is None else bias.load((channel,), at.lanes, at.mask)
    for place, offset, inside in tiles.places(tile, [*map(len, matrices)]):
        value = sums[place].value if added is None else sums[place].value + added
        tiles.image.buffer.store(offset + channel, value, _both(at, inside))


def _sum_directly(
    k: Builder,
    at: Position,
    direct: Direct,
    matrices: Sequence[Matrix],
    sums: Mapping[tuple[int, ...], lang.Variable],
) -> None:
    (tile, column), (source, weight, counts) = at.coordinates, direct
    taps = list(itertools.product(*map(range, counts)))
    for total in sums.values():
        total.value = lang.constant(0, float32).splat(at.lanes)
    places = list(
        source.places(tile, [len(x) + n - 1 for x, n in zip(matrices, counts, strict=True)])
    )
    for channel in k.range(weight.shape[0]):
        step = channel * source.image.strides[-1]
        patch = {n: source.image.buffer.load(at + step, mask=inside) for n, at, inside in places}
        for tap in taps:
            factor = weight.load((channel, *tap, column), at.lanes, at.mask)
            for place, total in sums.items():
                met = patch[tuple(map(sum, zip(place, tap, strict=True)))]
                total.value = lang.fma(met, factor, total.value)


def _both(at: Position, inside: Value) -> Value:
    return lang.all_of([inside, at.mask]).splat(at.lanes)


def _transformed(patch: Patch, matrices: Sequence[Matrix]) -> Patch:
    """`patch` times a matrix on each axis."""
    sizes = [len(matrix[0]) for matrix in matrices]
    for axis, matrix in enumerate(matrices):
        sizes[axis] = len(matrix)
        patch = {
            place: _dot(matrix[place[axis]], patch, place[:axis], place[axis + 1 :])
            for place in itertools.product(*map(range, sizes))
        }
    return patch


def _dot(row: Sequence[float], patch: Patch, before: Sequence[int], after: Sequence[int]) -> Value:
    terms = [(factor, patch[(*before, n, *after)]) for n, factor in enumerate(row) if factor]
    (factor, value), *rest = sorted(terms, key=lambda term: term[0] != 1)
    total = value if factor == 1 else value * factor
    for factor, value in rest:
        total = lang.fma(value, factor, total)
    return total
