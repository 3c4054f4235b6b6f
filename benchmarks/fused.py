"""The fused ops on PyTorch's tensors: `python -m benchmarks.fused --device cuda`.

A case is a forward and a backward pass, with the host's time included. The rivals are the op's
definition in PyTorch, and each extension below that can be imported. They are timed in turn.
"""

import importlib
import importlib.util
import itertools
import math
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
import torch.nn.functional as F

import pullback as pb
import pullback.torch as pbt
from benchmarks import stencils
from benchmarks.running import report, start
from benchmarks.timing import interleaved, wall_clock
from pullback.torch import dropins

COLUMNS = ("Case", "PyTorch", "Best other", "Its time", "Ours", "Ratio", "Target")
MEMORY_COLUMNS = ("PyTorch, MB", "Other, MB", "Ours, MB")
PYRAMID = ((100, 167), (50, 84), (25, 42), (13, 21))


class Job(NamedTuple):
    """Each function takes `inputs`. `others` maps the name of a module to a use of it."""

    inputs: list[torch.Tensor]
    ours: Callable
    definition: Callable
    others: dict[str, Callable]
    compiles: bool = False
    """Whether the definition is also timed under `torch.compile`, for want of an extension."""


def learnt(x, dtype=torch.float32):
    return x.to(dtype).requires_grad_()


def pixel_centres(shape):
    """(*shape, 2) from 0 to 1, x first."""
    steps = [(torch.arange(size) + 0.5) / size for size in shape]
    return torch.stack(torch.meshgrid(steps, indexing="ij")[::-1], -1)


def smooth_flow(batch, shape, reach):
    return F.interpolate(reach * torch.randn(batch, 2, 4, 6), shape, mode="bicubic")


def attention(batch, queries=None, points="local", dtype=torch.float32, shapes=PYRAMID, depth=32):
    """An encoder has a query at each pixel, and a decoder a few anywhere."""
    sizes, pixels = torch.tensor(shapes), [math.prod(shape) for shape in shapes]
    own = torch.cat([pixel_centres(shape).flatten(0, 1) for shape in shapes]).expand(batch, -1, 2)
    centres = own if queries is None else torch.rand(batch, queries, 2)
    each = (batch, centres.shape[1], 8, len(shapes), 4, 2)
    locations = {
        "local": centres[:, :, None, None, None] + 2.5 * torch.randn(each) / sizes.flip(1)[:, None],
        "random": torch.rand(each),
        "one pixel": torch.full(each, 0.4),
    }[points]
    weights = torch.randn(each[:-1]).flatten(3).softmax(3).reshape(each[:-1])
    starts = torch.tensor([0, *itertools.accumulate(pixels)][:-1])

    def definition(value, locations, weights):
        images = value.permute(0, 2, 3, 1).flatten(0, 1).split(pixels, 2)
        grids = (2 * locations - 1).transpose(1, 2).flatten(0, 1).unbind(2)
        samples = [
            F.grid_sample(image.unflatten(2, shape), grid, align_corners=False)
            for image, shape, grid in zip(images, shapes, grids, strict=True)
        ]
        out = torch.cat(samples, 3) * weights.transpose(1, 2).flatten(0, 1).flatten(2)[:, None]
        return out.sum(3).reshape(batch, 8 * depth, -1).mT.contiguous()

    def in_cuda(module, *inputs):
        class Attend(torch.autograd.Function):
            @staticmethod
            def forward(ctx, value, *rest):
                ctx.save_for_backward(value, *rest)
                return module.ms_deform_attn_forward(value, sizes, starts, *rest, 64)

            @staticmethod
            def backward(ctx, grad):
                value, *rest = ctx.saved_tensors
                return (*module.ms_deform_attn_backward(value, sizes, starts, *rest, grad, 64),)

        return Attend.apply(*(x.float() for x in inputs)).to(dtype)

    def in_triton(module, value, *rest):
        inputs = value.float(), sizes, *(x.float() for x in rest)
        return module.multiscale_deformable_attention(*inputs, "zeros", False).flatten(2).to(dtype)

    return Job(
        [learnt(x, dtype) for x in (torch.randn(batch, sum(pixels), 8, depth), locations, weights)],
        lambda value, *rest: pbt.multi_scale_deformable_attention(value, shapes, *rest),
        definition,
        {"MultiScaleDeformableAttention": in_cuda, "msda_triton": in_triton},
    )


def lookups(shape, count, points="local"):
    """RAFT's iterations, through the drop-in. As there, the coordinates need no gradient."""
    batch, channels, *image = shape
    pixels = (pixel_centres(image) * torch.tensor(image[::-1]) - 0.5).movedim(2, 0)
    draw = {
        "local": lambda: pixels + smooth_flow(batch, image, 4),
        "random": lambda: torch.rand(batch, 2, *image) * torch.tensor(image[::-1]).view(2, 1, 1),
        "one pixel": lambda: torch.full((batch, 2, *image), 20.3),
    }[points]
    window = torch.cartesian_prod(*[torch.arange(-4.0, 5)] * 2).reshape(9, 9, 2)
    scales = [2 / ((torch.tensor(image[::-1]) >> level) - 1) for level in range(4)]

    def definition(first, second, *steps):
        volume = first.flatten(2).mT @ second.flatten(2) / math.sqrt(channels)
        pyramid = [volume.reshape(-1, 1, *image)]
        for _ in range(3):
            pyramid.append(F.avg_pool2d(pyramid[-1], 2))

        def look_up(coordinates):
            centres = coordinates.movedim(1, 3).reshape(-1, 1, 1, 2)
            grids = [(centres / 2**level + window) * x - 1 for level, x in enumerate(scales)]
            found = map(partial(F.grid_sample, align_corners=True), pyramid, grids)
            return torch.cat([*found], 1).reshape(batch, *image, -1).movedim(3, 1).contiguous()

        return [*map(look_up, steps)]

    def ours(first, second, *steps):
        return [*map(dropins.CorrBlock(first, second), steps)]

    features = [learnt(torch.randn(shape)) for _ in range(2)]
    return Job([*features, *(draw() for _ in range(count))], ours, definition, {})


def ssim(shape):
    x = torch.rand(shape)
    return Job(
        [learnt(x), 0.7 * x.detach() + 0.3 * torch.rand(shape)],
        partial(pbt.ssim, padding="same"),
        lambda x, y: stencils.ssim(x, y, padding="same").mean(),
        {"fused_ssim": lambda module, x, y: module.fused_ssim(x, y)},
    )


def local_correlation(shape):
    return ssim(shape)._replace(
        ours=partial(pbt.local_correlation, window=7),
        definition=lambda x, y: stencils.local_correlation(x, y, 7).mean(),
        others={},
    )


def splat(shape):
    batch, _, *image = shape
    sizes, corners = torch.tensor(image[::-1]), torch.cartesian_prod(*[torch.arange(2.0)] * 2)
    pixels = pixel_centres(image).mul(sizes).floor()

    def definition(x, flow):
        """The gradient of a warp, which PyTorch cannot differentiate again, so by its taps."""
        at = pixels + flow.movedim(1, 3)
        first, out = at.detach().floor(), torch.zeros_like(x).flatten(2)
        for corner in corners:
            pixel = first + corner
            shares = (1 - corner + (2 * corner - 1) * (at - first)) * (pixel >= 0) * (pixel < sizes)
            column, row = pixel.clamp(min=0).minimum(sizes - 1).long().unbind(3)
            index = (row * image[1] + column).reshape(batch, 1, -1).expand_as(out)
            terms = x * (shares[..., 0] * shares[..., 1])[:, None]
            out = out.scatter_add(2, index, terms.flatten(2))
        return out.reshape(x.shape)

    inputs = [learnt(torch.randn(shape)), learnt(smooth_flow(batch, image, 8))]
    other = {"softsplat": lambda module, x, flow: module.softsplat(x, flow, None, "sum")}
    return Job(inputs, pbt.splat, definition, other)


def softmax_splat(shape):
    """As frame interpolation has it, with 1e-7 added to the sum of the weights."""
    plain = splat(shape)

    def definition(x, flow, metric):
        sums, totals = (plain.definition(y * metric.exp(), flow) for y in (x, 1))
        return sums / (totals + 1e-7)

    def soft(module, *inputs):
        return module.softsplat(*inputs, "soft")

    # The others round pixel + flow to float32, which puts their flow's gradient off by a tenth.
    # These flows make that sum exact, so that all can be checked against one definition.
    x, flow = plain.inputs
    flow = learnt((flow.detach().mul(1024).floor() + 0.5) / 1024)
    inputs = [x, flow, learnt(torch.randn(shape[0], 1, *shape[2:]))]
    return Job(inputs, partial(soft, dropins), definition, {"softsplat": soft})


def planes(count):
    """As K-Planes: the product of three planes of 32 channels, at each of three resolutions."""
    axes = [(0, 1), (0, 2), (1, 2)]

    def product(images, points, axes):
        grids = (torch.stack([points[:, a] for a in pair], 1)[None, None] for pair in axes)
        a, b, c = map(partial(F.grid_sample, align_corners=False), images, grids)
        return (a * b * c)[0, :, 0].T

    def at_each_scale(sample, points, *images):
        return [sample(images[first : first + 3], points, axes) for first in range(0, 9, 3)]

    images = [learnt(torch.rand(1, 32, n, n)) for n in (128, 256, 512) for _ in axes]
    functions = (partial(at_each_scale, sample) for sample in (pbt.sample_planes, product))
    return Job([2 * torch.rand(count, 3) - 1, *images], *functions, {}, compiles=True)


def hash_grid(count, points="random"):
    """As Instant-NGP: 16 levels of 2¹⁹ rows of 2 features, with 16 to 2,048 cells."""
    resolutions, rows = [int(16 * 128 ** (level / 15)) for level in range(16)], 2**19
    cells = torch.tensor(resolutions)[:, None]
    is_dense, corners = (cells + 1) ** 3 <= rows, torch.cartesian_prod(*[torch.arange(2)] * 3)
    primes, firsts = torch.tensor([1, 2654435761, 805459861]), torch.arange(16)[:, None] * rows
    factors = torch.where(is_dense, (cells + 1) ** torch.arange(3), primes)[:, None]

    def definition(table, points):
        at = (points[:, None] * cells)[:, :, None]
        x, y, z = ((at.detach().long() + corners) * factors).unbind(3)
        row = torch.where(is_dense, x + y + z, x ^ y ^ z) % rows + firsts
        a, b, c = torch.where(corners == 1, at.frac(), 1 - at.frac()).unbind(3)
        found = table.flatten(0, 1).index_select(0, row.flatten()).unflatten(0, row.shape)
        return (found * (a * b * c)[..., None]).sum(2).flatten(1)

    along = torch.linspace(0, 1, 128)[:, None]
    at = {
        "random": torch.rand(count, 3),
        "rays": torch.lerp(*torch.rand(2, count // 128, 1, 3), along).flatten(0, 1),
        "one pixel": torch.full((count, 3), 0.4),
    }[points]
    ours = partial(pbt.hash_grid, resolutions=resolutions)
    return Job([learnt(torch.randn(16, rows, 2)), at], ours, definition, {}, compiles=True)


LARGE, SMALL, OTHER_PYRAMID = (1, 256, 136, 240), (6, 256, 46, 62), ((80, 80), (40, 40), (20, 20))
CASES = {
    # The name, the job and the target.
    "cuda": (
        ("attention, encoder", partial(attention, 2), "1,400"),
        ("attention, bfloat16", partial(attention, 2, dtype=torch.bfloat16), "1,100"),
        ("attention, random points", partial(attention, 2, points="random"), ""),
        ("attention, all on one pixel", partial(attention, 2, points="one pixel"), ""),
        ("attention, heads of 64", partial(attention, 3, shapes=OTHER_PYRAMID, depth=64), ""),
        ("attention, decoder", partial(attention, 4, 300), "300"),
        ("12 lookups, 1×256×136×240", partial(lookups, LARGE, 12), "43,000"),
        ("12 lookups, 6×256×46×62", partial(lookups, SMALL, 12), "17,000"),
        ("12 such lookups, random points", partial(lookups, SMALL, 12, "random"), ""),
        ("12 such lookups, all on one pixel", partial(lookups, SMALL, 12, "one pixel"), ""),
        ("SSIM, 5×3×1080×1920", partial(ssim, (5, 3, 1080, 1920)), "1,100"),
        ("correlation, 160×192×224", partial(local_correlation, (1, 1, 160, 192, 224)), "360"),
        ("splat, 4×32×540×960", partial(splat, (4, 32, 540, 960)), "1,500"),
        ("the same, as a softmax", partial(softmax_splat, (4, 32, 540, 960)), ""),
        ("softmax, 2×35×540×960", partial(softmax_splat, (2, 35, 540, 960)), ""),
        ("softmax, 4×3×1080×1920", partial(softmax_splat, (4, 3, 1080, 1920)), ""),
        ("nine planes, 2¹⁹ points", partial(planes, 2**19), "4×"),
        ("hash grid, 2¹⁹ points", partial(hash_grid, 2**19), "4×"),
        ("hash grid, along rays", partial(hash_grid, 2**19, "rays"), ""),
        ("hash grid, all on one pixel", partial(hash_grid, 2**19, "one pixel"), ""),
    ),
    "cpu": (
        ("attention, encoder, batch 1", partial(attention, 1), "5×"),
        ("attention, decoder", partial(attention, 4, 300), "5×"),
        ("one lookup, 6×256×46×62", partial(lookups, SMALL, 1), "3×"),
        ("SSIM, 1×3×1080×1920", partial(ssim, (1, 3, 1080, 1920)), "20×"),
        ("correlation, 80×96×112", partial(local_correlation, (1, 1, 80, 96, 112)), ""),
        ("splat, 1×32×540×960", partial(splat, (1, 32, 540, 960)), ""),
        ("the same, as a softmax", partial(softmax_splat, (1, 32, 540, 960)), ""),
        ("nine planes, 2¹⁷ points", partial(planes, 2**17), ""),
        ("hash grid, 2¹⁷ points", partial(hash_grid, 2**17), ""),
    ),
}  # fmt: skip


def listed(results):
    return results if isinstance(results, list) else [results]


def step(function, inputs, seeds):
    results = listed(function(*inputs))
    return *results, *torch.autograd.grad(results, [x for x in inputs if x.requires_grad], seeds)


def contenders(job, on_gpu):
    found = {"ours": job.ours, "PyTorch": job.definition}
    if on_gpu and job.compiles:
        found["torch.compile"] = torch.compile(job.definition, dynamic=False)
    for name, use in job.others.items():
        if on_gpu and importlib.util.find_spec(name):
            found[name] = partial(use, importlib.import_module(name))
    return found


def check(name, job, seeds, steps):
    """In the mean square, since the slope jumps where a rounded point lands in another cell."""
    wide = [x.detach().float().requires_grad_(x.requires_grad) for x in job.inputs]
    expected = step(job.definition, wide, [x.float() for x in seeds])
    tolerance = max(1e-2, 4 * torch.finfo(job.inputs[0].dtype).eps)
    for side, work in steps.items():
        if side != "PyTorch" and not all(
            (x - y).norm() <= tolerance * y.norm() for x, y in zip(work(), expected, strict=True)
        ):
            raise SystemExit(f"{name}: the results of {side} differ")


def queued_clock(work):
    """The time of one of several calls, in which the host and the GPU overlap as in training."""
    torch.cuda.synchronize()
    began, calls = time.perf_counter(), 0
    while calls < 10 and time.perf_counter() < began + 0.005:
        work()
        calls += 1
    torch.cuda.synchronize()
    return (time.perf_counter() - began) / calls


def peak_megabytes(work):
    """Beyond the inputs and the seeds."""
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    work()
    return f"{(torch.cuda.max_memory_allocated() - before) / 1e6:,.0f}"


def measure(name, make_job, target, device):
    torch.manual_seed(0)
    with torch.device(device):
        job, on_gpu = make_job(), device != "cpu"
    seeds = [
        torch.randn(x.shape, dtype=x.dtype, device=device) for x in listed(job.ours(*job.inputs))
    ]
    steps = {
        side: partial(step, f, job.inputs, seeds) for side, f in contenders(job, on_gpu).items()
    }
    check(name, job, seeds, steps)
    seconds = interleaved(queued_clock if on_gpu else wall_clock, steps, warm_up=on_gpu)
    other = min(seconds.keys() - {"ours", "PyTorch"}, key=seconds.get, default=None)
    times = {side: f"{x * 1e6:,.0f}" for side, x in seconds.items()}
    ratio = min(seconds["PyTorch"], seconds.get(other, math.inf)) / seconds["ours"]
    cells = [name, times["PyTorch"], f"`{other}`" if other else "", times.get(other, "")]
    sides = ("PyTorch", other, "ours") if on_gpu else ()
    memory = [peak_megabytes(steps[side]) if side else "" for side in sides]
    return *cells, times["ours"], f"{ratio:.1f}×", target, *memory


def main():
    device, is_chosen = start("fused", __doc__)
    torch.set_num_threads(pb.get_num_threads())
    lines = (measure(*case, device) for case in CASES[device] if is_chosen(case[0]))
    columns = COLUMNS + MEMORY_COLUMNS * (device != "cpu")
    report(f"fused {device}", "Fused ops, forward and backward, in µs", columns, lines)


if __name__ == "__main__":
    main()
