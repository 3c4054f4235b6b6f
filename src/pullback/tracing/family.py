"""The traces for one signature, and the places in Python's state that they take as inputs."""

from __future__ import annotations

import collections
import dataclasses
import threading
import weakref
from collections.abc import Callable, Hashable, Iterable
from typing import Any

from pullback.autodiff.trees import leaves
from pullback.tensors.core import Tensor
from pullback.tracing.guards import SCALARS, Place
from pullback.tracing.script import Log
from pullback.tracing.signature import Arguments
from pullback.tracing.variant import Variant

_CHANGES_BEFORE_INPUT = 2
"""A setting that is changed once is better compiled in."""
_DISPLACED_KEPT = 3
"""Traces whose objects have been replaced. They may be swapped back, but hold memory meanwhile."""


class Family:
    def __init__(self, objects: Iterable[object], forget: Callable[..., object]) -> None:
        """`forget` is called when one of `objects`, which are among the arguments, dies."""
        self.variants: tuple[Variant, ...] = ()
        """The newest first."""
        self.inputs: dict[Hashable, Place] = {}
        """Each call reads these as it does its arguments."""
        self.takes_varying = True
        """False once the function has failed on a number that varies."""
        self.lock = threading.RLock()
        """While a function is traced, the places that are inputs hold its stand-ins."""
        self._changes = collections.Counter[Hashable]()
        self._watched = [weakref.ref(x, forget) for x in objects]

    def find(self, arguments: Arguments, log: Log) -> tuple[Variant, list[Tensor]] | None:
        """The trace that fits a call, and the tensors that it takes."""
        for variant in self.variants:
            if variant.held == arguments.held and not variant.guards.changed():
                tensors = variant.sources.find(arguments.tensors)
                if tensors is not None and variant.script.replay(log):
                    return variant, tensors
        return None

    def learn(self) -> list[str]:
        """No trace fits. Makes inputs of what keeps changing, and names all that has changed."""
        changed = [variant.guards.changed() for variant in self.variants]
        stored = self.variants[0].stored if changed else ()
        for place in changed[0] if changed else ():
            if place.write is not None and _can_be_input(place):
                self._changes[place.key] += 1
                if place.key in stored or self._changes[place.key] >= _CHANGES_BEFORE_INPUT:
                    blank = dataclasses.replace(place, value=None)
                    self.inputs, self.variants = {**self.inputs, place.key: blank}, ()
        pairs = zip(self.variants, changed, strict=False)
        displaced = [variant for variant, places in pairs if any(map(_held_an_object, places))]
        self.variants = tuple(x for x in self.variants if x not in displaced[_DISPLACED_KEPT:])
        return [place.label for place in changed[0]] if changed else []

    def read_inputs(self) -> list[Any]:
        """What the inputs hold. One that no longer holds a number or data is guarded again."""
        try:
            values = [place.read() for place in self.inputs.values()]
            if all(type(x) in (int, float) or _is_data(x) for x in values):
                return values
        except (LookupError, ValueError):
            pass
        self.inputs, self.variants = {}, ()
        return []


def _can_be_input(place: Place) -> bool:
    try:
        value = place.read()
    except (LookupError, ValueError):
        return False
    return (type(value) in (int, float) and type(place.value) in (int, float)) or _is_data(value)


def _is_data(value: object) -> bool:
    """Tensors in containers. A leaf that is trained is known by its identity, as to optimisers."""
    found = [value] if isinstance(value, Tensor) else leaves(value)
    tensors = [x for x in found if type(x) not in SCALARS]
    return bool(tensors) and all(
        type(x) is Tensor and not (x._edge is not None and x.is_leaf) for x in tensors
    )


def _held_an_object(place: Place) -> bool:
    return any(type(x) not in SCALARS for x in leaves(place.value))
