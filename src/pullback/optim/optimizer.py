"""What all optimisers share: groups of parameters, their state, and saving both."""

import collections
import copy
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from pullback.autodiff import dispatch, live, views
from pullback.autodiff.leaves import clear_grad
from pullback.autodiff.mode import is_staging
from pullback.errors import AutodiffError, DTypeError, OptionError
from pullback.tensors.core import Tensor

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]
State = dict[str, Any]


class Optimizer(live.Stateful):
    """The base of the optimisers.

    `params` holds leaves, or dicts with "params" and their own options. A subclass defines `step`,
    and keeps what it needs in the dict `state[parameter]`.
    """

    def __init__(self, params: Params, defaults: Group) -> None:
        self._name = type(self).__name__
        given: list[Any] = self._listed(params)
        if not given:
            raise OptionError(f"{self._name}: got no parameters")
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, State] = collections.defaultdict(dict)
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Adds the leaves under "params", with options that replace the defaults."""
        check_not_in_jit(self._name)
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise DTypeError(f"{self._name}: each group must be a dict with the key 'params'")
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else self._listed(given)
        group = live.LiveDict(self.defaults | param_group)
        if params and all(isinstance(x, tuple) and len(x) == 2 for x in params):
            group["param_names"], params = map(list, zip(*params, strict=True))
        group["params"] = params
        self._check(group)
        dispatch.check_tensor(self._name, *params)
        if not all(x.is_leaf and x.dtype.is_floating_point for x in params):
            raise OptionError(
                f"{self._name}: parameters must be float leaves; use .detach().requires_grad_()"
            )
        if len(set(params) - set(self._parameters())) != len(params):
            raise OptionError(f"{self._name}: a parameter is given twice")
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the parameters' gradients."""
        for group in self.param_groups:
            for parameter in group["params"]:
                clear_grad(parameter, set_to_none)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates the parameters from their gradients. Each subclass defines it."""
        raise NotImplementedError(f"{self._name} must define step")

    def state_dict(self) -> dict[str, Any]:
        """A snapshot in PyTorch's form, in which parameters are numbered through the groups."""
        numbers = {x: number for number, x in enumerate(self._parameters())}
        own: dict[Any, Any] = {
            number: {name: _snapshot(value) for name, value in self.state[x].items()}
            for x, number in numbers.items()
            if self.state[x]
        }
        return {
            "state": own | _named_state(self.state),
            "param_groups": [
                group | {"params": [numbers[x] for x in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores a snapshot, ours or PyTorch's. One that does not fit changes nothing."""
        groups, saved = self._match(state_dict)
        for group in groups:
            self._check(group)
        loaded = {x: self._read_state(x, saved[x], g) for g in groups for x in g["params"]}
        for group, new in zip(self.param_groups, groups, strict=True):
            group.update(new)
        for x, state in loaded.items():
            # A tensor that fits is rebound, which spares a jitted step a new trace.
            held = self.state[x]
            kept = {k: held[k].assign(v) for k, v in state.items() if _fits(held.get(k), v)}
            self.state[x] = state | kept
        self.state.update(_named_state(state_dict["state"]))

    def __repr__(self) -> str:
        groups = (group | {"params": len(group["params"])} for group in self.param_groups)
        return f"{self._name}({', '.join(map(str, groups))})"

    def _is_read(self, name: str, value: object) -> bool | None:
        return True if name == "param_groups" else None

    def _check(self, group: Group) -> None:
        """Raises if an option is out of range."""

    def _read_state(self, parameter: Tensor, saved: State, group: Group) -> State:
        """What a snapshot holds for one parameter, on that parameter's device."""
        return {
            name: views.copy_of(value.detach().to(parameter.device))
            if isinstance(value, Tensor)
            else value
            for name, value in saved.items()
        }

    def _listed(self, params: Any) -> list[Any]:
        if isinstance(params, Tensor | set | dict) or not isinstance(params, Iterable):
            raise DTypeError(
                f"{self._name}: params must be tensors in a fixed order, such as [x] or "
                f"model.parameters(); got a {type(params).__name__}"
            )
        return list(params)

    def _parameters(self) -> list[Tensor]:
        return [x for group in self.param_groups for x in group["params"]]

    def _match(self, state_dict: Mapping[str, Any]) -> tuple[list[Group], dict[Tensor, Any]]:
        """A snapshot's groups with our parameters in them, and the state that it has for each."""
        where = f"{self._name}.load_state_dict"
        try:
            groups = [dict(group) for group in state_dict["param_groups"]]
            numbers = [list(map(int, group["params"])) for group in groups]
            # JSON turns the numbers that are keys into text.
            state = {int(k): dict(v) for k, v in state_dict["state"].items() if not _is_name(k)}
        except (KeyError, TypeError, ValueError, AttributeError, IndexError) as error:
            raise OptionError(f"{where}: takes what state_dict returned ({error!r})") from None
        ours, theirs = [len(g["params"]) for g in self.param_groups], list(map(len, numbers))
        if ours != theirs:
            raise OptionError(f"{where}: the groups must have {ours} parameters; got {theirs}")
        for group, own in zip(groups, self.param_groups, strict=True):
            if missing := {"momentum", "betas"} & (own.keys() - group.keys()):
                raise OptionError(
                    f"{where}: {min(missing)!r} is missing; is it another optimiser's?"
                )
            group.update(own | group | {"params": own["params"]})
        saved = (state.get(number, {}) for group in numbers for number in group)
        return groups, dict(zip(self._parameters(), saved, strict=True))


def check_not_in_jit(where: str) -> None:
    if is_staging():
        raise AutodiffError(
            f"{where}: cannot be set up inside a jitted function, since replays would not start "
            "it afresh. Make it outside, and compile its steps"
        )


def _is_name(key: object) -> bool:
    return isinstance(key, str) and not key.isdigit()


def _named_state(state: Mapping[Any, Any]) -> dict[Any, Any]:
    """A snapshot of what belongs to no one parameter, such as `state["steps"]`."""
    return {key: _snapshot(value) for key, value in state.items() if _is_name(key)}


def _snapshot(value: Any) -> Any:
    return value.detach() if isinstance(value, Tensor) else copy.deepcopy(value)


def _fits(leaf: object, value: object) -> bool:
    if not (isinstance(leaf, Tensor) and isinstance(value, Tensor) and leaf.is_leaf):
        return False
    return dispatch.type_of(leaf) == dispatch.type_of(value)
