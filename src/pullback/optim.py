"""Optimisers."""

from collections.abc import Iterable
from typing import Any

from pullback.autodiff import dispatch
from pullback.autodiff.mode import no_grad
from pullback.dtypes import widened
from pullback.errors import DTypeError, OptionError
from pullback.ops.training import AdamCount, AdamUpdate
from pullback.tensors.core import Tensor

__all__ = ["Adam"]

Group = dict[str, Any]


class Adam:
    """Adam, as `torch.optim.Adam` computes it, in one pass over each parameter.

    `params` holds leaves, or dicts with "params" and their own options. Changes to
    `param_groups`, such as a new "lr", count from the next step. Half-precision parameters have
    float32 state.
    """

    def __init__(
        self,
        params: Iterable[Tensor] | Iterable[Group],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
    ) -> None:
        if isinstance(params, Tensor):
            raise DTypeError("Adam: params must be a list of tensors, such as [x]")
        given: list[Any] = list(params)
        if not given:
            raise OptionError("Adam: got no parameters")
        self.defaults: Group = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, dict[str, Tensor]] = {}
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Adds the leaves under "params", with options that replace the defaults."""
        params = param_group.get("params", ())
        params = [params] if isinstance(params, Tensor) else list(params)
        group = self.defaults | param_group | {"params": params}
        _hyperparameters(group)
        dispatch.check_tensor("Adam", *params)
        if len(set(params) - self.state.keys()) != len(params):
            raise OptionError("Adam: a parameter is given twice")
        self.state.update({parameter: _initial_state(parameter) for parameter in params})
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the parameters' gradients."""
        for parameter in self.state:
            is_cleared = set_to_none or parameter.grad is None
            parameter.grad = None if is_cleared else parameter.new_zeros(parameter.shape)

    @no_grad()
    def step(self) -> None:
        """Updates each parameter that has a gradient."""
        for group in self.param_groups:
            numbers = _hyperparameters(group)
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._update(parameter, parameter.grad, numbers)

    def _update(self, parameter: Tensor, grad: Tensor, numbers: list[float]) -> None:
        state = self.state[parameter]
        moments, device = (state["exp_avg"], state["exp_avg_sq"]), parameter._array.layout.device
        lr, *others = (dispatch.scalar(number, moments[0].dtype, device) for number in numbers)
        step, *scales = dispatch.apply_all(AdamCount(), (state["step"], lr, *others[:2]))
        results = dispatch.apply_all(AdamUpdate(), (parameter, grad, *moments, *scales, *others))
        for leaf, value in zip((parameter, *moments, state["step"]), (*results, step), strict=True):
            leaf.assign(value)


def _initial_state(parameter: Tensor) -> dict[str, Tensor]:
    if not parameter.is_leaf or not parameter.dtype.is_floating_point:
        raise OptionError("Adam: parameters must be float leaves; use .detach().requires_grad_()")
    dtype = widened(parameter.dtype)
    return {
        "step": parameter.new_zeros((), dtype=dtype),
        "exp_avg": parameter.new_zeros(parameter.shape, dtype=dtype),
        "exp_avg_sq": parameter.new_zeros(parameter.shape, dtype=dtype),
    }


def _hyperparameters(group: Group) -> list[float]:
    """A group's options, checked and in the form that the ops take."""
    lr, eps, decay = (
        dispatch.as_number("Adam", group[key]) for key in ("lr", "eps", "weight_decay")
    )
    if not (lr >= 0 and eps >= 0 and decay >= 0):
        raise OptionError(
            f"Adam: lr, eps and weight_decay must be at least 0; got {lr, eps, decay}"
        )
    betas = group["betas"]
    if not (isinstance(betas, tuple | list) and len(betas) == 2 and all(0 <= b < 1 for b in betas)):
        raise OptionError(f"Adam: betas must be two numbers in [0, 1); got {betas!r}")
    return [lr, 1 - betas[0], 1 - betas[1], eps, decay]
