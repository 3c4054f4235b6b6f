"""Measures `pullback.torch` against PyTorch: `python -m benchmarks.bridge --device cuda`."""

import argparse
import contextlib
import functools
import importlib.util
import re
import statistics
import time

import numpy as np
import torch
import torch.nn.functional as F

import pullback as pb
import pullback.torch as pbt
from benchmarks import kernels, timing
from benchmarks.rows import ROWS, convolution, on_one_tensor
from benchmarks.running import keep_freed_memory, report

TARGETS = {
    "sample triplane": 4,
    "sample deformable attention": 3,
    "sample image": 1.2,
    "conv depthwise 31×31": 6,
}
PYTORCH = kernels.PyTorch()
FEATURES = (2, 64, 128, 128), (16, 64, 128, 128)
NO_TARGETS = (None, None)


def depthwise(name, batches, channels, spatial, side, **options):
    sizes = batches, (channels, channels), spatial, side
    return convolution(f"depthwise {name}", *sizes, NO_TARGETS, groups=channels, **options)


MORE_ROWS = [
    on_one_tensor("pad, reflect", lambda m, x: m.pad(x, (3,) * 4, "reflect"), FEATURES),
    on_one_tensor("pad, circular", lambda m, x: m.pad(x, (3,) * 4, "circular"), FEATURES),
    on_one_tensor("interpolate, area", lambda m, x: m.interpolate(x, 6, mode="area"), FEATURES),
    # The edges of the classes that `patch` takes.
    depthwise("3×3, stride 2", (8, 64), 96, (112, 112), 3, stride=2),
    depthwise("5×5, stride 2", (8, 64), 144, (56, 56), 5, stride=2),
    depthwise("3×3 at 14²", (16, 128), 576, (14, 14), 3),
    depthwise("7×7 at 7²", (16, 128), 768, (7, 7), 7),
    depthwise("7×7, small", (1, 2), 96, (56, 56), 7),
    depthwise("31, 1-D", (4, 32), 512, (1000,), 31),
    depthwise("11×11, 3 channels", (2, 16), 3, (512, 512), 11),
    convolution("9×9×9, 1 channel", (1, 1), (1, 1), (96,) * 3, 9, NO_TARGETS, (48,) * 3),
]
SPEED_COLUMNS = ("Case", "PyTorch", "Bridge", "Ratio", "Target", "`patch` takes it")
HOST_COLUMNS = ("Call", "PyTorch", "Function", "Patched", "Most added")
TRAINING_COLUMNS = ("Training twice", "Weights that differ", "Largest difference")


def is_bridged(row):
    is_offered = re.match("sample|interpolate|pad|conv|roi_align|deform", row.name)
    has_rival = not row.first_order and (not row.needs or importlib.util.find_spec(row.needs))
    return is_offered and has_rival


def speed(row, device, dtype, layout="first"):
    """Both libraries get tensors in one layout, and any repacking is counted."""
    on_gpu = device != "cpu"
    dtype = dtype or (row.gpu_dtype if on_gpu else torch.float32)
    torch.manual_seed(0)
    with torch.device(device):
        inputs = [x.to(dtype) for x in row.inputs(on_gpu)]
    inputs[: row.images] = (kernels.laid_out(x, layout) for x in inputs[: row.images])
    leaves = [x.requires_grad_() for x in inputs[: len(inputs) - row.constants]]
    with pbt.patch() as patch:
        dout = torch.randn_like(row.function(PYTORCH, *inputs))

    def step(m):
        out = row.function(m, *inputs)
        return out, *torch.autograd.grad(out, leaves, dout)

    assert layout == "last" or all(x.is_contiguous() for x in step(pbt))
    kernels.check(row, step(pbt), step(PYTORCH))
    steps = {m: functools.partial(step, m) for m in (PYTORCH, pbt)}
    seconds = timing.interleaved(timing.cuda_clock if on_gpu else timing.wall_clock, steps)
    target = f"{TARGETS[row.name]}×" if on_gpu and row.name in TARGETS else ""
    times, ratio = map(kernels.microseconds, seconds.values()), seconds[PYTORCH] / seconds[pbt]
    return row.name, *times, f"{ratio:.2f}×", target, "yes" if patch.taken else "no"


DENSE = torch.nn.Conv2d(8, 8, 3)


def sample(m, x, grid):
    return m.grid_sample(x, grid, align_corners=False)


def dense(m, x, weight):
    return DENSE._conv_forward(x, weight, None) if m is F else m.conv2d(x, weight)


HOST_CALLS = {
    "grid_sample": (sample, [(1, 3, 8, 8), (1, 8, 8, 2)]),
    "grid_sample, 256²": (sample, [(1, 3, 256, 256), (1, 256, 256, 2)]),  # It sorts its points.
    "interpolate": (lambda m, x: m.interpolate(x, scale_factor=2, mode="bilinear"), [(1, 3, 8, 8)]),
    "pad": (lambda m, x: m.pad(x, (1, 1, 1, 1), "reflect"), [(1, 3, 8, 8)]),
    "conv2d": (lambda m, x, w: m.conv2d(x, w, padding=3, groups=2), [(1, 2, 8, 8), (2, 1, 7, 7)]),
    "nn.Conv2d, dense": (dense, [(1, 8, 8, 8), (8, 8, 3, 3)]),
}


def host_seconds(function, m, inputs, calls=20, rounds=12):
    """The time for which the host is busy in a forward call, and in a backward one."""
    forward, backward = [], []
    douts = [torch.randn_like(function(m, *inputs))] * calls
    for _ in range(rounds):
        if inputs[0].is_cuda:
            torch.cuda.synchronize()
        start = time.perf_counter()
        outs = [function(m, *inputs) for _ in range(calls)]
        middle = time.perf_counter()
        torch.autograd.grad(outs, inputs, douts)  # One run of the engine, as in a model.
        backward.append((time.perf_counter() - middle) / calls)
        forward.append((middle - start) / calls)
        del outs
    return statistics.median(forward), statistics.median(backward)


def host_time(device):
    """With no waiting for a GPU. A CPU's time includes the kernels, so it takes tiny tensors."""
    for name, (function, shapes) in HOST_CALLS.items():
        if device == "cpu" and max(shapes[0]) > 8:
            continue
        inputs = [torch.randn(shape, device=device, requires_grad=True) for shape in shapes]
        turns = []
        for _ in range(timing.ROUNDS):
            turns.append([host_seconds(function, m, inputs) for m in (F, pbt)])
            with pbt.patch():
                turns[-1].append(host_seconds(function, F, inputs))
        for label, (theirs, *ours) in zip(
            ("forward", "backward"), np.median(turns, 0).T, strict=True
        ):
            yield (
                f"{name}, {label}",
                *map(kernels.microseconds, (theirs, *ours, max(ours) - theirs)),
            )


class Aligner(torch.nn.Module):
    """Predicts a coarse flow, enlarges it, and warps one image's features towards the other's."""

    def __init__(self):
        super().__init__()
        self.features = torch.nn.Conv2d(3, 16, 3, padding=1)
        self.flow = torch.nn.Conv2d(32, 2, 8, stride=4, padding=2)
        self.colours = torch.nn.Conv2d(16, 3, 3, padding=1)

    def forward(self, moving, fixed):
        features = self.features(moving).relu()
        flow = self.flow(torch.cat([features, self.features(fixed).relu()], 1))
        flow = F.interpolate(flow, scale_factor=4, mode="bilinear")
        steps = torch.linspace(-1, 1, moving.shape[-1], device=moving.device)
        grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1) + flow.movedim(1, -1)
        return self.colours(F.grid_sample(features, grid, align_corners=True))


def train(device, steps=30):
    """The weights after training from a fixed seed, with cuDNN deterministic."""
    torch.manual_seed(0)
    model = Aligner().to(device)
    optimizer = torch.optim.Adam(model.parameters(), 3e-3)
    images = F.avg_pool2d(torch.rand(8, 3, 68, 68, device=device), 5, 1)
    with torch.backends.cudnn.flags(enabled=True, benchmark=False, deterministic=True):
        for step in range(steps):
            optimizer.zero_grad()
            F.mse_loss(model(images.roll(step % 5, -1), images), images).backward()
            optimizer.step()
    return torch.nn.utils.parameters_to_vector(model.parameters()).detach()


def train_twice(device):
    for name, context in (("Without the patch", contextlib.nullcontext), ("With it", pbt.patch)):
        with context():
            gap = (train(device) - train(device)).abs()
        yield name, f"{gap.count_nonzero():,} of {len(gap):,}", f"{gap.max():.2g}"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.bridge", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", default="", help="a regular expression: cases, host or training")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"))
    parser.add_argument("--channels", choices=kernels.LAYOUTS, default="first")
    options = parser.parse_args()
    keep_freed_memory()
    torch.set_num_threads(pb.get_num_threads())
    torch.backends.cudnn.benchmark = True
    device, dtype = options.device, options.dtype and getattr(torch, options.dtype)
    print(f"{device}, {pb.get_num_threads()} threads, PyTorch {torch.__version__}")
    rows = filter(is_bridged, [*ROWS, *MORE_ROWS])
    chosen = (row for row in rows if re.search(options.only, row.name))
    layout = "channels last" if options.channels == "last" else None
    setting = " ".join(filter(None, (device, options.dtype, layout)))
    lines = (speed(row, device, dtype, options.channels) for row in chosen)
    report(f"bridge {setting}", "Forward and backward, in µs", SPEED_COLUMNS, lines)
    if re.search(options.only, "host"):
        report(
            f"bridge host {device}", "Host time of a call, in µs", HOST_COLUMNS, host_time(device)
        )
    if re.search(options.only, "training"):
        report(
            f"bridge training {device}", "Reproducibility", TRAINING_COLUMNS, train_twice(device)
        )


if __name__ == "__main__":
    main()
