"""The matrix exponential: halve a matrix until it is small, sum the series, and square back."""

from collections.abc import Callable, Iterator

from pullback import lang
from pullback.dtypes import float32, float64, widened
from pullback.kernels.common.mapping import GROUP_THREADS, cpu_lanes
from pullback.kernels.linalg.elimination import stacked
from pullback.lang import Builder, Value
from pullback.ops.linalg import MatrixExp
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div, next_power_of_two

TAYLOR_TERMS = {float32: 11, float64: 19}
"""For a norm of at most 1, the rest of the series is below the rounding."""
_WARP = 32
_SLOTS = 3


def plan_matrix_exp(p: PlanBuilder, op: MatrixExp, a: Operand) -> Operand:
    out, dtype = p.empty(a.shape, a.dtype), widened(a.dtype)
    views = [stacked(p, x).move_axis(0, -1) for x in (a, out)]
    size, _, count = views[0].shape
    lanes = cpu_lanes(p.target, dtype)
    groups = ceil_div(count, lanes)
    room = p.empty((groups, _SLOTS, size, size, lanes), dtype)
    threads = min(max(next_power_of_two(size * size), _WARP), GROUP_THREADS)
    p.launch(_matrix_exp, groups, *views, room, lanes, threads=threads if p.target.is_gpu else 1)
    return out


def _matrix_exp(k: Builder, a: TensorRef, out: TensorRef, room: TensorRef, lanes: int) -> None:
    """A workgroup's threads share the elements of one matrix. A CPU task has one in each lane.

    Slot 2 of the room holds the halved matrix, and the other two take turns as the result so far.
    """
    size, first, dtype = a.shape[0], k.group * lanes, room.dtype
    mask = lang.first_lanes(lanes, lang.minimum(a.shape[2] - first, lanes)) if lanes > 1 else None
    turn = k.variable(0, k.index)

    def elements() -> Iterator[tuple[Value, Value]]:
        if k.target.is_gpu:
            yield from (divmod(at, size) for at in k.range(k.thread, size * size, k.threads))
            k.barrier(covers_buffers=True)
        else:
            yield from ((i, j) for i in k.range(size) for j in k.range(size))

    def held(slot: Value | int, i: Value, j: Value) -> Value:
        return room.load((k.group, slot, i, j, 0), lanes)

    def multiply(left: Value | int, finish: Callable[[Value, Value, Value], Value]) -> None:
        right = turn.value
        for i, j in elements():
            total = k.variable(0.0, dtype, lanes)
            for inner in k.range(size):
                total.value = lang.fma(held(left, i, inner), held(right, inner, j), total.value)
            room.store((k.group, 1 - right, i, j, 0), finish(total.value, i, j))
        turn.value = 1 - right

    scale = _scale(k, a, first, lanes, mask)
    for i, j in elements():
        room.store((k.group, 2, i, j, 0), a.load((i, j, first), lanes, mask) * scale)
        room.store((k.group, 0, i, j, 0), (i == j).to(dtype).splat(lanes))
    for done in k.range(TAYLOR_TERMS[dtype]):
        share = 1.0 / (TAYLOR_TERMS[dtype] - done).to(dtype)
        multiply(2, lambda x, i, j: lang.fma(x, share, (i == j).to(dtype)))  # noqa: B023
    reached = k.variable(scale)
    with k.loop():
        is_short, last = reached.value < 1.0, turn.value
        k.break_if(~lang.any_lane(is_short))
        multiply(last, lambda x, i, j: lang.where(is_short, x, held(last, i, j)))
        reached.value *= 2.0
    for i, j in elements():
        out.store((i, j, first), held(turn.value, i, j), mask)


def _scale(k: Builder, a: TensorRef, first: Value, lanes: int, mask: Value | None) -> Value:
    """The power of two that brings each row's sum of magnitudes to 1; NaN if one is not finite."""
    dtype = widened(a.dtype)
    norm, scale = k.variable(0.0, dtype, lanes), k.variable(1.0, dtype, lanes)
    for i in k.range(a.shape[0]):
        total = k.variable(0.0, dtype, lanes)
        for j in k.range(a.shape[0]):
            total.value += abs(a.load((i, j, first), lanes, mask))
        norm.value = lang.maximum(total.value, norm.value)
    # Past this a GPU could flush the scale to 0, and then no squaring would bring it back to 1.
    is_usable = lang.isfinite(norm.value * 16.0)
    with k.loop():
        is_large = is_usable & (norm.value * scale.value > 1.0)
        k.break_if(~lang.any_lane(is_large))
        scale.value = lang.where(is_large, scale.value * 0.5, scale.value)
    return lang.where(is_usable, scale.value, float("nan"))
