"""Eager functions that run as programs: what they launch, and that nothing else can tell."""

import numpy as np
import pytest

import pullback as pb
from pullback.autodiff import programs
from pullback.autodiff.fusing import fused


def launches(function):
    with pb.profile(quiet=True) as profile:
        function()
    return len(profile.kernels)


@pytest.mark.parametrize(
    ("function", "forward", "backward"),
    [
        (pb.log2, 1, 1),
        (pb.glu, 1, 1),
        (lambda x: pb.local_correlation(x[None, None], x.detach()[None, None], 3), 3, 4),
        (lambda x: pb.dropout(x, 0.3), 3, 1),  # One makes the key.
        (lambda x: pb.huber_loss(x, x.detach()), 1, 2),
        (lambda x: pb.binary_cross_entropy_with_logits(x, x.detach(), reduction="none"), 1, 1),
    ],
)
def test_a_composite_takes_few_launches(function, forward, backward, device):
    x = pb.rand(6, 8, device=device, requires_grad=True)
    y = function(x)
    assert launches(lambda: function(x)) <= forward
    assert launches(lambda: pb.grad(y, x, y)) <= backward


def test_a_second_call_compiles_nothing(monkeypatch):
    x = pb.rand(5, 7, requires_grad=True)
    first = pb.grad(pb.dropout(pb.log10(x), 0.0).sum() + pb.dropout(x, 0.2).sum() * 0, x)[0]
    monkeypatch.setattr(programs, "composite_program", None)
    second = pb.grad(pb.log10(x).sum() + pb.dropout(x, 0.7).sum() * 0, x)[0]
    assert first.tolist() == second.tolist()


def test_options_that_are_equal_are_told_apart():
    times = fused(lambda x, factor: x * factor + x * factor)
    x = pb.tensor([1, 2])
    assert [times(x, factor).dtype for factor in (1, 1.0)] == [pb.int64, pb.float32]
    assert [np.signbit(times(x, zero).numpy()[0]) for zero in (0.0, -0.0)] == [False, True]


def test_a_function_may_make_constants(device):
    weigh = fused(lambda x: (x * pb.tensor([1.0, 2.0, 3.0], device=x.device)).square())
    x = pb.ones(3, device=device, requires_grad=True)
    assert weigh(x).tolist() == [1, 4, 9]
    assert pb.grad(weigh(x).sum(), x)[0].tolist() == [2, 8, 18]


def test_the_gradient_is_that_of_the_call_under_its_own_autocast():
    def product(a, b):
        return (a @ b).tanh()

    a, b = pb.rand(4, 9, requires_grad=True), pb.rand(9, 5) / 9
    with pb.autocast("cpu"):
        results = fused(product)(a, b), product(a, b)
    assert results[0].dtype is pb.bfloat16
    assert pb.equal(*(pb.grad(y.sum(), a)[0] for y in results))


def test_an_input_that_is_only_a_constant_gets_no_gradient():
    x, weight = pb.rand(4, 3, requires_grad=True), pb.rand(3, requires_grad=True)
    pb.cross_entropy(x, pb.tensor([0, 1, 2, 0]), weight).backward()
    assert x.grad is not None
    assert weight.grad is None


def test_gradients_add_up_in_the_same_order_under_jit():
    def gradient(x):
        loss = pb.normalize(x).sin().sum() + x.exp().sum() + pb.cosine_similarity(x, x * x).sum()
        return pb.grad(loss, x)[0]

    x = pb.randn(40, 9, requires_grad=True)
    assert pb.equal(gradient(x), pb.jit(gradient)(x))


def test_dropout_keeps_what_rand_draws(device):
    x = pb.ones(50, 30, device=device)
    pb.manual_seed(3)
    dropped = pb.dropout(x, 0.25)
    pb.manual_seed(3)
    assert pb.equal(dropped != 0, pb.rand(50, 30, device=device) >= 0.25)
