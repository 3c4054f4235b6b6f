"""The graph file. `docs/graph-format.md` is its specification.

Reading executes nothing: it decodes typed data, looks op names up in a fixed table and checks
every node against its shape rule.
"""

import hashlib
import os
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from pullback.dtypes import DType
from pullback.errors import FileError, FormatError, PullbackError
from pullback.files import write_atomically
from pullback.graph.graph import Graph
from pullback.graph.op import Node, Op
from pullback.graph.tensor_ir import Shape, TensorId, TensorIr

MAGIC = b"PULLBACK"
VERSION = 1
_PREFIX = struct.Struct("<8sIQ")  # Magic, version, bytes of the description.
_CHECKSUM_BYTES = 32

OpTable = Mapping[str, type[Op]]


class _StoredOp(msgspec.Struct, forbid_unknown_fields=True):
    name: str
    options: dict[str, Any]


class _StoredNode(msgspec.Struct, forbid_unknown_fields=True):
    op: _StoredOp
    inputs: list[int]
    outputs: list[tuple[int, Shape, DType]]


class _Description(msgspec.Struct, forbid_unknown_fields=True):
    nodes: list[_StoredNode]
    inputs: list[int]
    outputs: list[int]
    constants: list[tuple[int, int]]  # Id and size in bytes, in the order of their data.
    result: Any


def write_graph(graph: Graph, path: str | os.PathLike[str]) -> None:
    description = msgspec.msgpack.encode(_describe(graph))
    chunks = [_PREFIX.pack(MAGIC, VERSION, len(description)), description]
    chunks += graph.constants.values()
    checksum = hashlib.sha256()
    for chunk in chunks:
        checksum.update(chunk)
    try:
        write_atomically(Path(path), [*chunks, checksum.digest()])
    except OSError as error:
        raise FileError(error.errno, f"cannot write a graph: {error.strerror}", str(path)) from None


def read_graph(path: str | os.PathLike[str], ops: OpTable) -> Graph:
    try:
        contents = Path(path).read_bytes()
    except OSError as error:
        raise FileError(error.errno, f"cannot read a graph: {error.strerror}", str(path)) from None
    try:
        description, data = _split(memoryview(contents))
        graph = _rebuild(msgspec.msgpack.decode(description, type=_Description), data, ops)
        graph.validate()
    except (PullbackError, msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise FormatError(f"cannot load the graph {path}: {error}") from None
    return graph


def _describe(graph: Graph) -> _Description:
    nodes = [
        _StoredNode(
            _store_op(node.op),
            _ids(node.inputs),
            [(int(out.id), out.shape, out.dtype) for out in node.outputs],
        )
        for node in graph.nodes
    ]
    constants = [(int(tensor_id), len(data)) for tensor_id, data in graph.constants.items()]
    return _Description(nodes, _ids(graph.inputs), _ids(graph.outputs), constants, graph.result)


def _ids(tensors: tuple[TensorIr, ...]) -> list[int]:
    return [int(tensor.id) for tensor in tensors]


def _store_op(op: Op) -> _StoredOp:
    options = op.options.items()
    return _StoredOp(op.name, {k: _store_op(v) if isinstance(v, Op) else v for k, v in options})


def _split(contents: memoryview) -> tuple[memoryview, memoryview]:
    """Checks the envelope, and returns the description and the constants' data."""
    if contents[: len(MAGIC)] != MAGIC:
        raise FormatError("it is not a pullback graph file")
    if len(contents) < _PREFIX.size + _CHECKSUM_BYTES:
        raise FormatError("it is cut short")
    _, version, size = _PREFIX.unpack_from(contents)
    if version != VERSION:
        raise FormatError(
            f"it has format version {version} and this pullback reads version {VERSION}; "
            "upgrade pullback"
        )
    body, checksum = contents[:-_CHECKSUM_BYTES], contents[-_CHECKSUM_BYTES:]
    if hashlib.sha256(body).digest() != checksum:
        raise FormatError("its checksum does not match, so it is damaged or cut short")
    end = _PREFIX.size + size
    return body[_PREFIX.size : end], body[end:]


def _rebuild(description: _Description, data: memoryview, ops: OpTable) -> Graph:
    tensors: dict[int, TensorIr] = {}

    def look_up(ids: list[int]) -> tuple[TensorIr, ...]:
        if missing := set(ids) - tensors.keys():
            raise FormatError(f"%{min(missing)} is used, but no earlier node defines it")
        return tuple(tensors[tensor_id] for tensor_id in ids)

    nodes = []
    for stored in description.nodes:
        outputs = tuple(TensorIr(TensorId(i), shape, dtype) for i, shape, dtype in stored.outputs)
        nodes.append(Node(_load_op(stored.op, ops), look_up(stored.inputs), outputs))
        tensors.update((output.id, output) for output in outputs)
    return Graph(
        tuple(nodes),
        look_up(description.inputs),
        look_up(description.outputs),
        _load_constants(description.constants, data),
        _tuples(description.result),
    )


def _tuples(item: Any) -> Any:
    return tuple(map(_tuples, item)) if isinstance(item, list) else item


def _load_constants(sizes: list[tuple[int, int]], data: memoryview) -> dict[TensorId, bytes]:
    if any(size < 0 for _, size in sizes) or sum(size for _, size in sizes) != len(data):
        raise FormatError("the sizes of its constants do not add up to its data")
    constants = {}
    for tensor_id, size in sizes:
        constants[TensorId(tensor_id)], data = bytes(data[:size]), data[size:]
    return constants


def _load_op(stored: _StoredOp, ops: OpTable) -> Op:
    if stored.name not in ops:
        raise FormatError(f"it uses the op {stored.name!r}, which this pullback does not have")
    options = {
        name: _load_op(msgspec.convert(value, _StoredOp), ops) if isinstance(value, dict) else value
        for name, value in stored.options.items()
    }
    return ops[stored.name].from_options(options)
