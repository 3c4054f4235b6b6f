"""Sampling images, volumes and signals at the points of a grid."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar, get_args

from pullback.autodiff import dispatch
from pullback.autodiff.fusing import fused
from pullback.dtypes import Number, widened
from pullback.errors import DTypeError, ShapeError
from pullback.functional.arguments import read_choice, read_flag, read_ints
from pullback.functional.autocast import raised
from pullback.ops import sampling as ops
from pullback.ops.creation import Ramp
from pullback.tensors.core import Tensor

__all__ = ["GridSampleBackward", "affine_grid", "grid_sample", "grid_sample_backward", "warp"]

_MODES: dict[str, ops.Mode] = {"bilinear": "linear", "bicubic": "cubic"}
_MODES |= {mode: mode for mode in get_args(ops.Mode)}
PADDINGS = ("zeros", "border", "reflection", "circular")
_S = TypeVar("_S", bound=ops.Sampling)


class GridSampleBackward(NamedTuple):
    """The gradients of `grid_sample`'s input and grid."""

    dinput: Tensor
    dgrid: Tensor


def _build_op(where: str, kind: type[_S], *options: Any) -> _S:
    mode, padding_mode, align_corners, fill, normalized = options
    coordinates: ops.Coordinates = "displacement"
    if where != "warp":
        coordinates = "normalized" if read_flag(where, "normalized", normalized) else "pixels"
    return kind(
        _MODES[read_choice(where, "mode", mode, tuple(_MODES))],
        read_choice(where, "padding_mode", padding_mode, PADDINGS),
        read_flag(where, "align_corners", align_corners),
        dispatch.as_number(f"{where}: fill", fill) + 0,
        coordinates,
    )


_cached_op: Callable[..., Any] = functools.lru_cache(256, typed=True)(_build_op)


def read_op(where: str, kind: type[_S], *options: Any) -> _S:
    """The op for mode, padding_mode, align_corners, fill and normalized, as users give them."""
    try:
        op: _S = _cached_op(where, kind, *options)
    except TypeError:
        pass
    else:
        return op
    return _build_op(where, kind, *options)  # Perhaps an option has no hash; this says which.


def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
    *,
    fill: Number = 0.0,
    normalized: bool = True,
) -> Tensor:
    """`input` (N or 1, C, *spatial) at each point of `grid` (N, *points, rank), in 1 to 3 axes.

    A point has x first, and runs from -1 to 1 across the image, or counts pixels if not
    `normalized`. `mode` is "nearest", "bilinear" ("linear"), "bicubic" ("cubic") or "bspline",
    for which the input holds a cubic B-spline's coefficients. Integer inputs take only the first.
    `padding_mode` is "zeros", which reads `fill` outside the image, "border", "reflection" or
    "circular". A half-precision input may have a float32 grid.
    """
    op = read_op("grid_sample", ops.GridSample, mode, padding_mode, align_corners, fill, normalized)
    return dispatch.apply_all(op, (input, raised(grid)))[0]


def warp(
    input: Tensor,
    displacement: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    *,
    align_corners: bool | None = None,
    fill: Number = 0.0,
) -> Tensor:
    """out[p] = input[p + displacement[p]], for pixel displacements (N, rank, *spatial), x first.

    The options are `grid_sample`'s. `align_corners` only moves the mirrors of "reflection", from
    the image's edges to the centres of its outer pixels. Zero displacement changes no bit.
    """
    op = read_op("warp", ops.GridSample, mode, padding_mode, align_corners, fill, False)
    return dispatch.apply_all(op, (input, raised(displacement)))[0]


def grid_sample_backward(
    dout: Tensor,
    input: Tensor,
    grid: Tensor,
    *,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
    fill: Number = 0.0,
    normalized: bool = True,
) -> GridSampleBackward:
    """The gradients of sum(dout * grid_sample(input, grid)). They are differentiable too."""
    options = (mode, padding_mode, align_corners, fill, normalized)
    op = read_op("grid_sample_backward", ops.GridSampleBackward, *options)
    return GridSampleBackward(*dispatch.apply_all(op, (dout, input, grid)))


@fused
def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid for an output of `size` (N, C, *spatial), under maps `theta` (N, rank, rank + 1)."""
    dispatch.check_tensor("affine_grid", theta)
    theta = raised(theta)
    shape = read_ints("affine_grid", "size", size)
    aligned, rank = read_flag("affine_grid", "align_corners", align_corners), len(shape) - 2
    if not theta.dtype.is_floating_point:
        raise DTypeError(f"affine_grid: theta must be floats; got {theta.dtype}")
    if not 1 <= rank <= 3 or min(shape) < 0 or theta.shape != (shape[0], rank, rank + 1):
        raise ShapeError(
            "affine_grid: size must be (N, C, *spatial) with 1 to 3 spatial axes, and theta "
            f"(N, rank, rank + 1); got size {shape} and theta {theta.shape}"
        )
    dtype, device = widened(theta.dtype), theta._array.layout.device
    columns = theta.to(dtype).reshape(shape[0], *(1,) * rank, rank, rank + 1)
    grid = columns[..., rank]
    for axis, count in enumerate(shape[2:]):
        end = 0.0 if count <= 1 else 1.0 if aligned else 1 - 1 / count
        steps = dispatch.create(Ramp(count, -end, end, dtype), device)
        grid = grid + steps.reshape(count, *(1,) * (rank - axis)) * columns[..., rank - 1 - axis]
    return grid.to(theta.dtype)
