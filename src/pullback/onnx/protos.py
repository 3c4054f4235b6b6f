"""Getting models, tensors and types out of ONNX's files, which may be damaged or untrusted."""

import math
import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from numpy.typing import NDArray

from pullback.dtypes import TENSOR_DTYPES, DType, to_numpy
from pullback.errors import DTypeError, FileError, FormatError, PullbackError
from pullback.files import reading

Proto = Any

CODES: dict[DType, int] = {
    dtype: onnx.helper.np_dtype_to_tensor_dtype(to_numpy(dtype)) for dtype in TENSOR_DTYPES
}
DTYPES = {code: dtype for dtype, code in CODES.items()}
BUFFER_NOTE = "buffer"
"""The doc string of an initialiser that is not to be trained."""


class UnsupportedError(PullbackError, NotImplementedError):
    """A model is sound, but has ops or types that cannot be carried over."""


def type_name(code: int) -> str:
    names = onnx.TensorProto.DataType
    return str(names.Name(code)).lower() if code in names.values() else f"number {code}"


def read_model(source: object) -> tuple[Proto, Path | None]:
    """The model, without its external data, and the file that it came from."""
    if isinstance(source, onnx.ModelProto):
        return source, None
    if isinstance(source, bytes):
        return _parse(source, "the data"), None
    if not isinstance(source, str | os.PathLike):
        raise DTypeError(
            f"onnx.load: takes a path, bytes or a ModelProto; got {type(source).__name__}"
        )
    path = Path(source)
    with reading(path, "read the ONNX model") as (file, size):
        if size >= 2**31:
            raise FormatError(f"it has {size:,} bytes, and ONNX files end at 2 GiB")
        data = file.read(size)
    return _parse(data, str(path)), path


def _parse(data: bytes, name: str) -> Proto:
    if data.startswith(b"version https://git-lfs"):
        raise FormatError(f"onnx.load: {name} only points to a model; fetch it with `git lfs pull`")
    try:
        model = onnx.load_model_from_string(data)
    except Exception as error:  # Each build of protobuf has its own kinds.
        raise FormatError(f"onnx.load: {name} is damaged or is not ONNX ({error})") from None
    if not (model.graph.output and (model.opset_import or 0 < model.ir_version < 3)):
        raise FormatError(f"onnx.load: {name} is damaged or is not ONNX (it has no whole graph)")
    return model


def read_tensor(tensor: Proto, model_path: Path | None) -> NDArray[Any]:
    """The values of a tensor whose type is one of `DTYPES`."""
    try:
        if min(tensor.dims, default=0) < 0:
            raise ValueError(f"its shape is {list(tensor.dims)}")
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            return _read_external(tensor, model_path)
        values: NDArray[Any] = onnx.numpy_helper.to_array(tensor)
    except (ValueError, TypeError, OverflowError) as error:
        raise FormatError(f"onnx.load: cannot read the tensor {tensor.name!r}: {error}") from None
    return values


def _read_external(tensor: Proto, model_path: Path | None) -> NDArray[Any]:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location, offset = entries.get("location", ""), int(entries.get("offset", 0))
    if model_path is None:
        raise ValueError(f"its data is in {location!r}, so the model must be loaded by its path")
    path = Path(os.path.realpath(model_path.parent / location))
    # A download cache holds the model and its data as links into one other folder.
    folders = model_path.parent.resolve(), model_path.resolve().parent
    if not any(path.is_relative_to(folder) for folder in folders):
        raise ValueError(f"its data is in {location!r}, which is outside the model's folder")
    dtype, count = to_numpy(DTYPES[tensor.data_type]), math.prod(tensor.dims)
    size = count * dtype.itemsize
    try:
        if not path.is_file():
            raise FileNotFoundError("there is no such file")
        if (
            int(entries.get("length", size)) != size
            or not 0 <= offset <= path.stat().st_size - size
        ):
            raise ValueError(f"{location!r} does not hold its {size} bytes at offset {offset}")
        return np.fromfile(path, dtype, count, offset=offset).reshape(tuple(tensor.dims))
    except OSError as error:
        raise FileError(f"onnx.load: cannot read the model's data in {path}: {error}") from None
