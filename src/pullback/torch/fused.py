"""The fused ops on PyTorch's tensors. Each is its namesake in `pullback`, wrapped."""

from collections.abc import Callable
from typing import Any

from pullback.functional import lookups, similarity, splatting
from pullback.torch.wrapping import wrap


def _public(function: Callable[..., Any]) -> Callable[..., Any]:
    wrapped = wrap(function)
    wrapped.__module__ = __name__  # So that a module which holds it can be pickled.
    return wrapped


correlation_lookup = _public(lookups.correlation_lookup)
hash_grid = _public(lookups.hash_grid)
local_correlation = _public(similarity.local_correlation)
multi_scale_deformable_attention = _public(lookups.multi_scale_deformable_attention)
sample_planes = _public(lookups.sample_planes)
splat = _public(splatting.splat)
ssim = _public(similarity.ssim)
