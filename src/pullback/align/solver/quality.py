"""Judging an alignment without knowing the truth.

How alike two images look says little: stains and noise lower that for a true match, and a field can
raise it for a false one. But a true match is a peak. In every part of the image, it beats the same
motion a few pixels off. The field is smoothed far past the scale of that test, so it cannot have
made the peaks.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import pullback as pb
from pullback.align.geometry import Array, inverse, translations, zoom_of
from pullback.align.options import Options
from pullback.align.solver import folds
from pullback.align.solver.filters import Vectors, compiled, resized
from pullback.align.solver.layers import Layer, Overlay, overlay
from pullback.align.solver.metrics import Windows
from pullback.align.solver.pyramid import Solution
from pullback.align.solver.transforms import TRANSFORMS


class _Test(NamedTuple):
    """The least that a match must show on a copy of so many pixels."""

    pixels: int
    share: float
    """Of the image, in which it beats every decoy."""
    height: float = 0.0
    """Above the decoys' mean similarity, as a share of the room above that."""
    ratio: float = 1.0
    """To that mean."""


TESTS = {
    2: (_Test(96**2, 0.86, 0.1), _Test(48**2, 0.84, ratio=2.1)),
    3: (_Test(48**3, 0.88, 0.13),),
}
"""One pass is enough. Noise or blur may leave a picture only its larger features."""
CHANCE = 0.05
"""A block in which no motion has a higher similarity has no say."""
BLOCKS = {2: 6, 3: 3}
DECOY_PIXELS = 3
SMOOTHING_RUNGS = 6
"""The field is shrunk by this many, which is 8 times."""
PLAIN_MATCH = 0.9
"""A similarity that needs no peak. Stripes and ramps have none."""
LEAST_OVERLAP = 0.25
LEAST_SHARED_PIXELS = 400
LIKELY_ZOOM = 1.3


@dataclass(frozen=True)
class Quality:
    before: float
    after: float
    folded_share: float
    warnings: tuple[str, ...]


def judge(solution: Solution, options: Options, *, is_scale_known: bool) -> Quality:
    pyramid, field, model = solution.pyramid, solution.field, TRANSFORMS[options.model]
    fixed, warnings = pyramid.fixed, []
    fixed.make_room()
    before = pyramid.match(
        fixed, pyramid.zeros(fixed) if field else (), np.eye(fixed.grid.rank + 1)
    )
    after = pyramid.match(fixed, field)
    if not _is_a_peak(solution):
        warnings.append(
            "the match is poor: the images fit little better than they would a few pixels off. "
            f"{_advice(solution, options, is_scale_known=is_scale_known)}"
        )
    shared = float(after.overlap[0] * pyramid.pair(fixed)[0].grid.extent.prod())
    warnings += _of_overlap(fixed, pyramid.moving.moved(inverse(pyramid.motion)), shared)
    folded = 0.0
    if model.may_fold:
        folded = folds.folded_share(pyramid.cropped(field), fixed.grid.spacing / pyramid.unit)
    if folded:
        warnings.append(
            f"the field is folded at {folded * 100:.2g}% of pixels, as where one thing hides "
            "another. Use --model fold-free if it must have an inverse."
        )
    return Quality(float(before.similarity[0]), float(after.similarity[0]), folded, (*warnings,))


def _is_a_peak(solution: Solution) -> bool:
    for test in TESTS[solution.pyramid.fixed.grid.rank]:
        agreement, possible = _decoyed(solution, test.pixels)
        ours, *decoys = agreement.sum(1) / (possible.sum(1) + 1e-9)
        usual, blocks = np.mean(decoys), agreement / (possible + 0.02)
        say = possible[0] * (blocks.max(0) - CHANCE).clip(0)
        share = say @ (blocks[0] > blocks[1:].max(0)) / (say.sum() + 1e-9)
        least = max(usual + test.height * (1 - usual), test.ratio * usual)
        if ours >= PLAIN_MATCH or (share >= test.share and ours >= least):
            return True
    return False


def _decoyed(solution: Solution, pixels: int) -> Array:
    """(2, motions, blocks): the correlation and its most, for the match and then for its decoys."""
    pyramid, rank = solution.pyramid, solution.pyramid.fixed.grid.rank
    rung = pyramid.fixed.rung_for(pixels)
    level, knots = pyramid.fixed.at(rung), pyramid.fixed.shape_at(max(rung - SMOOTHING_RUNGS, 0))
    field = pyramid.carried(
        tuple(resized(x, knots) for x in pyramid.cropped(solution.field)), level
    )
    steps = DECOY_PIXELS * np.vstack([np.zeros(rank), np.eye(rank), -np.eye(rank)])
    shifts = translations(steps @ level.grid.affine[:-1, :-1].T)
    overlaid = overlay(*pyramid.pair(level), pyramid.motion @ shifts, pyramid.unit)
    return _blocks(overlaid, field).numpy().astype(np.float64)


@compiled
def _blocks(overlaid: Overlay, field: Vectors) -> pb.Tensor:
    windows, rank = Windows(*overlaid(field)), overlaid.fixed.ndim - 2
    pool = pb.adaptive_avg_pool2d if rank == 2 else pb.adaptive_avg_pool3d
    maps = windows.squared * windows.shown, windows.possible()
    return pb.stack([pool(x, BLOCKS[rank]).flatten(1) for x in maps])


def _advice(solution: Solution, options: Options, *, is_scale_known: bool) -> str:
    """The likeliest cause of a poor match, and what to try."""
    model, zoom = TRANSFORMS[options.model], zoom_of(solution.pyramid.motion)
    if options.initial is not None:
        return "The initial transform may be too far off: try without --initial."
    if not model.has_field:
        freer = "fold-free" if model.may_zoom else "affine"
        return f"The motion may be more than the {options.model} model allows: try --model {freer}."
    if is_scale_known and not 1 / LIKELY_ZOOM < zoom < LIKELY_ZOOM:
        return (
            f"It needs a zoom of {zoom:.2f}, so a file may state a wrong pixel size: mend that, or "
            "give --initial."
        )
    advice = "The images may show different things, be mirrored, or have moved too far: give "
    advice += "--initial, or --fixed-mask for the part that they share."
    if solution.polarity == 0 and options.metric == "auto":
        advice += " If their contrasts differ, try --metric self-similarity."
    return advice


def _of_overlap(fixed: Layer, moving: Layer, shared: float) -> list[str]:
    """Both lie in the fixed world, in which they share so much area."""
    areas = (
        x.grid.extent.prod() * (1 if x.is_whole else x.valid.mean().item()) for x in (fixed, moving)
    )
    share = shared / min(areas)
    pixels = round(shared / max(x.grid.spacing.prod() for x in (fixed, moving)))
    if pixels < LEAST_SHARED_PIXELS:
        return [
            f"the overlap is poor: its {pixels} pixels are too few to tell a true match from "
            "chance. Use larger images or masks."
        ]
    if share < LEAST_OVERLAP:
        return [
            f"the overlap is poor: only {share:.0%} of the smaller image has a match, and "
            "elsewhere the result is a guess. If they should share more, give --initial."
        ]
    return []
