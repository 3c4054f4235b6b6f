"""What alignment minimises. Images are (1, 1, H, W), and fields (1, 2, H, W) with x first."""

import numpy as np

import pullback as pb

WINDOW = 5
VARIANCE_FLOOR = 1e-5
"""Of the image's variance. Any higher, and faint texture such as sky counts for nothing."""
ROUNDING_GUARD = 1 + 2e-6
"""Raises a mean square past its rounding error, so that a bright, flat window keeps a variance."""
ROUGHNESS_WEIGHT = 1.0
CHARBONNIER_SCALE = 0.15
"""Slopes below this cost quadratically, so gentle warps are not flattened."""
FOLD_WEIGHT = 2.0
FOLD_MARGIN = 0.1


class SeparableFilter:
    """Filters each channel along its rows and then its columns."""

    def __init__(self, taps: np.ndarray, channels: int, padding: int, device: str) -> None:
        weights = np.tile(taps / taps.sum(), (channels, 1, 1, 1))
        self.along_rows = pb.tensor(weights, pb.float32, device)
        self.along_columns = pb.tensor(weights.swapaxes(2, 3), pb.float32, device)
        self.channels, self.padding = channels, padding

    def __call__(self, x: pb.Tensor) -> pb.Tensor:
        x = pb.conv2d(x, self.along_rows, padding=(0, self.padding), groups=self.channels)
        return pb.conv2d(x, self.along_columns, padding=(self.padding, 0), groups=self.channels)


def gaussian_filter(sigma: float, channels: int, device: str) -> SeparableFilter:
    radius = round(3 * sigma)
    taps = np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
    return SeparableFilter(taps, channels, radius, device)


class LocalCorrelation:
    """The mean squared correlation with a fixed image over small windows, from 0 to 1.

    It ignores changes of brightness and contrast, even those that vary across the image.
    """

    def __init__(self, fixed: pb.Tensor) -> None:
        self.fixed = fixed
        self.average = SeparableFilter(np.ones(WINDOW), 1, 0, fixed.device)
        self.mean, self.variance = self._moments(fixed)

    def __call__(self, warped: pb.Tensor) -> pb.Tensor:
        mean, variance = self._moments(warped)
        covariance = self.average(warped * self.fixed) - mean * self.mean
        return (covariance.square() / (variance * self.variance)).mean()

    def _moments(self, image: pb.Tensor) -> tuple[pb.Tensor, pb.Tensor]:
        mean = self.average(image)
        return mean, self.average(image.square()) * ROUNDING_GUARD - mean.square() + VARIANCE_FLOOR


class Slopes:
    """How a field's x, and then its y, change to the right and downwards: (1, 4, H - 1, W - 1)."""

    STENCILS = ((((-1, 1), (0, 0)),), (((-1, 0), (1, 0)),)) * 2

    def __init__(self, device: str) -> None:
        self.stencils = pb.tensor(self.STENCILS, pb.float32, device)

    def __call__(self, field: pb.Tensor) -> pb.Tensor:
        return pb.conv2d(field, self.stencils, groups=2)


def area_ratio(slopes: pb.Tensor) -> pb.Tensor:
    """The Jacobian determinant of p + field[p]. Where it is not positive, the image folds over."""
    xx, xy, yx, yy = slopes.split(1, dim=1)
    return (xx + 1.0) * (yy + 1.0) - xy * yx


def penalty(slopes: pb.Tensor) -> pb.Tensor:
    """Roughness, which grows only linearly so that edges survive; and nearness to folding."""
    roughness = (slopes.square() + CHARBONNIER_SCALE**2).sqrt().mean()
    squeeze = (FOLD_MARGIN - area_ratio(slopes)).relu().mean()
    return ROUGHNESS_WEIGHT * roughness + FOLD_WEIGHT * squeeze
