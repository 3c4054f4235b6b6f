"""Reading a tensor's values on the host: as arrays, numbers and text, or through DLPack."""

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from pullback.autodiff.mapped import Mapped
from pullback.autodiff.mode import is_staging, mode
from pullback.autodiff.mutation import lend
from pullback.autodiff.views import current
from pullback.backends import get_device
from pullback.dtypes import DType, bfloat16, float32
from pullback.errors import AutodiffError, DTypeError, ExchangeError, ShapeError
from pullback.tensors import dlpack, host
from pullback.tensors.core import Tensor


def numpy(input: Tensor, *, force: bool = False) -> NDArray[Any]:
    """A copy on the host, from any device and with any history, whatever `force` says."""
    check_readable(input)
    return host.download(current(input)._array)


def check_readable(input: Tensor) -> None:
    if is_staging():
        raise AutodiffError(
            "jit: item, numpy, bool and the like cannot read a tensor while tracing, since "
            "replays would keep today's value. Return the tensor and read it outside, or use "
            "pb.where in place of a branch"
        )
    for observer in mode.observers:
        observer.check_readable(current(input))


def tolist(input: Tensor) -> Any:
    """The elements as Python numbers, in nested lists."""
    values = input.numpy()
    return (values.astype(np.float32) if input.dtype is bfloat16 else values).tolist()


def item(input: Tensor) -> Any:
    """The one element, as a Python number."""
    if input.numel() != 1:
        raise ShapeError(f"only one element can become a number; got shape {input.shape}")
    value = input.numpy().item()
    return float(value) if input.dtype.is_floating_point else value


def as_array(input: Tensor, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    if copy is False:
        raise ExchangeError("a tensor becomes a NumPy array by copy; share with from_dlpack")
    return np.asarray(input.numpy(), dtype)


def as_bool(input: Tensor) -> Any:
    return bool(input.item())


def as_float(input: Tensor) -> Any:
    return float(input.item())


def as_int(input: Tensor) -> Any:
    return int(input.item())


def as_index(input: Tensor) -> Any:
    if input.dtype.is_floating_point or input.shape:
        raise DTypeError(f"an index must be one integer; got {input.dtype} of {input.shape}")
    return operator.index(input.item())


def formatted(input: Tensor, spec: str) -> str:
    is_number = bool(spec) or not (input.shape or mode.observers or is_staging())
    return format(input.item(), spec) if is_number else repr(input)


def dlpack_device(input: Tensor) -> Any:
    return dlpack.export_device(input._array)


def as_dlpack(
    input: Tensor,
    *,
    stream: Any = None,
    max_version: Any = None,
    dl_device: Any = None,
    copy: Any = None,
) -> Any:
    """Shares this tensor's memory. No copy or snapshot of it sees what the other side writes."""
    check_readable(input)
    device = input._array.layout.device
    moves = dl_device is not None and tuple(dl_device) != (device.dlpack_type, device.index)
    if moves and (copy is False or dl_device[0] != dlpack.CPU):
        raise ExchangeError(f"a tensor on {input.device} cannot be shared on {dl_device}")
    # PyTorch aborts on negative strides, which only an imported array can have.
    if moves or copy or min(input.stride(), default=0) < 0:
        array = host.upload(numpy(input), get_device("cpu") if moves else device)
    else:
        dlpack_device(input)
        array = lend(input)
    return dlpack.export(array, stream, max_version)


def describe(x: Tensor) -> str:
    notes = []
    if x.numel() == 0 or x.numel() > np.get_printoptions()["threshold"]:
        notes.append(f"shape={x.shape}")
    if x.dtype not in (float32, DType.int64, DType.bool_):
        notes.append(f"dtype={x.dtype!r}")
    if x.device != "cpu":
        notes.append(f"device={x.device!r}")
    if x.requires_grad:
        notes.append("requires_grad=True")
    if is_staging() or type(x._array) is Mapped:
        kind = "<traced>" if is_staging() else "<mapped>"
        return f"tensor({', '.join(dict.fromkeys([kind, f'shape={x.shape}', *notes]))})"
    values = host.download(current(x)._array)  # Printing is allowed even under pb.trace.
    if x.dtype.is_floating_point:
        values = values.astype(np.float64)
    text = np.array2string(values, precision=4, separator=", ", prefix="tensor(")
    return f"tensor({', '.join([text, *notes])})"
