"""The schedule of pooling over boxes: a thread takes a run of channels at one bin or pixel.

Finding what to read costs far more than reading it, and is the same for every channel. So kernels
see tensors as (N, H, W, C), and those with many channels are copied to lie that way in memory.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from pullback import lang
from pullback.dtypes import widened
from pullback.graph import TensorType
from pullback.kernels.common.mapping import Position, launch_map
from pullback.lang import Builder, Term, Value
from pullback.planning.arguments import TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import MANY_CHANNELS, Operand, channels_last, is_channels_last
from pullback.rounding import ceil_div, next_power_of_two

_CPU_VECTORS = 8
"""Of channels that share one search."""
_GPU_LANES = 8
"""Channels that share one search."""
_SEARCH_COST = 64
"""In loads, as `launch_map` counts."""
_LAST = channels_last(4)


class _Form(NamedTuple):
    lanes: int
    is_ragged: bool
    is_aligned: bool


@dataclass(frozen=True)
class Run:
    """A thread's place in the result, and its channels there or in any other tensor."""

    place: tuple[Value, ...]
    first: Value
    lanes: int
    mask: Value | None
    is_aligned: bool

    def load(self, x: TensorRef, *place: Term) -> Value:
        return x.load((*place, self.first), self.lanes, self.mask, aligned=self.is_aligned)


def by_channel(p: PlanBuilder, x: Operand, visits: int | None = None) -> Operand:
    """`x` as (N, H, W, C). It is not worth a copy if its pixels get few `visits` in all."""
    is_sparse = visits is not None and visits * x.shape[1] * MANY_CHANNELS < x.size
    if x.shape[1] >= MANY_CHANNELS and x.strides[1] not in (0, 1) and not is_sparse:
        x = p.packed(x, _LAST)
    return x.permute(_LAST)


def compute(
    p: PlanBuilder,
    function: Callable[..., Value],
    result: TensorType,
    tensors: Sequence[Operand],
    *args: object,
    like: Operand | None = None,
) -> Operand:
    """The (N, C, H, W) tensor of `function(k, run, tensors, *args)`, laid out `like` another."""
    channels = result.shape[1]
    is_planar = like is not None and not is_channels_last(like)
    out = p.empty(*result, None if is_planar and channels < MANY_CHANNELS else _LAST)
    view = out.permute(_LAST)
    most = _CPU_VECTORS * p.target.lanes(widened(tensors[0].dtype))
    lanes = min(_GPU_LANES if p.target.is_gpu else most, next_power_of_two(channels))
    is_ragged = channels % lanes != 0
    is_wide = p.target.is_gpu and all(x.has_aligned_vectors(lanes) for x in (view, *tensors))
    runs = (*view.shape[:-1], ceil_div(channels, lanes))
    given = (function, _Form(lanes, is_ragged, is_wide and not is_ragged), view, tensors, *args)
    name = function.__name__.strip("_")
    launch_map(p, _store_run, runs, *given, lanes=1, cost=_SEARCH_COST + lanes, name=name)
    return p.packed(out) if is_planar else out


def _store_run(
    k: Builder,
    at: Position,
    function: Callable[..., Value],
    form: _Form,
    out: TensorRef,
    *args: object,
) -> None:
    """A thread stores what `function` gives for one run of channels at one place."""
    first = at.coordinates[-1] * form.lanes
    left = lang.minimum(out.shape[-1] - first, form.lanes)
    mask = lang.first_lanes(form.lanes, left) if form.is_ragged else None
    run = Run(at.coordinates[:-1], first, form.lanes, mask, form.is_aligned)
    out.store((*run.place, first), function(k, run, *args), mask, aligned=run.is_aligned)
