"""Moving pixels between channels and space."""

from pullback.autodiff import dispatch
from pullback.autodiff.fusing import fused
from pullback.errors import OptionError, ShapeError
from pullback.functional.arguments import Ints, read_int, read_per_axis
from pullback.functional.conversion import channels_last
from pullback.functional.resampling import pad
from pullback.functional.shaping import stack
from pullback.graph import Shape
from pullback.ops.movement import Copy, Permute, Reshape
from pullback.tensors.core import Tensor

__all__ = ["pixel_shuffle", "pixel_unshuffle", "unfold"]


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
    given = {"kernel_size": kernel_size, "dilation": dilation, "stride": stride, "padding": padding}
    *positive, (top, left) = (read_per_axis("unfold", *option, 2) for option in given.items())
    if min(map(min, positive)) < 1 or min(top, left) < 0:
        raise OptionError(f"unfold: padding must be at least 0, and the others 1; got {given}")
    x = pad(input, (left, left, top, top))
    rows, columns = map(_taps, x.shape[-2:], *positive)
    taps = [x[..., row, column] for row in rows for column in columns]
    return stack(taps, -3).flatten(-4, -3).flatten(-2)


def _taps(size: int, count: int, dilation: int, stride: int) -> list[slice]:
    """For each tap of a window on one axis, where it lies in all the windows."""
    span = (count - 1) * dilation + 1
    if span > size:
        raise ShapeError(f"unfold: a window of {span} pixels does not fit a padded axis of {size}")
    return [slice(first, first + size - span + 1, stride) for first in range(0, span, dilation)]
