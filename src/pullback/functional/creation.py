"""Constructors."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np

from pullback.autodiff import dispatch
from pullback.backends import get_device
from pullback.dtypes import (
    DType,
    Number,
    bool_,
    check_dtype,
    default_dtype,
    float32,
    int64,
    to_numpy,
)
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional.arguments import (
    Ints,
    read_choice,
    read_int,
    read_ints,
    read_size,
    read_spread,
)
from pullback.graph import Op
from pullback.ops.creation import Full, Ramp
from pullback.tensors import core, dlpack, host

if TYPE_CHECKING:
    from pullback.tensors.core import Tensor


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
    if isinstance(data, core.Tensor):
        return data.detach().to(device=device, dtype=dtype).clone().requires_grad_(requires_grad)
    try:
        values = np.asarray(data)
    except ValueError as error:
        raise ShapeError(f"tensor: nested lists must be of equal lengths ({error})") from None
    if values.dtype.kind not in "biuf" and values.dtype.name != "bfloat16":
        raise DTypeError(f"tensor: data must be real numbers; got values of type {values.dtype}")
    if dtype is None and values.dtype == np.float64 and not hasattr(data, "dtype"):
        dtype = float32
    if dtype is not None:
        with np.errstate(over="ignore", invalid="ignore"):
            values = values.astype(to_numpy(check_dtype(dtype)), copy=False)
    return dispatch.wrap(host.upload(values, get_device(device))).requires_grad_(requires_grad)


def from_dlpack(ext_tensor: Any) -> Tensor:
    """A tensor on the memory of another library's array, which must not be written afterwards."""
    if isinstance(ext_tensor, core.Tensor):
        return ext_tensor.detach()
    return dispatch.wrap(dlpack.adopt(ext_tensor))


def _filled(where: str, size: Any, value: object, options: Options, like: Tensor | None) -> Tensor:
    number = dispatch.as_number(where, value)
    dtype, device, requires_grad = read_options(where, options, default_dtype(number), like)
    if dtype is bool_:
        number = bool(number)
    elif not dtype.is_floating_point and math.isfinite(number):
        number = int(number)
    op = Full(read_ints(where, "size", size), dispatch.full_value(number, dtype), dtype)
    return _create(op, device, requires_grad)


def full(size: Ints, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """A tensor of one value. Like all constructors it takes dtype, device and requires_grad."""
    return _filled("full", size, fill_value, options, None)


def zeros(*sizes: Ints, size: Ints | None = None, **options: Unpack[Options]) -> Tensor:
    return _filled("zeros", read_size("zeros", sizes, size), 0.0, options, None)


def ones(*sizes: Ints, size: Ints | None = None, **options: Unpack[Options]) -> Tensor:
    return _filled("ones", read_size("ones", sizes, size), 1.0, options, None)


def full_like(input: Tensor, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    dispatch.check_tensor("full_like", input)
    return new_full(input, input.shape, fill_value, **options)


def zeros_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Unpack[Options]) -> Tensor:
    return full_like(input, 1, **options)


# Memory that was never written would make results differ between runs.
empty, empty_like = zeros, zeros_like


def new_full(input: Tensor, size: Ints, fill_value: Number, **options: Unpack[Options]) -> Tensor:
    """`full` with this tensor's dtype and device."""
    return _filled("full", size, fill_value, options, input)


def new_zeros(input: Tensor, *size: Ints, **options: Unpack[Options]) -> Tensor:
    return new_full(input, read_spread("new_zeros", "size", size), 0, **options)


def new_ones(input: Tensor, *size: Ints, **options: Unpack[Options]) -> Tensor:
    return new_full(input, read_spread("new_ones", "size", size), 1, **options)


def _ramp(
    size: int, first: Number, last: Number, options: tuple[DType, str | None, bool]
) -> Tensor:
    dtype, device, requires_grad = options
    if dtype.is_floating_point:
        return _create(Ramp(size, float(first), float(last), dtype), device, requires_grad)
    if isinstance(first, int) and isinstance(last, int) and (last - first) % max(size - 1, 1) == 0:
        return _create(Ramp(size, int(first), int(last), dtype), device, requires_grad)
    return (
        _ramp(size, first, last, (float32, device, False)).to(dtype).requires_grad_(requires_grad)
    )


def arange(
    start: Number, end: Number | None = None, step: Number = 1, **options: Unpack[Options]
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
    size = read_int("linspace", "steps", steps)
    return _ramp(
        size, first, last if size > 1 else first, read_options("linspace", options, float32)
    )


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """Ones on the diagonal of `n` rows and `m` columns."""
    dtype, device, requires_grad = read_options("eye", options, float32)
    rows, columns = (
        arange(read_int("eye", "n", size), device=device) for size in (n, n if m is None else m)
    )
    diagonal: Tensor = rows[:, None] == columns
    return diagonal.to(dtype).requires_grad_(requires_grad)


def meshgrid(*tensors: Tensor | Sequence[Tensor], indexing: str = "ij") -> tuple[Tensor, ...]:
    """Each 1-D tensor spread along its own axis of a grid. "xy" swaps the first two axes."""
    given: Any = (
        tensors[0] if len(tensors) == 1 and isinstance(tensors[0], list | tuple) else tensors
    )
    dispatch.check_tensor("meshgrid", *given)
    if any(x.ndim > 1 for x in given):
        raise ShapeError(f"meshgrid: takes 1-D tensors; got shapes {[x.shape for x in given]}")
    axes = list(range(len(given)))
    if read_choice("meshgrid", "indexing", indexing, ("ij", "xy")) == "xy":
        axes[:2] = reversed(axes[:2])
    shape = [given[axis].numel() for axis in axes]
    return tuple(
        x.reshape([x.numel() if other == axis else 1 for other in range(len(axes))]).expand(shape)
        for x, axis in zip(given, axes, strict=True)
    )
