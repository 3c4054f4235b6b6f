"""What the benchmark commands share."""

import functools
import importlib.metadata
import os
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

    processor = f"{pb.get_num_threads()} threads of {get_device('cpu').model}"
    hardware = f"{get_device('cuda').model} beside {processor}" if on_gpu else processor
    return f"{hardware}, PyTorch {importlib.metadata.version('torch').partition('+')[0]}"


def keep_freed_memory():
    """Starts the process again with those settings, unless it has them."""
    if any(os.environ.get(name) != value for name, value in KEEP_MEMORY.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_MEMORY)
