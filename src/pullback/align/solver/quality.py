"""Judging an alignment without knowing the truth."""

from dataclasses import dataclass

import numpy as np

import pullback as pb
from pullback.align.geometry import Matrix, zoom_of
from pullback.align.solver import dense, objective
from pullback.align.solver.layers import Layer
from pullback.align.solver.pyramid import Solution

JUDGED_PIXELS = {2: 96**2, 3: 40**3}
JUDGED_FIELD_CELLS = {2: 8, 3: 4}
POOR_AGREEMENT = 0.4
LEAST_OVERLAP = 0.25
LEAST_SHARED_PIXELS = 400


@dataclass(frozen=True)
class Quality:
    before: float
    after: float
    agreement: float
    overlap: float
    shared_pixels: int
    folded_share: float

    def warnings(self) -> tuple[str, ...]:
        found = []
        if not self.agreement >= POOR_AGREEMENT:
            found.append(
                f"the match is poor: the images' large features agree by {self.agreement:.2f}, and "
                f"a good match has {POOR_AGREEMENT} or more. They may show different things, "
                "have moved too far, or state wrong pixel sizes."
            )
        if self.shared_pixels < LEAST_SHARED_PIXELS:
            found.append(
                f"the overlap is poor: its {self.shared_pixels} pixels are too few to tell a true "
                "match from chance."
            )
        elif self.overlap < LEAST_OVERLAP:
            found.append(
                f"the overlap is poor: only {self.overlap:.0%} of the smaller image has a match, "
                "and elsewhere the field is a guess."
            )
        if self.folded_share > 0:
            found.append(
                f"the field is folded at {self.folded_share * 100:.2g}% of pixels. "
                "Use the fold-free model, or more smoothness."
            )
        return tuple(found)


def judge(fixed: Layer, moving: Layer, solution: Solution) -> Quality:
    motion, field, rank = solution.motion, solution.field, fixed.grid.rank
    zoom = zoom_of(motion)
    before, _ = _match(fixed, moving, np.eye(rank + 1), pb.zeros_like(field))
    after, shared = _match(fixed, moving, motion, field)
    # A dense field can make anything look alike at fine scales, and noise can spoil a true match
    # there. So the verdict comes from small copies, under a field that is much smoother still.
    shrink = max(fixed.grid.size * zoom / moving.grid.size, 1.0)
    cell = fixed.grid.cell_for(JUDGED_PIXELS[rank]) / shrink
    small = fixed.coarsened(cell), moving.coarsened(cell * zoom)
    knots = fixed.grid.coarsened(cell * JUDGED_FIELD_CELLS[rank]).shape
    agreement, _ = _match(
        *small, motion, dense.rescaled(dense.rescaled(field, knots), small[0].grid.shape)
    )
    areas = (
        _area(fixed, shared),
        _area(fixed, fixed.valid),
        _area(moving, moving.valid) / zoom**rank,
    )
    folded = dense.folded_share(field)
    pixel = max(fixed.grid.spacing.prod(), moving.grid.spacing.prod() / zoom**rank)
    overlap = min(areas[0] / min(areas[1:]), 1.0)
    return Quality(before, after, agreement, overlap, round(areas[0] / pixel), folded)


def _area(layer: Layer, weight: pb.Tensor) -> float:
    return float(weight.mean().item() * layer.grid.extent.prod())


def _match(
    fixed: Layer, moving: Layer, motion: Matrix, field: pb.Tensor
) -> tuple[float, pb.Tensor]:
    """The local correlation in the overlap, as a share of the most possible; and the overlap."""
    matrix = fixed.grid.onto(moving.grid, motion)
    positions = dense.Placement(fixed.grid.shape, matrix, field.device)(field)
    warped, weight = moving.values_at(positions), fixed.valid * moving.valid_at(positions)
    metric = objective.LocalCorrelation(fixed.values, weight)
    best = metric.best_windows().mean().item()
    return min(metric(warped).item() / best, 1.0) if best > 0 else 0.0, weight
