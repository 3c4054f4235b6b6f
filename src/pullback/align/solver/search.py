"""Trying every turn, zoom and shift on thumbnails, to find where descent should start.

One image is sampled under each turn and zoom, and the other under each shift. A matrix product of
the two sets of samples then scores every combination.
"""

import functools
import itertools
import math

import numpy as np

import pullback as pb
from pullback.align.geometry import THINNEST, Array, Grid, Matrix, inverse, transform
from pullback.align.solver.filters import gaussian_filter
from pullback.align.solver.layers import Layer, positions_of, sample

THUMBNAIL_PIXELS = {2: 32**2, 3: 16**3}
MOST_SHIFTS = {2: 4000, 3: 2400}
REACH = {2: 0.4, 3: 0.3}
"""How far the smaller image may stick out of the larger, as a share of its side."""
ZOOMS = {2: 1.14 ** np.arange(-3, 4), 3: 1.22 ** np.arange(-1, 2)}
DISTINCT_CELLS = 3.0


@functools.cache
def _turns(rank: int) -> Array:
    """Every 10° in a plane.

    In space, a lattice of 15° up to 45° about any axis; and the quarter turns, for a volume whose
    header has its axes wrong.
    """
    if rank == 2:
        angles = np.radians(np.arange(0, 360, 10))
        return np.array([[[math.cos(a), -math.sin(a)], [math.sin(a), math.cos(a)]] for a in angles])
    turns = []
    for steps in itertools.product(range(-3, 4), repeat=3):
        if (length := math.hypot(*steps)) <= 3:
            cross, angle = np.cross(np.eye(3), steps) / max(length, 1), math.radians(15 * length)
            turns.append(
                np.eye(3) + math.sin(angle) * cross + (1 - math.cos(angle)) * cross @ cross
            )
    for order, signs in itertools.product(
        itertools.permutations(range(3)), itertools.product((1, -1), repeat=3)
    ):
        turn = np.eye(3)[list(order)] * signs
        if np.linalg.det(turn) > 0 and np.trace(turn) < 3:
            turns.append(turn)
    return np.array(turns)


def search(small: Layer, large: Layer, count: int) -> list[Matrix]:
    """The `count` most promising motions from the world of `small` to that of `large`."""
    rank, device = small.grid.rank, small.values.device
    cell, steps = _lattice(small.grid, large.grid)
    small, large = small.coarsened(cell), large.coarsened(cell)
    probe, centre = small.grid, small.grid.centre
    linears = (ZOOMS[rank][:, None, None, None] * _turns(rank)).reshape(-1, rank, rank)
    turns = np.array([transform(linear, centre - linear @ centre) for linear in linears])
    shifts = np.tile(np.eye(rank + 1), (len(steps), 1, 1))
    shifts[:, :-1, -1] = steps @ probe.affine[:-1, :-1].T + large.grid.centre - centre

    def samples(layer: Layer, motions: Array) -> list[pb.Tensor]:
        points = positions_of(probe.shape, probe.onto(layer.grid, motions)[:, :-1], device)
        return [sample(x, points, "zeros").reshape(len(motions), -1) for x in _features(layer)]

    tones, edges = map(_agreement, samples(small, turns), samples(large, shifts))
    scores = (tones.abs() + edges).numpy()  # Tones may be inverted, but edges are edges.
    best = scores.argmax(1)
    order = np.argsort(-scores.max(1), kind="stable")
    motions = shifts[best[order]] @ inverse(turns[order])
    return distinct(list(motions), probe, DISTINCT_CELLS * cell, count)


def distinct(motions: list[Matrix], grid: Grid, gap: float, count: int) -> list[Matrix]:
    """The first `count` motions that each put some corner of `grid` a `gap` from the others'."""
    kept: list[Matrix] = []
    corners = grid.corners()
    for motion in motions:
        if all(np.linalg.norm((motion - other) @ corners, axis=0).max() > gap for other in kept):
            kept.append(motion)
        if len(kept) == count:
            break
    return kept


def _lattice(small: Grid, large: Grid) -> tuple[float, Array]:
    """The thumbnails' cell, and the shifts to try, in pixels of the smaller one.

    Too many shifts call for smaller thumbnails; and when they can shrink no more, longer strides.
    """
    cell, stride = small.cell_for(THUMBNAIL_PIXELS[small.rank]), 1
    while True:
        reach = _reach(small, large, cell) // stride
        if np.prod(2.0 * reach + 1) <= MOST_SHIFTS[small.rank]:
            steps = np.indices(tuple(2 * reach + 1)).reshape(small.rank, -1).T - reach
            return cell, steps * stride
        if cell < small.extent.max() / THINNEST:
            cell *= 1.05
        else:
            stride += stride // 4 + 1


def _reach(small: Grid, large: Grid, cell: float) -> Array:
    """How many pixels to shift each way along each axis of the smaller image's thumbnail."""
    probe = small.coarsened(cell)
    spans = np.ptp(inverse(probe.affine) @ large.corners(), axis=1)[:-1]
    shape = np.array(probe.shape)
    return np.asarray(np.abs(spans - shape) / 2 + REACH[small.rank] * shape + 0.5, int)


def _features(layer: Layer) -> tuple[pb.Tensor, pb.Tensor]:
    """Detail in tone and in the strength of edges, evened out in contrast and 0 where hidden."""
    rank, valid = layer.grid.rank, layer.valid
    narrow, wide = (gaussian_filter((sigma,) * rank, valid.device) for sigma in (0.7, 2.0))
    near, around = narrow(valid) + 1e-6, wide(valid) + 1e-6

    def detail(x: pb.Tensor) -> pb.Tensor:
        band = (narrow(x * valid) / near - wide(x * valid) / around) * valid
        power = band.square()
        return band / (wide(power) / around + power.mean() * 0.1 + 1e-12).sqrt()

    edges = (layer.values - narrow(layer.values * valid) / near).abs()
    return detail(layer.values), detail(edges)


def _agreement(a: pb.Tensor, b: pb.Tensor) -> pb.Tensor:
    """For each row of `a` and of `b`, their product's sum in units of what chance would give."""
    return pb.matmul(a, b.t()) / (pb.matmul(a.square(), b.square().t()) + 1.0).sqrt()
