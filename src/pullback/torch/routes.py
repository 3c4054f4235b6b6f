"""The operators of PyTorch and torchvision that `patch` takes, and the calls that it leaves alone.

A route's function has its operator's arguments, which the dispatcher has checked for type. It
returns the result, with the strides of PyTorch's own; or else the reason, as text, to leave the
call to PyTorch. A `PullbackError` counts as such a reason. The readers refuse what only pullback
allows, so that a model's errors stay PyTorch's.
"""

import functools
import importlib
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from pullback.errors import OptionError
from pullback.graph import Op
from pullback.ops.resampling import NEAREST_MODES
from pullback.ops.sampling import GridSample, Mode, Padding
from pullback.torch import autocast, functions, private
from pullback.torch.advantage import is_ahead
from pullback.torch.autograd import call

Taker = Callable[..., Any]
_cudnn = torch.backends.cudnn
_LEAST_POOLED = 1 << 22


class Route(NamedTuple):
    function: str
    """The name by which users know it."""
    operator: Any
    take: Taker
    screen: Callable[..., str | None] | None = None
    """Comes before all other checks, and gives the reason for the commonest calls to leave."""


class Detour(NamedTuple):
    """Python code that stands in for an operator in deterministic mode, and has its arguments."""

    module: Any
    attribute: str
    route: Route


# In the order of PyTorch's numbers for them.
_MODES: tuple[Mode, ...] = ("linear", "nearest", "cubic")
_PADDINGS: tuple[Padding, ...] = ("zeros", "border", "reflection")


def _require(is_allowed: bool) -> None:
    if not is_allowed:
        raise OptionError("the arguments are unusual or not allowed")


def _read_grid_sample(inputs: Sequence[Tensor], mode: int, padding: int, aligned: bool) -> Op:
    input, grid = inputs
    _require(mode in range(len(_MODES)) and padding in range(len(_PADDINGS)))
    _require(input.ndim == 4 or (input.ndim == 5 and _MODES[mode] != "cubic"))
    _require(input.shape[:1] == grid.shape[:1] and input.dtype is grid.dtype)
    # Models mask the points that a 0/0 has spoilt, and count on finite samples there.
    return GridSample(_MODES[mode], _PADDINGS[padding], aligned, propagate_nan=False)


def _grid_sample(input: Tensor, grid: Tensor, *options: Any) -> Tensor:
    return call(_read_grid_sample, (input, grid), *options).contiguous()


def _read_interpolate(
    inputs: Sequence[Tensor], mode: str, antialias: bool, size: Any, *options: Any
) -> Op:
    (input,), (aligned, factors) = inputs, (None, *options)[-2:]
    _require((input.is_floating_point() or input.dtype is torch.uint8) and 0 not in input.shape[1:])
    return functions.read_interpolate(inputs, size, factors, mode, aligned, None, antialias)


def _interpolate(mode: str, antialias: bool, input: Tensor, *options: Any) -> Tensor:
    inputs = (autocast.interpolation(input, mode),)
    return call(_read_interpolate, inputs, mode, antialias, *options)


def is_exact_ratio(ratio: object) -> bool:
    return type(ratio) is float and math.frexp(ratio)[0] == 0.5


def _nearest(mode: str, input: Tensor, size: Any, factors: Any) -> Tensor | str:
    """At other ratios PyTorch's rounding may pick a neighbour, and a model must keep its pixels."""
    _require(0 not in input.shape[1:])
    ratios = factors or (new / old for old, new in zip(input.shape[2:], size or (), strict=False))
    if all(map(is_exact_ratio, ratios)):
        return _interpolate(mode, False, input, size, factors)
    return "nearest pixels could differ, as a ratio is not a power of 2"


def _average(rank: int, input: Tensor, size: Sequence[int]) -> Tensor | str:
    _require(input.ndim - rank in (1, 2) and len(size) == rank)
    if all(n == 1 for n in size):
        return "a plain mean is already reproducible"
    if input.ndim == rank + 2:
        return _interpolate("area", False, input, size, None)
    out = _interpolate("area", False, input[None], size, None)[0]
    return out.clone(memory_format=torch.contiguous_format)  # A view forbids some in-place ops.


def _screen_blocks(
    input: Tensor,
    kernel: Sequence[int],
    stride: Sequence[int] = (),
    padding: Sequence[int] = (),
    *others: Any,
) -> str | None:
    """A large pool over whole blocks is an area resize, whose gradient we find much sooner."""
    is_large = input.ndim == 4 and type(count := input.numel()) is int and count >= _LEAST_POOLED
    is_plain = is_large and not any(padding) and others[2:] in ((), (None,))
    are_blocks = is_plain and stride in ((), [], kernel) and len(kernel) == 2 and min(kernel) > 0
    fits = are_blocks and not any(map(operator.mod, input.shape[2:], kernel))
    return None if fits and input.is_floating_point() else "it is already reproducible"


def _average_blocks(input: Tensor, kernel: Sequence[int], *_: Any) -> Tensor:
    size = [*map(operator.floordiv, input.shape[2:], kernel)]
    return call(_read_interpolate, (input,), "area", False, size, None)


def _read_pad(inputs: Sequence[Tensor], pad: Sequence[int], *options: Any) -> Op:
    (input,) = inputs
    _require(len(pad) in (2, 4, 6) and input.ndim - len(pad) // 2 in (1, 2))
    _require(0 not in input.shape and all(amount >= 0 for amount in pad))
    return functions.read_pad(inputs, pad, *options)


def _screen_pad(input: Tensor, pad: object, mode: str = "constant", *_: Any) -> str | None:
    return "constant padding is already reproducible" if mode == "constant" else None


def _pad(input: Tensor, pad: Sequence[int], mode: str, value: Any = None) -> Any:
    out = call(_read_pad, (autocast.padding(input, mode),), pad, mode, value)
    follows_input = input.is_cpu and mode != "circular" and input.ndim == len(pad) // 2 + 2
    return out if follows_input else out.contiguous()


def _left_to_pytorch(input: Tensor) -> str:
    if input.is_cuda and not (_cudnn.deterministic or torch.are_deterministic_algorithms_enabled()):
        return "pullback is not ahead in this class; may differ between runs"
    return "pullback is not ahead in this class"


def screen_conv(input: Tensor, weight: Tensor, *_: Any) -> str | None:
    """A dense layer, of which a model has hundreds."""
    shape = weight.shape
    is_dense = len(shape) > 2 and shape[1] != 1 and (len(shape) < 5 or input.is_cuda)
    return _left_to_pytorch(input) if is_dense else None


def _conv(
    name: str,
    rank: int,
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Sequence[int] = (1,),
    padding: Any = 0,
    dilation: Sequence[int] = (1,),
    groups: int = 1,
) -> Tensor | str:
    # On CUDA, autocast has not yet seen a call whose padding is "same" or "valid".
    dtype = autocast.convolution_dtype(input)
    if not (weight.ndim == rank + 2 and is_ahead(input, dtype, weight, groups)):
        return _left_to_pytorch(input)
    inputs = autocast.convolution((input, weight) if bias is None else (input, weight, bias))
    return functions.convolve(name, rank, inputs, "default", stride, padding, dilation, groups)


def _roi_align(
    input: Tensor, boxes: Tensor, scale: float, height: int, width: int, *options: Any
) -> Tensor:
    return call(functions.read_roi_align, (input, boxes), (height, width), scale, *options)


def _deform_conv2d(
    input: Tensor, weight: Tensor, offset: Tensor, mask: Tensor, bias: Tensor, *options: Any
) -> Tensor:
    stride, padding, dilation, has_mask = options[:2], options[2:4], options[4:6], options[-1]
    given = (bias, stride, padding, dilation, mask if has_mask else None)
    return functions.deform_conv2d(input, offset, weight, *given)


def _resizing(operator: str, mode: str, antialias: bool = False) -> Route:
    take: Taker = functools.partial(_interpolate, mode, antialias)
    if mode in NEAREST_MODES:
        take = functools.partial(_nearest, mode)
    return Route("interpolate", getattr(torch.ops.aten, operator).vec, take)


_PAD = Route("pad", torch.ops.aten.pad.default, _pad, _screen_pad)
BLOCKS = Route("avg_pool2d", torch.ops.aten.avg_pool2d.default, _average_blocks, _screen_blocks)


def composite_routes() -> Iterator[Route]:
    """These operators only call others, so a call passes through one of them once at most."""
    aten = torch.ops.aten
    yield Route("grid_sample", aten.grid_sampler.default, _grid_sample)
    yield _PAD
    yield _resizing("upsample_bicubic2d", "cubic")
    yield _resizing("_upsample_bilinear2d_aa", "linear", True)
    yield _resizing("_upsample_bicubic2d_aa", "cubic", True)
    for rank, linear in enumerate(("linear", "bilinear", "trilinear"), 1):
        yield _resizing(f"upsample_{linear}{rank}d", "linear")
        yield _resizing(f"upsample_nearest{rank}d", "nearest")
        yield _resizing(f"_upsample_nearest_exact{rank}d", "nearest-exact")
        name = f"adaptive_avg_pool{rank}d"
        yield Route(name, getattr(aten, name).default, functools.partial(_average, rank))
        name = f"conv{rank}d"
        for overload in (getattr(aten, name).default, getattr(aten, name).padding):
            yield Route(name, overload, functools.partial(_conv, name, rank), screen_conv)


def torchvision_routes() -> list[Route]:
    """Its operators exist only once it is imported."""
    try:
        importlib.import_module("torchvision")
        operators = torch.ops.torchvision
        return [
            Route("roi_align", operators.roi_align.default, _roi_align),
            Route("deform_conv2d", operators.deform_conv2d.default, _deform_conv2d),
        ]
    except (ImportError, RuntimeError, AttributeError):  # Absent, or built for another PyTorch.
        return []


def detours(vision: Sequence[Route]) -> list[Detour]:
    """In deterministic mode on a GPU, PyTorch calls these slow forms and not the operators."""
    decompositions = private.decompositions()
    replicate = _PAD._replace(take=functools.partial(_pad, mode="replicate"), screen=None)
    found = [
        Detour(decompositions, "_upsample_linear_vec", _resizing("upsample_bilinear2d", "linear")),
        Detour(decompositions, "_replication_pad", replicate),
    ]
    if vision:
        found.append(Detour(sys.modules["torchvision.ops.roi_align"], "_roi_align", vision[0]))
    return [detour for detour in found if hasattr(detour.module, detour.attribute)]
