"""Seeded random programs of views, aliases and in-place ops, against PyTorch."""

import contextlib
import random

import numpy as np
import pytest
import torch

import pullback as pb

SHAPE = (2, 3, 4)


def drawn_index(rng, shape):
    items = [
        rng.choice(
            [rng.randrange(-n, n), slice(rng.randrange(n), None, rng.choice([1, 2])), slice(None)]
        )
        for n in shape[: rng.randint(0, len(shape))]
    ]
    if rng.random() < 0.2:
        items.insert(rng.randint(0, len(items)), None)
    return tuple(items)


def drawn_view(rng, x):
    """A function that gives a view, a copy, or whichever of those the strides allow."""
    order, index = rng.sample(range(x.ndim), x.ndim), drawn_index(rng, x.shape)
    shape = rng.choice([(-1,), (1, -1), (-1, *x.shape[-1:]), (*x.shape[:1], -1)])
    views = [lambda x: x[index]] * 3 + [lambda x: x.permute(order)] * 2
    views += [lambda x: x.reshape(shape), lambda x: x.contiguous(), lambda x: x.squeeze()]
    views += [lambda x: x.clone(), lambda x: x.sin(), lambda x: x.data, lambda x: x]
    return rng.choice(views)


def drawn_write(rng, x):
    """A function of a tensor and of a 0-d value, which changes the tensor."""
    index, pattern = drawn_index(rng, x.shape), rng.random()
    rows = [rng.randrange(-len(x), len(x))] if x.ndim else None

    def assign(x, y):
        x[index] = y * x[index].cos()

    def add_to_part(x, y):
        x[index] += y

    def assign_mask(x, y):
        x[(x * 7 + pattern).sin() > 0.123] = y

    def assign_rows(x, y):
        x[rows] = x[rows].sin() + y

    writes = [assign, add_to_part, lambda x, y: x.mul_(y), lambda x, y: x.tanh_()]
    writes += [lambda x, y: x.copy_(y), lambda x, y: x.zero_(), lambda x, y: x.sub_(x * y)]
    return rng.choice(writes + [assign_mask, assign_rows] * (x.ndim > 0))


def drawn_program(seed):
    """Steps, each of which takes the library and the list of tensors."""
    rng, steps, shapes = random.Random(seed), [], [torch.ones(SHAPE), torch.ones(SHAPE)]
    for _ in range(12):
        a, b = rng.randrange(len(shapes)), rng.randrange(len(shapes))
        if rng.random() < 0.55:
            view = drawn_view(rng, shapes[a])
            steps.append(lambda m, xs, a=a, view=view: xs.append(view(xs[a])))
        else:
            write, how = (
                drawn_write(rng, shapes[a]),
                rng.choice([*["tracked"] * 8, "data", "no_grad"]),
            )

            def step(m, xs, a=a, b=b, write=write, how=how):
                x, y = (xs[a].data, xs[b].data) if how == "data" else (xs[a], xs[b])
                with m.no_grad() if how == "no_grad" else contextlib.nullcontext():
                    write(x, y.mean().cos())

            steps.append(step)
        steps[-1](torch, shapes)
    return steps


def outcome(m, seed, device, wrap=lambda fn: fn):
    """Every tensor's value, and two orders of the gradient of a loss of them all."""
    steps, rng = drawn_program(seed), np.random.default_rng(seed)
    start = m.tensor(rng.normal(size=SHAPE).astype(np.float32), device=device, requires_grad=True)
    xs = [start * 1, m.ones(SHAPE, device=device)]

    def run(xs, part):
        xs = list(xs)
        for step in steps[part]:
            step(m, xs)
        return xs

    xs = run(xs, slice(3))  # So a compiled part meets views and histories from outside.
    xs = wrap(lambda xs: run(xs, slice(3, 10)))(xs)
    xs = run(xs, slice(10, None))
    grad = pb.grad if m is pb else torch.autograd.grad
    loss = sum((x * (at + 1)).sin().sum() for at, x in enumerate(xs)) + start.cos().sum()
    (first,) = grad(loss, start, create_graph=True)
    (second,) = grad(first.square().sum(), start)
    return [x.detach().cpu().numpy() for x in (*xs, first, second)]


def is_checked(seed, device, wrap):
    """False if PyTorch refuses the program, or `jit` does for its one stated reason."""
    try:
        # PyTorch's tape must keep copies, or it would refuse most of these programs.
        with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
            expected = outcome(torch, seed, "cpu")
    except RuntimeError:
        return False
    try:
        found = outcome(pb, seed, device, wrap)
    except pb.PullbackError as error:
        if "uses another that shares its values" in str(error):
            return False
        raise
    for at, (a, b) in enumerate(zip(found, expected, strict=True)):
        tolerance = 2e-4 * max(np.abs(b).max(initial=0), 1)
        np.testing.assert_allclose(
            a, b, rtol=0, atol=tolerance, err_msg=f"seed {seed}, tensor {at}"
        )
    return True


@pytest.mark.parametrize(
    ("wrap", "count"), [(lambda fn: fn, 150), (pb.jit, 25)], ids=["eager", "jit"]
)
def test_random_programs(wrap, count, device):
    seeds = range(count if device == "cpu" else count // 6)
    assert sum(is_checked(seed, device, wrap) for seed in seeds) >= 0.75 * len(seeds)
