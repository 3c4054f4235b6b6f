"""Turning ONNX's graphs into steps, checked against the schemas of the installed onnx package."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import onnx

from pullback.errors import FormatError
from pullback.onnx.protos import DTYPES, Proto, UnsupportedError, read_tensor, type_name
from pullback.onnx.readers import EXPANDED, READERS
from pullback.onnx.running import Block, Branch, Expansion, Known, Operation, Step

OLDEST_OPSET = 7
"""Before it, broadcasting and many attributes meant something else."""
NEWEST_OPSET = 29
"""The readers were written against this one. An op that has changed since is refused."""

_DOMAINS = ("", "ai.onnx")
_TYPE_ATTRIBUTES = ("to", "dtype")
_Kind = onnx.AttributeProto


class Parser:
    """Collects all that is unsupported as it goes, so that one error can name it all."""

    def __init__(self, opset_imports: Iterable[Proto], path: Path | None = None) -> None:
        self.opset: int = max((x.version for x in opset_imports if x.domain in _DOMAINS), default=1)
        self.path = path
        self.unsupported: set[str] = set()
        if self.opset > (newest := onnx.defs.onnx_opset_version()):
            raise UnsupportedError(
                f"onnx.load: the model has opset {self.opset}, and the installed onnx package "
                f"knows up to {newest}"
            )

    def finish(self) -> None:
        if self.unsupported:
            listed = ", ".join(sorted(self.unsupported))
            raise UnsupportedError(f"onnx.load: the model needs what pullback lacks: {listed}")

    def graph(self, graph: Proto, outer: Iterable[str] = ()) -> Block:
        for value in (*graph.input, *graph.output):
            if (kind := value.type.WhichOneof("value")) not in (None, "tensor_type"):
                self.unsupported.add(f"{kind.removesuffix('_type')} values")
            elif code := value.type.tensor_type.elem_type:
                self._has_type(code)
        if graph.sparse_initializer:
            self.unsupported.add("sparse tensors")
        constants = {x.name: Known(self._tensor(x)) for x in graph.initializer}
        defined = {*outer, *constants, *(x.name for x in graph.input)}
        defined.update(x.values.name for x in graph.sparse_initializer)
        return self._block(graph.node, [x.name for x in graph.output], defined, constants)

    def _block(
        self, nodes: Iterable[Proto], outputs: list[str], defined: set[str], known: dict[str, Known]
    ) -> Block:
        steps = []
        for node in nodes:
            _check_defined(filter(None, node.input), defined, _label(node))
            if step := self._step(node, defined):
                steps.append(step)
            defined.update(node.output)
        _check_defined(outputs, defined, "the graph's result")
        return Block(steps, outputs, known)

    def _step(self, node: Proto, defined: set[str]) -> Step | None:
        graphs = {x.name: self.graph(x.g, defined) for x in node.attribute if x.HasField("g")}
        if (schema := self._schema(node)) is None:
            return None
        attributes = _attributes(node, schema)
        names = _label(node), list(node.input), list(node.output)
        if node.op_type == "If":
            return Branch(*names, graphs["then_branch"], graphs["else_branch"])
        if node.op_type in EXPANDED:
            return Expansion(*names, _Function(node, schema, attributes, self.opset).body)
        options = {name: self._value(attribute) for name, attribute in attributes.items()}
        return Operation(*names, READERS[node.op_type], options, schema.since_version)

    def _schema(self, node: Proto) -> Any:
        name = node.op_type
        if node.domain not in _DOMAINS:
            self.unsupported.add(f"{node.domain}.{name}")
        elif name not in READERS and name not in EXPANDED and name != "If":
            self.unsupported.add(str(name))
        elif (schema := _find_schema(name, self.opset)) is None:
            self.unsupported.add(f"{name} in opset {self.opset}")
        elif schema.since_version > NEWEST_OPSET:
            self.unsupported.add(f"{name} of opset {schema.since_version}")
        elif schema.since_version < getattr(_find_schema(name, OLDEST_OPSET), "since_version", 0):
            self.unsupported.add(f"{name} before opset {OLDEST_OPSET} (see onnx.version_converter)")
        else:
            return schema
        return None

    def _value(self, attribute: Proto) -> Any:
        if attribute.type == _Kind.TENSOR:
            return self._tensor(attribute.t)
        if attribute.type == _Kind.STRING and attribute.name != "value_string":
            return attribute.s.decode(errors="replace")
        if attribute.name in _TYPE_ATTRIBUTES:
            return DTYPES[attribute.i] if self._has_type(attribute.i) else None
        if attribute.type not in (_Kind.INT, _Kind.INTS, _Kind.FLOAT, _Kind.FLOATS):
            self.unsupported.add(f"constants given as {attribute.name}")
        return onnx.helper.get_attribute_value(attribute)

    def _tensor(self, tensor: Proto) -> Any:
        return read_tensor(tensor, self.path) if self._has_type(tensor.data_type) else None

    def _has_type(self, code: int) -> bool:
        if code not in DTYPES:
            self.unsupported.add(f"{type_name(code)} tensors")
        return code in DTYPES


class _Function:
    """A node whose op ONNX defines by other ops. The definition may depend on its inputs' types."""

    def __init__(self, node: Proto, schema: Any, attributes: Mapping[str, Proto], opset: int):
        self._node, self._name = node.SerializeToString(), node.op_type
        self._attributes = {name: x.SerializeToString() for name, x in attributes.items()}
        self._opset, self._version = opset, schema.since_version

    def body(self, types: list[Proto]) -> tuple[list[str], Block]:
        """The names of the definition's inputs, and its steps."""
        node, function = onnx.NodeProto.FromString(self._node), self._definition(types)
        pairs = itertools.zip_longest(function.input, node.input)
        absent = {name for name, given in pairs if not given}
        for inner in function.node:
            inner.input[:] = ["" if name in absent else name for name in inner.input]
            for attribute in [x for x in inner.attribute if x.ref_attr_name]:
                name, given = attribute.name, self._attributes.get(attribute.ref_attr_name)
                if given is None:
                    inner.attribute.remove(attribute)
                else:
                    attribute.ParseFromString(given)
                    attribute.name = name
        parser = Parser(function.opset_import)
        outputs = list(itertools.compress(function.output, node.output))
        block = parser._block(function.node, outputs, set(function.input), {})
        parser.finish()
        return list(function.input), block

    def _definition(self, types: list[Proto]) -> Proto:
        schema = onnx.defs.get_schema(self._name, self._opset)
        if schema.has_context_dependent_function:
            described = [x.SerializeToString() for x in types]
            version = min(schema.context_dependent_function_opset_versions)
            data = schema.get_context_dependent_function_with_opset_version(
                version, self._node, described
            )
        else:
            data = schema.get_function_with_opset_version(min(schema.function_opset_versions))
        if not data:
            raise FormatError("ONNX has no definition for these inputs and attributes")
        return onnx.FunctionProto.FromString(data)


def _find_schema(name: str, opset: int) -> Any:
    try:
        return onnx.defs.get_schema(name, opset)
    except (onnx.defs.SchemaError, TypeError):
        return None


def _label(node: Proto) -> str:
    return f"the {node.op_type} node {node.name or next(iter(node.output), '')!r}"


def _check_defined(names: Iterable[str], defined: set[str], reader: str) -> None:
    if missing := [name for name in names if name not in defined]:
        raise FormatError(
            f"onnx.load: {reader} reads {missing[0]!r}, which nothing before it makes"
        )


def _attributes(node: Proto, schema: Any) -> dict[str, Proto]:
    """The node's attributes and the defaults of the rest, once it is seen to fit its schema."""
    where, known = f"onnx.load: {_label(node)}", schema.attributes
    inputs, outputs = len(node.input), len(node.output)
    if not (
        schema.min_input <= inputs <= schema.max_input
        and schema.min_output <= outputs <= schema.max_output
    ):
        raise FormatError(f"{where} cannot have {inputs} inputs and {outputs} outputs")
    found = {name: x.default_value for name, x in known.items() if x.default_value.type}
    for attribute in node.attribute:
        if attribute.name not in known or attribute.type != int(known[attribute.name].type):
            raise FormatError(f"{where} has an unknown or mistyped attribute {attribute.name!r}")
        found[attribute.name] = attribute
    if missing := [name for name, x in known.items() if x.required and name not in found]:
        raise FormatError(f"{where} lacks the attribute {missing[0]!r}")
    return found
