"""Launching a stencil, and adding up its totals."""

from collections.abc import Sequence
from math import prod
from typing import Any

from pullback.dtypes import float64
from pullback.graph import Shape
from pullback.kernels.common.mapping import constants_of
from pullback.kernels.reduction.planners import sum_into
from pullback.kernels.stencil.along import filter_rows
from pullback.kernels.stencil.down import Down, Prologue
from pullback.kernels.stencil.group import Field, Group, Tensors, Walk
from pullback.kernels.stencil.through import Epilogue, Through
from pullback.kernels.stencil.tiles import Room, choose_room
from pullback.lang import Builder
from pullback.ops.reduction import Mean
from pullback.ops.stencil import Filter, Stencil, joint_window, three
from pullback.planning.arguments import Scalar, scalars
from pullback.planning.builder import Places, PlanBuilder, nowhere
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, round_up

_CPU_TASKS = 64
"""Enough to share among many cores."""
_MOST_RUNS = 64


def plan_stencil(
    p: PlanBuilder, op: Stencil, *inputs: Operand, places: Places = nowhere
) -> list[Operand]:
    order = tuple(range(len(op.epilogue.shape)))
    outputs = [places(n, order) or p.empty(*x) for n, x in enumerate(op.stored_types())]
    (sources, weights, others), shape = op.split(inputs), op.epilogue.shape
    room = choose_room(p.target, op.filters, op.prologue.dtypes[0])
    assert room is not None, "the compiler makes only stencils that fit"
    sizes, before = three(shape[2:], 1), joint_window(op.filters)[0]
    tile = _tile_sizes(p, room, prod(shape[:2]), sizes)
    counts = (*shape[:2], *map(ceil_div, sizes, tile))
    extents = (counts, tile, before, three(op.prologue.shape[2:], 1), sizes)
    walk = Walk._make([*map(scalars, extents), op.filters[0].modes])
    fields = [_field(room, *pair, before) for pair in zip(op.filters, op.weights, strict=True)]
    tables = [x.with_axes([(n, stride * (n > 1)) for n, stride in x.axes()]) for x in weights]
    sources = [_with_whole_rows(p, x) for x in sources]
    prologue = Prologue(
        op.prologue.formula, _tensors(sources, op.prologue.shape), constants_of(op.prologue)
    )
    epilogue = _epilogue(p, op, room, others, outputs, prod(counts))
    arguments = (prologue, epilogue, room, op.prologue.dtypes[0], walk, fields, tables)
    p.launch(_stencil, prod(counts), *arguments, threads=room.tile.threads, name=_name(op))
    return outputs + (_totals(p, op, epilogue.partial_sums) if op.totals else [])


def _stencil(k: Builder, prologue: Prologue, epilogue: Epilogue, *shared: Any) -> None:
    """The package describes its schedule. The first planes only fill the window."""
    g = Group(k, *shared)
    k.keep_resident(g.room.tile.resident)
    down, through = Down(g, prologue), Through(g, epilogue)
    for step in k.repeat(g.extent[0] + g.room.taps[0] - 1 if g.is_sliding else 1):
        through.begin(step)
        down.run(step)
        g.meet()
        filter_rows(g)
        g.meet()
        through.run()
    through.leave_totals()


def _name(op: Stencil) -> str:
    before, after = (x.formula.name if x.formula.steps else "" for x in (op.prologue, op.epilogue))
    return "_".join(filter(None, [before, "stencil", after]))


def _tile_sizes(p: PlanBuilder, room: Room, images: int, sizes: Shape) -> Shape:
    """The planes, rows and columns of a group. Each run of planes must first fill its window."""
    (depth, height, width), rows, columns = sizes, room.tile.rows, room.tile.columns
    if not p.target.is_gpu:
        columns = round_up(ceil_div(width, ceil_div(width, columns)), room.tile.along * room.lanes)
    halo, tiles = room.taps[0] - 1, images * ceil_div(height, rows) * ceil_div(width, columns)
    if halo == 0:
        return 1, rows, columns
    if not p.target.is_gpu:
        runs = min(ceil_div(_CPU_TASKS, tiles), ceil_div(depth, 8 * halo))
        return ceil_div(depth, runs), rows, columns
    at_once = p.target.multiprocessors * room.tile.resident

    def steps(planes: int) -> int:
        return ceil_div(tiles * ceil_div(depth, planes), at_once) * (planes + halo)

    return min((ceil_div(depth, runs + 1) for runs in range(_MOST_RUNS)), key=steps), rows, columns


def _with_whole_rows(p: PlanBuilder, x: Operand) -> Operand:
    return p.packed(x) if x.shape[-1:] > (1,) and x.strides[-1] not in (0, 1) else x


def _tensors(operands: Sequence[Operand], shape: Shape) -> Tensors:
    def view(x: Operand) -> Operand:
        axes = [(size, stride * (size > 1)) for size, stride in x.expand(shape).axes()]
        return x.with_axes([*axes[:2], *three(axes[2:], (1, 0))] if x.size > 1 else [])

    views = [view(x) for x in operands]
    strides = [x.strides for x in views]
    return Tensors(views, [strides.index(x) for x in strides])


def _field(room: Room, op: Filter, weights: Sequence[int], before: Shape) -> Field:
    numbers = iter(weights)
    factors = [(x, None if x.weights == "ones" else next(numbers)) for x in op.factors]
    skips = tuple(a - b for a, b in zip(before, op.before, strict=True))
    return Field(factors, skips, None if op.gain == 1 else Scalar(op.gain, room.dtype))


def _epilogue(
    p: PlanBuilder,
    op: Stencil,
    room: Room,
    inputs: Sequence[Operand],
    outputs: Sequence[Operand],
    groups: int,
) -> Epilogue:
    """A CPU adds long runs in sequence, so its totals take a wider type."""
    shape, summed = op.epilogue.shape, op.epilogue.output_types()[-1]
    dtype = room.dtype if p.target.is_gpu else float64
    return Epilogue(
        op.epilogue.formula,
        op.feeds,
        _tensors([_with_whole_rows(p, x) for x in inputs], shape),
        constants_of(op.epilogue),
        _tensors(outputs, shape),
        summed.dtype,
        [Scalar(x.factor(summed) if isinstance(x, Mean) else 1.0, dtype) for x in op.totals],
        p.empty((len(op.totals), groups), dtype) if op.totals else None,
    )


def _totals(p: PlanBuilder, op: Stencil, partial_sums: Operand) -> list[Operand]:
    summed, count = op.epilogue.output_types()[-1], len(op.totals)
    images = summed.shape[:2]
    out = p.empty((count, *op.totals[0].kept_shape(summed)[:2], 1), summed.dtype)
    parts = p.reshape(partial_sums, (count, *images, partial_sums.shape[1] // prod(images)))
    sum_into(p, parts, out)
    return [
        p.reshape(out.narrow(0, at, 1), x.infer(summed).shape) for at, x in enumerate(op.totals)
    ]
