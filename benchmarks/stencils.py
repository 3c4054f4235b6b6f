"""Losses made of small filters, written plainly: `python -m benchmarks.stencils --device cuda`.

A case is the loss and the gradient of one image. Ours runs under `jit`, and PyTorch's eagerly, from
the same function.
"""

import argparse
import re
from functools import partial

import numpy as np
import torch

import pullback as pb
from benchmarks.registration import functions
from benchmarks.running import keep_freed_memory, report
from benchmarks.timing import cuda_clock, interleaved, wall_clock

COLUMNS = ("Case", "Shape", "PyTorch", "Ours", "Ratio", "Launches", "Target")


def gaussian(library, like, channels, padded=False):
    """The blur of SSIM: 11 taps with a sigma of 1.5, along each axis in turn."""
    taps = np.exp(-0.5 * (np.arange(-5, 6) / 1.5) ** 2)
    taps = np.tile(taps / taps.sum(), (channels, 1)).astype(np.float32)
    weights, rank = library.tensor(taps, device=like.device).to(like.dtype), like.ndim - 2
    convolve = getattr(functions(library), f"conv{rank}d")

    def blur(x):
        for axis in range(rank):
            shape = [11 if at == axis else 1 for at in range(rank)]
            padding = [size // 2 * padded for size in shape]
            x = convolve(x, weights.reshape(-1, 1, *shape), padding=padding, groups=channels)
        return x

    return blur


def ssim(library, like, *, padded=False, stacked=False):
    channels = like.shape[1]
    blur = gaussian(library, like, channels * (5 if stacked else 1), padded)

    def loss(x, y):
        maps = (x, y, x * x, y * y, x * y)
        moments = blur(library.cat(maps, 1)).chunk(5, 1) if stacked else map(blur, maps)
        mean_x, mean_y, square_x, square_y, product = moments
        means, squares = mean_x * mean_y, mean_x * mean_x + mean_y * mean_y
        above = (2 * means + 0.01**2) * (2 * (product - means) + 0.03**2)
        below = (squares + 0.01**2) * (square_x + square_y - squares + 0.03**2)
        return (above / below).mean()

    return loss


def local_correlation(library, like, *, window=7):
    rank = like.ndim - 2
    pool = getattr(functions(library), f"avg_pool{rank}d")

    def average(x):
        for axis in range(rank):
            shape = [window if at == axis else 1 for at in range(rank)]
            x = pool(x, shape, 1, [size // 2 for size in shape])
        return x

    def loss(x, y):
        mean_x, mean_y, square_x, square_y, product = map(average, (x, y, x * x, y * y, x * y))
        covariance = product - mean_x * mean_y
        variances = (square_x - mean_x * mean_x) * (square_y - mean_y * mean_y)
        return (covariance * covariance / (variances + 1e-5)).mean()

    return loss


NO_TARGETS = ("", "")
CASES = (
    # The name, the loss, the shape, and the targets on a CPU and on an H100.
    ("SSIM", ssim, (5, 3, 1080, 1920), ("20×", "1,100")),
    ("SSIM, padded", partial(ssim, padded=True), (5, 3, 1080, 1920), NO_TARGETS),
    ("SSIM, moments stacked", partial(ssim, stacked=True), (2, 3, 821, 1237), NO_TARGETS),
    ("SSIM of patches", ssim, (64, 1, 96, 96), NO_TARGETS),
    ("SSIM of volumes", ssim, (2, 1, 91, 109, 91), NO_TARGETS),
    ("correlation, 7³", local_correlation, (1, 1, 160, 192, 224), ("", "360")),
    ("correlation, 9³", partial(local_correlation, window=9), (1, 1, 151, 187, 149), NO_TARGETS),
    ("correlation, 5²", partial(local_correlation, window=5), (3, 1, 1001, 1503), NO_TARGETS),
)  # fmt: skip


def make_step(library, make_loss, images, device, dtype=None):
    x, y = (library.tensor(image, device=device, dtype=dtype) for image in images)
    loss, grad = make_loss(library, x), pb.grad if library is pb else torch.autograd.grad

    def step(x, y):
        value = loss(x, y)
        return value.detach(), *grad(value, [x])

    return partial(pb.jit(step) if library is pb else step, x.requires_grad_(), y)


def draw_pair(shape):
    rng = np.random.default_rng(0)
    x = rng.random(shape, np.float32)
    return x, 0.7 * x + 0.3 * rng.random(shape, np.float32)


def measure(name, make_loss, shape, targets, device):
    images, on_gpu = draw_pair(shape), device != "cpu"
    steps = {side: make_step(side, make_loss, images, device) for side in (torch, pb)}
    for ours, theirs in zip(steps[pb](), steps[torch](), strict=True):
        expected = theirs.cpu().numpy()
        if not np.abs(ours.numpy() - expected).max() <= 1e-3 * np.abs(expected).max():
            raise SystemExit(f"{name}: the results differ")
    with pb.profile(quiet=True) as profile:
        steps[pb]()
    seconds = interleaved(cuda_clock if on_gpu else wall_clock, steps)
    times = (f"{seconds[side] * 1e6:,.0f}" for side in (torch, pb))
    ratio, launches = f"{seconds[torch] / seconds[pb]:.1f}×", str(len(profile.kernels))
    return name, "×".join(map(str, shape)), *times, ratio, launches, targets[on_gpu]


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.stencils", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    options = parser.parse_args()
    keep_freed_memory()
    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    lines = (measure(*case, options.device) for case in CASES if re.search(options.only, case[0]))
    report(f"stencils {options.device}", "Stencils, in µs", COLUMNS, lines)


if __name__ == "__main__":
    main()
