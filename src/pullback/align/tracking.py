"""Following the frames of a series against one reference, a batch at a time.

Frames lie near one another, so most need no search: each starts from where the last batch ended,
and is refined from coarse to fine. Only one that is lost that way is searched for.
"""

import collections
import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

import pullback as pb
from pullback.align.geometry import Array, Grid, reversal, transform
from pullback.align.images import Image
from pullback.align.options import Options
from pullback.align.solver import linear, metrics, pyramid, search
from pullback.align.solver.filters import TINY, Vectors, on_device, positions_of, resized
from pullback.align.solver.layers import Layer, overlay
from pullback.align.solver.preparing import prepare, without_shared_border
from pullback.align.solver.transforms import TRANSFORMS

ROUGH_RUNGS = {2: (3, 5, 7), 3: (3, 5)}
"""Of the ladder of sizes: 24, 48 and 96 pixels a side. A frame is judged on the last."""
ROUGH_PRECISION, PRECISION = 0.1, 0.02
"""In pixels of a level, the step after which a frame is still. The next would be far smaller."""
ROUGH_STEPS = 6
"""They cross a third of the smallest copy. A frame that needs more would hold its batch up."""
DOUBTFUL, HOPELESS = 0.6, 0.25
"""Shares of the usual match. Below one a frame is searched for, and below the other left be."""
CHANCE = 0.03
"""Unrelated images match by less than this."""
CLEAR = 0.5
"""A level with this much signal for its noise is always worth refining on."""
SOFTNESS = 0.3
"""A finer level has no more detail if its clarity fades by this power more than noise explains."""
_REMEMBERED = 100
BLANK = "it is blank, so it takes the motion of the frame before"
LOST = "it does not match the reference, so it takes the motion of the frame before"
POOR = "it matches the reference much less than the others do"


@dataclass(frozen=True)
class Tracks:
    """What was found for N frames."""

    matrices: Array
    """From the reference's positions to each frame's."""
    displacements: pb.Tensor | None
    """(N, rank, *shape), if the matrices are not all."""
    similarities: Array
    warnings: list[str]


class _Usual:
    """How well the latest frames have matched. One that is the reference itself says nothing."""

    def __init__(self) -> None:
        self._matches = collections.deque[float](maxlen=_REMEMBERED)

    def add(self, matches: Array) -> None:
        self._matches.extend(matches[matches < 0.999])

    def match(self, default: float) -> float:
        return float(np.median(self._matches or [default]))


class Masks(NamedTuple):
    """The pixels that count. None is all."""

    reference: Array | None
    view: Array | None
    """Of every frame."""


def field_of_view(first: Image, last: Image, device: str) -> Array | None:
    """What lies inside a border that stays put between two frames, as an endoscope's does."""
    layers = [prepare(x, _plain_grid(x), None, device) for x in (first, last)]
    inside = without_shared_border(*layers)[0]
    return None if inside is layers[0] else inside.valid[0, 0].numpy() > 0


def _plain_grid(image: Image) -> Grid:
    """With only its spacing, so that the solver's axes are the array's."""
    return Grid(image.shape, transform(np.diag(image.grid().spacing[::-1])) @ reversal(image.rank))


class Tracker:
    def __init__(self, reference: Image, masks: Masks, options: Options, device: str) -> None:
        self.grid, self.view = _plain_grid(reference), masks.view
        self.reference, self.options, self.device = reference, options, device
        self.unit = float(self.grid.spacing.min())
        self.has_field = TRANSFORMS[options.model].has_field
        self.model = TRANSFORMS["rigid" if self.has_field else options.model]
        name = "correlation" if options.metric == "auto" else options.metric
        self.metric = metrics.METRICS[name]
        given = [mask for mask in masks if mask is not None]
        self.fixed = prepare(reference, self.grid, np.all(given, 0) if given else None, device)
        self.rough = [*dict.fromkeys(map(self.fixed.at, ROUGH_RUNGS[reference.rank]))]
        self.last: Array | None = None
        self.finest: Layer | None = None
        self.roughly, self.closely = _Usual(), _Usual()

    def __call__(self, frames: Array) -> Tracks:
        """For the next frames, (N, *spatial, channels)."""
        moving = prepare(self.reference, self.grid, self.view, self.device, frames)
        is_blank = moving.valid.flatten(1).amax(1).numpy() == 0
        motions, matches = self._roughly(moving, is_blank)
        is_lost = is_blank | (matches < max(HOPELESS * self.roughly.match(0), CHANCE))
        if self.has_field:  # A frame that bends may match only once it has its field.
            is_lost = is_blank
        if is_lost.any():  # They would keep the batch from stopping.
            kept = on_device(~is_lost, self.device).reshape(-1, 1, *(1,) * self.grid.rank)
            moving = Layer(moving.values, moving.valid * kept, self.grid)
        if self.finest is None and not is_lost.all():
            self.finest = self._finest_clear(moving, motions, ~is_lost)
        motions = self._refined(self._fine_levels(), moving, motions, is_rough=False)
        for index in range(len(frames)):
            if not is_lost[index]:
                self.last = motions[index]
            motions[index] = np.eye(self.grid.rank + 1) if self.last is None else self.last
        displacements, field = self._fields(moving, motions) if self.has_field else (None, ())
        found = self._match(moving, motions, field)
        self.closely.add(_signed(found)[~is_lost])
        doubts = [is_blank, is_lost, _signed(found) < max(DOUBTFUL * self.closely.match(0), CHANCE)]
        warnings = np.select(doubts, [BLANK, LOST, POOR], "").tolist()
        return Tracks(self.grid.onto(self.grid, motions), displacements, found.similarity, warnings)

    def _roughly(self, moving: Layer, is_blank: Array) -> tuple[Array, Array]:
        """The motions on small copies, and how well they match."""
        start = self.last
        if start is None:  # The series may begin far from its reference.
            start, match = self._searched(moving, int(is_blank.argmin()))
            self.roughly.add(np.array([match] * (not is_blank.all())))
        starts = np.array([start] * len(is_blank))
        motions = self._refined(self.rough, moving, starts, is_rough=True)
        matches, usual = _signed(self._match(moving, motions)), self.roughly.match(1)
        for index in np.flatnonzero((matches < DOUBTFUL * usual) & ~is_blank).tolist():
            motion, match = self._searched(moving, index)
            if match > matches[index] + CHANCE:
                motions[index], matches[index] = motion, match
        self.roughly.add(matches[~is_blank])
        return motions, matches

    def _finest_clear(self, moving: Layer, motions: Array, is_found: Array) -> Layer:
        """The last level that shows more of the scene. Past it a dim, soft movie has only noise."""

        @functools.cache
        def clarity(level: Layer) -> float:
            """Signal over noise, in a window."""
            match = np.median(_signed(self._match(moving, motions, level=level))[is_found])
            return float(match / max(1 - match, TINY))

        level, rung = self.rough[-1], ROUGH_RUNGS[self.grid.rank][-1]
        if clarity(self.fixed) >= CLEAR:
            return self.fixed
        while level is not self.fixed:
            finer = self.fixed.at(rung := rung + 2)
            # Smaller pixels are noisier. A scene with no finer detail fades faster than that.
            fading = (finer.cell / level.cell) ** (self.grid.rank + SOFTNESS)
            if clarity(finer) < min(fading * clarity(level), CLEAR):
                break
            level = finer
        return level

    def _fine_levels(self) -> list[Layer]:
        """A level ends within a tenth of its pixel, so the next may be up to 8 times as fine."""
        levels, rung = [self.rough[-1]], ROUGH_RUNGS[self.grid.rank][-1]
        finest = self.finest or self.fixed
        while levels[-1].cell > 8 * finest.cell:
            levels.append(self.fixed.at(rung := rung + 4))
        return [*levels[1:], finest]

    def _refined(
        self, levels: list[Layer], moving: Layer, motions: Array, *, is_rough: bool
    ) -> Array:
        for level in levels:
            motions = linear.refine(
                level,
                self._partner(level, moving),
                motions,
                self.model,
                self.metric,
                steps=ROUGH_STEPS if is_rough else self.options.steps,
                precision=ROUGH_PRECISION if is_rough else PRECISION,
                polarity=1,
                is_last=level is levels[-1] and not is_rough,
            )
        return motions

    def _partner(self, level: Layer, moving: Layer) -> Layer:
        return moving if level is self.fixed else moving.like(level, np.eye(self.grid.rank + 1))

    def _match(
        self, moving: Layer, motions: Array, field: Vectors = (), level: Layer | None = None
    ) -> metrics.Match:
        level = level or self.rough[-1]
        overlaid = overlay(level, self._partner(level, moving), motions, self.unit)
        return metrics.match(overlaid, tuple(resized(x, level.grid.shape) for x in field))

    def _searched(self, moving: Layer, index: int) -> tuple[Array, float]:
        values, valid = (x[index : index + 1].clone() for x in (moving.values, moving.valid))
        frame = Layer(values, valid, self.grid)
        motions = search.find_motion(self.fixed, frame, self.model, is_scale_known=True)[None]
        motions = self._refined(self.rough[-1:], frame, motions, is_rough=True)
        return motions[0], float(_signed(self._match(frame, motions))[0])

    def _fields(self, moving: Layer, motions: Array) -> tuple[pb.Tensor, Vectors]:
        """The whole displacements, and the fields alone, which are found side by side."""
        overlaid = overlay(self.fixed, moving, motions, self.unit)
        field = pyramid.fields_of(self.fixed, Layer(*overlaid()[1:], self.grid), self.options)
        identity = on_device(np.eye(self.grid.rank, 2 * self.grid.rank + 1), self.device)
        return positions_of(self.grid.shape, overlaid.matrices - identity, field), field


def _signed(found: metrics.Match) -> Array:
    """The local correlation, which is about 0 for unrelated images however noisy they are."""
    return np.asarray(found.signed / (found.possible + TINY))
