"""The coefficients of the cubic B-spline through an image."""

import math

import numpy as np
from numpy.typing import NDArray

from pullback.autodiff import dispatch
from pullback.dtypes import to_numpy, widened
from pullback.errors import DTypeError, ShapeError
from pullback.functional.arguments import read_choice, read_flag
from pullback.functional.autocast import autocast
from pullback.functional.convolution import conv2d
from pullback.functional.creation import tensor
from pullback.functional.sampling import PADDINGS
from pullback.tensors.core import Tensor

__all__ = ["spline_filter"]

_POLE = math.sqrt(3) - 2
"""The inverse of the spline's weights at whole pixels is √3 times this to the distance."""


def spline_filter(
    x: Tensor, padding_mode: str = "reflection", align_corners: bool = True
) -> Tensor:
    """What `grid_sample` and `warp` take in mode "bspline", to pass through the pixels of `x`.

    `x` is (N, C, *spatial). Sample with the same `padding_mode` and `align_corners`. The defaults
    are SciPy's mode "mirror". Its "reflect" is not `align_corners`, and "grid-wrap" is "circular".
    """
    dispatch.check_tensor("spline_filter", x)
    padding = read_choice("spline_filter", "padding_mode", padding_mode, PADDINGS)
    aligned = read_flag("spline_filter", "align_corners", align_corners)
    if not x.dtype.is_floating_point:
        raise DTypeError(f"spline_filter: x must be floats; got {x.dtype}")
    if not 3 <= x.ndim <= 5 or 0 in x.shape[2:]:
        raise ShapeError(
            "spline_filter: x must be (N, C, *spatial) with 1 to 3 spatial axes, none empty; "
            f"got {x.shape}"
        )
    values = x.to(widened(x.dtype))
    with autocast(x._array.layout.device.target.backend, enabled=False):
        for axis in range(2, x.ndim):
            values = _along(values, axis, padding, aligned)
    return values.to(x.dtype)


def _along(x: Tensor, axis: int, padding: str, aligned: bool) -> Tensor:
    """The recursive filter's response dies so quickly that a convolution is as exact."""
    reach = math.ceil(math.log(np.finfo(to_numpy(x.dtype)).eps / 8, -_POLE))
    before, size, after = math.prod(x.shape[:axis]), x.shape[axis], math.prod(x.shape[axis + 1 :])
    pixels, signs = _continued(np.arange(-reach, size + reach), size, padding, aligned)
    lines = x.reshape(before, 1, size, after).index_select(2, tensor(pixels, device=x.device))
    if padding == "zeros":
        lines = lines * tensor(signs[:, None], dtype=x.dtype, device=x.device)
    response = math.sqrt(3) * _POLE ** abs(np.arange(-reach, reach + 1))
    weight = tensor(response.reshape(1, 1, -1, 1), dtype=x.dtype, device=x.device)
    if after == 1:  # Kernels want their long axis last.
        lines, weight = lines.reshape(1, 1, before, size + 2 * reach), weight.mT
    return conv2d(lines, weight, precision="highest").reshape(x.shape)


def _continued(
    places: NDArray[np.int64], size: int, padding: str, aligned: bool
) -> tuple[NDArray[np.int64], NDArray[np.int64]]:
    """A pixel and a sign for each place, with the symmetry that the coefficients must have.

    Beside each end, "border" repeats a coefficient, as a mirror at the edge does; and "zeros" has
    a zero, as a mirror that negates does.
    """
    if padding == "circular":
        return places % size, np.ones_like(places)
    between = 2 if padding == "zeros" else -2 if padding == "reflection" and aligned else 0
    period = max(2 * size + between, 1)
    folded = places % period
    pixels = np.where(folded < size, folded, 2 * size - 1 + between // 2 - folded)
    signs = np.where(folded < size, 1, -1) * ((pixels >= 0) & (pixels < size))
    return pixels.clip(0, size - 1), signs
