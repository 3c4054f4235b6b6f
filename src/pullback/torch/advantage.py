"""The classes of convolution that `patch` takes: those in which `benchmarks.bridge` is ahead."""

from collections.abc import Sequence
from math import prod

from torch import Tensor


def is_ahead(
    x: Tensor, weight: Tensor, stride: Sequence[int], dilation: Sequence[int], groups: int
) -> bool:
    return bool(groups > 1 and weight.shape[1] == 1 and prod(weight.shape[2:]) >= 49)
