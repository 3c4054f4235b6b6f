"""pullback's kernels on PyTorch's tensors: as functions, or through `patch` in any model."""

import pullback.torch.requirement  # noqa: F401
from pullback.torch.backend.reporting import compile_report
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
from pullback.torch.fused import (
    correlation_lookup,
    hash_grid,
    local_correlation,
    multi_scale_deformable_attention,
    sample_planes,
    splat,
    ssim,
)
from pullback.torch.patching import Patch, patch
from pullback.torch.wrapping import wrap

__all__ = [
    "Patch",
    "compile_report",
    "conv1d",
    "conv2d",
    "conv3d",
    "conv_transpose1d",
    "conv_transpose2d",
    "conv_transpose3d",
    "correlation_lookup",
    "deform_conv2d",
    "grid_sample",
    "hash_grid",
    "interpolate",
    "local_correlation",
    "multi_scale_deformable_attention",
    "pad",
    "patch",
    "roi_align",
    "sample_planes",
    "splat",
    "ssim",
    "warp",
    "wrap",
]
