"""Measures of mismatch, each as the slope and curvature that a Gauss-Newton step needs.

Images are (N, 1, *spatial), and the fixed one may be shared by the batch.
"""

import itertools
import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import pullback as pb
from pullback.align.geometry import Array
from pullback.align.resampling import sampled
from pullback.align.solver.filters import (
    TINY,
    Vectors,
    blur,
    box,
    compiled,
    convolve,
    differences,
    dot,
    gaussian,
    mean,
    on_device,
)
from pullback.align.solver.layers import Overlay

WINDOW = 5
VARIANCE_FLOOR = 1e-6
"""Of the image's variance. Any higher, and faint texture such as sky counts for nothing."""
ROUNDING_GUARD = 1 + 2e-6
"""Raises a mean square past its rounding error, so that a bright, flat window keeps a variance."""
LEAST_SHOWN = 0.5
NOISE_WEIGHT = {2: 1.1, 3: 3.6}
"""For each rank: a window with so many times the noise's variance counts half."""
OUTLIER = {2: 0.05, 3: 1.15}
"""The unexplained share of a window's variance, past which it begins to count as an outlier."""
INFORMATION_WEIGHT, CONTEXT_WEIGHT = 1.0, 10.0
"""They make one smoothness suit every metric."""
CONTEXT_CURVATURE = 0.4
"""Self-similarity's, in units of one over the local contrast."""
BINS = 48
HISTOGRAM_PIXELS = 2**15


class Pull(NamedTuple):
    """Near the warped values w, each pixel's loss is about slope·dw + curvature·dw²/2."""

    loss: pb.Tensor
    """The mean over each image."""
    slope: pb.Tensor
    curvature: pb.Tensor
    noise: pb.Tensor
    """For the `Tones` of the next step."""


class Tones(NamedTuple):
    """What a metric may assume of the two images' values. Each is a tensor that broadcasts."""

    noise: pb.Tensor
    """The variance that a perfect match would leave unexplained."""
    polarity: pb.Tensor
    """1 if bright matches bright, -1 if it matches dark, and 0 if that varies."""
    window: int = WINDOW
    """The side over which the tones of one image follow the other's."""


Metric = Callable[[pb.Tensor, pb.Tensor, pb.Tensor, Tones], Pull]


class Windows:
    """The weighted moments of both images in the window around each pixel."""

    def __init__(
        self, fixed: pb.Tensor, warped: pb.Tensor, weight: pb.Tensor, side: int = WINDOW
    ) -> None:
        f, w = weight * fixed, weight * warped
        share, *sums = (box(x, side) for x in (weight, f, w, f * fixed, w * warped, f * warped))
        self.per_share = 1 / (share + 1e-6)
        self.fixed_mean, self.mean, fixed_square, square, product = (
            x * self.per_share for x in sums
        )
        self.fixed_detail = fixed_square - self.fixed_mean.square()
        self.fixed_variance = (
            fixed_square * ROUNDING_GUARD - self.fixed_mean.square() + VARIANCE_FLOOR
        )
        self.variance = square * ROUNDING_GUARD - self.mean.square() + VARIANCE_FLOOR
        self.covariance = product - self.fixed_mean * self.mean
        # A window that is mostly hidden has too few pixels to mean much.
        most = math.prod(min(size / side, 1) for size in fixed.shape[2:])
        self.shown = (share * (1 / most) - LEAST_SHOWN).relu() * (1 / (1 - LEAST_SHOWN))
        self.squared = self.covariance.square() / (self.variance * self.fixed_variance)

    def possible(self) -> pb.Tensor:
        """What a perfect match would score: nothing where the fixed image is flat or hidden."""
        return (self.fixed_detail.relu() / self.fixed_variance).square() * self.shown

    def noise(self) -> pb.Tensor:
        """The variance left unexplained. Its harmonic mean follows the windows that match best."""
        possible = self.possible()
        unexplained = (self.fixed_variance * (1 - self.squared)).clamp(min=VARIANCE_FLOOR / 10)
        return mean(possible) / (mean(possible / unexplained) + TINY)


def correlation(fixed: pb.Tensor, warped: pb.Tensor, weight: pb.Tensor, tones: Tones) -> Pull:
    """The distance between the images, once each window of both has mean 0 and variance 1.

    It ignores changes of brightness and contrast, even those that vary across the image. It grows
    as a square root, so windows that cannot match count little, as do those of mere noise.
    """
    x = Windows(fixed, warped, weight, tones.window)
    noise = tones.noise * NOISE_WEIGHT[fixed.ndim - 2]
    squared = x.squared
    trust = (1 + OUTLIER[fixed.ndim - 2] - squared).rsqrt()
    is_wanted = x.covariance * tones.polarity >= 0
    stiffness = pb.where(is_wanted, x.shown * trust * squared * x.per_share, 0.0) * (
        x.fixed_variance / ((x.fixed_variance + noise) * (x.variance + noise * 2))
    )
    # Each window wants the warped image to be the fixed one, at its own brightness and contrast.
    gain = (x.variance / x.fixed_variance).sqrt() * x.covariance.sign()
    terms = stiffness, stiffness * gain, stiffness * (x.mean - gain * x.fixed_mean)
    curvature, scale, offset = (box(term, tones.window) for term in terms)
    slope = curvature * warped - scale * fixed - offset
    return Pull(-mean(squared * x.shown), slope * weight, curvature * weight, x.noise())


def window_scores(
    fixed: pb.Tensor, warped: pb.Tensor, weight: pb.Tensor, tones: Tones
) -> pb.Tensor:
    """The correlation around each pixel, with the sign that is wanted, and less amid noise."""
    x, noise = (
        Windows(fixed, warped, weight, tones.window),
        tones.noise * NOISE_WEIGHT[fixed.ndim - 2],
    )
    wanted = pb.where(tones.polarity == 0, x.covariance.abs(), x.covariance * tones.polarity)
    return wanted * ((x.variance + noise) * (x.fixed_variance + noise)).rsqrt() * x.shown


def squares(fixed: pb.Tensor, warped: pb.Tensor, weight: pb.Tensor, tones: Tones) -> Pull:
    """The squared difference, once brightness and contrast agree in the overlap.

    It is measured against the image's local variance, so one smoothness suits sharp and soft ones.
    """
    share = weight / (mean(weight) + TINY)
    fixed, warped = (x - mean(x * share) for x in (fixed, warped))
    target = (
        fixed
        * ((mean(warped.square() * share) + TINY) / (mean(fixed.square() * share) + TINY)).sqrt()
    )
    slopes = differences(target)
    curvature = weight / (mean(dot(slopes, slopes) * share) * 0.25 + VARIANCE_FLOOR)
    slope = curvature * (warped - target)
    return Pull(mean(slope * (warped - target)) / 2, slope, curvature, tones.noise)


def information(fixed: pb.Tensor, warped: pb.Tensor, weight: pb.Tensor, tones: Tones) -> Pull:
    """Minus how well the grey levels of one image predict the other's, by any rule.

    It is the mean of log(p(a, b) / p(a) p(b)) over the pixels, and its gradient is that of this
    mean with the table held still. So the table comes from a sample of the pixels, as a matrix
    product, and each pixel only looks itself up: memory does not grow with the bins.
    """
    count, rank, device = len(warped), fixed.ndim - 2, fixed.device
    stride = math.ceil((math.prod(fixed.shape[2:]) / HISTOGRAM_PIXELS) ** (1 / rank))
    some = (..., *(slice(None, None, stride),) * rank)
    bins = pb.arange(BINS, dtype=pb.float32, device=device)[:, None]
    (rows, row_gain), (columns, gain) = _binned(fixed.expand(warped.shape)), _binned(warped)
    votes = [(1 - (x[some].reshape(count, 1, -1) - bins).abs()).relu() for x in (rows, columns)]
    counts = pb.matmul(votes[0] * weight[some].reshape(count, 1, -1), votes[1].mT)[:, None]
    joint = blur(counts / (mean(counts) + TINY), gaussian(1.0, 2, device)) + 0.01
    table = (joint / (joint.mean(2, keepdim=True) * joint.mean(3, keepdim=True))).log()
    pairs = pb.cat([columns, rows], 1).reshape(count, 2, warped.shape[2], -1)
    across, down = differences(table)
    tables = pb.cat([table, across, down, differences(across)[0]], 1)
    looked_up = sampled(tables, pairs).reshape(count, 4, *warped.shape[2:])
    value, along_warped, along_fixed, bend = looked_up.split(1, 1)
    # A pixel may as well move the other way in the fixed image. With half of each pull, an image
    # stays still on itself, though the table's ridge is not quite on its diagonal.
    ours, theirs = differences(warped), differences(fixed)
    alike = dot(ours, theirs) / (dot(ours, ours) + TINY)
    slope = (along_fixed * row_gain * alike.clamp(-2, 2) - along_warped * gain) * 0.25
    usual = mean((-bend).relu() * weight) / (mean(weight) + TINY) * gain.square() * 0.25
    weight = weight * INFORMATION_WEIGHT
    return Pull(
        -mean(value * weight), slope * weight, (usual + slope.square()) * weight, tones.noise
    )


def _binned(image: pb.Tensor) -> tuple[pb.Tensor, pb.Tensor]:
    """The values spread over the bins, clear of the table's edges; and the bins to a unit."""
    axes = tuple(range(2, image.ndim))
    low = image.amin(axes, keepdim=True)
    gain = (BINS - 5) / (image.amax(axes, keepdim=True) - low + 1e-6)
    return (image - low) * gain + 2, gain


def self_similarity(fixed: pb.Tensor, warped: pb.Tensor, weight: pb.Tensor, tones: Tones) -> Pull:
    """MIND-SSC (Heinrich and others, 2013): whether the same neighbours look alike in both."""
    target, _ = _context(fixed)
    with pb.enable_grad():
        warped = warped.detach().requires_grad_()
        found, contrast = _context(warped)
        losses = (found - target).square().mean(1, keepdim=True) * weight * CONTEXT_WEIGHT
        losses.sum().backward()
    assert warped.grad is not None
    curvature = box(weight / contrast.detach(), 3) * (CONTEXT_WEIGHT * CONTEXT_CURVATURE)
    return Pull(mean(losses.detach()), warped.grad, curvature, tones.noise)


def _context(image: pb.Tensor) -> tuple[pb.Tensor, pb.Tensor]:
    """For each pair of a pixel's neighbours, how alike their patches are; and the contrast."""
    rank = image.ndim - 2
    padded = pb.pad(image, (1, 1) * rank, mode="replicate")
    gaps = convolve(padded, on_device(_neighbour_pairs(rank), image.device))
    distances = box(gaps.square().reshape(-1, 1, *image.shape[2:]), 3).reshape(gaps.shape)
    contrast = distances.mean(1, keepdim=True)
    contrast = contrast + mean(contrast.detach()) * 0.03 + VARIANCE_FLOOR
    return (-distances / contrast).exp(), contrast


def _neighbour_pairs(rank: int) -> Array:
    """Filters that subtract two face neighbours: the 12 that touch in a volume, or all 6."""
    faces = [1 + sign * axis for axis in np.eye(rank, dtype=int) for sign in (1, -1)]
    pairs = [(a, b) for a, b in itertools.combinations(faces, 2) if rank == 2 or (a + b != 2).any()]
    filters = np.zeros((len(pairs), 1, *(3,) * rank))
    for index, (a, b) in enumerate(pairs):
        filters[index, 0, *a], filters[index, 0, *b] = 1, -1
    return filters


METRICS: dict[str, Metric] = {
    "correlation": correlation,
    "squares": squares,
    "information": information,
    "self-similarity": self_similarity,
}


class Match(NamedTuple):
    """How well each of N warped images fits, by local correlation. Each is (N,)."""

    agreement: Array
    """The mean of the squared correlation."""
    signed: Array
    """The same, with the correlation's sign."""
    possible: Array
    """What a perfect match would score: nothing where the fixed image is flat or hidden."""
    overlap: Array
    """The mean weight."""

    @property
    def similarity(self) -> Array:
        return np.asarray(np.minimum(self.agreement / (self.possible + TINY), 1))


def match(overlay: Overlay, field: Vectors = ()) -> Match:
    return Match(*_match(overlay, field).numpy().astype(np.float64))


@compiled
def _match(overlay: Overlay, field: Vectors) -> pb.Tensor:
    fixed, warped, weight = overlay(field)
    x = Windows(fixed, warped, weight)
    agreement = x.squared * x.shown
    maps = agreement, agreement * x.covariance.sign(), x.possible(), weight
    return pb.stack([mean(each).flatten() for each in maps])
