"""Both stages, from coarse to fine, and the choices that follow from the pair."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

import pullback as pb
from pullback.align.geometry import Array, Matrix, inverse, zoom_of
from pullback.align.options import Options
from pullback.align.solver import dense, folds, linear, search
from pullback.align.solver.filters import Vectors, extended, number, plus, resized
from pullback.align.solver.layers import Layer, overlay
from pullback.align.solver.metrics import METRICS, WINDOW, Match, Tones, match
from pullback.align.solver.transforms import TRANSFORMS

COARSEST_SIDE = {2: 14, 3: 7}
COARSEST_LINEAR_SIDE = 20
STEP_SHARES = {2: (0.3, 0.5), 3: (0.4, 0.6)}
"""Of `steps`, at the finest level and the next. They start near the answer, and cost the most."""
SMALL_SHARE = 0.5
"""At the first few levels, which soon settle."""
PRECISION = 0.003
"""In pixels, the step at which a matrix is still."""
DROWNED = {2: 0.4, 3: 0.15}
"""A lower similarity is mostly chance, which would draw a matrix to where the noise agrees."""
ONE_SIGN = 0.9
"""The mean sign of the correlation, past which the images have one contrast."""
FIRST_NOISE = 1e-3
TRIAL_SMOOTHNESS = (1.0, 4.0, 16.0, 64.0)
TRIAL_PIXELS = {2: 96**2, 3: 32**3}
TRIAL_TOLERANCE = 0.035
"""Of a score s, as a share of s (1 - s): what a looser field may fall short of the best by, and
what one metric may fall short of the next by."""
CHANCE_TOLERANCE = 0.012
"""The same, for what a field may fall short of the matrix alone by."""
MIXED_METRICS = "correlation", "information"
"""Those that are tried on two contrasts."""

Progress = Callable[[int, int], None]


class Pyramid:
    """Two layers at each level, and the motion between them that has been found so far.

    A level is a copy of the fixed layer, or that itself.
    """

    def __init__(self, fixed: Layer, moving: Layer, motion: Matrix, start: Vectors = ()) -> None:
        self.fixed, self.moving, self.motion = fixed, moving, motion
        self.unit = float(fixed.grid.spacing.min())
        """The length in which fields are measured."""
        self._finest = fixed.padded(), moving.padded()
        self.start = start
        """A field that was given to begin with, on the fixed layer's own pixels."""

    def levels(self, coarsest_side: int) -> list[Layer]:
        """They double in size. The second longest side sets the first, so a slab has some too."""
        fixed, moving = (sorted(x.grid.extent)[-2] for x in (self.fixed, self.moving))
        side, found, rung = min(fixed, moving / zoom_of(self.motion)), [], 1
        while (level := self.fixed.at(rung)) is not self.fixed:
            if side / level.cell >= coarsest_side:
                found.append(level)
            rung += 2
        return [*found, self.fixed]

    def pair(self, level: Layer) -> tuple[Layer, Layer]:
        """The layers to compare, of which the finest may be padded."""
        return (
            self._finest if level is self.fixed else (level, self.moving.like(level, self.motion))
        )

    def zeros(self, level: Layer, count: int = 1) -> Vectors:
        shape = count, 1, *self.pair(level)[0].grid.shape
        return tuple(pb.zeros(shape, device=level.device) for _ in level.grid.shape)

    def carried(self, field: Vectors, level: Layer) -> Vectors:
        """A field, on the level's pair."""
        shape = self.pair(level)[0].grid.shape
        if not field or field[0].shape[2:] == shape:
            return field
        return tuple(extended(resized(x, level.grid.shape), shape) for x in field)

    def started(self, change: Vectors, level: Layer) -> Vectors:
        """The start plus a change to it, on the level's pair."""
        return plus(self.carried(self.start, level), self.carried(change, level))

    def cropped(self, field: Vectors) -> Vectors:
        """A field of the finest pair, on the fixed layer's own pixels."""
        return tuple(x[:, :, *map(slice, self.fixed.grid.shape)] for x in field)

    def match(self, level: Layer, field: Vectors = (), motion: Matrix | None = None) -> Match:
        """Of each of a batch of fields."""
        fixed, moving = self.pair(level)
        count = len(field[0]) if field else 1
        motions = np.array([self.motion if motion is None else motion] * count)
        return match(overlay(fixed, moving, motions, self.unit), self.carried(field, level))

    def clearest(self, levels: list[Layer]) -> tuple[Layer, Match]:
        """The finest of them that noise does not drown, or else the best; and its match."""
        tried = []
        for level in reversed(levels):
            tried.append((level, self.match(level, self.start)))
            if tried[-1][1].similarity[0] >= DROWNED[level.grid.rank]:
                break
        return max(tried, key=lambda pair: pair[1].similarity[0])


@dataclass(frozen=True)
class Solution:
    """A point p of the fixed layer matches motion · (p + field[p]) in the moving one's world."""

    pyramid: Pyramid
    field: Vectors
    """On the finest pair, along its axes and in the pyramid's unit. A matrix alone has none."""
    metric: str
    polarity: int
    smoothness: float | None
    losses: Array
    """(levels, steps). A level that takes fewer steps repeats its last."""


def solve(
    fixed: Layer,
    moving: Layer,
    options: Options,
    progress: Progress | None = None,
    *,
    is_scale_known: bool = False,
    start: Vectors = (),
) -> Solution:
    """`start` is a field that acts before the initial matrix, as the result's does."""
    model, initial = TRANSFORMS[options.model], options.initial
    if initial is not None:
        motion = np.eye(fixed.grid.rank + 1) if initial == "identity" else np.array(initial)
    else:
        motion = search.find_motion(fixed, moving, model, is_scale_known=is_scale_known)
    moving = moving.like(fixed, motion, sharpness=1.42)  # Sampling blurs it anyway.
    fixed, moving = fixed.softened(moving, motion), moving.softened(fixed, inverse(motion))
    pyramid = Pyramid(fixed, moving, motion, start)
    run, levels = _Run(pyramid, options, progress), pyramid.levels(COARSEST_LINEAR_SIDE)
    searched = search.ROUNDS[fixed.grid.rank][-2][0]
    rough = [level for level in levels if level.grid.pixels <= searched] or levels[:1]
    if initial is not None and not start:
        run.refine_motion(rough, is_shown=False)
    clear, found = pyramid.clearest(rough)
    sign = float(found.signed[0] / (found.agreement[0] + 1e-12))
    run.polarity = round(sign) if abs(sign) >= ONE_SIGN else 0
    if model.has_field:
        field, smoothness = run.find_field()
        return Solution(pyramid, field, run.metric, run.polarity, smoothness, run.losses())
    run.refine_motion(levels[levels.index(clear) :], is_shown=True)
    return Solution(pyramid, (), run.metric, run.polarity, options.smoothness, run.losses())


def fields_of(fixed: Layer, frames: Layer, options: Options) -> Vectors:
    """A field for each of a batch of frames, which lie on the fixed grid and have its contrast."""
    pyramid = Pyramid(fixed, frames, np.eye(fixed.grid.rank + 1))
    run, levels = _Run(pyramid, options, None), pyramid.levels(COARSEST_SIDE[fixed.grid.rank])
    run.polarity, count = 1, len(frames.values)
    smoothness = np.full(count, 1.0 if options.smoothness is None else options.smoothness)
    change = run.refined(levels, 0, len(levels), pyramid.zeros(levels[0], count), smoothness)
    return pyramid.cropped(run.finished(change))


class _Outcome(NamedTuple):
    """How the first levels went under one metric, at the smoothness that suited it."""

    score: float
    metric: str
    smoothness: float
    change: Vectors
    noise: pb.Tensor
    losses: list[list[Any]]
    kept: int


def _nearly(score: float, tolerance: float = TRIAL_TOLERANCE) -> float:
    return score - tolerance * score * (1 - score)


class _Run:
    """One alignment's descents, and its account of them."""

    def __init__(self, pyramid: Pyramid, options: Options, progress: Progress | None) -> None:
        self.pyramid, self.options, self.model = pyramid, options, TRANSFORMS[options.model]
        self.metric: str = "correlation" if options.metric == "auto" else options.metric
        self.polarity = 0
        self._progress, self._done, self._total = progress, 0, 0
        self._losses: list[list[Any]] = []
        self._noise: pb.Tensor
        self._kept = 0
        """The field, of those that were tried side by side, whose losses count."""

    def refine_motion(self, levels: list[Layer], *, is_shown: bool) -> None:
        steps, pyramid = self.options.steps, self.pyramid
        self._total = is_shown * steps * sum(level.grid.pixels for level in levels)
        for level in levels:
            if is_shown and level is not levels[0] and self._is_drowned(level, levels):
                break
            end = self._done + steps * level.grid.pixels
            (pyramid.motion,) = linear.refine(
                *pyramid.pair(level),
                pyramid.motion[None],
                self.model,
                METRICS[self.metric],
                steps=steps,
                precision=PRECISION if level is pyramid.fixed else 10 * PRECISION,
                polarity=self.polarity,
                is_last=is_shown and level is pyramid.fixed,
                after_step=self._watcher(level) if is_shown else None,
            )
            if is_shown and self._done < end:
                self._advance(end - self._done)
        if is_shown and self._done < self._total:
            self._advance(self._total - self._done)

    def _is_drowned(self, level: Layer, levels: list[Layer]) -> bool:
        """Whether it matches poorly, and much less well than the level before it."""
        similarity = self.pyramid.match(level).similarity[0]
        if similarity >= DROWNED[level.grid.rank]:
            return False
        return bool(
            similarity < 0.6 * self.pyramid.match(levels[levels.index(level) - 1]).similarity[0]
        )

    def find_field(self) -> tuple[Vectors, float]:
        """The field and its smoothness."""
        pyramid, given = self.pyramid, self.options.smoothness
        levels = pyramid.levels(COARSEST_SIDE[pyramid.fixed.grid.rank])
        tried = sum(level.grid.pixels <= TRIAL_PIXELS[level.grid.rank] for level in levels[:-1])
        is_open = self.options.metric == "auto" and self.polarity < 1
        metrics = MIXED_METRICS if is_open else (self.metric,)
        work = [self._steps(levels, level) * level.grid.pixels for level in levels]
        self._total = sum(work[:tried]) * len(metrics) + sum(work[tried:])
        change, smoothness = pyramid.zeros(levels[0]), 1.0 if given is None else given
        if tried:
            outcomes = [self._trial(levels, tried, metric) for metric in metrics]
            enough = _nearly(max(x.score for x in outcomes))
            best = next(x for x in outcomes if not x.score < enough)
            _, self.metric, smoothness, change, self._noise, self._losses, self._kept = best
        change = self.refined(levels, tried, len(levels), change, np.array([smoothness]))
        return self.finished(change), smoothness

    def _trial(self, levels: list[Layer], count: int, metric: str) -> _Outcome:
        """Solves the first levels at several smoothnesses, and lets finer detail judge them.

        The fields have not seen that detail. So it agrees better under a true deformation, and
        worse under one that only bends one contrast to look like another. The loosest that is about
        the best wins, and no field at all if the matrix alone beats every one. With one contrast,
        it is enough to beat the matrix: finer levels mend what a loose field gets wrong here.
        """
        pyramid, given = self.pyramid, self.options.smoothness
        self.metric, self._losses = metric, []
        choices = np.array(TRIAL_SMOOTHNESS if given is None else [given])
        changes = self.refined(levels, 0, count, pyramid.zeros(levels[0], len(choices)), choices)
        if given is None:
            changes = tuple(pb.pad(x, (0, 0) * (x.ndim - 1) + (0, 1)) for x in changes)
        judge = levels[min(count + 1, len(levels) - 1)]
        scores = pyramid.match(judge, pyramid.started(changes, judge)).similarity
        enough, unbent = _nearly(scores.max()), scores[-1]
        if self.polarity > 0:
            enough = min(enough, unbent)
        best = int(np.argmax(scores >= max(enough, _nearly(unbent, CHANCE_TOLERANCE))))
        kept = min(best, len(choices) - 1)
        change = tuple(x[best, None].clone() for x in changes)
        noise, smoothness = self._noise[kept, None].clone(), float(choices[kept])
        return _Outcome(scores.max(), metric, smoothness, change, noise, self._losses, kept)

    def _steps(self, levels: list[Layer], level: Layer) -> int:
        shares, finer = STEP_SHARES[level.grid.rank], len(levels) - 1 - levels.index(level)
        is_small = level.grid.pixels <= TRIAL_PIXELS[level.grid.rank]
        if finer < len(shares):
            return math.ceil(self.options.steps * (1 if is_small else shares[finer]))
        return math.ceil(self.options.steps * (SMALL_SHARE if is_small else 1))

    def refined(
        self, levels: list[Layer], first: int, end: int, change: Vectors, smoothness: Array
    ) -> Vectors:
        """A batch of changes to the start, after the levels from `first` to `end`."""
        pyramid, device = self.pyramid, levels[0].device
        noise = (
            self._noise
            if first
            else pb.full((len(smoothness), *(1,) * len(change), 1), FIRST_NOISE, device=device)
        )
        window = dense.RECIPES[len(change)].window if self.polarity and first else WINDOW
        tones = Tones(noise, number(self.polarity, device), window)
        for level in levels[first:end]:
            change, start = pyramid.carried(change, level), pyramid.carried(pyramid.start, level)
            level.make_room()
            place = *pyramid.pair(level), pyramid.motion, pyramid.unit, start
            stage = dense.Level(*place, smoothness, self.model, is_finest=level is pyramid.fixed)
            after_step, steps = self._watcher(level), self._steps(levels, level)
            for found in stage.descent(change, tones, METRICS[self.metric], steps):
                change, tones, loss = found
                after_step(loss)
            del found  # The next level needs its memory.
        self._noise = tones.noise
        return change

    def finished(self, change: Vectors) -> Vectors:
        pyramid, fixed = self.pyramid, self.pyramid.fixed
        field = pyramid.started(change, fixed)
        if self.model.may_fold:
            return field
        fixed.make_room()
        return folds.unfolded(field, fixed.grid.spacing / pyramid.unit)

    def _watcher(self, level: Layer) -> Callable[[Array | pb.Tensor], None]:
        """What to call with the losses after each of a level's steps."""
        losses: list[Any] = []
        self._losses.append(losses)

        def after_step(loss: Array | pb.Tensor) -> None:
            losses.append(loss)
            self._advance(level.grid.pixels)

        return after_step

    def _advance(self, pixels: int) -> None:
        self._done += pixels
        if self._progress is not None:
            self._progress(self._done, self._total)

    def losses(self) -> Array:
        rows = []
        for losses in self._losses:
            on_host = isinstance(losses[0], np.ndarray)
            values = np.array(losses) if on_host else pb.stack(losses).numpy()
            kept = values[:, min(self._kept, values.shape[1] - 1)]
            rows.append(np.pad(kept, (0, self.options.steps - len(kept)), "edge"))
        return np.array(rows, np.float32)
