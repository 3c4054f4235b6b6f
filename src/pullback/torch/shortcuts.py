"""From a call that has been seen before straight to its launcher.

Reading options and describing tensors take longer than a launch. Here one of Dynamo's guards
compares, in C++, the tensors' types, dtypes, devices, shapes, strides and dispatch keys.
"""

from collections.abc import Callable, Hashable, Sequence

import torch
from torch import Tensor

from pullback.backends.array import ALIGNMENT
from pullback.torch.execution import Launcher

_MOST_KEYS = 4096
_MOST_VARIANTS = 8

_known: dict[Hashable, list[tuple[Callable[..., bool], Launcher]]] = {}
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_modes = torch._C._is_torch_function_mode_enabled


def find(call: Hashable, inputs: Sequence[Tensor]) -> Launcher | None:
    try:
        variants = _known[call, len(inputs), inputs[0].numel(), inputs[-1].numel()]
    except (KeyError, TypeError, AttributeError):  # New, symbolic, or not tensors.
        return None
    for fits, launcher in variants:
        if fits(*inputs):
            for x in inputs:
                if x.data_ptr() % ALIGNMENT:
                    return None
            return None if _dispatch_modes() or _has_function_modes() else launcher
    return None


def remember(call: Hashable, inputs: Sequence[Tensor], launcher: Launcher) -> None:
    """`inputs` are plain. A subclass may be so only while its `__torch_function__` is off."""
    if any(x.data_ptr() % ALIGNMENT or type(x) not in (Tensor, torch.nn.Parameter) for x in inputs):
        return
    if len(_known) >= _MOST_KEYS:
        _known.clear()
    guards = torch._C._dynamo.guards.TensorGuards(
        *inputs, dynamic_dims_sizes=None, dynamic_dims_strides=None
    )
    key = call, len(inputs), inputs[0].numel(), inputs[-1].numel()
    _known[key] = [(guards.check, launcher), *_known.get(key, ())][:_MOST_VARIANTS]
