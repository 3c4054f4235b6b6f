"""The kernel benchmarks. Each row is one op, forward and backward, at a CPU size and a GPU size."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import prod

import torch
import torch.nn.functional as F


@dataclass(frozen=True)
class Row:
    name: str
    function: Callable
    """`function(m, *inputs)`, where `m` is pullback, or has PyTorch's functions by its names."""
    inputs: Callable
    """`inputs(on_gpu)`, as float32 or integer tensors on PyTorch's default device."""
    targets: tuple = (None, None)
    """The ratios that we aim for, on a CPU and on an H100."""
    images: int = 1
    """How many of the first inputs also come channels-last."""
    gpu_dtype: torch.dtype = torch.float32
    multiply_adds: Callable = lambda inputs, out: 0
    """Of the forward pass."""
    constants: int = 0
    """How many of the last inputs get no gradient, and keep their dtype."""
    takes_precision: bool = False
    """Whether `function` takes our keyword `precision`, and may use TF32."""
    needs: str | None = None
    """A package that PyTorch's side imports."""
    first_order: "Row | None" = None
    """What a second-order row is compared with on a GPU, where PyTorch 2.11 cannot run it."""


def smooth_field(batch, spatial):
    """A smooth random displacement of about 4 pixels."""
    rank = len(spatial)
    coarse = torch.randn(batch, rank, *(size // 32 + 2 for size in spatial)) * 4
    mode = {2: "bilinear", 3: "trilinear"}[rank]
    return F.interpolate(coarse, spatial, mode=mode, align_corners=True)


def smooth_grid(batch, spatial):
    field = smooth_field(batch, spatial).movedim(1, -1)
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


def second_order(row):
    """A loss on the grid's gradient, differentiated for the image, the grid and dout."""

    def inputs(on_gpu):
        x, grid = row.inputs(on_gpu)
        return x, torch.randn_like(row.function(F, x, grid)), grid

    def function(m, x, dout, grid):
        return m.grad(row.function(m, x, grid), grid, dout, create_graph=True)[0]

    return Row(f"{row.name}, second order", function, inputs, (3, None), 2, first_order=row)


def self_warp(name, shapes):
    """One squaring of a velocity field."""

    def inputs(on_gpu):
        batch, _, *spatial = shapes[on_gpu]
        return (smooth_field(batch, spatial),)

    return Row(name, lambda m, field: m.warp(field, field), inputs)


def on_one_tensor(name, function, shapes, targets=(None, None), gpu_dtype=torch.float32):
    def inputs(on_gpu):
        return (torch.randn(shapes[on_gpu]),)

    return Row(name, function, inputs, targets, gpu_dtype=gpu_dtype)


def along_rows(name, function, width, weights=0):
    """An op on a matrix of this width, and on so many vectors with a weight for each column."""

    def inputs(on_gpu):
        rows = (2**25 if on_gpu else 2**22) // width
        return torch.randn(rows, width), *torch.randn(weights, width)

    return Row(name, function, inputs, images=0)


def doubling(mode, targets, shapes=((2, 64, 128, 128), (16, 64, 128, 128)), dtype=torch.float32):
    def function(m, x):
        return m.interpolate(x, scale_factor=2, mode=mode)

    return on_one_tensor(f"interpolate ×2 {mode}", function, shapes, targets, dtype)


def pooling(name, function, shape):
    shapes = [(batch, *shape) for batch in (16, 128)]
    return on_one_tensor(name, function, shapes, gpu_dtype=torch.bfloat16)


def boxes_inputs(on_gpu):
    """A level of a feature pyramid, and boxes of 4 to 32 pixels."""
    count, (height, width) = (2000 if on_gpu else 250), (100, 152)
    sides = 4 + 28 * torch.rand(count, 2)
    corners = torch.rand(count, 2) * (torch.tensor([width, height]) - sides)
    images = torch.randint(4, (count, 1)).float()
    return torch.randn(4, 256, height, width), torch.cat([images, corners, corners + sides], 1)


def deformable_inputs(on_gpu):
    batch, channels, side = (8, 128, 64) if on_gpu else (1, 64, 64)
    weight = torch.randn(channels, channels, 3, 3) / (9 * channels) ** 0.5
    return torch.randn(batch, channels, side, side), 2 * torch.randn(batch, 18, side, side), weight


def indexed(name, function, sizes, width, *, has_source=False):
    """An op on `sizes[on_gpu]` = (rows, picks): a table, and random indices of its rows."""

    def inputs(on_gpu):
        rows, picks = sizes[on_gpu]
        shape = (picks,) if name.startswith("index") else (picks, width)
        source = [torch.randn(picks, width)] * has_source
        return torch.randn(rows, width), *source, torch.randint(rows, shape)

    return Row(name, function, inputs, images=0, constants=1)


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

    def function(m, x, w, **precision):
        return getattr(m, op)(x, w, **options, **precision)

    row = Row(f"conv {name}", function, inputs, targets, 2, torch.bfloat16, multiply_adds)
    return replace(row, takes_precision=True)


def resnet_layer(inputs, outputs, size, side=3, stride=1):
    name = f"ResNet {side}×{side}, {inputs} to {outputs} at {size}²"
    return convolution(
        name, (8, 128), (inputs, outputs), (size, size), side, (1, None), stride=stride
    )


def unet_layer(inputs, outputs, stride=1):
    name = f"U-Net 3×3×3, {inputs} to {outputs}" + ", stride 2" * (stride == 2)
    sizes = (80, 96, 112), 3, (1, None), (40, 48, 56)
    return convolution(name, (1, 1), (inputs, outputs), *sizes, stride=stride)


VOLUME = (160, 192, 224)
HARD_GRIDS = {
    "random grid": lambda batch, spatial: random_grid(*spatial)(batch, spatial),
    "16× zoom in": zoomed_grid(1 / 16),
    "16× zoom out": zoomed_grid(16),
    "collapsed grid": zoomed_grid(0),
}
TRIPLANE = sampling(
    "triplane", [(3, 32, 256, 256)] * 2, (2, 9), [random_grid(1, 2**16), random_grid(1, 2**20)]
)
FEATURE_VOLUMES = (1, 32, 20, 24, 28), (1, 32, 80, 96, 112)
TABLES = (2**14, 2**16), (2**17, 2**20)

ROWS = [
    sampling("image", [(8, 3, 512, 512), (16, 3, 1024, 1024)], (1.6, 1.9)),
    sampling("features", [(4, 64, 128, 128), (8, 64, 256, 256)], (2, 2.6)),
    TRIPLANE,
    sampling(
        "deformable attention",
        [(2, 32, 100, 150), (16, 32, 100, 150)],
        (2, 5),
        [random_grid(20000, 4)] * 2,
    ),
    sampling(
        "correlation lookup", [(2852, 1, 46, 62), (22816, 1, 46, 62)], (1, 1), [window_grid] * 2
    ),
    sampling("volume", [(1, 1, 128, 128, 128), (2, 1, *VOLUME)], (5, 1.9)),
    sampling("vector field", [(1, 3, 96, 96, 96), (1, 3, *VOLUME)], (4, 1.3)),
    sampling("bicubic image", [(8, 3, 256, 256), (16, 3, 1024, 1024)], (1.5, 2.5), mode="bicubic"),
    sampling("one large image", [(1, 3, 2048, 2048), (1, 3, 4096, 4096)], (None, None)),
    *(
        sampling(f"image, {name}", [(2, 3, 512, 512), (4, 3, 1024, 1024)], (1, 1), [grid] * 2)
        for name, grid in HARD_GRIDS.items()
    ),
    second_order(TRIPLANE),
    second_order(sampling("small volume", [(1, 3, 48, 48, 48)] * 2, None)),
    self_warp("warp a field by itself", [(1, 3, 96, 96, 96), (1, 3, *VOLUME)]),
    doubling("bilinear", (1.2, 2)),
    doubling("bicubic", (2, 5)),
    doubling("nearest", (None, None), FEATURE_VOLUMES, torch.bfloat16),
    doubling("trilinear", (None, None), FEATURE_VOLUMES, torch.bfloat16),
    pooling("max pool 3×3, stride 2", lambda m, x: m.max_pool2d(x, 3, 2, 1), (64, 112, 112)),
    pooling("average pool 2×2", lambda m, x: m.avg_pool2d(x, 2), (64, 112, 112)),
    pooling("global average pool", lambda m, x: m.adaptive_avg_pool2d(x, 1), (512, 7, 7)),
    Row(
        "roi_align",
        lambda m, x, boxes: m.roi_align(x, boxes, 7, sampling_ratio=2, aligned=True),
        boxes_inputs,
        constants=1,
        needs="torchvision",
    ),
    Row(
        "deform_conv2d",
        lambda m, x, offset, w: m.deform_conv2d(x, offset, w, padding=1),
        deformable_inputs,
        needs="torchvision",
    ),
    indexed("gather", lambda m, x, index: m.gather(x, 0, index), TABLES, 16),
    indexed("index_select", lambda m, x, index: m.index_select(x, 0, index), TABLES, 64),
    indexed(
        "scatter_add",
        lambda m, x, source, index: m.scatter_add(x, 0, index, source),
        TABLES,
        16,
        has_source=True,
    ),
    convolution("3×3", (16, 64), (64, 64), (56, 56), 3, (1.5, 1)),
    convolution("3×3 wide", (4, 64), (256, 256), (28, 28), 3, (1.5, 1)),
    convolution("1×1", (16, 64), (256, 64), (56, 56), 1, (0.9, 1)),
    convolution("3×3, 32 groups", (16, 64), (256, 256), (28, 28), 3, (0.9, 0.8), groups=32),
    convolution(
        "transposed 4×4", (16, 64), (128, 64), (32, 32), 4, (0.9, 1), stride=2, transposed=True
    ),
    convolution("stem 7×7", (16, 64), (3, 64), (224, 224), 7, (1.5, 3), stride=2),
    convolution("depthwise 3×3", (16, 64), (128, 128), (56, 56), 3, (1.2, 1.3), groups=128),
    convolution("depthwise 7×7", (16, 64), (96, 96), (56, 56), 7, (4, 2.5), groups=96),
    convolution("depthwise 31×31", (2, 32), (128, 128), (56, 56), 31, (4, 8), groups=128),
    convolution("thin 3×3×3", (1, 1), (16, 16), VOLUME, 3, (0.9, 2.5), (64, 64, 64)),
    convolution(
        "depthwise 5×5×5", (1, 2), (32, 32), (64, 64, 64), 5, (3, 10), (48, 48, 48), groups=32
    ),
    *(resnet_layer(channels, channels, 3584 // channels) for channels in (128, 256, 512)),
    *(resnet_layer(64, 128, 56, side, stride=2) for side in (3, 1)),
    *(resnet_layer(256, 512, 14, side, stride=2) for side in (3, 1)),
    unet_layer(2, 16),
    unet_layer(16, 32, stride=2),
    unet_layer(32, 32),
    unet_layer(48, 16),
    unet_layer(16, 3),
    Row(
        "matmul",
        lambda m, a, b: a @ b,
        lambda on_gpu: tuple(torch.randn(2, *[4096 if on_gpu else 1024] * 2).unbind()),
        (0.9, 0.95),
        images=0,
        gpu_dtype=torch.bfloat16,
        multiply_adds=lambda inputs, out: out.numel() * inputs[0].shape[1],
    ),
    Row(
        "matmul 2048³, float32",
        lambda m, a, b: a @ b,
        lambda on_gpu: tuple(torch.randn(2, 2048, 2048).unbind()),
        images=0,
        multiply_adds=lambda inputs, out: out.numel() * inputs[0].shape[1],
    ),
    Row(
        "batch norm",
        lambda m, x, weight, bias: m.batch_norm(x, None, None, weight, bias, training=True),
        lambda on_gpu: (torch.randn(128 if on_gpu else 16, 64, 56, 56), *torch.randn(2, 64)),
        (None, None),
    ),
    along_rows("cumsum, short rows", lambda m, x: x.cumsum(1), 192),
    along_rows("cumsum, long rows", lambda m, x: x.cumsum(1), 2**20),
    along_rows("cumsum, columns", lambda m, x: x.cumsum(0), 2048),
    along_rows("softmax, short rows", lambda m, x: x.softmax(1), 10),
    along_rows("softmax", lambda m, x: x.softmax(1), 1024),
    along_rows("log_softmax, long rows", lambda m, x: x.log_softmax(1), 32000),
    *(
        along_rows(f"layer norm of {n}", lambda m, x, w, b: m.layer_norm(x, w.shape, w, b), n, 2)
        for n in (96, 768)
    ),
    Row(
        "elementwise silu(a · b)",
        lambda m, a, b: m.silu(a * b),
        lambda on_gpu: tuple(torch.randn(2, 2**25 if on_gpu else 2**22).unbind()),
        images=0,
    ),
]
