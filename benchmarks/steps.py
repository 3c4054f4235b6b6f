"""Whole jobs and overheads: the main job, its first run, and a tiny op."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from skimage import data

import pullback as pb
from benchmarks import first_calls, timing, torch_align
from pullback.align.options import Options
from pullback.align.solver import dense
from pullback.compiler import store

COLUMNS = ("Case", "PyTorch", "Ours", "Ratio", "Target")
_TINY_CALLS = 2000
_STEPS, _STEP_SIZE = 10, 0.01


def align_example(device):
    """The optimisation alone, with warm caches, against PyTorch's quickest variant of it."""
    *_, disparity = data.stereo_motorcycle()
    ours, theirs = torch_align.example_layers(device)

    def run_theirs(variant):
        return torch_align.displacement(*theirs, variant)

    def warm_time(variant):
        return min(timing.wall_clock(lambda: run_theirs(variant)) for _ in range(2))

    contenders = {
        "torch": functools.partial(run_theirs, min(torch_align.VARIANTS, key=warm_time)),
        "ours": lambda: torch_align.displacement(*ours),
    }
    fields = {name: work() for name, work in contenders.items()}
    known = np.isfinite(disparity)
    errors = {name: np.hypot(x + disparity, y)[known].mean() for name, (x, y) in fields.items()}
    if not abs(errors["ours"] - errors["torch"]) < 0.15:
        raise SystemExit(f"align: the two libraries' errors differ: {errors}")
    seconds = timing.interleaved(timing.wall_clock, contenders, warm_up=False)
    cells = (f"{seconds[name]:.2f} s, {errors[name]:.2f} px" for name in contenders)
    target = {"cpu": "1.5×", "cuda": "1×"}.get(device, "")
    return "align the motorcycle", *cells, f"{seconds['torch'] / seconds['ours']:.2f}×", target


def align_step(device):
    """One dense step at the motorcycle's full size. PyTorch has each variant, and compiles two."""
    ours, theirs = torch_align.example_layers(device)
    start = np.random.default_rng(0).normal(0, 0.1, (1, 2, *ours[0].grid.shape)).astype(np.float32)
    place = theirs[0].values.device

    def stepper(optimiser, loss):
        def step():
            optimiser.zero_grad()
            (value := loss()).backward()
            optimiser.step()
            return value.detach()

        return step

    def torch_step(variant, compiled=False):
        with torch_align.on_pytorch(variant):
            level = dense.Level(*theirs, np.eye(3), torch.tensor(start, device=place), Options())
        optimiser = torch.optim.Adam([level.increment], _STEP_SIZE, fused=True)
        return stepper(optimiser, torch.compile(level.loss) if compiled else level.loss)

    def clock(step):
        return timing.wall_clock(lambda: [step() for _ in range(_STEPS)][-1].item()) / _STEPS

    level = dense.Level(*ours, np.eye(3), pb.tensor(start, device=device), Options())
    step = stepper(pb.optim.Adam([level.increment], _STEP_SIZE), level.loss)
    compiled, losses = pb.jit(step), []
    first_seconds = timing.wall_clock(lambda: losses.append(compiled().item()))
    eager = {variant: torch_step(variant) for variant in torch_align.VARIANTS}
    losses += [work().item() for work in eager.values()]
    quickest = min(eager, key=lambda variant: clock(eager[variant]))
    contenders = {"ours": compiled, "eager": eager[quickest]}
    # Shifted adds are what the compiler can fuse.
    for variant in dict.fromkeys([quickest, torch_align.VARIANTS[-1]]):
        contenders[variant] = torch_step(variant, compiled=True)
        losses.append(contenders[variant]().item())
    if not np.allclose(losses, losses[0], rtol=0, atol=2e-3):
        raise SystemExit(f"align: the first losses differ: {losses}")
    seconds = timing.interleaved(clock, contenders)
    own, plain = seconds.pop("ours"), seconds.pop("eager")
    best = min(seconds.values())
    return (
        "align, one step",
        f"{plain * 1e3:.2f} ms, or {best * 1e3:.2f} ms compiled",
        f"{own * 1e3:.2f} ms, the first {first_seconds:.1f} s",
        f"{min(plain, best) / own:.2f}×",
        {"cpu": "1.5×", "cuda": "2×"}.get(device, ""),
    )


def first_run(device):
    """How much longer the command's alignment takes with an empty kernel cache."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "pullback", "align", "--example", "--force"]
        command += ["--device", device, "--out", folder]
        caches = dict.fromkeys(("PULLBACK_CACHE_DIR", "CUDA_CACHE_PATH"), f"{folder}/cache")
        seconds = []
        for _ in range(2):
            subprocess.run(command, env=os.environ | caches, check=True, capture_output=True)
            seconds.append(json.loads(Path(folder, "summary.json").read_text())["seconds"])
    ours = f"{seconds[0] - seconds[1]:.1f} s ({seconds[0]:.1f} s, then {seconds[1]:.1f} s)"
    return "align, compiling on a first run", "", ours, "", "under 10 s"


def tiny_op(device):
    """Adding two tensors of 16 elements that require gradients."""

    def repeat(x, wait):
        for _ in range(_TINY_CALLS):
            _ = x + x
        wait()

    theirs = torch.ones(16, device="cpu" if device == "cpu" else "cuda", requires_grad=True)
    ours = pb.ones(16, device=device, requires_grad=True)
    contenders = {
        "torch": lambda: repeat(theirs, torch.cuda.synchronize if theirs.is_cuda else lambda: None),
        "ours": lambda: repeat(ours, pb.synchronize),
    }
    seconds = timing.interleaved(timing.wall_clock, contenders)
    times = (f"{seconds[name] / _TINY_CALLS * 1e6:.1f} µs" for name in contenders)
    return "tiny op", *times, f"{seconds['torch'] / seconds['ours']:.2f}×", "under 25 µs"


@mock.patch.object(store, "is_open", False)
def compile_time(device):
    """The first call of a training step, by the size of its graph: the quickest of three."""

    def first_call(layers):
        step, x = first_calls.residual_step(device, layers)
        nodes = len(pb.trace(step, x).nodes)
        step, x = first_calls.residual_step(device, layers)
        return nodes, timing.wall_clock(lambda: pb.jit(step)(x))

    found = [min(first_call(layers) for _ in range(3)) for layers in (33, 333)]
    ours = ", ".join(f"{seconds:.2f} s for {nodes:,} nodes" for nodes, seconds in found)
    return "jit, first call", "", ours, "", "in proportion"


def stored_program(device):
    """The first call of that step, at 500 nodes, in a later process: the quickest of three."""
    command = [sys.executable, "-m", "benchmarks.first_calls", device]
    with tempfile.TemporaryDirectory() as folder:
        environment = os.environ | {"PULLBACK_CACHE_DIR": folder}
        cold, *warm = (float(subprocess.check_output(command, env=environment)) for _ in range(4))
    ours = f"{min(warm) * 1e3:.0f} ms, after {cold * 1e3:,.0f} ms in the first"
    return "jit, beyond tracing, in a later process", "", ours, "", "under 40 ms"


def new_size(name, device):
    """A step at four sizes that it has not seen: the median, and the kernels that each added."""
    seconds, kernels = first_calls.at_new_sizes(name, device)
    ours = f"{np.median(seconds) * 1e3:.0f} ms; {', '.join(map(str, kernels))} new kernels"
    return f"jit, beyond tracing, {name} at a new size", "", ours, "", "under 20 ms; none"


def halo_search(_):
    """Choosing the tiles of a 3-D U-Net's convolutions for an H100, which need not be here."""
    seconds = first_calls.halo_searches()
    ours = f"{np.mean(seconds) * 1e3:.2f} ms, and at most {max(seconds) * 1e3:.2f} ms"
    return "the search for a halo tile", "", ours, "", "under 1 ms"


STEPS = {
    "compile time": compile_time,
    "stored program": stored_program,
    **{f"new size, {name}": functools.partial(new_size, name) for name in first_calls.SIZED},
    "halo search": halo_search,
    "align step": align_step,
    "align the motorcycle": align_example,
    "align first run": first_run,
    "tiny op": tiny_op,
}
