"""Activation functions."""

from __future__ import annotations

import math

from pullback.autodiff import dispatch
from pullback.autodiff.fusing import fused
from pullback.dtypes import DType, widened
from pullback.errors import OptionError, ShapeError
from pullback.functional.arguments import read_axes, read_axis, read_choice, read_float, read_int
from pullback.functional.autocast import lowered, raised
from pullback.functional.inplace import result
from pullback.ops import activations as ops
from pullback.ops.softmax import Softmax
from pullback.tensors.core import Tensor

__all__ = [
    "celu", "elu", "gelu", "glu", "hardsigmoid", "hardswish", "hardtanh", "leaky_relu",
    "log_softmax", "logsigmoid", "mish", "prelu", "relu6", "selu", "softmax", "softplus",
]  # fmt: skip

_SELU = ops.Elu(1.6732632423543772848170429916717, 1.0507009873554804934193349852946)


def _nonzero(where: str, name: str, value: object) -> float:
    if (number := read_float(where, name, value)) == 0:
        raise OptionError(f"{where}: {name} must not be 0")
    return number


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """x above 0, and negative_slope · x below."""
    slope = read_float("leaky_relu", "negative_slope", negative_slope)
    if slope >= 0:
        return result("leaky_relu", input, dispatch.apply(ops.LeakyRelu(slope), input), inplace)
    return result(
        "leaky_relu", input, dispatch.apply_elementwise(ops.Prelu(), input, slope), inplace
    )


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` with learnt slopes: one in all, or one for each channel."""
    dispatch.check_tensor("prelu", input, weight)
    input, weight = lowered(input, weight)
    if weight.numel() != 1 and weight.shape != input.shape[1:2]:
        raise ShapeError(
            "prelu: the weight must have one element, or one for each channel of shape "
            f"{input.shape}; got shape {weight.shape}"
        )
    shape = () if weight.numel() == 1 else (-1, *(1,) * (input.ndim - 2))
    return dispatch.apply(ops.Prelu(), input, weight.reshape(shape))


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above 0, and alpha · (exp(x) - 1) below."""
    return result(
        "elu", input, dispatch.apply(ops.Elu(read_float("elu", "alpha", alpha)), input), inplace
    )


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu` with the constants that keep a unit variance."""
    return result("selu", input, dispatch.apply(_SELU, input), inplace)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """x above 0, and alpha · (exp(x / alpha) - 1) below."""
    alpha = _nonzero("celu", "alpha", alpha)
    return result(
        "celu", input, dispatch.apply(ops.Elu(alpha, input_scale=1 / alpha), input), inplace
    )


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """x times the normal distribution function of x, or its approximation by "tanh"."""
    is_exact = read_choice("gelu", "approximate", approximate, ("none", "tanh")) == "none"
    return dispatch.apply(ops.Gelu() if is_exact else ops.GeluTanh(), input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """log(1 + exp(beta · x)) / beta, or x where beta · x is past `threshold`."""
    op = ops.Softplus(
        _nonzero("softplus", "beta", beta), read_float("softplus", "threshold", threshold)
    )
    return dispatch.apply(op, raised(input))


def logsigmoid(input: Tensor) -> Tensor:
    """log(sigmoid(x)), without overflow."""
    return dispatch.apply(ops.Softplus(-1.0, math.inf), input)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """x · tanh(softplus(x))."""
    return result("mish", input, dispatch.apply(ops.Mish(), input), inplace)


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """x held between two bounds, with a gradient of 0 on them."""
    low, high = (
        read_float("hardtanh", "min_val", min_val),
        read_float("hardtanh", "max_val", max_val),
    )
    if not low <= high:
        raise OptionError(f"hardtanh: min_val must not exceed max_val; got {low} and {high}")
    return result("hardtanh", input, dispatch.apply(ops.Hardtanh(low, high), input), inplace)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """x held between 0 and 6."""
    return hardtanh(input, 0.0, 6.0, inplace)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """relu6(x + 3) / 6."""
    return result("hardsigmoid", input, dispatch.apply(ops.Hardsigmoid(), input), inplace)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """x · hardsigmoid(x)."""
    return result("hardswish", input, dispatch.apply(ops.Hardswish(), input), inplace)


@fused
def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of an axis, times the sigmoid of the second."""
    dispatch.check_tensor("glu", input)
    axis = read_axis("glu", dim, input.ndim, 0)
    if input.shape[axis] % 2:
        raise ShapeError(f"glu: dim {dim} must have an even size; got shape {input.shape}")
    values, gates = input.to(widened(input.dtype)).chunk(2, axis)
    gated = values * gates.sigmoid()
    return gated.to(input.dtype) if input.dtype.is_floating_point else gated


def _softmax(where: str, input: Tensor, dim: int | None, dtype: DType | None) -> Tensor:
    dispatch.check_tensor(where, input)
    if dim is None:  # PyTorch's old rule.
        dim = 0 if input.ndim in (0, 1, 3) else 1
    op = Softmax(read_axes(where, read_int(where, "dim", dim), input.ndim), where != "softmax")
    return dispatch.apply(op, raised(input) if dtype is None else input.to(dtype=dtype))


def softmax(input: Tensor, dim: int | None = None, dtype: DType | None = None) -> Tensor:
    """exp(x), scaled to sum to 1 along `dim`."""
    return _softmax("softmax", input, dim, dtype)


def log_softmax(input: Tensor, dim: int | None = None, dtype: DType | None = None) -> Tensor:
    """The logarithm of `softmax`, without underflow."""
    return _softmax("log_softmax", input, dim, dtype)
