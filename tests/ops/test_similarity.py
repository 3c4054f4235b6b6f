"""SSIM and local correlation, against their definitions in PyTorch and against scikit-image."""

import numpy as np
import pytest
import torch
from skimage.metrics import structural_similarity

import pullback as pb
from benchmarks import stencils
from pullback.errors import DTypeError, OptionError, ShapeError


@pytest.mark.parametrize(
    ("name", "shape", "options"),
    [
        ("ssim", (2, 3, 13, 17), {"data_range": 2.0}),
        ("ssim", (1, 9, 6, 12), {"padding": "same"}),
        ("ssim", (1, 1, 11, 12, 13), {}),
        ("local_correlation", (1, 2, 5, 6, 7), {"window": 5}),
        ("local_correlation", (2, 1, 20), {}),
    ],
)
def test_the_map_and_both_gradients_match_the_definition(name, shape, options, device):
    images = stencils.draw_pair(shape)

    def step(x, y):
        found = getattr(pb, name)(x, y, **options, reduction="none")
        return found, *pb.grad(found.square().sum(), [x, y])

    theirs = [torch.tensor(x, dtype=torch.float64, requires_grad=True) for x in images]
    expected = getattr(stencils, name)(*theirs, **options)
    expected = [expected.detach(), *torch.autograd.grad(expected.square().sum(), theirs)]
    ours = pb.jit(step)(*[pb.tensor(x, device=device, requires_grad=True) for x in images])
    for found, wanted in zip(ours, expected, strict=True):
        np.testing.assert_allclose(found.numpy(), wanted, atol=1e-4 * wanted.abs().max().item())


def test_ssim_is_scikit_images():
    x, y = (255 * image.astype(float) for image in stencils.draw_pair((1, 3, 20, 24)))
    options = {"gaussian_weights": True, "use_sample_covariance": False, "channel_axis": 0}
    expected = structural_similarity(x[0], y[0], data_range=255, **options)
    assert pb.ssim(pb.tensor(x), pb.tensor(y), data_range=255).item() == pytest.approx(expected)


@pytest.mark.parametrize("function", [pb.ssim, pb.local_correlation])
def test_half_types_and_autocast_compute_in_float32(function):
    x, y = (pb.tensor(image).bfloat16() for image in stencils.draw_pair((1, 1, 12, 12)))
    expected = function(x.float(), y.float())
    assert pb.equal(function(x, y), expected.bfloat16())
    with pb.autocast("cpu"):
        assert pb.equal(function(x, y.float()), expected)


def test_bright_flat_regions_do_not_correlate():
    levels = np.random.default_rng(0).uniform(100, 4000, (2, 50, 1, 1, 1)).astype(np.float32)
    x, y = (pb.tensor(level).expand(50, 1, 9, 9) for level in levels)
    assert pb.local_correlation(x, y, reduction="none")[..., 4, 4].max().item() < 0.1


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda x: pb.ssim(x, x[:1]), ShapeError, "one shape"),
        (lambda x: pb.ssim(x[0, 0], x[0, 0]), ShapeError, "spatial axes"),
        (lambda x: pb.ssim(x, x), ShapeError, "11 pixels"),
        (lambda x: pb.ssim(x, x, data_range=0), OptionError, "data_range"),
        (lambda x: pb.ssim(x, x, padding="full"), OptionError, "padding"),
        (lambda x: pb.ssim(x.long(), x.long()), DTypeError, "float dtype"),
        (lambda x: pb.local_correlation(x, x, 4), OptionError, "odd"),
        (lambda x: pb.local_correlation(x, x, reduction="max"), OptionError, "reduction"),
    ],
)
def test_bad_arguments_are_named(call, error, message):
    with pytest.raises(error, match=message):
        call(pb.zeros(2, 1, 8, 8))
