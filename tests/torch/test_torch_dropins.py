"""The stand-ins for extensions, against their definitions and in other people's models."""

import pytest
import torch
from torch.testing import assert_close

import pullback.torch as pbt
from benchmarks import stencils
from benchmarks.torch_models import make_job
from bridged import draw, on_each_device, with_gradients
from cases.lookups import attention, correlation
from pullback.errors import OptionError, ShapeError
from pullback.torch import dropins

LEVELS = [(2, 3), (1, 2)]
ATTENTION = (2, 8, 2, 4), (2, 3, 2, 2, 2, 2), (2, 3, 2, 2, 2)


def assert_matches(ours, definition, inputs):
    """The definitions run on the CPU."""
    expected = with_gradients(definition, *[x.detach().cpu().requires_grad_() for x in inputs])
    assert_close(with_gradients(ours, *inputs), expected, check_device=False)


@on_each_device
def test_the_attention_extension_and_mmcvs_function(place):
    value, locations, weights = inputs = draw(*ATTENTION, place=place)
    levels = torch.tensor(LEVELS, device=place), torch.tensor([0, 6], device=place)

    def attend(value, *others):
        return dropins.MultiScaleDeformableAttnFunction.apply(value, *levels, *others, 64)

    assert_matches(attend, lambda value, *others: attention(value, LEVELS, *others), inputs)
    out, *grads = with_gradients(attend, *inputs)
    (grad,) = draw(out.shape, place=place, seed=1)
    with torch.no_grad():
        assert_close(
            dropins.ms_deform_attn_backward(value, *levels, locations, weights, grad, 64), grads
        )
    assert out.is_contiguous()


def test_levels_are_read_again_once_they_change():
    value, locations, weights = draw(*ATTENTION)
    shapes, starts = torch.tensor(LEVELS), torch.tensor([0, 6])
    dropins.ms_deform_attn_forward(value, shapes, starts, locations, weights)
    shapes.copy_(shapes.flip(0))
    with pytest.raises(ShapeError, match=r"level_start_index must be \[0, 2\]"):
        dropins.ms_deform_attn_forward(value, shapes, starts, locations, weights)
    starts[1] = 2
    out = dropins.ms_deform_attn_forward(value, shapes, starts, locations, weights)
    assert_close(out, attention(value, LEVELS[::-1], locations, weights))


@on_each_device
def test_both_correlation_blocks(place):
    inputs = draw((1, 4, 4, 6), (1, 4, 4, 6), (1, 2, 4, 6), place=place)
    block = dropins.TorchvisionCorrBlock(num_levels=2, radius=1)

    def torchvisions(first, second, at):
        block.build_pyramid(first, second)
        return block.index_pyramid(centroids_coords=at)

    assert_matches(torchvisions, lambda *xs: correlation(*xs, 1, 2), inputs)
    out = dropins.CorrBlock(*inputs[:2], 2, radius=1)(inputs[2])
    assert_close(out, torchvisions(*inputs).float())
    assert out.shape[1] == block.out_channels


def scattered(x, flow):
    """Each pixel, shared among the four around where it lands."""
    rows, columns = (torch.arange(size) for size in x.shape[2:])
    down = (rows[:, None] + flow[:, 1])[..., None] - rows
    across = (columns + flow[:, 0])[..., None] - columns
    shares = [(1 - distance.abs()).relu() for distance in (down, across)]
    return torch.einsum("nchw,nhwy,nhwx->ncyx", x, *shares)


@on_each_device
def test_softsplat_in_each_mode(place):
    x, flow, metric = draw((1, 2, 4, 5), (1, 2, 4, 5), (1, 1, 4, 5), place=place)
    assert_matches(lambda *xs: dropins.softsplat(*xs, None, "sum"), scattered, (x, flow))
    weighings = {"avg": torch.ones_like, "linear": torch.clone, "soft": torch.exp}
    divisors = {
        "": lambda total: total + 1e-7,
        "-zeroeps": lambda total: total.masked_fill(total == 0, 1),
        "-clipeps": lambda total: total.clamp(min=1e-7),
    }
    for (mode, weigh), (ending, divisor) in zip(weighings.items(), divisors.items(), strict=True):

        def ours(x, flow, metric, mode=mode + ending):
            return dropins.softsplat(x, flow * 3, None if mode == "avg" else metric, strMode=mode)

        def definition(x, flow, metric, weigh=weigh, divisor=divisor):
            weights = weigh(metric)
            return scattered(x * weights, flow * 3) / divisor(scattered(weights, flow * 3))

        assert_matches(ours, definition, (x, flow, metric))
    older = dropins.FunctionSoftsplat(x, flow, metric, "linear")
    assert_close(older, dropins.softsplat(x, flow, metric, "linear-zeroeps"))
    with pytest.raises(OptionError, match="tenMetric"):
        dropins.softsplat(x, flow, None, "soft")


@on_each_device
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("mode", ["sum", "avg", "linear", "soft"])
@pytest.mark.parametrize("channels", [3, 32])
def test_softsplat_gives_a_contiguous_image_as_the_extension_does(place, channels, mode, layout):
    x, flow, metric = draw((2, channels, 4, 5), (2, 2, 4, 5), (2, 1, 4, 5), place=place)
    metric = None if mode in ("sum", "avg") else metric
    assert dropins.softsplat(x.contiguous(memory_format=layout), flow, metric, mode).is_contiguous()


@on_each_device
def test_fused_ssim_pads_and_differentiates_its_first_image(place):
    def definition(x, y):
        return stencils.ssim(x, y.detach(), padding="same").mean()

    assert_matches(dropins.fused_ssim, definition, draw(*[(1, 3, 8, 9)] * 2, place=place))


def test_a_model_with_no_deformable_attention_is_refused():
    with pytest.raises(OptionError, match="Linear has no layer"):
        dropins.replace_deformable_attention(torch.nn.Linear(1, 1))


def first_step(job):
    loss = job.loss(job.model(*job.inputs))
    grads = torch.autograd.grad(loss, [*job.model.parameters()], materialize_grads=True)
    return torch.cat([x.flatten() for x in grads])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["Deformable DETR", "RT-DETR", "Mask2Former", "RAFT"])
def test_other_peoples_models_keep_their_gradients(name):
    pytest.importorskip("torchvision" if name == "RAFT" else "transformers")
    job = make_job(name, "cpu")
    job.model.requires_grad_().eval()
    expected = first_step(job)
    if name == "RAFT":
        job.model.raft.corr_block = dropins.TorchvisionCorrBlock()
    else:
        assert dropins.replace_deformable_attention(job.model) > 0
    with pbt.patch() as patch:
        assert (first_step(job) - expected).norm() < 1e-4 * expected.norm()
    assert "grid_sample" not in patch.taken
