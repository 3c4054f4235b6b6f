"""Moving pixels between channels and space."""

import functools
import operator
from math import prod

from pullback.autodiff import dispatch
from pullback.autodiff.fusing import fused
from pullback.dtypes import widened
from pullback.errors import OptionError, ShapeError
from pullback.functional.arguments import Ints, read_int, read_per_axis
from pullback.functional.conversion import channels_last
from pullback.functional.resampling import pad
from pullback.functional.shaping import stack
from pullback.graph import Shape
from pullback.ops.movement import Copy, Permute, Reshape, Unslice, resized
from pullback.rounding import ceil_div
from pullback.tensors.core import Tensor

__all__ = ["fold", "pixel_shuffle", "pixel_unshuffle", "unfold"]


def _read_factor(where: str, name: str, input: Tensor, factor: int) -> int:
    dispatch.check_tensor(where, input)
    if input.ndim < 3:
        raise ShapeError(f"{where}: needs shape (..., C, H, W); got {input.shape}")
    if (number := read_int(where, name, factor)) < 1:
        raise OptionError(f"{where}: {name} must be positive; got {factor}")
    return number


def _regroup(input: Tensor, split: Shape, axes: Shape, merged: Shape, channel_axes: int) -> Tensor:
    """Splits the last three axes, permutes the parts and merges them, in the input's layout."""
    batch = input.shape[:-3]
    order = (*range(len(batch)), *(len(batch) + axis for axis in axes))
    parts = dispatch.apply(Permute(order), dispatch.apply(Reshape(batch + split), input))
    if len(batch) == 1 and input.is_contiguous(channels_last) and not input.is_contiguous():
        first_spatial = 1 + channel_axes
        layout = (0, *range(first_spatial, parts.ndim), *range(1, first_spatial))
        parts = dispatch.apply(Copy(layout), parts)
    return dispatch.apply(Reshape(batch + merged), parts)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """(..., C·r², H, W) to (..., C, H·r, W·r): each r² channels become a square of pixels."""
    r = _read_factor("pixel_shuffle", "upscale_factor", input, upscale_factor)
    channels, height, width = input.shape[-3:]
    if channels % (r * r):
        raise ShapeError(f"pixel_shuffle: channels must be a multiple of {r}²; got {input.shape}")
    channels //= r * r
    merged = (channels, height * r, width * r)
    return _regroup(input, (channels, r, r, height, width), (0, 3, 1, 4, 2), merged, 1)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """(..., C, H·r, W·r) to (..., C·r², H, W): the inverse of `pixel_shuffle`."""
    r = _read_factor("pixel_unshuffle", "downscale_factor", input, downscale_factor)
    channels, height, width = input.shape[-3:]
    if height % r or width % r:
        raise ShapeError(
            f"pixel_unshuffle: height and width must be multiples of {r}; got {input.shape}"
        )
    height, width = height // r, width // r
    merged = (channels * r * r, height, width)
    return _regroup(input, (channels, height, r, width, r), (0, 2, 4, 1, 3), merged, 3)


@fused
def unfold(
    input: Tensor, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
) -> Tensor:
    """(N, C, H, W) to (N, C·kh·kw, windows): each window of a convolution as a column."""
    dispatch.check_tensor("unfold", input)
    if input.ndim not in (3, 4):
        raise ShapeError(f"unfold: needs shape (N, C, H, W) or (C, H, W); got {input.shape}")
    *positive, (top, left) = _read_windows("unfold", kernel_size, dilation, stride, padding)
    x = pad(input, (left, left, top, top))
    rows, columns = map(_taps, x.shape[-2:], *positive)
    taps = [x[..., row, column] for row in rows for column in columns]
    return stack(taps, -3).flatten(-4, -3).flatten(-2)


@fused
def fold(
    input: Tensor,
    output_size: Ints,
    kernel_size: Ints,
    dilation: Ints = 1,
    padding: Ints = 0,
    stride: Ints = 1,
) -> Tensor:
    """(N, C·kh·kw, windows) to (N, C, H, W): adds each column where `unfold` takes it from."""
    dispatch.check_tensor("fold", input)
    size = read_per_axis("fold", "output_size", output_size, 2)
    kernel, dilations, strides, paddings = _read_windows(
        "fold", kernel_size, dilation, stride, padding
    )
    padded = [n + 2 * amount for n, amount in zip(size, paddings, strict=True)]
    axes = list(zip(padded, kernel, dilations, strides, strict=True))
    counts = [len(range(axis[0])[_taps(*axis)[0]]) for axis in axes]
    if (
        input.ndim not in (2, 3)
        or input.shape[-2] % prod(kernel)
        or input.shape[-1] != prod(counts)
    ):
        raise ShapeError(
            f"fold: these options need shape (N, C·{prod(kernel)}, {prod(counts)}), with or "
            f"without the N; got {input.shape}"
        )
    planes = (*input.shape[:-2], input.shape[-2] // prod(kernel))
    x = input.to(widened(input.dtype)).reshape((*planes, *kernel, *counts))
    x = _overlapped(x.transpose(-3, -2), len(planes), *axes[0])
    x = _overlapped(x, len(planes) + 1, *axes[1])
    (top, left), (height, width) = paddings, size
    return x[..., top : top + height, left : left + width].to(input.dtype).contiguous()


def _overlapped(x: Tensor, axis: int, size: int, taps: int, dilation: int, stride: int) -> Tensor:
    """Turns the taps on `axis` and the windows after it into `size` pixels, as a sum of shifts."""

    def placed(part: Tensor, start: int, step: int, length: int) -> Tensor:
        starts, steps = (resized((n,) * part.ndim, axis, own) for n, own in ((0, start), (1, step)))
        return dispatch.apply(Unslice(starts, steps, resized(part.shape, axis, length)), part)

    if dilation > 1 or stride > taps:
        step = stride if x.shape[axis + 1] > 1 else 1
        terms = [placed(tap, at * dilation, step, size) for at, tap in enumerate(x.unbind(axis))]
        return functools.reduce(operator.add, terms)
    # Each `stride` taps fill the pixels from one window to the next, so they are shifted together.
    groups = ceil_div(taps, stride)
    parts = (placed(x, 0, 1, groups * stride) if taps % stride else x).split(stride, axis)
    length = ceil_div(size, stride)
    terms = [placed(y.transpose(axis, axis + 1), at, 1, length) for at, y in enumerate(parts)]
    return functools.reduce(operator.add, terms).flatten(axis, axis + 1).narrow(axis, 0, size)


def _read_windows(where: str, *options: Ints) -> list[Shape]:
    given = dict(zip(("kernel_size", "dilation", "stride", "padding"), options, strict=True))
    *positive, padding = (read_per_axis(where, *option, 2) for option in given.items())
    if min(map(min, positive)) < 1 or min(padding) < 0:
        raise OptionError(f"{where}: padding must be at least 0, and the others 1; got {given}")
    return [*positive, padding]


def _taps(size: int, count: int, dilation: int, stride: int) -> list[slice]:
    """For each tap of a window on one axis, where it lies in all the windows."""
    span = (count - 1) * dilation + 1
    if span > size:
        raise ShapeError(f"unfold: a window of {span} pixels does not fit a padded axis of {size}")
    return [slice(first, first + size - span + 1, stride) for first in range(0, span, dilation)]
