"""Finding where a field turns the image over, and smoothing that away."""

import functools
import itertools

import numpy as np

import pullback as pb
from pullback.align.geometry import Array
from pullback.align.mapping import determinant
from pullback.align.solver.filters import Vectors, as_taps, blur, compiled, on_device

LEAST_RATIO = 0.005
"""What `unfolded` leaves of a pixel's volume, so that rounding cannot fold it again."""
MARKED_RATIO = 0.02
"""Pixels that are nearly folded are smoothed too, or mending one would fold the next."""
FIRST_SIGMA, GROWTH, LAST_SIGMA, RADIUS = 0.6, 1.25, 4.0, 4
MEMORY = 0.5
PASSES = 2
_LOCAL_REPAIRS = 60
LOG: list[int] = []


def folded_share(field: Vectors, spacing: Array) -> float:
    """`spacing` is the size of a pixel along each array axis, in the field's unit."""
    return float(_marks(field, _scales(spacing, field[0].device))[1].numpy()[0])


def unfolded(field: Vectors, spacing: Array, most_rounds: int | None = None) -> Vectors:
    """The field, smoothed ever more widely around any pixel that it folds, until none is left.

    If smoothing there does not help, the whole field shrinks, which must end.
    """
    device = field[0].device
    scales, near = _scales(spacing, device), pb.zeros_like(field[0])
    for done in itertools.islice(itertools.count(), most_rounds):
        marks, shares = _marks(field, scales)
        LOG[:] = [done]
        if most_rounds is None and shares.numpy()[1] == 0:
            break
        sigma = min(FIRST_SIGMA * GROWTH**done, LAST_SIGMA)
        taps, numbers = _smoothing(sigma, len(field), done > _LOCAL_REPAIRS, device)
        field, near = _smoothed(field, marks, near, taps, numbers)
    return field


def _scales(spacing: Array, device: str) -> Vectors:
    return tuple(on_device(1 / each, device) for each in spacing[::-1])


@compiled
def _marks(field: Vectors, scales: Vectors) -> tuple[pb.Tensor, pb.Tensor]:
    """The cells to smooth; and the shares that are folded, and that are too nearly so.

    A cell counts by the least of the Jacobian determinants at its corners. Forward and backward
    differences give two of those, and central ones a mean of them, so none of them finds a fold.
    """
    rank, ends = len(field), (slice(-1), slice(1, None))

    @functools.cache
    def edge(axis: int, place: tuple[int, ...]) -> list[pb.Tensor]:
        """Where the cells' edges along an axis go, at a place on the other axes."""
        low, high = ([ends[i] for i in (*place[:axis], end, *place[axis:])] for end in (0, 1))
        along = rank - 1 - axis
        slopes = [(x[:, :, *high] - x[:, :, *low]) * scales[along] for x in field]
        return [x + 1 if component == along else x for component, x in enumerate(slopes)]

    ratios = (
        determinant([edge(axis, at[:axis] + at[axis + 1 :]) for axis in reversed(range(rank))])
        for at in itertools.product((0, 1), repeat=rank)
    )
    least = functools.reduce(pb.minimum, ratios)
    shares = [(least <= bound).float().mean() for bound in (0.0, LEAST_RATIO)]
    return pb.pad((least < MARKED_RATIO).float(), (0, 1) * rank), pb.stack(shares)


def _smoothing(
    sigma: float, rank: int, must_shrink: bool, device: str
) -> tuple[tuple[pb.Tensor, ...], Vectors]:
    """The taps; the gain at which one mark covers its cell; and what is left of the field."""
    row = np.exp(-0.5 * (np.arange(-RADIUS, RADIUS + 1) / sigma) ** 2)
    row /= row.sum()
    numbers = GAIN * row[RADIUS + 1] ** -rank, 0.95 if must_shrink else 1.0
    return as_taps([row] * rank, device), tuple(on_device(x, device) for x in numbers)


GAIN = 0.5


@compiled
def _smoothed(
    field: Vectors, marks: pb.Tensor, near: pb.Tensor, taps: tuple[pb.Tensor, ...], numbers: Vectors
) -> tuple[Vectors, pb.Tensor]:
    """`near` remembers where earlier rounds smoothed, so it spreads around a fold that lasts."""
    gain, left = numbers
    near = blur(marks * gain + near * MEMORY, taps).clamp(max=1.0)
    whole = blur(pb.ones_like(near), taps)
    for _ in range(PASSES):
        field = tuple(pb.lerp(x, blur(x, taps) / whole, near) for x in field)
    return tuple(x * left for x in field), near
