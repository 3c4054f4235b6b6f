"""The fused ops under the names and arguments of the extensions that they replace."""

import itertools
import math
import sys
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

import pullback as pb
from pullback.dtypes import widened
from pullback.errors import OptionError, ShapeError
from pullback.functional import lookups
from pullback.functional.arguments import read_choice
from pullback.functional.autocast import raised
from pullback.functional.splatting import sums_and_totals
from pullback.torch import fused, private
from pullback.torch.tracing import untraced
from pullback.torch.wrapping import wrap

__all__ = [
    "CorrBlock", "FunctionSoftsplat", "MSDeformAttnFunction", "MultiScaleDeformableAttnFunction",
    "TorchvisionCorrBlock", "fused_ssim", "fused_ssim3d", "ms_deform_attn_backward",
    "ms_deform_attn_forward", "replace_deformable_attention", "softsplat",
]  # fmt: skip

_Levels = Sequence[Sequence[int]]


# Deformable attention.


def _attention(
    value: pb.Tensor, shapes: _Levels, locations: pb.Tensor, weights: pb.Tensor
) -> pb.Tensor:
    """Mixed precision leaves a model's three tensors in any mixture of dtypes."""
    fitting = value.dtype, widened(value.dtype)
    locations, weights = (
        x if x.dtype in fitting else x.to(fitting[1]) for x in (locations, weights)
    )
    return pb.multi_scale_deformable_attention(value, shapes, locations, weights).contiguous()


_attend = wrap(_attention)


@wrap
def _attention_gradients(grad: pb.Tensor, shapes: _Levels, *inputs: pb.Tensor) -> Any:
    out = _attention(inputs[0], shapes, *inputs[1:])
    return [*pb.grad(out, inputs, grad, create_graph=True)]


_last_read: dict[str, tuple[Callable[[], Any], int, Any]] = {}


def _listed(role: str, x: Any) -> Any:
    """A read waits for the GPU. A model gives every layer the same tensor, so one is enough."""
    if not isinstance(x, Tensor):
        return x
    if x.is_inference():  # It does not count its changes.
        return x.tolist()
    last, version = _last_read.get(role), private.version_of(x)
    if last is None or last[0]() is not x or last[1] != version:
        last = _last_read[role] = weakref.ref(x), version, x.tolist()
    return last[2]


@untraced
def _levels(shapes: Any, starts: Any) -> _Levels:
    levels: _Levels = _listed("shapes", shapes)
    expected = [0, *itertools.accumulate(map(math.prod, levels))][:-1]
    if starts is not None and (given := [*_listed("starts", starts)]) != expected:
        raise ShapeError(
            f"deformable attention: the levels lie end to end, so level_start_index must be "
            f"{expected} for spatial_shapes {levels}; got {given}"
        )
    return levels


def ms_deform_attn_forward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    im2col_step: int = 64,
) -> Tensor:
    """As in the extension `MultiScaleDeformableAttention`. `im2col_step` changes nothing."""
    return _attend(value, _levels(spatial_shapes, level_start_index), sampling_loc, attn_weight)


def ms_deform_attn_backward(
    value: Tensor,
    spatial_shapes: Tensor,
    level_start_index: Tensor,
    sampling_loc: Tensor,
    attn_weight: Tensor,
    grad_output: Tensor,
    im2col_step: int = 64,
) -> Any:
    """The gradients of the value, the locations and the weights, as that extension gives them."""
    levels = _levels(spatial_shapes, level_start_index)
    return _attention_gradients(grad_output, levels, value, sampling_loc, attn_weight)


class MultiScaleDeformableAttnFunction:
    """As in mmcv. Its `apply` is differentiable to any order."""

    apply = staticmethod(ms_deform_attn_forward)


MSDeformAttnFunction = MultiScaleDeformableAttnFunction


def _transformers_function(value: Tensor, shapes: Any, locations: Tensor, weights: Tensor) -> Any:
    shapes = _levels(shapes, None) if isinstance(shapes, Tensor) else shapes
    return _attend(value, shapes, locations, weights)


class _TransformersAttention(torch.nn.Module):  # type: ignore[misc]
    def forward(
        self,
        value: Tensor,
        value_spatial_shapes: Tensor,
        value_spatial_shapes_list: _Levels,
        level_start_index: Tensor,
        sampling_locations: Tensor,
        attention_weights: Tensor,
        im2col_step: int,
    ) -> Any:
        return _attend(value, value_spatial_shapes_list, sampling_locations, attention_weights)


def replace_deformable_attention(model: torch.nn.Module) -> int:
    """Switches the deformable attention of a `transformers` model to ours, and counts its layers.

    Mask2Former and OneFormer call a function of their Python module, so for them the change
    reaches every model of that kind in the process.
    """
    count = 0
    for layer in [*model.modules()]:
        if type(layer).__name__.endswith("MultiscaleDeformableAttention"):
            source = vars(sys.modules[type(layer).__module__])
            if hasattr(layer, "attn"):
                layer.attn = _TransformersAttention()
            elif "multi_scale_deformable_attention" in source:
                source["multi_scale_deformable_attention"] = _transformers_function
            else:
                continue
            count += 1
    if not count:
        raise OptionError(
            f"replace_deformable_attention: {type(model).__name__} has no layer that is like those "
            "of transformers' Deformable DETR, Grounding DINO, RT-DETR or Mask2Former"
        )
    return count


# Correlation.


_correlation_features = wrap(lookups.correlation_features)
_correlate = wrap(lookups.correlate)


class CorrBlock:
    """As in the authors' RAFT. It keeps the feature maps, and no volume of all their pairs."""

    def __init__(self, fmap1: Tensor, fmap2: Tensor, num_levels: int = 4, radius: int = 4) -> None:
        self.num_levels, self.radius = num_levels, radius
        self.features = *_correlation_features(fmap1, fmap2, num_levels), (*fmap2.shape[2:],)

    def __call__(self, coords: Tensor) -> Tensor:
        return _correlate(*self.features, coords, self.radius, self.num_levels).contiguous().float()


class TorchvisionCorrBlock(torch.nn.Module):  # type: ignore[misc]
    """As `torchvision.models.optical_flow.raft.CorrBlock`."""

    def __init__(self, *, num_levels: int = 4, radius: int = 4) -> None:
        super().__init__()
        self.num_levels, self.radius = num_levels, radius
        self.out_channels = num_levels * (2 * radius + 1) ** 2
        self.features: tuple[Any, ...] = ()

    def build_pyramid(self, fmap1: Tensor, fmap2: Tensor) -> None:
        self.features = CorrBlock(fmap1, fmap2, self.num_levels).features

    def index_pyramid(self, centroids_coords: Tensor) -> Tensor:
        options = self.radius, self.num_levels
        return _correlate(*self.features, centroids_coords, *options).contiguous()


# Splatting.

_DIVISORS: dict[str, Callable[[pb.Tensor], pb.Tensor]] = {
    "addeps": lambda total: total + 1e-7,
    "zeroeps": lambda total: pb.where(total == 0, 1.0, total),
    "clipeps": lambda total: total.clamp(min=1e-7),
}
_OLDER_MODES = {
    "summation": "sum", "average": "avg-zeroeps", "linear": "linear-zeroeps",
    "softmax": "soft-zeroeps",
}  # fmt: skip


@wrap
def softsplat(tenIn: pb.Tensor, tenFlow: pb.Tensor, tenMetric: Any, strMode: str) -> pb.Tensor:  # noqa: N803
    """As in softmax-splatting. `strMode` is "sum", "avg", "linear" or "soft".

    The last three may end in "-addeps" (the default), "-zeroeps" or "-clipeps".
    """
    mode, _, guard = strMode.partition("-")
    read_choice("softsplat", "strMode", mode, ("sum", "avg", "linear", "soft"))
    divisor = _DIVISORS[read_choice("softsplat", "its ending", guard or "addeps", (*_DIVISORS,))]
    if (tenMetric is None) != (mode in ("sum", "avg")):
        raise OptionError("softsplat: 'linear' and 'soft' take a tenMetric, and the others None")
    dtype = raised(tenIn).dtype
    x, flow = tenIn.to(widened(dtype)), tenFlow.to(widened(dtype))
    if mode == "sum":
        return pb.splat(x, flow).to(dtype)
    weights = None if tenMetric is None else tenMetric.to(x.dtype)
    weights = weights.exp() if weights is not None and mode == "soft" else weights
    sums, totals = sums_and_totals(x, flow, weights)
    return (sums / divisor(totals)).to(dtype)


def FunctionSoftsplat(tenInput: Tensor, tenFlow: Tensor, tenMetric: Any, strType: str) -> Any:  # noqa: N802, N803
    """Its earlier form. `strType` is "summation", "average", "linear" or "softmax"."""
    mode = _OLDER_MODES[read_choice("FunctionSoftsplat", "strType", strType, (*_OLDER_MODES,))]
    return softsplat(
        tenInput, tenFlow, tenMetric if strType in ("linear", "softmax") else None, mode
    )


# Structural similarity.


def fused_ssim(img1: Tensor, img2: Tensor, padding: str = "same", train: bool = True) -> Tensor:
    """As in fused-ssim, where only `img1` has a gradient, and only with `train`."""
    return fused.ssim(img1 if train else img1.detach(), img2.detach(), padding=padding)


fused_ssim3d = fused_ssim
