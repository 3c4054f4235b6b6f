"""Elementwise ops. Their inputs arrive in one dtype."""

import math
from typing import Any

import pullback as pb
from pullback import ir
from pullback.autodiff import dispatch
from pullback.dtypes import widened
from pullback.graph import Op
from pullback.onnx.draft import Ref
from pullback.onnx.protos import CODES
from pullback.onnx.writers.writer import Writer, scalar, writes
from pullback.tensors.core import Tensor

_SAME_NAME = (
    ir.Abs, ir.Acos, ir.Add, ir.Asin, ir.Atan, ir.Cos, ir.Cosh, ir.Div, ir.Equal, ir.Erf, ir.Exp,
    ir.Gelu, ir.Less, ir.Log, ir.Mish, ir.Mul, ir.Neg, ir.Pow, ir.Reciprocal, ir.Sigmoid, ir.Sign,
    ir.Sin, ir.Sinh, ir.Sqrt, ir.Sub, ir.Tan, ir.Tanh, ir.Where,
)  # fmt: skip
_RENAMED: dict[type[Op], tuple[str, dict[str, Any]]] = {
    ir.GeluTanh: ("Gelu", {"approximate": "tanh"}),
    ir.Hardsigmoid: ("HardSigmoid", {"alpha": 1 / 6}),
    ir.Hardswish: ("HardSwish", {}),
    ir.LessEqual: ("LessOrEqual", {}),
    ir.Maximum: ("Max", {}),
    ir.Minimum: ("Min", {}),
}


@writes(*_SAME_NAME, *_RENAMED)
def direct(w: Writer, op: Op, *inputs: Tensor) -> Ref:
    name, attributes = _RENAMED.get(type(op), (op.name, {}))
    return w.node(name, *inputs, **attributes)


@writes(ir.Cast)
def cast(w: Writer, op: ir.Cast, x: Tensor) -> Tensor | Ref:
    return x if x.dtype is op.dtype else w.node("Cast", x, to=CODES[op.dtype])


@writes(ir.Scale)
def scale(w: Writer, op: ir.Scale, x: Tensor) -> Tensor:
    return dispatch.apply_elementwise(ir.Mul(), x, op.factor)


@writes(ir.Weigh)
def weigh(w: Writer, op: Op, x: Tensor, weight: Tensor) -> Tensor:
    return pb.where(pb.eq(weight, 0), 0.0, x * weight)


@writes(ir.BitwiseAnd, ir.BitwiseOr, ir.BitwiseXor)
def bitwise(w: Writer, op: Op, a: Tensor, b: Tensor) -> Ref:
    return w.node(op.name.removeprefix("Bitwise") if a.dtype is pb.bool else op.name, a, b)


@writes(ir.NotEqual)
def not_equal(w: Writer, op: Op, a: Tensor, b: Tensor) -> Ref:
    return w.node("Not", a == b)


@writes(ir.IsNan)
def is_nan(w: Writer, op: Op, x: Tensor) -> Ref:
    return w.node("IsNaN", x if x.is_floating_point() else x.float())


@writes(ir.IsFinite)
def is_finite(w: Writer, op: Op, x: Tensor) -> Tensor:
    return pb.lt(x.abs(), math.inf)


@writes(ir.Ceil, ir.Floor, ir.Round)
def rounded(w: Writer, op: Op, x: Tensor) -> Tensor | Ref:
    return w.node(op.name, x) if x.is_floating_point() else x


@writes(ir.Trunc)
def truncated(w: Writer, op: Op, x: Tensor) -> Tensor:
    return pb.where(x < 0, x.ceil(), x.floor())


@writes(ir.Relu)
def relu(w: Writer, op: Op, x: Tensor) -> Tensor | Ref:
    return w.node("Relu", x) if x.is_floating_point() else x.maximum(0)


@writes(ir.Square)
def square(w: Writer, op: Op, x: Tensor) -> Tensor:
    return x * x


@writes(ir.Rsqrt)
def inverse_root(w: Writer, op: Op, x: Tensor) -> Tensor:
    return x.sqrt().reciprocal()


@writes(ir.Swish)
def swish(w: Writer, op: Op, x: Tensor) -> Tensor:
    return x * x.sigmoid()


@writes(ir.Expm1)
def expm1(w: Writer, op: Op, x: Tensor) -> Tensor:
    """By tanh, in which nothing cancels near 0."""
    return (x * 0.5).tanh() * (x.exp() + 1)


@writes(ir.Log1p)
def log1p(w: Writer, op: Op, x: Tensor) -> Tensor:
    """Near 0 the rounding of 1 + x would swamp the result, so a series takes over."""
    series = x * (1 - x * (1 / 2 - x * (1 / 3 - x * (1 / 4 - x / 5))))
    return pb.where(x.abs() < (1e-3 if x.dtype is pb.float64 else 0.05), series, (x + 1).log())


@writes(ir.Erfc)
def erfc(w: Writer, op: Op, x: Tensor) -> Tensor:
    """Where 1 - erf(x) would cancel, a continued fraction takes over."""
    far = fraction = x.to(widened(x.dtype)).clamp(2.0, 30.0)
    for n in range(60 if x.dtype is pb.float64 else 16, 0, -1):
        fraction = far + (n / 2) / fraction
    return pb.where(x > 2, (-far * far).exp() / (fraction * math.sqrt(math.pi)), 1 - x.erf())


@writes(ir.Lerp)
def lerp(w: Writer, op: Op, *inputs: Tensor) -> Tensor:
    start, end, weight = (x.to(widened(x.dtype)) for x in inputs)
    span = end - start
    return pb.where(weight < 0.5, start + span * weight, end + span * (weight - 1))


@writes(ir.Exp2)
def exp2(w: Writer, op: ir.Exp2, x: Tensor) -> Tensor:
    return 2.0**x


@writes(ir.Atan2)
def atan2(w: Writer, op: Op, y: Tensor, x: Tensor) -> Tensor:
    angle = pb.where(y == 0, 0.0, (y / x.abs()).atan())
    return pb.where(x < 0, pb.where(y < 0, -math.pi - angle, math.pi - angle), angle)


@writes(ir.TruncDiv)
def truncated_division(w: Writer, op: Op, a: Tensor, b: Tensor) -> Tensor | Ref:
    return (a / b).trunc() if a.is_floating_point() else w.node("Div", a, b)


@writes(ir.FloorDiv)
def floored_division(w: Writer, op: Op, a: Tensor, b: Tensor) -> Tensor | Ref:
    multiple = a - a % b
    return (multiple / b).round() if a.is_floating_point() else w.node("Div", multiple, b)


@writes(ir.Remainder)
def remainder(w: Writer, op: ir.Remainder, a: Tensor, b: Tensor) -> Tensor | Ref:
    if not a.is_floating_point():
        return w.node("Mod", a, b)
    rest = w.typed(w.node("Mod", a, b, fmod=1), op.infer(a, b)[0].shape, a)
    return pb.where(rest.sign() * b.sign() < 0, rest + b, rest)


@writes(ir.Clamp)
def clamp(w: Writer, op: Op, x: Tensor, low: Tensor, high: Tensor) -> Tensor | Ref:
    """Clip takes bounds that are single numbers, and passes them no gradient when loaded."""
    if all(isinstance(w.origin(y)[0], ir.Full) and not y.shape for y in (low, high)):
        return w.node("Clip", x, low, high)
    return x.maximum(low).minimum(high)


@writes(ir.Hardtanh)
def hardtanh(w: Writer, op: ir.Hardtanh, x: Tensor) -> Ref:
    return w.node("Clip", x, scalar(op.low, x.dtype), scalar(op.high, x.dtype))


@writes(ir.LeakyRelu)
def leaky_relu(w: Writer, op: ir.LeakyRelu, x: Tensor) -> Ref:
    return w.node("LeakyRelu", x, alpha=float(op.slope))


@writes(ir.Prelu)
def prelu(w: Writer, op: ir.Prelu, x: Tensor, slope: Tensor) -> Tensor | Ref:
    if op.infer(x, slope)[0].shape == x.shape:
        return w.node("PRelu", x, slope)
    return pb.where(x > 0, x, x * slope)


@writes(ir.Elu)
def elu(w: Writer, op: ir.Elu, x: Tensor) -> Tensor | Ref:
    if op.input_scale != 1:
        return pb.where(x > 0, x, (x.minimum(0) * op.input_scale).expm1() * op.alpha) * op.scale
    if op.scale != 1:
        return w.node("Selu", x, alpha=float(op.alpha), gamma=float(op.scale))
    return w.node("Elu", x, alpha=float(op.alpha))


@writes(ir.Softplus)
def softplus(w: Writer, op: ir.Softplus, x: Tensor) -> Tensor:
    scaled = x if op.beta == 1 else x * op.beta
    smooth = w.typed(w.node("Softplus", scaled), x.shape, x)
    smooth = smooth if op.beta == 1 else smooth / op.beta
    # Past 20 the two agree in float32.
    return smooth if op.threshold >= 20 else pb.where(scaled > op.threshold, x, smooth)


@writes(ir.BinaryCrossEntropy)
def binary_cross_entropy(w: Writer, op: Op, x: Tensor, target: Tensor) -> Tensor:
    return (target - 1) * (-x).log1p().clamp(-100.0) - target * x.log().clamp(-100.0)
