"""What a jitted call hands back: tensors that alias each other, and its arguments, as eagerly."""

from __future__ import annotations

import collections
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

from pullback.autodiff import views
from pullback.autodiff.trees import leaves, map_leaves
from pullback.autodiff.varying import Formula, Varying
from pullback.dtypes import DType
from pullback.errors import DTypeError
from pullback.tensors.core import Tensor
from pullback.tensors.links import Form, Steps, Tie, new_link, own_link, source_of
from pullback.tracing.script import Log

_PLAIN_RESULTS = (bool, int, float, complex, str, bytes, DType)


def with_stand_ins(returned: object) -> Any:
    """While tracing: the result, checked, with each tensor as it now stands."""

    def stand_in(x: object) -> object:
        if not isinstance(x, (Tensor, *_PLAIN_RESULTS)):
            raise DTypeError(
                "jit: the function must return tensors and plain values, in tuples, lists or "
                f"dicts if several; got {type(x).__name__}"
            )
        return views.current(x) if isinstance(x, Tensor) else x

    result = map_leaves(stand_in, returned)
    for x in leaves(result):
        if isinstance(x, Tensor) and (source := source_of(x)) is not None:
            views.current(source)
    return result


class _Slot:
    """Where a tensor stood: among the call's sources or their `.grad`, or else its outputs."""

    def __init__(self, number: int, is_source: bool, is_grad: bool = False) -> None:
        self.number, self.is_source, self.is_grad = number, is_source, is_grad


class _Computed:
    def __init__(self, formula: Formula) -> None:
        self.formula = formula


class _Tying(NamedTuple):
    output: int
    form: Form
    source: _Slot | None
    tie: Tie
    steps: Steps
    is_held: bool
    is_in_step: bool


class Results:
    """The shapes of the parts of a result, with their tensors taken out."""

    def __init__(
        self, returned: Any, stand_ins: Mapping[int, Tensor], outputs: list[Tensor]
    ) -> None:
        """`stand_ins` go by their sources' numbers. What the graph must give joins `outputs`."""
        self._tyings: list[_Tying] = []
        grads = {at: x._grad for at, x in stand_ins.items() if isinstance(x._grad, Tensor)}
        slots = {id(x): _Slot(at, True, True) for at, x in grads.items() if x._edge is None}
        slots |= {id(x): _Slot(at, True) for at, x in stand_ins.items()}
        sources = set(slots)
        tensors = {id(x): x for x in leaves(returned) if isinstance(x, Tensor)}
        reached = collections.Counter(id(y) for x in tensors.values() for y in _chain(x))

        def slot(tensor: Tensor) -> _Slot:
            # A loop, since a closure that called itself would hold the tensors in a cycle.
            chain, tyings = _chain(tensor), []
            for at, x in enumerate(chain):
                if id(x) in slots:
                    break
                slots[id(x)] = _Slot(len(outputs), False)
                outputs.append(x)
                is_seen = any(id(y) in sources or reached[id(y)] > 1 for y in chain[at + 1 :])
                tyings.append((x, chain[at + 1] if is_seen else None))
                if not is_seen:
                    break
            for x, source in reversed(tyings):
                if (link := x._link) is not None:
                    place = None if source is None else slots[id(source)]
                    is_in_step = source is not None and link.seen is source._array
                    facts = link.tie, link.steps, link.held is not None, is_in_step
                    self._tyings.append(_Tying(slots[id(x)].number, link.form, place, *facts))
            return slots[id(tensor)]

        def take_out(x: Any) -> Any:
            if type(x) is Varying:
                return _Computed(x.formula)
            return slot(x) if isinstance(x, Tensor) else x

        self._parts = [map_leaves(take_out, part) for part in returned]

    @property
    def views_a_source(self) -> bool:
        return any(x.source and x.source.is_source for x in self._tyings)

    def build(self, sources: Sequence[Tensor], outputs: Sequence[Tensor], log: Log) -> Any:
        """The result of a call, once that has written to its sources."""

        def put_in(x: Any) -> Any:
            if type(x) is _Slot:
                found = (sources if x.is_source else outputs)[x.number]
                return found._grad if x.is_grad else found
            return x.formula(log) if type(x) is _Computed else x

        for number, form, place, tie, steps, is_held, is_in_step in self._tyings:
            x = outputs[number]
            if place is None:
                x._link = own_link(x, form)
            else:
                x._link = new_link(tie, views.current(put_in(place)), steps, form, holds=is_held)
                x._link.seen = x._link.seen if is_in_step else None
        return [() if part == () else map_leaves(put_in, part) for part in self._parts]


def _chain(x: Tensor) -> list[Tensor]:
    """It and its sources. A snapshot that is out of date has none that matter."""
    found = [x]
    while (source := source_of(x)) is not None and x._link and x._link.seen is not None:
        found.append(x := source)
    return found
