"""Importing this gives each operator its kernels."""

from collections.abc import Sequence

import torch
from torch import Tensor

from pullback.graph import Op
from pullback.graph.tensor_ir import SYMBOLIC_INTS
from pullback.torch.autograd import autograd_kernel
from pullback.torch.batching import vmap_rule
from pullback.torch.execution import launcher_for
from pullback.torch.schemas import LIBRARY, OPERATORS, Operator
from pullback.torch.shapes import empty_results
from pullback.torch.tracing import untraced


def _run(op: Op, inputs: Sequence[Tensor]) -> Sequence[Tensor]:
    return launcher_for(op, inputs).run(inputs)


def _register(operator: Operator) -> None:
    for key, function in (("CPU", _run), ("CUDA", _run), ("Autograd", autograd_kernel)):
        LIBRARY.impl(operator.name, untraced(operator.kernel(function)), key)
    torch.library.register_fake(operator.overload, operator.kernel(empty_results), lib=LIBRARY)
    torch.library.register_vmap(operator.overload, vmap_rule(operator), lib=LIBRARY)


SYMBOLIC_INTS.add(torch.SymInt)
for _operator in OPERATORS.values():
    _register(_operator)
