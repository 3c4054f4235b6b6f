"""NumPy's `.npy` files. They name no axes, so without `--axes` they follow the rule for arrays."""

from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np

from pullback.align.images import Image, from_array
from pullback.align.io.formats.stored import Arrays, Reading, Stored, as_stored, own_axes


def open_file(path: Path, how: Reading) -> Stored:
    shape = np.lib.format.open_memmap(path, "r").shape

    def read(time: int | None, indices: Iterable[int]) -> Arrays:
        for index in indices:  # A map that lasted would keep every frame's pages in memory.
            mapped = np.lib.format.open_memmap(path, "r")
            yield np.array(mapped if time is None else np.moveaxis(mapped, time, 0)[index])

    axes = how.axes or ""
    if len(axes) != len(shape) or (how.is_hint and "T" in axes):
        # A job that knows the rank leaves one axis to the channels, as it does for an array.
        is_series = how.is_series and len(shape) > (how.rank or 1) + 1
        frame = from_array(np.broadcast_to(0, shape[is_series:]), str(path), rank=how.rank)
        axes = "T" * is_series + own_axes(frame)
        axes += "C" * (len(shape) - len(axes))
    samples = shape[axes.index("S")] if "S" in axes else 1
    facts = {"is_rgb": samples in (3, 4), "has_alpha": samples in (2, 4)}
    return Stored(axes, shape, read, facts=facts)


def write(first: Image, frames: Iterator[Image], count: int, path: Path) -> None:
    """With the axes that it had if it was such a file. Otherwise, channels come last."""
    plain = "ZYX"[-first.rank :] + "C" * (first.channels.shape[-1] > 1)
    axes = own_axes(first) if first.format == "npy" else plain
    shape = (*[count] * (count > 1), *as_stored(first, axes).shape)
    arrays = (np.ascontiguousarray(as_stored(frame, axes)) for frame in frames)
    with path.open("wb") as file:
        if count > 1 and first.format == "npy" and first.axes.index("T") > 0:
            np.save(file, np.stack(list(arrays), first.axes.index("T")))
            return
        header = {"descr": first.pixels.dtype.str, "fortran_order": False, "shape": shape}
        np.lib.format.write_array_header_1_0(file, header)
        file.writelines(array.data for array in arrays)
