"""Finding the matrix, however large the motion.

Every turn, zoom and shift is tried on thumbnails: one image is sampled under each turn and zoom,
the other under each shift, and a matrix product of the two sets of samples scores every
combination. The best few are then refined side by side, on ever finer copies.
"""

import math

import numpy as np

import pullback as pb
from pullback.align.geometry import Array, Grid, Matrix, Shape, inverse, transform, translations
from pullback.align.resampling import sampled
from pullback.align.solver import linear, metrics
from pullback.align.solver.filters import (
    blur,
    compiled,
    gaussian,
    mean,
    on_device,
    positions_of,
)
from pullback.align.solver.layers import Layer, overlay, regridded
from pullback.align.solver.transforms import Transform

THUMBNAIL_PIXELS = {2: 36**2, 3: 16**3}
PROBE_SHARE = {2: 1.0, 3: 0.75}
"""Of a thumbnail's pixels along each axis, those at which it is compared."""
MOST_SHIFTS = {2: 4000, 3: 2400}
REACH = {2: 0.4, 3: 0.3}
"""How far the smaller image may stick out of the larger, as a share of its side."""
PLAIN_SHIFTS = 40
DISTINCT_CELLS = {2: 1.5, 3: 3.0}
ROUNDS = {
    2: ((36**2, 10, 6), (72**2, 5, 8), (144**2, 2, 8), (400**2, 2, 24)),
    3: ((24**3, 5, 14), (48**3, 1, 12), (96**3, 1, 24)),
}
"""For each rank: the most pixels of each round, the motions that enter it, and its steps.

The last is only for a tie between unlike motions, as in a repeating pattern.
"""
TIE = 0.8
NUDGE_PIXELS, NUDGE_SIDE = 4, {2: 32, 3: 12}
"""The longest of the small shifts that a tie also tries, and the patch on which it does."""
CHANCE = {2: 0.15, 3: 0.05}
"""About the local correlation of unrelated images."""
CAUTION = 0.15
"""The share of its score that a far motion forfeits, so that a repeating pattern stays near."""
INVERSION = 0.1
"""The share that a motion forfeits if it puts dark on bright."""
FADING = 0.25
"""A round whose best score is a smaller share of the last round's shows only noise."""
MOST_STRETCH = 2.5


def find_motion(fixed: Layer, moving: Layer, model: Transform, *, is_scale_known: bool) -> Matrix:
    """The motion from the fixed world to the moving one, to about a hundredth of the image."""
    rank, ratio = fixed.grid.rank, fixed.grid.size / moving.grid.size
    identity = np.eye(rank + 1)
    guesses = [identity]
    if model.may_zoom and not is_scale_known and not 0.8 < ratio < 1.25:
        guesses.append(transform(np.eye(rank) * ratio, (ratio - 1) / 2))  # One view, resized.
    fixed, moving, found = fixed.cropped(), moving.cropped(), []
    for guess in guesses:
        placed = moving if guess is identity else moving.moved(guess)
        if placed.grid.size < 0.9 * fixed.grid.size:
            score, backwards = _best_motion(placed, fixed, model)
            found.append((score, inverse(backwards @ guess)))
        else:
            score, motion = _best_motion(fixed, placed, model)
            found.append((score, inverse(guess) @ motion))
    return max(found, key=lambda pair: pair[0])[1]


def _best_motion(small: Layer, large: Layer, model: Transform) -> tuple[float, Matrix]:
    """Staying still enters every round afresh, as thumbnails may show nothing of a fine texture."""
    rank, motions = small.grid.rank, _search(small, large, model)
    still, best = np.eye(rank + 1), 0.0
    gap = DISTINCT_CELLS[rank] * small.at(small.rung_for(THUMBNAIL_PIXELS[rank])).cell
    for done, (pixels, count, steps) in enumerate(ROUNDS[rank], 1):
        level = small.at(small.rung_for(pixels))
        motions = np.array([still, *_distinct(motions, small.grid, gap, count)])
        pair, gap = (level, large.like(level, motions[1])), level.cell
        if done == len(ROUNDS[rank]):
            motions = np.array([*motions, _nudge(*pair)])
        motions = linear.refine(
            *pair, motions, model, metrics.correlation, steps=steps, precision=0.03
        )
        scores = _scores(*pair, motions)
        if scores.max() < FADING * best:  # Noise has drowned the detail, so the last winner stays.
            return FADING * best, motions[1]
        order = np.argsort(-scores, kind="stable")
        best, motions, close = (
            float(scores.max()),
            motions[order],
            motions[scores > TIE * scores.max()],
        )
        apart = np.linalg.norm((close - motions[0]) @ small.grid.corners(), axis=1)
        if done == len(ROUNDS[rank]) - 1 and not (apart > 3 * gap).any():
            break
    return best, motions[0] if best > 0 else still


def _nudge(fixed: Layer, moving: Layer) -> Matrix:
    """The best shift of a few whole pixels, for a patch in the middle.

    Thumbnails cannot show a fine pattern, and from half a stripe off no descent finds its way.
    """
    rank, side = fixed.grid.rank, NUDGE_SIDE[fixed.grid.rank]
    corner = (max(size - side, 0) // 2 for size in fixed.grid.shape)
    steps = np.indices((2 * NUDGE_PIXELS + 1,) * rank).reshape(rank, -1).T - NUDGE_PIXELS
    shifts = translations(steps @ fixed.grid.affine[:-1, :-1].T)
    scores = _scores(fixed.part([slice(x, x + side) for x in corner]), moving, shifts)
    return np.asarray(shifts[scores.argmax()])


def _distinct(motions: Array, grid: Grid, gap: float, count: int) -> list[Matrix]:
    """The first `count` that each put some corner of `grid` a `gap` from the others'."""
    corners, kept = motions @ grid.corners(), []
    is_left = np.ones(len(motions), bool)
    for _ in range(count):
        kept.append(motions[index := is_left.argmax()])
        is_left &= np.linalg.norm(corners - corners[index], axis=1).max(1) > gap
    return kept


def _scores(fixed: Layer, moving: Layer, motions: Array) -> Array:
    """How far each motion's correlation beats chance, with more overlap counting for more."""
    grid, found = fixed.grid, metrics.match(overlay(fixed, moving, motions))
    excess = (found.agreement - CHANCE[grid.rank] * found.possible).clip(0)
    inverted = (-found.signed / (found.agreement + 1e-9)).clip(0)
    corners = grid.corners()
    distance = np.linalg.norm(motions @ corners - corners, axis=1).mean(1) / grid.size
    stretches = np.linalg.svd(motions[:, :-1, :-1], compute_uv=False)
    is_sane = (np.linalg.det(motions) > 0) & (abs(np.log(stretches)).max(1) < np.log(MOST_STRETCH))
    prior = is_sane * (1 - CAUTION * distance / (distance + 0.2)) * (1 - INVERSION * inverted)
    return np.asarray(excess / np.sqrt(found.possible + 1e-9) * prior)


def _search(small: Layer, large: Layer, model: Transform) -> Array:
    """Each turn with its best shift, as motions from `small` to `large`, the most likely first."""
    rank, device, centre = small.grid.rank, small.device, small.grid.centre
    small, steps = _lattice(small, large.grid)
    probe, large = small.grid, large.like(small, np.eye(rank + 1))
    linears = np.concatenate([np.eye(rank)[None], model.turns(rank)])
    turns = translations(centre - linears @ centre)
    turns[:, :-1, :-1] = linears
    shifts = translations(steps @ probe.affine[:-1, :-1].T + large.grid.centre - centre)
    points = regridded(probe, tuple(math.ceil(size * PROBE_SHARE[rank]) for size in probe.shape))
    views = [
        (_features(x.values, x.valid), on_device(points.onto(x.grid, motions)[:, :-1], device))
        for x, motions in ((small, turns), (large, shifts))
    ]
    scores, best, unturned = (x.numpy() for x in _best_shifts(points.shape, *views[0], *views[1]))
    # A plain shift is the commonest motion, and in a repeating pattern its best may be a false one.
    more = np.argsort(-unturned, kind="stable")[:PLAIN_SHIFTS]
    motions = np.concatenate([shifts[best] @ inverse(turns), shifts[more]])
    return np.asarray(motions[np.argsort(-np.append(scores, unturned[more]), kind="stable")])


def _lattice(small: Layer, large: Grid) -> tuple[Layer, Array]:
    """The smaller image's thumbnail, and the shifts to try, in its pixels.

    Too many shifts call for smaller thumbnails; and when they can shrink no more, longer strides.
    """
    rank = large.rank
    rung, stride = small.rung_for(THUMBNAIL_PIXELS[rank]), 1
    while True:
        probe = small.at(rung).grid
        spans, shape = np.ptp(inverse(probe.affine) @ large.corners(), axis=1)[:-1], probe.shape
        spare = np.abs(spans - shape) // 4 * 2  # In twos, so that like sizes share a program.
        reach = (spare + np.ceil(REACH[rank] * np.array(shape))).astype(int) // stride
        if np.prod(2.0 * reach + 1) <= MOST_SHIFTS[rank]:
            steps = np.indices(tuple(2 * reach + 1)).reshape(rank, -1).T - reach
            return small.at(rung), steps * stride
        if rung > 0:
            rung -= 1
        else:
            stride += stride // 4 + 1


@compiled
def _features(values: pb.Tensor, valid: pb.Tensor) -> pb.Tensor:
    """Detail in tone and in the strength of edges, evened out in contrast and 0 where hidden."""
    narrow, wide = (gaussian(sigma, values.ndim - 2, valid.device) for sigma in (0.7, 2.0))
    near, around = blur(valid, narrow) + 1e-6, blur(valid, wide) + 1e-6
    both = pb.cat([values, (values - blur(values * valid, narrow) / near).abs()]) * valid
    band = (blur(both, narrow) / near - blur(both, wide) / around) * valid
    power = band.square()
    return (band / (blur(power, wide) / around + mean(power) * 0.1 + 1e-12).sqrt()).transpose(0, 1)


@compiled
def _best_shifts(
    shape: Shape, small: pb.Tensor, turns: pb.Tensor, large: pb.Tensor, shifts: pb.Tensor
) -> tuple[pb.Tensor, pb.Tensor, pb.Tensor]:
    """Each turn's best score and its shift, and all the first turn's scores.

    A score is a sum of products, in units of what chance would give.
    """
    a, b = (
        sampled(features, positions_of(shape, matrices), padding="zeros").flatten(2).unbind(1)
        for features, matrices in ((small, turns), (large, shifts))
    )
    tones, edges = (
        pb.matmul(x, y.t()) / (pb.matmul(x.square(), y.square().t()) + 1).sqrt()
        for x, y in zip(a, b, strict=True)
    )
    scores = tones.abs() + edges  # Tones may be inverted, but edges are edges.
    return scores.amax(1), scores.argmax(1).to(pb.int32), scores[0].clone()
