"""Reading the motion that an alignment is to start from."""

import json
from pathlib import Path

import numpy as np

from pullback.align.errors import reading
from pullback.align.images import Image
from pullback.align.io import transforms
from pullback.align.registration import Initial


def read_initial(path: Path, fixed: Image) -> Initial:
    """A matrix of numbers, an ITK transform, or an earlier result's folder, field or summary."""
    suffix = path.suffix.lower()
    with reading(path):
        if suffix == ".json":
            if "matrix" not in (summary := json.loads(path.read_bytes())):
                raise ValueError("it is not the summary of one pair")
            return np.asarray(summary["matrix"])
        if suffix == ".npy":
            return np.asarray(np.load(path))
        # ITK's own text files may end in .txt too.
        if suffix in (".txt", ".csv") and "Transform:" not in path.read_text():
            return np.loadtxt(path, delimiter="," if suffix == ".csv" else None)
    if path.name.lower().endswith(transforms.SUFFIXES):
        matrix = transforms.read_matrix(path, is_anatomical=fixed.header is not None)
        if matrix is not None:
            return matrix
    return transforms.read_transform(path, fixed)
