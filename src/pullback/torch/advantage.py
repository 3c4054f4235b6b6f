"""The classes of convolution that `patch` takes: those in which `benchmarks.bridge` is ahead."""

from math import prod

import torch
from torch import Tensor

# The taps that a depthwise kernel needs: beside a contiguous input, and beside any other.
_LEAST_CPU_TAPS = {torch.float32: (25, 25)}
_LEAST_GPU_TAPS = {torch.float32: (9, 49), torch.bfloat16: (9, 49), torch.float16: (49, 49)}
_LEAST_GPU_WORK = 2**24
"""Inputs times taps. With less, the host's time for a call outweighs what the kernels save."""
_MOST_THIN_CHANNELS = 16


def is_ahead(x: Tensor, dtype: torch.dtype, weight: Tensor, groups: int) -> bool:
    outputs, inputs, *kernel = weight.shape
    is_depthwise = inputs == 1 and outputs == groups
    is_thin = len(kernel) == 3 and groups == 1 and max(inputs, outputs) <= _MOST_THIN_CHANNELS
    if not (is_depthwise or (is_thin and x.is_cpu and x.is_contiguous())):
        return False
    least, taps = (_LEAST_GPU_TAPS if x.is_cuda else _LEAST_CPU_TAPS).get(dtype), prod(kernel)
    if least is None or taps < least[not x.is_contiguous()]:
        return False
    return bool(x.is_cpu or x.numel() * taps >= _LEAST_GPU_WORK)
