"""Measures of mismatch, each as the slope and curvature that a Gauss-Newton step needs.

Images are (N, 1, *spatial), and the fixed one may be shared by the batch.
"""

import itertools
import math
import operator
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

import pullback as pb
from pullback.align.geometry import Array, Shape
from pullback.align.resampling import sampled, total
from pullback.align.solver.filters import (
    TINY,
    Vectors,
    blur,
    box,
    compiled,
    differences,
    dot,
    gaussian,
    mean,
)
from pullback.align.solver.layers import Overlay

WINDOW = 5
VARIANCE_FLOOR = 1e-6
"""Of the image's variance. Any higher, and faint texture such as sky counts for nothing."""
ROUNDING_GUARD = 1 + 2e-6
"""Raises a mean square past its rounding error, so that a bright, flat window keeps a variance."""
LEAST_SHOWN = 0.5
NOISE_WEIGHT = {2: 1.1, 3: 8.0}
"""For each rank: a window with so many times the noise's variance counts half."""
OUTLIER = {2: 0.05, 3: 1.15}
"""The unexplained share of a window's variance, past which it begins to count as an outlier."""
SQUARES_WEIGHT, INFORMATION_WEIGHT, CONTEXT_WEIGHT = {2: 1, 3: 0.4}, {2: 1, 3: 0.2}, {2: 10, 3: 4}
"""For each rank, they make one smoothness suit every metric."""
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
    return Pull(mean(-squared * x.shown), slope * weight, curvature * weight, x.noise())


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
    weight = weight * SQUARES_WEIGHT[fixed.ndim - 2]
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
    weight = weight * INFORMATION_WEIGHT[rank]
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
    """MIND-SSC (Heinrich and others, 2013): whether the same neighbours look alike in both.

    The slope is written out, one step at a time. Autodiff would keep some 40 images for it.
    """
    pairs, still = _neighbour_pairs(fixed.ndim - 2), (0,) * (fixed.ndim - 2)
    (patches, scale), theirs = _context(warped, pairs), _context(fixed, pairs)

    def compared(step: Shape, patch_at: Shape, scale_at: Shape) -> tuple[pb.Tensor, pb.Tensor]:
        """By how much two patches' likeness misses its target; and that times the likeness."""
        found, target = (
            (-_shifted(distances[step], patch_at) * _shifted(per_contrast, scale_at)).exp()
            for distances, per_contrast in ((patches, scale), theirs)
        )
        return found - target, (found - target) * found

    # Each distance is also a part of the contrast, by which all are divided.
    shared = total(compared(step, at, still)[1] * _shifted(patches[step], at) for step, at in pairs)
    shared, loss, slope = shared * _shifted(scale, still) * (1 / len(pairs)), [], []
    for step in patches:
        squares, pulls = [], []
        for back in (_back(at) for each, at in pairs if each == step):
            (miss, pull), share = compared(step, still, back), _shifted(weight, back)
            squares.append(miss.square() * share)
            pulls.append((_shifted(shared, back) - pull) * _shifted(scale, back) * share)
        loss.append(mean(total(squares)))
        flow = box(total(pulls), 3) * _gaps(warped, step)
        slope.append(_shifted(flow, _back(step)) - _shifted(flow, still))
    gain = CONTEXT_WEIGHT[len(still)] / len(pairs)
    curvature = box(_shifted(weight, still) * _shifted(scale, still), 3)
    curvature = curvature * (gain * len(pairs) * CONTEXT_CURVATURE)
    return Pull(total(loss) * gain, total(slope) * (4 * gain), curvature, tones.noise)


def _neighbour_pairs(rank: int) -> list[tuple[Shape, Shape]]:
    """Pairs of a pixel's neighbours, as the step between them and the first one's place.

    They are the 12 that touch in a volume, or all 6. Those with one step share their distances.
    """
    faces = sorted(tuple(x) for x in np.vstack([np.eye(rank), -np.eye(rank)]).astype(int).tolist())
    pairs = [(a, b) for a, b in itertools.combinations(faces, 2) if rank == 2 or a != _back(b)]
    return [(tuple(map(operator.sub, b, a)), a) for a, b in pairs]


def _context(
    image: pb.Tensor, pairs: list[tuple[Shape, Shape]]
) -> tuple[dict[Shape, pb.Tensor], pb.Tensor]:
    """For each step, how far each patch is from the one there; and one over the local contrast."""
    patches = {step: box(_gaps(image, step).square(), 3) for step in dict(pairs)}
    contrast = total(_shifted(patches[step], place) for step, place in pairs) * (1 / len(pairs))
    return patches, 1 / (contrast + mean(contrast) * 0.03 + VARIANCE_FLOOR)


def _gaps(image: pb.Tensor, step: Shape) -> pb.Tensor:
    return _shifted(image, step) - _shifted(image, (0,) * len(step))


def _shifted(x: pb.Tensor, step: Shape) -> pb.Tensor:
    """What lies a step on from each pixel. Compiled, all steps are views of one padded copy."""
    longest = 2 if len(step) == 2 else 1
    x = pb.pad(x, (longest, longest) * len(step), mode="replicate")
    for axis, along in enumerate(step, 2):
        x = x.narrow(axis, longest + along, x.shape[axis] - 2 * longest)
    return x


def _back(step: Shape) -> Shape:
    return tuple(-along for along in step)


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
