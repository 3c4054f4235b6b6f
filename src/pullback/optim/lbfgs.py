"""L-BFGS."""

from collections.abc import Callable
from typing import Any

import numpy as np

from pullback.autodiff import dispatch
from pullback.autodiff.mode import enable_grad, is_staging, no_grad
from pullback.autodiff.trees import map_leaves
from pullback.dtypes import promote_all, widened
from pullback.errors import AutodiffError, OptionError
from pullback.functional.arguments import read_int
from pullback.functional.creation import zeros_like
from pullback.functional.shaping import cat, stack
from pullback.optim.fused import check_not_negative
from pullback.optim.line_search import Trial, strong_wolfe
from pullback.optim.optimizer import Group, Optimizer, Params, State
from pullback.tensors.core import Tensor

_LEAST_CURVATURE = 1e-10
"""A step along which the slope rose by less says nothing safe about the Hessian."""


class LBFGS(Optimizer):
    """Limited-memory BFGS, as `torch.optim.LBFGS` computes it, for one group of parameters.

    `step` takes a closure that clears the gradients, calls `backward` and returns the loss. It
    branches on values, so `jit` can compile that closure, but not `step` itself.
    """

    def __init__(
        self,
        params: Params,
        lr: float = 1,
        max_iter: int = 20,
        max_eval: int | None = None,
        tolerance_grad: float = 1e-7,
        tolerance_change: float = 1e-9,
        history_size: int = 100,
        line_search_fn: str | None = None,
    ) -> None:
        iterations = read_int("LBFGS", "max_iter", max_iter)
        defaults = {
            "lr": lr,
            "max_iter": max_iter,
            "max_eval": iterations * 5 // 4 if max_eval is None else max_eval,
            "tolerance_grad": tolerance_grad,
            "tolerance_change": tolerance_change,
            "history_size": history_size,
            "line_search_fn": line_search_fn,
        }
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        """Takes the one group."""
        if self.param_groups:
            raise OptionError("LBFGS: takes only one group of parameters")
        super().add_param_group(param_group)

    def _check(self, group: Group) -> None:
        check_not_negative(self._name, group, "lr", "max_iter", "max_eval")
        if read_int("LBFGS", "history_size", group["history_size"]) < 1:
            raise OptionError(
                f"LBFGS: history_size must be at least 1; got {group['history_size']}"
            )
        if (search := group["line_search_fn"]) not in (None, "strong_wolfe"):
            raise OptionError(
                f"LBFGS: line_search_fn must be 'strong_wolfe' or None; got {search!r}"
            )

    def _read_state(self, parameter: Tensor, saved: State, group: Group) -> State:
        def read(x: Any) -> Any:
            if not isinstance(x, Tensor):
                return x
            return x.detach().to(parameter.device).clone() if x.shape else x.item()

        state: State = map_leaves(read, saved)
        return state

    @no_grad
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Takes up to `max_iter` steps, and returns the loss from before the first."""
        dispatch.check_callable("LBFGS.step", closure)
        if is_staging():
            raise AutodiffError("LBFGS: step branches on values; compile its closure instead")
        (group,), evaluate = self.param_groups, enable_grad(closure)  # type: ignore[arg-type]
        state, first_loss = self.state[group["params"][0]], evaluate()
        loss, grad, calls = float(first_loss), self._flat_grad(), 1
        state["func_evals"] = state.get("func_evals", 0) + 1
        for number in range(1, group["max_iter"] + 1):
            if grad.abs().max().item() <= group["tolerance_grad"]:
                break
            direction, length = self._next_direction(state, grad)
            state.update(d=direction, t=length, prev_flat_grad=grad, prev_loss=loss)
            start = Trial(0.0, loss, grad.dot(direction).item(), grad)
            if start.slope > -group["tolerance_change"]:
                break
            found, count = self._move(
                evaluate,
                start,
                length,
                direction,
                group["max_eval"] - calls,
                number == group["max_iter"],
            )
            loss, grad, calls = found.loss, found.grad, calls + count
            state.update(t=found.length, func_evals=state["func_evals"] + count)
            change = min(direction.abs().max().item() * abs(found.length), abs(loss - start.loss))
            if calls >= group["max_eval"] or change < group["tolerance_change"]:
                break
        return first_loss

    def _flat(self, tensors: list[Tensor]) -> Tensor:
        dtype = widened(promote_all(x.dtype for x in tensors))
        return cat([x.flatten() for x in tensors]).to(dtype)

    def _flat_grad(self) -> Tensor:
        return self._flat([zeros_like(x) if x.grad is None else x.grad for x in self._parameters()])

    def _next_direction(self, state: State, grad: Tensor) -> tuple[Tensor, float]:
        """And the first length to try along it."""
        (group,), state["n_iter"] = self.param_groups, state.get("n_iter", 0) + 1
        if state["n_iter"] == 1:
            state.update(old_dirs=[], old_stps=[], H_diag=1.0)
            return -grad, min(1.0, 1 / grad.abs().sum().item()) * group["lr"]
        change, step = grad - state["prev_flat_grad"], state["d"] * state["t"]
        curvature, square = (stack([step, change]) @ change).tolist()
        if curvature > _LEAST_CURVATURE:
            state["old_dirs"] = [*state["old_dirs"], change][-group["history_size"] :]
            state["old_stps"] = [*state["old_stps"], step][-group["history_size"] :]
            state["H_diag"] = curvature / square
        return _times_inverse_hessian(state, -grad), group["lr"]

    def _move(
        self,
        evaluate: Callable[[], Any],
        start: Trial,
        length: float,
        direction: Tensor,
        most_calls: int,
        is_last: bool,
    ) -> tuple[Trial, int]:
        """Moves the parameters along a direction. Gives where they end, and the closure's calls."""
        parameters = self._parameters()
        origin = self._flat(parameters)

        def place(length: float) -> None:
            parts = origin.add(direction, alpha=length).split([x.numel() for x in parameters])
            for x, part in zip(parameters, parts, strict=True):
                x.copy_(part.reshape(x.shape))

        def attempt(length: float) -> Trial:
            place(length)
            loss, grad = float(evaluate()), self._flat_grad()
            return Trial(length, loss, grad.dot(direction).item(), grad)

        if self.param_groups[0]["line_search_fn"] is None and not is_last:
            return attempt(length), 1
        found, calls = start._replace(length=length), 0
        if self.param_groups[0]["line_search_fn"] is not None:
            found, calls = strong_wolfe(
                attempt, start, length, direction.abs().max().item(), most_calls
            )
        place(found.length)
        return found, calls


def _times_inverse_hessian(state: State, vector: Tensor) -> Tensor:
    """The two-loop recursion, with each loop as a triangular system that the host solves.

    So the device runs five products however long the history is, and not four ops for each pair.
    """
    scale: float = state["H_diag"]
    if not state["old_stps"]:
        return vector * scale
    steps, changes = stack(state["old_stps"]), stack(state["old_dirs"])
    upper = np.triu((steps @ changes.T).numpy().astype(np.float64))
    first = np.linalg.solve(upper, (steps @ vector).numpy())
    scaled = (vector - vector.new_tensor(first) @ changes) * scale
    second = np.linalg.solve(upper.T, upper.diagonal() * first - (changes @ scaled).numpy())
    return scaled + vector.new_tensor(second) @ steps
