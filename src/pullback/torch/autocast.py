"""The casts of `torch.autocast`, chosen so that results have the dtypes of PyTorch's own.

Outside autocast, each function returns its tensors as they are.
"""

from collections.abc import Sequence

import torch
from torch import Tensor

_CASTABLE = (torch.float16, torch.bfloat16, torch.float32)
_is_on_anywhere = torch._C._is_any_autocast_enabled


def _is_on(x: Tensor) -> bool:
    return bool(
        _is_on_anywhere()
        and isinstance(x, Tensor)
        and x.dtype in _CASTABLE
        and (x.is_cpu or x.is_cuda)
        and torch.is_autocast_enabled(x.device.type)
    )


def convolution_dtype(x: Tensor) -> torch.dtype:
    return torch.get_autocast_dtype(x.device.type) if _is_on(x) else x.dtype


def convolution(inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    if not _is_on_anywhere():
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
