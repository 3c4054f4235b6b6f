"""The bridge on other people's code: PyTorch's OpInfo samples, kornia and MONAI.

Each is slow to import, so only the tests that need one import it.
"""

import functools
import importlib

import pytest
import torch
from torch.testing import assert_close

import pullback.torch as pbt
from bridged import draw, on_each_device, with_gradients

pytestmark = pytest.mark.slow

CONVOLUTIONS = [f"conv{kind}{rank}d" for kind in ("", "_transpose") for rank in (1, 2, 3)]
MODES = ("nearest", "nearest-exact", "linear", "bilinear", "bicubic", "trilinear", "area")
PATCHED = [
    "grid_sample",
    *(f"interpolate.{mode}" for mode in MODES),
    *(f"pad.{mode}" for mode in ("reflect", "replicate", "circular")),
    *(f"adaptive_avg_pool{rank}d" for rank in (1, 2, 3)),
]
OFFERED = [name for name in PATCHED if "pool" not in name]


@functools.cache
def op_infos():
    # The import would otherwise freeze PyTorch's global switches for every later test.
    with getattr(torch.backends, "__allow_nonbracketed_mutation")():
        module = importlib.import_module("torch.testing._internal.common_methods_invocations")
    return {info.full_name.removeprefix("nn.functional."): info for info in module.op_db}


def samples(name, place):
    """For each of PyTorch's samples, a function that runs it and takes its gradients."""
    info = op_infos()[name]
    for sample in info.sample_inputs(place, torch.float64, requires_grad=True):

        def run(function=info.op, sample=sample):
            call = functools.partial(function, **sample.kwargs)
            return with_gradients(call, sample.input, *sample.args)

        yield run


@on_each_device
@pytest.mark.parametrize(
    "name", [*OFFERED, "pad.constant", "pad.replicate_negative", *CONVOLUTIONS]
)
@pytest.mark.filterwarnings("ignore:Using padding='same'")
def test_functions_on_opinfo_samples(name, place):
    runs = [*samples(name, place)]
    assert runs
    for run in runs:
        assert_close(run(getattr(pbt, name.split(".")[0])), run())


@on_each_device
@pytest.mark.parametrize("name", PATCHED)
def test_patch_on_opinfo_samples(name, place):
    runs = [*samples(name, place)]
    expected = [run() for run in runs]
    with pbt.patch() as patch:
        assert_close([run() for run in runs], expected)
    assert patch.taken.total() >= (1 if "nearest" in name else len(runs) / 2), patch.report()


def check_unchanged(function, inputs, functions):
    expected = with_gradients(function, *inputs)
    with pbt.patch() as patch:
        actual = with_gradients(function, *inputs)
    assert patch.taken.keys() >= functions, patch.report()
    assert [*map(type, actual)] == [*map(type, expected)]
    assert_close(actual, expected)


IMAGE, VOLUME = (2, 3, 12, 14), (1, 2, 6, 7, 8)


def near_identity(matrix):
    return torch.eye(*matrix.shape[1:], device=matrix.device, dtype=matrix.dtype) + matrix / 30


KORNIA = {
    "warp_perspective": (
        lambda k, x, m: k.warp_perspective(x, near_identity(m), (9, 11), "bicubic", "reflection"),
        [IMAGE, (2, 3, 3)],
        {"grid_sample"},
    ),
    "warp_affine3d": (
        lambda k, x, m: k.warp_affine3d(x, near_identity(m), (5, 6, 7), padding_mode="border"),
        [VOLUME, (1, 3, 4)],
        {"grid_sample"},
    ),
    "rotate": (lambda k, x, angle: k.rotate(x, angle * 40), [IMAGE, (2,)], {"grid_sample"}),
    "elastic_transform2d": (
        lambda k, x, noise: k.elastic_transform2d(x, noise, (9, 9), (2.0, 2.0)),
        [IMAGE, (2, 2, 12, 14)],
        {"grid_sample"},
    ),
    "pyrdown": (lambda k, x: k.pyrdown(x), [IMAGE], {"interpolate", "pad"}),
}


@on_each_device
@pytest.mark.parametrize("name", KORNIA)
def test_kornia(name, place):
    function, shapes, taken = KORNIA[name]
    transforms = importlib.import_module("kornia.geometry.transform")
    check_unchanged(functools.partial(function, transforms), draw(*shapes, place=place), taken)


FIELD = (1, 3, 6, 7, 8)
MONAI = {
    "Warp": (lambda m, x, field: m.networks.blocks.Warp()(x, field * 2), [VOLUME, FIELD]),
    "DVF2DDF": (lambda m, field: m.networks.blocks.DVF2DDF(4)(field), [FIELD]),
    "AffineTransform": (
        lambda m, x, theta: m.networks.layers.AffineTransform()(x, near_identity(theta)),
        [VOLUME, (1, 3, 4)],
    ),
    "MetaTensor": (
        lambda m, x, field: m.networks.blocks.Warp()(m.data.MetaTensor(x), field),
        [VOLUME, FIELD],
    ),
}


@on_each_device
@pytest.mark.parametrize("name", MONAI)
@pytest.mark.filterwarnings("ignore:monai.networks.blocks.Warp")
@pytest.mark.skipif(not hasattr(torch.jit, "interface"), reason="MONAI needs TorchScript to import")
def test_monai(name, place):
    function, shapes = MONAI[name]
    run = functools.partial(function, importlib.import_module("monai"))
    check_unchanged(run, draw(*shapes, place=place), {"grid_sample"})
