"""Gradient clipping. It runs on the device, so it neither waits for a GPU nor hinders `pb.jit`."""

import math
from collections.abc import Iterable

from pullback.autodiff import dispatch
from pullback.autodiff.mode import no_grad
from pullback.dtypes import widened
from pullback.errors import AutodiffError, OptionError
from pullback.functional.creation import zeros
from pullback.functional.shaping import stack
from pullback.tensors.core import Tensor

__all__ = ["clip_grad_norm_", "clip_grad_value_"]


@no_grad()
def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float | Tensor,
    norm_type: float | str = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales the gradients so that their norm, as one vector, is at most `max_norm`.

    Returns the norm that they had, in float32 for half types. Only `error_if_nonfinite` reads it
    on the host, so a jitted function cannot ask for that.
    """
    order = math.inf if norm_type == "inf" else dispatch.as_number("clip_grad_norm_", norm_type)
    if not order > 0:
        raise OptionError(f"clip_grad_norm_: norm_type must be above 0; got {norm_type}")
    grads = _gradients("clip_grad_norm_", parameters, max_norm)
    if not grads:
        return zeros(())
    parts = [grad.to(widened(grad.dtype)).norm(order) for grad in grads.values()]
    norm: Tensor = stack([part.to(parts[0].device) for part in parts]).norm(order)
    if error_if_nonfinite and not norm.isfinite():
        raise AutodiffError(f"clip_grad_norm_: the gradients' norm is {norm.item()}")
    scale = (max_norm / (norm + 1e-6)).clamp(max=1.0)
    for parameter, grad in grads.items():
        parameter.grad = (grad * scale.to(grad.device)).to(grad.dtype)
    return norm


@no_grad()
def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float | Tensor, foreach: bool | None = None
) -> None:
    """Holds each element of each gradient between -`clip_value` and `clip_value`."""
    for parameter, grad in _gradients("clip_grad_value_", parameters, clip_value).items():
        parameter.grad = grad.clamp(-clip_value, clip_value).to(grad.dtype)


def _gradients(
    where: str, parameters: Tensor | Iterable[Tensor], limit: float | Tensor
) -> dict[Tensor, Tensor]:
    if not isinstance(limit, Tensor) and not dispatch.as_number(where, limit) >= 0:
        raise OptionError(f"{where}: the limit must be at least 0; got {limit}")
    if isinstance(parameters, Tensor) or not isinstance(parameters, Iterable):
        parameters = [parameters]
    listed = list(parameters)
    dispatch.check_tensor(where, *listed)
    return {x: x.grad for x in listed if x.grad is not None and x.numel()}
