"""Samplers under `jit`: seeded programs against eager mode, and the kernels that they become."""

import functools
import os
import random

import numpy as np
import pytest

import pullback as pb
from foreign import compiling_device

SEEDS = range(int(os.environ.get("PULLBACK_TEST_PROGRAMS", "12")))
SIZES = {1: [(21,), (70,)], 2: [(5, 9), (11, 37)], 3: [(3, 4, 5), (5, 3, 18)]}


def draw_sample(draw, image, field, theta):
    """Some way to take samples of the field's size, with arithmetic that makes the grid."""
    options = draw.choice([
        {}, {}, {"padding_mode": "border"}, {"fill": 0.5},
        {"mode": "cubic" if image.ndim < 5 else "linear", "padding_mode": "circular"},
    ])  # fmt: skip
    offsets = field.movedim(1, -1)
    size = (len(theta), 1, *field.shape[2:])
    small = image[:1, :, *[slice(3)] * (image.ndim - 2)]
    return draw.choice([
        lambda: pb.warp(image, field, **options),
        lambda: pb.warp(image, 0.3 - field * 0.5, **options),
        lambda: pb.grid_sample(image, pb.affine_grid(theta, size) + offsets * 0.1, **options),
        lambda: pb.grid_sample(small, offsets.flip(-1).tanh(), **options),
    ])()  # fmt: skip


def program(seed, first, second, field, theta, weight):
    draw = random.Random(seed)
    field = draw.choice([lambda u: u, lambda u: u + pb.warp(u, u)])(field)
    samples = [draw_sample(draw, x, field, theta) for x in (first, second, first)[seed % 2 :]]
    view = draw.choice([lambda x: x, lambda x: x.movedim(1, -1), lambda x: x.flatten(2).mT])
    samples, weight, other = [*map(view, samples)], view(weight), view(second)
    out = draw.choice([
        lambda: functools.reduce(pb.mul, samples),
        lambda: sum(samples) * other,
        lambda: pb.lerp(*samples[:2], weight.detach()) - samples[-1],
        lambda: samples[0] * weight + samples[1].tanh(),
    ])()  # fmt: skip
    loss = (out.cumsum(1) if draw.random() < 0.5 else out).sin().mean()
    if seed % 3 == 0:  # Then the splat computes its own dout.
        loss = loss + (draw_sample(draw, first, field, theta) * second.detach()).mean()
    leaves = draw.choice([(first, second), (field, theta), (first, field, weight)])
    return [out.detach(), *pb.grad(loss, leaves, materialize_grads=True)]


def inputs_for(seed, device):
    rng, rank = np.random.default_rng(seed), 1 + (seed + 1) % 3
    batch, channels, sizes = rng.choice([1, 2]), rng.choice([1, 3, 8, 20]), rng.choice(SIZES[rank])
    image, field, weight = ((batch, count, *sizes) for count in (channels, rank, 1))
    shapes = image, image, field, (batch, rank, rank + 1), weight
    inputs = [pb.tensor(rng.normal(size=s), dtype=pb.float32, device=device) for s in shapes]
    if rng.random() < 0.5:
        inputs[0] = inputs[0].contiguous(pb.channels_last)
    return [x.requires_grad_() for x in inputs]


@pytest.mark.parametrize("seed", SEEDS)
def test_compiled_matches_eager_and_repeats_its_bits(seed, device, threads):
    if device == "webgpu" and seed % 3 and "PULLBACK_TEST_PROGRAMS" not in os.environ:
        pytest.skip("a software adapter compiles slowly, and takes a third of the programs")
    inputs, compiled = inputs_for(seed, device), pb.jit(program)
    expected, found = program(seed, *inputs), compiled(seed, *inputs)
    for a, b in zip(found, expected, strict=True):
        scale = np.abs(b.numpy()).max()
        np.testing.assert_allclose(a.numpy(), b.numpy(), rtol=0, atol=1e-4 * scale + 1e-7)
    threads(3)
    again = compiled(seed, *inputs)
    assert [x.numpy().tobytes() for x in again] == [x.numpy().tobytes() for x in found]


def test_fused_samplers_compile_for_cuda():
    pytest.importorskip("cuda.bindings")
    inputs = inputs_for(0, compiling_device("sm_90"))
    assert pb.jit(program)(0, *inputs)[0].numel() == inputs[0].numel()


def kernels_of(fn, *inputs):
    """The name of each launch of the compiled function, which must give the eager results."""
    compiled = pb.jit(fn)
    for found, expected in zip(compiled(*inputs), fn(*inputs), strict=True):
        np.testing.assert_allclose(found.detach().numpy(), expected.detach().numpy(), atol=1e-5)
    with pb.profile(quiet=True) as profile:
        compiled(*inputs)
    return [run.name for run in profile.kernels]


def test_a_product_of_planes_stores_no_sample_in_either_pass(device):
    def step(points, *planes):
        out = pb.sample_planes(planes, points, [(0, 1), (1, 2)])
        return pb.grad(out.cumsum(-1).sin().mean(), planes)

    planes = [pb.randn(8, 5, 6, device=device).requires_grad_() for _ in range(2)]
    names = kernels_of(step, pb.rand(10, 9, 3, device=device), *planes)
    assert [name for name in names if "grid_sample" in name] == ["grid_sample_mul"] * 2


def test_a_splat_takes_in_the_arithmetic_of_its_dout(device):
    def step(image, grid, weights):
        return pb.grad((pb.grid_sample(image, grid) * weights).mean(), [image, grid])

    image, grid = (pb.randn(2, *s, device=device).requires_grad_() for s in [(3, 7, 9), (8, 6, 2)])
    names = kernels_of(step, image, grid, pb.randn(2, 3, 8, 6, device=device))
    assert ("mul_splat" in names, "mul" in names) == (True, False)


def test_a_weighted_sum_of_warps_is_one_kernel(device):
    def blend(a, b, flow, weight):
        return [weight * pb.warp(a, flow) + (1 - weight) * pb.warp(b, -flow)]

    inputs = [pb.randn(2, count, 9, 20, device=device) for count in (3, 3, 2, 1)]
    with pb.no_grad():
        assert sum("grid_sample" in name for name in kernels_of(blend, *inputs)) == 1
