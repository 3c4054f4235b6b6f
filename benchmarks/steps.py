"""Whole jobs and overheads: the main job, its first run, and a tiny op."""

import functools
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import torch
from skimage import data

import pullback as pb
from benchmarks import timing, torch_align

COLUMNS = ("Case", "PyTorch", "Ours", "Ratio", "Target")
_TINY_CALLS = 2000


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


def compile_time(device):
    """The first call of a training step, by the size of its graph. Its kernels are on disk."""

    def first_call(layers):
        weights = [pb.randn(16, 16, device=device, requires_grad=True) for _ in range(layers)]
        optimiser = pb.optim.Adam(weights)

        def step(x):
            for weight in weights:
                x = x + 0.1 * (x @ weight).tanh()
            x.square().mean().backward()
            optimiser.step()
            return weights

        x = pb.randn(8, 16, device=device)
        nodes = len(pb.trace(step, x).nodes)
        optimiser.zero_grad()
        return nodes, timing.wall_clock(lambda: pb.jit(step)(x))

    found = [first_call(layers) for layers in (33, 333, 33, 333)][2:]
    ours = ", ".join(f"{seconds:.2f} s for {nodes:,} nodes" for nodes, seconds in found)
    return "jit, first call", "", ours, "", "in proportion"


STEPS = {
    "compile time": compile_time,
    "align the motorcycle": align_example,
    "align first run": first_run,
    "tiny op": tiny_op,
}
