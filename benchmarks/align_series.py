"""The rate, error and peak memory of `stabilise` and of cohorts, as their numbers grow tenfold."""

import argparse
import importlib.util
import json
import multiprocessing
import os
import tempfile
import time
from pathlib import Path

import nibabel
import numpy as np
import tifffile
from skimage import data

import pullback as pb
from benchmarks.align_movies import about_middle, drift, filmed, misses
from benchmarks.align_pairs import brain, moved_brain
from benchmarks.align_sizes import run_command
from benchmarks.running import report

SHAPE = 512, 512
DISTINCT_FRAMES = 50
RIVAL_FRAMES = 100
MOVIE_COLUMNS = ("Run", "Frames a second", "Whole command", "Peak memory", "Worst corner")
COHORT_COLUMNS = ("Subjects", "Whole command", "For each", "Peak memory")


def there_and_back(items, count):
    return np.resize(np.concatenate([items, items[::-1]]), (count, *np.shape(items)[1:]))


def movie_rows(counts, options, folder):
    truth = about_middle(drift(DISTINCT_FRAMES, 2, 12, 1), SHAPE)
    scene = np.pad(data.camera() * 16.0, 32, "reflect")
    frames = np.uint16(np.clip([*filmed(scene, SHAPE, truth)], 0, None))
    path, out = folder / "movie.tif", folder / "out"
    for count in counts:
        tifffile.imwrite(path, there_and_back(frames, count), metadata={"axes": "TYX"})
        command = ["stabilise", path, "--out", out, "--force", *options]
        if count == counts[0]:
            run_command(command)  # It may have to compile.
        seconds, peak = run_command(command)
        rate = count / json.loads((out / "summary.json").read_text())["seconds"]
        error = misses(np.load(out / "fields.npz")["matrices"], there_and_back(truth, count), SHAPE)
        measures = f"{seconds:.1f} s", f"{peak / 1e9:.2f} GB", f"{error.max():.3f} px"
        yield f"pullback, {count:,} frames", f"{rate:,.0f}", *measures
    if importlib.util.find_spec("pystackreg"):
        yield rival_row(there_and_back(frames, RIVAL_FRAMES), there_and_back(truth, RIVAL_FRAMES))


def by_stackreg(reference, frame):
    from pystackreg import StackReg

    model = StackReg(StackReg.RIGID_BODY)
    model.register_transform(reference, frame)
    return model.get_matrix()


def rival_row(frames, truth):
    """It has one thread, so a process runs on each of our cores. It reads and writes no file."""
    with multiprocessing.get_context("spawn").Pool(pb.get_num_threads()) as pool:
        pairs = [(frames[DISTINCT_FRAMES // 2], frame) for frame in frames]
        pool.starmap(by_stackreg, pairs[: 2 * pb.get_num_threads()], 1)
        start = time.perf_counter()
        found = np.array(pool.starmap(by_stackreg, pairs, 1))
        rate = len(frames) / (time.perf_counter() - start)
    error = f"{misses(found, truth, SHAPE).max():.3f} px"
    return f"pystackreg, {len(frames)} frames", f"{rate:,.0f}", "", "", error


def cohort_rows(counts, options, folder):
    volume, affine = brain(2)
    pair = moved_brain(volume[::2, ::2, ::2], pixels=3)
    for name, voxels in ("fixed", pair.fixed), ("0", pair.moving):
        nibabel.Nifti1Image(voxels, affine @ np.diag([2, 2, 2, 1])).to_filename(
            folder / f"{name}.nii"
        )
    paths = [folder / f"{number}.nii" for number in range(max(counts))]
    for path in paths[1:]:
        os.link(paths[0], path)
    for number, count in enumerate([2, *counts]):  # The first may have to compile.
        images = folder / "fixed.nii", *paths[:count]
        out = folder / f"cohort {number}"
        seconds, peak = run_command(["align", *images, "--out", out, "--no-report", *options])
        if number:
            yield str(count), f"{seconds:.1f} s", f"{seconds / count:.2f} s", f"{peak / 1e9:.2f} GB"


def main():
    parser = argparse.ArgumentParser(
        "python -m benchmarks.align_series",
        description=f"{__doc__} Other options, such as --device=cuda, go to the commands.",
    )
    parser.add_argument("--frames", type=int, nargs="*", default=[200, 2000])
    parser.add_argument("--subjects", type=int, nargs="*", default=[4, 40])
    arguments, options = parser.parse_known_args()
    with tempfile.TemporaryDirectory() as folder:
        if arguments.frames:
            rows = movie_rows(arguments.frames, options, Path(folder))
            report(" ".join(["align movies", *options]), "Movies", MOVIE_COLUMNS, rows)
        if arguments.subjects:
            rows = cohort_rows(arguments.subjects, options, Path(folder))
            report(" ".join(["align cohorts", *options]), "Cohorts", COHORT_COLUMNS, rows)


if __name__ == "__main__":
    main()
