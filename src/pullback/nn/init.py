"""Initialisation, as in `torch.nn.init`. Each function changes a tensor in place."""

import math

from pullback.autodiff import dispatch
from pullback.autodiff.mode import no_grad
from pullback.dtypes import Number
from pullback.errors import ShapeError
from pullback.functional.arguments import read_choice
from pullback.tensors.core import Tensor

__all__ = [
    "calculate_gain", "constant_", "kaiming_normal_", "kaiming_uniform_", "normal_", "ones_",
    "uniform_", "xavier_normal_", "xavier_uniform_", "zeros_",
]  # fmt: skip

_PLAIN = ("linear", "sigmoid", *(f"conv{kind}{n}d" for kind in ("", "_transpose") for n in "123"))
_GAINS = dict.fromkeys(_PLAIN, 1.0) | {"tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


@no_grad()
def constant_(tensor: Tensor, val: Number) -> Tensor:
    """Fills with `val`."""
    dispatch.check_tensor("constant_", tensor)
    return tensor.fill_(val)


def zeros_(tensor: Tensor) -> Tensor:
    """Fills with 0."""
    return constant_(tensor, 0)


def ones_(tensor: Tensor) -> Tensor:
    """Fills with 1."""
    return constant_(tensor, 1)


@no_grad()
def uniform_(tensor: Tensor, a: float = 0.0, b: float = 1.0) -> Tensor:
    """Draws uniformly between `a` and `b`."""
    dispatch.check_tensor("uniform_", tensor)
    return tensor.uniform_(a, b)


@no_grad()
def normal_(tensor: Tensor, mean: float = 0.0, std: float = 1.0) -> Tensor:
    """Draws from a normal distribution."""
    dispatch.check_tensor("normal_", tensor)
    return tensor.normal_(mean, std)


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor that keeps a variance through `nonlinearity`. `param` is a leaky slope."""
    read_choice("calculate_gain", "nonlinearity", nonlinearity, (*_GAINS, "leaky_relu"))
    slope = 0.01 if param is None else param
    return _GAINS.get(nonlinearity) or math.sqrt(2 / (1 + slope**2))


def _fans(where: str, tensor: Tensor) -> dict[str, int]:
    dispatch.check_tensor(where, tensor)
    if tensor.ndim < 2:
        raise ShapeError(f"{where}: a weight has at least 2 axes; got shape {tensor.shape}")
    outputs, inputs = (max(size * math.prod(tensor.shape[2:]), 1) for size in tensor.shape[:2])
    return {"fan_in": inputs, "fan_out": outputs}


def _kaiming_std(where: str, tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    fans = _fans(where, tensor)
    fan = fans[read_choice(where, "mode", mode, tuple(fans))]
    return calculate_gain(nonlinearity, a) / math.sqrt(fan)


def _xavier_std(where: str, tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / sum(_fans(where, tensor).values()))


def _uniform_with_std(tensor: Tensor, std: float) -> Tensor:
    return uniform_(tensor, -math.sqrt(3) * std, math.sqrt(3) * std)


def kaiming_uniform_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Draws uniformly, with a standard deviation of gain / √fan. `a` is a leaky slope."""
    return _uniform_with_std(
        tensor, _kaiming_std("kaiming_uniform_", tensor, a, mode, nonlinearity)
    )


def kaiming_normal_(
    tensor: Tensor, a: float = 0, mode: str = "fan_in", nonlinearity: str = "leaky_relu"
) -> Tensor:
    """Draws normally, with a standard deviation of gain / √fan. `a` is a leaky slope."""
    return normal_(tensor, 0.0, _kaiming_std("kaiming_normal_", tensor, a, mode, nonlinearity))


def xavier_uniform_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Draws uniformly, with a standard deviation of gain · √(2 / (fan in + fan out))."""
    return _uniform_with_std(tensor, _xavier_std("xavier_uniform_", tensor, gain))


def xavier_normal_(tensor: Tensor, gain: float = 1.0) -> Tensor:
    """Draws normally, with a standard deviation of gain · √(2 / (fan in + fan out))."""
    return normal_(tensor, 0.0, _xavier_std("xavier_normal_", tensor, gain))
