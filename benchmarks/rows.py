"""The kernel benchmarks. Each row is one op, forward and backward, at a CPU size and a GPU size."""

from collections.abc import Callable
from dataclasses import dataclass
from math import prod

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Row:
    name: str
    function: Callable
    """`function(m, *inputs)`, where `m` is pullback or `torch.nn.functional`."""
    inputs: Callable
    """`inputs(on_gpu)`, as float32 tensors on PyTorch's default device."""
    targets: tuple
    """The ratios that we aim for, on a CPU and on an H100."""
    images: int = 1
    """How many of the first inputs also come channels-last."""
    gpu_dtype: torch.dtype = torch.float32
    multiply_adds: Callable = lambda inputs, out: 0
    """Of the forward pass."""


def smooth_grid(batch, spatial):
    """The identity plus a smooth random field of about 4 pixels."""
    rank = len(spatial)
    coarse = torch.randn(batch, rank, *(size // 32 + 2 for size in spatial)) * 4
    mode = {2: "bilinear", 3: "trilinear"}[rank]
    field = F.interpolate(coarse, spatial, mode=mode, align_corners=True).movedim(1, -1)
    centres = torch.meshgrid(*(torch.arange(size) + 0.5 for size in spatial), indexing="ij")
    pixels = torch.stack(centres[::-1], -1) + field
    return (pixels * 2 / torch.tensor(spatial[::-1]) - 1).contiguous()


def window_grid(batch, spatial):
    """A 9×9 window of whole-pixel steps around a random centre."""
    steps = torch.meshgrid(torch.arange(-4.0, 5), torch.arange(-4.0, 5), indexing="xy")
    offsets = torch.stack(steps, -1) * 2 / torch.tensor(spatial[::-1])
    return torch.rand(batch, 1, 1, 2) * 2 - 1 + offsets


def random_grid(*points):
    return lambda batch, spatial: torch.rand(batch, *points, len(spatial)) * 2 - 1


def zoomed_grid(factor):
    """The smooth grid, drawn towards the centre or spread far past the edges."""
    return lambda batch, spatial: smooth_grid(batch, spatial) * factor


def sampling(name, shapes, targets, grids=(smooth_grid, smooth_grid), mode="bilinear"):
    def inputs(on_gpu):
        shape = shapes[on_gpu]
        return torch.randn(shape), grids[on_gpu](shape[0], shape[2:])

    def function(m, x, grid):
        return m.grid_sample(x, grid, mode, align_corners=False)

    return Row(f"sample {name}", function, inputs, targets)


def doubling(mode, targets):
    return Row(
        f"interpolate ×2 {mode}",
        lambda m, x: m.interpolate(x, scale_factor=2, mode=mode),
        lambda on_gpu: (torch.randn(16 if on_gpu else 2, 64, 128, 128),),
        targets,
    )


def convolution(name, batches, channels, spatial, side, targets, cpu_spatial=None, **options):
    transposed, groups = options.pop("transposed", False), options.get("groups", 1)
    options.setdefault("padding", (side - 1) // 2)
    op = f"conv{'_transpose' if transposed else ''}{len(spatial)}d"
    first, second = channels if transposed else channels[::-1]
    weight = (first, second // groups, *[side] * len(spatial))

    def inputs(on_gpu):
        x = torch.randn(
            batches[on_gpu], channels[0], *(spatial if on_gpu else cpu_spatial or spatial)
        )
        return x, torch.randn(weight) / prod(weight[1:]) ** 0.5

    def multiply_adds(inputs, out):
        return (inputs[0] if transposed else out).numel() * prod(weight[1:])

    def function(m, x, w):
        return getattr(m, op)(x, w, **options)

    return Row(f"conv {name}", function, inputs, targets, 2, torch.bfloat16, multiply_adds)


VOLUME = (160, 192, 224)
HARD_GRIDS = {
    "random grid": lambda batch, spatial: random_grid(*spatial)(batch, spatial),
    "16× zoom in": zoomed_grid(1 / 16),
    "16× zoom out": zoomed_grid(16),
    "collapsed grid": zoomed_grid(0),
}

ROWS = [
    sampling("image", [(8, 3, 512, 512), (16, 3, 1024, 1024)], (1.6, 1.4)),
    sampling("features", [(4, 64, 128, 128), (8, 64, 256, 256)], (2, 2)),
    sampling(
        "triplane", [(3, 32, 256, 256)] * 2, (2, 6), [random_grid(1, 2**16), random_grid(1, 2**20)]
    ),
    sampling(
        "deformable attention",
        [(2, 32, 100, 150), (16, 32, 100, 150)],
        (2, 5),
        [random_grid(20000, 4)] * 2,
    ),
    sampling(
        "correlation lookup", [(2852, 1, 46, 62), (22816, 1, 46, 62)], (1, 1), [window_grid] * 2
    ),
    sampling("volume", [(1, 1, 128, 128, 128), (2, 1, *VOLUME)], (5, 1.3)),
    sampling("vector field", [(1, 3, 96, 96, 96), (1, 3, *VOLUME)], (4, 1.3)),
    sampling("bicubic image", [(8, 3, 256, 256), (16, 3, 1024, 1024)], (1.5, 2.5), mode="bicubic"),
    sampling("one large image", [(1, 3, 2048, 2048), (1, 3, 4096, 4096)], (None, None)),
    *(
        sampling(f"image, {name}", [(2, 3, 512, 512), (4, 3, 1024, 1024)], (1, 1), [grid] * 2)
        for name, grid in HARD_GRIDS.items()
    ),
    doubling("bilinear", (1.2, 2)),
    doubling("bicubic", (2, 5)),
    convolution("3×3", (16, 64), (64, 64), (56, 56), 3, (0.9, 0.8)),
    convolution("3×3 wide", (4, 64), (256, 256), (28, 28), 3, (0.9, 0.7)),
    convolution("1×1", (16, 64), (256, 64), (56, 56), 1, (0.9, 0.9)),
    convolution("3×3, 32 groups", (16, 64), (256, 256), (28, 28), 3, (0.9, 0.8), groups=32),
    convolution(
        "transposed 4×4", (16, 64), (128, 64), (32, 32), 4, (0.9, 0.7), stride=2, transposed=True
    ),
    convolution("stem 7×7", (16, 64), (3, 64), (224, 224), 7, (1.5, 3), stride=2),
    convolution("depthwise 3×3", (16, 64), (128, 128), (56, 56), 3, (1.2, 1.3), groups=128),
    convolution("depthwise 7×7", (16, 64), (96, 96), (56, 56), 7, (4, 2.5), groups=96),
    convolution("depthwise 31×31", (2, 32), (128, 128), (56, 56), 31, (4, 8), groups=128),
    convolution("thin 3×3×3", (1, 1), (16, 16), VOLUME, 3, (0.9, 2.5), (64, 64, 64)),
    convolution(
        "depthwise 5×5×5", (1, 2), (32, 32), (64, 64, 64), 5, (3, 10), (48, 48, 48), groups=32
    ),
    Row(
        "matmul",
        lambda m, a, b: a @ b,
        lambda on_gpu: tuple(torch.randn(2, *[4096 if on_gpu else 1024] * 2).unbind()),
        (0.9, 0.8),
        images=0,
        gpu_dtype=torch.bfloat16,
        multiply_adds=lambda inputs, out: out.numel() * inputs[0].shape[1],
    ),
    Row(
        "matmul 2048³, float32",
        lambda m, a, b: a @ b,
        lambda on_gpu: tuple(torch.randn(2, 2048, 2048).unbind()),
        (None, None),
        images=0,
        multiply_adds=lambda inputs, out: out.numel() * inputs[0].shape[1],
    ),
    Row(
        "elementwise silu(a · b)",
        lambda m, a, b: m.silu(a * b),
        lambda on_gpu: tuple(torch.randn(2, 2**25 if on_gpu else 2**22).unbind()),
        (None, None),
        images=0,
    ),
]
