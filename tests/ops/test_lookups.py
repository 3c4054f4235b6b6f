"""Deformable attention, the correlation lookup, planes and hash grids, beyond the table's rows."""

import pytest

import pullback as pb
import table
from cases.lookups import attending, correlating, hashing, on_planes

ROWS = [
    attending("signals", [(9,), (4,)], 1, 5, 1, 3, (0, 2)),
    correlating("volumes", (1, 3, 2, 3, 2), (4, 5, 6), radius=1, levels=3),
    on_planes("sum", [(2, 3, 4, 5)] * 2, (2, 9, 3), [(0, 1), (2, 0)], combine="sum"),
    on_planes("cat", [(2, 4, 5), (3, 2, 3, 4)], (9, 4), [(3, 1), (2, 0, 1)], combine="cat"),
    hashing("image", 32, 3, (2, 7, 2), [1, 4, 23]),
]


@pytest.mark.parametrize("row", ROWS, ids=lambda row: row.name)
def test_matches_the_definition(row):
    table.check(row, pb.float64, "cpu", higher=False)


def _attend(value=(1, 10, 2, 4), shapes=((2, 3), (2, 2)), at=(1, 5, 2, 2, 3, 2), w=None, **options):
    tensors = pb.zeros(value), shapes, pb.zeros(at), pb.zeros(w or at[:-1])
    return pb.multi_scale_deformable_attention(*tensors, **options)


def _correlate(first=(1, 2, 3, 4), second=(1, 2, 8, 8), at=(1, 2, 3, 4), **options):
    return pb.correlation_lookup(*map(pb.zeros, (first, second, at)), **options)


def _planes(planes=((2, 3, 3), (2, 3)), at=(5, 3), axes=((0, 1), (2,)), **options):
    return pb.sample_planes([*map(pb.zeros, planes)], pb.zeros(at), axes, **options)


def _hash(rows=(2, 8, 2), at=(5, 3), resolutions=(2, 4), dtype=None):
    return pb.hash_grid(pb.zeros(rows), pb.zeros(at, dtype=dtype), resolutions)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: _attend(value=(1, 11, 2, 4)), r"value must be \(N, 10, heads, D\)"),
        (lambda: _attend(shapes=[(2, 3), (4,)]), "shapes must each be"),
        (lambda: _attend(shapes=[6, 4]), "shapes must be a list of tuples"),
        (lambda: _attend(at=(1, 5, 2, 3, 3, 2)), r"locations must be \(1, Q, 2, 2, points, 2\)"),
        (lambda: _attend(at=(1, 5, 2, 2)), "locations must be"),
        (lambda: _attend(w=(1, 5, 2, 6)), r"weights must be \(1, 5, 2, 2, 3\)"),
        (lambda: _attend(points=[1, 2]), r"locations must be \(1, Q, 2, 3, 2\)"),
        (lambda: _attend(points=[3]), "points must be a count for each level"),
        (lambda: _correlate(second=(1, 3, 8, 8)), r"second must be \(1, 2, \*spatial\)"),
        (lambda: _correlate(second=(1, 2, 7, 8)), "4 levels need"),
        (lambda: _correlate(at=(1, 3, 4, 2)), r"coordinates must be \(1, 2, 3, 4\)"),
        (lambda: _correlate(radius=-1), "radius >= 0"),
        (lambda: _planes(axes=[(0, 1)]), "axes for each"),
        (lambda: _planes(axes=[(0, 3), (2,)]), r"planes\[0\] needs 1 to 3 axes below 3"),
        (lambda: _planes(planes=[(2, 3, 3), (4, 2, 3)]), r"planes\[1\] must be"),
        (lambda: _planes(planes=[(2, 3, 3), (1, 3)]), "equal numbers of channels"),
        (lambda: _planes(combine="mean"), "combine must be one of"),
        (lambda: _hash(rows=(2, 12, 2)), "power of two"),
        (lambda: _hash(at=(5, 4)), "points must be"),
        (lambda: _hash(resolutions=[0, 4]), "resolutions must be from 1"),
        (lambda: _hash(dtype=pb.float64), "table .*float32, points .*float64"),
    ],
)
def test_bad_arguments_are_named_with_their_rule(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call()
