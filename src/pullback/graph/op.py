"""Ops, and the nodes that apply them to tensors."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, Self

import msgspec

from pullback.dtypes import DType, check_dtype
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.graph.tensor_ir import TensorId, TensorIr, TensorType, Typed, check_shape


class Op(msgspec.Struct, frozen=True):
    """An operation with its options. The fields drive equality, hashing, printing and saving.

    A subclass names its inputs and outputs, and gives its shape rule as `infer`. Public are the
    fields, `name`, `options`, `input_names`, `output_names` and `create`; all else may change.
    """

    input_names: ClassVar[tuple[str, ...]] = ("x",)
    """Of every input that it can take, in order."""
    output_names: ClassVar[tuple[str, ...]] = ("out",)
    """Of every output that it can give, in order."""
    optional_inputs: ClassVar[int] = 0
    """How many of the last inputs may be left out."""
    variadic: ClassVar[bool] = False
    """Whether the last input may repeat."""

    if TYPE_CHECKING:
        # Each op takes its own number of inputs, which no one signature describes.
        @property
        def infer(self) -> Callable[..., TensorType | tuple[TensorType, ...]]: ...

    @property
    def name(self) -> str:
        """That of its class, under which a file stores it."""
        return type(self).__name__

    @property
    def options(self) -> dict[str, Any]:
        """Each field's value, by name."""
        return {field: getattr(self, field) for field in self.__struct_fields__}

    @property
    def present_outputs(self) -> tuple[str, ...]:
        """The names of the outputs that these options produce."""
        return self.output_names

    def output_types(self, *inputs: Typed) -> tuple[TensorType, ...]:
        """Checks the options and the inputs, and returns the type of each output."""
        self._check_input_count(len(inputs))
        inferred = self.infer(*inputs)
        outputs = (inferred,) if isinstance(inferred, TensorType) else inferred
        for output in outputs:
            check_shape(output.shape)
            check_dtype(output.dtype)
        return outputs

    def check_of(self, *inputs: TensorIr) -> tuple[Op, tuple[TensorIr, ...]] | None:
        """If it refuses some values, the cheapest op that refuses the same, with its inputs."""
        return None

    def create(self, *inputs: TensorIr | None, new_id: Callable[[], TensorId]) -> Node:
        """The node that applies this op to `inputs`. `new_id` is called once for each output."""
        given = list(inputs)
        while given and given[-1] is None:
            given.pop()
        tensors = tuple(tensor for tensor in given if isinstance(tensor, TensorIr))
        if len(tensors) != len(given):
            raise DTypeError(f"{self.name}: inputs must be TensorIr values; got {inputs!r}")
        op = self.from_options(self.options)
        types = op.output_types(*tensors)
        return Node(op, tensors, tuple(TensorIr(new_id(), *output) for output in types))

    @classmethod
    def from_options(cls, options: Mapping[str, object]) -> Self:
        """The op with each option checked and in its declared type, such as a list as a tuple."""
        fields = _fields(cls)
        required = {name for name, field in fields.items() if field.required}
        if not required <= options.keys() <= fields.keys():
            raise OptionError(f"{cls.__name__}: has the options {[*fields]}, not {[*options]}")
        converted = {}
        for name, value in options.items():
            try:
                converted[name] = _convert(value, fields[name].type)
            except msgspec.ValidationError as error:
                raise OptionError(f"{cls.__name__}: {name} is {value!r}. {error}") from None
        return cls(**converted)

    def _check_input_count(self, count: int) -> None:
        most = len(self.input_names)
        if count < most - self.optional_inputs or (count > most and not self.variadic):
            raise OptionError(f"{self.name}: takes the inputs {self.input_names}; got {count}")

    def require_shape(self, holds: bool, rule: str) -> None:
        if not holds:
            raise ShapeError(f"{self.name}: {rule}")

    def require_dtype(self, holds: bool, rule: str) -> None:
        if not holds:
            raise DTypeError(f"{self.name}: {rule}")

    def require_option(self, holds: bool, rule: str) -> None:
        if not holds:
            raise OptionError(f"{self.name}: {rule}")

    def require_float(self, dtype: DType) -> None:
        self.require_dtype(dtype.is_floating_point, f"takes floats; got {dtype}")

    def require_one_float(self, *inputs: Typed | None) -> None:
        dtypes = [x.dtype for x in inputs if x is not None]
        self.require_dtype(
            len(set(dtypes)) == 1 and dtypes[0].is_floating_point,
            f"inputs must have one float dtype; got {' and '.join(map(str, dtypes))}",
        )

    def require_like(self, name: str, x: Typed, model_name: str, model: Typed) -> None:
        rule = f"{name} must be like the {model_name}"
        self.require_shape(x.shape == model.shape, f"{rule}, {model.shape}; got {x.shape}")
        self.require_dtype(x.dtype is model.dtype, f"{rule}, {model.dtype}; got {x.dtype}")

    def __repr__(self) -> str:
        options = (
            f"{name}={value if isinstance(value, DType) else repr(value)}"
            for name, value in self.options.items()
        )
        return f"{self.name}({', '.join(options)})"


@functools.cache
def _fields(op_class: type[Op]) -> dict[str, msgspec.structs.FieldInfo]:
    return {field.name: field for field in msgspec.structs.fields(op_class)}


def _convert(value: object, annotation: Any) -> object:
    if not (isinstance(annotation, type) and issubclass(annotation, Op)):
        return msgspec.convert(value, annotation)
    if not isinstance(value, annotation):
        raise msgspec.ValidationError(f"Expected an op of the kind {annotation.__name__}")
    return value


class NumericOp(Op, frozen=True, eq=False):
    """An op with a float among its options.

    It compares by encoded bits, so that NaN equals itself and -0.0 differs from 0.0.
    """

    def __eq__(self, other: object) -> bool:
        return type(other) is type(self) and _encode(self) == _encode(other)

    def __ne__(self, other: object) -> bool:
        return not self == other

    def __hash__(self) -> int:
        return hash(_encode(self))


def _encode(op: object) -> bytes:
    try:
        return msgspec.msgpack.encode(op)
    except OverflowError:  # An integer past 64 bits, which the op's own rule is about to refuse.
        return repr(op).encode()


class Node(msgspec.Struct, frozen=True, cache_hash=True):
    """An op with its inputs and outputs, which it also gives by name: `node.x`, `node.out`.

    An optional input or output that is absent reads as None, and an input that repeats as a tuple.
    """

    op: Op
    inputs: tuple[TensorIr, ...]
    outputs: tuple[TensorIr, ...]

    def __getattr__(self, name: str) -> Any:
        if name not in self.op.input_names + self.op.output_names:
            raise AttributeError(f"this node has no input or output named {name!r}")
        names = self.op.input_names
        if self.op.variadic and name == names[-1]:
            return self.inputs[len(names) - 1 :]
        named = dict(zip(names, self.inputs, strict=False))
        named.update(zip(self.op.present_outputs, self.outputs, strict=True))
        return named.get(name)

    def __str__(self) -> str:
        inputs = "".join(f" {tensor.id}" for tensor in self.inputs)
        return f"{', '.join(map(str, self.outputs))} = {self.op!r}{inputs}"
