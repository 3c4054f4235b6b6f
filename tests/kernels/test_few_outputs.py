"""Layers from many adjacent channels to a few, against PyTorch."""

import random

import numpy as np
import pytest
import torch
import torch.nn.functional as F

import pullback as pb


@pytest.mark.parametrize("seed", range(6))
def test_drawn_layers(seed, device):
    draw, rank, groups = random.Random(seed), seed % 3 + 1, seed % 2 + 1
    inputs, outputs, is_transposed = draw.choice([132, 200]), seed % 4 + 1, seed == 4
    options = {name: draw.choices([1, 2], k=rank) for name in ("stride", "padding", "dilation")}
    options |= {"groups": groups} | ({"stride": 1} if is_transposed else {})
    channels = (groups * inputs, outputs) if is_transposed else (groups * outputs, inputs)
    shapes = (2, *(7,) * rank, groups * inputs), (*channels, *draw.choices([2, 3], k=rank))
    rng, name = np.random.default_rng(seed), f"conv{'_transpose' * is_transposed}{rank}d"
    arrays = [rng.normal(size=shape) for shape in (*shapes, (groups * outputs,))]
    x, *weights = (pb.tensor(each, dtype=pb.float32, device=device) for each in arrays)
    with pb.profile(quiet=True) as profile:
        found = getattr(pb, name)(x.movedim(-1, 1), *weights, **options)
    x, *weights = map(torch.from_numpy, arrays)
    expected = getattr(F, name)(x.movedim(-1, 1), *weights, **options)
    np.testing.assert_allclose(found.numpy(), expected.numpy(), atol=3e-4)
    assert any(x.name == "correlate_by_teams" for x in profile.kernels) == (device != "cpu")
