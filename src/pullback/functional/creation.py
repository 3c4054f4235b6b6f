"""Constructors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypedDict, TypeGuard, Unpack

import numpy as np
from numpy.typing import NDArray

from pullback.autodiff import dispatch
from pullback.backends import get_device
from pullback.dtypes import (
    DType,
    Kind,
    Number,
    check_dtype,
    default_dtype,
    float32,
    int64,
    integer_range,
    kind_of,
    to_numpy,
)
from pullback.errors import DTypeError, OptionError, PullbackError, ShapeError
from pullback.functional.arguments import (
    Ints,
    read_choice,
    read_element,
    read_int,
    read_ints,
    read_size,
)
from pullback.graph import Op
from pullback.graph.tensor_ir import check_shape
from pullback.ops.creation import Full, Ramp
from pullback.ops.movement import Expand, Reshape, Unslice
from pullback.planning.operand import Operand
from pullback.tensors import dlpack, host
from pullback.tensors.core import Tensor, wrap
from pullback.tensors.links import Form, own_link

__all__ = [
    "arange", "as_tensor", "empty", "empty_like", "eye", "from_dlpack", "from_numpy", "full",
    "full_like", "is_tensor", "linspace", "meshgrid", "ones", "ones_like", "tensor", "zeros",
    "zeros_like",
]  # fmt: skip


class Options(TypedDict, total=False):
    """The keywords that every constructor takes."""

    dtype: DType | None
    device: str | None
    requires_grad: bool


def read_options(
    where: str, options: Options, default: DType, like: Tensor | None = None
) -> tuple[DType, str | None, bool]:
    if unknown := options.keys() - Options.__annotations__.keys():
        raise DTypeError(f"{where}: takes dtype, device and requires_grad; got {min(unknown)}")
    dtype, device = options.get("dtype"), options.get("device")
    if like is not None:
        default, device = like.dtype, device or like.device
    dtype = default if dtype is None else check_dtype(dtype)
    return dtype, device, options.get("requires_grad", False)


def _create(op: Op, device: str | None, requires_grad: bool) -> Tensor:
    return dispatch.create(op, get_device(device)).requires_grad_(requires_grad)


def tensor(
    data: Any, *, dtype: DType | None = None, device: str | None = None, requires_grad: bool = False
) -> Tensor:
    """A copy of an array, a number or nested lists. Python floats become float32."""
    if isinstance(data, Tensor):
        return data.detach().to(device=device, dtype=dtype).clone().requires_grad_(requires_grad)
    try:
        values = np.asarray(data)
    except ValueError as error:
        raise ShapeError(f"tensor: nested lists must be of equal lengths ({error})") from None
    except PullbackError:
        raise
    except (TypeError, RuntimeError) as error:
        raise DTypeError(
            f"tensor: NumPy cannot read the data ({error}). Join tensors with pb.stack, and take "
            "another library's with pb.from_dlpack"
        ) from None
    if values.dtype.kind not in "biuf" and values.dtype.name != "bfloat16":
        raise DTypeError(f"tensor: data must be real numbers; got values of type {values.dtype}")
    if dtype is None and values.dtype == np.float64 and not _holds_float64(data):
        dtype = float32
    if dtype is not None:
        if not hasattr(data, "dtype"):
            _check_range(values, check_dtype(dtype))
        with np.errstate(over="ignore", invalid="ignore"):
            values = values.astype(to_numpy(check_dtype(dtype)), copy=False)
    return wrap(host.upload(values, get_device(device))).requires_grad_(requires_grad)


def _holds_float64(data: Any) -> bool:
    """Whether some part has that dtype itself, and is not a Python float."""
    if isinstance(data, list | tuple):
        return set(map(type, data)) != {float} and any(map(_holds_float64, data))
    return str(getattr(data, "dtype", "")).endswith("float64")


def _check_range(numbers: NDArray[Any], dtype: DType) -> None:
    """An array wraps around as it is converted, but a number that was written out must fit."""
    if kind_of(dtype) is Kind.INTEGER and numbers.size:
        low, high = integer_range(dtype)
        for extreme in (numbers.min().item(), numbers.max().item()):
            if not low - 1 < extreme < high + 1:
                raise OptionError(f"tensor: {extreme} is not a value of {dtype}")


def as_tensor(data: Any, *, dtype: DType | None = None, device: str | None = None) -> Tensor:
    """A tensor converted by `to`, with its history; anything else copied by `tensor`."""
    if isinstance(data, Tensor):
        return data.to(device=device, dtype=dtype)
    return tensor(data, dtype=dtype, device=device)


def from_numpy(ndarray: NDArray[Any], /) -> Tensor:
    """A copy of a NumPy array, on the CPU. To share its memory, use `from_dlpack`."""
    if not isinstance(ndarray, np.ndarray):
        raise DTypeError(f"from_numpy: takes a NumPy array; got {type(ndarray).__name__}")
    return tensor(ndarray)


def is_tensor(obj: object, /) -> TypeGuard[Tensor]:
    """Whether this is a `pb.Tensor`."""
    return isinstance(obj, Tensor)


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor on the memory of another library's array, until an in-place op gives it its own."""
    if isinstance(ext_tensor, Tensor):
        return ext_tensor.detach()
    x = wrap(dlpack.adopt(ext_tensor))
    x._link = own_link(x, Form.of(Operand(0, x.dtype, x.shape, x.stride())))
    return x


def _filled(where: str, size: Any, value: object, options: Options, like: Tensor | None) -> Tensor:
    number = dispatch.as_number(where, value)
    dtype, device, requires_grad = read_options(where, options, default_dtype(number), like)
    op = Full(read_ints(where, "size", size), read_element(where, number, dtype), dtype)
    return _create(op, device, requires_grad)


def full(size: Ints, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """A tensor of one value. Like all constructors it takes dtype, device and requires_grad."""
    return _filled("full", size, fill_value, options, None)


def zeros(*sizes: Ints, size: Ints | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of 0, for `zeros(2, 3)` or `zeros((2, 3))`. `empty` is the same."""
    return _filled("zeros", read_size("zeros", sizes, size), 0.0, options, None)


def ones(*sizes: Ints, size: Ints | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of 1, for `ones(2, 3)` or `ones((2, 3))`."""
    return _filled("ones", read_size("ones", sizes, size), 1.0, options, None)


def _filled_like(where: str, input: Tensor, value: object, options: Options) -> Tensor:
    dispatch.check_tensor(where, input)
    return _filled(where, input.shape, value, options, input)


def full_like(input: Tensor, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """`full` with the shape, dtype and device of `input`."""
    return _filled_like("full_like", input, fill_value, options)


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """`zeros` with the shape, dtype and device of `input`. `empty_like` is the same."""
    return _filled_like("zeros_like", input, 0, options)


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    """`ones` with the shape, dtype and device of `input`."""
    return _filled_like("ones_like", input, 1, options)


# Memory that was never written would make results differ between runs.
empty, empty_like = zeros, zeros_like


def new_full(input: Tensor, size: Ints, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """`full` with this tensor's dtype and device."""
    return _filled("new_full", size, fill_value, options, input)


def new_zeros(
    input: Tensor, *sizes: Ints, size: Ints | None = None, **options: Unpack[Options]
) -> Tensor:
    """`zeros` with this tensor's dtype and device."""
    return _filled("new_zeros", read_size("new_zeros", sizes, size), 0, options, input)


def new_ones(
    input: Tensor, *sizes: Ints, size: Ints | None = None, **options: Unpack[Options]
) -> Tensor:
    """`ones` with this tensor's dtype and device."""
    return _filled("new_ones", read_size("new_ones", sizes, size), 1, options, input)


def new_tensor(input: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """`tensor` with this tensor's dtype and device."""
    dtype, device, requires_grad = read_options("new_tensor", options, input.dtype, input)
    return tensor(data, dtype=dtype, device=device, requires_grad=requires_grad)


def _ramp(
    size: int, first: Number, last: Number, options: tuple[DType, str | None, bool]
) -> Tensor:
    dtype, device, requires_grad = options
    if dtype.is_floating_point:
        return _create(Ramp(size, float(first), float(last), dtype), device, requires_grad)
    if isinstance(first, int) and isinstance(last, int) and (last - first) % max(size - 1, 1) == 0:
        return _create(Ramp(size, int(first), int(last), dtype), device, requires_grad)
    # The steps are not whole, and a GPU may lack the float64 that would place them exactly.
    values = np.linspace(first, last, size)
    return tensor(values, dtype=dtype, device=device, requires_grad=requires_grad)


def arange(
    start: Number = 0, end: Number | None = None, step: Number = 1, **options: Unpack[Options]
) -> Tensor:
    """The values from `start` in `step`s up to but not including `end`; `arange(n)` starts at 0."""
    bounds = (0, start, step) if end is None else (start, end, step)
    start, end, step = numbers = [dispatch.as_number("arange", bound) for bound in bounds]
    if step == 0 or not all(map(math.isfinite, numbers)) or (end - start) * step < 0:
        raise OptionError(f"arange: steps of {step} do not lead from {start} to {end}")
    is_whole = all(isinstance(number, int) for number in numbers)
    size = int(-((start - end) // step)) if is_whole else math.ceil((end - start) / step)
    chosen = read_options("arange", options, int64 if is_whole else float32)
    return _ramp(size, start, start + max(size - 1, 0) * step, chosen)


def linspace(start: Number, end: Number, steps: int, **options: Unpack[Options]) -> Tensor:
    """`steps` evenly spaced values from `start` to `end`, both included."""
    first, last = dispatch.as_number("linspace", start), dispatch.as_number("linspace", end)
    if (size := read_int("linspace", "steps", steps)) < 0:
        raise OptionError(f"linspace: steps must not be negative; got {size}")
    return _ramp(
        size, first, last if size > 1 else first, read_options("linspace", options, float32)
    )


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """Ones on the diagonal of `n` rows and `m` columns."""
    dtype, device, requires_grad = read_options("eye", options, float32)
    rows, columns = read_int("eye", "n", n), read_int("eye", "m", n if m is None else m)
    size, count = math.prod(check_shape((rows, columns))), min(rows, columns)
    one = dispatch.scalar(read_element("eye", 1, dtype), dtype, get_device(device))
    ones = dispatch.apply(Expand((count,)), one)
    flat = dispatch.apply(Unslice((0,), (columns + 1 if count > 1 else 1,), (size,)), ones)
    return dispatch.apply(Reshape((rows, columns)), flat).requires_grad_(requires_grad)


def meshgrid(
    *tensors: Tensor | Sequence[Tensor], indexing: str | None = None
) -> tuple[Tensor, ...]:
    """Each 1-D tensor along its own axis of a grid: in order for "ij", and "xy" swaps two."""
    given: Any = (
        tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors
    )
    dispatch.check_tensor("meshgrid", *given)
    if any(x.ndim > 1 for x in given):
        raise ShapeError(f"meshgrid: takes 1-D tensors; got shapes {[x.shape for x in given]}")
    axes = list(range(len(given)))
    if read_choice("meshgrid", "indexing", indexing or "ij", ("ij", "xy")) == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [given[axis].numel() for axis in axes]
    return tuple(
        x.reshape([x.numel() if other == axis else 1 for other in range(len(axes))]).expand(shape)
        for x, axis in zip(given, axes, strict=True)
    )
