"""The file that holds a field for each frame of a series. It is written and read frame by frame."""

import contextlib
import dataclasses
import os
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pullback.align import field as fields
from pullback.align.errors import reading
from pullback.align.field import Field
from pullback.align.geometry import Array, Matrix
from pullback.align.images import Image

FORMAT = "pullback fields"
FILE_NAME = "fields.npz"


class FieldsWriter:
    """A frame's motion is a displacement, or a matrix between positions, which takes no room."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self.archive, self.count = archive, 0
        self.matrices: list[Matrix] = []

    def put(self, name: str, value: Any) -> None:
        with self.archive.open(f"{name}.npy", "w", force_zip64=True) as file:
            np.lib.format.write_array(file, np.asarray(value), allow_pickle=False)

    def add(self, motion: Array) -> None:
        if motion.ndim == 2:
            self.matrices.append(motion)
        else:
            self.put(f"displacement_{self.count}", motion)
        self.count += 1


@contextlib.contextmanager
def writing_fields(path: Path, fixed: Image, moving: Image) -> Iterator[FieldsWriter]:
    still = np.broadcast_to(np.float32(0), (fixed.rank, *fixed.shape))
    entries = fields.heading(FORMAT) | fields.entries_of(fields.between(fixed, moving, still))
    del entries["displacement"]
    with zipfile.ZipFile(path, "w") as archive:
        yield (writer := FieldsWriter(archive))
        entries |= {"fixed_shape": fixed.shape, "count": writer.count}
        entries |= {"matrices": writer.matrices} if writer.matrices else {}
        for name, value in entries.items():
            writer.put(name, value)


class Fields:
    def __init__(self, path: Path) -> None:
        self.path = path
        with reading(path), fields.open_archive(path, FORMAT) as entries:
            shape, self.count = tuple(entries["fixed_shape"].tolist()), int(entries["count"])
            shared = {key: entries[key] for key in entries if not key.startswith("displacement")}
            still = np.broadcast_to(np.float32(0), (len(shape), *shape))
            self.still = fields.from_entries(shared | {"displacement": still})
            self.matrices = shared.get("matrices")

    def fields(self, device: str) -> Iterator[Field]:
        if self.matrices is not None:
            sides = fields.sides_of(self.still)
            yield from (fields.from_matrix(*sides, matrix, device) for matrix in self.matrices)
            return
        with reading(self.path), fields.open_archive(self.path, FORMAT) as entries:
            for index in range(self.count):
                yield dataclasses.replace(self.still, displacement=entries[f"displacement_{index}"])


def open_fields(path: Path) -> Fields | None:
    """Those of a series, if the path names their file or its folder."""
    path = path / FILE_NAME if os.path.isfile(path / FILE_NAME) else path
    return Fields(path) if path.name == FILE_NAME else None
