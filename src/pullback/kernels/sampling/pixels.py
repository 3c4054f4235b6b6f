"""How a splat writes a pixel of the image's gradient, and with it that of the grid.

Where there is a point for each pixel, the grid's gradient is taken by the thread that writes the
pixel. On a smooth grid all that it reads is then in the caches, and an epilogue can take both.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, NamedTuple

from pullback.kernels.common.mapping import Position
from pullback.kernels.sampling.gather import grid_gradient
from pullback.kernels.sampling.points import N, T, store_field
from pullback.kernels.sampling.reading import Channels, Gather
from pullback.lang import Builder, Term, Value
from pullback.planning.arguments import TensorRef


class Gradients(NamedTuple, Generic[T, N]):
    dinput: T
    """(channel, sample, *spatial)"""
    gather: Gather[T, N] | None = None
    """For dgrid, with its point axes unmerged. A thread then writes all of a pixel's channels."""
    lie_alike: bool = False
    """Whether dgrid has dinput's shape and strides."""


def write_pixel(
    k: Builder,
    out: Gradients[TensorRef, Value],
    place: Sequence[Value],
    channel: Term,
    values: Sequence[Value],
) -> None:
    """`values` are for `channel` and those after it, at `place`: a sample and a pixel.

    Without a gather, each may be an aligned run of pixels.
    """
    dinput, job, lie_alike = out
    if job is None:
        for step, value in enumerate(values):
            exists = dinput.shape[0] > channel + step
            dinput.buffer.store(
                dinput.offset((channel + step, *place)), value, exists, aligned=k.target.is_gpu
            )
        return
    at, dgrid = Position(tuple(place), 1, None), job.dgrid
    assert dgrid is not None
    if lie_alike:
        dgrid = dgrid._replace(tensor=replace(dinput, buffer=dgrid.tensor.buffer))
    store_field(dgrid, at, grid_gradient(k, at, job, Channels(unrolled=len(values))))
    for step, value in enumerate(values):
        dinput.store((step, *place), value)
