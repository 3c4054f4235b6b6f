"""The planners of sampling and of its gradients."""

import math
from collections.abc import Sequence

from pullback.backends.array import reach
from pullback.dtypes import arithmetic_dtype, int32, int64, widened
from pullback.graph import Shape
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.pointwise.movement import copy
from pullback.kernels.sampling import splat_cpu, splat_gpu
from pullback.kernels.sampling.gather import launch_gather
from pullback.kernels.sampling.points import (
    PlannedPoints,
    Points,
    field,
    has_channel_vectors,
    merge_point_axes,
)
from pullback.kernels.sampling.reading import Gather
from pullback.kernels.sampling.taps import Rule
from pullback.ops.sampling import GridSample, GridSampleBackward, Sampling
from pullback.planning.arguments import Scalar, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import MANY_CHANNELS, Operand, channels_last, size_in_bytes

_NARROW_SIZE = 2**28
"""A cell may lie several image sizes outside, and must still fit its int32."""


def plan_grid_sample(
    p: PlanBuilder, op: GridSample, input: Operand, grid: Operand, *directions: Operand
) -> Operand:
    shape, dtype = op.infer(input, grid, *directions)
    order = _order(input, input.shape, shape)
    out, input = p.empty(shape, dtype, order), _laid_out(p, input, order)
    points, (values,) = _points(p, op, input, _fields(p, op, grid, directions), [_by_channel(out)])
    job = Gather(_for_each_grid(input, grid), values, _fill(op, input), None)
    launch_gather(p, points, job, shape[2:])
    return out


def plan_grid_sample_backward(
    p: PlanBuilder,
    op: GridSampleBackward,
    dout: Operand,
    input: Operand,
    grid: Operand,
    *directions: Operand,
) -> list[Operand]:
    # An input that is a broadcast stand-in has no layout to follow.
    order = _order(dout if input.is_broadcast else input, input.shape, dout.shape)
    # Room for the results, and for a workspace of the size of the op's own tensors.
    gradients = [input] * op.input_grad + [grid] * op.grid_grad
    ceiling = size_in_bytes(*p.slots, dout, input, grid, *directions, *gradients * 2)
    dout = _laid_out(p, dout, order)
    fields, results = _fields(p, op, grid, directions), []
    if op.input_grad:
        results.append(dinput := p.empty(input.shape, input.dtype, order))
    if op.grid_grad:
        if op.input_grad and _needs_packing(input, order):
            copy(p, input, dinput)  # Its memory is free until the splat, which overwrites it all.
            input = dinput
        results.append(_grid_gradient(p, op, fields, dout, _laid_out(p, input, order), grid))
    if op.input_grad:
        _splat(p, op, fields, dout, dinput, ceiling)
    return results


def _grid_gradient(
    p: PlanBuilder,
    op: Sampling,
    fields: Sequence[Operand],
    dout: Operand,
    input: Operand,
    grid: Operand,
) -> Operand:
    dgrid = p.empty(grid.shape, grid.dtype, grid.order)
    if dout.size == 0:
        fill(p, dgrid, 0)
        return dgrid
    views = [_by_channel(dout), _by_component(op, dgrid)]
    points, (values, gradient) = _points(p, op, input, fields, views)
    target = field(gradient, is_gpu=p.target.is_gpu)
    job = Gather(_for_each_grid(input, grid), values, _fill(op, input), target)
    launch_gather(p, points, job, dout.shape[2:])
    return dgrid


def _splat(
    p: PlanBuilder,
    op: Sampling,
    fields: Sequence[Operand],
    dout: Operand,
    dinput: Operand,
    ceiling: int,
) -> None:
    views = [*fields, _by_channel(dout)]
    if dinput.shape[0] != dout.shape[0]:  # One image takes the points of the whole batch.
        views = [x.unsqueeze(1) for x in views]
    points, (values,) = _points(p, op, dinput, views[:-1], views[-1:])
    steps = 0 if points.directions is None else points.directions.components
    rank = len(points.sizes)
    if dout.size == 0 or steps // rank > rank * (points.rule.width - 1):
        fill(p, dinput, 0)
    elif p.target.is_gpu:
        splat_gpu.splat(p, points, values, dinput, ceiling)
    else:
        splat_cpu.splat(p, points, values, dinput)


def _order(like: Operand, image: Shape, samples: Shape) -> Shape | None:
    """Channels last, if they are many and either lie so or are each read several times."""
    is_reread = image[1] >= MANY_CHANNELS and math.prod(samples) >= 2 * math.prod(image)
    return channels_last(like.rank) if has_channel_vectors(like) or is_reread else None


def _needs_packing(x: Operand, order: Shape | None) -> bool:
    return order is not None and x.strides[1] not in (0, 1)


def _laid_out(p: PlanBuilder, x: Operand, order: Shape | None) -> Operand:
    return p.packed(x, order) if _needs_packing(x, order) else x


def _for_each_grid(input: Operand, grid: Operand) -> Operand:
    return input.expand((grid.shape[0], *input.shape[1:]))


def _by_channel(x: Operand) -> Operand:
    return x.move_axis(1, 0)


def _by_component(op: Sampling, x: Operand) -> Operand:
    return x.move_axis(1 if op.coordinates == "displacement" else x.rank - 1, 0)


def _fill(op: Sampling, input: Operand) -> Scalar | None:
    if op.fill == 0:
        return None
    dtype = arithmetic_dtype(input.dtype)
    return Scalar(float(op.fill) if dtype.is_floating_point else int(op.fill), dtype)


def _fields(
    p: PlanBuilder, op: Sampling, grid: Operand, directions: Sequence[Operand]
) -> list[Operand]:
    """The grid, and its directions if it has any. Those share a tensor, as buffers are few."""
    grid, *steps = (_by_component(op, x) for x in (grid, *directions))
    if len(steps) <= 1:
        return [grid, *steps]
    rank = grid.shape[0]
    stacked = p.empty((len(steps) * rank, *grid.shape[1:]), grid.dtype)
    for at, step in enumerate(steps):
        copy(p, step, stacked.narrow(0, at * rank, rank))
    return [grid, stacked]


def _points(
    p: PlanBuilder,
    op: Sampling,
    image: Operand,
    fields: Sequence[Operand],
    others: Sequence[Operand],
) -> tuple[PlannedPoints, Sequence[Operand]]:
    """The points as kernels take them, and `others` with the same point axes."""
    views = [*fields, *others]
    if op.coordinates != "displacement":
        views = merge_point_axes(views)
    grid, *directions = (field(x, is_gpu=p.target.is_gpu) for x in views[: len(fields)])
    sizes = image.shape[2:]
    low, high = reach(sizes, image.strides[2:])
    index = int32 if max(sizes) < _NARROW_SIZE and high - low < 2**31 else int64
    dtype = widened(grid.tensor.dtype)
    rule = Rule(
        op.mode, op.padding_mode, op.align_corners, op.coordinates, dtype, index, op.propagate_nan
    )
    return Points(rule, scalars(sizes), grid, next(iter(directions), None)), views[len(fields) :]
