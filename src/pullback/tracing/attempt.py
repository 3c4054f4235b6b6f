"""Tracing a function once, and leaving Python's state as a replay would find it."""

from __future__ import annotations

import gc
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from pullback.autodiff.mode import executed_by, restores_mode
from pullback.autodiff.varying import today
from pullback.autodiff.weak import WeakMap
from pullback.backends import Array
from pullback.errors import AutodiffError
from pullback.graph import TensorIr
from pullback.tracing.family import Family
from pullback.tracing.guards import Place
from pullback.tracing.results import with_stand_ins
from pullback.tracing.script import Log
from pullback.tracing.signature import Arguments, Substitution
from pullback.tracing.stand_ins import Tracer
from pullback.tracing.survey import Survey
from pullback.tracing.variant import Variant
from pullback.tracing.watching import Changes, watch

_PAUSES = 0, 0.01, 0.1, 1
"""Seconds before each collection, which does nothing while another thread's is under way."""


class Function(NamedTuple):
    fn: Callable[..., Any]
    name: str
    parameters: list[str]
    """The names of the positional ones, as far as they are known."""
    jit: Callable[..., Any]
    """Compiles its backward pass."""


@restores_mode
def trace_variant(
    function: Function, family: Family, arguments: Arguments, inputs: list[Any], log: Log
) -> tuple[Variant, bool]:
    """The trace, and whether it can serve later calls. `inputs` are the family's, as they are."""
    tracer = Tracer(arguments.tensors, log, family.takes_varying)
    try:
        variant, undo, added = _trace(function, tracer, family.inputs, arguments, inputs)
    except Exception:
        if not tracer.has_varying:
            raise
        family.takes_varying = False  # The function may need a real number.
        return trace_variant(function, family, arguments, inputs, log)
    placeholders = tracer.values
    del tracer
    if _have_escaped(placeholders, variant):
        undo()
        raise AutodiffError(
            f"jit: a replay would not repeat this: {function.name} stores a tensor in "
            f"{', '.join(added) or 'something outside it'}. Return the tensor, or write it to one "
            "that exists with .copy_; or if this is done once, call the function eagerly first"
        )
    return variant, not added


def _trace(
    function: Function,
    tracer: Tracer,
    places: Mapping[Any, Place],
    arguments: Arguments,
    inputs: list[Any],
) -> tuple[Variant, Callable[[], None], list[str]]:
    """Also gives the names that the function has added to the state, and a way to remove them."""
    substitute = Substitution(arguments.tensors, [x.stand_in for x in tracer.sources])
    survey = Survey(substitute.copies)
    try:
        with executed_by(tracer):
            args, kwargs = substitute(arguments.args), substitute(arguments.kwargs)
            for place, value in zip(places.values(), inputs, strict=True):
                is_number = type(value) in (int, float)
                place.set(_varying(tracer, place) if is_number else substitute(value))
            _survey_call(survey, function, args, kwargs)
            returned = with_stand_ins(watch(survey, tracer, lambda: function.fn(*args, **kwargs)))
            changes = Changes(survey)
            stores = [(place, with_stand_ins(place.read())) for place in changes.stores]
            tracer.finish()
        changes.check(function.name)
        for place in changes.stores:
            place.set(place.value)
    except BaseException:
        Changes(survey).undo()
        raise
    finally:
        for place, value in zip(places.values(), inputs, strict=True):
            place.set(value)
    with executed_by(None):
        variant = Variant(tracer, arguments, returned, stores, changes.guards(places), function.jit)
    return variant, changes.remover(), changes.added_labels()


def _varying(tracer: Tracer, place: Place) -> Any:
    read = place.read
    return tracer.vary(lambda log: today(read()))


def _survey_call(survey: Survey, function: Function, args: Any, kwargs: Any) -> None:
    is_plain = hasattr(function.fn, "__name__") and not hasattr(function.fn, "__self__")
    survey.add(function.fn, function.name if is_plain else "self")
    names = dict(enumerate(function.parameters))
    for at, value in enumerate(args):
        survey.add(value, names.get(at, f"argument {at}"))
    for name, value in kwargs.items():
        survey.add(value, name)


def _have_escaped(placeholders: WeakMap[Array, TensorIr], variant: Variant) -> bool:
    """Whether something holds a finished trace's tensors, other than its own tape."""
    saved = {*variant.pullback.saved}
    for pause in _PAUSES:
        if saved.issuperset(placeholders.living()):
            return False
        time.sleep(pause)
        gc.collect()  # They may only be in cycles.
    return not saved.issuperset(placeholders.living())
