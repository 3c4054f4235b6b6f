"""`wrap`: a function that is written in pullback, as a function of PyTorch's tensors."""

import contextlib
import functools
import itertools
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, cast

import torch
from torch import Tensor

from pullback.autodiff.dispatch import check_callable
from pullback.autodiff.mode import Stage, mode
from pullback.autodiff.trees import leaves, map_leaves
from pullback.backends import get_device
from pullback.errors import AutodiffError, DTypeError
from pullback.functional.autocast import autocast as own_autocast
from pullback.graph import Shape
from pullback.tensors.core import Tensor as OwnTensor
from pullback.torch import autocast, calling, shortcuts
from pullback.torch.execution import is_plain
from pullback.torch.routines import Routine
from pullback.torch.shapes import DTYPES, check_devices, order_of, type_of
from pullback.torch.staging import SEED, Form, SeedNeeded, draw_from
from pullback.torch.tracing import opaque
from pullback.tracing.guards import Guards
from pullback.tracing.survey import Survey
from pullback.tracing.watching import Changes, watch

_TRACES_KEPT = 256
_SLOT = object()
"""Stands for a tensor among arguments or results."""

OWN_FUNCTIONS: weakref.WeakKeyDictionary[Any, Callable[..., Any]] = weakref.WeakKeyDictionary()
"""What lies under each call in Dynamo's graph that is a wrapped function of pullback's own.

These read no Python state, so the back end can trace them along with their neighbours.
"""


def wrap(fn: Callable[..., Any]) -> Callable[..., Any]:
    """Makes `fn`, a function of pullback's tensors, a compiled function of PyTorch's.

    Tensors may lie in tuples, lists and dicts, and other arguments must be hashable. It is traced
    once for each set of shapes and options, and again if Python state that it reads has changed.
    """
    check_callable("wrap", fn)
    traces = Traces(fn, getattr(fn, "__name__", type(fn).__name__))

    @functools.wraps(fn, updated=())
    def wrapped(*args: Any, **kwargs: Any) -> Any:
        return traces.call(args, kwargs)

    if str(getattr(fn, "__module__", "")).startswith("pullback."):
        OWN_FUNCTIONS[wrapped] = fn
    return opaque(wrapped)


def _describe(x: Any, tensors: list[Tensor]) -> Hashable:
    """With types, since 1, 1.0 and True are equal. It adds the tensors to the list, in order."""
    kind: Any = type(x)
    if kind is int or kind is str:
        return cast(Hashable, x)
    if isinstance(x, Tensor):
        tensors.append(x)
        return _SLOT
    if isinstance(x, tuple | list):
        return kind, *[_describe(item, tensors) for item in x]
    if isinstance(x, dict):
        return kind, *[(key, _describe(item, tensors)) for key, item in x.items()]
    x = _fixed(x)
    return kind, repr(x) if isinstance(x, float | slice) else x


def _fixed(x: Any) -> Any:
    """As a traced function is given it. A graph of `torch.compile` is for one value of a number."""
    if isinstance(x, torch.SymInt | torch.SymFloat | torch.SymBool):
        return {torch.SymInt: int, torch.SymFloat: float, torch.SymBool: bool}[type(x)](x)
    return DTYPES.get(x, x) if isinstance(x, torch.dtype) else x


def _filled(tree: Any, tensors: Sequence[Any]) -> Any:
    given = iter(tensors)
    return map_leaves(lambda x: next(given) if x is _SLOT else x, tree)


class Traces:
    """Those of one function, by all that each depends on.

    `orders` is for a function of the bridge's own, and has those of its results. Such a function
    reads no Python state, and makes its own casts whatever autocast says.
    """

    def __init__(
        self, fn: Callable[..., Any], name: str, orders: Sequence[Shape] | None = None
    ) -> None:
        self._fn, self._name, self._orders = fn, name, orders
        self._known: dict[Hashable, Traced] = {}

    def call(self, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        tensors: list[Tensor] = []
        options = _describe(args, tensors), _describe(kwargs, tensors) if kwargs else None
        if not tensors:
            raise DTypeError(f"{self._name}: expects at least one torch.Tensor")
        follows = self._orders is None and autocast.is_on_anywhere()
        half = autocast.half_dtype(tensors[0].device.type) if follows else None
        key = self, options, half
        traced = shortcuts.find(key, tensors)
        if traced and not traced.is_stale():
            return traced.call(tensors, plain=True)
        traced = self._find(key, (args, kwargs), tensors, half)
        if plain := is_plain(tensors):
            shortcuts.remember(key, tensors, traced)
        return traced.call(tensors, plain=plain)

    def _find(self, key: Hashable, arguments: Any, tensors: list[Tensor], half: Any) -> "Traced":
        forms = tuple(_form(self._name, x) for x in tensors)
        check_devices(self._name, [x.device for x in tensors])
        key = key, forms, tensors[0].device
        try:
            traced = self._known.get(key)
        except TypeError as error:
            raise DTypeError(
                f"{self._name}: an argument is neither a torch.Tensor nor hashable ({error})"
            ) from None
        if traced is None or traced.is_stale():
            tree = map_leaves(lambda x: _SLOT if isinstance(x, Tensor) else _fixed(x), arguments)
            traced = Traced(
                self._fn, self._name, tree, forms, tensors[0].device, half, self._orders
            )
            newest = itertools.islice(reversed([*self._known.items()]), _TRACES_KEPT - 1)
            self._known = dict(reversed([*newest])) | {key: traced}
        return traced


def _form(name: str, x: Tensor) -> Form:
    shape, dtype = type_of(name, x)
    return Form(tuple(map(int, shape)), dtype, order_of(x))


class Traced:
    """One trace. If it draws random numbers, its routine's last input is their seed."""

    def __init__(
        self,
        fn: Callable[..., Any],
        name: str,
        arguments: Any,
        forms: Sequence[Form],
        device: torch.device,
        half: torch.dtype | None,
        orders: Sequence[Shape] | None,
    ) -> None:
        self._fn, self._name, self._arguments = fn, name, arguments
        self._device = get_device("cpu" if device.type == "meta" else str(device))
        self._half, self._draws = half and DTYPES[half], False
        self._guards = None if orders is None else Guards(())
        self._results: Any = None
        self._has_changed: Callable[[], bool] | None = None
        try:
            self.routine = Routine(name, self._run, forms, self._device, orders)
        except SeedNeeded:
            self._draws = True
            self.routine = Routine(name, self._run, [*forms, SEED], self._device, orders)
        self._has_changed = self.routine.trace.staleness_test()
        self.routine.is_stale = self.is_stale

    def is_stale(self) -> bool:
        assert self._guards is not None
        return bool(self._guards.changed() or (self._has_changed and self._has_changed()))

    def call(self, tensors: list[Tensor], *, plain: bool) -> Any:
        if self._draws:
            tensors = [*tensors, torch.randint(2**62, (), device=tensors[0].device)]
            plain = False
        made = calling.call(self.routine, tensors, plain=plain) if self.routine.outputs else ()
        return made[0] if self._results is _SLOT else _filled(self._results, made)

    def _run(self, *inputs: OwnTensor) -> list[OwnTensor]:
        if self._draws:
            draw_from(inputs[-1])
        args, kwargs = _filled(self._arguments, inputs)
        is_on, backend = self._half is not None, self._device.target.backend
        with own_autocast(backend, self._half, enabled=is_on):
            if self._guards is None:
                returned = self._run_watched(args, kwargs)
            elif self.is_stale():
                raise AutodiffError(
                    f"wrap: Python state that {self._name} reads has changed since its forward "
                    "pass, and this derivative must run it again. Change that state afterwards"
                )
            else:
                returned = self._fn(*args, **kwargs)
        self._results = map_leaves(lambda x: _SLOT if isinstance(x, OwnTensor) else x, returned)
        return [x for x in leaves(returned) if isinstance(x, OwnTensor)]

    def _run_watched(self, args: Any, kwargs: Any) -> Any:
        survey = Survey(())
        survey.add(self._fn, self._name)
        for value in leaves((args, kwargs)):
            survey.add(value, "an argument")
        with contextlib.ExitStack() as undoing:
            undoing.callback(lambda: Changes(survey).undo())
            returned = watch(survey, cast(Stage, mode.executor), lambda: self._fn(*args, **kwargs))
            (changes := Changes(survey)).check(self._name)
            if changes.stores:
                raise AutodiffError(f"wrap: {self._name} changes {changes.stores[0].label}")
            undoing.pop_all()
        self._guards = changes.guards(())
        return returned
