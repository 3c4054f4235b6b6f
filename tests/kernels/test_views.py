"""The everyday kernels on drawn shapes and strides, against NumPy on whole numbers."""

import numpy as np
import pytest

import pullback as pb
from pullback.dtypes import to_numpy

SIDES = [1, 2, 3, 4, 7, 8, 16, 33, 100, 257, 1030, 17_000]


def draw_view(rng, shape, dtype, device):
    """The same permuted, sliced and perhaps broadcast view in both libraries."""
    steps, starts = rng.choice([1, 1, 1, 2], len(shape)), rng.choice([0, 0, 1], len(shape))
    held = np.where(rng.random(len(shape)) < 0.15, 1, shape)
    order = rng.permutation(len(shape))
    source = rng.integers(0, 4, (held * steps + starts)[order]).astype(to_numpy(dtype))
    index = tuple(slice(start, None, step) for start, step in zip(starts, steps, strict=True))
    ours = pb.tensor(source, device=device).permute(np.argsort(order))[index].expand(shape)
    return ours, np.broadcast_to(source.transpose(np.argsort(order))[index], shape).astype(int)


@pytest.mark.parametrize("seed", range(12))
def test_drawn_views_act_as_packed_copies(seed, device):
    rng = np.random.default_rng(seed)
    shape = [2**20]
    while np.prod(shape) > 150_000:
        shape = rng.choice(SIDES, rng.integers(1, 5)).tolist()
    dtype = [pb.float32, pb.float32, pb.bfloat16, pb.int64, pb.uint8][seed % 5]
    (a, expected_a), (b, expected_b) = (draw_view(rng, shape, dtype, device) for _ in range(2))
    axes = tuple(np.flatnonzero(rng.random(len(shape)) < 0.5).tolist()) or (0,)
    for ours, expected in [
        (a * b + 1, expected_a * expected_b + 1),
        (a.contiguous(), expected_a),
        (pb.cat([a, b], axes[0]), np.concatenate([expected_a, expected_b], axes[0])),
        (a.flip(axes), np.flip(expected_a, axes)),
        (a.amax(axes), expected_a.max(axes)),
        (a.sum(axes, dtype=pb.float32 if dtype.is_floating_point else None), expected_a.sum(axes)),
    ]:
        np.testing.assert_array_equal(ours.numpy().astype(int), expected, strict=True)
