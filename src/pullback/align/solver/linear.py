"""Refining matrices by Gauss-Newton steps, for a batch of guesses or of frames at once.

The device sums each step's normal equations. They have at most 12 unknowns, so the host solves them
in float64, which keeps a rigid motion rigid and lets a descent stop once it is still.
"""

import functools
import itertools
from collections.abc import Callable

import numpy as np

import pullback as pb
from pullback.align.geometry import THINNEST, Array, Grid, inverse, transform
from pullback.align.solver.filters import (
    as_taps,
    blur,
    compiled,
    differences,
    filtered,
    number,
    on_device,
)
from pullback.align.solver.layers import Layer, Overlay, overlay
from pullback.align.solver.metrics import Metric, Tones
from pullback.align.solver.transforms import Transform, exponential

LONGEST_STEP = {2: 1.5, 3: 2.5}
"""In pixels of the level, at a corner. A volume's corners lie far outside what it shows."""
MOST_BOOST = 64.0
"""By which a step may be lengthened, where the last one fell short."""
RISE, RETREAT = 0.01, 0.7
"""A step that raises the loss by more than one share of it is taken back by the other."""
DAMPING = 1e-4
NOISE = 2e-3
"""The least that is assumed. A matrix can do without faint texture, whose pull is short."""


def refine(
    fixed: Layer,
    moving: Layer,
    motions: Array,
    model: Transform,
    metric: Metric,
    *,
    steps: int,
    precision: float,
    polarity: int = 0,
    is_last: bool = False,
    after_step: Callable[[Array], None] | None = None,
) -> Array:
    """Improves motions (N, rank + 1, rank + 1) of the world. `moving` has one image, or N.

    Each stops once a step moves no corner by `precision` pixels, whatever the others do. If nothing
    will refine them further, it samples with more care, and is slower to believe a short step.
    `after_step` is given the losses, (N,).
    """
    basis, device = _Basis(fixed.grid, model), fixed.device
    tones = Tones(
        on_device(np.full((len(motions), *(1,) * (fixed.grid.rank + 1)), NOISE), device),
        number(polarity, device),
    )
    longest = LONGEST_STEP[fixed.grid.rank]
    is_moving = np.ones(len(motions), bool)
    last = last_slope = np.zeros((len(motions), len(basis.in_world)))
    allowed = np.full(len(motions), np.inf)
    for left in reversed(range(steps)):
        found, tones = _sums(overlay(fixed, moving, motions), tones, metric, is_last)
        sums = found.numpy().astype(np.float64)
        slope, curvature = basis.equations(sums[:, 1:])
        boost = _secant_boost(curvature, last, slope - last_slope)
        if not left:  # Nothing would check a bold step.
            boost = np.minimum(boost, 1)
        step = -np.linalg.solve(curvature, slope[..., None])[..., 0] * boost[:, None]
        is_worse = sums[:, 0] > allowed
        step[is_worse] = -RETREAT * last[is_worse]
        length = basis.length(step)
        step *= (is_moving * longest / np.maximum(length, longest))[:, None]
        motions = motions @ exponential(np.tensordot(step, basis.in_world, 1))
        # After a retreat, what is left of the step is judged against the same start.
        last = step + last * is_worse[:, None]
        last_slope = np.where(is_worse[:, None], last_slope, slope)
        allowed = np.where(is_worse, allowed, sums[:, 0] + RISE * np.abs(sums[:, 0]))
        # On smooth or sparse images a step is far too short, until the boost has been learnt.
        is_unsure = is_last & ((left == steps - 1) | (boost > 0.99 * MOST_BOOST))
        is_moving &= length >= np.where(is_unsure, precision / 20, precision)
        if after_step is not None:
            after_step(sums[:, 0])
        if not is_moving.any():
            break
    return motions


def _secant_boost(curvature: Array, step: Array, change: Array) -> Array:
    """By how much the curvature was too high along the last step, as noise makes it."""
    expected, found = np.einsum("ni,nij,nj->n", step, curvature, step), (step * change).sum(1)
    ratio = expected / np.maximum(found, expected / MOST_BOOST + 1e-300)
    return np.asarray(np.where(expected > 0, np.maximum(ratio, 0.3), 1.0))


class _Basis:
    """A model's small motions, about the middle of a grid."""

    def __init__(self, grid: Grid, model: Transform) -> None:
        rank, half = grid.rank, (np.array(grid.shape[::-1]) - 1) / 2
        centred = transform(np.eye(rank) * grid.size, grid.centre)
        self.in_world = centred @ model.generators(rank) @ inverse(centred)
        # These give a motion in pixels, from a position that runs from -1 to 1.
        from_unit = grid.to_world @ transform(np.diag(half), half)
        self._in_pixels = (grid.from_world @ self.in_world @ from_unit)[:, :-1]
        self._corners = np.array([(*signs, 1) for signs in itertools.product((-1, 1), repeat=rank)])
        self._spread = np.einsum("aij,bij->ab", self._in_pixels, self._in_pixels)

    def length(self, steps: Array) -> Array:
        """How far each of N steps moves the corner that it moves most, in pixels."""
        motions = np.tensordot(steps, self._in_pixels, 1) @ self._corners.T
        return np.asarray(np.linalg.norm(motions, axis=1).max(1))

    def equations(self, sums: Array) -> tuple[Array, Array]:
        """The slope (N, count) and the curvature (N, count, count), from what `_sums` found."""
        count, rank = self._in_pixels.shape[:2]
        of_slope, of_curvature = _places(rank)
        flat = self._in_pixels.reshape(count, -1)
        curvature = flat @ sums[:, of_curvature] @ flat.T
        # Without damping, an image of stripes would slide along them.
        scale = np.trace(curvature, axis1=1, axis2=2) / np.trace(self._spread) * DAMPING + 1e-9
        return sums[:, of_slope] @ flat.T, curvature + scale[:, None, None] * self._spread


@functools.cache
def _places(rank: int) -> tuple[Array, Array]:
    """Where among the sums the slope of each entry of a matrix is, and the curvature of a pair."""
    pairs = [*itertools.combinations_with_replacement(range(rank), 2)]
    powers = [*(3 ** np.arange(rank)), 0]
    entries = [*itertools.product(range(rank), powers)]
    of_curvature = [
        [(rank + pairs.index((min(i, j), max(i, j)))) * 3**rank + p + q for j, q in entries]
        for i, p in entries
    ]
    return np.array([i * 3**rank + p for i, p in entries]), np.array(of_curvature)


def _unbiased(overlaid: Overlay) -> tuple[pb.Tensor, pb.Tensor, pb.Tensor]:
    """The moving image under a B-spline, and the fixed one blurred as much.

    The usual interpolations favour some places between pixels, by about 0.05 of one. Under a shift
    that is alike for every pixel, and does not average out.
    """
    fixed, warped, weight = overlaid(mode="bspline")
    rank = fixed.ndim - 2
    passes = as_taps(on_device([(1 / 6, 4 / 6, 1 / 6)] * rank, fixed.device))
    # Beside an edge the two blurs take in different things. A thin slab is all edge, and keeps it.
    across = [taps for taps, size in zip(passes, warped.shape[2:], strict=True) if size > THINNEST]
    return filtered(fixed, passes), warped, (blur(weight, across) * 6 - 5).relu()


@compiled
def _sums(
    overlaid: Overlay, tones: Tones, metric: Metric, is_last: bool
) -> tuple[pb.Tensor, Tones]:
    """The loss; then each pixel's slope and curvature, summed against powers of z, y and x."""
    fixed, warped, weight = _unbiased(overlaid) if is_last else overlaid()
    loss, slope, curvature, noise = metric(fixed, warped, weight, tones)
    gradient = [x * 0.5 for x in differences(warped)]
    pairs = itertools.combinations_with_replacement(gradient, 2)
    sums = pb.cat([*(slope * x for x in gradient), *(curvature * a * b for a, b in pairs)], 1)
    for axis, size in enumerate(fixed.shape[2:], 2):  # (..., size, rest) becomes (..., 3, rest).
        powers = on_device(np.linspace(-1, 1, size) ** np.arange(3)[:, None], fixed.device)
        sums = pb.matmul(powers, sums.reshape(*sums.shape[:axis], size, -1))
    found = pb.cat([loss.reshape(-1, 1), sums.reshape(len(warped), -1)], 1)
    return found, tones._replace(noise=noise.clamp(min=NOISE))
