"""The planners of sampling and of its gradients."""

import contextlib
import itertools
from collections.abc import Sequence

from pullback.backends.array import reach
from pullback.dtypes import arithmetic_dtype, int32, int64, widened
from pullback.graph import Shape
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.pointwise.movement import copy
from pullback.kernels.sampling import splat_cpu, splat_gpu
from pullback.kernels.sampling.gather import FEW_CHANNELS, launch_gather
from pullback.kernels.sampling.nearby import may_be_near, unless_near
from pullback.kernels.sampling.pixels import gradients
from pullback.kernels.sampling.points import (
    PlannedPoints,
    Points,
    field,
    has_channel_vectors,
    merge_point_axes,
)
from pullback.kernels.sampling.reading import Gather
from pullback.kernels.sampling.taps import Rule
from pullback.ops.fusion import Samples
from pullback.ops.sampling import GridSample, GridSampleBackward, Sampling
from pullback.planning.arguments import Scalar, scalars
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand, channels_last, is_reread, size_in_bytes

_PAIR_BUFFERS = 12
"""Of a splat that takes the grid's gradient too."""
_NARROW_SIZE = 2**28
"""A cell may lie far outside an axis of this size, and must still fit its int32."""


def plan_grid_sample(p: PlanBuilder, op: GridSample, *inputs: Operand) -> Operand:
    return _sample(p, [op], [inputs])[0]


def plan_samples(p: PlanBuilder, op: Samples, *inputs: Operand) -> list[Operand]:
    return _sample(p, op.members, list(zip(inputs[::2], inputs[1::2], strict=True)))


def _sample(
    p: PlanBuilder, ops: Sequence[GridSample], inputs: Sequence[Sequence[Operand]]
) -> list[Operand]:
    """One kernel for samples of one type. `inputs` has the image, grid and directions of each."""
    shape, dtype = ops[0].infer(*inputs[0])
    order = next(filter(None, (_order(image, image.shape, shape) for image, *_ in inputs)), None)
    outputs = [p.empty(shape, dtype, order) for _ in ops]
    fields = [_fields(p, op, x[1], x[2:]) for op, x in zip(ops, inputs, strict=True)]
    views = iter(_merged(ops, [*map(_by_channel, outputs), *itertools.chain(*fields)]))
    jobs = []
    for op, (image, grid, *_), own, values in zip(
        ops, inputs, fields, [next(views) for _ in ops], strict=True
    ):
        packed = _laid_out(p, image, order)
        points = _points(p, op, packed, [next(views) for _ in own])
        jobs.append(Gather(points, _for_each_grid(packed, grid), values, _fill(op, image), None))
    launch_gather(p, jobs, shape[2:])
    return outputs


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
    wanted = [input] * op.input_grad + [grid] * op.grid_grad
    ceiling = size_in_bytes(*p.slots, dout, input, grid, *directions, *wanted * 2)
    dout = _laid_out(p, dout, order)
    fields = _fields(p, op, grid, directions)
    dinput = p.empty(input.shape, input.dtype, order) if op.input_grad else None
    dgrid = p.empty(grid.shape, grid.dtype, grid.order) if op.grid_grad else None
    results, gather = [x for x in (dinput, dgrid) if x], None
    if dout.size == 0:
        for x in results:
            fill(p, x, 0)
        return results
    if dgrid:
        if dinput and _needs_packing(input, order):
            copy(p, input, dinput)  # Its memory is free until the splat, which overwrites it all.
            input = dinput
        views = [_by_channel(dout), _by_component(op, dgrid), *fields]
        image = _for_each_grid(_laid_out(p, input, order), grid)
        if dinput and _pairs(op, fields, dout, dinput) and _writes_both(p, dinput, dgrid):
            gather = _grid_gradient(p, op, image, views)
        else:
            launch_gather(p, [_grid_gradient(p, op, image, _merged([op], views))], dout.shape[2:])
    if dinput:
        _splat(p, op, fields, dout, dinput, gather, ceiling)
    return results


def _pairs(op: Sampling, fields: Sequence[Operand], dout: Operand, dinput: Operand) -> bool:
    """Whether each pixel has a linear point of its own, and few channels."""
    is_linear = op.mode == "linear" and op.padding_mode != "circular" and len(fields) == 1
    return is_linear and dout.shape == dinput.shape and dout.shape[1] <= FEW_CHANNELS


def _writes_both(p: PlanBuilder, dinput: Operand, dgrid: Operand) -> bool:
    """Whether the splat should take dgrid too. A CPU gains only if an epilogue can add the two."""
    if p.target.is_gpu:
        return p.target.max_buffers >= _PAIR_BUFFERS
    return dinput.axes() == dgrid.axes()


def _grid_gradient(
    p: PlanBuilder, op: Sampling, image: Operand, views: Sequence[Operand]
) -> Gather[Operand, Scalar]:
    dout, dgrid, *fields = views
    target = field(dgrid, is_gpu=p.target.is_gpu)
    return Gather(_points(p, op, image, fields), image, dout, _fill(op, image), target)


def _splat(
    p: PlanBuilder,
    op: Sampling,
    fields: Sequence[Operand],
    dout: Operand,
    dinput: Operand,
    gather: Gather[Operand, Scalar] | None,
    ceiling: int,
) -> None:
    views = [*fields, _by_channel(dout)]
    if dinput.shape[0] != dout.shape[0]:  # One image takes the points of the whole batch.
        views = [x.unsqueeze(1) for x in views]
    *views, values = _merged([op], views)
    points = _points(p, op, dinput, views)
    steps = 0 if points.directions is None else points.directions.components
    rank = len(points.sizes)
    if steps // rank > rank * (points.rule.width - 1):
        fill(p, dinput, 0)
        return
    out = gradients(dinput, gather)
    is_near = _pairs(op, fields, dout, dinput) and may_be_near(p, points, values)
    with unless_near(p, points, values, out) if is_near else contextlib.nullcontext():
        if p.target.is_gpu:
            splat_gpu.splat(p, points, values, out, ceiling)
        else:
            splat_cpu.splat(p, points, values, out)


def _order(like: Operand, image: Shape, samples: Shape) -> Shape | None:
    """Channels last, if they are many and either lie so or are each read several times."""
    is_last = has_channel_vectors(like) or is_reread(image, samples)
    return channels_last(like.rank) if is_last else None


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


def _merged(ops: Sequence[Sampling], views: list[Operand]) -> list[Operand]:
    """With as few point axes as they all allow. A displacement needs its own, to start from."""
    return views if any(op.coordinates == "displacement" for op in ops) else merge_point_axes(views)


def _points(
    p: PlanBuilder, op: Sampling, image: Operand, fields: Sequence[Operand]
) -> PlannedPoints:
    grid, *directions = (field(x, is_gpu=p.target.is_gpu) for x in fields)
    sizes = image.shape[2:]
    low, high = reach(sizes, image.strides[2:])
    index = int32 if max(sizes) < _NARROW_SIZE and high - low < 2**31 else int64
    dtype = widened(grid.tensor.dtype)
    rule = Rule(
        op.mode, op.padding_mode, op.align_corners, op.coordinates, dtype, index, op.propagate_nan
    )
    return Points(rule, scalars(sizes), grid, next(iter(directions), None))
