"""pullback's kernels on PyTorch's tensors: as functions, or through `patch` in any model."""

import pullback.torch.requirement  # noqa: F401
from pullback.torch.functions import (
    conv1d,
    conv2d,
    conv3d,
    conv_transpose1d,
    conv_transpose2d,
    conv_transpose3d,
    deform_conv2d,
    grid_sample,
    interpolate,
    pad,
    roi_align,
    warp,
)
from pullback.torch.patching import Patch, patch

__all__ = [
    "Patch",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "deform_conv2d",
    "grid_sample",
    "interpolate",
    "pad",
    "patch",
    "roi_align",
    "warp",
]
