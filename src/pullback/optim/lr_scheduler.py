"""Schedules for learning rates, with the arguments and the values of PyTorch's.

As there, a schedule changes the rate that it finds. So two on one optimiser multiply, and a rate
that is set by hand is carried on from.
"""

import bisect
import collections
import copy
import itertools
import math
import types
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from pullback.autodiff import dispatch, live
from pullback.errors import DTypeError, OptionError
from pullback.functional.arguments import read_float, read_int, read_ints
from pullback.optim.optimizer import Optimizer, check_not_in_jit

__all__ = [
    "CosineAnnealingLR", "ExponentialLR", "LRScheduler", "LambdaLR", "LinearLR", "MultiStepLR",
    "SequentialLR", "StepLR",
]  # fmt: skip


class LRScheduler:
    """The base of the schedules. A new one defines `get_lr`."""

    _unsaved: tuple[str, ...] = ("optimizer",)

    def __init__(self, optimizer: Optimizer, last_epoch: int = -1) -> None:
        name = type(self).__name__
        check_not_in_jit(name)
        if not isinstance(optimizer, Optimizer):
            raise DTypeError(f"{name}: takes an optimiser; got {type(optimizer).__name__}")
        for group in optimizer.param_groups:
            if last_epoch != -1 and "initial_lr" not in group:
                raise OptionError(f"{name}: to resume, load the optimiser's state first")
            group.setdefault("initial_lr", group["lr"])
        self.optimizer = optimizer
        self.base_lrs: list[float] = [group["initial_lr"] for group in optimizer.param_groups]
        self.last_epoch = read_int(name, "last_epoch", last_epoch) + 1
        self._begin()

    def get_lr(self) -> list[float]:
        """Each group's rate for step number `last_epoch`."""
        raise NotImplementedError(f"{type(self).__name__} must define get_lr")

    def get_last_lr(self) -> list[float]:
        """The rates that this schedule last set."""
        return [live.varying(lambda at=at: self._last_lr[at]) for at in range(len(self._last_lr))]  # type: ignore[misc]

    def step(self) -> None:
        """Sets the next rates. Call it after the optimiser's step, in or out of `pb.jit`."""
        live.effect(self._advance)

    def state_dict(self) -> dict[str, Any]:
        """A snapshot, in plain numbers and lists."""
        return copy.deepcopy({k: v for k, v in vars(self).items() if k not in self._unsaved})

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores a snapshot. The optimiser's own may be loaded before or after."""
        self._check_state(state_dict)
        # Making a schedule changes the rates. Unless they were loaded since, undo that.
        were_ours = self._rates() == self._last_lr
        self._restore(state_dict)
        if were_ours:
            self._set(self._last_lr)

    def _begin(self) -> None:
        """Sets the first rates. One that resumes finds its rates in the optimiser."""
        self._set(self.get_lr() if self.last_epoch == 0 else self._rates())

    def _advance(self) -> None:
        self.last_epoch += 1
        self._set(self.get_lr())

    def _rates(self) -> list[float]:
        return [group["lr"] for group in self.optimizer.param_groups]

    def _set(self, rates: Sequence[float]) -> None:
        # As in PyTorch, a group that was added later has no base rate, and may be left out.
        for group, rate in zip(self.optimizer.param_groups, rates, strict=False):
            group["lr"] = rate
        self._last_lr = self._rates()

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        where = f"{type(self).__name__}.load_state_dict"
        given = state_dict.keys() if isinstance(state_dict, Mapping) else set()
        if missing := self.state_dict().keys() - given - {"base_lrs", "lr_lambdas"}:
            raise OptionError(f"{where}: the state lacks {', '.join(sorted(missing))}")
        if (saved := len(state_dict["_last_lr"])) > (groups := len(self._rates())):
            raise OptionError(f"{where}: the state has {saved} groups, and the optimiser {groups}")

    def _restore(self, state_dict: Mapping[str, Any]) -> None:
        for key in state_dict.keys() - self._unsaved:
            setattr(self, key, copy.deepcopy(state_dict[key]))


class _Decay(LRScheduler):
    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int) -> None:
        self.gamma = read_float(type(self).__name__, "gamma", gamma)
        if not self.gamma >= 0:
            raise OptionError(f"{type(self).__name__}: gamma must be at least 0; got {gamma}")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        return [rate * self.gamma ** self._decays() for rate in self._rates()]

    def _decays(self) -> int:
        """How many times this step multiplies by `gamma`."""
        raise NotImplementedError


class ExponentialLR(_Decay):
    """Multiplies the rate by `gamma` at each step."""

    def __init__(self, optimizer: Optimizer, gamma: float, last_epoch: int = -1) -> None:
        super().__init__(optimizer, gamma, last_epoch)

    def _decays(self) -> int:
        return self.last_epoch > 0


class StepLR(_Decay):
    """Multiplies the rate by `gamma` once in `step_size` steps."""

    def __init__(
        self, optimizer: Optimizer, step_size: int, gamma: float = 0.1, last_epoch: int = -1
    ) -> None:
        self.step_size = read_int("StepLR", "step_size", step_size)
        if self.step_size < 1:
            raise OptionError(f"StepLR: step_size must be at least 1; got {step_size}")
        super().__init__(optimizer, gamma, last_epoch)

    def _decays(self) -> int:
        return self.last_epoch > 0 and self.last_epoch % self.step_size == 0


class MultiStepLR(_Decay):
    """Multiplies the rate by `gamma` at each of the steps in `milestones`."""

    def __init__(
        self,
        optimizer: Optimizer,
        milestones: Iterable[int],
        gamma: float = 0.1,
        last_epoch: int = -1,
    ) -> None:
        self.milestones = list(read_ints("MultiStepLR", "milestones", milestones))
        super().__init__(optimizer, gamma, last_epoch)

    def _decays(self) -> int:
        return collections.Counter(self.milestones)[self.last_epoch]  # PyTorch saves a Counter.


class CosineAnnealingLR(LRScheduler):
    """Half a cosine, from the first rate down to `eta_min` in `T_max` steps, and then up again."""

    def __init__(
        self,
        optimizer: Optimizer,
        T_max: int,  # noqa: N803
        eta_min: float = 0.0,
        last_epoch: int = -1,
    ) -> None:
        self.T_max = dispatch.as_number("CosineAnnealingLR: T_max", T_max)
        self.eta_min = dispatch.as_number("CosineAnnealingLR: eta_min", eta_min)
        if not (T_max > 0 and eta_min >= 0):
            raise OptionError(
                "CosineAnnealingLR: T_max must be above 0 and eta_min at least 0; "
                f"got {T_max} and {eta_min}"
            )
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        if self.last_epoch == 0:
            return self._rates()
        low = self.eta_min
        before, now = (
            (1 + math.cos(math.pi * step / self.T_max)) / 2
            for step in (self.last_epoch - 1, self.last_epoch)
        )
        if before == 0:  # From the bottom there is no ratio to go by.
            pairs = zip(self._rates(), self.base_lrs, strict=False)
            return [rate + (base - low) * now for rate, base in pairs]
        return [now / before * (rate - low) + low for rate in self._rates()]


class LinearLR(LRScheduler):
    """A warm-up: the rate's factor goes from `start_factor` to `end_factor` in `total_iters`."""

    def __init__(
        self,
        optimizer: Optimizer,
        start_factor: float = 1 / 3,
        end_factor: float = 1.0,
        total_iters: int = 5,
        last_epoch: int = -1,
    ) -> None:
        self.start_factor, self.end_factor, self.total_iters = (
            dispatch.as_number("LinearLR", x) for x in (start_factor, end_factor, total_iters)
        )
        if not (0 < start_factor <= 1 and 0 <= end_factor <= 1 and total_iters >= 0):
            raise OptionError(
                "LinearLR: start_factor must be in (0, 1], end_factor in [0, 1] and total_iters "
                f"at least 0; got {start_factor}, {end_factor} and {total_iters}"
            )
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        before = self._factor(self.last_epoch - 1) if self.last_epoch else 1.0
        change = self._factor(self.last_epoch) / before if before else 1.0
        return [rate * change for rate in self._rates()]

    def _factor(self, step: int) -> float:
        done = min(step / self.total_iters, 1) if self.total_iters else 0
        return self.start_factor * (1 - done) + self.end_factor * done


class LambdaLR(LRScheduler):
    """The first rate times `lr_lambda(step)`. Give one function, or one for each group."""

    _unsaved = ("optimizer", "lr_lambdas")

    def __init__(
        self,
        optimizer: Optimizer,
        lr_lambda: Callable[[int], float] | Sequence[Callable[[int], float]],
        last_epoch: int = -1,
    ) -> None:
        groups = len(getattr(optimizer, "param_groups", ()))
        self.lr_lambdas = [*lr_lambda] if isinstance(lr_lambda, Sequence) else [lr_lambda] * groups
        if len(self.lr_lambdas) != groups or not all(map(callable, self.lr_lambdas)):
            raise OptionError(f"LambdaLR: takes a function, or a list of {groups}; got {lr_lambda}")
        super().__init__(optimizer, last_epoch)

    def get_lr(self) -> list[float]:
        pairs = zip(self.base_lrs, self.lr_lambdas, strict=True)
        return [base * factor(self.last_epoch) for base, factor in pairs]

    def state_dict(self) -> dict[str, Any]:
        """It holds the attributes of each `lr_lambda` that is an object."""
        held = [copy.deepcopy(_attributes(factor)) or None for factor in self.lr_lambdas]
        return super().state_dict() | {"lr_lambdas": held}

    def _begin(self) -> None:
        self._set(self.get_lr())

    def _restore(self, state_dict: Mapping[str, Any]) -> None:
        super()._restore(state_dict)
        for factor, held in zip(self.lr_lambdas, state_dict.get("lr_lambdas", ()), strict=False):
            _attributes(factor).update(copy.deepcopy(held or {}))


def _attributes(factor: object) -> dict[str, Any]:
    is_function = isinstance(factor, types.FunctionType) or hasattr(factor, "__wrapped__")
    return {} if is_function else getattr(factor, "__dict__", {})


class SequentialLR(LRScheduler):
    """Schedules in turn. Each starts from the first rate, at its step in `milestones`."""

    _unsaved = ("optimizer", "_schedulers")

    def __init__(
        self,
        optimizer: Optimizer,
        schedulers: Sequence[LRScheduler],
        milestones: Sequence[int],
        last_epoch: int = -1,
    ) -> None:
        self._schedulers = list(schedulers)
        self._milestones = list(read_ints("SequentialLR", "milestones", milestones))
        if not all(getattr(x, "optimizer", None) is optimizer for x in self._schedulers):
            raise OptionError("SequentialLR: every schedule must belong to the same optimiser")
        is_rising = all(a <= b for a, b in itertools.pairwise([0, *self._milestones]))
        if len(self._milestones) != len(self._schedulers) - 1 or not is_rising:
            raise OptionError(
                f"SequentialLR: {len(self._schedulers)} schedules need one milestone fewer, in "
                f"rising order; got {self._milestones}"
            )
        super().__init__(optimizer, last_epoch)

    def state_dict(self) -> dict[str, Any]:
        return super().state_dict() | {"_schedulers": [x.state_dict() for x in self._schedulers]}

    def _begin(self) -> None:
        steps, self.last_epoch = self.last_epoch, 0
        self._restart(self._current())
        for _ in range(steps):
            self._advance()

    def _advance(self) -> None:
        self.last_epoch += 1
        if self.last_epoch in self._milestones:
            self._restart(self._current())
        else:
            self._current()._advance()
            self._set(self._rates())

    def _current(self) -> LRScheduler:
        return self._schedulers[bisect.bisect_right(self._milestones, self.last_epoch)]

    def _restart(self, scheduler: LRScheduler) -> None:
        self._set(scheduler.base_lrs)
        scheduler.last_epoch = 0
        scheduler._begin()
        self._set(self._rates())

    def _check_state(self, state_dict: Mapping[str, Any]) -> None:
        super()._check_state(state_dict)
        if (saved := len(state_dict["_schedulers"])) != len(self._schedulers):
            raise OptionError(
                f"SequentialLR.load_state_dict: needs {len(self._schedulers)} states; got {saved}"
            )
        for scheduler, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler._check_state(state)

    def _restore(self, state_dict: Mapping[str, Any]) -> None:
        super()._restore(state_dict)
        for scheduler, state in zip(self._schedulers, state_dict["_schedulers"], strict=True):
            scheduler._restore(state)
