"""One training step of volume registration, written once for both libraries.

A velocity field is integrated by scaling and squaring, and warps a volume. The loss is the local
correlation with a fixed volume, plus the field's roughness, and Adam takes a step.
"""

import functools
import itertools

import numpy as np

import pullback as pb

SHAPES = {"cpu": (64, 80, 96), "gpu": (160, 192, 224)}
SQUARINGS = 7
WINDOW = 9
LEARNING_RATE = 0.05


def volumes(shape):
    """A fixed and a moving volume, and a smooth velocity of about 4 voxels to start from."""
    rng = np.random.default_rng(0)

    def smooth(channels, cell):
        coarse = rng.normal(size=(channels, *(size // cell + 1 for size in shape)))
        fine = pb.interpolate(pb.tensor(coarse[None], pb.float32), shape, mode="trilinear")
        return fine.numpy()

    return smooth(1, 4), smooth(1, 4), 4 * smooth(3, 32)


def loss_of(velocity, fixed, moving, start, warp, average):
    """`start` turns voxels into the units of `warp`, and `average` is the mean over a window."""
    field = start(velocity)
    for _ in range(SQUARINGS):
        field = field + warp(field, field)
    warped = warp(moving, field)
    maps = (fixed, warped, fixed * fixed, warped * warped, fixed * warped)
    mean_f, mean_w, square_f, square_w, product = map(average, maps)
    covariance = product - mean_f * mean_w
    variances = (square_f - mean_f * mean_f) * (square_w - mean_w * mean_w)
    correlation = (covariance * covariance / (variances + 1e-5)).mean()
    roughness = sum(velocity.diff(dim=axis).square().mean() for axis in (2, 3, 4))
    return roughness - correlation


def separable(library, taps):
    """The mean over a window, as three convolutions."""

    def average(x):
        for axis in range(3):
            shape = [WINDOW if at == axis else 1 for at in range(3)]
            x = library.conv3d(x, taps.reshape(1, 1, *shape), padding=[n // 2 for n in shape])
        return x

    return average


def our_step(device, data):
    fixed, moving, velocity = (pb.tensor(x, device=device) for x in data)
    optimiser = pb.optim.Adam([velocity.requires_grad_()], LEARNING_RATE)
    average = separable(pb, pb.full((WINDOW,), 1 / WINDOW, device=device))

    @pb.jit
    def step():
        optimiser.zero_grad()
        loss = loss_of(velocity, fixed, moving, lambda v: v / 2**SQUARINGS, pb.warp, average)
        loss.backward()
        optimiser.step()
        return loss

    return step


def torch_steps(device, data):
    """Functions that make PyTorch's step in each way that may be its quickest, by name."""
    ways = itertools.product(("convolutions", "pools", "shifted adds"), (False, True))
    make = functools.partial(_torch_step, device, data)
    return {way[0] + ", compiled" * way[1]: functools.partial(make, *way) for way in ways}


def _torch_step(device, data, blur, compiled):
    import torch
    import torch.nn.functional as F

    fixed, moving, velocity = (torch.tensor(x, device=device) for x in data)
    optimiser = torch.optim.Adam([velocity.requires_grad_()], LEARNING_RATE, fused=True)
    # The field stays in the grid's own units, so each warp costs only one addition.
    sizes = torch.tensor(fixed.shape[:1:-1], device=device).reshape(1, 3, 1, 1, 1)
    scale = 2 / (sizes - 1) / 2**SQUARINGS
    identity = F.affine_grid(torch.eye(3, 4, device=device)[None], fixed.shape, align_corners=True)

    def warp(x, field):
        return F.grid_sample(x, identity + field.permute(0, 2, 3, 4, 1), align_corners=True)

    def pools(x):
        for shape in ((WINDOW, 1, 1), (1, WINDOW, 1), (1, 1, WINDOW)):
            x = F.avg_pool3d(x, shape, 1, [n // 2 for n in shape])
        return x

    def shifted_adds(x):
        for axis in (2, 3, 4):
            padded = F.pad(x, (0, 0) * (4 - axis) + (WINDOW // 2,) * 2)
            x = sum(padded.narrow(axis, at, x.shape[axis]) for at in range(WINDOW))
        return x / WINDOW**3

    convolutions = separable(F, torch.full((WINDOW,), 1 / WINDOW, device=device))
    average = {"convolutions": convolutions, "pools": pools, "shifted adds": shifted_adds}[blur]

    def forward():
        return loss_of(velocity, fixed, moving, lambda v: v * scale, warp, average)

    forward = torch.compile(forward) if compiled else forward

    def step():
        optimiser.zero_grad()
        (loss := forward()).backward()
        optimiser.step()
        return loss

    return step
