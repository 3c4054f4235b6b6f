"""An operator in `torch.ops.pullback` for each op, with a schema made from the op's own fields."""

import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, NamedTuple, get_origin

import msgspec
import torch
from torch import Tensor

from pullback.dtypes import Number
from pullback.graph import Op, Shape
from pullback.ops import convolution, regions, resampling, sampling

LIBRARY = torch.library.Library("pullback", "DEF")


class _Coding(NamedTuple):
    """How an option's type is spelt in a schema, and how its values go there and back."""

    schema: str
    encode: Callable[[Any], Any] = lambda value: value
    decode: Callable[[Any], Any] = lambda value: value


_CODINGS: dict[object, _Coding] = {
    Literal: _Coding("str"),
    bool: _Coding("bool"),
    int: _Coding("int"),
    float: _Coding("float"),
    Number: _Coding("Scalar"),
    Shape: _Coding("SymInt[]", decode=tuple),
    tuple[float, ...] | None: _Coding("float[]?", decode=lambda given: given and tuple(given)),
    convolution.Padding: _Coding(
        "SymInt[]",
        lambda pairs: [amount for pair in pairs for amount in pair],
        lambda amounts: tuple(zip(amounts[::2], amounts[1::2], strict=False)),
    ),
}


class Operator:
    """Its arguments are the op's required inputs, its options, and then its optional inputs.

    It returns every output that the op can have. One that the options leave out is empty.
    """

    def __init__(self, kind: type[Op]) -> None:
        self.kind = kind
        self.name = re.sub(r"(?<=.)(?=[A-Z])", "_", kind.__name__).lower()
        fields = sorted(msgspec.structs.fields(kind), key=lambda field: not field.required)
        self._codings = {
            field.name: _CODINGS.get(get_origin(field.type)) or _CODINGS[field.type]
            for field in fields
        }
        self._required = len(kind.input_names) - kind.optional_inputs
        arguments = [
            *(f"Tensor {name}" for name in kind.input_names[: self._required]),
            *(f"{self._codings[x.name].schema} {x.name}{_default(x)}" for x in fields),
            *(f"Tensor? {name}=None" for name in kind.input_names[self._required :]),
        ]
        returns = ", ".join(["Tensor"] * len(kind.output_names))
        tags = (torch.Tag.pt2_compliant_tag, torch.Tag.needs_exact_strides)
        LIBRARY.define(f"{self.name}({', '.join(arguments)}) -> ({returns})", tags=tags)
        self.overload = getattr(torch.ops.pullback, self.name).default

    def __call__(self, op: Op, inputs: Sequence[Tensor]) -> list[Tensor]:
        """The op's outputs, through the dispatcher."""
        options = [coding.encode(getattr(op, name)) for name, coding in self._codings.items()]
        returned = self.overload(*inputs[: self._required], *options, *inputs[self._required :])
        if len(op.output_names) == 1:
            return [returned]
        return [returned[op.output_names.index(name)] for name in op.present_outputs]

    def inputs(self, arguments: Sequence[Any]) -> list[Any]:
        """Those of the arguments that stand for tensors."""
        return [*arguments[: self._required], *arguments[self._required + len(self._codings) :]]

    def kernel(self, function: Callable[[Any, list[Tensor]], Sequence[Tensor]]) -> Any:
        """`function(op, inputs)` as the dispatcher calls it, which is without trailing defaults."""

        def kernel(*arguments: Any) -> Any:
            given = zip(self._codings.items(), arguments[self._required :], strict=False)
            op = self.kind(**{name: coding.decode(value) for (name, coding), value in given})
            results = function(op, [x for x in self.inputs(arguments) if x is not None])
            if len(op.output_names) == 1:
                return results[0]
            named = dict(zip(op.present_outputs, results, strict=True))
            return tuple(
                named[name] if name in named else results[0].new_empty(0).detach()
                for name in op.output_names
            )

        return kernel


def _default(field: msgspec.structs.FieldInfo) -> str:
    return "" if field.required else f"={field.default!r}"


OPERATORS: dict[type[Op], Operator] = {
    kind: Operator(kind)
    for kind in (
        convolution.Conv,
        convolution.ConvTranspose,
        convolution.ConvWeightBackward,
        regions.RoiAlign,
        regions.RoiAlignBackward,
        resampling.Interpolate,
        resampling.InterpolateBackward,
        resampling.Pad,
        resampling.PadBackward,
        sampling.GridSample,
        sampling.GridSampleBackward,
    )
}
