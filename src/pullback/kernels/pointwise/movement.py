"""Views, copies and joins."""

import itertools
from collections.abc import Sequence

from pullback import lang
from pullback.dtypes import float32, widened
from pullback.kernels.common.mapping import (
    SHORT_ROW,
    Position,
    cpu_lanes,
    fitting_lanes,
    launch_map,
)
from pullback.kernels.pointwise.elementwise import fill, launch_elementwise
from pullback.kernels.pointwise.transpose import try_transpose
from pullback.lang import Builder, Value
from pullback.ops.logic import Cast
from pullback.ops.movement import (
    Arrange,
    Barrier,
    Cat,
    Copy,
    Detach,
    Expand,
    Flip,
    Overwrite,
    OverwriteInPlace,
    Permute,
    Reshape,
    Roll,
    Slice,
    Split,
    Unslice,
)
from pullback.planning.arguments import TensorRef, scalars
from pullback.planning.builder import Places, PlanBuilder, nowhere
from pullback.planning.operand import Operand, collapse, commonest_order

_JOINED_PARTS, _JOINED_ELEMENTS, _LINE_BYTES = 4, 1 << 18, 128


def copy(p: PlanBuilder, source: Operand, out: Operand) -> None:
    """Writes `source` to `out`, broadcasting and casting as needed."""
    if not try_transpose(p, source.expand(out.shape), out):
        launch_elementwise(p, Cast(out.dtype), widened(source.dtype), [source], [out], "copy")


def fresh_copy(p: PlanBuilder, x: Operand, order: Sequence[int] | None = None) -> Operand:
    """A dense and aligned copy, row-major unless `order` is given."""
    out = p.empty(x.shape, x.dtype, None if order is None else tuple(order))
    copy(p, x, out)
    return out


def plan_identity(p: PlanBuilder, op: Detach | Barrier, x: Operand) -> Operand:
    return x


def plan_copy(p: PlanBuilder, op: Copy, x: Operand) -> Operand:
    return x if x.is_dense(op.order) else fresh_copy(p, x, op.order)


def plan_arrange(p: PlanBuilder, op: Arrange, x: Operand) -> Operand:
    is_ordered = x.order == op.order and x.strides[op.order[-1]] == 1 and not x.is_broadcast
    return x if is_ordered else plan_copy(p, op, x)


def plan_reshape(p: PlanBuilder, op: Reshape, x: Operand) -> Operand:
    view = x.reshape(op.shape) or fresh_copy(p, x).reshape(op.shape)
    assert view is not None
    return view


def plan_permute(p: PlanBuilder, op: Permute, x: Operand) -> Operand:
    return x.permute(op.axes)


def plan_expand(p: PlanBuilder, op: Expand, x: Operand) -> Operand:
    return x.expand(op.shape)


def plan_flip(p: PlanBuilder, op: Flip, x: Operand) -> Operand:
    """A copy, since negative strides are slow to read and other libraries refuse them."""
    out = p.empty(x.shape, x.dtype, order := x.order)
    for axis in op.axes:
        x = x.flip(axis)
    source, view = collapse([y.permute(order) for y in (x, out)])
    if p.target.is_gpu or source.strides[-1] != -1:
        copy(p, x, out)
    else:
        lanes = fitting_lanes(p.target.register_lanes(x.dtype), view.shape)
        launch_map(p, _mirror, view.shape, source.flip(source.rank - 1), view, lanes=lanes)
    return out


def _mirror(k: Builder, at: Position, x: TensorRef, out: TensorRef) -> None:
    """Loads a run from the other end of its row, and turns it round."""

    def turned(run: Value) -> Value:
        return lang.shuffle(run, run, reversed(range(at.lanes)))

    *row, column = at.coordinates
    at.fetch_ahead(x)
    mask = None if at.mask is None else turned(at.mask)
    at.store(out, turned(x.load((*row, x.shape[-1] - column - at.lanes), at.lanes, mask)))


def plan_roll(p: PlanBuilder, op: Roll, x: Operand) -> Operand:
    """Each block that stays together is one copy."""
    out = p.empty(x.shape, x.dtype, x.order)
    blocks = [(x, out)]
    for axis, (count, size) in enumerate(zip(op.wrapped(x), x.shape, strict=True)):
        moves = [(0, count, size - count), (size - count, 0, count)][: 1 + bool(count)]
        blocks = [
            (source.narrow(axis, start, length), target.narrow(axis, place, length))
            for source, target in blocks
            for start, place, length in moves
        ]
    for source, target in blocks:
        copy(p, source, target)
    return out


def _window(x: Operand, op: Slice | Unslice, counts: Sequence[int]) -> Operand:
    for axis, count in enumerate(counts):
        x = x.narrow(axis, op.starts[axis], count, op.steps[axis])
    return x


def plan_slice(p: PlanBuilder, op: Slice, x: Operand) -> Operand:
    return _window(x, op, op.shape)


def plan_unslice(p: PlanBuilder, op: Unslice, x: Operand) -> Operand:
    out = p.empty(op.shape, x.dtype, x.order)
    if set(op.steps) != {1} or x.size == 0 or not _is_worth_masks(p, x, out):
        fill(p, out, 0)
        copy(p, x, _window(out, op, x.shape))
        return out
    source, view = x.permute(x.order), out.permute(x.order)
    starts = scalars(op.starts[axis] for axis in x.order)
    lanes = cpu_lanes(p.target, float32)
    launch_map(p, _unslice, view.shape, source, starts, view, lanes=lanes, is_light=True)
    return out


def _is_worth_masks(p: PlanBuilder, x: Operand, out: Operand) -> bool:
    """A CPU fills so quickly that only a part with long rows, and most of the whole, is."""
    return p.target.is_gpu or (2 * x.size > out.size and x.shape[x.order[-1]] >= SHORT_ROW)


def _unslice(
    k: Builder, at: Position, x: TensorRef, starts: Sequence[Value], out: TensorRef
) -> None:
    """One pass over the output, with a masked load that reads zeros outside the input."""
    inside = at.within(starts, x.shape)
    inside.fetch_ahead(x)
    at.store(out, x.load(inside.coordinates, at.lanes, inside.mask))


def plan_overwrite(p: PlanBuilder, op: Overwrite, x: Operand, part: Operand) -> Operand:
    if isinstance(op, OverwriteInPlace):
        out = x
    else:
        out = (
            p.empty(x.shape, x.dtype, x.order) if part.size == x.size else fresh_copy(p, x, x.order)
        )
    if part.size:
        copy(p, part, _window(out, op.window(part), part.shape))
    return out


def plan_split(p: PlanBuilder, op: Split, x: Operand) -> list[Operand]:
    starts = itertools.accumulate(op.sizes, initial=0)
    return [x.narrow(op.axis, start, size) for start, size in zip(starts, op.sizes, strict=False)]


def plan_cat(p: PlanBuilder, op: Cat, *parts: Operand, places: Places = nowhere) -> Operand:
    order = commonest_order(parts)
    out = places(0, order) or p.empty(*op.infer(*parts), order)
    views = plan_split(p, Split(op.axis, tuple(part.shape[op.axis] for part in parts)), out)
    moved = [pair for pair in zip(parts, views, strict=True) if not pair[0].is_same_memory(pair[1])]
    if len(moved) == len(parts) and _are_interleaved(p, op, parts, out):
        sources, view = [part.permute(order) for part in parts], out.permute(order)
        launch_map(
            p, _join, view.shape, sources, order.index(op.axis), view, lanes=1, is_light=True
        )
        return out
    for part, view in moved:
        copy(p, part, view)
    return out


def _are_interleaved(p: PlanBuilder, op: Cat, parts: Sequence[Operand], out: Operand) -> bool:
    """Whether a GPU's copy of each part would write only some of each line of its cache."""
    is_few = p.target.is_gpu and 1 < len(parts) <= _JOINED_PARTS and out.size >= _JOINED_ELEMENTS
    run = out.shape[op.axis] * out.strides[op.axis] // len(parts)
    is_short = run * out.dtype.itemsize < _LINE_BYTES
    are_alike = all(x.size and x.dtype is out.dtype and x.is_dense(out.order) for x in parts)
    return is_few and is_short and are_alike


def _join(k: Builder, at: Position, parts: Sequence[TensorRef], axis: int, out: TensorRef) -> None:
    """A thread writes one element, from whichever part holds it."""
    place, found = list(at.coordinates), lang.constant(0, widened(out.dtype))
    for part in parts:
        is_own = lang.is_inside(place[axis], part.shape[axis])
        found = lang.where(is_own, part.load(place, 1, is_own), found)
        place[axis] -= part.shape[axis]
    at.store(out, found)
