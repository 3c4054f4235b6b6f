"""A reader is a function whose signature says how it takes a node.

Inputs arrive by position and attributes by name, so one parameter serves a setting that was an
attribute in older opsets. A parameter's annotation gives its `Role`. A reader that names them
also gets `version` (the opset in which its op last changed), `outputs` (their number) and
`device`. It returns tensors or NumPy arrays.
"""

import inspect
from collections.abc import Callable, Mapping, Sequence
from enum import Enum, auto
from typing import Annotated, Any, TypeVar, get_args

from pullback.graph import TensorType
from pullback.tensors.core import Tensor

_F = TypeVar("_F", bound=Callable[..., Any])


class Role(Enum):
    """The form in which a reader takes an input."""

    TENSOR = auto()
    STATISTIC = auto()
    """A tensor that is not to be trained."""
    TYPE = auto()
    """Its shape and dtype alone."""
    LIST = auto()
    NUMBER = auto()
    NUMBER_OR_TENSOR = auto()
    """A number if it is a 0-d constant."""


SETTINGS = {Role.LIST, Role.NUMBER, Role.NUMBER_OR_TENSOR}
Statistic = Annotated[Tensor, Role.STATISTIC]
Ints = list[int] | None
Floats = list[float] | None


def _role(annotation: Any) -> Role:
    kinds = get_args(annotation) if annotation not in (list[int], list[float]) else ()
    kinds = kinds or (annotation,)
    is_number = any(kind in (int, float, bool) for kind in kinds)
    if Role.STATISTIC in kinds:
        return Role.STATISTIC
    if Tensor in kinds:
        return Role.NUMBER_OR_TENSOR if is_number else Role.TENSOR
    if TensorType in kinds:
        return Role.TYPE
    return Role.NUMBER if is_number else Role.LIST


class Reader:
    def __init__(self, name: str, function: Callable[..., Any], is_random: bool) -> None:
        self._name, self._function, self.is_random = name, function, is_random
        parameters = inspect.signature(function).parameters
        self._names = set(parameters)
        self._roles = [
            _role(x.annotation) for x in parameters.values() if x.kind is not x.KEYWORD_ONLY
        ]

    def role(self, position: int) -> Role:
        return self._roles[min(position, len(self._roles) - 1)]

    def __call__(
        self, inputs: list[Any], attributes: Mapping[str, Any], facts: Mapping[str, Any]
    ) -> Sequence[Any]:
        asked = {name: fact for name, fact in facts.items() if name in self._names}
        while inputs and inputs[-1] is None:
            inputs = inputs[:-1]
        results = self._function(*inputs, **attributes, **asked)
        return results if isinstance(results, tuple | list) else [results]

    def __reduce__(self) -> tuple[Any, ...]:
        return _registered, (self._name,)


READERS: dict[str, Reader] = {}


def _registered(name: str) -> Reader:
    return READERS[name]


def reads(*names: str, is_random: bool = False) -> Callable[[_F], _F]:
    """Registers the reader of these ops."""

    def register(function: _F) -> _F:
        READERS.update({name: Reader(name, function, is_random) for name in names})
        return function

    return register
