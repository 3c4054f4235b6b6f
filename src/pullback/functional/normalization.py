"""Normalisation. Batch, group, instance and layer norm differ only in their axes.

A half-precision input may have float32 weights and running statistics, and gives a result of its
own dtype, under autocast too.
"""

import math

from pullback.autodiff import dispatch
from pullback.autodiff.fusing import fused
from pullback.autodiff.mode import no_grad
from pullback.dtypes import promote, widened
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional.arguments import Ints, read_flag, read_float, read_int, read_ints
from pullback.functional.autocast import raised
from pullback.functional.reduction import norm
from pullback.graph import Shape
from pullback.ops.arithmetic import Mul
from pullback.ops.elementwise import broadcast_shapes
from pullback.ops.normalization import Norm, Normalize, RunningMoments
from pullback.tensors.core import Tensor

__all__ = [
    "batch_norm", "cosine_similarity", "group_norm", "instance_norm", "layer_norm", "normalize",
]  # fmt: skip

Running = tuple[Tensor | None, Tensor | None]


def _check(where: str, input: Tensor, shape: Shape, **named: Tensor | None) -> None:
    """The named tensors must have `shape`, and a dtype that suits the input's."""
    if not input.dtype.is_floating_point:
        raise DTypeError(f"{where}: takes floats; got {input.dtype}")
    for name, x in named.items():
        if x is None:
            continue
        dispatch.check_tensor(where, x)
        if x.shape != shape:
            raise ShapeError(
                f"{where}: an input of shape {input.shape} needs a {name} of shape {shape}; "
                f"got {x.shape}"
            )
        if widened(x.dtype) is not widened(input.dtype):
            raise DTypeError(
                f"{where}: the {name} must have the input's dtype, or float32 beside a half type; "
                f"got a {input.dtype} input and a {x.dtype} {name}"
            )


def _read_channels(where: str, input: Tensor, least_rank: int = 2) -> int:
    dispatch.check_tensor(where, input)
    if input.ndim < least_rank:
        raise ShapeError(
            f"{where}: the input must be (N, C, spatial), with at least {least_rank} axes; "
            f"got shape {input.shape}"
        )
    return input.shape[1]


def _read_eps(where: str, eps: float) -> float:
    if not (number := read_float(where, "eps", eps)) >= 0:
        raise OptionError(f"{where}: eps must be at least 0; got {eps}")
    return number


def _affine(x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Shape) -> list[Tensor]:
    """The weight and the bias in `shape`, with 1 and 0 for those that are missing."""
    dtype, device = widened(x.dtype), x._array.layout.device
    return [
        dispatch.scalar(default, dtype, device) if given is None else _shaped(given, shape)
        for given, default in ((weight, 1.0), (bias, 0.0))
    ]


def _shaped(x: Tensor, shape: Shape) -> Tensor:
    """A view that changes nothing would still cost a small call a third of its time."""
    return x if x.shape == shape else x.reshape(shape)


def _channel_norm(
    where: str,
    input: Tensor,
    axes: Shape,
    running: Running,
    weight: Tensor | None,
    bias: Tensor | None,
    use_input_stats: bool,
    momentum: float | Tensor,
    eps: float,
) -> Tensor:
    """Normalises each channel over `axes`, or by its running statistics."""
    (mean, variance), eps = running, _read_eps(where, eps)
    named = {"running_mean": mean, "running_var": variance, "weight": weight, "bias": bias}
    _check(where, input, input.shape[1:2], **named)
    if (mean is None) != (variance is None) or (mean is None and not use_input_stats):
        raise OptionError(f"{where}: needs running_mean and running_var; in training, or neither")
    shape = (input.shape[1], *(1,) * (input.ndim - 2))
    affine = _affine(input, weight, bias, shape)
    if not use_input_stats:
        assert mean is not None
        assert variance is not None
        inverse_std = (variance.to(widened(variance.dtype)) + eps).rsqrt().reshape(shape)
        return dispatch.apply(Normalize(), input, mean.reshape(shape), inverse_std, *affine)
    if (count := math.prod(input.shape[axis] for axis in axes)) == 1:
        raise ShapeError(
            f"{where}: statistics need more than one value for each channel; got an input of "
            f"shape {input.shape}. Is the module in training mode by mistake?"
        )
    out, *moments, _ = dispatch.apply_all(Norm(axes, eps), (input, *affine))
    if mean is not None and variance is not None and input.numel():
        _update(where, (mean, variance), moments, momentum, count)
    return out


@no_grad()
def _update(
    where: str, running: tuple[Tensor, Tensor], moments: list[Tensor], rate: object, count: int
) -> None:
    dtype, device = moments[0].dtype, moments[0]._array.layout.device
    if not isinstance(rate, Tensor):
        rate = dispatch.scalar(dispatch.as_number(f"{where}: momentum", rate), dtype, device)
    by_sample = [x.detach().reshape(x.shape[:2]) for x in moments]
    news = [x.reshape(-1) if len(x) == 1 else x.mean(0) for x in by_sample]
    inputs = (*running, *news, rate, dispatch.scalar(count / (count - 1), dtype, device))
    for leaf, value in zip(running, dispatch.apply_all(RunningMoments(), inputs), strict=True):
        leaf.assign(value)


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel of (N, C, spatial): in `training`, over the batch.

    That moves the running statistics, by `assign`. Outside training it uses them.
    """
    _read_channels("batch_norm", input)
    axes, running = (0, *range(2, input.ndim)), (running_mean, running_var)
    training = read_flag("batch_norm", "training", training)
    return _channel_norm("batch_norm", input, axes, running, weight, bias, training, momentum, eps)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float | Tensor = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel of each sample of (N, C, spatial)."""
    _read_channels("instance_norm", input, 3)
    axes, running = tuple(range(2, input.ndim)), (running_mean, running_var)
    options = (read_flag("instance_norm", "use_input_stats", use_input_stats), momentum, eps)
    return _channel_norm("instance_norm", input, axes, running, weight, bias, *options)


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each group of channels of each sample of (N, C, spatial)."""
    channels = _read_channels("group_norm", input)
    groups = read_int("group_norm", "num_groups", num_groups)
    if groups < 1 or channels % groups:
        raise ShapeError(
            f"group_norm: num_groups must divide the channels of shape {input.shape}; got {groups}"
        )
    _check("group_norm", input, (channels,), weight=weight, bias=bias)
    x = input.reshape(len(input), groups, channels // groups, *input.shape[2:])
    shape = (groups, channels // groups, *(1,) * (input.ndim - 2))
    # Weights of this shape, even if all are 1, tell the op where the channels are.
    affine = (term if term.ndim else term.expand(shape) for term in _affine(x, weight, bias, shape))
    op = Norm(tuple(range(2, x.ndim)), _read_eps("group_norm", eps))
    return dispatch.apply(op, x, *affine).reshape(input.shape)


def layer_norm(
    input: Tensor,
    normalized_shape: Ints,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises over the last axes, which have `normalized_shape`."""
    dispatch.check_tensor("layer_norm", input)
    shape = read_ints("layer_norm", "normalized_shape", normalized_shape)
    if not shape or input.shape[-len(shape) :] != shape:
        raise ShapeError(
            f"layer_norm: the input's shape must end in normalized_shape {shape}, of one axis or "
            f"more; got {input.shape}"
        )
    _check("layer_norm", input, shape, weight=weight, bias=bias)
    op = Norm(tuple(range(input.ndim - len(shape), input.ndim)), _read_eps("layer_norm", eps))
    return dispatch.apply(op, input, *_affine(input, weight, bias, shape))


@fused
def normalize(input: Tensor, p: float = 2.0, dim: Ints = 1, eps: float = 1e-12) -> Tensor:
    """Divides by the p-norm over `dim`, or by `eps` if that is larger."""
    dispatch.check_tensor("normalize", input)
    input = raised(input)
    x = input.to(widened(input.dtype))  # float16 holds neither a long length nor `eps`.
    return (x / norm(x, p, dim, keepdim=True).clamp_min(eps)).to(input.dtype)


@fused
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`. A length counts as at least `eps`."""
    dispatch.check_tensor("cosine_similarity", x1, x2)
    shape = broadcast_shapes(Mul(), (x1.shape, x2.shape))
    pair = raised(x1), raised(x2)
    a, b = (normalize(x.to(widened(x.dtype)).expand(shape), 2, dim, eps) for x in pair)
    return (a * b).sum(dim).to(promote(pair[0].dtype, pair[1].dtype))
