"""DICOM, NRRD and MetaImage, through SimpleITK.

Arrays are turned to NIfTI's order, (i, j, k), and the world to its RAS, so that all medical images
are alike.
"""

import contextlib
import functools
import locale
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import numpy as np

from pullback.align.geometry import Array, Matrix, Shape, transform
from pullback.align.images import Format, Image
from pullback.align.io.formats import nifti
from pullback.align.io.formats.stored import Reading, Stored, all_at_once

_KINDS: dict[str, tuple[str, Format]] = {
    ".nrrd": ("NrrdImageIO", "nrrd"),
    ".nhdr": ("NrrdImageIO", "nrrd"),
    ".mha": ("MetaImageIO", "metaimage"),
    ".mhd": ("MetaImageIO", "metaimage"),
}
_DICOM: tuple[str, Format] = ("GDCMImageIO", "nifti")
_IMAGE_TYPE, _DESCRIPTION, _FRAME_TIME = "0008|0008", "0008|103e", "0018|1063"
_COLOURS, _BITS = "0028|0004", "0028|0100"
_MOST_UNEVENNESS = 0.1
"""Of a slice's thickness: how far one may lie from where even spacing would put it."""


@functools.cache
def library() -> Any:
    import SimpleITK

    if os.name == "nt":  # ITK gives UTF-8 names to the C runtime, which expects a code page.
        with contextlib.suppress(locale.Error):  # Before Windows 10 it knows no UTF-8.
            locale.setlocale(locale.LC_CTYPE, ".UTF8")
    SimpleITK.ProcessObject.SetGlobalWarningDisplay(False)
    return SimpleITK


@contextlib.contextmanager
def saving() -> Iterator[None]:
    """ITK has one kind of error, even for a full disk."""
    try:
        yield
    except RuntimeError as error:
        raise OSError(" ".join(str(error).split())) from None


def lps(rank: int) -> Matrix:
    """Turns NIfTI's world, RAS, into ITK's, and back."""
    return transform(np.diag([-1.0, -1.0, 1.0][:rank]))


def header_of(path: Path | str, kind: str = "") -> Any:
    reader = library().ImageFileReader()
    reader.SetImageIO(kind)
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def affine_of(image: Any) -> Matrix:
    """4×4, from the indices of one of SimpleITK's images or readers to its world, LPS."""
    count = image.GetDimension()
    steps = np.reshape(image.GetDirection(), (count, count)) * image.GetSpacing()
    affine, rank = np.eye(4), min(count, 3)
    affine[:rank, :rank], affine[:rank, 3] = steps[:rank, :rank], image.GetOrigin()[:rank]
    return affine


def _tags(reader: Any) -> dict[str, str]:
    return {key: reader.GetMetaData(key) for key in reader.GetMetaDataKeys()}


def open_file(path: Path, how: Reading) -> Stored:
    kind, format = _KINDS.get(path.suffix.lower(), _DICOM)
    return _open(header_of(path, kind), format)


def _open(reader: Any, format: Format) -> Stored:
    tags = _tags(reader)
    if "MOSAIC" in tags.get(_IMAGE_TYPE, ""):
        raise ValueError("its slices are tiled in a mosaic; convert it to NIfTI, as dcm2niix does")
    if tags.get(_COLOURS, "").strip() == "RGB" and reader.GetPixelID() != library().sitkVectorUInt8:
        raise ValueError("DICOM colour of more than 8 bits is not read; convert it to TIFF")
    if tags.get(_BITS, "").strip() == "32" and _is_big_endian(reader.GetFileName()):
        raise ValueError("big-endian DICOM of 32 bits is not read; convert it, as dcmconv +te does")
    is_film = _FRAME_TIME in tags and reader.GetSize()[-1] > 1
    own = {key: text for key, text in tags.items() if not key.startswith(("ITK", "NRRD"))}
    facts = {
        "format": format,
        "interval": float(tags[_FRAME_TIME].strip() or 0) / 1e3 if is_film else None,
        # DICOM's tags name the patient, and no other format has a place for them.
        "metadata": {} if format == "nifti" else {format: own},
    }
    letters = "XYT" if is_film else "XYZTQ"
    return _stored(reader, letters, reader.GetSize(), reader.Execute, affine_of(reader), facts)


def _is_big_endian(path: str) -> bool:
    """ITK swaps the halves of such a file's 32-bit pixels, and does not report its syntax."""
    with open(path, "rb") as file:
        return b"1.2.840.10008.1.2.2" in file.read(512)


def _stored(
    first: Any,
    letters: str,
    size: Shape,
    load: Callable[[], Any],
    affine: Matrix,
    facts: dict[str, Any],
) -> Stored:
    channels, affine = first.GetNumberOfComponents(), lps(3) @ affine
    is_colour = channels in (3, 4) and first.GetPixelID() == library().sitkVectorUInt8
    facts |= {"is_rgb": is_colour, "has_alpha": is_colour and channels == 4}
    facts["header"] = nifti.placement(affine, size[:3])
    axes = letters[: len(size)] + ("S" if is_colour else "C") * (channels > 1)
    shape = (*size, *[channels] * (channels > 1))

    def voxels() -> Array:
        array = library().GetArrayFromImage(load())
        return np.asarray(np.moveaxis(array.T, 0, -1) if channels > 1 else array.T).reshape(shape)

    return Stored(axes, shape, all_at_once(voxels), affine, facts, is_streamed=False)


def open_folder(path: Path, how: Reading) -> Stored:
    """A DICOM series. Its files' positions, and not their names, give their order."""
    reader = library().ImageSeriesReader()
    series = [
        reader.GetGDCMSeriesFileNames(str(path), x) for x in reader.GetGDCMSeriesIDs(str(path))
    ]
    if not series:
        raise ValueError("it is a directory with no DICOM series directly in it")
    firsts = [header_of(names[0], _DICOM[0]) for names in series]
    labels = [
        f"{_tags(first).get(_DESCRIPTION, '').strip() or 'no description'}, {len(names)} files"
        for first, names in zip(firsts, series, strict=True)
    ]
    index = how.pick(labels, "DICOM series")
    first, names = firsts[index], series[index]
    if len(names) == 1 or "MOSAIC" in _tags(first).get(_IMAGE_TYPE, ""):
        return _open(first, "nifti")
    slices = [header_of(name, _DICOM[0]) for name in names]
    if {x.GetSize() for x in slices} != {(*first.GetSize()[:2], 1)}:
        raise ValueError("its files are not slices of one size; give one of them")
    reader.SetFileNames(names)
    reader.SetImageIO(_DICOM[0])
    if len({x.GetPixelID() for x in slices}) > 1:  # Each slice may have a scale of its own.
        reader.SetOutputPixelType(library().sitkFloat32)
    size = (*first.GetSize()[:2], len(names))
    return _stored(first, "XYZ", size, reader.Execute, _stacked(slices), {"format": "nifti"})


def _stacked(slices: list[Any]) -> Matrix:
    """The affine of a stack. A tilted gantry shears it."""
    affine, origins = affine_of(slices[0]), np.array([x.GetOrigin() for x in slices])
    step = affine[:3, 2] = (origins[-1] - origins[0]) / (len(slices) - 1)
    gaps = np.linalg.norm(np.diff(origins, axis=0), axis=1)
    if len(np.unique(origins, axis=0)) < len(slices):
        raise ValueError(
            "some of its slices lie at one place, as times or echoes do; convert it to NIfTI, as "
            "dcm2niix does"
        )
    strays = origins - origins[0] - np.outer(range(len(slices)), step)
    if np.linalg.norm(strays, axis=1).max() > _MOST_UNEVENNESS * np.linalg.norm(step):
        raise ValueError(
            f"its slices are from {gaps.min():.3g} to {gaps.max():.3g} mm apart, so some are "
            "missing or they are not evenly spaced"
        )
    return affine


def placed(voxels: Array, affine: Matrix, *, is_vector: bool) -> Any:
    """One of SimpleITK's images from voxels (*sizes, channels), and their affine into LPS."""
    turned = np.moveaxis(voxels, -1, 0).T
    image = library().GetImageFromArray(turned if is_vector else turned[..., 0], is_vector)
    count = image.GetDimension()
    steps, origin, rank = np.eye(count), np.zeros(count), min(count, 3)
    steps[:rank, :rank], origin[:rank] = affine[:rank, :rank], affine[:rank, -1]
    spacing = np.linalg.norm(steps, axis=0)
    image.SetSpacing(spacing.tolist())
    image.SetDirection((steps / spacing).ravel().tolist())
    image.SetOrigin(origin.tolist())
    return image


def write(first: Image, frames: Iterator[Image], count: int, path: Path) -> None:
    place, box = nifti.place_of(first)
    affine = lps(3) @ nifti.affine_of(place)
    voxels = np.stack([nifti.widened(frame.channels) for frame in frames], -2)
    if count > 1 or not np.linalg.det(affine[:2, :2]):
        box = (*box, 1)[:3]
    voxels = voxels.reshape(*box, *[count] * (count > 1), -1)
    if first.header is None:  # Its last axis is x.
        order = [*range(first.rank)][::-1]
        voxels = np.moveaxis(voxels, order, range(first.rank))
        affine[:, : first.rank] = affine[:, order]
    image = placed(voxels, affine, is_vector=voxels.shape[-1] > 1)
    kind, format = _KINDS[path.suffix.lower()]
    for key, text in first.metadata.get(format, {}).items():
        image.SetMetaData(key, text)
    if count > 1 and first.interval:
        image.SetSpacing((*image.GetSpacing()[:3], first.interval))
    with saving():
        library().WriteImage(
            image, str(path), useCompression=True, imageIO=kind, compressionLevel=1
        )
