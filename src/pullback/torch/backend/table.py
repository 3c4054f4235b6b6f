"""The call in pullback that stands for a node. Nearly always it is the one of the same name."""

import functools
import operator
from collections.abc import Callable
from typing import Any

import msgspec
import torch
import torch.nn.functional as F
from torch.fx import Node

import pullback as pb
from pullback.autodiff import dispatch
from pullback.dtypes import promote
from pullback.errors import OptionError
from pullback.functional import sampling
from pullback.ops.sampling import GridSample
from pullback.torch import private
from pullback.torch.backend.nodes import name_of, tensors_of
from pullback.torch.routes import is_exact_ratio
from pullback.torch.shapes import DTYPES
from pullback.torch.wrapping import OWN_FUNCTIONS

Translation = Callable[..., Any]

# Each of these is taken as a function of `torch`, as a method, and in place.
_GENERAL = """
    abs acos add addcdiv addcmul all amax amin any argmax argmin asin atan atan2 bitwise_and
    bitwise_not bitwise_or bitwise_xor bmm broadcast_to cat ceil chunk clamp clamp_max clamp_min
    clip copy cos cosh cross cumprod cumsum detach diff div dot einsum eq erf erfc exp exp2 expand
    expand_as expm1 fill flatten flip floor floor_divide gather ge gt index_add index_put
    index_select isfinite isinf isnan le lerp log log10 log1p log2 log_softmax logical_and
    logical_not logical_or logical_xor logsumexp lt masked_fill matmul max maximum mean meshgrid
    min minimum mm movedim mul nan_to_num narrow ne neg norm outer permute pow prod reciprocal relu
    remainder repeat repeat_interleave reshape reshape_as roll rot90 round rsqrt scatter
    scatter_add select sigmoid sign sin sinh softmax split sqrt square squeeze stack std sub sum t
    tan tanh tile transpose tril triu trunc unbind unflatten unsqueeze var view view_as where zero
""".split()
# These are taken only from `torch.nn.functional`. Their namesakes elsewhere take other arguments.
_LAYERS = """
    adaptive_avg_pool1d adaptive_avg_pool2d adaptive_avg_pool3d adaptive_max_pool1d
    adaptive_max_pool2d adaptive_max_pool3d affine_grid avg_pool1d avg_pool2d avg_pool3d batch_norm
    binary_cross_entropy binary_cross_entropy_with_logits celu cosine_similarity cross_entropy
    dropout dropout1d dropout2d dropout3d elu embedding fold gelu glu group_norm hardsigmoid
    hardswish hardtanh huber_loss instance_norm l1_loss layer_norm leaky_relu linear log_softmax
    logsigmoid max_pool1d max_pool2d max_pool3d mish mse_loss nll_loss normalize one_hot pad
    pixel_shuffle pixel_unshuffle prelu relu relu6 selu silu smooth_l1_loss softmax softplus unfold
""".split()
_CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
_OPERATORS = """
    abs add and_ eq floordiv ge getitem gt iadd iand ifloordiv imod imul invert ior ipow isub
    itruediv ixor le lt matmul mod mul ne neg or_ pos pow setitem sub truediv xor
""".split()
_COMPARISONS = "eq ge gt le lt ne".split()
_SYNONYMS = {"concat": "cat", "concatenate": "cat", "swapaxes": "transpose", "true_divide": "div"}
_CREATORS = "arange eye full full_like linspace ones ones_like tensor zeros zeros_like".split()
_CREATING_METHODS = "new_full new_ones new_tensor new_zeros".split()

CONVERSIONS = frozenset(
    "bfloat16 bool clone contiguous cpu cuda double float half int long to type type_as".split()
)
"""The example gives their dtype and their strides, so no argument needs reading."""
RESHAPES = frozenset("flatten reshape reshape_as unflatten view view_as".split())
PRODUCTS = frozenset("bmm dot einsum linear matmul mm".split())
LOWERED = PRODUCTS.union(_CONVOLUTIONS)
"""Autocast casts their inputs down."""


def _convolution(name: str) -> Translation:
    """It uses TF32 only where PyTorch's may. Dynamo compiles again when that switch changes."""

    def convolve(*args: Any, **kwargs: Any) -> Any:
        allows = torch.backends.cudnn.conv.fp32_precision == "tf32"
        return getattr(pb, name)(*args, **kwargs, precision="default" if allows else "highest")

    return convolve


def _grid_sample(
    input: pb.Tensor,
    grid: pb.Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> pb.Tensor:
    """As under the patch, a coordinate that is NaN gives a finite sample."""
    op = sampling.read_op("grid_sample", GridSample, mode, padding_mode, align_corners, 0.0, True)
    pair = (x.to(promote(input.dtype, grid.dtype)) for x in (input, grid))  # As under autocast.
    return dispatch.apply(msgspec.structs.replace(op, propagate_nan=False), *pair)


def _interpolate(input: pb.Tensor, *, mode: str = "nearest", **options: Any) -> pb.Tensor:
    out = pb.interpolate(input, mode=mode, **options)
    factors = options.get("scale_factor") or 1.0
    ratios = [new / old for old, new in zip(input.shape[2:], out.shape[2:], strict=True)]
    ratios += factors if isinstance(factors, tuple | list) else [factors]
    if mode.startswith("nearest") and not all(is_exact_ratio(float(x)) for x in ratios):
        raise OptionError("nearest pixels could differ, as a ratio is not a power of 2")
    return out


def _method(name: str) -> Translation:
    return lambda x, *args, **kwargs: getattr(x, name)(*args, **kwargs)


def _general(name: str) -> Translation:
    return getattr(pb, name) if hasattr(pb, name) else _method(name)


def _creator(function: Translation, node: Node) -> Translation:
    example = tensors_of(node)[0]

    def create(*args: Any, requires_grad: bool = False, **options: Any) -> Any:
        if requires_grad or options.pop("pin_memory", False):
            raise OptionError("it is pinned, or a new leaf")
        options.pop("layout", None), options.pop("memory_format", None)
        options.update(dtype=DTYPES[example.dtype], device=str(example.device))
        return function(*args, **options)

    return create


FUNCTIONS: dict[Any, Translation] = {
    **{getattr(operator, name): getattr(operator, name) for name in _OPERATORS},
    **{getattr(torch, name): _general(name) for name in _GENERAL if hasattr(torch, name)},
    **{getattr(torch, name): _general(same) for name, same in _SYNONYMS.items()},
    **{getattr(F, name): getattr(pb, name) for name in _LAYERS},
    **{getattr(F, name): _convolution(name) for name in _CONVOLUTIONS},
    private.inner_pad: pb.pad,
    torch.relu_: _method("relu_"),
    # The newest Dynamo records these attributes as ops.
    torch.ops.aten.numpy_T: operator.attrgetter("T"),
    torch.ops.aten.mT: operator.attrgetter("mT"),
    F.sigmoid: pb.sigmoid,
    F.tanh: pb.tanh,
    F.grid_sample: _grid_sample,
    F.interpolate: _interpolate,
}
_CREATING = {getattr(torch, name): getattr(pb, name) for name in _CREATORS}


def translation_of(node: Node) -> Translation | None:
    name = name_of(node)
    if node.target is getattr:
        return getattr if name in ("T", "mT") else None
    if node.target is torch.clone or (node.op == "call_method" and name in CONVERSIONS):
        return functools.partial(
            _convert, None if _keeps_dtype(node) else tensors_of(node)[0].dtype
        )
    if node.op == "call_function":
        if node.target in OWN_FUNCTIONS:
            return OWN_FUNCTIONS[node.target]
        creator = _CREATING.get(node.target)
        return _creator(creator, node) if creator else FUNCTIONS.get(node.target)
    if node.op == "call_method" and name in _CREATING_METHODS:
        return _creator(_method(name), node)
    if node.op == "call_method" and name.strip("_") in _COMPARISONS and name.startswith("__"):
        return _method(name)
    is_known = name.removesuffix("_") in _GENERAL and hasattr(pb.Tensor, name)
    return _method(name) if node.op == "call_method" and is_known else None


def _keeps_dtype(conversion: Node) -> bool:
    options = (*conversion.args[1:], *conversion.kwargs.values())
    is_move = name_of(conversion) in ("clone", "contiguous", "cpu", "cuda", "to")
    return is_move and not any(isinstance(x, torch.dtype | Node) for x in options)


def _convert(dtype: torch.dtype | None, x: pb.Tensor, *_: Any, **__: Any) -> pb.Tensor:
    return x.to(DTYPES[dtype]) if dtype else x
