import numpy as np
import pytest
import torch

import pullback as pb
from foreign import compiling_device

START = np.linspace(-2, 2, 37)


def train(m, make, steps=25):
    """Two groups, a changing rate, and a parameter that gets no gradient at first."""
    a, b = make(START), make(START[:5] + 3)
    groups = [{"params": [a]}, {"params": [b], "betas": (0.0, 0.9), "weight_decay": 0.1}]
    optimiser = m.optim.Adam(groups, lr=0.05, eps=1e-6)
    for step in range(steps):
        optimiser.zero_grad()
        loss = (a - 0.3).square().sum()
        (loss if step < 3 else loss + (b.sin() * a[:5]).sum()).backward()
        optimiser.param_groups[0]["lr"] *= 0.95
        optimiser.step()
    return np.concatenate([x.detach().numpy() for x in (a, b)])


def test_adam_follows_pytorch(device):
    expected = train(torch, lambda x: torch.tensor(x, requires_grad=True))
    double = train(pb, lambda x: pb.tensor(x, requires_grad=True))
    single = train(pb, lambda x: pb.tensor(x, pb.float32, device, requires_grad=True))
    np.testing.assert_allclose(double, expected, rtol=0, atol=1e-12)
    np.testing.assert_allclose(single, expected, rtol=0, atol=1e-5)


def test_half_parameters_have_float32_state(device):
    x = pb.ones(3, dtype=pb.float16, device=device, requires_grad=True)
    optimiser = pb.optim.Adam([x], lr=0.25)
    x.grad = pb.full_like(x, 2.0**-14)  # Its square is 0 in float16.
    optimiser.step()
    assert (x.tolist(), x.dtype) == ([0.75] * 3, pb.float16)
    assert optimiser.state[x]["exp_avg_sq"].dtype is pb.float32


def test_adam_compiles_for_cuda():
    pytest.importorskip("cuda.core")
    device = compiling_device("sm_90")
    assert train(pb, lambda x: pb.tensor(x, pb.float32, device, True), steps=4).shape == (42,)
