"""Products, convolutions, norms and softmax."""

import math
from typing import Any

import numpy as np

import pullback as pb
from pullback import ir
from pullback.autodiff import dispatch
from pullback.autodiff.emitter import decompose
from pullback.dtypes import widened
from pullback.graph import Op
from pullback.onnx.draft import Ref
from pullback.onnx.readers.shaping import pad_axes
from pullback.onnx.writers.writer import Writer, writes
from pullback.ops.convolution import Convolution
from pullback.tensors.core import Tensor


@writes(ir.Matmul)
def matmul(w: Writer, op: Op, a: Tensor, b: Tensor) -> Ref:
    if a.shape[-1] == 0:  # Before 1.32, onnxruntime cannot load a product with no depth.
        a, b = pb.pad(a, (0, 1)), pb.pad(b, (0, 0, 0, 1)[-2 * b.ndim :])
    return w.node("MatMul", a, b)


@writes(ir.MixedMatmul)
def mixed_matmul(w: Writer, op: Op, a: Tensor, b: Tensor) -> Tensor:
    return dispatch.apply(ir.Matmul(), a.float(), b.float())


@writes(ir.BiasedMatmul)
def biased_matmul(w: Writer, op: Op, a: Tensor, b: Tensor, bias: Tensor) -> Tensor:
    return pb.add(dispatch.apply(ir.Matmul(), a, b), bias)


def _window(op: Convolution, weight: Tensor) -> dict[str, Any]:
    """The attributes, without any negative padding."""
    pads = [max(pair[side], 0) for side in (0, 1) for pair in op.padding]
    sizes = {"kernel_shape": weight.shape[2:], "strides": op.stride, "dilations": op.dilation}
    return sizes | {"pads": pads, "group": op.groups}


@writes(ir.Conv)
def conv(w: Writer, op: ir.Conv, x: Tensor, weight: Tensor, *bias: Tensor) -> Ref:
    cropped = pad_axes(x, [[min(n, 0) for n in pair] for pair in op.padding])
    return w.node("Conv", cropped, weight, *bias, **_window(op, weight))


@writes(ir.ConvTranspose)
def conv_transpose(
    w: Writer, op: ir.ConvTranspose, x: Tensor, weight: Tensor, *bias: Tensor
) -> Tensor | Ref:
    grown = [[max(-n, 0) for n in pair] for pair in op.padding]
    if all(a == 0 and b < stride for (a, b), stride in zip(grown, op.stride, strict=True)):
        extras = [after for _, after in grown]
        return w.node(
            "ConvTranspose", x, weight, *bias, output_padding=extras, **_window(op, weight)
        )
    whole = ir.ConvTranspose(op.stride, ((0, 0),) * len(grown), op.dilation, op.groups)
    out = pad_axes(dispatch.apply(whole, x, weight), [(-a, -b) for a, b in op.padding])
    return out + bias[0].reshape(-1, *[1] * len(grown)) if bias else out


@writes(ir.Softmax)
def softmax(w: Writer, op: ir.Softmax, x: Tensor) -> Any:
    if len(op.axes) != 1:
        return NotImplemented
    if not op.safe or x.numel() == 0:
        return w.node("LogSoftmax" if op.log else "Softmax", x, axis=op.axes[0])
    is_masked = pb.eq(x.amax(op.axes, True), -math.inf)
    shares = dispatch.apply(ir.Softmax(op.axes, op.log), x.masked_fill(is_masked, 0.0))
    return shares.masked_fill(is_masked, -math.inf if op.log else 0.0)


def _is_per_channel(x: Tensor, *parameters: Tensor) -> bool:
    return all(y.shape in ((), (x.shape[1], *[1] * (x.ndim - 2))) for y in parameters)


def _vectors(x: Tensor, *parameters: Tensor) -> list[Tensor]:
    """Values for each channel, as ONNX's norms take them."""
    return [y.reshape(-1).to(x.dtype).expand(x.shape[1]) for y in parameters]


@writes(ir.Norm)
def norm(w: Writer, op: ir.Norm, x: Tensor, weight: Tensor, bias: Tensor) -> list[Tensor]:
    """The moments are written too, and dropped later if nothing reads them."""
    out, *moments = decompose(op.decompose, [x, weight, bias])
    first, wide = x.ndim - len(op.axes), x.to(widened(x.dtype))
    if not op.axes or op.axes != tuple(range(first, x.ndim)):
        return [out, *moments]
    if first == 2 and _is_per_channel(x, weight, bias):
        made = w.node("InstanceNormalization", wide, *_vectors(wide, weight, bias), epsilon=op.eps)
        out = w.typed(made, x.shape, wide)
    elif max(weight.ndim, bias.ndim) <= len(op.axes):
        affine = (y.to(wide.dtype).expand(x.shape[first:]) for y in (weight, bias))
        made = w.node("LayerNormalization", wide, *affine, axis=first, epsilon=op.eps)
        out = w.typed(made, x.shape, wide)
    elif first == 2:
        groups = wide.reshape(*x.shape[:2], math.prod(x.shape[2:]))
        out = pb.instance_norm(groups, eps=op.eps).reshape(x.shape) * weight + bias
    return [out, *moments]


@writes(ir.Normalize)
def normalize(w: Writer, op: Op, x: Tensor, *statistics: Tensor) -> Any:
    """Batch norm in evaluation, if its variance can be found. Runtimes fold it into a Conv."""
    mean, inverse_std, weight, bias = statistics
    if x.ndim < 2 or not _is_per_channel(x, *statistics):
        return NotImplemented
    inputs = [inverse_std]
    for expected in (ir.Reshape, ir.Rsqrt, ir.Add):
        made_by, inputs = w.origin(inputs[0])
        if not isinstance(made_by, expected):
            return NotImplemented
    if not isinstance(eps := w.origin(inputs[1])[0], ir.Full) or eps.shape:
        return NotImplemented
    vectors = _vectors(x, weight, bias, mean, inputs[0])
    return w.node("BatchNormalization", x, *vectors, epsilon=float(np.float32(eps.value)))
