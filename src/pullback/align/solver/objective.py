"""What alignment minimises: a measure of mismatch, and a penalty on the field.

A metric is built from the fixed image, the moving one as it is warped so far, and how much each
pixel counts. Calling it on a warped image gives a similarity, which is higher when they agree.
"""

import math
from collections.abc import Callable

import numpy as np

import pullback as pb
from pullback.align.solver.filters import box_filter, gaussian_filter
from pullback.align.solver.layers import sample

WINDOW = 5
VARIANCE_FLOOR = 1e-5
"""Of the image's variance. Any higher, and faint texture such as sky counts for nothing."""
ROUNDING_GUARD = 1 + 2e-6
"""Raises a mean square past its rounding error, so that a bright, flat window keeps a variance."""
LEAST_SHOWN = 0.9
"""A window with less in view does not count, or the edge of a black margin would pull on it."""
NOISE_WEIGHT = 4.0
SQUARES_WEIGHT = 0.5
INFORMATION_WEIGHT = 0.3
BINS = 48
HISTOGRAM_PIXELS = 2**15
ROUGHNESS_WEIGHT = {2: 1.0, 3: 0.4}
"""A volume's windows are larger and match by chance less, so its field needs less restraint."""
CHARBONNIER_SCALE = 0.15
"""Slopes below this cost quadratically, so gentle warps are not flattened."""
FOLD_WEIGHT = 2.0
FOLD_MARGIN = 0.1
_TINY = 1e-12

Similarity = Callable[[pb.Tensor], pb.Tensor]
Metric = Callable[[pb.Tensor, pb.Tensor, pb.Tensor], Similarity]


class LocalCorrelation:
    """The mean squared correlation over small windows, from 0 to 1.

    It ignores changes of brightness and contrast, even those that vary across the image.
    """

    def __init__(self, fixed: pb.Tensor, weight: pb.Tensor) -> None:
        self.fixed = fixed
        self.average = box_filter(WINDOW, fixed.shape[2:], fixed.device)
        self.mean, self.variance = self._moments(fixed)
        shown = (self.average(weight) - LEAST_SHOWN).relu() * (1 / (1 - LEAST_SHOWN))
        self.gain = shown / self.variance

    def __call__(self, warped: pb.Tensor) -> pb.Tensor:
        return self.windows(warped).mean()

    def windows(self, warped: pb.Tensor) -> pb.Tensor:
        mean, variance = self._moments(warped)
        covariance = self.average(warped * self.fixed) - mean * self.mean
        return covariance.square() * self.gain / variance

    def best_windows(self) -> pb.Tensor:
        """What a perfect match would score: nothing where the fixed image is flat or hidden."""
        rounding = (self.variance + self.mean.square()) * (ROUNDING_GUARD - 1)
        return (self.variance - rounding - VARIANCE_FLOOR).relu() * self.gain

    def _moments(self, image: pb.Tensor) -> tuple[pb.Tensor, pb.Tensor]:
        mean = self.average(image)
        return mean, self.average(image.square()) * ROUNDING_GUARD - mean.square() + VARIANCE_FLOOR


def quiet_correlation(fixed: pb.Tensor, warped: pb.Tensor, weight: pb.Tensor) -> Similarity:
    """Local correlation in which windows of mere noise count little, so the field ignores them.

    The noise is the variance that `warped` leaves unexplained. Its harmonic mean follows the
    windows that match best, and so is not raised by those that are still out of place.
    """
    metric = LocalCorrelation(fixed, weight)
    best = metric.best_windows()
    unexplained = metric.variance - metric.windows(warped) / (metric.gain + _TINY)
    noise = best.sum() / ((best / unexplained.clamp(min=VARIANCE_FLOOR / 10)).sum() + _TINY)
    metric.gain = metric.gain * metric.variance / (metric.variance + noise * NOISE_WEIGHT)
    return metric


class MeanSquares:
    """Minus the mean squared difference, once brightness and contrast agree in the overlap.

    It is measured against the image's local variance, so one smoothness suits sharp and soft ones.
    """

    def __init__(self, fixed: pb.Tensor, warped: pb.Tensor, weight: pb.Tensor) -> None:
        share = weight / (weight.sum() + _TINY)
        means = [(image * share).sum() for image in (fixed, warped)]
        fixed_variance, variance = (
            ((image - mean).square() * share).sum() + _TINY
            for image, mean in zip((fixed, warped), means, strict=True)
        )
        self.target = (fixed - means[0]) * (variance / fixed_variance).sqrt() + means[1]
        detail = LocalCorrelation(self.target, weight).variance.mean()
        self.gain = weight * (-SQUARES_WEIGHT / detail)

    def __call__(self, warped: pb.Tensor) -> pb.Tensor:
        return ((warped - self.target).square() * self.gain).mean()


class MutualInformation:
    """How well the grey levels of one image predict the other's, by any rule.

    It is the mean of log(p(a, b) / p(a) p(b)) over the pixels, and its gradient is that of this
    mean with the table held still. So the table comes from a sample of the pixels, as a matrix
    product, and each pixel only looks itself up: memory does not grow with the bins.
    """

    def __init__(self, fixed: pb.Tensor, warped: pb.Tensor, weight: pb.Tensor) -> None:
        device, rank = fixed.device, fixed.ndim - 2
        stride = math.ceil((fixed.numel() / HISTOGRAM_PIXELS) ** (1 / rank))
        self.some = (..., *(slice(None, None, stride),) * rank)
        self.bins = pb.tensor(np.arange(BINS)[:, None], dtype=pb.float32, device=device)
        self.blur = gaussian_filter((1.0, 1.0), device)
        self.to_bins = _binning(warped)
        self.fixed, self.gain = _binning(fixed)(fixed), weight * INFORMATION_WEIGHT
        self.fixed_votes = self._votes(self.fixed) * weight[self.some].reshape(1, -1)

    def __call__(self, warped: pb.Tensor) -> pb.Tensor:
        levels = self.to_bins(warped)
        counts = pb.matmul(self.fixed_votes, self._votes(levels.detach()).t())
        joint = self.blur(counts[None, None] / (counts.sum() + _TINY)) + 0.01 / BINS**2
        table = (joint / (joint.sum(2, keepdim=True) * joint.sum(3, keepdim=True))).log()
        pairs = pb.cat([levels, self.fixed], 1).reshape(1, 2, warped.shape[2], -1)
        return (sample(table, pairs, "border").reshape(warped.shape) * self.gain).mean()

    def _votes(self, levels: pb.Tensor) -> pb.Tensor:
        """(bins, pixels): each pixel is shared between its two nearest bins."""
        return (1.0 - (levels[self.some].reshape(1, -1) - self.bins).abs()).relu()


def _binning(image: pb.Tensor) -> Callable[[pb.Tensor], pb.Tensor]:
    """The map that spreads the image's values over the bins, clear of the table's edges."""
    low = image.amin()
    gain = (BINS - 5) / (image.amax() - low + _TINY)
    offset = 2.0 - low * gain
    return lambda values: values * gain + offset


METRICS: dict[str, Metric] = {
    "correlation": quiet_correlation,
    "squares": MeanSquares,
    "information": MutualInformation,
}


def volume_ratio(slopes: pb.Tensor) -> pb.Tensor:
    """The Jacobian determinant of p + field[p]. Where it is not positive, the image folds over."""
    rank = slopes.ndim - 2
    entries = [x + 1.0 if i % (rank + 1) == 0 else x for i, x in enumerate(slopes.split(1, dim=1))]
    return _determinant([entries[row * rank : (row + 1) * rank] for row in range(rank)])


def _determinant(rows: list[list[pb.Tensor]]) -> pb.Tensor:
    if len(rows) == 1:
        return rows[0][0]
    terms = [
        entry * _determinant([row[:i] + row[i + 1 :] for row in rows[1:]])
        for i, entry in enumerate(rows[0])
    ]
    return sum(terms[2:], terms[0] - terms[1])


def penalty(slopes: pb.Tensor, smoothness: float) -> pb.Tensor:
    """Roughness, which grows only linearly so that edges survive; and nearness to folding."""
    roughness = (slopes.square() + CHARBONNIER_SCALE**2).sqrt().mean()
    squeeze = (FOLD_MARGIN - volume_ratio(slopes)).relu().mean()
    return smoothness * ROUGHNESS_WEIGHT[slopes.ndim - 2] * roughness + FOLD_WEIGHT * squeeze
