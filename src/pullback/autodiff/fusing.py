"""Eager functions of several ops, which run as one compiled program each way.

Such a call stands on the tape as one `FusedCall` op, which saves only its inputs. Its gradient is
another, whose function runs the first again and walks that tape; the compiler drops what is not
needed. Observers and `jit` are shown the ops themselves, so no graph ever holds a `FusedCall`.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from pullback.autodiff import dispatch, views
from pullback.autodiff.mode import autocast_as, is_watched, mode
from pullback.autodiff.record import junction
from pullback.dtypes import DType
from pullback.ops.rules import Composite, Emitter, LongRule
from pullback.tensors.core import Tensor, wrap
from pullback.tensors.links import form_of, own_link

_F = TypeVar("_F", bound=Callable[..., Any])
_OPTIONS = frozenset([type(None), bool, int, float, str, DType])


class FusedCall(Composite, LongRule, frozen=True):
    """`function`, with its inputs where `arguments` has `...`. The last have `keywords`."""

    function: Callable[..., Any]
    arguments: tuple[object, ...]
    keywords: tuple[str, ...] = ()
    spelling: str = ""
    """Tells apart the options that are equal: 1, 1.0 and True, or 0.0 and -0.0."""
    autocast: tuple[tuple[str, DType], ...] = ()

    @property
    def name(self) -> str:
        return self.function.__name__.strip("_")

    @property
    def input_names(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(str(at) for at, x in enumerate(self.arguments) if x is ...)

    def call(self, *inputs: Tensor) -> Any:
        given = iter(inputs)
        values = [next(given) if x is ... else x for x in self.arguments]
        count = len(values) - len(self.keywords)
        keywords = dict(zip(self.keywords, values[count:], strict=True))
        return self.function(*values[:count], **keywords)

    def decompose(self, e: Emitter, *inputs: Tensor) -> Any:
        with autocast_as(self.autocast):
            return self.call(*inputs)


def _joined(x: Tensor) -> Tensor:
    """`x`, whose gradients within a call are summed before any from outside, as a program's are."""
    x = views.current(x)
    if x._edge is None or not mode.grad_enabled:
        return x
    alias = wrap(x._array, junction(x._array, x._edge))
    alias._link = own_link(alias, form_of(x))
    return alias


def _is_option(x: object) -> bool:
    return type(x) in _OPTIONS or (type(x) is tuple and all(map(_is_option, x)))


def fused(function: _F) -> _F:
    """Makes an eager call run as one program, which is kept for those options and layouts.

    `function` returns a new tensor, or a tuple of several. It may depend only on its arguments and
    on autocast: not on values, strides or random numbers. A number that often changes is better
    given as a tensor, since each value of an option is compiled anew.
    """

    @functools.wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        tensors, arguments = [], list[object]()
        for x in (*args, *kwargs.values()):
            if isinstance(x, Tensor):
                tensors.append(x)
                arguments.append(...)
            elif type(x) in _OPTIONS or isinstance(x, type):
                arguments.append(x)
            elif isinstance(x, tuple | list) and all(map(_is_option, x)):
                arguments.append(tuple(x))
            else:  # The function knows what to make of it, or how to refuse it.
                return function(*args, **kwargs)
        op = FusedCall(function, tuple(arguments), tuple(kwargs), str(arguments), mode.autocast)
        if not tensors or is_watched():
            return op.call(*[_joined(x) for x in tensors[::-1]][::-1])
        outputs = dispatch.apply_all(op, tensors)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return cast(_F, call)
