"""Volume registration as a training step, written once for both libraries.

A velocity field is integrated by scaling and squaring, and warps a volume. The loss is the local
correlation with a fixed volume, plus the field's roughness.
"""

import numpy as np

SQUARINGS = 7
WINDOW = 9
BLURS = ("convolutions", "pools", "shifted-adds")
"""The ways in which PyTorch may average over a window. We use the first."""


def functions(library):
    return getattr(library.nn, "functional", library)


def smooth_noise(rng, channels, cell, on_gpu):
    """Linear between normal values that lie `cell` voxels apart."""
    shape = (160, 192, 224) if on_gpu else (64, 80, 96)
    x = rng.standard_normal((1, channels, *(size // cell + 2 for size in shape)), np.float32)
    for axis, size in enumerate(shape, 2):
        lower, part = np.divmod(np.arange(size), cell)
        weight = (part / cell).astype(np.float32).reshape(-1, *[1] * (4 - axis))
        x = x.take(lower, axis) * (1 - weight) + x.take(lower + 1, axis) * weight
    return x


def velocity_field(library, on_gpu):
    """A module with one parameter: a smooth field of about 4 voxels."""
    module, start = library.nn.Module(), 4 * smooth_noise(np.random.default_rng(1), 3, 32, on_gpu)
    module.velocity = library.nn.Parameter(library.tensor(start))
    return module


def draw_pair(rng, on_gpu):
    return smooth_noise(rng, 1, 4, on_gpu), smooth_noise(rng, 1, 4, on_gpu)


def make_average(library, blur, device):
    taps = library.full((WINDOW,), 1 / WINDOW, device=device)

    def average(x):
        for axis in range(3):
            shape = [WINDOW if at == axis else 1 for at in range(3)]
            padding = [size // 2 for size in shape]
            if blur == "convolutions":
                x = functions(library).conv3d(x, taps.reshape(1, 1, *shape), padding=padding)
            elif blur == "pools":
                x = functions(library).avg_pool3d(x, shape, 1, padding)
            else:
                padded = functions(library).pad(
                    x, [side for side in padding[::-1] for _ in range(2)]
                )
                shifts = (padded.narrow(axis + 2, at, x.shape[axis + 2]) for at in range(WINDOW))
                x = sum(shifts) / WINDOW
        return x

    return average


def make_warp(library, like):
    """A warp, and the factor from voxels to its units. In a grid's own, PyTorch only adds."""
    if hasattr(library, "warp"):
        return library.warp, 1.0
    identity = functions(library).affine_grid(
        library.eye(3, 4, device=like.device)[None], like.shape, False
    )
    scale = 2 / library.tensor(like.shape[:1:-1], device=like.device).reshape(1, 3, 1, 1, 1)

    def warp(x, field):
        return functions(library).grid_sample(
            x, identity + field.movedim(1, -1), align_corners=False
        )

    return warp, scale


def make_loss(library, model, fixed, _, *, blur):
    warp, scale = make_warp(library, fixed)
    average = make_average(library, blur, fixed.device)
    first_step = scale / 2**SQUARINGS

    def compute_loss(fixed, moving):
        field = model.velocity * first_step
        for _ in range(SQUARINGS):
            field = field + warp(field, field)
        warped = warp(moving, field)
        maps = (fixed, warped, fixed * fixed, warped * warped, fixed * warped)
        mean_f, mean_w, square_f, square_w, product = map(average, maps)
        covariance = product - mean_f * mean_w
        variances = (square_f - mean_f * mean_f) * (square_w - mean_w * mean_w)
        correlation = (covariance * covariance / (variances + 1e-5)).mean()
        return (
            sum(model.velocity.diff(dim=axis).square().mean() for axis in (2, 3, 4)) - correlation
        )

    return compute_loss
