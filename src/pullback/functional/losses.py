"""Losses. `reduction` is "mean", "sum", or "none" for the loss of each element.

Half types are computed in float32, and under autocast the result stays float32.
"""

from pullback.autodiff import dispatch
from pullback.dtypes import DType, bool_, int64, promote, uint8, widened
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional.activations import log_softmax, logsigmoid
from pullback.functional.arguments import read_choice, read_float, read_int
from pullback.functional.autocast import raised
from pullback.functional.logic import where
from pullback.ops.losses import BinaryCrossEntropy, MseLoss
from pullback.tensors.core import Tensor

__all__ = [
    "binary_cross_entropy", "binary_cross_entropy_with_logits", "cross_entropy", "huber_loss",
    "l1_loss", "mse_loss", "nll_loss", "smooth_l1_loss",
]  # fmt: skip

_REDUCTIONS = ("mean", "sum", "none")


def _wide(name: str, input: Tensor, *others: Tensor | None) -> tuple[Tensor, DType]:
    """The input in the dtype of its arithmetic, and the dtype of the loss."""
    dispatch.check_tensor(name, input, *(x for x in others if x is not None))
    if not input.dtype.is_floating_point:
        raise DTypeError(f"{name}: the input must be floats; got {input.dtype}")
    input = raised(input)
    return input.to(widened(input.dtype)), input.dtype


def _reduced(name: str, losses: Tensor, reduction: str, dtype: DType) -> Tensor:
    if read_choice(name, "reduction", reduction, _REDUCTIONS) != "none":
        losses = losses.mean() if reduction == "mean" else losses.sum()
    return losses.to(dtype)


def _difference(name: str, input: Tensor, target: Tensor) -> tuple[Tensor, DType]:
    dispatch.check_tensor(name, target)
    x, dtype = _wide(name, input)
    return x - target, promote(dtype, target.dtype)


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
    """`_reduced` of weighted losses, whose mean divides by the sum of the weights."""
    weight = _matching(name, "weight", losses, weight)
    if reduction == "mean":
        return ((losses * weight).sum() / weight.sum()).to(dtype)
    return _reduced(name, losses * weight, reduction, dtype)


def mse_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None
) -> Tensor:
    """The squared differences. With a `weight` for each, the mean divides by the weights' sum."""
    if weight is not None:
        difference, dtype = _difference("mse_loss", input, target)
        return _weighted_mean("mse_loss", difference.square(), weight, reduction, dtype)
    choice = read_choice("mse_loss", "reduction", reduction, _REDUCTIONS)
    return dispatch.apply(MseLoss(choice), raised(input), target)


def l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", weight: Tensor | None = None
) -> Tensor:
    """The absolute differences. With a `weight` for each, the mean divides by the weights' sum."""
    difference, dtype = _difference("l1_loss", input, target)
    if weight is not None:
        return _weighted_mean("l1_loss", difference.abs(), weight, reduction, dtype)
    return _reduced("l1_loss", difference.abs(), reduction, dtype)


def _huber(difference: Tensor, delta: float) -> Tensor:
    near = difference.clamp(-delta, delta)
    return near * (difference - 0.5 * near)


def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Half the squared difference up to `delta`, and straight lines beyond; times `weight`."""
    difference, dtype = _difference("huber_loss", input, target)
    losses = _huber(difference, _positive("huber_loss", "delta", delta))
    if weight is not None:
        losses = losses * _matching("huber_loss", "weight", losses, weight)
    return _reduced("huber_loss", losses, reduction, dtype)


def smooth_l1_loss(
    input: Tensor, target: Tensor, *, reduction: str = "mean", beta: float = 1.0
) -> Tensor:
    """`l1_loss` with its corner rounded within `beta`."""
    if beta == 0:
        return l1_loss(input, target, reduction=reduction)
    difference, dtype = _difference("smooth_l1_loss", input, target)
    losses = _huber(difference, _positive("smooth_l1_loss", "beta", beta)) / beta
    return _reduced("smooth_l1_loss", losses, reduction, dtype)


def binary_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None = None, *, reduction: str = "mean"
) -> Tensor:
    """The cross entropy of probabilities, with logarithms held above -100; NaN outside [0, 1]."""
    name = "binary_cross_entropy"
    x, dtype = _wide(name, input, weight)
    losses = dispatch.apply(BinaryCrossEntropy(), x, _matching(name, "target", x, target))
    return _reduced(name, losses if weight is None else losses * weight, reduction, dtype)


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
    target = _matching(name, "target", x, target)
    positive = target if pos_weight is None else target * pos_weight
    losses = (target - 1.0) * logsigmoid(-x) - positive * logsigmoid(x)
    return _reduced(name, losses if weight is None else losses * weight, reduction, dtype)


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


def _by_class(logs: Tensor, axis: int, weight: Tensor | None) -> Tensor:
    return logs if weight is None else logs * weight.reshape(-1, *(1,) * (logs.ndim - axis - 1))


def _labelled(
    name: str,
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
    losses = -logs.gather(axis, labels.unsqueeze(axis)).reshape(shape)
    shares = counts.to(logs.dtype)
    if weight is not None:
        weight = weight.detach()  # As in PyTorch, it is a constant.
        picked = weight.index_select(0, labels.reshape(labels.numel())).reshape(shape)
        shares = where(counts, picked, 0.0)
    losses = losses * shares
    if smoothing:
        losses = losses * (1 - smoothing) - _by_class(logs, axis, weight).mean(axis) * smoothing
    losses = where(counts, losses, 0.0)
    if read_choice(name, "reduction", reduction, _REDUCTIONS) == "none":
        return losses
    return losses.sum() if reduction == "sum" else losses.sum() / shares.sum()


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
) -> Tensor:
    """Minus the log-probability of each target class; NaN for a class that is out of range."""
    dispatch.check_tensor("nll_loss", target)
    logs, dtype = _wide("nll_loss", input, weight)
    return _labelled("nll_loss", logs, target, weight, ignore_index, reduction, 0.0).to(dtype)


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

    Class numbers are (N, spatial). One that is out of range, and is not `ignore_index`, gives NaN.
    """
    name = "cross_entropy"
    dispatch.check_tensor(name, target)
    x, dtype = _wide(name, input, weight)
    if not 0 <= (smoothing := dispatch.as_number(f"{name}: label_smoothing", label_smoothing)) <= 1:
        raise OptionError(f"{name}: label_smoothing must be between 0 and 1; got {smoothing}")
    axis = _class_axis(name, x, weight)
    logs = log_softmax(x, axis)
    if target.shape != x.shape or not target.dtype.is_floating_point:
        return _labelled(name, logs, target, weight, ignore_index, reduction, smoothing).to(dtype)
    if smoothing:
        target = target.to(x.dtype) * (1 - smoothing) + smoothing / max(x.shape[axis], 1)
    return _reduced(name, -(_by_class(logs, axis, weight) * target).sum(axis), reduction, dtype)
