"""Both stages, from coarse to fine."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import pullback as pb
from pullback.align.geometry import Grid, Matrix, zoom_of
from pullback.align.options import Options
from pullback.align.solver import affine, dense
from pullback.align.solver.layers import Layer
from pullback.align.solver.objective import METRICS

COARSEST_SIDE = 12
COARSEST_AFFINE_SIDE = 40
STRAY_FOLDS = 1e-4
"""A smaller share of folds is a slip of the descent, and no sign of things hiding each other."""

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Solution:
    """A point p of the fixed layer matches motion · (p + field[p]) in the moving one's world."""

    motion: Matrix
    field: pb.Tensor
    losses: pb.Tensor


def level_cells(fixed: Grid, moving: Grid, motion: Matrix, options: Options) -> list[float]:
    """Pixel sizes that fall by √2, or by 2 for a matrix alone, down to the fixed image's own.

    The second longest side sets the coarsest, so that a thin slab has a pyramid too.
    """
    side = min(sorted(fixed.extent)[-2], sorted(moving.extent)[-2] / zoom_of(motion))
    finest = float(fixed.spacing.min())
    coarsest, per_octave = (
        (COARSEST_AFFINE_SIDE, 1) if options.model == "affine" else (COARSEST_SIDE, 2)
    )
    levels = max(math.floor(per_octave * math.log2(side / finest / coarsest)), 0)
    return [finest * 2 ** (level / per_octave) for level in range(levels, -1, -1)]


def solve(
    fixed: Layer,
    moving: Layer,
    options: Options,
    progress: Progress | None = None,
    *,
    is_scale_known: bool = False,
) -> Solution:
    motion = affine.find_motion(fixed, moving, is_scale_known=is_scale_known)
    cells, zoom = level_cells(fixed.grid, moving.grid, motion, options), zoom_of(motion)
    grids = [fixed.grid.coarsened(cell) for cell in cells]
    done, total = 0, options.steps * sum(grid.pixels for grid in grids)

    def after_step(pixels: int) -> None:
        nonlocal done
        done += pixels
        if progress is not None:
            progress(done, total)

    field, losses = fixed.values.new_zeros(1, fixed.grid.rank, *grids[0].shape), []
    for cell, grid in zip(cells, grids, strict=True):
        # Sampling blurs the moving image anyway, so the last level keeps more of its detail.
        sharpness = math.sqrt(2) if cell == cells[-1] else 1.0
        pair = fixed.coarsened(cell), moving.coarsened(cell * zoom / sharpness)
        field = dense.rescaled(field, grid.shape)
        if options.model == "affine":
            metric = METRICS[options.metric]
            (motion,), values = affine.refine(*pair, [motion], metric, options.steps, after_step)
        else:
            field, values = dense.refine(dense.Level(*pair, motion, field, options), after_step)
        if options.model == "fold-free":
            field = dense.unfolded(field)
        losses.append(values)
    if 0 < dense.folded_share(field) < STRAY_FOLDS:
        field = dense.unfolded(field)
    return Solution(motion, field, pb.stack(losses))
