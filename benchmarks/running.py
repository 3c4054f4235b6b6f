"""What the benchmark commands share."""

import argparse
import functools
import importlib.metadata
import os
import re
import sys

from benchmarks.results import LATEST, add_results, heading, line

# Without these, glibc returns large blocks to the system, and page faults slow PyTorch unfairly.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


def report(name, title, columns, lines):
    """Prints a table row by row, and keeps it under `name` in the file of results."""
    for number, cells in enumerate(lines):
        if number == 0:
            print(f"\n{title}\n\n{heading(columns)}")
        print(line(cells), flush=True)
        row = dict(zip(columns, cells, strict=True))
        add_results(LATEST, {name: {"machine": machine("cuda" in name), "rows": [row]}})


@functools.cache
def machine(on_gpu):
    """The hardware, and the rival's version."""
    import pullback as pb
    from pullback.backends import get_device

    threads = pb.get_num_threads()
    processor = f"{threads} thread{'s' * (threads > 1)} of {get_device('cpu').model}"
    hardware = f"{get_device('cuda').model} beside {processor}" if on_gpu else processor
    return f"{hardware}, PyTorch {importlib.metadata.version('torch').partition('+')[0]}"


def start(name, description):
    """Sets PyTorch to strict float32, and gives the device and a test of a case's name."""
    parser = argparse.ArgumentParser(f"python -m benchmarks.{name}", description=description)
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    options = parser.parse_args()
    keep_freed_memory()
    import torch

    torch.backends.cudnn.benchmark, torch.backends.cudnn.allow_tf32 = True, False
    return options.device, re.compile(options.only).search


def keep_freed_memory():
    """Starts the process again with those settings, unless it has them."""
    if any(os.environ.get(name) != value for name, value in KEEP_MEMORY.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_MEMORY)
