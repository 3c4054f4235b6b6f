"""Saving tensors, and the containers around them, as safetensors files.

Each tensor is stored under its path, such as "model.conv.weight". The metadata entry "pullback" is
JSON with a version, a checksum and a tree that puts the containers and plain values back. In the
tree, lists and JSON's scalars stand for themselves, and all else is an object with one tag.
A tensor's may have a second, if it is a parameter or requires a gradient.
"""

import json
import math
import zlib
from collections.abc import Mapping
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from pullback import dtypes
from pullback.backends import get_device
from pullback.errors import DTypeError, FormatError
from pullback.files import PathLike, reading, save_file
from pullback.functional.creation import tensor
from pullback.graph.file import MAGIC
from pullback.graph.tensor_ir import check_shape
from pullback.nn.module import Parameter
from pullback.tensors.core import Tensor

VERSION = 1
_ENTRY, _METADATA = "pullback", "__metadata__"
_MOST_HEADER_BYTES = 100_000_000  # The limit of the safetensors library.
_DTYPES = {
    "BOOL": dtypes.bool_, "U8": dtypes.uint8, "I32": dtypes.int32, "I64": dtypes.int64,
    "F16": dtypes.float16, "BF16": dtypes.bfloat16, "F32": dtypes.float32, "F64": dtypes.float64,
}  # fmt: skip

Arrays = dict[str, NDArray[Any]]


def save(tensors: Any, path: PathLike) -> None:
    """Writes a dict of tensors, or any nest of dicts, lists, tuples, tensors and plain values.

    Other tools read the file as safetensors. Whatever happens meanwhile, `path` holds either its
    old contents or all the new.
    """
    import safetensors.numpy

    arrays = Arrays()
    try:
        tree = _encode(tensors, (), arrays)
    except RecursionError:
        raise DTypeError("save: a container holds itself, or nests too deeply") from None
    entry = {"version": VERSION, "crc32": _checksum(tree, arrays), "tree": tree}
    # One entry only: the library writes several in an order that changes from run to run.
    contents = safetensors.numpy.save(arrays, {_ENTRY: json.dumps(entry)})
    save_file(path, [contents], "save")


def load(path: PathLike, device: str = "cpu") -> Any:
    """What `save` wrote, or the dict of tensors in any safetensors file. It executes nothing."""
    destination = get_device(device).name
    with reading(path, "load") as (file, size):
        arrays, entry = _parse(file, size)
        tree = _checked_tree(entry, arrays)
    tensors = {name: tensor(values, device=destination) for name, values in arrays.items()}
    try:
        return tensors if entry is None else _decode(tree, tensors)
    except (KeyError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise FormatError(f"cannot load {path}: its tree is malformed ({error!r})") from None


def _encode(item: Any, place: tuple[object, ...], arrays: Arrays) -> Any:
    """The tree for `item`. Its tensors go into `arrays`."""
    item = item.item() if isinstance(item, np.generic) else item
    if isinstance(item, Tensor):
        name = _name(place) if place else "tensor"
        while name in arrays or name == _METADATA:
            name += "'"
        arrays[name] = item.numpy()
        if isinstance(item, Parameter):
            return {"tensor": name, "parameter": item.requires_grad}
        return {"tensor": name} | ({"requires_grad": True} if item.requires_grad else {})
    if isinstance(item, Mapping):
        pairs = [
            (_encode(k, place, arrays), _encode(v, (*place, k), arrays)) for k, v in item.items()
        ]
        return {"dict": pairs}
    if isinstance(item, list | tuple):
        items = [_encode(part, (*place, number), arrays) for number, part in enumerate(item)]
        return items if isinstance(item, list) else {"tuple": items}
    if isinstance(item, float) and not math.isfinite(item):
        return {"float": repr(item)}
    if item is None or isinstance(item, bool | int | float | str):
        return item
    hint = "; save its .state_dict()" if hasattr(item, "state_dict") else ""
    raise DTypeError(
        "save: takes pullback tensors, numbers, text and None, in dicts, lists and tuples; got "
        f"{type(item).__name__}{f' at {_name(place)!r}' if place else ''}{hint}"
    )


def _name(place: tuple[object, ...]) -> str:
    return ".".join(map(str, place)).encode(errors="replace").decode()


def _decode(tree: Any, tensors: dict[str, Tensor]) -> Any:
    match tree:
        case {"tensor": name, "parameter": bool(requires_grad)}:
            return Parameter(tensors[name], requires_grad)
        case {"tensor": name, "requires_grad": True}:
            return tensors[name].requires_grad_()
        case {"tensor": name}:
            return tensors[name]
        case {"dict": pairs}:
            return dict(_decode(pairs, tensors))
        case {"tuple": items}:
            return tuple(_decode(items, tensors))
        case {"float": text}:
            return float(text)
        case list():
            return [_decode(item, tensors) for item in tree]
        case dict():
            raise ValueError(f"unknown tags {list(tree)}")
    return tree


def _checksum(tree: Any, arrays: Arrays) -> int:
    names = sorted(arrays)
    types = [(name, arrays[name].dtype.name, arrays[name].shape) for name in names]
    checksum = zlib.crc32(json.dumps([tree, types]).encode())
    for name in names:
        checksum = zlib.crc32(arrays[name].reshape(-1).view(np.uint8).data, checksum)
    return checksum


def _parse(file: BinaryIO, size: int) -> tuple[Arrays, str | None]:
    """The arrays of a safetensors file, and our entry in its metadata."""
    import safetensors

    header = _read_header(file, size)
    file.seek(0)
    try:
        stored = dict(safetensors.deserialize(file.read()))  # type: ignore[no-untyped-call]
    except safetensors.SafetensorError as error:
        raise _unreadable(error) from None
    metadata = header.pop(_METADATA, None) or {}
    return {name: _array(name, **stored[name]) for name in header}, metadata.get(_ENTRY)


def _read_header(file: BinaryIO, size: int) -> dict[str, Any]:
    """It must account for the file's size, so that no wrong file is ever read whole."""
    start = file.read(9)
    if start.startswith(b"PK\x03\x04") and start[8:] != b"{":
        raise FormatError(
            "it is a zip archive, as torch.save writes; convert it with safetensors.torch.save_file"
        )
    if start.startswith(MAGIC):
        raise FormatError("it is a graph file; open it with pb.load_graph")
    length = int.from_bytes(start[:8], "little")
    if length > min(size - 8, _MOST_HEADER_BYTES):
        raise _unreadable(f"a header of {length:,} bytes in a file of {size:,}")
    file.seek(8)
    try:
        header = dict(json.loads(file.read(length)))
        ends = [int(x["data_offsets"][1]) for name, x in header.items() if name != _METADATA]
    except (LookupError, TypeError, ValueError, OverflowError, RecursionError) as error:
        raise _unreadable(f"its header is malformed: {error}") from None
    if (declared := 8 + length + max(ends, default=0)) != size:
        raise _unreadable(f"it should have {declared:,} bytes, and has {size:,}")
    return header


def _unreadable(cause: object) -> FormatError:
    return FormatError(f"it is cut short, damaged or no safetensors file ({cause})")


def _array(name: str, dtype: str, shape: list[int], data: Any) -> NDArray[Any]:
    if dtype not in _DTYPES:
        raise FormatError(f"{name!r} has the dtype {dtype}, and tensors hold {', '.join(_DTYPES)}")
    try:
        elements = np.frombuffer(data, dtypes.to_numpy(_DTYPES[dtype]))
        return elements.reshape(check_shape(tuple(shape)))
    except ValueError as error:
        raise FormatError(f"{name!r} has the shape {shape} ({error})") from None


def _checked_tree(entry: str | None, arrays: Arrays) -> Any:
    if entry is None:
        return None
    try:
        fields = json.loads(entry)
        version = fields["version"]
        is_whole = version == VERSION and fields["crc32"] == _checksum(fields["tree"], arrays)
    except (KeyError, TypeError, ValueError, RecursionError):
        raise FormatError(f"its metadata entry {_ENTRY!r} is damaged") from None
    if version != VERSION:
        raise FormatError(
            f"it has version {version} and this pullback reads version {VERSION}; upgrade pullback"
        )
    if not is_whole:
        raise FormatError(
            "its checksum does not match, so it is damaged; if another tool changed it on purpose, "
            f"write it without the metadata entry {_ENTRY!r}"
        )
    return fields["tree"]
