"""Whole training steps: `python -m benchmarks.models --device cuda`.

Each contender has a process of its own, so that its first step meets empty caches and its memory
can be told apart. They start from the same weights and data, and are then timed in turns. On a GPU
the networks run under bfloat16 autocast; on the CPU all is float32, at a smaller size.

Memory is all that our pool holds in the third step, against the most that PyTorch has allocated at
once in it. On the CPU it is the growth of the process's peak.
"""

import argparse
import contextlib
import functools
import importlib
import itertools
import multiprocessing
import os
import resource
import statistics
import tempfile
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from benchmarks import registration
from benchmarks.registration import functions
from benchmarks.running import keep_freed_memory, report
from examples.models import resnet18, unet

SIDES = ("ours", "eager", "compiled", "graphed")
"""The last two are `torch.compile`, without and with CUDA graphs."""
LAYOUTS = ("channels-last", "channels-first")
COLUMNS = ("Contender", "Step, ms", "First step, s", "Memory, GB", "Loss at steps 1 and 3")
SUMMARY_COLUMNS = ("Step", "Eager", "Compiled", "With graphs", "Ours", "Ratio", "Target",
                   "First step, compiled / ours", "Memory, PyTorch's least / ours")  # fmt: skip
CACHES = ("PULLBACK_CACHE_DIR", "CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR")
ROUNDS = 3


class Job(NamedTuple):
    build: Callable
    """`build(library, on_gpu)` gives the model."""
    draw: Callable
    """`draw(rng, on_gpu)` gives a batch, as NumPy arrays."""
    make_loss: Callable
    """`make_loss(library, model, *batch)` gives the loss as a function of a batch."""
    make_optimizer: Callable
    """`make_optimizer(library, parameters)`."""
    targets: tuple
    """The ratios that we aim for, on a CPU and on an H100."""
    is_mixed: bool = True


def adam(name, rate, library, parameters):
    return getattr(library.optim, name)(parameters, rate, fused=True)


def draw_images(rng, on_gpu):
    count = 128 if on_gpu else 8
    return rng.standard_normal((count, 3, 224, 224), np.float32), rng.integers(0, 1000, count)


def classification(library, model, *_):
    return lambda images, labels: functions(library).cross_entropy(model(images), labels)


def draw_volumes(rng, on_gpu):
    return (rng.random((1, 2, *((160, 192, 224) if on_gpu else (48, 56, 64))), np.float32),)


def warp_prediction(library, model, pair):
    warp, scale = registration.make_warp(library, pair)

    def compute_loss(pair):
        field = model(pair).float()
        mismatch = functions(library).mse_loss(warp(pair[:, :1], field * scale), pair[:, 1:])
        return mismatch + 0.01 * sum(field.diff(dim=axis).square().mean() for axis in (2, 3, 4))

    return compute_loss


JOBS = {
    "registration": Job(
        registration.velocity_field,
        registration.draw_pair,
        registration.make_loss,
        functools.partial(adam, "Adam", 0.05),
        (12.0, 4.0),
        is_mixed=False,
    ),
    "unet": Job(
        lambda library, _: unet(library, 3),
        draw_volumes,
        warp_prediction,
        functools.partial(adam, "Adam", 1e-4),
        (1.1, 1.5),
    ),
    "resnet": Job(
        lambda library, _: resnet18(library),
        draw_images,
        classification,
        functools.partial(adam, "AdamW", 1e-4),
        (1.0, 0.8),
    ),
}


def same_weights(library, model, rng):
    """Gives each library's model the same numbers, at the scale that it would start with."""
    state = model.state_dict()
    for name, x in state.items():
        if name.endswith("weight") and x.ndim > 1:
            values = rng.uniform(-1, 1, tuple(x.shape)) / np.sqrt(x.numel() / len(x))
            state[name] = library.tensor(values.astype(np.float32))
        elif name.endswith("bias"):
            state[name] = library.zeros_like(x)
    model.load_state_dict(state)


def make_step(job, side, layout, blur, device):
    """A function that trains for one step and returns the loss."""
    library = importlib.import_module("pullback" if side == "ours" else "torch")
    rng, on_gpu = np.random.default_rng(0), device != "cpu"
    model = job.build(library, on_gpu)
    same_weights(library, model, rng)
    images, *others = (library.tensor(x, device=device) for x in job.draw(rng, on_gpu))
    model.to(device)
    if layout == "channels-last":
        is_3d = side != "ours" and images.ndim == 5
        order = library.channels_last_3d if is_3d else library.channels_last
        images = images.contiguous(memory_format=order)
        model.to(memory_format=order)
    optimizer, options = (
        job.make_optimizer(library, model.parameters()),
        {"blur": blur} if blur else {},
    )
    compute_loss = job.make_loss(library, model, images, *others, **options)
    if side != "ours":
        library.backends.cudnn.benchmark = True
    if side in ("compiled", "graphed"):
        mode = "reduce-overhead" if side == "graphed" else None
        compute_loss = library.compile(compute_loss, mode=mode)

    def step(*batch):
        optimizer.zero_grad()
        with library.autocast(device, library.bfloat16, enabled=on_gpu and job.is_mixed):
            loss = compute_loss(*batch)
        loss.backward()
        optimizer.step()
        return loss.detach()

    return functools.partial(library.jit(step) if side == "ours" else step, images, *others)


def peak_resident_bytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024


def serve(parent, name, side, layout, blur, options):
    """Runs in a contender's process: reports its first steps, and then times it on request."""
    library = importlib.import_module("pullback" if side == "ours" else "torch")
    resident, device = peak_resident_bytes(), options.device
    parent.send("imported")
    parent.recv()  # All import at once, but each has the machine to itself for its first steps.
    step = make_step(JOBS[name], side, layout, blur, device)
    start = time.perf_counter()
    first_loss = step().item()
    first_seconds = time.perf_counter() - start
    step()
    if side == "ours":
        library.backends.get_device(device).memory.release_unused()  # What setting up left.
    elif device != "cpu":
        library.cuda.reset_peak_memory_stats()  # cuDNN's search for kernels does not count.
    losses = first_loss, step().item()
    if device == "cpu":
        memory = peak_resident_bytes() - resident
    elif side == "ours":
        memory = library.backends.get_device(device).memory.reserved_bytes
    else:
        # A CUDA graph's own pool is reserved, and counts as allocated only as it is recorded.
        peak = "max_memory_reserved" if side == "graphed" else "max_memory_allocated"
        memory = getattr(library.cuda, peak)()
    if side == "ours" and options.profile:
        with library.profile():
            step()
    parent.send((first_seconds, memory, losses))
    while count := parent.recv():
        step().item()
        start = time.perf_counter()
        for _ in range(count):
            loss = step()
        loss.item()
        parent.send((time.perf_counter() - start) / count)


@contextlib.contextmanager
def contender(name, key, options):
    """The end of a pipe to a process that `serve`s."""
    context = multiprocessing.get_context("spawn")
    near, far = context.Pipe()
    process = context.Process(target=serve, args=(far, name, *key, options))
    with tempfile.TemporaryDirectory() as folder:
        if not options.warm:
            os.environ.update({cache: f"{folder}/{cache}" for cache in CACHES})
        process.start()
        far.close()
        try:
            yield near
            near.send(0)
            process.join(1)
        finally:
            process.kill()


def contenders(name, options):
    """Each as its side, its layout, and its way to blur if the job has any."""
    for side, layout in itertools.product(options.sides, options.layouts):
        if side == "graphed" and options.device == "cpu":
            continue
        blurs = registration.BLURS[:1] if side == "ours" else options.blurs
        yield from ((side, layout, blur) for blur in (blurs if name == "registration" else [None]))


def compare(name, options):
    on_gpu, pipes, firsts = options.device != "cpu", {}, {}
    with contextlib.ExitStack() as stack:
        for key in contenders(name, options):
            pipes[key] = stack.enter_context(contender(name, key, options))
        for pipe in pipes.values():
            pipe.recv()
        for key, pipe in pipes.items():
            pipe.send("begin")
            firsts[key] = pipe.recv()
        samples = {key: [] for key in pipes}
        for _, (key, pipe) in itertools.product(range(ROUNDS), pipes.items()):
            pipe.send(10 if on_gpu else 1)
            samples[key].append(pipe.recv())
    seconds = {key: statistics.median(times) for key, times in samples.items()}
    lines = (
        (", ".join(filter(None, key)), f"{seconds[key] * 1e3:.2f}", f"{first:.1f}",
         f"{memory / 1e9:.2f}", f"{losses[0]:.4f}, {losses[1]:.4f}")
        for key, (first, memory, losses) in firsts.items()
    )  # fmt: skip
    report(f"{name} {options.device}", name, COLUMNS, lines)
    losses = np.array([first[2] for first in firsts.values()])
    if not np.allclose(losses, losses[0], rtol=0.02 if on_gpu else 0.002):
        raise SystemExit(f"{name}: the contenders' losses differ")
    if {"ours"} < {side for side, *_ in seconds}:
        row = summary(name, seconds, firsts, on_gpu)
        report(f"steps {options.device}", "Each side at its best", SUMMARY_COLUMNS, [row])


def summary(name, seconds, firsts, on_gpu):
    def least(figures, *sides):
        return min((x for (side, *_), x in figures.items() if side in sides), default=None)

    starts, memory = ({key: first[at] for key, first in firsts.items()} for at in (0, 1))
    times = (least(seconds, side) for side in (*SIDES[1:], "ours"))
    compiling = least(starts, "compiled", "graphed")
    return (
        name,
        *("" if taken is None else f"{taken * 1e3:.2f} ms" for taken in times),
        f"{least(seconds, *SIDES[1:]) / least(seconds, 'ours'):.2f}×",
        f"{JOBS[name].targets[on_gpu]:g}×",
        f"{'-' if compiling is None else f'{compiling:.1f}'} / {least(starts, 'ours'):.1f} s",
        f"{least(memory, *SIDES[1:]) / 1e9:.2f} / {least(memory, 'ours') / 1e9:.2f} GB",
    )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.models", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--models", nargs="+", choices=JOBS, default=list(JOBS))
    parser.add_argument("--sides", nargs="+", choices=SIDES, default=SIDES)
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=LAYOUTS)
    parser.add_argument(
        "--blurs", nargs="+", choices=registration.BLURS, default=registration.BLURS
    )
    parser.add_argument("--warm", action="store_true", help="keep the caches of compiled kernels")
    parser.add_argument("--profile", action="store_true", help="print the time of our kernels")
    options = parser.parse_args()
    keep_freed_memory()
    for name in options.models:
        compare(name, options)


if __name__ == "__main__":
    main()
