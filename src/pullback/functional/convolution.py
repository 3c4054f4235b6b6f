"""Convolutions, transposed convolutions and their gradients, in one to three dimensions.

As in PyTorch, an input is (N, C, spatial), or (C, spatial) without a batch. `precision="highest"`
forbids TF32, and Winograd's algorithm on the CPU, in the op and in its derivatives.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from pullback.autodiff.dispatch import apply, apply_all, check_tensor
from pullback.errors import OptionError, ShapeError
from pullback.functional.arguments import Ints, named, read_choice, read_int, read_per_axis
from pullback.functional.autocast import lowered
from pullback.graph import Shape
from pullback.ops.convolution import PRECISIONS, Conv, ConvTranspose, Layer, Precision
from pullback.tensors.core import Tensor

__all__ = [
    "Conv1dBackward", "Conv2dBackward", "Conv3dBackward", "conv1d", "conv1d_backward", "conv2d",
    "conv2d_backward", "conv3d", "conv3d_backward", "conv_transpose1d", "conv_transpose1d_backward",
    "conv_transpose2d", "conv_transpose2d_backward", "conv_transpose3d",
    "conv_transpose3d_backward",
]  # fmt: skip


class Conv2dBackward(NamedTuple):
    """The gradients of a convolution or a transposed one, of any rank."""

    x_grad: Tensor
    weights_grad: Tensor
    bias_grad: Tensor | None


Conv1dBackward = Conv3dBackward = Conv2dBackward


def _read_padding(where: str, padding: Any, rank: int) -> Shape:
    amounts = read_per_axis(where, "padding", padding, rank)
    if min(amounts) < 0:
        raise OptionError(f"{where}: padding must not be negative; got {padding!r}")
    return amounts


def read_conv(
    where: str, kernel: Shape, stride: Any, padding: Any, dilation: Any, groups: Any, precision: Any
) -> Layer:
    """The op for PyTorch's arguments to a convolution."""
    strides = read_per_axis(where, "stride", stride, len(kernel))
    dilations = read_per_axis(where, "dilation", dilation, len(kernel))
    if not isinstance(padding, str):
        totals = [2 * amount for amount in _read_padding(where, padding, len(kernel))]
    elif read_choice(where, "padding", padding, ("same", "valid")) == "valid":
        totals = [0] * len(kernel)
    elif set(strides) == {1}:
        totals = [step * (taps - 1) for step, taps in zip(dilations, kernel, strict=True)]
    else:
        raise OptionError(f"{where}: padding='same' needs a stride of 1; got {stride!r}")
    pairs = tuple((total // 2, total - total // 2) for total in totals)
    precision = read_choice(where, "precision", precision, PRECISIONS)
    return Conv(strides, pairs, dilations, read_int(where, "groups", groups), precision)


def read_conv_transpose(
    where: str,
    kernel: Shape,
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    groups: Any,
    precision: Any,
) -> Layer:
    """The op for PyTorch's arguments to a transposed convolution."""
    strides = read_per_axis(where, "stride", stride, len(kernel))
    dilations = read_per_axis(where, "dilation", dilation, len(kernel))
    extras = read_per_axis(where, "output_padding", output_padding, len(kernel))
    if not all(0 <= e < max(s, d, 1) for e, s, d in zip(extras, strides, dilations, strict=True)):
        raise OptionError(
            f"{where}: output_padding must be at least 0, and less than stride or dilation; "
            f"got {extras} with stride {strides} and dilation {dilations}"
        )
    amounts = _read_padding(where, padding, len(kernel))
    pairs = tuple((amount, amount - extra) for amount, extra in zip(amounts, extras, strict=True))
    precision = read_choice(where, "precision", precision, PRECISIONS)
    return ConvTranspose(strides, pairs, dilations, read_int(where, "groups", groups), precision)


_Reader = Callable[..., Layer]


def read_layer(
    read: _Reader, where: str, rank: int, x: Shape, weight: Shape, *options: Any
) -> Layer:
    """The op that `read` gives, for an input and a weight of these shapes."""
    if len(weight) != rank + 2 or len(x) - rank not in (1, 2):
        raise ShapeError(
            f"{where}: the input must have {rank + 2} axes, or {rank + 1} without a batch, and the "
            f"weight {rank + 2}; got shapes {x} and {weight}"
        )
    return read(where, weight[2:], *options)


_read_cached = functools.lru_cache(1024, typed=True)(read_layer)


def _layer(read: _Reader, where: str, rank: int, x: Tensor, weight: Tensor, *options: Any) -> Layer:
    """Reading options takes longer than a small convolution, so the op is remembered."""
    try:
        shapes = x._array.layout.shape, weight._array.layout.shape
        return _read_cached(read, where, rank, *shapes, *options)
    except (AttributeError, TypeError):  # Not tensors, or lists among the options.
        check_tensor(where, x, weight)
    return read_layer(read, where, rank, x.shape, weight.shape, *options)


def _forward(op: Layer, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if len(x._array.layout.shape) < len(op.stride) + 2:
        return _forward(op, x.unsqueeze(0), weight, bias).squeeze(0)
    return apply_all(op, lowered(x, weight) if bias is None else lowered(x, weight, bias))[0]


def _backward(
    op: Layer, x: Tensor, weight: Tensor, bias: Tensor | None, output_grad: Tensor
) -> Conv2dBackward:
    check_tensor(op.name, output_grad, *([] if bias is None else [bias]))
    if x.ndim < weight.ndim:
        grads = _backward(op, x.unsqueeze(0), weight, bias, output_grad.unsqueeze(0))
        return grads._replace(x_grad=grads.x_grad.squeeze(0))
    op.check_output_grad(x, weight, bias, output_grad)
    return Conv2dBackward(
        apply(op.input_backward(x.shape, weight.shape), output_grad, weight),
        apply(op.weight_backward(weight.shape), *op.weight_backward_inputs(x, output_grad)),
        None if bias is None else apply(op.bias_backward(), x, bias, output_grad),
    )


def _convolution(rank: int) -> tuple[Callable[..., Tensor], Callable[..., Conv2dBackward]]:
    name = f"conv{rank}d"

    @named(name)
    def forward(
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
        """Cross-correlates `input` with `weight` (out channels, in channels / groups, kernel).

        `padding` may also be "valid", or "same" if the stride is 1. The result has the input's
        layout: channels-first or channels-last.
        """
        options = (stride, padding, dilation, groups, precision)
        return _forward(_layer(read_conv, name, rank, input, weight, *options), input, weight, bias)

    @named(f"{name}_backward")
    def backward(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        output_grad: Tensor,
        *,
        stride: Ints = 1,
        padding: Ints | str = 0,
        dilation: Ints = 1,
        groups: int = 1,
        precision: Precision = "default",
    ) -> Conv2dBackward:
        """The gradients of a convolution's inputs, given that of its output."""
        options = (stride, padding, dilation, groups, precision)
        op = _layer(read_conv, backward.__name__, rank, x, weight, *options)
        return _backward(op, x, weight, bias, output_grad)

    return forward, backward


def _transposed_convolution(
    rank: int,
) -> tuple[Callable[..., Tensor], Callable[..., Conv2dBackward]]:
    name = f"conv_transpose{rank}d"

    @named(name)
    def forward(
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
        """The transpose of a convolution; `weight` is (in channels, out channels / groups, kernel).

        `output_padding` lengthens the result at its far end, to undo a stride's rounding.
        """
        options = (stride, padding, output_padding, dilation, groups, precision)
        op = _layer(read_conv_transpose, name, rank, input, weight, *options)
        return _forward(op, input, weight, bias)

    @named(f"{name}_backward")
    def backward(
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        output_grad: Tensor,
        *,
        stride: Ints = 1,
        padding: Ints = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        dilation: Ints = 1,
        precision: Precision = "default",
    ) -> Conv2dBackward:
        """The gradients of a transposed convolution's inputs, given that of its output."""
        options = (stride, padding, output_padding, dilation, groups, precision)
        op = _layer(read_conv_transpose, backward.__name__, rank, x, weight, *options)
        return _backward(op, x, weight, bias, output_grad)

    return forward, backward


conv1d, conv1d_backward = _convolution(1)
conv2d, conv2d_backward = _convolution(2)
conv3d, conv3d_backward = _convolution(3)
conv_transpose1d, conv_transpose1d_backward = _transposed_convolution(1)
conv_transpose2d, conv_transpose2d_backward = _transposed_convolution(2)
conv_transpose3d, conv_transpose3d_backward = _transposed_convolution(3)
