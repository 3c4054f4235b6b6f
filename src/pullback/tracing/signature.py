"""The arguments of a jitted call: their tensors, and the rest, which selects a trace."""

import copy
import dataclasses
import types
from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple, cast

from pullback.autodiff import views
from pullback.autodiff.mode import mode
from pullback.autodiff.trees import leaves
from pullback.backends import Device
from pullback.dtypes import DType
from pullback.errors import DTypeError
from pullback.graph import Shape
from pullback.tensors.core import Tensor
from pullback.tensors.links import Link, Tie, follows_source, listed
from pullback.tracing.guards import SCALARS

Signature = tuple[tuple[int | str, Hashable], ...]
"""A description of each argument, under its position or its keyword."""

_MODES = ("grad mode", "the autocast setting")


class Kind(NamedTuple):
    """All that a trace knows of a tensor."""

    shape: Shape
    dtype: DType
    device: Device
    requires_grad: bool

    @staticmethod
    def of(x: Tensor) -> "Kind":
        layout = x._array.layout
        return Kind(layout.shape, layout.dtype, layout.device, x._edge is not None)

    def __repr__(self) -> str:
        note = " that requires a gradient" if self.requires_grad else ""
        return f"a {self.dtype} tensor of shape {self.shape} on {self.device}{note}"


class _Repeat(NamedTuple):
    number: int

    def __repr__(self) -> str:
        return f"tensor {self.number} of the arguments again"


class _Value(NamedTuple):
    """With its type, since 1, 1.0 and True are equal. A float is held as text, for NaN and -0.0."""

    kind: type
    value: Hashable

    def __repr__(self) -> str:
        return str(self.value) if issubclass(self.kind, float) else repr(self.value)


class _Container(NamedTuple):
    kind: type
    items: tuple[Hashable, ...]

    def __repr__(self) -> str:
        return f"a {self.kind.__name__} of {list(self.items)}"


class _Object(NamedTuple):
    """One that is known by its identity. It is not kept alive, and guards watch what it holds."""

    kind: type
    identity: int

    def __repr__(self) -> str:
        return f"the {self.kind.__name__} at {self.identity:#x}"


class _View(NamedTuple):
    source: Hashable
    tie: Tie
    steps: tuple[Hashable, ...]


class Arguments:
    """A call's arguments, as the tensors in them and a signature of all that a trace depends on."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any], by_sources: bool) -> None:
        """With `by_sources`, a view counts as its source and the way in which it was taken."""
        self.args, self.kwargs, self._by_sources = args, kwargs, by_sources
        self.tensors: list[Tensor] = []
        """Each once, in order."""
        self.objects: list[object] = []
        self.held: list[Hashable] = []
        """The description of what `add` was given."""
        self._numbers: dict[int, int] = {}
        named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        described = [(name, self._describe(name, x)) for name, x in named] if named else []
        modes = (_MODES[0], mode.grad_enabled), (_MODES[1], mode.autocast)
        self.signature: Signature = (*described, *modes)

    def add(self, values: Sequence[Any]) -> None:
        """Takes the tensors in some values of Python's state as further arguments."""
        self.held = [None if type(x) in (int, float) else self._describe("", x) for x in values]

    def _describe(self, name: int | str, x: Any) -> Hashable:
        if isinstance(x, Tensor):
            if id(x) in self._numbers:
                return _Repeat(self._numbers[id(x)])
            if (link := x._link) is not None:
                if self._by_sources and follows_source(x):
                    return _View(
                        self._describe(name, link.source), link.tie, (*listed(link.steps),)
                    )
                views.refresh(x)
            self._numbers[id(x)] = len(self.tensors)
            self.tensors.append(x)
            return Kind.of(x)
        if type(x) in SCALARS:
            return _Value(type(x), repr(x) if isinstance(x, float) else x)
        if isinstance(x, tuple | list | dict):
            items = x.items() if isinstance(x, dict) else x
            return _Container(type(x), tuple([self._describe(name, item) for item in items]))
        if (fields := _fields(x)) is not None:
            return _Container(type(x), (self._describe(name, fields),))
        kind: Any = type(x)
        if (
            kind.__hash__ in (object.__hash__, None)
            and kind.__weakrefoffset__
            and kind.__dictoffset__
        ):
            self.objects.append(x)
            return _Object(kind, id(x))
        try:
            hash(x)
        except TypeError:
            raise DTypeError(
                f"jit: argument {name!r} holds a {type(x).__name__}, which is neither a pullback "
                "tensor nor hashable. Pass data as tensors, made with pb.tensor"
            ) from None
        return _Value(type(x), repr(x) if isinstance(x, float) else x)


class Substitution:
    """Copies of arguments, with stand-ins in place of their tensors."""

    def __init__(self, tensors: Sequence[Tensor], stand_ins: Sequence[Tensor]) -> None:
        self._made: dict[int, Any] = dict(zip(map(id, tensors), stand_ins, strict=True))
        self.copies: dict[int, object] = {}
        """Each container that has been made, by id."""

    def __call__(self, x: Any) -> Any:
        if isinstance(x, Tensor):
            if id(x) not in self._made:  # A view, whose source counts in its place.
                link = cast(Link, x._link)
                self._made[id(x)] = views.retaken(
                    self(link.source), link.tie, link.steps, link.form
                )
            return self._made[id(x)]
        made: Any
        if isinstance(x, tuple | list):
            made = getattr(x, "_make", type(x))([self(item) for item in x])
        elif isinstance(x, dict):
            made = copy.copy(x)  # A subclass keeps its type, and such things as its default.
            for key, item in x.items():
                made[key] = self(item)
        elif (fields := _fields(x)) is not None:
            made = copy.copy(x)
            for key, item in fields.items():
                object.__setattr__(made, key, self(item))
        else:
            return x
        self.copies[id(made)] = made
        return made


def _fields(x: Any) -> dict[str, Any] | None:
    """Those of a record of tensors, such as a batch: an object that is no more than its fields."""
    kind = type(x)
    is_value = dataclasses.is_dataclass(kind) and kind.__hash__ is not object.__hash__
    if kind in SCALARS or (kind.__weakrefoffset__ and not is_value):
        return None
    slots = (
        name
        for base in kind.__mro__
        for name, member in vars(base).items()
        if type(member) is types.MemberDescriptorType and "__slots__" in vars(base)
    )
    fields = {name: getattr(x, name) for name in slots if hasattr(x, name)} | getattr(
        x, "__dict__", {}
    )
    holds_tensors = any(isinstance(leaf, Tensor) for leaf in leaves(fields))
    return fields if holds_tensors or kind is types.SimpleNamespace else None


def differences(old: Signature, new: Signature, parameters: Sequence[str]) -> Iterator[str]:
    """In words. `parameters` names the positional arguments."""
    before, after = dict(old), dict(new)
    for key in before | after:
        if {before.get(key)} != {after.get(key)}:  # By hash first, since `!=` may compare tensors.
            name = parameters[key] if isinstance(key, int) and key < len(parameters) else key
            subject = name if name in _MODES else f"argument {name!r}"
            was, now = (described.get(key, "absent") for described in (before, after))
            yield f"{subject} changed from {was} to {now}"
