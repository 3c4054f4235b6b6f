"""Sorting a CPU's points into the buckets of the tiles.

Rows of points are cut into pieces that fall in one bucket. A smooth grid gives long pieces and a
random one single points; either way a tile's task reads only its own, and in a fixed order.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Generic, NamedTuple

from pullback import lang
from pullback.dtypes import int32
from pullback.kernels.common.counting_sort import SegmentSort, plan_ends
from pullback.kernels.common.mapping import Position
from pullback.kernels.sampling.points import (
    KernelPoints,
    N,
    PlannedPoints,
    T,
    load_footprint,
)
from pullback.kernels.sampling.tiles import (
    Tiles,
    Tiling,
    axis_buckets,
    flat_bucket,
)
from pullback.lang import Buffer, Builder, Value
from pullback.planning.arguments import Scalar, TensorRef
from pullback.planning.builder import PlanBuilder
from pullback.planning.operand import Operand
from pullback.rounding import ceil_div

# A piece is stored as its first point within the segment, and then its length less one.
_LENGTH_BITS = 7
LONGEST_SEGMENT = 1 << (31 - _LENGTH_BITS)


class Lists(NamedTuple, Generic[T, N]):
    """Each segment of a sample's points has its pieces sorted by bucket, and else in order."""

    pieces: T
    ends: T
    segment: N


def sort_points(
    p: PlanBuilder, points: PlannedPoints, tiling: Tiling, segment: int, lanes: int
) -> Lists[Operand, Scalar]:
    _, samples, *axes = points.grid.tensor.shape
    count = math.prod(axes)
    ends = plan_ends(p, samples, ceil_div(count, segment), tiling.buckets)
    lists = Lists(p.empty((samples, count), int32), ends, Scalar(segment))
    arguments = (points._replace(directions=None), tiling.argument, lists, lanes)
    p.launch(_sort_pieces, samples * ends.shape[1], *arguments, name="sort_points")
    return lists


def whole_vectors(
    k: Builder, points: KernelPoints, row: Sequence[Value], start: Value, end: Value, lanes: int
) -> Iterator[tuple[Position, Value, Value]]:
    """Whole vectors that cover part of a row, each with the range of its lanes that is new."""
    for column in k.range(start, end, lanes):
        first = lang.minimum(column, points.grid.tensor.shape[-1] - lanes)
        yield Position((*row, first), lanes, None), column - first, lang.minimum(end - first, lanes)


def _sort_pieces(
    k: Builder,
    points: KernelPoints,
    tiles: Tiles[Value],
    lists: Lists[TensorRef, Value],
    lanes: int,
) -> None:
    """A task counting-sorts one segment.

    The pieces wait at the far end of the segment's own list. If they are too many for that, as on a
    random grid, they are found a second time.
    """
    sample, segment = lang.unravel(k.group, lists.ends.shape[:2])
    pieces, first = lists.pieces.buffer, segment * lists.segment
    length = lang.minimum(lists.segment, lists.pieces.shape[1] - first)
    front, room, found = lists.pieces.offset((sample, first)), length // 3, k.variable(0, k.index)
    sort = SegmentSort(k, lists.ends, (sample, segment))
    for places in sort.passes():
        k.break_if(places & (found.value <= room))
        for bucket, start, count in _pieces(k, points, tiles, sample, first, lists, lanes):
            piece = (((start - first) << _LENGTH_BITS) + count - 1).to(int32)
            pieces.store(front + sort.take(bucket), piece, places)
            with k.when(found.value < room):
                pieces.store(front + room + 2 * found.value, lang.pack([bucket.to(int32), piece]))
            found.value += 1
    for number in k.range(lang.where(found.value <= room, found.value, 0)):
        bucket, piece = (pieces[front + room + 2 * number + i] for i in (0, 1))
        pieces[front + sort.take(bucket)] = piece


def _pieces(
    k: Builder,
    points: KernelPoints,
    tiles: Tiles[Value],
    sample: Value,
    first: Value,
    lists: Lists[TensorRef, Value],
    lanes: int,
) -> Iterator[tuple[Value, Value, Value]]:
    """The bucket, first point and length of each piece of a segment that touches the image."""
    *outer, width = points.grid.tensor.shape[2:]
    end, longest = lang.minimum(first + lists.segment, lists.pieces.shape[1]), 1 << _LENGTH_BITS
    keys = k.local(points.rule.index, longest + 2 * lanes)
    for row in k.range(first // width, lang.ceil_div(end, width)):
        coordinates = (sample, *lang.unravel(row, outer))
        row_end = lang.minimum(end - row * width, width)
        for start in k.range(lang.maximum(first - row * width, 0), row_end, longest):
            stop = lang.minimum(start + longest, row_end)
            for at, _, _ in whole_vectors(k, points, coordinates, start, stop, lanes):
                touches, buckets = axis_buckets(load_footprint(k, points, at), tiles)
                key = lang.where(touches, flat_bucket(buckets, tiles), -1)
                keys.store(at.coordinates[-1] - start + lanes, key)
            keys.store(lanes + stop - start, lang.constant(-2, keys.dtype, lanes))  # Ends any run.
            for key, begin, length in _equal_runs(k, keys, lanes, lanes + stop - start, lanes):
                with k.when(key >= 0):
                    yield key, row * width + start + begin - lanes, length


def _equal_runs(
    k: Builder, keys: Buffer, first: int, end: Value, lanes: int
) -> Iterator[tuple[Value, Value, Value]]:
    at = k.variable(first, k.index)
    with k.loop():
        begin = at.value
        k.break_if(begin >= end)
        key, at.value = keys[begin], begin + 1
        with k.when(keys[begin + 1] == key), k.loop():
            differs = lang.where(keys.load(at.value, lanes) == key, lanes, lang.iota(lanes))
            same = lang.fold_lanes(differs, lang.minimum).to(k.index)
            at.value += same
            k.break_if(same < lanes)
        yield key, begin, at.value - begin


def read_piece(
    lists: Lists[TensorRef, Value],
    axes: Sequence[Value],
    sample: Value,
    segment: Value,
    place: Value,
) -> tuple[Sequence[Value], Value]:
    """The coordinates of a piece's first point, and its length."""
    first = segment * lists.segment
    piece = lists.pieces.load((sample, first + place)).to(first.dtype)
    point = lang.unravel(first + (piece >> _LENGTH_BITS), axes)
    return (sample, *point), (piece & ((1 << _LENGTH_BITS) - 1)) + 1
