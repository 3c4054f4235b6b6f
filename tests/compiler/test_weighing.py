"""Weighted sums of samples under `jit` and `wrap`: against eager mode, and what they store."""

import math
import random

import numpy as np
import pytest
import torch

import pullback as pb
import pullback.torch as pbt
import table
from pullback.compiler.passes.splats import join_splats


def _kernels(function, *inputs):
    with pb.profile(quiet=True) as profile:
        function(*inputs)
    return [kernel.name for kernel in profile.kernels]


def draw_step(seed, device):
    """A sum over some point axes or over the channels, a loss of it, and some gradients."""
    draw, rng = random.Random(seed), np.random.default_rng(seed)
    rank = seed % 3 + 1
    points = {1: (21,), 2: (5, 7), 3: (4, 5, 3)}[rank]
    axes = tuple(sorted(draw.sample(range(2, 2 + rank), draw.randint(1, rank))))
    options = draw.choice([{}, {"padding_mode": "border", "align_corners": True}])
    options |= draw.choice([{}, {"normalized": False}])
    shape, channels = (draw.choice([1, 2]), 1, *points), (8, 3)[seed % 2]
    if seed % 4 == 3:
        shape = (2, channels, *(1 if axis in axes else size for axis, size in enumerate(points, 2)))
        axes = (1,)
    shapes = (2, channels, *(3,) * rank), (2, *points, rank), shape
    inputs = [pb.tensor(rng.uniform(-1.5, 1.5, x), dtype=pb.float32, device=device) for x in shapes]
    wanted, keepdim = draw.sample(range(3), draw.randint(1, 3)), draw.random() < 0.5

    def step(*inputs):
        image, grid, factor = inputs
        out = (factor * pb.grid_sample(image, grid, **options)).sum(axes, keepdim=keepdim)
        return out.detach(), *pb.grad(out.sin().sum(), [inputs[at] for at in wanted])

    return step, [x.requires_grad_() for x in inputs]


@pytest.mark.parametrize("seed", range(12))
def test_matches_eager_mode_with_no_sampler(seed, device, is_software):
    if is_software and seed % 5:
        pytest.skip("a software adapter compiles a few of the programs")
    step, inputs = draw_step(seed, device)
    compiled = pb.jit(step)
    for ours, eager in zip(compiled(*inputs), step(*inputs), strict=True):
        table.assert_close(ours.numpy(), eager.numpy(), 1e-5)
    names = _kernels(compiled, *inputs)
    assert not [name for name in names if "grid_" in name]
    assert names.count("table_products") <= 1 + (seed % 4 == 3)


def _inputs(library):
    rng, shapes = np.random.default_rng(0), [(2, 8, 4, 5), (2, 30, 4, 2), (2, 1, 30, 4)]
    return [library.tensor(rng.uniform(-1, 1, x), requires_grad=True) for x in shapes]


@pytest.mark.parametrize(
    "use",
    [
        lambda samples, weights: (samples * weights).sum(3) + samples.amax(3),
        lambda samples, weights: (samples * weights).sum(3).mean() + (samples * weights).sum(2),
        lambda samples, weights: (samples * weights).sum(3).sum() + samples.square().sum((0, 3)),
        lambda samples, weights: (samples * weights[:, :, :1, :1]).sum(3).mean(),
    ],
)
def test_other_uses_and_second_derivatives_keep_their_values(use):
    def step(*inputs):
        out = use(pb.grid_sample(*inputs[:2]), inputs[2])
        first = pb.grad(out.sin().sum(), inputs, create_graph=True)
        second = pb.grad(sum(x.square().sum() for x in first), inputs)
        return [x.detach() for x in (out, *first, *second)]

    inputs = _inputs(pb)
    for ours, eager in zip(pb.jit(step)(*inputs), step(*inputs), strict=True):
        table.assert_close(ours.numpy(), eager.numpy(), 1e-12)


def test_a_wrapped_sum_saves_no_samples():
    def attend(functions, image, grid, weights):
        return (functions.grid_sample(image, grid, align_corners=False) * weights).sum(3)

    inputs, sizes = _inputs(torch), []
    with torch.autograd.graph.saved_tensors_hooks(
        lambda x: sizes.append(x.numel()) or x, lambda x: x
    ):
        ours = pbt.wrap(lambda *given: attend(pb, *given))(*inputs)
    assert 0 < max(sizes) < math.prod(ours.shape) * 4
    theirs = attend(torch.nn.functional, *inputs)
    torch.testing.assert_close(*(torch.autograd.grad(x, inputs, theirs) for x in (ours, theirs)))


@pytest.mark.parametrize("images", [1, 3])
def test_the_splats_of_a_loop_over_one_image_are_one(images, device):
    def step(image, grids):
        samples = [pb.grid_sample(image, grid[:, : at + 2]) for at, grid in enumerate(grids)]
        samples += [pb.grid_sample(image, grids[0], padding_mode="border"), image]
        return pb.grad(sum(x.sin().sum() for x in samples), [image])[0]

    rng = np.random.default_rng(0)
    image, grids = (
        pb.tensor(rng.uniform(-1.2, 1.2, shape), dtype=pb.float32, device=device)
        for shape in ((images, 2, 9, 8), (3, 3, 4, 5, 2))
    )
    program = pb.trace(step, image.requires_grad_(), grids)
    names = [node.op.name for node in join_splats(program).nodes]
    assert names.count("GridSampleBackward") == 2
    found, expected = pb.jit(step)(image, grids), step(image, grids)
    np.testing.assert_allclose(found.numpy(), expected.numpy(), rtol=1e-5, atol=1e-5)
