"""Prints the benchmark tables, in Markdown: `python -m benchmarks --device cpu`."""

import argparse
import os
import re
import sys

# Without these, glibc returns large blocks to the system, and page faults slow PyTorch unfairly.
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": "8000000000"}


def print_table(title, columns, lines):
    for number, cells in enumerate(lines):
        if number == 0:
            print(f"\n{title}\n\n| {' | '.join(columns)} |\n|---|{'--:|' * (len(columns) - 1)}")
        print(f"| {' | '.join(cells)} |", flush=True)


def main():
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("--device", choices=("cpu", "cuda", "webgpu"), default="cpu")
    parser.add_argument("--only", default="", help="a regular expression for the cases' names")
    parser.add_argument("--dtype", choices=("float32", "float16", "bfloat16"))
    options = parser.parse_args()
    if any(os.environ.get(name) != value for name, value in KEEP_MEMORY.items()):
        os.execve(sys.executable, sys.orig_argv, os.environ | KEEP_MEMORY)

    import torch

    import pullback as pb
    from benchmarks import kernels, steps
    from benchmarks.rows import ROWS

    torch.set_num_threads(pb.get_num_threads())
    torch.backends.cudnn.benchmark = True
    torch.backends.cudnn.allow_tf32 = False  # Our float32 kernels keep every bit, too.
    print(f"{options.device}, {pb.get_num_threads()} threads, PyTorch {torch.__version__}")
    rows = [row for row in ROWS if re.search(options.only, row.name)]
    title = "Forward and backward, in µs"
    if options.device == "webgpu":
        print_table(title, kernels.WEBGPU_COLUMNS, map(kernels.against_our_cuda, rows))
    else:
        dtype = options.dtype and getattr(torch, options.dtype)
        lines = (kernels.against_pytorch(row, options.device, dtype) for row in rows)
        print_table(title, kernels.COLUMNS, lines)
    chosen = (step for name, step in steps.STEPS.items() if re.search(options.only, name))
    print_table("Whole jobs", steps.COLUMNS, (step(options.device) for step in chosen))


main()
