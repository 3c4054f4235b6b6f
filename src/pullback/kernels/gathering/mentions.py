"""Scatters in which one term wins each place: the last, the largest or the smallest.

All work on views of three axes: those before the indexed one, it, and those after. A CPU task owns
whole lines. A GPU uses the atomic maximum of integers, which does not depend on the order.
"""

from collections.abc import Sequence
from contextlib import nullcontext
from math import prod

from pullback import lang
from pullback.dtypes import arithmetic_dtype, int32, int64, integer_range, widened
from pullback.kernels.common.keys import key_dtype, key_of, turned, value_of
from pullback.kernels.common.mapping import TASK_ELEMENTS, Position, RowTasks, launch_map
from pullback.kernels.gathering.indices import is_good, when_good
from pullback.kernels.pointwise.elementwise import fill
from pullback.kernels.pointwise.movement import fresh_copy
from pullback.lang import Builder, Value
from pullback.ops.arithmetic import Maximum, Minimum
from pullback.ops.assignment import LastMention, ScatterExtreme
from pullback.ops.movement import resized
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, even_share

_TASK_COLUMNS = 64
_LOWEST = integer_range(int32)[0]


def _folded(p: PlanBuilder, x: Operand, axis: int) -> Operand:
    return p.reshape(x, (prod(x.shape[:axis]), x.shape[axis], prod(x.shape[axis + 1 :])))


def plan_last_mention(p: PlanBuilder, op: LastMention, positions: Operand) -> Operand:
    whole = resized(positions.shape, op.axis, op.size)
    for axis, stride in enumerate(positions.strides):
        if stride == 0 and axis != op.axis:  # Equal lines have one answer.
            positions = positions.narrow(axis, 0, 1)
    # A CPU sends bad positions to a spare place, since a branch on them is often mispredicted.
    spare = not (p.target.is_gpu or op.caller)
    out = p.empty(resized(positions.shape, op.axis, op.size + spare), int32)
    fill(p, out, -1)
    if positions.size:
        index, places = (_folded(p, x, op.axis) for x in (positions, out))
        if p.target.is_gpu:
            launch_map(p, _raise_to_mention, index.shape, index, places, op.caller, lanes=1)
        else:
            _launch_in_order(p, index, None, places, None, op.caller)
    return out.narrow(op.axis, 0, op.size).expand(whole)


def plan_scatter_extreme(
    p: PlanBuilder, op: ScatterExtreme, x: Operand, index: Operand, source: Operand
) -> Operand:
    if source.size == 0:
        return x
    index, source = (_folded(p, y, op.axis) for y in (index, source))
    if not p.target.is_gpu:
        out, pick = fresh_copy(p, x), Maximum() if op.largest else Minimum()
        _launch_in_order(p, index, source, _folded(p, out, op.axis), pick, "scatter_reduce")
        return out
    own, out = _folded(p, x, op.axis), p.empty(x.shape, x.dtype)
    best: list[Operand] = []
    for _ in range(key_dtype(x.dtype).itemsize // 4):
        best.append(p.empty(own.shape, int32))
        launch_map(p, _start_word, own.shape, own, best, op.largest, lanes=1)
        launch_map(p, _raise_word, index.shape, index, source, best, op.largest, lanes=1)
    launch_map(p, _join_words, own.shape, best, _folded(p, out, op.axis), op.largest, lanes=1)
    return out


def _launch_in_order(
    p: PlanBuilder, index: Operand, source: Operand | None, out: Operand, *how: object
) -> None:
    lines, count, width = index.shape
    piece = even_share(width, _TASK_COLUMNS)
    cut = RowTasks(lines, ceil_div(TASK_ELEMENTS, count * piece), ceil_div(width, piece), piece)
    shares_index = source is not None and width > 1 and index.strides[2] == 0
    lanes = p.target.register_lanes(out.dtype) if shares_index else 1
    arguments = (cut.for_launch(), width == 1, lanes, index, source, out, *how)
    p.launch(_scatter_in_order, cut.tasks, *arguments)


def _scatter_in_order(
    k: Builder,
    cut: RowTasks,
    is_narrow: bool,
    lanes: int,
    index: TensorRef,
    source: TensorRef | None,
    out: TensorRef,
    pick: Maximum | Minimum | None,
    caller: str | None,
) -> None:
    """A CPU task goes along a few lines, some columns wide. With no source it stores numbers."""
    first, end = cut.own_columns(k, index.shape[2])
    for line in cut.own_rows(k):
        for number in k.range(index.shape[1]):
            for column in k.repeat(1) if is_narrow else k.range(first, end, lanes):
                place = index.load((line, number, column))
                if caller is None:
                    place = lang.where(is_good(place, out.shape[1]), place, out.shape[1] - 1)
                with nullcontext() if caller is None else when_good(k, place, out.shape[1], caller):
                    at, value = (line, place.to(k.index), column), number.to(int32)
                    mask = lang.first_lanes(lanes, end - column) if lanes > 1 else None
                    if source is not None and pick is not None:
                        sent = source.load((line, number, column), lanes, mask)
                        both = (out.load(at, lanes, mask), sent)
                        value = pick.formula(*(x.to(arithmetic_dtype(out.dtype)) for x in both))
                    out.store(at, value, mask)


def _raise_to_mention(
    k: Builder, at: Position, index: TensorRef, out: TensorRef, caller: str | None
) -> None:
    """A GPU thread raises its place to its own number."""
    (line, number, column), place = at.coordinates, at.load(index)
    with when_good(k, place, out.shape[1], caller):
        out.buffer.atomic("max", out.offset((line, place.to(k.index), column)), number.to(int32))


def _word(x: Value, largest: bool, best: Sequence[TensorRef], place: Sequence[Value]) -> Value:
    """Atomics take 32 bits, so a long key competes word by word, while it ties with the best."""
    key = key_of(x if largest else turned(x))
    if key.dtype is int32:
        return key
    high = (key >> 32).to(int32)
    if len(best) == 1:
        return high
    return lang.where(high == best[0].load(place), key.to(int32) ^ _LOWEST, _LOWEST)


def _start_word(
    k: Builder, at: Position, x: TensorRef, best: Sequence[TensorRef], largest: bool
) -> None:
    at.store(best[-1], _word(at.load(x), largest, best, at.coordinates))


def _raise_word(
    k: Builder,
    at: Position,
    index: TensorRef,
    source: TensorRef,
    best: Sequence[TensorRef],
    largest: bool,
) -> None:
    (line, _, column), position = at.coordinates, at.load(index)
    with when_good(k, position, best[0].shape[1], "scatter_reduce"):
        place = line, position.to(k.index), column
        word = _word(at.load(source), largest, best, place)
        best[-1].buffer.atomic("max", best[-1].offset(place), word)


def _join_words(
    k: Builder, at: Position, best: Sequence[TensorRef], out: TensorRef, largest: bool
) -> None:
    key, *rest = map(at.load, best)
    for low in rest:
        key = (key.to(int64) << 32) + (low.to(int64) - _LOWEST)
    value = value_of(key, widened(out.dtype))
    at.store(out, value if largest else turned(value))
