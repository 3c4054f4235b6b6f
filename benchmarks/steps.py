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

import pullback as pb
from benchmarks import first_calls, timing
from pullback.compiler import store

COLUMNS = ("Case", "PyTorch", "Ours", "Ratio", "Target")
_TINY_CALLS = 2000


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
    target = "0.77×" if device == "cpu" else "under 25 µs"
    return "tiny op", *times, f"{seconds['torch'] / seconds['ours']:.2f}×", target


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
    "align first run": first_run,
    "tiny op": tiny_op,
}
