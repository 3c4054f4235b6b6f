"""The accuracy, roughness, time and memory of `align` and its rivals, on real pairs.

Each folder that is given is a set: one pair, or folders of pairs (see `align_real`). The motorcycle
needs none. Rivals that are not installed are left out:
`pip install fireants antspyx itk-elastix opencv-python-headless`.
"""

import argparse
import importlib.util
import math
import multiprocessing
import os
import re
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import numpy as np

from benchmarks.align_real import read_pair, roughness
from benchmarks.align_tools import TOOLS
from benchmarks.running import report

COLUMNS = ("Pairs and tool", "Score", "Roughness", "Folded", "Time", "Memory")
ONE_THREAD = "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS"
LONG_SECONDS = 5
"""A rival that takes more on a CPU runs once. Others may have had to compile, and run again."""


def _resident(kind):
    return 1024 * int(re.search(rf"{kind}:\s+(\d+)", Path("/proc/self/status").read_text())[1])


def _device_bytes(tool, device):
    """What the tool's pool has held at most."""
    if tool == "pullback":
        from pullback.backends import get_device

        return get_device(device).memory.most_reserved_bytes
    import torch

    return torch.cuda.max_memory_reserved()


def measure(tool, folder, device):
    """In a process of its own. On a CPU, time is that of its one thread."""
    import pullback as pb

    pb.set_num_threads(1)
    clock = time.process_time if device == "cpu" else time.perf_counter
    pair, seconds = read_pair(folder), []
    work = TOOLS[tool][0](pair, device)
    Path("/proc/self/clear_refs").write_text("5")  # The peak starts again from here.
    before = _resident("VmRSS")
    for most in (math.inf, math.inf if tool == "pullback" or device != "cpu" else LONG_SECONDS, 1):
        if min(seconds, default=0) < most:
            start = clock()
            finish = work()
            seconds.append(clock() - start)
    memory = _resident("VmHWM") - before if device == "cpu" else _device_bytes(tool, device)
    found = finish()
    return pair.score(found), *roughness(pair, found), min(seconds), memory


def suits(tool, pair, device):
    if device != "cpu":
        return tool == "pullback" or (tool == "FireANTs" and not pair.is_flow)
    return tool == "pullback" or pair.is_flow == (tool == "OpenCV DIS")


def rows(name, folders, tools, device):
    first = read_pair(folders[0])
    for tool in (tool for tool in tools if suits(tool, first, device)):
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found = [process.submit(measure, tool, folder, device).result() for folder in folders]
        score, rough, folded, seconds, _ = np.mean(found, 0)
        yield (
            f"{name}, {tool}",
            f"{score:.3f} {first.unit}" if score < 1 else f"{score:.2f} {first.unit}",
            f"{rough:.2f}",
            f"{folded * 100:.2g}%",
            f"{seconds:.3g} s",
            f"{found[0][-1] / 1e9:.2f} GB",
        )


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.align_rivals", description=__doc__)
    parser.add_argument("sets", nargs="*", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--only", default="", help="a pattern for the tools' names")
    arguments = parser.parse_args()
    os.environ |= dict.fromkeys(ONE_THREAD, "1")
    tools = [
        name
        for name, (_, module) in TOOLS.items()
        if re.search(arguments.only, name) and importlib.util.find_spec(module)
    ]
    sets = {x.name: sorted({y.parent for y in x.rglob("fixed.*")}) for x in arguments.sets}
    lines = (
        row
        for name, folders in (sets or {"motorcycle": [None]}).items()
        for row in rows(name, folders, tools, arguments.device)
    )
    report(f"align rivals {arguments.device}", "Means over each set's pairs", COLUMNS, lines)


if __name__ == "__main__":
    main()
