"""The arguments of a jitted call: their tensors, and the rest, which selects a trace."""

from collections.abc import Hashable, Iterator, Sequence
from typing import Any, NamedTuple

from pullback.autodiff.mode import mode
from pullback.autodiff.trees import map_leaves
from pullback.backends import Device
from pullback.dtypes import DType
from pullback.errors import DTypeError
from pullback.graph import Shape
from pullback.tensors.core import Tensor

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


class Arguments:
    """A call's arguments, as the tensors in them and a signature of all that a trace depends on."""

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self._given = args, kwargs
        self.tensors: list[Tensor] = []
        """Each once, in order."""
        self._numbers: dict[int, int] = {}
        named: list[tuple[int | str, Any]] = [*enumerate(args), *kwargs.items()]
        described = [(name, self._describe(name, x)) for name, x in named]
        modes = zip(_MODES, (mode.grad_enabled, mode.autocast), strict=True)
        self.signature: Signature = (*described, *modes)

    def with_tensors(self, others: Sequence[Tensor]) -> Any:
        """The positional and keyword arguments, with these in place of `tensors`."""
        return map_leaves(
            lambda x: others[self._numbers[id(x)]] if isinstance(x, Tensor) else x, self._given
        )

    def _describe(self, name: int | str, x: Any) -> Hashable:
        if isinstance(x, Tensor):
            if id(x) in self._numbers:
                return _Repeat(self._numbers[id(x)])
            self._numbers[id(x)] = len(self.tensors)
            self.tensors.append(x)
            return Kind.of(x)
        if isinstance(x, tuple | list | dict):
            items = x.items() if isinstance(x, dict) else x
            return _Container(type(x), tuple([self._describe(name, item) for item in items]))
        try:
            hash(x)
        except TypeError:
            raise DTypeError(
                f"jit: argument {name!r} holds a {type(x).__name__}, which is neither a pullback "
                "tensor nor hashable. Pass data as tensors, made with pb.tensor"
            ) from None
        return _Value(type(x), repr(x) if isinstance(x, float) else x)


def differences(old: Signature, new: Signature, parameters: Sequence[str]) -> Iterator[str]:
    """In words. `parameters` names the positional arguments."""
    before, after = dict(old), dict(new)
    for key in before | after:
        if {before.get(key)} != {after.get(key)}:  # By hash first, since `!=` may compare tensors.
            name = parameters[key] if isinstance(key, int) and key < len(parameters) else key
            subject = name if name in _MODES else f"argument {name!r}"
            was, now = (described.get(key, "absent") for described in (before, after))
            yield f"{subject} changed from {was} to {now}"
