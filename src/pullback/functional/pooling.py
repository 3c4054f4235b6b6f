"""Pooling. It takes (N, C, spatial) or (C, spatial), and is written once for any rank."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from pullback.autodiff import dispatch
from pullback.autodiff.mode import mode
from pullback.dtypes import DType, int64
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional.arguments import Ints, named, read_flag, read_int, read_per_axis
from pullback.graph import Shape
from pullback.ops.pooling import AdaptiveMaxPool, AvgPool, Maximising, MaxPool, narrowest_indices
from pullback.ops.resampling import Interpolate
from pullback.tensors.core import Tensor

__all__ = [
    "adaptive_avg_pool1d", "adaptive_avg_pool2d", "adaptive_avg_pool3d", "adaptive_max_pool1d",
    "adaptive_max_pool2d", "adaptive_max_pool3d", "avg_pool1d", "avg_pool2d", "avg_pool3d",
    "max_pool1d", "max_pool2d", "max_pool3d",
]  # fmt: skip

OutputSize = int | Sequence[int | None]


def _batched(where: str, input: Tensor, rank: int) -> Tensor:
    dispatch.check_tensor(where, input)
    if input.ndim - rank not in (1, 2):
        raise ShapeError(
            f"{where}: needs shape (N, C, spatial) or (C, spatial) with {rank} spatial axes; "
            f"got {input.shape}"
        )
    return input if input.ndim == rank + 2 else input.unsqueeze(0)


def _like(out: Tensor, input: Tensor) -> Tensor:
    """`out` without its batch, if `input` had none."""
    return out if out.ndim == input.ndim else out.squeeze(0)


def _read_window(
    where: str, rank: int, kernel_size: Ints, stride: Ints | None, padding: Ints
) -> tuple[Shape, Shape, Shape]:
    kernel = read_per_axis(where, "kernel_size", kernel_size, rank)
    is_default = stride is None or (isinstance(stride, list | tuple) and not stride)
    steps = kernel if is_default else read_per_axis(where, "stride", stride, rank)
    return kernel, steps, read_per_axis(where, "padding", padding, rank)


def _read_size(where: str, size: OutputSize, spatial: Shape) -> Shape:
    if isinstance(size, list | tuple) and len(size) == len(spatial):
        size = [old if new is None else new for new, old in zip(size, spatial, strict=True)]
    sizes = read_per_axis(where, "output_size", size, len(spatial))
    if min(sizes) < 1:
        raise OptionError(f"{where}: output_size must be positive; got {sizes}")
    return sizes


def _index_dtype(where: str, x: Tensor, return_indices: bool) -> DType | None:
    """Indices that only the gradient will read are narrow, and those that nothing will are none."""
    if read_flag(where, "return_indices", return_indices):
        return int64
    return narrowest_indices(x.shape[2:]) if x.requires_grad and mode.grad_enabled else None


def _maximise(op: Maximising, x: Tensor, input: Tensor, return_indices: bool) -> Any:
    outputs = dispatch.apply_all(op, (x,))
    return tuple(_like(y, input) for y in outputs) if return_indices else _like(outputs[0], input)


def _avg_pool(rank: int) -> Callable[..., Tensor]:
    where = f"avg_pool{rank}d"

    @named(where)
    def pool(
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Tensor:
        """The mean of each window. What overhangs the padding under `ceil_mode` never counts."""
        x = _batched(where, input, rank)
        if divisor_override is not None:
            divisor_override = read_int(where, "divisor_override", divisor_override)
        window = _read_window(where, rank, kernel_size, stride, padding)
        ceils = read_flag(where, "ceil_mode", ceil_mode)
        counts_pad = read_flag(where, "count_include_pad", count_include_pad)
        op = AvgPool(*window, ceils, counts_pad, divisor_override)
        return _like(dispatch.apply(op, x), input)

    return pool


def _max_pool(rank: int) -> Callable[..., Any]:
    where = f"max_pool{rank}d"

    @named(where)
    def pool(
        input: Tensor,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        """The maximum of each window, and if asked its flat position within its image.

        The first of equal maxima wins, and takes the gradient. A NaN beats any number.
        """
        x = _batched(where, input, rank)
        window = _read_window(where, rank, kernel_size, stride, padding)
        spacing = read_per_axis(where, "dilation", dilation, rank)
        ceils = read_flag(where, "ceil_mode", ceil_mode)
        op = MaxPool(*window, ceils, spacing, _index_dtype(where, x, return_indices))
        return _maximise(op, x, input, return_indices)

    return pool


def _adaptive_avg_pool(rank: int) -> Callable[..., Tensor]:
    where = f"adaptive_avg_pool{rank}d"

    @named(where)
    def pool(input: Tensor, output_size: OutputSize) -> Tensor:
        """The means of `output_size` windows that cover the input. A size of None stays."""
        x = _batched(where, input, rank)
        size = _read_size(where, output_size, x.shape[2:])
        if not x.dtype.is_floating_point:
            raise DTypeError(f"{where}: takes floats; got {x.dtype}")
        if max(size) == 1 and 0 not in x.shape[2:]:  # A reduction shares a window among threads.
            return input.mean(tuple(range(-rank, 0)), keepdim=True)
        return _like(dispatch.apply(Interpolate(size, "area"), x), input)

    return pool


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    where = f"adaptive_max_pool{rank}d"

    @named(where)
    def pool(input: Tensor, output_size: OutputSize, return_indices: bool = False) -> Any:
        """The maxima of `output_size` windows that cover the input. A size of None stays."""
        x = _batched(where, input, rank)
        size = _read_size(where, output_size, x.shape[2:])
        op = AdaptiveMaxPool(size, _index_dtype(where, x, return_indices))
        return _maximise(op, x, input, return_indices)

    return pool


_avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, (1, 2, 3))
max_pool1d, max_pool2d, max_pool3d = map(_max_pool, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, (1, 2, 3))


def avg_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """`avg_pool2d` along one axis. As in PyTorch, it has no `divisor_override`."""
    return _avg_pool1d(input, kernel_size, stride, padding, ceil_mode, count_include_pad)
