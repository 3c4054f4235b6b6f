"""Images on a device, and their smaller copies.

The copies have a few standard shapes, whatever the image's, and their pixels are stretched to suit.
Geometry reaches the compiled programs as data. So only the finest level is traced for a new size.
"""

import functools
import math
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

import pullback as pb
from pullback.align.geometry import THINNEST, Array, Grid, Matrix, Shape, transform, zoom_of
from pullback.align.resampling import sampled
from pullback.align.solver.filters import (
    Vectors,
    extended,
    number,
    on_device,
    resized,
    summed,
    terms_of,
)

ASPECTS_PER_OCTAVE = {2: 2, 3: 1}
MANY_PIXELS = 12_000_000
"""Past this, memory matters more than the time to trace a program or to allocate."""


def side_of(rung: int) -> int:
    """The pixels along a copy's longest side: 8, 12, 16, 24, 32 and so on."""
    return (8, 12)[rung % 2] << rung // 2


@functools.lru_cache(256)
def _shape_at(shape: Shape, extent: tuple[float, ...], rung: int) -> Shape:
    classes = ASPECTS_PER_OCTAVE[len(shape)]
    aspects = 2 ** (np.round(classes * np.log2(np.divide(extent, max(extent)))) / classes)
    wanted = np.maximum(4 * np.round(side_of(rung) * aspects / 4), THINNEST)
    return tuple(np.minimum(wanted, shape).astype(int).tolist())


def padded_shape(shape: Shape, device: str) -> Shape:
    """On a GPU, one of a few: the added pixels take far less time than tracing for a new shape."""
    steps = (max(1 << (size - 1).bit_length() >> 3, 4 if size > THINNEST else 1) for size in shape)
    padded = tuple(size + -size % step for size, step in zip(shape, steps, strict=True))
    return shape if device == "cpu" or math.prod(padded) > MANY_PIXELS else padded


def regridded(grid: Grid, shape: Shape) -> Grid:
    """The same box in other pixels."""
    stretch = np.divide(grid.shape, shape)
    return Grid(shape, grid.affine @ transform(np.diag(stretch), (stretch - 1) / 2))


@dataclass(frozen=True, eq=False)
class Layer:
    values: pb.Tensor
    """(N, 1, *spatial), of about mean 0 and variance 1. N is 1, or counts frames on one grid."""
    valid: pb.Tensor
    """How much each value counts, from 0 to 1. Frames may share one."""
    grid: Grid
    is_whole: bool = False
    """Whether it is known that nothing is masked."""
    _copies: dict[int, "Layer"] = field(default_factory=dict, repr=False)

    @property
    def device(self) -> str:
        return self.values.device

    def shape_at(self, rung: int) -> Shape:
        return _shape_at(self.grid.shape, tuple(self.grid.extent.tolist()), rung)

    def at(self, rung: int) -> "Layer":
        """The copy on a rung of the ladder of sizes. Above some rung that is the layer itself."""
        if rung not in self._copies:
            shape = self.shape_at(rung)
            if self.grid.pixels < 1.3**self.grid.rank * math.prod(shape):
                return self
            above = self.at(rung + 2)
            values, grid = resized(above.values, shape), regridded(self.grid, shape)
            self._copies[rung] = (
                whole(values, grid)
                if self.is_whole
                else Layer(values, resized(above.valid, shape), grid)
            )
        return self._copies[rung]

    def rung_for(self, pixels: int) -> int:
        """The highest whose shape has no more than `pixels`, or else the first that is whole."""
        rung = 0
        while self.shape_at(rung) != self.grid.shape:
            if math.prod(self.shape_at(rung + 1)) > pixels:
                break
            rung += 1
        return rung

    def like(self, other: "Layer", motion: Matrix, sharpness: float = 1.0) -> "Layer":
        """The copy that shows as much detail as `other`, from whose world `motion` leads here."""
        side = sharpness * self.grid.extent.max() / (other.cell * zoom_of(motion))
        if side * 1.3 > self.grid.extent.max() / self.cell:
            return self
        return self.at(max(round(2 * math.log2(side / 8.24)), 0))

    @functools.cached_property
    def cell(self) -> float:
        """The size of a pixel: that along the longest side, unless the image's own are finer."""
        grid = self.grid
        return float(min(grid.spacing[grid.extent.argmax()], 1.42 * grid.spacing.min()))

    def softened(self, other: "Layer", motion: Matrix) -> "Layer":
        """Blurred along each axis on which `other`, where `motion` leads, has much larger pixels.

        An outline is otherwise placed with a bias.
        """
        crossed = np.linalg.norm(self.grid.onto(other.grid, motion)[:-1, :-1], axis=0)[::-1]
        shape = np.array(self.grid.shape)
        fewer = np.where(crossed < 0.6, np.ceil(shape * crossed * 1.25), shape).astype(int)
        if (fewer == shape).all():
            return self
        values = resized(resized(self.values, tuple(fewer.tolist())), self.grid.shape)
        return Layer(values, self.valid, self.grid, self.is_whole)

    def padded(self) -> "Layer":
        """With more pixels at its far ends, which do not count."""
        if (shape := padded_shape(self.grid.shape, self.device)) == self.grid.shape:
            return self
        grid = Grid(shape, self.grid.affine)
        return Layer(extended(self.values, shape), extended(self.valid, shape, 0.0), grid)

    def make_room(self) -> None:
        """Frees the device's pool, if this is large: the next stage's blocks have other sizes."""
        if self.grid.pixels > MANY_PIXELS:
            pb.empty_cache(self.device)

    def moved(self, motion: Matrix) -> "Layer":
        return Layer(self.values, self.valid, self.grid.moved(motion), self.is_whole)

    def cropped(self) -> "Layer":
        """The least box that holds all that counts, and no thinner than shrinking would leave."""
        if self.is_whole:
            return self
        axes, box = range(2, self.valid.ndim), []
        for axis, size in zip(axes, self.grid.shape, strict=True):
            shown = np.flatnonzero(self.valid.amax([0, *(a for a in axes if a != axis)]).numpy())
            margin = max(THINNEST - int(shown[-1] - shown[0]), 0) // 2
            box.append(
                slice(max(int(shown[0]) - margin, 0), min(int(shown[-1]) + margin + 1, size))
            )
        is_worth_a_shape = 2 * math.prod(x.stop - x.start for x in box) <= self.grid.pixels
        return self.part(box) if is_worth_a_shape else self

    def part(self, box: list[slice]) -> "Layer":
        values, valid = (x[:, :, *box].contiguous() for x in (self.values, self.valid))
        corner = transform(np.eye(len(box)), [x.start for x in box])
        return Layer(values, valid, Grid(tuple(values.shape[2:]), self.grid.affine @ corner))


def whole(values: pb.Tensor, grid: Grid) -> Layer:
    """A layer in which all counts. That takes no memory to say."""
    return Layer(values, number(1, values.device).expand(values.shape), grid, is_whole=True)


class Overlay(NamedTuple):
    """A moving layer over a fixed one, as tensors that a compiled function can take."""

    fixed: pb.Tensor
    weight: pb.Tensor
    moving: pb.Tensor
    valid: pb.Tensor | None
    """Of the moving values, unless all count."""
    matrices: pb.Tensor
    """For `positions_of`."""

    def __call__(
        self, field: Vectors = (), mode: str = ""
    ) -> tuple[pb.Tensor, pb.Tensor, pb.Tensor]:
        """The fixed values, the moving ones at their pixels, and how much each pair counts."""
        weight, terms = self.weight, terms_of(self.fixed.shape[2:], self.matrices)
        positions = summed(terms, field)
        usual = "cubic" if weight.ndim == 4 else "linear"  # In a volume it would cost most of all.
        warped = sampled(self.moving, positions, mode or usual)
        if self.valid is not None:
            return self.fixed, warped, weight * sampled(self.valid, positions, padding="zeros")
        rows = zip(*(x.split(1, 1) for x in terms), strict=True)
        for row, size in zip(rows, self.moving.shape[:1:-1], strict=True):
            along = summed(row, field)  # A slice of the positions would have them stored.
            weight = weight * ((size + 1) / 2 - (along - (size - 1) / 2).abs()).clamp(0, 1)
        return self.fixed, warped, weight


def overlay(fixed: Layer, moving: Layer, motions: Array, unit: float = 0.0) -> Overlay:
    """Under N motions of the world, (N, rank + 1, rank + 1).

    A field acts before the motion. It lies along the fixed layer's axes, in lengths of `unit`.
    """
    matrices = fixed.grid.onto(moving.grid, motions)[:, :-1]
    along = matrices[:, :, :-1] * unit / fixed.grid.spacing[::-1]
    return Overlay(
        fixed.values,
        fixed.valid,
        moving.values,
        None if moving.is_whole else moving.valid,
        on_device(np.concatenate([matrices, along], 2), fixed.device),
    )
