"""Copying between NumPy arrays and device memory."""

import functools
from math import prod
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pullback.backends import Array, Device, Layout
from pullback.compiler.runner import Runner, op_runner
from pullback.dtypes import from_numpy, to_numpy
from pullback.errors import OutOfMemoryError
from pullback.ops.movement import Copy


def upload(data: NDArray[Any], device: Device) -> Array:
    """A row-major copy of `data`, which has a dtype that tensors can hold."""
    dtype = from_numpy(data.dtype)
    array = device.empty(data.shape, dtype)
    if data.size:
        native = np.ascontiguousarray(data, to_numpy(dtype))
        device.write(array, native.reshape(-1).view(np.uint8))
    return array


def download(array: Array) -> NDArray[Any]:
    """A row-major copy. Neither the tape nor a trace sees the packing that it may need."""
    layout = array.layout
    try:
        data = np.empty(layout.shape, to_numpy(layout.dtype))
    except MemoryError:
        nbytes = prod(layout.shape) * layout.dtype.itemsize
        raise OutOfMemoryError(f"the host is out of memory: asked for {nbytes:,} bytes") from None
    if data.size:
        (packed,) = _packing(layout)([array])
        layout.device.read(packed, data.reshape(-1).view(np.uint8))
    return data


@functools.lru_cache(256)
def _packing(layout: Layout) -> Runner:
    return op_runner(layout.device, Copy(tuple(range(len(layout.shape)))), (layout,))
