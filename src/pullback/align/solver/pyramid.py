"""Both stages, from coarse to fine, and the choices that follow from the pair."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

import pullback as pb
from pullback.align.geometry import Array, Matrix, inverse, zoom_of
from pullback.align.options import Options
from pullback.align.solver import dense, folds, linear, search
from pullback.align.solver.filters import Vectors, on_device, resized
from pullback.align.solver.layers import Layer, Overlay
from pullback.align.solver.metrics import METRICS, Match, Tones, match
from pullback.align.solver.transforms import TRANSFORMS

COARSEST_SIDE = 7
COARSEST_LINEAR_SIDE = 20
STEP_SHARES = {2: (0.3, 0.5), 3: (0.4, 0.6)}
"""Of `steps`, at the finest level and the next. They start near the answer, and cost the most."""
PRECISION = 0.003
"""In pixels, the step at which a matrix is still."""
ONE_SIGN = 0.9
"""The mean sign of the correlation, past which the images have one contrast."""
TRIAL_SMOOTHNESS = (1.0, 4.0, 16.0, 64.0)
TRIAL_PIXELS = {2: 96**2, 3: 32**3}
TRIAL_TOLERANCE = 0.01
REPAIRS = 0

Progress = Callable[[int, int], None]


@dataclass(frozen=True)
class Solution:
    """A point p of the fixed layer matches motion · (p + field[p]) in the moving one's world."""

    fixed: Layer
    moving: Layer
    """Both as they were compared, with no more detail than the other has."""
    motion: Matrix
    field: Vectors
    """Along the fixed layer's axes, in lengths of `unit`. It is empty for a matrix alone."""
    unit: float
    metric: str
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
    run = _Run(fixed, moving, options, motion, progress)
    searched = search.ROUNDS[fixed.grid.rank][-1][0]
    levels = run.levels(COARSEST_LINEAR_SIDE)
    rough = [level for level in levels if level.grid.pixels <= searched] or levels[:1]
    if initial is not None:
        run.refine_motion(rough, is_shown=False)
    run.choose_metric(rough[-1])
    if not model.has_field:
        run.refine_motion(levels[len(rough) - 1 :], is_shown=True)
        return run.solution((), options.smoothness)
    return run.solution(*run.find_field())


def fields_of(fixed: Layer, frames: Layer, options: Options) -> Vectors:
    """A field for each of a batch of frames, which lie on the fixed grid and have its contrast."""
    run = _Run(fixed, frames, options, np.eye(fixed.grid.rank + 1), None)
    run.metric, run.polarity = "correlation" if options.metric == "auto" else options.metric, 1
    levels, count = run.levels(COARSEST_SIDE), len(frames.values)
    smoothness = 1.0 if options.smoothness is None else options.smoothness
    field = run._zeros(levels[0], count)
    for level in levels:
        field = run._refined(levels, level, field, np.full(count, smoothness))
    return field if run.model.may_fold else folds.unfolded(field, fixed.grid.spacing / run.unit)


class _Run:
    """What one alignment has found so far."""

    def __init__(
        self,
        fixed: Layer,
        moving: Layer,
        options: Options,
        motion: Matrix,
        progress: Progress | None,
    ) -> None:
        self.fixed, self.moving, self.options, self.motion = fixed, moving, options, motion
        self.model, self.unit = TRANSFORMS[options.model], float(fixed.grid.spacing.min())
        self.metric, self.polarity = "correlation", 0
        self._progress, self._done, self._total = progress, 0, 0
        self._losses: list[list[Array | pb.Tensor]] = []
        self._kept = 0

    def levels(self, coarsest_side: int) -> list[Layer]:
        """Copies of the fixed layer that double in size, and then itself.

        The second longest side sets the coarsest, so that a thin slab has a pyramid too.
        """
        fixed, moving = (sorted(x.grid.extent)[-2] for x in (self.fixed, self.moving))
        side, found, rung = min(fixed, moving / zoom_of(self.motion)), [], 1
        while (level := self.fixed.at(rung)) is not self.fixed:
            if side / level.cell >= coarsest_side:
                found.append(level)
            rung += 2
        return [*found, self.fixed]

    def partner(self, level: Layer) -> Layer:
        return self.moving if level is self.fixed else self.moving.like(level, self.motion)

    def match(self, level: Layer, field: Vectors = ()) -> Match:
        """Of each of a batch of fields, on any level."""
        motions = np.array([self.motion] * (len(field[0]) if field else 1))
        overlay = Overlay(level, self.partner(level), motions, self.unit)
        return match(level.values, *overlay(tuple(resized(x, level.grid.shape) for x in field)))

    def choose_metric(self, level: Layer) -> None:
        found = self.match(level)
        sign = float(found.signed[0] / (found.agreement[0] + 1e-12))
        self.polarity = round(sign) if abs(sign) >= ONE_SIGN else 0
        self.metric = "correlation" if self.options.metric == "auto" else self.options.metric

    def refine_motion(self, levels: list[Layer], *, is_shown: bool) -> None:
        steps = self.options.steps
        self._total = is_shown * steps * sum(level.grid.pixels for level in levels)
        for level in levels:
            end = self._done + steps * level.grid.pixels
            (self.motion,) = linear.refine(
                level,
                self.partner(level),
                self.motion[None],
                self.model,
                METRICS[self.metric],
                steps=steps,
                precision=PRECISION if level is self.fixed else 10 * PRECISION,
                polarity=self.polarity,
                after_step=self._watcher(level) if is_shown else None,
            )
            if is_shown and self._done < end:
                self._advance(end - self._done)

    def find_field(self) -> tuple[Vectors, float]:
        """The field and its smoothness."""
        levels, rank = self.levels(COARSEST_SIDE), self.fixed.grid.rank
        self._total = sum(self._steps(levels, level) * level.grid.pixels for level in levels)
        tried = sum(level.grid.pixels <= TRIAL_PIXELS[rank] for level in levels[:-1])
        smoothness, field = self.options.smoothness, self._zeros(levels[0], 1)
        if smoothness is None and tried:
            smoothness, field = self._trial(levels, tried)
        else:
            smoothness, tried = 1.0 if smoothness is None else smoothness, 0
        for level in levels[tried:]:
            field = self._refined(levels, level, field, np.array([smoothness]))
        if not self.model.may_fold:
            field = folds.unfolded(field, self.fixed.grid.spacing / self.unit)
        return field, smoothness

    def _trial(self, levels: list[Layer], count: int) -> tuple[float, Vectors]:
        """Solves the first levels at several smoothnesses, and lets finer detail judge them.

        The fields have not seen that detail. So it agrees better under a true deformation, and
        worse under one that only bends one contrast to look like another. The loosest that is about
        the best wins, and no field at all if the matrix alone beats every one.
        """
        fields = self._zeros(levels[0], len(TRIAL_SMOOTHNESS))
        for level in levels[:count]:
            fields = self._refined(levels, level, fields, np.array(TRIAL_SMOOTHNESS))
        judge = levels[min(count + 1, len(levels) - 1)]
        candidates = [
            *zip(*(x.split(1) for x in fields), strict=True),
            self._zeros(levels[count - 1], 1),
        ]
        scores = np.array([self.match(judge, field).similarity[0] for field in candidates])
        LOG[:] = scores.round(3).tolist()
        best = int(np.argmax(scores >= (top := scores.max()) - TRIAL_TOLERANCE * top * (1 - top)))
        self._kept = min(best, len(TRIAL_SMOOTHNESS) - 1)
        return TRIAL_SMOOTHNESS[self._kept], candidates[best]

    def _zeros(self, level: Layer, count: int) -> Vectors:
        shape = count, 1, *level.grid.shape
        return tuple(pb.zeros(shape, device=level.device) for _ in level.grid.shape)

    def _steps(self, levels: list[Layer], level: Layer) -> int:
        shares, finer = STEP_SHARES[level.grid.rank], len(levels) - 1 - levels.index(level)
        is_costly = finer < len(shares) and level.grid.pixels > TRIAL_PIXELS[level.grid.rank]
        return math.ceil(self.options.steps * (shares[finer] if is_costly else 1))

    def _refined(
        self, levels: list[Layer], layer: Layer, field: Vectors, smoothness: Array
    ) -> Vectors:
        field = tuple(resized(x, layer.grid.shape) for x in field)
        moving = self.partner(layer)
        level = dense.Level(layer, moving, self.motion, self.unit, smoothness)
        noise = match(layer.values, *level.overlay(field)).noise.reshape(-1, *(1,) * len(field), 1)
        field = level.refine(
            field,
            METRICS[self.metric],
            Tones(on_device(noise, layer.device), on_device(self.polarity, layer.device)),
            self._steps(levels, layer),
            self._watcher(layer),
            may_fold=self.model.may_fold,
            may_borrow=layer is not self.fixed and len(moving.values) == 1,
        )
        if REPAIRS and layer is levels[-2] and not self.model.may_fold:
            field = folds.unfolded(field, layer.grid.spacing / self.unit, REPAIRS)
        return field

    def _watcher(self, level: Layer) -> Callable[[Array | pb.Tensor], None]:
        """What to call with the losses after each of a level's steps."""
        losses: list[Array | pb.Tensor] = []
        self._losses.append(losses)

        def after_step(loss: Array | pb.Tensor) -> None:
            losses.append(loss)
            self._advance(level.grid.pixels)

        return after_step

    def _advance(self, pixels: int) -> None:
        self._done += pixels
        if self._progress is not None:
            self._progress(self._done, self._total)

    def solution(self, field: Vectors, smoothness: float | None) -> Solution:
        rows = []
        for losses in self._losses:
            values = np.array([x.numpy() if isinstance(x, pb.Tensor) else x for x in losses])
            kept = values[:, min(self._kept, values.shape[1] - 1)]
            rows.append(np.pad(kept, (0, self.options.steps - len(kept)), "edge"))
        table = np.array(rows, np.float32)
        return Solution(
            self.fixed, self.moving, self.motion, field, self.unit, self.metric, smoothness, table
        )


LOG: list[float] = []
