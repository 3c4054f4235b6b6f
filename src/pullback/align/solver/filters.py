"""Small fixed convolutions of (N, C, *spatial) tensors, in two or three dimensions."""

from collections.abc import Sequence
from typing import Any

import numpy as np

import pullback as pb
from pullback.align.geometry import Array, Shape


def convolve(x: pb.Tensor, weights: pb.Tensor, **options: Any) -> pb.Tensor:
    return (pb.conv2d if x.ndim == 4 else pb.conv3d)(x, weights, **options)


class SeparableFilter:
    """Filters each axis in turn with its own taps, and multiplies each channel by its gain."""

    def __init__(
        self, taps: Sequence[Array], gains: Sequence[float], device: str, *, padded: bool
    ) -> None:
        self.passes: list[tuple[pb.Tensor, Shape]] = []
        for axis, row in reversed(list(enumerate(taps))):
            shape = [len(row) if other == axis else 1 for other in range(len(taps))]
            weights = np.outer(gains if axis == 0 else np.ones(len(gains)), row / row.sum())
            padding = tuple(size // 2 if padded else 0 for size in shape)
            self.passes.append(
                (
                    pb.tensor(weights.reshape(-1, 1, *shape), dtype=pb.float32, device=device),
                    padding,
                )
            )

    def __call__(self, x: pb.Tensor) -> pb.Tensor:
        for weights, padding in self.passes:
            x = convolve(x, weights, padding=padding, groups=x.shape[1])
        return x


def gaussian_filter(
    sigmas: Sequence[float], device: str, gains: Sequence[float] = (1.0,)
) -> SeparableFilter:
    """It keeps the size, and reads zeros outside."""
    radii = [max(round(3 * sigma), 1) for sigma in sigmas]
    taps = [
        np.exp(-0.5 * (np.arange(-radius, radius + 1) / sigma) ** 2)
        for radius, sigma in zip(radii, sigmas, strict=True)
    ]
    return SeparableFilter(taps, gains, device, padded=True)


def box_filter(side: int, shape: Shape, device: str) -> SeparableFilter:
    """The mean of each whole window."""
    taps = [np.ones(min(side, size)) for size in shape]
    return SeparableFilter(taps, (1.0,), device, padded=False)


class Slopes:
    """How each component of a field changes along x, y and z, in the world's units.

    A field (1, rank, *spatial) is in pixels. Its slopes are (1, rank², *spatial - 1).
    """

    def __init__(self, spacing: Array, device: str) -> None:
        rank = len(spacing)
        stencils = np.zeros((rank, rank, *(2,) * rank))
        for component, along in np.ndindex(rank, rank):
            ratio = spacing[-1 - component] / spacing[-1 - along]
            stencils[component, along].flat[[0, 2**along]] = -ratio, ratio
        self.stencils = pb.tensor(
            stencils.reshape(-1, 1, *(2,) * rank), dtype=pb.float32, device=device
        )

    def __call__(self, field: pb.Tensor) -> pb.Tensor:
        return convolve(field, self.stencils, groups=field.shape[1])
