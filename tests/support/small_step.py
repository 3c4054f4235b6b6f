"""A training step with a little of everything, which other processes can run too."""

import functools
import hashlib

import pullback as pb


def make_step(device):
    """It has folded and given constants, scratch, a kernel that can fault, and views as results."""
    pb.manual_seed(0)
    model = pb.nn.Conv2d(2, 3, 3, padding=1).to(device)
    optimiser = pb.optim.Adam(model.parameters(), 0.1)

    @pb.jit
    def step(x, labels):
        optimiser.zero_grad()
        scale = pb.tensor([1.0, 2.0, 3.0], device=device).sqrt()
        scores = model(x).relu().mean((2, 3)) * scale
        (loss := pb.cross_entropy(scores, labels)).backward()
        optimiser.step()
        return pb.stack([loss.detach(), scores.detach()[1:, 1].sum()])[1]

    x, labels = pb.randn(4, 2, 6, 5, device=device), pb.tensor([0, 2, 1, 1], device=device)
    return functools.partial(step, x, labels)


def digest(step):
    return hashlib.sha256(b"".join(step().numpy().tobytes() for _ in range(3))).hexdigest()


def train(device):
    return digest(make_step(device))
