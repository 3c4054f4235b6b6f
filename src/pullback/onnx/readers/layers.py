"""Convolutions, norms and sampling."""

from typing import Any

import pullback as pb
from pullback.autodiff import dispatch
from pullback.dtypes import widened
from pullback.functional.arguments import read_axis
from pullback.functional.autocast import lowered
from pullback.onnx.protos import UnsupportedError
from pullback.onnx.readers.registry import Ints, Statistic, reads
from pullback.onnx.readers.shaping import pad_axes
from pullback.onnx.readers.windows import Windows, halved
from pullback.ops.convolution import Conv, ConvTranspose
from pullback.ops.normalization import Norm
from pullback.tensors.core import Tensor


def _windows(x: Tensor, weight: Tensor, options: dict[str, Any]) -> Windows:
    options["kernel_shape"] = weight.shape[2:]
    return Windows.of(x.shape, **options)


def _layer(op: Conv | ConvTranspose, *inputs: Tensor | None) -> Tensor:
    return dispatch.apply(op, *lowered(*(x for x in inputs if x is not None)))


@reads("Conv")
def conv(
    x: Tensor, weight: Tensor, bias: Tensor | None = None, *, group: int, **options: Any
) -> Tensor:
    windows = _windows(x, weight, options)
    op = Conv(windows.strides, windows.pads, windows.dilations, group)
    return _layer(op, x, weight, bias)


@reads("ConvTranspose")
def conv_transpose(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    group: int,
    output_padding: Ints = None,
    output_shape: Ints = None,
    **options: Any,
) -> Tensor:
    windows = _windows(x, weight, options)
    sizes, strides, pads = windows.sizes, windows.strides, windows.pads
    extras = output_padding or [0] * len(sizes)
    if output_shape or options["auto_pad"].startswith("SAME"):
        wanted = output_shape or [
            size * stride for size, stride in zip(sizes, strides, strict=True)
        ]
        axes = zip(sizes, strides, windows.spans, extras, wanted[-len(sizes) :], strict=True)
        totals = [(n - 1) * stride + span + extra - out for n, stride, span, extra, out in axes]
        # An output longer than the kernel can reach grows at its end.
        cuts = halved([max(total, 0) for total in totals], options["auto_pad"])
        pads = tuple((a, b + min(total, 0)) for (a, b), total in zip(cuts, totals, strict=True))
    pads = tuple((a, b - extra) for (a, b), extra in zip(pads, extras, strict=True))
    op = ConvTranspose(strides, pads, windows.dilations, group)
    return _layer(op, x, weight, bias)


@reads("DeformConv")
def deform_conv(
    x: Tensor,
    weight: Tensor,
    offset: Tensor,
    bias: Tensor | None = None,
    mask: Tensor | None = None,
    *,
    group: int,
    offset_group: int,
    **options: Any,
) -> Tensor:
    """Both numbers of groups follow from the shapes."""
    if x.ndim != 4:
        raise UnsupportedError(f"only 2 spatial axes are supported; got shape {x.shape}")
    windows = _windows(x, weight, options)
    padded = pad_axes(x, windows.pads)
    return pb.deform_conv2d(
        padded, offset, weight, bias, windows.strides, 0, windows.dilations, mask
    )


@reads("GridSample")
def grid_sample(
    x: Tensor, grid: Tensor, *, mode: str, padding_mode: str, align_corners: int
) -> Tensor:
    image = x if x.is_floating_point() or mode == "nearest" else x.float()
    if image.is_floating_point() and grid.dtype is not image.dtype:
        grid = grid.to(widened(image.dtype))
    return pb.grid_sample(image, grid, mode, padding_mode, bool(align_corners)).to(x.dtype)


@reads("AffineGrid")
def affine_grid(theta: Tensor, size: list[int], *, align_corners: int) -> Tensor:
    return pb.affine_grid(theta, size, bool(align_corners))


def _normalised(
    x: Tensor, axes: range | list[int], epsilon: float, scale: Tensor, bias: Tensor
) -> list[Tensor]:
    """The result, with the mean, the variance and the inverse of the deviation."""
    return dispatch.apply_all(Norm(tuple(axes), epsilon), (x, _suited(scale, x), _suited(bias, x)))


def _suited(parameter: Tensor, x: Tensor) -> Tensor:
    """ONNX lets a norm's parameters have any float type."""
    wide = widened(x.dtype)
    return parameter if widened(parameter.dtype) is wide else parameter.to(wide)


def _per_channel(parameter: Tensor, x: Tensor) -> Tensor:
    return parameter.reshape(-1, *[1] * (x.ndim - 2))


@reads("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor,
    mean: Statistic,
    variance: Statistic,
    *,
    epsilon: float,
    momentum: float,
    training_mode: int = 0,
    spatial: int = 1,
    version: int,
    outputs: int,
) -> list[Tensor]:
    if not training_mode and not (version < 14 and outputs > 1):
        images = x if spatial and x.ndim > 1 else x.reshape(len(x), -1)
        mean, variance, scale, bias = (
            _suited(y.flatten(), x) for y in (mean, variance, scale, bias)
        )
        return [pb.batch_norm(images, mean, variance, scale, bias, eps=epsilon).reshape(x.shape)]
    if not spatial:
        raise UnsupportedError("training needs spatial=1")
    axes = [0, *range(2, x.ndim)]
    out, *batch, _ = _normalised(x, axes, epsilon, _per_channel(scale, x), _per_channel(bias, x))
    batch = [y.flatten().to(mean.dtype) for y in batch]
    pairs = zip((mean, variance), batch, strict=True)
    return [out, *(old * momentum + new * (1 - momentum) for old, new in pairs), *batch]


@reads("InstanceNormalization")
def instance_norm(x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float) -> Tensor:
    scale, bias = _per_channel(scale, x), _per_channel(bias, x)
    return _normalised(x, range(2, x.ndim), epsilon, scale, bias)[0]


@reads("GroupNormalization")
def group_norm(
    x: Tensor, scale: Tensor, bias: Tensor, *, num_groups: int, epsilon: float, stash_type: int = 1
) -> Tensor:
    """The scale and the bias are for each channel, or before opset 21 for each group."""
    groups = x.unflatten(1, (num_groups, -1))
    scale, bias = (y.reshape(num_groups, -1, *[1] * (x.ndim - 2)) for y in (scale, bias))
    return _normalised(groups, range(2, groups.ndim), epsilon, scale, bias)[0].reshape(x.shape)


@reads("LayerNormalization")
def layer_norm(
    x: Tensor,
    scale: Tensor,
    bias: Tensor | None = None,
    *,
    axis: int,
    epsilon: float,
    stash_type: int,
) -> list[Tensor]:
    axes = range(read_axis("LayerNormalization", axis, x.ndim), x.ndim)
    bias = scale.new_zeros(()) if bias is None else bias
    out, mean, _, inverse_std = _normalised(x, axes, epsilon, scale, bias)
    return [out, mean, inverse_std]


@reads("LpNormalization")
def lp_norm(x: Tensor, *, axis: int, p: int) -> Tensor:
    norm = x.norm(p, axis, True)
    return x / norm.masked_fill(norm == 0, 1.0)


@reads("LRN")
def local_response_norm(x: Tensor, *, size: int, alpha: float, beta: float, bias: float) -> Tensor:
    channels, wide = x.shape[1], x.to(widened(x.dtype))
    squares = pad_axes(wide.square(), [((size - 1) // 2, size // 2), *[(0, 0)] * (x.ndim - 2)])
    sums = sum((squares[:, i : i + channels] for i in range(1, size)), squares[:, :channels])
    return (wide * (bias + sums * (alpha / size)) ** -beta).to(x.dtype)
