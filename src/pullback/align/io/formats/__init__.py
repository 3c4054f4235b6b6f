"""Reading and writing image files. A file's first bytes, not its name, say what it is."""

from collections.abc import Callable
from pathlib import Path

import numpy as np

from pullback.align.errors import InputError, reading
from pullback.align.images import Format, Image, from_array
from pullback.align.io.formats import nifti, pictures, tiff
from pullback.align.io.formats.limits import MEGAPIXELS, check_size

__all__ = ["MEGAPIXELS", "SUFFIXES", "check_fits", "read_image", "write_image"]

SUFFIXES: dict[Format, tuple[str, ...]] = {
    "png": (".png",),
    "tiff": (".tif", ".tiff"),
    "nifti": (".nii.gz", ".nii"),
    "npy": (".npy",),
}


def read_image(path: Path, megapixels: float = MEGAPIXELS, rank: int | None = None) -> Image:
    """The image as the file stores it. `rank` settles the axes of a bare array."""
    with reading(path):
        with path.open("rb") as file:
            start = file.read(8)
        if not start:
            raise ValueError("the file is empty")
        if start.startswith(np.lib.format.MAGIC_PREFIX):
            return _read_array(path, megapixels, rank)
        if start.startswith(tiff.SIGNATURES):
            return tiff.read(path, megapixels)
        if start.startswith(nifti.SIGNATURES):
            return nifti.read(path, megapixels)
        return pictures.read(path, megapixels)


def _read_array(path: Path, megapixels: float, rank: int | None) -> Image:
    mapped = np.load(path, mmap_mode="r")
    outline = from_array(np.broadcast_to(0, mapped.shape), str(path), rank=rank)
    check_size(outline.shape, outline.channels.shape[-1], megapixels)
    return from_array(np.array(mapped), str(path), rank=rank)


def format_of(path: Path) -> Format:
    """The format that a name asks for."""
    for format, suffixes in SUFFIXES.items():
        if path.name.lower().endswith(suffixes):
            return format
    endings = ", ".join(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
    raise InputError(f"cannot write {path}: its name must end in one of {endings}")


def check_fits(image: Image, path: Path) -> None:
    """Fails unless the format that `path` names can hold the image whole."""
    if format_of(path) == "png" and not pictures.fits_png(image):
        raise InputError(
            f"cannot write {path}: PNG cannot hold {image.pixels.dtype} pixels of shape "
            f"{image.pixels.shape}; use {SUFFIXES[image.format][0]}"
        )


def write_image(image: Image, path: Path) -> None:
    writers: dict[Format, Callable[[Image, Path], None]] = {
        "png": pictures.write,
        "tiff": tiff.write,
        "nifti": nifti.write,
        "npy": _write_array,
    }
    writers[format_of(path)](image, path)


def _write_array(image: Image, path: Path) -> None:
    with path.open("wb") as file:  # Given a name, NumPy would add ".npy" to ".NPY".
        np.save(file, image.pixels)
