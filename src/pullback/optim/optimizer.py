"""What all optimisers share: groups of parameters, their state, and saving both."""

from collections.abc import Callable, Hashable, Iterable, Mapping
from typing import Any

from pullback.autodiff import dispatch, live
from pullback.autodiff.mode import enable_grad, executed_by, no_grad, observed_by
from pullback.dtypes import widened
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional.creation import tensor
from pullback.kernels.operand import Operand
from pullback.ops.movement import Copy
from pullback.tensors.core import Tensor

Group = dict[str, Any]
Params = Iterable[Tensor] | Iterable[tuple[str, Tensor]] | Iterable[Group]
State = dict[str, Tensor]
_Read = Callable[[Group], Any]


class Optimizer:
    """The base of the optimisers.

    `params` holds leaves, or dicts with "params" and their own options. Changes to
    `param_groups`, such as a new "lr", count from the next step, in a jitted function too.
    State exists from the start, and is float32 for half-precision parameters.
    """

    def __init__(self, params: Params, defaults: Group) -> None:
        self._name = type(self).__name__
        given: list[Any] = self._listed(params)
        if not given:
            raise OptionError(f"{self._name}: got no parameters")
        self.defaults = defaults
        self.param_groups: list[Group] = []
        self.state: dict[Tensor, State] = {}
        # A cohort's parameters have always stepped together, so one op counts for them all.
        # Cohorts split but never merge, so their number tells a jitted step if it is out of date.
        self._cohort: dict[Tensor, int] = {}
        self._cohorts = 0
        for group in given if isinstance(given[0], dict) else [{"params": given}]:
            self.add_param_group(group)

    def add_param_group(self, param_group: Group) -> None:
        """Adds the leaves under "params", with options that replace the defaults."""
        if not isinstance(param_group, dict) or "params" not in param_group:
            raise DTypeError(f"{self._name}: each group must be a dict with the key 'params'")
        given = param_group["params"]
        params = [given] if isinstance(given, Tensor) else self._listed(given)
        group = self.defaults | param_group
        if params and all(isinstance(x, tuple) and len(x) == 2 for x in params):
            group["param_names"], params = map(list, zip(*params, strict=True))
        group["params"] = params
        self._check(group)
        dispatch.check_tensor(self._name, *params)
        if not all(x.is_leaf and x.dtype.is_floating_point for x in params):
            raise OptionError(
                f"{self._name}: parameters must be float leaves; use .detach().requires_grad_()"
            )
        if len(set(params) - self.state.keys()) != len(params):
            raise OptionError(f"{self._name}: a parameter is given twice")
        names = self._state_names(group)
        self.state.update({x: {name: _zeros(x, name) for name in names} for x in params})
        self._cohort.update(dict.fromkeys(params, self._cohorts))
        self._cohorts += 1
        self.param_groups.append(group)

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the parameters' gradients."""
        for group in self.param_groups:
            for parameter in group["params"]:
                is_cleared = set_to_none or parameter.grad is None
                parameter.grad = None if is_cleared else parameter.new_zeros(parameter.shape)

    def step(self, closure: Callable[[], Any] | None = None) -> Any:
        """Updates each parameter that has a gradient. Calls `closure` first, for its result."""
        with enable_grad():
            loss = None if closure is None else closure()
        for group in self.param_groups:
            self._check(group)
        self._split_cohorts(lambda x: (x.grad is None, x.dtype, x.device))
        live.choice(lambda: self._cohorts)
        with no_grad():
            for index, group in enumerate(self.param_groups):
                cohorts: dict[int, list[Tensor]] = {}
                names = self._state_names(group)
                for parameter in group["params"]:
                    if parameter.grad is not None:
                        self._refit_state(parameter, names)
                        cohorts.setdefault(self._cohort[parameter], []).append(parameter)
                for parameters in cohorts.values():
                    self._update(LiveGroup(self, index, parameters[0]), parameters)
        return loss

    def state_dict(self) -> dict[str, Any]:
        """A snapshot in PyTorch's form, in which parameters are numbered through the groups."""
        numbers = {x: number for number, x in enumerate(self._parameters())}
        return {
            "state": {
                number: {name: value.detach() for name, value in self.state[x].items()}
                for x, number in numbers.items()
                if self.state[x]
            },
            "param_groups": [
                group | {"params": [numbers[x] for x in group["params"]]}
                for group in self.param_groups
            ],
        }

    def load_state_dict(self, state_dict: Mapping[str, Any]) -> None:
        """Restores a snapshot, ours or PyTorch's. One that does not fit changes nothing."""
        groups, saved = self._match(state_dict)
        loaded: dict[Tensor, State] = {}
        for group in groups:
            self._check(group)
            for x in group["params"]:
                loaded[x] = self._read_state(x, saved[x], self._state_names(group))
        for group, new in zip(self.param_groups, groups, strict=True):
            group.update(new)
        for x, state in loaded.items():
            self._refit_state(x, state)
            for name, leaf in self.state[x].items():
                leaf.assign(state[name] if name in state else _zeros(x, name))
        self._split_cohorts(lambda x: self.state[x]["step"].item() if self.state[x] else 0)

    def __repr__(self) -> str:
        groups = (group | {"params": len(group["params"])} for group in self.param_groups)
        return f"{self._name}({', '.join(map(str, groups))})"

    # What each optimiser supplies.

    def _check(self, group: Group) -> None:
        """Raises if an option is out of range."""

    def _state_names(self, group: Group) -> tuple[str, ...]:
        """What each parameter keeps. "step" is 0-d, and the rest have the parameter's shape."""
        return ()

    def _update(self, group: "LiveGroup", parameters: list[Tensor]) -> None:
        """Steps parameters that have gradients, and one dtype, device and count of steps."""
        raise NotImplementedError(f"{self._name} must define step")

    def _listed(self, params: Any) -> list[Any]:
        if isinstance(params, Tensor | set | dict) or not isinstance(params, Iterable):
            raise DTypeError(
                f"{self._name}: params must be tensors in a fixed order, such as [x] or "
                f"model.parameters(); got a {type(params).__name__}"
            )
        return list(params)

    def _parameters(self) -> list[Tensor]:
        return [x for group in self.param_groups for x in group["params"]]

    def _split_cohorts(self, trait: Callable[[Tensor], Hashable]) -> None:
        """Parts the members of each cohort that differ in `trait`."""
        parts: dict[Hashable, int] = {}
        for x, cohort in self._cohort.items():
            self._cohort[x] = parts.setdefault((cohort, trait(x)), len(parts))
        self._cohorts = len(parts)

    def _refit_state(self, parameter: Tensor, names: Iterable[str]) -> None:
        """Follows a parameter that `Module.to` has moved, and options that need more state."""
        state, dtype = self.state[parameter], widened(parameter.dtype)
        for name in names:
            leaf = state.get(name)
            if leaf is None or leaf.dtype is not dtype or leaf.device != parameter.device:
                with observed_by(()), executed_by(None):
                    fresh = _zeros(parameter, name) if leaf is None else leaf
                    state[name] = fresh.to(parameter.device, dtype)

    def _match(self, state_dict: Mapping[str, Any]) -> tuple[list[Group], dict[Tensor, Any]]:
        """A snapshot's groups with our parameters in them, and the state that it has for each."""
        where = f"{self._name}.load_state_dict"
        try:
            groups = [dict(group) for group in state_dict["param_groups"]]
            numbers = [list(map(int, group["params"])) for group in groups]
            # JSON turns the numbers that are keys into text.
            state = {int(key): dict(value) for key, value in state_dict["state"].items()}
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

    def _read_state(self, parameter: Tensor, saved: dict[str, Any], names: Iterable[str]) -> State:
        """PyTorch saves nothing for a parameter that has not stepped, and no count for SGD."""
        where = f"{self._name}.load_state_dict"
        saved = {name: value for name, value in saved.items() if value is not None}
        if "momentum_buffer" in saved:
            saved.setdefault("step", 1)
        if saved and (missing := [name for name in names if name not in saved]):
            raise OptionError(f"{where}: a parameter's state lacks {', '.join(missing)}")
        state = {name: _zeros(parameter, name) for name in names}
        for name, value in saved.items():
            state[name] = tensor(value, widened(parameter.dtype), parameter.device)
            shape = () if name == "step" else parameter.shape
            if state[name].shape != shape:
                raise ShapeError(
                    f"{where}: {name} must have shape {shape}; got {state[name].shape}"
                )
        return state


class LiveGroup:
    """Reads a group's options so that a jitted step reads them again on each call."""

    def __init__(self, optimizer: Optimizer, index: int, like: Tensor) -> None:
        self._group: Callable[[], Group] = lambda: optimizer.param_groups[index]
        self._check = optimizer._check
        self._dtype, self._device = widened(like.dtype), like._array.layout.device

    def number(self, read: _Read) -> Tensor:
        """`read(group)` as a 0-d input of an update."""
        return live.number(lambda: float(read(self._group())), self._dtype, self._device)

    def flags(self, *keys: str) -> tuple[bool, ...]:
        """Whether each of these options is on. A replay checks all options here."""

        def read() -> tuple[bool, ...]:
            self._check(self._group())
            return tuple(bool(self._group()[key]) for key in keys)

        return live.choice(read)


def check_not_negative(where: str, group: Group, *keys: str) -> None:
    for key in keys:
        if not dispatch.as_number(f"{where}: {key}", group[key]) >= 0:
            raise OptionError(f"{where}: {key} must be at least 0; got {group[key]}")


def assign_all(leaves: Iterable[Tensor], values: Iterable[Tensor]) -> None:
    for leaf, value in zip(leaves, values, strict=True):
        leaf.assign(value)


def _zeros(parameter: Tensor, name: str) -> Tensor:
    """State lies in memory as its parameter does, so that an update walks all in step."""
    dtype = widened(parameter.dtype)
    if name == "step":
        return parameter.new_zeros((), dtype=dtype)
    order = Operand(0, dtype, parameter.shape, parameter.stride()).order
    return dispatch.apply(Copy(order), parameter.new_zeros(parameter.shape, dtype=dtype))
