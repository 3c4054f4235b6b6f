"""Stochastic gradient descent."""

from pullback.autodiff import dispatch
from pullback.errors import OptionError
from pullback.ops.training import MomentumCount, MomentumUpdate, SgdUpdate
from pullback.optim.fused import FusedOptimizer, LiveGroup, assign_all, check_not_negative
from pullback.optim.optimizer import Group, Params
from pullback.tensors.core import Tensor


class SGD(FusedOptimizer):
    """Gradient descent with momentum, as `torch.optim.SGD` computes it, in one pass.

    `foreach` and `fused` choose among PyTorch's kernels, and change nothing here.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1e-3,
        momentum: float = 0.0,
        dampening: float = 0.0,
        weight_decay: float = 0.0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        fused: bool | None = None,
    ) -> None:
        defaults = {
            "lr": lr,
            "momentum": momentum,
            "dampening": dampening,
            "weight_decay": weight_decay,
            "nesterov": nesterov,
            "maximize": maximize,
        }
        super().__init__(params, defaults)

    def _check(self, group: Group) -> None:
        check_not_negative(self._name, group, "lr", "momentum", "weight_decay")
        momentum = group["momentum"]
        dampening = dispatch.as_number(f"{self._name}: dampening", group["dampening"])
        if group["nesterov"] and (momentum == 0 or dampening != 0):
            raise OptionError(
                f"{self._name}: nesterov needs momentum above 0 and no dampening; "
                f"got {momentum} and {dampening}"
            )

    def _state_names(self, group: Group) -> tuple[str, ...]:
        return ("step", "momentum_buffer") if group["momentum"] else ()

    def _update(self, group: LiveGroup, parameters: list[Tensor]) -> None:
        has_momentum, maximize, nesterov = group.flags("momentum", "maximize", "nesterov")
        numbers = [group.number(lambda g: g["lr"]), group.number(lambda g: g["weight_decay"])]
        if has_momentum:
            counted = self.state[parameters[0]]["step"]
            intake = group.number(lambda g: 1 - g["dampening"])
            step, intake = dispatch.apply_all(MomentumCount(), (counted, intake))
            numbers += [group.number(lambda g: g["momentum"]), intake]
        op = MomentumUpdate(maximize, nesterov) if has_momentum else SgdUpdate(maximize)
        for parameter in parameters:
            state, grad = self.state[parameter], parameter.grad
            assert grad is not None
            kept = [state["momentum_buffer"]] if has_momentum else []
            results = dispatch.apply_all(op, (parameter, grad, *kept, *numbers))
            assign_all((parameter, *kept), results)
            if has_momentum:
                self._set_count(parameter, step)
