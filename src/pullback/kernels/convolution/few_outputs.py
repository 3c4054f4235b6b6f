"""Layers from many adjacent channels to a few, such as a head that predicts a flow, on a GPU.

A thread for each output would walk the channels alone, far from its neighbours in memory. Here a
team lies across the channels, and adds up its sums at the end.
"""

from collections.abc import Sequence
from math import prod

from pullback import lang
from pullback.dtypes import widened
from pullback.kernels.common.team import Team
from pullback.kernels.convolution.geometry import CHANNEL, SPATIAL, Correlation, Window
from pullback.lang import Builder, Value
from pullback.planning.arguments import Scalar, TensorRef, scalars
from pullback.planning.builder import PlanBuilder
from pullback.rounding import ceil_div

_THREADS, _TEAM = 128, 16
_LANES = 4
"""Channels that a thread reads at once."""
_RUN = 4
"""Outputs along the last axis that share a load of the weights."""
_MOST_OUTPUTS = 4


def has_few_outputs(p: PlanBuilder, c: Correlation) -> bool:
    is_deep = c.in_channels >= _TEAM * _LANES and c.in_channels % _LANES == 0
    is_thin = c.out_channels <= _MOST_OUTPUTS and c.source.strides[CHANNEL] == 1
    return p.target.is_gpu and is_deep and is_thin


def correlate_by_teams(p: PlanBuilder, c: Correlation) -> None:
    source, weight = c.source.move_axis(CHANNEL, -1), p.packed(c.weight.move_axis(CHANNEL, -1))
    aligned = [x.has_aligned_vectors(_LANES) for x in (source, weight)]
    grid = (*c.out.shape[:CHANNEL], *c.out.shape[SPATIAL:-1], ceil_div(c.out.shape[-1], _RUN))
    form = c.out_channels, aligned, [Window(*scalars(x)) for x in c.windows], scalars(grid)
    groups, tensors = ceil_div(prod(grid) * _TEAM, _THREADS), (source, weight, c.bias, c.out)
    p.launch(_correlate_by_teams, groups, *form, Scalar(prod(grid)), *tensors, threads=_THREADS)


def _correlate_by_teams(
    k: Builder,
    outputs: int,
    aligned: Sequence[bool],
    windows: Sequence[Window],
    grid: Sequence[Value],
    count: Value,
    source: TensorRef,
    weight: TensorRef,
    bias: TensorRef | None,
    out: TensorRef,
) -> None:
    """A team takes a run of outputs in all their channels, tap by tap. Channels come last."""
    team = Team(k, _TEAM)
    number = k.group * team.count + team.number
    image, group, *row, run = lang.unravel(lang.minimum(number, count - 1), grid)
    places = [(*row, run * _RUN + step) for step in range(_RUN)]
    sums = [[k.variable(0.0, widened(out.dtype)) for _ in range(outputs)] for _ in places]
    for tap in k.range(prod(weight.shape[2:-1])):
        taps = lang.unravel(tap, weight.shape[2:-1])
        pixels = [
            [
                w.start + o * w.stride + t * w.dilation
                for w, o, t in zip(windows, at, taps, strict=True)
            ]
            for at in places
        ]
        masks = [lang.all_of(map(lang.is_inside, at, source.shape[2:-1])) for at in pixels]
        for first in k.range(team.member * _LANES, source.shape[-1], _TEAM * _LANES):
            weights = [
                weight.load((group, channel, *taps, first), _LANES, aligned=aligned[1])
                for channel in range(outputs)
            ]
            for at, mask, totals in zip(pixels, masks, sums, strict=True):
                x = source.load((image, group, *at, first), _LANES, mask, aligned=aligned[0])
                for w, total in zip(weights, totals, strict=True):
                    for lane in range(_LANES):
                        total.value = lang.fma(x[lane], w[lane], total.value)
    values = team.total([total.value for totals in sums for total in totals])
    step, channel = divmod(team.member, outputs)  # Each member stores one of the results.
    column, value = run * _RUN + step, k.choose(lang.minimum(team.member, len(values) - 1), values)
    with k.when((number < count) & (step < _RUN) & (column < out.shape[-1])):
        value = value if bias is None else value + bias.load((group, channel))
        out.store((image, group, channel, *row, column), value)
