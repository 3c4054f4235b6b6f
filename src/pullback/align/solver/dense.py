"""The dense stage at one level: a field on the fixed grid, which acts before the matrix.

Each step linearises the metric, and weighs the field's roughness afresh. That leaves a linear
system, in which each pixel wants both its own match and the weighted mean of its neighbours. A few
Jacobi sweeps with momentum solve it roughly. Each sweep is one fused stencil.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

import pullback as pb
from pullback.align.geometry import Array, Matrix
from pullback.align.mapping import determinant
from pullback.align.resampling import sampled, total
from pullback.align.solver.filters import (
    TINY,
    Vectors,
    as_taps,
    blur,
    box,
    compiled,
    convolve,
    dot,
    on_device,
    positions_of,
)
from pullback.align.solver.layers import Layer, Overlay, overlay
from pullback.align.solver.metrics import Metric, Tones, window_scores
from pullback.align.solver.transforms import Transform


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
    polishes: bool
    """Whether each step ends on the mean of the neighbours, which sheds lone outliers."""
    borrows: bool
    """Whether pixels try the motions of others."""
    window: int
    """Of the correlation, for images of one contrast. A narrow one keeps edges in the field."""
    coarse: float
    """The power of a level's pixel size by which it is stiffer."""


RECIPES = {
    2: Recipe(9.0, 0.03, 0.75, 0.17, 0.024, 8, 1.6, True, True, 3, -0.1),
    3: Recipe(0.085, 0.03, 0.01, 0.5, 3.7, 4, 1.4, False, False, 5, -0.5),
}
NEIGHBOUR_WEIGHT = 0.3
"""Of each of the two along the finest axis, in a mean of three pixels."""
LONGEST_STEP = 1.0
"""In pixels of the level."""
BORROWING_DISTANCES = (6, 2, 12, 4, 20)
"""In pixels of the level, in turn."""
BORROWING_GAIN = 0.0005
"""By how much the correlation must rise, so that a flat region keeps its own motion."""
BORROW_EVERY = 2


class _Geometry(NamedTuple):
    taps: Vectors
    """A mean of the neighbours that reaches alike along each axis of the world."""
    slopes: list[Vectors]
    """The taps of the slope along x, y and z. They are of one form, so that they fuse."""
    reach: pb.Tensor


class _System(NamedTuple):
    """At each pixel, u = `grip` × field should be `base` + `gains` · blur(u)."""

    base: Vectors
    gains: Vectors
    """A symmetric matrix, as its upper triangle."""
    grip: pb.Tensor
    """Two pixels hold to each other with the product of their grips."""


class Level:
    """One size of the pyramid, for a batch of fields that each have their own smoothness."""

    def __init__(
        self,
        fixed: Layer,
        moving: Layer,
        motion: Matrix,
        unit: float,
        smoothness: Array,
        model: Transform,
    ) -> None:
        grid, recipe = fixed.grid, RECIPES[fixed.grid.rank]
        self._overlay = overlay(fixed, moving, np.array([motion] * len(smoothness)), unit)
        spacing = grid.spacing / unit
        sides = NEIGHBOUR_WEIGHT * (spacing.min() / spacing) ** 2
        taps = np.tile([0.0, 1, 0], (grid.rank + 1, grid.rank, 1))
        taps[0] = np.column_stack([sides, 1 - 2 * sides, sides])
        for axis, size in enumerate(spacing):
            taps[grid.rank - axis, axis] = -0.5 / size, 0, 0.5 / size
        stiffness = np.maximum(smoothness, 1e-3) * recipe.stiffness / NEIGHBOUR_WEIGHT
        stiffness *= spacing.min() ** (recipe.coarse - 2)
        numbers = LONGEST_STEP * spacing.min(), recipe.barrier * (not model.may_fold), *stiffness
        # A call's time on the host grows with its arguments, so these travel as one.
        self._numbers = on_device([*taps.flat, *numbers], fixed.device)

    def step(
        self, field: Vectors, tones: Tones, metric: Metric
    ) -> tuple[Vectors, Tones, pb.Tensor]:
        """The next field, what is now known of the tones, and the loss before the step."""
        return _step(self._overlay, field, tones, self._numbers, metric)

    def borrowed(self, field: Vectors, tones: Tones, step: int) -> Vectors:
        """Each pixel takes the motion from some way off along an axis, if that fits it better.

        Coarse levels spread a thing's motion onto its surroundings, further than descent can undo.
        """
        if not RECIPES[len(field)].borrows or step % BORROW_EVERY != 1:
            return field
        distance = BORROWING_DISTANCES[step // BORROW_EVERY % len(BORROWING_DISTANCES)]
        return _borrowed(
            self._overlay, field, tones, _shifts(distance, len(field), field[0].device)
        )


@compiled
def _step(
    overlaid: Overlay, field: Vectors, tones: Tones, numbers: pb.Tensor, metric: Metric
) -> tuple[Vectors, Tones, pb.Tensor]:
    rank, recipe = len(field), RECIPES[len(field)]
    tables, reach, barrier, stiffness = numbers.split([3 * rank * (rank + 1), 1, 1, len(field[0])])
    taps, *slopes = map(as_taps, tables.reshape(-1, rank, 3))
    geometry = _Geometry(taps, slopes, reach)
    fixed, warped, weight = overlaid(field)
    loss, slope, curvature, noise = metric(fixed, warped, weight, tones)
    # A pixel that moves by d costs (miss + normal · d)² / 2.
    root = (curvature + TINY).sqrt()
    miss, normal = slope / root, [x * root for x in _slopes(warped, geometry)]
    grip = _grip(field, geometry, barrier, recipe)
    system = _linearised(miss, normal, field, taps, grip, stiffness.reshape(loss.shape))
    return _solved(field, system, geometry, recipe), tones._replace(noise=noise), loss.flatten()


def _pairs(rank: int) -> list[tuple[int, int]]:
    return [*itertools.combinations_with_replacement(range(rank), 2)]


def _rows(triangle: Sequence[pb.Tensor], rank: int) -> list[list[pb.Tensor]]:
    at = _pairs(rank).index
    return [[triangle[at((min(i, j), max(i, j)))] for j in range(rank)] for i in range(rank)]


def _slopes(x: pb.Tensor, geometry: _Geometry) -> list[pb.Tensor]:
    padded = pb.pad(x, (1, 1) * (x.ndim - 2), mode="replicate")
    return [functools.reduce(convolve, taps, padded) for taps in geometry.slopes]


def _plus_diagonal(rows: list[list[pb.Tensor]], term: pb.Tensor | float) -> list[list[pb.Tensor]]:
    return [[x + term if i == j else x for j, x in enumerate(row)] for i, row in enumerate(rows)]


def _linearised(
    miss: pb.Tensor,
    normal: list[pb.Tensor],
    field: Vectors,
    taps: Vectors,
    grip: pb.Tensor,
    stiffness: pb.Tensor,
) -> _System:
    rank = len(field)
    around = blur(grip, taps)
    # One pixel tells the motion only across its own edge, so each pools its neighbours' evidence.
    forces = [blur(miss * x, taps) for x in normal]
    rows = _rows([blur(normal[i] * normal[j], taps) for i, j in _pairs(rank)], rank)
    wanted = [dot(row, field) - force for row, force in zip(rows, forces, strict=True)]
    # Scaled to a trace of about 1, and never so near singular that float32 could not invert it.
    trace = total([row[i] for i, row in enumerate(rows)])
    hold = pb.maximum(stiffness * grip * around, trace * 2e-3)
    scale = 1 / (trace + hold)
    scaled = _rows([rows[i][j] * scale for i, j in _pairs(rank)], rank)
    inverse = _inverted(_plus_diagonal(scaled, hold * scale), scale * grip)
    base, pull = tuple(dot(row, wanted) for row in _rows(inverse, rank)), hold / around
    return _System(base, tuple(x * pull for x in inverse), grip)


def _grip(field: Vectors, geometry: _Geometry, barrier: pb.Tensor, recipe: Recipe) -> pb.Tensor:
    """It is weak across an edge in the field, and strong where a pixel is about to fold."""
    slopes = [_slopes(component, geometry) for component in field]
    roughness = total([dot(row, row) for row in slopes])
    squeezed = (1 - determinant(_plus_diagonal(slopes, 1.0)) * (1 / recipe.squeeze)).clamp(0, 1)
    yielding = (roughness * recipe.edge**-2 + 1) ** -recipe.brittleness
    return (yielding + barrier * squeezed.square()).sqrt()


def _inverted(rows: list[list[pb.Tensor]], gain: pb.Tensor) -> list[pb.Tensor]:
    """The upper triangle of a symmetric matrix's inverse, times `gain`."""

    def cofactor(i: int, j: int) -> pb.Tensor:
        minor = determinant([row[:j] + row[j + 1 :] for row in rows[:i] + rows[i + 1 :]])
        return -minor if (i + j) % 2 else minor

    cofactors = [cofactor(i, j) for i, j in _pairs(len(rows))]
    per_determinant = gain / dot(rows[0], cofactors[: len(rows)])
    return [x * per_determinant for x in cofactors]


def _solved(start: Vectors, system: _System, geometry: _Geometry, recipe: Recipe) -> Vectors:
    gains, taps, grip = _rows(system.gains, len(start)), geometry.taps, system.grip
    old = gripped = [x * grip for x in start]
    for sweep in range(recipe.sweeps):
        sums = [blur(x, taps) for x in gripped]
        new = [base + dot(row, sums) for base, row in zip(system.base, gains, strict=True)]
        if sweep:
            new = [pb.lerp(a, b, recipe.momentum) for a, b in zip(old, new, strict=True)]
        old, gripped = gripped, new
    if recipe.polishes:
        gripped, grip = [blur(x, taps) for x in gripped], blur(grip, taps)
    field = [x / grip for x in gripped]
    reach = geometry.reach
    return tuple(a + (b - a).clamp(-reach, reach) for a, b in zip(start, field, strict=True))


@functools.cache
def _shifts(distance: int, rank: int, device: str) -> pb.Tensor:
    """Matrices that stay still, and then go each way along each axis."""
    shifts = np.tile(np.eye(rank, rank + 1), (2 * rank + 1, 1, 1))
    shifts[1:, :, -1] = np.concatenate([np.eye(rank), -np.eye(rank)]) * distance
    return on_device(shifts, device)


@compiled
def _borrowed(overlaid: Overlay, field: Vectors, tones: Tones, shifts: pb.Tensor) -> Vectors:
    """A batch's fields ride through the sampler as channels."""
    (fixed, valid, moving, _, matrices), shape, count = overlaid, field[0].shape[2:], len(shifts)
    sources = positions_of(shape, shifts)
    offers = [sampled(x.transpose(0, 1), sources, "nearest") for x in field]
    flat = tuple(x.reshape(-1, 1, *shape) for x in offers)
    positions = positions_of(shape, matrices.repeat(count, 1, 1), flat)
    noise = tones.noise.repeat(count, *(1,) * (len(shape) + 1))
    scores = window_scores(fixed, sampled(moving, positions), valid, tones._replace(noise=noise))
    own, *others = box(scores, 3).split(len(field[0]))
    best = own + BORROWING_GAIN
    for index, score in enumerate(others, 1):
        is_better, best = score > best, pb.maximum(score, best)
        field = tuple(
            pb.where(is_better, offer[index, :, None], x)
            for offer, x in zip(offers, field, strict=True)
        )
    return field
