"""`jit`: functions that are traced once for each signature, compiled and replayed."""

from __future__ import annotations

import contextlib
import functools
import gc
import inspect
import sys
import threading
import types
import warnings
from collections.abc import Callable
from typing import Any, Generic, ParamSpec, TypeVar

from pullback.autodiff.dispatch import check_callable
from pullback.autodiff.mode import executed_by, is_staging, mode, restores_mode
from pullback.autodiff.weak import WeakMap
from pullback.backends import Array
from pullback.graph import Graph, TensorIr
from pullback.tracing.script import Log
from pullback.tracing.signature import Arguments, Signature, differences
from pullback.tracing.stand_ins import Tracer
from pullback.tracing.variant import Variant, number_outputs

_P = ParamSpec("_P")
_R = TypeVar("_R")

_TRACES_KEPT = 64
_TRACES_BEFORE_WARNING = 8


class Jitted(Generic[_P, _R]):
    """What `jit` returns. It is called as its function is, and is a method if that was one."""

    def __init__(self, fn: Callable[_P, _R], *, warns: bool = True) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn = fn
        self._name = getattr(fn, "__name__", type(fn).__name__)
        self._variants: dict[Signature, tuple[Variant, ...]] = {}
        self._kept: list[tuple[Signature, Variant]] = []
        self._traces = 0 if warns else _TRACES_BEFORE_WARNING
        self._lock = threading.Lock()

    @property
    def graphs(self) -> tuple[Graph, ...]:
        """What each trace was compiled to, the oldest first. Their ops are the compiler's own."""
        return tuple(variant.graph for _, variant in self._kept)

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
        arguments = Arguments(args, kwargs)
        log: Log = []
        for variant in self._variants.get(arguments.signature, ()):
            tensors = variant.sources.find(arguments.tensors)
            if tensors is not None and variant.script.replay(log):
                break
        else:
            del log[-1:]  # The choice that had changed is read again, as the function leaves it.
            variant = self._trace(arguments, log)
            tensors = variant.sources.find(arguments.tensors)
            assert tensors is not None, "a trace applies to the call that made it"
        result: _R = variant.run(tensors, log)
        return result

    @restores_mode
    def _trace(self, arguments: Arguments, log: Log) -> Variant:
        tracer = Tracer(arguments.tensors, log)
        args, kwargs = arguments.with_tensors([source.stand_in for source in tracer.sources])
        with executed_by(tracer):
            result, outputs = number_outputs(tracer, self._fn(*args, **kwargs))
        with executed_by(None):
            quiet_jit = functools.partial(Jitted, warns=False)
            variant = Variant(tracer, len(arguments.tensors), result, outputs, quiet_jit)
        placeholders = tracer.values
        del tracer, args, kwargs, outputs
        if _count_escapes(placeholders, variant):
            gc.collect()  # Some may only be in cycles.
            self._warn_of_escapes(_count_escapes(placeholders, variant))
        self._keep(arguments.signature, variant)
        return variant

    def _keep(self, signature: Signature, variant: Variant) -> None:
        with self._lock:
            previous = self._kept[-1][0] if self._kept else signature
            self._kept = [*self._kept, (signature, variant)][-_TRACES_KEPT:]
            variants: dict[Signature, tuple[Variant, ...]] = {}
            for key, kept in self._kept:
                variants[key] = (kept, *variants.get(key, ()))
            self._variants = variants
            self._traces += 1
        if self._traces == _TRACES_BEFORE_WARNING:
            self._warn_of_recompiling(previous, signature)

    def _warn_of_recompiling(self, old: Signature, new: Signature) -> None:
        parameters: list[str] = []
        with contextlib.suppress(TypeError, ValueError):
            listed = inspect.signature(self._fn).parameters.values()
            parameters = [x.name for x in listed if x.kind < x.VAR_POSITIONAL]
        reason = "; ".join(differences(old, new, parameters)) or (
            "no argument changed, but a mode did, or the type of a tensor that it uses, or which "
            ".grad are None"
        )
        warnings.warn(
            f"jit: {self._name} has been compiled {self._traces} times. This time {reason}. "
            "Pass numbers that change as tensors, and keep to a few shapes",
            RuntimeWarning,
            stacklevel=6,
        )

    def _warn_of_escapes(self, count: int) -> None:
        if count > 0:
            warnings.warn(
                f"jit: {self._name} stores {count} of its tensors in outside lists or attributes. "
                "They have no values, and replays will not store them again. Return them, or "
                "rebind an existing tensor with .assign",
                RuntimeWarning,
                stacklevel=5,
            )


def _count_escapes(placeholders: WeakMap[Array, TensorIr], variant: Variant) -> int:
    """How many of a finished trace's tensors something holds, other than its own tape."""
    return len({*placeholders.living()} - {*variant.pullback.saved})


def jit(fn: Callable[_P, _R]) -> Jitted[_P, _R]:
    """Compiles `fn`, with any backward pass and optimiser step in it, once for each signature.

    The signature is the tensors' shapes, dtypes and devices, the other arguments, grad mode,
    `training` flags, autocast and which `.grad` are None. Each call reads again the tensors that
    `fn` captures, their `.grad`, the random stream and optimisers' hyperparameters, and writes
    assignments and gradients back. Any other Python value is frozen as the trace found it.
    """
    check_callable("jit", fn)
    return Jitted(fn)
