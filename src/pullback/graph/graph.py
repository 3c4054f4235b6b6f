"""A whole program: nodes in the order in which they run."""

import textwrap
from collections.abc import Mapping
from dataclasses import dataclass, field, fields
from math import prod
from types import MappingProxyType
from typing import Any

from pullback.dtypes import DType
from pullback.errors import FormatError
from pullback.graph.op import Node, Op
from pullback.graph.tensor_ir import Shape, TensorId, TensorIr, TensorType

Result = int | tuple["Result", ...] | None
"""An output by its number, None, or a tuple of these."""


class Leaf(Op, frozen=True):
    """A value that comes from outside the graph: an input, a parameter or a constant."""

    shape: Shape
    dtype: DType

    input_names = ()

    def infer(self) -> TensorType:
        return TensorType(self.shape, self.dtype)


@dataclass(frozen=True)
class Graph:
    """Nodes in running order. Every `Leaf` is one of `inputs` or has its bytes in `constants`."""

    nodes: tuple[Node, ...]
    inputs: tuple[TensorIr, ...]
    outputs: tuple[TensorIr, ...]
    constants: Mapping[TensorId, bytes] = field(default_factory=dict, hash=False, repr=False)
    """Row-major, little-endian elements."""
    result: Result = 0
    """How a call returns the outputs."""

    def __post_init__(self) -> None:
        for name in ("nodes", "inputs", "outputs"):  # Lists are welcome, but would not hash.
            object.__setattr__(self, name, tuple(getattr(self, name)))
        object.__setattr__(self, "constants", MappingProxyType(dict(self.constants)))

    def __reduce__(self) -> tuple[Any, ...]:
        values = (getattr(self, item.name) for item in fields(self))
        return type(self), tuple(dict(v) if isinstance(v, Mapping) else v for v in values)

    def validate(self) -> None:
        """Checks every node against its shape rule, and that values exist before they are used."""
        defined: dict[TensorId, TensorIr] = {}
        for node in self.nodes:
            _check_defined(node.inputs, defined)
            inferred = node.op.output_types(*node.inputs)
            if inferred != tuple((output.shape, output.dtype) for output in node.outputs):
                raise FormatError(f"the outputs of `{node}` are not those of its shape rule")
            for output in node.outputs:
                if defined.setdefault(output.id, output) is not output:
                    raise FormatError(f"{output.id} is defined twice")
        _check_defined(self.inputs + self.outputs, defined)
        self._check_leaves(defined)
        _check_result(self.result, len(self.outputs))

    def _check_leaves(self, defined: Mapping[TensorId, TensorIr]) -> None:
        leaves = [node.outputs[0].id for node in self.nodes if isinstance(node.op, Leaf)]
        if sorted(leaves) != sorted([*(tensor.id for tensor in self.inputs), *self.constants]):
            raise FormatError("each Leaf must be exactly one input or one constant")
        for tensor_id, data in self.constants.items():
            tensor = defined[tensor_id]
            if len(data) != prod(tensor.shape) * tensor.dtype.itemsize:
                raise FormatError(f"{len(data)} bytes do not fit the constant {tensor}")

    def __str__(self) -> str:
        lines = [f"graph({', '.join(str(tensor.id) for tensor in self.inputs)}):"]
        for node in self.nodes:
            note = "  # constant" if node.outputs[0].id in self.constants else ""
            lines.append(f"  {node}{note}")
        lines.append(f"  return {', '.join(str(tensor.id) for tensor in self.outputs)}")
        return "\n".join(lines)

    def to_dot(self) -> str:
        """The graph in Graphviz's language: `dot -Tsvg` draws it."""
        lines = ["digraph {", '  node [shape=box, fontname="monospace"];']
        made_by = {}
        for number, node in enumerate(self.nodes):
            made_by.update(dict.fromkeys(node.outputs, f"n{number}"))
            shape = ", shape=ellipse" if isinstance(node.op, Leaf) else ""
            lines.append(f"  n{number} [label={_dot_label(repr(node.op), *node.outputs)}{shape}];")
            lines += [f'  {made_by[x]} -> n{number} [label="{x.id}"];' for x in node.inputs]
        for number, output in enumerate(self.outputs):
            lines.append(f'  out{number} [label="output {number}", shape=plaintext];')
            lines.append(f'  {made_by[output]} -> out{number} [label="{output.id}"];')
        return "\n".join([*lines, "}\n"])


def _dot_label(*parts: object) -> str:
    """Short lines, in which nothing has a meaning to Graphviz."""
    lines = [line for part in parts for line in textwrap.wrap(str(part), 60)]
    escapes = str.maketrans({"\\": "\\\\", '"': '\\"', "&": "&amp;"})
    return '"' + "".join(line.translate(escapes) + "\\l" for line in lines) + '"'


def _check_result(result: object, count: int) -> None:
    if isinstance(result, tuple):
        for item in result:
            _check_result(item, count)
    elif result is not None and not (isinstance(result, int) and 0 <= result < count):
        raise FormatError(f"the result names {result!r}, but there are {count} outputs")


def _check_defined(tensors: tuple[TensorIr, ...], defined: Mapping[TensorId, TensorIr]) -> None:
    for tensor in tensors:
        if defined.get(tensor.id) != tensor:
            raise FormatError(f"{tensor} is used, but no earlier node defines it")
