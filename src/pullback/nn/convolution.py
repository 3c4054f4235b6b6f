"""Convolution layers."""

from collections.abc import Sequence
from typing import ClassVar

from pullback.dtypes import DType
from pullback.errors import OptionError, ShapeError
from pullback.functional import convolution as functions
from pullback.functional.arguments import Ints, read_choice, read_int, read_ints, read_per_axis
from pullback.functional.resampling import pad
from pullback.graph import Shape
from pullback.nn.linear import Affine
from pullback.ops.convolution import Layer, Precision
from pullback.tensors.core import Tensor

__all__ = ["Conv1d", "Conv2d", "Conv3d", "ConvTranspose1d", "ConvTranspose2d", "ConvTranspose3d"]


class _Convolution(Affine):
    _rank: ClassVar[int]
    _shown = ("in_channels", "out_channels", "kernel_size", "stride", "padding", "dilation",
              "groups", "padding_mode")  # fmt: skip

    def _set_shape(
        self, channels: tuple[int, int], kernel: Ints, stride: Ints, dilation: Ints, groups: int
    ) -> None:
        name = type(self).__name__
        self.in_channels, self.out_channels = read_ints(name, "the channels", channels)
        self.kernel_size = self._per_axis("kernel_size", kernel)
        self.stride = self._per_axis("stride", stride)
        self.dilation = self._per_axis("dilation", dilation)
        self.groups = read_int(name, "groups", groups)
        if groups < 1 or any(count % groups for count in channels):
            raise OptionError(f"{name}: groups must divide the channels {channels}; got {groups}")

    def _per_axis(self, option: str, value: Ints) -> Shape:
        return read_per_axis(type(self).__name__, option, value, self._rank)


class _Conv(_Convolution):
    """`padding_mode` is "zeros", "reflect", "replicate" or "circular"."""

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DType | None = None,
        *,
        precision: Precision = "default",
    ) -> None:
        self._set_shape((in_channels, out_channels), kernel_size, stride, dilation, groups)
        self.padding = padding if isinstance(padding, str) else self._per_axis("padding", padding)
        modes = ("zeros", "reflect", "replicate", "circular")
        self.padding_mode = read_choice(type(self).__name__, "padding_mode", padding_mode, modes)
        self.precision = precision
        self._op()
        shape = (out_channels, in_channels // groups, *self.kernel_size)
        super().__init__(shape, out_channels if bias else None, device, dtype)

    def _op(self) -> Layer:
        options = (self.stride, self.padding, self.dilation, self.groups, self.precision)
        return functions.read_conv(type(self).__name__, self.kernel_size, *options)

    def forward(self, input: Tensor) -> Tensor:
        padding: Ints | str = self.padding
        if self.padding_mode != "zeros":
            amounts = [amount for pair in reversed(self._op().padding) for amount in pair]
            input, padding = pad(input, amounts, self.padding_mode), 0
        convolve = (functions.conv1d, functions.conv2d, functions.conv3d)[self._rank - 1]
        options = (self.stride, padding, self.dilation, self.groups)
        return convolve(input, self.weight, self.bias, *options, precision=self.precision)


class _ConvTranspose(_Convolution):
    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: str | None = None,
        dtype: DType | None = None,
        *,
        precision: Precision = "default",
    ) -> None:
        self._set_shape((in_channels, out_channels), kernel_size, stride, dilation, groups)
        self.padding = self._per_axis("padding", padding)
        self.output_padding = self._per_axis("output_padding", output_padding)
        name = type(self).__name__
        self.padding_mode = read_choice(name, "padding_mode", padding_mode, ("zeros",))
        self.precision = precision
        shape = (in_channels, out_channels // groups, *self.kernel_size)
        super().__init__(shape, out_channels if bias else None, device, dtype)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """`output_size`, if given, chooses the `output_padding`."""
        extra = self.output_padding if output_size is None else self._extra(input, output_size)
        options = (self.stride, self.padding, extra, self.groups, self.dilation)
        ranked = (
            functions.conv_transpose1d,
            functions.conv_transpose2d,
            functions.conv_transpose3d,
        )
        convolve = ranked[self._rank - 1]
        return convolve(input, self.weight, self.bias, *options, precision=self.precision)

    def _extra(self, input: Tensor, output_size: Sequence[int]) -> Shape:
        name, rank = type(self).__name__, self._rank
        wanted = read_ints(name, "output_size", output_size)[-rank:]
        options = (self.stride, self.padding, self.dilation, self.kernel_size)
        axes = zip(input.shape[-rank:], *options, strict=False)
        least = [(size - 1) * s - 2 * p + d * (taps - 1) + 1 for size, s, p, d, taps in axes]
        extra = tuple(size - low for size, low in zip(wanted, least, strict=False))
        if len(extra) != rank or not all(
            0 <= e < s for e, s in zip(extra, self.stride, strict=True)
        ):
            raise ShapeError(
                f"{name}: output_size must be at least {least}, and exceed it by less than the "
                f"stride {self.stride}; got {output_size}"
            )
        return extra


class Conv1d(_Conv):
    """`pb.conv1d`."""

    _rank = 1


class Conv2d(_Conv):
    """`pb.conv2d`."""

    _rank = 2


class Conv3d(_Conv):
    """`pb.conv3d`."""

    _rank = 3


class ConvTranspose1d(_ConvTranspose):
    """`pb.conv_transpose1d`."""

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """`pb.conv_transpose2d`."""

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """`pb.conv_transpose3d`."""

    _rank = 3
