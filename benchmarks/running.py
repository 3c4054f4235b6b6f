"""What the benchmark commands share."""

import os
import sys

# Without these, glibc returns large blocks to the system, and page faults slow PyTorch unfairly.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


def print_table(title, columns, lines):
    for number, cells in enumerate(lines):
        if number == 0:
            print(f"\n{title}\n\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
        print(f"| {' | '.join(cells)} |", flush=True)


def keep_freed_memory():
    """Starts the process again with those settings, unless it has them."""
    if any(os.environ.get(name) != value for name, value in KEEP_MEMORY.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_MEMORY)
