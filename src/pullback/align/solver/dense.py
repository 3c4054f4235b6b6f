"""The dense stage at one level: a field on the fixed grid, which acts before the matrix.

Each step linearises the metric, and weighs the field's roughness afresh. That leaves a linear
system, in which each pixel wants both its own match and the weighted mean of its neighbours. A few
Jacobi sweeps with momentum solve it roughly. Each sweep is one fused stencil.
"""

import itertools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

import pullback as pb
from pullback.align.geometry import Array, Matrix
from pullback.align.mapping import determinant
from pullback.align.resampling import total
from pullback.align.solver.filters import (
    Vectors,
    as_taps,
    blur,
    box,
    compiled,
    differences,
    dot,
    on_device,
    positions_of,
    sample,
)
from pullback.align.solver.layers import Layer, Overlay
from pullback.align.solver.metrics import Metric, Tones, window_scores


class Recipe(NamedTuple):
    """What differs between pictures, in which things hide each other, and volumes."""

    stiffness: float
    """The weight of roughness, at a smoothness of 1."""
    edge: float
    """Past this slope, the field gives way more and more easily."""
    brittleness: float
    """The power at which it does."""
    squeeze: float
    """Below this share of its volume, a pixel stiffens."""
    barrier: float
    """The stiffness that a pixel of no volume gains."""
    sweeps: int
    momentum: float
    polish: float
    """How far each step ends nearer the mean of the neighbours, which sheds lone outliers."""
    borrows: bool
    """Whether pixels try the motions of others."""
    coarse: float
    """The power of a level's pixel size by which it is stiffer."""


RECIPES = {
    2: Recipe(6.75, 0.03, 0.75, 0.1, 0.07, 8, 1.6, 1.0, True, 0.0),
    3: Recipe(0.17, 0.15, 0.01, 0.5, 10.0, 4, 1.5, 0.0, False, 0.0),
}
NEIGHBOUR_WEIGHT = 0.3
LONGEST_STEP = 1.0
"""In pixels of the level."""
BORROWING_DISTANCES = (8, 3, 12, 5)
BORROWING_GAIN = 0.01
BORROW_EVERY = 2


class _Geometry(NamedTuple):
    taps: tuple[pb.Tensor, ...]
    """A mean of the neighbours that reaches alike along each axis of the world."""
    scales: tuple[pb.Tensor, ...]
    """They turn `differences` into slopes."""
    reach: pb.Tensor


class _System(NamedTuple):
    """Each pixel's best motion is `base` + `gains` · blur(`grip` × field)."""

    base: Vectors
    gains: Vectors
    """A symmetric matrix, as its upper triangle."""
    grip: pb.Tensor
    """Two pixels hold to each other with the product of their grips."""
    around: pb.Tensor
    """Its blur."""


class Level:
    """One size of the pyramid, for a batch of fields that each have their own smoothness."""

    def __init__(
        self, fixed: Layer, moving: Layer, motion: Matrix, unit: float, smoothness: Array
    ) -> None:
        grid, device = fixed.grid, fixed.device
        self.fixed, self.recipe = fixed, RECIPES[grid.rank]
        self.overlay = Overlay(fixed, moving, np.array([motion] * len(smoothness)), unit)
        spacing = grid.spacing / unit
        sides = NEIGHBOUR_WEIGHT * (spacing.min() / spacing) ** 2
        self._geometry = _Geometry(
            as_taps([(side, 1 - 2 * side, side) for side in sides], device),
            tuple(on_device(0.5 / each, device) for each in spacing[::-1]),
            on_device(LONGEST_STEP * spacing.min(), device),
        )
        stiffness = np.maximum(smoothness, 1e-3) * self.recipe.stiffness / NEIGHBOUR_WEIGHT
        stiffness = stiffness * spacing.min() ** (self.recipe.coarse - 2)
        self._stiffness = on_device(stiffness.reshape(-1, *(1,) * (grid.rank + 1)), device)

    def refine(
        self,
        field: Vectors,
        metric: Metric,
        tones: Tones,
        steps: int,
        after_step: Callable[[pb.Tensor], None],
        *,
        may_fold: bool,
        may_borrow: bool,
    ) -> Vectors:
        """The field after its steps. Nothing here waits for a GPU."""
        recipe, fixed, geometry = self.recipe, self.fixed.values, self._geometry
        weights = self._stiffness, on_device(0 if may_fold else recipe.barrier, fixed.device)
        for step in range(steps):
            if recipe.borrows and may_borrow and step % BORROW_EVERY == 1 and step < steps - 2:
                field = self._borrowed(field, tones, step // BORROW_EVERY)
            images = fixed, *self.overlay(field)
            loss, system = _linearised(images, field, tones, geometry, weights, metric, recipe)
            del images
            field = _solved(field, system, geometry, recipe)
            del system
            after_step(loss)
        return field

    def _borrowed(self, field: Vectors, tones: Tones, turn: int) -> Vectors:
        """Each pixel takes the motion from some way off along an axis, if that fits it better.

        Coarse levels spread a thing's motion onto its surroundings, further than descent can undo.
        """
        rank, device = len(field), self.fixed.device
        distance = BORROWING_DISTANCES[turn % len(BORROWING_DISTANCES)]
        shifts = np.tile(np.eye(rank, rank + 1), (2 * rank + 1, 1, 1))
        shifts[1:, :, -1] = np.concatenate([np.eye(rank), -np.eye(rank)]) * distance
        images = self.fixed.values, self.fixed.valid, self.overlay.moving.values
        return _borrowed(images, self.overlay.matrices, field, on_device(shifts, device), tones)


def _pairs(rank: int) -> list[tuple[int, int]]:
    return [*itertools.combinations_with_replacement(range(rank), 2)]


def _rows(triangle: Sequence[pb.Tensor], rank: int) -> list[list[pb.Tensor]]:
    at = _pairs(rank).index
    return [[triangle[at((min(i, j), max(i, j)))] for j in range(rank)] for i in range(rank)]


def _slopes(x: pb.Tensor, geometry: _Geometry) -> list[pb.Tensor]:
    return [d * scale for d, scale in zip(differences(x), geometry.scales, strict=True)]


def _plus_diagonal(rows: list[list[pb.Tensor]], term: pb.Tensor | float) -> list[list[pb.Tensor]]:
    return [[x + term if i == j else x for j, x in enumerate(row)] for i, row in enumerate(rows)]


@compiled
def _linearised(
    images: tuple[pb.Tensor, pb.Tensor, pb.Tensor],
    field: Vectors,
    tones: Tones,
    geometry: _Geometry,
    weights: tuple[pb.Tensor, pb.Tensor],
    metric: Metric,
    recipe: Recipe,
) -> tuple[pb.Tensor, _System]:
    rank, taps, (stiffness, barrier) = len(field), geometry.taps, weights
    grip = _grip(field, geometry, barrier, recipe)
    around = blur(grip, taps)
    loss, slope, curvature = metric(*images, tones)
    # One pixel tells the motion only across its own edge, so each pools its neighbours' evidence.
    gradient = _slopes(images[1], geometry)
    forces = [blur(slope * x, taps) for x in gradient]
    rows = _rows([blur(curvature * gradient[i] * gradient[j], taps) for i, j in _pairs(rank)], rank)
    wanted = [dot(row, field) - force for row, force in zip(rows, forces, strict=True)]
    hold = stiffness * grip
    # Scaled to a trace of about 1, and never so near singular that float32 could not invert it.
    trace = total([row[i] for i, row in enumerate(rows)])
    diagonal = pb.maximum(hold * around, trace * 2e-3)
    scale = 1 / (trace + diagonal)
    scaled = _rows([rows[i][j] * scale for i, j in _pairs(rank)], rank)
    inverse = [x * scale for x in _inverted(_plus_diagonal(scaled, diagonal * scale))]
    base = tuple(dot(row, wanted) for row in _rows(inverse, rank))
    pull = diagonal / around
    return loss.flatten(), _System(base, tuple(x * pull for x in inverse), grip, around)


def _grip(field: Vectors, geometry: _Geometry, barrier: pb.Tensor, recipe: Recipe) -> pb.Tensor:
    """It is weak across an edge in the field, and strong where a pixel is about to fold."""
    slopes = [_slopes(component, geometry) for component in field]
    roughness = total([dot(row, row) for row in slopes])
    squeezed = (1 - determinant(_plus_diagonal(slopes, 1.0)) * (1 / recipe.squeeze)).clamp(0, 1)
    yielding = (roughness * recipe.edge**-2 + 1) ** -recipe.brittleness
    return (yielding + barrier * squeezed.square()).sqrt()


def _inverted(rows: list[list[pb.Tensor]]) -> list[pb.Tensor]:
    """The upper triangle of a symmetric matrix's inverse."""

    def cofactor(i: int, j: int) -> pb.Tensor:
        minor = determinant([row[:j] + row[j + 1 :] for row in rows[:i] + rows[i + 1 :]])
        return -minor if (i + j) % 2 else minor

    cofactors = [cofactor(i, j) for i, j in _pairs(len(rows))]
    per_determinant = 1 / dot(rows[0], cofactors[: len(rows)])
    return [x * per_determinant for x in cofactors]


@compiled
def _solved(start: Vectors, system: _System, geometry: _Geometry, recipe: Recipe) -> Vectors:
    gains, old, field = _rows(system.gains, len(start)), start, start
    for sweep in range(recipe.sweeps):
        sums = [blur(x * system.grip, geometry.taps) for x in field]
        new = tuple(base + dot(row, sums) for base, row in zip(system.base, gains, strict=True))
        if sweep:
            new = tuple(pb.lerp(a, b, recipe.momentum) for a, b in zip(old, new, strict=True))
        old, field = field, new
    if recipe.polish:
        means = (blur(x * system.grip, geometry.taps) / system.around for x in field)
        field = tuple(pb.lerp(a, b, recipe.polish) for a, b in zip(field, means, strict=True))
    reach = geometry.reach
    return tuple(a + (b - a).clamp(-reach, reach) for a, b in zip(start, field, strict=True))


@compiled
def _borrowed(
    images: tuple[pb.Tensor, pb.Tensor, pb.Tensor],
    matrices: pb.Tensor,
    field: Vectors,
    shifts: pb.Tensor,
    tones: Tones,
) -> Vectors:
    """The first of the shifts is none. A batch's fields ride through the sampler as channels."""
    (fixed, valid, moving), shape, count = images, field[0].shape[2:], len(shifts)
    sources = positions_of(shape, shifts)
    offers = [sample(x.transpose(0, 1), sources, "border", "nearest") for x in field]
    flat = tuple(x.reshape(-1, 1, *shape) for x in offers)
    positions = positions_of(shape, matrices.repeat(count, 1, 1), flat)
    noise = tones.noise.repeat(count, *(1,) * (len(shape) + 1))
    scores = window_scores(
        fixed, sample(moving, positions, "border"), valid, tones._replace(noise=noise)
    )
    own, *others = box(scores, 3).split(len(field[0]))
    best = own + BORROWING_GAIN
    for index, score in enumerate(others, 1):
        is_better, best = score > best, pb.maximum(score, best)
        field = tuple(
            pb.where(is_better, offer[index, :, None], x)
            for offer, x in zip(offers, field, strict=True)
        )
    return field
