"""What the tests of `pullback.torch` share."""

import pytest
import torch

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="PyTorch has no CUDA here")
on_each_device = pytest.mark.parametrize("place", ["cpu", pytest.param("cuda", marks=needs_cuda)])


def draw(*shapes, place="cpu", dtype=torch.float64, seed=0):
    """Tensors from -1.1 to 1.1 that require gradients, so that a grid reaches past the edges."""
    generator = torch.Generator().manual_seed(seed)
    drawn = (torch.rand(shape, generator=generator, dtype=torch.float64) for shape in shapes)
    return [(x * 2.2 - 1.1).to(place, dtype).requires_grad_() for x in drawn]


def with_gradients(function, *inputs):
    """The result, and its gradients under a fixed upstream gradient."""
    out = function(*inputs)
    (dout,) = draw(out.shape, place=out.device, dtype=out.dtype, seed=1)
    leaves = [x for x in inputs if isinstance(x, torch.Tensor) and x.requires_grad]
    return [out, *torch.autograd.grad(out, leaves, dout.detach(), materialize_grads=True)]


def assert_identical(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
