"""The graph file. `docs/graph-format.md` is its specification.

Reading executes nothing: it decodes typed data, looks op names up in a fixed table and checks
every node against its shape rule.
"""

import hashlib
import struct
from collections.abc import Mapping
from typing import Any, BinaryIO

import msgspec

from pullback.dtypes import DType
from pullback.errors import FormatError, PullbackError
from pullback.files import PathLike, reading, save_file
from pullback.graph.graph import Graph
from pullback.graph.op import Node, Op
from pullback.graph.tensor_ir import Shape, TensorId, TensorIr

MAGIC = b"PULLBACK"
VERSION = 1
_PREFIX = struct.Struct("<8sIQ")  # Magic, version, bytes of the description.
_CHECKSUM_BYTES = 32
_MOST_DESCRIPTION_BYTES = 256 << 20  # Some three million nodes.
_MOST_NESTING = 64
_MOST_QUOTED = 1000

OpTable = Mapping[str, type[Op]]
Constants = dict[TensorId, bytes]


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


def write_graph(graph: Graph, path: PathLike, ops: OpTable) -> None:
    """Refuses a graph that `read_graph` would, such as one that has been edited wrongly."""
    for op in (node.op for node in graph.nodes):
        if ops.get(op.name) is not type(op):
            raise FormatError(f"cannot write the graph: {op.name} is not an op of pullback.ir")
    graph.validate()
    description = msgspec.msgpack.encode(_describe(graph))
    _check_description_size(len(description))
    chunks = [_PREFIX.pack(MAGIC, VERSION, len(description)), description]
    chunks += graph.constants.values()
    save_file(path, [*chunks, _checksum(chunks)], "write the graph")


def read_graph(path: PathLike, ops: OpTable) -> Graph:
    with reading(path, "load the graph") as (file, size):
        try:
            graph = _rebuild(*_read_parts(file, size), ops)
            graph.validate()
        except (PullbackError, msgspec.DecodeError, RecursionError) as error:
            message = str(error)  # It may quote any amount of the file.
            raise FormatError(
                message[:_MOST_QUOTED] + "…" * (len(message) > _MOST_QUOTED)
            ) from None
    return graph


def _checksum(chunks: list[bytes]) -> bytes:
    checksum = hashlib.sha256()
    for chunk in chunks:
        checksum.update(chunk)
    return checksum.digest()


def _check_description_size(size: int) -> None:
    if size > _MOST_DESCRIPTION_BYTES:
        raise FormatError(
            f"a graph's description may have at most {_MOST_DESCRIPTION_BYTES:,} bytes; "
            f"this one has {size:,}"
        )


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


def _read_parts(file: BinaryIO, size: int) -> tuple[_Description, Constants]:
    """Checks each size against the file's before it reads that much, and then the checksum."""
    prefix = file.read(_PREFIX.size)
    room = size - _PREFIX.size - _CHECKSUM_BYTES
    encoded = file.read(_description_size(prefix, room))
    try:
        description = msgspec.msgpack.decode(encoded, type=_Description)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise FormatError(f"its description is damaged ({error})") from None
    sizes, room = dict(description.constants), room - len(encoded)
    if len(sizes) != len(description.constants) or min(sizes.values(), default=0) < 0:
        raise FormatError("each constant must be listed once, with a size of at least 0")
    if (declared := sum(sizes.values())) != room:
        raise FormatError(
            f"it is {'cut short' if room < declared else 'too long'} or damaged: its constants "
            f"should have {declared:,} bytes, and there are {room:,}"
        )
    constants = {TensorId(tensor_id): file.read(count) for tensor_id, count in sizes.items()}
    if _checksum([prefix, encoded, *constants.values()]) != file.read(_CHECKSUM_BYTES):
        raise FormatError("its checksum does not match, so it is damaged")
    return description, constants


def _description_size(prefix: bytes, room: int) -> int:
    if not prefix.startswith(MAGIC):
        raise FormatError("it is not a pullback graph file")
    if room < 0:
        raise FormatError("it is cut short")
    _, version, size = _PREFIX.unpack(prefix)
    if version != VERSION:
        raise FormatError(
            f"it has format version {version} and this pullback reads version {VERSION}; "
            "upgrade pullback"
        )
    if size > room:
        raise FormatError("it is cut short or damaged: it ends inside its description")
    _check_description_size(size)
    return int(size)


def _rebuild(description: _Description, constants: Constants, ops: OpTable) -> Graph:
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
        constants,
        _tuples(description.result),
    )


def _tuples(item: Any, depth: int = 0) -> Any:
    if depth > _MOST_NESTING:
        raise FormatError(f"its result nests more than {_MOST_NESTING} deep")
    return tuple(_tuples(part, depth + 1) for part in item) if isinstance(item, list) else item


def _load_op(stored: _StoredOp, ops: OpTable) -> Op:
    if stored.name not in ops:
        raise _unknown(f"the op {stored.name!r}")
    if unknown := stored.options.keys() - ops[stored.name].__struct_fields__:
        raise _unknown(f"the option {min(unknown)!r} of {stored.name}")
    options = {
        name: _load_op(msgspec.convert(value, _StoredOp), ops) if isinstance(value, dict) else value
        for name, value in stored.options.items()
    }
    return ops[stored.name].from_options(options)


def _unknown(what: str) -> FormatError:
    return FormatError(f"it uses {what}, which this pullback does not have; a newer one may")
