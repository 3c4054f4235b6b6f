"""Reading and writing image files. A file's name says its format, and a folder holds DICOM."""

import itertools
import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from pullback.align.errors import InputError, reading
from pullback.align.images import Format, Image
from pullback.align.io.formats import arrays, itk, nifti, pictures, tiff
from pullback.align.io.formats.stored import MEGAPIXELS, Reading, Series, Stored, with_axes

__all__ = [
    "MEGAPIXELS",
    "SUFFIXES",
    "Reading",
    "Series",
    "check_fits",
    "open_series",
    "read_image",
    "stem_of",
    "write_image",
    "write_series",
]

SUFFIXES: dict[Format, tuple[str, ...]] = {
    "png": (".png",),
    "tiff": (".tif", ".tiff"),
    "nifti": (".nii.gz", ".nii"),
    "mgh": (".mgz", ".mgh"),
    "nrrd": (".nrrd",),
    "metaimage": (".mha",),
    "npy": (".npy",),
}
"""Those that can be written. Results take the first."""
_MICROSCOPES = (".btf", ".tf8", ".lsm", ".stk", ".svs", ".ndpi", ".scn", ".qptiff")
_OPENERS: dict[tuple[str, ...], Callable[[Path, Reading], Stored]] = {
    (*tiff.OME, ".tif", ".tiff", *_MICROSCOPES): tiff.open_file,
    (".nii.gz", ".nii", ".hdr.gz", ".img.gz", ".hdr", ".img", ".mgz", ".mgh"): nifti.open_file,
    (".nrrd", ".nhdr", ".mha", ".mhd", ".dcm", ".dicom", ".ima"): itk.open_file,
    (".npy",): arrays.open_file,
}
_WRITERS: dict[Format, Callable[[Image, Iterator[Image], int, Path], None]] = {
    "png": pictures.write,
    "tiff": tiff.write,
    "nifti": nifti.write,
    "mgh": nifti.write_mgh,
    "nrrd": itk.write,
    "metaimage": itk.write,
    "npy": arrays.write,
}


def open_series(path: Path, how: Reading | None = None) -> Series:
    """Reads the header, and checks the axes and the size."""
    how, name = how or Reading(), path.name.lower()
    with reading(path):
        if os.path.isdir(path):
            return Series(path, with_axes(itk.open_folder(path, how), how), how)
        path.open("rb").close()  # The system says best why a file will not open.
        if path.stat().st_size == 0:
            raise ValueError("the file is empty")
        openers = (opener for suffixes, opener in _OPENERS.items() if name.endswith(suffixes))
        return Series(path, with_axes(next(openers, pictures.open_file)(path, how), how), how)


def read_image(path: Path, how: Reading | None = None) -> Image:
    """The image as the file stores it. A series is refused."""
    return open_series(path, how).image()


def stem_of(path: Path) -> str:
    """The name without the ending that says its format."""
    for suffix in itertools.chain(*_OPENERS):
        if path.name.lower().endswith(suffix):
            return path.name[: -len(suffix)]
    return path.name if os.path.isdir(path) else path.stem


def format_of(path: Path) -> Format:
    """The format that a name asks for."""
    for format, suffixes in SUFFIXES.items():
        if path.name.lower().endswith(suffixes):
            return format
    endings = ", ".join(suffix for suffixes in SUFFIXES.values() for suffix in suffixes)
    raise InputError(f"cannot write {path}: its name must end in one of {endings}")


def check_fits(image: Image, count: int, path: Path) -> None:
    """Fails unless the format that `path` names can hold `count` such frames whole."""
    format, dtype, kind = format_of(path), image.pixels.dtype, ""
    if format == "png" and not (count == 1 and pictures.fits_png(image)):
        kind = "PNG"
    elif format == "mgh" and not nifti.fits_mgh(image, count):
        kind = "MGH"
    elif path.name.lower().endswith(tiff.OME) and not tiff.fits_ome(image):
        kind = "OME-TIFF"
    if kind:
        frames = f"{count} frames of " if count > 1 else ""
        profile = " with their colour profile" if image.profile and kind == "PNG" else ""
        raise InputError(
            f"cannot write {path}: {kind} cannot hold {frames}{dtype} pixels of shape "
            f"{image.pixels.shape}{profile}; use {SUFFIXES[image.format][0]}"
        )


def write_series(frames: Iterable[Image], count: int, path: Path) -> None:
    """Writes frames as they come, where the format allows that."""
    frames = iter(frames)
    first = next(frames)
    check_fits(first, count, path)
    _WRITERS[format_of(path)](first, itertools.chain([first], frames), count, path)


def write_image(image: Image, path: Path) -> None:
    write_series([image], 1, path)
