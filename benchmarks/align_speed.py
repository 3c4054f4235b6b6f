"""The time of `align` for a pair, for the next of another shape and as a command; and its memory.

It takes a folder of pairs of volumes (see `align_real`), each of its own shape.
"""

import argparse
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np

import pullback as pb
from benchmarks.align_real import read_pair
from benchmarks.align_tools import ours
from benchmarks.running import report
from pullback.align import align
from pullback.backends import get_device

COLUMNS = ("Case", "Ours", "Target")


def seconds_of(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def warm(pair, device):
    work = ours(pair, device)
    return f"{np.median([seconds_of(work) for _ in range(6)][1:]):.3f} s"


def command(folder, device, *options):
    with tempfile.TemporaryDirectory() as out:
        files = (folder / f"{side}.nii.gz" for side in ("fixed", "moving"))
        line = [sys.executable, "-m", "pullback", "align", *files, "--out", out, "--device", device]
        return seconds_of(
            lambda: subprocess.run([*line, *options], check=True, stdout=subprocess.DEVNULL)
        )


def memory(pair, side, device):
    """The most that the device's pool held, with both volumes stretched to a cube."""
    cubes = [
        x[np.ix_(*(np.arange(side) * size // side for size in x.shape))].astype(np.float32)
        for x in pair[:2]
    ]
    pb.empty_cache(device)
    pool = get_device(device).memory
    pool.most_reserved_bytes = pool.reserved_bytes
    align(*cubes, device=device)
    return f"{pool.most_reserved_bytes / side**3:.0f} B, {pool.most_reserved_bytes / 1e9:.1f} GB"


def rows(folders, device, sides):
    first, *others = map(read_pair, folders)
    targets = iter(("0.2 s", "0.3 s", "0.04 s", "3 s", "3 s") if device == "cuda" else [""] * 5)
    yield "A pair, host arrays in and out", warm(first, device), next(targets)
    times = ", ".join(f"{seconds_of(ours(pair, device)):.2f} s" for pair in others)
    yield "The next pairs, of other shapes", times, next(targets)
    yield "The motorcycle", warm(read_pair(None), device), next(targets)
    times = [command(folder, device) for folder in (folders[0], *folders)]
    yield "The whole command, run again", f"{times[1]:.2f} s", next(targets)
    yield "The same, for new shapes", ", ".join(f"{x:.2f} s" for x in times[2:]), next(targets)
    yield "The same, with `--no-report`", f"{command(folders[0], device, '--no-report'):.2f} s", ""
    for side in sides:
        yield f"Memory for each voxel, at {side}³", memory(first, side, device), "150 B"


def main():
    parser = argparse.ArgumentParser("python -m benchmarks.align_speed", description=__doc__)
    parser.add_argument("set", type=Path)
    parser.add_argument("--device", default="cpu")
    parser.add_argument("--sides", type=int, nargs="*", default=[256], help="of the cubes")
    arguments = parser.parse_args()
    folders = sorted({path.parent for path in arguments.set.rglob("fixed.*")})
    lines = rows(folders, arguments.device, arguments.sides)
    report(f"align speed {arguments.device}", "Time and memory", COLUMNS, lines)


if __name__ == "__main__":
    main()
