"""ITK's transform files, which ANTs, 3D Slicer and SimpleITK read and write."""

from pathlib import Path

import numpy as np

from pullback.align.errors import reading
from pullback.align.geometry import Matrix, transform

SUFFIXES = (".tfm", ".txt", ".mat", ".h5", ".hdf5")


def lps(rank: int) -> Matrix:
    """Turns NIfTI's world, RAS, into ITK's, and back."""
    return transform(np.diag([-1.0, -1.0, 1.0][:rank]))


def read_matrix(path: Path, *, is_anatomical: bool) -> Matrix:
    """A linear transform, from the fixed image's world to the moving one's.

    For anatomical images, those with a `header`, that world is RAS. For others it is ITK's own.
    """
    import SimpleITK

    with reading(path):
        path.open("rb").close()  # The system says best why a file will not open.
        stored = SimpleITK.ReadTransform(str(path))
        if not stored.IsLinear():
            raise ValueError(f"it holds a {stored.GetName()}, which is not a matrix")
    rank = stored.GetDimension()
    origin, *ends = map(stored.TransformPoint, np.eye(rank + 1, rank, -1).tolist())
    matrix = transform(np.subtract(ends, origin).T, origin)
    return lps(rank) @ matrix @ lps(rank) if is_anatomical else matrix
