"""Mixed precision."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import pullback as pb
from pullback import nn
from table import assert_close


@pytest.mark.parametrize("half", [pb.bfloat16, pb.float16], ids=str)
def test_activations_are_half_and_weights_and_losses_float32(half, device):
    pb.manual_seed(0)
    body = nn.Sequential(nn.Conv2d(3, 4, 1), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(24, 5))
    body.to(device)
    x, labels = pb.randn(8, 3, 2, 3, device=device), pb.randint(5, (8,), device=device)
    weights = [body[0].weight, body[1].weight, body[3].bias]
    expected = pb.grad(pb.cross_entropy(body(x), labels), weights)
    with pb.autocast(device, half):
        assert [body[:count](x).dtype for count in (1, 2, 4)] == [half] * 3
        loss = pb.cross_entropy(body(x), labels)
    assert loss.dtype is body[1].running_var.dtype is pb.float32
    for grad, exact in zip(pb.grad(loss, weights), expected, strict=True):
        assert grad.dtype is pb.float32
        assert_close(grad.numpy(), exact.numpy(), 0.04 if half is pb.bfloat16 else 0.005)


def test_what_would_overflow_or_blur_is_float32():
    x, image = pb.full((400,), 300.0, dtype=pb.float16), pb.ones(1, 2, 3, 3)
    with pb.autocast("cpu", pb.float16):
        assert [x.sum().item(), (x**2)[0].item(), x.norm().item()] == [120_000, 90_000, 6000]
        assert pb.mse_loss(x, -x).item() == 360_000
        assert pb.warp(image, image.half() * 0).tolist() == image.tolist()
        assert pb.affine_grid(pb.eye(2, 3)[None].half(), (1, 1, 3, 3)).dtype is pb.float32
        assert x.softmax(0).dtype is pb.float32


def test_it_nests_and_keeps_to_its_thread_its_device_and_narrow_floats():
    def dtype(kind=pb.float32):
        return (pb.ones(2, 2, dtype=kind) @ pb.ones(2, 2, dtype=kind)).dtype

    with pb.autocast("cpu"):
        with pb.autocast("cpu", enabled=False):
            assert dtype() is pb.float32
        with pb.autocast("cuda"), ThreadPoolExecutor() as pool:
            assert (dtype(), dtype(pb.float64)) == (pb.bfloat16, pb.float64)
            assert pool.submit(dtype).result() is pb.float32
    assert pb.autocast("webgpu")(dtype)() is pb.float32
    assert pb.autocast(device_type="cpu", dtype=pb.float16)(dtype)() is pb.float16
    with pytest.raises(pb.PullbackError, match="device_type must be one of"):
        pb.autocast(pb.bfloat16)
    with pytest.raises(pb.PullbackError, match="dtype must be"):
        pb.autocast("cpu", pb.float32)
