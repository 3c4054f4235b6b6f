"""Reading the forms that PyTorch's arguments take, with errors that name the function."""

import functools
import inspect
import math
import operator
import sys
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np

from pullback.autodiff import dispatch
from pullback.dtypes import DType, Number, bool_
from pullback.errors import DTypeError, IndexingError, OptionError
from pullback.graph import Shape
from pullback.graph.tensor_ir import SYMBOLIC_INTS

Ints = int | Sequence[int]
_FLAGS = (int, np.bool_, np.integer)
_F = TypeVar("_F", bound=Callable[..., Any])


def named(name: str) -> Callable[[_F], _F]:
    """Names a function that was made for one rank, as errors and `help` should show it."""

    def rename(function: _F) -> _F:
        function.__name__ = function.__qualname__ = name
        function.__code__ = function.__code__.replace(co_name=name, co_qualname=name)
        return function

    return rename


def read_int(where: str, name: str, value: Any) -> int:
    try:
        return operator.index(value)
    except TypeError:
        raise DTypeError(f"{where}: {name} must be an integer; got {value!r}") from None


def read_float(where: str, name: str, value: object) -> float:
    try:
        return float(dispatch.as_number(f"{where}: {name}", value))
    except OverflowError:
        raise OptionError(f"{where}: {name} is too large for a float") from None


def read_element(where: str, value: object, dtype: DType) -> Number:
    """A number to fill a tensor with. As in PyTorch, a fraction is cut off for integers."""
    if dtype.is_floating_point:
        return read_float(where, "the value", value)
    number = dispatch.as_number(where, value)
    if dtype is bool_:
        return bool(number)
    return int(number) if abs(number) < math.inf else number


def read_flag(where: str, name: str, value: object) -> bool:
    """None counts as False, as it does for PyTorch's `align_corners`."""
    if not (value is None or isinstance(value, _FLAGS)):
        raise OptionError(f"{where}: {name} must be True or False; got {value!r}")
    return bool(value)


def read_ints(where: str, name: str, value: Any) -> Shape:
    """One integer, or any sequence of them, as a tuple."""
    try:
        if isinstance(value, int) or not hasattr(value, "__iter__"):
            return (value if type(value) in SYMBOLIC_INTS else operator.index(value),)
        return tuple([n if type(n) in SYMBOLIC_INTS else operator.index(n) for n in value])
    except TypeError:
        raise DTypeError(f"{where}: {name} must be integers; got {value!r}") from None


def read_spread(where: str, name: str, values: tuple[Any, ...]) -> Shape:
    """Integers that came one by one or as one sequence: `zeros(2, 3)` or `zeros((2, 3))`."""
    return read_ints(where, name, values[0] if len(values) == 1 else values)


def read_size(where: str, spread: tuple[Any, ...], size: Ints | None) -> Shape:
    """A constructor's shape, which may also come by keyword."""
    if spread and size is not None:
        raise OptionError(f"{where}: got the size twice, as {spread} and {size}")
    return read_spread(where, "size", spread if size is None else (size,))


def read_per_axis(where: str, name: str, value: Any, rank: int) -> Shape:
    """An integer for each of `rank` axes, from one for all of them or one for each."""
    values = read_ints(where, name, value)
    if len(values) not in (1, rank):
        raise OptionError(f"{where}: {name} must be one integer or {rank}; got {value!r}")
    return values * rank if len(values) == 1 else values


def read_axis(where: str, dim: Any, rank: int, least_rank: int = 1) -> int:
    """`dim` counted from the front. As in PyTorch, a 0-d tensor takes 0 and -1."""
    if type(dim) is int and -rank <= dim < rank:
        return dim % rank
    axis, count = read_int(where, "dim", dim), max(rank, least_rank)
    if not -count <= axis < count:
        raise IndexingError(f"{where}: dim {axis} is out of range for a tensor of {rank} axes")
    return axis % count


def read_axes(where: str, dim: Any, rank: int) -> Shape:
    """Distinct axes in rising order. None means all of them."""
    if dim is None:
        return tuple(range(rank))
    axes = sorted(read_axis(where, axis, rank) for axis in read_ints(where, "dim", dim))
    if len(set(axes)) != len(axes):
        raise OptionError(f"{where}: dim must not repeat an axis; got {dim!r}")
    return tuple(axes) if rank else ()


def read_choice(where: str, name: str, value: object, choices: Sequence[str]) -> Any:
    if not isinstance(value, str) or value not in choices:
        listed = ", ".join(map(repr, choices))
        raise OptionError(f"{where}: {name} must be one of {listed}; got {value!r}")
    return value


_NUMPY_NAMES = {"axis": "dim", "keepdims": "keepdim"}


@functools.cache
def with_numpy_names(function: Any) -> Any:
    """If a function has a `dim`, one that also takes `axis=` and `keepdims=`, as PyTorch's do."""
    if not inspect.isfunction(function) or "dim" not in inspect.signature(function).parameters:
        return function

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if kwargs and ("axis" in kwargs or "keepdims" in kwargs):
            given, kwargs = kwargs, {_NUMPY_NAMES.get(key, key): x for key, x in kwargs.items()}
            if len(kwargs) < len(given):
                raise DTypeError(f"{function.__name__}: got an option under both of its names")
        return function(*args, **kwargs)

    home, name = vars(sys.modules[function.__module__]), function.__name__
    if home.get(name) is function:  # Pickle looks for it there.
        home[name] = call
    return call
