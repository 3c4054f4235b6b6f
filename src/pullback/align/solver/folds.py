"""Finding where a field turns the image over, and smoothing that away."""

import functools
import itertools

import pullback as pb
from pullback.align.geometry import Array
from pullback.align.mapping import determinant
from pullback.align.solver.filters import Vectors, as_taps, blur, compiled, gaussian_rows, on_device

LEAST_RATIO = 0.005
"""What `unfolded` leaves of a pixel's volume, so that rounding cannot fold it again."""
MARKED_RATIO = 0.01
"""Pixels that are nearly folded are smoothed too, or mending one would fold the next."""
SIGMAS = {2: (1.0, 2.0, 4.0), 3: (0.45, 0.65, 0.9, 1.25, 1.75, 2.5, 3.5, 4.0)}
"""Of the blur in each round, in pixels. A picture's folds are wide, and a volume's are specks."""
RADIUS = 4
MARK_WEIGHT = {2: 0.5, 3: 0.2}
"""How fully a lone mark's neighbours are smoothed."""
MEMORY = 0.8
_LOCAL_REPAIRS = 100


def folded_share(field: Vectors, spacing: Array) -> float:
    """`spacing` is the size of a pixel along each array axis, in the field's unit."""
    return float(_marks(field, on_device(1 / spacing[::-1], field[0].device))[1].numpy()[0])


def unfolded(field: Vectors, spacing: Array) -> Vectors:
    """The field, smoothed ever more widely around any pixel that it folds, until none is left.

    If smoothing there does not help, the whole field shrinks, which must end.
    """
    device = field[0].device
    scales, near = on_device(1 / spacing[::-1], device), pb.zeros_like(field[0])
    for done in itertools.count():
        marks, shares = _marks(field, scales)
        if shares.numpy()[1] == 0:
            break
        sigma = SIGMAS[len(field)][: done + 1][-1]
        field, near = _smoothed(field, marks, near, _rows(sigma, len(field), device))
        if done > _LOCAL_REPAIRS:
            field = tuple(x * 0.95 for x in field)
    return field


@functools.cache
def _rows(sigma: float, rank: int, device: str) -> pb.Tensor:
    return on_device(gaussian_rows(sigma, rank, RADIUS), device)


@compiled
def _marks(field: Vectors, scales: pb.Tensor) -> tuple[pb.Tensor, pb.Tensor]:
    """The cells to smooth; and the shares that are folded, and that are too nearly so.

    A cell counts by the least of the Jacobian determinants at its corners. Forward and backward
    differences give two of those, and central ones a mean of them, so none of them finds a fold.
    """
    rank, ends = len(field), (slice(-1), slice(1, None))

    edges = []
    for along, scale in enumerate(scales):
        slopes = [x.diff(dim=-1 - along) * scale for x in field]
        edges.append([x + 1 if component == along else x for component, x in enumerate(slopes)])

    @functools.cache
    def edge(along: int, others: tuple[int, ...]) -> list[pb.Tensor]:
        """Where each cell's edge along an axis goes, at given ends of the other axes."""
        index = [ends[end] for end in others]
        index.insert(along, slice(None))
        return [x[:, :, *reversed(index)] for x in edges[along]]

    ratios = (
        determinant([edge(along, at[:along] + at[along + 1 :]) for along in range(rank)])
        for at in itertools.product((0, 1), repeat=rank)
    )
    least = functools.reduce(pb.minimum, ratios)
    shares = [(least <= bound).float().mean() for bound in (0.0, LEAST_RATIO)]
    return pb.pad((least < MARKED_RATIO).float(), (0, 1) * rank), pb.stack(shares)


@compiled
def _smoothed(
    field: Vectors, marks: pb.Tensor, near: pb.Tensor, rows: pb.Tensor
) -> tuple[Vectors, pb.Tensor]:
    """The field diffuses among the pixels near a mark. `near` spreads around a fold that lasts.

    Their weights must fall off gently, or the edge of the smoothed patch would itself fold.
    """
    taps, gain = as_taps(rows), MARK_WEIGHT[len(field)] * rows[0, RADIUS + 1] ** -len(field)
    near = blur(marks * gain + near * MEMORY, taps).clamp(max=1.0)
    weight = blur(near, taps)
    around = blur(weight, taps)
    return tuple(x + weight * (blur(weight * x, taps) - around * x) for x in field), near
