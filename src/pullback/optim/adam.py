"""Adam and AdamW."""

from collections.abc import Mapping
from typing import Any

from pullback.autodiff import dispatch
from pullback.errors import OptionError
from pullback.ops.training import AdamCount, AdamUpdate
from pullback.optim.fused import FusedOptimizer, LiveGroup, assign_all, check_not_negative
from pullback.optim.optimizer import Group, Params
from pullback.tensors.core import Tensor

_MOMENTS = ("exp_avg", "exp_avg_sq", "max_exp_avg_sq")


class Adam(FusedOptimizer):
    """Adam, as `torch.optim.Adam` computes it, in one pass over each parameter.

    `foreach`, `fused` and `capturable` choose among PyTorch's kernels, and change nothing here.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        decoupled_weight_decay: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        defaults = {
            "lr": lr,
            "betas": betas,
            "eps": eps,
            "weight_decay": weight_decay,
            "amsgrad": amsgrad,
            "maximize": maximize,
            "decoupled_weight_decay": decoupled_weight_decay,
        }
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        check_not_negative(self._name, group, "lr", "eps", "weight_decay")
        betas = group["betas"]
        is_pair = isinstance(betas, tuple | list) and len(betas) == 2
        if not (is_pair and all(0 <= dispatch.as_number(self._name, b) < 1 for b in betas)):
            raise OptionError(f"{self._name}: betas must be two numbers in [0, 1); got {betas!r}")

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return ("step", *_MOMENTS[: 3 if group["amsgrad"] else 2])

    def _update(self, group: LiveGroup, parameters: list[Tensor]) -> None:
        op = AdamUpdate(*group.flags("decoupled_weight_decay", "maximize", "amsgrad"))
        lr, eps = group.number(lambda g: g["lr"]), group.number(lambda g: g["eps"])
        rates = group.number(lambda g: 1 - g["betas"][0]), group.number(lambda g: 1 - g["betas"][1])
        decay = group.number(lambda g: g["weight_decay"] * (g["lr"] if op.decoupled else 1))
        counted = self.state[parameters[0]]["step"]
        step, *scales = dispatch.apply_all(AdamCount(), (counted, lr, *rates))
        for parameter in parameters:
            state, grad = self.state[parameter], parameter.grad
            assert grad is not None
            moments = [state[name] for name in _MOMENTS[: 2 + op.amsgrad]]
            inputs = (parameter, grad, *moments, *scales, *rates, eps, decay)
            assign_all((parameter, *moments[:2]), dispatch.apply_all(op, inputs))
            if op.amsgrad:
                moments[2].assign(moments[2].maximum(moments[1]))
            self._set_count(parameter, step)


class AdamW(Adam):
    """Adam whose weight decay shrinks the parameters, and stays out of the moments."""

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
        capturable: bool = False,
    ) -> None:
        options = (lr, betas, eps, weight_decay, amsgrad)
        super().__init__(params, *options, maximize=maximize, decoupled_weight_decay=True)

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """As in PyTorch, the decay stays decoupled even if the state is Adam's."""
        super().load_state_dict(state_dict)
        for group in self.param_groups:
            group["decoupled_weight_decay"] = True
