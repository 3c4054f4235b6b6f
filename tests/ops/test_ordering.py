"""Sorting, ranks, searching and the draws that use them."""

import numpy as np
import pytest
import torch

import pullback as pb
from pullback.autodiff import dispatch
from pullback.backends import get_device

SPECIAL = [np.nan, -np.nan, np.inf, -np.inf, 0.0, -0.0, 1e-30, -1e38]


def same(ours, theirs):
    np.testing.assert_array_equal(ours.numpy(), theirs.numpy(), strict=True)


def awkward(rng, shape, dtype):
    if np.dtype(dtype).kind == "i":
        info = np.iinfo(dtype)
        return rng.choice(
            np.array([info.min, info.max, *rng.integers(info.min, info.max, 9)]), shape
        ).astype(dtype)
    values = rng.integers(-50, 50, shape) / 4
    return np.where(rng.random(shape) < 0.2, rng.choice(SPECIAL, shape), values).astype(dtype)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
def test_sort_and_topk_are_stable_at_every_size(dtype, device):
    if getattr(pb, dtype) not in get_device(device).dtypes:
        pytest.skip(f"{device} has no {dtype}")
    rng = np.random.default_rng(0)
    sizes = [1, 2, 3, 31, 32, 33, 1023, 1025, 2048, 2049, 8193, 21_000, *rng.integers(1, 700, 8)]
    for size in map(int, sizes):
        values = awkward(rng, (int(rng.integers(1, 20 if size < 3000 else 3)), size), dtype)
        descending, x = bool(rng.integers(2)), pb.tensor(values, device=device)
        expected = torch.tensor(values).sort(dim=1, descending=descending, stable=True)
        for ours, theirs in zip(x.T.sort(0, descending), expected, strict=True):
            same(ours, theirs.T)
        for k in (0, 1, min(size, 11), int(rng.integers(size + 1))):
            same(x.topk(k, largest=descending).indices, expected.indices[:, :k])


def test_median_and_quantile_give_nan_where_a_line_has_one(device):
    values = np.random.default_rng(1).permutation(48).reshape(4, 12).astype(np.float32)
    values[1, 3] = values[1, 7] = np.nan
    ours, theirs = pb.tensor(values, device=device), torch.tensor(values)
    for found, expected in zip(ours.median(1), theirs.median(1), strict=True):
        same(found, expected)
    same(ours.median(), theirs.median())
    same(ours[2:].long().median(), theirs[2:].long().median())
    for how in ("linear", "lower", "higher", "midpoint", "nearest"):
        for q, dim, keepdim in ((0.5, 1, False), (1.0, 0, True), (0.25, None, True)):
            same(*(x.quantile(q, dim, keepdim, interpolation=how) for x in (ours, theirs)))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize("shape", [(300, 9), (19, 297), (5, 700), (3, 1_025), (2, 40_001)])
def test_select_finds_what_a_stable_sort_puts_at_a_rank(shape, dtype, device):
    if getattr(pb, dtype) not in get_device(device).dtypes:
        pytest.skip(f"{device} has no {dtype}")
    rng = np.random.default_rng(6)
    values, ranks = awkward(rng, shape, dtype), rng.integers(0, shape[1], (shape[0], 4))
    values[0], ranks[-1, :3] = rng.permutation(shape[1]), (0, shape[1] - 1, shape[1])
    order = np.pad(values.argsort(kind="stable"), ((0, 0), (0, 1)))
    found = dispatch.apply(pb.ir.Select(), *(pb.tensor(x, device=device) for x in (values, ranks)))
    assert found.tolist() == np.take_along_axis(order, ranks, 1).tolist()


def test_searchsorted(device):
    rng = np.random.default_rng(2)
    for size in (0, 1, 2, 7, 8, 1000):
        bounds, values = rng.integers(0, 30, size), awkward(rng, (5, 9), "float32")
        for side in ("left", "right"):
            a, order, x = (pb.tensor(y, device=device) for y in (bounds, bounds.argsort(), values))
            expected = np.searchsorted(np.sort(bounds), values, side)
            assert pb.searchsorted(a, x, side=side, sorter=order).tolist() == expected.tolist()
    assert pb.searchsorted(pb.arange(5, device=device), 2.5, out_int32=True).item() == 3


def test_nonzero_and_masked_select(device):
    rng = np.random.default_rng(3)
    for shape in ((), (7,), (3, 0), (4, 5, 3), (32, 32), (301, 77)):
        values = np.asarray(rng.integers(-1, 2, shape), np.float32)
        ours, theirs = pb.tensor(values, device=device), torch.tensor(values)
        same(ours.nonzero(), theirs.nonzero())
        same(ours.masked_select(ours > 0), theirs.masked_select(theirs > 0))
        for found, expected in zip(pb.where(ours > 0), torch.where(theirs > 0), strict=True):
            same(found, expected)
    with pytest.raises(pb.PullbackError, match=r"jit: the shape of nonzero\(mask\)"):
        pb.jit(pb.nonzero)(ours)


def test_true_places_stop_at_their_count_or_end_in_minus_ones(device):
    mask = pb.arange(70, device=device) % 3 == 1
    for count in (5, 60):
        expected = [*range(1, 70, 3), *[-1] * 70][:count]
        assert dispatch.apply(pb.ir.TruePlaces(count), mask).tolist() == expected


@pytest.mark.parametrize("size", [3000, 4097, 70_001])
def test_randperm_is_the_same_permutation_on_every_device_and_under_jit(size, device):
    pb.manual_seed(4)
    expected = pb.randperm(size).tolist()
    pb.manual_seed(4)
    assert pb.jit(lambda: pb.randperm(size, device=device))().tolist() == expected
    assert sorted(expected) == list(range(size)) != expected


def test_long_permutations_have_the_statistics_of_uniform_ones():
    """Its network has 65 rows of 64, so positions 1 and 64 apart are the likeliest to be tied."""
    pb.manual_seed(7)
    size, draws = 4097, 2000
    found = np.stack([pb.randperm(size).numpy() for _ in range(draws)])

    def is_uniform(values, bins):
        counts = np.bincount(values.ravel(), minlength=size)[-bins:]
        chi_square = ((counts - counts.mean()) ** 2).sum() / counts.mean()
        return abs(chi_square - bins) < 4 * (2 * bins) ** 0.5

    assert is_uniform((found - np.arange(size)) % size, size)
    for apart in (1, 64):
        assert is_uniform((found[:, apart:] - found[:, :-apart]) % size, size - 1)
    rises = (np.diff(found) > 0).sum(1)
    assert rises.var() == pytest.approx((size + 1) / 12, rel=0.12)


@pytest.mark.parametrize("replacement", [False, True])
def test_multinomial_draws_in_proportion(replacement, device):
    pb.manual_seed(5)
    shares, rows = np.array([0.0, 0.1, 0.6, 0.0, 0.3, 0.0]), 20_000
    weights = pb.tensor(shares * 1e30, dtype=pb.float32, device=device).expand(rows, 6)
    first, second = pb.multinomial(weights, 2, replacement).numpy().T
    later = [
        sum(p * q / (1 - p) for j, p in enumerate(shares) if j != i) for i, q in enumerate(shares)
    ]
    for drawn, expected in ((first, shares), (second, shares if replacement else later)):
        counts = np.bincount(drawn, minlength=6)
        np.testing.assert_allclose(counts / rows, expected, atol=0.015)
        assert not counts[shares == 0].any()
    assert (first == second).any() == replacement


@pytest.mark.parametrize(
    ("name", "mistake"),
    [
        ("multinomial", lambda x: pb.multinomial(x * 0, 1, True)),
        ("multinomial", lambda x: pb.multinomial(x - 1, 1)),
        ("multinomial", lambda x: pb.multinomial(x / x, 1)),
        ("multinomial", lambda x: pb.multinomial(x, 4)),
        ("quantile", lambda x: pb.quantile(x, x)),
        ("quantile", lambda x: pb.quantile(x, 1.5)),
        ("topk", lambda x: pb.topk(x, 4)),
        ("median", lambda x: pb.median(x[:0], 0)),
        ("scatter", lambda x: pb.scatter(x, 0, x.long() + 1, 1.0)),
        ("scatter_reduce", lambda x: pb.scatter_reduce(x, 0, x.long() - 1, x, "amax")),
    ],
)
def test_bad_values_raise(name, mistake, device):
    with pytest.raises(pb.PullbackError, match=f"^{name}: "):
        mistake(pb.arange(3.0, device=device)).numpy()


@pytest.mark.parametrize("dtype", ["float32", "float64", "int64"])
def test_scattered_extremes_with_awkward_values(dtype, device):
    if getattr(pb, dtype) not in get_device(device).dtypes:
        pytest.skip(f"{device} has no {dtype}")
    rng = np.random.default_rng(6)
    given = (
        awkward(rng, (9, 70), dtype),
        rng.integers(0, 9, (20, 70)),
        awkward(rng, (20, 70), dtype),
    )

    def extremes(x, index, source):
        shared = index[:, :1].expand(index.shape)
        return [
            x.scatter_reduce(0, index, source, "amax"),
            x.scatter_reduce(0, shared, source, "amin", include_self=False),
        ]

    ours = extremes(*(pb.tensor(x, device=device) for x in given))
    for found, expected in zip(ours, extremes(*map(torch.tensor, given)), strict=True):
        same(found, expected)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize("size", [9, 513, 16_391])
def test_a_rank_names_the_place_that_sorting_does(size, dtype):
    rng = np.random.default_rng(size)
    values = awkward(rng, (3, size), dtype)
    values[0] = rng.normal(0, 1e3, size)
    ranks = np.concatenate([rng.integers(0, size, (3, 2)), [[0, size - 1]] * 3], 1)
    x = pb.tensor(values)
    found = dispatch.apply(pb.ir.Select(), x, pb.tensor(ranks))
    same(found, x.argsort().gather(1, pb.tensor(ranks)))
    assert not dispatch.apply(pb.ir.Select(), x, pb.tensor([[-1, size]] * 3)).any()


@pytest.mark.parametrize("dtype", ["float32", "int64"])
def test_argmax_and_argmin_take_the_first_of_equals_or_of_nans(dtype, device):
    rng = np.random.default_rng(7)
    for shape in ((5, 3), (40, 130), (2, 40_000), (9000, 3)):
        values = awkward(rng, shape, dtype)
        values[::2] = np.nan_to_num(values[::2])
        ours, theirs = pb.tensor(values, device=device), torch.tensor(values)
        for dim in (0, 1, None):
            same(ours.argmax(dim), theirs.argmax(dim))
            same(ours.argmin(dim), theirs.argmin(dim))
