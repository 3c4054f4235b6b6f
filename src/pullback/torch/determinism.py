"""What `patch` does about the rest of PyTorch's kernels whose results differ between runs.

In deterministic mode it takes the image ops for which PyTorch would raise. In any other it only
notes that such a kernel has run, since ours need not be the quicker.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import DispatchKey, Tensor

import pullback as pb
from pullback.errors import OptionError
from pullback.torch import private
from pullback.torch.routes import Route, Taker
from pullback.torch.wrapping import wrap

WATCHED_KEY = "AutogradCUDA"
_UNREPEATABLE = (
    "_adaptive_avg_pool2d_backward", "_adaptive_avg_pool3d_backward", "_ctc_loss_backward",
    "_cudnn_ctc_loss", "_embedding_bag_dense_backward",
    "_scaled_dot_product_cudnn_attention_backward",
    "_scaled_dot_product_efficient_attention_backward",
    "_scaled_dot_product_flash_attention_backward", "adaptive_max_pool2d_backward",
    "adaptive_max_pool3d_backward", "avg_pool3d_backward", "bincount", "cumsum",
    "fractional_max_pool2d_backward", "fractional_max_pool3d_backward", "grid_sampler_2d_backward",
    "grid_sampler_3d_backward", "histc", "index_add", "index_add_", "index_copy", "index_copy_",
    "index_reduce", "index_reduce_", "max_pool3d_with_indices_backward",
    "nll_loss2d_forward", "put_", "reflection_pad1d_backward",
    "reflection_pad2d_backward", "reflection_pad3d_backward", "replication_pad1d_backward",
    "replication_pad2d_backward", "replication_pad3d_backward", "scatter_add", "scatter_add_",
    "scatter_reduce.two", "scatter_reduce_.two", "upsample_bicubic2d_backward",
    "upsample_bilinear2d_backward", "upsample_linear1d_backward", "upsample_trilinear3d_backward",
)  # fmt: skip


def watched_operators() -> Iterator[tuple[str, Any]]:
    """Those whose CUDA kernels add floats in any order, or let writes race."""
    for name, _, overload in (each.partition(".") for each in _UNREPEATABLE):
        yield name.strip("_"), getattr(getattr(torch.ops.aten, name), overload or "default")


def may_differ(arguments: Sequence[Any]) -> bool:
    """For a watched call. In deterministic mode PyTorch would raise, or take another kernel."""
    has_floats = any(isinstance(x, Tensor) and x.is_floating_point() for x in arguments)
    is_strict = not torch.is_deterministic_algorithms_warn_only_enabled()
    return has_floats and not (torch.are_deterministic_algorithms_enabled() and is_strict)


_nll_loss, _avg_pool3d = wrap(pb.nll_loss), wrap(pb.avg_pool3d)


def _loss(
    input: Tensor, target: Tensor, weight: Any = None, reduction: int = 1, ignored: int = -100
) -> Any:
    if input.ndim <= 2:
        return "it is already reproducible"
    options = {"ignore_index": ignored, "reduction": ("none", "mean", "sum")[reduction]}
    return _nll_loss(input, target, weight, **options)


def _average(input: Tensor, kernel: Sequence[int], stride: Sequence[int] = (), *others: Any) -> Any:
    return _avg_pool3d(input, kernel, stride or None, *others)


@wrap
def _picked(x: pb.Tensor, places: pb.Tensor, rank: int) -> pb.Tensor:
    return x.flatten(-rank).gather(-1, places.flatten(-rank)).reshape(places.shape)


def _maximum(operator: Any, rank: int, input: Tensor, *options: Any) -> Any:
    """Only the gradient of a pool races. So PyTorch finds the places, and we read from them."""
    with torch.no_grad():
        found, places = private.kernel_at(operator, DispatchKey.Autograd)(input.detach(), *options)
    layout = private.suggest_memory_format(found)
    return _picked(input, places, rank).contiguous(memory_format=layout), places


@wrap
def _placed(x: pb.Tensor, places: pb.Tensor, size: Sequence[int]) -> pb.Tensor:
    """Where windows overlap, a place comes several times. Each still has the gradient there."""
    rank, outer = len(size), x.shape[: -len(size)]
    values, places = x.flatten(-rank), places.flatten(-rank)
    empty = x.new_zeros(*outer, math.prod(size))
    varying = pb.where(values.isfinite(), values - values.detach(), 0.0)
    out = empty.scatter(-1, places, values.detach()) + empty.scatter_add(-1, places, varying)
    return out.reshape(*outer, *size)


def _unpool(input: Tensor, places: Tensor, size: Sequence[int], *_: Any) -> Any:
    if input.shape != places.shape or input.ndim - len(size) not in (1, 2):
        raise OptionError("the arguments are unusual or not allowed")
    return _placed(input, places, size).contiguous(
        memory_format=private.suggest_memory_format(input)
    )


def _unless_deterministic(*_: Any) -> str | None:
    is_on = torch.are_deterministic_algorithms_enabled()
    return None if is_on else "it is taken only in deterministic mode"


def _unless_deterministic_unpool(*_: Any) -> str | None:
    """Its own kernel is the one that races, and an operator cannot be both taken and watched."""
    return _unless_deterministic() and "may differ between runs, outside deterministic mode"


def _route(name: str, operator: Any, take: Taker) -> Route:
    return Route(name, operator.default, take, _unless_deterministic)


def loss_route() -> Route:
    """Its operator is a composite, which `cross_entropy` calls too."""
    return _route("nll_loss", torch.ops.aten.nll_loss_nd, _loss)


def pool_routes() -> Iterator[Route]:
    aten = torch.ops.aten
    yield _route("avg_pool3d", aten.avg_pool3d, _average)
    pools = {"max_pool3d": (aten.max_pool3d_with_indices, 3)}
    for rank in (2, 3):
        name = f"max_unpool{rank}d"
        yield Route(name, getattr(aten, name).default, _unpool, _unless_deterministic_unpool)
        for name in (f"adaptive_max_pool{rank}d", f"fractional_max_pool{rank}d"):
            pools[name] = getattr(aten, name), rank
    for name, (operator, rank) in pools.items():
        yield _route(name, operator, functools.partial(_maximum, operator.default, rank))
