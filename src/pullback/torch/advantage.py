"""The classes of convolution that `patch` takes: those in which `benchmarks.bridge` is ahead."""

from math import prod

import torch
from torch import Tensor

# The taps that a depthwise kernel needs: beside a contiguous input, and beside any other.
_LEAST_CPU_TAPS = {torch.float32: (25, 25)}
_LEAST_GPU_TAPS = {torch.float32: (9, 49), torch.bfloat16: (9, 49), torch.float16: (49, 49)}
_LEAST_PASS_TAPS = 3
"""For one pass of a separable filter, on a contiguous input in float32."""
_LEAST_GPU_WORK = {1: 2**25, 2: 2**25, 3: 2**22}
"""Inputs times taps, by rank. With less, a call costs the host more than its kernels save."""
_MOST_THIN_CHANNELS = 16


def is_ahead(x: Tensor, dtype: torch.dtype, weight: Tensor, groups: int) -> bool:
    outputs, inputs, *kernel = weight.shape
    is_depthwise = inputs == 1 and outputs == groups
    is_thin = len(kernel) == 3 and groups == 1 and max(inputs, outputs) <= _MOST_THIN_CHANNELS
    if not (is_depthwise or (is_thin and x.is_cpu and x.is_contiguous())):
        return False
    least, taps = (_LEAST_GPU_TAPS if x.is_cuda else _LEAST_CPU_TAPS).get(dtype), prod(kernel)
    is_pass = is_depthwise and len(kernel) > 1 and taps == max(kernel) and dtype is torch.float32
    if least and is_pass:
        least = _LEAST_PASS_TAPS, least[1]
    if least is None or taps < least[not x.is_contiguous()]:
        return False
    return bool(x.is_cpu or x.numel() * taps >= _LEAST_GPU_WORK[len(kernel)])
