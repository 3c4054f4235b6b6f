"""`torch.vmap`, through the ops' own batching rules."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from pullback.graph import Op
from pullback.ops.batching import Batch
from pullback.torch.autograd import apply
from pullback.torch.schemas import Operator
from pullback.torch.shapes import result_types


def vmap_rule(operator: Operator) -> Callable[..., Any]:
    """The function for `torch.library.register_vmap`."""

    def rule(info: Any, dims: Sequence[Any], *arguments: Any) -> Any:
        pairs = zip(operator.inputs(arguments), operator.inputs(dims), strict=True)
        axes = [axis for x, axis in pairs if x is not None]

        def batched(op: Op, given: Sequence[Tensor]) -> Sequence[Tensor]:
            inputs = [
                x if at is None else x.movedim(at, 0) for x, at in zip(given, axes, strict=True)
            ]
            b = Batch(info.batch_size, inputs, [at is not None for at in axes], apply, torch.stack)
            if b.size:
                return b.results(op)
            types = result_types(
                op, [x.new_empty(shape) for x, shape in zip(inputs, b.shapes, strict=True)]
            )
            return [inputs[0].new_empty(0, *shape) for shape, _ in types]

        results = operator.kernel(batched)(*arguments)
        if isinstance(results, Tensor):
            return results, 0
        return results, tuple(0 if x.ndim > 1 else None for x in results)

    return rule
