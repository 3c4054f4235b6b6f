"""SSIM and local correlation: `python -m benchmarks.stencils --device cuda`.

A case is the loss and the gradient of one image. PyTorch runs its definition eagerly. Ours is
`pb.ssim` or `pb.local_correlation`: under `jit`, and through the bridge on PyTorch's tensors.
"""

from functools import cache, partial

import numpy as np
import torch
import torch.nn.functional as F

import pullback as pb
import pullback.torch as pbt
from benchmarks.running import report, start
from benchmarks.timing import cuda_clock, interleaved, wall_clock

COLUMNS = ("Case", "Shape", "PyTorch", "`jit`", "Bridge", "Ratio", "Launches", "Target")


def along_each_axis(x, width):
    """The shapes of a separable filter's passes."""
    axes = range(x.ndim - 2)
    return [[width if at == axis else 1 for at in axes] for axis in axes]


@cache
def gaussian_pass(shape, channels, dtype, device):
    """Making it in each call would keep PyTorch's host busier than its GPU."""
    taps = torch.arange(-5, 6, dtype=dtype, device=device).div(1.5).square().div(-2).softmax(0)
    return taps.reshape(shape).repeat(channels, 1, *[1] * len(shape))


def ssim(x, y, *, data_range=1.0, padding="valid"):
    """The map, in PyTorch."""
    channels, convolve = x.shape[1], getattr(F, f"conv{x.ndim - 2}d")

    def blur(x):
        for shape in along_each_axis(x, 11):
            weight = gaussian_pass(tuple(shape), channels, x.dtype, x.device)
            x = convolve(x, weight, padding=padding, groups=channels)
        return x

    mean_x, mean_y, square_x, square_y, product = map(blur, (x, y, x * x, y * y, x * y))
    means, squares = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
    dim, flat = (0.01 * data_range) ** 2, (0.03 * data_range) ** 2
    above = (2 * means + dim) * (2 * (product - means) + flat)
    return above / ((squares + dim) * (square_x + square_y - squares + flat))


def local_correlation(x, y, window=9):
    """The map, in PyTorch."""
    rank = x.ndim - 2

    def average(x):
        for shape in along_each_axis(x, window):
            x = getattr(F, f"avg_pool{rank}d")(x, shape, 1, [size // 2 for size in shape])
        return x

    mean_x, mean_y, square_x, square_y, product = map(average, (x, y, x * x, y * y, x * y))
    covariance = product - mean_x * mean_y
    variances = (square_x - mean_x * mean_x) * (square_y - mean_y * mean_y)
    return covariance * covariance / (variances + 1e-5 / window ** (2 * rank))


NO_TARGETS = ("", "")
CASES = (
    # The name, the loss and its options, the shape, and the targets on a CPU and on an H100.
    ("SSIM", ssim, {}, (5, 3, 1080, 1920), ("20×", "1,100")),
    ("SSIM, padded", ssim, {"padding": "same"}, (5, 3, 1080, 1920), NO_TARGETS),
    ("SSIM of photographs", ssim, {}, (2, 3, 821, 1237), NO_TARGETS),
    ("SSIM of patches", ssim, {}, (64, 1, 96, 96), NO_TARGETS),
    ("SSIM of volumes", ssim, {}, (2, 1, 91, 109, 91), NO_TARGETS),
    ("correlation, 7³", local_correlation, {"window": 7}, (1, 1, 160, 192, 224), ("", "360")),
    ("correlation, 9³", local_correlation, {}, (1, 1, 151, 187, 149), NO_TARGETS),
    ("correlation, 5²", local_correlation, {"window": 5}, (3, 1, 1001, 1503), NO_TARGETS),
)


def make_step(library, loss, images, device):
    x, y = (library.tensor(image, device=device) for image in images)
    grad = pb.grad if library is pb else torch.autograd.grad

    def step(x, y):
        value = loss(x, y)
        return value.detach(), *grad(value, [x])

    return partial(pb.jit(step) if library is pb else step, x.requires_grad_(), y)


def draw_pair(shape):
    rng = np.random.default_rng(0)
    x = rng.random(shape, np.float32)
    return x, 0.7 * x + 0.3 * rng.random(shape, np.float32)


def measure(name, definition, options, shape, targets, device):
    images, on_gpu = draw_pair(shape), device != "cpu"
    sides = {
        "PyTorch": (torch, lambda x, y: definition(x, y, **options).mean()),
        "jit": (pb, partial(getattr(pb, definition.__name__), **options)),
        "bridge": (torch, partial(getattr(pbt, definition.__name__), **options)),
    }
    steps = {side: make_step(*how, images, device) for side, how in sides.items()}
    for theirs, *ours in zip(*[step() for step in steps.values()], strict=True):
        expected = theirs.cpu().numpy()
        if not all(
            abs(x.cpu().numpy() - expected).max() <= 1e-3 * abs(expected).max() for x in ours
        ):
            raise SystemExit(f"{name}: the results differ")
    with pb.profile(quiet=True) as profile:
        steps["jit"]()
    seconds = interleaved(cuda_clock if on_gpu else wall_clock, steps)
    times = (f"{seconds[side] * 1e6:,.0f}" for side in steps)
    ratio, launches = f"{seconds['PyTorch'] / seconds['bridge']:.1f}×", str(len(profile.kernels))
    return name, "×".join(map(str, shape)), *times, ratio, launches, targets[on_gpu]


def main():
    device, is_chosen = start("stencils", __doc__)
    lines = (measure(*case, device) for case in CASES if is_chosen(case[0]))
    report(f"stencils {device}", "Stencils, in µs", COLUMNS, lines)


if __name__ == "__main__":
    main()
