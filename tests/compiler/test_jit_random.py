"""Seeded random programs give the same values eager and compiled, on every back end."""

import os
import random

import numpy as np
import pytest

import pullback as pb
from foreign import compiling_device

SEEDS = range(int(os.environ.get("PULLBACK_TEST_PROGRAMS", "10")))


def classes(x):
    return pb.randint(x.shape[1], x[:, :1].shape, device=x.device)


def unary(draw, x):
    return draw.choice([
        pb.tanh, pb.relu, pb.sin, pb.silu, pb.neg, pb.square, pb.abs, pb.clone,
        lambda x: x * 0.5 + 0.25,
        lambda x: x.half().float(),
        lambda x: x.bfloat16().square().float(),
        lambda x: (x * 3.0).int().float() + x,
        lambda x: pb.where(x > 0.1, x, 0.5 * x),
        lambda x: x.detach() * x,
        lambda x: x / (x.square() + 1.0),
        lambda x: x + pb.arange(x.shape[-1], device=x.device) * 0.125,
        lambda x: x * pb.rand_like(x),
        lambda x: pb.dropout(x, 0.25),
        lambda x: x * x.log_softmax(1).gather(1, classes(x)),
        lambda x: pb.normalize(x, eps=0.1),
    ])(x)  # fmt: skip


def rearrange(draw, x):
    axis = draw.randrange(x.ndim)
    start = draw.randrange(x.shape[axis]) // 2
    return draw.choice([
        lambda: x.transpose(axis, draw.randrange(x.ndim)),
        lambda: x.narrow(axis, start, x.shape[axis] - start),
        lambda: x.diff(dim=axis) if x.shape[axis] > 1 else x,
        lambda: x[..., ::2],
        lambda: x.flip(axis),
        lambda: x.reshape(x.shape[::-1]),
        lambda: x.unsqueeze(axis).cos().squeeze(axis),
        lambda: pb.cat(x.chunk(2, axis)[::-1], axis),
        lambda: x.narrow(axis, 0, 1).expand(x.shape),
        lambda: x.contiguous(pb.channels_last),
    ])()  # fmt: skip


def reduce(draw, x):
    axes = tuple(draw.sample(range(x.ndim), draw.randint(1, x.ndim)))
    reduced = draw.choice([pb.mean, pb.mean, pb.amax])(x, axes, keepdim=True)
    return reduced if draw.random() < 0.3 else x - reduced


def layer(draw, x):
    def weight(*shape):
        return pb.randn(*shape, device=x.device) / np.prod(shape[1:]).item()

    channels, width, exact = x.shape[1], x.shape[-1], {"precision": "highest"}
    return draw.choice([
        lambda: pb.conv2d(x, weight(8, channels, 3, 3), padding=1, **exact),
        lambda: pb.conv2d(pb.pad(x, (1, 0, 0, 2)), weight(channels, 1, 3, 2), groups=channels),
        lambda: pb.conv_transpose2d(x, weight(channels, 3, 2, 2), stride=2, **exact)[..., 1:, :9],
        lambda: x @ weight(width, width),
        lambda: pb.warp(x, x[:, :1].expand(-1, 2, -1, -1) * 0.5 + 0.3, padding_mode="border"),
        lambda: pb.grid_sample(x, (weight(1, 2, 1, width) * 6.0 + x[:, :1] * 0.1).movedim(1, 3)),
    ])()  # fmt: skip


def stencil(draw, x):
    channels, exact = x.shape[1], {"precision": "highest"}
    slopes = pb.randn(2, min(channels, 2), 3, 3, device=x.device) / 18

    def blur(x, *taps):
        weight = pb.randn(x.shape[1], 1, *taps, device=x.device) / np.prod(taps).item()
        return pb.conv2d(x, weight, padding="same", groups=x.shape[1])

    def box(x):
        return pb.avg_pool2d(x, 3, 1, 1)

    def shifts(x):
        padded = pb.pad(x, (1, 2), "replicate")
        return sum(padded[..., at : at + x.shape[-1]] * (0.5 - 0.2 * at) for at in range(4))

    return draw.choice([
        lambda: blur(blur(x, 1, 5), 3, 1),
        lambda: blur(x, 3, 3) * blur(x.sin(), 2, 3),
        lambda: box(x * x) - box(x).square(),
        lambda: pb.sub(*box(pb.cat([x.cos(), x], 1)).split(channels, 1)),
        lambda: box(box(x.tanh()) * x),
        lambda: shifts(x) * shifts(x.tanh()),
        lambda: pb.cat([box(x), box(x * x)], 1),
        lambda: pb.mul(*pb.conv2d(x[:, :2], slopes, padding=1, **exact).split(1, 1)),
    ])()  # fmt: skip


def program(seed, *inputs):
    """Mostly chains, in which earlier values come back. It returns some values and gradients."""
    draw, values = random.Random(seed), list(inputs)
    pb.manual_seed(seed)
    for _ in range(draw.randint(6, 14)):
        x = values[-1] if draw.random() < 0.7 else draw.choice(values)
        y = draw.choice([unary, unary, rearrange, reduce, layer, stencil])(draw, x)
        fitting = [
            z for z in values if all(a in (1, b) for a, b in zip(z.shape, y.shape, strict=True))
        ]
        if fitting and draw.random() < 0.6:
            y = draw.choice([pb.add, pb.sub, pb.mul])(y, draw.choice(fitting))
        values.append(y)
    shown = [values[-1], draw.choice(values)]
    loss = sum(x.sin().mean() for x in shown)
    return [x.detach() for x in (*shown, loss, *pb.grad(loss, inputs, materialize_grads=True))]


def inputs_for(seed, device):
    rng = np.random.default_rng(seed)
    shape = rng.choice([1, 2]), rng.choice([2, 3, 8]), rng.choice([4, 5, 8]), rng.choice([7, 8, 36])
    shapes = [(1, shape[1], 1, 1), shape, shape]
    inputs = [pb.tensor(rng.normal(size=s), dtype=pb.float32, device=device) for s in shapes]
    inputs[1] = inputs[1].contiguous(pb.channels_last)
    return [x.requires_grad_() for x in inputs]


@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_matches_eager_and_repeats_its_bits(seed, device, threads):
    inputs, compiled = inputs_for(seed, device), pb.jit(program)
    expected, found = program(seed, *inputs), compiled(seed, *inputs)
    for a, b in zip(found, expected, strict=True):
        scale = np.abs(b.numpy()).max()
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=0, atol=1e-4 * scale + 1e-7)
    threads(3)
    for again in (compiled(seed, *inputs), pb.jit(program)(seed, *inputs)):
        assert [x.numpy().tobytes() for x in again] == [x.numpy().tobytes() for x in found]


@pytest.mark.parametrize("seed", SEEDS[:3])
def test_fused_kernels_compile_for_cuda(seed):
    pytest.importorskip("cuda.bindings")
    inputs = inputs_for(seed, compiling_device("sm_90"))
    assert pb.jit(program)(seed, *inputs)[-1].shape == inputs[-1].shape
