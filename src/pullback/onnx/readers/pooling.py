"""Pools. What pullback's own cannot express, such as uneven padding, is padded beforehand."""

import math
from typing import Any

import pullback as pb
from pullback.autodiff import dispatch
from pullback.dtypes import widened
from pullback.graph import Shape
from pullback.onnx.readers.indexing import overwritten
from pullback.onnx.readers.reduction import extremes
from pullback.onnx.readers.registry import Ints, reads
from pullback.onnx.readers.shaping import pad_axes
from pullback.onnx.readers.windows import Pairs, Windows
from pullback.ops.convolution import Conv
from pullback.ops.pooling import AvgPool, MaxPool, narrowest_indices
from pullback.tensors.core import Tensor


def _own_padding(windows: Windows) -> Shape | None:
    """The padding as pullback's pools take it, if they can."""
    pairs = zip(windows.pads, windows.kernel, strict=True)
    is_plain = all(before == after and 0 <= 2 * before <= taps for (before, after), taps in pairs)
    return tuple(before for before, _ in windows.pads) if is_plain else None


def _joined(first: Pairs, second: Pairs) -> Pairs:
    return tuple((a + c, b + d) for (a, b), (c, d) in zip(first, second, strict=True))


def _window_sums(padded: Tensor, windows: Windows) -> Tensor:
    rank = len(windows.kernel)
    if set(windows.dilations) == {1}:
        op = AvgPool(windows.kernel, windows.strides, (0,) * rank, False, True, 1)
        return dispatch.apply(op, padded)
    channels = padded.shape[1]
    box = Conv(windows.strides, ((0, 0),) * rank, windows.dilations, channels, "highest")
    return dispatch.apply(box, padded, padded.new_ones(channels, 1, *windows.kernel))


@reads("AveragePool")
def average_pool(
    x: Tensor, *, count_include_pad: int, ceil_mode: int = 0, **options: Any
) -> Tensor:
    windows = Windows.of(x.shape, **options)
    if (padding := _own_padding(windows)) is not None and set(windows.dilations) == {1}:
        flags = bool(ceil_mode), bool(count_include_pad)
        return dispatch.apply(AvgPool(windows.kernel, windows.strides, padding, *flags, None), x)
    wide, overhang = x.to(widened(x.dtype)), windows.overhang(ceil_mode)
    pads = _joined(windows.pads, overhang)
    sums = _window_sums(pad_axes(wide, pads), windows)
    # The specification leaves open whether the overhang is padding. PyTorch does not count it.
    # For dilated windows, which PyTorch lacks, the node tests of onnx 1.24 do.
    if count_include_pad and set(windows.dilations) != {1}:
        return (sums / math.prod(windows.kernel)).to(x.dtype)
    counted = pad_axes(wide.new_ones(1, 1, *windows.sizes), windows.pads, value=count_include_pad)
    return (sums / _window_sums(pad_axes(counted, overhang), windows)).to(x.dtype)


@reads("LpPool")
def lp_pool(x: Tensor, *, p: int, ceil_mode: int = 0, **options: Any) -> Tensor:
    windows = Windows.of(x.shape, **options)
    powers = x.to(widened(x.dtype)).abs() ** p
    sums = _window_sums(
        pad_axes(powers, _joined(windows.pads, windows.overhang(ceil_mode))), windows
    )
    is_zero = sums == 0  # There the root has no slope.
    return (sums.masked_fill(is_zero, 1.0) ** (1 / p)).masked_fill(is_zero, 0.0).to(x.dtype)


@reads("MaxPool")
def max_pool(
    x: Tensor, *, outputs: int, ceil_mode: int = 0, storage_order: int = 0, **options: Any
) -> list[Tensor]:
    windows, image = Windows.of(x.shape, **options), x
    starts = (0,) * len(windows.kernel)
    if (padding := _own_padding(windows)) is None:
        image = pad_axes(
            x, _joined(windows.pads, windows.overhang(ceil_mode)), value=extremes(x)[0]
        )
        padding, starts, ceil_mode = starts, tuple(before for before, _ in windows.pads), 0
    index_dtype = narrowest_indices(image.shape[2:]) if image.requires_grad else None
    window = windows.kernel, windows.strides, padding, bool(ceil_mode), windows.dilations
    results = dispatch.apply_all(
        MaxPool(*window, pb.int64 if outputs > 1 else index_dtype), (image,)
    )
    if outputs == 1:
        return results[:1]
    return [
        results[0],
        _whole_positions(results[1], image.shape[2:], starts, x.shape, storage_order),
    ]


def _whole_positions(
    indices: Tensor, padded: Shape, starts: Shape, shape: Shape, is_column_major: int
) -> Tensor:
    """From positions within each padded image to those in the whole input."""
    sizes = shape[2:]
    images = pb.arange(shape[0] * shape[1], device=indices.device)
    positions = images.reshape(*shape[:2], *[1] * len(sizes)) * math.prod(sizes)
    for axis, (start, size) in enumerate(zip(starts, sizes, strict=True)):
        at = (indices // math.prod(padded[axis + 1 :]) % padded[axis] - start).clamp(0, size - 1)
        positions = positions + at * math.prod(
            sizes[:axis] if is_column_major else sizes[axis + 1 :]
        )
    return positions


@reads("MaxUnpool")
def max_unpool(x: Tensor, indices: Tensor, output_shape: Ints = None, **options: Any) -> Tensor:
    windows = Windows.of(x.shape, **options)
    axes = zip(windows.sizes, windows.strides, windows.kernel, windows.pads, strict=True)
    shape = output_shape or [*x.shape[:2], *((n - 1) * s + k - sum(p) for n, s, k, p in axes)]
    return overwritten(x.new_zeros(math.prod(shape)), indices.flatten(), x.flatten()).reshape(shape)


def _spatial_axes(x: Tensor) -> tuple[Tensor, Shape]:
    return (x, tuple(range(2, x.ndim))) if x.ndim > 2 else (x[..., None], (x.ndim,))


@reads("GlobalAveragePool")
def global_average_pool(x: Tensor) -> Tensor:
    return pb.mean(*_spatial_axes(x)).reshape(*x.shape[:2], *[1] * (x.ndim - 2))


@reads("GlobalMaxPool")
def global_max_pool(x: Tensor) -> Tensor:
    return pb.amax(*_spatial_axes(x)).reshape(*x.shape[:2], *[1] * (x.ndim - 2))


@reads("GlobalLpPool")
def global_lp_pool(x: Tensor, *, p: int) -> Tensor:
    images, axes = _spatial_axes(x)
    return images.norm(p, axes).reshape(*x.shape[:2], *[1] * (x.ndim - 2))
