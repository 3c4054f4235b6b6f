"""The dense stage: a field on the fixed grid, which acts before the affine motion.

A field is (1, rank, *spatial), in the pixels of its level, with x first.
"""

import math
from collections.abc import Callable

import numpy as np

import pullback as pb
from pullback.align.geometry import Grid, Matrix, Shape
from pullback.align.options import Options
from pullback.align.solver import objective
from pullback.align.solver.descent import descend
from pullback.align.solver.filters import SeparableFilter, Slopes, convolve, gaussian_filter
from pullback.align.solver.layers import Layer, positions_of, resized

INCREMENT_SIGMA = 2.0
SQUARINGS = 4
"""Enough for one level's increment, which is of a few pixels."""
LEAST_RATIO = 0.01
"""What `unfolded` leaves of a pixel's volume, so that rounding cannot fold it again."""
_LOCAL_REPAIRS = 40


class Placement:
    """Turns a field into positions in the moving image: matrix · (p + field[p])."""

    def __init__(self, shape: Shape, matrix: Matrix, device: str) -> None:
        self.base = positions_of(shape, matrix[None, :-1], device)
        linear = matrix[:-1, :-1].reshape(len(shape), len(shape), *(1,) * len(shape))
        self.linear = pb.tensor(linear, dtype=pb.float32, device=device)

    def __call__(self, field: pb.Tensor) -> pb.Tensor:
        return self.base + convolve(field, self.linear)


def increment_filter(grid: Grid, device: str) -> SeparableFilter:
    """Smooths alike along each axis of the world, and turns equal lengths into pixels."""
    fineness = grid.spacing.min() / grid.spacing
    return gaussian_filter(list(INCREMENT_SIGMA * fineness), device, list(fineness[::-1]))


class Level:
    """One size of the pyramid. Its unknown is a smoothed increment to the coarser levels' field."""

    def __init__(
        self, fixed: Layer, moving: Layer, motion: Matrix, start: pb.Tensor, options: Options
    ) -> None:
        grid, device = fixed.grid, start.device
        self.moving, self.start, self.options = moving, start, options
        self.place = Placement(grid.shape, grid.onto(moving.grid, motion), device)
        self.smooth, self.slopes = increment_filter(grid, device), Slopes(grid.spacing, device)
        self.increment = pb.zeros_like(start, requires_grad=True)
        # The overlap is fixed for the level, so nothing is gained by pushing pixels out of it.
        positions = self.place(start)
        warped, weight = moving.values_at(positions), fixed.valid * moving.valid_at(positions)
        self.similarity = objective.METRICS[options.metric](fixed.values, warped, weight)

    def field(self) -> pb.Tensor:
        if self.options.model == "fold-free":
            return _composed(self.start, _flow(self.smooth(self.increment)))
        return self.start + self.smooth(self.increment)

    def loss(self) -> pb.Tensor:
        field = self.field()
        penalty = objective.penalty(self.slopes(field), self.options.smoothness)
        return penalty - self.similarity(self.moving.values_at(self.place(field)))


def refine(level: Level, after_step: Callable[[int], None]) -> tuple[pb.Tensor, pb.Tensor]:
    """The level's field after its steps, and the losses."""
    pixels = math.prod(level.start.shape[2:])
    losses = descend(level.loss, level.increment, level.options.steps, pixels, after_step)
    with pb.no_grad():
        return level.field(), losses


def _composed(second: pb.Tensor, first: pb.Tensor) -> pb.Tensor:
    return first + pb.warp(second, first, padding_mode="border")


def _flow(velocity: pb.Tensor) -> pb.Tensor:
    """Where a steady flow carries each pixel, by scaling and squaring. Its paths never cross."""
    field = velocity * 0.5**SQUARINGS
    for _ in range(SQUARINGS):
        field = _composed(field, field)
    return field


def rescaled(field: pb.Tensor, shape: Shape) -> pb.Tensor:
    """The field at another level, in that level's pixels."""
    stretch = np.divide(shape, field.shape[2:])[::-1].reshape(1, -1, *(1,) * len(shape))
    return resized(field, shape) * pb.tensor(stretch, dtype=pb.float32, device=field.device)


def folded_share(field: pb.Tensor) -> float:
    ratios = objective.volume_ratio(Slopes(np.ones(field.ndim - 2), field.device)(field))
    return float((ratios <= 0.0).sum().item() / ratios.numel())


def unfolded(field: pb.Tensor) -> pb.Tensor:
    """The field, smoothed around any pixel that it folds until none is left.

    A flow cannot fold, but its samples on a grid can, where it squeezes hard. If smoothing there
    does not help, the whole field shrinks, which must end.
    """
    rank, device = field.ndim - 2, field.device
    slopes, repairs = Slopes(np.ones(rank), device), 0
    blur = gaussian_filter((1.0,) * rank, device, (1.0,) * rank)
    while (folded := objective.volume_ratio(slopes(field)) < LEAST_RATIO).any().item():
        if (repairs := repairs + 1) > _LOCAL_REPAIRS:
            field = field * 0.95
        marks = pb.pad(folded.to(pb.float32), (0, 1) * rank).expand(field.shape)
        near = (blur(blur(marks)) * 10.0**rank).clamp(max=1.0)
        field = pb.lerp(field, blur(field) / blur(pb.ones_like(field)), near)
    return field
