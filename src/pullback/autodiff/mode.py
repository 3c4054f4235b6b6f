"""What each thread is recording."""

from __future__ import annotations

import functools
import inspect
import threading
from collections.abc import Callable, Generator, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeVar, overload

from pullback.errors import DTypeError
from pullback.graph import Op
from pullback.tensors.core import Tensor

if TYPE_CHECKING:
    from pullback.autodiff.custom import CustomCall
    from pullback.autodiff.varying import Formula
    from pullback.backends import Array, Device
    from pullback.dtypes import DType, Number

_P = ParamSpec("_P")
_R = TypeVar("_R")


class Observer:
    """Sees each op as it runs. Forward mode, tracing and `vmap` are observers, and so they nest.

    An observer knows a value by its `Array`, which stays the same however a tensor is rebound,
    saved or restored. The ops that it runs itself are seen only by the observers outside it.
    """

    def observe(self, op: Op, inputs: Sequence[Tensor], outputs: Sequence[Tensor]) -> None:
        raise NotImplementedError

    def claims(self, op: Op, arrays: Sequence[Array]) -> bool:
        """Whether it will `run` an op itself. Those outside it then see only what that applies."""
        return False

    def run(self, op: Op, inputs: Sequence[Tensor]) -> list[Array]:
        raise NotImplementedError

    def lifted(self, call: CustomCall) -> CustomCall:
        """A call of a custom function, as those outside it see that."""
        return call

    def note_custom(self, call: CustomCall) -> None:
        """The outputs of `call` have its derivatives, and not those of the ops that made them."""

    def check_readable(self, x: Tensor) -> None:
        """Raises if the host may not look at the values of `x`."""

    def note_gradient(self, grad: Tensor) -> None:
        """`grad` has been stored as some leaf's `.grad`."""

    def note_untracked_write(self, x: Tensor, value: Tensor, keeps_tangent: bool) -> None:
        """`x` is about to take the array of `value`, and keep the history that it has."""


class Executor:
    """Runs ops in place of the cache of plans. The profiler is one."""

    def run(self, op: Op, arrays: list[Array], device: Device) -> list[Array]:
        raise NotImplementedError

    def stand_in(self, x: Tensor) -> Tensor:
        """The tensor that is read and changed in place of `x`."""
        return x

    def grad_of(self, x: Tensor) -> Tensor | None:
        return x._grad

    def note_module(self, module: object) -> None:
        """A module is about to be called, or asked whether it is training."""

    def note_write(self, x: Tensor) -> None:
        """An in-place op is about to change `x`."""

    def note_set_data(self, x: Tensor, value: Tensor) -> None:
        """`x.data` is about to become `value`."""


class Stage(Executor):
    """An executor that only writes ops down, for `jit`. `autodiff.live` explains its methods."""

    def number(self, read: Callable[[], Number], dtype: DType, device: Device) -> Tensor:
        raise NotImplementedError

    def choice(self, read: Callable[[], Any]) -> Any:
        raise NotImplementedError

    def effect(self, action: Callable[..., object], *values: Any) -> None:
        raise NotImplementedError

    def varying(self, read: Callable[[], Any]) -> Any:
        return self.choice(read)

    def sample(self, read: Callable[[], Any]) -> Formula:
        """What `read` gives in each call, at this point of the function."""
        return lambda log: read()

    def feed(self, formula: Formula, dtype: DType, device: Device) -> Tensor:
        """A 0-d input, which each call computes."""
        return self.number(lambda: formula([]), dtype, device)

    def expect(self, test: Formula) -> Any:
        """What `test` gives now. The trace holds only for calls in which it gives the same."""
        return test([])


class _Mode(threading.local):
    grad_enabled = True
    observers: tuple[Observer, ...] = ()
    executor: Executor | None = None
    autocast: tuple[tuple[str, DType], ...] = ()
    """The half type of each back end on which autocast is on."""


mode = _Mode()


def is_staging() -> bool:
    """Whether `jit` is tracing on this thread, so that tensors have no values."""
    return isinstance(mode.executor, Stage)


def is_watched() -> bool:
    """Whether an observer or `jit` must be shown each op that this thread applies."""
    return bool(mode.observers) or isinstance(mode.executor, Stage)


def restores_mode(function: Callable[_P, _R]) -> Callable[_P, _R]:
    """For a function that changes the mode. Ctrl-C can land as `with` ends, and skip its exit."""

    @functools.wraps(function)
    def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
        before = mode.grad_enabled, mode.observers, mode.executor, mode.autocast
        try:
            return function(*args, **kwargs)
        except KeyboardInterrupt:
            mode.grad_enabled, mode.observers, mode.executor, mode.autocast = before
            raise

    return wrapper


class _Setting:
    """Not a generator, which would make up for a skipped exit at some later time."""

    def __init__(self, name: str, value: object) -> None:
        self._name, self._value = name, value

    def __enter__(self) -> None:
        self._before = getattr(mode, self._name)
        setattr(mode, self._name, self._value)

    def __exit__(self, *_: object) -> None:
        setattr(mode, self._name, self._before)


def executed_by(executor: Executor | None) -> _Setting:
    return _Setting("executor", executor)


def observed_by(observers: tuple[Observer, ...]) -> _Setting:
    return _Setting("observers", observers)


def autocast_as(setting: tuple[tuple[str, DType], ...]) -> _Setting:
    return _Setting("autocast", setting)


def is_grad_enabled() -> bool:
    """Whether this thread records ops on the tape."""
    return mode.grad_enabled


class GradMode:
    """Sets whether this thread records ops, as a context manager or a decorator."""

    def __init__(self, enabled: bool) -> None:
        self._enabled = enabled
        self._before: list[bool] = []

    def __enter__(self) -> None:
        self._before.append(mode.grad_enabled)
        mode.grad_enabled = self._enabled

    def __exit__(self, *_: object) -> None:
        mode.grad_enabled = self._before.pop()

    def __call__(self, function: Callable[_P, _R]) -> Callable[_P, _R]:
        if not callable(function):
            raise DTypeError(f"no_grad and enable_grad decorate a function; got {function!r}")

        @functools.wraps(function)
        def wrapper(*args: _P.args, **kwargs: _P.kwargs) -> _R:
            with GradMode(self._enabled):
                return function(*args, **kwargs)

        @functools.wraps(function)
        def generator(*args: _P.args, **kwargs: _P.kwargs) -> Any:
            return (yield from self._resumed(function(*args, **kwargs)))

        return generator if inspect.isgeneratorfunction(function) else restores_mode(wrapper)

    def _resumed(self, steps: Any) -> Generator[Any, Any, Any]:
        """A generator that runs in this mode, while its caller runs in its own between items."""
        resume, given = steps.send, None
        while True:
            try:
                item = self(resume)(given)
            except StopIteration as stop:
                return stop.value
            try:
                resume, given = steps.send, (yield item)
            except BaseException as error:
                resume, given = steps.throw, error


@overload
def no_grad() -> GradMode: ...
@overload
def no_grad(function: Callable[_P, _R], /) -> Callable[_P, _R]: ...
def no_grad(function: Callable[_P, _R] | None = None, /) -> GradMode | Callable[_P, _R]:
    """Stops recording on the tape: `with pb.no_grad():`, `@pb.no_grad()` or `@pb.no_grad`."""
    return GradMode(False) if function is None else GradMode(False)(function)


@overload
def enable_grad() -> GradMode: ...
@overload
def enable_grad(function: Callable[_P, _R], /) -> Callable[_P, _R]: ...
def enable_grad(function: Callable[_P, _R] | None = None, /) -> GradMode | Callable[_P, _R]:
    """Records on the tape again, inside `no_grad`. It is used in the same three ways."""
    return GradMode(True) if function is None else GradMode(True)(function)
