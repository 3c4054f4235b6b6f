"""Rules for `torch.vmap`. Each folds the mapped axis into one that the op already has.

A rule is `rule(op, inputs, mapped)`. Every input has the mapped axis first, as a broadcast view
where `mapped` says that it had none, and so has every result.
"""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from msgspec.structs import replace
from torch import Tensor

from pullback.graph import Op
from pullback.ops.convolution import Convolution, ConvWeightBackward, Layer
from pullback.ops.regions import Alignment, RoiAlignBackward
from pullback.ops.resampling import Interpolation
from pullback.ops.sampling import GridSampleBackward, Sampling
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
                x.expand(info.batch_size, *x.shape) if axis is None else x.movedim(axis, 0)
                for x, axis in zip(given, axes, strict=True)
            ]
            return _map(op, inputs, [axis is not None for axis in axes])

        results = operator.kernel(batched)(*arguments)
        if isinstance(results, Tensor):
            return results, 0
        return results, tuple(0 if x.ndim > 1 else None for x in results)

    return rule


def _map(op: Op, inputs: list[Tensor], mapped: list[bool]) -> Sequence[Tensor]:
    count = inputs[0].shape[0]
    if count == 0:
        types = result_types(op, [x.new_empty(x.shape[1:]) for x in inputs])
        return [inputs[0].new_empty(0, *shape) for shape, _ in types]
    if isinstance(op, Sampling):
        return _map_sampling(op, inputs, mapped)
    if isinstance(op, Convolution):
        return _map_convolution(op, inputs, mapped)
    if isinstance(op, Alignment):
        return _map_regions(op, inputs, mapped)
    if isinstance(op, Interpolation):
        return _unfold(apply(op, _fold(inputs[0], 0)), 0, count)
    return apply(op, *inputs)  # Padding acts on the last axes.


def _fold(x: Tensor, axis: int) -> Tensor:
    """Merges the mapped axis into `axis` of the others, as its slower part."""
    return x.movedim(0, axis).flatten(axis, axis + 1)


def _unfold(results: Sequence[Tensor], axis: int, count: int) -> list[Tensor]:
    return [x.unflatten(axis, (count, x.shape[axis] // count)).movedim(axis, 0) for x in results]


def _map_sampling(op: Sampling, inputs: list[Tensor], mapped: list[bool]) -> Sequence[Tensor]:
    at = op.input_names.index("input")
    input, (count, batch) = inputs[at], inputs[at + 1].shape[:2]
    has_dinput = isinstance(op, GridSampleBackward) and op.input_grad
    is_shared = input.shape[1] == 1
    if is_shared and not (mapped[at] or has_dinput):
        inputs[at] = input[:1]  # One image still serves every grid.
    elif is_shared:
        inputs[at] = input.expand(count, batch, *input.shape[2:])
    results = _unfold(apply(op, *[_fold(x, 0) for x in inputs]), 0, count)
    if has_dinput and is_shared and batch != 1:
        results[0] = results[0].sum(1, keepdim=True)
    return results


def _map_convolution(op: Convolution, inputs: list[Tensor], mapped: list[bool]) -> Sequence[Tensor]:
    x, *others = inputs
    count = x.shape[0]
    if isinstance(op, Layer) and not any(mapped[1:]):
        return _unfold(apply(op, _fold(x, 0), *[other[0] for other in others]), 0, count)
    grouped = replace(op, groups=op.groups * count)
    if isinstance(op, ConvWeightBackward):
        return _unfold(apply(grouped, *[_fold(each, 1) for each in inputs]), 0, count)
    return _unfold(apply(grouped, _fold(x, 1), *[_fold(other, 0) for other in others]), 1, count)


def _map_regions(op: Alignment, inputs: list[Tensor], mapped: list[bool]) -> Sequence[Tensor]:
    x, boxes = inputs
    count = x.shape[0]
    if mapped[1]:  # Shifting the batch indices would turn one that is out of range into a good one.
        return [torch.stack([apply(op, x[at], boxes[at])[0] for at in range(count)])]
    if isinstance(op, RoiAlignBackward):
        batch, channels, *spatial = op.shape
        op = replace(op, shape=(batch, count * channels, *spatial))
    return _unfold(apply(op, _fold(x, 1), boxes[0]), 1, count)
