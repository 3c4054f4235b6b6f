"""Losses beyond the table: shapes that no one means, and values at the edges."""

import math

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pullback as pb
from pullback.errors import OptionError, ShapeError

INF, NAN = math.inf, math.nan
DISTANCES = ["mse_loss", "l1_loss", "huber_loss", "smooth_l1_loss"]
WRAPS = pytest.mark.parametrize("wrap", [lambda fn: fn, pb.jit], ids=["eager", "jit"])


def loss_and_gradient(loss, x, device, wrap=lambda fn: fn):
    def both(x):
        out = loss(x, lambda values: pb.tensor(values, device=device))
        return out, pb.grad(out.sum(), x)[0]

    return [y.numpy() for y in wrap(both)(pb.tensor(x, device=device, requires_grad=True))]


def in_pytorch(loss, x):
    x = torch.tensor(x, dtype=torch.float64, requires_grad=True)
    out = loss(x, lambda values: torch.tensor(np.array(values)))
    return out.detach().numpy(), torch.autograd.grad(out.sum(), x)[0].numpy()


def assert_same(actual, expected):
    for ours, theirs in zip(actual, expected, strict=True):
        np.testing.assert_allclose(ours, theirs, rtol=1e-5, atol=1e-7, equal_nan=False)


@pytest.mark.parametrize("name", DISTANCES)
def test_a_target_may_expand_but_not_cross_the_input(name):
    loss = getattr(pb, name)
    for a, b in [((4, 1), (4,)), ((4,), (4, 1)), ((2, 1, 3, 3), (2, 3, 3)), ((3,), (4,))]:
        with pytest.raises(ShapeError, match=f"^{name}: the input and the target"):
            loss(pb.ones(a), pb.ones(b))
    for a, b in [((4, 3), ()), ((4, 3), (3,)), ((4, 3), (4, 1)), ((), (4,)), ((1, 4), (4,))]:
        losses = loss(pb.ones(a), pb.zeros(b), reduction="none")
        assert losses.shape == np.broadcast_shapes(a, b)


def test_a_weight_may_not_enlarge_the_loss():
    x, wide = pb.full((4, 1), 0.5), pb.ones(4)
    for call in [
        lambda: pb.binary_cross_entropy(x, x, wide),
        lambda: pb.binary_cross_entropy_with_logits(x, x, wide),
        lambda: pb.binary_cross_entropy_with_logits(x, x, pos_weight=wide),
    ]:
        with pytest.raises(ShapeError, match="must expand to the input's shape"):
            call()


def test_probabilities_cannot_be_ignored():
    with pytest.raises(OptionError, match="ignore_index"):
        pb.cross_entropy(pb.ones(2, 3), pb.ones(2, 3), ignore_index=1)


# Each has a loss, an input with extreme entries, and a tame one that must give the same results.
MASKED = {
    "probability of 0": (
        lambda m, x, t: m.cross_entropy(x, t([[0.25, 0.75, 0]])),
        [[1, 1, -INF]],
        [[1, 1, -1e3]],
    ),
    "class weight of 0": (
        lambda m, x, t: m.cross_entropy(x, t([0, 2]), t([1.0, 2, 0]), label_smoothing=0.1),
        [[1, 2, -INF]] * 2,
        [[1, 2, -1e3]] * 2,
    ),
    "class weight of 0 for probabilities": (
        lambda m, x, t: m.cross_entropy(x, t([[0.2, 0.3, 0.5]]), t([1.0, 2, 0])),
        [[1, 2, -INF]],
        [[1, 2, -1e3]],
    ),
    "ignored rows": (
        lambda m, x, t: m.cross_entropy(x, t([1, -100, -100, -100]), label_smoothing=0.1),
        [[1, 2], [-INF, -INF], [INF, 0], [NAN, 0]],
        [[1, 2], [0, 0], [0, 0], [0, 0]],
    ),
    "ignored logarithms": (
        lambda m, x, t: m.nll_loss(x, t([1, 0]), t([3.0, 2]), ignore_index=0),
        [[-INF, -1], [-INF, NAN]],
        [[0, -1], [0, 0]],
    ),
    "certain logits": (
        lambda m, x, t: m.binary_cross_entropy_with_logits(x, t([1.0, 0, 0.3])),
        [INF, -INF, 1],
        [1e3, -1e3, 1],
    ),
    "logits with no weight": (
        lambda m, x, t: m.binary_cross_entropy_with_logits(x, t([0.0, 1, 0.3]), t([0.0, 0, 2])),
        [INF, -INF, 1],
        [0, 0, 1],
    ),
    **{
        f"{name} with no weight": (
            lambda m, x, t, name=name: getattr(m, name)(
                x, t([0.5] * 5), weight=t([0.0, 0, 0, 2, 1])
            ),
            [INF, NAN, -1e30, 3, 0.25],
            [0, 0, 0, 3, 0.25],
        )
        for name in DISTANCES[:3]
    },
}


@WRAPS
@pytest.mark.parametrize("name", MASKED)
def test_what_does_not_count_adds_nothing_even_if_infinite(name, wrap, device):
    loss, *inputs = MASKED[name]
    extreme, tame = (np.array(x, np.float32) for x in inputs)
    expected = in_pytorch(lambda x, t: loss(F, x, t), tame)
    assert_same(loss_and_gradient(lambda x, t: loss(pb, x, t), extreme, device, wrap), expected)


def test_a_missing_target_with_no_weight_adds_nothing(device):
    def loss(m, missing):
        return lambda x, t: m.binary_cross_entropy_with_logits(x, t([missing, 1]), t([0.0, 2]))

    x = np.float32([1, 2])
    assert_same(loss_and_gradient(loss(pb, NAN), x, device), in_pytorch(loss(F, 0.0), x))


def test_a_weight_of_0_still_gets_its_gradient():
    weight = pb.zeros(2, requires_grad=True)
    loss = pb.mse_loss(pb.tensor([3.0, -2]), pb.zeros(2), reduction="sum", weight=weight)
    assert pb.grad(loss, weight)[0].tolist() == [9, 4]


@pytest.mark.parametrize(("size", "beta"), [(1e-20, 1e-30), (1e25, 1e30), (1e30, 1e20)])
def test_smooth_l1_keeps_its_range(size, beta, device):
    def loss(m):
        return lambda x, t: m.smooth_l1_loss(x, t([0.0]), beta=beta) / size

    x = np.float32([size])
    ours, theirs = loss_and_gradient(loss(pb), x, device), in_pytorch(loss(F), x)
    np.testing.assert_allclose(ours[0], theirs[0], rtol=1e-5)


def test_half_types_compute_in_float32(device):
    def half(values):
        return pb.tensor(values, dtype=pb.float16, device=device)

    labels = pb.zeros(100, dtype=pb.int64, device=device)
    loss = pb.cross_entropy(half([[0, 0]] * 100), labels, half([1000, 1]))
    assert loss.item() == np.float16(math.log(2))
    assert pb.l1_loss(half(40_000), half([-40_000, 40_000])).item() == 40_000
    assert pb.huber_loss(half([40_000, 0]), half([-40_000, 0])).item() == 40_000
