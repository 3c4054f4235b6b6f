"""Pooling beyond the table: random options, ties, values that are not finite, and errors."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pullback as pb
import table
from cases.pooling import CASES
from foreign import compiling_device
from pullback.backends import get_device
from pullback.compiler.lowering import new_builder
from pullback.ir import AvgPool, AvgPoolBackward, MaxPool, MaxPoolBackward, TensorIr

INF, NAN = float("inf"), float("nan")


def compare(name, x, device, *args, last=False, **options):
    """Checks the results and the gradient for the float32 array `x` against PyTorch's."""
    what = f"{name} of {x.shape} with {args} {options}"
    theirs = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    ours = pb.tensor(x, device=device)
    ours = (ours.contiguous(pb.channels_last) if last else ours).requires_grad_()
    expected = table.as_list(getattr(F, name)(theirs, *args, **options))
    actual = table.as_list(getattr(pb, name)(ours, *args, **options))
    seed = np.random.default_rng(0).standard_normal(expected[0].shape).astype(np.float32)
    expected += torch.autograd.grad(expected[0], theirs, torch.tensor(seed).double())
    actual += pb.grad([actual[0]], [ours], [pb.tensor(seed, device=device)])
    for a, b in zip(actual, expected, strict=True):
        table.assert_close(a.numpy(), b.detach().numpy(), 1e-5, what)


def random_window(rng, rank, dilations=(1,)):
    """Spatial sizes, and a kernel, stride, padding and dilation that fit them."""
    kernel, stride = ([rng.randint(1, 5) for _ in range(rank)] for _ in range(2))
    padding = [rng.randint(0, n // 2) for n in kernel]
    dilation = [rng.choice(dilations) for _ in kernel]
    sizes = [
        n * d + rng.choice([0, 1, rng.randint(2, 60 // rank)])
        for n, d in zip(kernel, dilation, strict=True)
    ]
    return sizes, kernel, stride, padding, dilation


def awkward_values(seed, shape):
    """Many ties, and some of each value that is not finite."""
    choices, shares = [-1, 0, 1, 2, -INF, INF, NAN], [0.2, 0.2, 0.2, 0.1, 0.26, 0.02, 0.02]
    return np.random.default_rng(seed).choice(choices, shape, p=shares).astype(np.float32)


def test_average_pooling_matches_pytorch(device):
    rng = random.Random(0)
    for number in range(80 if device == "cpu" else 5):
        sizes, *window, _ = random_window(rng, 2)
        x = np.random.default_rng(number).standard_normal((2, 3, *sizes)).astype(np.float32)
        options = rng.random() < 0.5, rng.random() < 0.5, rng.choice([None, None, 1, -3])
        compare("avg_pool2d", x, device, *window, *options)


def test_deeply_overlapping_averages_match_pytorch(device):
    x = np.random.default_rng(0).standard_normal((1, 3, 32, 48)).astype(np.float32)
    compare("avg_pool2d", x, device, (10, 19), (1, 2), (5, 3), True, False)
    compare("avg_pool2d", x, device, (10, 12), 1, (2, 6), last=True)


@pytest.mark.parametrize("last", [False, True])
def test_long_windows_match_pytorch(last, device):
    rng = np.random.default_rng(0)
    for shape, size in (((2, 3, 2, 9001), (1, 3)), ((1, 9, 700, 5), (2, 5))):
        x = rng.integers(-9, 9, shape).astype(np.float32)
        compare("adaptive_avg_pool2d", x, device, size, last=last)
        x[0, 1, :, 2:4], x[0, 2] = NAN, -INF
        compare("adaptive_max_pool2d", x, device, size, last=last, return_indices=True)


def test_a_long_moving_average_needs_no_weight_for_each_tap():
    p = new_builder(get_device("cpu"))
    p.apply(AvgPool((1000,), (1,), (0,), False, True, None), p.empty((1, 1, 10**6), pb.float32))
    assert max(slot.size for slot in p.slots) < 4 * 10**6


@pytest.mark.parametrize("rank", [1, 2, 3])
def test_max_pooling_matches_pytorch_on_ties_and_nans(rank, device):
    rng = random.Random(rank)
    for number in range(8 if device == "cpu" else 2):
        sizes, *window = random_window(rng, rank, (1, 1, 2, 3))
        x = awkward_values(number, (2, rng.choice([1, 4, 7]), *sizes))
        options = {"ceil_mode": rng.random() < 0.5, "return_indices": True}
        compare(f"max_pool{rank}d", x, device, *window, last=rng.random() < 0.3, **options)


def test_adaptive_pooling_matches_pytorch(device):
    rng = random.Random(0)
    for number in range(40 if device == "cpu" else 4):
        sizes, wanted = ([rng.randint(1, 30) for _ in range(2)] for _ in range(2))
        x = awkward_values(number, (2, 3, *sizes))
        compare("adaptive_max_pool2d", x, device, wanted, return_indices=True)
        compare("adaptive_avg_pool2d", np.nan_to_num(x, posinf=3, neginf=-3), device, wanted)


def test_ceil_mode_divides_by_what_a_window_holds_and_starts_none_in_the_padding(device):
    x = pb.tensor([[1.0, 2, 3, 4, 5, 6]], device=device, requires_grad=True)
    y = pb.avg_pool1d(x, 4, 4, ceil_mode=True)
    y.sum().backward()
    assert (y.tolist(), x.grad.tolist()) == ([[2.5, 5.5]], [[0.25] * 4 + [0.5] * 2])
    assert pb.avg_pool1d(x[:, :3], 2, 2, 1, ceil_mode=True).tolist() == [[0.5, 2.5]]
    assert pb.max_pool1d(x[:, :3], 2, 2, 1, ceil_mode=True).tolist() == [[1, 3]]


@pytest.mark.parametrize("layout", [pb.contiguous_format, pb.channels_last])
def test_a_window_of_minus_infinity_sends_its_gradient_to_its_first_element(layout, device):
    x = pb.full((1, 4, 2, 4), -INF, device=device).contiguous(layout).requires_grad_()
    y = pb.max_pool2d(x, 2)
    y.sum().backward()
    assert y.tolist() == [[[[-INF, -INF]]] * 4]
    assert x.grad.tolist() == [[[[1, 0, 1, 0], [0, 0, 0, 0]]] * 4]
    assert pb.max_pool2d(x, 3, 2, 1, return_indices=True)[1].tolist() == [[[[0, 1]]] * 4]


def test_an_infinity_reaches_only_the_averages_that_hold_it(device):
    x = np.ones((1, 3, 9, 20), np.float32)
    x[0, 1, 4, 7], x[0, 2, 3, 3] = INF, NAN
    compare("avg_pool2d", x, device, 3, 2, 1)


def test_a_program_traced_without_gradients_still_has_them(device):
    x = pb.tensor([[[1.0, 5, 2, 0]]], device=device)
    program = pb.trace(lambda x: pb.max_pool1d(x, 2), x)
    assert program.nodes[-1].indices is None
    program(x.requires_grad_()).sum().backward()
    assert x.grad.tolist() == [[[0, 1, 1, 0]]]


def test_views_are_pooled_as_their_copies_are(device):
    x = pb.tensor(awkward_values(0, (2, 3, 21, 18)), device=device)
    for view in (x.transpose(2, 3), x[..., ::2], x[..., :1].expand(2, 3, 21, 18)):
        pooled = [pb.max_pool2d(y, 3, 2, 1, return_indices=True) for y in (view, view.contiguous())]
        assert table.bits(pooled[:1]) == table.bits(pooled[1:])


@pytest.mark.parametrize(
    "pool",
    [
        pb.avg_pool2d,
        pb.max_pool2d,
        pb.adaptive_avg_pool2d,
        pb.adaptive_max_pool2d,
        pb.pixel_shuffle,
        pb.pixel_unshuffle,
    ],
)
def test_keeps_channels_last_and_takes_an_empty_batch(pool):
    x = pb.ones(2, 8, 4, 6).contiguous(pb.channels_last)
    assert pool(x, 2).is_contiguous(pb.channels_last)
    empty = pb.ones(0, 8, 4, 6, requires_grad=True)
    out = pool(empty, 2)
    out.sum().backward()
    assert (out.shape, empty.grad.shape) == ((0, *pool(x, 2).shape[1:]), empty.shape)


@pytest.mark.parametrize("arch", ["avx512", "neon"])
def test_compiles_for_other_cpus(arch):
    row = next(row for row in CASES if row.name == "max_pool2d-overlapping")
    assert table.run(row, pb.float32, compiling_device(arch), higher=False).values


X = pb.ones(1, 2, 4, 4)
WINDOW = (2, 2), (2, 2), (0, 0), False


def create(op, *types):
    return op.create(*(TensorIr(n, *kind) for n, kind in enumerate(types)), new_id=lambda: 9)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: pb.avg_pool1d(X, 2), r"avg_pool1d: needs shape .* got \(1, 2, 4, 4\)"),
        (lambda: pb.avg_pool2d(X, 5), r"kernel_size \(5, 5\) .* must fit size \(4, 4\)"),
        (lambda: pb.avg_pool2d(X, 0), "kernel_size must be from 1"),
        (lambda: pb.avg_pool2d(X, 2, 2**70), "stride must be from 1"),
        (lambda: pb.avg_pool2d(X, 3, 1, 2), "padding must be from 0 to half"),
        (lambda: pb.avg_pool2d(X, 2, divisor_override=0), "other than 0"),
        (lambda: pb.avg_pool2d(X.int(), 2), "takes floats; got int32"),
        (lambda: pb.max_pool2d(X, (1, 2, 3)), "one integer or 2"),
        (lambda: pb.max_pool2d(X, 2, dilation=0), "dilation must be from 1"),
        (lambda: pb.max_pool2d(X, 2, 1, 1, 5), "hold more than padding"),
        (lambda: pb.max_pool2d(X[..., :0], 2, 1, 1), "spatial sizes must be from 1"),
        (lambda: pb.max_pool2d(X > 0, 2), "got bool"),
        (lambda: pb.max_pool2d([1], 2), "expects a pullback tensor"),
        (lambda: pb.adaptive_max_pool2d(X, -1), "output_size must be positive"),
        (lambda: pb.adaptive_avg_pool2d(X.int(), 1), "takes floats"),
        (lambda: pb.pixel_shuffle(X, 2), "multiple of 2²"),
        (lambda: pb.pixel_unshuffle(X, 3), "multiples of 3"),
        (lambda: pb.pixel_shuffle(X, 0), "must be positive"),
        (
            lambda: create(AvgPoolBackward(*WINDOW, True, None, (6, 6)), (X.shape, pb.float32)),
            r"output_grad must have shape \(1, 2, 3, 3\)",
        ),
        (
            lambda: create(MaxPool(*WINDOW, (1, 1), pb.int32), ((1, 1, 2**16, 2**16), pb.float32)),
            "indices must be int64",
        ),
        (
            lambda: create(
                MaxPoolBackward(*WINDOW, (1, 1), (8, 8)), (X.shape, pb.float32), ((4,), pb.int64)
            ),
            "indices must have shape",
        ),
    ],
)
def test_errors(call, message):
    with pytest.raises(pb.PullbackError, match=message):
        call()


@pytest.mark.parametrize("is_last", [False, True])
def test_large_windows_settle_ties_and_nans_as_small_ones_do(is_last, device):
    rng = np.random.default_rng(0)
    values = rng.choice(
        np.float32([-np.inf, 0, 1, 2, np.nan]), (2, 3, 23, 70), p=[0.3, 0.5, 0.18, 0.016, 0.004]
    )
    values[0, 0] = -np.inf
    for pool in (
        lambda m, x: m.max_pool2d(x, (5, 19), (4, 17), 2, return_indices=True),
        lambda m, x: m.adaptive_max_pool2d(x, (3, 4), return_indices=True),
    ):
        ours = pb.tensor(values, device=device)
        ours = (
            ours.contiguous(memory_format=pb.channels_last) if is_last else ours
        ).requires_grad_()
        theirs = torch.tensor(values, requires_grad=True)
        found, expected = pool(pb, ours), pool(torch.nn.functional, theirs)
        found[0].sum().backward()
        expected[0].sum().backward()
        for a, b in zip((*found, ours.grad), (*expected, theirs.grad), strict=True):
            np.testing.assert_array_equal(a.numpy(), b.detach().numpy())
