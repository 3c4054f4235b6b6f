"""The classes of convolution that `patch` takes: those in which `benchmarks.bridge` is ahead."""

from collections.abc import Sequence
from math import prod

import torch
from torch import Tensor

_GPU_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
_LEAST_GPU_WORK = 2**24
"""Inputs times taps. With less, the host's time for a call outweighs what the kernels save."""
_THIN = 16


def is_ahead(x: Tensor, weight: Tensor, stride: Sequence[int], groups: int) -> bool:
    outputs, inputs, *kernel = weight.shape
    is_depthwise = inputs == 1 and outputs == groups
    is_thin = len(kernel) == 3 and groups == 1 and inputs <= _THIN and outputs <= _THIN
    if not (is_depthwise or is_thin) or any(step != 1 for step in stride) or prod(kernel) == 1:
        return False
    if x.is_cuda:
        return x.dtype in _GPU_DTYPES and bool(x.numel() * prod(kernel) >= _LEAST_GPU_WORK)
    return x.dtype is torch.float32
