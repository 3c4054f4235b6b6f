"""Lookups in feature maps: deformable attention, correlation, planes and hash grids."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Mapping, Sequence

import numpy as np

from pullback.autodiff import dispatch
from pullback.autodiff.fusing import fused
from pullback.dtypes import DType, widened
from pullback.errors import DTypeError, OptionError, ShapeError
from pullback.functional.arguments import read_choice, read_int, read_ints
from pullback.functional.autocast import raised
from pullback.functional.logic import where
from pullback.functional.pooling import avg_pool1d, avg_pool2d, avg_pool3d
from pullback.functional.sampling import grid_sample
from pullback.functional.shaping import cat, reshape, stack
from pullback.graph import Shape
from pullback.ops.weighted import LONGEST_AXIS, MOST_LEVELS, TableProducts, TableSample
from pullback.planning.operand import is_reread
from pullback.tensors.core import Tensor

__all__ = ["correlation_lookup", "hash_grid", "multi_scale_deformable_attention", "sample_planes"]

_LOOKUP = "correlation_lookup"
_SCATTERED = 8
"""Samples of a smooth grid that cost as much as one at a random point."""
_AVERAGES = {1: avg_pool1d, 2: avg_pool2d, 3: avg_pool3d}


def _checker(name: str, tensors: Mapping[str, Tensor]) -> Callable[[bool, str], None]:
    """`require(holds, rule)`, for the shapes of a function's arguments."""
    dispatch.check_tensor(name, *tensors.values())

    def require(holds: bool, rule: str) -> None:
        if not holds:
            got = ", ".join(f"{key} {x.shape}" for key, x in tensors.items())
            raise ShapeError(f"{name}: {rule}; got {got}")

    return require


def _check_dtypes(name: str, features: Mapping[str, Tensor], others: Mapping[str, Tensor]) -> None:
    """Features share a float dtype. The others have it too, or float32 beside a half type."""
    own, *rest = (x.dtype for x in features.values())
    fits = set(rest) <= {own} and {x.dtype for x in others.values()} <= {own, widened(own)}
    if not (own.is_floating_point and fits):
        got = ", ".join(f"{key} {x.dtype}" for key, x in {**features, **others}.items())
        raise DTypeError(
            f"{name}: features take one float dtype, and positions and weights take that, or "
            f"float32 beside a half type; got {got}"
        )


def _read_tuples(name: str, argument: str, rows: object) -> tuple[Shape, ...]:
    if not isinstance(rows, Sequence | np.ndarray) or not all(
        hasattr(row, "__iter__") for row in rows
    ):
        raise DTypeError(f"{name}: {argument} must be a list of tuples of integers; got {rows!r}")
    return tuple(read_ints(name, argument, row) for row in rows)


def _check_levels(name: str, argument: str, count: int) -> None:
    if count > MOST_LEVELS:
        raise OptionError(f"{name}: {argument} may have at most {MOST_LEVELS} levels; got {count}")


def multi_scale_deformable_attention(
    value: Tensor,
    shapes: Sequence[Sequence[int]],
    locations: Tensor,
    weights: Tensor,
    *,
    points: Sequence[int] | None = None,
) -> Tensor:
    """For each query and head, a weighted sum of linear samples from several levels.

    `value` is (N, pixels, heads, D), and holds the levels one after another, each flattened from
    its (H, W) or (D, H, W) in `shapes`. `locations` is (N, Q, heads, levels, points, rank), with x
    first and 0 and 1 at the level's edges, outside which it reads 0. `weights` is
    (N, Q, heads, levels, points). The result is (N, Q, heads * D).

    `points` gives each level its own number of points. They then share one axis: `locations` is
    (N, Q, heads, sum(points), rank), and `weights` (N, Q, heads, sum(points)).
    """
    name = "multi_scale_deformable_attention"
    require = _checker(name, {"value": value, "locations": locations, "weights": weights})
    locations, weights = raised(locations), raised(weights)
    _check_dtypes(name, {"value": value}, {"locations": locations, "weights": weights})
    levels = _read_tuples(name, "shapes", shapes)
    rank = len(levels[0]) if levels else 0
    if not 1 <= rank <= 3 or any(len(shape) != rank or min(shape) < 1 for shape in levels):
        raise ShapeError(f"{name}: shapes must each be 1 to 3 positive sizes, alike; got {levels}")
    _check_levels(name, "shapes", len(levels))
    pixels = sum(map(math.prod, levels))
    require(value.ndim == 4 and value.shape[1] == pixels, f"value must be (N, {pixels}, heads, D)")
    batch, _, heads, depth = value.shape
    if points is None:
        counts, each = locations.shape[4:5] * len(levels), f"{len(levels)}, points"
        spread = (len(levels), *counts[:1])
    else:
        counts = read_ints(name, "points", points)
        if len(counts) != len(levels) or min(counts) < 0:
            raise OptionError(f"{name}: points must be a count for each level; got {points!r}")
        spread, each = (sum(counts),), str(sum(counts))
    require(
        locations.shape == (batch, *locations.shape[1:2], heads, *spread, rank) and bool(counts),
        f"locations must be ({batch}, Q, {heads}, {each}, {rank})",
    )
    require(weights.shape == locations.shape[:-1], f"weights must be {locations.shape[:-1]}")
    each_head = (batch, locations.shape[1], heads, sum(counts))
    inputs = value, weights.reshape(each_head), locations.reshape(*each_head, rank)
    out = dispatch.apply(TableSample(levels, counts), *inputs)
    return out.reshape(*each_head[:2], heads * depth)


def correlation_lookup(
    first: Tensor, second: Tensor, coordinates: Tensor, *, radius: int = 4, levels: int = 4
) -> Tensor:
    """What RAFT's `CorrBlock` gives, with no volume of all pairs of pixels.

    `first` and `second` are (N, C, *spatial), in 1 to 3 axes. `coordinates` (N, rank, *spatial of
    `first`) places each pixel of `first` in `second`, in pixels with x first. The result has the
    dot products of their features over sqrt(C), interpolated at each whole offset up to `radius`
    from there, and 0 outside. Each further level halves the coordinates, and `second` by averages.
    It is (N, levels * (2 * radius + 1) ** rank, *spatial), and the offset in x changes slowest.
    """
    features = correlation_features(first, second, levels)
    return correlate(*features, second.shape[2:], coordinates, radius, levels)


def correlation_features(first: Tensor, second: Tensor, levels: int) -> tuple[Tensor, Tensor]:
    """What all lookups share: `first` as (N, *spatial, C), and the levels as (N, pixels, C)."""
    name, features = _LOOKUP, {"first": first, "second": second}
    require = _checker(name, features)
    _check_dtypes(name, features, {})
    if (levels := read_int(name, "levels", levels)) < 1:
        raise OptionError(f"{name}: needs levels >= 1; got {levels}")
    rank = first.ndim - 2
    require(1 <= rank <= 3 and first.shape[1] > 0, "first must be (N, C, *spatial), in 1 to 3 axes")
    require(
        second.ndim == first.ndim and second.shape[:2] == first.shape[:2],
        f"second must be ({first.shape[0]}, {first.shape[1]}, *spatial), in {rank} axes",
    )
    require(
        min(second.shape[2:]).bit_length() >= levels,
        f"{levels} levels need 2 ** {levels - 1} pixels on each axis of second",
    )
    own, finest = (x.movedim(1, -1).contiguous() for x in (first, second))
    pyramid = [finest.movedim(-1, 1)]
    for _ in range(1, levels):
        pyramid.append(_AVERAGES[rank](pyramid[-1], 2))
    return own, cat([x.flatten(2).mT for x in pyramid], 1).contiguous()


def correlate(
    own: Tensor, table: Tensor, size: Shape, coordinates: Tensor, radius: int, levels: int
) -> Tensor:
    """One lookup in `correlation_features`, whose finest level has this `size`.

    All the offsets share one fraction. So whole pixels are multiplied, and the products blended.
    """
    name, (batch, *spatial, channels), rank = _LOOKUP, own.shape, len(size)
    require = _checker(name, {"coordinates": coordinates})
    coordinates, expected = raised(coordinates), (batch, rank, *spatial)
    _check_dtypes(name, {"first": own}, {"coordinates": coordinates})
    require(coordinates.shape == expected, f"coordinates must be {expected}")
    if (radius := read_int(name, "radius", radius)) < 0:
        raise OptionError(f"{name}: needs radius >= 0; got {radius}")
    queries, width = math.prod(spatial), 2 * radius + 2
    shapes = tuple(tuple(n >> level for n in size) for level in range(levels))
    op = TableProducts(shapes, (1,) * len(shapes), "pixels", window=width)
    centres = _at_each_level(coordinates.reshape(batch, rank, queries), len(shapes))
    unread = _repeated(0, centres, (batch, queries, 1, op.weight_count))
    grid, own = centres.detach().permute(0, 3, 1, 2), own.reshape(batch, queries, 1, channels)
    (products,) = dispatch.apply_all(op, (table[:, :, None], own, unread, grid[:, :, None]))
    windows = products[:, :, 0].mT.reshape(batch, levels, *(width,) * rank, queries)
    out = _blend(windows, centres, channels**-0.5, own.dtype)
    return reshape(out, (batch, levels * (width - 1) ** rank, *spatial)).contiguous()


@fused
def _at_each_level(coordinates: Tensor, levels: int) -> Tensor:
    halvings = [[[0.5**level]] for level in range(levels)]
    wide = coordinates.to(widened(coordinates.dtype))
    return wide[:, None] * wide.new_tensor(halvings)


@fused
def _blend(windows: Tensor, centres: Tensor, scale: float, dtype: DType) -> Tensor:
    fractions = where(centres.isinf(), 0.0, centres - centres.detach().floor())
    rank, terms = centres.shape[2], []
    for corner in itertools.product(range(2), repeat=rank):
        sides = zip(corner, fractions.unbind(2), strict=True)
        share = functools.reduce(operator.mul, (x if up else 1 - x for up, x in sides)) * scale
        box = (slice(up, up + windows.shape[2] - 1) for up in corner)
        terms.append(windows[:, :, *box] * share[:, :, *(None,) * rank])
    return sum(terms[1:], terms[0]).to(dtype)


def _repeated(number: int, like: Tensor, shape: Shape) -> Tensor:
    return dispatch.scalar(number, like.dtype, like._array.layout.device).expand(shape)


def sample_planes(
    planes: Sequence[Tensor],
    points: Tensor,
    axes: Sequence[Sequence[int]],
    *,
    combine: str = "product",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Features of points (..., dimensions), from linear samples of planes, lines or volumes.

    `axes` lists for each plane the components of a point that index it, x first: with (0, 2), a
    plane is (C, H, W), component 0 runs along W, and component 2 along H, each from -1 to 1.
    A plane may have a batch axis in front, of size 1 or that of the first axis of `points`.
    `combine` is "product" (K-Planes, TensoRF), "sum" (triplanes) or "cat". The result is (..., C),
    or has the channels of all planes for "cat". The other options are `grid_sample`'s.
    """
    name = "sample_planes"
    combine = read_choice(name, "combine", combine, ("product", "sum", "cat"))
    picks = _read_tuples(name, "axes", axes)
    if not isinstance(planes, Iterable):
        raise DTypeError(f"{name}: planes must be a list of tensors; got {planes!r}")
    named = {f"planes[{number}]": plane for number, plane in enumerate(planes)}
    require = _checker(name, {**named, "points": points})
    if not named or len(picks) != len(named):
        raise OptionError(f"{name}: needs planes, and axes for each; got {len(named)} and {picks}")
    points = raised(points)
    _check_dtypes(name, named, {"points": points})
    require(points.ndim > 0, "points must be (..., dimensions)")
    *outer, dimensions = points.shape
    batched = []
    for (key, plane), pick in zip(named.items(), picks, strict=True):
        require(
            1 <= len(pick) <= 3 and all(0 <= axis < dimensions for axis in pick),
            f"{key} needs 1 to 3 axes below {dimensions}, not {pick}",
        )
        plane = plane[None] if plane.ndim == len(pick) + 1 else plane
        require(
            plane.ndim == len(pick) + 2 and len(plane) in (1, *outer[:1]) and all(plane.shape[2:]),
            f"{key} must be (C, *spatial) or (batch, C, *spatial), with a size for each of {pick}",
        )
        batched.append(plane)
    is_alike = combine == "cat" or len({plane.shape[1] for plane in batched}) == 1
    require(is_alike, f"a {combine} needs equal numbers of channels")
    return _combined(
        points, tuple(picks), combine, padding_mode, align_corners, *batched
    ).contiguous()


@fused
def _combined(
    points: Tensor,
    picks: Sequence[Shape],
    combine: str,
    padding_mode: str,
    align_corners: bool | None,
    *planes: Tensor,
) -> Tensor:
    samples, outer = [], points.shape[:-1]
    for plane, pick in zip(planes, picks, strict=True):
        count = math.prod(outer if len(plane) == 1 else outer[1:])
        grid = _picked(points, pick).reshape(len(plane), *(1,) * (len(pick) - 1), count, len(pick))
        sampled = grid_sample(
            _for_scattered(plane, count), grid, "bilinear", padding_mode, align_corners
        )
        samples.append(sampled.movedim(1, -1).reshape(*outer, plane.shape[1]))
    if combine == "cat":
        return cat(samples, -1)
    combined: Tensor = functools.reduce(operator.add if combine == "sum" else operator.mul, samples)
    return combined


def _for_scattered(plane: Tensor, count: int) -> Tensor:
    """Scattered points share no cache lines, so they repay channels last sooner than a grid's."""
    samples = (*plane.shape[:2], count)
    if is_reread(plane.shape, samples) or not is_reread(plane.shape, (*samples, _SCATTERED)):
        return plane
    return plane.movedim(1, -1).contiguous().movedim(-1, 1)


def _picked(points: Tensor, axes: Shape) -> Tensor:
    """Those components, as a view if they are evenly spaced."""
    evenly = range(axes[0], axes[-1] + 1, max(axes[1] - axes[0], 1) if axes[1:] else 1)
    if axes == tuple(evenly):
        return points[..., evenly.start : evenly.stop : evenly.step]
    return stack([points[..., axis] for axis in axes], -1)


def hash_grid(table: Tensor, points: Tensor, resolutions: Sequence[int]) -> Tensor:
    """Instant-NGP's encoding of points (..., rank) in 0..1, as (..., levels * F).

    `table` is (levels, T, F), where T is a power of two. A level cuts each axis into its
    `resolutions[level]` cells, and interpolates linearly between the corners. Corners have rows of
    their own, with x fastest, if T is enough for that. Otherwise a corner's row is
    (x ^ y * 2654435761 ^ z * 805459861) % T. A point outside moves to the nearest one inside.
    """
    name = "hash_grid"
    require = _checker(name, {"table": table, "points": points})
    points = raised(points)
    _check_dtypes(name, {"table": table}, {"points": points})
    cells = read_ints(name, "resolutions", resolutions)
    if not cells or not all(1 <= count < LONGEST_AXIS for count in cells):
        raise OptionError(f"{name}: resolutions must be from 1 to 2 ** 23 - 1; got {resolutions!r}")
    _check_levels(name, "resolutions", len(cells))
    require(
        table.ndim == 3 and len(table) == len(cells) and table.shape[1].bit_count() == 1,
        f"table must be ({len(cells)}, T, F), where T is a power of two",
    )
    require(points.ndim > 0 and 1 <= points.shape[-1] <= 3, "points must be (..., 1 to 3)")
    *outer, rank = points.shape
    (levels, rows, features), queries = table.shape, math.prod(outer)
    cubes = tuple((count + 1,) * rank for count in cells)
    op = TableSample(cubes, (1,), "unit", "border", align_corners=True, hashed_rows=rows)
    # The levels' gradients are added up before they are rounded to a half type.
    grid = points.to(widened(points.dtype)).reshape(1, queries, 1, 1, rank)
    grid = grid.expand(1, queries, levels, 1, rank)
    out = dispatch.apply(op, table.transpose(0, 1)[None], _repeated(1, grid, grid.shape[:-1]), grid)
    return out.reshape(*outer, levels * features)
