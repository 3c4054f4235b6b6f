"""The functions on PyTorch's tensors. Each takes the arguments of its namesake in `pullback`."""

from collections.abc import Callable, Sequence
from typing import Any

import msgspec
import torch
from torch import Tensor

import pullback.torch.flops
import pullback.torch.registration  # noqa: F401
from pullback.dtypes import Number, widened
from pullback.functional import convolution, deformable, regions, resampling, sampling
from pullback.functional.arguments import Ints, named
from pullback.graph import Op
from pullback.ops.convolution import Precision
from pullback.ops.sampling import GridSample
from pullback.torch import autocast
from pullback.torch.autograd import call
from pullback.torch.shapes import DTYPES, TORCH_DTYPES, check_tensors, type_of
from pullback.torch.tracing import opaque


def _fixed(option: Any) -> Any:
    """An operator's floats cannot be symbolic, so a compiled graph is for one value of each."""
    if isinstance(option, list | tuple):
        return [*map(_fixed, option)]
    if isinstance(option, Tensor):
        return option.tolist()
    return float(option) if isinstance(option, torch.SymFloat) else option


@opaque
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
    """`pullback.grid_sample`: `input` (N or 1, C, *spatial) at each point of `grid`."""
    options = (mode, padding_mode, align_corners, fill, normalized)
    return call(_read_sampling, autocast.sampling(input, grid), "grid_sample", *options)


@opaque
def warp(
    input: Tensor,
    displacement: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    *,
    align_corners: bool | None = None,
    fill: Number = 0.0,
) -> Tensor:
    """`pullback.warp`: out[p] = input[p + displacement[p]], in pixels, x first."""
    options = (mode, padding_mode, align_corners, fill, False)
    return call(_read_sampling, autocast.sampling(input, displacement), "warp", *options)


def _read_sampling(inputs: Sequence[Tensor], where: str, *options: Any) -> Op:
    check_tensors(where, *inputs)
    return sampling.read_op(where, GridSample, *map(_fixed, options))


@opaque
def interpolate(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """`pullback.interpolate`: resamples the spatial axes, to `size` or by `scale_factor`."""
    options = (size, scale_factor, mode, align_corners, recompute_scale_factor, antialias)
    return call(read_interpolate, (autocast.interpolation(input, mode),), *options)


def read_interpolate(inputs: Sequence[Tensor], *options: Any) -> Op:
    check_tensors("interpolate", *inputs)
    return resampling.read_interpolate(tuple(inputs[0].shape), *map(_fixed, options))


@opaque
def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: Number | None = None
) -> Tensor:
    """`pullback.pad`: pads any number of the last axes, in any mode."""
    return call(read_pad, (autocast.padding(input, mode),), pad, mode, value)


def read_pad(inputs: Sequence[Tensor], *options: Any) -> Op:
    return resampling.read_pad(type_of("pad", inputs[0]).dtype, *map(_fixed, options))


def convolve(
    where: str, rank: int, inputs: Sequence[Tensor], precision: str, *options: Any
) -> Tensor:
    """It uses TF32 only where PyTorch's own convolution may."""
    if precision == "default" and torch.backends.cudnn.conv.fp32_precision != "tf32":
        precision = "highest"
    if inputs[0].ndim != rank + 1:
        return call(_read_layer, inputs, where, rank, *options, precision)
    return convolve(where, rank, (inputs[0][None], *inputs[1:]), precision, *options)[0]


def _read_layer(inputs: Sequence[Tensor], where: str, rank: int, *options: Any) -> Op:
    read = convolution.read_conv_transpose if "transpose" in where else convolution.read_conv
    x, weight = (tuple(each.shape) for each in inputs[:2])
    return convolution.read_layer(read, where, rank, x, weight, *options)


def _layer(where: str, rank: int, x: Tensor, weight: Tensor, bias: Any, *options: Any) -> Tensor:
    inputs = (x, weight) if bias is None else (x, weight, bias)
    check_tensors(where, *inputs)
    return convolve(where, rank, autocast.convolution(inputs), *options)


def _convolution(rank: int) -> Callable[..., Tensor]:
    name = f"conv{rank}d"

    @named(name)
    def conv(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        *,
        precision: Precision = "default",
    ) -> Tensor:
        """Cross-correlates `input` with `weight`. `precision="highest"` forbids TF32."""
        return _layer(name, rank, input, weight, bias, precision, stride, padding, dilation, groups)

    return opaque(conv)


def _transposed_convolution(rank: int) -> Callable[..., Tensor]:
    name = f"conv_transpose{rank}d"

    @named(name)
    def conv_transpose(
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
        *,
        precision: Precision = "default",
    ) -> Tensor:
        """The transpose of a convolution. `precision="highest"` forbids TF32."""
        options = (stride, padding, output_padding, dilation, groups)
        return _layer(name, rank, input, weight, bias, precision, *options)

    return opaque(conv_transpose)


conv1d, conv2d, conv3d = map(_convolution, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_transposed_convolution, (1, 2, 3))


@opaque
def roi_align(
    input: Tensor,
    boxes: Tensor | Sequence[Tensor],
    output_size: Ints,
    spatial_scale: float = 1.0,
    sampling_ratio: int = -1,
    aligned: bool = False,
) -> Tensor:
    """`pullback.roi_align`: `boxes` is (K, 5), or a list of (L, 4) for each image."""
    listed = boxes if isinstance(boxes, Sequence) else [boxes]
    check_tensors("roi_align", input, *listed)
    listed = [autocast.positions(x, input) for x in listed]
    inputs = input, _join(input, listed) if isinstance(boxes, Sequence) else listed[0]
    return call(read_roi_align, inputs, output_size, spatial_scale, sampling_ratio, aligned)


def read_roi_align(_: Sequence[Tensor], *options: Any) -> Op:
    op = regions.read_roi_align(*map(_fixed, options))
    return msgspec.structs.replace(op, bad_reads_nan=True)  # PyTorch's reads raise no GPU's error.


def _join(input: Tensor, boxes: Sequence[Tensor]) -> Tensor:
    image, *types = (type_of("roi_align", x) for x in (input, *boxes))
    dtype = TORCH_DTYPES[regions.listed_boxes_dtype("roi_align", image, types)]
    rows = [torch.constant_pad_nd(x.to(dtype), (1, 0), at) for at, x in enumerate(boxes)]
    return torch.cat(rows) if rows else input.new_zeros(0, 5)


@opaque
def deform_conv2d(
    input: Tensor,
    offset: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = (1, 1),
    padding: Ints = (0, 0),
    dilation: Ints = (1, 1),
    mask: Tensor | None = None,
) -> Tensor:
    """`pullback.deform_conv2d`: our sampling, and then PyTorch's matrix product."""
    given = {"weight": weight, "bias": bias, "mask": mask}
    factors = {name: x for name, x in given.items() if x is not None}
    check_tensors("deform_conv2d", input, offset, weight, *factors.values())
    tensors = {name: autocast.like(x, input) for name, x in factors.items()}
    tensors |= {"input": input, "offset": autocast.positions(offset, input)}
    types = {name: type_of("deform_conv2d", x) for name, x in tensors.items()}
    options = deformable.read_deformation(types, stride, padding, dilation)
    with autocast.turned_off(input):
        return deformable.deform(_LIBRARY, options, **tensors)


def _steps(beside: Tensor, count: int, first: int, step: int) -> Tensor:
    dtype = TORCH_DTYPES[widened(DTYPES[beside.dtype])]
    return torch.arange(first, first + count * step, step, dtype=dtype, device=beside.device)


_LIBRARY = deformable.Library(grid_sample, torch.stack, _steps)
