"""The affine stage: one matrix from the fixed image's world to the moving image's."""

from collections.abc import Callable

import numpy as np

import pullback as pb
from pullback.align.geometry import Grid, Matrix, inverse, transform, zoom_of
from pullback.align.solver.descent import descend
from pullback.align.solver.layers import Layer, positions_of
from pullback.align.solver.objective import LocalCorrelation, Metric, Similarity
from pullback.align.solver.search import distinct, search

ROUNDS = {2: ((40**2, 10), (72**2, 3), (128**2, 1)), 3: ((20**3, 5), (28**3, 2), (40**3, 1))}
"""For each rank, the pixels of each round and how many motions enter it."""
STEPS = 20
CHANCE = {2: 0.15, 3: 0.05}
"""About the local correlation of unrelated images."""
CAUTION = 0.15
"""The share of its score that a far motion forfeits, so that a repeating pattern stays near."""
MOST_STRETCH = 2.5


def find_motion(fixed: Layer, moving: Layer, *, is_scale_known: bool) -> Matrix:
    """The affine motion, however large, to within about a hundredth of the image."""
    rank, ratio = fixed.grid.rank, fixed.grid.size / moving.grid.size
    guesses = [np.eye(rank + 1)]
    if not is_scale_known and not 0.8 < ratio < 1.25:  # It may be one view at two resolutions.
        guesses.append(transform(np.eye(rank) * ratio, (ratio - 1) / 2))
    fixed, moving, found = fixed.cropped(), moving.cropped(), []
    for guess in guesses:
        placed = moving.moved(guess)
        if placed.grid.size < 0.95 * fixed.grid.size:
            score, backwards = _best_motion(placed, fixed)
            found.append((score, inverse(backwards @ guess)))
        else:
            score, motion = _best_motion(fixed, placed)
            found.append((score, inverse(guess) @ motion))
    return max(found, key=lambda pair: pair[0])[1]


def _best_motion(small: Layer, large: Layer) -> tuple[float, Matrix]:
    """Refines the search's motions on ever finer levels, keeping fewer each time.

    Staying still enters every round afresh, since thumbnails may show nothing of a fine texture.
    """
    rounds, still = ROUNDS[small.grid.rank], np.eye(small.grid.rank + 1)
    motions = search(small, large, rounds[0][1])
    for pixels, count in rounds:
        cell = small.grid.cell_for(pixels)
        motions = [still, *distinct(motions, small.grid, cell, count)]
        pair = small.coarsened(cell), large.coarsened(cell * zoom_of(motions[1]))
        motions, _ = refine(*pair, motions, _correlation, STEPS)
        scores = _scores(*pair, motions)
        motions = [motions[index] for index in np.argsort(-scores, kind="stable")]
        if small.grid.pixels <= pixels:
            break
    return (float(scores.max()), motions[0]) if scores.max() > 0 else (0.0, still)


def _correlation(fixed: pb.Tensor, warped: pb.Tensor, weight: pb.Tensor) -> Similarity:
    return LocalCorrelation(fixed, weight)


def refine(
    fixed: Layer,
    moving: Layer,
    motions: list[Matrix],
    metric: Metric,
    steps: int,
    after_step: Callable[[int], None] | None = None,
) -> tuple[list[Matrix], pb.Tensor]:
    """Improves each motion on one level, all in one batch. It also gives the losses."""
    grid, device, count = fixed.grid, fixed.values.device, len(motions)
    # The unknowns act on positions from -1 to 1 along the longest side, so each moves the edge by
    # at most its own value, and a thin slab is not stretched further than a cube would be.
    scales = 2 * grid.spacing[::-1] / grid.extent.max()
    to_unit = transform(np.diag(scales), scales * (1 - np.array(grid.shape[::-1])) / 2)
    points = positions_of(grid.shape, to_unit[None], device).reshape(grid.rank + 1, -1)
    starts = (grid.onto(moving.grid, np.array(motions)) @ inverse(to_unit))[:, :-1]
    start = pb.tensor(starts.reshape(-1, grid.rank + 1), dtype=pb.float32, device=device)
    change = pb.zeros_like(start, requires_grad=True)

    def positions(rows: pb.Tensor) -> pb.Tensor:
        return pb.matmul(rows, points).reshape(count, grid.rank, *grid.shape)

    first = positions(start)
    similarity = metric(fixed.values, moving.values_at(first), fixed.valid * moving.valid_at(first))

    def loss() -> pb.Tensor:
        return -similarity(moving.values_at(positions(start + change)))

    losses = descend(loss, change, steps, count * grid.pixels, after_step)
    ends = starts + change.detach().numpy().reshape(starts.shape)
    outer, inner = moving.grid.to_world, to_unit @ inverse(grid.to_world)
    return [outer @ transform(end[:, :-1], end[:, -1]) @ inner for end in ends], losses


def _scores(fixed: Layer, moving: Layer, motions: list[Matrix]) -> Matrix:
    """How far each motion's correlation beats chance, with more overlap counting for more."""
    grid = fixed.grid
    matrices = grid.onto(moving.grid, np.array(motions))[:, :-1]
    positions = positions_of(grid.shape, matrices, fixed.values.device)
    warped = moving.values_at(positions)
    metric = LocalCorrelation(fixed.values, fixed.valid * moving.valid_at(positions))
    score, best = (
        windows.reshape(len(motions), -1).mean(1).numpy().astype(np.float64)
        for windows in (metric.windows(warped), metric.best_windows())
    )
    priors = [_plausibility(motion, grid) for motion in motions]
    return np.asarray((score - CHANCE[grid.rank] * best).clip(0) / np.sqrt(best + 1e-9) * priors)


def _plausibility(motion: Matrix, grid: Grid) -> float:
    stretches = np.linalg.svd(motion[:-1, :-1], compute_uv=False)
    if np.linalg.det(motion) <= 0 or np.abs(np.log(stretches)).max() > np.log(MOST_STRETCH):
        return 0.0
    corners = grid.corners()
    distance = np.linalg.norm(motion @ corners - corners, axis=0).mean() / grid.size
    return float(1 - CAUTION * distance / (distance + 0.2))
