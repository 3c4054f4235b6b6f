"""The casts of `torch.autocast`, chosen so that results have the dtypes of PyTorch's own.

Outside autocast, each function returns its tensors as they are.
"""

import contextlib
from collections.abc import Sequence

import torch
from torch import Tensor

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)


def is_on_anywhere() -> bool:
    return bool(torch.is_autocast_enabled("cuda") or torch.is_autocast_enabled("cpu"))


def half_dtype(device_type: str) -> torch.dtype | None:
    """None where autocast is off."""
    is_on = device_type in ("cpu", "cuda") and torch.is_autocast_enabled(device_type)
    return torch.get_autocast_dtype(device_type) if is_on else None


def _is_on(x: Tensor) -> bool:
    return bool(
        is_on_anywhere()
        and isinstance(x, Tensor)
        and x.dtype in _CASTABLE
        and (x.is_cpu or x.is_cuda)
        and torch.is_autocast_enabled(x.device.type)
    )


def convolution_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if _is_on(x) else x.dtype


def convolution(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not is_on_anywhere():
        return inputs
    return [x.to(convolution_dtype(x)) for x in inputs]


def sampling(input: Tensor, grid: Tensor) -> Sequence[Tensor]:
    if _is_on(input) and _is_on(grid) and (input.is_cpu or input.dtype is not grid.dtype):
        return input.float(), grid.float()
    return input, grid


def interpolation(x: Tensor, mode: str) -> Tensor:
    return x.float() if _is_on(x) and x.is_cuda and mode != "area" else x


def padding(x: Tensor, mode: str) -> Tensor:
    return x.float() if _is_on(x) and x.is_cpu and mode in ("reflect", "replicate") else x


def positions(x: Tensor, image: Tensor) -> Tensor:
    """Boxes or offsets, which need float32 whatever the dtype of their image."""
    return x.float() if _is_on(x) and _is_on(image) else x


def like(x: Tensor, image: Tensor) -> Tensor:
    return x.to(image.dtype) if _is_on(x) and _is_on(image) else x


def turned_off(beside: Tensor) -> contextlib.AbstractContextManager[object]:
    kind = beside.device.type
    return torch.autocast(kind, enabled=False) if half_dtype(kind) else contextlib.nullcontext()
