"""Losses. `reduction` is "mean", "sum", or "none" for the loss of each element.

Half types are computed in float32, and under autocast the result stays float32. What has a weight
or a probability of 0, or is ignored, adds nothing to a loss or to its gradient, even if infinite.
"""

from pullback.autodiff import dispatch
from pullback.autodiff.fusing import fused
from pullback.dtypes import DType, bool_, int64, promote, uint8, widened
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional.activations import log_softmax, logsigmoid
from pullback.functional.arguments import read_choice, read_float, read_int
from pullback.functional.autocast import raised
from pullback.functional.checking import apply_checked
from pullback.functional.gathering import read_at
from pullback.graph import Shape
from pullback.ops.arithmetic import Weigh
from pullback.ops.checks import Checked, CheckProbabilities
from pullback.ops.gathering import Caller
from pullback.ops.losses import BinaryCrossEntropy, MseLoss
from pullback.tensors.core import Tensor

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "huber_loss",
    "l1_loss", "mse_loss", "nll_loss", "smooth_l1_loss",
]  # fmt: skip

_REDUCTIONS = ("mean", "sum", "none")
_WEIGH = Weigh()
_BINARY_CROSS_ENTROPY = Checked(CheckProbabilities(), BinaryCrossEntropy())


def _wide(name: str, input: Tensor, *others: Tensor | None) -> tuple[Tensor, DType]:
    """The input in the dtype of its arithmetic, and the dtype of the loss."""
    dispatch.check_tensor(name, input, *(x for x in others if x is not None))
    if not input.dtype.is_floating_point:
        raise DTypeError(f"{name}: the input must be floats; got {input.dtype}")
    input = raised(input)
    return input.to(widened(input.dtype)), input.dtype


def reduced(name: str, losses: Tensor, reduction: str, dtype: DType) -> Tensor:
    if read_choice(name, "reduction", reduction, _REDUCTIONS) != "none":
        losses = losses.mean() if reduction == "mean" else losses.sum()
    return losses.to(dtype)


def _weighed(x: Tensor, weight: Tensor | None) -> Tensor:
    return x if weight is None else dispatch.apply(_WEIGH, x, weight)


def _expands(shape: Shape, to: Shape) -> bool:
    pairs = zip(reversed(shape), reversed(to), strict=False)
    return len(shape) <= len(to) and all(size in (1, full) for size, full in pairs)


def _check_target(name: str, input: Tensor, target: Tensor) -> None:
    """Shapes such as (4, 1) and (4,) would compare each element with every other."""
    dispatch.check_tensor(name, input, target)
    a, b = input.shape, target.shape
    if not (a == b or _expands(b, a) or _expands(a, b)):
        raise ShapeError(
            f"{name}: the input and the target must have one shape, or one must expand to the "
            f"other's; got {a} and {b}"
        )


def _difference(name: str, input: Tensor, target: Tensor) -> tuple[Tensor, DType]:
    _check_target(name, input, target)
    x, dtype = _wide(name, input)
    # Beside a 0-d input, a half target would decide the dtype.
    wide = target if x.shape else target.to(widened(target.dtype))
    return x - wide, promote(dtype, target.dtype)


def _spreading(name: str, role: str, input: Tensor, other: Tensor | None) -> Tensor | None:
    """`other`, which must expand to the input's shape, in its dtype."""
    if other is not None and not _expands(other.shape, input.shape):
        raise ShapeError(
            f"{name}: {role} must expand to the input's shape {input.shape}; got {other.shape}"
        )
    return None if other is None else other.to(input.dtype)


def _matching(name: str, role: str, input: Tensor, other: Tensor) -> Tensor:
    """`other`, which must have the input's shape, in its dtype."""
    dispatch.check_tensor(name, other)
    if input.shape != other.shape:
        raise ShapeError(
            f"{name}: the {role} must have the input's shape {input.shape}; got {other.shape}"
        )
    return other.to(input.dtype)


def _positive(name: str, option: str, value: float) -> float:
    if not (number := read_float(name, option, value)) > 0:
        raise OptionError(f"{name}: {option} must be above 0; got {value}")
    return number


def _weighted_mean(
    name: str, losses: Tensor, weight: Tensor, reduction: str, dtype: DType
) -> Tensor:
    """`_reduced` of losses that are already weighed, whose mean divides by the weights' sum."""
    if reduction == "mean":
        return (losses.mean() / weight.mean()).to(dtype)
    return reduced(name, losses, reduction, dtype)


def _product(slope: Tensor, span: Tensor, weight: Tensor | None) -> Tensor:
    """slope · span · weight, in the order in which a weight of 0 shields both gradients."""
    return slope * span if weight is None else _weighed(slope, _weighed(span, weight))


@fused
def mse_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None
) -> Tensor:
    """The squared differences. With a `weight` for each, the mean divides by the weights' sum."""
    if weight is not None:
        difference, dtype = _difference("mse_loss", input, target)
        weight = _matching("mse_loss", "weight", difference, weight)
        losses = _product(difference, difference, weight)
        return _weighted_mean("mse_loss", losses, weight, reduction, dtype)
    _check_target("mse_loss", input, target)
    choice = read_choice("mse_loss", "reduction", reduction, _REDUCTIONS)
    return dispatch.apply(MseLoss(choice), raised(input), target)


@fused
def l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None
) -> Tensor:
    """The absolute differences. With a `weight` for each, the mean divides by the weights' sum."""
    difference, dtype = _difference("l1_loss", input, target)
    if weight is not None:
        weight = _matching("l1_loss", "weight", difference, weight)
        losses = _product(difference.detach().sign(), difference, weight)
        return _weighted_mean("l1_loss", losses, weight, reduction, dtype)
    return reduced("l1_loss", difference.abs(), reduction, dtype)


def _huber_factors(difference: Tensor, delta: float) -> tuple[Tensor, Tensor]:
    near = difference.clamp(-delta, delta)
    return near, difference - 0.5 * near


@fused
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Half the squared difference up to `delta`, and straight lines beyond; times `weight`."""
    difference, dtype = _difference("huber_loss", input, target)
    slope, span = _huber_factors(difference, _positive("huber_loss", "delta", delta))
    if weight is not None:
        weight = _matching("huber_loss", "weight", difference, weight)
    return reduced("huber_loss", _product(slope, span, weight), reduction, dtype)


@fused
def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """`l1_loss` with its corner rounded within `beta`."""
    difference, dtype = _difference("smooth_l1_loss", input, target)
    if beta == 0:
        return reduced("smooth_l1_loss", difference.abs(), reduction, dtype)
    slope, span = _huber_factors(difference, _positive("smooth_l1_loss", "beta", beta))
    return reduced("smooth_l1_loss", slope / beta * span, reduction, dtype)


@fused
def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The cross entropy of probabilities, which must lie in [0, 1]. Logarithms stop at -100."""
    name = "binary_cross_entropy"
    x, dtype = _wide(name, input, weight)
    target, weight = _matching(name, "target", x, target), _spreading(name, "weight", x, weight)
    losses = apply_checked(_BINARY_CROSS_ENTROPY, x, target)
    return reduced(name, _weighed(losses, weight), reduction, dtype)


@fused
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of sigmoid(input), accurate for any logits."""
    name = "binary_cross_entropy_with_logits"
    x, dtype = _wide(name, input, weight, pos_weight)
    target, weight = _matching(name, "target", x, target), _spreading(name, "weight", x, weight)
    positive = _weighed(target, _spreading(name, "pos_weight", x, pos_weight))
    false, true = _weighed(target - 1.0, weight), _weighed(positive, weight)
    losses = _weighed(logsigmoid(-x), false) - _weighed(logsigmoid(x), true)
    return reduced(name, losses, reduction, dtype)


def _class_axis(name: str, input: Tensor, weight: Tensor | None) -> int:
    if input.ndim == 0:
        raise ShapeError(f"{name}: the input must be (C), (N, C) or (N, C, spatial); got shape ()")
    axis = min(input.ndim - 1, 1)
    if weight is not None and weight.shape != (input.shape[axis],):
        raise ShapeError(
            f"{name}: an input of shape {input.shape} needs a weight for each of its "
            f"{input.shape[axis]} classes; got shape {weight.shape}"
        )
    return axis


def _by_class(x: Tensor, axis: int, weight: Tensor | None) -> Tensor:
    return x if weight is None else _weighed(x, weight.reshape(-1, *(1,) * (x.ndim - axis - 1)))


def _labelled(
    name: Caller,
    logs: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    smoothing: float,
) -> Tensor:
    """The loss for log-probabilities and class numbers."""
    axis = _class_axis(name, logs, weight)
    shape = logs.shape[:axis] + logs.shape[axis + 1 :]
    if target.shape != shape:
        raise ShapeError(
            f"{name}: an input of shape {logs.shape} needs class numbers of shape {shape}; "
            f"got {target.shape}"
        )
    if target.dtype.is_floating_point or target.dtype is bool_:
        raise DTypeError(f"{name}: class numbers must be integers; got {target.dtype}")
    labels = target.to(int64) if target.dtype is uint8 else target
    counts = labels != read_int(name, "ignore_index", ignore_index)
    labels = labels * counts  # What is ignored reads class 0, and is given no share.
    picked = read_at(name, logs, axis, labels.unsqueeze(axis)).reshape(shape)
    shares = counted = counts.to(logs.dtype)
    if weight is not None:
        weight = weight.detach().to(logs.dtype)  # As in PyTorch, it is a constant.
        own = read_at(name, weight, 0, labels.reshape(labels.numel())).reshape(shape)
        shares = _weighed(own, counted)
    losses = _weighed(-picked, shares * (1 - smoothing) if smoothing else shares)
    if smoothing:
        losses = losses - _weighed(_by_class(logs, axis, weight).mean(axis), counted * smoothing)
    return _weighted_mean(name, losses, shares, reduction, logs.dtype)


@fused
def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability of each target class, which must be in range or `ignore_index`."""
    dispatch.check_tensor("nll_loss", target)
    logs, dtype = _wide("nll_loss", input, weight)
    return _labelled("nll_loss", logs, target, weight, ignore_index, reduction, 0.0).to(dtype)


@fused
def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The cross entropy of logits (N, C, spatial), for class numbers or for probabilities.

    Class numbers are (N, spatial). One that is out of range, and is not `ignore_index`, raises.
    """
    name: Caller = "cross_entropy"
    dispatch.check_tensor(name, target)
    x, dtype = _wide(name, input, weight)
    if not 0 <= (smoothing := dispatch.as_number(f"{name}: label_smoothing", label_smoothing)) <= 1:
        raise OptionError(f"{name}: label_smoothing must be between 0 and 1; got {smoothing}")
    axis = _class_axis(name, x, weight)
    logs = log_softmax(x, axis)
    if target.shape != x.shape or not target.dtype.is_floating_point:
        return _labelled(name, logs, target, weight, ignore_index, reduction, smoothing).to(dtype)
    if read_int(name, "ignore_index", ignore_index) >= 0:
        raise OptionError(f"{name}: ignore_index needs class numbers, but the target holds floats")
    if smoothing:
        target = target.to(x.dtype) * (1 - smoothing) + smoothing / max(x.shape[axis], 1)
    losses = -_weighed(logs, _by_class(target.to(x.dtype), axis, weight)).sum(axis)
    return reduced(name, losses, reduction, dtype)
