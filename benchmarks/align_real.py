"""Real pairs with known answers, from a folder that the user supplies.

A pair is a folder with `fixed.*`, `moving.*` and one kind of answer:

- `fixed_labels.nii.gz` and `moving_labels.nii.gz`;
- `fixed_points_lps.txt` and `moving_points_lps.txt`, with a point in mm on each line;
- `fixed.csv` and `moving.csv`, with a heading, and then a number, x and y on each line;
- `flow.flo`, in Middlebury's format.
"""

from collections.abc import Callable
from typing import NamedTuple

import nibabel
import numpy as np
import PIL.Image
from nibabel.affines import apply_affine
from scipy import ndimage

from benchmarks.align_pairs import Known, motorcycle
from pullback.align.mapping import determinant


class Real(NamedTuple):
    fixed: np.ndarray
    moving: np.ndarray
    fixed_affine: np.ndarray | None
    moving_affine: np.ndarray | None
    score: Callable[[np.ndarray], float]
    """Of a displacement."""
    unit: str
    region: np.ndarray | None = None
    """Where roughness counts, if not everywhere."""
    is_flow: bool = False


def _read(path):
    if ".nii" in path.suffixes:
        image = nibabel.load(path)
        return np.asarray(image.dataobj), image.affine
    return np.asarray(PIL.Image.open(path).convert("RGB")), None


def _moved(indices, displacement):
    shifts = [ndimage.map_coordinates(x, indices.T, order=1) for x in displacement[::-1]]
    return indices + np.transpose(shifts)


def _flow(known):
    return Real(known.fixed, known.moving, None, None, known.error, "px", is_flow=True)


def read_pair(folder):
    """With None, it is the motorcycle."""
    if folder is None:
        return _flow(motorcycle())
    sides = "fixed", "moving"
    files = (next(x for x in folder.glob(f"{side}.*") if x.suffix != ".csv") for side in sides)
    (fixed, fixed_affine), (moving, moving_affine) = map(_read, files)
    images = fixed, moving, fixed_affine, moving_affine
    if (folder / "flow.flo").exists():
        truth = np.fromfile(folder / "flow.flo", np.float32)[3:].reshape(*fixed.shape[:2], 2)
        truth, known = np.moveaxis(truth, -1, 0), np.abs(truth).max(-1) < 1e8
        return _flow(Known(fixed, moving, np.where(known, truth, 0), known))
    if (folder / "fixed_labels.nii.gz").exists():
        ours, theirs = (_read(folder / f"{side}_labels.nii.gz")[0] for side in sides)
        return Real(*images, lambda found: _dice(ours, theirs, found), "Dice", ours > 0)
    if (folder / "fixed.csv").exists():
        lists = [
            np.loadtxt(folder / f"{x}.csv", delimiter=",", skiprows=1)[:, :0:-1] for x in sides
        ]
        (starts, ends), to_world, unit = (x[: min(map(len, lists))] for x in lists), np.eye(3), "px"
    else:
        starts, ends = (np.loadtxt(folder / f"{x}_points_lps.txt") * (-1, -1, 1) for x in sides)
        starts, to_world, unit = (
            apply_affine(np.linalg.inv(fixed_affine), starts),
            moving_affine,
            "mm",
        )

    def error(found):
        return np.linalg.norm(apply_affine(to_world, _moved(starts, found)) - ends, axis=1).mean()

    return Real(*images, error, unit)


def _dice(fixed, moving, displacement):
    """The mean over the labels, which are warped by the nearest voxel."""
    warped = ndimage.map_coordinates(moving, np.indices(fixed.shape) + displacement[::-1], order=0)
    pairs = [(fixed == label, warped == label) for label in np.unique(fixed)[1:]]
    return np.mean([2 * (a & b).sum() / (a.sum() + b.sum()) for a, b in pairs])


def roughness(pair, displacement):
    """The deviation of the log Jacobian, and the share of folds, both by central differences."""
    there = np.indices(displacement.shape[1:], np.float32) + np.float32(displacement[::-1])
    ratios = determinant([np.gradient(x) for x in there])
    ratios /= np.median(ratios)  # The two grids may differ in spacing and handedness.
    counted = ratios if pair.region is None else ratios[pair.region]
    return float(np.log(counted.clip(0.01)).std()), float((ratios <= 0).mean())
