import itertools

import numpy as np
import torch

import pullback as pb
from table import In, case, channels_last


def _keys(distance):
    """Keys's cubic with a = -3/4, in its inner and its outer piece."""
    return (1.25 * distance - 2.25) * distance**2 + 1, -0.75 * (distance - 1) * (distance - 2) ** 2


def _mirrored(x, size, align_corners):
    low, span = (0, size - 1) if align_corners else (-0.5, size)
    folded = torch.remainder(x - low, max(2 * span, 1))
    return low + torch.where(folded > span, 2 * span - folded, folded) * (span > 0)


def _taps(x, size, mode, padding_mode, align_corners):
    """The pixel, weight and presence of each tap on one axis, for positions `x` in pixels."""
    if mode in ("nearest", "linear", "bilinear") and padding_mode in ("border", "reflection"):
        x = _mirrored(x, size, align_corners) if padding_mode == "reflection" else x
        x = torch.where((x > 0) & (x < size - 1), x, x.detach().clamp(0, size - 1))
    cell = x.detach().floor()
    t = x - cell
    if mode == "nearest":
        taps = [(x.detach().round(), 1 + 0 * t)]
    elif "linear" in mode:
        taps = [(cell, 1 - t), (cell + 1, t)]
    elif mode == "bspline":
        gaps = enumerate((1 + t, t, 1 - t, 2 - t), -1)
        taps = [(cell + i, ((2 - d) ** 3 - 4 * (1 - d) ** 3 * (i in (0, 1))) / 6) for i, d in gaps]
    else:
        weights = _keys(1 + t)[1], _keys(t)[0], _keys(1 - t)[0], _keys(2 - t)[1]
        taps = [(cell - 1 + step, weight) for step, weight in enumerate(weights)]
    for index, weight in taps:
        if padding_mode == "circular":
            index = torch.remainder(index, size)
        elif padding_mode == "reflection":
            index = _mirrored(index, size, align_corners)
        pixel = index.clamp(0, size - 1)
        yield pixel.long(), weight, (pixel == index) | (padding_mode != "zeros")


def sample(
    x, grid, mode="bilinear", padding_mode="zeros", align_corners=False, fill=0, normalized=True
):
    """Grid sampling from its definition, in PyTorch, differentiable to any order."""
    axes = []
    for size, at in zip(x.shape[2:], grid.unbind(-1)[::-1], strict=True):
        if normalized:
            at = (at + 1) * (size - 1) / 2 if align_corners else ((at + 1) * size - 1) / 2
        axes.append(list(_taps(at, size, mode, padding_mode, align_corners)))
    batch = torch.arange(len(grid)).reshape(-1, *[1] * len(axes)) % len(x)
    out = 0
    for tap in itertools.product(*axes):
        pixels, weights, present = zip(*tap, strict=True)
        values = x.movedim(1, -1)[batch, *pixels]
        values = torch.where(torch.stack(present).all(0)[..., None], values, fill)
        out = out + values * torch.stack(weights).prod(0)[..., None]
    return out.movedim(-1, 1).to(x.dtype)


def warp(x, displacement, **options):
    pixels = torch.meshgrid(*map(torch.arange, x.shape[2:]), indexing="ij")
    grid = displacement.movedim(1, -1) + torch.stack(pixels[::-1], -1)
    return sample(x, grid, normalized=False, **options)


def splat(x, displacement, weights=None, *, mode="sum"):
    def scattered(values):
        image = torch.zeros_like(values, requires_grad=True)
        return torch.autograd.grad(warp(image, displacement), image, values, create_graph=True)[0]

    weights = torch.ones_like(x[:, :1]) if weights is None else weights
    weights = weights.exp() if mode == "softmax" else weights
    sums, totals = scattered(x * weights), scattered(weights)
    return sums if mode == "sum" else sums / torch.where(totals == 0, 1, totals)


def splatting(mode, *inputs, **options):
    return case(
        f"splat-{mode}",
        lambda m, *inputs: m.splat(*inputs, mode=mode),
        *inputs,
        reference=lambda *inputs: splat(*inputs, mode=mode),
        **options,
    )


def periodic_coefficients(x):
    for axis in range(2, x.ndim):
        eye = torch.eye(x.shape[axis], dtype=x.dtype)
        weights = (4 * eye + eye.roll(1, 0) + eye.roll(-1, 0)) / 6
        x = (x.movedim(axis, -1) @ weights.inverse()).movedim(-1, axis)
    return x


def sampling(name, image, grid, dtypes=(pb.float32,), second_order=False, **options):
    return case(
        f"grid_sample-{name}",
        lambda m, x, grid: m.grid_sample(x, grid, **options),
        image,
        grid,
        reference=lambda x, grid: sample(x, grid, **options),
        dtypes=dtypes,
        second_order=second_order,
    )


def warping(name, image, displacement, second_order=False, **options):
    return case(
        f"warp-{name}",
        lambda m, x, displacement: m.warp(x, displacement, **options),
        image,
        displacement,
        reference=lambda x, displacement: warp(x, displacement, **options),
        second_order=second_order,
    )


def around(*shape, reach=1.3, **options):
    return In(shape, -reach, reach, **options)


def smooth(rng, shape):
    """A displacement that drifts by a few pixels across the image."""
    phases = sum(np.indices(shape)) / 23 + rng.uniform(0, 6, (*shape[:2], *[1] * (len(shape) - 2)))
    return 4 * np.sin(phases)


CASES = [
    sampling(
        "linear",
        (2, 3, 9, 14),
        around(2, 5, 7, 2),
        dtypes=(pb.float32, pb.float64),
        second_order=True,
        fill=1.5,
    ),
    sampling(
        "cubic-signal",
        (2, 5, 11),
        around(2, 37, 1, reach=3.5),
        second_order=True,
        mode="bicubic",
        padding_mode="reflection",
        align_corners=True,
    ),
    sampling(
        "bspline", (1, 2, 5, 6), around(2, 3, 7, 2), second_order=True, mode="bspline", fill=0.5
    ),
    case(
        "spline_filter",
        lambda m, x: m.spline_filter(x, "circular"),
        (2, 2, 3, 5),
        reference=periodic_coefficients,
    ),
    sampling("volume", (1, 1, 9, 20, 37), around(1, 7, 9, 13, 3), padding_mode="border"),
    sampling(
        "nearest-shared",
        (1, 2, 6, 7),
        around(3, 4, 5, 2, reach=20),
        mode="nearest",
        padding_mode="circular",
        normalized=False,
    ),
    sampling("channels-last", channels_last(2, 40, 19, 21), around(2, 150, 4, 2)),
    sampling(
        "half-with-float32-grid",
        channels_last(2, 11, 6, 7),
        around(2, 3, 5, 2, dtype=pb.float32),
        dtypes=(pb.bfloat16,),
    ),
    sampling(
        "labels",
        (2, 2, 5, 6),
        around(2, 4, 9, 2, dtype=pb.float32, constant=True),
        dtypes=(pb.uint8, pb.int64, pb.bool),
        mode="nearest",
        fill=1,
    ),
    warping("smooth", (1, 1, 70, 150), In((2, 2, 70, 150), values=smooth), padding_mode="border"),
    splatting("sum", (2, 3, 5, 9), around(2, 2, 5, 9, reach=3), dtypes=(pb.float32, pb.bfloat16)),
    splatting("average", (1, 2, 3, 4, 5), around(1, 3, 3, 4, 5, reach=0.4), second_order=False),
    splatting("softmax", (2, 2, 5, 9), around(2, 2, 5, 9, reach=0.4), (2, 1, 5, 9)),
    case(
        "affine_grid",
        lambda m, a, b: (
            m.affine_grid(a, (2, 1, 4, 5), align_corners=False),
            m.affine_grid(b, (1, 2, 3, 2, 5), align_corners=True),
        ),
        (2, 2, 3),
        (1, 3, 4),
        second_order=False,
    ),
]
