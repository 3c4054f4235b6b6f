"""The base of the built-in optimisers, whose step is one op for each parameter."""

import operator
from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from pullback.autodiff import dispatch, live, mutation
from pullback.autodiff.mode import enable_grad, executed_by, no_grad, observed_by, restores_mode
from pullback.autodiff.views import current
from pullback.dtypes import widened
from pullback.errors import OptionError, ShapeError
from pullback.functional.conversion import ordered_like
from pullback.functional.creation import tensor
from pullback.optim.optimizer import Group, Optimizer, Params, State
from pullback.tensors.core import Tensor
from pullback.tensors.links import DATA, Link, form_of, new_link


class FusedOptimizer(Optimizer):
    """State exists from the start, and is float32 for half-precision parameters.

    Changes to `param_groups` or `state`, such as a new "lr", count from the next step, under `jit`
    too.
    """

    def __init__(self, params: Params, defaults: Group) -> None:
        # A cohort's parameters have always stepped together, so one op counts for them all.
        # Cohorts split but never merge, so their number tells a jitted step if it is out of date.
        self._cohort: dict[Tensor, int] = {}
        self._cohorts = 0
        self._counts: dict[Tensor, Link] = {}
        """Follows each parameter's "step", to tell if the user has replaced or changed it."""
        super().__init__(params, defaults)

    def add_param_group(self, param_group: Group) -> None:
        super().add_param_group(param_group)
        group = self.param_groups[-1]
        for parameter in group["params"]:
            self._refit_state(parameter, self._state_names(group))
            self._cohort[parameter] = self._cohorts
        self._cohorts += 1

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        super().load_state_dict(state_dict)
        for x in self._parameters():
            self._watch_count(x)
        self._split_cohorts(lambda x: self.state[x]["step"].item() if self.state[x] else 0)

    @restores_mode
    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. Calls `closure` first, for its result."""
        with enable_grad():
            loss = None if closure is None else closure()
        with executed_by(None):  # `LiveGroup` makes a replay read the options again.
            for group in self.param_groups:
                self._check(group)
            state_names = [*map(self._state_names, self.param_groups)]
        self._split_cohorts(lambda x: (x.grad is None, x.dtype, x.device, self._count_origin(x)))
        cohorts: dict[tuple[int, int], list[Tensor]] = {}
        for index, group in enumerate(self.param_groups):
            for parameter in group["params"]:
                if parameter.grad is not None:
                    self._refit_state(parameter, state_names[index])
                    cohorts.setdefault((index, self._cohort[parameter]), []).append(parameter)
        live.choice(self._arrangement)
        with no_grad():
            for (index, _), parameters in cohorts.items():
                self._update(LiveGroup(self, index, parameters[0]), parameters)
        return loss

    def _state_names(self, group: Group) -> tuple[str, ...]:
        """What each parameter keeps. "step" is 0-d, and the rest have the parameter's shape."""
        raise NotImplementedError

    def _update(self, group: "LiveGroup", parameters: list[Tensor]) -> None:
        """Steps parameters that have gradients, and one dtype, device and count of steps."""
        raise NotImplementedError

    def _split_cohorts(self, trait: Callable[[Tensor], Hashable]) -> None:
        """Parts the members of each cohort that differ in `trait`."""
        parts: dict[Hashable, int] = {}
        self._cohort = {
            x: parts.setdefault((self._cohort.get(x), trait(x)), len(parts))
            for x in self._parameters()
        }
        self._cohorts = len(parts)
        if len(self._counts) > len(self._cohort):
            self._counts = {x: count for x, count in self._counts.items() if x in self._cohort}

    def _count_origin(self, parameter: Tensor) -> Hashable:
        """A count that the user has put in or changed may differ from every other."""
        count, link = self.state[parameter].get("step"), self._counts.get(parameter)
        if count is None:
            return None
        return "ours" if link is not None and link() is count and link.held is None else id(count)

    def _watch_count(self, parameter: Tensor) -> None:
        """Any write but `_set_count` makes a link of this kind take hold of its source."""
        if (count := self.state[parameter].get("step")) is not None:
            self._counts[parameter] = link = new_link(
                DATA, count, None, form_of(count), holds=False
            )
            link.seen = None

    def _set_count(self, parameter: Tensor, count: Tensor) -> None:
        current(self.state[parameter]["step"])._array = count._array

    def _arrangement(self) -> Hashable:
        """Changes when a jitted step would hold the wrong tensors. It keeps those ids taken."""
        ids = [self._cohorts, sum([link.held is not None for link in self._counts.values()])]
        for group in self.param_groups:
            for x in dict.__getitem__(group, "params"):
                ids += map(id, self.state[x].values())
        return tuple(ids)

    def _is_read(self, name: str, value: object) -> bool | None:
        return False if name.startswith("_co") else super()._is_read(name, value)

    def __getstate__(self) -> dict[str, Any]:
        self._split_cohorts(self._count_origin)
        return vars(self) | {"_counts": {}}  # Links cannot be copied.

    def __setstate__(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
        for x in self._parameters():
            self._watch_count(x)

    def _refit_state(self, parameter: Tensor, names: Iterable[str]) -> None:
        """Follows a parameter that `Module.to` has moved, and options that need more state."""
        state, dtype = self.state[parameter], widened(parameter.dtype)
        for name in names:
            leaf = state.get(name)
            if leaf is None or leaf.dtype is not dtype or leaf.device != parameter.device:
                with observed_by(()), executed_by(None):
                    fresh = _zeros(parameter, name) if leaf is None else leaf
                    state[name] = fresh.to(parameter.device, dtype)
        if self._count_origin(parameter) != "ours":
            self._watch_count(parameter)

    def _read_state(self, parameter: Tensor, saved: State, group: Group) -> State:
        """PyTorch saves nothing for a parameter that has not stepped, and no count for SGD."""
        where = f"{self._name}.load_state_dict"
        names = self._state_names(group)
        saved = {name: value for name, value in saved.items() if value is not None}
        if "momentum_buffer" in saved:
            saved.setdefault("step", 1)
        if saved and (missing := [name for name in names if name not in saved]):
            raise OptionError(f"{where}: a parameter's state lacks {', '.join(missing)}")
        state = {name: _zeros(parameter, name) for name in (*names, *self.state[parameter])}
        for name, value in saved.items():
            state[name] = tensor(value, dtype=widened(parameter.dtype), device=parameter.device)
            shape = () if name == "step" else parameter.shape
            if state[name].shape != shape:
                raise ShapeError(
                    f"{where}: {name} must have shape {shape}; got {state[name].shape}"
                )
        return state


class LiveGroup:
    """Reads a group's options so that a jitted step reads them again on each call."""

    def __init__(self, optimizer: FusedOptimizer, index: int, like: Tensor) -> None:
        self._optimizer, self._index = optimizer, index
        self._dtype, self._device = widened(like.dtype), like._array.layout.device
        self._checked: Group = {}
        self._options = live.Sample(self._read)

    def _read(self) -> Group:
        """A copy of the options. They seldom change, and checking them is slow."""
        group, known = self._optimizer.param_groups[self._index], self._checked
        if len(group) != len(known) or any(
            map(operator.is_not, dict.values(group), known.values())
        ):
            self._optimizer._check(known := dict(dict.items(group)))
            self._checked = known
        return known

    def number(self, read: Callable[[Group], Any]) -> Tensor:
        """`read(group)` as a 0-d input of an update."""
        return self._options.number(lambda group: float(read(group)), self._dtype, self._device)

    def flags(self, *keys: str) -> tuple[bool, ...]:
        """Whether each of these options is on."""
        return self._options.choice(lambda group: tuple([bool(group[key]) for key in keys]))


def check_not_negative(where: str, group: Group, *keys: str) -> None:
    for key in keys:
        if not dispatch.as_number(f"{where}: {key}", group[key]) >= 0:
            raise OptionError(f"{where}: {key} must be at least 0; got {group[key]}")


def assign_all(leaves: Iterable[Tensor], values: Iterable[Tensor]) -> None:
    for leaf, value in zip(leaves, values, strict=True):
        mutation.assign(current(leaf), value)


def _zeros(parameter: Tensor, name: str) -> Tensor:
    """State lies in memory as its parameter does, so that an update walks all in step."""
    dtype = widened(parameter.dtype)
    if name == "step":
        return parameter.new_zeros((), dtype=dtype)
    return ordered_like(parameter.new_zeros(parameter.shape, dtype=dtype), parameter)
