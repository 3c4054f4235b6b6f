"""Running a function under a survey, and judging what it has done to Python's state."""

from __future__ import annotations

import sys
import types
from collections.abc import Callable, Collection, Hashable, Iterator
from typing import Any

from pullback.autodiff.mode import Stage, mode
from pullback.errors import AutodiffError
from pullback.tensors.core import Tensor
from pullback.tracing.guards import ABSENT, Guards, Place, is_same
from pullback.tracing.reach import Author
from pullback.tracing.survey import Survey

_IMPORT = sys.modules["importlib._bootstrap"]._find_and_load.__code__


def watch(survey: Survey, stage: Stage, run: Callable[[], Any]) -> Any:
    """`run()`, with each function that starts in it shown to the survey.

    This is Python's hook for profilers, which leaves debuggers and coverage as they are.
    """
    engine, hazards, imports = set[int](), survey.hazards, 0

    def on_event(frame: types.FrameType, event: str, argument: Any) -> None:
        nonlocal imports
        if id(frame.f_globals) in engine or mode.executor is not stage:
            return
        if frame.f_code is _IMPORT:
            imports += (event == "call") - (event == "return")
        elif not imports and event in ("call", "c_call"):
            if (author := survey.author(frame.f_globals)) is Author.ENGINE:
                engine.add(id(frame.f_globals))
            elif event == "call":
                hazards.note_call(frame, survey.label_of)
                survey.note(frame, author)
            else:
                hazards.note_built_in(argument, author is Author.USER)

    profiler: Any = sys.getprofile()
    try:
        sys.setprofile(on_event)
        return run()
    finally:
        sys.setprofile(profiler if callable(profiler) else None)
        if hasattr(profiler, "enable"):  # Python 3.11's cProfile.
            profiler.enable()


class Changes:
    """What a trace has done to the state that was surveyed."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        written = [x for x in survey.places + survey.unguarded if x.write and x.has_changed()]
        self.stores = [x for x in written if x.is_buffer and isinstance(x.read(), Tensor | None)]
        """The buffers that have taken other tensors."""
        self._set = [x for x in written if x.value is ABSENT and x in survey.places]
        """Slots that were empty."""
        self._written = [x for x in written if x not in self.stores + self._set]
        self._filled = [(x, owner) for x, owner in survey.namespaces if x.added()]
        self._resized = [x for x in survey.containers if _is_resized(*x, survey.own)]
        facts = (x for x in survey.places if not (x.write or x.is_size))
        self._altered = [x for x in facts if x.has_changed()]

    def check(self, name: str) -> None:
        names_random = self._survey.mentions("random")
        if hazard := self._survey.hazards.first_used(names_random):
            raise AutodiffError(f"jit: a replay would not repeat this: {name} {hazard}")
        if complaint := next(self._complaints(), None):
            raise AutodiffError(f"jit: a replay would not repeat this: {name} {complaint}")

    def _complaints(self) -> Iterator[str]:
        for label, container, before in self._resized:
            is_cache = isinstance(before, dict) and before.keys() < container.keys()
            if not is_cache or id(container) in self._survey.own:
                yield f"adds to or takes from {label}. Return the value, and store it outside"
        for place in self._written:
            yield f"changes {place.label}. {_advice(place)}"
        for place in self._altered:
            yield f"changes {place.label}. Change it outside"
        for namespace, owner in self._filled:
            if id(owner) in self._survey.own:
                yield f"sets {namespace.prefix}{min(namespace.added())}. Return the value instead"

    def added_labels(self) -> list[str]:
        """Of new names and keys, as in a cache. A trace that adds any serves only its own call."""
        names = [f"{x.prefix}{name}" for x, _ in self._filled for name in x.added()]
        return names + [x.label for x in self._set] + [label for label, _, _ in self._resized]

    def undo(self) -> None:
        """Puts back all that can be, so that a trace that fails leaves the state as it was."""
        for place in self.stores + self._written:
            if place.value is not ABSENT and not self._is_in_resized(place):
                place.set(place.value)
        for _, container, before in self._resized:
            container.clear()
            (container.update if isinstance(container, dict) else container.extend)(before)
        self.remover()()

    def remover(self) -> Callable[[], None]:
        """A function that takes out the new names and keys, and holds none of the trace."""
        added = [
            (x.names, name) for x, _ in self._filled if type(x.names) is dict for name in x.added()
        ]
        for _, container, before in self._resized:
            added += [
                (container, key)
                for key in container
                if isinstance(before, dict) and key not in before
            ]

        def remove() -> None:
            for names, name in added:
                names.pop(name, None)

        return remove

    def _is_in_resized(self, place: Place) -> bool:
        holder: Any = place.key
        return any(id(container) == holder[0] for _, container, _ in self._resized)

    def guards(self, inputs: Collection[Hashable]) -> Guards:
        """For all but the places that are inputs of the trace."""
        return Guards(
            x for x in filter(self._survey.matters, self._survey.places) if x.key not in inputs
        )


def _is_resized(label: str, container: Any, before: Any, own: Collection[int]) -> bool:
    """To read a `defaultdict` adds to it, which in the copy of an argument means nothing."""
    if id(container) in own and (default := getattr(container, "default_factory", None)):
        new = [container[key] for key in container.keys() - before.keys()]
        return len(container) < len(before) or not all(is_same(x, default()) for x in new)
    return len(container) != len(before)


def _advice(place: Place) -> str:
    if isinstance(place.value, Tensor):
        return "Change that tensor in place, as with .copy_(value), or make it a module's buffer"
    if isinstance(place.value, int | float):
        return "Count or set it outside, or keep it in a tensor and change that in place"
    return "Return the value, and store it outside; or if this is done once, call it eagerly first"
