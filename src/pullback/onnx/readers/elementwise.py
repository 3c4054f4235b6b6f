"""Arithmetic, logic, activations and random numbers."""

import functools
import math
from collections.abc import Callable

import numpy as np

import pullback as pb
from pullback.autodiff import dispatch
from pullback.dtypes import DType, widened
from pullback.functional.arguments import read_choice
from pullback.graph import TensorType
from pullback.onnx.readers.registry import reads
from pullback.ops.activations import Elu, Prelu, Softplus
from pullback.tensors.core import Tensor

_UNARY: dict[str, Callable[[Tensor], Tensor]] = {
    "Abs": pb.abs, "Acos": pb.acos, "Asin": pb.asin, "Atan": pb.atan, "BitwiseNot": pb.bitwise_not,
    "Ceil": pb.ceil, "Cos": pb.cos, "Cosh": pb.cosh, "Erf": pb.erf, "Exp": pb.exp,
    "Expm1": pb.expm1, "Floor": pb.floor, "HardSwish": pb.hardswish, "Identity": lambda x: x,
    "IsNaN": pb.isnan, "Log": pb.log, "Log1p": pb.log1p, "Mish": pb.mish, "Neg": pb.neg,
    "Not": pb.logical_not, "Reciprocal": pb.reciprocal, "Relu": pb.relu, "Round": pb.round,
    "Sigmoid": pb.sigmoid, "Sign": pb.sign, "Sin": pb.sin, "Sinh": pb.sinh, "Sqrt": pb.sqrt,
    "Softplus": lambda x: dispatch.apply(Softplus(), x), "Tan": pb.tan, "Tanh": pb.tanh,
}  # fmt: skip
_FOLDED: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": pb.add, "And": pb.bitwise_and, "BitwiseAnd": pb.bitwise_and, "BitwiseOr": pb.bitwise_or,
    "BitwiseXor": pb.bitwise_xor, "Equal": pb.eq, "Greater": pb.gt, "GreaterOrEqual": pb.ge,
    "Less": pb.lt, "LessOrEqual": pb.le, "Max": pb.maximum, "Min": pb.minimum, "Mul": pb.mul,
    "Or": pb.bitwise_or, "Sub": pb.sub, "Sum": pb.add, "Xor": pb.bitwise_xor,
}  # fmt: skip


def _unary(function: Callable[[Tensor], Tensor], x: Tensor) -> Tensor:
    return function(x)


def _folded(function: Callable[[Tensor, Tensor], Tensor], *terms: Tensor) -> Tensor:
    return functools.reduce(function, terms)


for _name, _one in _UNARY.items():
    reads(_name)(functools.partial(_unary, _one))
for _name, _two in _FOLDED.items():
    reads(_name)(functools.partial(_folded, _two))


@reads("Mean")
def mean(*terms: Tensor) -> Tensor:
    return _folded(pb.add, *terms) / len(terms)


@reads("Div")
def divide(a: Tensor, b: Tensor) -> Tensor:
    return pb.div(a, b, rounding_mode=None if a.is_floating_point() else "trunc")


@reads("Mod")
def modulo(a: Tensor, b: Tensor, *, fmod: int) -> Tensor:
    """With `fmod` the result has the sign of `a`, and otherwise that of `b`."""
    if not fmod:
        return a % b
    rest = a.abs() % b.abs()
    return pb.where(a < 0, -rest, rest)


@reads("Pow")
def power(base: Tensor, exponent: Tensor | float) -> Tensor:
    return pb.pow(base, exponent).to(base.dtype)


@reads("Asinh")
def asinh(x: Tensor) -> Tensor:
    wide = x.to(widened(x.dtype))
    size = pb.where(wide < 0, -wide, wide)  # Unlike abs, it has a slope at 0.
    near, far = size.clamp(max=1e8), size.clamp(min=1e8)
    angle = (near + near.square() / (1 + (1 + near.square()).sqrt())).log1p()
    angle = pb.where(size < 1e8, angle, far.log() + math.log(2))
    return pb.where(wide < 0, -angle, angle).to(x.dtype)


@reads("Acosh")
def acosh(x: Tensor) -> Tensor:
    wide = x.to(widened(x.dtype))
    return (wide - 1 + (wide - 1).sqrt() * (wide + 1).sqrt()).log1p().to(x.dtype)


@reads("Atanh")
def atanh(x: Tensor) -> Tensor:
    wide = x.to(widened(x.dtype))
    return ((wide.log1p() - (-wide).log1p()) * 0.5).to(x.dtype)


@reads("IsInf")
def is_infinite(x: Tensor, *, detect_negative: int, detect_positive: int) -> Tensor:
    return x.isinf() & ((x < 0) & bool(detect_negative) | (x > 0) & bool(detect_positive))


@reads("Where")
def where(condition: Tensor, a: Tensor, b: Tensor) -> Tensor:
    return pb.where(condition, a, b)


@reads("Clip")
def clip(x: Tensor, min: Tensor | float | None = None, max: Tensor | float | None = None) -> Tensor:
    return x if min is None and max is None else x.clamp(min, max)


@reads("Cast")
def cast(x: Tensor, *, to: DType, saturate: int = 1, round_mode: str = "") -> Tensor:
    """The last two attributes concern only 8-bit floats."""
    return x.to(to)


@reads("CastLike")
def cast_like(x: Tensor, like: TensorType, *, saturate: int = 1, round_mode: str = "") -> Tensor:
    return x.to(like.dtype)


@reads("LeakyRelu")
def leaky_relu(x: Tensor, *, alpha: float) -> Tensor:
    return pb.leaky_relu(x, alpha)


@reads("PRelu")
def prelu(x: Tensor, slope: Tensor) -> Tensor:
    return dispatch.apply(Prelu(), x, slope).to(x.dtype)


@reads("Elu", "Selu")
def elu(x: Tensor, *, alpha: float, gamma: float = 1.0) -> Tensor:
    return dispatch.apply(Elu(alpha, gamma), x)


@reads("Celu")
def celu(x: Tensor, *, alpha: float) -> Tensor:
    return dispatch.apply(Elu(alpha, 1.0, 1 / alpha), x)


@reads("Gelu")
def gelu(x: Tensor, *, approximate: str) -> Tensor:
    return pb.gelu(x, approximate=read_choice("Gelu", "approximate", approximate, ("none", "tanh")))


@reads("HardSigmoid")
def hard_sigmoid(x: Tensor, *, alpha: float, beta: float) -> Tensor:
    return (x * alpha + beta).clamp(0.0, 1.0)


@reads("Dropout", is_random=True)
def dropout(
    x: Tensor,
    ratio: float | None = None,
    is_training: bool = False,
    *,
    seed: int | None = None,
    outputs: int,
    version: int,
) -> tuple[Tensor, ...]:
    """A `seed` fixes the mask, to that of ONNX's reference."""
    ratio = 0.5 if ratio is None else ratio
    if not is_training or ratio == 0:
        return (
            (x,) if outputs == 1 else (x, pb.ones_like(x, dtype=pb.bool if version > 7 else None))
        )
    if seed is None:
        kept = pb.rand(x.shape, device=x.device) >= ratio
    else:
        draws = np.random.RandomState(seed % 2**32).uniform(size=x.shape)
        kept = pb.tensor(draws >= ratio, device=x.device)
    return pb.where(kept, x / (1 - ratio), 0.0), kept


def _random(
    draw: Callable[..., Tensor],
    like: TensorType | None = None,
    *,
    shape: list[int] | None = None,
    dtype: DType | None = None,
    low: float = 0.0,
    high: float = 1.0,
    mean: float = 0.0,
    scale: float = 1.0,
    seed: float = 0.0,
    device: str,
) -> Tensor:
    """Numbers come from pullback's stream, whatever the `seed`."""
    size, dtype = (shape, dtype) if like is None else (like.shape, dtype or like.dtype)
    return draw(size, dtype=dtype, device=device) * ((high - low) * scale) + (low + mean)


reads("RandomUniform", "RandomUniformLike", is_random=True)(functools.partial(_random, pb.rand))
reads("RandomNormal", "RandomNormalLike", is_random=True)(functools.partial(_random, pb.randn))
