"""`jit`: functions that are traced once for each signature, compiled and replayed."""

from __future__ import annotations

import contextlib
import functools
import inspect
import operator
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from pullback.autodiff.dispatch import check_callable
from pullback.autodiff.live import Stateful
from pullback.autodiff.mode import is_staging, mode
from pullback.backends.forking import delaying_forks
from pullback.errors import AutodiffError
from pullback.graph import Graph
from pullback.tensors.core import Tensor
from pullback.tracing.attempt import Function, trace_variant
from pullback.tracing.family import Family
from pullback.tracing.script import Log
from pullback.tracing.signature import Arguments, Signature, differences
from pullback.tracing.variant import Variant

_P = ParamSpec("_P")
_R = TypeVar("_R")

_TRACES_KEPT = 64
_TRACES_BEFORE_WARNING = 8
_NO_LOCK = contextlib.nullcontext()


class Jitted(Stateful, Generic[_P, _R]):
    """What `jit` returns. It is called as its function is, and is a method if that was one."""

    def __init__(self, fn: Callable[_P, _R], *, warns: bool = True) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._families: dict[Signature, Family] = {}
        self._last_signature: Signature = ()
        self._traces = 0 if warns else _TRACES_BEFORE_WARNING
        self._lock = threading.Lock()

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """What each trace was compiled to, the oldest first. Their ops are the compiler's own."""
        return tuple(variant.graph for variant in self._variants())

    def _variants(self) -> list[Variant]:
        kept = (variant for family in [*self._families.values()] for variant in family.variants)
        return sorted(kept, key=operator.attrgetter("number"))

    def _is_read(self, name: str, value: object) -> bool | None:
        return name == "_fn"

    def __reduce__(self) -> str | tuple[Any, ...]:
        """A decorated function is pickled by name, as others are. A copy starts with no traces."""
        name = getattr(self, "__qualname__", "")
        is_named = getattr(sys.modules.get(self.__module__), name, None) is self
        return name if is_named else (jit, (self._fn,))

    def __get__(self, instance: object, owner: object = None) -> Any:
        return self if instance is None else types.MethodType(self, instance)

    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> _R:
        if mode.observers or is_staging():  # Those must see each op.
            return self._fn(*args, **kwargs)
        log = Log()
        variant, tensors = self._select(args, kwargs, log, by_sources=False)
        if variant.clashes(tensors):
            variant, tensors = self._select(args, kwargs, log, by_sources=True)
            if variant.clashes(tensors):
                raise AutodiffError(
                    "jit: the function changes a tensor, and uses another that shares its values, "
                    "such as the source of a parameter or of a detach(). Make one a .clone()"
                )
        result: _R = variant.run(tensors, log)
        return result

    def _select(
        self, args: Any, kwargs: Any, log: Log, *, by_sources: bool
    ) -> tuple[Variant, list[Tensor]]:
        """The trace for a call, which is made if need be, and the tensors that it takes."""
        arguments = Arguments(args, kwargs, by_sources)
        family = self._families.get(arguments.signature) or self._new_family(arguments)
        if not family.inputs:
            found = family.find(arguments, log)
        else:
            with family.lock:
                arguments.add(family.read_inputs())
                found = family.find(arguments, log)
        if found is not None:
            return found
        log.forget_last_choice()
        return self._trace(family, Arguments(args, kwargs, by_sources), log)

    def _new_family(self, arguments: Arguments) -> Family:
        """It is dropped by a built-in, since a callback in Python could swallow Ctrl-C."""
        return Family(arguments.objects, functools.partial(self._families.pop, arguments.signature))

    def _trace(
        self, family: Family, arguments: Arguments, log: Log
    ) -> tuple[Variant, list[Tensor]]:
        function = self._function()
        with delaying_forks(), self._lock:
            changed = family.learn()
        with family.lock if family.inputs else _NO_LOCK:
            arguments.add(inputs := family.read_inputs())
            variant, is_reusable = trace_variant(function, family, arguments, inputs, log)
        tensors = variant.sources.find(arguments.tensors)
        assert tensors is not None, "a trace applies to the call that made it"
        with delaying_forks(), self._lock:
            previous, self._last_signature = self._last_signature, arguments.signature
            self._traces += 1
            if is_reusable:
                self._keep(arguments.signature, family, variant)
        if self._traces == _TRACES_BEFORE_WARNING:
            reasons = [f"{label} changed" for label in changed[:3]]
            reasons = reasons or [*differences(previous, arguments.signature, function.parameters)]
            self._warn_of_recompiling(function.name, reasons)
        return variant, tensors

    def _function(self) -> Function:
        parameters: list[str] = []
        with contextlib.suppress(TypeError, ValueError):
            listed = inspect.signature(self._fn).parameters.values()
            parameters = [x.name for x in listed if x.kind < x.VAR_POSITIONAL]
        name = getattr(self._fn, "__name__", type(self._fn).__name__)
        return Function(self._fn, name, parameters, functools.partial(Jitted, warns=False))

    def _keep(self, signature: Signature, family: Family, variant: Variant) -> None:
        family.variants = (variant, *family.variants)
        self._families[signature] = family
        dropped = self._variants()[:-_TRACES_KEPT]
        for key, each in [*self._families.items()] if dropped else ():
            each.variants = tuple(x for x in each.variants if x not in dropped)
            if not each.variants:
                self._families.pop(key, None)

    def _warn_of_recompiling(self, name: str, reasons: list[str]) -> None:
        reason = "; ".join(reasons) or (
            "no argument changed, but a mode did, or a number on which Python's path depends, or "
            "the type of a tensor that it uses, or which .grad are None"
        )
        warnings.warn(
            f"jit: {name} has been compiled {self._traces} times. This time {reason}. "
            "Pass numbers that change as tensors, and keep to a few shapes",
            RuntimeWarning,
            stacklevel=5,
        )


def jit(fn: Callable[_P, _R]) -> Jitted[_P, _R]:
    """Compiles `fn`, with any backward pass and optimiser step in it, once for each signature.

    A call does what `fn` would, or raises. It reads again the tensors that `fn` uses, and writes
    back to those that it changes. If Python state that `fn` can read has changed, it traces anew.
    A change that `fn` makes to that state raises, unless it is to a buffer or a hyperparameter.
    """
    check_callable("jit", fn)
    return Jitted(fn)
