"""How alike two images are, from their moments in a window around each pixel.

Both are a few separable filters with arithmetic around them, which fuse into one stencil.
Half types are computed in float32, and under autocast the result stays float32.
"""

import functools
from collections.abc import Callable

import numpy as np

from pullback.autodiff import dispatch
from pullback.autodiff.fusing import fused
from pullback.dtypes import DType, to_numpy, widened
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional.arguments import read_choice, read_float, read_int
from pullback.functional.autocast import autocast, raised
from pullback.functional.convolution import conv1d, conv2d, conv3d
from pullback.functional.creation import tensor
from pullback.functional.losses import reduced
from pullback.functional.pooling import avg_pool1d, avg_pool2d, avg_pool3d
from pullback.tensors.core import Tensor

__all__ = ["local_correlation", "ssim"]

_CONVOLUTIONS = {1: conv1d, 2: conv2d, 3: conv3d}
_AVERAGES = {1: avg_pool1d, 2: avg_pool2d, 3: avg_pool3d}
_SSIM_TAPS, _SSIM_SIGMA = 11, 1.5
_NOISE_ULPS = 16
"""A variance is a difference of means, so below this many ulps of them it is only rounding."""


def _read_pair(name: str, x: Tensor, y: Tensor) -> tuple[Tensor, Tensor, DType]:
    """The images in the dtype of their arithmetic, and the dtype of the result."""
    dispatch.check_tensor(name, x, y)
    if x.shape != y.shape or not 3 <= x.ndim <= 5 or 0 in x.shape[1:]:
        raise ShapeError(
            f"{name}: x and y must have one shape, (N, C, *spatial), with channels and 1 to 3 "
            f"spatial axes, none empty; got {x.shape} and {y.shape}"
        )
    x, y = raised(x), raised(y)
    if x.dtype is not y.dtype or not x.dtype.is_floating_point:
        raise DTypeError(f"{name}: x and y must have one float dtype; got {x.dtype} and {y.dtype}")
    return x.to(widened(x.dtype)), y.to(widened(x.dtype)), x.dtype


def _moments(
    x: Tensor, y: Tensor, width: int, average: Callable[[Tensor, list[int]], Tensor]
) -> list[Tensor]:
    """The means of x, y, x², y² and xy. `average` takes a window that lies along one axis."""
    axes = range(x.ndim - 2)
    windows = [[width if at == axis else 1 for at in axes] for axis in axes]
    return [functools.reduce(average, windows, each) for each in (x, y, x * x, y * y, x * y)]


@fused
def ssim(
    x: Tensor,
    y: Tensor,
    *,
    data_range: float = 1.0,
    padding: str = "valid",
    reduction: str = "mean",
) -> Tensor:
    """The structural similarity of images (N, C, *spatial), which is 1 where they are equal.

    The window is a Gaussian of 11 taps and a sigma of 1.5. `data_range` is the span of the values.
    With `padding="same"` the images are 0 outside, and else the map is 10 shorter on each axis.
    `reduction` is "mean", "sum", or "none" for that map.
    """
    x, y, dtype = _read_pair("ssim", x, y)
    is_padded = read_choice("ssim", "padding", padding, ("valid", "same")) == "same"
    if not 0 < (span := read_float("ssim", "data_range", data_range)) < np.inf:
        raise OptionError(f"ssim: data_range must be positive and finite; got {data_range}")
    if not is_padded and min(x.shape[2:]) < _SSIM_TAPS:
        raise ShapeError(
            f"ssim: with padding='valid', x and y need {_SSIM_TAPS} pixels on each spatial axis; "
            f"got {x.shape}"
        )
    bell = np.exp(-0.5 * ((np.arange(_SSIM_TAPS) - _SSIM_TAPS // 2) / _SSIM_SIGMA) ** 2)
    channels, convolve = x.shape[1], _CONVOLUTIONS[x.ndim - 2]
    taps = tensor(np.tile(bell / bell.sum(), (channels, 1)), dtype=x.dtype, device=x.device)

    def blur(image: Tensor, window: list[int]) -> Tensor:
        weight, pads = taps.reshape(channels, 1, *window), [n // 2 * is_padded for n in window]
        return convolve(image, weight, padding=pads, groups=channels, precision="highest")

    with autocast(x.device, enabled=False):
        mean_x, mean_y, square_x, square_y, product = _moments(x, y, _SSIM_TAPS, blur)
    dim, flat = (0.01 * span) ** 2, (0.03 * span) ** 2
    means, squares = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    above = (2 * means + dim) * (2 * (product - means) + flat)
    below = (squares + dim) * (square_x + square_y - squares + flat)
    return reduced("ssim", above / below, reduction, dtype)


@fused
def local_correlation(x: Tensor, y: Tensor, window: int = 9, *, reduction: str = "mean") -> Tensor:
    """The squared correlation of images (N, C, *spatial), in a box around each pixel.

    It is near 1 where one image is a linear function of the other, and 0 where either is flat.
    The images are 0 outside, and 1e-5 is added to the product of the sums of squares, as in
    VoxelMorph. `window` is odd, and `reduction` is "mean", "sum", or "none" for the map.
    """
    name = "local_correlation"
    x, y, dtype = _read_pair(name, x, y)
    if (window := read_int(name, "window", window)) < 1 or window % 2 == 0:
        raise OptionError(f"{name}: window must be positive and odd; got {window}")
    rank, noise = x.ndim - 2, _NOISE_ULPS * float(np.finfo(to_numpy(x.dtype)).eps)

    def box(image: Tensor, sizes: list[int]) -> Tensor:
        return _AVERAGES[rank](image, sizes, 1, [size // 2 for size in sizes])

    mean_x, mean_y, square_x, square_y, product = _moments(x, y, window, box)
    variance_x, variance_y = (
        (square - mean * mean).maximum(noise * square)
        for mean, square in ((mean_x, square_x), (mean_y, square_y))
    )
    covariance = product - mean_x * mean_y
    squared = covariance * covariance / (variance_x * variance_y + 1e-5 / window ** (2 * rank))
    return reduced(name, squared, reduction, dtype)
