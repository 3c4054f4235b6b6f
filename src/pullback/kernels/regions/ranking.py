"""A stable merge sort, by falling value with NaN first.

In each pass an element finds its own place, by a binary search of each run that its own is merged
with. So every element is independent, and a pass is one launch.
"""

from pullback import lang
from pullback.dtypes import int32, widened
from pullback.kernels.common.mapping import Position, launch_map
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand

_MERGED_RUNS = 4
"""In a pass. Four take half the launches that two would."""
_SEARCH_COST = 64
"""In loads, as `launch_map` counts."""


def plan_ranking(p: PlanBuilder, scores: Operand) -> Operand:
    """The int32 indices that sort a vector, which is not empty."""
    pairs = [[p.empty(scores.shape, t) for t in (widened(scores.dtype), int32)] for _ in range(2)]
    source, width = [scores], 1
    while width == 1 or width < scores.size:
        args = (source, pairs[0], Scalar(width))
        launch_map(p, _merge_runs, scores.shape, *args, lanes=1, cost=_SEARCH_COST)
        source, pairs, width = pairs[0], pairs[::-1], width * _MERGED_RUNS
    return source[1]


def _outranks(a: Value, b: Value) -> Value:
    return ~lang.isnan(b) & (lang.isnan(a) | (a > b))


def _merge_runs(
    k: Builder,
    at: Position,
    source: tuple[TensorRef, ...],
    target: tuple[TensorRef, ...],
    width: Value,
) -> None:
    """A thread moves one element to its place: after those of each run that go ahead of it.

    `source` and `target` hold keys and then indices, but the first pass has no indices to read.
    """
    keys, (here,) = source[0], at.coordinates
    key, own = at.load(keys), here // width * width
    merged = here // (width * _MERGED_RUNS) * (width * _MERGED_RUNS)
    place = k.variable(merged + here - own)
    for first in k.range(merged, lang.minimum(merged + width * _MERGED_RUNS, keys.shape[0]), width):
        end = lang.where(first == own, first, lang.minimum(first + width, keys.shape[0]))
        low, high = k.variable(first), k.variable(end)
        with k.loop():
            k.break_if(low.value >= high.value)
            middle = (low.value + high.value) >> 1
            other = keys.load((middle,))
            is_ahead = _outranks(other, key) | ((first < own) & ~_outranks(key, other))
            low.value = lang.where(is_ahead, middle + 1, low.value)
            high.value = lang.where(is_ahead, high.value, middle)
        place.value += low.value - first
    target[0].store((place.value,), key)
    target[1].store((place.value,), at.load(source[1]) if source[1:] else here)
