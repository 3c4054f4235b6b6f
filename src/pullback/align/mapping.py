"""A displacement as a map of positions on a device: its values anywhere, slopes and inverse."""

from collections.abc import Sequence

import numpy as np

import pullback as pb
from pullback.align.geometry import Array, Matrix, inverse, transform
from pullback.align.resampling import moved, per_axis, sampled, times, total

TOLERANCE = 1e-3
"""In pixels: how nearly an inverse must land on its target."""
_PROBE = 0.1
"""In pixels: the step of the differences that give Newton's method its slopes."""
_STEPS_A_ROUND, _ROUNDS = 2, 30
_MOST_POINTS = {"cpu": 1 << 17, "gpu": 1 << 22}
"""At a time. On a CPU they then stay in its cache."""


def affine_part(displacement: Array) -> tuple[Matrix, float]:
    """The matrix of positions that fits a displacement best, and the most that it misses by."""
    rank, shape = len(displacement), displacement.shape[1:]
    ticks = [np.unique(np.linspace(0, size - 1, 24).round().astype(int)) for size in shape]
    points = np.reshape(np.meshgrid(*ticks, indexing="ij")[::-1], (rank, -1)).T
    shifts = np.nan_to_num(
        displacement[np.ix_(np.arange(rank), *ticks)].reshape(rank, -1).T.astype(float)
    )
    centre, mean = points.mean(0), shifts.mean(0)
    slopes = np.linalg.lstsq(points - centre, shifts - mean)[0]
    miss = np.abs((points - centre) @ slopes + mean - shifts).max()
    return transform(np.eye(rank) + slopes.T, mean - centre @ slopes), float(miss)


def determinant(rows: Sequence[Sequence[pb.Tensor]]) -> pb.Tensor:
    """At each point, for a small matrix of tensors."""
    if len(rows) == 1:
        return rows[0][0]
    terms = (
        entry * determinant([[*row[:column], *row[column + 1 :]] for row in rows[1:]])
        for column, entry in enumerate(rows[0])
    )
    return total([-term if column % 2 else term for column, term in enumerate(terms)])


class Mapping:
    """p → p + displacement[p]. Beyond its grid, it goes on as its affine part does."""

    def __init__(self, displacement: Array, device: str) -> None:
        self.displacement = pb.tensor(displacement[None], device=device)
        self.matrix = affine_part(displacement)[0]
        self.rank = len(displacement)

    def __call__(self, points: pb.Tensor) -> pb.Tensor:
        """For points (1, rank, *any)."""
        ends = per_axis(np.array(self.displacement.shape[:1:-1]) - 1, points)
        within = pb.minimum(points.clamp(min=0.0), ends)
        beyond = times(self.matrix[:-1, :-1], points - within)
        return within + beyond + sampled(self.displacement, within)

    def jacobian(self) -> pb.Tensor:
        """The determinant at each pixel, by central differences, one-sided at the ends."""
        axes = range(self.rank + 1, 1, -1)
        rows = [list(_slopes(self.displacement, axis)[0].unbind()) for axis in axes]
        for index, row in enumerate(rows):
            row[index] = row[index] + 1.0
        return determinant(rows)

    def sources(self, targets: pb.Tensor) -> pb.Tensor:
        """The points that land on `targets`. Where the map folds, it gives one of several."""
        flat = targets.reshape(1, self.rank, -1)
        most = _MOST_POINTS["cpu" if flat.device == "cpu" else "gpu"]
        back = inverse(self.matrix)
        parts = [
            self._solved(part, moved(back, part), pb.ones_like(part[:, :1]), _ROUNDS)
            for part in flat.split(most, 2)
        ]
        return pb.cat(parts, 2).reshape(targets.shape)

    def _solved(
        self, targets: pb.Tensor, points: pb.Tensor, damping: pb.Tensor, rounds: int
    ) -> pb.Tensor:
        """Newton's method. A point stays if its step would miss by more, and steps less next time.

        Most points need few steps, so each round goes on with only those that still miss.
        """
        miss = targets - self(points)
        for _ in range(_STEPS_A_ROUND):
            tried = points + damping * self._newton_step(points, targets - miss, miss)
            new_miss = targets - self(tried)
            is_better = _square(new_miss) < _square(miss)
            points, miss = pb.where(is_better, tried, points), pb.where(is_better, new_miss, miss)
            damping = pb.where(is_better, (damping * 2).clamp(max=1.0), damping * 0.3)
        left = np.flatnonzero((_square(miss) > TOLERANCE**2).numpy())
        if len(left) and rounds > 1:
            index = pb.tensor(left, device=points.device)
            targets, starts, damping = (
                x.index_select(2, index) for x in (targets, points, damping)
            )
            points[:, :, index] = self._solved(targets, starts, damping, rounds - 1)
        return points

    def _newton_step(self, points: pb.Tensor, values: pb.Tensor, miss: pb.Tensor) -> pb.Tensor:
        """By Cramer's rule. Where the map folds or is flat, its affine part stands in."""
        columns = [
            ((self(points + per_axis(probe, points)) - values) / _PROBE).unbind(1)
            for probe in np.eye(self.rank) * _PROBE
        ]
        volume = determinant(columns)[:, None]
        parts = [
            determinant([*columns[:axis], miss.unbind(1), *columns[axis + 1 :]])
            for axis in range(self.rank)
        ]
        is_regular = volume / float(np.linalg.det(self.matrix)) > 1e-3
        plain = times(inverse(self.matrix)[:-1, :-1], miss)
        return pb.where(is_regular, pb.stack(parts, 1) / volume, plain)


def _square(vectors: pb.Tensor) -> pb.Tensor:
    return vectors.square().sum(1, keepdim=True)


def _slopes(values: pb.Tensor, axis: int) -> pb.Tensor:
    size = values.shape[axis]
    if size == 1:
        return pb.zeros_like(values)
    steps = values.diff(dim=axis)
    inner = (steps.narrow(axis, 0, size - 2) + steps.narrow(axis, 1, size - 2)) / 2
    return pb.cat([steps.narrow(axis, 0, 1), inner, steps.narrow(axis, size - 2, 1)], axis)
