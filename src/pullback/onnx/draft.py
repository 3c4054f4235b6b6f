"""An ONNX graph as it is being written. Values have numbers until `graph` names them."""

import itertools
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import onnx
from numpy.typing import NDArray

from pullback.dtypes import DType
from pullback.errors import OptionError
from pullback.onnx.protos import BUFFER_NOTE, CODES, Proto, UnsupportedError

_LARGEST_FILE = 2**31 - 2**24  # Protobuf's limit, less room for the nodes.


@dataclass(frozen=True)
class Ref:
    number: int


class Port(NamedTuple):
    """An input or an output of the graph."""

    value: Ref
    dtype: DType
    shape: tuple[int | str | None, ...]


class State(NamedTuple):
    name: str
    is_buffer: bool


@dataclass
class DraftNode:
    op_type: str
    inputs: list[Ref | None]
    outputs: list[Ref]
    attributes: dict[str, Any]
    is_unsupported: bool = False


@dataclass
class Draft:
    nodes: list[DraftNode] = field(default_factory=list)
    constants: dict[Ref, NDArray[Any]] = field(default_factory=dict)
    state: dict[Ref, State] = field(default_factory=dict)
    """The constants that become initialisers. The rest are nodes, and so are never trained."""
    inputs: list[Port] = field(default_factory=list)
    outputs: list[Port] = field(default_factory=list)
    _count: int = 0

    def new(self) -> Ref:
        self._count += 1
        return Ref(self._count)

    def node(self, op_type: str, *inputs: Ref | None, outputs: int = 1, **attributes: Any) -> Ref:
        """Adds a node, and returns its first output."""
        made = [self.new() for _ in range(outputs)]
        self.nodes.append(DraftNode(op_type, list(inputs), made, attributes))
        return made[0]

    def constant(self, values: NDArray[Any]) -> Ref:
        self.constants[ref := self.new()] = values
        return ref

    def prune(self) -> None:
        needed: set[Ref | None] = {port.value for port in self.outputs}
        kept = []
        for node in reversed(self.nodes):
            if needed.intersection(node.outputs):
                if node.op_type == "MaxPool" and node.outputs[-1] not in needed:
                    del node.outputs[-1]  # Runtimes are quicker without the indices.
                kept.append(node)
                needed.update(node.inputs)
        self.nodes = kept[::-1]
        self.constants = {ref: x for ref, x in self.constants.items() if ref in needed}

    def graph(self, input_names: list[str], output_names: list[str]) -> Proto:
        if (size := sum(x.nbytes for x in self.constants.values())) > _LARGEST_FILE:
            raise UnsupportedError(f"onnx.export: a file holds up to 2 GiB; got {size:,} bytes")
        names = self._names(input_names + output_names)
        nodes, initialisers = [], []
        for ref, values in self.constants.items():
            tensor = onnx.numpy_helper.from_array(np.asarray(values), names[ref])
            if ref not in self.state:
                nodes.append(onnx.helper.make_node("Constant", [], [names[ref]], value=tensor))
                continue
            initialisers.append(tensor)
            if self.state[ref].is_buffer:
                tensor.doc_string = BUFFER_NOTE
        for node in self.nodes:
            ends = ([names[x] if x else "" for x in refs] for refs in (node.inputs, node.outputs))
            nodes.append(onnx.helper.make_node(node.op_type, *ends, **node.attributes))
        inputs, outputs = (
            [onnx.helper.make_tensor_value_info(names[x], CODES[t], shape) for x, t, shape in ports]
            for ports in (self.inputs, self.outputs)
        )
        return onnx.helper.make_graph(nodes, "pullback", inputs, outputs, initialisers)

    def _names(self, port_names: list[str]) -> dict[Ref, str]:
        if len(set(port_names)) != len(port_names):
            raise OptionError(
                f"onnx.export: inputs and outputs need distinct names; got {port_names}"
            )
        names = dict(zip((x.value for x in self.inputs + self.outputs), port_names, strict=True))
        taken = set(port_names)
        wishes = [(ref, state.name) for ref, state in self.state.items()]
        others = itertools.chain(self.constants, *(node.outputs for node in self.nodes))
        for ref, wish in wishes + [(ref, f"v{ref.number}") for ref in others]:
            if ref not in names:
                while wish in taken:
                    wish += "_"
                names[ref] = wish
                taken.add(wish)
        return names
