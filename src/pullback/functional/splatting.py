"""Forward warping: each pixel is carried along its displacement."""

from __future__ import annotations

import math

from pullback.autodiff import dispatch
from pullback.dtypes import widened
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional import logic, reduction, unary
from pullback.functional.arguments import read_choice
from pullback.functional.autocast import raised
from pullback.ops.sampling import GridSampleBackward
from pullback.tensors.core import Tensor

__all__ = ["splat"]

_TRANSPOSED_WARP = GridSampleBackward(coordinates="displacement", grid_grad=False)


def splat(
    x: Tensor, displacement: Tensor, weights: Tensor | None = None, *, mode: str = "sum"
) -> Tensor:
    """Adds each x[p] to the pixels around p + displacement[p]: the transpose of a linear `warp`.

    `x` is (N, C, *spatial), and `weights`, which scale its pixels, are (N, 1, *spatial). "average"
    divides each sum by that of its weights, and "softmax" does so with their exponentials. A pixel
    that nothing reaches is 0. A displacement that is not finite adds nothing.
    """
    read_choice("splat", "mode", mode, ("sum", "average", "softmax"))
    displacement = raised(displacement)
    _check(x, displacement, weights)
    if weights is None and mode == "sum":
        return _scattered(x, displacement)
    if weights is None and mode == "softmax":
        raise OptionError("splat: mode 'softmax' needs weights")
    wide = widened(x.dtype)
    values, displacement = x.to(wide), displacement.to(wide)
    if weights is None:
        weights = _filled(values, 1, (x.shape[0], 1, *x.shape[2:]))
    else:
        weights = _exponentials(weights.to(wide)) if mode == "softmax" else weights.to(wide)
        values = values * weights
    sums = _scattered(values, displacement)
    if mode != "sum":
        totals = _scattered(weights, displacement)
        sums = sums / logic.where(totals == 0, 1.0, totals)
    return sums.to(x.dtype)


def _scattered(x: Tensor, displacement: Tensor) -> Tensor:
    return dispatch.apply_all(_TRANSPOSED_WARP, (x, _filled(x, 0, x.shape), displacement))[0]


def _filled(like: Tensor, value: int, shape: tuple[int, ...]) -> Tensor:
    return dispatch.scalar(value, like.dtype, like._array.layout.device).expand(shape)


def _exponentials(weights: Tensor) -> Tensor:
    """Relative to each image's largest finite weight, so that none overflows."""
    finite = logic.where(logic.isfinite(weights), weights.detach(), -math.inf)
    peak = reduction.amax(finite, tuple(range(2, weights.ndim)), keepdim=True)
    return unary.exp(weights - logic.where(logic.isfinite(peak), peak, 0.0))


def _check(x: Tensor, displacement: Tensor, weights: Tensor | None) -> None:
    dispatch.check_tensor("splat", x)
    if not x.dtype.is_floating_point:
        raise DTypeError(f"splat: x must be floats; got {x.dtype}")
    if not 3 <= x.ndim <= 5 or 0 in x.shape[2:]:
        raise ShapeError(
            f"splat: x must be (N, C, *spatial) with 1 to 3 spatial axes, none empty; got {x.shape}"
        )
    for name, given, count in (("displacement", displacement, x.ndim - 2), ("weights", weights, 1)):
        if given is None and name == "weights":
            continue
        dispatch.check_tensor("splat", given)
        assert given is not None
        if given.shape != (expected := (x.shape[0], count, *x.shape[2:])):
            raise ShapeError(f"splat: {name} must be {expected} for x {x.shape}; got {given.shape}")
        if given.dtype not in (x.dtype, widened(x.dtype)):
            raise DTypeError(
                f"splat: {name} must have x's dtype, or float32 beside a half type; "
                f"got {x.dtype} and {given.dtype}"
            )
