"""Importing this lets `FlopCounterMode` count our convolutions, by its formulas for PyTorch's."""

from collections.abc import Callable
from typing import Any, cast

import torch
from torch import Tensor
from torch.utils.flop_counter import conv_flop_count, flop_registry, register_flop_formula

from pullback.graph import Op
from pullback.ops.convolution import Conv, ConvTranspose, ConvWeightBackward
from pullback.torch.schemas import OPERATORS

_Formula = Callable[..., Any]


def _counts(kind: type[Op]) -> Callable[[_Formula], _Formula]:
    register = register_flop_formula(OPERATORS[kind].overload.overloadpacket, get_raw=True)
    return cast(Callable[[_Formula], _Formula], register)


@_counts(Conv)
def _conv(x: Tensor, weight: Tensor, *_: Any, out_val: Tensor, **__: Any) -> Any:
    return conv_flop_count([*x.shape], [*weight.shape], [*out_val.shape], transposed=False)


@_counts(ConvTranspose)
def _conv_transpose(x: Tensor, weight: Tensor, *_: Any, out_val: Tensor, **__: Any) -> Any:
    return conv_flop_count([*x.shape], [*weight.shape], [*out_val.shape], transposed=True)


@_counts(ConvWeightBackward)
def _conv_weight_backward(x: Tensor, grad: Tensor, *_: Any, out_val: Tensor, **__: Any) -> Any:
    formula = flop_registry[torch.ops.aten.convolution_backward]
    groups, only_weight = x.shape[1] // out_val.shape[1], (False, True, False)
    options = (None, None, None, None, False, None, groups, only_weight)
    return formula(grad, x, out_val, *options, out_val=(None, out_val, None))
