"""How a splat writes a pixel of the image's gradient, and with it that of the grid.

Where there is a point for each pixel, whoever writes the pixel can take the grid's gradient too.
On a smooth grid all that this reads is then in the caches, and one epilogue can take both results.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, NamedTuple

from pullback.kernels.common.mapping import Position
from pullback.kernels.sampling.gather import grid_gradient
from pullback.kernels.sampling.points import N, T, store_field
from pullback.kernels.sampling.reading import Channels, Gather
from pullback.lang import Builder, Term, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.operand import Operand


class Gradients(NamedTuple, Generic[T, N]):
    dinput: T
    """(channel, sample, *spatial)"""
    gather: Gather[T, N] | None = None
    """For dgrid, with its point axes unmerged. A pixel's channels are then written together."""
    channels: int = 0
    """If there is a gather."""
    lie_alike: bool = False
    """Whether dgrid has dinput's shape and strides."""


def gradients(
    dinput: Operand, gather: Gather[Operand, Scalar] | None
) -> Gradients[Operand, Scalar]:
    """`dinput` is (sample, channel, *spatial)."""
    view = dinput.move_axis(1, 0)
    if gather is None or gather.dgrid is None:
        return Gradients(view)
    return Gradients(view, gather, view.shape[0], gather.dgrid.tensor.axes() == view.axes())


def write_pixels(
    k: Builder,
    out: Gradients[TensorRef, Value],
    at: Position,
    channel: Term,
    values: Sequence[Value],
) -> None:
    """`values` are for `channel` and those after it, and may go on past the last.

    `at` is a sample and a run of its pixels, which on a GPU is aligned.
    """
    dinput, job, channels, lie_alike = out
    if job is None or (dgrid := job.dgrid) is None:
        for step, value in enumerate(values):
            with k.when(dinput.shape[0] > channel + step):
                place = (channel + step, *at.coordinates)
                dinput.store(place, value, at.mask, aligned=k.target.is_gpu)
        return
    if lie_alike:  # Then both are written at one index, and an epilogue can take both.
        dgrid = dgrid._replace(tensor=replace(dinput, buffer=dgrid.tensor.buffer))
    store_field(dgrid, at, grid_gradient(k, at, job, Channels(unrolled=channels)))
    for step, value in enumerate(values[:channels]):
        dinput.store((step, *at.coordinates), value, at.mask)
