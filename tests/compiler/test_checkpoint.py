import gc
import weakref

import numpy as np
import pytest

import pullback as pb


def values(*shape, seed=0, device="cpu"):
    data = np.random.default_rng(seed).normal(size=shape)
    return pb.tensor(data, dtype=pb.float32, device=device, requires_grad=True)


def direct(fn, *args):
    return fn(*args)


def run(call, wrap, device):
    pb.manual_seed(0)
    layers = pb.nn.Conv2d(2, 2, 1), pb.nn.BatchNorm2d(2), pb.nn.Tanh(), pb.nn.Dropout(0.3)
    block = pb.nn.Sequential(*layers).to(device)
    x = values(2, 2, 4, 5, device=device)

    def step():
        y = call(lambda x: call(block, x).sin() + x, call(block, x))
        (slope,) = pb.grad(y.square().sum(), x, create_graph=True)
        slope.square().sum().backward()
        return y.detach(), slope.detach()

    results = wrap(step)()
    grads = [x.grad, layers[0].weight.grad, layers[1].weight.grad]
    return [y.numpy() for y in (*results, *grads, *block.state_dict().values(), pb.rand(1))]


@pytest.mark.parametrize("wrap", [lambda fn: fn, pb.jit], ids=["eager", "jit"])
def test_it_changes_no_value_random_number_or_running_statistic(device, wrap):
    for a, b in zip(run(pb.checkpoint, wrap, device), run(direct, wrap, device), strict=True):
        np.testing.assert_allclose(a, b, rtol=0, atol=1e-4 * np.abs(b).max())


def test_it_recomputes_from_the_values_that_the_forward_pass_saw():
    x, w = values(3), values(3, seed=1)
    expected = pb.grad((x * w).sin().sum(), x)[0].numpy()
    y = pb.checkpoint(lambda: (x * w).sin())
    w.assign(w + 1.0)
    np.testing.assert_array_equal(pb.grad(y.sum(), x)[0].numpy(), expected)


def test_it_works_under_jvp():
    x = values(3)

    def slope(call):
        return lambda x: pb.grad(call(lambda x: x.sin().exp(), x).sum(), x, create_graph=True)[0]

    tangents = [pb.jvp(slope(call), (x,), (x,))[1].numpy() for call in (direct, pb.checkpoint)]
    np.testing.assert_array_equal(*tangents)


@pytest.mark.parametrize(("call", "kept"), [(direct, 5), (pb.checkpoint, 1)])
def test_eagerly_it_keeps_no_value_between_the_ops(call, kept):
    made = []

    def fn(x):
        for _ in range(5):
            x = x.sin()
            made.append(weakref.ref(x._array))
        return x

    y = call(fn, values(3))
    gc.collect()
    assert sum(ref() is not None for ref in made) == kept
    y.sum().backward()


def test_under_jit_it_lowers_the_memory_of_a_step():
    w, x = values(32, 32), values(512, 32)

    def block(x):
        for _ in range(4):
            x = (x @ w).tanh()
        return x

    def scratch(call):
        @pb.jit
        def step():
            y = x
            for _ in range(5):
                y = call(block, y)
            return pb.grad(y.sum(), w)

        step()
        (variant,) = step._variants()
        return variant._compiled.executable(x._array.layout, w._array.layout).program.scratch_bytes

    assert scratch(pb.checkpoint) < 0.6 * scratch(direct)
