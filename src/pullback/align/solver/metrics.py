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
from pullback.align.solver.filters import (
    TINY,
    blur,
    box,
    compiled,
    convolve,
    differences,
    dot,
    gaussian,
    mean,
    on_device,
    sample,
)

WINDOW = 5
VARIANCE_FLOOR = 1e-6
"""Of the image's variance. Any higher, and faint texture such as sky counts for nothing."""
ROUNDING_GUARD = 1 + 2e-6
"""Raises a mean square past its rounding error, so that a bright, flat window keeps a variance."""
LEAST_SHOWN = 0.5
NOISE_WEIGHT = 2.0
OUTLIER = {2: 0.05, 3: 0.5}
BOTH = 1.0
BINS = 48
HISTOGRAM_PIXELS = 2**15
MIND_GAIN = 4.0
MIND_CURVE = 1.0
MI_GAIN = 0.3


class Pull(NamedTuple):
    """Near the warped values w, each pixel's loss is about slope·dw + curvature·dw²/2."""

    loss: pb.Tensor
    """The mean over each image."""
    slope: pb.Tensor
    curvature: pb.Tensor


class Tones(NamedTuple):
    """What a metric may assume of the two images' values. Each is a tensor that broadcasts."""

    noise: pb.Tensor
    """The variance that a perfect match would leave unexplained."""
    polarity: pb.Tensor
    """1 if bright matches bright, -1 if it matches dark, and 0 if that varies."""


Metric = Callable[[pb.Tensor, pb.Tensor, pb.Tensor, Tones], Pull]


class _Windows:
    """The weighted moments of both images in the window around each pixel."""

    def __init__(self, fixed: pb.Tensor, warped: pb.Tensor, weight: pb.Tensor) -> None:
        f, w = weight * fixed, weight * warped
        share, *sums = (box(x, WINDOW) for x in (weight, f, w, f * fixed, w * warped, f * warped))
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
        self.shown = (share - LEAST_SHOWN).relu() * (1 / (1 - LEAST_SHOWN))


def correlation(fixed: pb.Tensor, warped: pb.Tensor, weight: pb.Tensor, tones: Tones) -> Pull:
    """The distance between the images, once each window of both has mean 0 and variance 1.

    It ignores changes of brightness and contrast, even those that vary across the image. It grows
    as a square root, so windows that cannot match count little, as do those of mere noise.
    """
    x = _Windows(fixed, warped, weight)
    noise = tones.noise * NOISE_WEIGHT
    squared = x.covariance.square() / (x.variance * x.fixed_variance)
    trust = (1 + OUTLIER[fixed.ndim - 2] - squared).rsqrt()
    is_wanted = x.covariance * tones.polarity >= 0
    stiffness = pb.where(is_wanted, x.shown * trust * squared * x.per_share, 0.0) * (
        x.fixed_variance / ((x.fixed_variance + noise) * (x.variance + noise * BOTH))
    )
    # Each window wants the warped image to be the fixed one, at its own brightness and contrast.
    gain = (x.variance / x.fixed_variance).sqrt() * x.covariance.sign()
    terms = stiffness, stiffness * gain, stiffness * (x.mean - gain * x.fixed_mean)
    curvature, scale, offset = (box(term, WINDOW) for term in terms)
    slope = curvature * warped - scale * fixed - offset
    return Pull(-mean(squared * x.shown), slope * weight, curvature * weight)


def window_scores(
    fixed: pb.Tensor, warped: pb.Tensor, weight: pb.Tensor, tones: Tones
) -> pb.Tensor:
    """The correlation around each pixel, with the sign that is wanted, and less amid noise."""
    x, noise = _Windows(fixed, warped, weight), tones.noise * NOISE_WEIGHT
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
    return Pull(mean(slope * (warped - target)) / 2, slope, curvature)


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
    looked_up = sample(pb.cat([table, *differences(table)], 1), pairs, "border")
    value, along_warped, along_fixed = looked_up.reshape(count, 3, *warped.shape[2:]).split(1, 1)
    # A pixel may as well move the other way in the fixed image. With half of each pull, an image
    # stays still on itself, though the table's ridge is not quite on its diagonal.
    ours, theirs = differences(warped), differences(fixed)
    alike = dot(ours, theirs) / (dot(ours, ours) + TINY)
    slope = (along_fixed * row_gain * alike.clamp(-2, 2) - along_warped * gain) * 0.25
    fisher = mean((along_warped * gain).square() * weight) / (mean(weight) + TINY)
    weight = weight * MI_GAIN
    return Pull(-mean(value * weight), slope * weight, (fisher * 0.25 + slope.square()) * weight)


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
        losses = (found - target).square().mean(1, keepdim=True) * weight * MIND_GAIN
        losses.sum().backward()
    assert warped.grad is not None
    curvature = box(weight / contrast.detach(), 3) * (MIND_GAIN * MIND_CURVE)
    return Pull(mean(losses.detach()), warped.grad, curvature)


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
    noise: Array
    """The harmonic mean of the variance left unexplained, which follows the best windows."""

    @property
    def similarity(self) -> Array:
        return np.asarray(np.minimum(self.agreement / (self.possible + TINY), 1))


def match(fixed: pb.Tensor, warped: pb.Tensor, weight: pb.Tensor) -> Match:
    *means, precision = _match(fixed, warped, weight).numpy().astype(np.float64)
    return Match(means[0], means[1], means[2], means[3], means[2] / (precision + TINY))


@compiled
def _match(fixed: pb.Tensor, warped: pb.Tensor, weight: pb.Tensor) -> pb.Tensor:
    x = _Windows(fixed, warped, weight)
    signed = x.covariance * x.covariance.abs() / (x.variance * x.fixed_variance)
    possible = (x.fixed_detail.relu() / x.fixed_variance).square() * x.shown
    unexplained = (x.fixed_variance * (1 - signed.abs())).clamp(min=VARIANCE_FLOOR / 10)
    maps = signed.abs() * x.shown, signed * x.shown, possible, weight, possible / unexplained
    return pb.stack([mean(each).flatten() for each in maps])
