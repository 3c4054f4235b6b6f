"""The one form that every convolution takes before a schedule is chosen for it."""

import itertools
from math import gcd
from typing import Any, NamedTuple

from pullback.ops.convolution import Convolution, ConvTranspose, Layer
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

GROUP, CHANNEL, SPATIAL = 1, 2, 3
"""Axes of a `Correlation`'s source and output. The weight's taps also start at `SPATIAL`."""


class Window(NamedTuple):
    """Output `o` and tap `t` meet the source at `start + o * stride + t * dilation`.

    They are integers in a plan, and may be values in a kernel.
    """

    start: Any
    stride: Any
    dilation: Any

    def reach(self, outputs: int, taps: int) -> Any:
        """How far past the first element these outputs and taps meet their last."""
        return (outputs - 1) * self.stride + (taps - 1) * self.dilation


class Correlation(NamedTuple):
    """out[n, g, m, o] = bias[g, m] + sum over c, t of weight[g, m, c, t] * source[n, g, c, i].

    On each spatial axis a window gives `i`, and the source is zero outside its bounds. The weight
    gradient has the same geometry: it reads `out` and writes `weight`.
    """

    source: Operand
    weight: Operand
    bias: Operand | None
    out: Operand
    windows: tuple[Window, ...]

    @property
    def groups(self) -> int:
        return self.weight.shape[0]

    @property
    def out_channels(self) -> int:
        """In each group."""
        return self.weight.shape[1]

    @property
    def in_channels(self) -> int:
        """In each group."""
        return self.weight.shape[2]

    @property
    def taps(self) -> tuple[int, ...]:
        return self.weight.shape[SPATIAL:]

    def reach(self) -> list[range]:
        """The source coordinates from the first that is read to the last, on each axis."""
        axes = zip(self.windows, self.out.shape[SPATIAL:], self.taps, strict=True)
        return [range(w.start, w.start + w.reach(size, taps) + 1) for w, size, taps in axes]


def correlation(
    op: Convolution, x: Operand, weight: Operand, bias: Operand | None, out: Operand
) -> Correlation:
    """A convolution, with its channels split into groups."""
    axes = zip(op.padding, op.stride, op.dilation, strict=True)
    return Correlation(
        x.split(1, op.groups),
        weight.split(0, op.groups),
        bias and bias.split(0, op.groups),
        out.split(1, op.groups),
        tuple(Window(-before, stride, dilation) for (before, _), stride, dilation in axes),
    )


def mirrored_correlation(
    op: Convolution, x: Operand, weight: Operand, bias: Operand | None, out: Operand
) -> Correlation:
    """A transposed convolution, as one correlation with `x` spread out by the op's stride."""
    c = correlation(op, x, weight, bias, out)
    axes = list(zip(c.windows, c.taps, strict=True))
    return c._replace(
        weight=_take(c.weight.move_axis(1, 2), [range(taps)[::-1] for _, taps in axes]),
        windows=tuple(
            Window(-w.start - (taps - 1) * w.dilation, 1, w.dilation) for w, taps in axes
        ),
    )


class _Phase(NamedTuple):
    """The outputs of a transposed convolution that the same taps reach, on one axis."""

    outputs: range
    taps: range
    window: Window


def _phases(window: Window, size: int, taps: int) -> list[_Phase]:
    start, stride, dilation = window
    common = gcd(stride, dilation)
    period, gap = stride // common, dilation // common
    phases = []
    for first_tap in range(min(period, taps)):
        shift, first_output = divmod(start + first_tap * dilation, stride)
        count = ceil_div(taps - first_tap, period)
        reversed_taps = range(first_tap, taps, period)[::-1]
        if first_output < size:
            mirrored = Window(-shift - (count - 1) * gap, 1, gap)
            phases.append(_Phase(range(first_output, size, stride), reversed_taps, mirrored))
    return phases


def _take(x: Operand, ranges: list[range]) -> Operand:
    for axis, taken in enumerate(ranges, SPATIAL):
        x = x.narrow(axis, taken.start, len(taken), taken.step)
    return x


def layer_phases(
    op: Layer, x: Operand, weight: Operand, bias: Operand | None, out: Operand
) -> list[Correlation]:
    """A layer as correlations: one, or for a transpose several that never multiply by a gap.

    A transpose's outputs that lie a whole number of strides apart meet the same taps, so each such
    phase is a correlation of stride 1 with those taps reversed. Outputs that no tap reaches are in
    no phase.
    """
    whole = correlation(op, x, weight, bias, out)
    if not isinstance(op, ConvTranspose):
        return [whole]
    swapped = whole.weight.move_axis(1, 2)
    return [
        whole._replace(
            weight=_take(swapped, [phase.taps for phase in phases]),
            out=_take(whole.out, [phase.outputs for phase in phases]),
            windows=tuple(phase.window for phase in phases),
        )
        for phases in itertools.product(*map(_phases, whole.windows, out.shape[2:], whole.taps))
    ]
