"""From a call that has been seen before straight to what was prepared for it.

Reading options and describing tensors take longer than a launch. Here one of Dynamo's guards
compares, in C++, the tensors' types, dtypes, devices, shapes, strides and dispatch keys.
"""

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.backends.array import ALIGNMENT
from pullback.torch import private

_MOST_KEYS = 4096
_MOST_VARIANTS = 8

_known: dict[Hashable, list[tuple[Callable[..., bool], Any]]] = {}
_dispatch_modes, _has_torch_function = private.dispatch_modes, torch.overrides.has_torch_function


def find(call: Hashable, inputs: Sequence[Tensor]) -> Any:
    try:
        variants = _known[call, len(inputs), inputs[0].numel(), inputs[-1].numel()]
    except (KeyError, TypeError, AttributeError):  # New, symbolic, or not tensors.
        return None
    for fits, prepared in variants:
        if fits(*inputs):
            for x in inputs:
                if x.data_ptr() % ALIGNMENT:
                    return None
            return None if _dispatch_modes() or _has_torch_function(inputs) else prepared
    return None


def remember(call: Hashable, inputs: Sequence[Tensor], prepared: object) -> None:
    """`inputs` are plain. A subclass may be so only while its `__torch_function__` is off."""
    if any(x.data_ptr() % ALIGNMENT or type(x) not in (Tensor, torch.nn.Parameter) for x in inputs):
        return
    if len(_known) >= _MOST_KEYS:
        _known.clear()
    guards = private.TensorGuards(*inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    key = call, len(inputs), inputs[0].numel(), inputs[-1].numel()
    _known[key] = [(guards.check, prepared), *_known.get(key, ())][:_MOST_VARIANTS]
