"""Which tensors count as channels-last, and that every family of ops agrees."""

import numpy as np
import pytest

import pullback as pb
from fuzzing import dry_device
from pullback.planning.operand import Operand, is_channels_last

FAMILIES = {
    "conv": lambda x: pb.conv2d(x, pb.zeros(16, x.shape[1], 1, 1, device=x.device), padding=1),
    "max_pool": lambda x: pb.max_pool2d(x, 2, 1, 1),
    "avg_pool": lambda x: pb.avg_pool2d(x, 2, 1, 1),
    "interpolate": lambda x: pb.interpolate(x, scale_factor=2, mode="bilinear"),
    "pad": lambda x: pb.pad(x, (1, 1, 1, 1), "replicate"),
    "grid_sample": lambda x: pb.grid_sample(x, pb.zeros(len(x), 1, 2, 2, device=x.device)),
    "roi_align": lambda x: pb.roi_align(x, pb.zeros(3, 5, device=x.device), 2),
    "roi_pool": lambda x: pb.roi_pool(x, pb.zeros(3, 5, device=x.device), 2),
}


@pytest.mark.parametrize(
    ("shape", "strides", "expected"),
    [
        ((2, 3, 4, 5), (60, 20, 5, 1), False),
        ((2, 3, 4, 5), (60, 1, 15, 3), True),
        ((2, 3, 4, 5), (60, -1, 15, -3), True),
        ((2, 3, 1, 5), (15, 1, 1, 3), True),
        ((2, 3, 4, 5), (15, 1, 0, 3), True),
        ((2, 1, 4, 5), (40, 1, 10, 2), False),
        ((2, 3, 4, 5), (20, 0, 5, 1), False),
        ((2, 3, 1, 1), (3, 1, 3, 3), None),
        ((2, 3, 4, 5), (3, 1, 0, 0), None),
    ],
)
def test_axes_of_size_1_or_stride_0_say_nothing(shape, strides, expected):
    x = Operand(0, pb.float32, shape, strides)
    for default in (False, True):
        assert is_channels_last(x, default=default) == (default if expected is None else expected)


@pytest.mark.parametrize("shape", [(2, 16, 4, 5), (1, 16, 4, 5), (2, 16, 1, 5), (2, 16, 4, 1)])
@pytest.mark.parametrize("family", FAMILIES)
def test_results_follow_their_input(family, shape):
    batch, channels, *spatial = shape
    function, device = FAMILIES[family], dry_device("cuda")
    assert function(pb.zeros(shape, device=device)).is_contiguous()
    last = pb.zeros(batch, *spatial, channels, device=device).permute(0, 3, 1, 2)
    assert function(last).is_contiguous(memory_format=pb.channels_last)


@pytest.mark.parametrize("dtype", [pb.float32, pb.float64, pb.bfloat16, pb.uint8, pb.bool])
@pytest.mark.parametrize("channels", [2, 3, 7])
def test_copies_between_a_few_planes_and_their_pixels(channels, dtype):
    x = pb.randint(100, (2, channels, 13, 21)).to(dtype)
    woven = x.contiguous(memory_format=pb.channels_last)
    assert woven.stride(1) == 1
    assert woven.tolist() == woven.contiguous().tolist() == x.tolist()
    assert woven.flip(1).tolist() == x.numpy()[:, ::-1].tolist()


@pytest.mark.parametrize("rows", [4096, 4099, 5005])
@pytest.mark.parametrize("width", [2, 3, 8])
def test_a_row_that_many_short_rows_share(rows, width):
    rng = np.random.default_rng(0)
    x, scale, shift = (rng.random(s, np.float32) for s in ((2, rows, width), (2, 1, width), width))
    given = [pb.tensor(y) for y in (x, scale, shift)]
    for run in (pb.lerp, pb.jit(pb.lerp)):
        np.testing.assert_allclose(run(*given).numpy(), x + (scale - x) * shift, atol=1e-6)


@pytest.mark.parametrize("features", [11, 64])
def test_a_linear_layer_reads_a_bias_with_gaps(features, device):
    x, weight = (pb.ones(n, 8, dtype=pb.bfloat16, device=device) for n in (9, features))
    bias = pb.arange(2 * features, device=device).bfloat16()[::2]
    assert pb.linear(x, weight, bias).tolist() == [[*range(8, 8 + 2 * features, 2)]] * 9


@pytest.mark.parametrize("dtype", ["float32", "uint8", "bool", "int64"])
def test_parts_that_interleave_are_joined(dtype, device):
    """At over a million elements, a GPU's thread also takes several."""
    rng = np.random.default_rng(0)
    parts = [rng.integers(0, 3, (431, 410, width)).astype(dtype) for width in (3, 1, 2)]
    joined = pb.cat([pb.tensor(x, device=device) for x in parts], -1)
    np.testing.assert_array_equal(joined.numpy(), np.concatenate(parts, -1), strict=True)


def test_many_rows_may_have_an_empty_part():
    x = pb.ones(4096, 1, requires_grad=True)
    assert pb.grad(x.diff().sum() + x.sum(), x)[0].sum().item() == 4096
