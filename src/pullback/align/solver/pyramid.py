"""Both stages, from coarse to fine, and the choices that follow from the pair."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

import pullback as pb
from pullback.align.geometry import Array, Matrix, inverse, zoom_of
from pullback.align.options import Options
from pullback.align.solver import dense, folds, linear, search
from pullback.align.solver.filters import Vectors, extended, on_device, resized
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
"""Of a score s, as a share of s (1 - s): what a looser field may fall short of the best by."""

Progress = Callable[[int, int], None]


class Pyramid:
    """Two layers at each level, and the motion between them that has been found so far.

    A level is a copy of the fixed layer, or that itself.
    """

    def __init__(self, fixed: Layer, moving: Layer, motion: Matrix) -> None:
        self.fixed, self.moving, self.motion = fixed, moving, motion
        self.unit = float(fixed.grid.spacing.min())
        """The length in which fields are measured."""
        self._finest = fixed.padded(), moving.padded()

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
            tried.append((level, self.match(level)))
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
) -> Solution:
    model, initial = TRANSFORMS[options.model], options.initial
    if initial is not None:
        motion = np.eye(fixed.grid.rank + 1) if initial == "identity" else np.array(initial)
    else:
        motion = search.find_motion(fixed, moving, model, is_scale_known=is_scale_known)
    moving = moving.like(fixed, motion, sharpness=1.42)  # Sampling blurs it anyway.
    fixed, moving = fixed.softened(moving, motion), moving.softened(fixed, inverse(motion))
    pyramid = Pyramid(fixed, moving, motion)
    run, levels = _Run(pyramid, options, progress), pyramid.levels(COARSEST_LINEAR_SIDE)
    searched = search.ROUNDS[fixed.grid.rank][-2][0]
    rough = [level for level in levels if level.grid.pixels <= searched] or levels[:1]
    if initial is not None:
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
    field = run.refined(levels, 0, len(levels), pyramid.zeros(levels[0], count), smoothness)
    return pyramid.cropped(field)


class _Run:
    """One alignment's descents, and its account of them."""

    def __init__(self, pyramid: Pyramid, options: Options, progress: Progress | None) -> None:
        self.pyramid, self.options, self.model = pyramid, options, TRANSFORMS[options.model]
        self.metric = "correlation" if options.metric == "auto" else options.metric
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
        levels = self.pyramid.levels(COARSEST_SIDE[self.pyramid.fixed.grid.rank])
        smoothness = self.options.smoothness
        self._total = sum(self._steps(levels, level) * level.grid.pixels for level in levels)
        tried = sum(level.grid.pixels <= TRIAL_PIXELS[level.grid.rank] for level in levels[:-1])
        if smoothness is None and tried:
            field, smoothness = self._trial(levels, tried)
        else:
            smoothness, field = (
                1.0 if smoothness is None else smoothness,
                self.pyramid.zeros(levels[0]),
            )
            field = self.refined(levels, 0, tried, field, np.array([smoothness]))
        return self.refined(levels, tried, len(levels), field, np.array([smoothness])), smoothness

    def _trial(self, levels: list[Layer], count: int) -> tuple[Vectors, float]:
        """Solves the first levels at several smoothnesses, and lets finer detail judge them.

        The fields have not seen that detail. So it agrees better under a true deformation, and
        worse under one that only bends one contrast to look like another. The loosest that is about
        the best wins, and no field at all if the matrix alone beats every one. With one contrast,
        it is enough to beat the matrix: finer levels mend what a loose field gets wrong here.
        """
        pyramid, choices = self.pyramid, np.array(TRIAL_SMOOTHNESS)
        fields = self.refined(levels, 0, count, pyramid.zeros(levels[0], len(choices)), choices)
        fields = tuple(pb.pad(x, (0, 0) * (x.ndim - 1) + (0, 1)) for x in fields)
        scores = pyramid.match(levels[min(count + 1, len(levels) - 1)], fields).similarity
        top = scores.max()
        enough = top - TRIAL_TOLERANCE * top * (1 - top)
        best = int(np.argmax(scores >= (min(enough, scores[-1]) if self.polarity else enough)))
        self._kept = min(best, len(choices) - 1)
        self._noise = self._noise[self._kept, None].clone()
        return tuple(x[best, None].clone() for x in fields), TRIAL_SMOOTHNESS[self._kept]

    def _steps(self, levels: list[Layer], level: Layer) -> int:
        shares, finer = STEP_SHARES[level.grid.rank], len(levels) - 1 - levels.index(level)
        is_small = level.grid.pixels <= TRIAL_PIXELS[level.grid.rank]
        if finer < len(shares):
            return math.ceil(self.options.steps * (1 if is_small else shares[finer]))
        return math.ceil(self.options.steps * (SMALL_SHARE if is_small else 1))

    def refined(
        self, levels: list[Layer], start: int, end: int, field: Vectors, smoothness: Array
    ) -> Vectors:
        """A batch of fields, after those of the levels from `start` to `end`."""
        pyramid, device = self.pyramid, levels[0].device
        noise = (
            self._noise
            if start
            else pb.full((len(smoothness), *(1,) * len(field), 1), FIRST_NOISE, device=device)
        )
        window = dense.RECIPES[len(field)].window if self.polarity and start else WINDOW
        tones = Tones(noise, on_device(self.polarity, device), window)
        for level in levels[start:end]:
            (fixed, moving), field = pyramid.pair(level), pyramid.carried(field, level)
            level.make_room()
            stage = dense.Level(fixed, moving, pyramid.motion, pyramid.unit, smoothness, self.model)
            after_step, steps = self._watcher(level), self._steps(levels, level)
            may_borrow = level is not pyramid.fixed and len(moving.values) == 1
            for step in range(steps):  # Nothing here waits for a GPU.
                if may_borrow and step < steps - 2:
                    field = stage.borrowed(field, tones, step)
                field, tones, loss = stage.step(field, tones, METRICS[self.metric])
                after_step(loss)
        self._noise = tones.noise
        if end == len(levels) and not self.model.may_fold:
            pyramid.fixed.make_room()
            field = folds.unfolded(field, pyramid.fixed.grid.spacing / pyramid.unit)
        return field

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
