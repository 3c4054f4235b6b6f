"""The dense stage at one level: a field on the fixed grid, which acts before the matrix.

Each step linearises the metric, and weighs the field's roughness afresh. That leaves a linear
system, in which each pixel wants both its own match and the weighted mean of its neighbours. A few
Jacobi sweeps solve it roughly. Each sweep is one fused stencil.

Held to be flat, a large smooth warp would shrink wherever the image is faint. So in a volume, what
is held flat is the field's detail: what is left once its trend is taken out.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

import pullback as pb
from pullback.align.geometry import Array, Matrix, translations
from pullback.align.mapping import determinant
from pullback.align.resampling import sampled, total
from pullback.align.solver.filters import (
    TINY,
    Vectors,
    as_taps,
    blur,
    box,
    compiled,
    dot,
    filtered,
    gaussian_rows,
    less,
    mean,
    on_device,
    plus,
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
    polishes: bool
    """Whether each step ends on the mean of the neighbours, which sheds lone outliers."""
    borrows: bool
    """Whether pixels try the motions of others."""
    has_trend: bool
    """Whether only the field's detail counts as rough. A trend would blur an edge in it."""
    window: int
    """Of the correlation, for images of one contrast. A narrow one keeps edges in the field."""
    coarse: float
    """The power of a level's pixel size by which it is stiffer."""


RECIPES = {
    2: Recipe(8.5, 0.03, 0.75, 0.17, 0.024, 6, True, True, False, 3, 0.1),
    3: Recipe(0.07, 0.03, 0.0, 0.5, 6.0, 4, False, False, True, 5, -0.2),
}
NEIGHBOUR_WEIGHT = 0.25
"""Of each of the two along the finest axis, in a mean of three pixels. More could flip a sign."""
LONGEST_STEP = 1.0
"""In pixels of the level."""
BORROWING_DISTANCES = (6, 2, 12, 4, 20)
"""In pixels of the level, in turn."""
BORROWING_GAIN = 0.0005
"""By how much the correlation must rise, so that a flat region keeps its own motion."""
TREND_SIGMA, TREND_RADIUS = 2.5, 3
"""In pixels of the level."""
LOOSE_DETAIL = 0.55
"""In pixels: the field's detail at which it is no stiffer than the smoothness says."""
MOST_FIRMNESS = 4.0
"""At the finest level. The others must stay loose, to travel far."""


class _Trend(NamedTuple):
    field: Vectors
    firmness: pb.Tensor
    """How many times stiffer the field is, for having so little detail."""


_Evidence = tuple[list[pb.Tensor], list[list[pb.Tensor]]]
"""The loss's slope with each pixel's motion, and the rows of its curvature."""


class _System(NamedTuple):
    """At each pixel, u = `grip` × field should be `base` + `gains` · blur(u) / blur(`grip`)."""

    base: Vectors
    gains: Vectors
    """A symmetric matrix, as its upper triangle."""
    grip: pb.Tensor
    """Two pixels hold to each other with the product of their grips."""


class Level:
    """One size of the pyramid, for a batch of fields that each have their own smoothness.

    Each is `start` plus a change, and only the change is held to be smooth.
    """

    def __init__(
        self,
        fixed: Layer,
        moving: Layer,
        motion: Matrix,
        unit: float,
        start: Vectors,
        smoothness: Array,
        model: Transform,
        *,
        is_finest: bool,
    ) -> None:
        grid, recipe = fixed.grid, RECIPES[fixed.grid.rank]
        self._start, self._is_finest = start, is_finest
        self._overlay = overlay(fixed, moving, np.array([motion] * len(smoothness)), unit)
        spacing = grid.spacing / unit
        sides = NEIGHBOUR_WEIGHT * (spacing.min() / spacing) ** 2
        # A mean of the neighbours that reaches alike along each axis of the world; and then the
        # slope along x, y and z. Those are of one form, so that they fuse.
        taps = np.tile([0.0, 1, 0], (grid.rank + 1, grid.rank, 1))
        taps[0] = np.column_stack([sides, 1 - 2 * sides, sides])
        for axis, size in enumerate(spacing):
            taps[grid.rank - axis, axis] = -0.5 / size, 0, 0.5 / size
        stiffness = np.maximum(smoothness, 1e-3) * recipe.stiffness / NEIGHBOUR_WEIGHT
        stiffness *= spacing.min() ** (recipe.coarse - 2)
        reach = LONGEST_STEP * spacing.min()
        numbers = -reach, reach, recipe.barrier * (not model.may_fold), *stiffness
        # A call's time on the host grows with its arguments, so these travel as one.
        self._numbers = on_device([*taps.flat, *numbers], fixed.device)

    def descent(
        self, change: Vectors, tones: Tones, metric: Metric, steps: int
    ) -> Iterator[tuple[Vectors, Tones, pb.Tensor]]:
        """After each step: the change to the start, what is known of the tones, and the last loss.

        Nothing here waits for a GPU.
        """
        overlaid, start, recipe, trend = self._overlay, self._start, RECIPES[len(change)], None
        borrows = recipe.borrows and not (self._is_finest or start) and len(overlaid.moving) == 1
        distances = itertools.cycle(BORROWING_DISTANCES)
        for step in range(steps):
            if recipe.has_trend and step % 2 == 0:
                trend = _trend(change, tones.polarity, MOST_FIRMNESS if self._is_finest else 1.0)
            if borrows and step % 2 == 1 and step < steps - 2:
                shifts = _shifts(next(distances), len(change), change[0].device)
                change = _borrowed(overlaid, change, tones, shifts)
            change, tones, loss = _step(
                overlaid, start, change, trend, tones, self._numbers, metric
            )
            yield change, tones, loss


@compiled
def _step(
    overlaid: Overlay,
    start: Vectors,
    change: Vectors,
    trend: _Trend | None,
    tones: Tones,
    numbers: pb.Tensor,
    metric: Metric,
) -> tuple[Vectors, Tones, pb.Tensor]:
    """Stencils grow in the order in which they are written, and this order takes the fewest."""
    rank, recipe, field = len(change), RECIPES[len(change)], plus(start, change)
    sizes = 3 * rank * (rank + 1), 1, 1, 1, len(change[0])
    tables, least, most, barrier, stiffness = numbers.split(sizes)
    taps, *slopes = map(as_taps, tables.reshape(-1, rank, 3))
    # Linear samples are most blurred at half pixels, and a field would bend to suit that.
    fixed, warped, weight = overlaid(field, "cubic")
    loss, slope, curvature, noise = metric(fixed, warped, weight, tones)
    evidence = _evidence(slope, curvature, _slopes(warped, slopes), taps)
    grip = _grip([_slopes(x, slopes) for x in field], barrier, recipe)
    gripped = tuple(x * grip for x in (less(change, trend.field) if trend else change))
    hold = grip * stiffness.reshape(loss.shape) * (trend.firmness if trend else 1.0) * grip
    moves = _moves(gripped, _linearised(evidence, gripped, grip, hold), taps, recipe)
    change = plus(change, tuple(x.clamp(least, most) for x in moves))
    return change, tones._replace(noise=noise), loss.flatten()


@compiled
def _trend(field: Vectors, polarity: pb.Tensor, most_firmness: float) -> _Trend:
    """Between two contrasts it is 0, since their biases would add up in it from step to step.

    The firmness takes the detail that has been found so far for the detail that is likely. Two
    scans of one body need little, and would only fit their noise with more. Two bodies need much.
    """
    taps = as_taps(on_device(gaussian_rows(TREND_SIGMA, len(field), TREND_RADIUS), field[0].device))
    trend = tuple(filtered(x, taps) for x in field)
    squares = dot(*[less(field, trend)] * 2)
    usual = mean(squares) / (mean(squares.sqrt()) + TINY)  # So weighed, blank space has no say.
    firmness = (LOOSE_DETAIL / (usual + 1e-3)).square().clamp(1.0, most_firmness)
    return _Trend(tuple(x * polarity.abs() for x in trend), firmness)


def _pairs(rank: int) -> list[tuple[int, int]]:
    return [*itertools.combinations_with_replacement(range(rank), 2)]


def _rows(triangle: Sequence[pb.Tensor], rank: int) -> list[list[pb.Tensor]]:
    at = _pairs(rank).index
    return [[triangle[at((min(i, j), max(i, j)))] for j in range(rank)] for i in range(rank)]


def _slopes(x: pb.Tensor, slopes: list[Vectors]) -> list[pb.Tensor]:
    return [filtered(x, taps) for taps in slopes]


def _plus_diagonal(rows: list[list[pb.Tensor]], term: pb.Tensor | float) -> list[list[pb.Tensor]]:
    return [[x + term if i == j else x for j, x in enumerate(row)] for i, row in enumerate(rows)]


def _evidence(
    slope: pb.Tensor, curvature: pb.Tensor, gradient: list[pb.Tensor], taps: Vectors
) -> _Evidence:
    """One pixel tells the motion only across its own edge, so each pools its neighbours'."""
    forces = [blur(slope * x, taps) for x in gradient]
    pairs = itertools.combinations_with_replacement(gradient, 2)
    return forces, _rows([blur(curvature * a * b, taps) for a, b in pairs], len(gradient))


def _linearised(evidence: _Evidence, gripped: Vectors, grip: pb.Tensor, hold: pb.Tensor) -> _System:
    (forces, rows), rank, per_grip = evidence, len(gripped), 1 / grip
    wanted = less([dot(row, gripped) * per_grip for row in rows], forces)
    # Scaled to a trace of about 1, and never so near singular that float32 could not invert it.
    trace = total([row[i] for i, row in enumerate(rows)])
    hold = pb.maximum(hold, trace * 2e-3)
    scale = 1 / (trace + hold)
    scaled = _rows([rows[i][j] * scale for i, j in _pairs(rank)], rank)
    inverse = _inverted(_plus_diagonal(scaled, hold * scale), scale * grip)
    base = tuple(dot(row, wanted) for row in _rows(inverse, rank))
    return _System(base, tuple(x * hold for x in inverse), grip)


def _grip(slopes: list[list[pb.Tensor]], barrier: pb.Tensor, recipe: Recipe) -> pb.Tensor:
    """It is weak across an edge in the field, and strong where a pixel is about to fold."""
    squeezed = (1 - determinant(_plus_diagonal(slopes, 1.0)) * (1 / recipe.squeeze)).clamp(0, 1)
    yielding: pb.Tensor | float = 1.0
    if recipe.brittleness:
        roughness = total([dot(row, row) for row in slopes])
        yielding = (roughness * recipe.edge**-2 + 1) ** -recipe.brittleness
    return (barrier * squeezed.square() + yielding).sqrt()


def _inverted(rows: list[list[pb.Tensor]], gain: pb.Tensor) -> list[pb.Tensor]:
    """The upper triangle of a symmetric matrix's inverse, times `gain`."""

    def cofactor(i: int, j: int) -> pb.Tensor:
        minor = determinant([row[:j] + row[j + 1 :] for row in rows[:i] + rows[i + 1 :]])
        return -minor if (i + j) % 2 else minor

    cofactors = [cofactor(i, j) for i, j in _pairs(len(rows))]
    per_determinant = gain / dot(rows[0], cofactors[: len(rows)])
    return [x * per_determinant for x in cofactors]


def _moves(first: Vectors, system: _System, taps: Vectors, recipe: Recipe) -> Vectors:
    """The sweeps are weighed by Chebyshev's polynomials of the fourth kind (Lottes, 2023).

    So n of them spread a pull as far as 2n(n + 1)/3 plain ones, and still damp all that is rough.
    """
    gains, grip, old, gripped = _rows(system.gains, len(first)), system.grip, first, first
    per_around = 1 / blur(grip, taps)
    for sweep in range(1, recipe.sweeps + 1):
        sums = [blur(x, taps) for x in gripped]
        wanted = plus(system.base, tuple(dot(row, sums) * per_around for row in gains))
        momentum, gain = (2 * sweep - 3) / (2 * sweep + 1), (8 * sweep - 4) / (2 * sweep + 1)
        triples = zip(old, gripped, wanted, strict=True)
        old, gripped = (
            gripped,
            tuple(x + (x - a) * momentum + (b - x) * gain for a, x, b in triples),
        )
    if recipe.polishes:
        return less([blur(x, taps) * per_around for x in gripped], [x / grip for x in first])
    return tuple(x / grip for x in less(gripped, first))


@functools.cache
def _shifts(distance: int, rank: int, device: str) -> pb.Tensor:
    """Matrices that stay still, and then go each way along each axis."""
    steps = distance * np.vstack([np.zeros(rank), np.eye(rank), -np.eye(rank)])
    return on_device(translations(steps)[:, :-1], device)


@compiled
def _borrowed(overlaid: Overlay, field: Vectors, tones: Tones, shifts: pb.Tensor) -> Vectors:
    """Each pixel takes the motion from some way off along an axis, if that fits it better.

    Coarse levels spread a thing's motion onto its surroundings, further than descent can undo.
    A batch's fields ride through the sampler as channels.
    """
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
