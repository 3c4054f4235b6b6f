"""Sharing memory with other libraries through DLPack."""

import ctypes
from typing import Any, NamedTuple

import numpy as np

from pullback.backends import Array, Layout, get_device
from pullback.backends.array import ALIGNMENT, Block, dense_strides
from pullback.backends.finalising import Finaliser
from pullback.backends.registry import device_name
from pullback.dtypes import TENSOR_DTYPES, DType, Kind, bfloat16, kind_of, uint8
from pullback.errors import DTypeError, ExchangeError

CPU = 1
_BACKENDS = {CPU: "cpu", 2: "cuda", 3: "cpu", 13: "cuda"}  # 3 is pinned memory, and 13 managed.
_VERSION = (1, 0)
_READ_ONLY = 1
_LEGACY_STREAM = 1
_DO_NOT_WAIT = -1


class _Description(ctypes.Structure):
    """DLTensor, with its nested structures laid flat."""

    _fields_ = (
        ("data", ctypes.c_void_p),
        ("device_type", ctypes.c_int32),
        ("device_id", ctypes.c_int32),
        ("ndim", ctypes.c_int32),
        ("code", ctypes.c_uint8),
        ("bits", ctypes.c_uint8),
        ("lanes", ctypes.c_uint16),
        ("shape", ctypes.POINTER(ctypes.c_int64)),
        ("strides", ctypes.POINTER(ctypes.c_int64)),
        ("byte_offset", ctypes.c_uint64),
    )


class _Versioned(ctypes.Structure):
    _fields_ = (
        ("version", ctypes.c_uint32 * 2),
        ("context", ctypes.c_void_p),
        ("deleter", ctypes.c_void_p),
        ("flags", ctypes.c_uint64),
        ("description", _Description),
    )


_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _type_code(dtype: DType) -> int:
    special = {bfloat16: 4, uint8: 1}
    return special.get(dtype, {Kind.BOOL: 6, Kind.INTEGER: 0, Kind.FLOAT: 2}[kind_of(dtype)])


_DTYPES = {(_type_code(dtype), 8 * dtype.itemsize, 1): dtype for dtype in TENSOR_DTYPES}


def _open(capsule: object) -> tuple[_Description, int]:
    """A capsule's description and flags."""
    name = _capsule_name(capsule)
    if name == b"dltensor":
        return _Description.from_address(_capsule_pointer(capsule, name)), 0
    if name != b"dltensor_versioned":
        raise ExchangeError(f"expected an unused DLPack capsule; got one named {name!r}")
    managed = _Versioned.from_address(_capsule_pointer(capsule, name))
    if managed.version[0] != _VERSION[0]:
        raise ExchangeError(f"DLPack version {managed.version[0]} is not supported")
    return managed.description, managed.flags


class _Lender:
    """Shows memory to NumPy, which never reads it, and keeps it alive meanwhile."""

    def __init__(self, array: Array) -> None:
        self.array = array
        size = array.layout.dtype.itemsize
        self.__array_interface__ = {
            "version": 3,
            "data": (array.address, False),
            "shape": array.layout.shape,
            "strides": tuple(stride * size for stride in array.layout.strides),
            "typestr": f"u{size}",
        }


def export_device(array: Array) -> tuple[int, int]:
    device = array.layout.device
    if device.dlpack_type is None:
        raise ExchangeError(f"memory on {device.name} cannot be shared; use .to('cpu') or .numpy()")
    return device.dlpack_type, device.index


def export(array: Array, stream: int | None, max_version: tuple[int, int] | None) -> object:
    """A capsule for `array`.

    NumPy builds it, and then its dtype and device are corrected. That leaves the deleter in C,
    where it is safe from any thread, during an exception and while the interpreter exits.
    """
    device, (device_type, device_id) = array.layout.device, export_device(array)
    device.flag.check()
    if stream is not None and stream not in (_DO_NOT_WAIT, 0, _LEGACY_STREAM):
        device.order_streams(0, stream)
    device.memory.share(array)
    capsule = np.asarray(_Lender(array)).__dlpack__(max_version=max_version)
    description, _ = _open(capsule)
    description.code = _type_code(array.layout.dtype)
    description.device_type, description.device_id = device_type, device_id
    return capsule


class Borrowed(NamedTuple):
    array: Array
    read_only: bool


def borrow(source: Any, stream: int = 0) -> Borrowed:
    """The memory of another library's array, ready for work on `stream`.

    The capsule is kept unconsumed as the array's owner, so its own destructor releases the memory.
    """
    capsule = _request(source, stream)
    description, flags = _open(capsule)
    kind = (description.code, description.bits, description.lanes)
    if kind not in _DTYPES:
        given = getattr(source, "dtype", kind)
        raise DTypeError(f"tensors hold {', '.join(map(str, TENSOR_DTYPES))}, not {given}")
    backend = _BACKENDS[description.device_type]
    device = get_device(device_name(backend, 0 if backend == "cpu" else description.device_id))
    dtype, shape = _DTYPES[kind], tuple(description.shape[: description.ndim])
    has_strides = bool(description.strides)
    strides = tuple(description.strides[: len(shape)]) if has_strides else dense_strides(shape)
    address = (description.data or 0) + description.byte_offset
    if address % dtype.itemsize:
        raise ExchangeError(f"an array of {dtype} must start at a multiple of {dtype.itemsize}")
    layout = Layout.of(device, dtype, shape, strides, address % ALIGNMENT == 0)
    return Borrowed(
        Array(layout, Block(address, 0, is_shared=True), address, capsule), bool(flags & _READ_ONLY)
    )


def _request(source: Any, stream: int) -> object:
    if not hasattr(source, "__dlpack__"):
        raise DTypeError(f"expects an array with __dlpack__; got {type(source).__name__}")
    try:
        device_type = int(source.__dlpack_device__()[0])
        if device_type not in _BACKENDS:
            raise BufferError(f"its DLPack device type {device_type} is neither a CPU nor CUDA")
        options = {"stream": stream or _LEGACY_STREAM} if _BACKENDS[device_type] == "cuda" else {}
        try:
            return source.__dlpack__(max_version=_VERSION, **options)
        except TypeError:  # A producer from before DLPack 1.0.
            return source.__dlpack__(**options)
    except (BufferError, RuntimeError, ValueError) as error:
        raise ExchangeError(f"cannot share this {type(source).__name__}: {error}") from error


def adopt(source: Any) -> Array:
    """`borrow` for a tensor, whose kernels may still be queued when it is dropped."""
    array = borrow(source).array
    loan = Finaliser(array.layout.device.waiting_steps(), held=array)
    return Array(array.layout, array.block, array.address, loan)
