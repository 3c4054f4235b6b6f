"""The time and peak memory of the `pullback align` command, as its images grow."""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import PIL.Image
from scipy import ndimage

from benchmarks.align_pairs import brain, moved, moved_brain, picture
from benchmarks.running import KEEP_MEMORY, report

COLUMNS = ("Pair", "Megapixels", "Aligning", "Whole command", "Peak memory", "Error", "Folded")


def save_photographs(megapixels, folder):
    """`astronaut`, enlarged to 4:3, with `gravel` laid over it so that every scale has detail."""
    height = round((megapixels * 0.75e6) ** 0.5)
    shape = height, height * 4 // 3
    grain = np.pad(picture("gravel"), [(0, size) for size in shape], "symmetric")
    scene = ndimage.zoom(picture("astronaut"), np.divide(shape, 512), order=1)
    pair = moved(0.8 * scene + 0.2 * grain[: shape[0], : shape[1]], pixels=height / 50, turn=3)
    paths = folder / "fixed.png", folder / "moving.png"
    for path, grey in zip(paths, pair, strict=False):
        colour = np.dstack([grey.round().clip(0, 255).astype(np.uint8)] * 3)
        PIL.Image.fromarray(colour).save(path, compress_level=1)
    return pair, paths


def save_brains(millimetres, folder):
    volume, affine = brain(millimetres)
    pair = moved_brain(volume, pixels=24 / millimetres)
    paths = folder / "fixed.nii", folder / "moving.nii"
    for path, voxels in zip(paths, pair, strict=False):
        nibabel.Nifti1Image(voxels, affine).to_filename(path)
    return pair, paths


# Linux counts a parent's memory in its child's peak, so a small process stands between.
_MEASURE = """import resource, subprocess, sys
subprocess.run(sys.argv[1:], check=True, stdout=subprocess.DEVNULL)
print(resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss)"""


def run_command(arguments):
    """The seconds that `pullback` takes in a fresh process, and its peak memory in bytes."""
    command = [sys.executable, "-m", "pullback", *arguments]
    as_users_have_it = {key: value for key, value in os.environ.items() if key not in KEEP_MEMORY}
    start = time.perf_counter()
    kibibytes = subprocess.check_output(
        [sys.executable, "-c", _MEASURE, *command], env=as_users_have_it
    )
    return time.perf_counter() - start, int(kibibytes) * 1024


def measure(name, pair, paths, options):
    out = paths[0].parent / "out"
    seconds, peak = run_command(["align", *paths, "--out", out, "--force", *options])
    summary = json.loads((out / "summary.json").read_text())
    return (
        name,
        f"{pair.fixed.size / 1e6:.2f}",
        f"{summary['seconds']:.1f} s",
        f"{seconds:.1f} s",
        f"{peak / 1e9:.2f} GB",
        f"{pair.error(np.load(out / 'displacement.npy')):.2f} px",
        f"{summary['folded_share'] * 100:.2g}%",
    )


def rows(sizes, runs, options):
    for size in sizes:
        with tempfile.TemporaryDirectory() as folder:
            if size.endswith("mm"):
                name, files = f"MNI152, {size[:-2]} mm", save_brains(int(size[:-2]), Path(folder))
            else:
                name, files = f"Photographs, {size} MP", save_photographs(float(size), Path(folder))
            for _ in range(runs):
                yield measure(name, *files, options)


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.align_sizes",
        description=f"{__doc__} Other options, such as --device=cuda, go to the command.",
    )
    parser.add_argument("sizes", nargs="*", default=["0.75", "3", "12", "2mm", "1mm"])
    parser.add_argument("--runs", type=int, default=2, help="the first may have to compile")
    arguments, options = parser.parse_known_args()
    report(
        " ".join(["align sizes", *options]),
        "The command",
        COLUMNS,
        rows(arguments.sizes, arguments.runs, options),
    )


if __name__ == "__main__":
    main()
