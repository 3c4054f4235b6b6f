"""Gathers and scatters beyond the table: random shapes, bad indices, accuracy and errors."""

import functools
import math
import random

import numpy as np
import pytest
import torch

import pullback as pb
import table
from cases.gathering import CASES
from emulator import emulator
from foreign import compiling_device
from pullback.autodiff.dispatch import apply
from pullback.backends import get_device
from pullback.kernels.gathering import scatter, scatter_sorted

INF, NAN = float("inf"), float("nan")


def shuffled_in_memory(rng, values, device):
    order = rng.sample(range(values.ndim), values.ndim)
    return pb.tensor(values.transpose(order), device=device).permute(np.argsort(order).tolist())


def test_matches_pytorch_for_random_shapes_and_strides(device):
    rng, draw = random.Random(0), np.random.default_rng(0)
    for _ in range(25 if device == "cpu" else 3):
        shape = [rng.choice([1, 2, 5, 11]) for _ in range(rng.randint(1, 3))]
        dim, count = rng.randrange(len(shape)), rng.choice([1, 3, 20])
        picked = [count if axis == dim else n for axis, n in enumerate(shape)]
        x, source = (draw.standard_normal(s).astype(np.float32) for s in (shape, picked))
        part = [count if axis == dim else rng.randint(1, n) for axis, n in enumerate(shape)]
        full, row = (draw.integers(0, shape[dim], s) for s in (part, [count]))
        for name, *arrays in [
            ("gather", x, full),
            ("index_select", x, row),
            ("scatter_add", x, full, source),
            ("index_add", x, row, source),
        ]:
            ours, *others = (shuffled_in_memory(rng, a, device) for a in arrays)
            actual = getattr(ours, name)(dim, *others).numpy()
            theirs, *others = map(torch.tensor, arrays)
            expected = getattr(theirs, name)(dim, *others).numpy()
            table.assert_close(actual, expected, 1e-5, f"{name} {shape} {dim} {part}")


@pytest.mark.parametrize("pattern", ["distinct", "random", "equal", "sorted"])
@pytest.mark.parametrize(("size", "width"), [(300_000, 1), (9000, 33)])
def test_long_sums_are_accurate_and_repeat(pattern, size, width, device, threads):
    size //= 1 if device == "cpu" else 6
    rng = np.random.default_rng(0)
    index = {
        "distinct": rng.permutation(size),
        "random": rng.integers(0, size // 50, size) * 50,
        "equal": np.full(size, 7),
        "sorted": np.arange(size) // 37,
    }[pattern]
    scales = 10.0 ** (index % 61 - 30)  # Each sum must be accurate beside far larger ones.
    source = (rng.uniform(-1, 3, (size, width)) * scales[:, None]).astype(np.float32)
    expected, magnitude = np.zeros((2, size, width))
    np.add.at(expected, index, source.astype(np.float64))
    np.add.at(magnitude, index, np.abs(source, dtype=np.float64))
    inputs = [pb.tensor(a, device=device) for a in (np.zeros_like(source), index, source)]
    runs = []
    for count in (1, 5):
        threads(count)
        runs.append(pb.index_add(inputs[0], 0, *inputs[1:]).numpy())
    assert runs[0].tobytes() == runs[1].tobytes()
    assert (np.abs(runs[0] - expected) <= 2**-22 * magnitude).all()
    if device == "cpu":
        np.testing.assert_array_equal(runs[0], expected.astype(np.float32))


@pytest.mark.parametrize("dtype", ["float32", "float64", "int32", "int64"])
@pytest.mark.parametrize(
    ("shape", "count"),
    [((37, 50, 1), 70), ((2, 300, 77), 90), ((3, 4500, 5), 9000), ((1, 90_001, 1), 140_000)],
)
def test_each_term_with_an_index_of_its_own(shape, count, dtype, device):
    """A GPU sums the first two in shared memory as they are, and first sorts the others."""
    if getattr(pb, dtype) not in get_device(device).dtypes:
        pytest.skip(f"{device} has no {dtype}")
    rng, picked = np.random.default_rng(0), (shape[0], count, shape[2])
    x, source = (rng.integers(-1000, 1000, size).astype(dtype) for size in (shape, picked))
    index = rng.integers(0, shape[1], picked) * (rng.random(picked) < 0.9)
    if x.dtype.kind == "f":
        source[0, :3, 0] = INF, NAN, -INF
    expected = torch.tensor(x).scatter_add(1, torch.tensor(index), torch.tensor(source))
    x, good, source = (pb.tensor(a, device=device) for a in (x, index, source))
    np.testing.assert_array_equal(x.scatter_add(1, good, source).numpy(), expected.numpy())
    index[-1, -1, -1] = shape[1]
    with pytest.raises(pb.PullbackError, match="scatter_add"):
        x.scatter_add(1, pb.tensor(index, device=device), source).numpy()


@pytest.mark.parametrize("place", ["emulated", "cuda"])
@pytest.mark.parametrize(("dtype", "lines", "width"), [("float32", 1, 70), ("float16", 2, 300)])
def test_a_gpu_sorts_whole_rows_however_crowded(place, dtype, lines, width, monkeypatch):
    if place == "cuda" and "cuda" not in pb.devices():
        pytest.skip("there is no NVIDIA GPU")
    device, rows, count = (place, 3000, 70_000) if place == "cuda" else (emulator(9), 11, 150)
    for limit in ("_LEAST_ROWS", "_LEAST_TERMS"):
        monkeypatch.setattr(scatter_sorted, limit, 0)
    monkeypatch.setattr(scatter, "scatter_in_fixed_point", None)
    rng = np.random.default_rng(0)
    x, source = (rng.integers(-3, 4, (lines, n, width)).astype(dtype) for n in (rows, count))
    index = np.where(rng.random(count) < 0.6, 5, rng.integers(0, rows - 1, count))
    index[:4], source[0, 4:7, 0], x[0, -1] = (-1, rows, 2**32, 5), (INF, NAN, -INF), -0.0
    expected = x.astype(np.float64)
    with np.errstate(invalid="ignore"):
        np.add.at(expected, (slice(None), index[3:]), source[:, 3:])
    given = [pb.tensor(a, device=device) for a in (x, index, source)]
    found = apply(pb.ir.ScatterAdd(1), *given).numpy()
    np.testing.assert_array_equal(found, expected.astype(dtype))
    assert np.signbit(found[0, -1]).all()
    with pytest.raises(pb.PullbackError, match="index_add"):
        pb.index_add(given[0], 1, *given[1:]).numpy()


def test_values_that_are_not_finite_reach_only_their_own_elements(device):
    pairs = [(0, INF), (0, 1), (1, -INF), (2, INF), (3, NAN), (4, 2), (2, -INF), (4, 1e-3), (3, 1)]
    pairs += [(5, 3e38), (5, 3e38), (5, -3e38), (0, INF)]
    index, source = (pb.tensor(values, device=device) for values in zip(*pairs, strict=True))
    out = pb.tensor([0, 0, 0, 0, 1, 0, -0.0], device=device).scatter_add(0, index, source).numpy()
    np.testing.assert_allclose(out, [INF, -INF, NAN, NAN, 3.001, 3e38, 0], rtol=1e-6)
    assert np.signbit(out[-1])


def test_float64_sums_are_accurate_at_every_scale(device):
    if pb.float64 not in get_device(device).dtypes:
        pytest.skip(f"{device} has no float64")
    rng = np.random.default_rng(0)
    index = np.concatenate([rng.integers(0, 13, 400), np.arange(601) // 50, [13, 14, 14]])
    source = rng.standard_normal(len(index)) * 10.0 ** (index % 13 * 50 - 300)
    expected = [math.fsum(source[index == at]) for at in range(13)]
    source[-3:] = -INF, INF, -INF
    x, *others = (pb.tensor(a, device=device) for a in (np.zeros(15), index, source))
    out = x.scatter_add(0, *others)
    np.testing.assert_allclose(out.numpy(), [*expected, -INF, NAN], rtol=1e-13)


def test_integers_add_exactly(device):
    source = np.array([2**62, 2**32 - 1, 1, -(2**40), -1, 2**53 + 1, 2**32 - 1])
    index, expected = np.array([0, 0, 0, 1, 1, 1, 0]), np.array([1, -1])
    out = pb.tensor(expected, device=device).scatter_add(
        0, pb.tensor(index, device=device), pb.tensor(source, device=device)
    )
    np.add.at(expected, index, source)
    assert out.tolist() == expected.tolist()


BAD = {pb.int32: [-1, 3, 2**31 - 1, -(2**31)], pb.int64: [-1, 3, 2**32, 2**63 - 1, -(2**63)]}


@pytest.mark.parametrize("dtype", BAD, ids=str)
@pytest.mark.parametrize("is_row", [False, True])
def test_with_no_caller_a_bad_index_reads_nan_and_adds_nothing(dtype, is_row, device):
    """Stored graphs rely on it: their cross entropy gathers at `ignore_index`."""
    read, add = (functools.partial(apply, kind(0)) for kind in (pb.ir.Gather, pb.ir.ScatterAdd))
    index, bad = pb.tensor([2, *BAD[dtype]], dtype=dtype, device=device), len(BAD[dtype])
    index = index if is_row else index[:, None].repeat(1, 8)
    x = pb.ones(3, 8, device=device, requires_grad=True)
    source = pb.ones(1 + bad, 8, device=device, requires_grad=True)

    def check(actual, column):
        np.testing.assert_array_equal(actual.numpy(), np.transpose([column] * 8))

    out, tangent = pb.jvp(lambda x: read(x, index), (x,), (x,))
    check(out, [1] + [NAN] * bad)
    check(tangent, [1] + [0] * bad)
    check(pb.grad([out], [x], [source])[0], [0, 0, 1])
    check(read(x.int(), index), [1] + [0] * bad)
    check(add(x, index, source), [1, 1, 2])
    check(pb.grad([add(x, index, source)], [source], [x])[0], [1] + [0] * bad)


def test_bad_indices_are_dropped_from_a_sorted_scatter():
    rng = np.random.default_rng(0)
    index = rng.choice([*BAD[pb.int64][2:], -1, 50_000, 0, 20_000, 49_999], 40_000)
    out = apply(pb.ir.ScatterAdd(0), pb.zeros(50_000), pb.tensor(index), pb.ones(40_000))
    good = index[(index >= 0) & (index < 50_000)]
    np.testing.assert_array_equal(out.numpy(), np.bincount(good))


def test_empty_tensors_and_scalars(device):
    x, nothing = pb.ones(3, 2, device=device), pb.zeros(0, dtype=pb.int64, device=device)
    zero = pb.tensor(0, device=device)
    assert x.index_select(0, nothing).shape == (0, 2)
    assert x.index_add(0, nothing, x[:0]).tolist() == x.tolist()
    one = x[0, 0]
    assert one.gather(0, zero).tolist() == one.index_select(0, zero).tolist() == 1
    assert one.scatter_add(0, zero, one).tolist() == one.index_add(0, zero, one).tolist() == 2


@pytest.mark.parametrize(
    "pick",
    [
        lambda x, at: x[at([2, -1, 0])],
        lambda x, at: x[:, at([[0, -4], [3, 3]])],
        lambda x, at: x[None, ..., at([1])],
        lambda x, at: x[1, ::2, at([4, 0, 1])],
        lambda x, at: x[at(1), 1:, at(-2)],
        lambda x, at: x[at(1), at([0, 1])],
    ],
)
def test_indexing_by_positions_is_pytorch_s(pick):
    values = np.arange(60).reshape(3, 4, 5)
    expected = pick(torch.tensor(values), torch.tensor).tolist()
    for at in (pb.tensor, np.array, lambda positions: positions):
        assert pick(pb.tensor(values), at).tolist() == expected


def test_indexing_by_a_tensor_counts_from_either_end(device):
    x = pb.tensor([1.0, 2.0], device=device)
    assert x[pb.tensor([-2, -1, 0, 1])].tolist() == [1, 2, 1, 2]
    assert x[[]].shape == (0,)


@pytest.mark.parametrize("arch", ["avx512", "neon"])
def test_compiles_for_other_cpus(arch):
    row = next(row for row in CASES if row.name == "index_add-many-tiles")
    assert table.run(row, pb.float32, compiling_device(arch), higher=False).values


X, ROW, FULL = pb.ones(2, 3), pb.tensor([0, 1]), pb.tensor([[0, 1]])


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: X.gather(0, ROW), r"as many axes as shape \(2, 3\); got \(2,\)"),
        (lambda: X.gather(2, FULL), "dim 2 is out of range"),
        (lambda: X.gather(0, X), "int32 or int64; got float32"),
        (lambda: X.gather(0, FULL.repeat(1, 2)), "no larger except on axis 0"),
        (lambda: X.gather(0, [[0]]), "expects a pullback tensor"),
        (lambda: X.index_select(0, FULL), "at most one axis"),
        (lambda: X.scatter_add(0, FULL, X[:, :1]), "no smaller"),
        (lambda: X.scatter_add(0, FULL, X.double()), "must be float32"),
        (lambda: X.index_add(1, ROW, X), r"source of shape \(2, 2\); got \(2, 3\)"),
        (lambda: X.int().index_add(0, ROW, X.int(), alpha=0.5), "alpha"),
        (lambda: X[ROW, [0, 1, 2]], "must broadcast"),
        (lambda: X[[True, False, True]], "a mask of shape"),
        (lambda: X[ROW.byte()], "a mask of bool"),
        (lambda: X[[0.5]], "got float64"),
        (lambda: X[[[0], [0, 1]], ...], "unequal lengths"),
        (lambda: X[:, [0, -4]], "index -4 is out of range for axis 1 of size 3"),
    ],
)
def test_errors(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call()


def test_fold_adds_up_any_windows(device):
    rng = np.random.default_rng(0)
    for _ in range(8):
        kernel, dilation, stride = (rng.integers(1, n, 2).tolist() for n in (6, 3, 5))
        padding = rng.integers(0, 3, 2).tolist()
        size = [
            (n - 1) * step + int(rng.integers(1, 9))
            for n, step in zip(kernel, dilation, strict=True)
        ]
        columns = torch.nn.functional.unfold(
            torch.rand(2, 2, *size), kernel, dilation, padding, stride
        )
        options = size, kernel, dilation, padding, stride
        found = pb.fold(pb.tensor(columns.numpy(), device=device), *options)
        np.testing.assert_allclose(found.numpy(), torch.nn.functional.fold(columns, *options), 1e-5)


@pytest.mark.parametrize("width", [1, 7])
def test_many_short_lines_with_one_index(width, device):
    torch.manual_seed(0)
    x, source = torch.randn(17_000, width), torch.randn(17_000, 9)
    index = torch.tensor([6, 0, 0, 3, 6, 1, 2, 6, 5]) % width
    found = pb.index_add(
        pb.tensor(x.numpy(), device=device),
        1,
        *(pb.tensor(y.numpy(), device=device) for y in (index, source)),
    )
    np.testing.assert_allclose(found.numpy(), x.index_add(1, index, source).numpy(), atol=1e-5)
