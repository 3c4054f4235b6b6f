"""Judging an alignment without knowing the truth."""

from dataclasses import dataclass

import numpy as np

import pullback as pb
from pullback.align.geometry import zoom_of
from pullback.align.solver import folds
from pullback.align.solver.filters import resized
from pullback.align.solver.layers import Layer, Overlay
from pullback.align.solver.metrics import match
from pullback.align.solver.pyramid import Solution

JUDGED_PIXELS = {2: 96**2, 3: 48**3}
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


def judge(solution: Solution, *, may_fold: bool) -> Quality:
    fixed, moving = solution.fixed, solution.moving
    motion, field, unit, rank = solution.motion, solution.field, solution.unit, fixed.grid.rank
    zoom = zoom_of(motion)
    still = Overlay(fixed, moving, np.eye(rank + 1)[None], unit)
    before = match(fixed.values, *still(tuple(map(pb.zeros_like, field))))
    after = match(fixed.values, *Overlay(fixed, moving, motion[None], unit)(field))
    rung = fixed.rung_for(JUDGED_PIXELS[rank])
    small, knots = fixed.at(rung), fixed.at(max(rung - 6, 0)).grid.shape
    smooth = tuple(resized(resized(x, knots), small.grid.shape) for x in field)
    rough = match(
        small.values, *Overlay(small, moving.like(small, motion), motion[None], unit)(smooth)
    )
    shared = float(after.overlap[0] * fixed.grid.extent.prod())
    smaller = min(_area(fixed), _area(moving) / zoom**rank)
    pixel = max(fixed.grid.spacing.prod(), moving.grid.spacing.prod() / zoom**rank)
    return Quality(
        before=float(before.similarity[0]),
        after=float(after.similarity[0]),
        agreement=float(rough.similarity[0]),
        overlap=min(shared / smaller, 1.0),
        shared_pixels=round(shared / pixel),
        folded_share=folds.folded_share(field, fixed.grid.spacing / unit) if may_fold else 0.0,
    )


def _area(layer: Layer) -> float:
    return float((1 if layer.is_whole else layer.valid.mean().item()) * layer.grid.extent.prod())
